"""The elementwise primitives on single numbers, as a nest's Python source computes them.

A float64, an int64 or a boolean is one of Python's own numbers, and any other is NumPy's scalar.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.primitives import PRIMITIVES

DType = np.dtype[Any]
#: The least and the greatest value of an integer.
Bounds = tuple[int, int]

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
NATIVE = frozenset((BOOL, INT, FLOAT))
UNBOUNDED: Bounds = (-(2**63), 2**63 - 1)

_OF_MATH = {name: name for name in "sqrt exp expm1 log log1p log2 log10 cbrt hypot".split()}
_OF_MATH |= {name: name for name in "sin cos tan sinh cosh tanh erf erfc".split()}
_OF_MATH |= {f"arc{name}": f"a{name}" for name in "sin cos tan sinh cosh tanh tan2".split()}
_OF_MATH["power"] = "pow"

#: What the expressions name.
FUNCTIONS = {name: getattr(math, name) for name in (*_OF_MATH.values(), "isinf")}

_ANY = {"stop_gradient": "{0}", "where": "{1} if {0} else {2}"}
_ARITHMETIC = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}"}
_ARITHMETIC["negative"] = "-{0}"
_ORDER = {
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
}
_REAL = {"absolute": "abs({0})", "floor_divide": "{0} // {1}", "remainder": "{0} % {1}"}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_INEXACT = _ANY | _ARITHMETIC | {"divide": "{0} / {1}"}
_EXPRESSIONS: dict[DType, dict[str, str]] = {
    BOOL: _ANY | _ORDER | _BITS | {"invert": "not {0}", "add": "{0} | {1}"},
    INT: _ANY | _ORDER | _BITS | _ARITHMETIC | _REAL,
    FLOAT: {
        **_INEXACT,
        **_ORDER,
        **_REAL,
        **{op: f"{name}({{all}})" for op, name in _OF_MATH.items()},
        "sign": "1.0 if {0} > 0 else -1.0 if {0} < 0 else abs({0})",
        "chain_multiply": "{0} * {1} if {0} and {1} else 0.0",
        "chain_divide": "{0} / {1} if {0} and not isinf({1}) else 0.0",
    },
    **{np.dtype(code): _INEXACT for code in ("f4", "c8", "c16")},
}
_CASTS = {BOOL: "bool({0})", INT: "int({0})", FLOAT: "float({0})"}

#: Their expressions raise where NumPy gives an infinity, a NaN or a zero.
MAY_RAISE = frozenset((*_OF_MATH, "cast", "divide", "chain_divide", "floor_divide", "remainder"))


def expression(op: str, operand: DType, result: DType, names: Sequence[str]) -> str | None:
    """Python's own way to compute it, if there is one. `operand` is the dtype of the last."""
    if op == "cast":
        template = _CASTS.get(result) if operand in NATIVE else None
    else:
        template = _EXPRESSIONS.get(operand, _ANY).get(op)
    return template and template.format(*names, all=", ".join(names))


def bounds_of(op: str, operands: Sequence[Bounds]) -> Bounds:
    """Of the expression for an int64 from others, which may be too large for one."""
    (a, b), (c, d) = operands[-2:] if operands[1:] else (operands[0], operands[0])
    match op:
        case "add":
            return a + c, b + d
        case "subtract":
            return a - d, b - c
        case "multiply":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "minimum":
            return min(a, c), min(b, d)
        case "maximum":
            return max(a, c), max(b, d)
        case "where" | "stop_gradient":
            return min(a, c), max(b, d)
        case "remainder" if c > 0:
            return 0, d - 1
        case "negative" | "absolute" | "floor_divide":
            return -max(-a, b), max(-a, b)
    return UNBOUNDED


def to_scalar(dtype: DType, value: Any) -> Any:
    array = np.asarray(value, dtype)
    return array.item() if dtype in NATIVE else array[()]


def _integer_power(a: Any, b: Any) -> Any:
    """NumPy raises for a negative exponent, which a check or a branch may be about to rule out."""
    return np.power(a, np.maximum(b, 0)) * (b >= 0)


def on_arrays(op: str, operands: Sequence[DType], result: DType) -> Callable[..., Any]:
    """The primitive in NumPy, for any mixture of arrays and single numbers."""
    f = _integer_power if op == "power" and result.kind == "i" else PRIMITIVES[op]
    if isinstance(f, np.ufunc):
        return f
    params = (result,) if op == "cast" else ()
    return lambda *values: f(*map(np.asarray, values, operands), *params)


def on_scalars(op: str, operands: Sequence[DType], result: DType) -> Callable[..., Any]:
    f, converted = on_arrays(op, operands, result), functools.partial(to_scalar, result)
    return lambda *values: converted(f(*values))
