"""Statistics"""

import numpy as np
import statsmodels.api as sm

from objectives import at

RANDOM = np.random.default_rng(0)
DESIGN = sm.add_constant(RANDOM.normal(size=(30, 2)))
COUNTS = RANDOM.poisson(np.exp(DESIGN @ [1.0, 0.4, -0.3]))
COUNT_MODEL = sm.NegativeBinomial(COUNTS, DESIGN)
GAMMA_MODEL = sm.GLM(COUNTS + 0.5, DESIGN, family=sm.families.Gamma(sm.families.links.Log()))


@at([0.8, 0.3, -0.2, 0.5], [1.2, 0.6, -0.5, 0.2])
def negative_binomial_likelihood(x):
    return COUNT_MODEL.loglike(x)


@at([0.8, 0.3, -0.2], [1.2, 0.6, -0.5])
def likelihood_of_a_gamma_glm(x):
    return GAMMA_MODEL.loglike(x)


@at([0.5], [-0.3])
def slope_against_regression_weights(x):
    return sm.WLS(COUNTS, DESIGN, weights=np.exp(x[0] * DESIGN[:, 1])).fit().params[1]
