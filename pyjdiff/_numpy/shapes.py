"""Functions that rearrange, join and split arrays."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pyjdiff._ir.program import Shape
from pyjdiff._numpy.arguments import common_dtype
from pyjdiff._numpy.containers import map_tracers
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import Array, NoRule, implements
from pyjdiff._numpy.inherited import inherit, own_code
from pyjdiff._trace.tape import bind, cast
from pyjdiff._trace.tracer import Tracer, freeze, node_of, view_of, wrap
from pyjdiff._trace.views import Broadcast, Permute, Reshape, Slice


def static(value: Any) -> Any:
    """An argument that shapes the program, such as a size or an axis."""
    return map_tracers(lambda tracer: freeze(tracer, "A size or an axis"), value)


def _stand_in(shape: Shape) -> Any:
    """An array of `shape` with no memory, on which NumPy can work out the shape of a result."""
    return np.broadcast_to(np.False_, shape)


def reshaped(a: Array, shape: Sequence[int]) -> Array:
    return view_of(a, [Reshape(tuple(shape))]) if type(a) is Tracer else a.reshape(shape)


def permuted(a: Array, axes: Sequence[int]) -> Array:
    return view_of(a, [Permute(tuple(axes))]) if type(a) is Tracer else a.transpose(axes)


def along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


@implements(np.reshape, complex=True)
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: Any = None) -> Array:
    a = as_array(a)
    target = np.empty(a.shape, "V0").reshape(static(shape)).shape
    order = (order or "C").upper()
    # The other orders follow the memory layout, which a program does not fix.
    if order not in ("C", "F") and sum(size > 1 for size in a.shape) > 1:
        raise NoRule(f"order={order!r}")
    return reshaped(a.T, target[::-1]).T if order == "F" else reshaped(a, target)


implements(np.ravel, complex=True)(lambda a, order="C": _reshape(a, -1, order))


def _keeps_order(f: Any) -> None:
    """`f` only adds or drops axes of size 1."""

    def handler(a: Any, *args: Any, **kwargs: Any) -> Array:
        a = as_array(a)
        return reshaped(a, f(_stand_in(a.shape), *static(args), **static(kwargs)).shape)

    def for_each(*arrays: Any) -> Any:
        results = tuple(map(handler, arrays))
        return results if len(results) > 1 else results[0]

    implements(f, complex=True)(for_each if f.__name__.startswith("atleast") else handler)


_f: Any
for _f in (np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _keeps_order(_f)


def _permutes(f: Any) -> None:
    def handler(a: Any, *args: Any, **kwargs: Any) -> Array:
        a = as_array(a)
        axes = np.empty(range(a.ndim), "V0")  # each axis is known by its size
        return permuted(a, f(axes, *static(args), **static(kwargs)).shape)

    implements(f, complex=True)(handler)


for _f in (np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose):
    _permutes(_f)


@implements(np.broadcast_to, complex=True)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    target = Broadcast(_stand_in(static(shape)).shape)
    return view_of(as_array(array), [target], writeable=False)


@implements(np.broadcast_arrays, complex=True)
def _broadcast_arrays(*args: Any, subok: bool = False) -> list[Array]:
    arrays = [as_array(arg) for arg in args]
    shape = np.broadcast_shapes(*[a.shape for a in arrays])
    return [a if a.shape == shape else _broadcast_to(a, shape) for a in arrays]


@implements(np.flip, complex=True)
def _flip(m: Any, axis: Any = None) -> Array:
    m = as_array(m)
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(static(axis), m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    parts = [as_array(a) for a in arrays]
    if axis is None:
        parts, axis = [np.ravel(part) for part in parts], 0
    dtype = np.result_type(*[p.dtype for p in parts]) if dtype is None else np.dtype(dtype)
    values = bind("tuple", [cast(operand(part), dtype) for part in parts])
    return wrap(bind("concatenate", (values,), normalize_axis_index(static(axis), parts[0].ndim)))


@implements(np.concatenate, complex=True)
def _concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    """Python's numbers, which it takes with `axis=None`, have no say in the dtype."""
    if axis is None and dtype is None:
        dtype = common_dtype(*arrays)
    return concatenate(arrays, axis, dtype=dtype)


@implements(np.stack, complex=True)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    parts = [as_array(a) for a in arrays]
    shape = np.expand_dims(_stand_in(parts[0].shape), static(axis)).shape
    return concatenate([reshaped(part, shape) for part in parts], axis, dtype=dtype)


inherit(np.hstack, np.vstack, np.dstack, np.diff, np.flipud, np.fliplr, np.rot90, complex=True)
inherit(np.unstack, np.vsplit, np.hsplit, np.dsplit, complex=True)
implements(getattr(np, "row_stack", np.vstack))(own_code(np.vstack))
implements(np.append, complex=True)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.column_stack, complex=True)
def _column_stack(tup: Any) -> Array:
    parts = [as_array(a) for a in tup]
    return concatenate([p if p.ndim > 1 else reshaped(p, (p.size, 1)) for p in parts], 1)


@implements(np.split, np.array_split, complex=True)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    a = as_array(ary)
    axis = normalize_axis_index(static(axis), a.ndim)
    runs = np.array_split(np.arange(a.shape[axis]), static(indices_or_sections))
    sizes = tuple(len(run) for run in runs)
    if type(a) is not Tracer or sum(sizes) != a.shape[axis]:  # the pieces overlap
        return [
            a[along(axis, slice(run[0], run[-1] + 1) if len(run) else slice(0))] for run in runs
        ]
    pieces = bind("split_axis", (node_of(a),), axis, sizes)
    views = []
    for index, stop in enumerate(itertools.accumulate(sizes)):
        piece = bind("getindex", (pieces,), index)
        start = tuple(stop - sizes[index] if i == axis else 0 for i in range(a.ndim))
        views.append(view_of(a, [Slice(start, (1,) * a.ndim, piece.shape)], node=piece))
    return views


@implements(np.tile, complex=True)
def _tile(A: Any, reps: Any) -> Array:
    a, reps = as_array(A), [max(operator.index(n), 0) for n in np.atleast_1d(static(reps))]
    shape = (1,) * (len(reps) - a.ndim) + a.shape
    pairs = list(zip([1] * (a.ndim - len(reps)) + reps, shape))
    spaced = reshaped(a, [n for _, size in pairs for n in (1, size)])
    return reshaped(_broadcast_to(spaced, sum(pairs, ())), [math.prod(pair) for pair in pairs])


@implements(np.roll, complex=True)
def _roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a = as_array(a)
    if axis is None:
        return reshaped(_roll(np.ravel(a), shift, 0), a.shape)
    for amount, along_axis in np.broadcast(static(shift), static(axis)):
        along_axis = normalize_axis_index(along_axis, a.ndim)
        cut = -int(amount) % (a.shape[along_axis] or 1)
        parts = a[along(along_axis, slice(cut, None))], a[along(along_axis, slice(cut))]
        a = concatenate(parts, along_axis)
    return a


@implements(np.meshgrid, complex=True)
def _meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: str = "xy") -> list[Array]:
    vectors = [np.ravel(as_array(x)) for x in xi]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    spread = [
        reshaped(vector, [vector.size if i == axis else 1 for i in range(len(axes))])
        for vector, axis in zip(vectors, axes)
    ]
    return spread if sparse else _broadcast_arrays(*spread)
