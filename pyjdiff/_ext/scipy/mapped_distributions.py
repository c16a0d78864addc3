"""SciPy's own distributions on mapped values: under `vmap`, and in the function of a solver.

Its code picks out the valid elements, which would give each member another shape. Here all the
elements are computed and then masked. Each distribution's own formulas are traced as they are.
"""

import functools
import sys
from types import MethodType
from typing import Any

import numpy as np
from scipy import stats

from pyjdiff._base.trees import items_within
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.callees import intercept, with_hooks
from pyjdiff._capture.on_demand import reaches_gradient
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.stand_ins import call_library
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import HANDLERS, Array, Function, NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import Tracer, node_of


def _if_mapped(tape: Tape, f: Function, masked: Function) -> Any:
    """What calls `masked` in place of `f` on mapped values; or None, where there can be none."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = items_within(given := lift_all((args, kwargs)))
        if any(type(x) is Tracer and node_of(x).is_mapped for x in leaves):
            try:
                with np.errstate(all="ignore"):
                    return masked(*given[0], **given[1])
            except NoRule as reason:
                refuse_function(f"A distribution with {reason}, on mapped values,")
        if reaches_gradient(tape, f, (*args, *kwargs.values())):
            return with_hooks(f)(*args, **kwargs)
        return call_watched(call_library, f, *args, **kwargs)

    return call if tape.open_regions & tape.mapped_regions else None


#: For each method of a point, its results below the support and above it.
_OUTSIDE = {
    "pdf": (0, 0),
    "logpdf": (-np.inf, -np.inf),
    "cdf": (0, 1),
    "logcdf": (-np.inf, 0),
    "sf": (1, 0),
    "logsf": (0, -np.inf),
}


def _method(distribution: Any, name: str, /, *args: Any, **kwargs: Any) -> Array:
    x, *rest = args or [kwargs.pop("x" if name in _OUTSIDE else "q")]
    shapes, loc, scale = distribution._parse_args(*rest, **kwargs)
    x, loc, scale, *shapes = map(as_double, (x, loc, scale, *shapes))

    def own(method: str, *points: Array) -> Any:
        return intercept(getattr(distribution, method))(*points, *shapes)

    def formula(z: Array) -> Array:
        operands = np.broadcast_arrays(z, *shapes)
        found = intercept(getattr(distribution, f"_{name}"))(*[y.ravel() for y in operands])
        return np.broadcast_to(found, operands[0].size).reshape(operands[0].shape)

    require(own("_argcheck") & (scale > 0), "parameters that are not valid")
    low, high = map(as_double, own("_get_support"))
    if name not in _OUTSIDE:
        is_inside, ends = (x > 0) & (x < 1), (low, high) if name == "ppf" else (high, low)
        outside = np.where(x == 0, ends[0], np.where(x == 1, ends[1], np.nan))
        return (loc + scale * np.where(is_inside, formula(np.where(is_inside, x, 0.5)), outside))[
            ()
        ]
    z, (below, above) = (x - loc) / scale, _OUTSIDE[name]
    is_inside = own("_support_mask" if name.endswith("pdf") else "_open_support_mask", z)
    middle = np.where(low > -np.inf, low + np.minimum((high - low) / 2, 1), np.minimum(high - 1, 0))
    y = formula(np.where(is_inside, z, stopped(middle)))
    y = y / scale if name == "pdf" else y - np.log(scale) if name == "logpdf" else y
    outside = np.where(np.isnan(z), np.nan, np.where(z >= high, above, below))
    return np.where(is_inside, y, outside)[()]


_METHODS = {getattr(stats.rv_continuous, name): name for name in (*_OUTSIDE, "ppf", "isf")}


@replaces(methods_of=[stats.rv_continuous])
def _continuous(tape: Tape, f: Any) -> Any:
    if type(f) is not MethodType or f.__func__ not in _METHODS or f in HANDLERS:
        return None
    return _if_mapped(tape, f, functools.partial(_method, f.__self__, _METHODS[f.__func__]))


def _apply_where(
    cond: Any, args: Any, f1: Function, f2: Any = None, /, *, fill_value: Any = None, xp: Any = None
) -> Array:
    """SciPy does the same for libraries whose arrays have fixed shapes."""
    cond, *args = np.broadcast_arrays(
        *map(as_array, (cond, *(args if type(args) is tuple else [args])))
    )
    flat = [x.ravel() for x in args]
    first, second = (
        fill_value
        if f is None
        else np.broadcast_to(intercept(f)(*flat), cond.size).reshape(cond.shape)
        for f in (f1, f2)
    )
    return np.where(cond, first, second)


def _all_valid(cond: Any, *args: Any) -> list[Array]:
    require(cond, "elements that are not valid")
    return [x.ravel() for x in np.broadcast_arrays(*map(as_array, (*args, cond)))[:-1]]


def _mask(module: str, name: str, masked: Function) -> None:
    """These helpers are private, so a release may lack them."""
    if (f := getattr(sys.modules.get(module), name, None)) is not None:
        replaces(f)(lambda tape, f: _if_mapped(tape, f, masked))


_mask("scipy._lib.array_api_extra", "apply_where", _apply_where)
_mask("scipy.stats._distn_infrastructure", "argsreduce", _all_valid)
