"""Stand-ins for built-in functions that would tell a tracer from its value, or miss a write."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._intercept.objects import hidden_arrays
from pyjdiff._intercept.operands import attribute, iterable
from pyjdiff._numpy.python_numbers import MATH, to_float
from pyjdiff._tracing.tracer import lift, peek

Function = Callable[..., Any]


def _items(values: Any) -> Any:
    return map(lift, iterable(values))


def _type(*args: Any, **kwargs: Any) -> Any:
    return type(peek(args[0])) if len(args) == 1 else type(*args, **kwargs)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if default and peek(value) is not value and not hasattr(peek(value), name):
        return default[0]
    return getattr(attribute(value), name, *default)


def _deepcopy(value: Any, memo: Any = None) -> Any:
    memo = {} if memo is None else memo
    for array in hidden_arrays(value):
        memo.setdefault(id(array), copy.copy(lift(array)))
    return copy.deepcopy(value, memo)


_STAND_INS: dict[Any, Function] = {
    **MATH,
    float: to_float,
    type: _type,
    getattr: _getattr,
    copy.deepcopy: _deepcopy,
    isinstance: lambda value, kinds: isinstance(peek(value), kinds),
    hasattr: lambda value, name: hasattr(attribute(peek(value)), name),
    sum: lambda values, /, start=0: sum(_items(values), lift(start)),
    any: lambda values: any(_items(values)),
    all: lambda values: all(_items(values)),
    iter: lambda values, *sentinel: iter(values, *sentinel) if sentinel else iter(iterable(values)),
    reversed: lambda v: iter(iterable(v[::-1])) if type(v) is np.ndarray else reversed(v),
    enumerate: lambda values, start=0: enumerate(iterable(values), start),
    zip: lambda *columns, **options: zip(*map(iterable, columns), **options),
}


def _applying(builtin: Function) -> Function:
    def stand_in(intercept: Function, f: Any, *columns: Any, **options: Any) -> Any:
        rest = columns[1:] if builtin is functools.reduce else map(_items, columns[1:])
        return builtin(intercept(f), *map(_items, columns[:1]), *rest, **options)

    return stand_in


def _ordering(builtin: Function) -> Function:
    def stand_in(intercept: Function, *values: Any, key: Any = None, **options: Any) -> Any:
        lifted = map(_items if len(values) == 1 else lift, values)
        return builtin(*lifted, key=intercept(key), **options)

    return stand_in


#: By the id of the function, since a callee need not be hashable.
REPLACEMENTS = {id(builtin): stand_in for builtin, stand_in in _STAND_INS.items()}

#: Those that call a function which they are given. They take `intercept` as a first argument.
APPLIERS = {id(builtin): _applying(builtin) for builtin in (map, filter, functools.reduce)}
APPLIERS |= {id(builtin): _ordering(builtin) for builtin in (min, max, sorted)}
