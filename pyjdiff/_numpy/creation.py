"""Making arrays: conversion, copies, and filling."""

import functools
from typing import Any

import numpy as np

from pyjdiff._numpy.containers import ArrayLike, holds_tracer, lift_all, peek_all
from pyjdiff._numpy.conversions import as_numbers, is_convertible
from pyjdiff._numpy.handlers import Array, NoRule, implements
from pyjdiff._numpy.integers import guard_items
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.session import plain_array
from pyjdiff._trace.tape import Value, bind, bind_known, cast, reshape
from pyjdiff._trace.tracer import (
    ARRAY,
    PYTHON_NUMBER,
    Tracer,
    kind_of,
    node_of,
    peek,
    view_of,
    wrap,
)
from pyjdiff._trace.views import Part


def operand(x: Any) -> Value:
    """Anything array-like, nested lists of tracers included, as a value of the IR."""
    if type(x) is Tracer:
        return node_of(x)
    if isinstance(x, ArrayLike):
        return operand(x.as_array())
    if is_convertible(x):
        return operand(as_numbers(x))
    if isinstance(x, (list, tuple)) and holds_tracer(x):
        return _assemble(x, run_plain(np.array, peek_all(x)))
    array = plain_array(x)
    if array.dtype == object and array.size and holds_tracer(items := lift_all(array.tolist())):
        return operand(items)
    return array


def _assemble(x: Any, value: Any) -> Value:
    """The nested sequence `x`, of which NumPy made `value`."""
    if not (isinstance(x, (list, tuple)) and holds_tracer(x)):
        return cast(operand(x), value.dtype) if holds_tracer(x) else value
    rows = [reshape(_assemble(item, value[i]), (1, *value.shape[1:])) for i, item in enumerate(x)]
    return bind_known("concatenate", (bind("tuple", rows),), value, 0)


def as_array(x: Any) -> Array:
    """`np.asarray` for handlers."""
    return x if type(x) is Tracer and x._kind is ARRAY else wrap(operand(x))


def converted(x: Any, dtype: Any = None) -> Array:
    """`np.asarray(x, dtype)` for handlers."""
    if dtype is None:
        return as_array(x)
    if isinstance(x, (list, tuple)) and holds_tracer(x):  # each item is converted by itself
        guard_items(x, np.dtype(dtype))
        return wrap(_assemble(x, run_plain(np.array, peek_all(x), dtype)))
    if kind_of(x) is PYTHON_NUMBER and type(x) is Tracer and x.dtype.kind == "f":
        guard_items(x, np.dtype(dtype))
    x = as_array(x)
    return x if x.dtype == dtype else wrap(cast(operand(x), np.dtype(dtype)))


@implements(np.array, np.asarray, np.asanyarray, complex=True)
def _array(
    object: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    copy: Any = None,
    subok: bool = False,
    ndmin: int = 0,
) -> Array:
    if dtype is not None and np.dtype(dtype).kind == "O":
        raise NoRule("dtype=object")
    array = converted(object, dtype)
    return array if array.ndim >= ndmin else array[(None,) * (ndmin - array.ndim)]


implements(np.ascontiguousarray, np.asfortranarray, complex=True)(
    lambda a, dtype=None: _array(a, dtype, ndmin=1)
)
implements(np.copy, complex=True)(lambda a, order="K", subok=False: as_array(a))
implements(np.astype, complex=True)(lambda x, dtype, *, copy=True: converted(x, np.dtype(dtype)))
implements(np.ndarray.astype, complex=True)(
    lambda a, dtype, order="K", casting=None, subok=True, copy=True: converted(a, np.dtype(dtype))
)


def _part(name: str, val: Any, of_reals: Array) -> Array:
    val = as_array(val)
    return view_of(val, [Part(name)]) if val.dtype.kind == "c" else of_reals


implements(np.real, complex=True)(lambda val: _part("real", val, as_array(val)))
implements(np.imag, complex=True)(lambda val: _part("imag", val, None))

_SCALAR_TYPES = (np.float32, np.float64, np.complex64, np.complex128, np.bool_, np.int32, np.int64)
for _type in _SCALAR_TYPES:
    implements(_type, complex=True)(functools.partial(converted, dtype=_type))


@implements(np.full, complex=True)
def _full(shape: Any, fill_value: Array, dtype: Any = None, order: Any = "C") -> Array:
    return np.broadcast_to(converted(fill_value, dtype), shape)


@implements(np.full_like, complex=True)
def _full_like(
    a: Array, fill_value: Array, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Array:
    like = np.asarray(peek_all(a))
    return _full(like.shape if shape is None else shape, fill_value, dtype or like.dtype)


def _describes(f: Any) -> None:
    """`f` looks at the shape and dtype of its first argument, or only shows it."""

    def handler(a: Any, *args: Any, **kwargs: Any) -> Any:
        return f(peek_all(a), *args, **kwargs)

    implements(f, direct=True, complex=True)(handler)


_f: Any
for _f in (np.zeros_like, np.ones_like, np.empty_like, np.shape, np.ndim, np.size, np.isscalar):
    _describes(_f)
for _f in (np.iscomplexobj, np.isrealobj, np.iterable, np.array2string, np.array_str):
    _describes(_f)
implements(np.result_type, direct=True, complex=True)(
    lambda *args: np.result_type(*map(peek, args))
)
