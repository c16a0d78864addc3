"""Astronomy"""

import numpy as np
from galpy import potential
from galpy.orbit import Orbit

from objectives import at


@at([0.5, 0.6, 4.5, 0.35], [0.7, 0.5, 3.0, 0.45])
def fit_a_rotation_curve(x):
    disc = potential.MiyamotoNagaiPotential(a=x[0], b=0.0375, normalize=x[1])
    halo = potential.NFWPotential(a=x[2], normalize=x[3])
    speeds = [potential.vcirc(disc + halo, r) for r in (0.5, 1.0, 1.5, 2.0)]
    return np.sum((np.array(speeds) - [0.98, 1.0, 0.97, 0.93]) ** 2)


@at([0.9, 1.1], [0.8, 0.95])
def energy_of_an_orbit(x):
    halo = potential.LogarithmicHaloPotential(normalize=1.0, q=x[0])
    return Orbit([1.2, 0.1, x[1], 0.2, 0.1, 0.0]).E(pot=halo)
