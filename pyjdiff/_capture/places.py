"""A *place* is a holder and a key: somewhere that a program keeps a value.

The key is an index or a dict's key, a name in a class, or the descriptor of a slot. A cell has no
key. Globals and most attributes are items of a dict.
"""

import enum
import functools
import io
import logging
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from pyjdiff._base.libraries import WITH_HANDLERS, library_type, package_of
from pyjdiff._trace.subclasses import SubclassTracer
from pyjdiff._trace.tracer import Tracer

#: The id of a holder, and a key.
Place = tuple[int, Any]

#: What an empty place holds.
MISSING: Any = enum.Enum("Missing", "MISSING").MISSING  # type: ignore[attr-defined]

#: As a key: all the places of a holder.
WHOLE = ...

SLOTS = (MemberDescriptorType, GetSetDescriptorType)
DICTS = (dict, OrderedDict, defaultdict)
STREAMS = (io.StringIO, io.BytesIO)
#: Their `__getattribute__`, `__setattr__` and `__delattr__` are Python's usual ones.
PLAIN_CLASSES = (object, type, tuple, list, dict, SimpleNamespace, FunctionType, BaseException)

_ATOMS = frozenset(
    (NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, type(MISSING))
) | {np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"}
_NAMED = (
    *SLOTS, type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, MethodDescriptorType,
    WrapperDescriptorType, CodeType, property, staticmethod, classmethod, enum.Enum, np.ufunc,
    type(np.sum), np.random.Generator, np.random.RandomState, logging.Logger,
)  # fmt: skip


def is_atom(value: Any) -> bool:
    """Whether it holds nothing else and cannot change, so that it is known by its value."""
    if type(value) is slice:
        return all(map(is_atom, (value.start, value.stop, value.step)))
    return type(value) in _ATOMS or issubclass(type(value), (np.dtype, PurePath))


def is_named(value: Any) -> bool:
    """Whether it is known by its identity, as a function or a class is."""
    kind: Any = type(value)
    if (
        issubclass(kind, _NAMED)
        or id(value) in _singletons(kind)
        or library_type(kind).is_immutable
    ):
        return True
    return str(kind.__module__).startswith("pyjdiff") and not (
        kind is Tracer or kind is SubclassTracer or holds_options(kind)
    )


@functools.lru_cache(maxsize=1024)
def _singletons(cls: Any) -> frozenset[int]:
    """The ids of the instances that a library offers as functions, such as `stats.norm`."""
    is_inner = "." in str(cls.__module__) and cls.__module__ in sys.modules
    if not (is_inner and package_of(cls) in WITH_HANDLERS):
        return frozenset()
    return frozenset(id(x) for x in vars(sys.modules[cls.__module__]).values() if type(x) is cls)


def _holds_options(cls: type) -> bool:
    """Whether it is a class of ours whose attributes a user may set, and that never sets them.

    So is a user's subclass of one, but for `nn.Layer`, which has no options to read.
    """
    modules = ("pyjdiff.nn.", "pyjdiff._optimisers")
    return cls.__qualname__ == "custom_vjp" or any(
        str(base.__module__).startswith(modules) and (base is cls or base.__name__ != "Layer")
        for base in cls.__mro__
    )


holds_options: Callable[[Any], bool] = functools.lru_cache(maxsize=4096)(_holds_options)


def is_container(value: Any) -> bool:
    """Whether its items are places, and no code but Python's own reaches them."""
    kind = type(value)
    if kind is list or kind is tuple or kind in DICTS:
        return True
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_key(key: Any) -> bool:
    """Whether looking it up runs no code and depends on no state."""
    if type(key) is tuple:
        return all(map(is_key, key))
    return (is_atom(key) and type(key) is not slice) or is_named(key)


def same(a: Any, b: Any) -> bool:
    """Stricter than `==`, which confuses 0.0 with -0.0, 1 with True and an hour with 60 minutes."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if type(a) is str or type(a) is int:
        return a == b
    if isinstance(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return is_atom(a) and repr(a) == repr(b)


def fetch(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict) and type(key) not in SLOTS:
        return dict.get(holder, key, MISSING)
    try:
        if type(key) in SLOTS:
            return key.__get__(holder)
        if type(holder) is CellType:
            return holder.cell_contents
        return vars(holder)[key] if issubclass(type(holder), type) else holder[key]
    except (AttributeError, LookupError, ValueError):
        return MISSING


def put(holder: Any, key: Any, value: Any) -> None:
    if value is not MISSING:
        if type(key) in SLOTS:
            key.__set__(holder, value)
        elif type(holder) is CellType:
            holder.cell_contents = value
        elif issubclass(type(holder), type):
            setattr(holder, key, value)
        else:
            holder[key] = value
    elif fetch(holder, key) is not MISSING:
        if type(key) in SLOTS:
            key.__delete__(holder)
        elif type(holder) is CellType:
            del holder.cell_contents
        elif issubclass(type(holder), type):
            delattr(holder, key)
        else:
            del holder[key]


def keys_of(container: Any) -> Any:
    return tuple(container) if type(container) in DICTS else range(len(container))


def size_of(container: Any) -> int:
    return len(container.getvalue() if type(container) in STREAMS else container)


def restorer(container: Any) -> Callable[[], None]:
    """A function that gives a container or a stream the contents that it has now."""
    is_stream = type(container) in STREAMS
    contents = container.getvalue() if is_stream else container.copy()
    position = container.tell() if is_stream else 0

    def restore() -> None:
        if is_stream:
            container.seek(0)
            container.truncate()
            container.write(contents)
            container.seek(position)
        else:
            container.clear()
            (container.extend if hasattr(container, "extend") else container.update)(contents)

    return restore


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container like the given one, with other `items` under the same keys."""
    if type(container) in DICTS:
        copy = container.copy()
        copy.update(zip(container, items))
        return copy
    return items if type(container) is list else tuple.__new__(type(container), items)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Its `__dict__`, without running any code of its own."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if issubclass(type(found), dict) else None
