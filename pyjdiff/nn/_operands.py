"""Checks on the operands and options of layers and losses."""

import numbers
from typing import Any

import numpy as np

from pyjdiff._errors import explain
from pyjdiff._numpy.creation import operand
from pyjdiff._tracing.tape import guard
from pyjdiff._tracing.tracer import Tracer, peek
from pyjdiff.nn._layer import Array, as_operand


def as_real(owner: object, x: Any) -> Array:
    """`x` as an array of real floats. Integers and booleans become float64."""
    x = as_operand(x)
    if x.dtype.kind not in "fiub":
        cause = f"{owner} takes real numbers, and was given an array of {x.dtype}."
        raise TypeError(explain(cause, "Pass an array of float32 or float64."))
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def first_invalid(values: Array, valid: Array) -> Any:
    """The first of `values` that is not `valid`, or None. A compiled program checks it again."""
    if guard(operand(np.all(valid))):
        return None
    return np.asarray(peek(values))[~np.asarray(peek(valid))][0].item()


def number_within(owner: object, name: str, value: Any, low: float, high: float) -> Any:
    """An option from `low` to `high`, as a Python float so that it leaves float32 alone."""
    plain = peek(value)
    plain = plain[()] if isinstance(plain, np.ndarray) else plain
    if not isinstance(plain, numbers.Real) or not low <= float(plain) <= high:
        title = owner if isinstance(owner, str) else type(owner).__name__
        cause = f"{title} was given {name}={value!r}."
        raise ValueError(explain(cause, f"Pass a number from {low:g} to {high:g}."))
    return value if type(value) is Tracer else float(plain)
