"""Doctor's visits in the RAND Health Insurance Experiment, by Poisson regression.

The likelihood is plain NumPy. pyjdiff supplies its gradient, SciPy does the fitting, and
statsmodels, which ships the data, solves the same problem its own way as a check.
"""

import numpy as np
import statsmodels.api as sm
from scipy.optimize import minimize
from scipy.special import gammaln

import pyjdiff as pjd

data = sm.datasets.randhie.load_pandas()
covariates = sm.add_constant(data.exog)
design, visits = covariates.to_numpy(), data.endog.to_numpy(dtype=float)


def mean_negative_log_likelihood(coefficients):
    log_rate = design @ coefficients
    return np.mean(np.exp(log_rate) - visits * log_rate + gammaln(visits + 1))


objective = pjd.jit(pjd.value_and_grad(mean_negative_log_likelihood))
fit = minimize(objective, np.zeros(design.shape[1]), jac=True, options={"gtol": 1e-7})
reference = sm.Poisson(visits, design).fit(disp=False)

print(f"{len(visits):,} rows, {fit.nfev} gradients\n")
print(f"{'':16}{'pyjdiff':>12}{'statsmodels':>13}")
for name, ours, theirs in zip(covariates.columns, fit.x, reference.params):
    print(f"{name:16}{ours:12.5f}{theirs:13.5f}")
print(f"{'log-likelihood':16}{-fit.fun * len(visits):12.4f}{reference.llf:13.4f}")
np.testing.assert_allclose(fit.x, reference.params, atol=1e-5)
