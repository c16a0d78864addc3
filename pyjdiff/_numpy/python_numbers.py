"""Python's own numbers: `float()`, the `math` module, and arithmetic between them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._numpy.dispatch import Array, holds_tracer, lift_all, run_plain
from pyjdiff._tracing.tape import Node, cast
from pyjdiff._tracing.tracer import PYTHON_NUMBER, Tracer, is_live, lift, node_of, peek, wrap

Function = Callable[..., Any]

#: What the user's code calls in place of a built-in function, by the id of that function.
REPLACEMENTS: dict[int, Function] = {}


def as_python_number(x: Array, dtype: Any = None) -> Array:
    """`x.item()`, for a live tracer with one element."""
    dtype = dtype or {"f": np.float64, "b": np.bool_}.get(x.dtype.kind, np.int64)
    scalar = x.reshape(()) if x.ndim else x
    return wrap(cast(node_of(scalar), np.dtype(dtype)), PYTHON_NUMBER)


def _float(*args: Any) -> Any:
    if len(args) != 1 or not is_live(x := lift(args[0])):
        return float(*args)
    float(peek(x))
    return as_python_number(x, np.float64)


def guard_python_arithmetic(ufunc: np.ufunc, args: tuple[Any, ...], result: Any) -> None:
    """Python raises, or grows its integers, where a compiled program would carry on."""
    if type(result) is not Tracer or not node_of(result).tape.replayed:
        return
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        bool(args[1] == 0)
    elif ufunc is np.power and result.dtype.kind == "f":
        bool(np.isfinite(result))
    elif ufunc in (np.multiply, np.power) and result.dtype.kind == "i":
        bool(abs(ufunc(*[arg * 1.0 for arg in args])) < 2.0**53)
    else:
        return
    if result.dtype.kind == "f" and not math.isfinite(peek(result)):
        node_of(result).tape.unrepeatable = "computes a Python float that is not finite"


def _replace_math(function: Function, equivalent: Function) -> None:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        args = lift_all(args)
        if kwargs or not holds_tracer(args) or not all(np.ndim(peek(a)) == 0 for a in args):
            return function(*args, **kwargs)
        expected = run_plain(function, *map(peek, args))
        with np.errstate(all="ignore"):
            result = equivalent(*map(_float, args))
        if type(expected) is bool:
            return bool(result)
        node = node_of(result)
        if not np.isfinite(result):  # the guard: `math` raises where NumPy gives NaN
            node.tape.unrepeatable = "computes a Python float that is not finite"
        return wrap(Node(node.tape, node.id, np.float64(expected), node.regions), PYTHON_NUMBER)

    REPLACEMENTS[id(function)] = replacement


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


def _type(*args: Any, **kwargs: Any) -> Any:
    return type(peek(args[0])) if len(args) == 1 else type(*args, **kwargs)


REPLACEMENTS[id(float)] = _float
REPLACEMENTS[id(type)] = _type
REPLACEMENTS[id(isinstance)] = lambda value, kinds: isinstance(peek(value), kinds)
REPLACEMENTS[id(sum)] = lambda items, /, start=0: sum(map(lift, lift(items)), lift(start))
