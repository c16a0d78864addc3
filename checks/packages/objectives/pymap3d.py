"""Geodesy"""

import numpy as np
import pymap3d as pm

from objectives import at


@at([42.1, -82.2, 900.0], [42.3, -81.8, 2500.0])
def locate_a_target_from_ranges(x):
    stations = np.array([[42.0, -82.0, 200.0], [42.4, -82.3, 150.0], [41.9, -81.7, 180.0]])
    _, elevation, distance = pm.geodetic2aer(x[0], x[1], x[2], *stations.T)
    return np.sum((distance / 1e3 - [22.0, 30.0, 41.0]) ** 2) + np.sum((elevation - 2.0) ** 2)


@at([33.0, 20.0, 9000.0], [120.0, 45.0, 4000.0])
def position_from_a_radar(x):
    latitude, longitude, height = pm.aer2geodetic(x[0], x[1], x[2], 42.0, -82.0, 200.0)
    return 100 * (latitude - 42.0) + 100 * (longitude + 82.0) + height / 1e3
