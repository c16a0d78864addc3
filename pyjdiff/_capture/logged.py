"""Traced numbers that were stored in a list, a dict or an attribute: they become real at the end.

Until then they must stay traced, since the function may read them back.
"""

import contextlib
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import ARRAY, Tracer, peek

_DICTS = (dict, defaultdict, OrderedDict)
_RECORDS = (tuple, list, dict)
#: A record with more items than this is taken to be data, and not an entry of a log.
_LARGEST_RECORD = 64

#: For each tape, the containers to visit and their keys, by the container's id and the key.
_places: weakref.WeakKeyDictionary[Tape, dict[Any, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def _is_number(value: Any) -> bool:
    # Early releases of Python 3.13 empty what is in the `__dict__` of an object that they collect.
    return type(value) is Tracer and getattr(value, "_kind", ARRAY) is not ARRAY


def _holds_number(value: Any, depth: int = 2) -> bool:
    if type(value) is Tracer:
        return _is_number(value)
    if not depth or not issubclass(type(value), _RECORDS):
        return False
    base: Any = next(base for base in _RECORDS if issubclass(type(value), base))
    if base.__len__(value) > _LARGEST_RECORD:  # not a subclass's own code, which may do anything
        return False
    items = dict.values(value) if base is dict else base.__iter__(value)
    return any(_holds_number(item, depth - 1) for item in items)


def _real(value: Any, depth: int = 2) -> Any:
    """Lists and dicts are changed in place, since others may hold them too."""
    if _is_number(value):
        return value if value._node.tape.live or value._node.is_mapped else peek(value)
    if not _holds_number(value, depth):
        return value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return tuple.__new__(type(value), [_real(item, depth - 1) for item in value])
    if type(value) is list or type(value) in _DICTS:
        for key in range(len(value)) if type(value) is list else list(value):
            value[key] = _real(value[key], depth - 1)
    return value


def _make_real(tape: Tape) -> None:
    for container, key in _places.pop(tape).values():
        with contextlib.suppress(IndexError):
            if type(container) not in _DICTS or key in container:
                old = container[key]
                if (new := _real(old)) is not old:
                    container[key] = new


def _remember(container: Any, key: Any) -> None:
    if (tape := CURRENT.tape) is not None:
        if tape not in _places:
            _places[tape] = {}
            tape.on_close.append(functools.partial(_make_real, tape))
        _places[tape][id(container), key] = container, key


def note_item(container: Any, key: Any, value: Any) -> None:
    kind = type(container)
    is_place = type(key) in (int, str) if kind in _DICTS else kind is list and type(key) is int
    if is_place and _holds_number(value):
        _remember(container, key)


def note_attribute(owner: Any, name: str, value: Any) -> None:
    if _holds_number(value):
        with contextlib.suppress(AttributeError, TypeError):
            note_item(object.__getattribute__(owner, "__dict__"), name, value)


def is_append(f: Any, owner: Any) -> bool:
    return type(owner) in (list, deque) and f.__name__ == "append"


def append(owner: Any, value: Any, /) -> None:
    owner.append(value)
    if _holds_number(value):
        # What a full deque holds moves towards its start.
        is_full = type(owner) is deque and len(owner) == owner.maxlen
        for index in range(len(owner)) if is_full else [len(owner) - 1]:
            _remember(owner, index)
