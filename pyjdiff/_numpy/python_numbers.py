"""Python's own numbers: `float()`, the `math` module, and arithmetic between them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._numpy.dispatch import Array, guard_finite, holds_tracer, lift_all, run_plain
from pyjdiff._tracing.tape import CURRENT, Node, cast, refuse
from pyjdiff._tracing.tracer import (
    PYTHON_NUMBER,
    freeze_ignoring_gradient,
    is_live,
    lift,
    node_of,
    peek,
    wrap,
)

Function = Callable[..., Any]

#: For each function of `math`, one that also takes tracers.
MATH: dict[Function, Function] = {}


def as_python_number(x: Array, dtype: Any = None) -> Array:
    """`x.item()`, for a live tracer with one element."""
    dtype = dtype or {"f": np.float64, "b": np.bool_}.get(x.dtype.kind, np.int64)
    scalar = x.reshape(()) if x.ndim else x
    return wrap(cast(node_of(scalar), np.dtype(dtype)), PYTHON_NUMBER)


def to_float(*args: Any) -> Any:
    """`float`"""
    if args and type(args[0]) is str and (tape := CURRENT.tape) is not None and tape.showed_floats:
        number = float(*args)
        if math.isfinite(number):
            refuse(
                "A float is read from text after a traced one was written as text, which would "
                "drop its gradient.",
                "Round with np.round, or parse the text before the function is called.",
            )
    if len(args) != 1 or not is_live(x := lift(args[0])):
        return float(*args)
    float(peek(x))
    return as_python_number(x, np.float64)


def guard_python_arithmetic(ufunc: np.ufunc, args: tuple[Any, ...], result: Any) -> None:
    """Python raises, or grows its integers, where a compiled program would carry on."""
    if not node_of(result).tape.replayed:
        return
    if result.dtype.kind == "f":
        if ufunc in (np.divide, np.floor_divide, np.remainder, np.power):
            guard_finite(result)
    elif ufunc in (np.floor_divide, np.remainder):
        bool(args[1] == 0)
    elif ufunc in (np.multiply, np.power):
        bool(abs(ufunc(*[arg * 1.0 for arg in args])) < 2.0**53)


def _with_value(result: Any, value: float) -> Any:
    node = node_of(result)
    return wrap(Node(node.tape, node.id, np.float64(value), node.regions), PYTHON_NUMBER)


def _replace_math(function: Function, equivalent: Function) -> None:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        args = lift_all(args)
        if kwargs or not holds_tracer(args) or not all(np.ndim(peek(a)) == 0 for a in args):
            return function(*args, **kwargs)
        expected = run_plain(function, *map(peek, args))
        with np.errstate(all="ignore"):
            result = equivalent(*map(to_float, args))
        if type(expected) is bool:
            return bool(result)
        guard_finite(result)  # `math` raises where NumPy gives NaN
        return _with_value(result, expected)

    MATH[function] = replacement


for _name in "exp exp2 expm1 log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh fabs".split():
    _replace_math(getattr(math, _name), getattr(np, _name))
for _name in "asin acos atan atan2 asinh acosh atanh pow copysign degrees radians".split():
    _replace_math(getattr(math, _name), getattr(np, _name))
for _name in "isnan isinf isfinite".split():
    _replace_math(getattr(math, _name), getattr(np, _name))
_replace_math(
    math.log, lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base)
)
_replace_math(math.hypot, lambda *sides: np.sqrt(sum(side * side for side in sides)))


def _fsum(values: Any) -> Any:
    values = [lift(value) for value in lift(values)]
    exact = math.fsum(map(peek, values))
    return _with_value(sum(map(to_float, values)), exact) if holds_tracer(values) else exact


MATH[math.fsum] = _fsum
MATH[math.isclose] = lambda a, b, **tolerances: math.isclose(
    freeze_ignoring_gradient(a), freeze_ignoring_gradient(b), **tolerances
)
