"""Astronomy"""

import numpy as np
from astropy import units as u
from astropy.cosmology import FlatLambdaCDM
from astropy.modeling import models

from objectives import at

WAVELENGTHS = np.linspace(6540.0, 6590.0, 30)
FLUX = 1.0 + 3.0 * np.exp(-0.5 * ((WAVELENGTHS - 6563.0) / 4.0) ** 2)


@at([2.5, 6561.0, 5.0, 0.9], [3.4, 6566.0, 3.0, 1.2])
def fit_an_emission_line(x):
    model = models.Gaussian1D(x[0], x[1], x[2]) + models.Const1D(x[3])
    return np.sum((model(WAVELENGTHS) - FLUX) ** 2)


@at([5800.0], [4300.0])
def colour_of_a_black_body(x):
    star = models.BlackBody(temperature=x[0] * u.K)
    return (-2.5 * np.log10(star(445 * u.nm) / star(551 * u.nm))).value


@at([70.0, 0.3], [66.0, 0.36])
def fit_supernova_distances(x):
    moduli = FlatLambdaCDM(H0=x[0], Om0=x[1]).distmod(np.array([0.1, 0.4, 0.9]))
    return np.sum((moduli.value - [38.4, 41.6, 43.9]) ** 2)
