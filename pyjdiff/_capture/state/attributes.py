"""Python's lookup of an attribute, as reads of places. Where code takes over, it is exposed."""

import functools
import threading
from collections import deque, namedtuple
from contextvars import ContextVar
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pyjdiff._capture.functions import always_gets_hooks
from pyjdiff._capture.members import accessor
from pyjdiff._capture.places import (
    DICTS,
    MISSING,
    PLAIN_CLASSES,
    SLOTS,
    STREAMS,
    attributes_of,
    fetch,
    is_atom,
    is_named,
)
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.state.purity import is_compiled, is_users_class, is_users_module, wrapped_by
from pyjdiff._trace.subclasses import SubclassTracer, is_instance
from pyjdiff._trace.tape import HIDING
from pyjdiff._trace.tracer import Tracer, lift

_FIELD = type(namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_GENERIC = {
    vars(kind).get(name)
    for kind in PLAIN_CLASSES
    for name in ("__getattribute__", "__setattr__", "__delattr__")
} - {None}
#: Attributes that give the memory of an array away.
_MEMORY = frozenset("base ctypes data resize setflags __array_interface__".split())


def class_attribute(journal: Journal, cls: type, name: str) -> Any:
    for base in cls.__mro__:
        member = journal.read(base, name) if is_users_class(base) else fetch(base, name)
        if member is not MISSING:
            return member
    return MISSING


def attributes(journal: Journal, owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance or a module, which is outside if its owner is."""
    if (table := attributes_of(owner)) is None:
        return None
    if issubclass(type(owner), ModuleType):
        journal.adopt(table)
        return table
    slot = next(vars(base)["__dict__"] for base in type(owner).__mro__ if "__dict__" in vars(base))
    if type(slot) in SLOTS:
        journal.read(owner, slot)
    else:
        journal.expose(owner)
    return table


def _is_inert(owner: Any) -> bool:
    """Whether its attributes are only methods and facts that cannot change."""
    kind = type(owner)
    if kind is np.ndarray or kind is SubclassTracer or is_atom(owner):
        return True
    if kind in (list, tuple, set, frozenset, deque, ContextVar, *DICTS, *STREAMS):
        return True
    return is_named(owner) and not issubclass(kind, (type, ModuleType, FunctionType, Enum))


_OF_DESCRIPTORS = {
    "__getattribute__": "__get__",
    "__setattr__": "__set__",
    "__delattr__": "__delete__",
}


def _runs_hooked(journal: Journal, member: Any, special: str) -> bool:
    """Whether the `__get__`, `__set__` or `__delete__` of a descriptor does."""
    class_attribute(journal, type(member), special)
    return always_gets_hooks(accessor(member, special))


def _is_taken_over(journal: Journal, owner: Any, special: str, *value: Any) -> bool:
    """Whether code of the class decides what becomes of an attribute, in its `special` method."""
    kind = type(owner)
    if (
        issubclass(kind, ModuleType)
        or (method := class_attribute(journal, kind, special)) in _GENERIC
    ):
        return False
    if not always_gets_hooks(method):
        journal.expose(owner)
        journal.expose(value, is_opaque=not is_users_class(kind))
    return True


def place_of(journal: Journal, owner: Any, name: str, special: str) -> tuple[Any, Any] | None:
    """Where an instance keeps an attribute, unless a descriptor decides that."""
    kind = type(owner)
    if issubclass(kind, ModuleType):
        return attributes(journal, owner), name
    member = class_attribute(journal, kind, name)
    if type(member) is _FIELD:
        return owner, kind._fields.index(name)
    if type(member) in SLOTS and (is_users_class(kind) or kind is FunctionType):
        return None if name in ("__class__", "__weakref__") else (owner, member)
    is_data = any(hasattr(type(member), x) for x in ("__set__", "__delete__"))
    only_writes = special == "__getattribute__" and not hasattr(type(member), "__get__")
    if not is_data or only_writes:
        table = attributes(journal, owner)
        return ({}, name) if table is None else (table, name)
    if not _runs_hooked(journal, member, _OF_DESCRIPTORS[special]):
        journal.expose((owner, member))
    return None


def _is_computed_by_library(journal: Journal, owner: Any, name: str) -> bool:
    """As a column of a table is, or anything of a thread's own."""
    kind = type(owner)
    if issubclass(kind, threading.local):
        return True
    if is_users_class(kind) or is_named(owner) or not journal.is_outside(owner):
        return False
    member = class_attribute(journal, kind, name)
    if member is MISSING:
        return hasattr(kind, "__getattr__") and name not in (attributes_of(owner) or ())
    return hasattr(type(member), "__set__") and type(member) is not _FIELD


def read_attribute(
    journal: Journal, owner: Any, name: str, accumulates: bool = False, is_plain: bool = False
) -> Any:
    """What to use for `owner.name`, or MISSING if Python's own lookup will do.

    If it `is_plain`, the lookup is that of `object`, whatever the class of `owner` has.
    """
    if HIDING and is_instance(owner):  # its compiled descriptors would compute from the memory
        owner = lift(owner)
    kind = type(owner)
    if kind is Tracer:
        if name in _MEMORY:
            journal.expose(owner, is_opaque=True)
        return MISSING
    if kind is super:
        _through_super(journal, owner.__self__, name)
        return MISSING
    if _is_inert(owner):
        return MISSING
    if issubclass(kind, type):
        if accumulates and name in vars(owner) and is_users_class(owner):
            return _differing(journal.accumulate(owner, name, name), owner, name)
        return _of_class(journal, owner, owner, name)
    if name == "__dict__":
        attributes(journal, owner)
        return MISSING
    if not (accumulates or is_plain) and _is_computed_by_library(journal, owner, name):
        return journal.look_up(owner, getattr, name)
    if not is_plain and _is_taken_over(journal, owner, "__getattribute__"):
        return MISSING
    if (place := place_of(journal, owner, name, "__getattribute__")) is None:
        return MISSING
    handed = journal.accumulate(*place, name) if accumulates else journal.read(*place)
    if handed is not MISSING:
        return _differing(handed, *place)
    if issubclass(kind, ModuleType):
        if is_users_module(owner):
            journal.expose(journal.read(place[0], "__getattr__"))
        return MISSING
    if type(member := class_attribute(journal, kind, name)) is functools.cached_property:
        if always_gets_hooks(member.func):
            journal.store(*place, MISSING)
        else:
            journal.expose(owner)
        return MISSING
    if (
        member is MISSING
        and (fallback := class_attribute(journal, kind, "__getattr__")) is not member
    ):
        if not always_gets_hooks(fallback):
            journal.expose(owner)
        return MISSING
    return _of_class(journal, owner, kind, name)


def _differing(handed: Any, holder: Any, key: Any) -> Any:
    return MISSING if handed is fetch(holder, key) else handed


def _of_class(journal: Journal, owner: Any, cls: type, name: str) -> Any:
    member = class_attribute(journal, cls, name)
    if member is MISSING and owner is cls:  # its metaclass may have it
        member = class_attribute(journal, type(cls), name)
        fallback = class_attribute(journal, type(cls), "__getattr__")
        if is_users_class(type(cls)) and member is MISSING and not always_gets_hooks(fallback):
            journal.expose(fallback)
    if type(member) is Tracer:
        return member
    if hasattr(type(member), "__get__") and _runs_hooked(journal, member, "__get__"):
        return MISSING
    inner: Any = member.__func__ if type(member) is classmethod else None
    if type(inner) is property:  # which Python calls until 3.13
        journal.expose((cls, member))
    is_method = is_named(member) or wrapped_by(member) is not None or is_compiled(member)
    if hasattr(type(member), "__get__") and (is_users_class(type(member)) or not is_method):
        journal.expose((owner, member))
    return MISSING


def _through_super(journal: Journal, instance: Any, name: str) -> None:
    """What `super()` finds is handed over as it is."""
    cls = instance if isinstance(instance, type) else type(instance)
    for base in filter(is_users_class, cls.__mro__):
        member = fetch(base, name)
        is_method = type(member) in (FunctionType, classmethod, staticmethod)
        if is_method or member is MISSING or _runs_hooked(journal, member, "__get__"):
            journal.read(base, name)
        else:
            journal.expose((journal.read(base, name), instance), is_opaque=True)


def store_attribute(
    journal: Journal,
    owner: Any,
    name: str,
    value: Any,
    updates: bool = False,
    is_plain: bool = False,
) -> None:
    """`value` is about to be assigned, or with MISSING the attribute to be deleted."""
    kind = type(owner)
    if kind is Tracer or kind is np.ndarray:
        if name in ("shape", "dtype", "strides"):
            journal.expose(owner, is_opaque=True)
    elif name == "__class__":
        if value is not kind and journal.is_outside(owner):
            journal.give_up("changes the class of an object")
    elif issubclass(kind, type):
        journal.store(owner, name, value, updates)
    elif kind is not SubclassTracer:  # which tells the journal itself
        journal.check_not_copy(owner)
        special = "__delattr__" if value is MISSING else "__setattr__"
        if not is_plain and _is_taken_over(journal, owner, special, value):
            return
        if (place := place_of(journal, owner, name, special)) is not None:
            journal.store(*place, value, updates)
