"""Sums, extremes, statistics and running totals."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pyjdiff._ir.program import Shape
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.elementwise import as_float, as_mask, squared_magnitude
from pyjdiff._numpy.handlers import Array, NoRule, implements
from pyjdiff._numpy.integers import guard_items
from pyjdiff._numpy.selection import diagonal, with_axis
from pyjdiff._numpy.shapes import along, concatenate, permuted, reshaped, static
from pyjdiff._trace.tape import bind, cast, reshape
from pyjdiff._trace.tracer import wrap


def _axes(ndim: int, axis: Any) -> Shape:
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(static(axis), ndim)))


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _reduce(op: str, a: Any, axis: Any, keepdims: Any, dtype: Any = None) -> Array:
    x = operand(a)
    axes = _axes(x.ndim, axis)
    result = bind(op, (x if dtype is None else cast(x, dtype),), axes)
    return wrap(reshape(result, kept_shape(x.shape, axes)) if keepdims else result)


def _total_dtype(a: Array, dtype: Any) -> np.dtype[Any]:
    if dtype is not None:
        return np.dtype(dtype)
    return a.dtype if a.dtype.kind in "fc" else np.dtype("u8" if a.dtype.kind == "u" else "i8")


def _masked(a: Array, where: Any, neutral: Any) -> Array:
    return a if where is True else np.where(as_mask(where), a, a.dtype.type(neutral))


def as_initial(initial: Any, dtype: np.dtype[Any]) -> Array:
    guard_items(initial, dtype)
    return as_array(initial).astype(dtype)


@implements(np.sum, complex=True)
def _sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    a = _masked(as_array(a), where, 0)
    total = _reduce("reduce_sum", a, axis, keepdims, _total_dtype(a, dtype))
    return total if initial is None else total + as_initial(initial, total.dtype)


def _extreme(
    op: str,
    /,
    a: Any,
    axis: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    if initial is None:
        return _reduce(op, a, axis, keepdims)
    a = as_array(a)
    rows, shape = as_rows(a, axis, keepdims)
    start = np.broadcast_to(as_initial(initial, a.dtype), (1, *rows.shape[1:]))
    if where is not True:
        # Copies of `initial` would take too large a share of the gradient at a tie.
        neutral = start if a.dtype.kind != "f" else -np.inf if op == "reduce_max" else np.inf
        mask, _ = as_rows(np.broadcast_to(as_mask(where), a.shape), axis, keepdims)
        rows = np.where(mask, rows, neutral)
    return reshaped(_reduce(op, concatenate([start, rows]), 0, False), shape)


implements(np.max, np.amax, complex=True)(functools.partial(_extreme, "reduce_max"))
implements(np.min, np.amin, complex=True)(functools.partial(_extreme, "reduce_min"))


def _minmax(
    a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
) -> tuple[Array, ...]:
    starts = initial if type(initial) is tuple else (initial, initial)
    return tuple(
        _extreme(op, a, axis, keepdims=keepdims, initial=start, where=where)
        for op, start in zip(("reduce_min", "reduce_max"), starts)
    )


if hasattr(np, "minmax"):  # from NumPy 2.6 on
    implements(np.minmax, complex=True)(_minmax)


@implements(np.count_nonzero, complex=True)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _sum(as_mask(a), axis, keepdims=keepdims)


@implements(np.any, complex=True)
def _any(a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Array:
    return _sum(as_mask(a), axis, keepdims=keepdims, where=where) > 0


@implements(np.all, complex=True)
def _all(a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Array:
    return _sum(~as_mask(a), axis, keepdims=keepdims, where=where) == 0


def _count(a: Array, axis: Any, keepdims: Any = False, where: Any = True) -> Array:
    if where is True:
        return math.prod(a.shape[i] for i in _axes(a.ndim, axis))
    count = _sum(np.broadcast_to(as_mask(where), a.shape), axis, keepdims=keepdims)
    return count.astype(np.finfo(a.dtype).dtype)


@implements(np.mean, rounds=True, complex=True)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True
) -> Array:
    a = as_float(a)
    return _sum(a, axis, dtype, keepdims=keepdims, where=where) / _count(a, axis, keepdims, where)


@implements(np.var, rounds=True, complex=True)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise NoRule(f"dtype={np.dtype(dtype)}")
    a = as_float(a)
    mean = _mean(a, axis, dtype, keepdims=True, where=where) if mean is None else as_array(mean)
    if mean.dtype.kind == "c" and a.dtype.kind != "c":  # NumPy squares without a conjugate
        raise NoRule("a complex mean of real numbers")
    centred = _masked(a - mean, where, 0)
    freedom = _count(a, axis, keepdims, where) - static(ddof if correction is None else correction)
    freedom = max(freedom, 0) if where is True else np.maximum(freedom, 0)
    return _sum(squared_magnitude(centred), axis, dtype, keepdims=keepdims) / freedom


@implements(np.std, rounds=True, complex=True)
def _std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
    return np.sqrt(_var(a, axis, dtype, **options))


def as_rows(a: Array, axis: Any, keepdims: Any) -> tuple[Array, Shape]:
    """`a` with the reduced axes merged into its first, and the shape of the reduction."""
    axes = _axes(a.ndim, axis)
    rest = [i for i in range(a.ndim) if i not in axes]
    shape = tuple(a.shape[i] for i in rest)
    rows = reshaped(permuted(a, [*axes, *rest]), (_count(a, axis), *shape))
    return rows, kept_shape(a.shape, axes) if keepdims else shape


@implements(np.prod, complex=True)
def _prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    # A tree of products has the right derivatives at zeros, where dividing by a factor has not.
    a = _masked(as_array(a), where, 1)
    rows, shape = as_rows(a.astype(_total_dtype(a, dtype)), axis, keepdims)
    if initial is not None:
        start = np.broadcast_to(as_initial(initial, rows.dtype), (1, *rows.shape[1:]))
        rows = concatenate([start, rows], dtype=rows.dtype)
    return reshaped(reduced_in_pairs(np.multiply, rows), shape) if len(rows) else None


def reduced_in_pairs(ufunc: np.ufunc, rows: Array) -> Array:
    """`ufunc.reduce` with `keepdims`, for an associative `ufunc`."""
    while len(rows) > 1:
        half = len(rows) // 2
        pairs = ufunc(rows[:half], rows[half : 2 * half])
        rows = concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    return rows


@implements(np.median, complex=True)
def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    rows, shape = as_rows(as_float(a), axis, keepdims)
    if not len(rows):
        return None
    rows = np.sort(rows, axis=0)
    middle = _mean(rows[(len(rows) - 1) // 2 : len(rows) // 2 + 1], 0)
    return reshaped(np.where(np.isnan(rows[-1]), rows[-1], middle), shape)


@implements(np.cumsum, complex=True)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    return wrap(bind("cumulative_sum", (cast(operand(a), _total_dtype(a, dtype)),), axis))


@implements(np.cumprod, complex=True)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    return accumulated(np.multiply, a.astype(_total_dtype(a, dtype)), axis)


def accumulated(ufunc: np.ufunc, a: Array, axis: int) -> Array:
    """`ufunc.accumulate`, for an associative `ufunc`."""
    reach = 1
    while reach < a.shape[axis]:  # each round doubles the run of terms in every element
        products = ufunc(a[along(axis, slice(reach, None))], a[along(axis, slice(-reach))])
        a, reach = concatenate([a[along(axis, slice(reach))], products], axis), 2 * reach
    return a


def _define_cumulative(f: Any, accumulate: Any, neutral: int) -> None:
    def handler(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
    ) -> Array:
        x, axis = with_axis(x, axis)
        totals = accumulate(x, axis, dtype)
        start = np.full(kept_shape(x.shape, (axis,)), neutral, totals.dtype)
        return concatenate([start, totals], axis) if include_initial else totals

    implements(f, complex=True)(handler)


_define_cumulative(np.cumulative_sum, _cumsum, 0)
_define_cumulative(np.cumulative_prod, _cumprod, 1)


@implements(np.trace, complex=True)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return _sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.norm, complex=True, rounds=True)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    x, ord = as_float(x), static(ord)
    of_vectors = len(_axes(x.ndim, axis)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return np.sqrt(_sum(squared_magnitude(x), axis, keepdims=keepdims))
    if x.size == 0:
        return None
    if not of_vectors:
        axes = (0, 1) if axis is None else static(axis)
        norms = as_array(np.linalg.matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord))
        return reshaped(norms, kept_shape(x.shape, _axes(x.ndim, axes))) if keepdims else norms
    if ord == 0:
        return _sum(x != 0, axis, np.finfo(x.dtype).dtype, keepdims=keepdims)
    if math.isinf(ord):
        return _reduce("reduce_max" if ord > 0 else "reduce_min", abs(x), axis, keepdims)
    if ord == 1:
        return _sum(abs(x), axis, keepdims=keepdims)
    return _sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)
