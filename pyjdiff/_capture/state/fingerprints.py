"""The whole contents of an object, kept so that any later change to them shows."""

import io
import pickle
import threading
import weakref
import zlib
from collections import deque
from types import MappingProxyType
from typing import Any

import numpy as np

from pyjdiff._capture.places import SLOTS, attributes_of, fetch, is_named
from pyjdiff._capture.state.purity import is_installed, is_users_class, wrapped_by
from pyjdiff._trace.devices import is_device_array, to_host
from pyjdiff._trace.tracer import Tracer, peek

#: Fewer bytes than this are not worth sharing.
_SMALLEST_SHARED = 1 << 14

_LOCKS = type(threading.Lock()), type(threading.RLock())


class _Bytes(bytearray):
    """Bytes that can be referred to weakly."""


_shared: weakref.WeakValueDictionary[tuple[int, int], _Bytes] = weakref.WeakValueDictionary()


def _equal(kept: bytearray, data: Any) -> bool:
    return len(kept) == len(data) and kept.startswith(data)  # which does not copy a buffer


def _kept(data: Any) -> bytearray:
    """A copy of some bytes. Equal copies are one, however many traces keep them."""
    if len(data) < _SMALLEST_SHARED:
        return bytearray(data)
    key = len(data), zlib.crc32(data)
    if (copy := _shared.get(key)) is None or not _equal(copy, data):
        copy = _shared[key] = _Bytes(data)
    return copy


def shared(array: Any) -> Any:
    """A constant that nothing will write into, in memory that it shares with its equals."""
    if type(array) is not np.ndarray or array.nbytes < _SMALLEST_SHARED or not array.flags.forc:
        return array
    memory = _kept(array.ravel("K").view(np.uint8).data)
    return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)


def _token(*_: Any) -> None:
    """Stands in a pickle for what has no constructor. It is never called."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, buffers: list[Any]) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        #: The objects whose ids were written, which must not be taken by others.
        self.named: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _token or kind is np.ndarray:
            return NotImplemented
        if kind is Tracer:
            return _token, (peek(value),)
        if kind in _LOCKS:  # which hold nothing that a result depends on
            return _token, ()
        if kind is MappingProxyType:
            return _token, (dict(value),)
        if issubclass(kind, threading.local):
            return _token, (id(value),), vars(value)
        if is_device_array(value):
            return _token, (to_host(value),)
        if is_named(value) or wrapped_by(value) is not None:
            # Libraries make bound methods as they are pickled.
            owner = getattr(value, "__self__", None) if not isinstance(value, type) else None
            if owner is not None:
                return _token, (value.__name__,), (owner, getattr(value, "__func__", None))
            self.named.append(value)
            return _token, (id(value),)
        if not is_users_class(kind) or is_installed(kind):
            return NotImplemented
        # Not by the class's own methods, which may leave something out.
        self.named.append(value)
        slots = [
            fetch(value, member)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if type(member) in SLOTS and not name.startswith("__") and is_users_class(base)
        ]
        base = next(base for base in kind.__mro__ if not is_users_class(base))
        return _token, (id(value), id(kind)), (attributes_of(value), slots, _part(value, base))


def _part(value: Any, base: Any) -> Any:
    """What an instance of the user's class holds as an instance of a library's `base`."""
    if issubclass(base, dict):
        return list(base.items(value))
    if issubclass(base, (list, tuple, set, frozenset, deque)):
        return list(base.__iter__(value))
    if issubclass(base, np.ndarray):
        return np.asarray(value).view(base)
    for plain in (int, float, complex, str, bytes):
        if issubclass(base, plain):
            return base.__repr__(value)
    return None if base.__reduce__ == object.__reduce__ else base.__reduce__(value)[1:]


def _contents(value: Any) -> tuple[list[Any], list[Any]]:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers)
    pickler.dump(value)
    return [file.getvalue(), *(buffer.raw() for buffer in buffers)], pickler.named


class Fingerprint:
    """Raises what pickling raises, if the contents of `value` cannot be had."""

    def __init__(self, value: Any) -> None:
        parts, self._named = _contents(value)
        self._parts = list(map(_kept, parts))

    def matches(self, value: Any) -> bool:
        try:
            parts = _contents(value)[0]
        except Exception:
            return False
        return len(parts) == len(self._parts) and all(map(_equal, self._parts, parts))
