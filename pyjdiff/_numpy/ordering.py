"""Sorting by several keys, and partial sorting."""

from typing import Any

import numpy as np

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, implements
from pyjdiff._numpy.selection import take_along_axis, with_axis
from pyjdiff._numpy.shapes import static
from pyjdiff._tracing.tracer import peek


@implements(np.lexsort, complex=True)
def lexsort(keys: Any, axis: Any = -1) -> Array:
    first, *others = [as_array(key) for key in keys]
    if not first.ndim:
        return None
    order = np.argsort(first, axis, stable=True)
    for key in others:
        ranks = np.argsort(take_along_axis(key, order, axis), axis, stable=True)
        order = take_along_axis(order, ranks, axis)
    return order


def _arranged_like(ordered: Array, partitioned: Any, axis: int) -> Array:
    """The sorted lanes `ordered`, with each rank where it is in NumPy's `partitioned`.

    NumPy leaves the order within the parts undefined. This is the order that it chose for the
    present values, and it partitions any others too.
    """
    ranks = np.argsort(np.argsort(partitioned, axis, stable=True), axis)
    return take_along_axis(ordered, ranks, axis)


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    a, axis = with_axis(a, axis)
    return _arranged_like(np.sort(a, axis), np.partition(peek(a), static(kth), axis), axis)


@implements(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    a, axis = with_axis(a, axis)
    partitioned = np.take_along_axis(peek(a), np.argpartition(peek(a), static(kth), axis), axis)
    return _arranged_like(np.argsort(a, axis, stable=True), partitioned, axis)
