"""From the state after a loop to the objects that Python goes on with.

Exporting a value adds the outputs that it needs, and gives a function that makes it from those.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.places import MISSING, fetch, put
from pyjdiff._capture.sharing import share
from pyjdiff._loops import arrays, lists
from pyjdiff._loops.context import Context
from pyjdiff._loops.merging import DEAD
from pyjdiff._loops.running import Outputs
from pyjdiff._loops.tables import Table, overwrite
from pyjdiff._loops.values import (
    ITEMS,
    LOST,
    PYTHON_DTYPES,
    UNBOUND,
    Block,
    Columns,
    Made,
    Memory,
    Method,
    Number,
    Record,
    Ref,
    Scalar,
    Union,
    Unsupported,
    Value,
    View,
    is_static,
)
from pyjdiff._loops.world import Place
from pyjdiff._trace.refusals import refuse
from pyjdiff._trace.session import leaf_value
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import (
    ARRAY,
    NUMPY_SCALAR,
    PYTHON_NUMBER,
    Tracer,
    lift,
    view_of,
)
from pyjdiff._trace.views import steps_from_strides

Maker = Callable[[Outputs], Any]


class _Copy:
    """In place of a tracer's promotion, which hears of each write into it."""

    def __init__(self) -> None:
        self.owner = self

    def note_write(self, *_: Any) -> None:
        refuse(
            "An array that a compiled loop has put into a list is written into afterwards, or the "
            "list's item is. They are copies of each other, so the other would miss that.",
            "Put a .copy() of the array into the list.",
        )


def _as_copy(array: Any, tape: Tape) -> Any:
    copy = Tracer(tape.read(leaf_value(lift(array))))
    copy._promotion = _Copy()
    return copy


class Exporter:
    """`holders` counts, by id, the references to objects that the frame's own variables account for."""

    def __init__(self, c: Context, holders: dict[int, int], may_replace: bool) -> None:
        self.c, self.e, self.world = c, c.e, c.world
        self._holders, self._may_replace = holders, may_replace
        #: By the id of a value, that value, the block in which it was exported, and its maker.
        self._makers: dict[int, tuple[Value, Block, Maker]] = {}
        #: The views whose contents have been copied out, with their makers.
        self._copies: list[tuple[View, Block, Maker]] = []
        #: For an object that another takes the place of, that one.
        self._replacements: dict[int, Maker] = {}
        self._has_left_copy = False
        self._effects: list[Callable[[Outputs], None]] = []
        self._stores: list[tuple[Place, Maker]] = []

    def integer(self, x: Scalar) -> Callable[[Outputs], int]:
        """For one that Python acts on."""
        if type(x) is not Number:
            return lambda _: x
        position = self.output(x)
        return lambda outputs: outputs.integer(position)

    def output(self, x: Number) -> int:
        self.e.store(self.e.output(x.dtype, ()), x, 0)
        return len(self.e.outputs) - 1

    def export(self, value: Value) -> Maker:
        if id(value) not in self._makers or not self.e.block.sees(self._makers[id(value)][1]):
            self._makers[id(value)] = value, self.e.block, functools.cache(self._export(value))
        return self._makers[id(value)][2]

    def _export(self, value: Value) -> Maker:
        kind = type(value)
        if kind is Number:
            if (
                value.id in self.world.numbers
                and len(value.types) == 1
                and type(real := self.world.numbers[value.id]) is Tracer
                and real.__class__ in value.types
            ):
                return lambda _: real
            position, is_python = self.output(value), value.types <= PYTHON_DTYPES.keys()
            return lambda outputs: outputs.value(
                position, PYTHON_NUMBER if is_python else NUMPY_SCALAR
            )
        if kind is View:
            return self._array(value)
        if kind is Union:
            return self._union(value)
        if kind is Ref and value.real is not None:
            return lambda outputs: (
                self._replacements[id(value.real)](outputs)
                if id(value.real) in self._replacements
                else value.real
            )
        if kind is Ref or kind is Record:
            return self._object(value)
        if isinstance(value, tuple):
            parts = list(map(self.export, value))
            return lambda outputs: tuple.__new__(kind, [part(outputs) for part in parts])
        if (
            kind is Method
            and type(value.owner) is Ref
            and value.owner.real is not None
            and type(value.function) is not str
        ):
            return lambda _: value.function.__get__(value.owner.real)
        if isinstance(value, Made) or value is LOST:
            raise Unsupported(
                "leaves a function or an iterator in a variable that is read after it"
            )
        return lambda _: None if value is DEAD else MISSING if value is UNBOUND else value

    def _union(self, union: Union) -> Maker:
        tag, makers = self.integer(union.tag), dict[int, Maker]()

        def export_option(number: int) -> None:
            try:
                makers[number] = self.export(union.options[number])
            except Unsupported as failure:
                self.e.stop(failure)

        for number in union.options:
            self.e.when(
                self.e.apply("equal", union.tag, number), functools.partial(export_option, number)
            )
        return lambda outputs: makers[tag(outputs)](outputs)

    def copy_out(self, x: View) -> Maker:
        e, sizes = self.e, [self.integer(size) for size in x.shape]
        if is_static(x.shape):
            memory = e.output(x.dtype, x.shape)
        elif x.memory.room is not None and type(x.memory.origin) is int:  # the column of a list
            memory = e.output(x.dtype, None, x.memory.size, x.memory.room)
        else:
            memory = e.output(x.dtype, None, *arrays.space_for(e, x.shape))
        arrays.fill(e, arrays.dense_view(e, memory, x.shape), x)
        position = len(e.outputs) - 1

        def make(outputs: Outputs) -> Any:
            whole, shape = outputs.value(position, ARRAY), [size(outputs) for size in sizes]
            return whole if is_static(x.shape) else whole[: math.prod(shape)].reshape(shape)

        return functools.cache(make)

    def _array(self, x: View) -> Maker:
        """The very array that it is, if that was there before or has been exported; or a new one."""
        e, ancestors = self.e, x.memory.ancestors()
        if any(m.operand is not None and m not in self.world.arrays for m in ancestors):
            raise Unsupported("leaves a constant array in a variable that is read after it")
        outside = [m for m in self.world.arrays if m in ancestors]
        earlier = [
            (view, maker)
            for view, block, maker in self._copies
            if view.memory.ancestors() & ancestors and e.block.sees(block)
        ]
        which: Scalar = -1
        for number, memory in enumerate([*outside, *[view.memory for view, _ in earlier]]):
            which = e.apply("where", e.is_same(x.memory, memory), number, which)
        choice = self.integer(which)
        layout = [self.integer(n) for n in (x.offset, *x.shape, *x.strides)] if outside else []
        for view, _ in earlier:
            is_alike = len(view.shape) == len(x.shape) and functools.reduce(
                functools.partial(e.apply, "bitwise_and"),
                [
                    e.apply("equal", a, b)
                    for a, b in zip(
                        (x.offset, *x.shape, *x.strides), (view.offset, *view.shape, *view.strides)
                    )
                ],
            )
            e.check(
                e.apply(
                    "bitwise_or",
                    is_alike,
                    e.apply("invert", e.typed(e.is_same(x.memory, view.memory), np.dtype(bool))),
                ),
                e.gap("leaves two views of one new array"),
            )
        copy = None if type(which) is int and which >= 0 else self.copy_out(x)
        is_copy = copy is not None and (self._is_listed(x) or not x.is_writeable)
        self._has_left_copy |= is_copy
        if copy is not None:
            self._copies.append((x, e.block, copy))

        def make(outputs: Outputs) -> Any:
            number = choice(outputs)
            if number >= len(outside):
                return earlier[number - len(outside)][1](outputs)
            if number >= 0:
                offset, *rest = [n(outputs) for n in layout]
                return self._view_of(
                    outside[number],
                    outputs,
                    offset,
                    tuple(rest[: len(x.shape)]),
                    tuple(rest[len(x.shape) :]),
                )
            assert copy is not None
            return _as_copy(copy(outputs), self.world.tape) if is_copy else copy(outputs)

        return make

    def _is_listed(self, x: View) -> bool:
        return any(x.memory.ancestors() & listed.ancestors() for listed in self.e.listed)

    def _view_of(
        self,
        memory: Memory,
        outputs: Outputs,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Any:
        real, whole = self.world.arrays[memory], memory.shape or ()
        real = self._replacements[id(real)](outputs) if id(real) in self._replacements else real
        if (offset, shape, strides) == (0, whole, arrays.dense_view(self.e, memory, whole).strides):
            return real
        if 0 in shape:
            return np.empty(shape, memory.dtype)
        steps, parent = steps_from_strides(whole, offset, shape, strides), lift(real)
        if type(parent) is not Tracer:
            return functools.reduce(lambda array, step: step.read(array), steps, parent)
        return view_of(parent, steps)

    def _object(self, value: Ref | Record) -> Maker:
        if isinstance(value, Record) and value.is_shared:
            raise Unsupported("leaves one new object in several places")
        if lists.is_list(value):
            found = lists.contents(self.c, value)
            if isinstance(found, Columns) and value.cls is list:
                return self._lazy_list(found, list, 0)
            items = self._items(found)
            return lambda outputs: value.cls(items(outputs))
        keys = (
            value.keys
            if isinstance(value, Record)
            else [key for ref, key in self.c.state.heap if ref is value]
        )
        parts = {key: self.export(self.c.fetch(value, key)) for key in keys}

        def make(outputs: Outputs) -> Any:
            made = (
                {}
                if value.cls is dict
                else CellType()
                if value.cls is CellType
                else object.__new__(value.cls)
            )
            for key, part in parts.items():
                is_attribute = type(key) is str and value.cls is not dict
                put(vars(made) if is_attribute else made, key, share(part(outputs)))
            return made

        return make

    def _rows(self, columns: Columns) -> Callable[[Outputs], Table]:
        parts = list(map(self.copy_out, columns.parts))
        has_arrays = any(np.ndarray in field.types for field in columns.layout.fields)

        def make(outputs: Outputs) -> Table:
            found = [part(outputs) for part in parts]
            is_copy = has_arrays and self._has_left_copy
            return Table(columns.layout, [_as_copy(x, self.world.tape) if is_copy else x for x in found])

        return make

    def _items(self, found: lists.Contents, start: int = 0) -> Callable[[Outputs], list[Any]]:
        if isinstance(found, Columns):
            rows = self._rows(found)
            return lambda outputs: list(
                map((made := rows(outputs)).item, range(start, made.length))
            )
        parts = list(map(self.export, found[start:]))
        return lambda outputs: [share(part(outputs)) for part in parts]

    def _lazy_list(self, columns: Columns, base: Callable[[], list[Any]], kept: int) -> Maker:
        """`base` gives the list that it stands for, of which the first items are `kept`."""
        rows = self._rows(columns)

        def make(outputs: Outputs) -> Any:
            del (items := base())[kept:]
            return LazyList(items, rows(outputs))

        return functools.cache(make)

    def is_replaced(self, value: Value) -> bool:
        real = (
            value.real
            if type(value) is Ref
            else self.world.arrays.get(value.memory)
            if type(value) is View
            else None
        )
        return id(real) in self._replacements

    def _is_replaceable(self, holder: Any, value: Value) -> bool:
        """Whether every reference to the object that `holder` gives is one that can be changed."""
        places = sum(
            x is value and (place[0].real is not None and place[1] is not ITEMS)
            for place, x in self.world.initial.items()
        )
        return self._may_replace and sys.getrefcount(holder()) == self._holders.get(
            id(holder()), 0
        ) + places + (3 if type(value) is View else 2)

    def _change_list(self, ref: Ref, found: lists.Contents) -> None:
        first, real = lists.initial_contents(self.c, ref), ref.real
        if found is first and not (
            isinstance(found, Columns) and any(part.memory.written_in for part in found.parts)
        ):
            return
        if self.world.has_copied_list:
            raise Unsupported("changes a list while it loops over one that it has from outside")
        if any(real is x for x in self.world.copied) or (
            isinstance(found, Columns)
            and found.layout.cls is list
            and any(part.memory.written_in for part in found.parts)
        ):
            raise Unsupported("changes a list of lists")
        count = len(real)
        if isinstance(found, Columns):
            kept = 0 if any(part.memory.written_in for part in found.parts) else count
        else:
            kept = next(
                (i for i, (a, b) in enumerate(zip(found, first)) if a is not b),
                min(len(found), count),
            )  # type: ignore[arg-type]
        del real
        if isinstance(found, Columns) and type(ref.real) is LazyList:
            rows = self._rows(found)
            self._effects.append(lambda outputs: ref.real.become(kept, rows(outputs)))
        elif isinstance(found, Columns) and self._is_replaceable(lambda: ref.real, ref):
            self._replacements[id(ref.real)] = self._lazy_list(found, lambda: ref.real, kept)
        else:
            items = self._items(found, kept)
            self._effects.append(
                lambda outputs: _replace_tail(
                    self.world.tape.journal, lift(ref.real), kept, items(outputs)
                )
            )

    def _change_array(self, memory: Memory) -> None:
        view = self.world.views[memory]
        contents = self.copy_out(view)
        is_plain = (
            type(self.world.arrays[memory]) is np.ndarray and self.world.arrays[memory].base is None
        )
        # A plain array of integers cannot hold traced ones, so it would have to be guarded.
        if (
            memory.dtype.kind not in "fc"
            and is_plain
            and self._is_replaceable(lambda: self.world.arrays[memory], view)
        ):
            self._replacements[id(self.world.arrays[memory])] = contents
        else:
            self._effects.append(
                lambda outputs: overwrite(self.world.arrays[memory], contents(outputs))
            )

    def export_changes(self, written: list[Memory]) -> None:
        """To arrays and objects that were there before the loop."""
        c, hidden = self.c, {pool.taken for pool in self.c.pools.values()}
        for memory in written:
            self._change_array(memory)
        for outside, log in c.logs.items():
            hidden.add(log)
            items = self._items(lists.contents(c, log))
            self._effects.append(
                lambda outputs, real=outside.real, items=items: intercept(real.extend)(
                    items(outputs)
                )
            )  # type: ignore[misc]
        changed = {
            place: x
            for place, x in c.state.heap.items()
            if place[0].real is not None and place[0] not in hidden
        }
        for (ref, key), value in {**self.world.initial, **changed}.items():
            if key is ITEMS and ref not in hidden:
                self._change_list(ref, lists.contents(c, ref))
        for place, value in {**self.world.initial, **changed}.items():
            is_changed = place in changed and (
                place not in self.world.initial or value is not self.world.initial[place]
            )
            if place[1] is not ITEMS and (is_changed or self.is_replaced(value)):
                self._stores.append((place, self.export(value)))

    def apply_changes(self, outputs: Outputs) -> None:
        tape = self.world.tape
        for effect in self._effects:
            effect(outputs)
        for (ref, key), maker in self._stores:
            value = share(maker(outputs))
            if tape.journal is not None:
                tape.journal.store(ref.real, key, value)
            put(ref.real, key, value)
            if type(value) is LazyList:
                tape.on_close.append(functools.partial(_fill_in_place, ref.real, key, value))


def _fill_in_place(holder: Any, key: Any, lazy: LazyList) -> None:
    """What outlasts the trace is a list again."""
    if fetch(holder, key) is lazy:
        put(holder, key, lazy.filled())


def _replace_tail(journal: Any, real: list[Any], kept: int, items: list[Any]) -> None:
    if journal is not None and kept + len(items) == len(real):
        for position, item in enumerate(items, kept):
            journal.store(real, position, item)
    elif journal is not None:
        journal.alter(real)
    real[kept:] = items
