"""The class that a Series or a DataFrame has while some of its columns are traced.

Its methods need no hooks. pandas' own code reaches numbers only through the attribute `_mgr`, which
here refuses to give up any that carry a gradient.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pyjdiff._base.libraries import package_of
from pyjdiff._base.source import library_caller
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.unhooked import checked_items
from pyjdiff._ext.pandas import functions, methods, writes
from pyjdiff._ext.pandas.tables import (
    TRACED_CLASS,
    columns_of,
    frozen,
    matrix,
    twin,
)
from pyjdiff._numpy.containers import ArrayLike
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.labels import TracedTable, attach_labels, is_traced_table
from pyjdiff._trace.tape import Tape


class Indexer:
    """Takes the place of `table.loc` or its kin, or with no `name` that of the table."""

    def __init__(self, table: Any, name: str | None) -> None:
        vars(self).update(obj=table, name=name)

    def __getitem__(self, key: Any) -> Any:
        return methods.get_item(vars(self)["obj"], vars(self)["name"], key)

    def __setitem__(self, key: Any, value: Any) -> None:
        methods.set_item(vars(self)["obj"], vars(self)["name"], key, value)

    def __setattr__(self, name: str, value: Any) -> None:
        _set_attribute(vars(self)["obj"], name, value)

    def __iter__(self) -> Iterator[Any]:
        return writes.watched_rows(table := vars(self)["obj"], checked_items(table))

    def __call__(self, axis: Any = None) -> Any:
        refuse_function("An indexer with an axis")


def _set_attribute(table: Any, name: str, value: Any) -> None:
    is_own = hasattr(table.__class__, name) or name in vars(table)
    if not is_own and name in table.axes[-1]:
        return methods.set_item(table, None, name, value)
    if name == "_mgr":
        refuse_function(library_caller() or "Replacing the columns of a table")
    if is_traced_table(table):
        writes.before_change(table)
    setattr(twin(table), name, frozen(value, f"The {name} of a table") if is_own else value)


def _manager(table: Any) -> Any:
    frozen(table, library_caller() or "pandas")
    return vars(table)["_mgr"]


def _to_array(table: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    plain = frozen(table, library_caller() or "Conversion to an ndarray")
    return np.array(plain, dtype, copy=copy)


def _to_traced_array(table: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    return methods.call_method(table, "to_numpy", dtype, copy=bool(copy))


@replaces(_to_array, methods_of=[TracedTable])
def _called_by_name(_: Tape, f: Any) -> Any:
    """Code with hooks that calls `__array__` itself can be given a tracer."""
    if getattr(f, "__func__", None) is _to_array:
        return functools.partial(_to_traced_array, f.__self__)
    return _to_traced_array if f is _to_array else None


def _as_array(table: Any) -> Any:
    try:
        return attach_labels(matrix(table), table)
    except NoRule:
        return _to_array(table)


def _ufunc(table: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    f = ufunc if method == "__call__" else getattr(ufunc, method)
    return functions.call_numpy(f, args, kwargs)


def _reduce_ex(table: Any, protocol: int) -> Any:
    """It is the tracers that refuse to be pickled."""
    plain = twin(table).copy(deep=False)
    return _unpickled, (plain, list(columns_of(table).values()))


def _unpickled(table: Any, _columns: list[Any]) -> Any:
    return table


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_traced_table(self):  # it was bound while the trace ran
            return getattr(self, name)(*args, **kwargs)
        return methods.call_method(self, name, *args, **kwargs)

    method.__name__ = name
    return method


def _property(name: str) -> property:
    if name in methods.INDEXERS:
        return property(lambda self: Indexer(self, name))
    if name in methods.DESCRIPTIONS:
        return property(lambda self: getattr(twin(self), name))
    return property(lambda self: methods.attribute(self, name))


@functools.cache
def _traced_class(cls: Any) -> type:
    def construct(_: type, *args: Any, **kwargs: Any) -> Any:
        return functions.call(cls, *args, **kwargs)

    members: dict[str, Any] = {}
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        member = vars(owner)[name]
        # The methods of a subclass are the user's, and call these.
        if package_of(owner) != "pandas" or isinstance(member, (classmethod, staticmethod)):
            continue
        if name in methods.METHODS or not name.startswith("_"):
            members[name] = _method(name) if inspect.isfunction(member) else _property(name)
    members |= {
        "__module__": cls.__module__,
        "__class__": property(lambda _: cls),
        "__new__": construct,
        "__init__": lambda *_, **__: None,
        "__hash__": None,
        "__setattr__": _set_attribute,
        "__array__": _to_array,
        "__array_ufunc__": _ufunc,
        "__reduce_ex__": _reduce_ex,
        "_mgr": property(_manager),
        "as_array": _as_array,
    }
    return type(cls)(cls.__name__, (cls, TracedTable, ArrayLike), members)


TRACED_CLASS.append(_traced_class)
