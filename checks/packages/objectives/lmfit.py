"""Statistics"""

import numpy as np
from lmfit.models import ExponentialModel, GaussianModel, VoigtModel

from objectives import at

GRID = np.linspace(0.0, 10.0, 25)
SEEN = 2.0 * np.exp(-GRID / 4.0) + 1.5 * np.exp(-((GRID - 5.0) ** 2))


@at([2.5, 4.8, 0.8, 3.5], [3.0, 5.3, 0.6, 5.0])
def fit_a_peak_on_a_background(x):
    model = GaussianModel(prefix="g_") + ExponentialModel(prefix="e_")
    params = model.make_params(
        g_amplitude=x[0], g_center=x[1], g_sigma=x[2], e_amplitude=2.0, e_decay=x[3]
    )
    return np.sum((model.eval(params, x=GRID) - SEEN) ** 2)


@at([4.0, 4.8, 0.8], [6.0, 5.3, 0.5])
def fit_a_voigt_profile(x):
    line = VoigtModel().eval(x=GRID, amplitude=x[0], center=x[1], sigma=x[2], gamma=0.4)
    return np.sum((line - SEEN) ** 2)
