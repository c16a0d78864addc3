"""Indexing by integers and slices, as Python and NumPy define it."""

import math

import numpy as np

from pyjdiff._loops.emitter import Emitter, difference
from pyjdiff._loops.values import (
    INT,
    Number,
    Raises,
    Scalar,
    Slice,
    Unsupported,
    Value,
    View,
    bounds_of,
    is_number,
    types_of,
)

_INTEGERS = frozenset((int, *(np.dtype(code).type for code in "bhilqBHI")))


def is_integer(value: Value) -> bool:
    return is_number(value) and types_of(value) <= _INTEGERS


def integer(e: Emitter, value: Value) -> Scalar:
    """`operator.index`"""
    if not is_integer(value):
        raise Unsupported("needs an integer where it has something else")
    return e.cast(value, INT) if type(value) is Number else int(value)


def narrowed(x: Scalar, low: float, high: float) -> Scalar:
    """`x`, which is known to lie in this range."""
    if type(x) is not Number:
        return x
    return Number(x.id, x.dtype, x.block, x.types, max(x.low, low), min(x.high, high), x.terms)


def _from_start(e: Emitter, i: Scalar, size: Scalar) -> Scalar:
    is_negative = e.apply("less", i, 0)
    return i if is_negative is False else e.apply("where", is_negative, e.plus(i, size), i)


def checked_index(e: Emitter, value: Value, size: Scalar) -> Scalar:
    i = _from_start(e, integer(e, value), size)
    e.check(e.apply("bitwise_and", e.apply("less_equal", 0, i), e.apply("less", i, size)))
    return narrowed(i, 0, bounds_of(size)[1] - 1)


def count_between(e: Emitter, start: Scalar, stop: Scalar, step: int) -> Scalar:
    """`len(range(start, stop, step))`"""
    span = e.apply("maximum", e.minus(stop, start) if step > 0 else e.minus(start, stop), 0)
    return (
        span if abs(step) == 1 else e.apply("floor_divide", e.plus(span, abs(step) - 1), abs(step))
    )


def slice_of(e: Emitter, key: slice | Slice, size: Scalar) -> tuple[Scalar, int, Scalar]:
    """The start, the step and the count of the elements that it takes of that many."""
    start, stop, step = (
        None if x is None else integer(e, x) for x in (key.start, key.stop, key.step)
    )
    if type(step := 1 if step is None else step) is not int:
        raise Unsupported("slices with a step that changes")
    if step == 0:
        raise Raises()
    low, high = (0, size) if step > 0 else (-1, e.minus(size, 1))
    if (
        type(start) is Number
        and stop is not None
        and step > 0
        and (width := difference(stop, start)) is not None
        and width > 0
    ):
        # A window of one width is worth more than its ragged ends.
        fits = e.apply(
            "bitwise_and", e.apply("less_equal", 0, start), e.apply("less_equal", stop, size)
        )
        e.check(fits, e.gap("takes a window that reaches past the end of its array"))
        return (
            narrowed(start, 0, bounds_of(size)[1] - width),
            step,
            count_between(e, 0, width, step),
        )
    start, stop = (
        default
        if x is None
        else e.apply("minimum", e.apply("maximum", _from_start(e, x, size), low), high)
        for x, default in zip((start, stop), (low, high) if step > 0 else (high, low))
    )
    return start, step, narrowed(count_between(e, start, stop, step), 0, bounds_of(size)[1])


def parts_of(key: Value) -> tuple[Value, ...]:
    return key if type(key) is tuple else (key,)


def is_basic(key: Value) -> bool:
    """Whether it gives a view or a single element."""
    return all(
        part is None or part is Ellipsis or type(part) in (slice, Slice) or is_integer(part)
        for part in parts_of(key)
    )


def selected(e: Emitter, x: View, key: Value) -> View:
    """The view for a basic `key`."""
    parts = list(parts_of(key))
    spare = len(x.shape) - sum(part is not None and part is not Ellipsis for part in parts)
    ellipses = [i for i, part in enumerate(parts) if part is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise Raises()
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    axes, offset, shape, strides = zip(x.shape, x.strides), x.offset, list[Scalar](), list[Scalar]()
    for part in parts:
        size, stride = (1, 0) if part is None else next(axes)
        if part is None or type(part) in (slice, Slice):
            start, step, count = slice_of(e, part or slice(None), size)
            shape.append(count)
            strides.append(e.times(stride, step))
        else:
            start = checked_index(e, part, size)
        offset = e.plus(offset, e.times(start, stride))
    return View(x.memory, offset, tuple(shape), tuple(strides), x.is_writeable)


def gives_element(x: View, key: Value) -> bool:
    parts = parts_of(key)
    return len(parts) == len(x.shape) and all(map(is_integer, parts))


def whole_part(e: Emitter, x: Scalar, rounding: str = "trunc") -> Scalar:
    """Of a float, as an integer. Python raises for NaN, and has no limit."""
    e.check(e.apply("less", e.apply("absolute", e.apply("stop_gradient", x)), math.ldexp(1, 62)))
    return e.cast(e.apply(rounding, x), INT)
