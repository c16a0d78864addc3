"""Functions that loop over an array in Python."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pyjdiff._ir import Shape
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, implements, lift_all
from pyjdiff._numpy.selection import with_axis
from pyjdiff._numpy.shapes import reshaped


@implements(np.apply_along_axis, direct=True)  # `func1d` must run only once on each lane
def _apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Array:
    a, axis = with_axis(arr, int(axis))
    lanes = np.moveaxis(a, axis, -1)
    results = [
        np.copy(as_array(lift_all(func1d(lanes[index], *args, **kwargs))))  # it may reuse a buffer
        for index in np.ndindex(lanes.shape[:-1])
    ]
    if not results:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    first = results[0]
    stacked = np.stack([np.broadcast_to(r.astype(first.dtype), first.shape) for r in results])
    gathered = reshaped(stacked, lanes.shape[:-1] + first.shape)
    return np.moveaxis(gathered, range(-first.ndim, 0), range(axis, axis + first.ndim))


@implements(np.ndenumerate, direct=True)
def _ndenumerate(arr: Any) -> Iterator[tuple[Shape, Array]]:
    a = as_array(arr)
    return ((index, a[index]) for index in np.ndindex(a.shape))
