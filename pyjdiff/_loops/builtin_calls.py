"""Calls of Python's built-in functions, of `math`, and of the methods of lists and dicts."""

import abc
import functools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, UnionType
from typing import Any

import numpy as np

from pyjdiff._loops import cursors, lists, mixed, objects, operators, prelude
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import cursor_of, python_integer
from pyjdiff._loops.indexing import integer, whole_part
from pyjdiff._loops.instructions import for_each_option
from pyjdiff._loops.operators import binary, python_bool, single, truth
from pyjdiff._loops.templates import elementwise
from pyjdiff._loops.values import (
    BOOL,
    FLOAT,
    INT,
    ITEMS,
    UNBOUND,
    Function,
    Generator,
    Made,
    Number,
    Ref,
    Super,
    Union,
    Unsupported,
    Value,
    common_dtype,
    dtype_of,
    is_array,
    is_number,
    lesser_dtype,
    shape_of,
    types_of,
)

#: By the id of a function, what takes the context and then its arguments.
RULES: dict[int, Callable[..., Value]] = {}
#: Those that take tuples or unions among their arguments as they are.
PASSING = frozenset(
    map(id, (len, zip, enumerate, reversed, list, tuple, dict, sum, any, all, getattr))
)
#: Attributes that a number, an array or a list has if its class has them.
_DESCRIPTIONS = frozenset(("shape", "ndim", "size", "dtype", "__len__", "__iter__"))


def rule(*functions: Any) -> Callable[[Any], Any]:
    def register(f: Any) -> Any:
        RULES.update(dict.fromkeys(map(id, functions), f))
        return f

    return register


def drain(c: Context, values: Value, take: Callable[[Value], None]) -> None:
    """`take` each item of an iterable."""
    if type(values) is not Generator:
        c.run(c.world.function(prelude.each), {"values": values}, take)  # type: ignore[arg-type]
        return
    if values.is_used or values.block.loops != c.e.block.loops:
        raise Unsupported("takes items from one generator in several places")
    values.is_used = True
    c.run(values.function, values.variables, take)


def _fold(
    c: Context, values: Value, start: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    def keep(value: Value) -> None:  # not by `put`, since it is no effect
        c.state.heap[total, None] = c.kept(value)

    total = c.new(CellType)
    keep(start)
    drain(c, values, lambda x: keep(combine(c.fetch(total, None), x)))
    return c.state.heap.pop((total, None))


def _combining(c: Context, name: str) -> Callable[[Value, Value], Value]:
    return functools.partial(for_each_option, c, functools.partial(binary, c, name))


@rule(sum)
def _sum(c: Context, values: Value, /, start: Value = 0) -> Value:
    return _fold(c, values, start, _combining(c, "add"))


@rule(math.prod)
def _product(c: Context, values: Value, /, *, start: Value = 1) -> Value:
    return _fold(c, values, start, _combining(c, "mul"))


@rule(math.fsum)
def _exact_sum(c: Context, values: Value, /) -> Value:
    """Knuth's two-sum gives each rounding error. If those add up exactly, so does the whole."""
    e = c.e

    def add(so_far: Value, value: Value) -> Value:
        total, errors = (e.typed(x, FLOAT) for x in so_far)
        term = for_each_option(c, functools.partial(_float, c), value)
        a, b, rounded = (e.apply("stop_gradient", x) for x in (total, term, e.plus(total, term)))
        part = e.minus(rounded, a)
        error = e.plus(e.minus(a, e.minus(rounded, part)), e.minus(b, part))
        both = e.plus(errors := e.apply("stop_gradient", errors), error)
        for x, y in (errors, error), (error, errors):
            is_exact = e.apply("equal", e.minus(both, x), y)
            e.check(is_exact, e.gap("gives math.fsum numbers of too many sizes, or not finite"))
        return e.plus(total, term), both

    total, errors = _fold(c, values, (np.float64(0), np.float64(0)), add)
    return e.plus(e.typed(total, FLOAT), errors).of_types(frozenset((float,)))


def _quantified(name: str) -> Callable[..., Value]:
    def quantify(c: Context, values: Value, /) -> Value:
        def combine(so_far: Value, x: Value) -> Value:
            return python_bool(
                c.e.apply(name, so_far, for_each_option(c, functools.partial(truth, c), x))
            )

        effects = c.effects
        before = {p: x for p, x in c.state.heap.items() if p[1] is not cursors.KEPT_ITEM}
        result = _fold(c, values, name == "bitwise_and", combine)
        # Python would have stopped at the first item that settles it.
        if c.effects > effects or any(c.state.heap.get(p) is not x for p, x in before.items()):
            raise Unsupported("changes something in the generator that it gives to any or all")
        return result

    return quantify


def _chosen(c: Context, name: str, best: Value, x: Value) -> Value:
    beats, types = truth(c, binary(c, name, x, best)), None
    if is_number(best) and is_number(x):
        types = types_of(best) | types_of(x)
    if (
        type(beats) is Number
        and types
        and (dtype := common_dtype(types)) is not None
        and dtype.itemsize == 8
    ):
        e, is_lesser = c.e, None
        if lesser_dtype(types) is not None:
            flags = (e.typed(mixed.flag_among(e, y, types), BOOL) for y in (x, best))
            is_lesser = e.apply("where", beats, *flags)
        chosen = e.apply("where", beats, e.typed(x, dtype), e.typed(best, dtype))
        return chosen.of_types(types, is_lesser)
    options = c.kept(best), c.kept(x)
    return c.cases(c.e.cast(beats, INT), {0: lambda: options[0], 1: lambda: options[1]})


def _extreme(name: str, keep: Callable[..., Any]) -> Callable[..., Value]:
    def choose(c: Context, *args: Value, key: Value = None, default: Value = UNBOUND) -> Value:
        if len(args) == 1 and isinstance(args[0], tuple) and len(args[0]) > 1:
            args = args[0]
        if len(args) > 1 and key is None:
            return functools.reduce(functools.partial(_chosen, c, name), args)

        def combine(best: Value, x: Value) -> Value:
            x = c.kept(x)
            return c.call(keep, [best, (x,) if key is None else (c.kept(c.call(key, [x])), x)])

        def outcome(best: Value) -> Value:
            return c.bound(default) if best is None else best[-1]

        best = _fold(c, args[0] if len(args) == 1 else args, None, combine)
        return c.split(best, outcome) if type(best) is Union else outcome(best)

    return choose


rule(all)(_quantified("bitwise_and"))
rule(any)(_quantified("bitwise_or"))
rule(min)(_extreme("lt", prelude.smaller))
rule(max)(_extreme("gt", prelude.larger))
rule(len)(
    lambda c, x, /: (
        c.split(x, functools.partial(operators.length, c))
        if type(x) is Union
        else operators.length(c, x)
    )
)
rule(range)(cursors.make_range)
rule(zip)(
    lambda c, *columns, strict=False: cursors.zipped(
        c, [cursor_of(c, x) for x in columns], truth(c, strict) is not False
    )
)
rule(enumerate)(lambda c, iterable, start=0: cursors.enumerated(c, cursor_of(c, iterable), start))
rule(map)(lambda c, f, first, /, *rest: c.call(prelude.mapped, [f, c.call(zip, [first, *rest])]))
rule(filter)(lambda c, f, values, /: c.call(prelude.filtered, [f, cursor_of(c, values)]))
rule(reversed)(cursors.backwards)
rule(abs)(lambda c, x, /: operators.unary(c, "abs", x))
rule(bool)(truth)
rule(pow)(lambda c, a, b, /: binary(c, "pow", a, b))
rule(divmod)(
    lambda c, a, b, /: tuple(c.kept(binary(c, name, a, b)) for name in ("floordiv", "mod"))
)
rule(super)(lambda c, cls, instance, /: Super(c.e.block, cls, instance))
rule(object.__setattr__)(objects.store_attribute)
rule(object.__init__)(lambda c, instance, /: None)
rule(math.isclose)(lambda c, *args, **kwargs: c.call(prelude.is_close, args, kwargs))


@rule(list)
def _list(c: Context, values: Value = (), /) -> Value:
    result = lists.new_list(c, ())
    _extend(c, result, values)
    return result


@rule(tuple)
def _tuple(c: Context, values: Value = (), /) -> Value:
    return tuple(operators.unpacked(c, _list(c, values) if type(values) is Generator else values))


@rule(dict)
def _dict(c: Context, table: Value = (), /, **items: Value) -> Value:
    given = (
        objects.entries(c, table).items()
        if objects.is_dict(table)
        else (operators.unpacked(c, x, 2) for x in _tuple(c, table))
    )
    return objects.new_dict(c, [*given, *items.items()])


@rule(getattr)
def _get_attribute(c: Context, owner: Value, name: Value, /) -> Value:
    if type(name) is not str or type(owner) is Union:
        raise Unsupported("reads an attribute whose name changes")
    return objects.get_attribute(c, owner, name)


def _of_class(value: Value, question: Callable[[type], Value]) -> Value:
    if (isinstance(value, Made) and type(value) is not Ref) or objects.is_stand_in(value):
        raise Unsupported("asks for the class of a function, an iterator or a labelled array")
    answers = set(map(question, types_of(value) if is_number(value) else [objects.class_of(value)]))
    if len(answers) > 1:
        raise Unsupported("asks for the class of a number whose type differs from step to step")
    return answers.pop()


def _goes_by_bases(c: Context, classes: Value) -> bool:
    """Whether `isinstance` finds its answer for these by no code of the user's."""
    if type(classes) in (tuple, UnionType):
        options = classes if type(classes) is tuple else classes.__args__
        return all(_goes_by_bases(c, x) for x in options)
    return isinstance(classes, type) and all(
        c.world.member(type(classes), name) in (vars(type)[name], vars(abc.ABCMeta)[name])
        for name in ("__instancecheck__", "__subclasscheck__")
    )


@rule(isinstance)
def _is_instance(c: Context, value: Value, classes: Value, /) -> Value:
    def answer(cls: type) -> Value:
        lookups = (c.world.member(cls, name) for name in ("__class__", "__getattribute__"))
        if any(type(x) in (property, FunctionType, type) for x in lookups):
            raise Unsupported(f"asks for the class of a {cls.__name__}, which may pass for another")
        return operators.folded(issubclass, cls, classes)

    return _of_class(value, answer) if _goes_by_bases(c, classes) else NotImplemented


@rule(type)
def _type(c: Context, value: Value, /) -> Value:
    # On a GPU an array has another class.
    return NotImplemented if is_array(value) else _of_class(value, lambda cls: cls)


@rule(hasattr)
def _has_attribute(c: Context, value: Value, name: Value, /) -> Value:
    if type(name) is str and objects.is_instance(value):
        return objects.has_attribute(c, value, name)
    is_plain = value is None or is_number(value) or is_array(value) or lists.is_list(value)
    if not (type(name) is str and name in _DESCRIPTIONS and (is_plain or type(value) is tuple)):
        return NotImplemented
    return _of_class(value, lambda cls: hasattr(cls, name))


@rule(callable)
def _is_callable(c: Context, value: Value, /) -> Value:
    if type(value) in (Function, FunctionType, BuiltinFunctionType, np.ufunc):
        return True
    return False if value is None or is_number(value) or is_array(value) else NotImplemented


def _real_number(c: Context, x: Value) -> Value:
    if not (is_number(x) or is_array(x)) or shape_of(x) or dtype_of(x).kind == "c":
        raise Unsupported(f"converts a {objects.class_of(x).__name__} to a number")
    return c.e.typed(single(c, x), dtype_of(x))


@rule(float)
def _float(c: Context, x: Value, /) -> Value:
    return c.e.cast(_real_number(c, x), FLOAT).of_types(frozenset((float,)))


def _rounding(name: str) -> Callable[..., Value]:
    def to_integer(c: Context, x: Value, /) -> Value:
        x = _real_number(c, x)
        if x.dtype == np.uint64:
            raise Unsupported("uses a very large integer")
        return python_integer(whole_part(c.e, x, name) if x.dtype.kind == "f" else c.e.cast(x, INT))

    return to_integer


rule(int, math.trunc)(_rounding("trunc"))
rule(math.floor)(_rounding("floor"))
rule(math.ceil)(_rounding("ceil"))
rule(round)(_rounding("rint"))


def _test(ufunc: np.ufunc) -> Callable[..., Value]:
    return lambda c, x, /: python_bool(elementwise(c.e, ufunc, [_real_number(c, x)]))


rule(math.isnan)(_test(np.isnan))
rule(math.isinf)(_test(np.isinf))
rule(math.isfinite)(_test(np.isfinite))


def _extend(c: Context, target: Value, values: Value) -> None:
    if values is target:
        raise Unsupported("extends a list by itself")
    drain(c, values, lambda x: _append(c, target, x))


def _append(c: Context, target: Value, value: Value) -> None:
    for_each_option(c, functools.partial(lists.append, c, target), value)


def _insert(c: Context, target: Value, position: Value, value: Value, /) -> None:
    found, position = lists.contents(c, target), integer(c.e, position)
    if type(found) is tuple and type(position) is int:
        c.put(target, ITEMS, (*found[:position], c.kept(value), *found[position:]))
    elif not isinstance(found, tuple) and found.layout.has_arrays:
        raise Unsupported("inserts into a list of arrays, whose items would become copies")
    else:
        c.call(prelude.insert, [target, python_integer(position), value])


def _get(c: Context, table: Value, key: Value, default: Value = None) -> Value:
    found, default = c.fetch(table, objects.key_of(key)), c.kept(default)
    return (
        c.split(found, lambda x: default if x is UNBOUND else x)
        if type(found) is Union
        else default
        if found is UNBOUND
        else found
    )


def _update(c: Context, table: Value, *args: Value, **kwargs: Value) -> None:
    for key, value in objects.entries(c, _dict(c, *args, **kwargs)).items():
        objects.set_entry(c, table, key, value)


def _view(part: Callable[[Any, Value], Value]) -> Callable[..., Value]:
    return lambda c, table: cursors.over_dict(c, table, part)


#: By a class and a name.
METHODS: dict[tuple[type, str], Callable[..., Value]] = {
    (list, "append"): _append,
    (list, "extend"): _extend,
    (list, "pop"): lambda c, target, key=-1, /: lists.pop(c, target, integer(c.e, key)),
    (list, "insert"): _insert,
    (list, "index"): lambda c, target, x, /: (
        c.call(prelude.index, [target, x]) if is_number(x) else NotImplemented
    ),
    (list, "copy"): _list,
    (dict, "get"): _get,
    (dict, "copy"): _dict,
    (dict, "update"): _update,
    (dict, "keys"): _view(lambda key, _: key),
    (dict, "values"): _view(lambda _, value: value),
    (dict, "items"): _view(lambda key, value: (key, value)),
}
