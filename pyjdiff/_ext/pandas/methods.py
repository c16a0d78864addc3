"""What each method of a Series or a DataFrame does with traced numbers."""

import functools
import operator
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._base.source import is_our_file
from pyjdiff._capture.callees import intercept
from pyjdiff._ext.pandas import elementwise, groups, moves, reductions, writes
from pyjdiff._ext.pandas.arguments import Call, method_call
from pyjdiff._ext.pandas.moves import move
from pyjdiff._ext.pandas.tables import (
    attach,
    columns_of,
    copied,
    frozen,
    is_table,
    positions_named,
    run,
    tracers_of,
    twin,
)
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import value_for_text

Method = Callable[[Call], Any]

#: These say nothing of the numbers.
DESCRIPTIONS = frozenset(
    """
    index columns name names axes shape ndim size empty dtype dtypes attrs flags nbytes keys
    memory_usage __len__ __contains__ __bool__
    """.split()
)
INDEXERS = ("loc", "iloc", "at", "iat")


def call_method(table: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return perform(method_call(table, name, *args, **kwargs))


def perform(call: Call) -> Any:
    method, table = METHODS.get(call.name, Call.without_rule), call.table
    if not call.get("inplace"):
        return call.by(method)
    if call.name in ("query", "eval"):
        refuse_function(f"{call.what} with inplace")
    call = call.mapped(lambda key, x: _called(x, table) if key in ("cond", "other") else x)
    return writes.commit(call, columns_of(call.without_option("inplace").by(method)))


def _called(value: Any, table: Any) -> Any:
    """pandas takes a function of the table in place of many an argument."""
    if type(value) is tuple:
        return tuple(_called(part, table) for part in value)
    if hasattr(type(value), "_eval_expression"):  # of pd.col
        return value._eval_expression(table)
    return intercept(value)(table) if callable(value) and not is_table(value) else value


def get_item(table: Any, indexer: str | None, key: Any) -> Any:
    """`table[key]`, or the same through `loc` or another `indexer`."""
    key = _called(key, table)
    is_label = indexer is None and table.ndim == 2 and type(key) is str
    if is_label and table.columns.nlevels == 1 and table.columns.is_unique and key in table:
        series = run(operator.getitem, table, key)
        if series.ndim == 1:
            return attach(series, {0: columns_of(table).get(table.columns.get_loc(key))})
    return _access(table, indexer, "__getitem__", key).by(move)


def set_item(table: Any, indexer: str | None, key: Any, value: Any) -> None:
    writes.assign(_access(table, indexer, "__setitem__", _called(key, table), value))


def _access(table: Any, indexer: str | None, special: str, *operands: Any) -> Call:
    def f(owner: Any, *operands: Any) -> Any:
        return getattr(getattr(owner, indexer) if indexer else owner, special)(*operands)

    what = f"{table.__class__.__name__}.{indexer or special}"
    return Call(what, f, ["self", "key", "value"], (table, *operands), {})


def _assign(call: Call) -> Any:
    table = copied(call.table)
    for label, value in call.kwargs.items():
        value = _called(value, table) if callable(value) else value
        if tracers_of((table, value)):
            set_item(table, None, label, value)
        else:
            run(operator.setitem, table, label, value)
    return table


def _pop(call: Call) -> Any:
    popped = get_item(call.table, None, call.get("item"))
    writes.assign(call)
    return popped


def _numbers(call: Call) -> Any:
    """`to_numpy` and `values`."""
    call = call.with_frozen_options()
    array = call.run()
    if type(array) is not np.ndarray:
        return call.without_rule()
    if array.dtype.kind not in "biufc" or "na_value" in call.options:
        return moves.move_by_gaps(call)
    return writes.array_of(call.table, array)


def attribute(table: Any, name: str) -> Any:
    """A property that is neither one of the `DESCRIPTIONS` nor an indexer."""
    what = f"{table.__class__.__name__}.{name}"
    call = Call(what, operator.attrgetter(name), ["self"], (table,), {})
    if name not in METHODS:
        call.run()  # an accessor raises AttributeError for other dtypes, which `hasattr` must see
    return call.by(METHODS.get(name, Call.without_rule))


def _iterate(call: Call) -> Any:
    if call.table.ndim == 2 and call.name == "__iter__":
        return call.run()
    if call.table.ndim == 2 and call.name == "items":
        table = call.table
        return (
            (label, get_item(table, "iloc", np.s_[:, j])) for j, label in enumerate(table.columns)
        )
    return writes.watched_rows(call.table, move(call))


def _evaluate(call: Call) -> Any:
    """`eval` and `query`. pandas parses the text, and applies Python's operators to the columns."""
    frame, table, text = sys._getframe(), call.table, call.get("expr")
    while is_our_file(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    if "@" in text and CURRENT.tape is not None and CURRENT.tape.journal is not None:
        CURRENT.tape.journal.give_up(f"names a variable in the text of {call.what}")
    names = {"local_dict": dict(frame.f_locals), "global_dict": frame.f_globals}
    call = replace(call, kwargs=names | call.kwargs)
    columns = {label: column for label, column in table.items() if type(label) is str}
    is_named = any(str(table.columns[j]) in text for j in columns_of(table))
    if call.name == "query":
        rows = call_method(table, "eval", text, **call.kwargs)
        return get_item(table, "loc", rows)
    if "resolvers" in call.kwargs or re.search(r"(?<![=<>!])=(?!=)", text):
        call.decline()
    if not is_named:
        return call.f(twin(table), text, **call.kwargs)
    if "`" in text:
        call.decline()
    levels = {name: table.index.get_level_values(name) for name in table.index.names if name}
    for name, labels in ({"index": table.index} | levels).items():
        columns.setdefault(name, labels.to_series(table.index))
    options = call.kwargs | {"engine": "python", "resolvers": [columns], "level": 1}
    return pd.eval(text, **options)


def _text(call: Call) -> Any:
    for tracer in columns_of(call.table).values():
        value_for_text(tracer)
    return call.with_frozen_options().run()


def _chosen(call: Call) -> Any:
    call = call.mapped(lambda key, x: _called(x, call.table) if key in ("cond", "other") else x)
    return elementwise.chosen(call)


def _apply(call: Call) -> Any:
    """`apply`, `map`, `agg` and `transform`."""
    parameter = "arg" if "arg" in call.options else "func"
    f, table = call.get(parameter), call.table
    if call.name == "map" and not callable(f):  # the table holds keys
        return move(call.on(frozen(table, call.what)), data=(parameter,))
    if call.name == "combine" and table.ndim == 2:  # it also looks for gaps
        call.decline()
    is_bare = len(call.args) + len(call.kwargs) == 2
    if type(f) is np.ufunc and f.nin == f.nout == 1 and is_bare:
        return elementwise.ufunc(f, table)
    if type(f) is str and hasattr(table.__class__, f) and call.options.keys() <= _WITH_NAME:
        options = {"axis": call.get("axis")} if call.get("axis") else {}
        if not callable(found := getattr(table, f)):
            return found
        call.run()
        return found(**options)
    return moves.call_back(call, np.isnan if call.get("na_action") else None)


_WITH_NAME = {"self", "func", "axis"}


def pivot_table(call: Call) -> Any:
    table = call.parameters[0]
    for name in ("index", "columns"):
        call = moves.with_plain_keys(call, table, frozen(call.get(name), call.what))
    return moves.call_back(call.with_options(aggfunc=call.get("aggfunc", "mean")), np.isnan)


def _change(call: Call) -> Any:
    return elementwise.change(call, functools.partial(call_method, call.table, "shift"))


def _dropna(call: Call) -> Any:
    """Only the gaps of a `subset` count."""
    if (subset := call.get("subset")) is None or call.get("axis") not in (None, 0, "index"):
        return moves.move_by_gaps(call)
    labels = [subset] if isinstance(subset, str) or not np.iterable(subset) else list(subset)
    deciding = [columns_of(call.table)[j] for j in positions_named(call.table, labels)]
    return move(call, lambda x: np.isnan(x) & any(x is other for other in deciding))


def _update(call: Call) -> Any:
    if call.get("filter_func") is not None:
        call.decline()
    return writes.assign(call, np.isnan)


def _operator(name: str, is_reflected: bool = False) -> Method:
    def method(call: Call) -> Any:
        return elementwise.operate(name, *(call.args[::-1] if is_reflected else call.args))

    return method


def _updating(name: str) -> Method:
    return lambda call: elementwise.update(name, *call.args)


def _each(names: str, method: Method) -> dict[str, Method]:
    return dict.fromkeys(names.split(), method)


METHODS: dict[str, Method] = {
    **_each(
        """
        T transpose squeeze head tail take get xs filter truncate first last at_time between_time
        copy __copy__ __deepcopy__ drop droplevel rename rename_axis set_axis set_flags add_prefix
        add_suffix reindex reindex_like reset_index sort_index swaplevel reorder_levels align
        shift asfreq repeat unstack melt to_frame to_period to_timestamp tz_convert tz_localize
        select_dtypes item explode tolist to_list to_dict infer_objects
        """,
        move,
    ),
    **_each("fillna ffill bfill combine_first stack asof", moves.move_by_gaps),
    **_each("sort_values nlargest nsmallest drop_duplicates", moves.choose_rows),
    **_each("insert isetitem __delitem__", writes.assign),
    **_each("apply map agg aggregate transform combine", _apply),
    **_each("__iter__ items iterrows itertuples", _iterate),
    **_each("eval query", _evaluate),
    **_each("to_numpy values", _numbers),
    **_each("__repr__ to_string to_markdown _repr_html_ info", _text),
    **_each("where mask", _chosen),
    **_each("isna isnull", elementwise.is_missing),
    **_each("notna notnull", elementwise.is_present),
    **_each("abs __abs__", elementwise.of_each(abs)),
    **_each("round __round__", elementwise.rounded),
    **_each("diff pct_change", _change),
    **_each("cov corr", reductions.covariance),
    **_each("idxmax idxmin argmax argmin", reductions.locate_extreme),
    **_each("count hasnans first_valid_index last_valid_index", reductions.by_gaps),
    **_each(
        """
        rank argsort nunique duplicated is_unique is_monotonic_increasing is_monotonic_decreasing
        """,
        reductions.by_order,
    ),
    **dict.fromkeys(DESCRIPTIONS, lambda call: call.with_frozen_options().run()),
    **dict.fromkeys(groups.GROUPINGS, groups.start),
    **dict.fromkeys(reductions.REDUCTIONS, reductions.reduce),
    **dict.fromkeys(reductions.RUNNING, reductions.accumulate),
    **dict.fromkeys(elementwise.FLEXIBLE, elementwise.flexible),
    "assign": _assign,
    "astype": elementwise.converted,
    "autocorr": lambda call: call.table.corr(call.table.shift(call.get("lag", 1))),
    "between": elementwise.between,
    "clip": elementwise.clip,
    "describe": reductions.describe,
    "dot": lambda call: elementwise.product(call.table, call.get("other")),
    "dropna": _dropna,
    "interpolate": elementwise.interpolate,
    "join": moves.move_by_keys("on"),
    "merge": moves.merge,
    "pipe": moves.pipe,
    "pivot": moves.move_by_keys("index", "columns"),
    "pivot_table": pivot_table,
    "pop": _pop,
    "replace": moves.replace_values,
    "sample": moves.sample,
    "set_index": moves.move_by_keys("keys"),
    "update": _update,
    "__getitem__": lambda call: get_item(call.table, None, *call.args[1:]),
    "__setitem__": lambda call: set_item(call.table, None, *call.args[1:]),
    "__matmul__": lambda call: elementwise.product(*call.args),
    "__rmatmul__": lambda call: elementwise.product(*call.args[::-1]),
    "__divmod__": lambda call: (_operator("floordiv")(call), _operator("mod")(call)),
    "__rdivmod__": lambda call: (_operator("floordiv", True)(call), _operator("mod", True)(call)),
}
for _name in (*elementwise.COMPARISONS, "neg", "pos", "invert"):
    METHODS[f"__{_name}__"] = _operator(_name)
for _name in (*elementwise.ARITHMETIC, *elementwise.LOGIC):
    METHODS[f"__{_name}__"] = _operator(_name)
    METHODS[f"__r{_name}__"] = _operator(_name, is_reflected=True)
    METHODS[f"__i{_name}__"] = _updating(_name)
