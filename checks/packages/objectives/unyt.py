"""Units"""

import numpy as np
import unyt as u

from objectives import at


@at([1.2, 0.8], [2.5, 1.4])
def period_of_an_orbit(x):
    axis, mass = u.unyt_quantity(x[0], "AU"), u.unyt_quantity(x[1], "Msun")
    period = 2 * np.pi * np.sqrt(axis**3 / (u.G * mass))
    return float(period.to("day").value)


@at([1.0, 2.0, 3.5], [0.4, 2.6, 1.5])
def kinetic_energy_of_particles(x):
    speeds = x * u.km / u.s
    masses = u.unyt_array([2.0, 3.0, 5.0], "g")
    return (0.5 * masses * speeds**2).sum().to_value("kJ")
