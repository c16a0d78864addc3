"""What a loop has done to the arrays and objects that were there before it.

A list that has grown, or a plain array of integers, is better replaced than filled item by item.
That can be done if its count of references shows that the loop knows all who hold it.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.callees import intercept
from pyjdiff._loops import lists
from pyjdiff._loops.exporting import Exporter, Maker
from pyjdiff._loops.holders import count_holders
from pyjdiff._loops.population_changes import attribute_back, rows_back
from pyjdiff._loops.running import Outputs
from pyjdiff._loops.storing import check_may_change_lists, note_items, set_tail, store
from pyjdiff._loops.tables import Table, overwrite
from pyjdiff._loops.values import (
    ITEMS,
    Columns,
    Memory,
    Ref,
    Unsupported,
    Value,
    View,
)
from pyjdiff._trace.tracer import ARRAY, lift


def _as_lazy(ref: Ref, kept: int, table: Callable[[Outputs], Table], outputs: Outputs) -> LazyList:
    del ref.real[kept:]
    return LazyList(ref.real, table(outputs))


class Changes:
    """`holders` counts the references that the frame accounts for, by id. Else none is replaced."""

    def __init__(
        self, exporter: Exporter, written: Sequence[Memory], holders: Mapping[int, int] | None
    ) -> None:
        self._exporter, self._holders, c = exporter, holders, exporter.c
        self._world, self._effects = c.world, list[Maker]()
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
            self._effects += (
                rows_back(exporter, population, column, holders is not None)
                if key is ITEMS
                else attribute_back(exporter, column)
            )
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
        # Ours are the world's, and for an array the operand.
        ours = 2 if type(value) is View else 1
        return (
            count_holders(self._real, value)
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
        if found is first and not lists.is_overwritten(found):
            return
        check_may_change_lists(self._world)
        if any(ref.real is x for x in self._world.copied) or (
            lists.is_overwritten(found) and first.layout.cls in (list, dict)
        ):
            raise Unsupported("changes a list of lists or of dicts")
        if isinstance(found, Columns):
            kept = 0 if lists.is_overwritten(found) else len(ref.real)
        else:
            kept = next(
                (i for i, (a, b) in enumerate(zip(found, first)) if a is not b),
                min(len(found), len(first)),
            )
        if ref in self._world.origins and lists.is_overwritten(found):
            items, origins = self._exporter.items(found), self._exporter.origins(ref)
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

    def _replace_some(self, ref: Ref, items: Maker, origins: Maker, outputs: Outputs) -> None:
        old, found = list(lift(ref.real)), itertools.chain(origins(outputs), itertools.repeat(-1))
        set_tail(
            self._world.tape,
            ref.real,
            0,
            [x if i < 0 else old[i] for x, i in zip(items(outputs), found)],
        )

    def _extend(self, ref: Ref, items: Maker, outputs: Outputs) -> None:
        start = len(ref.real)
        intercept(ref.real.extend)(items(outputs))
        note_items(ref.real, start)

    def _replace_tail(self, ref: Ref, kept: int, maker: Maker, outputs: Outputs) -> None:
        set_tail(self._world.tape, ref.real, kept, maker(outputs))

    def _store(self, ref: Ref, key: Any, maker: Maker, outputs: Outputs) -> None:
        store(self._world.tape, ref.real, key, maker(outputs))
