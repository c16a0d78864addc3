"""What a nest's Python source calls to take all the rounds of an `each` loop at once.

An index that is affine in the loop's counter is its value in the first round, and its stride.
"""

from typing import Any

import numpy as np

Array = Any


def _wrapped(integer: int) -> int:
    return (integer + 2**63) % 2**64 - 2**63


def progression(first: int, stride: int, count: int) -> Array:
    return _wrapped(first) + _wrapped(stride) * np.arange(count, dtype=np.int64)


def places(array: Array, first: int, stride: int, count: int) -> Any:
    """A slice, if there is one that holds them."""
    last = first + stride * (count - 1)
    if stride and 0 <= first < len(array) and 0 <= last < len(array):
        return slice(first, last + stride if last + stride >= 0 else None, stride)
    return progression(first, stride, count)


def read(array: Array, index: Any) -> Array:
    return array[index] if type(index) is slice else array.take(index, mode="clip")


def accumulate(array: Array, index: Any, values: Array) -> None:
    if type(index) is slice:
        part = array[index]
        part += values
    else:
        np.add.at(array, index, values)


def total(dtype: np.dtype[Any], values: Array, count: int) -> Any:
    whole = values if np.ndim(values) else np.full(count, values, dtype)
    return np.add.reduce(whole, dtype=dtype)


FUNCTIONS = {f.__name__: f for f in (progression, places, read, accumulate, total)}
