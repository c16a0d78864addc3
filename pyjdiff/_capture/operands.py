"""Hooks on the operands of operators, subscripts and stores in the user's code."""

import functools
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture import numpy_helpers, subclass_calls  # noqa: F401  (they register rules)
from pyjdiff._capture.functions import is_users
from pyjdiff._capture.members import COMPARISONS, hookable
from pyjdiff._capture.objects import left_proxy, proxy_for
from pyjdiff._capture.randomness import note_arguments
from pyjdiff._capture.subclass_members import Operand
from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_arrays, map_tracers, peek_all
from pyjdiff._numpy.conversions import (
    SIMPLE,
    any_within,
    as_numbers,
    from_convertible,
    is_convertible,
    map_within,
)
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.flat import FlatIterator
from pyjdiff._numpy.foreign_data import Data, as_indices
from pyjdiff._numpy.hooking import traced
from pyjdiff._numpy.indexing import bare_key, indexed_by_tracer, store_target, stored
from pyjdiff._numpy.joining import Concatenator
from pyjdiff._numpy.overrides import is_foreign
from pyjdiff._trace.devices import backend, has_devices
from pyjdiff._trace.mirrors import mirrored
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.subclasses import SubclassTracer, is_instance
from pyjdiff._trace.tape import CURRENT, HIDING
from pyjdiff._trace.tracer import ARRAY, Tracer, lift, value_for_text

_NUMPY_VALUES = (np.ndarray, np.generic)


def attribute(owner: Any) -> Any:
    if has_devices() and (face := backend().owner(owner)) is not None:
        return face
    return lift(owner) if type(owner) in (np.ndarray, Tracer) else proxy_for(_lifted(owner))


def _lifted(value: Any) -> Any:
    return lift(value) if HIDING and is_instance(value) else value


def _needs_operand(left: Any, right: Any) -> bool:
    """Whether NumPy's compiled code would call a method of either, which may meet a tracer."""
    if is_instance(left) or is_instance(right):
        return holds_tracer(lift_all((left, right)))
    if type(left) is not np.ndarray and not issubclass(type(left), np.generic):
        return False
    takes_ufuncs = type(right) not in SIMPLE and is_foreign(right)
    return takes_ufuncs and is_users(getattr(type(right), "__array_ufunc__", None))


def _converted(value: Any, other: Any, is_first: bool) -> Any:
    """What the operator of NumPy's `other` would make of `value`, if it gets that far."""
    if type(other) is not np.ndarray and not issubclass(
        type(other), (np.floating, np.complexfloating)
    ):
        return value
    if is_foreign(value) or (is_first and hookable(type(value)) & COMPARISONS):
        return value
    return map_within(from_convertible, value)


def arithmetic(pair: tuple[Any, Any], is_comparison: bool = False) -> tuple[Any, Any]:
    if any_within(is_convertible, pair):
        pair = _converted(*pair, is_first=True), _converted(*pair[::-1], is_first=False)
    right, left = binary(pair)
    if _needs_operand(left, right):
        return right, Operand(left)
    return right, left_proxy(left, right, is_comparison)


def update(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """The operands of `+=` and its kin."""
    if CURRENT.tape is not None:
        before_write(CURRENT.tape, mirrored(pair[0]))
    return arithmetic(pair)


def _iterates_as_array(values: Any) -> bool:
    return is_instance(values) and getattr(type(values), "__iter__", None) is np.ndarray.__iter__


def iterable(values: Any) -> Any:
    values, tape = lift(values, fills=False), CURRENT.tape
    if tape is not None and tape.replayed:
        note_arguments(tape, (values,))
    is_array = type(values) is np.ndarray or _iterates_as_array(values)
    is_array = is_array and values.ndim and values.dtype.kind in "fc"
    if tape is not None and (is_array or type(values) is LazyList):
        return iter(Rows(values))
    return proxy_for(values)


def binary(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    left, right = map(mirrored, pair) if has_devices() else pair
    if type(left) is LazyList or type(right) is LazyList:
        left, right = _beside(left, right), _beside(right, left)
    if issubclass(type(left), _NUMPY_VALUES):
        return _beside_array(right), lift(left)
    if issubclass(type(right), _NUMPY_VALUES):
        return lift(right), _beside_array(left)
    if type(left) is str and type(right) in (Tracer, tuple, list, dict):  # "%f" % loss
        return map_tracers(value_for_text, lift_all(right)), left
    return right, left


def _beside(value: Any, other: Any) -> Any:
    """The list of a compiled loop need not be taken apart for arithmetic with an array."""
    is_array = type(other) is np.ndarray or (type(other) is Tracer and other._kind is ARRAY)
    return value if type(value) is not LazyList else value.stacked() if is_array else value


def _beside_array(value: Any) -> Any:
    if type(value) in (list, tuple) and holds_tracer(lifted := lift_all(value)):
        return as_array(as_numbers(lifted))
    return lift(value)


def _mirrored_key(container: Any, key: Any) -> tuple[Any, Any]:
    container = mirrored(container)
    return container, map_arrays(mirrored, key) if type(container) is np.ndarray else key


class _Traced:
    """Takes the place of a library's object, whose own `__getitem__` then runs with hooks."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        return traced(self._container.__getitem__)(key)


def subscript(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    container, key = _mirrored_key(*pair) if has_devices() else pair
    if type(container) is np.ndarray:
        container = lift(container)
        tape = CURRENT.tape
        # Only a replayed trace has traced integers.
        if tape is not None and tape.replayed and type(container) is np.ndarray:
            key = as_indices(key) if Data.exist else key
            key = bare_key(key) if tape.has_subclasses else key
            container = indexed_by_tracer(tape, container, key)
    elif is_instance(container) and holds_tracer(lift_all(pair)):
        return key, Operand(container)
    elif container is np.r_ or container is np.c_:
        has_instances = any_within(is_instance, (key,)) and holds_tracer(lift_all(key))
        container = _Traced(container) if has_instances else Concatenator(container)
    elif type(container) is np.flatiter:
        container = _flat(container, key)
    return key, proxy_for(container)


def store(triple: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    value, container, key = triple
    if has_devices():
        container, key = _mirrored_key(container, key)
    if type(container) is np.ndarray and CURRENT.tape is not None and container.dtype != object:
        key = as_indices(key) if Data.exist else key
        before_write(CURRENT.tape, container, key if type(key) is int else peek_all(key))
        key = bare_key(key) if CURRENT.tape.has_subclasses else key
        value = stored(container, key, value)
        container, key, value = store_target(CURRENT.tape, lift(container), key, value)
    elif is_instance(container) and (holds_tracer(lift_all(triple)) or is_convertible(value)):
        return key, Operand(container), value
    elif type(container) is np.ndarray and CURRENT.tape is not None:
        before_write(CURRENT.tape, container)
        value = _as_objects(container, key, value)
    elif type(container) is np.flatiter and CURRENT.tape is not None:
        before_write(CURRENT.tape, container.base, functools.partial(_store_flat, key))
        container = _flat(container, key, value)
    return key, proxy_for(container), value


def _as_objects(array: Any, key: Any, values: Any) -> Any:
    """For an array of objects. NumPy would convert the items of a list to see if they fit."""
    if type(values) not in (list, tuple) or not any(type(x) is SubclassTracer for x in values):
        return values
    if type(key) is not slice or array[key].shape != (len(values),):
        return values
    objects = np.empty(len(values), object)
    for position, value in enumerate(values):
        objects[position] = value
    return objects


def _store_flat(key: Any, array: Any, value: Any) -> None:
    array.flat[peek_all(key)] = value


def _flat(elements: Any, *operands: Any) -> Any:
    """The `flat` of a plain array, which traced values may have been or may be written into."""
    base = lift(elements.base)
    is_traced = holds_tracer((base, lift_all(operands))) or FlatIterator in map(type, operands)
    return FlatIterator(base) if is_traced and base.dtype in DTYPES else elements
