"""Fit a GJR-GARCH model, written as a plain loop with a branch, to 20 years of the S&P 500.

Tomorrow's variance rises with today's shock, and rises more after a fall than after a gain.
pyjdiff compiles the loop and its gradient, SciPy does the fitting, and Kevin Sheppard's package
arch fits the same model its own way as a check. The daily prices, of 1999 to 2018, ship with arch.
The index is S&P Dow Jones Indices'.
"""

import math

import numpy as np
from arch import arch_model
from arch.data import sp500
from scipy.optimize import minimize

import pyjdiff as pjd

NAMES = ["mean", "omega", "alpha", "gamma", "beta"]


def negative_log_likelihood(parameters, returns, usual_variance):
    """For each day, on average. The day before the first had the `usual_variance`."""
    mean, omega, alpha, gamma, beta = parameters
    variance = omega + (alpha + gamma / 2 + beta) * usual_variance
    total = 0.0
    for today in returns:
        shock = today - mean
        total += (math.log(2 * math.pi * variance) + shock**2 / variance) / 2
        variance = omega + alpha * shock**2 + beta * variance
        if shock < 0:
            variance += gamma * shock**2
    return total / len(returns)


returns = 100 * sp500.load()["Adj Close"].pct_change().dropna().to_numpy()
data = returns, np.var(returns)

objective = pjd.jit(pjd.value_and_grad(negative_log_likelihood))
start, bounds = [0.0, 0.1, 0.05, 0.05, 0.8], [(-1, 1), (1e-3, 1), (0, 1), (0, 1), (0, 1)]
fit = minimize(objective, start, data, jac=True, bounds=bounds, tol=1e-12)

model = arch_model(returns, p=1, o=1, q=1)
reference = model.fit(disp="off", backcast=np.var(returns), tol=1e-10)

print(pjd.explain(objective, fit.x, *data))
print(f"\n{len(returns):,} days, {fit.nfev} gradients\n")
print(f"{'':16}{'pyjdiff':>12}{'arch':>12}")
for name, ours, theirs in zip(NAMES, fit.x, reference.params):
    print(f"{name:16}{ours:12.5f}{theirs:12.5f}")
print(f"{'log-likelihood':16}{-fit.fun * len(returns):12.4f}{reference.loglikelihood:12.4f}")
np.testing.assert_allclose(fit.x, reference.params, atol=1e-4)
