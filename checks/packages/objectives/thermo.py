"""Thermodynamics"""

import numpy as np
from thermo import PRMIX
from thermo.nrtl import NRTL

from objectives import at


@at([0.03, 115.0], [0.08, 122.0])
def fit_an_interaction_parameter(x):
    eos = PRMIX(
        T=x[1],
        P=1e6,
        Tcs=[126.1, 190.6],
        Pcs=[33.94e5, 46.04e5],
        omegas=[0.04, 0.011],
        zs=[0.5, 0.5],
        kijs=[[0, x[0]], [x[0], 0]],
    )
    return np.sum(np.log(np.array(eos.fugacities_l) / [8.6e5, 7.5e4]) ** 2)


@at([-60.0, 670.0], [30.0, 500.0])
def fit_activity_coefficients(x):
    error = 0.0
    for share, seen in (0.1, 3.2), (0.4, 1.4), (0.8, 1.03):
        liquid = NRTL(
            T=343.15,
            xs=[share, 1 - share],
            tau_bs=[[0, x[0]], [x[1], 0]],
            alpha_cs=[[0, 0.3], [0.3, 0]],
        )
        error += (liquid.gammas()[0] - seen) ** 2
    return error
