"""`reduce`, `accumulate`, `outer` and `at` of ufuncs."""

from typing import Any

import numpy as np

from pyjdiff._errors import name_of
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import HANDLERS, call_without_rule, dispatch
from pyjdiff._numpy.indexing import add_at

_REDUCE: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max}
_REDUCE |= {np.minimum: np.min, np.logical_and: np.all, np.logical_or: np.any}
_ACCUMULATE: dict[Any, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}


def call_method(ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`method` of `ufunc`, for lifted arguments among which is a tracer."""
    equivalent = {"reduce": _REDUCE, "accumulate": _ACCUMULATE}.get(method, {}).get(ufunc)
    if equivalent is not None:
        return dispatch(equivalent, args, kwargs if len(args) > 1 else {"axis": 0, **kwargs})
    if method in ("reduce", "accumulate") and getattr(ufunc, method) in HANDLERS:
        return dispatch(getattr(ufunc, method), args, kwargs)
    if method == "outer" and len(args) == 2:
        a, b = map(as_array, args)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **kwargs)
    if method == "at" and ufunc in (np.add, np.subtract) and len(args) == 3:
        return add_at(args[0], args[1], args[2] if ufunc is np.add else -as_array(args[2]))
    return call_without_rule(getattr(ufunc, method), f"{name_of(ufunc)}.{method}", args, kwargs)
