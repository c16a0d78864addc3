"""What SciPy's handlers share: checks of arguments, and ways to have SciPy say what it does."""

from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import map_tracers
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import as_float, stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.layouts import numbered
from pyjdiff._numpy.shapes import concatenate
from pyjdiff._trace.tracer import freeze

#: Up to this order a structured matrix may be written out, which keeps a program free of Python.
LONGEST = 4096


def as_double(x: Any) -> Array:
    x = as_array(x)
    dtype = np.dtype(complex if x.dtype.kind == "c" else float)
    return x if x.dtype == dtype else x.astype(dtype)


def as_signed_float(x: Any) -> Array:
    """For a function that subtracts in the dtype of `x`."""
    if as_array(x).dtype.kind == "u":
        raise NoRule("unsigned integers")
    return as_float(x)


def constant(value: Any, name: str) -> Any:
    """An option that no gradient may pass through."""
    return map_tracers(lambda tracer: freeze(tracer, f"The argument {name}"), value)


def require_finite(*arrays: Array) -> None:
    """For methods that spread NaN further, or less far, than SciPy's."""
    for a in arrays:
        require(np.isfinite(a), "NaN or infinity")


def with_value(x: Array, value: Array) -> Array:
    """`value`, which differs from `x` only by rounding, with the derivatives of `x`."""
    return np.where(np.isfinite(x), stopped(value) + (x - stopped(x)), x)


def rearranged(f: Function, *arrays: Any) -> Array:
    """`f(*arrays)` for an `f` that only lays out elements and zeros: it is shown their numbers."""
    parts, numbers, start = [as_array(a) for a in arrays], [], 1
    for part in parts:
        numbers.append(numbered(part, start))
        start += part.size
    elements = concatenate([np.zeros(1, bool), *parts], None)
    return getitem(elements, np.asarray(f(*numbers), np.int64))
