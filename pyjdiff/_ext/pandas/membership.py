"""Which rows make up each group or window. pandas says so itself, for a column of row numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._ext.pandas.arguments import Call
from pyjdiff._ext.pandas.ranges import Ranges
from pyjdiff._ext.pandas.tables import guard_where, twin
from pyjdiff._numpy.handlers import NoRule

#: The label of the column of row numbers.
_PROBE = "_row_numbers"


def replay(steps: Sequence[Call], table: Any) -> Any:
    for step in steps:
        table = step.f(table, *step.args[1:], **step.kwargs)
    return table


def probe_of(table: Any, steps: list[Call], values: Any) -> Any:
    """What those `steps` give for a column of `values`, beside the keys that `table` has."""
    if table.ndim == 1:
        return replay(steps, pd.Series(values, table.index, name=_PROBE))
    return replay(steps, twin(table).assign(**{_PROBE: values}))[_PROBE]


def probed(result: Any) -> Any:
    return (result if result.ndim == 1 else result[_PROBE]).to_numpy(float)


def groups_of(table: Any, steps: list[Call], form: str = "") -> Ranges:
    """A range for each group; or for each row, all of its group or the part up to that row."""
    probe = probe_of(table, steps, np.arange(len(table), dtype=float))
    if steps[-1].name == "resample" and not form:  # its `transform` puts the rows in another order
        return _listed_groups(probe)
    leaders = probed(probe.transform("min"))  # the first row of each row's group
    order = np.argsort(leaders, stable=True)[: np.count_nonzero(leaders == leaders)]

    def ranges_of(firsts: Any) -> Ranges:
        ordered = leaders[order]
        return Ranges(order, ordered.searchsorted(firsts), ordered.searchsorted(firsts, "right"))

    groups, running = ranges_of(probed(probe.min())), np.concatenate([[0], np.cumsum(order)])
    if not np.array_equal(running[groups.end] - running[groups.start], probed(probe.sum())):
        raise NoRule("rows that are not sorted")
    groups = ranges_of(leaders) if form else groups
    if form == "running":
        groups.end[order] = np.arange(len(order)) + 1
    return groups


def _listed_groups(probe: Any) -> Ranges:
    """The same, for any grouping. Unless each group is a run of rows, it takes a call for each."""
    first, last, count = (probed(f()) for f in (probe.min, probe.max, probe.count))
    first, end = np.nan_to_num(first).astype(int), np.nan_to_num(last + 1).astype(int)
    if np.array_equal(end - first, count):
        return Ranges(np.arange(end.max(initial=0)), first, end)
    members: list[Any] = []

    def note(rows: Any) -> int:
        members.append(rows.to_numpy(int))
        return len(members) - 1

    numbers = probed(probe.agg(note))
    order = [members[int(number)] for number in numbers[count > 0]]
    end = np.cumsum(count).astype(int)
    return Ranges(np.concatenate(order), end - count.astype(int), end)


def present_in(x: Any, is_window: bool) -> Any:
    """To a window, an infinite number is missing too."""
    if x.dtype.kind not in "fc":
        return np.ones(x.shape, bool)
    return guard_where(np.isfinite(x) if is_window else ~np.isnan(x))


def windows_of(table: Any, steps: list[Call]) -> Ranges:
    *outer, last = steps
    if last.get("win_type") is not None:
        raise NoRule("a win_type")
    order = groups_of(table, outer).order if outer else np.arange(len(table))
    ranks = np.zeros(len(table))
    ranks[order] = np.arange(len(order))
    probe = probe_of(table, [*outer, last.with_options(min_periods=1)], ranks)
    first, final = probed(probe.min()), probed(probe.max())
    return Ranges(order, np.nan_to_num(first).astype(int), np.nan_to_num(final + 1).astype(int))
