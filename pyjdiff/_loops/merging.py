"""Where ways through the code meet: one state that stands for those of them all.

What differs between them goes into variables. A *form* is a value with a `Hole` for each of those.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._capture.places import same
from pyjdiff._loops import arrays, lists, mixed
from pyjdiff._loops.context import Context
from pyjdiff._loops.emitter import ENDLESS
from pyjdiff._loops.values import (
    BOOL,
    INT,
    ITEMS,
    LOST,
    NUMBER_DTYPES,
    UNBOUND,
    Agent,
    Columns,
    DType,
    Exhausted,
    Made,
    Memory,
    Number,
    Order,
    Record,
    Ref,
    State,
    Union,
    Unsupported,
    Value,
    Variable,
    View,
    bounds_of,
    common_dtype,
    dtype_of,
    is_number,
    lesser_dtype,
    types_of,
)

Form = Any
#: A variable by its name, an entry of the stack by its height, or a place.
Slot = Any
_MOST_OPTIONS = 80
#: The values that the junctions of one loop may look at. That grows with the product of its
#: branches and its live values, and with a power of the depth of its loops.
_MOST_WORK = 3_000_000
#: The result of joining what cannot share variables.
_APART: Any = object()
#: As the value of a variable on a way after which nothing reads it.
DEAD: Any = object()


@dataclass(eq=False)
class Hole:
    dtype: DType
    types: frozenset[type]
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        self.variable = Variable(self.dtype)
        self.is_lesser = None if lesser_dtype(self.types) is None else Variable(BOOL)


@dataclass(eq=False)
class MemoryHole:
    dtype: DType
    roots: frozenset[Memory]
    order: Order
    sources: set[Memory] = field(default_factory=set)
    origin: Variable = field(default_factory=lambda: Variable(INT))


def _hole_of(x: Any) -> Hole:
    if type(x) is Hole:
        return x
    hole = Hole(dtype_of(x), types_of(x))
    if hole.dtype == INT:
        hole.low, hole.high = bounds_of(x if type(x) is Number else int(x))
    return hole


def _memory_hole(memory: Any) -> MemoryHole:
    if type(memory) is MemoryHole:
        return memory
    return MemoryHole(memory.dtype, memory.roots or frozenset((memory,)), memory.order)


def _parts(x: Any) -> tuple[Any, ...] | None:
    """Of a value or a form that is made of others."""
    kind = type(x)
    if kind is View:
        return x.memory, x.offset, x.shape, x.strides
    if kind is Agent:
        return (x.index,)
    if kind is Record or kind is Columns:
        return x.values if kind is Record else x.parts
    return x if isinstance(x, tuple) else None


def _rebuilt(x: Any, parts: list[Any]) -> Any:
    kind = type(x)
    if all(a is b for a, b in zip(parts, _parts(x) or ())):
        return x
    if kind is View:
        return View(*parts, x.is_writeable)  # type: ignore[call-arg]
    if kind is Agent:
        return Agent(x.population, parts[0])
    if kind is Record or kind is Columns:
        return (
            Record(x.cls, x.keys, tuple(parts), x.is_shared)
            if kind is Record
            else Columns(x.layout, tuple(parts))
        )
    return tuple.__new__(kind, parts)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether these, which have parts, can be joined part by part."""
    if type(a) is not type(b):
        return False
    if type(a) is View:
        return a.memory.dtype == b.memory.dtype and len(a.shape) == len(b.shape)
    if type(a) is Agent:
        return a.population is b.population
    if type(a) is Record:
        return (a.cls, a.keys) == (b.cls, b.keys)
    return a.layout == b.layout if type(a) is Columns else len(a) == len(b)


def _fits_narrow(x: Any, dtype: DType) -> bool:
    """Whether a number loses nothing in the `dtype` of another that it is joined to."""
    own = dtype_of(x)
    if type(x) is Number or type(x) is Hole:
        return own == dtype or (
            dtype.itemsize == (16 if dtype.kind == "c" else 8) and dtype != np.uint64
        )
    with np.errstate(all="ignore"):
        return (type(x) is not int or abs(x) < ENDLESS) and bool(
            x != x or np.asarray(x).astype(dtype).item() == x
        )


class Junction:
    """It lies in the current block. Of the variables, only the `live` ones pass it."""

    def __init__(self, c: Context, live: frozenset[str], is_loop: bool = False) -> None:
        self.c, self.block, self.live, self.is_loop = c, c.e.block, live, is_loop
        self.forms: dict[Slot, Form] = {}
        self._height = -1
        self._first: dict[Slot, Value] = {}
        #: The memories that `read` has made.
        self.memories: list[Memory] = []

    def _count(self) -> None:
        knowledge = self.c.world.knowledge
        knowledge.merged += 1
        if knowledge.merged > _MOST_WORK:
            raise Exhausted

    def _slots(self, state: State) -> dict[Slot, Value]:
        slots: dict[Slot, Value] = {
            name: x for name, x in state.variables.items() if name in self.live
        }
        slots.update(enumerate(state.stack))
        slots.update(
            (place, x) for place, x in state.heap.items() if self.block.sees(place[0].block)
        )
        seen: dict[int, Record] = {}
        return {slot: self._detached(x, state, seen) for slot, x in slots.items()}

    def _detached(self, value: Value, state: State, seen: dict[int, Record]) -> Value:
        """`value`, with a record for each object that has not been made on all the ways here."""
        self._count()
        kind = type(value)
        if kind is Number or kind is View or kind is Columns:
            return value
        if kind is Record or (kind is Ref and not self.block.sees(value.block)):
            if id(value) in seen:
                seen[id(value)].is_shared = True
                return seen[id(value)]
            places = (
                zip(value.keys, value.values)
                if kind is Record
                else [(key, x) for (ref, key), x in state.heap.items() if ref is value]
            )
            found = {key: self._detached(x, state, seen) for key, x in places}
            seen[id(value)] = Record(
                value.cls, tuple(found), tuple(found.values()), kind is Record and value.is_shared
            )
            return seen[id(value)]
        if kind is Union:
            options = {tag: self._detached(x, state, seen) for tag, x in value.options.items()}
            return (
                value
                if all(options[tag] is x for tag, x in value.options.items())
                else Union(value.tag, options)
            )
        if isinstance(value, tuple):
            return _rebuilt(value, [self._detached(x, state, seen) for x in value])
        return LOST if isinstance(value, Made) and not self.block.sees(value.block) else value

    def _default(self, slot: Slot) -> Value:
        if type(slot) is not tuple or slot[0].real is None:
            return UNBOUND
        return (
            lists.initial_contents(self.c, slot[0])
            if slot[1] is ITEMS
            else self.c.world.read(*slot)
        )

    def _form_of(self, value: Value) -> Form:
        """With holes for what cannot be seen from here."""
        kind = type(value)
        if kind is Number:
            numbers = (x for x in (value, value.is_lesser) if type(x) is Number)
            return value if all(self.block.sees(x.block) for x in numbers) else _hole_of(value)
        if kind is Memory:
            made = value.origin if type(value.origin) is Number else value.room
            return value if self.block.sees(made.block) else _memory_hole(value)
        if kind is Union:
            tag, options = (
                self._form_of(value.tag),
                {k: self._form_of(x) for k, x in value.options.items()},
            )
            is_seen = tag is value.tag and all(options[k] is x for k, x in value.options.items())
            return value if is_seen else Union(Hole(INT, frozenset((int,))), options)
        parts = _parts(value)
        return value if parts is None else _rebuilt(value, list(map(self._form_of, parts)))

    def _alike(self, form: Form, value: Value) -> Form:
        """A form for both, without a union at its top. It is `form` itself if that will do."""
        self._count()
        if form is value or (
            type(form) is type(value) is Number
            and form.id == value.id
            and form.types == value.types
            and form.is_lesser is value.is_lesser
        ):
            return form
        if (type(form) is Hole or is_number(form)) and is_number(value):
            return (
                form
                if type(form) in NUMBER_DTYPES and same(form, value)
                else self._of_numbers(form, value)
            )
        if type(value) is Memory:
            hole, other = _memory_hole(form), _memory_hole(value)
            roots = hole.roots if self.is_loop else hole.roots | other.roots
            order = min(hole.order, other.order)
            return (
                hole
                if (roots, order) == (hole.roots, hole.order)
                else MemoryHole(hole.dtype, roots, order)
            )
        if (parts := _parts(form)) is None or not _are_alike(form, value):
            return (
                form if parts is None and type(form) is not Union and same(form, value) else _APART
            )
        join = (
            self._alike
            if type(form) is View or (type(form) is Record and form.keys == (ITEMS,))
            else self._join
        )
        joined = list(map(join, parts, _parts(value) or ()))
        if any(x is _APART for x in joined):
            return _APART
        result = _rebuilt(form, joined)
        if type(form) is View and form.is_writeable and not value.is_writeable:
            return dataclasses.replace(result, is_writeable=False)
        if type(form) is Record and value.is_shared and not form.is_shared:
            return dataclasses.replace(result, is_shared=True)
        return result

    def _of_numbers(self, form: Form, value: Value) -> Form:
        if self.is_loop and any(type(x) is int and abs(x) >= ENDLESS for x in (form, value)):
            raise Unsupported("uses a very large integer")
        hole, other = _hole_of(form), _hole_of(value)
        dtype = common_dtype(types := hole.types | other.types)
        if dtype is None or not (_fits_narrow(form, dtype) and _fits_narrow(value, dtype)):
            return _APART
        low, high = min(hole.low, other.low), max(hole.high, other.high)
        if dtype != INT:
            low, high = -math.inf, math.inf
        elif self.is_loop:  # a range that grows may do so in every round
            low, high = (
                low if low == hole.low else 0 if low >= 0 else -math.inf,
                high if high == hole.high else math.inf,
            )
        return (
            hole
            if (types, low, high) == (hole.types, hole.low, hole.high)
            else Hole(dtype, types, low, high)
        )

    def _join(self, form: Form, value: Value) -> Form:
        if value is DEAD or form is DEAD:
            other = self._form_of(value) if form is DEAD else form
            is_plain = other is DEAD or type(other) is Hole or other is self._seen(other)
            return other if is_plain else self._join(other, None)
        if form is value or (
            type(form) is not Union
            and type(value) is not Union
            and (joined := self._alike(form, value)) is not _APART
        ):
            return form if form is value else joined
        options = dict(form.options) if type(form) is Union else {0: form}
        for x in value.options.values() if type(value) is Union else [value]:
            tag, joined = self._option_for(options, x)
            options[tag] = joined
        if len(options) > _MOST_OPTIONS:
            raise Unsupported("has a variable that takes too many kinds of value")
        if (
            type(form) is Union
            and type(form.tag) is Hole
            and all(form.options.get(k, _APART) is x for k, x in options.items())
        ):
            return form
        return (
            Union(Hole(INT, frozenset((int,))), options)
            if len(options) > 1
            else options.popitem()[1]
        )

    def _seen(self, form: Form) -> Form:
        """`form` if it has no holes."""
        parts = [form.tag, *form.options.values()] if type(form) is Union else _parts(form) or ()
        return (
            None
            if type(form) in (Hole, MemoryHole) or any(self._seen(x) is not x for x in parts)
            else form
        )

    def _option_for(self, options: dict[int, Form], value: Value) -> tuple[int, Form]:
        found = [
            (tag, joined)
            for tag, form in options.items()
            if (joined := self._alike(form, value)) is not _APART
        ]
        fitting = [(tag, joined) for tag, joined in found if joined is options[tag]]
        return (fitting or found or [(max(options) + 1, self._form_of(value))])[0]

    def absorb(self, state: State) -> bool:
        """Take in another way here, and say whether that has changed anything."""
        slots, is_first, has_changed = self._slots(state), self._height < 0, False
        self._height = len(state.stack)
        for slot in {**self.forms, **slots}:
            value = slots[slot] if slot in slots else self._default(slot)
            if is_first:
                self.forms[slot] = self._form_of(value)
                continue
            form = self.forms[slot] if slot in self.forms else self._default(slot)
            if (
                type(slot) is tuple
                and slot[1] is ITEMS
                and type(form) is type(value)
                and self._alike(form, value) is _APART
            ):
                lists.needs_columns(
                    self.c,
                    slot[0],
                    self._first[slot] if slot in self._first else self._default(slot),
                    value,
                )
            self.forms[slot] = self._join(form, value)
            has_changed |= self.forms[slot] is not form
        if is_first:
            self._first = slots
        return has_changed

    def expect_change(self, names: frozenset[str]) -> None:
        """These variables will be assigned, so it saves a pass to give their numbers holes now."""
        for name in names & self.forms.keys():
            if is_number(form := self.forms[name]) and _fits_narrow(form, dtype_of(form)):
                self.forms[name] = _hole_of(form)

    def assign(self, state: State) -> None:
        """At the end of one way, fill the holes from its state."""
        slots = self._slots(state)
        for slot, form in self.forms.items():
            self._assign(form, slots[slot] if slot in slots else self._default(slot))

    def _assign(self, form: Form, value: Value) -> None:
        e, kind = self.c.e, type(form)
        if value is DEAD and kind is Union and type(form.tag) is Hole:
            value = None if any(x is None for x in form.options.values()) else DEAD
        if form is value or value is DEAD:
            return
        if type(value) is Union and (kind is not Union or type(form.tag) is Hole):
            for tag, option in value.options.items():
                e.when(e.apply("equal", value.tag, tag), lambda x=option: self._assign(form, x))  # type: ignore[misc]
        elif kind is Hole:
            e.store(form.variable, value)
            if form.is_lesser is not None:
                e.store(form.is_lesser, mixed.flag_among(e, value, form.types))
        elif kind is MemoryHole:
            form.sources.add(value)
            e.store(form.origin, value.origin)
        elif kind is Union:
            tag, _ = self._option_for(form.options, value)
            e.store(form.tag.variable, tag)
            self._assign(form.options[tag], value)
        elif kind is Columns and type(form.parts[0].memory) is MemoryHole:
            # The columns of a list stay where they are, and the next round fills them anew.
            for part, given in zip(form.parts, value.parts):
                self._assign(
                    part, arrays.stand_in(e, given) if type(given.memory.origin) is int else given
                )
        else:
            for part, given in zip(_parts(form) or (), _parts(value) or ()):
                self._assign(part, given)

    def read(self) -> State:
        """The state after it, in the current block."""
        state, self.memories = State({}, [None] * self._height, {}), []
        for slot, form in self.forms.items():
            holder: Any = (
                state.heap
                if type(slot) is tuple
                else state.stack
                if type(slot) is int
                else state.variables
            )
            holder[slot] = self._read(form)
        return state

    def _read(self, form: Form) -> Value:
        e, kind = self.c.e, type(form)
        if kind is Hole:
            number = e.load(form.variable)
            number.types, number.low, number.high = form.types, form.low, form.high
            number.is_lesser = form.is_lesser and e.load(form.is_lesser)
            return number
        if kind is MemoryHole:
            memory = Memory(
                form.dtype,
                0,
                e.load(form.origin),
                sources=form.sources,
                roots=form.roots,
                order=form.order,
                made_at=e.tick(),
            )
            self.memories.append(memory)
            e.merged.append(memory)
            return memory
        if kind is Union:
            return (
                Union(self._read(form.tag), {k: self._read(x) for k, x in form.options.items()})
                if type(form.tag) is Hole
                else form
            )
        parts = _parts(form)
        return form if parts is None else _rebuilt(form, list(map(self._read, parts)))
