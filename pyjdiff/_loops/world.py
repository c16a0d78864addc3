"""What was there before the loop: its objects and arrays, and the first contents of places.

Every read goes through the journal, if there is one, as it would from the loop's own hooks.
"""

import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.libraries import ON_DEVICES
from pyjdiff._base.memory import address_of, owner_of
from pyjdiff._base.source import is_our_file
from pyjdiff._capture.functions import hooked_function, is_users, without_hooks
from pyjdiff._capture.places import MISSING, attributes_of, fetch, same
from pyjdiff._capture.state.attributes import class_attribute, read_attribute
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._ir.program import DTYPES
from pyjdiff._loops.arrays import dense_view
from pyjdiff._loops.emitter import ENDLESS, Emitter
from pyjdiff._loops.values import (
    NUMBER_DTYPES,
    UNBOUND,
    Agent,
    Function,
    Layout,
    Memory,
    Method,
    Number,
    Order,
    Population,
    Ref,
    Unsupported,
    Value,
    View,
)
from pyjdiff._trace.labels import LABELS
from pyjdiff._trace.session import leaf_value
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import ARRAY, Tracer, lift, peek

#: A place: an object, and a key or `ITEMS`.
Place = tuple[Ref, Any]
#: A longer tuple is an object, whose items are read as those of a list are.
LONG_TUPLE = 16
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_OF_TUPLES = frozenset(
    ("__getattribute__", "__iter__", "__reversed__", "__contains__", "__class__", "__del__")
)


@dataclass
class Habits:
    """What the captures of one loop have shown."""

    #: By its path, the latest value of each plain number. Those that vary become operands.
    numbers: dict[Any, Any] = field(default_factory=dict)
    varying: set[Any] = field(default_factory=set)

    def varies(self, path: Any, value: Any) -> bool:
        if not same(self.numbers.setdefault(path, value), value):
            self.varying.add(path)
        return path in self.varying


@dataclass
class Knowledge:
    """What one attempt at compiling a loop leaves for the next."""

    floats: Habits
    #: Only within one trace, since a size is best known. None to take every integer as it is.
    integers: Habits | None
    #: By their keys, the lists that are kept as columns.
    layouts: dict[Any, Layout] = field(default_factory=dict)
    #: The ids of the arrays that several of the loop's are views of.
    shared: set[int] = field(default_factory=set)
    has_populations: bool = True
    #: By the id of an object, its population; or None if it must stay by itself.
    populations: dict[int, Population | None] = field(default_factory=dict)
    #: How many values have been looked at where ways meet.
    merged: int = 0
    sundries: Population = field(default_factory=lambda: Population(None))


def base_of(array: Any) -> Any:
    """What a lifted array is a view of, or else itself."""
    return (
        owner_of(array)
        if type(array) is not Tracer
        else array
        if array._base is None
        else array._base
    )


def order_of(arrays: Iterable[Any]) -> Order:
    """The least among some real arrays."""

    def of_one(array: Any) -> Order:
        if array.flags.c_contiguous:
            return Order.DENSE
        steps = [abs(step) for size, step in zip(array.shape, array.strides) if size > 1 and step]
        return Order.ROWS if steps == sorted(steps, reverse=True) else Order.UNKNOWN

    return min((of_one(np.asarray(peek(lift(x)))) for x in arrays), default=Order.DENSE)


def is_plain_class(cls: type) -> bool:
    """Whether its instances are nothing but their attributes."""
    return cls is SimpleNamespace or (
        cls is not object and all(map(is_users_class, cls.__mro__[:-1]))
    )


def is_named_tuple(cls: type) -> bool:
    """Whether it is one, and its instances give and keep their items as any tuple does."""
    if not (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return False
    own = (base for base in cls.__mro__ if base not in (tuple, object))
    return all(_OF_TUPLES.isdisjoint(vars(base)) for base in own)


class World:
    def __init__(self, e: Emitter, tape: Tape, knowledge: Knowledge) -> None:
        self.e, self.tape, self.knowledge = e, tape, knowledge
        #: By the id of an object, its value.
        self._values: dict[int, Value] = {}
        self._kept: list[Any] = []
        self._paths: dict[Ref, Any] = {}
        self._attributes: dict[tuple[int, str], Value] = {}
        self.functions: dict[int, Function] = {}
        self.initial: dict[Place, Value] = {}
        #: The user's array behind each operand that is one, and its value.
        self.arrays: dict[Memory, Any] = {}
        self.views: dict[Memory, View] = {}
        #: The arrays that are read only through a copy, as the items of a list are.
        self.copied: list[Any] = []
        #: Whether the loop runs over the journal's copy of a list, which writes would miss.
        self.has_copied_list = False
        #: By the memory of a list's column, the arrays that it was filled from.
        self.items: dict[Memory, Sequence[Any]] = {}
        #: For a list of arrays, where the item at each of its first positions was; -1 if it is new.
        self.origins: dict[Ref, View] = {}
        #: By a population and an attribute, or `ITEMS`, what all its members hold there.
        self.columns: dict[tuple[Population, Any], Any] = {}

    def value_of(self, real: Any, path: Any) -> Value:
        kind = type(real)
        if real is MISSING:
            return UNBOUND
        if kind in NUMBER_DTYPES:
            habits = (
                self.knowledge.floats
                if NUMBER_DTYPES[kind].kind in "fc"
                else self.knowledge.integers
            )
            is_small = kind is not int or abs(real) < ENDLESS
            return self._number(real) if habits and is_small and habits.varies(path, real) else real
        if id(real) not in self._values:
            value = self._values[id(real)] = self._new_value(real, path)
            if type(value) is not Ref and type(value) is not View:  # those keep it alive themselves
                self._kept.append(real)
        return self._values[id(real)]

    def _number(self, real: Any) -> Number:
        e, kind = self.e, type(peek(real))
        memory = e.operand(leaf_value(real))
        with e.inside(e.prologue):
            number = e.load(memory, 0).of_types(frozenset((kind,)))
        return number

    def _new_value(self, real: Any, path: Any) -> Value:
        kind, e = type(real), self.e
        if (population := self.knowledge.populations.get(id(real))) is not None:
            return Agent(population, population.numbers[id(real)])
        if kind is _LAZY_IMPORT:
            raise Unsupported("needs a lazy import that has not been made yet")
        if kind is Tracer and id(real) in LABELS:
            return real
        if kind is Tracer or kind is np.ndarray or kind.__module__ in ON_DEVICES:
            lifted = lift(real)
            if type(lifted) is Tracer and lifted._kind is not ARRAY:
                return self._number(lifted)
            if type(lifted) is Tracer or (type(lifted) is np.ndarray and lifted.dtype in DTYPES):
                return self._array(real, lifted)
            return self.value_of(lifted, path) if type(lifted) in NUMBER_DTYPES else real
        if kind is LazyList and not real.is_lazy:
            return self.value_of(real.filled(), path)
        if (
            kind in (list, dict, CellType, LazyList)
            or is_plain_class(kind)
            or (kind is tuple and len(real) > LONG_TUPLE)
        ):
            ref = Ref(e.prologue, list if kind is LazyList else kind, id(real), real)
            self._paths[ref] = path
            return ref
        if kind is MethodType:
            owner = self.value_of(real.__self__, (path, None))
            return Method(e.prologue, owner, real.__func__) if type(owner) in (Ref, Agent) else real
        if issubclass(kind, tuple):
            if not (kind is tuple or is_named_tuple(kind)) or attributes_of(real):
                raise Unsupported(f"has a {kind.__name__}, which is more than a tuple")
            return tuple.__new__(
                kind, [self.value_of(x, (path, i)) for i, x in enumerate(self.items_of(real))]
            )
        return real

    def is_writeable(self, array: Any) -> bool:
        """A body, such as that of a `scan`, may not write into an array from outside it."""
        if type(lifted := lift(array)) is not Tracer:
            return lifted.flags.writeable
        return lifted._writeable and base_of(lifted)._body is self.tape.mode.body

    def _array(self, real: Any, lifted: Any) -> View:
        contents, base, is_writeable = peek(lifted), base_of(lifted), self.is_writeable(lifted)
        if id(base) in self.knowledge.shared and base is not lifted:
            whole, size = self.value_of(base, None), contents.itemsize
            offset = (address_of(contents) - address_of(peek(base))) // size
            self._kept.append(real)
            return View(
                whole.memory,
                offset,
                contents.shape,
                tuple(n // size for n in contents.strides),
                is_writeable,
            )
        memory = self.e.operand(leaf_value(lifted), order=order_of([lifted]))
        self.arrays[memory] = real
        self.views[memory] = view = dense_view(self.e, memory, contents.shape)
        view.is_writeable = is_writeable
        return view

    def release(self) -> None:
        """Let go of the user's objects now, since a later capture counts who holds them."""
        for ref in self._paths:
            ref.real = None
        for held in (
            self._values,
            self._kept,
            self._attributes,
            self.arrays,
            self.copied,
            self.items,
            self.columns,
            self.e.operands,
        ):
            held.clear()

    def items_of(self, container: Any) -> Any:
        """A list, a tuple or a dict to read all of."""
        journal = self.tape.journal
        return container if journal is None else journal.view(container)

    def path_to(self, ref: Ref, key: Any) -> Any:
        return self._paths[ref], key

    def fetch(self, holder: Any, key: Any) -> Any:
        journal = self.tape.journal
        return fetch(holder, key) if journal is None else journal.read(holder, key)

    def read(self, ref: Ref, key: Any) -> Value:
        """What a place of a dict, a cell or a slot held before the loop."""
        if (ref, key) not in self.initial:
            self.initial[ref, key] = self.value_of(
                self.fetch(ref.real, key), self.path_to(ref, key)
            )
        return self.initial[ref, key]

    def table(self, owner: Any, name: str, path: Any) -> Ref | None:
        """The dict that holds the attributes of an instance or a module."""
        if (journal := self.tape.journal) is not None:
            read_attribute(journal, owner, name)
        table = attributes_of(owner)
        return None if table is None else self.value_of(table, (path, "__dict__"))

    def member(self, cls: type, name: str) -> Any:
        """What a class or one of its bases has, or `MISSING`."""
        if (journal := self.tape.journal) is not None:
            return class_attribute(journal, cls, name)
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)

    def _check_not_computed(self, owner: Any, name: str) -> None:
        """The user's code may give something else in each step."""
        classes = [type(owner), *[owner] * isinstance(owner, type)]
        members = [self.member(cls, name) for cls in classes]
        code = [self.member(type(x), "__get__") for x in members]
        code += [getattr(members[0], "fget", None), self.member(classes[0], "__getattribute__")]
        if type(members[-1]) is classmethod:  # it may wrap a property
            code.append(getattr(members[-1].__func__, "fget", None))
        own = attributes_of(owner) or {}
        if name not in own and all(x is MISSING for x in members):
            code += [self.member(classes[0], "__getattr__"), own.get("__getattr__")]
        if any(map(is_users, code)):
            raise Unsupported(f"reads the attribute {name}, which a descriptor or a class computes")

    def attribute(self, owner: Any, name: str) -> Value:
        """Of something that the loop cannot change, such as a class or a generator."""
        if (key := (id(owner), name)) not in self._attributes:
            self._check_not_computed(owner, name)
            journal = self.tape.journal
            found = MISSING if journal is None else read_attribute(journal, owner, name)
            found = getattr(owner, name, MISSING) if found is MISSING else found
            self._kept.append(owner)
            self._attributes[key] = self.value_of(
                found, (getattr(owner, "__qualname__", None), name)
            )
        return self._attributes[key]

    def part_of(self, f: Any, name: str) -> Value:
        """The `args` or the `keywords` of a `functools.partial`."""
        return self.value_of(self.fetch(f, vars(type(f))[name]), ("partial", name))

    def globals(self, table: dict[str, Any]) -> Ref:
        if id(table) not in self._values and (journal := self.tape.journal) is not None:
            journal.adopt(table)
        return self.value_of(table, table.get("__name__"))

    def function(self, f: FunctionType) -> Function:
        if id(f) not in self.functions:
            # The copy has the defaults that the journal hands out.
            copy, path = (
                f if is_our_file(f.__code__.co_filename) else hooked_function(f),
                f.__qualname__,
            )
            self._kept.append(f)
            self.functions[id(f)] = Function(
                self.e.prologue,
                without_hooks(f.__code__),
                f.__globals__,
                tuple(self.value_of(cell, (path, i)) for i, cell in enumerate(f.__closure__ or ())),
                tuple(
                    self.value_of(x, (path, -1 - i)) for i, x in enumerate(copy.__defaults__ or ())
                ),
                {
                    name: self.value_of(x, (path, name))
                    for name, x in (copy.__kwdefaults__ or {}).items()
                },
            )
        return self.functions[id(f)]
