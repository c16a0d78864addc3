"""Changing a table in place, and the arrays that share its memory."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided

from pyjdiff._base.memory import address_of, owner_of
from pyjdiff._ext.pandas.arguments import Call
from pyjdiff._ext.pandas.moves import DATA, move
from pyjdiff._ext.pandas.tables import (
    ON_READING,
    Columns,
    attach,
    column,
    columns_of,
    each_series,
    matrix,
    series_at,
    twin,
    untraced,
)
from pyjdiff._trace.tape import CURRENT, HIDING, Tape, refuse
from pyjdiff._trace.tracer import Tracer, node_of, view_of


@dataclass
class _Alias:
    """A traced array which, without the trace, would share its `memory` with some table."""

    tracer: Callable[[], Any]
    memory: Any
    #: The node of its base when the two last agreed.
    node: Any
    #: Whether it is `memory` itself that the array stands for, and not just some of it.
    is_followed: bool


_aliases: weakref.WeakKeyDictionary[Tape, list[_Alias]] = weakref.WeakKeyDictionary()


def _base_of(tracer: Any) -> Any:
    return tracer if tracer._base is None else tracer._base


def _live_aliases() -> list[_Alias]:
    if not _aliases or (tape := CURRENT.tape) is None or tape not in _aliases:
        return []
    found = _aliases[tape]
    found[:] = [alias for alias in found if alias.tracer() is not None]
    return found


def _add_alias(tracer: Callable[[], Any], memory: Any, is_followed: bool = True) -> None:
    tape = node_of(tracer()).tape
    if tape not in _aliases:
        tape.on_close.append(functools.partial(_aliases.pop, tape))
    alias = _Alias(tracer, memory, _base_of(tracer())._node, is_followed)
    _aliases.setdefault(tape, []).append(alias)


def _memories(table: Any) -> dict[int, Any]:
    arrays = enumerate(series.values for series in each_series(twin(table)))
    return {j: x for j, x in arrays if type(x) is np.ndarray and x.dtype.kind in "biufc"}


def _shares(table: Any, memory: Any) -> bool:
    return any(np.shares_memory(array, memory) for array in _memories(table).values())


def note_shared(table: Any, array: Any) -> None:
    """`table` was made of the traced `array` without a copy, as far as the user's code knows."""
    for j, memory in _memories(table).items():
        if j in columns_of(table):
            _add_alias(lambda: array, memory, is_followed=False)


def array_of(table: Any, memory: Any) -> Any:
    """The traced array for `memory`, which pandas has given as the numbers of `table`."""
    values = matrix(table)
    if type(values) is not Tracer:
        return values
    values = values.astype(memory.dtype, copy=False)
    if _shares(table, memory):
        _add_alias(weakref.ref(values), memory)
    return view_of(values, (), memory.flags.writeable)


def _check_aliases(table: Any) -> None:
    for alias in _live_aliases():
        if _base_of(alias.tracer())._node is not alias.node and _shares(table, alias.memory):
            _refuse_alias()


ON_READING.append(_check_aliases)


def _refuse_alias() -> NoReturn:
    refuse(
        "A Series or a DataFrame shares its memory with an array. One of them was written into, "
        "and the other would miss that.",
        "Give the array its own memory, with .to_numpy(copy=True) or without copy=False.",
    )


class _Rows:
    """Which rows of a table have been written since a loop over them began."""

    def __init__(self, table: Any) -> None:
        self.table, self.are_written = table, np.zeros(len(table), bool)


_loops: weakref.WeakSet[_Rows] = weakref.WeakSet()


def watched_rows(table: Any, items: Iterable[Any]) -> Iterator[Any]:
    """Whether pandas' iterator sees a write ahead of it depends on who shares its memory."""
    _loops.add(rows := _Rows(table))
    for item, is_written in zip(items, rows.are_written):
        if is_written:
            refuse(
                "A loop over the rows of a table comes to one that it has put traced values into.",
                "Loop over the index, and read each row with .loc.",
            )
        yield item


def _note_rows(call: Call, args: tuple[Any, ...]) -> None:
    loops = [rows for rows in list(_loops) if rows.table is call.table]
    is_access = call.parameters == ["self", "key", "value"]
    is_column = call.name in ("insert", "pop", "isetitem", "__delitem__") or (
        call.name == "__setitem__" and call.table.ndim == 2 and pd.api.types.is_scalar(args[1])
    )
    if not loops or is_column:
        return
    written: Any = np.ones(len(args[0]), bool)
    if is_access:
        marks = (pd.Series if args[0].ndim == 1 else pd.DataFrame)(0.0, *args[0].axes)
        call.f(marks, args[1], 1.0)
        written = np.reshape(marks.to_numpy() == 1, (len(marks), -1)).any(1)
    for rows in loops:
        rows.are_written[: len(written)] |= written[: len(rows.are_written)]


#: By id, the tables that `jit` has made to stand for its arguments.
_arguments: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def for_argument(table: Any) -> Any:
    _arguments[id(table)] = table
    node_of(next(iter(columns_of(table).values()))).tape.on_close.append(
        functools.partial(_arguments.pop, id(table), None)
    )
    return table


def before_change(table: Any) -> None:
    tape = CURRENT.tape
    if tape is None or (journal := tape.journal) is None:
        return
    if any(scope.is_outside(table) for scope in journal.scopes[:-1]):
        refuse(
            f"This {table.__class__.__name__} is changed by code that stands for many runs, such "
            "as the function of vmap, scan, cond or a solver, but was made outside it.",
            "Change a .copy() of it, or use .assign.",
        )
    if journal.is_outside(table) or id(table) in _arguments:
        journal.give_up(f"writes traced values into a {table.__class__.__name__} that outlives it")
    if id(table) in _arguments:  # it is too late to run uncompiled
        refuse("The function changes a table that is its argument.", "Change a .copy() of it.")


def assign(call: Call, shows: Any = None) -> Any:
    """For `__setitem__` and its kin, which are moves that give their table."""

    def changed(table: Any, /, *args: Any, **kwargs: Any) -> Any:
        call.f(table := table.copy(deep=False), *args, **kwargs)
        return table

    call = call.with_frozen_options(*DATA)
    return commit(call, columns_of(replace(call, f=changed).by(lambda copy: move(copy, shows))))


def commit(call: Call, columns: Columns) -> Any:
    """Make the change that `call` is, after which its table has these traced `columns`."""
    table = call.table
    before_change(table)
    args, kwargs = untraced((call.args, call.kwargs))
    old, memories = columns_of(table), _memories(table)
    aliases = [(alias, alias.memory.tobytes()) for alias in _live_aliases()]
    _note_rows(call, args)
    result = call.f(*args, **kwargs)
    attach(table, columns)
    # For each column that is traced anew where it lay, whether it was traced before.
    was_traced = {address_of(x): j in old for j, x in memories.items()}
    known, memories = set(map(id, old.values())), _memories(table)
    written = {
        j: was_traced[address_of(memories[j])]
        for j, x in columns_of(table).items()
        if id(x) not in known and j in memories and address_of(memories[j]) in was_traced
    }
    for alias, before in aliases:
        reached = [j for j in written if np.shares_memory(alias.memory, memories[j])]
        if not all(written[j] for j in reached):
            _refuse_alias()
        if (reached or before != alias.memory.tobytes()) and (array := alias.tracer()) is not None:
            if not alias.is_followed:
                _refuse_alias()
            array[...] = _contents(table, alias.memory)
            alias.node = _base_of(array)._node
    del memories
    if written and int(pd.__version__.partition(".")[0]) < 3:
        refuse(
            "Before version 3, pandas lets other tables see a write into this one.",
            "Assign a whole column, or upgrade pandas.",
        )
    for j in [j for j in written if not written[j]]:
        _outdate_views(table, j)
    return table if result is args[0] else result


def _outdate_views(table: Any, j: int) -> None:
    """A plain view of a column would show its traced numbers without their gradients."""
    plain, memory = twin(table), series_at(table, j).values
    owner, layout = weakref.ref(owner_of(memory)), (memory.shape, memory.strides)
    offset = (address_of(memory) - address_of(owner())) // owner_of(memory).itemsize
    del memory
    if plain.ndim == 1:
        vars(plain)["_mgr"] = plain.copy()._mgr
    else:
        plain.isetitem(j, series_at(table, j).copy())
    if (held := owner()) is not None and (tape := CURRENT.tape) is not None:
        view = as_strided(held.ravel("K")[offset:], *layout)
        tape.outdated_arrays[functools.partial(_refuse_alias)] = view
        HIDING[tape] = None


def _contents(table: Any, memory: Any) -> Any:
    """What `memory`, a view of a column of `table` or of all of it, holds now."""

    def is_view(array: Any) -> bool:
        layouts = [(address_of(x), x.shape, x.strides) for x in (array, memory)]
        return layouts[0] == layouts[1]

    if is_view(twin(table).to_numpy()):
        return matrix(table)
    for j in range(table.shape[-1] if table.ndim == 2 else 0):
        if is_view(series_at(table, j).to_numpy()):
            return column(table, j)
    _refuse_alias()
