"""What a loop has done to the arrays and objects that were there before it.

A list that has grown, or a plain array of integers, is better replaced than filled item by item.
That can be done if its count of references shows that the loop knows all who hold it.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.logged import note_item
from pyjdiff._capture.places import fetch, put
from pyjdiff._capture.sharing import share
from pyjdiff._loops import agents, lists, populations
from pyjdiff._loops.copies import as_copy
from pyjdiff._loops.exporting import Exporter, Maker
from pyjdiff._loops.running import Outputs
from pyjdiff._loops.tables import Table, overwrite
from pyjdiff._loops.values import (
    ITEMS,
    Columns,
    Memory,
    Population,
    Ref,
    Unsupported,
    Use,
    Value,
    View,
)
from pyjdiff._trace.tracer import ARRAY, lift

_CHANGES_LIST = "changes a list while it loops over one that it has from outside"


def _is_overwritten(found: lists.Contents) -> bool:
    return isinstance(found, Columns) and any(part.memory.written_in for part in found.parts)


def _as_lazy(ref: Ref, kept: int, table: Callable[[Outputs], Table], outputs: Outputs) -> LazyList:
    del ref.real[kept:]
    return LazyList(ref.real, table(outputs))


def _fill_in_place(holder: Any, key: Any, lazy: LazyList) -> None:
    """What outlasts the trace is a list again."""
    if fetch(holder, key) is lazy:
        put(holder, key, lazy.filled())


def _fill_rows(box: list[list[Any]]) -> None:
    """The same for the lists in a list, which is not worth doing if only `box` holds that."""
    if sys.getrefcount(box[0]) > 2:
        box[0][:] = [row.filled() if type(row) is LazyList else row for row in box[0]]


def _note_items(items: list[Any], start: int) -> None:
    """Traced numbers among them become real ones when the trace ends."""
    for position in range(start, len(items)):
        note_item(items, position, items[position])


class Changes:
    """`holders` counts the references that the frame accounts for, by id. Else none is replaced."""

    def __init__(
        self, exporter: Exporter, written: Sequence[Memory], holders: Mapping[int, int] | None
    ) -> None:
        self._exporter, self._holders, c = exporter, holders, exporter.c
        self._world, self._effects = c.world, list[Callable[[Outputs], Any]]()
        for memory in written:
            self._change_array(memory)
        for outside, log in c.logs.items():
            self._effects.append(
                functools.partial(self._extend, outside, exporter.items(lists.contents(c, log)))
            )
        own = {*c.logs.values(), *(pool.taken for pool in c.pools.values())}
        for (population, key), column in list(c.world.columns.items()):
            if column is None:
                continue
            own.add(column.ref)
            if key is ITEMS:
                self._change_rows(population, column)
            else:
                self._change_attribute(column)
        places = [
            p
            for p in {**c.world.initial, **c.state.heap}
            if p[0].real is not None and p[0] not in own
        ]
        for ref in [ref for ref, key in places if key is ITEMS]:
            self._change_list(ref, lists.initial_contents(c, ref), lists.contents(c, ref))
        for ref, key in (place for place in places if place[1] is not ITEMS):
            value = c.fetch(ref, key)
            if value is not c.world.initial.get((ref, key), self) or self.is_replaced(value):
                if any(ref.real is x for x in c.world.copied):
                    raise Unsupported("changes a dict that it also has in a list")
                self._effects.append(
                    functools.partial(self._store, ref, key, exporter.export(value))
                )

    def apply(self, outputs: Outputs) -> None:
        for effect in self._effects:
            effect(outputs)

    def _real(self, value: Value) -> Any:
        if type(value) is View:
            return self._world.arrays.get(value.memory)
        return value.real if type(value) is Ref else None

    def is_replaced(self, value: Value) -> bool:
        return id(self._real(value)) in self._exporter.replacements

    def _is_replaceable(self, value: Value) -> bool:
        if self._holders is None:
            return False
        places = sum(x is value and key is not ITEMS for (_, key), x in self._world.initial.items())
        # Ours are the argument of the call, the world's, and for an array the operand.
        ours = 3 if type(value) is View else 2
        return (
            sys.getrefcount(self._real(value))
            == self._holders.get(id(self._real(value)), 0) + places + ours
        )

    def _change_array(self, memory: Memory) -> None:
        e, view, real = self._exporter.e, self._world.views[memory], self._world.arrays.__getitem__
        if any(memory in other.ancestors() for other in e.merged):
            contents = self._exporter.copy_out(view)
        else:  # the code can work in the output itself
            e.outputs.append(memory)
            contents = functools.cache(
                functools.partial(Outputs.value, position=len(e.outputs) - 1, kind=ARRAY)
            )
        # A plain array of integers cannot hold traced ones, so they would have to be guarded.
        is_plain = type(real(memory)) is np.ndarray and real(memory).base is None
        if memory.dtype.kind not in "fc" and is_plain and self._is_replaceable(view):
            self._exporter.replacements[id(real(memory))] = contents
        else:
            self._effects.append(lambda outputs: overwrite(real(memory), contents(outputs)))

    def _change_list(self, ref: Ref, first: Any, found: lists.Contents) -> None:
        if found is first and not _is_overwritten(found):
            return
        if self._world.has_copied_list:
            raise Unsupported(_CHANGES_LIST)
        if any(ref.real is x for x in self._world.copied) or (
            _is_overwritten(found) and first.layout.cls in (list, dict)
        ):
            raise Unsupported("changes a list of lists or of dicts")
        if isinstance(found, Columns):
            kept = 0 if _is_overwritten(found) else len(ref.real)
        else:
            kept = next(
                (i for i, (a, b) in enumerate(zip(found, first)) if a is not b),
                min(len(found), len(first)),
            )
        if ref in self._world.origins and _is_overwritten(found):
            items, origins = self._exporter.items(found), self._origins(ref)
            self._effects.append(functools.partial(self._replace_some, ref, items, origins))
        elif isinstance(found, Columns) and type(ref.real) is LazyList:
            table = self._exporter.table(found)
            self._effects.append(lambda outputs: ref.real.become(kept, table(outputs)))
        elif isinstance(found, Columns) and self._is_replaceable(ref):
            lazy = functools.partial(_as_lazy, ref, kept, self._exporter.table(found))
            self._exporter.replacements[id(ref.real)] = functools.cache(lazy)
        else:
            self._effects.append(
                functools.partial(self._replace_tail, ref, kept, self._exporter.items(found, kept))
            )

    def _origins(self, ref: Ref) -> Maker:
        self._exporter.needs_integers = True
        origins = self._exporter.copy_out(self._world.origins[ref])
        return functools.cache(lambda outputs: list(map(operator.index, origins(outputs))))

    def _replace_some(self, ref: Ref, items: Maker, origins: Maker, outputs: Outputs) -> None:
        old, found = list(lift(ref.real)), itertools.chain(origins(outputs), itertools.repeat(-1))
        self._set_tail(ref.real, 0, [x if i < 0 else old[i] for x, i in zip(items(outputs), found)])

    def _change_attribute(self, attribute: agents.Attribute) -> None:
        exporter, ref = self._exporter, attribute.ref
        first, found = lists.initial_contents(exporter.c, ref), lists.contents(exporter.c, ref)
        if attribute.rows is not None:
            if attribute.use is not Use.IN_PLACE or attribute.is_written:
                origins = None if attribute.use is Use.IN_PLACE else self._origins(ref)
                exporter.note_copies(attribute.rows.memory)
                rows = exporter.copy_out(attribute.rows)
                self._effects.append(functools.partial(self._store_rows, attribute, rows, origins))
        elif found is not first or _is_overwritten(found):
            items = exporter.items(found)
            self._effects.append(functools.partial(self._store_all, attribute, items))

    def _store_all(self, attribute: agents.Attribute, items: Maker, outputs: Outputs) -> None:
        for holder, value in zip(attribute.holders, items(outputs)):
            self._put(holder, attribute.key, value)

    def _store_rows(
        self, attribute: agents.Attribute, maker: Maker, origins: Maker | None, outputs: Outputs
    ) -> None:
        rows = lift(maker(outputs))
        for i, (holder, old) in enumerate(zip(attribute.holders, attribute.ref.real)):
            if origins is not None and origins(outputs)[i] < 0:
                new = as_copy(rows[i], self._world.tape) if attribute.is_shared else rows[i].copy()
                self._put(holder, attribute.key, new)
            elif attribute.is_written:
                overwrite(old, rows[i])

    def _change_rows(self, population: Population, rows: populations.Rows) -> None:
        found = lists.contents(self._exporter.c, rows.ref)
        if isinstance(found, Columns) and _is_overwritten(found):
            if self._world.has_copied_list:
                raise Unsupported(_CHANGES_LIST)
            if not population.numbers.keys().isdisjoint(map(id, self._world.copied)):
                raise Unsupported("changes a list of lists")
            table = self._exporter.table(found)
            self._effects.append(
                functools.partial(self._store_lists, population, rows.starts, table)
            )

    def _store_lists(
        self, population: Population, starts: list[int], table: Maker, outputs: Outputs
    ) -> None:
        whole, holder, population.holder = table(outputs), population.holder, None
        for row, (start, stop) in zip(population.members, itertools.pairwise(starts)):
            part = whole.part(range(start, stop))
            if type(row) is LazyList:
                row.become(0, part)
            elif id(row) in population.owned and self._holders is not None:
                holder[population.owned[id(row)]] = LazyList([], part)
            else:
                self._set_tail(row, 0, list(map(part.item, range(stop - start))))
        if population.owned:
            self._world.tape.on_close.append(functools.partial(_fill_rows, [holder]))

    def _extend(self, ref: Ref, items: Maker, outputs: Outputs) -> None:
        start = len(ref.real)
        intercept(ref.real.extend)(items(outputs))
        _note_items(ref.real, start)

    def _replace_tail(self, ref: Ref, kept: int, maker: Maker, outputs: Outputs) -> None:
        self._set_tail(ref.real, kept, maker(outputs))

    def _set_tail(self, target: Any, kept: int, items: list[Any]) -> None:
        real, journal = lift(target), self._world.tape.journal
        if journal is not None and kept + len(items) == len(real):
            for position, item in enumerate(items, kept):
                journal.store(real, position, item)
        elif journal is not None:
            journal.alter(real)
        real[kept:] = items
        _note_items(real, kept)

    def _store(self, ref: Ref, key: Any, maker: Maker, outputs: Outputs) -> None:
        self._put(ref.real, key, maker(outputs))

    def _put(self, holder: Any, key: Any, value: Any) -> None:
        tape, value = self._world.tape, share(value)
        if tape.journal is not None:
            tape.journal.store(holder, key, value)
        put(holder, key, value)
        note_item(holder, key, value)
        if type(value) is LazyList:
            tape.on_close.append(functools.partial(_fill_in_place, holder, key, value))
