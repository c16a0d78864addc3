"""Stand-ins for built-in functions that would tell a tracer from its value, or miss a write."""

import copy
import functools
import json
import math
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.callables import substitute
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.hooks import attribute, deleting_attribute, iterable, operand, store_attribute
from pyjdiff._capture.labelled import fold
from pyjdiff._capture.lookup import call_special
from pyjdiff._capture.objects import as_sort_key, has_code_for
from pyjdiff._capture.on_demand import reaches_gradient
from pyjdiff._capture.reach import ATOMS, INERT, Reach
from pyjdiff._capture.text import check_parsed
from pyjdiff._capture.unhooked import before_comparing, before_using, hidden_arrays
from pyjdiff._capture.walking import parts_of, walk
from pyjdiff._capture.watching import notice
from pyjdiff._numpy.containers import lift_all, map_tracers
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._numpy.python_numbers import MATH, to_float
from pyjdiff._numpy.solver_numbers import extreme, is_in_body
from pyjdiff._trace.devices import backend
from pyjdiff._trace.labels import LABELS, is_traced_table
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import is_live, lift, peek, value_for_text

Function = Callable[..., Any]

_ZEROS = (0, 0.0), (np.int64(0), np.float64(0))


def _items(values: Any) -> Any:
    return map(operand, iterable(values))


def _float(*args: Any) -> Any:
    if len(args) == 1 and type(args[0]) not in INERT and has_code_for(args[0], "__float__"):
        return to_float(call_special(args[0], "__float__"))
    before_using(*args[:1] or (None,))
    number, tape = to_float(*args), CURRENT.tape
    return check_parsed(tape, float, args, number) if tape and tape.showed_floats else number


def _of_numbers(f: Function) -> Function:
    """A function of `math`, which takes anything that has a `__float__`."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not INERT.issuperset(map(type, args)):
            args = tuple(_float(x) if has_code_for(x, "__float__") else x for x in args)
        return f(*args, **kwargs)

    return stand_in


def _class_of(value: Any) -> type:
    if is_traced_table(value):
        return value.__class__
    return list if type(value) is LazyList else type(value)


def _classed(value: Any) -> Any:
    """The plain value, whose class a join of branches must not have widened."""
    if is_live(value) and (branches := value._node.tape.mode.branches) is not None:
        branches.before_classing(value)
    return peek(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    return _class_of(_classed(args[0])) if len(args) == 1 else type(*args, **kwargs)


def _isinstance(value: Any, kinds: Any) -> bool:
    tells_numbers_apart = is_live(value) and any(
        isinstance(whole, kinds) != isinstance(real, kinds) for whole, real in _ZEROS
    )
    plain = _classed(value) if tells_numbers_apart else peek(value)
    return isinstance(plain, kinds) or backend().passes_for(value, kinds)


def _iter(values: Any, *sentinel: Any) -> Any:
    if not sentinel and has_code_for(values, "__iter__"):  # which gives the user's own iterator
        return call_special(values, "__iter__")
    items = iterable(values)  # also for a function, which may draw or run without hooks
    return iter(intercept(values), *sentinel) if sentinel else iter(items)


def _reversed(values: Any) -> Any:
    if id(values) in LABELS:
        refuse_function("reversed of a labelled array")
    before_using(values)
    return reversed(Rows(values) if type(values) is np.ndarray and values.ndim else values)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if default and peek(value) is not value and not hasattr(peek(value), name):
        return default[0]
    return getattr(attribute(value), name, *default)


def _setattr(target: Any, name: str, value: Any) -> None:
    name, target, value = store_attribute((value, target, name))
    setattr(target, name, value)


def _copy_by_own_code(root: Any, memo: dict[int, Any]) -> None:
    """Put into `memo` the copies of the outermost objects that have a `__deepcopy__`."""
    for value in walk(pending := [root], ATOMS):
        if id(value) in memo or isinstance(value, (type, ModuleType, FunctionType)):
            continue
        if not has_code_for(value, "__deepcopy__"):
            pending += parts_of(value)
        elif (tape := CURRENT.tape) is not None and reaches_gradient(tape, value):
            memo[id(value)] = call_special(value, "__deepcopy__", memo)
            memo.setdefault(id(memo), []).append(value)  # as `copy` keeps its ids in use


def _deepcopy(value: Any, memo: Any = None) -> Any:
    memo = {} if memo is None else memo
    _copy_by_own_code(value, memo)
    if id(value) not in memo and (arrays := hidden_arrays(value)):
        for holder in Reach([value]):
            before_using(holder)
        for array in arrays:
            memo.setdefault(id(array), copy.copy(lift(array)))
    return copy.deepcopy(value, memo)


def _showing(write: Function) -> Function:
    def stand_in(obj: Any, *args: Any, **kwargs: Any) -> Any:
        return write(map_tracers(value_for_text, lift_all(obj)), *args, **kwargs)

    return stand_in


_STAND_INS: dict[Any, Function] = {
    **{f: _of_numbers(call) if f.__module__ == "math" else call for f, call in MATH.items()},
    float: _float,
    type: _type,
    getattr: _getattr,
    setattr: _setattr,
    delattr: lambda target, name: delattr(deleting_attribute(target), name),
    copy.deepcopy: _deepcopy,
    json.dump: _showing(json.dump),
    json.dumps: _showing(json.dumps),
    isinstance: _isinstance,
    hasattr: lambda value, name: hasattr(attribute(peek(value)), name),
    sum: lambda values, /, start=0: fold(sum, operator.add, _items(values), lift(start)),
    math.prod: lambda values, /, start=1: fold(math.prod, operator.mul, _items(values), start),
    any: lambda values: any(_items(values)),
    all: lambda values: all(_items(values)),
    reversed: _reversed,
    enumerate: lambda values, start=0: enumerate(iterable(values), start),
    zip: lambda *columns, **options: zip(*map(iterable, columns), **options),
}


def _applying(builtin: Function) -> Function:
    def stand_in(f: Any, *columns: Any, **options: Any) -> Any:
        rest = columns[1:] if builtin is functools.reduce else map(_items, columns[1:])
        f = bool if f is None and builtin is filter else f
        return builtin(intercept(f), *map(_items, columns[:1]), *rest, **options)

    return stand_in


def _ordering(builtin: Function) -> Function:
    def stand_in(*values: Any, key: Any = None, **options: Any) -> Any:
        if key is None:
            before_comparing(*values)
            notice(values, items=True)
        lifted = map(_items if len(values) == 1 else operand, values)
        if values and key is None and not options and builtin is not sorted and is_in_body():
            return extreme(builtin, list(next(lifted) if len(values) == 1 else lifted))
        return builtin(*lifted, key=as_sort_key if key is None else intercept(key), **options)

    return stand_in


substitute(_STAND_INS | {iter: _iter})
substitute({builtin: _applying(builtin) for builtin in (map, filter, functools.reduce)})
substitute({builtin: _ordering(builtin) for builtin in (min, max, sorted)})
