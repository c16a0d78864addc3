"""Sums, extremes, statistics and running totals."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pyjdiff._ir import Shape
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import Array, NoRule, implements
from pyjdiff._numpy.elementwise import as_float, as_mask
from pyjdiff._numpy.selection import diagonal, with_axis
from pyjdiff._numpy.shapes import along, concatenate, permuted, reshaped, static
from pyjdiff._tracing.tape import bind, cast, reshape
from pyjdiff._tracing.tracer import wrap


def _axes(ndim: int, axis: Any) -> Shape:
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(static(axis), ndim)))


def _kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _reduce(op: str, a: Any, axis: Any, keepdims: Any, dtype: Any = None) -> Array:
    x = operand(a)
    axes = _axes(x.ndim, axis)
    result = bind(op, (x if dtype is None else cast(x, dtype),), axes)
    return wrap(reshape(result, _kept_shape(x.shape, axes)) if keepdims else result)


def _total_dtype(a: Array, dtype: Any) -> np.dtype[Any]:
    if dtype is not None:
        return np.dtype(dtype)
    return a.dtype if a.dtype.kind == "f" else np.dtype("u8" if a.dtype.kind == "u" else "i8")


@implements(np.sum)
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Array:
    a = as_array(a)
    return _reduce("reduce_sum", a, axis, keepdims, _total_dtype(a, dtype))


@implements(np.max, np.amax)
def _max(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _reduce("reduce_max", a, axis, keepdims)


@implements(np.min, np.amin)
def _min(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _reduce("reduce_min", a, axis, keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _sum(as_mask(a), axis, keepdims=keepdims)


@implements(np.any)
def _any(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _count_nonzero(a, axis, keepdims=keepdims) > 0


@implements(np.all)
def _all(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _count_nonzero(~as_mask(a), axis, keepdims=keepdims) == 0


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(a.ndim, axis))


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Array:
    a = as_float(a)
    return _sum(a, axis, dtype, keepdims=keepdims) / _count(a, axis)


@implements(np.var)
def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Array:
    a = as_float(a)
    centred = a - _mean(a, axis, keepdims=True)
    return _sum(centred * centred, axis, keepdims=keepdims) / max(_count(a, axis) - static(ddof), 0)


@implements(np.std)
def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Array:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _rows(a: Array, axis: Any, keepdims: Any) -> tuple[Array, Shape]:
    """`a` with the reduced axes merged into its first, and the shape of the reduction."""
    axes = _axes(a.ndim, axis)
    rest = [i for i in range(a.ndim) if i not in axes]
    shape = tuple(a.shape[i] for i in rest)
    rows = reshaped(permuted(a, [*axes, *rest]), (_count(a, axis), *shape))
    return rows, _kept_shape(a.shape, axes) if keepdims else shape


@implements(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Array:
    # A tree of products has the right derivatives at zeros, where dividing by a factor has not.
    a = as_array(a)
    rows, shape = _rows(a.astype(_total_dtype(a, dtype)), axis, keepdims)
    while len(rows) > 1:
        half = len(rows) // 2
        products = rows[:half] * rows[half : 2 * half]
        rows = concatenate([products, rows[-1:]]) if len(rows) % 2 else products
    return reshaped(rows, shape) if len(rows) else None


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    rows, shape = _rows(as_float(a), axis, keepdims)
    if not len(rows):
        return None
    rows = np.sort(rows, axis=0)
    middle = _mean(rows[(len(rows) - 1) // 2 : len(rows) // 2 + 1], 0)
    return reshaped(np.where(np.isnan(rows[-1]), rows[-1], middle), shape)


@implements(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    return wrap(bind("cumulative_sum", (cast(operand(a), _total_dtype(a, dtype)),), axis))


@implements(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    a, reach = a.astype(_total_dtype(a, dtype)), 1
    while reach < a.shape[axis]:  # each round doubles the run of factors in every element
        products = a[along(axis, slice(reach, None))] * a[along(axis, slice(-reach))]
        a, reach = concatenate([a[along(axis, slice(reach))], products], axis), 2 * reach
    return a


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return _sum(diagonal(a, offset, axis1, axis2), -1)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    x, ord = as_float(x), static(ord)
    of_vectors = len(_axes(x.ndim, axis)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return np.sqrt(_sum(x * x, axis, keepdims=keepdims))
    if not of_vectors or ord == 0 or x.size == 0:
        raise NoRule(f"ord={ord!r}")
    if math.isinf(ord):
        return (_max if ord > 0 else _min)(abs(x), axis, keepdims=keepdims)
    if ord == 1:
        return _sum(abs(x), axis, keepdims=keepdims)
    return _sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)
