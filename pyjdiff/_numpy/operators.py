"""Python's operators on tracers, and when an operand of another class goes first."""

import copy
import operator
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._numpy.containers import ArrayLike
from pyjdiff._numpy.conversions import as_numbers, is_convertible, needs_converting
from pyjdiff._numpy.dispatch import store_output
from pyjdiff._numpy.handlers import Args, Function
from pyjdiff._numpy.overrides import (
    ORDINARY,
    is_foreign,
    is_read_as_array,
    overrides,
    with_hooks,
    without_own_arithmetic,
)
from pyjdiff._numpy.plain import call_without_rule
from pyjdiff._numpy.python_numbers import guard_python_arithmetic
from pyjdiff._numpy.shortcuts import FLOAT_OPS, SCALAR_OPS, SHORTCUTS, on_floats, on_scalars
from pyjdiff._numpy.subclass_operators import (
    ARITHMETIC,
    COMPARISONS,
    MIRRORED,
    UNARY,
    numpy_defers,
    operate_on_objects,
)
from pyjdiff._numpy.ufuncs import call_ufunc, is_primitive, record
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tracer import ARRAY, PYTHON_NUMBER, Tracer, freeze, is_live, kind_of, lift, peek

#: What `_with_other_class` gives where NumPy takes the other operand for an array.
_AS_ARRAY: Any = object()


def _operator_name(function: Function) -> str:
    return function.__name__.strip("_")


def _reflection(function: Function) -> str:
    name = _operator_name(function)
    return f"__{MIRRORED.get(name) or 'r' + name}__"


def _python_takes(number: Any, other: Any) -> bool:
    tower = (int, float, complex)
    rank = next(i for i, kind in enumerate(tower) if isinstance(number, kind))
    return isinstance(other, tower[: rank + 1])


def _goes_first(x: Tracer, other: Any, reflection: str) -> bool:
    """Whether Python, or the array or number that `x` stands for, lets `other` go first."""
    cls = x.__class__
    method = getattr(type(other), reflection, None)
    if issubclass(type(other), cls) and method is not getattr(cls, reflection, None):
        return True
    if x._kind is PYTHON_NUMBER:
        return not _python_takes(peek(x), other)
    return numpy_defers(x, other)


def _is_opaque(other: Any) -> bool:
    """Whether NumPy would hold it in an array of objects."""
    if isinstance(other, (list, tuple)) or is_convertible(other):  # which may hold tracers
        return False
    if hasattr(other, "__array__") or overrides(other, "__array_ufunc__"):
        return False
    return isinstance(other, (str, bytes)) or np.asarray(other).dtype == object


def _with_other_class(function: Function, ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """`function(left, right)`, of which one is a tracer."""
    is_reflected = type(left) is not Tracer
    x, other = (right, left) if is_reflected else (left, right)
    if is_instance(other):
        return operate_on_objects(_operator_name(function), left, right)
    if type(other) in (list, tuple) and needs_converting(other):
        other = as_numbers(other)
        return operate(function, ufunc, *((other, x) if is_reflected else (x, other)))
    if is_read_as_array(other) or isinstance(other, ArrayLike):
        return _AS_ARRAY
    if not is_reflected and _goes_first(x, other, _reflection(function)):
        return _reflected(function, x, other)
    if is_reflected:
        method = getattr(other, f"__{_operator_name(function)}__", None)
        if is_foreign(other) and method and _takes_plain(method, x):
            return without_own_arithmetic(function, other, (left, right), {})
    if x._kind is PYTHON_NUMBER:
        return _AS_ARRAY if _python_takes(peek(x), other) else NotImplemented
    if not _is_opaque(other):
        return call_ufunc(ufunc, "__call__", left, right) if is_foreign(other) else _AS_ARRAY
    if is_reflected or not is_foreign(other):
        return NotImplemented
    if not x.ndim or _operator_name(function) in (*MIRRORED, "matmul"):
        return _reflected(function, x, other)
    results = np.empty(x.shape, object)
    for index in np.ndindex(x.shape):
        results[index] = function(x[index].item(), other)
    return results


def _reflected(function: Function, x: Tracer, other: Any) -> Any:
    method = getattr(other, _reflection(function), None)
    if method is None or not is_foreign(other):
        return NotImplemented
    try:
        result = with_hooks(method)(x)
    except (TypeError, ValueError, AttributeError):  # the real thing might not have caused it
        return without_own_arithmetic(function, other, (x, other), {})
    if result is NotImplemented and _takes_plain(method, x):
        return without_own_arithmetic(function, other, (x, other), {})
    return result


def _takes_plain(method: Function, x: Tracer) -> bool:
    """Whether `method`, which has declined the tracer, would have taken the real thing."""
    return method(copy.copy(peek(x))) is not NotImplemented


def _update(function: Function, ufunc: np.ufunc, x: Tracer, other: Any) -> Any:
    """`x += other` and its kin, for an array."""
    if is_instance(other):
        return operate_on_objects(_operator_name(function), x, other, in_place=True)
    if not is_foreign(other):
        defers = not is_read_as_array(other) and numpy_defers(x, other, in_place=True)
        return NotImplemented if defers else _AS_ARRAY
    if numpy_defers(x, other, in_place=True):
        return _reflected(function, x, other)
    return call_ufunc(ufunc, "__call__", x, other, out=(x,))


def _divmod(left: Any, right: Any) -> Any:
    if is_foreign(left) or is_foreign(right):
        result = _with_other_class(divmod, np.divmod, left, right)
        if result is not _AS_ARRAY:
            return result
    return operator.floordiv(left, right), operator.mod(left, right)


def define_special(name: str, method: Function) -> None:
    setattr(Tracer, f"__{name}__", method)


def operate(function: Function, ufunc: np.ufunc, *args: Any) -> Any:
    """The operator `function`, which for arrays is `ufunc`, without any shortcut."""
    args = tuple([lift(arg) for arg in args])
    if Tracer not in map(type, args):
        return function(*args)
    if len(args) > ufunc.nin:  # pow with a modulus
        return call_without_rule(pow, "pow with a modulus", args, {})
    if not ORDINARY.issuperset(map(type, args)):
        if ufunc is np.multiply and _repeats_sequence(args):
            return function(*[freeze(arg, "Repeating a sequence") for arg in args])
        if (result := _with_other_class(function, ufunc, *args)) is not _AS_ARRAY:
            return result
    if not is_primitive(ufunc):
        if all(kind_of(arg) is PYTHON_NUMBER and np.isscalar(peek(arg)) for arg in args):
            return call_without_rule(function, name_of(function), args, {})
        return call_ufunc(ufunc, "__call__", *args)
    result = record(ufunc, function, args)
    if type(result) is Tracer and result._kind is PYTHON_NUMBER:
        guard_python_arithmetic(ufunc, args, result)
    return result


def _repeats_sequence(args: Args) -> bool:
    """`[0.0] * n` repeats the list."""
    return any(type(arg) in (list, tuple) for arg in args) and any(
        type(arg) is Tracer and arg._kind is not ARRAY for arg in args
    )


def _define_operator(name: str, ufunc: np.ufunc, arithmetic: bool = True) -> None:
    function = getattr(operator, f"__{name}__")
    op, shortcut = FLOAT_OPS.get(ufunc, ""), SHORTCUTS.get(id(ufunc))

    def of_any(*args: Any) -> Any:
        result = on_floats(op, function, args) if op else shortcut and shortcut(args, {})
        return operate(function, ufunc, *args) if result is None else result

    def of_two(a: Any, b: Any) -> Any:
        result = on_scalars(op, function, a, b)
        return of_any(a, b) if result is None else result

    def reflected(b: Any, a: Any) -> Any:
        result = on_scalars(op, function, a, b) if op in SCALAR_OPS else None
        return of_any(a, b) if result is None else result

    forward = of_two if op in SCALAR_OPS else of_any
    define_special(name, forward)
    if not arithmetic:
        return

    def in_place(self: Tracer, other: Any) -> Any:
        if not is_live(self):
            return getattr(operator, f"__i{name}__")(lift(self), other)
        if self._kind is ARRAY and type(other) not in ORDINARY:
            result = _update(function, ufunc, self, other)
            if result is not _AS_ARRAY:
                return result
        result = forward(self, other)
        if self._kind is not ARRAY or result is NotImplemented:
            return result
        return store_output(self, result)

    define_special(f"r{name}", reflected)
    define_special(f"i{name}", in_place)


for _name, _ufunc in ARITHMETIC.items():
    _define_operator(_name, _ufunc)
for _name, _ufunc in (COMPARISONS | UNARY).items():
    _define_operator(_name, _ufunc, arithmetic=False)
define_special("divmod", _divmod)
define_special("rdivmod", lambda self, other: _divmod(other, self))
