"""Python's compiled functions that call special methods or functions, which must get hooks."""

import copy
import functools
import heapq
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable
from types import CodeType, WrapperDescriptorType
from typing import Any

from pyjdiff._capture.callables import replacement_for, replaces, substitute
from pyjdiff._capture.callees import callee, intercept
from pyjdiff._capture.functions import hooked_code, hooked_function
from pyjdiff._capture.lookup import call_special
from pyjdiff._capture.members import ARITHMETIC, hookable, may_get_hooks
from pyjdiff._capture.objects import TEXT, Proxy, as_sort_key, has_code_for, iterator_of, operate
from pyjdiff._capture.on_demand import reaches_gradient
from pyjdiff._capture.reach import INERT
from pyjdiff._numpy.python_numbers import to_float
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import Tracer, lift, peek

Function = Callable[..., Any]

_PLAIN = INERT | {list, tuple, dict, set}


def _goes_before(*functions: Any, **groups: Any) -> Callable[[Function], Function]:
    """Register a function of the callee, what would be called for it, and its arguments."""

    def register(call: Function) -> Function:
        def rule(tape: Tape, f: Any) -> Any:
            return functools.partial(call, f, replacement_for(tape, f, after=rule))

        replaces(*functions, is_first=True, **groups)(rule)
        return call

    return register


#: Each calls only this method of its first argument.
_SPECIAL = {
    f: f"__{f.__name__}__"
    for f in (int, complex, reversed, copy.copy, operator.index, math.floor, math.ceil, math.trunc)
}


@_goes_before(*_SPECIAL)
def _call_special(f: Function, otherwise: Function, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) not in _PLAIN and has_code_for(args[0], _SPECIAL[f]):
        return call_special(args[0], _SPECIAL[f])
    return otherwise(*args, **kwargs)


@_goes_before(divmod)
def _divmod(_: Function, otherwise: Function, left: Any, right: Any) -> Any:
    if has_code_for(left, "__divmod__") or has_code_for(right, "__rdivmod__"):
        return operate("divmod", left, right)
    return otherwise(left, right)


# Iterables and functions as arguments


def _hooked_items(values: Any) -> Any:
    values = lift(values) if is_instance(values) else values
    has_code = type(values) not in _PLAIN and not _ITERATION.isdisjoint(hookable(type(values)))
    return iterator_of(values) if has_code else values


_ITERATION = frozenset(("__iter__", "__next__", "__getitem__"))
_ALL = slice(None)
#: For each, which arguments it iterates over, and which it calls.
_TAKING: dict[Any, tuple[slice, Any]] = {
    **dict.fromkeys((list, tuple, set, frozenset, deque, math.fsum), (slice(1), None)),
    **dict.fromkeys((itertools.chain, itertools.product, itertools.zip_longest), (_ALL, None)),
    **dict.fromkeys((itertools.islice, itertools.pairwise, itertools.cycle), (slice(1), None)),
    **dict.fromkeys((itertools.combinations, itertools.permutations), (slice(1), None)),
    **dict.fromkeys((itertools.accumulate, itertools.groupby), (slice(1), 1)),
    **dict.fromkeys((itertools.starmap, itertools.filterfalse), (slice(1, 2), 0)),
    **dict.fromkeys((itertools.takewhile, itertools.dropwhile), (slice(1, 2), 0)),
    **dict.fromkeys((heapq.nsmallest, heapq.nlargest), (slice(1, 2), 2)),
}


def _hooked_callback(f: Any) -> Any:
    return intercept(f) if may_get_hooks(getattr(f, "__func__", f)) else f


@_goes_before(*_TAKING)
def _call_taking(f: Function, otherwise: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and _PLAIN.issuperset(map(type, args)):
        return otherwise(*args)
    iterables, position = _TAKING[f]
    given = list(args)
    given[iterables] = map(_hooked_items, given[iterables])
    if position is not None:
        given[position : position + 1] = map(_hooked_callback, given[position : position + 1])
        kwargs |= {name: _hooked_callback(kwargs[name]) for name in kwargs.keys() & {"func", "key"}}
    return otherwise(*given, **kwargs)


@replaces(methods_of=[list], is_first=True)
def _sort(tape: Tape, f: Any) -> Any:
    if f.__name__ != "sort":
        return None
    otherwise = replacement_for(tape, f, after=_sort)
    return lambda *, key=None, **options: otherwise(
        key=as_sort_key if key is None else _hooked_callback(key), **options
    )


# The module `operator`

_SYMBOLS = dict(zip(ARITHMETIC, "+ - * @ / // % ** & | ^ << >>".split()))
_STATEMENTS = {
    **{name: f"return a {symbol} b" for name, symbol in _SYMBOLS.items()},
    **{f"i{name}": f"a {symbol}= b; return a" for name, symbol in _SYMBOLS.items()},
    **{
        name: f"return a {symbol} b"
        for name, symbol in zip("lt le eq ne gt ge".split(), "< <= == != > >=".split())
    },
    **{name: f"return {symbol}a" for name, symbol in zip(("neg", "pos", "invert"), "-+~")},
    "abs": "return abs(a)",
    "getitem": "return a[b]",
    "setitem": "a[b] = c",
    "contains": "return b in a",
}


@functools.cache
def _written_out(statement: str) -> Function:
    namespace: dict[str, Any] = {}
    exec(compile(f"def operator(a, b=None, c=None): {statement}", __file__, "exec"), namespace)
    return namespace["operator"]


_OPERATORS = {getattr(operator, f"__{name}__"): text for name, text in _STATEMENTS.items()}
_OPERATORS[pow] = _STATEMENTS["pow"]


@_goes_before(*_OPERATORS)
def _call_operator(f: Function, otherwise: Function, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = not kwargs and not (f is pow and len(args) > 2)
    if is_usual and any(hookable(type(x)) for x in args[:2]):
        return hooked_function(_written_out(_OPERATORS[f]))(*args)
    return otherwise(*args, **kwargs)


@replaces(instances_of=[WrapperDescriptorType])
def _slot_of_float(_: Tape, f: Any) -> Any:
    """Such as `float.__mul__`, which takes only a real float, and declines any other operand."""
    name = f.__name__.strip("_")
    is_reflected = name.startswith("r") and name[1:] in ARITHMETIC
    if f.__objclass__ is not float or name[is_reflected:] not in _STATEMENTS:
        return None

    def call(*args: Any) -> Any:
        expected = f(*map(peek, args))
        if expected is NotImplemented or Tracer not in map(type, args):
            return expected
        operands = [*map(to_float, args)][:: -1 if is_reflected else 1]
        return getattr(operator, f"__{name[is_reflected:]}__")(*operands)

    return call


substitute({operator.call: lambda f, /, *args, **kwargs: callee(f)(*args, **kwargs)})


def _get_attributes(names: tuple[str, ...], owner: Any) -> Any:
    found = [functools.reduce(callee(getattr), name.split("."), owner) for name in names]
    return found[0] if len(found) == 1 else tuple(found)


def _get_items(keys: tuple[Any, ...], container: Any) -> Any:
    found = [hooked_function(_written_out(_STATEMENTS["getitem"]))(container, key) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _call_method(make: Any, args: tuple[Any, ...], owner: Any) -> Any:
    """`make` and `args` are what would make the methodcaller again."""
    given = [*getattr(make, "args", []), *args]
    return callee(callee(getattr)(owner, given[0]))(*given[1:], **getattr(make, "keywords", {}))


@replaces(instances_of=[operator.attrgetter, operator.itemgetter, operator.methodcaller])
def _getter(_: Tape, f: Any) -> Any:
    make, args = f.__reduce__()
    if type(f) is operator.methodcaller:
        return functools.partial(_call_method, make, args)
    return functools.partial(
        _get_attributes if type(f) is operator.attrgetter else _get_items, args
    )


# Source code


@replaces(eval, exec, is_first=True)
def _source_runner(tape: Tape, f: Function) -> Any:
    if replacement_for(tape, f, after=_source_runner) is not f:
        return None

    def run(source: Any, globals: Any = None, locals: Any = None, **options: Any) -> Any:
        if globals is None:
            frame = sys._getframe(1)
            globals, locals = frame.f_globals, frame.f_locals if locals is None else locals
        if type(source) is str:
            text = source.lstrip(" \t") if f is eval else source
            source = compile(text, "<string>", f.__name__, dont_inherit=True)
        return f(
            hooked_code(source) if type(source) is CodeType else source, globals, locals, **options
        )

    return run


# Text


def shown_with_hooks(value: Any) -> Any:
    """For making text of `value`, whose own code for that may convert a traced number."""
    if type(value) in _PLAIN or (tape := CURRENT.tape) is None:
        return value
    has_code = any(has_code_for(value, name) for name in TEXT)
    return Proxy(value) if has_code and reaches_gradient(tape, value) else value


@_goes_before(print, repr, str, format)
def _call_printer(f: Function, otherwise: Function, /, *args: Any, **kwargs: Any) -> Any:
    count = len(args) if f is print else 1
    return otherwise(*map(shown_with_hooks, args[:count]), *args[count:], **kwargs)
