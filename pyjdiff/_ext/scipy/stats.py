"""`scipy.stats`: the methods of distributions, called directly or frozen."""

import functools
from typing import Any

import numpy as np
from scipy import special, stats

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy import mapped_distributions, multivariate  # noqa: F401
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.densities import DENSITIES
from pyjdiff._ext.scipy.probabilities import OFF_CENTRE, log_normal_mass
from pyjdiff._ext.scipy.tails import TAILS, Tails
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import holds_tracer, lift_all
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import (
    HANDLERS,
    Array,
    Function,
    NoRule,
    implements,
    implements_rounding,
)
from pyjdiff._numpy.shapes import static


def _define(distribution: Any, method: str) -> None:
    variable = "k" if isinstance(distribution, stats.rv_discrete) else "x"
    names = [variable, *(distribution.shapes or "").replace(",", "").split(), "loc", "scale"]

    @implements_rounding(getattr(distribution, method))
    def handler(*args: Any, **kwargs: Any) -> Array:
        given = {"loc": 0, "scale": 1} | dict(zip(names, args)) | kwargs
        x, *shapes, loc, scale = [as_double(given[name]) for name in names]
        z = (x - loc) / scale
        if method in Tails._fields:
            density = DENSITIES[distribution](np.float64(1), *shapes)  # for which shapes are valid
            result = getattr(TAILS[distribution](z, *shapes), method)
        else:
            density, is_log = DENSITIES[distribution](z, *shapes), method.startswith("log")
            result = density.logarithm() - np.log(scale) if is_log else density.value() / scale
        return np.where(density.valid & (scale > 0) & ~np.isnan(z), result, np.nan)


for _distribution in DENSITIES:
    _name = "pmf" if isinstance(_distribution, stats.rv_discrete) else "pdf"
    for _method in (_name, f"log{_name}", *(Tails._fields if _distribution in TAILS else ())):
        _define(_distribution, _method)
    # The frozen object only keeps its parameters, so they may as well be traced.
    implements(_distribution, direct=True)(_distribution.freeze)


@implements_rounding(stats.norm.ppf)
def _normal_quantile(q: Any, loc: Any = 0, scale: Any = 1) -> Array:
    q, loc, scale = map(as_double, (q, loc, scale))
    return np.where(scale > 0, loc + scale * special.ndtri(q), np.nan)


def _truncated_normal_quantile(
    sign: int, q: Any, a: Any, b: Any, loc: Any = 0, scale: Any = 1
) -> Array:
    """With a `sign` of -1, `q` is the upper tail. SciPy's own code has no fixed shapes."""
    q, a, b, loc, scale = map(as_double, (q, a, b, loc, scale))
    a, b = (a, b) if sign > 0 else (-b, -a)
    mass = log_normal_mass(a, b)
    lower = np.logaddexp(special.log_ndtr(a), np.log(q) + mass)
    upper = np.logaddexp(special.log_ndtr(-b), np.log1p(-q) + mass)
    is_lower = lower < upper + OFF_CENTRE
    z = np.where(is_lower, sign, -sign) * special.ndtri_exp(np.where(is_lower, lower, upper))
    return np.where((scale > 0) & (a < b) & (q >= 0) & (q <= 1), loc + scale * z, np.nan)


implements_rounding(stats.truncnorm.ppf)(functools.partial(_truncated_normal_quantile, 1))
implements_rounding(stats.truncnorm.isf)(functools.partial(_truncated_normal_quantile, -1))


@implements_rounding(stats.entropy)
def _entropy(pk: Any, qk: Any = None, base: Any = None, axis: Any = 0) -> Array:
    given = [np.atleast_1d(as_double(p)) for p in (pk, qk) if p is not None]
    masses = np.broadcast_arrays(*given)
    if not masses[0].size or given[0].ndim != given[-1].ndim:
        raise NoRule("an empty array, or two of different ranks,")
    shares = [p / np.sum(p, static(axis), keepdims=True) for p in masses]
    total = np.sum((special.entr if qk is None else special.rel_entr)(*shares), static(axis))
    require(base is None or ~(as_double(base) <= 0), "a base that is not positive")
    return total if base is None else total / np.log(as_double(base))


# Frozen distributions

_METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf")
_FROZEN = (type(stats.norm()), type(stats.poisson(1)))
#: A frozen distribution holds a copy of the public one.
_PUBLIC = {(type(d), d.a, d.b): d for d in DENSITIES}


def _call_unfrozen(name: str, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = frozen.dist
    if not holds_tracer(lift_all((args, kwargs, frozen.args, frozen.kwds))):
        return getattr(frozen, name)(*args, **kwargs)
    method = getattr(_PUBLIC.get((type(own), own.a, own.b), own), name)
    return intercept(method)(*args, *kwargs.values(), *frozen.args, **frozen.kwds)


def _call_unbound(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(method, args, kwargs)


def methods_of(cls: type) -> dict[str, Function]:
    """What the user's code calls in place of the methods of a class of `scipy.stats`."""
    methods = {name: getattr(cls, name) for name in _METHODS if hasattr(cls, name)}
    if cls in _FROZEN:
        return {name: functools.partial(_call_unfrozen, name) for name in methods}
    return {
        name: functools.partial(_call_unbound, m) for name, m in methods.items() if m in HANDLERS
    }
