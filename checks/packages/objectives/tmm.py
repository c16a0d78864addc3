"""Optics"""

import numpy as np
import tmm

from objectives import at


@at([90.0, 60.0], [120.0, 40.0])
def design_a_coating(x):
    indices, thicknesses = [1, 1.38, 2.1, 1.52], [np.inf, x[0], x[1], np.inf]
    return sum(tmm.coh_tmm("s", indices, thicknesses, 0.2, w)["R"] for w in (450, 550, 650))


@at([1.46, 80.0], [1.6, 50.0])
def fit_an_ellipsometer(x):
    found = tmm.ellips([1, x[0], 3.87 + 0.02j], [np.inf, x[1], np.inf], np.radians(70), 633)
    return (found["psi"] - 0.6) ** 2 + (found["Delta"] - 1.5) ** 2
