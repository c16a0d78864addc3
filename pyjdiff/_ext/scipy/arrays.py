"""What SciPy's handlers share: checks of arguments, and ways to have SciPy say what it does."""

import inspect
from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import holds_differentiated, map_tracers
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import as_float, stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.layouts import numbered
from pyjdiff._numpy.shapes import concatenate
from pyjdiff._trace.tracer import freeze

#: Beyond this length, the matrix of a linear function takes too much memory.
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


def define_linear(f: Function, variable: str = "x", otherwise: Function | None = None) -> None:
    """`f` is linear in `variable` along its `axis`, so its value at the identity is its matrix.

    `otherwise` is the handler for a long axis, an initial state and options with gradients.
    """
    signature = inspect.signature(f)

    @implements_rounding(f)
    def handler(*args: Any, **kwargs: Any) -> Array:
        options = signature.bind(*args, **kwargs).arguments
        x = (as_signed_float if "filtfilt" in f.__name__ else as_float)(options.pop(variable))
        if otherwise is not None:
            is_long = x.ndim and x.shape[constant(options.get("axis", -1), "axis")] > LONGEST
            if is_long or options.get("zi") is not None or holds_differentiated(options):
                return otherwise(*args, **kwargs)
        options = {name: constant(value, name) for name, value in options.items()}
        axis = options.pop("axis", signature.parameters["axis"].default)
        if not x.ndim or not 0 < x.shape[axis] <= LONGEST:
            raise NoRule(f"an axis that is empty or longer than {LONGEST}")
        require_finite(x)
        # The last row is zero, and shows whether an option adds a constant.
        images = f(**{variable: np.eye(x.shape[axis] + 1, x.shape[axis])}, axis=1, **options)
        if np.any(images[-1]):
            raise NoRule("options that add a constant")
        return np.moveaxis(np.moveaxis(x, axis, -1) @ images[:-1], -1, axis)
