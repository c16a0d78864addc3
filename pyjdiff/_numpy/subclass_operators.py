"""Python's operators between an array and an object with methods of its own, in Python's order."""

import operator
from typing import Any

import numpy as np

from pyjdiff._base.classes import member_of
from pyjdiff._numpy.containers import map_tracers
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.hooking import special_method
from pyjdiff._numpy.overrides import without_own_arithmetic
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._numpy.wrapping import LOWEST
from pyjdiff._trace.subclasses import class_of, is_instance
from pyjdiff._trace.tracer import Tracer, lift, peek

#: By the name of each operator, its ufunc.
ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
UNARY: dict[str, np.ufunc] = {
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert
}  # fmt: skip
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
BINARY: dict[str, np.ufunc] = {**ARITHMETIC, **COMPARISONS, "divmod": np.divmod}

#: The ufuncs that `**` calls for these exponents, which a subclass can tell from `power`.
_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def numpy_defers(x: Any, other: Any, in_place: bool = False) -> bool:
    """Whether an operator of NumPy's array or scalar `x` leaves the operation to `other`."""
    cls = class_of(other)
    if type(other) is Tracer or (is_instance(x) and cls is class_of(x)):
        return False
    if hasattr(cls, "__array_ufunc__"):
        return cls.__array_ufunc__ is None and not in_place
    own = x.__array_priority__ if is_instance(x) else 0 if isinstance(x, np.ndarray) else LOWEST
    return getattr(other, "__array_priority__", LOWEST) > own


def array_operator(name: str, left: Any, right: Any, in_place: bool = False) -> Array:
    """What ndarray's own method for an operator does."""
    if isinstance(left, (np.ndarray, np.generic)) and numpy_defers(left, right, in_place):
        return NotImplemented
    ufunc, inputs = BINARY[name], [left, right]
    if name in ("eq", "ne") and (right is None or isinstance(right, str)):  # whatever the numbers
        return getattr(np.ndarray, f"__{name}__")(map_tracers(peek, left), right)
    is_power = name == "pow" and type(right) in (int, float) and left.dtype.kind in "fc"
    if is_power and (type(right), right) in _POWERS:
        ufunc, inputs = _POWERS[type(right), right], [left]
    return call_ufunc(ufunc, "__call__", *inputs, **({"out": (left,)} if in_place else {}))


def turns(
    name: str, left: Any, right: Any, in_place: bool, ours: type, theirs: type
) -> list[tuple[Any, str, Any]]:
    """The methods that Python tries for operands of these classes, each between its two."""
    reflection = f"__{MIRRORED.get(name) or 'r' + name}__"
    both = [(left, f"__{name}__", right), (right, reflection, left)]
    if theirs is ours:
        both = both if name in MIRRORED else both[:1]
    elif issubclass(theirs, ours) and (
        name in MIRRORED
        or member_of(theirs.__mro__, reflection) is not member_of(ours.__mro__, reflection)
    ):
        both.reverse()
    return [(left, f"__i{name}__", right)] * in_place + both


def _attempt(owner: Any, name: str, special: str, other: Any) -> Any:
    """The `special` method of `owner` for the operator `name`."""
    if is_instance(owner) or not isinstance(owner, (np.ndarray, np.generic)):
        is_builtin = isinstance(owner, (int, float, complex, list, tuple, str))
        is_builtin = is_builtin and owner.__class__.__module__ == "builtins"
        method = None if is_builtin else special_method(owner, special)
        return NotImplemented if method is None else method(other)
    if special == f"__r{name}__":
        return array_operator(name, other, owner)
    if special != f"__i{name}__":
        return array_operator(special.strip("_"), owner, other)
    is_array = isinstance(owner, np.ndarray)
    return array_operator(name, owner, other, True) if is_array else NotImplemented


def operate_on_objects(name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    left, right = lift(left), lift(right)
    classes = left.__class__, right.__class__  # which a tracer has from its value
    for owner, special, other in turns(name, left, right, in_place, *classes):
        if (result := _attempt(owner, name, special, other)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return (left is right) == (name == "eq")
    # Python raises its own error, unless a method has declined only because it got a tracer.
    function = divmod if name == "divmod" else getattr(operator, f"__{'i' * in_place}{name}__")
    return without_own_arithmetic(function, right if is_instance(left) else left, (left, right), {})
