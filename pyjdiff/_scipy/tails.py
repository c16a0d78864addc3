"""The distribution functions that have a closed form, at location 0 and scale 1."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from pyjdiff._numpy.dispatch import Array


class Tails(NamedTuple):
    """Each is computed by itself, since a complement or a logarithm would lose a far tail."""

    cdf: Array
    sf: Array
    logcdf: Array
    logsf: Array


def _symmetric(cdf: Callable[..., Array], logcdf: Callable[..., Array], z: Array) -> Tails:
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
    inside = tails(np.where(is_inside, z, start + 1))
    return Tails(*[np.where(is_inside, *pair) for pair in zip(inside, (0, 1, -np.inf, 0))])


def _gumbel(z: Array) -> Tails:
    mirrored = _from_hazard(np.exp(-z))
    return Tails(mirrored.sf, mirrored.cdf, mirrored.logsf, mirrored.logcdf)


#: Each takes the variable and then the distribution's shapes, all of which must be positive.
TAILS: dict[Any, Callable[..., Tails]] = {
    stats.expon: lambda z: _above(0, z, _from_hazard),
    stats.gumbel_r: _gumbel,
    stats.logistic: lambda z: _symmetric(special.expit, special.log_expit, z),
    stats.lognorm: lambda z, s: _above(0, z, lambda z: _normal(np.log(z) / s)),
    stats.norm: _normal,
    stats.pareto: lambda z, b: _above(1, z, lambda z: _from_hazard(b * np.log(z))),
    stats.rayleigh: lambda z: _above(0, z, lambda z: _from_hazard(z * z / 2)),
    stats.weibull_min: lambda z, c: _above(0, z, lambda z: _from_hazard(z**c)),
}
