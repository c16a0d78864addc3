"""A Series or a DataFrame, some of whose columns are traced.

It is pandas' own object, and holds the true numbers. Beside them it keeps a tracer for each traced
column, and for as long as it does it has another class (`classes.py`), whose methods are ours. A
Series has the one column 0. In a column of dtype object, the floats are what is traced.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.unhooked import before_using
from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._numpy.plain import RAISED
from pyjdiff._trace.labels import LABELS, is_traced_table
from pyjdiff._trace.refusals import refuse_dtype, refuse_stored_member
from pyjdiff._trace.tape import CURRENT, Node, cast, guard, specialise
from pyjdiff._trace.tracer import Tracer, freeze, is_live, kind_of, lift, node_of, peek, wrap

Function = Callable[..., Any]
#: By position. Nothing writes into these tracers, so tables share them.
Columns = dict[int, Any]

#: As the reason why there is no rule.
THIS_FORM = "these arguments"

OBJECT = np.dtype(object)
TABLES = (pd.Series, pd.DataFrame)
FLOATS = (float, complex, np.inexact)

_COLUMNS = "_traced_columns"
_set_class = vars(object)["__class__"].__set__
_ATOMS = frozenset((float, int, bool, str, type(None), np.float64))

#: Gives the class that an instance of a class has while it is traced.
TRACED_CLASS: list[Callable[[type], type]] = []
#: Told of each traced table whose columns are about to be read.
ON_READING: list[Callable[[Any], None]] = []


def is_table(value: Any) -> bool:
    return issubclass(type(value), TABLES)


def width(table: Any) -> int:
    return 1 if table.ndim == 1 else table.shape[1]


def columns_of(table: Any) -> Columns:
    if not is_traced_table(table):
        return {}
    columns: Columns = vars(table)[_COLUMNS]
    if not is_live(next(iter(columns.values()))):
        refuse_stored_member()
    for check in ON_READING:
        check(table)
    return columns


def twin(table: Any) -> Any:
    """A plain object with the very attributes of `table`, so that a change to one is to both."""
    if not is_traced_table(table):
        return table
    plain = object.__new__(table.__class__)
    object.__setattr__(plain, "__dict__", vars(table))
    return plain


def attach(table: Any, columns: Columns) -> Any:
    """`table`, which holds the values of `columns` already, with those and no others traced."""
    columns = {j: column for j, column in sorted(columns.items()) if type(column) is Tracer}
    if not columns:
        _release(table)
        return table
    vars(table)[_COLUMNS] = columns
    if not is_traced_table(table):
        _set_class(table, TRACED_CLASS[0](type(table)))
        tape = next(iter(columns.values()))._node.tape
        tape.on_close.append(functools.partial(_close, weakref.ref(table)))
    return table


def _release(table: Any) -> None:
    if is_traced_table(table):
        _set_class(table, table.__class__)
        del vars(table)[_COLUMNS]


def _close(reference: Any) -> None:
    """What holds one member of a batch must not pass for the whole, so it goes on refusing."""
    columns = vars(table)[_COLUMNS] if is_traced_table(table := reference()) else {}
    if not any(column._node.is_mapped for column in columns.values()):
        _release(table)


def copied(table: Any) -> Any:
    return attach(twin(table).copy(deep=False), columns_of(table))


def series_at(table: Any, j: int) -> Any:
    """A column, plain."""
    return twin(table) if table.ndim == 1 else twin(table).iloc[:, j]


def each_series(table: Any) -> Iterator[Any]:
    return iter([table]) if table.ndim == 1 else (column for _, column in table.items())


def numbers_in(series: Any) -> Any:
    """The numbers of a plain Series as an array, with NaN for what is missing or is no number."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        return series.to_numpy()
    if dtype.kind in "biuf":  # it is nullable
        is_whole = dtype.kind == "f" or not series.hasnans
        return series.to_numpy(dtype.numpy_dtype if is_whole else float, **_filling(series))
    cells = series.tolist() if dtype == OBJECT else [None] * len(series)
    return np.array([x if isinstance(x, (*FLOATS, int, np.integer)) else np.nan for x in cells])


def _filling(series: Any) -> dict[str, Any]:
    return {"na_value": np.nan} if series.hasnans else {}


def is_numeric(series: Any) -> bool:
    if series.dtype != object:
        return bool(series.dtype.kind in "biufc")
    return all(isinstance(x, (*FLOATS, int, np.integer, np.bool_)) for x in series.tolist())


def column(table: Any, j: int) -> Any:
    """The numbers of a column, traced or not, to compute with."""
    traced = columns_of(table).get(j)
    if traced is not None and traced.dtype == _dtype_at(table, j):
        return traced
    if not is_numeric(series := series_at(table, j)):
        raise NoRule(f"a column of dtype {series.dtype}")
    return numbers_in(series) if traced is None else traced


def _dtype_at(table: Any, j: int) -> Any:
    return twin(table).dtype if table.ndim == 1 else twin(table).dtypes.iloc[j]


def matrix(table: Any, positions: Any = None) -> Any:
    """The numbers of a table, or of the columns at `positions`, as an array of its own."""
    if table.ndim == 1:
        return own(column(table, 0))
    if positions is None and not is_traced_table(table) and table.to_numpy().dtype != object:
        return table.to_numpy()
    chosen = range(width(table)) if positions is None else positions
    return np.stack([column(table, j) for j in chosen], 1)


def own(values: Any) -> Any:
    """What `values` holds now, which no write will change."""
    return wrap(node_of(values), values._kind) if type(values) is Tracer else values


# Arguments


def table_of(value: Any) -> Any:
    """`lift`, which also gives the table for a tracer that a transform has taken in its place."""
    like = LABELS[id(value)][1] if id(value) in LABELS else None
    return like if is_table(like) else lift(value)


def map_traced(f: Function, value: Any) -> Any:
    """An argument, with `f(x)` for each tracer and table in it. Unchanged parts stay themselves."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    value = value.filled() if kind is LazyList else table_of(value)
    kind = type(value)
    if kind is Tracer or is_table(value):
        return f(value)
    if kind is slice:
        return slice(*map_traced(f, (value.start, value.stop, value.step)))
    if issubclass(kind, dict):
        return _with_items(f, value, value.values(), lambda new: dict(zip(value, new)))
    if issubclass(kind, (list, tuple)):
        return _with_items(f, value, value, getattr(kind, "_make", kind))
    if kind is np.ndarray and value.dtype == object:
        return _with_items(f, value, value.ravel().tolist(), lambda new: objects(new, value.shape))
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        return _with_items(f, value, vars(value).values(), functools.partial(_record, value))
    return value


def _with_items(f: Function, holder: Any, items: Any, rebuild: Function) -> Any:
    if _ATOMS.issuperset(map(type, items)):
        return holder
    new = [map_traced(f, item) for item in items]
    return holder if all(a is b for a, b in zip(items, new)) else rebuild(new)


def _record(like: Any, values: list[Any]) -> Any:
    vars(record := copy.copy(like)).update(zip(vars(like), values))
    return record


def objects(items: list[Any], shape: tuple[int, ...]) -> Any:
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array.reshape(shape)


def tracers_of(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(x: Any) -> Any:
        found.extend([x] if type(x) is Tracer else columns_of(x).values())
        return x

    map_traced(note, value)
    return found


def untraced(value: Any) -> Any:
    """What an argument would be without the trace. Nothing is recorded."""
    return map_traced(_untraced, value)


def _untraced(x: Any) -> Any:
    if type(x) is Tracer:
        return copy.copy(peek(x))
    if not columns_of(x):
        before_using(x)
    return twin(x)


def frozen(value: Any, consumer: str) -> Any:
    """`untraced` for an argument whose numbers will be used, and so must carry no gradient."""

    def freeze_one(x: Any) -> Any:
        if type(x) is Tracer:
            return copy.copy(freeze(x, consumer))
        for tracer in columns_of(x).values():
            freeze(tracer, consumer)
        return twin(x).copy(deep=False) if is_traced_table(x) else _untraced(x)

    return map_traced(freeze_one, value)


def with_frozen(value: Any, choose: Callable[[Any], bool], consumer: str) -> Any:
    """An argument in which the tracers that `choose` picks are frozen."""

    def freeze_some(x: Any) -> Any:
        if type(x) is Tracer:
            return frozen(x, consumer) if choose(x) else x
        chosen = [j for j, tracer in columns_of(x).items() if choose(tracer)]
        return without(x, chosen, consumer)

    return map_traced(freeze_some, value)


def without(table: Any, positions: Any, consumer: str | None) -> Any:
    """`table` with plain columns at `positions`. Without a `consumer`, nothing will read those."""
    columns = dict(columns_of(table))
    dropped = [columns.pop(j) for j in positions if j in columns]
    for tracer in dropped if consumer else ():
        freeze(tracer, str(consumer))
    return attach(twin(table).copy(deep=False), columns) if dropped else table


def positions_named(table: Any, labels: Any) -> list[int]:
    """Of the traced columns that a label, or any in a list of keys, names."""
    if table.ndim == 1:
        return []
    keys = [key for key in (labels if type(labels) is list else [labels]) if _is_label(key)]
    named = [table.columns.get_loc(key) for key in keys if key in table.columns]
    found = {int(j) for at in named for j in np.ravel(np.arange(width(table))[at])}
    return [j for j in columns_of(table) if j in found]


def _is_label(key: Any) -> bool:
    return key is not None and pd.api.types.is_hashable(key) and not isinstance(key, slice)


# Decisions that pandas takes from traced numbers


def guard_where(holds: Any) -> Any:
    """The plain values of traced booleans. A replayed program stops if they differ."""
    return np.asarray(guard(operand(holds)))


def guard_gaps(x: Any) -> Any:
    """Where `x` is NaN."""
    return guard_where(np.isnan(x)) if x.dtype.kind in "fc" else np.zeros(x.shape, bool)


def guard_order(x: Any) -> None:
    """Whatever pandas finds by comparing the elements of `x` with each other then holds."""
    guard_gaps(x)
    ordered = x[np.argsort(peek(x), stable=True)]
    specialise(operand(ordered[:-1] < ordered[1:]))
    specialise(operand(ordered[:-1] == ordered[1:]))


# Results


def run(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """pandas' own code, on the true numbers."""
    args, kwargs = untraced(args), untraced(kwargs)
    try:
        result = f(*args, **kwargs)
    except (LookupError, AttributeError):  # these come of labels, and not of traced numbers
        raise
    except Exception:
        if CURRENT.tape is not None:
            CURRENT.tape.unrepeatable = RAISED
        raise
    return result.copy(deep=False) if is_table(result) and _COLUMNS in vars(result) else result


def holding(found: Any, values: Any) -> Any:
    """The tracer `found`, with the dtype and the very values of pandas' own result."""
    node, true = node_of(found), np.array(values)
    if true.dtype not in DTYPES:
        refuse_dtype(true.dtype)
    if node.shape != true.shape or (node.is_differentiated and true.dtype.kind not in "fc"):
        raise NoRule(THIS_FORM)
    node = cast(node, true.dtype)
    return wrap(Node(node.tape, node.id, true, node.regions), kind_of(values))


def checked(found: Any, values: Any, operands: Any) -> Any:
    """`holding` for what we have computed from the `operands`, which must be close to `values`."""
    if type(found) is not Tracer:
        return values
    ours, true = np.asarray(peek(found)), np.asarray(values)
    if ours.shape != true.shape or true.dtype.kind not in "biufc":
        raise NoRule(THIS_FORM)
    if not (found._node.tape.mode.shapes_only or _are_close(ours, true, operands)):
        raise NoRule("these values")
    return holding(found, values)


def _are_close(ours: Any, true: Any, operands: Any) -> bool:
    if np.array_equal(ours, true, equal_nan=True):
        return True
    # Sums cancel, so their errors go by the size of the operands.
    arrays = [true, *[np.asarray(peek(x)) for x in tracers_of(operands)]]
    floats = [array for array in arrays if array.dtype.kind in "fc"]
    if true.dtype.kind not in "fc":
        return False
    scale = max(np.max(abs(array), where=np.isfinite(array), initial=0) for array in floats)
    tolerance = max(np.finfo(array.dtype).eps for array in floats) ** 0.4
    return np.allclose(ours, true, tolerance, tolerance * scale, equal_nan=True)


def filled(expected: Any, found: Columns, what: str, operands: Any) -> Any:
    """pandas' own result, a table or a number, with the tracers that we have `found` for it."""
    if not is_table(expected):
        return checked(found[0], expected, operands)
    columns = {}
    for j, x in found.items():
        if type(x) is Tracer:
            series = series_at(expected, j)
            if not isinstance(series.dtype, np.dtype) and series.dtype.kind != "f":
                raise NoRule(f"a result of dtype {series.dtype}")
            if series.dtype == object and x.dtype.kind not in "fc":
                freeze(x, what)
            else:
                columns[j] = checked(x, numbers_in(series), operands)
    return attach(expected, columns)


def split(expected: Any, values: Any) -> Columns:
    """An array with the shape of `expected`, by columns."""
    if np.ndim(expected) < 2:
        return {0: values}
    return {j: values[:, j] for j in range(width(expected))}
