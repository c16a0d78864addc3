"""Calls from the user's code: of pandas itself, and of NumPy on tables."""

from collections.abc import Callable, Iterator, ValuesView
from dataclasses import replace
from types import MethodType
from typing import Any, cast

import numpy as np
import pandas as pd

from pyjdiff._base.errors import name_of
from pyjdiff._base.libraries import package_of
from pyjdiff._base.source import library_caller
from pyjdiff._capture.library_calls import call_other
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.labelled.arrays import DELEGATED, call_on_arrays
from pyjdiff._ext.pandas import elementwise, groups, methods, moves, reductions, writes
from pyjdiff._ext.pandas.arguments import Call, method_call, parameters_of
from pyjdiff._ext.pandas.tables import (
    attach,
    columns_of,
    each_series,
    frozen,
    is_table,
    run,
    table_of,
    tracers_of,
    twin,
)
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.labels import is_traced_table
from pyjdiff._trace.tracer import freeze_ignoring_gradient, is_live

Function = Callable[..., Any]

#: These take a function, which may bring traced numbers of its own.
_CALLING = frozenset((*groups.CALLBACKS, "map", "combine", "pivot_table"))
_TAKING_FUNCTIONS = _CALLING | {"assign", "pipe", "where", "mask"}


def call(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For any callable of pandas."""
    owner: Any = getattr(f, "__self__", None)
    name = getattr(f, "__name__", "")
    is_unbound = owner is None and bool(args) and is_table(args[0])
    if is_unbound and f is getattr(args[0].__class__, name, None):
        f, owner, args = MethodType(cast(Function, f), args[0]), args[0], args[1:]
    if name in _BUILDING:
        args, kwargs = tuple(map(_listed, args)), {k: _listed(x) for k, x in kwargs.items()}
    given = (*args, *kwargs.values())
    functions = moves.functions_in(given) if name in _TAKING_FUNCTIONS else ()
    calls_back = any(map(moves.is_users_function, functions))
    if not (calls_back or is_traced_table(owner) or tracers_of(given)):
        if is_table(owner) and name in ("iterrows", "itertuples", "items"):
            return _rows(owner, name, *args, **kwargs)
        return _without_tracers(call_watched(call_other, f, *args, **kwargs), name)
    if is_table(owner):
        return _call_method(f, owner, name, args, kwargs)
    if name in (*_CALLING, "pipe") and owner is not None:  # of the groups of a plain table
        method = method_call(owner, name, *args, **kwargs)
        return moves.pipe(method) if name == "pipe" else method.by(moves.call_back)
    if isinstance(getattr(owner, "obj", None), (pd.Series, pd.DataFrame)) and name in _ACCESSES:
        return _ACCESSES[name](owner.obj, owner.name, *args)
    is_constructor = isinstance(f, type) and issubclass(f, (pd.Series, pd.DataFrame))
    what = f.__name__ if is_constructor else name_of(f)
    function = Call(what, f, parameters_of(f), args, kwargs)
    if is_constructor:
        return function.by(_construct)
    if name.startswith("is_") and f is getattr(pd.api.types, name, None):
        return function.run()
    if name.startswith("assert_"):
        for tracer in tracers_of(given):
            freeze_ignoring_gradient(tracer)
        return function.run()
    is_function = owner is None or isinstance(owner, type)
    return function.by(_FUNCTIONS.get(name if is_function else "", Call.without_rule))


def _call_method(f: Any, table: Any, name: str, args: Any, kwargs: Any) -> Any:
    call = method_call(table, name, *args, **kwargs)
    definer = next((base for base in table.__class__.__mro__ if name in vars(base)), object)
    if package_of(definer) == "pandas" and name != "__init__":
        return methods.perform(call)
    # A method of a subclass is calling this through `super`.
    call = replace(call, f=f.__func__, parameters=parameters_of(f.__func__))
    if name == "__init__":
        base = pd.Series if isinstance(table, pd.Series) else pd.DataFrame
        made = Call(base.__name__, base, parameters_of(base), args, kwargs).by(_construct)
        base.__init__(twin(table), twin(made))
        attach(table, columns_of(made))
        return None
    return call.without_rule() if name.startswith("__") else methods.perform(call)


def _rows(table: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Of a plain table, which the loop may put traced values into."""
    if name == "items" and table.ndim == 2:
        return methods.call_method(table, name)
    source = table.copy(deep=False) if name == "iterrows" else table  # it would go on reading it
    return writes.watched_rows(table, call_other(getattr(source, name), *args, **kwargs))


def handed_back(value: Any) -> Any:
    """What the user's function returns to a function of pandas that has no rule."""
    return frozen(value, library_caller() or "pandas") if tracers_of(value) else value


def _listed(value: Any) -> Any:
    """An argument whose items show only as they come."""
    return list(value) if isinstance(value, (Iterator, ValuesView)) else value


def _without_tracers(result: Any, name: str) -> Any:
    """pandas keeps a tracer that it finds by itself as it would any object."""
    if name in _BUILDING and is_table(result):
        for series in each_series(result) if object in np.ravel(result.dtypes) else ():
            if series.dtype == object and any(map(is_live, series.to_numpy())):
                refuse_function(f"A {type(result).__name__} of traced numbers in this container")
    return result


def _construct(call: Call) -> Any:
    data = table_of(call.get("data"))
    table = moves.move(call)
    if call.get("copy") is False and is_traced_table(table):
        arrays = data.values() if isinstance(data, dict) else [data]
        for array in filter(is_live, map(table_of, arrays)):
            writes.note_shared(table, array)
    return table


def _test_missing(call: Call) -> Any:
    (value,) = map(table_of, (*call.args, *call.kwargs.values()))
    if is_table(value):
        return methods.call_method(value, call.name)
    result, x = call.run(), as_array(lift_all(value))
    found = (x != x if call.name in ("isna", "isnull") else x == x)[()]
    return bool(found) if type(result) is bool else found


def _to_numeric(call: Call) -> Any:
    if call.get("downcast") is not None:
        call.decline()
    return moves.move(call, data=("arg",))


_ACCESSES: dict[str, Function] = {"__getitem__": methods.get_item, "__setitem__": methods.set_item}
_FUNCTIONS: dict[str, methods.Method] = {
    **dict.fromkeys(("concat", "melt", "from_dict", "from_records"), moves.move),
    **dict.fromkeys(("merge", "merge_asof"), moves.merge),
    **dict.fromkeys(("isna", "isnull", "notna", "notnull"), _test_missing),
    "cut": reductions.cut,
    "pivot": moves.move_by_keys("index", "columns"),
    "pivot_table": methods.pivot_table,
    "to_numeric": _to_numeric,
}
_BUILDING = frozenset(("Series", "DataFrame", "concat", "from_records"))


def call_numpy(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy or SciPy, for arguments among which are both tables and tracers."""
    args, kwargs = tuple(map(table_of, args)), {name: table_of(x) for name, x in kwargs.items()}
    if id(f) in DELEGATED and not args and "a" in kwargs:
        args = (kwargs.pop("a"),)
    first = args[0] if args else None
    if f is np.matmul and len(args) == 2 and not kwargs:
        return elementwise.product(*args)
    is_ufunc = isinstance(f, np.ufunc) and f.signature is None and f.nout == 1
    if is_ufunc and len(args) == f.nin and kwargs.keys().isdisjoint(("out", "where")):
        return elementwise.ufunc(f, *args, **kwargs)
    if f is np.clip and is_table(first) and kwargs.get("out") is None:
        named = [kwargs.get(f"a_{end}", kwargs.get(end)) for end in ("min", "max")]
        return methods.call_method(first, "clip", *args[1:3], *named[len(args) - 1 :])
    if id(f) in DELEGATED and is_traced_table(first):
        return getattr(f, "__wrapped__", f)(*args, **kwargs)
    if any(f is known for known in (np.shape, np.ndim, np.size)):
        return run(f, *args, **kwargs)
    if (f is np.asarray or f is np.asanyarray) and is_traced_table(first):
        dtype = (*args, kwargs.get("dtype"))[1]
        return methods.call_method(first, "to_numpy", dtype, copy=bool(kwargs.get("copy")))
    return call_on_arrays(f, args, kwargs)
