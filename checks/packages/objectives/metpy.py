"""Weather and water"""

import metpy.calc as mpcalc
import numpy as np
from metpy.units import units

from objectives import at


@at([25.0, 60.0], [15.0, 85.0])
def equivalent_potential_temperature(x):
    temperature = x[0] * units.degC
    dewpoint = mpcalc.dewpoint_from_relative_humidity(temperature, x[1] * units.percent)
    return mpcalc.equivalent_potential_temperature(950 * units.hPa, temperature, dewpoint).m


@at([18.0, 11.0, 3.0, -12.0], [22.0, 13.0, 1.0, -16.0])
def thickness_of_a_layer(x):
    pressure = np.array([1000.0, 850.0, 700.0, 500.0]) * units.hPa
    return mpcalc.thickness_hydrostatic(pressure, units.Quantity(x, "degC")).m_as("m")
