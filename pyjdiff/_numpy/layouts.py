"""Functions that lay elements out anew: in blocks, cycles, turns and windows."""

import inspect
import traceback
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, NoRule, implements
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.selection import with_axis
from pyjdiff._numpy.shapes import along, concatenate, reshaped, static
from pyjdiff._tracing.tape import refuse
from pyjdiff._tracing.tracer import Tracer, node_of, view_of
from pyjdiff._tracing.views import StridedGather


def numbered(a: Array, start: int = 0) -> Array:
    """The position of each element, on which NumPy can show where it goes."""
    return np.arange(start, start + a.size).reshape(a.shape)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    a, values = as_array(arr), as_array(values)
    sources = np.insert(numbered(a), static(obj), numbered(values, a.size), static(axis))
    return getitem(concatenate([a, values], None, dtype=a.dtype), sources)


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Array:
    a = np.ravel(as_array(a))
    return getitem(a, np.resize(numbered(a), static(new_shape))) if a.size else None


@implements(np.block)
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


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Array:
    m, (first, second) = as_array(m)[...], static(tuple(axes))
    for _ in range(static(k) % 4):
        m = np.swapaxes(np.flip(m, second), first, second)
    return m


implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(as_array(x), static(axis), 0)))
implements(np.dsplit)(
    lambda ary, indices_or_sections: np.split(as_array(ary), static(indices_or_sections), 2)
)
implements(np.diagflat)(lambda v, k=0: np.diag(np.ravel(as_array(v)), static(k)))


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Array:
    a, axis = with_axis(a, axis)
    return getitem(a, along(axis, np.flatnonzero(as_array(condition))))


implements(np.extract)(lambda condition, arr: _compress(condition, arr))


@implements(np.trim_zeros, complex=True)
def _trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    a = as_array(filt)
    key = [slice(None)] * a.ndim
    for i in range(a.ndim) if axis is None else normalize_axis_tuple(static(axis), a.ndim):
        is_used = np.any(a != 0, tuple(j for j in range(a.ndim) if j != i))
        start = leading_zeros(is_used) if "f" in trim.lower() else 0
        stop = a.shape[i] - (leading_zeros(is_used[::-1]) if "b" in trim.lower() else 0)
        key[i] = slice(start, stop)
    if a[tuple(key)].size < a.size and _is_making_poly1d():
        check_dropped_coefficients(a)
    return filt[key[0]] if a.ndim == 1 else a[tuple(key)]


def leading_zeros(a: Array) -> int:
    return int(np.sum(np.cumsum(a != 0) == 0))


def _is_making_poly1d() -> bool:
    """The arithmetic of `poly1d` is NumPy's own code, and it ends in `trim_zeros`."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is np.poly1d.__init__.__code__ for frame, _ in frames)


def check_dropped_coefficients(a: Array) -> None:
    """NumPy shortens a polynomial that starts with zero, whose value still depends on that zero."""
    if type(a) is Tracer and node_of(a).is_differentiated:
        refuse(
            "NumPy drops a leading coefficient of zero here, and its gradient would go with it.",
            "Keep the coefficients in an array, and use np.convolve and np.polyval.",
        )


@implements(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    x = as_array(x)
    if not x.ndim:
        raise NoRule("a scalar")
    sources = sliding_window_view(numbered(x), static(window_shape), static(axis))
    return view_of(x, [StridedGather(np.unravel_index(sources, x.shape))], writeable=False)
