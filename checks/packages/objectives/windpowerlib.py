"""Solar and wind power"""

import pandas as pd
from windpowerlib import density, power_output, temperature, wind_speed

from objectives import at

WIND = pd.Series([3.1, 5.3, 6.8, 4.4, 7.7], pd.date_range("2020-01-01", periods=5, freq="h"))
SPEEDS = pd.Series([0.0, 3.0, 5.0, 8.0, 11.0, 14.0, 25.0])


@at([100.0, 0.15], [135.0, 0.05])
def yield_against_hub_height(x):
    at_hub = wind_speed.logarithmic_profile(WIND, 10.0, x[0], x[1])
    curve = pd.Series([0.0, 2e4, 3e5, 1.4e6, 2.8e6, 3e6, 3e6])
    return power_output.power_curve(at_hub, SPEEDS, curve).sum()


@at([100.0, 90.0], [135.0, 120.0])
def size_a_rotor(x):
    at_hub = wind_speed.hellman(WIND, 10.0, x[0])
    air = density.barometric(101000.0, 0.0, x[0], temperature.linear_gradient(283.0, 2.0, x[0]))
    curve = pd.Series([0.0, 0.2, 0.42, 0.47, 0.4, 0.25, 0.04])
    return power_output.power_coefficient_curve(at_hub, SPEEDS, curve, x[1], air).sum()
