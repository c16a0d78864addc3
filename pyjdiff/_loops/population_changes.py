"""From the columns of a population back to its members, as effects of the loop's outputs."""

import functools
import itertools
import operator
from typing import Any

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._loops import lists
from pyjdiff._loops.agents import Attribute
from pyjdiff._loops.copies import as_copy
from pyjdiff._loops.exporting import Exporter, Maker
from pyjdiff._loops.holders import count_holders
from pyjdiff._loops.populations import Rows
from pyjdiff._loops.running import Outputs
from pyjdiff._loops.storing import check_may_change_lists, set_tail, store
from pyjdiff._loops.tables import overwrite
from pyjdiff._loops.values import Columns, Population, Unsupported, Use, View
from pyjdiff._trace.tracer import lift


def _arrays_back(exporter: Exporter, attribute: Attribute, column: View) -> list[Maker]:
    if attribute.use is Use.IN_PLACE and not attribute.is_written:
        return []
    origins = None if attribute.use is Use.IN_PLACE else exporter.origins(attribute.ref)
    exporter.note_copies(column.memory)
    tape, copy = exporter.world.tape, exporter.copy_out(column)

    def apply(outputs: Outputs) -> None:
        rows = lift(copy(outputs))
        for i, (holder, old) in enumerate(zip(attribute.holders, attribute.ref.real)):
            if origins is not None and origins(outputs)[i] < 0:
                new = as_copy(rows[i], tape) if attribute.is_shared else rows[i].copy()
                store(tape, holder, attribute.key, new)
            elif attribute.is_written:
                overwrite(old, rows[i])

    return [apply]


def attribute_back(exporter: Exporter, attribute: Attribute) -> list[Maker]:
    if attribute.rows is not None:
        return _arrays_back(exporter, attribute, attribute.rows)
    c, ref = exporter.c, attribute.ref
    found = lists.contents(c, ref)
    if found is lists.initial_contents(c, ref) and not lists.is_overwritten(found):
        return []
    items = exporter.items(found)

    def apply(outputs: Outputs) -> None:
        for holder, value in zip(attribute.holders, items(outputs)):
            store(c.world.tape, holder, attribute.key, value)

    return [apply]


def _fill_rows(box: list[list[Any]]) -> None:
    """What outlasts the trace has real lists again. If only `box` holds it, nothing does."""
    if count_holders(operator.getitem, box, 0) > 1:
        box[0][:] = [row.filled() if type(row) is LazyList else row for row in box[0]]


def rows_back(
    exporter: Exporter, population: Population, rows: Rows, may_replace: bool
) -> list[Maker]:
    """For a population of lists."""
    world, found = exporter.world, lists.contents(exporter.c, rows.ref)
    if not (isinstance(found, Columns) and lists.is_overwritten(found)):
        return []
    check_may_change_lists(world)
    if not population.numbers.keys().isdisjoint(map(id, world.copied)):
        raise Unsupported("changes a list of lists")
    table, starts = exporter.table(found), rows.starts

    def apply(outputs: Outputs) -> None:
        whole, holder, population.holder = table(outputs), population.holder, None
        for row, (start, stop) in zip(population.members, itertools.pairwise(starts)):
            part = whole.part(range(start, stop))
            if type(row) is LazyList:
                row.become(0, part)
            elif id(row) in population.owned and may_replace:
                holder[population.owned[id(row)]] = LazyList([], part)
            else:
                set_tail(world.tape, row, 0, list(map(part.item, range(stop - start))))
        if population.owned:
            world.tape.on_close.append(functools.partial(_fill_rows, [holder]))

    return [apply]
