"""Python's lookup of attributes and special methods, for a tracer that stands for an instance.

Members written in Python run with hooks, whoever calls them. Those of ndarray are replaced.
"""

import functools
import operator
from collections.abc import Callable
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

import numpy as np

from pyjdiff._capture.callees import callee
from pyjdiff._capture.places import MISSING, attributes_of
from pyjdiff._capture.sharing import share
from pyjdiff._capture.state.attributes import attributes, class_attribute
from pyjdiff._numpy.base_members import call_member, get_member, set_member
from pyjdiff._numpy.containers import map_tracers
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.subclass_operators import (
    ARITHMETIC,
    BINARY,
    MIRRORED,
    UNARY,
    operate_on_objects,
)
from pyjdiff._trace.subclasses import SubclassTracer, class_of, holder_of, is_instance
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import lift, value_for_text

Function = Callable[..., Any]


def _journal() -> Any:
    return CURRENT.tape and CURRENT.tape.journal


def _member(cls: type, name: str) -> Any:
    if (journal := _journal()) is not None:
        return class_attribute(journal, cls, name)
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _holder(instance: Any) -> Any:
    """What has its attributes, which is outside every scope that `instance` is."""
    holder = holder_of(instance)
    if holder is not instance and (journal := _journal()) is not None:
        for scope in journal.scopes:
            if scope.is_outside(instance):
                scope.adopt(holder)
    return holder


def _table(instance: Any) -> dict[str, Any] | None:
    journal, holder = _journal(), _holder(instance)
    return attributes_of(holder) if journal is None else attributes(journal, holder)


@functools.cache
def base_method(name: str) -> Function:
    """What stands for a method of ndarray."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return call_member(name, *args, **kwargs)

    method.__name__ = name
    return method


def _definer(member: Any) -> Any:
    """The compiled class that a member is of, if any."""
    return getattr(member, "__objclass__", None) if type(member).__module__ == "builtins" else None


def bound(member: Any, instance: Any) -> Any:
    """What a member of its class is, as an attribute of `instance`."""
    kind, holder = type(member), _holder(instance)
    if kind is FunctionType:
        return MethodType(member, instance)
    if kind is property and member.fget is not None:
        return callee(MethodType(member.fget, instance))()
    if (definer := _definer(member)) is np.ndarray and kind is GetSetDescriptorType:
        return get_member(member.__name__, instance)
    if definer is not None and member.__name__ in GENERIC:
        return MethodType(GENERIC[member.__name__], instance)
    if definer is np.ndarray and kind is not ClassMethodDescriptorType:
        return MethodType(base_method(member.__name__), instance)
    journal = _journal() if kind is MemberDescriptorType else None
    if journal is not None and (handed := journal.read(holder, member)) is not MISSING:
        return handed
    if kind is GetSetDescriptorType and member.__name__ == "__dict__":
        return _table(instance)
    if definer is not None:
        return member.__get__(holder, type(holder))
    if kind is functools.cached_property:
        set_attribute(instance, member.attrname, value := callee(member.func)(instance))
        return value
    if (get := getattr(kind, "__get__", None)) is None:
        return member
    return (callee(get) if type(get) is FunctionType else get)(member, instance, type(holder))


def get_attribute(instance: Any, name: str) -> Any:
    """`object.__getattribute__`"""
    member = _member(class_of(instance), name)
    if not hasattr(type(member), "__set__") and (table := _table(instance)) is not None:
        journal = _journal()
        found = table.get(name, MISSING) if journal is None else journal.read(table, name)
        if found is not MISSING:
            return found
    if member is MISSING:
        cause = f"{class_of(instance).__name__!r} object has no attribute {name!r}"
        raise AttributeError(cause)
    return bound(member, instance)


def set_attribute(instance: Any, name: str, value: Any) -> None:
    """`object.__setattr__`"""
    member, holder = _member(class_of(instance), name), _holder(instance)
    kind = type(member)
    if kind is property and member.fset is not None:
        return callee(MethodType(member.fset, instance))(value)
    if _definer(member) is np.ndarray and kind is GetSetDescriptorType:
        return set_member(member.__name__, instance, value)
    if type(assign := getattr(kind, "__set__", None)) is FunctionType:
        return callee(assign)(member, instance, value)
    if (journal := _journal()) is not None:
        place = (holder, member) if kind is MemberDescriptorType else (_table(instance), name)
        journal.store(*place, value)
    object.__setattr__(holder, name, share(value))


def _delete_attribute(instance: Any, name: str) -> None:
    member = _member(class_of(instance), name)
    if type(member) is property and member.fdel is not None:
        return callee(member.fdel)(instance)
    if (journal := _journal()) is not None:
        journal.store(_table(instance), name, MISSING)
    object.__delattr__(holder_of(instance), name)


#: What stands for these methods of `object`.
GENERIC: dict[str, Function] = {
    "__getattribute__": get_attribute,
    "__setattr__": set_attribute,
    "__delattr__": _delete_attribute,
    "__init__": lambda instance, *args, **kwargs: None,
}


def through_super(found: Any, name: str) -> Any:
    """An attribute of a `super` object, whose `__self__` is an instance."""
    instance, bases = found.__self__, found.__self_class__.__mro__
    for base in bases[bases.index(found.__thisclass__) + 1 :]:
        if name in vars(base):
            return bound(_member(base, name), lift(instance))
    return getattr(found, name)


def special_method(value: Any, name: str) -> Function | None:
    """As Python finds it, in the class alone; bound, and with hooks."""
    member = _member(class_of(value), name)
    if member is MISSING or member is None:
        return None
    if is_instance(value):
        method = bound(member, value)
        is_ours = _definer(member) is not None
        return method if is_ours else callee(method)
    return callee(member.__get__(value, type(value)) if hasattr(member, "__get__") else member)


def _call(instance: Any, name: str, *args: Any) -> Any:
    if (method := special_method(instance := lift(instance), name)) is None:
        raise TypeError(f"{class_of(instance).__name__!r} object does not support {name}")
    return method(*args)


def _look_up(self: Any, name: str) -> Any:
    if name == "__class__":
        return class_of(self)
    if (real := lift(self)) is not self:  # its trace has ended
        if name in ("__array_struct__", "__array_interface__"):  # by which it would lose its class
            raise AttributeError(name)
        return (lambda *_, **__: real) if name == "__array__" else getattr(real, name)
    if name == "__deepcopy__":  # `copy` asks the instance for it, and would call it without hooks
        return special_method(self, name)
    try:
        return _call(self, "__getattribute__", name)
    except AttributeError:
        if (fallback := special_method(self, "__getattr__")) is None:
            raise
    return fallback(name)


def _assign(self: Any, name: str, value: Any) -> None:
    _call(holder_of(self) if lift(self) is not self else self, "__setattr__", name, value)


class Operand:
    """Takes the place of a real array or instance for one operator or subscript."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _define(name: str, method: Function) -> None:
    """The special method `name`, which is `method` of what the object stands for."""
    setattr(SubclassTracer, name, method)
    setattr(Operand, name, lambda self, *args: method(self.value, *args))


def _forwarded(name: str) -> Function:
    return lambda self, *args: _call(self, name, *args)


def _define_operator(name: str) -> None:
    _define(f"__{name}__", lambda self, other: operate_on_objects(name, self, other))
    if name not in MIRRORED:
        _define(f"__r{name}__", lambda self, other: operate_on_objects(name, other, self))
    if name in ARITHMETIC:
        _define(f"__i{name}__", lambda self, other: operate_on_objects(name, self, other, True))


def _shown(show: Function) -> Function:
    return lambda self, *args: show(map_tracers(value_for_text, lift(self)), *args)


def _escaping(name: str, convert: Function) -> Function:
    """Python takes no tracer from these."""
    return lambda self: convert(_call(self, name))


for _name in BINARY:
    _define_operator(_name)
for _name in (*UNARY, *"getitem setitem delitem len iter contains round copy deepcopy".split()):
    _define(f"__{_name}__", _forwarded(f"__{_name}__"))
_METHODS: dict[str, Any] = {
    **{f"__{f.__name__}__": _shown(f) for f in (repr, str, format)},
    **{
        f"__{f.__name__}__": _escaping(f"__{f.__name__}__", f)
        for f in (bool, int, float, complex, operator.index)
    },
    "__hash__": _forwarded("__hash__"),
    "__getattribute__": _look_up,
    "__setattr__": _assign,
    "__delattr__": _forwarded("__delattr__"),
    "__dir__": lambda self: dir(holder_of(self)),
    "__array_function__": lambda _, f, types, args, kwargs: dispatch(f, args, kwargs),
    # Without hooks, `array * self` would become np.multiply, where the class may mean otherwise.
    "__array_ufunc__": None,
}
for _name, _method in _METHODS.items():
    setattr(SubclassTracer, _name, _method)
