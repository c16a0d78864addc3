"""The face that a tracer shows to the user's code: that of the array or number it stands for."""

import builtins
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._base.source import library_caller
from pyjdiff._numpy import indexing
from pyjdiff._numpy.attributes import Flags, set_flags, set_shape
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.conversions import any_within, bare
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.flat import FlatIterator
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements
from pyjdiff._numpy.integers import LIMIT
from pyjdiff._numpy.operators import define_special
from pyjdiff._numpy.overrides import foreign_in, overrides, without_own_arithmetic
from pyjdiff._numpy.plain import call_without_rule, run_plain
from pyjdiff._numpy.probes import call_on_instances
from pyjdiff._numpy.python_forms import PYTHON_FORMS
from pyjdiff._numpy.python_numbers import as_python_number
from pyjdiff._numpy.rounding import python_round
from pyjdiff._numpy.shortcuts import (
    SHORTCUTS,
    element,
)
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._numpy.wrapping import base_of, default_wrap, viewed
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.subclasses import class_of, is_instance
from pyjdiff._trace.tape import refuse
from pyjdiff._trace.tracer import (
    ARRAY,
    PYTHON_NUMBER,
    Tracer,
    freeze,
    freeze_ignoring_gradient,
    is_live,
    kind_of,
    node_of,
    peek,
    value_for_text,
    wrap,
)

#: ndarray methods, as functions of a live tracer or of a plain array with traced arguments.
METHODS: dict[str, Function] = {}


# NumPy's protocols, and containers

define_special("array_function", lambda _, f, types, args, kwargs: dispatch(f, args, kwargs))
define_special("array_ufunc", lambda _, ufunc, method, *a, **k: call_ufunc(ufunc, method, *a, **k))


def _getitem(self: Tracer, key: Any) -> Array:
    result = element(self, key) if type(key) is int else None
    return indexing.getitem(self, key) if result is None else result


define_special("getitem", _getitem)
define_special("setitem", indexing.setitem)
define_special("len", lambda self: len(peek(self)))
define_special("contains", lambda self, item: bool(np.any(self == item)))


def _iterate(self: Any) -> Iterator[Array]:
    iter(peek(self))
    return iter(Rows(self))


define_special("iter", _iterate)

# Leaving the trace. Text, truth and integers have no gradient to lose; floats do.

define_special("repr", lambda self: repr(value_for_text(self)))
define_special("str", lambda self: str(value_for_text(self)))
define_special("format", lambda self, spec: format(value_for_text(self), spec))


def _escape(self: Tracer, conversion: str) -> Any:
    return freeze(self, library_caller() or conversion) if is_live(self) else peek(self)


def _to_array(self: Tracer, dtype: Any = None, copy: bool | None = None) -> Any:
    return np.array(_escape(self, "Conversion to an ndarray"), dtype, copy=copy)


define_special("array", _to_array)
define_special("array_wrap", default_wrap)
define_special("float", lambda self: float(_escape(self, "Conversion to a float")))
define_special("complex", lambda self: complex(_escape(self, "Conversion to a complex number")))
define_special("reduce_ex", lambda self, protocol: (_unpickled, (_escape(self, "Pickling"),)))


def _unpickled(value: Any) -> Any:
    return value


def _hash(self: Tracer) -> int:
    hash(peek(self))
    return hash(_escape(self, "A dict, a set or a cache"))


def _define_discrete(name: str, convert: Function, decides: Function) -> None:
    """`convert(x)` depends only on `decides(x)`, which a replayed program then guards."""

    def method(self: Tracer) -> Any:
        result = run_plain(convert, peek(self))
        branches = convert is bool and is_live(self) and self._node.tape.mode.branches
        if branches and (decision := branches.decide(self)) is not None:
            return decision
        if is_live(self) and (self._node.tape.replayed or self._node.is_mapped):
            freeze(self if self.dtype.kind not in "fc" else decides(self), name)
            if abs(result) >= LIMIT:  # int64 cannot tell such floats apart
                freeze_ignoring_gradient(self)
        elif convert is bool and is_live(self) and node_of(self).is_differentiated:
            return bool(peek(decides(self)))  # recorded, since it may be a tie
        return result

    define_special(name, method)


def _whole(rounding: Function) -> Function:
    return lambda x: rounding(x.real).astype(np.int64)


define_special("hash", _hash)
define_special("index", lambda self: operator.index(_escape_integer(self)))
_define_discrete("bool", bool, lambda x: x != 0)
_define_discrete("int", int, _whole(np.trunc))
_define_discrete("trunc", math.trunc, _whole(np.trunc))
_define_discrete("floor", math.floor, _whole(np.floor))
_define_discrete("ceil", math.ceil, _whole(np.ceil))


def _escape_integer(self: Tracer) -> Any:
    operator.index(peek(self))
    return freeze(self, "An index")


def _copy(self: Tracer, *_memo: Any) -> Any:
    return wrap(node_of(self), self._kind) if is_live(self) else np.copy(peek(self))[()]


define_special("round", python_round)
define_special("copy", _copy)
define_special("deepcopy", _copy)

# Methods and attributes


def _forward(name: str, function: Function) -> None:
    shortcut = SHORTCUTS.get(id(function))

    def method(*args: Any, **kwargs: Any) -> Array:
        result = shortcut and shortcut(args, kwargs)
        if result is not None:
            return result
        for x in foreign_in((*args, *kwargs.values())):  # a method offers `x` no turn
            if is_instance(x):
                in_python = PYTHON_FORMS.get(name)
                return call_on_instances(getattr(np.ndarray, name), method, in_python, args, kwargs)
            if name != "dot" and overrides(x, "__array_function__"):
                return without_own_arithmetic(getattr(np.ndarray, name), x, args, kwargs)
            args = tuple(map(as_array, args)) if name == "dot" else args
        return dispatch(function, args, kwargs)

    METHODS[name] = method


for _name in """
    all any argmax argmin argpartition argsort clip cumprod cumsum diagonal dot max mean min
    nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
""".split():
    _forward(_name, getattr(np, _name))


def _call_unbound(f: Function, self: Any, *args: Any, **kwargs: Any) -> Array:
    """A method of ndarray that has a handler of its own. NumPy's scalars have it too."""
    if kind_of(self) is not ARRAY:
        return _call_unbound(f, wrap(node_of(self)), *args, **kwargs)[()]
    return dispatch(f, (self, *args), kwargs)


def _spread_or_single(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _item(self: Any, *index: Any) -> Any:
    peek(self).item(*index)
    key = _spread_or_single(index)
    return as_python_number(indexing.getitem(self.ravel() if np.isscalar(peek(key)) else self, key))


def _clip(self: Any, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Array:
    """The function needs both bounds, where the method needs neither."""
    return _clip_between(self, min, max, *args, **kwargs)


_clip_between = METHODS["clip"]


def _conjugate(self: Any) -> Array:
    if self.dtype.kind != "c":
        return self  # not a copy, as in NumPy
    result = np.conjugate(self)
    return wrap(node_of(result), PYTHON_NUMBER) if kind_of(self) is PYTHON_NUMBER else result


def _choose(self: Any, *choices: Any, **kwargs: Any) -> Array:
    return dispatch(np.choose, (self, _spread_or_single(choices)), kwargs)


def _define_in_place(f: Function) -> None:
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        run_plain(getattr(np.copy(peek(self)), f.__name__), *peek_all(args), **peek_all(kwargs))
        indexing.setitem(self, ..., dispatch(f, (self, *args), kwargs))

    METHODS[f.__name__] = method


_define_in_place(np.sort)
_define_in_place(np.partition)


@implements(np.ndarray.view, np.ndarray.getfield, direct=True, complex=True)
def _same_elements(self: Any, dtype: Any = None, offset: Any = 0) -> Array:
    if offset or not (dtype is None or dtype is np.ndarray or np.dtype(dtype) == self.dtype):
        raise NoRule("another dtype")
    return self[...]


def view(self: Any, dtype: Any = None, type: Any = None) -> Array:
    """`ndarray.view`, for instances of subclasses too."""
    if type is None and isinstance(dtype, builtins.type) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if type is None and not is_instance(self):
        return _call_unbound(np.ndarray.view, self, *[dtype] * (dtype is not None))
    if type is not None and not (isinstance(type, builtins.type) and issubclass(type, np.ndarray)):
        raise ValueError("Type must be a sub-type of ndarray type")
    array = bare(self) if dtype is None else bare(self).view(dtype)
    return viewed(array, type or class_of(self), self) if isinstance(self, np.ndarray) else array


def _setfield(self: Any, val: Any, dtype: Any, offset: Any = 0) -> None:
    indexing.setitem(_call_unbound(np.ndarray.getfield, self, dtype, offset), ..., val)


def _to_device(self: Any, *args: Any, **kwargs: Any) -> Array:
    peek(self).to_device(*args, **kwargs)
    return self


def _tolist(self: Any) -> Any:
    return [_tolist(row) for row in self] if self.ndim else as_python_number(self)


METHODS.update(
    astype=functools.partial(_call_unbound, np.ndarray.astype),
    choose=_choose,
    clip=_clip,
    compress=lambda self, condition, *args, **kwargs: dispatch(
        np.compress, (condition, self, *args), kwargs
    ),
    conj=_conjugate,
    conjugate=_conjugate,
    copy=lambda self, order="C": np.copy(self, order) if self._kind is ARRAY else self,
    fill=lambda self, value: indexing.setitem(self, ..., value),
    flatten=lambda self, order="C": np.copy(np.ravel(self, order)),
    getfield=functools.partial(_call_unbound, np.ndarray.getfield),
    item=_item,
    reshape=lambda self, *shape, **kwargs: np.reshape(self, _spread_or_single(shape), **kwargs),
    setfield=_setfield,
    setflags=set_flags,
    to_device=_to_device,
    tolist=_tolist,
    transpose=lambda self, *axes: np.transpose(self, _spread_or_single(axes) if axes else None),
    view=view,
)


def _offering_no_turn(name: str) -> None:
    """For a method whose function would hand the call to an instance's `__array_function__`."""
    on_bare = METHODS[name]

    def method(*args: Any, **kwargs: Any) -> Array:
        if not any_within(is_instance, (*args, *kwargs.values())):
            return on_bare(*args, **kwargs)
        return call_on_instances(getattr(np.ndarray, name), on_bare, None, args, kwargs)

    METHODS[name] = method


_offering_no_turn("choose")
_offering_no_turn("compress")


def _define_method(name: str, method: Function) -> None:
    def call(self: Tracer, *args: Any, **kwargs: Any) -> Any:
        if is_live(self):
            return method(self, *args, **kwargs)
        return getattr(peek(self), name)(*args, **kwargs)

    call.__name__ = name  # by which pint finds the unit of the result
    setattr(Tracer, name, call)


for _name, _method in METHODS.items():
    _define_method(_name, _method)


def _define_property(name: str, getter: Function) -> None:
    def assign(self: Tracer, value: Any) -> None:
        refuse(f"The {name} of a traced array cannot be assigned.", "Make a new array instead.")

    setattr(Tracer, name, property(getter, assign))


Tracer.shape = property(operator.attrgetter("_node.value.shape"), set_shape)  # type: ignore[attr-defined]
for _name in ("dtype", "ndim", "size", "itemsize", "nbytes"):
    _define_property(_name, operator.attrgetter(f"_node.value.{_name}"))
_define_property("T", np.transpose)
_define_property("mT", np.matrix_transpose)


def _define_part(name: str, part: Function) -> None:
    def assign(self: Tracer, value: Any) -> None:
        sample = np.zeros(0, self.dtype) if self._kind is ARRAY else peek(self)
        setattr(sample, name, 0)  # raises for a scalar, and for the imaginary part of reals
        indexing.setitem(part(self), ..., value)

    setattr(Tracer, name, property(part, assign))


_define_part("real", np.real)
_define_part("imag", np.imag)


def _flat(self: Tracer) -> Any:
    return FlatIterator(self) if is_live(self) else peek(self).flat


def _fill_flat(self: Tracer, values: Any) -> None:
    _flat(self)[:] = values


Tracer.flat = property(_flat, _fill_flat)  # type: ignore[attr-defined]


def _other_attribute(self: Tracer, name: str) -> Any:
    if name.startswith("_"):  # such as __array_interface__, which would give the memory away
        raise AttributeError(f"a traced value has no attribute {name!r}")
    attribute = getattr(peek(self), name)
    if name == "flags" and is_live(self) and self._kind is ARRAY:
        return Flags(self)
    if name == "base" and is_live(self):
        return base_of(self)
    if not is_live(self) or name in ("strides", "flags", "device"):
        return attribute
    if name == "resize":  # it would succeed on a frozen copy
        refuse(f"ndarray.{name} cannot change a traced array.", "Make a new array instead.")
    if not callable(attribute):
        return getattr(freeze(self, f"The attribute {name}"), name)

    def method(plain: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(plain, name)(*args, **kwargs)

    return lambda *args, **kwargs: call_without_rule(
        method, f"ndarray.{name}", (self, *args), kwargs
    )


define_special("getattr", _other_attribute)
