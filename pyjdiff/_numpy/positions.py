"""Functions that turn one kind of index into another, computed so that one program serves all."""

import math
from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, implements
from pyjdiff._numpy.selection import bounded
from pyjdiff._numpy.shapes import reshaped, static


@implements(np.ix_)
def _ix(*args: Any) -> tuple[Array, ...]:
    vectors = [np.flatnonzero(a) if a.dtype == bool else a for a in map(as_array, args)]
    return tuple(
        reshaped(vector, [vector.size if i == axis else 1 for i in range(len(vectors))])
        for axis, vector in enumerate(vectors)
    )


def _sizes_and_strides(shape: Any, order: str) -> list[tuple[int, int]]:
    sizes = np.atleast_1d(static(shape)).tolist()
    return [
        (size, math.prod(sizes[:axis] if order in ("F", "f") else sizes[axis + 1 :]))
        for axis, size in enumerate(sizes)
    ]


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Array, ...]:
    indices, axes = as_array(indices).astype(np.int64), _sizes_and_strides(shape, order)
    total = math.prod(size for size, _ in axes)
    require((indices >= 0) & (indices < total), "an index out of range")
    return tuple(indices // stride % size for size, stride in axes)


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    axes, position = _sizes_and_strides(dims, order), 0
    modes = mode if isinstance(mode, (tuple, list)) else [mode] * len(axes)
    for index, (size, stride), axis_mode in zip(multi_index, axes, modes):
        index = bounded(index, size, axis_mode)
        require((index >= 0) & (index < size), "an index out of range")
        position = position + index * stride
    return position
