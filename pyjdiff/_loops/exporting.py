"""From the values after a loop to the objects that Python goes on with.

Exporting a value adds the outputs that it needs, and gives a function that makes it from those.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.places import MISSING, fetch, put
from pyjdiff._capture.sharing import share
from pyjdiff._ir.program import Shape
from pyjdiff._loops import agents, arrays, lists, mixed, populations
from pyjdiff._loops.context import Context
from pyjdiff._loops.copies import as_copy, originals_of
from pyjdiff._loops.merging import DEAD
from pyjdiff._loops.running import Outputs
from pyjdiff._loops.tables import Table, holds_for_all, widened
from pyjdiff._loops.values import (
    BOOL,
    LOST,
    PYTHON_DTYPES,
    UNBOUND,
    Agent,
    Block,
    Columns,
    Layout,
    Made,
    Memory,
    Method,
    Number,
    Order,
    Record,
    Ref,
    Scalar,
    Union,
    Unsupported,
    Value,
    View,
    is_static,
    lesser_dtype,
)
from pyjdiff._trace.tracer import (
    ARRAY,
    NUMPY_SCALAR,
    PYTHON_NUMBER,
    Tracer,
    is_live,
    lift,
    view_of,
)
from pyjdiff._trace.views import steps_from_strides

Maker = Callable[[Outputs], Any]
_LISTS_OLDER = "puts an array from before it, or a view of one, into a list"


def _layout_of(x: View) -> tuple[Scalar, ...]:
    return x.offset, *x.shape, *x.strides


def _strided(parent: Any, offset: int, shape: Shape, strides: Shape) -> Any:
    steps = steps_from_strides(parent.shape, offset, shape, strides)
    if type(parent) is not Tracer:
        return functools.reduce(lambda array, step: step.read(array), steps, parent)
    return view_of(parent, steps)


def _check_order(memories: Iterable[Memory]) -> None:
    if any(memory.order is Order.UNKNOWN for memory in memories):
        raise Unsupported("leaves a new array that NumPy may lay out by columns")


class Exporter:
    def __init__(self, c: Context) -> None:
        self.c, self.e, self.world = c, c.e, c.world
        #: By the id of an object that another takes the place of, that one.
        self.replacements: dict[int, Maker] = {}
        #: Whether Python acts on an integer among the outputs.
        self.needs_integers = False
        #: The positions of the outputs that Python can do without.
        self.optional: set[int] = set()
        #: The memories that what is exported may hold copies of.
        self.originals: set[Memory] = set()
        #: By the id of a value, that value, the block in which it was exported, and its maker.
        self._makers: dict[int, tuple[Value, Block, Maker]] = {}
        #: The same for the new arrays.
        self._copies: list[tuple[View, Block, Maker]] = []
        listed = set[Memory]().union(*(memory.ancestors() for memory in c.e.listed))
        #: Whether an item of a list goes into a list. Only such new arrays are read-only.
        self._has_listed_item = any(
            memory in c.e.wholes and not c.e.wholes[memory].is_writeable for memory in listed
        )
        #: Whether an array in a list may also be in a variable, or be another item.
        self._is_listed_shared = (
            self._has_listed_item
            or len(set(c.e.listed)) < len(c.e.listed)
            or any(memory.sources is not None for memory in listed)
        )

    def output(self, x: Number) -> int:
        self.e.store(self.e.output(x.dtype, ()), x, 0)
        return len(self.e.outputs) - 1

    def _integer(self, x: Scalar) -> Callable[[Outputs], int]:
        if type(x) is not Number:
            return lambda _: x
        position, self.needs_integers = self.output(x), True
        return lambda outputs: outputs.integer(position)

    def _current(self, real: Any, outputs: Outputs) -> Any:
        return self.replacements[id(real)](outputs) if id(real) in self.replacements else real

    def export(self, value: Value) -> Maker:
        if id(value) not in self._makers or not self.e.block.sees(self._makers[id(value)][1]):
            self._makers[id(value)] = value, self.e.block, functools.cache(self._export(value))
        return self._makers[id(value)][2]

    def _export(self, value: Value) -> Maker:
        kind = type(value)
        if kind is Number:
            return self._number(value)
        if kind is View:
            return self._array(value)
        if kind is Union:
            return self._union(value)
        if kind is Agent:
            index, value.population.owned = self._integer(value.index), {}
            return lambda outputs: value.population.members[index(outputs)]
        if kind is Ref and value.real is not None:
            return lambda outputs: self._current(value.real, outputs)
        if kind is Ref or kind is Record:
            return self._object(value)
        if isinstance(value, tuple):
            parts = list(map(self.export, value))
            return lambda outputs: tuple.__new__(kind, [part(outputs) for part in parts])
        if kind is Method and type(value.owner) in (Ref, Agent) and type(value.function) is not str:
            owner = self.export(value.owner)
            return lambda outputs: value.function.__get__(owner(outputs))
        if isinstance(value, Made) or value is LOST:
            raise Unsupported("leaves a function or an iterator in a variable that is read later")
        return lambda _: None if value is DEAD else MISSING if value is UNBOUND else value

    def _number(self, x: Number) -> Maker:
        def of_its_kind(number: Number) -> Maker:
            is_python = mixed.classes_of_kind(x.types, number.dtype) <= PYTHON_DTYPES.keys()
            kind = PYTHON_NUMBER if is_python else NUMPY_SCALAR
            return functools.partial(Outputs.value, position=self.output(number), kind=kind)

        greater = of_its_kind(x)
        if (dtype := lesser_dtype(x.types)) is None:
            return greater
        lesser = of_its_kind(mixed.as_lesser(self.e, x, dtype))
        flag = self.output(self.e.typed(x.is_lesser, BOOL))
        self.optional |= {flag - 1, flag}

        def make(outputs: Outputs) -> Any:
            is_lesser = outputs.value(flag, NUMPY_SCALAR)
            if outputs.has_run and holds_for_all(is_lesser):
                return lesser(outputs)
            return widened(greater(outputs), is_lesser)

        return make

    def _union(self, union: Union) -> Maker:
        e, tag, makers = self.e, self._integer(union.tag), dict[int, Maker]()

        def export_option(number: int) -> None:
            try:
                makers[number] = self.export(union.options[number])
            except Unsupported as failure:
                e.stop(failure)

        for number in union.options:
            e.when(e.apply("equal", union.tag, number), functools.partial(export_option, number))
        return lambda outputs: makers[tag(outputs)](outputs)

    def copy_out(self, x: View) -> Maker:
        e, sizes = self.e, [self._integer(size) for size in x.shape]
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

    def _earlier_copies(self, x: View) -> list[tuple[Memory, Maker]]:
        """The new arrays so far that `x` may be. If it is one, it must be the very same view."""
        e, found = self.e, []
        for view, block, maker in self._copies:
            if not view.memory.ancestors() & x.memory.ancestors():
                continue
            is_alike: Scalar = e.block.sees(block) and len(view.shape) == len(x.shape)
            for a, b in zip(_layout_of(x), _layout_of(view)):
                is_alike = e.apply("bitwise_and", is_alike, e.apply("equal", a, b))
            is_other = e.apply("invert", e.typed(e.is_same(x.memory, view.memory), BOOL))
            e.check(
                e.apply("bitwise_or", is_alike, is_other),
                e.gap("leaves two views of one new array"),
            )
            found += [(view.memory, maker)] * e.block.sees(block)
        return found

    def _array(self, x: View) -> Maker:
        """An array from before the loop or a view of one; one exported already; or a new one."""
        e, ancestors = self.e, x.memory.ancestors()
        if any(m.operand is not None and m not in self.world.arrays for m in ancestors):
            raise Unsupported("leaves a constant array in a variable that is read later")
        for found in agents.attributes(self.c):
            if found.rows is not None and found.rows.memory in ancestors:
                populations.dissolve(self.c, found.population)
        outside = [memory for memory in self.world.arrays if memory in ancestors]
        layout = list(map(self._integer, _layout_of(x))) if outside else []
        options = [(m, functools.partial(self._view_of, m, layout)) for m in outside]
        choices: list[tuple[Memory, Maker]] = [*options, *self._earlier_copies(x)]
        which: Scalar = -1
        # The first that it is: a later one has a copy of its own only for when it is no other.
        for number, (memory, _) in reversed(list(enumerate(choices))):
            which = e.apply("where", e.is_same(x.memory, memory), number, which)
        makers, choice = [maker for _, maker in choices], self._integer(which)
        if type(which) is Number or which < 0:
            makers.append(self._new_array(x, e.apply("less", which, 0)))
        return lambda outputs: makers[choice(outputs)](outputs)

    def _check_no_item(self, is_like: Callable[[Layout], bool]) -> None:
        """What is read from columns is a copy, which would miss a write into the list's item."""
        for place, first in self.world.initial.items():
            if type(first) is Columns and place not in self.c.state.heap and is_like(first.layout):
                raise Unsupported("leaves an item of a long list in a variable or another list")

    def note_copies(self, memory: Memory) -> None:
        """The arrays in `memory` leave the loop."""
        self.originals |= (originals := originals_of(memory))
        for found in agents.attributes(self.c):
            if found.rows is not None and found.rows.memory in originals and found.reads is None:
                raise Unsupported(_LISTS_OLDER)

    def copied_arrays(self) -> Callable[[Outputs], list[Any]]:
        """Once all is exported and in place: the arrays that something may be a copy of."""
        world, memories, members = self.world, set(self.originals), []
        for found in agents.attributes(self.c):
            if found.rows is not None and found.reads is not None and found.rows.memory in memories:
                memories.remove(found.rows.memory)
                members.append((found, self.copy_out(found.reads)))
                self.optional.add(len(self.e.outputs) - 1)

        def find(outputs: Outputs) -> list[Any]:
            copied = [world.arrays[memory] for memory in memories if memory in world.arrays]
            copied += (x for memory in memories for x in world.items.get(memory, ()))
            for found, maker in members:
                reads = maker(outputs)
                if is_live(reads) or not outputs.has_run:  # another call may read others
                    reads = np.ones(reads.shape, bool)
                for holder, old, flags in zip(found.holders, found.ref.real, reads):
                    copied += itertools.compress((old, fetch(holder, found.key)), flags)
            return copied

        return find

    def _extent(self, x: View, is_new: Scalar) -> tuple[View, int | None]:
        """A dense array that has all of `x`; and unless they are alike, where `x` starts in it."""
        e = self.e
        if arrays.has_dense_strides(e, x) or not x.is_writeable or 0 in x.shape:
            return x, None
        if not is_static((*x.shape, *x.strides)):
            for size, *strides in zip(
                x.shape, x.strides, arrays.dense_view(e, x.memory, x.shape).strides
            ):
                differs = [is_new, e.apply("less", 1, size), e.apply("not_equal", *strides)]
                is_alike = e.apply("invert", e.typed(mixed.all_of(e, differs), BOOL))
                e.check(is_alike, e.gap("leaves a view of a new array, whose layout changes"))
            return x, None
        if arrays.has_dense_strides(e, turned := arrays.permuted(x, arrays.memory_order(x))):
            return turned, 0
        reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides)]
        start = -sum(n for n in reaches if n < 0)
        return View(x.memory, e.minus(x.offset, start), (sum(map(abs, reaches)) + 1,), (1,)), start

    def _new_array(self, x: View, is_new: Scalar) -> Maker:
        if not x.is_writeable:
            self._check_no_item(lambda layout: layout.has_arrays)
        (whole, start), ancestors = self._extent(x, is_new), x.memory.ancestors()
        _check_order(m for m in ancestors if m.sources is None and m.operand is None)
        self.note_copies(x.memory)
        copy = self.copy_out(whole)
        if not x.is_writeable or any(ancestors & listed.ancestors() for listed in self.e.listed):
            plain, self._is_listed_shared = copy, True
            copy = functools.cache(lambda outputs: as_copy(plain(outputs), self.world.tape))
        if start is not None:
            base = copy
            copy = functools.cache(
                lambda outputs: _strided(base(outputs), start, x.shape, x.strides)
            )
        self._copies.append((x, self.e.block, copy))
        return copy

    def _view_of(
        self, memory: Memory, layout: list[Callable[[Outputs], int]], outputs: Outputs
    ) -> Any:
        real, whole = self._current(self.world.arrays[memory], outputs), self.world.views[memory]
        offset, *rest = found = [number(outputs) for number in layout]
        shape, strides = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
        if tuple(found) == _layout_of(whole):
            return real
        if 0 in shape:
            return np.empty(shape, memory.dtype)
        return _strided(lift(real), offset, shape, strides)

    def _object(self, value: Ref | Record) -> Maker:
        if isinstance(value, Record) and value.is_shared:
            raise Unsupported("leaves one new object in several places")
        if lists.is_list(value):
            if type(value) is Record:
                self._check_no_item(lambda layout: layout.cls is list)
            found = lists.contents(self.c, value)
            if isinstance(found, Columns) and value.cls is list:
                table = self.table(found)
                return lambda outputs: LazyList([], table(outputs))
            items = self.items(found)
            return lambda outputs: value.cls(items(outputs))
        parts = {key: self.export(self.c.fetch(value, key)) for key in self.c.keys_of(value)}

        def make(outputs: Outputs) -> Any:
            is_instance = value.cls not in (dict, CellType)
            made: Any = object.__new__(value.cls) if is_instance else value.cls()
            for key, part in parts.items():
                put(
                    vars(made) if is_instance and type(key) is str else made,
                    key,
                    share(part(outputs)),
                )
            return made

        return make

    def table(self, columns: Columns) -> Callable[[Outputs], Table]:
        fields = columns.layout.fields
        parts = list(map(self.copy_out, columns.parts[: len(fields)]))
        first_flag = len(self.e.outputs)
        flags = list(map(self.copy_out, columns.parts[len(fields) :]))
        self.optional.update(range(first_flag, len(self.e.outputs)))
        for population in filter(None, (field.population for field in columns.layout.fields)):
            self.needs_integers, population.owned = True, {}
        has_arrays = columns.layout.has_arrays
        if has_arrays and not self.world.arrays.keys().isdisjoint(self.e.listed):
            raise Unsupported(_LISTS_OLDER)
        for memory in (
            x.memory for x, field in zip(columns.parts, fields) if np.ndarray in field.types
        ):
            _check_order(memory.ancestors())
            self.note_copies(memory)
            # The `ravel` of an array with gaps is a copy, and that of the list's item is none.
            self._is_listed_shared |= any(m.order is Order.ROWS for m in memory.ancestors())
        if has_arrays and self._has_listed_item:
            self._check_no_item(lambda layout: layout.has_arrays)
        if columns.layout.cls is list:
            count = len(columns.layout.fields)
            self._check_no_item(lambda other: other.cls is list and len(other.fields) == count)

        def make(outputs: Outputs) -> Table:
            found = [part(outputs) for part in parts]
            if has_arrays and self._is_listed_shared:
                found = [as_copy(x, self.world.tape) for x in found]
            kinds = [
                x(outputs) if outputs.has_run else np.zeros(len(found[0]), bool) for x in flags
            ]
            return Table(columns.layout, found + kinds)

        return make

    def origins(self, ref: Ref) -> Callable[[Outputs], list[int]]:
        self.needs_integers, origins = True, self.copy_out(self.world.origins[ref])
        return functools.cache(lambda outputs: list(map(operator.index, origins(outputs))))

    def items(self, found: lists.Contents, start: int = 0) -> Callable[[Outputs], list[Any]]:
        """Those of a list from `start` on."""
        if not isinstance(found, Columns):
            parts = list(map(self.export, found[start:]))
            return lambda outputs: [share(part(outputs)) for part in parts]
        table = self.table(found)

        def make(outputs: Outputs) -> list[Any]:
            made = table(outputs)
            return list(map(made.item, range(start, made.length)))

        return make
