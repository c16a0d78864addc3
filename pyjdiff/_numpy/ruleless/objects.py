"""The stand-in for an object that a step has made. Each use of it is one more step."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._numpy.containers import map_items
from pyjdiff._numpy.handlers import Args, Function, Options
from pyjdiff._numpy.ruleless.calls import Attribute, Made, MadeObject, unbound
from pyjdiff._numpy.ruleless.recording import missing_rule
from pyjdiff._trace.tape import Node, refuse
from pyjdiff._trace.tracer import Tracer, freeze

Caller = Callable[[Function, str, Args, Options], Any]

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor".split()
_METHODS = [
    *"call getitem setitem contains neg pos abs invert lt le eq ne gt ge bool".split(),
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
]
#: Python takes only the real thing from these.
_CONVERSIONS: dict[str, Function] = {
    "len": operator.index,
    "index": operator.index,
    "int": int,
    "float": float,
    "complex": complex,
    "array": np.asarray,
}


def plain(stand_in: MadeObject, name: str, reason: str | None = None) -> Any:
    """The real object, unless that drops a gradient."""
    made = stand_in._made
    for node in made.operands if made.is_traced else ():
        if type(node) is Node:
            if node.is_differentiated:
                refuse(*missing_rule(name, reason))
            freeze(Tracer(node), name)
    made.is_frozen = True
    return made.value


def map_made_objects(f: Callable[[MadeObject], Any], value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return map_items(map_made_objects, f, value)
    return f(value) if issubclass(type(value), MadeObject) else value


class _Object(MadeObject):
    __slots__ = ("_call",)
    _call: Caller

    def __init__(self, made: Made, call: Caller) -> None:
        object.__setattr__(self, "_made", made)
        object.__setattr__(self, "_call", call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._made.value)

    def _use(self, f: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
        title = f"{name_of(type(self._made.value))}.{name}"
        if not self._made.is_traced:
            return self._call(f, title, (self._made.value, *args), kwargs)
        return self._call(f, title, (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        value = self._made.value
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(type(value), name, None)
        if callable(member) and not hasattr(member, "__set__"):
            f, owner = unbound(getattr(value, name))
            if owner and owner[0] is value:
                return lambda *args, **kwargs: self._use(f, name, *args, **kwargs)
        if member is None and name not in getattr(value, "__dict__", ()):
            getattr(value, name)  # whether it has one does not depend on the values
        return self._use(Attribute(type(value), name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(plain(self, f"Assigning to a {type(self._made.value).__name__}"), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([plain(self, "Pickling")], 0)

    def __copy__(self) -> Any:
        return self if self._made.is_traced else copy.copy(self._made.value)

    def __deepcopy__(self, memo: Any) -> Any:
        return self if self._made.is_traced else copy.deepcopy(self._made.value, memo)

    def __repr__(self) -> str:
        value = self._made.value
        return f"<{type(value).__name__} of traced values>" if self._made.is_traced else repr(value)


def _special(cls: type, name: str, convert: Function | None = None) -> Function:
    def method(self: _Object, /, *args: Any, **kwargs: Any) -> Any:
        result = self._use(getattr(cls, name), name, *args, **kwargs)
        return convert(result) if convert else result

    return method


@functools.lru_cache(maxsize=256)
def _class_for(cls: Any) -> type[_Object]:
    """It has the special methods that `cls` has, and no others."""
    members: dict[str, Any] = {"__slots__": (), "__hash__": object.__hash__}
    own = {name for base in cls.__mro__[:-1] for name in vars(base)}
    for name in (*_METHODS, *_CONVERSIONS):
        if f"__{name}__" in own:
            members[f"__{name}__"] = _special(cls, f"__{name}__", _CONVERSIONS.get(name))
    if "__iter__" in own:
        members["__iter__"] = lambda self: iter(self._use(tuple, "__iter__"))
    return type(cls.__name__, (_Object,), members)


def stand_in_for(call: Caller, made: Made) -> Any:
    return _class_for(type(made.value))(made, call)  # type: ignore[arg-type]
