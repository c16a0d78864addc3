"""The NumPy arrays that stand for the cupy arrays which a traced function comes across."""

import hashlib
import sys
from typing import Any

import numpy as np

from pyjdiff._devices.arrays import is_device_array, to_host
from pyjdiff._tracing.tape import CURRENT, Tape


class _Mirrors:
    """Views of one allocation share memory here too. Writes reach the device when a trace ends."""

    def __init__(self) -> None:
        #: By id, each array with its mirror.
        self._known: dict[int, tuple[Any, Any]] = {}
        self._copies: list[tuple[Any, Any, bytes]] = []

    def of(self, array: Any) -> Any:
        if id(array) not in self._known:
            self._known[id(array)] = array, self._make(array)
        return self._known[id(array)][1]

    def _make(self, array: Any) -> Any:
        base = array.base
        if (
            array.size
            and is_device_array(base)
            and (base.flags.c_contiguous or base.flags.f_contiguous)
        ):
            memory, offset = self.of(base).ravel("K"), array.data.ptr - base.data.ptr
            return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
        copy = to_host(array)
        self._copies.append((array, copy, _digest(copy)))
        return copy

    def write_back(self) -> None:
        for array, copy, before in self._copies:
            if _digest(copy) != before:
                with array.device:
                    array[...] = sys.modules["cupy"].asarray(copy)


def _digest(array: Any) -> bytes:
    return hashlib.sha1(array.ravel("K"), usedforsecurity=False).digest()


_mirrors: dict[Tape, _Mirrors] = {}


def mirrored(value: Any) -> Any:
    """In a trace, the mirror of a cupy array. Anything else is returned as it is."""
    if not is_device_array(value) or (tape := CURRENT.tape) is None:
        return value
    if tape not in _mirrors:
        _mirrors[tape] = _Mirrors()
        tape.on_close.append(lambda: _mirrors.pop(tape).write_back())
    return _mirrors[tape].of(value)
