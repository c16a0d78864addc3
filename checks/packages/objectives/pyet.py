"""Weather and water"""

import numpy as np
import pandas as pd
import pyet

from objectives import at

DAYS = pd.date_range("2020-06-01", periods=6)
MEAN = pd.Series([17.0, 19.5, 21.0, 18.0, 16.5, 20.0], DAYS)
SUN = pd.Series([18.0, 24.0, 27.0, 15.0, 12.0, 25.0], DAYS)
WIND = pd.Series([2.0, 1.5, 3.0, 2.5, 4.0, 1.0], DAYS)
HUMIDITY = pd.Series([70.0, 60.0, 55.0, 80.0, 85.0, 62.0], DAYS)
SEEN = np.array([3.3, 4.4, 5.3, 2.8, 2.3, 4.4])


@at([0.65], [0.8])
def calibrate_makkink(x):
    return ((pyet.makkink(MEAN, SUN, elevation=100.0, k=x[0]) - SEEN) ** 2).sum()


@at([1.0, 1.1], [2.5, 0.8])
def evaporation_in_a_warmer_climate(x):
    return pyet.pm_fao56(
        MEAN + x[0], WIND * x[1], rs=SUN, rh=HUMIDITY, elevation=100.0, lat=0.9
    ).sum()
