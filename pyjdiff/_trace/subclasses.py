"""Instances of subclasses of ndarray, and the tracers that stand for them.

An *instance* is either. It has a class, attributes, and a *bare* array or tracer with its numbers.
"""

import contextlib
import functools
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

import numpy as np
from numpy import ndarray

from pyjdiff._trace.current import CURRENT
from pyjdiff._trace.refusals import refuse

#: Their arithmetic is that of an ndarray.
PLAIN_ARRAYS = (ndarray, np.memmap)

_NO_ELEMENTS = np.empty(0)
_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9
_CLASS = vars(object)["__class__"]


class SubclassTracer:
    """Stands for an instance whose numbers are traced. Its attributes are those of `holder`.

    It is no ndarray, so no code can read its numbers unseen. `pyjdiff._capture.subclasses` gives it
    the attributes and the operators of its class.
    """

    __slots__ = ("__weakref__", "base", "holder", "tracer")

    def __init__(self, tracer: Any, holder: Any, base: Any = None) -> None:
        _TRACER.__set__(self, tracer)
        _HOLDER.__set__(self, holder)
        BASE.__set__(self, base)
        tracer._node.tape.has_subclasses = True


_TRACER, _HOLDER = vars(SubclassTracer)["tracer"], vars(SubclassTracer)["holder"]
#: The slot for what `ndarray.base` would give.
BASE = vars(SubclassTracer)["base"]
tracer_of: Callable[[Any], Any] = _TRACER.__get__


def is_subclass(cls: type) -> bool:
    """Whether objects of this type are instances."""
    return cls is SubclassTracer or (issubclass(cls, ndarray) and cls not in PLAIN_ARRAYS)


def is_instance(value: Any) -> bool:
    return is_subclass(type(value))


def holder_of(value: Any) -> Any:
    """The real object that has the class and the attributes of `value`."""
    return _HOLDER.__get__(value) if type(value) is SubclassTracer else value


def class_of(value: Any) -> Any:
    return type(holder_of(value))


def array_of(instance: Any) -> Any:
    """Its tracer, or a plain view of its memory that is yet to be lifted."""
    if type(instance) is SubclassTracer:
        return tracer_of(instance)
    return ndarray.view(instance, ndarray)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    members = (pair for base in reversed(cls.__mro__) for pair in vars(base).items())
    return {name: member for name, member in members if type(member) is MemberDescriptorType}


def attributes_of(instance: Any) -> dict[str, Any]:
    """A copy of what it has in its `__dict__` and its slots."""
    holder, found = holder_of(instance), {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(holder, "__dict__"))
    for name, slot in _slots(class_of(instance)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(holder)
    return found


@functools.lru_cache(maxsize=1024)
def _twin(cls: Any) -> Any:
    """A class with the layout of `cls` and none of its code."""
    if cls is ndarray:
        return cls
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE) != _HEAP_TYPE:
        refuse(
            f"{cls.__name__} is a compiled subclass of ndarray, which cannot hold traced values.",
            "Compute with plain arrays: convert it with np.asarray.",
        )
    own = vars(cls)
    slots = [name for name, member in own.items() if type(member) is MemberDescriptorType]
    slots += [
        name for name in ("__dict__",) if cls.__dictoffset__ and not cls.__base__.__dictoffset__
    ]
    return type(cls.__name__, (_twin(cls.__base__),), {"__slots__": slots})


def new_instance(cls: type, array: Any, attributes: dict[str, Any] | None = None) -> Any:
    """An instance over the bare `array`. No code of `cls` runs, not even `__array_finalize__`."""
    is_plain = type(array) is ndarray
    holder = ndarray.view(array if is_plain else _NO_ELEMENTS, _twin(cls))
    _CLASS.__set__(holder, cls)
    for name, value in (attributes or {}).items():
        if (slot := _slots(cls).get(name)) is not None:
            slot.__set__(holder, value)
        else:
            object.__getattribute__(holder, "__dict__")[name] = value
    return holder if is_plain else SubclassTracer(array, holder)


def map_instance(f: Callable[[Any], Any], instance: Any, is_mapped: Callable[[Any], bool]) -> Any:
    """With `f` of its bare array, and of each attribute that `is_mapped`. It may be itself."""
    old, attributes = array_of(instance), attributes_of(instance)
    new = f(old)
    mapped = {name: f(value) for name, value in attributes.items() if is_mapped(value)}
    if all(value is attributes[name] for name, value in mapped.items()):
        if new is old:
            return instance
        if type(old) is ndarray and type(new) is not ndarray:  # its memory is promoted
            return _standing_for(instance, new)
    return new_instance(class_of(instance), new, attributes | mapped)


def _standing_for(instance: Any, tracer: Any) -> SubclassTracer:
    """The same one each time, since methods ask whether an argument `is self`."""
    made = SubclassTracer(tracer, instance, vars(ndarray)["base"].__get__(instance))
    if (base := tracer._base) is None or base._promotion is None:
        return made
    known = base._promotion.instances.get(id(instance))
    if known is None or tracer_of(known).shape != tracer.shape:
        known = base._promotion.instances[id(instance)] = made
    return known


def note_read(instance: Any) -> None:
    """The function is about to use the numbers of an instance, by no place that a hook can see."""
    tape, holder = CURRENT.tape, holder_of(instance)
    if tape is not None and tape.journal is not None:
        is_constant = holder is instance or not _is_live(instance)
        if is_constant and tape.journal.is_outside(instance):
            tape.journal.expose(instance)


def _is_live(instance: Any) -> bool:
    return tracer_of(instance)._node.tape.live


def live_parts(value: Any) -> list[Any]:
    """The tracer and the attributes of a `SubclassTracer` whose trace is still running."""
    if type(value) is not SubclassTracer or not _is_live(value):
        return []
    return [tracer_of(value), *attributes_of(value).values()]
