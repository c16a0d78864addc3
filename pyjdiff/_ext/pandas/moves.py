"""The functions of pandas that only move numbers about, or hand them to the user's function."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._capture.callables import module_of
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.library_calls import call_other
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.pandas.arguments import Call, is_across
from pyjdiff._ext.pandas.codes import Codes, Mismatch
from pyjdiff._ext.pandas.tables import (
    columns_of,
    filled,
    frozen,
    guard_order,
    is_table,
    positions_named,
    tracers_of,
    twin,
    with_frozen,
    without,
)
from pyjdiff._trace.tracer import node_of

Function = Callable[..., Any]

#: The parameters that bring numbers to be moved. The others bring labels, masks and options.
DATA = ("value", "other", "fill_value", "data", "objs", "left", "right", "frame", "default")


def _is_discrete(tracer: Any) -> bool:
    return tracer.dtype.kind not in "fc"


def _has_no_gradient(tracer: Any) -> bool:
    return not node_of(tracer).is_differentiated


def move(call: Call, shows: Function | None = None, data: tuple[str, ...] = DATA) -> Any:
    """`shows` picks the numbers on which the move depends."""
    call = call.with_frozen_options(*data)
    true = call.run()
    # A column that pandas needs as it is, such as one that becomes the index, is given up.
    for choose in (None, _is_discrete, _has_no_gradient):
        tracers = tracers_of((call.args, call.kwargs))
        if choose is not None:
            if not any(map(choose, tracers)):
                continue
            call = _with_frozen(call, choose)
        for widened in ("f", "fiu"):  # a column of integers takes a code only if it is given floats
            with contextlib.suppress(Mismatch):
                return _moved(call, true, Codes(call.what, shows, widened))
    call.decline()


def _with_frozen(call: Call, choose: Function) -> Call:
    return call.mapped(lambda _, x: with_frozen(x, choose, call.what))


def _moved(call: Call, true: Any, codes: Codes) -> Any:
    args, kwargs = codes.encode((call.args, call.kwargs))
    if not codes:
        return true
    if call.get("dtype") is not None and pd.api.types.is_numeric_dtype(call.get("dtype")):
        widened = replace(call, args=args, kwargs=kwargs).with_options(dtype=None)
        args, kwargs = widened.args, widened.kwargs  # which would round the codes
    try:
        with np.errstate(all="ignore"):
            coded = call.f(*args, **kwargs)
    except DifferentiationError:
        raise
    except Exception as error:
        raise Mismatch from error
    return codes.decode(coded, true)


def move_by_gaps(call: Call) -> Any:
    """For `dropna` and its kin."""
    return move(call, np.isnan)


def replace_values(call: Call) -> Any:
    old = frozen(call.get("to_replace"), call.what)
    targets = list(old) if isinstance(old, (list, tuple, dict)) else [old]
    is_by_column = isinstance(old, dict) and (call.table.ndim == 2 or "value" in call.options)
    if is_by_column or isinstance(call.get("value"), dict) or not all(map(_is_scalar, targets)):
        call.decline()
    numbers = [x for x in targets if pd.api.types.is_number(x)]

    def is_target(x: Any) -> Any:
        return functools.reduce(np.logical_or, [x == number for number in numbers], np.isnan(x))

    return move(call, is_target)


def _is_scalar(value: Any) -> bool:
    return value is None or pd.api.types.is_scalar(value)


def with_plain_keys(call: Call, table: str, keys: Any) -> Call:
    """The columns that `keys` names, of the argument `table`, are compared and not moved."""
    if not is_table(given := call.get(table)):
        return call
    positions = positions_named(given, keys)
    if given.ndim == 1 and given.name in (keys if type(keys) is list else [keys]):
        positions = [0]
    return call.with_options(**{table: without(given, positions, f"A key of {call.what}")})


def merge(call: Call) -> Any:
    call = call.with_frozen_options(*DATA)
    sides = ("left" if "left" in call.options else "self", "right")
    keys = [call.get("on"), call.get("left_on"), call.get("right_on"), call.get("by")]
    keys += [call.get("left_by"), call.get("right_by")]
    by_index = call.get("left_index") or call.get("right_index") or call.get("how") == "cross"
    if all(key is None for key in keys[:3]) and not by_index:
        first, second = (_labels(call.get(side)) for side in sides)
        keys.append([label for label in first if label in second])
    labels = [label for key in keys for label in (key if type(key) in (list, tuple) else [key])]
    labels = [x for x in (*labels, *keys) if x is not None and pd.api.types.is_hashable(x)]
    for side in sides:
        call = with_plain_keys(call, side, labels)
    return move(call)


def _labels(table: Any) -> list[Any]:
    return [] if not is_table(table) else [table.name] if table.ndim == 1 else list(table.columns)


def move_by_keys(*parameters: str) -> Callable[[Call], Any]:
    """For a method whose `parameters` name columns that become labels."""

    def moved(call: Call) -> Any:
        for name in parameters:
            keys = frozen(call.get(name), call.what)
            call = with_plain_keys(call, call.parameters[0], keys)
        return move(call)

    return moved


def choose_rows(call: Call) -> Any:
    """For `sort_values` and its kin, which go by the order of the numbers in some columns."""
    call = call.with_frozen_options()
    true, table = call.run(), call.table
    keys = call.get("by", call.get("columns", call.get("subset")))
    is_all = keys is None or table.ndim == 1
    keys = keys if not isinstance(keys, (pd.Index, np.ndarray)) else list(keys)
    keys = [keys, *keys] if type(keys) is tuple else keys
    positions = list(columns_of(table)) if is_all else positions_named(table, keys)
    if is_across(call.get("axis")) or (positions and call.get("key") is not None):
        call.decline()
    for j in positions:
        guard_order(columns_of(table)[j])
    levels = [table.index.get_level_values(i) for i in range(table.index.nlevels)]
    index = pd.MultiIndex.from_arrays([*levels, np.arange(len(table))])
    numbered = call.without_option("ignore_index")
    chosen = numbered.on(twin(table).set_axis(index)).run()
    rows = chosen.index.get_level_values(-1).to_numpy()
    return filled(true, {j: x[rows] for j, x in columns_of(table).items()}, call.what, ())


# Callbacks


def _by_name(name: str) -> Function:
    """What a string means to `agg` and its kin."""

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        if name in ("first", "last"):
            present = x.dropna()
            return present.iloc[-(name == "last")] if len(present) else np.nan
        found = getattr(x, name)
        return found(*args, **kwargs) if callable(found) else found

    method.__name__ = name
    return method


def is_users_function(f: Any) -> bool:
    """Whether it may bring traced numbers of its own."""
    is_known = isinstance(f, (type, np.ufunc, BuiltinFunctionType))
    return callable(f) and not is_known and module_of(f).split(".")[0] not in ("numpy", "pandas")


def functions_in(spec: Any) -> list[Any]:
    if isinstance(spec, (list, tuple, dict)):
        parts = spec.values() if isinstance(spec, dict) else spec
        return [f for part in parts for f in functions_in(part)]
    return [spec.aggfunc] if isinstance(spec, pd.NamedAgg) else [spec]


def call_back(call: Call, shows: Function | None = None) -> Any:
    """pandas runs once, on codes. The user's functions get tracers for those, and return codes."""
    tables = ("self", "data", *["other"] * (call.name == "combine"))
    codes, is_traced = Codes(call.what, shows), bool(tracers_of(list(map(call.get, tables))))
    has_tracers = bool(tracers_of((call.args, call.kwargs)))

    def translated(spec: Any) -> Any:
        """pandas itself must compute nothing from codes, so a name becomes a function too."""
        if isinstance(spec, dict):
            return {key: translated(part) for key, part in spec.items()}
        if type(spec) in (list, tuple):
            return type(spec)(map(in_pair, spec))
        if is_traced and isinstance(spec, str):
            return _with_tracers(codes, _by_name(spec), call)
        if is_traced and not (spec is None or callable(spec)):
            call.decline()
        is_needed = callable(spec) and (has_tracers or is_users_function(spec))
        return _with_tracers(codes, spec, call) if is_needed else spec

    def in_pair(spec: Any) -> Any:
        """It may come after a column or a name."""
        if isinstance(spec, pd.NamedAgg):
            if getattr(spec, "args", None) or getattr(spec, "kwargs", None):
                call.decline()
            return pd.NamedAgg(spec.column, translated(spec.aggfunc))
        is_pair = type(spec) is tuple and len(spec) == 2
        return (spec[0], translated(spec[1])) if is_pair else translated(spec)

    is_named = call.name in ("agg", "aggregate") and call.get("func") is None

    def prepared(name: str, x: Any) -> Any:
        if name in tables:
            return codes.encode(with_frozen(x, _is_discrete, call.what))
        if name in ("func", "arg", "aggfunc"):
            return translated(x)
        if name not in call.parameters:
            return in_pair(x) if is_named else x
        return x if name == "args" else frozen(x, call.what)

    coded = call.mapped(prepared)
    # The other arguments are the function's, and pandas only passes them on.
    result = call_watched(call_other, functools.partial(coded.f, *coded.args, **coded.kwargs))
    try:
        return codes.read(result)
    except Mismatch:
        call.decline()


def _with_tracers(codes: Codes, f: Function, call: Call) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            args = codes.read(args)
        except Mismatch:
            call.decline()
        return codes.encode(with_frozen(intercept(f)(*args, **kwargs), _is_discrete, call.what))

    function.__name__ = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
    return function


def pipe(call: Call) -> Any:
    f, args, kwargs = call.args[1], call.args[2:], call.kwargs
    if type(f) is tuple:  # with the name of the parameter that takes the table
        return intercept(f[0])(*args, **kwargs, **{f[1]: call.table})
    return intercept(f)(call.table, *args, **kwargs)


def sample(call: Call) -> Any:
    """It draws, so it runs only once."""
    call = call.with_frozen_options()
    return call_back(with_plain_keys(call, "self", call.get("weights")))
