"""Finding and replacing the arrays in the nested lists, tuples, dicts and slices of a call."""

import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.subclasses import array_of, attributes_of, is_instance, map_instance
from pyjdiff._trace.tracer import Tracer, is_live, lift, node_of, peek

_NESTING = (list, tuple, dict)
_PLAIN_ATOMS = frozenset((int, float, bool, str, type(None)))


class ArrayLike:
    """An object that NumPy would convert to an array, which may be a traced one."""

    def as_array(self) -> Array:
        raise NotImplementedError


def map_arrays(f: Function, value: Any) -> Any:
    """Containers in which nothing changes are returned as they are."""
    kind = type(value)
    if kind is Tracer or kind is np.ndarray:
        return f(value)
    if kind in _PLAIN_ATOMS or ((kind is dict or kind is tuple) and not value):
        return value
    if kind is LazyList:
        return map_arrays(f, value.filled())
    if kind is slice:
        bounds = value.start, value.stop, value.step
        return (
            value if _PLAIN_ATOMS.issuperset(map(type, bounds)) else slice(*map_arrays(f, bounds))
        )
    if not isinstance(value, _NESTING):
        if is_instance(value):
            return lift(value) if f is lift else map_instance(f, value, is_live)
        if isinstance(value, ArrayLike):
            return f(value.as_array())
        return f(value) if is_device_array(value) else value
    return map_items(map_arrays, f, value)


def _items(value: Any) -> Any:
    """Of a list, a tuple or a dict. No code of a subclass runs, as it may be half built."""
    kind = type(value)
    if kind is dict:
        return value.values()
    if kind is tuple or kind is list or not issubclass(kind, _NESTING):
        return value
    if issubclass(kind, dict):
        return value.values() if kind is OrderedDict else dict.values(value)
    return list((list if issubclass(kind, list) else tuple).__iter__(value))


def map_items(walk: Function, f: Function, value: Any) -> Any:
    """A list, tuple or dict with `walk(f, item)` for each item; itself, if none changes."""
    old = value if type(value) is tuple else _items(value)
    new = [walk(f, item) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict):
        return dict(zip(value if type(value) is OrderedDict else dict.keys(value), new))
    return tuple(new) if isinstance(value, tuple) else new


def map_tracers(f: Function, value: Any) -> Any:
    return map_arrays(lambda leaf: f(leaf) if type(leaf) is Tracer else leaf, value)


def lift_all(value: Any) -> Any:
    return map_arrays(lift, value)


def peek_all(value: Any) -> Any:
    return map_arrays(peek, value)


def tracers_in(value: Any) -> Iterator[Tracer]:
    if type(value) is Tracer:
        yield value
    elif type(value) is slice:
        yield from tracers_in((value.start, value.stop, value.step))
    elif isinstance(value, _NESTING):
        for item in value if type(value) is tuple else _items(value):
            if type(item) not in _PLAIN_ATOMS:
                yield from tracers_in(item)
    elif type(value) is not np.ndarray and is_instance(value):
        yield from tracers_in(array_of(value))
        yield from filter(is_live, attributes_of(value).values())


def holds_tracer(value: Any) -> bool:
    if (kind := type(value)) is Tracer or kind is np.ndarray:
        return kind is Tracer
    return next(tracers_in(value), None) is not None


def holds_complex(value: Any) -> bool:
    if type(value) is Tracer or isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind == "c"
    if isinstance(value, _NESTING):
        return any(map(holds_complex, _items(value)))
    return isinstance(value, complex)


def holds_differentiated(value: Any) -> bool:
    return any(node_of(tracer).is_differentiated for tracer in tracers_in(value))
