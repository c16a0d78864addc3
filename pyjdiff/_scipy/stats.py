"""`scipy.stats`: the methods of distributions, called directly or frozen."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from pyjdiff._numpy.dispatch import HANDLERS, Array, dispatch, holds_tracer, implements, lift_all
from pyjdiff._scipy import multivariate  # noqa: F401
from pyjdiff._scipy.arrays import as_double
from pyjdiff._scipy.densities import DENSITIES

#: (standardised variable, scale, *shapes) -> (result, whether the shapes are valid).
Formula = Callable[..., tuple[Array, Array]]


def _define(method: Any, formula: Formula) -> None:
    distribution = method.__self__
    shapes = distribution.shapes.split(", ") if distribution.shapes else []
    variable = "k" if isinstance(distribution, stats.rv_discrete) else "x"
    names = [variable, *shapes, "loc", "scale"]

    @implements(method)
    def handler(*args: Any, **kwargs: Any) -> Array:
        given = {"loc": 0, "scale": 1} | dict(zip(names, args)) | kwargs
        x, *parameters, loc, scale = [as_double(given[name]) for name in names]
        z = (x - loc) / scale
        result, is_valid = formula(z, scale, *parameters)
        return np.where(is_valid & (scale > 0) & ~np.isnan(z), result, np.nan)


def _define_density(distribution: Any) -> None:
    def value(z: Array, scale: Array, *shapes: Array) -> tuple[Array, Array]:
        density = DENSITIES[distribution](z, *shapes)
        return density.value() / scale, density.valid

    def logarithm(z: Array, scale: Array, *shapes: Array) -> tuple[Array, Array]:
        density = DENSITIES[distribution](z, *shapes)
        return density.logarithm() - np.log(scale), density.valid

    name = "pmf" if isinstance(distribution, stats.rv_discrete) else "pdf"
    _define(getattr(distribution, name), value)
    _define(getattr(distribution, f"log{name}"), logarithm)
    # The frozen object only keeps its parameters, so they may as well be traced.
    implements(distribution, direct=True)(lambda *args, **kwargs: distribution(*args, **kwargs))


for _distribution in DENSITIES:
    _define_density(_distribution)
_define(stats.norm.cdf, lambda z, _: (special.ndtr(z), True))
_define(stats.norm.sf, lambda z, _: (special.ndtr(-z), True))
_define(stats.norm.logcdf, lambda z, _: (special.log_ndtr(z), True))
_define(stats.norm.logsf, lambda z, _: (special.log_ndtr(-z), True))


# Frozen distributions

_METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf")
_FROZEN = (type(stats.norm()), type(stats.poisson(1)))
#: A frozen distribution holds a copy of the public one.
_PUBLIC = {(type(d), d.a, d.b): d for d in DENSITIES}


def _call_unfrozen(name: str, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = frozen.dist
    if not holds_tracer(lift_all((args, kwargs, frozen.args, frozen.kwds))):
        return getattr(frozen, name)(*args, **kwargs)
    method = getattr(_PUBLIC.get((type(own), own.a, own.b), own), name)
    return dispatch(method, (*args, *kwargs.values(), *frozen.args), frozen.kwds)


def _call_unbound(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(method, args, kwargs)


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """What the user's code calls in place of the methods of a class of `scipy.stats`."""
    methods = {name: getattr(cls, name) for name in _METHODS if hasattr(cls, name)}
    if cls in _FROZEN:
        return {name: functools.partial(_call_unfrozen, name) for name in methods}
    return {
        name: functools.partial(_call_unbound, m) for name, m in methods.items() if m in HANDLERS
    }
