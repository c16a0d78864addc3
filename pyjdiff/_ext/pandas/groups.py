"""What `groupby`, `resample`, `rolling`, `expanding` and `ewm` give for a traced table.

Such an object keeps the calls that made it. They are made again on other tables: on the true
numbers for the result, on codes for a move, and on row numbers to learn its groups or windows.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._ext.pandas import elementwise, moves, ranges, reductions, smoothing
from pyjdiff._ext.pandas.arguments import Call, method_call
from pyjdiff._ext.pandas.membership import groups_of, present_in, replay, windows_of
from pyjdiff._ext.pandas.ranges import Ranges
from pyjdiff._ext.pandas.tables import (
    column,
    columns_of,
    copied,
    filled,
    frozen,
    is_table,
    numbers_in,
    positions_named,
    series_at,
    twin,
    width,
    without,
)
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.labels import is_traced_table
from pyjdiff._trace.tracer import is_live, peek

WINDOWS = ("rolling", "expanding", "ewm")
GROUPINGS = ("groupby", "resample", *WINDOWS)
CALLBACKS = ("apply", "agg", "aggregate", "transform", "filter")

_MOVES = frozenset("shift head tail take get_group asfreq nearest __iter__".split())
_BY_GAPS = frozenset("first last ffill bfill".split())
_BY_ORDER = frozenset("idxmax idxmin rank nunique".split())
_OF_LABELS = frozenset(
    "size ngroup cumcount ngroups groups indices ndim window min_periods __len__".split()
)


def start(call: Call, steps: tuple[Call, ...] = (), source: Any = None) -> Any:
    """`call` is one of the `GROUPINGS`, after the earlier `steps`."""
    rates = [name for name in smoothing.SHARES if is_live(call.get(name))]
    if rates and not steps:
        return smoothing.TracedDecay(call, rates[0])
    call = call.with_frozen_options()
    table, keys = call.table, _keys_of(call)
    snapshot = without(table, positions_named(table, keys), f"A key of {call.what}")
    if not is_traced_table(snapshot):
        return call.on(snapshot).run()
    step = call.on(None) if not steps else replace(call, f=_method(call.name)).on(None)
    return Grouped(copied(snapshot), (*steps, step), source if steps else _Source(table))


def _keys_of(call: Call) -> list[Any]:
    by = call.get("by")
    keys = [*(by if type(by) is list else [by]), call.get("on"), call.get("times")]
    return [key.key if isinstance(key, pd.Grouper) else key for key in keys]


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


class _Source:
    """The user's own table, which pandas would go on reading."""

    def __init__(self, table: Any) -> None:
        self.table, self._columns, self._axes = table, columns_of(table), table.axes

    def is_changed(self) -> bool:
        is_relabelled = any(a is not b for a, b in zip(self._axes, self.table.axes))
        return is_relabelled or columns_of(self.table) is not self._columns


class Grouped:
    def __init__(self, table: Any, steps: tuple[Call, ...], source: _Source | None) -> None:
        self._table, self._steps, self._source = table, steps, source
        self._real = replay(steps, twin(table))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __repr__(self) -> str:
        return repr(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __iter__(self) -> Iterator[Any]:
        return _call_method(self, "__iter__")

    def __getitem__(self, key: Any) -> Any:
        key, table = frozen(key, "A label"), self._latest_table()
        steps = (*self._steps, method_call(self._real, "__getitem__", key).on(None))
        if table.ndim == 2:
            chosen = positions_named(table, key if pd.api.types.is_hashable(key) else list(key))
            others = [j for j in columns_of(table) if j not in chosen]
            table = table.iloc[:, np.delete(np.arange(width(table)), others)] if others else table
        return Grouped(table, steps, None) if is_traced_table(table) else replay(steps, table)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(type(self._real), name) and name not in vars(self._real):
            table = self._latest_table()
            return (
                self[name] if name in getattr(table, "columns", ()) else getattr(self._real, name)
            )
        if callable(getattr(type(self._real), name, None)):
            return functools.partial(_call_method, self, name)
        if name == "nth":
            return _Nth(self)
        if name not in _OF_LABELS:
            frozen(self._table, f"{type(self._real).__name__}.{name}")
        return getattr(self._real, name)

    def _latest_table(self) -> Any:
        """A column that is chosen now is the one that the table has now. Its keys are the old."""
        if self._source is None or not self._source.is_changed():
            return self._table
        table, keys = self._source.table, [key for s in self._steps for key in _keys_of(s)]
        labels = [k for k in keys if pd.api.types.is_hashable(k) and k in self._table.axes[-1]]
        old, new = twin(self._table), twin(table)
        if table.ndim == 1 or not old.index.equals(new.index):
            _refuse_changed()
        if not all(label in new.columns and old[label].equals(new[label]) for label in labels):
            _refuse_changed()
        return copied(without(table, positions_named(table, labels), "A key"))


def _refuse_changed() -> None:
    refuse_function("Using the groups or the windows of a table that has changed since")


class _Nth:
    def __init__(self, grouped: Grouped) -> None:
        self._grouped = grouped

    def __call__(self, n: Any, dropna: Any = None) -> Any:
        return self._choose(lambda nth: nth(frozen(n, "nth"), dropna))

    def __getitem__(self, n: Any) -> Any:
        return self._choose(lambda nth: nth[frozen(n, "nth")])

    def _choose(self, choose: Callable[[Any], Any]) -> Any:
        steps, table = self._grouped._steps, self._grouped._table
        call = Call("nth", lambda x: choose(replay(steps, x).nth), ["self"], (table,), {})
        return call.by(moves.move_by_gaps)


def _call_of(grouped: Grouped, name: str, /, *args: Any, **kwargs: Any) -> Call:
    """A call of the method `name`, as a function of the table."""
    call, steps = method_call(grouped._real, name, *args, **kwargs), grouped._steps

    def f(table: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call.f(replay(steps, table), *args, **kwargs)

    return replace(call, f=f).on(grouped._table)


def _call_method(grouped: Grouped, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call_of(grouped, name, *args, **kwargs).by(functools.partial(_method_of, grouped))


def _method_of(grouped: Grouped, call: Call) -> Any:
    name, kind = call.name, _kind_of(grouped)
    if not is_traced_table(call.table):  # the trace has ended
        return call.run()
    if grouped._source is not None and grouped._source.is_changed():
        _refuse_changed()
    if name in GROUPINGS:
        return start(call, grouped._steps, grouped._source)
    if name == "pipe":
        return moves.pipe(call.on(grouped))
    if name in CALLBACKS:
        return _apply(grouped, call)
    if name in _OF_LABELS:
        return call.with_frozen_options().run()
    if name == "count":
        return reductions.by_gaps(call)
    if kind == "ewm" and name in ("mean", "var", "std"):
        return _by_label(
            call.with_frozen_options(),
            functools.partial(smoothing.weighted, _groupings(grouped), call),
        )
    if kind != "ewm" and name in ranges.REDUCTIONS:
        return _reduce(grouped, call, name, _ranges_of(grouped, call))
    if kind in WINDOWS and name != "__iter__":
        return call.without_rule()
    if name == "interpolate" and len(_groupings(grouped)) == 1:
        spread = grouped.asfreq()
        if not call.table.index.isin(spread.index).all():
            raise NoRule("rows between the new labels")
        call.run()
        return spread.interpolate(*call.args[1:], **call.kwargs)
    if name in reductions.RUNNING:
        return _reduce(grouped, call, name[3:], _ranges_of(grouped, call, "running"))
    if name in ("diff", "pct_change"):
        return elementwise.change(call, grouped.shift)
    if name in _MOVES or name in _BY_GAPS:
        return moves.move(call) if name in _MOVES else moves.move_by_gaps(call)
    return reductions.by_order(call) if name in _BY_ORDER else call.without_rule()


def _groupings(grouped: Grouped) -> list[Call]:
    return [step for step in grouped._steps if step.name in GROUPINGS]


def _kind_of(grouped: Grouped) -> str:
    return _groupings(grouped)[-1].name


def _ranges_of(grouped: Grouped, call: Call, form: str = "") -> Ranges:
    steps = _groupings(grouped)
    is_window = steps[-1].name in WINDOWS
    return windows_of(call.table, steps) if is_window else groups_of(call.table, steps, form)


def _by_label(call: Call, compute: Callable[[Any], Any]) -> Any:
    """Each column of the result is `compute` of the table's column that has its label."""
    result, table = call.run(), call.table
    if not is_table(result) or (table.ndim == 2 and not table.columns.is_unique):
        call.decline()
    if table.ndim == 1:
        sources = {width(result) - 1: 0}
    else:
        labels = enumerate([result.name] if result.ndim == 1 else result.columns)
        sources = {i: j for i, label in labels for j in positions_named(table, [label])}
        if result.ndim == 1 and not sources:  # it need not have its column's name
            sources[0] = next(iter(columns_of(table)))
        if set(sources.values()) != set(columns_of(table)):
            call.decline()
    return _fill(call, result, {i: (j, compute) for i, j in sources.items()})


def _fill(call: Call, result: Any, sources: dict[int, tuple[int, Callable[[Any], Any]]]) -> Any:
    found = {}
    for i, (j, compute) in sources.items():
        with np.errstate(all="ignore"):
            values = compute(column(call.table, j))
        if values is None:
            continue
        if values.shape != (len(result),):
            call.decline()
        # Too few rows, or a gap that is not skipped: that depends only on where the gaps are.
        is_void = np.isnan(numbers_in(series_at(result, i))) & ~np.isnan(peek(values))
        found[i] = np.where(is_void, np.nan, values) if is_void.any() else values
    return filled(result, found, call.what, call.table)


def _reducer(grouped: Grouped, name: str, spans: Ranges, options: Any) -> Callable[[Any], Any]:
    def compute(x: Any) -> Any:
        kept = spans.among(present_in(x, _kind_of(grouped) in WINDOWS))
        if not np.any(kept.end > kept.start):
            return None
        return ranges.reduce(name, x, kept, options)

    return compute


def _reduce(grouped: Grouped, call: Call, name: str, spans: Ranges) -> Any:
    call = call.with_frozen_options()
    if np.ndim(call.get("q")):
        call.decline()
    return _by_label(call, _reducer(grouped, name, spans, call.options))


def _apply(grouped: Grouped, call: Call) -> Any:
    """`agg`, `transform` and their kin. Reductions by name are made for all groups at once."""
    f, kind = call.get("func", call.get("arg")), _kind_of(grouped)
    rest = {name: x for name, x in call.kwargs.items() if name not in ("func", "arg")}
    if isinstance(f, str) and call.name != "filter":
        if call.name != "transform" or f in (*reductions.RUNNING, *_MOVES, "diff", "pct_change"):
            return getattr(grouped, f)(*call.args[2:], **rest)
        if f in ranges.REDUCTIONS and len(call.args) <= 2:
            return _reduce(grouped, call, f, _ranges_of(grouped, call, "spread"))
        if f in _BY_GAPS:
            return moves.move_by_gaps(call)
        if f in ("size", "count", "cumcount", "ngroup", *_BY_ORDER):
            return (reductions.by_order if f in _BY_ORDER else reductions.by_gaps)(call)
    may_name = call.name.startswith("agg") and kind != "ewm" and (f is None or not rest)
    if may_name and (pairs := _named_reductions(grouped, f or rest, f is None)) is not None:
        return _aggregate(grouped, call, pairs)
    if kind in WINDOWS:
        if call.name != "apply":
            call.decline()
        return moves.call_back(call, lambda x: ~np.isfinite(x))
    return moves.call_back(call)


def _named_reductions(grouped: Grouped, spec: Any, is_named: bool) -> list[tuple[Any, str]] | None:
    """For each column that `agg` makes, its source's position if that is traced, and a name."""
    table, chosen = grouped._table, [s.args[1] for s in grouped._steps if s.name == "__getitem__"]
    pairs: list[tuple[Any, Any]]
    if table.ndim == 2 and not (table.columns.is_unique and table.columns.nlevels == 1):
        return None
    if table.ndim == 1 or (chosen and pd.api.types.is_hashable(chosen[-1])):
        names = spec.values() if is_named else spec if type(spec) is list else [None]
        pairs = [(next(iter(columns_of(table))), name) for name in names]
    else:
        if is_named:
            named = [(x.column, x.aggfunc) if type(x) is pd.NamedAgg else x for x in spec.values()]
        elif type(spec) is dict:
            named = [(k, f) for k, fs in spec.items() for f in (fs if type(fs) is list else [fs])]
        elif type(spec) is list:
            labels = grouped._real.count().columns
            named = [(label, name) for label in labels for name in spec]
        else:
            return None
        if not all(type(pair) is tuple and len(pair) == 2 for pair in named):
            return None
        pairs = [(next(iter(positions_named(table, [label])), None), f) for label, f in named]
    known = (*ranges.REDUCTIONS, "count", "size")
    is_simple = all(type(f) is str and (j is None or f in known) for j, f in pairs)
    return pairs if is_simple else None


def _aggregate(grouped: Grouped, call: Call, pairs: list[tuple[Any, str]]) -> Any:
    result, spans, sources = call.run(), _ranges_of(grouped, call), {}
    if _kind_of(grouped) in WINDOWS and width(result) != len(pairs):  # it has the column `on` too
        call.decline()
    for i, (j, name) in zip(range(width(result) - 1, -1, -1), reversed(pairs)):
        if j is not None and name in ranges.REDUCTIONS:
            sources[i] = j, _reducer(grouped, name, spans, {})
        elif j is not None:
            present_in(column(call.table, j), is_window=False)
    return _fill(call, result, sources)
