"""Functions that lay elements out anew: in blocks, cycles and windows."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, NoRule, implements
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.selection import with_axis
from pyjdiff._numpy.shapes import along, concatenate, reshaped, static
from pyjdiff._trace.tape import Value, refuse
from pyjdiff._trace.tracer import view_of
from pyjdiff._trace.views import StridedGather


def numbered(a: Array, start: int = 0) -> Array:
    """The position of each element, on which NumPy can show where it goes."""
    return np.arange(start, start + a.size).reshape(a.shape)


@implements(np.insert, complex=True)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    a, values = as_array(arr), as_array(values)
    sources = np.insert(numbered(a), static(obj), numbered(values, a.size), static(axis))
    return getitem(concatenate([a, values], None, dtype=a.dtype), sources)


@implements(np.resize, complex=True)
def resize(a: Any, new_shape: Any) -> Array:
    a = np.ravel(as_array(a))
    return getitem(a, np.resize(numbered(a), static(new_shape))) if a.size else None


@implements(np.block, complex=True)
def _block(arrays: Any) -> Array:
    def depth_of(item: Any) -> int:
        return 1 + depth_of(item[0]) if type(item) is list else 0

    def joined(item: Any, depth: int) -> Array:
        if depth == 0:
            return as_array(item)
        parts = [joined(part, depth - 1) for part in item]
        ndim = max(depth, *[part.ndim for part in parts])
        return concatenate([reshaped(p, (1,) * (ndim - p.ndim) + p.shape) for p in parts], -depth)

    return joined(arrays, depth_of(arrays))


implements(np.diagflat, complex=True)(lambda v, k=0: np.diag(np.ravel(as_array(v)), static(k)))


@implements(np.compress, complex=True)
def _compress(condition: Any, a: Any, axis: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    return getitem(a, along(axis, np.flatnonzero(as_array(condition))))


implements(np.extract, complex=True)(lambda condition, arr: _compress(condition, arr))


class _Windows(StridedGather):
    def write(self, parent: Value, child: Value) -> Value:
        refuse("Sliding windows overlap, and so cannot be written into.", "Write into the array.")


@implements(sliding_window_view, complex=True)
def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, writeable: Any = False
) -> Array:
    x = as_array(x)
    if not x.ndim:
        raise NoRule("a scalar")
    sources = sliding_window_view(numbered(x), static(window_shape), static(axis))
    return view_of(x, [_Windows(np.unravel_index(sources, x.shape))], bool(writeable))
