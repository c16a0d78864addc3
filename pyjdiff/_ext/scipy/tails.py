"""The distribution functions, at location 0 and scale 1."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from pyjdiff._ext.scipy.incomplete import SmallerTail, beta_tail, gamma_tail
from pyjdiff._ext.scipy.probabilities import OFF_CENTRE, log_normal_mass
from pyjdiff._numpy.handlers import Array, Function


class Tails(NamedTuple):
    """Each is computed by itself, since a complement or a logarithm would lose a far tail."""

    cdf: Array
    sf: Array
    logcdf: Array
    logsf: Array

    def mirrored(self) -> "Tails":
        return Tails(self.sf, self.cdf, self.logsf, self.logcdf)


_BEFORE, _AFTER = Tails(0, 1, -np.inf, 0), Tails(1, 0, 0, -np.inf)


def _either(chosen: Array, first: Tails, second: Tails) -> Tails:
    return Tails(*[np.where(chosen, *pair) for pair in zip(first, second)])


def _from_smaller(is_lower: Array, tail: Array, logarithm: Array) -> Tails:
    lower = Tails(tail, 1 - tail, logarithm, np.log1p(-tail))
    return _either(is_lower, lower, lower.mirrored())


def _from_both(cdf: Array, sf: Array) -> Tails:
    smaller = np.where(cdf < sf, cdf, sf)
    return _from_smaller(cdf < sf, smaller, np.log(smaller))


def _incomplete(tail: SmallerTail) -> Tails:
    return _from_smaller(tail.is_lower, tail.value(), tail.logarithm())


def _symmetric(cdf: Function, logcdf: Function, z: Array) -> Tails:
    return Tails(cdf(z), cdf(-z), logcdf(z), logcdf(-z))


def _normal(z: Array) -> Tails:
    return _symmetric(special.ndtr, special.log_ndtr, z)


def _from_hazard(total: Array) -> Tails:
    """From the cumulative hazard, which is `-logsf`."""
    cdf, sf = -np.expm1(-total), np.exp(-total)
    return Tails(cdf, sf, np.where(sf < 0.5, np.log1p(-sf), np.log(cdf)), -total)


def _above(start: float, z: Array, tails: Callable[[Array], Tails]) -> Tails:
    """For a support that begins at `start`."""
    is_inside = z > start
    return _either(is_inside, tails(np.where(is_inside, z, start + 1)), _BEFORE)


def _within_unit(z: Array, tails: Callable[[Array], Tails]) -> Tails:
    is_inside = (z > 0) & (z < 1)
    return _either(is_inside, tails(np.where(is_inside, z, 0.5)), _either(z <= 0, _BEFORE, _AFTER))


def _cauchy(z: Array) -> Tails:
    return _from_both(np.arctan2(1.0, -z) / math.pi, np.arctan2(1.0, z) / math.pi)


def _laplace(z: Array) -> Tails:
    logarithm = np.where(z < 0, z, -z) - math.log(2)  # `abs` would lose the slope at zero
    return _from_smaller(z < 0, np.exp(logarithm), logarithm)


def _half_normal(z: Array) -> Tails:
    cdf, far = special.erf(z / math.sqrt(2)), special.log_ndtr(-z) + math.log(2)
    smaller = np.where(cdf < 0.5, cdf, np.exp(far))
    return _from_smaller(cdf < 0.5, smaller, np.where(cdf < 0.5, np.log(cdf), far))


def _truncated_normal(z: Array, a: Array, b: Array) -> Tails:
    lower, upper = log_normal_mass(a, z), log_normal_mass(z, b)
    is_lower = lower < upper + OFF_CENTRE
    smaller = np.where(is_lower, lower, upper) - log_normal_mass(a, b)
    inside = _from_smaller(is_lower, np.exp(smaller), smaller)
    return _either((z > a) & (z < b), inside, _either(z <= a, _BEFORE, _AFTER))


def _student(z: Array, df: Array) -> Tails:
    is_normal = np.isinf(df)
    df = np.where(is_normal, 1, df)
    x = df / (df + z * z)
    tail = beta_tail(df / 2, np.float64(0.5), x, np.where(x > 0.5, z * z * x / df, 1 - x))
    far = _from_smaller(z < 0, tail.value() / 2, tail.logarithm() - math.log(2))
    # Near the centre, the root of that tail's base is taken by hand: it is smooth with its sign.
    excess = z * np.sqrt(x / df) * np.exp(tail.rest) / 2
    finite = _either(tail.is_lower, far, _from_both(0.5 + excess, 0.5 - excess))
    return _either(is_normal, _normal(z), finite)


def _counting(k: Array, first: int, last: Any, tails: Callable[[Array], Tails]) -> Tails:
    """For a distribution of the whole numbers from `first` to `last`."""
    is_inside = (k >= first) & (k < last)
    inside = tails(np.where(is_inside, np.floor(k), first))
    return _either(is_inside, inside, _either(k < first, _BEFORE, _AFTER))


def _binomial(k: Array, n: Array, p: Array) -> Tails:
    return _counting(k, 0, n, lambda k: _incomplete(beta_tail(n - k, k + 1, 1 - p, p)))


def _negative_binomial(k: Array, n: Array, p: Array) -> Tails:
    return _counting(k, 0, np.inf, lambda k: _incomplete(beta_tail(n, k + 1, p, 1 - p)))


def _poisson(k: Array, mu: Array) -> Tails:
    return _counting(k, 0, np.inf, lambda k: _incomplete(gamma_tail(k + 1, mu)).mirrored())


#: Each takes the variable and then the distribution's shapes.
TAILS: dict[Any, Callable[..., Tails]] = {
    stats.bernoulli: lambda k, p: _counting(k, 0, 1, lambda _: _from_both(1 - p, p)),
    stats.beta: lambda z, a, b: _within_unit(z, lambda z: _incomplete(beta_tail(a, b, z, 1 - z))),
    stats.binom: _binomial,
    stats.cauchy: _cauchy,
    stats.chi2: lambda z, df: _above(0, z, lambda z: _incomplete(gamma_tail(df / 2, z / 2))),
    stats.gamma: lambda z, a: _above(0, z, lambda z: _incomplete(gamma_tail(a, z))),
    stats.geom: lambda k, p: _counting(k, 1, np.inf, lambda k: _from_hazard(-k * np.log1p(-p))),
    stats.halfcauchy: lambda z: _above(
        0, z, lambda z: _from_both(np.arctan(z) / (math.pi / 2), np.arctan(1 / z) / (math.pi / 2))
    ),
    stats.halfnorm: lambda z: _above(0, z, _half_normal),
    stats.invgamma: lambda z, a: _above(
        0, z, lambda z: _incomplete(gamma_tail(a, 1 / z)).mirrored()
    ),
    stats.laplace: _laplace,
    stats.nbinom: _negative_binomial,
    stats.poisson: _poisson,
    stats.t: _student,
    stats.truncnorm: _truncated_normal,
    stats.uniform: lambda z: _within_unit(z, lambda z: _from_both(z, 1 - z)),
    stats.expon: lambda z: _above(0, z, _from_hazard),
    stats.gumbel_r: lambda z: _from_hazard(np.exp(-z)).mirrored(),
    stats.logistic: lambda z: _symmetric(special.expit, special.log_expit, z),
    stats.lognorm: lambda z, s: _above(0, z, lambda z: _normal(np.log(z) / s)),
    stats.norm: _normal,
    stats.pareto: lambda z, b: _above(1, z, lambda z: _from_hazard(b * np.log(z))),
    stats.rayleigh: lambda z: _above(0, z, lambda z: _from_hazard(z * z / 2)),
    stats.weibull_min: lambda z, c: _above(0, z, lambda z: _from_hazard(z**c)),
}
