"""Values as they cross: JSON in which a list starts with a tag.

Data is copied. Functions, and Julia's other objects, stay where they are and cross as handles.
"""

import dataclasses
import importlib
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.limits import DEEPEST, refuse_depth
from pyjdiff._ir.program import DTYPES
from pyjdiff._runtime import calls
from pyjdiff._runtime.messages import Reference
from pyjdiff._trace.session import plain_array
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, PYTHON_NUMBER, Kind, Tracer, as_kind, lift

#: The Python functions that Julia holds, by handle.
HELD: dict[int, Any] = {}
_handles = itertools.count()


class JuliaObject:
    """An object that lives in Julia. Python can pass it back, read its properties and call it."""

    __module__ = "pyjdiff.julia"
    #: `outgoing.call`, which needs this class to encode its arguments.
    _call: ClassVar[Callable[..., Any]]

    def __init__(self, handle: int, name: str, properties: str) -> None:
        self._handle, self.__name__, self._properties = handle, name, properties.split()
        weakref.finalize(self, calls.released.append, handle).atexit = False

    def __repr__(self) -> str:
        return f"<Julia {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return JuliaObject._call(["julia", Reference(self._handle, self)], args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_properties", ()):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        return JuliaObject._call(["own", "property_of"], (self, name), {})

    def __copy__(self) -> "JuliaObject":
        return self

    def __deepcopy__(self, memo: Any) -> "JuliaObject":
        return self

    def __reduce__(self) -> Any:
        cause = f"{self!r} lives in this process's Julia, so it cannot be pickled."
        raise TypeError(explain(cause, "Make it again in the other process."))


@dataclasses.dataclass
class Encoded:
    """A value that is already as it crosses."""

    form: list[Any]


def is_from_juliacall(value: Any) -> bool:
    return any(cls.__module__ == "juliacall" for cls in type(value).__mro__)


def from_juliacall(value: Any) -> JuliaObject:
    from pyjdiff._runtime.startup import package_id

    calls.connect()
    package = importlib.import_module("juliacall").Main.seval(f"Base.root_module({package_id()})")
    return JuliaObject(*package.Crossing.hold_for_python(value))


def encode(value: Any, traced: Callable[[Tracer], Any], depth: int = 0) -> Any:
    """`traced` encodes a tracer."""

    def each(items: Any) -> list[Any]:
        if depth > DEEPEST:
            refuse_depth()
        return [encode(item, traced, depth + 1) for item in items]

    if type(value) is Encoded:
        return value.form
    value = lift(value)
    if type(value) is Tracer:
        return traced(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, (np.ndarray, np.generic, complex)):
        return _encode_array(value)
    if value is None or isinstance(value, (bool, float)):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else ["integer", hex(value)]
    if is_from_juliacall(value):
        value = from_juliacall(value)
    if type(value) is JuliaObject:
        return ["julia", Reference(value._handle, value)]
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None)
        return ["tuple", each(value)] if names is None else ["record", names, each(value)]
    if isinstance(value, list):
        return ["list", each(value)]
    if isinstance(value, Mapping):
        tag = "record" if all(isinstance(key, str) for key in value) else "dict"
        return [tag, each(value), each(value.values())]
    if callable(value):
        HELD[handle := next(_handles)] = value
        return ["python", handle, str(getattr(value, "__name__", type(value).__name__))]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return ["record", names, each(getattr(value, name) for name in names)]
    raise _cannot_cross(type(value).__name__)


def _encode_array(value: Any) -> Any:
    array = np.asarray(plain_array(value))
    if array.dtype not in DTYPES:
        raise _cannot_cross(f"{array.dtype} array")
    return ["array" if isinstance(value, np.ndarray) else "number", array]


def _cannot_cross(what: str) -> TypeError:
    way_out = "Use arrays, numbers, strings, None and functions, in tuples, lists or dicts."
    return TypeError(explain(f"A {what} cannot be passed to Julia.", way_out))


def kind_in_python(array: Any, is_array: bool) -> Kind:
    """Julia's `Int` and `Bool` are Python's own. Its floats keep their precision, as NumPy's do."""
    if is_array:
        return ARRAY
    return PYTHON_NUMBER if array.dtype in (np.dtype(bool), np.dtype(np.int64)) else NUMPY_SCALAR


def decode(encoded: Any, traced: Callable[..., Any]) -> Any:
    """`traced` takes the fields of a traced value."""

    def each(items: list[Any]) -> list[Any]:
        return [decode(item, traced) for item in items]

    match encoded:
        case ["array" | "number" as tag, array]:
            return as_kind(array, kind_in_python(array, tag == "array"))
        case ["traced", *fields]:
            return traced(*fields)
        case ["integer", digits]:
            return int(digits, 16)
        case ["tuple", items]:
            return tuple(each(items))
        case ["list", items]:
            return each(items)
        case ["record" | "dict", keys, items]:
            return dict(zip(each(keys), each(items)))
        case ["julia", *fields]:
            return JuliaObject(*fields)
        case ["python", handle]:
            return HELD[handle]
        case ["global", module, path]:
            found = importlib.import_module(module)
            for name in path.split("."):
                found = getattr(found, name)
            return found
    return encoded
