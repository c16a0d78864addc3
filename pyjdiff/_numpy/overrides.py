"""Operands with arithmetic of their own, such as quantities with units.

A tracer stands for a plain array or number, so it lets such an operand go first, as those do.
Such an operand is called foreign. A turn is a call of its `__array_ufunc__` or
`__array_function__`, which runs with hooks, on the tracer, and may decline.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Iterator
from types import NoneType
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.libraries import ON_DEVICES, READ_AS_ARRAYS, WITH_HANDLERS, package_of
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer, map_items, map_tracers
from pyjdiff._numpy.handlers import Args, Function, Options
from pyjdiff._numpy.hooking import use_hooks as use_hooks
from pyjdiff._numpy.hooking import with_hooks as with_hooks
from pyjdiff._numpy.plain import call_without_rule, run_noting_errors
from pyjdiff._trace.labels import is_labelled
from pyjdiff._trace.subclasses import class_of, is_subclass
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import Tracer, peek

ORDINARY = frozenset((Tracer, np.ndarray, np.float64, np.float32, float, int, bool, complex))
_ATOMS = ORDINARY | {str, NoneType, slice, type}
_PROTOCOLS = ("__array_ufunc__", "__array_function__", "__array_priority__", "__array_wrap__")
_OPERATORS = tuple(
    f"__{r}{name}__"
    for name in "add sub mul matmul truediv floordiv mod pow".split()
    for r in ("", "r")
)
_DISPATCHER = type(np.sum)
NO_VALUE = vars(np)["_NoValue"]


def is_read_as_array(value: Any) -> bool:
    """Whether its arithmetic is followed, or refused, once it has been taken for an array."""
    package = package_of(type(value))
    if package == "numpy":
        return isinstance(value, (np.ndarray, np.generic))
    is_array = package in READ_AS_ARRAYS and hasattr(value, "__array__")
    return is_array or package in ON_DEVICES or is_labelled(value)


@functools.lru_cache(maxsize=1024)
def _has_own_arithmetic(cls: Any) -> bool:
    if is_subclass(cls) or (package_of(cls) == "pyjdiff" and "has_own_arithmetic" in vars(cls)):
        return True
    known = {"builtins", "pyjdiff", *WITH_HANDLERS, *READ_AS_ARRAYS}  # to the handlers
    own = [base for base in cls.__mro__ if package_of(base) not in known]
    return any(name in vars(base) for base in own for name in (*_PROTOCOLS, *_OPERATORS))


def is_foreign(value: Any) -> bool:
    return _has_own_arithmetic(type(value)) and not is_labelled(value)  # type: ignore[arg-type]


def foreign_in(values: Any) -> Iterator[Any]:
    """The operands with arithmetic of their own among `values`, and in their lists and tuples."""
    if not _ATOMS.issuperset(map(type, values)):
        for value in values:
            if type(value) in (list, tuple):
                yield from foreign_in(value)
            elif is_foreign(value):
                yield value


def overrides(value: Any, protocol: str) -> bool:
    """Whether NumPy would call another method than an ndarray's."""
    inherited = getattr(np.ndarray, protocol)
    return getattr(class_of(value), protocol, inherited) is not inherited


def is_overridden(cls: type, name: str) -> bool:
    """Whether a subclass of ndarray has a member of its own."""
    definer = next((base for base in cls.__mro__ if name in vars(base)), object)
    return definer is not np.ndarray and definer is not object


class _Spy:
    """Takes the place of an argument, to learn what NumPy would do with it."""

    def __init__(self, value: Any, calls: list[Any]) -> None:
        self.value, self._calls = value, calls

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _revealed(inputs), {name: _revealed(value) for name, value in kwargs.items()}

    def __array_function__(self, f: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self._calls.append(self.value)
        return NotImplemented

    # Some functions look for their arrays inside an argument.

    @property
    def shape(self) -> Any:
        return self.value.shape

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, position: int) -> Any:
        """Its first item stands for all, which are of one class."""
        if position or not is_foreign(self.value):
            raise IndexError
        return _spied(with_hooks(operator.getitem)(self.value, 0), self._calls)


def _spied(value: Any, calls: list[Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_spied(item, calls) for item in value])
    # NumPy asks only the first object of each class.
    cls: Any = class_of(value)
    return None if value is None else _spy_class(cls)(value, calls)


@functools.lru_cache(maxsize=1024)
def _spy_class(_of: Any) -> type[_Spy]:
    return type("Spy", (_Spy,), {})


def _revealed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_revealed, value))
    return value.value if issubclass(type(value), _Spy) else value


def _in_turn(operands: Any, protocol: str) -> list[Any]:
    """One of each class that overrides `protocol`: subclasses first, and else from the left."""
    order: list[Any] = []
    for x in operands:
        if is_foreign(x) and overrides(x, protocol) and class_of(x) not in map(class_of, order):
            bases = [i for i, other in enumerate(order) if isinstance(x, class_of(other))]
            order.insert(min(bases, default=len(order)), x)
    return order


def inputs_and_options(
    ufunc: np.ufunc, method: str, args: Args, kwargs: Options
) -> tuple[Args, Options]:
    """The arguments of a call, as `__array_ufunc__` gets them."""
    spies = [x if x is None or x is NO_VALUE else _Spy(x, []) for x in args]
    outputs = {name: _spied(kwargs[name], []) for name in ("out", "where") if name in kwargs}
    return getattr(ufunc, method)(*spies, **kwargs | outputs)


def ufunc_turns(ufunc: np.ufunc, method: str, args: Args, kwargs: Options) -> list[Function]:
    """The calls of `__array_ufunc__` that NumPy would try, in order."""
    if not _in_turn(foreign_in((*args, *kwargs.values())), "__array_ufunc__"):
        return []
    inputs, options = inputs_and_options(ufunc, method, args, kwargs)
    operands = (*inputs, *options.get("out", ()), options.get("where"))
    return [
        functools.partial(_call_method, x, "__array_ufunc__", ufunc, method, *inputs, **options)
        for x in _in_turn(operands, "__array_ufunc__")
    ]


def function_turns(f: Function, args: Args, kwargs: Options) -> list[Function]:
    """The calls of `__array_function__` that NumPy would try, in order."""
    relevant = [kwargs["like"]] if "like" in kwargs else []
    kwargs = {name: value for name, value in kwargs.items() if name != "like"}
    if type(f) is _DISPATCHER:
        with contextlib.suppress(Exception):  # every spy declines
            f(*_spied(args, relevant), **{k: _spied(v, relevant) for k, v in kwargs.items()})
    classes = (x.__class__ for x in relevant if hasattr(x.__class__, "__array_function__"))
    types = tuple(dict.fromkeys(classes))
    return [
        functools.partial(_call_method, x, "__array_function__", f, types, args, kwargs)
        for x in _in_turn(relevant, "__array_function__")
    ]


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(owner, name)
    return NotImplemented if method is None else with_hooks(method)(*args, **kwargs)


class _Convertible:
    """Takes the place of an operand for a function that may convert it, but do nothing else."""

    _CONVERSIONS = ("shape", "ndim", "size", "dtype", "__array_interface__", "__array_struct__")

    def __init__(self, operand: Any, convert: Function) -> None:
        self._operand, self._convert, self.is_used = operand, convert, False

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._convert(self._operand), dtype)

    def __float__(self) -> float:
        return float(self._operand)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._operand, name)
        if name not in (*self._CONVERSIONS, "__array_priority__"):
            self.is_used = True
            # A method would run without hooks. Any other error for `__array_wrap__` crashes NumPy.
            raise AttributeError(name)
        return member

    def __array_function__(self, f: Any, types: Any, args: Args, kwargs: Options) -> Any:
        self.is_used |= overrides(self._operand, "__array_function__")
        return getattr(f, "_implementation", f)(*args, **kwargs)


class _ConvertibleWithoutUfuncs(_Convertible):
    __array_ufunc__ = None


def _note_operator(name: str) -> None:
    def method(self: _Convertible, _: Any) -> Any:
        self.is_used |= hasattr(self._operand, name)
        return NotImplemented

    setattr(_Convertible, name, method)


for _name in _OPERATORS:
    _note_operator(_name)


def own_arithmetic_in(args: Args, kwargs: Options, is_traced: bool) -> Any:
    """The first operand with arithmetic of its own that may meet or hold a tracer, or None."""
    for operand in foreign_in((*args, *kwargs.values()) if kwargs else args):
        if is_traced or (CURRENT.tape is not None and not isinstance(operand, np.ndarray)):
            return operand
    return None


def take_turns(
    turns: list[Function], f: Function, operand: Any, args: Args, kwargs: Options
) -> Any:
    """`f(*args, **kwargs)` by the first of `turns` that does not decline."""
    try:
        for turn in turns:
            if (result := turn()) is not NotImplemented:
                return result
    except (TypeError, ValueError, AttributeError):  # the real thing might not have caused it
        if not holds_tracer((args, kwargs)):
            raise
    return without_own_arithmetic(f, operand, args, kwargs)


def without_own_arithmetic(f: Function, operand: Any, args: Args, kwargs: Options) -> Any:
    """For a call in which `operand` needs the other arguments to be plain."""
    name = class_of(operand).__name__
    if not holds_differentiated((args, kwargs)):
        return call_without_rule(f, f"{name_of(f)} with a {name}", args, kwargs)
    args, kwargs = map_tracers(lambda x: copy.copy(peek(x)), (args, kwargs))
    run_noting_errors(f, args, kwargs)  # the call may be wrong in itself
    refuse(
        f"A {name} has arithmetic of its own, which pyjdiff does not follow here.",
        "Compute with its plain numbers: convert it to the unit that you need, if it has one, "
        "and then with np.asarray.",
    )


def only_converts(
    f: Function,
    args: Args,
    kwargs: Options,
    is_chosen: Function = is_foreign,
    convert: Function = lambda operand: operand,
) -> bool:
    """Whether `f` takes each chosen operand for an array, as handlers do."""
    stand_ins: list[_Convertible] = []

    def replaced(_: Any, value: Any) -> Any:
        if type(value) in (list, tuple, dict):
            return map_items(replaced, _, value)
        if not is_chosen(value):
            return copy.copy(peek(value)) if isinstance(value, np.ndarray) else peek(value)
        cls = _ConvertibleWithoutUfuncs if overrides(value, "__array_ufunc__") else _Convertible
        stand_ins.append(cls(value, convert))
        return stand_ins[-1]

    try:
        args, kwargs = replaced(None, (args, kwargs))
        with np.errstate(all="ignore"):
            f(*args, **kwargs)
    except Exception:
        return False
    return not any(stand_in.is_used for stand_in in stand_ins)
