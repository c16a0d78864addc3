"""Checks on the operands and options of layers and losses."""

import numbers
import operator
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._numpy.arguments import holds
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.tracer import PYTHON_NUMBER, lift, peek, wrap
from pyjdiff.nn._inputs import Array, as_operand


def as_real(owner: object, x: Any) -> Array:
    """`x` as an array of real floats. Integers and booleans become float64."""
    x = as_operand(x)
    if x.dtype.kind not in "fiub":
        cause = f"{owner} takes real numbers, and was given an array of {x.dtype}."
        raise TypeError(explain(cause, "Pass an array of float32 or float64."))
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def first_invalid(values: Array, valid: Array) -> Any:
    """The first of `values` that is not `valid`, or None. A compiled program checks it again."""
    if holds(valid):
        return None
    return np.asarray(peek(values))[~np.asarray(peek(valid))][0].item()


def reject_option(
    owner: object, name: str, value: Any, way_out: str, kind: type[Exception] = ValueError
) -> NoReturn:
    """`owner` is a layer, an optimiser, or the name of a function."""
    title = owner if isinstance(owner, str) else type(owner).__name__
    raise kind(explain(f"{title} was given {name}={value!r}.", way_out))


def positive_integer(owner: object, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        reject_option(owner, name, value, "Pass a positive integer.")
    return operator.index(value)


def number_within(owner: object, name: str, value: Any, low: float, high: float) -> Any:
    """An option from `low` to `high`, as a Python float so that it leaves float32 alone.

    It may be traced, so test it with `is_zero` before leaving out a term.
    """
    plain = peek(value := lift(value))
    plain = plain[()] if isinstance(plain, np.ndarray) else plain
    if isinstance(plain, numbers.Real):
        number = as_operand(value).astype(np.float64)
        if first_invalid(number, (number >= low) & (number <= high)) is None:
            return as_number(number)
    reject_option(owner, name, plain, f"Pass a number from {low:g} to {high:g}.")


def as_number(x: Any) -> Any:
    """A scalar as a Python number, which takes the dtype of whatever array it meets."""
    return wrap(operand(x), PYTHON_NUMBER)


def is_zero(option: Any) -> bool:
    """A traced zero is not: it has a gradient."""
    return type(option) is float and option == 0
