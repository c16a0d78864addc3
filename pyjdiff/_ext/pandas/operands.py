"""What the hooks and the transforms are given in place of a table."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._base.memory import POISON
from pyjdiff._ext.pandas import elementwise, writes
from pyjdiff._ext.pandas.classes import Indexer
from pyjdiff._ext.pandas.codes import among_objects, with_columns
from pyjdiff._ext.pandas.tables import (
    TABLES,
    attach,
    column,
    columns_of,
    filled,
    is_table,
    series_at,
    split,
    table_of,
    tracers_of,
    twin,
)
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.labels import Floats, Rebuild, digest, is_traced_table
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, is_live, lift, peek


class Operand:
    """Takes the place of the left operand of an operator that has a table and a tracer."""

    def __init__(self, left: Any) -> None:
        self.left = left

    def __matmul__(self, right: Any) -> Any:
        return elementwise.product(self.left, right)

    def __divmod__(self, right: Any) -> Any:
        return tuple(elementwise.operate(name, self.left, right) for name in ("floordiv", "mod"))


def _operator(apply: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda self, right: apply(name, self.left, right)


for _name in (*elementwise.ARITHMETIC, *elementwise.LOGIC, *elementwise.COMPARISONS):
    setattr(Operand, f"__{_name}__", _operator(elementwise.operate, _name))
    if _name not in elementwise.COMPARISONS:
        setattr(Operand, f"__i{_name}__", _operator(elementwise.update, _name))


def _of_index(name: str) -> Callable[[Any, Any], Any]:
    """An Index cannot be traced, so one of numbers takes part as an array."""

    def method(index: Any, other: Any) -> Any:
        if type(other := lift(other)) is Tracer and index.dtype.kind in "biuf":
            return elementwise.operator_named(name)(index.to_numpy(), other)
        return getattr(index, f"__{name}__")(other)

    return method


INDEX_OPERATORS = {
    f"__{name}__": _of_index(name) for name in (*elementwise.ARITHMETIC, *elementwise.COMPARISONS)
}


def operand(value: Any) -> Any:
    table = table_of(value)
    return table if table is not value and is_table(table) else Operand(table)


def accessed(container: Any, *operands: Any) -> Any:
    """For an item or an attribute of a table, of its `loc` or the like."""
    table, name = container, None
    if not is_table(container):
        if not type(container).__name__.endswith("Indexer") or not hasattr(container, "obj"):
            return None
        table, name = container.obj, container.name
        if getattr(container, "axis", None) is not None:
            return None
    if not operands:  # for a loop over it
        return Indexer(table, name) if type(container) is pd.Series else None
    is_needed = is_traced_table(table) or tracers_of(operands) or any(map(_calls, operands[:1]))
    is_users = type(table).__setitem__.__module__.partition(".")[0] not in ("pandas", "pyjdiff")
    return Indexer(table, name) if is_needed and not is_users else None


def _calls(key: Any) -> bool:
    return any(map(callable, key if type(key) is tuple else [key]))


def with_values(like: Any, values: Any) -> Any:
    """A table with the labels of `like`, for an array that is traced or not."""
    labels = {"name": like.name} if like.ndim == 1 else {"columns": like.columns}
    table = like.__class__(np.array(peek(values)), index=like.index, **labels)
    return filled(table, split(table, values), "A table", ()) if is_live(values) else table


def taken_apart(value: Any) -> tuple[Any, Rebuild]:
    table = table_of(value)
    if CURRENT.tape is not None and CURRENT.tape.journal is not None:
        CURRENT.tape.journal.expose(table)
    columns, template = columns_of(table), twin(table).copy()
    dtypes = {j: x.dtype for j, x in columns.items()}
    if np.dtype(np.int64) in dtypes.values() and len(set(dtypes.values())) > 1:
        for x in columns.values():
            if x.dtype == np.int64 and not np.all(abs(x) < 2**53):  # which floats would round
                refuse_function("Returning a table with both traced floats and such large integers")
    numbers = np.stack(list(columns.values())) if columns else np.empty(0)
    return numbers, functools.partial(_rebuilt, template, dtypes)


def floats_of(table: Any) -> Floats | None:
    every = [table.dtype] if table.ndim == 1 else list(table.dtypes)
    dtypes = {j: x for j, x in enumerate(every) if isinstance(x, np.dtype) and x in POISON}
    if not dtypes or not len(table) or table.__class__ not in TABLES:
        return None
    if not all(name.startswith("_") for name in vars(table)):  # a copy would lack these
        return None
    others = [j for j in range(len(every)) if j not in dtypes]

    def rest() -> Any:
        plain = twin(table)
        kept = plain.iloc[:, others] if plain.ndim == 2 else plain.to_frame().iloc[:, :0]
        labels = digest(plain.columns) if plain.ndim == 2 else (type(plain.name), plain.name)
        return digest(kept), labels, tuple(dtypes.items())

    def stand_in(numbers: Any) -> Any:
        return writes.for_argument(rebuild(numbers))

    rebuild = functools.partial(_rebuilt, twin(table), dtypes)
    return Floats(np.stack([column(table, j) for j in dtypes]), not others, rebuild, stand_in, rest)


def _rebuilt(template: Any, dtypes: dict[int, Any], numbers: Any) -> Any:
    columns = {}
    for row, (j, dtype) in zip(numbers, dtypes.items()):
        columns[j] = (row if dtype.kind == "c" else row.real).astype(dtype)
    arrays = {j: _cells(series_at(template, j), np.array(peek(x))) for j, x in columns.items()}
    return attach(with_columns(template.copy(), arrays) if arrays else template.copy(), columns)


def _cells(series: Any, numbers: Any) -> Any:
    if series.dtype == object:
        return among_objects(series, numbers)
    return numbers if isinstance(series.dtype, np.dtype) else pd.array(numbers, series.dtype)
