"""Arithmetic on tables: pandas aligns the operands, and NumPy's handlers do each column."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._base.errors import name_of
from pyjdiff._capture import operands as hooks
from pyjdiff._ext.pandas.arguments import Call, is_across, method_call
from pyjdiff._ext.pandas.moves import move
from pyjdiff._ext.pandas.tables import (
    OBJECT,
    THIS_FORM,
    Columns,
    column,
    columns_of,
    filled,
    frozen,
    guard_gaps,
    guard_where,
    is_table,
    matrix,
    series_at,
    split,
    table_of,
    tracers_of,
    twin,
    width,
)
from pyjdiff._ext.pandas.writes import commit
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.tracer import Tracer

Function = Callable[..., Any]

ARITHMETIC = "add sub mul truediv floordiv mod pow".split()
LOGIC = "and or xor".split()
COMPARISONS = "lt le eq ne gt ge".split()
#: The methods that are operators with options, and the name of each one's operator.
FLEXIBLE = {name: name for name in (*ARITHMETIC, *COMPARISONS)}
FLEXIBLE |= {"div": "truediv", "divide": "truediv", "multiply": "mul", "subtract": "sub"}
FLEXIBLE |= {f"r{name}": FLEXIBLE[name] for name in (*ARITHMETIC, "div")}


_NUMBERS = (np.ndarray, np.number, np.bool_, int, float, complex)


def operator_named(name: str) -> Function:
    return getattr(operator, f"__{name}__")


def _axes_of(x: Any, result: Any, by_rows: bool) -> list[Any]:
    """Those of `result` with which the table `x` is aligned."""
    return result.axes if x.ndim == result.ndim else [result.axes[0 if by_rows else 1]]


def _conformed(x: Any, result: Any, by_rows: bool) -> Any:
    """The table `x`, with the labels of `result`."""
    for axis, labels in enumerate(_axes_of(x, result, by_rows)):
        if not x.axes[axis].equals(labels):
            x = move(method_call(x, "reindex", **{("index", "columns")[axis]: labels}))
    return x


def _by_column(x: Any, result: Any, by_rows: bool) -> Callable[[int], tuple[bool, Function]]:
    """For each column of `result`: whether its operand from `x` is traced, and what gives that."""
    if is_table(x):
        x = _conformed(x, result, by_rows)
        if x.ndim == result.ndim:
            return lambda j: (j in columns_of(x), lambda: column(x, j))
        x = column(x, 0)
    elif isinstance(x, (list, tuple, range, pd.Index, pd.api.extensions.ExtensionArray)):
        x = as_array(lift_all(x))
    is_traced, rank = type(x) is Tracer, np.ndim(x)
    if rank == 0 or result.ndim == 1 or (rank == 1 and by_rows):
        return lambda j: (is_traced, lambda: x)
    return lambda j: (is_traced, lambda: x[..., j % x.shape[-1]][()])


def by_columns(
    what: str, result: Any, f: Function, given: Sequence[Any], by_rows: bool = False
) -> Any:
    """pandas' own `result`, traced as `f` of the operands that are `given`.

    With `by_rows`, a vector goes down the rows of a frame, and not across.
    """
    if not is_table(result):
        raise NoRule(THIS_FORM)
    sources = [_by_column(table_of(x), result, by_rows) for x in given]
    found: Columns = {}
    with np.errstate(all="ignore"):
        for j in range(width(result)):
            parts = [source(j) for source in sources]
            if any(is_traced for is_traced, _ in parts):
                values = f(*[get() for _, get in parts])
                is_full = np.shape(values) == (len(result),)
                found[j] = values if is_full else np.broadcast_to(values, len(result))
    return filled(result, found, what, given)


def _aligned(left: Any, right: Any, by_rows: bool = False, level: Any = None) -> tuple[Any, Any]:
    """As for an operator, which also pairs repeated labels and spreads over levels."""
    left, right = table_of(left), table_of(right)
    if not (is_table(left) and is_table(right)):
        return left, right
    if left.ndim < right.ndim:
        return _aligned(right, left, by_rows, level)[::-1]
    if all(a.equals(b) for a, b in zip(right.axes, _axes_of(right, left, by_rows))):
        return left, right
    axis = None if left.ndim == right.ndim else int(not by_rows)
    return move(method_call(left, "align", right, axis=axis, level=level))


def _on_arrays(f: Function) -> Function:
    """An operator, with the meaning that pandas gives it."""

    def on_arrays(*given: Any) -> Any:
        if not all(isinstance(x, _NUMBERS) for x in given):
            raise NoRule("an operand that is not a number")
        is_whole = all(np.result_type(x).kind in "biu" for x in given)
        is_division = is_whole and f in (operator.floordiv, operator.mod)
        if is_division and guard_where(np.any(np.equal(given[1], 0))):  # pandas then gives floats
            return f(given[0] * 1.0, given[1])
        return f(*given)

    return on_arrays


def operate(name: str, *given: Any) -> Any:
    """One of Python's operators."""
    return Call(f"operator.{name}", operator_named(name), [], given, {}).by(_operate)


def _operate(call: Call) -> Any:
    result, given = call.run(), call.args
    if call.name in ("eq", "ne") and any(x is None or type(x) is str for x in given):
        return result  # no number equals those
    given = _aligned(*given) if len(given) == 2 else given
    if call.name in LOGIC and not all(np.result_type(x).kind == "b" for x in _numbers_of(given)):
        call.decline()  # gaps count as False
    return by_columns(call.what, result, _on_arrays(call.f), given)


def _numbers_of(given: Sequence[Any]) -> list[Any]:
    tables = [np.asarray(twin(x)).dtype for x in given if is_table(x)]
    return tables + [as_array(lift_all(x)) for x in given if not is_table(x)]


def update(name: str, left: Any, right: Any) -> Any:
    """`left += right` and its kin."""
    result = operate(name, left := table_of(left), right)
    if not is_table(left):
        if isinstance(left, np.ndarray):  # as is a tracer that stands for one
            values = matrix(result)
            hooks.store((values, left, ...))[1][...] = values
        return result
    if result.ndim != left.ndim:
        refuse_function("Updating a Series with a DataFrame")
    call = method_call(left, f"__i{name}__", right)
    return commit(call, columns_of(_conformed(result, left, False)))


def flexible(call: Call) -> Any:
    """`add` and its kin."""
    call = call.with_frozen_options("other", "fill_value")
    result, f = call.run(), _on_arrays(operator_named(FLEXIBLE[call.name]))
    by_rows = call.get("axis") in (0, "index", "rows")
    pair = _aligned(call.table, call.get("other"), by_rows, call.get("level"))
    pair = pair[::-1] if call.name.startswith("r") else pair
    if call.get("fill_value") is None:
        return by_columns(call.what, result, f, pair, by_rows)

    def filling(a: Any, b: Any, fill: Any) -> Any:
        first, second = np.isnan(a), np.isnan(b)
        return f(np.where(first & ~second, fill, a), np.where(second & ~first, fill, b))

    return by_columns(call.what, result, filling, (*pair, call.get("fill_value")), by_rows)


def ufunc(f: np.ufunc, *given: Any, **options: Any) -> Any:
    return Call(name_of(f), f, [], given, frozen(options, f.__name__)).by(_ufunc)


def _ufunc(call: Call) -> Any:
    result, given = call.run(), call.args
    given = _aligned(*given) if len(given) == 2 else given
    return by_columns(call.what, result, functools.partial(call.f, **call.kwargs), given)


def of_each(f: Function, *parameters: str) -> Callable[[Call], Any]:
    """For a method that is `f` of each column, and of the arguments for those `parameters`."""

    def method(call: Call) -> Any:
        call = call.with_frozen_options(*parameters)
        given = [call.table, *map(call.get, parameters)]
        return by_columns(call.what, call.run(), f, given, call.get("axis") in (0, "index"))

    return method


def _is_missing(x: Any) -> Any:
    return x != x


def _clipped(x: Any, lower: Any, upper: Any) -> Any:
    """To pandas, a missing bound is no bound."""
    clipped = x
    if lower is not None:
        clipped = np.where(np.isnan(lower), clipped, np.maximum(clipped, lower))
    if upper is not None:
        clipped = np.where(np.isnan(upper), clipped, np.minimum(clipped, upper))
    are_numbers = all(bound is not None and not np.ndim(bound) for bound in (lower, upper))
    if are_numbers and guard_where(np.greater(lower, upper)):  # pandas then swaps them
        return _clipped(x, upper, lower)
    return clipped


is_missing, is_present = of_each(_is_missing), of_each(lambda x: x == x)
clip = of_each(_clipped, "lower", "upper")


def between(call: Call) -> Any:
    inclusive = call.get("inclusive", "both")
    above = operator.ge if inclusive in ("both", "left") else operator.gt
    below = operator.le if inclusive in ("both", "right") else operator.lt
    return of_each(lambda x, low, high: above(x, low) & below(x, high), "left", "right")(call)


def rounded(call: Call) -> Any:
    call = call.with_frozen_options()
    digits = call.get("decimals", 0)
    if not pd.api.types.is_integer(digits):
        call.decline()
    return by_columns(call.what, call.run(), lambda x: np.round(x, digits), [call.table])


def converted(call: Call) -> Any:
    """`astype` and its kin."""
    call = call.with_frozen_options()
    result, found = call.run(), {}
    for j, x in columns_of(call.table).items():
        dtype, old = series_at(result, j).dtype, series_at(call.table, j).dtype
        if dtype == old or (dtype == OBJECT and x.dtype.kind in "fc"):
            found[j] = x
        elif isinstance(dtype, np.dtype) and dtype.kind in "biufc":
            if dtype.kind in "iu" and x.dtype.kind == "f":  # for the others, pandas raises
                guard_where(np.all(np.isfinite(x)))
            with np.errstate(all="ignore"):
                found[j] = column(call.table, j).astype(dtype)
        elif dtype.kind == "f":
            found[j] = x
        else:
            frozen(x, f"{call.what} to {dtype}")
    return filled(result, found, call.what, call.table)


def chosen(call: Call) -> Any:
    """`where` and `mask`. A traced condition stays one, unless it has to be aligned."""
    condition, table = table_of(call.get("cond")), call.table
    is_alike = np.shape(twin(condition)) == table.shape and bool(tracers_of(condition))
    if is_alike and is_table(condition):
        is_alike = all(a.equals(b) for a, b in zip(condition.axes, table.axes))
    dtypes = [table.dtype] if table.ndim == 1 else table.dtypes
    is_float = all(isinstance(dtype, np.dtype) and dtype.kind in "fc" for dtype in dtypes)
    other = table_of(call.get("other"))
    other = np.nan if other is None or other is pd.NA else other
    is_number = is_table(other) or isinstance(other, _NUMBERS)
    if not (is_alike and is_float and is_number) or call.get("level") is not None:
        return move(call)
    call = call.with_frozen_options("cond", "other")
    given = (table, other) if call.name == "where" else (other, table)
    by_rows = call.get("axis") in (0, "index")
    return by_columns(call.what, call.run(), np.where, (condition, *given), by_rows)


def product(left: Any, right: Any) -> Any:
    """`@` and `dot`."""
    pair = table_of(left), table_of(right)
    return Call("operator.matmul", operator.matmul, [], pair, {}).by(_product)


def _product(call: Call) -> Any:
    result, (left, right) = call.run(), call.args
    if is_table(left) and is_table(right) and not left.axes[-1].equals(right.index):
        right = move(method_call(right, "reindex", index=left.axes[-1]))
    pair = [matrix(x) if is_table(x) else as_array(lift_all(x)) for x in (left, right)]
    found = dispatch(np.dot, tuple(pair), {})
    return filled(result, split(result, found) if is_table(result) else {0: found}, "@", pair)


def change(call: Call, shifted: Callable[..., Any]) -> Any:
    """`diff` and `pct_change`, given the `shift` of their table or of its groups."""
    call = call.with_frozen_options()
    result = call.run()
    if call.get("freq") is not None or call.get("fill_method") is not None:
        call.decline()
    options = {"axis": 1} if is_across(call.get("axis")) else {}
    pair = shifted(0), shifted(call.get("periods", 1), **options)
    f = operator.sub if call.name == "diff" else lambda now, before: now / before - 1
    return by_columns(call.what, result, f, pair)


def interpolate(call: Call) -> Any:
    """pandas interpolates the position of each row, which says how far it is between two others."""
    call = call.with_frozen_options()
    result, table, found = call.run(), call.table, {}
    is_linear = call.get("method", "linear") in ("linear", "time", "index", "values", "nearest")
    if not is_linear or is_across(call.get("axis")) or "fill_value" in call.options:
        call.decline()
    is_by_label = call.get("method", "linear") != "linear"
    for j in columns_of(table):
        x = column(table, j)
        known = np.flatnonzero(~(gaps := guard_gaps(x)))
        if not gaps.any() or not known.size:
            found[j] = x
            continue
        known = known[table.index[known].argsort()] if is_by_label else known
        ranks = np.full(len(table), np.nan)
        ranks[known] = np.arange(known.size)
        at = call.on(pd.Series(ranks, table.index)).run().to_numpy()
        low, high = (f(np.nan_to_num(at)).astype(int) for f in (np.floor, np.ceil))
        with np.errstate(all="ignore"):
            mixed = x[known[low]] * (1 - (at - low)) + x[known[high]] * (at - low)
        found[j] = np.where(gaps, mixed, x)
    return filled(result, found, call.what, table)
