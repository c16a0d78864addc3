"""All that code without hooks can reach from a value, and so may read or change.

Objects are followed through their contents, and the user's functions through the names that their
bytecode mentions. Each outside object on the way is then compared as a whole.
"""

import builtins
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pyjdiff._base.errors import name_of
from pyjdiff._capture.draws import DRAWS
from pyjdiff._capture.functions import is_users
from pyjdiff._capture.members import SPECIAL, may_have_hooks
from pyjdiff._capture.places import MISSING, attributes_of, fetch, is_atom, is_container, is_named
from pyjdiff._capture.randomness import NUMPY_GENERATORS
from pyjdiff._capture.state.purity import (
    impurity_of,
    is_compiled,
    is_installed,
    is_pure,
    is_pure_class,
    is_users_class,
    is_users_module,
    package_of,
    wrapped_by,
)
from pyjdiff._capture.state.scopes import StateScope, held_by
from pyjdiff._capture.walking import mentions, parts_of, walk
from pyjdiff._trace.subclasses import live_parts
from pyjdiff._trace.tracer import Tracer

ITERATES = "takes items from an iterator that was made outside it"

#: Special methods that no use of an instance runs, but one of its class may.
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__init_subclass__", "__prepare__"))
_UNUSED = _CONSTRUCTORS | {"__del__"}


class Exposure:
    """`check(holder, key)` is told of each place that may be read; the key `...` stands for all."""

    def __init__(self, scope: StateScope, check: Callable[[Any, Any], None]) -> None:
        self._scope, self._check = scope, check
        #: The names that the exposed code mentions, and where it may look them up.
        self._names: set[str] = set()
        self._namespaces: dict[int, Any] = {}
        #: The names by which the exposed objects of libraries may call the user's methods.
        self._called_back: set[str] = set()
        #: Values, with whether each is part of an outside object, and part of a library's.
        self._pending: list[tuple[Any, bool, bool]] = []
        self._runs_code = False
        self._stranger: type | None = None

    def expose(self, value: Any, is_opaque: bool, caller: Any = None) -> list[Any]:
        """Returns the text among what is not outside. If it `is_opaque`, it knows no tracers.

        The `caller` is a library's class or function, whose code may call methods by their names.
        """
        self._pending, self._runs_code, self._stranger = [(value, False, False)], False, None
        if caller is not None:
            self._call_back(_names_in(caller))
        texts = []
        for value, is_outside, in_library in walk(self._pending, key=_identity):
            if type(value) is str and not is_outside:
                texts.append(value)
            if is_atom(value):
                continue
            if type(value) is Tracer:
                if is_opaque:
                    self._scope.meet_exposed(value)
            elif parts := live_parts(value):
                self._pending += [(part, False, in_library) for part in parts]
            elif is_named(value) or is_compiled(value) or _is_wrapper(value):
                self._visit_named(value, is_outside, in_library)
            else:
                self._visit(value, is_outside, in_library)
        if self._runs_code and self._stranger is not None:
            self._scope.give_up(f"hands a {name_of(self._stranger)} to code that runs unseen")
        return texts

    def _visit(self, value: Any, is_outside: bool, in_library: bool) -> None:
        scope = self._scope
        kind: Any = type(value)
        self._check(value, ...)
        variable = None if is_outside else scope.variables.get(id(value))
        if id(value) in scope.exposed and variable is None:
            return
        if is_outside or variable is not None:
            if hasattr(kind, "__next__") and not (in_library or is_users_class(kind)):
                return scope.give_up(ITERATES)
            if id(value) in scope.written:
                scope.conflict()
            scope.meet_exposed(value)
            if variable is not None and id(value) not in scope.compared:
                scope.compare(variable)
            if id(value) in scope.exposed:
                return
            scope.exposed[id(value)], is_outside = value, True
        if is_users_class(kind) and not is_installed(kind):
            self._open(kind)
            in_library = False
        elif not is_container(value) and kind.__module__ not in ("builtins", "types", "functools"):
            if not is_outside and not hasattr(kind, "__next__") and not may_have_hooks(kind):
                return  # a library has made it, of what was exposed then
            if not (in_library or is_pure_class(kind) or is_users_class(kind)):
                self._stranger = kind
            if may_have_hooks(kind):
                self._call_back(_names_in(kind))
            in_library = True
        parts = [attributes_of(value), *parts_of(value)]
        self._pending += [(part, is_outside, in_library) for part in parts]

    def _visit_named(self, value: Any, is_outside: bool, in_library: bool) -> None:
        scope, kind = self._scope, type(value)
        if is_users_class(kind) and not is_installed(kind):  # a metaclass, or an enumeration
            self._open(kind)
        if issubclass(kind, NUMPY_GENERATORS):
            if is_outside or id(value) in scope.variables:
                scope.meet(value)
            if self._runs_code and not in_library:
                scope.give_up(DRAWS)
        elif (
            is_users(value) or (issubclass(kind, type) and is_users_class(value))
        ) and is_installed(value):
            wrapped = wrapped_by(value) if kind is FunctionType else None
            self._pending.append((wrapped, is_outside, in_library))
        elif is_users(value):
            self._scan(value, is_outside)
        elif kind is ModuleType:
            if not (in_library or (is_users_module(value) and is_installed(value))):
                self._open(value)
        elif issubclass(kind, type) and is_users_class(value):
            self._mention(_CONSTRUCTORS)
            self._open(value)
        else:
            if callable(value) and not in_library and not is_users(getattr(value, "__func__", 0)):
                if self._runs_code and ".random" in str(getattr(value, "__module__", "")):
                    scope.give_up(DRAWS)
                elif not is_pure(value):
                    scope.give_up(impurity_of(value))
            parts = held_by(value)
            if kind is FunctionType or _is_wrapper(value):  # the rest is the library's own
                parts = [part for part in parts if callable(part)]
                in_library = in_library or package_of(value) != "pyjdiff"
            # An outside method has made its `self` an outside object already.
            self._pending += [(part, False, in_library) for part in parts]

    def _scan(self, f: Any, is_outside: bool) -> None:
        self._runs_code = True
        scope, (read, imported, names) = self._scope, mentions(f.__code__)
        if is_outside:
            scope.adopt(f)
        for slot in ("__code__", "__defaults__", "__kwdefaults__", "__dict__"):
            if fetch(f, vars(FunctionType)[slot]) or slot == "__defaults__":
                self._read(f, vars(FunctionType)[slot])
        for cell in f.__closure__ or ():
            self._read(cell, None)
        scope.adopt(f.__globals__)
        for name in read:
            self._read(f.__globals__, name)
            if name not in f.__globals__:
                self._pending.append((vars(builtins).get(name), False, False))
        for name in imported:
            if name not in sys.modules:
                scope.give_up(f"imports {name}")
            modules = map(sys.modules.get, (name, name.partition(".")[0]))
            self._pending += [(module, False, False) for module in modules]
        self._mention(names)

    def _mention(self, names: frozenset[str]) -> None:
        new = names - self._names
        self._names |= new
        for namespace in list(self._namespaces.values()):
            self._look_up(namespace, new)

    def _call_back(self, names: frozenset[str]) -> None:
        new = names - self._called_back
        self._called_back |= new
        for namespace in list(self._namespaces.values()) if new else ():
            if type(namespace) is not ModuleType:
                self._look_up(namespace, new)

    def _open(self, namespace: Any) -> None:
        """A module or a class, in which names may be looked up."""
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace
            self._look_up(namespace, self._names)
            if type(namespace) is ModuleType:
                return
            self._look_up(namespace, self._called_back | _names_in(namespace))
            for base in _holders(namespace):
                for name, member in list(vars(base).items()):
                    if _is_used_unnamed(name, member):
                        self._read(base, name)

    def _look_up(self, namespace: Any, names: set[str] | frozenset[str]) -> None:
        for holder in _holders(namespace):
            self._scope.adopt(holder)
            for name in names:
                if fetch(holder, name) is not MISSING:
                    self._read(holder, name)

    def _read(self, holder: Any, key: Any) -> None:
        scope, value, place = self._scope, fetch(holder, key), (id(holder), key)
        self._check(holder, key)
        parent = scope.variable_of(holder)
        if parent is not None and place not in scope.exposed_places:
            if place in scope.stores:
                scope.conflict()
            scope.exposed_places.add(place)
            scope.compare(scope.guards.place(parent, key, value), (holder, key))
        self._pending.append((value, parent is not None, False))


def _identity(entry: tuple[Any, bool, bool]) -> int:
    """A string may be met both outside and not, so each meeting counts."""
    return id(entry if type(entry[0]) is str else entry[0])


def _is_wrapper(value: Any) -> bool:
    return callable(value) and not is_users_class(type(value)) and wrapped_by(value) is not None


def _holders(namespace: Any) -> Iterator[Any]:
    if type(namespace) is ModuleType:
        yield vars(namespace)
    else:
        yield from (c for c in namespace.__mro__ if is_users_class(c) and not is_installed(c))


@functools.lru_cache(maxsize=1024)
def _names_in(owner: Any) -> frozenset[str]:
    """Those in a library's function, or in the methods that a class has from libraries."""
    members = [owner]
    if type(owner) is not FunctionType:
        bases = set(owner.__mro__).difference(_holders(owner))
        members = [member for base in bases for member in vars(base).values()]
    names: set[str] = set()
    for value in walk(members):
        if type(value) is FunctionType:
            members += value.__code__, wrapped_by(value)
        elif type(value) is CodeType:
            names.update(value.co_names)
            members += [inner for inner in value.co_consts if type(inner) is CodeType]
        elif hasattr(type(value), "__get__"):
            members += held_by(value) or (attributes_of(value) or {}).values()
    return frozenset(names - _UNUSED)


def _is_used_unnamed(name: str, member: Any) -> bool:
    """Whether Python or a library may use this member of a class by itself."""
    if name in SPECIAL or name in ("__call__", "_missing_", "send", "throw"):
        return member is not None
    if name.startswith("__"):
        return is_users(member) and name not in _UNUSED
    return not name.startswith("_") and not hasattr(type(member), "__get__")
