"""Functions of NumPy, SciPy and xarray, called on both traced values and DataArrays."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from pyjdiff._base.libraries import package_of
from pyjdiff._capture.labelled import meet
from pyjdiff._capture.library_calls import call_other, check_numpy_call
from pyjdiff._capture.unhooked import before_using
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.labelled.arrays import by_position, call_on_arrays, labelled_like, untraced
from pyjdiff._ext.xarray.arithmetic import (
    REDUCTIONS,
    RUNNING,
    elementwise,
    frozen,
    product,
    reduce,
    select,
)
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_tracers
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.labels import LABELS, is_labelled
from pyjdiff._trace.tracer import ARRAY, peek

Function = Callable[..., Any]

#: NumPy hands these to the method of that name.
_DELEGATED = {id(getattr(np, name)): name for name in (*REDUCTIONS[:-1], *RUNNING)}
_DELEGATED |= {id(np.amin): "min", id(np.amax): "max"}
_ELEMENTWISE = frozenset(map(id, (np.clip, np.round, np.around)))


def call_library(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy or SciPy, for arguments in which labels and tracers `meet`."""
    if f is np.matmul and len(args) == 2 and not kwargs:
        return product(*args)
    is_ufunc = isinstance(f, np.ufunc) and f.signature is None and f.nout == 1
    if "out" not in kwargs and ((is_ufunc and len(args) == f.nin) or id(f) in _ELEMENTWISE):
        return elementwise(f, *args, **kwargs)
    if (f is np.transpose or f is np.squeeze) and args and id(args[0]) in LABELS:
        return select(args[0], lambda positions: f(positions, *args[1:], **kwargs))
    name = _DELEGATED.get(id(f))
    if name and 0 < len(args) <= 2 and id(args[0]) in LABELS and kwargs.keys() <= {"axis", "ddof"}:
        ddof = {"ddof": 0} if name in ("std", "var") else {}
        return reduce(name, args[0], **{"axis": (*args, None)[1]} | ddof | kwargs)
    return call_on_arrays(f, args, kwargs)


def as_elements(value: Any) -> Any:
    """For xarray, which would keep a traced number as an object, and lose a tracer's labels."""

    def element(tracer: Any) -> Any:
        is_array = tracer._kind is ARRAY and id(tracer) not in LABELS
        return tracer if is_array else frozen(tracer, "xarray")

    return map_tracers(element, value) if holds_tracer(value) else value


def given_to(container: Any, value: Any, key: Any = None) -> Any:
    """What to index `container` with, or to store in its item or attribute `key`."""
    if package_of(type(container)) != "xarray":  # it is of a subclass
        return value
    if key is not None:
        before_using(container, value)
    return as_elements(value)


def call_xarray(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function or a method of xarray."""
    name = getattr(f, "__name__", None)
    is_dot = name == "dot" and type(f) is MethodType and is_labelled(f.__self__)
    if is_dot and len(args) == 1 and not kwargs and meet(pair := (f.__self__, args[0])):
        check_numpy_call(f, pair, {})
        return product(*pair)
    data = args[0] if args else kwargs.get("data")
    if name == "DataArray" and id(data) not in LABELS and holds_tracer(lift_all(data)):
        options = {key: frozen(x, name) for key, x in kwargs.items() if key != "data"}
        values = by_position(data) if is_labelled(data) else as_array(lift_all(data))
        plain = untraced(data) if is_labelled(data) else np.array(peek(values))
        return labelled_like(run_plain(f, plain, *frozen(args[1:], name), **options), values)
    return call_watched(call_other, f, *as_elements(args), **as_elements(kwargs))
