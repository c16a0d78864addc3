"""What NumPy makes of an object where it wants an array, with hooks for the object's own code."""

import functools
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from pyjdiff._base.source import is_library_file
from pyjdiff._numpy.containers import lift_all, map_items
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.hooking import special_method, with_hooks
from pyjdiff._trace.subclasses import array_of, class_of, is_instance, is_subclass, note_read
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, lift

SIMPLE = frozenset(
    (Tracer, np.ndarray, np.float64, np.float32, float, int, bool, complex, str, type(None))
)
#: By the kind of a dtype, how NumPy makes one element of an object.
_TO_ELEMENT = {
    "f": "__float__",
    "c": "__complex__",
    "i": "__int__",
    "u": "__int__",
    "b": "__bool__",
}


def _has_hooks(cls: type, name: str) -> bool:
    member = getattr(cls, name, None)
    return type(member) is FunctionType and not is_library_file(member.__code__.co_filename)


@functools.lru_cache(maxsize=4096)
def _converts(cls: Any) -> bool:
    if is_subclass(cls) or issubclass(cls, (type, list, tuple, dict, str, bytes, np.generic)):
        return False
    if any(
        hasattr(cls, name) for name in ("__array_interface__", "__array_struct__", "__buffer__")
    ):
        return False
    if hasattr(cls, "__array__"):
        return _has_hooks(cls, "__array__")
    is_sequence = hasattr(cls, "__len__") and not hasattr(cls, "keys")
    return is_sequence and (cls is deque or _has_hooks(cls, "__getitem__"))


def is_convertible(value: Any) -> bool:
    """Whether NumPy would run code that may give tracers: an `__array__`, or a sequence's."""
    cls: Any = type(value)
    return cls not in SIMPLE and CURRENT.tape is not None and _converts(cls)


def any_within(test: Callable[[Any], bool], values: Any) -> bool:
    """Of `values`, and of the items of their lists and tuples."""
    return not SIMPLE.issuperset(map(type, values)) and any(
        any_within(test, x) if isinstance(x, (list, tuple)) else test(x) for x in values
    )


def map_within(f: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `f` of each object in its lists, tuples and dicts, but for the `SIMPLE` ones."""
    if type(value) in SIMPLE:
        return value
    is_nested = isinstance(value, (list, tuple)) or type(value) is dict
    return map_items(map_within, f, value) if is_nested else f(value)


def bare(value: Any) -> Any:
    """The numbers of an instance of a subclass of ndarray. Anything else stays as it is."""
    if not is_instance(value):
        return value
    note_read(value)
    return lift(array_of(value))


def from_convertible(value: Any) -> Any:
    """An array, or nested lists, for a value that `is_convertible`. Any other stays as it is."""
    if not is_convertible(value):
        return value
    if (method := special_method(value, "__array__")) is None:
        return map_within(from_convertible, lift_all(with_hooks(list)(_items(value))))
    array = lift(method())
    if not isinstance(array, np.ndarray):
        raise ValueError("object __array__ method not producing an array")
    return array


def _items(sequence: Any) -> Any:
    if type(sequence) is deque:
        return sequence
    if (iterate := special_method(sequence, "__iter__")) is not None:
        return iterate()
    item, count = [special_method(sequence, name) for name in ("__getitem__", "__len__")]
    assert item is not None and count is not None
    return [item(i) for i in range(count())]


def as_element(value: Any, kind: str = "f") -> Any:
    """NumPy stores an instance without axes as it does a number, by `float` or its kin."""
    if is_instance(value) and not array_of(value).ndim and (name := _TO_ELEMENT.get(kind)):
        method = special_method(value, name)
        if method and getattr(class_of(value), name) is not getattr(np.ndarray, name):
            return method()
    return bare(value)


def as_numbers(value: Any, kind: str = "f") -> Array:
    """`value` for NumPy's compiled code to convert: it has no instance, and nothing convertible."""
    if isinstance(value, (list, tuple)):
        return map_within(lambda item: as_numbers(as_element(item, kind), kind), value)
    converted = from_convertible(value)
    return bare(value) if converted is value else as_numbers(converted, kind)


def needs_converting(value: Any) -> bool:
    """Whether `as_numbers` would change it."""
    return any_within(lambda x: is_instance(x) or is_convertible(x), (value,))
