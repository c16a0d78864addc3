"""The attributes of a population's instances, as a column for each.

An array among them is a row of its column. If the loop only writes into it, it is read as a view;
if it only replaces it, as a copy. If it does both, nothing may hold a view when it is replaced.
"""

import dataclasses
from typing import Any

import numpy as np

from pyjdiff._capture.places import MISSING, attributes_of, fetch
from pyjdiff._capture.state.attributes import read_attribute
from pyjdiff._loops import arrays, lists, populations
from pyjdiff._loops.aliases import are_apart
from pyjdiff._loops.context import Context
from pyjdiff._loops.holders import count_holders
from pyjdiff._loops.indexing import selected
from pyjdiff._loops.linking import write_targets
from pyjdiff._loops.values import (
    BOOL,
    UNBOUND,
    Agent,
    Columns,
    Memory,
    Population,
    Ref,
    Restart,
    Unsupported,
    Use,
    Value,
    View,
    views_in,
)
from pyjdiff._loops.world import base_of
from pyjdiff._trace.tracer import peek


@dataclasses.dataclass(eq=False)
class Attribute:
    population: Population
    #: A name, or the descriptor of a slot; and what has it in each member.
    key: Any
    holders: list[Any]
    ref: Ref
    #: Its column, if it is an array.
    rows: View | None = None
    #: If it is read as a copy: for each member, whether it ever was, and was since it was replaced.
    reads: View | None = None
    #: The copies that have been read, each with the time that it was made.
    copies: list[tuple[Memory, int]] = dataclasses.field(default_factory=list)
    #: Whether an array that it is given may have other names, and whether any is written into.
    is_shared: bool = False
    is_written: bool = False

    @property
    def use(self) -> Use:
        return self.population.uses.get(self.key, Use.IN_PLACE)

    def restart_as(self, use: Use) -> None:
        self.population.uses[self.key] = use
        raise Restart


def _is_owned(holder: Any, key: Any) -> bool:
    if count_holders(fetch, holder, key) > 1:
        return False
    return base_of(array := fetch(holder, key)) is array


def _new_attribute(c: Context, population: Population, name: str, key: Any) -> Attribute | None:
    members, journal = population.members, c.world.tape.journal
    holders = members if key is not name else list(map(attributes_of, members))
    if any(holder is None for holder in holders):
        return None
    if len(set(map(id, holders))) < len(holders):
        populations.dissolve(c, population)
    if key not in population.are_owned and type(peek(fetch(holders[0], key))) is np.ndarray:
        population.are_owned[key] = all(_is_owned(holder, key) for holder in holders)
    for member in members if journal is not None else ():
        read_attribute(journal, member, name)
    values = [c.world.fetch(holder, key) for holder in holders]
    if all(x is MISSING for x in values):
        return None
    if any(x is MISSING for x in values):
        populations.dissolve(c, population)
    found = Attribute(population, key, holders, populations.column_list(c, population, key, values))
    first = lists.initial_contents(c, found.ref)
    if isinstance(first, Columns) and first.layout.has_arrays:
        if first.layout.cls is not None:
            populations.dissolve(c, population)
        found.rows = dataclasses.replace(
            first.parts[0], is_writeable=all(map(c.world.is_writeable, values))
        )
        if found.use is Use.REPLACED:
            with c.e.inside(c.e.preamble):
                found.reads = arrays.allocate(c.e, BOOL, (len(members), 2))
                arrays.fill(c.e, found.reads, False)
    return found


def _attribute(c: Context, population: Population, name: str, key: Any) -> Attribute | None:
    if (population, key) not in c.world.columns:
        c.world.columns[population, key] = _new_attribute(c, population, name, key)
    return c.world.columns[population, key]


def attributes(c: Context) -> list[Attribute]:
    return [x for x in c.world.columns.values() if type(x) is Attribute]


def read(c: Context, agent: Agent, name: str, key: Any) -> Value:
    if (found := _attribute(c, agent.population, name, key)) is None:
        return UNBOUND
    if found.rows is not None and found.use is not Use.REPLACED:
        return selected(c.e, found.rows, agent.index)
    value = lists.item(c, found.ref, agent.index)
    if found.reads is not None:
        value.is_writeable = True
        arrays.fill(c.e, selected(c.e, found.reads, agent.index), True)
        value.memory.listed_at = c.e.tick()
        found.copies.append((value.memory, value.memory.listed_at))
        c.e.listed.append(value.memory)
    return value


def _held(c: Context) -> set[Memory]:
    """All the arrays that a frame, an object or an iterator may hold now."""
    values = [*c.state.heap.values()]
    for state in (*c.callers, c.state):
        values += [*state.variables.values(), *state.stack]
    memories = [*(view.memory for view in views_in(tuple(values))), *c.iterated]
    return set[Memory]().union(*(memory.ancestors() for memory in memories))


def _replace_array(c: Context, found: Attribute, index: Value, new: Value) -> None:
    assert found.rows is not None
    row = selected(c.e, found.rows, index)
    if type(new) is View and arrays.is_same_view(new, row):  # as after `+=`
        return
    for other in attributes(c):
        is_moved = other.rows is not None and type(new) is View and other.rows.memory is new.memory
        if (other is found or is_moved) and other.use is Use.IN_PLACE:
            other.restart_as(Use.REPLACED)
    if type(new) is not View or any(
        m.operand is not None or m.room for m in new.memory.ancestors()
    ):
        populations.dissolve(c, found.population)
    held, own = _held(c), new.memory.ancestors()
    is_shared = bool(own & held) or any(m.listed_at or m.loops < c.e.block.loops for m in own)
    if found.use is Use.BOTH and (is_shared or found.rows.memory in held):
        populations.dissolve(c, found.population)
    if not arrays.is_dense(c.e, new):
        populations.dissolve(c, found.population)
    found.is_shared |= is_shared
    lists.set_item(c, found.ref, index, new)
    if found.reads is not None:
        arrays.fill(c.e, selected(c.e, found.reads, (index, 1)), False)


def write(c: Context, agent: Agent, name: str, key: Any, new: Value) -> None:
    if (found := _attribute(c, agent.population, name, key)) is None:
        raise Unsupported(f"gives each of many objects the new attribute {name}")
    if found.rows is not None:
        return _replace_array(c, found, agent.index, c.kept(new))
    if any(views_in(new)):
        populations.dissolve(c, agent.population)
    lists.set_item(c, found.ref, agent.index, new)


def settle(c: Context) -> None:
    """Once the loop is compiled, check what was assumed of the attributes."""
    if not attributes(c):
        return
    targets = write_targets(c.e)
    reached = {id(ref.real) for ref, _ in {**c.world.initial, **c.state.heap}}
    reached.update(map(id, c.world.copied))
    for found in attributes(c):
        if not reached.isdisjoint(map(id, found.holders)):
            populations.dissolve(c, found.population)
        if found.rows is None:
            continue
        for copy, time in found.copies:
            if copy.written_at > time or any(
                m is not copy and copy in m.ancestors() for m in targets
            ):
                found.restart_as(Use.BOTH)
        column = found.rows.memory
        found.is_written = found.use is not Use.REPLACED and any(
            column in m.ancestors() for m in targets
        )
        if found.is_written and not are_apart(c.world, found.ref.real):
            populations.dissolve(c, found.population)
        if found.use is Use.BOTH and not found.population.are_owned.get(found.key):
            raise Unsupported(
                "writes into and replaces arrays of many objects that others hold too"
            )
