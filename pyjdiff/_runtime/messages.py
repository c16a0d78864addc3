"""Messages as JSON, in which an array is its type and the address of its elements.

The elements are in Julia's order. The sender keeps them alive, and the receiver copies them before
it does anything else (see `julia/crossing/messages.jl`).
"""

import ctypes
import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

Message = dict[str, Any]

#: Room for any array. Making a type for each length would take longer than most copies.
_Memory = ctypes.c_char * 2**47


@dataclass
class Reference:
    """A handle or an address in a message, which keeps alive the object that it is valid for."""

    number: int
    owner: Any


@functools.cache
def _name(dtype: Any) -> str:
    return str(dtype.name)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def write(message: Message) -> tuple[bytes, list[Any]]:
    """The text, and the arrays that must outlive its reading."""
    arrays = []

    def describe(array: Any) -> Any:
        if type(array) is Reference:
            return array.number
        arrays.append(array := np.asarray(array, order="F"))
        return {"address": _address(array), "dtype": _name(array.dtype), "shape": array.shape}

    text = json.dumps(message, ensure_ascii=False, separators=(",", ":"), default=describe)
    return text.encode(errors="surrogateescape"), arrays


def read(text: bytes) -> Message:
    return _DECODER.decode(text.decode(errors="surrogateescape"))


def _with_arrays(fields: Message) -> Any:
    if "address" not in fields:
        return fields
    array = np.empty(fields["shape"], fields["dtype"])
    if array.size:
        memory = memoryview(_Memory.from_address(fields["address"]))
        array[...] = np.ndarray(array.shape, array.dtype, memory, order="F")
    return array


_DECODER = json.JSONDecoder(object_hook=_with_arrays)
