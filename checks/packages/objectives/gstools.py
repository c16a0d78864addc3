"""Statistics"""

import gstools as gs
import numpy as np

from objectives import at


@at([1.0, 3.0, 0.1], [1.4, 5.0, 0.2])
def fit_a_variogram(x):
    model = gs.Matern(dim=2, var=x[0], len_scale=x[1], nugget=x[2], nu=1.5)
    return np.sum((model.variogram(np.array([1.0, 2.0, 4.0, 8.0])) - [0.3, 0.5, 0.9, 1.2]) ** 2)


@at([3.0, 0.5, 0.4], [5.0, 0.8, 1.0])
def fit_an_anisotropic_covariance(x):
    model = gs.Exponential(dim=2, var=1.0, len_scale=x[0], anis=x[1], angles=x[2])
    lags = np.array([[1.0, 0.0, 2.0, -1.0], [0.0, 1.0, 2.0, 3.0]])
    return np.sum((model.cov_spatial(lags) - [0.7, 0.55, 0.35, 0.15]) ** 2)
