"""Log-densities of `scipy.stats` distributions, called directly and not frozen."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, xlog1py, xlogy

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, implements

#: (standardised variable, *shapes) -> (log-density, whether the shapes are valid).
Formula = Callable[..., tuple[Array, Array]]

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _student(z: Array, df: Array) -> tuple[Array, Array]:
    normal = np.isinf(df)
    df = np.where(normal, 1, df)
    finite = -betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(z * z / df)
    return np.where(normal, -z * z / 2 - _LOG_ROOT_TWO_PI, finite), df > 0


def _lognormal(z: Array, s: Array) -> tuple[Array, Array]:
    density = -((np.log(z) / s) ** 2) / 2 - np.log(s * z) - _LOG_ROOT_TWO_PI
    return _within(z > 0, z, density), s > 0


def _gamma(z: Array, a: Array) -> tuple[Array, Array]:
    return _within(z >= 0, z, xlogy(a - 1, z) - z - gammaln(a)), a > 0


def _beta(z: Array, a: Array, b: Array) -> tuple[Array, Array]:
    density = xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b)
    return _within((z >= 0) & (z <= 1), z, density), (a > 0) & (b > 0)


def _poisson(k: Array, mu: Array) -> tuple[Array, Array]:
    return _within(_is_count(k), k, xlogy(k, mu) - mu - gammaln(k + 1)), mu >= 0


def _binomial(k: Array, n: Array, p: Array) -> tuple[Array, Array]:
    ways = -np.log1p(n) - betaln(k + 1, n - k + 1)
    mass = _within(_is_count(k) & (k <= n), k, ways + xlogy(k, p) + xlog1py(n - k, -p))
    return mass, _is_count(n) & (p >= 0) & (p <= 1)


def _is_count(k: Array) -> Array:
    return (k >= 0) & (k == np.floor(k))


def _within(support: Array, z: Array, density: Array) -> Array:
    return np.where(support | np.isnan(z), density, -np.inf)


_CONTINUOUS: dict[Any, Formula] = {
    stats.norm: lambda z: (-z * z / 2 - _LOG_ROOT_TWO_PI, True),
    stats.cauchy: lambda z: (-np.log1p(z * z) - math.log(math.pi), True),
    stats.laplace: lambda z: (-abs(z) - math.log(2), True),
    stats.expon: lambda z: (_within(z >= 0, z, -z), True),
    stats.t: _student,
    stats.lognorm: _lognormal,
    stats.gamma: _gamma,
    stats.beta: _beta,
}
_DISCRETE: dict[Any, Formula] = {
    stats.poisson: _poisson,
    stats.binom: _binomial,
    stats.bernoulli: lambda k, p: _binomial(k, np.float64(1), p),
}


def _define(distribution: Any, formula: Formula, method: Any) -> None:
    shapes = distribution.shapes.split(", ") if distribution.shapes else []

    def log_density(x: Any, *args: Any, **kwargs: Any) -> Array:
        given = {"loc": 0, "scale": 1} | dict(zip([*shapes, "loc", "scale"], args)) | kwargs
        x, loc, scale, *parameters = [
            as_array(value).astype(np.float64)
            for value in (x, given["loc"], given["scale"], *[given[name] for name in shapes])
        ]
        density, is_valid = formula((x - loc) / scale, *parameters)
        return np.where(is_valid & (scale > 0), density - np.log(scale), np.nan)

    implements(method)(log_density)
    # Where a density reaches 0 at the edge of its support, exp(log) would lose its slope.
    if distribution in (stats.norm, stats.cauchy, stats.laplace, stats.t):
        implements(distribution.pdf)(lambda *args, **kwargs: np.exp(log_density(*args, **kwargs)))


for _distribution, _formula in _CONTINUOUS.items():
    _define(_distribution, _formula, _distribution.logpdf)
for _distribution, _formula in _DISCRETE.items():
    _define(_distribution, _formula, _distribution.logpmf)
