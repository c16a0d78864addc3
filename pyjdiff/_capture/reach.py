"""Finding every object that some code can get at."""

import array
import contextlib
import contextvars
import ctypes
import functools
import mmap
import operator
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np

from pyjdiff._base.libraries import OF_ARRAYS, library_type, package_of
from pyjdiff._base.memory import owner_of
from pyjdiff._base.source import is_library_file
from pyjdiff._capture.functions import runs_unhooked
from pyjdiff._capture.walking import mentions, parts_of, walk
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.mirrors import is_behind_its_mirror
from pyjdiff._trace.subclasses import SubclassTracer
from pyjdiff._trace.tape import Node, Tape, promotions_under
from pyjdiff._trace.tracer import Tracer

_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"}
#: These hold no plain array.
ATOMS = frozenset((Tracer, float, int, bool, complex, str, bytes, type(None), range, slice))
ATOMS |= {*_NUMPY_NUMBERS, type(...), Node, Tape, CodeType, FrameType, weakref.ref, SubclassTracer}
#: Their special methods run no code that the hooks do not see.
INERT = ATOMS | {np.ndarray, ModuleType}

#: These packages keep the user's objects, and compute nothing from them.
KEEPERS = frozenset("IPython ipykernel _pytest pluggy execnet logging tqdm debugpy".split())
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
#: Code that mentions one of these can get at attributes that it does not name.
_REFLECTION = frozenset(
    "__dict__ __getattribute__ __getstate__ vars getattr getmembers attrgetter asdict astuple "
    "globals eval exec dumps deepcopy".split()
)
_COMMON = frozenset((dict, list, tuple, set, type, FunctionType))
BUFFERS = (memoryview, bytearray, array.array, mmap.mmap, ctypes.Array)


def _is_users_module(module: Any, name: str) -> bool:
    filename = vars(module).get("__file__") if module is not None else None
    if not filename:
        return name not in sys.stdlib_module_names
    return not (is_library_file(filename) or filename.endswith((".so", ".pyd")))


@functools.lru_cache(maxsize=4096)
def is_users_own_class(cls: type) -> bool:
    """One that inherits the arithmetic of a library's arrays or tables counts as that library's."""
    is_own = _is_users_module(sys.modules.get(cls.__module__), package_of(cls))
    return is_own and OF_ARRAYS.isdisjoint(map(package_of, cls.__mro__))


def _own_attributes(value: Any) -> dict[str, Any]:
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> list[tuple[str, Any]]:
    members = (pair for base in cls.__mro__ for pair in vars(base).items())
    return [pair for pair in members if type(pair[1]) is MemberDescriptorType]


class Reach:
    """Iterates over what can be reached from `roots`, apart from `ATOMS`.

    A library may use all that its objects hold. Of the user's objects, only the attributes in
    `names` are followed, or all if that is None. With `into_code`, so are the user's functions, and
    what they name. With `by_name`, a library's objects are treated as the user's are.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        names: Iterable[str] | None = None,
        into_code: bool = False,
        by_name: bool = False,
    ) -> None:
        self._pending, self._into_code, self._by_name = list(roots), into_code, by_name
        self._names: set[str] | None = None if names is None else set()
        #: The attributes that no code has named so far.
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)
        self._name(names or ())

    def add_variables(self, frame: FrameType) -> None:
        self._add(list(frame.f_locals.values()))

    def add_frame(self, frame: FrameType) -> "Reach":
        self.add_variables(frame)
        self._add_code(frame.f_code, frame.f_globals)
        return self

    def _add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = mentions(code).names if self._into_code else code.co_names
        self._name(names)
        self._add(list(namespace.values() if "globals" in names else map(namespace.get, names)))

    def _name(self, names: Iterable[str]) -> None:
        if self._names is not None:
            self._names.update(names)
            if not _REFLECTION.isdisjoint(names):
                self._names, names = None, list(self._unnamed)
            for name in names:
                self._pending += self._unnamed.pop(name, ())

    def _add(self, values: list[Any]) -> None:
        if len(values) < 16 or not ATOMS.issuperset(map(type, values)):
            self._pending += values

    def _add_attributes(self, table: dict[str, Any]) -> None:
        for name, value in table.items():
            is_implicit = (
                self._into_code and str(name).startswith("__") and name not in _CONSTRUCTORS
            )
            if self._names is None or name in self._names or is_implicit:
                self._pending.append(value)
            else:
                self._unnamed[name].append(value)

    def __iter__(self) -> Iterator[Any]:
        for value in walk(self._pending, ATOMS):
            yield value
            self._enter(value, type(value))

    def _enter(self, value: Any, kind: Any) -> None:
        if kind is list or kind is tuple:
            self._add(list(value))
        elif kind is dict:
            if "__builtins__" not in value:  # a module's names are followed from its code
                self._add(parts_of(value))
        elif issubclass(kind, np.ndarray):
            self._add(parts_of(value))
        elif kind is FunctionType:
            self._enter_function(value)
        elif kind is GeneratorType:
            if (frame := value.gi_frame) is not None and self._into_code:
                self.add_frame(frame)
        elif issubclass(kind, ModuleType):
            self._enter_module(value)
        elif issubclass(kind, type):
            if self._by_name or is_users_own_class(value):
                self._add_attributes(dict(vars(value)))
                self._pending += value.__bases__
        elif kind is operator.attrgetter or value is getattr or value is vars:
            self._name(["getattr"])
        elif (self._by_name and kind is not contextvars.ContextVar) or is_users_own_class(kind):
            self._add_attributes(_own_attributes(value))
            self._pending.append(kind)
            if issubclass(kind, (list, tuple, dict, set, frozenset, deque)):
                self._add(parts_of(value))
        elif (package := package_of(kind)) == "numba":
            self._enter_numba(value)
        elif package not in KEEPERS:
            self._add(parts_of(value))

    def _enter_function(self, f: Any) -> None:
        code = f.__code__
        self._add_attributes(vars(f))
        if is_library_file(code.co_filename):
            if not self._by_name:
                self._pending += f.__closure__ or ()
        elif self._into_code:
            self._pending += (f.__closure__, f.__defaults__, f.__kwdefaults__)
            self._add_code(code, f.__globals__)

    def _enter_module(self, module: Any) -> None:
        # All of a library's module leads to all others.
        if _is_users_module(module, str(vars(module).get("__name__")).partition(".")[0]):
            self._add_attributes(dict(vars(module)))
        elif self._by_name and self._names is not None:
            self._pending += map(vars(module).get, self._names)

    def _enter_numba(self, value: Any) -> None:
        """The rest of a compiled function is the compiler. What it names becomes its constants."""
        f = _own_attributes(value).get("py_func")
        if type(f) is FunctionType and runs_unhooked(f.__code__):
            self._pending += (f.__closure__, f.__defaults__)
            self._add_code(f.__code__, f.__globals__)


def memory_of(value: Any) -> Any:
    """An ndarray over the memory that `value` itself gives access to, or None."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return np.asarray(value)
    if issubclass(kind, BUFFERS):
        with contextlib.suppress(ValueError, TypeError, BufferError):
            return np.asarray(memoryview(value))
    return library_type(kind).memory(value)


def hidden_by(tape: Tape, value: Any) -> list[Any]:
    """The promotions, or the other object, whose true contents `value` does not show."""
    if id(value) in tape.replaced:
        return [value]
    if type(value) in _COMMON:
        return []
    if (memory := memory_of(value)) is not None:
        return promotions_under(tape, memory, owner_of(memory))
    if tape.written_mirrors and is_device_array(value) and is_behind_its_mirror(tape, value):
        return [value]
    return []


def hidden_in(tape: Tape, values: Iterable[Any]) -> list[Any]:
    return [found for value in values for found in hidden_by(tape, value)]
