"""Geodesy"""

import numpy as np
import utm

from objectives import at


@at([51.2, 7.5], [50.4, 8.9])
def fit_a_surveyed_point(x):
    easting, northing, _, _ = utm.from_latlon(x[0], x[1])
    return np.hypot(easting - 420000.0, northing - 5640000.0)


@at([2000.0, -3000.0], [-5000.0, 800.0])
def shift_a_grid(x):
    eastings, northings = np.array([340e3, 395e3, 450e3]), np.array([5710e3, 5673e3, 5600e3])
    latitude, longitude = utm.to_latlon(eastings + x[0], northings + x[1], 32, "U")
    return np.sum((latitude - [51.5, 51.2, 50.5]) ** 2 + (longitude - [6.7, 7.5, 8.3]) ** 2)
