"""Reductions and running totals of a whole Series or DataFrame."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._ext.pandas.arguments import Call, is_across, method_call
from pyjdiff._ext.pandas.moves import move
from pyjdiff._ext.pandas.tables import (
    column,
    columns_of,
    filled,
    guard_gaps,
    guard_order,
    is_table,
    matrix,
    numbers_in,
    split,
    table_of,
    width,
)
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._trace.tape import specialise

REDUCTIONS = (
    "sum prod product mean std var sem min max skew kurt kurtosis median quantile any all".split()
)
RUNNING: dict[str, Any] = {"cumsum": np.cumsum, "cumprod": np.cumprod}
RUNNING |= {"cummax": np.maximum.accumulate, "cummin": np.minimum.accumulate}
_DESCRIBING = ("mean", "std", "min", "max")
_NEUTRAL = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf}


def _reduced(name: str, x: Any, axis: Any, call: Call) -> Any:
    has_gaps = x.dtype.kind in "fc" and call.get("skipna", True)
    present = ~np.isnan(x) if has_gaps else np.ones(x.shape, bool)
    count = np.sum(present, axis)

    def with_gaps_as(value: Any) -> Any:
        return np.where(present, x, value) if has_gaps else x

    def unless_fewer(least: int, values: Any) -> Any:
        return np.where(count < least, np.nan, values) if least else values

    if name in ("any", "all"):
        return getattr(np, name)(with_gaps_as(name == "all") != 0, axis)
    if name in _NEUTRAL:
        least = call.get("min_count", int(has_gaps and name in ("min", "max")))
        return unless_fewer(least, getattr(np, name)(with_gaps_as(_NEUTRAL[name]), axis))
    if name in ("median", "quantile"):
        lanes = np.where(np.any(present, axis, keepdims=True), x, 0)  # NumPy warns of empty ones
        quantile: Any = np.nanquantile if has_gaps else np.quantile
        found = quantile(
            lanes, call.get("q", 0.5), axis, method=call.get("interpolation", "linear")
        )
        return unless_fewer(1, found)
    total = np.sum(with_gaps_as(0), axis, keepdims=True)
    divisor = np.maximum(np.reshape(count, total.shape), 1).astype(np.result_type(total, 1.0))
    if name == "mean":
        return unless_fewer(1, np.reshape(total / divisor, np.shape(count)))
    deviations, ddof = np.where(present, x - total / divisor, 0), call.get("ddof", 1)
    squares = np.sum((deviations * np.conj(deviations)).real, axis)
    if name in ("skew", "kurt", "kurtosis"):
        order = 3 if name == "skew" else 4
        return unless_fewer(order, _shape(np.sum(deviations**order, axis), squares, count, order))
    variance = unless_fewer(ddof + 1, squares / np.where(count > ddof, count - ddof, 1))
    return variance if name == "var" else np.sqrt(variance / count if name == "sem" else variance)


def _shape(powers: Any, squares: Any, n: Any, order: int) -> Any:
    """The unbiased skewness or excess kurtosis, from the sums of the deviations' powers."""
    moment = powers / n / (squares / n) ** (order / 2)
    if order == 3:
        return np.where(squares == 0, 0, moment * np.sqrt(n * (n - 1)) / (n - 2))
    return np.where(squares == 0, 0, ((n + 1) * (moment - 3) + 6) * (n - 1) / ((n - 2) * (n - 3)))


def _included(call: Call) -> list[int]:
    """The positions of the columns that take part."""
    table = call.table
    if table.ndim == 2 and (call.get("numeric_only") or call.get("bool_only")):
        kinds = "b" if call.get("bool_only") else "biufc"
        return [j for j, dtype in enumerate(table.dtypes) if dtype.kind in kinds]
    return list(range(width(table)))


def reduce(call: Call) -> Any:
    call = call.with_frozen_options()
    result, table, name = call.run(), call.table, call.name.replace("product", "prod")
    included = _included(call)
    traced = [j for j in included if j in columns_of(table)]
    if not traced:
        return result
    if result is pd.NA or call.get("method", "single") != "single":
        call.decline()
    is_by_column = table.ndim == 2 and is_table(result) and not is_across(call.get("axis"))
    if not len(table):
        return result
    with np.errstate(all="ignore"):
        if not is_by_column:
            axis = 1 if table.ndim == 2 and is_table(result) else None
            found = split(result, _reduced(name, matrix(table, included), axis, call))
            return filled(result, found, call.what, table)
        values = _reduced(name, matrix(table, traced), 0, call)
    places = np.searchsorted(included, traced)
    if result.ndim == 2:  # a row for each quantile
        return filled(
            result, {int(j): values[:, i] for i, j in enumerate(places)}, call.what, table
        )
    if result.dtype == object and any(columns_of(table)[j].dtype.kind not in "fc" for j in traced):
        call.decline()
    if len(traced) < len(included):
        sources = np.full(len(included), -1)
        sources[places] = np.arange(len(traced))
        values = np.where(sources >= 0, values[sources], numbers_in(result))
    return filled(result, {0: values}, call.what, table)


def describe(call: Call) -> Any:
    call = call.with_frozen_options()
    result, table, found = call.run(), call.table, {}
    given = call.get("percentiles")
    shares = np.unique([0.25, 0.5, 0.75] if given is None else given)
    shares = shares if len(shares) + 5 == len(result) else np.union1d(shares, [0.5])
    if table.ndim == 2 and not table.columns.is_unique:
        call.decline()
    for j, x in columns_of(table).items():
        if table.ndim == 2 and table.columns[j] not in result:
            continue
        with np.errstate(all="ignore"):
            mean, std, least, most = (_reduced(f, x, None, call) for f in _DESCRIBING)
            quantiles = _reduced("quantile", x, None, call.with_options(q=shares))
        parts = [[np.sum(x == x), mean, std, least], quantiles, [most]]
        position = 0 if table.ndim == 1 else result.columns.get_loc(table.columns[j])
        found[position] = np.concatenate([as_array(part) for part in parts])
    return filled(result, found, call.what, table)


def accumulate(call: Call) -> Any:
    call = call.with_frozen_options()
    result, table, f = call.run(), call.table, RUNNING[call.name]
    if result.shape != table.shape:
        call.decline()

    def running(x: Any, axis: int) -> Any:
        if x.dtype.kind not in "fc" or not call.get("skipna", True):
            return f(x, axis)
        gaps = np.isnan(x)
        return np.where(gaps, np.nan, f(np.where(gaps, _NEUTRAL[call.name[3:]], x), axis))

    with np.errstate(all="ignore"):
        if is_across(call.get("axis")):
            found = split(result, running(matrix(table), 1))
        else:
            found = {j: running(column(table, j), 0) for j in columns_of(table)}
    return filled(result, found, call.what, table)


def _covariance(a: Any, b: Any, call: Call) -> Any:
    both = ~(np.isnan(a) | np.isnan(b))
    count = np.sum(both)
    a, b = (np.where(both, x, 0) for x in (a, b))
    a, b = (np.where(both, x - np.sum(x) / count, 0) for x in (a, b))
    if call.name == "corr":
        value = np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b))
    else:
        value = np.sum(a * b) / np.maximum(count - call.get("ddof", 1), 0)
    return np.where(count < (call.get("min_periods") or 1), np.nan, value)


def covariance(call: Call) -> Any:
    """`cov` and `corr`, over the rows in which both have a number."""
    call = call.with_frozen_options("other")
    result, table = call.run(), call.table
    if call.get("method", "pearson") != "pearson":
        call.decline()
    with np.errstate(all="ignore"):
        if table.ndim == 1:
            pair = move(method_call(table, "align", call.get("other"), join="inner"))
            found = {0: _covariance(column(pair[0], 0), column(pair[1], 0), call)}
        else:
            columns = [column(table, j) for j in _included(call)]
            rows = [np.stack([_covariance(a, b, call) for b in columns]) for a in columns]
            found = dict(enumerate(rows))
    return filled(result, found, call.what, table)


def decided_by(guard: Callable[[Any], Any]) -> Callable[[Call], Any]:
    """For a method whose result has no gradient, and is the same as long as that `guard` holds."""

    def method(call: Call) -> Any:
        call = call.with_frozen_options()
        result, table = call.run(), call.table
        if is_across(call.get("axis")):
            guard(np.ravel(matrix(table, _included(call))))
        else:
            for x in columns_of(table).values():
                guard(x)
        return result

    return method


def locate_extreme(call: Call) -> Any:
    """`idxmax` and its kin."""
    call = call.with_frozen_options()
    result, table, axis = call.run(), call.table, int(is_across(call.get("axis")))
    is_greatest = call.name.endswith("max")
    for x in [matrix(table, _included(call))] if axis else columns_of(table).values():
        x = np.where(guard_gaps(x), -np.inf if is_greatest else np.inf, x)
        specialise(operand(np.argmax(x, axis) if is_greatest else np.argmin(x, axis)))
    return result


by_gaps, by_order = decided_by(guard_gaps), decided_by(guard_order)


def cut(call: Call) -> Any:
    """`pd.cut`, whose result holds as long as each number stays between the same edges."""
    call = call.with_frozen_options("x")
    result, x, edges = call.run(), table_of(call.get("x")), call.get("bins")
    if np.ndim(edges) != 1 or isinstance(edges, pd.IntervalIndex):
        call.decline()
    x = column(x, 0) if is_table(x) else as_array(lift_all(x))
    guard_gaps(x)
    for passes in (np.greater, np.greater_equal):
        specialise(operand(np.sum(passes(x[:, None], np.asarray(edges, float)), 1)))
    return result
