"""Hooks on the operands of operators, subscripts and stores in the user's code."""

import functools
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.objects import left_proxy, proxy_for
from pyjdiff._capture.randomness import note_arguments
from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_arrays, map_tracers, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.flat import FlatIterator
from pyjdiff._numpy.indexing import indexed_by_tracer, store_target
from pyjdiff._numpy.joining import Concatenator
from pyjdiff._trace.devices import backend, has_devices
from pyjdiff._trace.mirrors import mirrored
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import ARRAY, Tracer, lift, value_for_text

_NUMPY_VALUES = (np.ndarray, np.generic)


def attribute(owner: Any) -> Any:
    if has_devices() and (face := backend().owner(owner)) is not None:
        return face
    return lift(owner) if type(owner) in (np.ndarray, Tracer) else proxy_for(owner)


def arithmetic(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    right, left = binary(pair)
    return right, left_proxy(left, right)


def update(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """The operands of `+=` and its kin."""
    if CURRENT.tape is not None:
        before_write(CURRENT.tape, mirrored(pair[0]))
    return arithmetic(pair)


def iterable(values: Any) -> Any:
    values, tape = lift(values, fills=False), CURRENT.tape
    if tape is not None and tape.replayed:
        note_arguments(tape, (values,))
    is_array = type(values) is np.ndarray and values.ndim and values.dtype.kind in "fc"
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
        return as_array(lifted)
    return lift(value)


def _mirrored_key(container: Any, key: Any) -> tuple[Any, Any]:
    container = mirrored(container)
    return container, map_arrays(mirrored, key) if type(container) is np.ndarray else key


def subscript(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    container, key = _mirrored_key(*pair) if has_devices() else pair
    if type(container) is np.ndarray:
        container = lift(container)
        tape = CURRENT.tape
        # Only a replayed trace has traced integers.
        if tape is not None and tape.replayed and type(container) is np.ndarray:
            container = indexed_by_tracer(tape, container, key)
    elif container is np.r_ or container is np.c_:
        container = Concatenator(container)
    elif type(container) is np.flatiter:
        container = _flat(container, key)
    return key, proxy_for(container)


def store(triple: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    value, container, key = triple
    if has_devices():
        container, key = _mirrored_key(container, key)
    if type(container) is np.ndarray and CURRENT.tape is not None and container.dtype != object:
        before_write(CURRENT.tape, container, key if type(key) is int else peek_all(key))
        container, key, value = store_target(CURRENT.tape, lift(container), key, lift_all(value))
    elif type(container) is np.ndarray and CURRENT.tape is not None:
        before_write(CURRENT.tape, container)
    elif type(container) is np.flatiter and CURRENT.tape is not None:
        before_write(CURRENT.tape, container.base, functools.partial(_store_flat, key))
        container = _flat(container, key, value)
    return key, proxy_for(container), value


def _store_flat(key: Any, array: Any, value: Any) -> None:
    array.flat[peek_all(key)] = value


def _flat(elements: Any, *operands: Any) -> Any:
    """The `flat` of a plain array, which traced values may have been or may be written into."""
    base = lift(elements.base)
    is_traced = holds_tracer((base, lift_all(operands))) or FlatIterator in map(type, operands)
    return FlatIterator(base) if is_traced and base.dtype in DTYPES else elements
