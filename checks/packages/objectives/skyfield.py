"""Astronomy"""

import numpy as np
from skyfield.api import load, wgs84
from skyfield.elementslib import OsculatingElements
from skyfield.units import Distance, Velocity

from objectives import at

TIME = load.timescale(builtin=True).utc(2024, 3, 1, 12)


@at([42.0, -83.0, 250.0], [35.0, -70.0, 900.0])
def baseline_between_two_stations(x):
    here = wgs84.latlon(x[0], x[1], elevation_m=x[2]).at(TIME)
    there = wgs84.latlon(40.0, -80.0).at(TIME)
    return (here - there).distance().km


@at([0.5, 7.6, 1.0], [-0.3, 7.9, 2.0])
def apogee_after_a_burn(x):
    position = Distance(km=np.array([6900.0, 100.0, 300.0]))
    return OsculatingElements(position, Velocity(km_per_s=x), TIME, 398600.44).apoapsis_distance.km
