"""The arguments and results of a step as arrays, and as a *form* that says where each belongs."""

import array
import enum
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType, NotImplementedType
from typing import Any

import numpy as np

from pyjdiff._trace.session import is_numeric
from pyjdiff._trace.tracer import Kind, kind_of

#: They hold floats in a shape that no tracer can stand for, or change as they are read.
_UNTRACEABLE = (
    bytes, bytearray, memoryview, array.array, str, numbers.Number, np.ndarray, np.generic,
    list, tuple, dict, set, frozenset,
)  # fmt: skip


_NAMES = (NoneType, NotImplementedType, enum.Enum, np.dtype, type)


class Unfit(Exception):
    """A call cannot be a step. Its argument, if it has one, completes "it ..."."""


@dataclass(frozen=True)
class Fixed:
    """A value that is part of the form, and is compared by its `key`."""

    key: Any
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Nest:
    kind: type
    parts: tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    """The place of an array or a number."""

    position: int
    kind: Kind
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Held:
    """The place of a library's object."""

    position: int


@dataclass(frozen=True)
class Returned:
    """In a result, the very array that was the operand at this position."""

    position: int


def form_of(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` gives the form of a value, or None for a container that is to be taken apart."""
    if (form := leaf(value)) is not None:
        return form
    kind = type(value)
    parts = (value.start, value.stop, value.step) if kind is slice else value
    parts = value.items() if kind is dict else parts
    return Nest(kind, tuple([form_of(part, leaf) for part in parts]))


def is_container(value: Any) -> bool:
    kind = type(value)
    is_record = issubclass(kind, tuple) and hasattr(kind, "_make")
    return kind in (list, tuple, dict, slice) or (is_record and not getattr(value, "__dict__", ()))


def filled(form: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(form) is not Nest:
        return form.value if type(form) is Fixed else leaf(form)
    parts = [filled(part, leaf) for part in form.parts]
    return slice(*parts) if form.kind is slice else getattr(form.kind, "_make", form.kind)(parts)


def _integers(value: Any) -> Any:
    """The contents of a collection of Python's integers, at any depth. Of anything else, None."""
    kind = type(value)
    if kind is int:
        return value
    if kind is np.ndarray and value.dtype == object:
        items = _integers(list(value.flat))
        return None if items is None else (value.shape, items)
    if kind not in (list, tuple, set, frozenset):
        return None
    parts = tuple(map(_integers, value))
    return None if None in parts else (kind, parts)


class Results:
    """What a call has returned. `given` has the position of each array operand, by its id."""

    def __init__(self, result: Any, given: dict[int, int]) -> None:
        self.arrays: list[Any] = []
        self.objects: list[Any] = []
        self._given = given
        self.form = form_of(result, self._leaf)

    def _leaf(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._given:
            return Returned(self._given[id(value)])
        if is_numeric(value):
            self.arrays.append(found := np.asarray(value, np.result_type(value).newbyteorder("=")))
            return Slot(len(self.arrays) - 1, kind_of(value), found.dtype, found.shape)
        # Python has decided the sizes of lists and sets from their very integers.
        if kind is not tuple and (key := _integers(value)) is not None:
            return Fixed(key, value)
        is_word = kind is str and not any(map(str.isdigit, value))
        if is_word or isinstance(value, _NAMES):
            return Fixed((kind, value), value)
        if is_container(value):
            return None
        if isinstance(value, _UNTRACEABLE) or hasattr(kind, "__next__") or hasattr(kind, "__get__"):
            raise Unfit
        self.objects.append(value)
        return Held(len(self.objects) - 1)

    @property
    def discrete(self) -> list[Any]:
        return [x for x in self.arrays if x.dtype.kind not in "fc"]

    def agrees_with(self, other: "Results", floats: bool = False) -> bool:
        pairs = zip(self.arrays, other.arrays) if floats else zip(self.discrete, other.discrete)
        return self.form == other.form and all(is_same(*pair) for pair in pairs)


def is_same(a: Any, b: Any) -> bool:
    """Bit for bit, of arrays with one shape and dtype."""
    return a is b or bool(a.tobytes() == b.tobytes())
