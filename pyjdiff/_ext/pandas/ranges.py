"""Reducing many ranges of one vector: the groups of a table, or its windows.

The ranges are constants. A range is put together from pieces whose lengths are powers of two, so
the work goes by the logarithm of the longest, and no total is found by subtracting others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: Arrays with an element for each range.
Parts = tuple[Any, ...]
#: From the parts of two adjacent ranges, and the length of each, to those of their union.
Merge = Callable[[Parts, Parts, Any, Any], Parts]

_OPERATIONS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
REDUCTIONS = (*_OPERATIONS, "mean", "var", "std", "sem", "median", "quantile")


class Ranges(NamedTuple):
    """Range `i` is made of the rows `order[start[i]:end[i]]`."""

    order: Any
    start: Any
    end: Any

    def among(self, present: Any) -> "Ranges":
        """Without the rows that are not `present`."""
        kept = present[self.order]
        before = np.concatenate([[0], np.cumsum(kept)])
        return Ranges(self.order[kept], before[self.start], before[self.end])


def _fold(merge: Merge, pieces: Parts, start: Any, count: Any) -> Parts:
    """`pieces` are the parts of each single element. What an empty range gets means nothing."""
    result: Parts = ()
    for size in (1 << bit for bit in range(int(count.max()).bit_length())):
        if half := size // 2:
            first, second = (tuple(x[at] for x in pieces) for at in (np.s_[:-half], np.s_[half:]))
            pieces = merge(first, second, half, half)
        takes, done = count & size != 0, count & size - 1
        if not takes.any():
            continue
        piece = tuple(x[np.where(takes, start + done, 0)] for x in pieces)
        merged = merge(result, piece, done, size) if result else piece
        result = tuple(
            np.where(takes, np.where(done > 0, both, new), old) if result else new
            for both, new, old in zip(merged, piece, result or piece)
        )
    return result


def _merge_moments(a: Parts, b: Parts, m: Any, n: Any) -> Parts:
    """The parts are the mean, and the sum of the squares of the deviations from it."""
    step = b[0] - a[0]
    return a[0] + step * (n / (m + n)), a[1] + b[1] + step * step * (m * n / (m + n))


def _combined(name: str, x: Any, start: Any, count: Any) -> Any:
    filled = np.flatnonzero(count)
    filled = filled[np.argsort(start[filled])]
    is_partition = np.array_equal(np.cumsum([0, *count[filled]]), [*start[filled], len(x)])
    if name == "sum" and is_partition and x.dtype.kind == "f":
        return np.bincount(np.repeat(filled, count[filled]), x, len(count))
    (found,) = _fold(lambda a, b, *_: (_OPERATIONS[name](a[0], b[0]),), (x,), start, count)
    return found if count.all() else np.where(count > 0, found, int(name == "prod"))


def _quantile(x: Any, start: Any, count: Any, q: float, method: str) -> Any:
    offsets = np.arange(count.max())
    is_inside = offsets < count[:, None]
    lanes = np.where(is_inside, x[np.where(is_inside, start[:, None] + offsets, 0)], np.inf)
    sizes, which = np.unique(np.maximum(count, 1), return_inverse=True)
    at = np.array([np.quantile(np.arange(size), q, method=method) for size in sizes])[which]  # type: ignore[call-overload]
    ordered, rows = np.sort(lanes, 1), np.arange(len(count))
    low, high = (ordered[rows, f(at).astype(int)] for f in (np.floor, np.ceil))
    return np.where(at % 1 == 0, low, low + (high - low) * (at % 1))


def reduce(name: str, x: Any, ranges: Ranges, options: dict[str, Any]) -> Any:
    """The `options` are pandas'. Some range must have a row."""
    x, start, count = x[ranges.order], ranges.start, ranges.end - ranges.start
    if x.dtype.kind != "c" and (x.dtype.kind == "f" or name not in _OPERATIONS):
        x = x.astype(np.float64, copy=False)
    elif x.dtype.kind == "b":
        x = x.astype(np.int64)
    if name in _OPERATIONS:
        return _combined(name, x, start, count)
    if name == "mean":
        return _combined("sum", x, start, count) / np.maximum(count, 1)
    if name in ("median", "quantile"):
        method = options.get("interpolation", "linear")
        return _quantile(x, start, count, options.get("q", 0.5), method)
    squares = _fold(_merge_moments, (x, np.zeros(len(x))), start, count)[1]
    variance = squares / np.maximum(count - options.get("ddof", 1), 1)
    if name == "var":
        return variance
    root = np.where(count > 1, np.sqrt(np.where(count > 1, variance, 1)), 0)
    return root / np.sqrt(np.maximum(count, 1)) if name == "sem" else root
