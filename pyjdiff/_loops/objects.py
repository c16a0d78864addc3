"""Attributes and dicts."""

import collections
import enum
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from pyjdiff._capture.functions import is_users
from pyjdiff._capture.places import MISSING, is_atom, is_key, is_named
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._loops import agents, arrays, mixed
from pyjdiff._loops.context import Context
from pyjdiff._loops.templates import Member, call_template
from pyjdiff._loops.values import (
    LOST,
    UNBOUND,
    Agent,
    Function,
    Lazy,
    Made,
    Method,
    Number,
    Raises,
    Record,
    Ref,
    Super,
    Union,
    Unsupported,
    Value,
    View,
    is_array,
    shape_of,
)
from pyjdiff._loops.world import is_plain_class
from pyjdiff._trace.labels import is_traced_table

_GENERIC = {
    name: (vars(object)[name], vars(SimpleNamespace).get(name))
    for name in ("__getattribute__", "__setattr__")
}
_INT = frozenset((int,))
_FIELD = type(vars(collections.namedtuple("Pair", "first second"))["first"])


def class_of(value: Value) -> type:
    """For a number that may have several, one of them."""
    if type(value) in (Ref, Record, Agent):
        return value.cls
    if type(value) is Number:
        return min(value.types, key=lambda cls: cls.__name__)
    return (
        np.ndarray
        if is_array(value)
        else FunctionType
        if type(value) in (Function, Method)
        else type(value)
    )


def is_instance(value: Value) -> bool:
    return type(value) in (Ref, Record, Agent) and is_plain_class(value.cls)


def is_dict(value: Value) -> bool:
    return type(value) in (Ref, Record) and value.cls is dict


def are_dicts(value: Value) -> bool:
    return all(map(is_dict, value.options.values())) if type(value) is Union else is_dict(value)


def is_constant(value: Value) -> bool:
    """Whether it is known, and cannot change."""
    return (
        all(map(is_constant, value))
        if type(value) is tuple
        else is_atom(value) or isinstance(value, enum.Enum)
    )


def is_stand_in(value: Value) -> bool:
    """Whether the trace has it in place of a labelled array, a table or an array of a subclass."""
    return is_traced_table(value) or (
        type(value).__module__.startswith("pyjdiff") and value.__class__ is not type(value)
    )


def is_fixed(value: Value) -> bool:
    """Whether it is known by its identity, and the loop cannot change it."""
    return is_named(value) and not is_stand_in(value)


def key_of(value: Value) -> Any:
    if not (is_constant(value) and is_key(value)):
        raise Unsupported("looks up a dict by a key that changes")
    return value


def _check_not_listed(c: Context, table: Value) -> None:
    if LOST in table.keys if type(table) is Record else (table, LOST) in c.state.heap:
        raise Unsupported("uses a dict after it has put that into a list")


def entries(c: Context, table: Value) -> dict[Any, Value]:
    _check_not_listed(c, table)
    is_new = type(table) is Record or table.real is None
    keys = c.keys_of(table) if is_new else list(c.world.items_of(table.real))
    found = {key_of(key): c.fetch(table, key) for key in keys}
    if any(
        x is UNBOUND or (type(x) is Union and any(y is UNBOUND for y in x.options.values()))
        for x in found.values()
    ):
        raise Unsupported("has a dict whose keys change")
    return found


def new_dict(c: Context, items: Any) -> Ref:
    table = c.new(dict)
    for key, value in items:
        c.put(table, key_of(key), value)
    return table


def set_entry(c: Context, table: Value, key: Value, value: Value) -> None:
    _check_not_listed(c, table)
    is_new = c.fetch(table, key_of(key)) is UNBOUND
    if (
        is_new and type(table) is Ref and table.block is not c.e.block
    ):  # the order of keys would be lost
        raise Unsupported("adds a key to a dict")
    c.put(table, key, value)


def special(c: Context, value: Value, name: str) -> Value | None:
    """The user's own method of that name, bound; if `value` has one."""
    if not (is_instance(value) or (isinstance(value, tuple) and type(value) is not tuple)):
        return None
    member = c.world.member(class_of(value), name)
    if member is MISSING or type(member) in (WrapperDescriptorType, MethodDescriptorType):
        return None
    if not is_users(member):
        raise Unsupported(f"uses the {name} of a {class_of(value).__name__}, which is a library's")
    return Method(c.e.block, value, member)


def has_method(c: Context, value: Value, name: str) -> bool:
    member = c.world.member(class_of(value), name)
    return type(member) in (FunctionType, MethodDescriptorType)


def _takes_precedence(member: Any) -> bool:
    """Whether it is a descriptor that comes before an instance's own attributes."""
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _place(c: Context, owner: Value, name: str, member: Any) -> tuple[Any, Any]:
    if type(member) is MemberDescriptorType:
        if type(owner) is Ref and owner.real is not None:
            c.world.table(owner.real, name, None)
        return owner, member
    if type(owner) is not Ref or owner.real is None:
        return owner, name
    return c.world.table(owner.real, name, c.world.path_to(owner, None)), name


def _fetch(c: Context, holder: Value, name: str, key: Any) -> Value:
    if type(holder) is Agent:
        return agents.read(c, holder, name, key)
    return UNBOUND if holder is None else c.fetch(holder, key)


def _of_class(c: Context, owner: Value, cls: type, name: str, member: Any) -> Value:
    if member is MISSING:
        raise Unsupported(f"reads the attribute {name}, which is not set")
    if type(member) is property:
        return c.call(member.fget, [owner])
    if type(member) in (FunctionType, classmethod, staticmethod):
        function = member if type(member) is FunctionType else member.__func__
        if type(member) is classmethod and type(function) is not FunctionType:
            raise Unsupported(f"reads the attribute {name}, which a descriptor computes")
        return (
            function
            if type(member) is staticmethod
            else Method(c.e.block, cls if type(member) is classmethod else owner, function)
        )
    if hasattr(type(member), "__get__"):
        raise Unsupported(f"reads the attribute {name}, which a descriptor computes")
    return c.world.value_of(member, (cls.__qualname__, name))


def _of_instance(c: Context, owner: Value, name: str) -> Value:
    cls = owner.cls
    if (
        c.world.member(cls, "__getattribute__") not in _GENERIC["__getattribute__"]
        or name == "__dict__"
    ):
        raise Unsupported(
            f"reads an attribute of a {cls.__name__}, which has its own way to do that"
        )
    if (member := c.world.member(cls, name)) is vars(object)["__class__"]:
        return cls
    if type(member) is MemberDescriptorType or not _takes_precedence(member):
        holder, key = _place(c, owner, name, member)
        found = _fetch(c, holder, name, key)
        if type(found) is Union and member is not MISSING and key is not member:
            return c.split(
                found, lambda x: _of_class(c, owner, cls, name, member) if x is UNBOUND else x
            )
        if found is not UNBOUND or key is member:
            return c.bound(found)
    return _of_class(c, owner, cls, name, member)


def has_attribute(c: Context, owner: Value, name: str) -> Value:
    """Of an instance; or `NotImplemented`, if it would take the user's code to tell."""
    member, lookup, fallback = (
        c.world.member(owner.cls, x) for x in (name, "__getattribute__", "__getattr__")
    )
    if lookup not in _GENERIC["__getattribute__"] or fallback is not MISSING:
        return NotImplemented
    if member is not MISSING and type(member) is not MemberDescriptorType:
        is_plain = type(member) is FunctionType or not hasattr(type(member), "__get__")
        return True if is_plain else NotImplemented
    holder, key = _place(c, owner, name, member)
    found = _fetch(c, holder, name, key)
    return (
        c.split(found, lambda x: x is not UNBOUND) if type(found) is Union else found is not UNBOUND
    )


def _of_array(c: Context, x: Value, name: str) -> Value:
    e, shape = c.e, shape_of(x)
    if not all(hasattr(cls, name) for cls in (x.types if type(x) is Number else [np.ndarray])):
        raise Unsupported(f"reads the attribute {name}, which this number or array may lack")
    if name in ("shape", "size"):
        sizes = tuple(
            n.of_types(_INT) if type(n) is Number else n
            for n in (shape if name == "shape" else [arrays.size_of(e, shape)])
        )
        return sizes if name == "shape" else sizes[0]
    if name in ("ndim", "dtype"):
        return len(shape) if name == "ndim" else mixed.sure_dtype(e, x)
    if name == "T" and is_array(x):
        return arrays.permuted(c.kept(x), range(len(shape))[::-1])
    if callable(getattr(class_of(x), name)):
        return Method(e.block, x, name)
    if name not in ("real", "imag", "mT"):
        raise Unsupported(f"reads the attribute {name} of an array")
    return call_template(e, Member(name, False), [x], {}, c.before_write)


def get_attribute(c: Context, owner: Value, name: str) -> Value:
    kind = type(owner)
    if kind in (Number, View, Lazy):
        return _of_array(c, owner, name)
    if is_instance(owner):
        return _of_instance(c, owner, name)
    if kind in (Ref, Record, Agent):
        return Method(c.e.block, owner, name)
    if kind is Super:
        cls = class_of(owner.instance)
        base = next(
            base
            for base in cls.__mro__[cls.__mro__.index(owner.cls) + 1 :]
            if name in vars(base) or base is object
        )
        member = c.world.member(base, name)
        return (
            Method(c.e.block, owner.instance, member)
            if base is object
            else _of_class(c, owner.instance, cls, name, member)
        )
    if isinstance(owner, tuple) and kind is not tuple:
        member = c.world.member(kind, name)
        if type(member) is _FIELD:
            return owner[member.__reduce__()[1][0]]
        if name == "_replace" and not any(map(is_users, (member, kind._make.__func__))):
            return Method(c.e.block, owner, name)
        return _of_class(c, owner, kind, name, member)
    if isinstance(owner, ModuleType):
        if is_users_class(kind):
            raise Unsupported(f"reads an attribute of a {kind.__name__}")
        table = c.world.table(owner, name, owner.__name__)
        if table is not None and (found := c.fetch(table, name)) is not UNBOUND:
            return c.bound(found)
    elif isinstance(owner, Made) or not (is_constant(owner) or is_fixed(owner)):
        raise Unsupported(f"reads an attribute of a {class_of(owner).__name__}")
    return c.bound(c.world.attribute(owner, name))


def store_attribute(c: Context, owner: Value, name: str, value: Value) -> None:
    """`object.__setattr__`"""
    member = c.world.member(owner.cls, name)
    if type(member) is property and member.fset is not None:
        c.call(member.fset, [owner, value])
        return
    holder, key = _place(c, owner, name, member)
    if holder is None or (
        key is not member and (_takes_precedence(member) or not owner.cls.__dictoffset__)
    ):
        raise Raises()
    if type(holder) is Agent:
        return agents.write(c, holder, name, key, value)
    c.put(holder, key, value)


def set_attribute(c: Context, owner: Value, name: str, value: Value) -> None:
    if (
        not is_instance(owner)
        or c.world.member(owner.cls, "__setattr__") not in _GENERIC["__setattr__"]
    ):
        raise Unsupported(f"sets an attribute of a {class_of(owner).__name__}")
    store_attribute(c, owner, name, value)
