"""Small operations on arrays that SciPy's handlers share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import Array, map_tracers
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.shapes import concatenate
from pyjdiff._tracing.tape import bind, cast
from pyjdiff._tracing.tracer import freeze, wrap


def as_double(x: Any) -> Array:
    x = as_array(x)
    dtype = np.dtype(complex if x.dtype.kind == "c" else float)
    return x if x.dtype == dtype else x.astype(dtype)


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def constant(value: Any, name: str) -> Any:
    """An option that no gradient may pass through."""
    return map_tracers(lambda tracer: freeze(tracer, f"The argument {name}"), value)


def primitive(op: str, *operands: Any) -> Array:
    """An elementwise primitive of floats that NumPy has no name for."""
    values = [operand(as_float(x)) for x in operands]
    dtype = np.result_type(*[value.dtype for value in values])
    return wrap(bind(op, [cast(value, dtype) for value in values]))


def stopped(x: Array) -> Array:
    return primitive("stop_gradient", x)


def times(a: Any, b: Any) -> Array:
    """0 where either factor is. A `where` would lose the derivative for that factor."""
    return primitive("chain_multiply", a, b)


def with_value(x: Array, value: Array) -> Array:
    """`value`, which differs from `x` only by rounding, with the derivatives of `x`."""
    return np.where(np.isfinite(x), stopped(value) + (x - stopped(x)), x)


def rearranged(f: Callable[..., Any], *arrays: Any) -> Array:
    """`f(*arrays)` for an `f` that only lays out elements and zeros: it is shown their numbers."""
    parts, numbers, start = [as_array(a) for a in arrays], [], 1
    for part in parts:
        numbers.append(np.arange(start, start + part.size).reshape(part.shape))
        start += part.size
    elements = concatenate([np.zeros(1, bool), *parts], None)
    return getitem(elements, np.asarray(f(*numbers), np.int64))
