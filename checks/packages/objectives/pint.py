"""Units"""

import numpy as np
import pint

from objectives import at

ureg = pint.UnitRegistry()
Q_ = ureg.Quantity


@at([30.0, 40.0], [55.0, 25.0])
def range_of_a_projectile(x):
    speed, angle = x[0] * ureg("km/hour"), x[1] * ureg.degree
    reach = speed**2 * np.sin(2 * angle) / ureg.standard_gravity
    return reach.to("feet").magnitude


@at([12.0, 80.0], [20.0, 70.0])
def fit_a_cooling_curve(x):
    times = np.array([0.0, 300.0, 600.0, 1200.0, 2400.0]) * ureg.second
    seen = Q_(np.array([185.0, 152.0, 128.0, 99.0, 76.0]), ureg.degF).to("kelvin")
    room, start = Q_(20.0, ureg.degC).to("kelvin"), Q_(x[1], ureg.degC).to("kelvin")
    model = room + (start - room) * np.exp(-times / (x[0] * ureg.minute))
    return np.sum((model - seen) ** 2).m_as("kelvin**2")
