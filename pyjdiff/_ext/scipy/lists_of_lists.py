"""The compiled parts of a `lil` matrix. Its lists hold traced numbers, and the rest is traced."""

import bisect
import operator
from typing import Any

import numpy as np
from scipy.sparse import _csparsetools

from pyjdiff._base import libraries
from pyjdiff._capture.callables import calls_through
from pyjdiff._ext.scipy.stand_ins import call_library
from pyjdiff._numpy.containers import holds_tracer
from pyjdiff._numpy.creation import as_array, converted
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import implements
from pyjdiff._numpy.shapes import static

# Its functions do not say that they are SciPy's.
libraries.register_package("csparsetools", libraries.PURE, libraries.TAKING_TRACERS)
calls_through(modules=["_csparsetools"])(call_library)


def _position(index: Any, size: int, axis: str) -> int:
    if not -size <= (index := operator.index(index)) < size:
        raise IndexError(f"{axis} index ({index}) out of bounds")
    return index % size


@implements(_csparsetools.lil_insert, direct=True, complex=True)
def _insert(height: int, width: int, rows: Any, data: Any, i: Any, j: Any, x: Any) -> None:
    """Unlike SciPy, it stores a traced zero, which still has a gradient."""
    i, j = _position(i, height, "row"), _position(j, width, "column")
    if not holds_tracer(x):
        _csparsetools.lil_insert(height, width, rows, data, i, j, x)
        return
    start = bisect.bisect_left(rows[i], j)
    stop = start + (rows[i][start : start + 1] == [j])
    rows[i][start:stop], data[i][start:stop] = [j], [as_array(x)[()]]


@implements(_csparsetools.lil_fancy_set, direct=True, complex=True)
def _insert_many(height: int, width: int, rows: Any, data: Any, i: Any, j: Any, x: Any) -> None:
    i, j = static((i, j))
    for place in np.ndindex(i.shape):
        _insert(height, width, rows, data, i[place], j[place], x[place])


@implements(_csparsetools.lil_flatten_to_array, direct=True, always=True, complex=True)
def _flatten(lists: Any, out: Any) -> None:
    if holds_tracer(entries := [entry for row in lists for entry in row]):
        dispatch(np.copyto, (out, converted(entries, out.dtype)), {})
    else:
        _csparsetools.lil_flatten_to_array(lists, out)
