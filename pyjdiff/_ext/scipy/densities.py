"""The densities of distributions of one variable, at location 0 and scale 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import gammaln

from pyjdiff._ext.scipy.gamma_functions import log_beta, log_binomial
from pyjdiff._ext.scipy.probabilities import LOG_ROOT_TWO_PI, log_normal_mass, log_student
from pyjdiff._numpy.elementwise import times
from pyjdiff._numpy.handlers import Array


class Power(NamedTuple):
    base: Array
    log_base: Array
    exponent: Array


def power(base: Array, exponent: Any) -> Power:
    return Power(base, np.log(base), exponent)


def _complement(p: Array, exponent: Array) -> Power:
    return Power(1 - p, np.log1p(-p), exponent)


class Density(NamedTuple):
    """`exp(log_rest)` times `powers` within `support`, for parameters that are `valid`."""

    log_rest: Array
    powers: Sequence[Power] = ()
    support: Array = True
    valid: Array = True

    def logarithm(self) -> Array:
        total = sum((times(p.exponent, p.log_base) for p in self.powers), self.log_rest)
        return np.where(self.support, total, -np.inf)

    def value(self) -> Array:
        # Where a base is zero the density may still have a slope, which exp(log) would lose.
        total = self.log_rest
        factor: Array = 1.0
        for base, log_base, exponent in self.powers:
            total = total + np.where(base == 0, 0, times(exponent, log_base))
            factor = factor * np.where(base == 0, base**exponent, 1)
        return np.where(self.support, factor * np.exp(total), 0)


def is_count(k: Array) -> Array:
    return (k >= 0) & (k == np.floor(k))


def _is_inside_half_line(z: Array) -> Array:
    return (z > 0) & (z < np.inf)


def _cauchy(z: Array) -> Density:
    # The square of a far point would overflow.
    spread = np.where(abs(z) < 1e100, np.log1p(z * z), 2 * np.log(abs(z)))
    return Density(-spread - math.log(math.pi))


def _lognormal(z: Array, s: Array) -> Density:
    rest = -((np.log(z) / s) ** 2) / 2 - np.log(s * z) - LOG_ROOT_TWO_PI
    return Density(rest, (), _is_inside_half_line(z), s > 0)


def _gamma(z: Array, a: Array) -> Density:
    return Density(-z - gammaln(a), [power(z, a - 1)], z >= 0, a > 0)


def _chi_squared(z: Array, df: Array) -> Density:
    density = _gamma(z / 2, df / 2)
    return density._replace(log_rest=density.log_rest - math.log(2))


def _inverse_gamma(z: Array, a: Array) -> Density:
    return Density(-(a + 1) * np.log(z) - 1 / z - gammaln(a), (), _is_inside_half_line(z), a > 0)


def _beta(z: Array, a: Array, b: Array) -> Density:
    powers = [power(z, a - 1), _complement(z, b - 1)]
    return Density(-log_beta(a, b), powers, (z >= 0) & (z <= 1), (a > 0) & (b > 0))


def _folded(density: Density, z: Array) -> Density:
    return Density(density.log_rest + math.log(2), support=z >= 0)


def _normal(z: Array) -> Density:
    return Density(-z * z / 2 - LOG_ROOT_TWO_PI)


def _truncated_normal(z: Array, a: Array, b: Array) -> Density:
    return Density(_normal(z).log_rest - log_normal_mass(a, b), (), (z >= a) & (z <= b), a < b)


def _binomial(k: Array, n: Array, p: Array) -> Density:
    powers, valid = [power(p, k), _complement(p, n - k)], is_count(n) & (p >= 0) & (p <= 1)
    return Density(log_binomial(n, k), powers, is_count(k) & (k <= n), valid)


def _negative_binomial(k: Array, n: Array, p: Array) -> Density:
    rest = n * np.log(p) - np.log(n + k) - log_beta(k + 1, n)
    return Density(rest, [_complement(p, k)], is_count(k), (n > 0) & (p > 0) & (p <= 1))


def _geometric(k: Array, p: Array) -> Density:
    return Density(np.log(p), [_complement(p, k - 1)], is_count(k - 1), (p > 0) & (p <= 1))


def _beta_binomial(k: Array, n: Array, a: Array, b: Array) -> Density:
    rest = log_binomial(n, k) + log_beta(k + a, n - k + b) - log_beta(a, b)
    return Density(rest, (), is_count(k) & (k <= n), is_count(n) & (a > 0) & (b > 0))


#: Each takes the variable and then the distribution's shapes.
DENSITIES: dict[Any, Callable[..., Density]] = {
    stats.beta: _beta,
    stats.cauchy: _cauchy,
    stats.chi2: _chi_squared,
    stats.expon: lambda z: Density(-z, support=z >= 0),
    stats.gamma: _gamma,
    stats.gumbel_r: lambda z: Density(-z - np.exp(-z)),
    stats.halfcauchy: lambda z: _folded(_cauchy(z), z),
    stats.halfnorm: lambda z: _folded(_normal(z), z),
    stats.invgamma: _inverse_gamma,
    stats.laplace: lambda z: Density(-abs(z) - math.log(2)),
    stats.logistic: lambda z: Density(-np.logaddexp(0, z) - np.logaddexp(0, -z)),
    stats.lognorm: _lognormal,
    stats.norm: _normal,
    stats.pareto: lambda z, b: Density(np.log(b) - (b + 1) * np.log(z), (), z >= 1, b > 0),
    stats.rayleigh: lambda z: Density(-z * z / 2, [power(z, 1.0)], (z >= 0) & (z < np.inf)),
    stats.t: lambda z, df: Density(log_student(z * z, df, 1), valid=df > 0),
    stats.truncnorm: _truncated_normal,
    stats.uniform: lambda z: Density(0.0, support=(z >= 0) & (z <= 1)),
    stats.weibull_min: lambda z, c: Density(np.log(c) - z**c, [power(z, c - 1)], z >= 0, c > 0),
    stats.bernoulli: lambda k, p: _binomial(k, np.float64(1), p),
    stats.betabinom: _beta_binomial,
    stats.binom: _binomial,
    stats.geom: _geometric,
    stats.nbinom: _negative_binomial,
    stats.poisson: lambda k, mu: Density(
        -mu - gammaln(k + 1), [power(mu, k)], is_count(k), mu >= 0
    ),
}
