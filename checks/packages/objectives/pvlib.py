"""Solar and wind power"""

import numpy as np
import pandas as pd
import pvlib

from objectives import at

SITE = pvlib.location.Location(40.0, -105.0, tz="Etc/GMT+7", altitude=1600)
TIMES = pd.date_range("2023-04-01 07:00", periods=10, freq="h", tz=SITE.tz)
SUN = SITE.get_solarposition(TIMES)
SKY = SITE.get_clearsky(TIMES, model="simplified_solis")


@at([30.0, 170.0], [45.0, 200.0])
def orient_a_panel(x):
    light = pvlib.irradiance.get_total_irradiance(
        x[0], x[1], SUN["apparent_zenith"], SUN["azimuth"], SKY["dni"], SKY["ghi"], SKY["dhi"]
    )
    cell = pvlib.temperature.faiman(light["poa_global"], temp_air=15.0, wind_speed=2.0)
    return pvlib.pvsystem.pvwatts_dc(light["poa_global"], cell, 300.0, -0.004).sum()


@at([5.1, 0.4, 300.0, 1.9], [5.3, 0.7, 200.0, 2.0])
def fit_a_current_voltage_curve(x):
    volts = np.array([0.0, 15.0, 30.0, 36.0, 40.0])
    current = pvlib.pvsystem.i_from_v(volts, x[0], 8e-10, x[1], x[2], x[3])
    return np.sum((current - [5.2, 5.15, 5.0, 4.7, 3.0]) ** 2)
