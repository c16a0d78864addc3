"""Calls. The user's functions are inlined, and a library's go by a rule or a template."""

import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from pyjdiff._base.libraries import WITH_HANDLERS
from pyjdiff._capture.functions import is_users
from pyjdiff._capture.given import GIVEN, concerns, given_for
from pyjdiff._capture.places import is_named
from pyjdiff._capture.randomness import NUMPY_GENERATORS
from pyjdiff._capture.state.purity import is_pure, package_of
from pyjdiff._loops import builtin_calls, draws, lists, numpy_calls, objects, operators, prelude
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import cursor_of
from pyjdiff._loops.instructions import for_each_option
from pyjdiff._loops.objects import is_constant
from pyjdiff._loops.templates import Member, call_template, describe
from pyjdiff._loops.values import (
    Agent,
    Cursor,
    Function,
    Generator,
    Method,
    Raises,
    Ref,
    Union,
    Unsupported,
    Value,
    is_array,
    is_number,
)
from pyjdiff._loops.world import is_named_tuple, is_plain_class
from pyjdiff._numpy.handlers import handler_of
from pyjdiff._numpy.python_numbers import MATH

Kwargs = dict[str, Value]
#: By their class, how to call the functions of another language. Each takes what `call` does.
FOREIGN: dict[type, Callable[[Context, Any, list[Value], Kwargs], Value]] = {}
#: They have no handlers, since they take no arrays.
_MAKERS = frozenset(
    map(id, (np.eye, np.identity, np.linspace, np.arange, np.tri, np.array, np.asarray, complex))
)
#: Given constants, they depend on nothing else.
_OF_CONSTANTS = frozenset(
    map(id, (int, float, bool, str, round, abs, pow, divmod, slice, np.dtype))
)


def _bound(c: Context, function: Function, args: list[Value], kwargs: Kwargs) -> dict[str, Value]:
    code = function.code
    names = code.co_varnames
    positional, keyword_only = (
        names[: code.co_argcount],
        names[code.co_argcount : code.co_argcount + code.co_kwonlyargcount],
    )
    variables, extra = dict(zip(positional, args)), dict[str, Value]()
    rest = iter(names[len(positional) + len(keyword_only) :])
    for name, value in kwargs.items():
        if name in variables and name not in positional[: code.co_posonlyargcount]:
            raise Raises()
        (variables if name in (*positional[code.co_posonlyargcount :], *keyword_only) else extra)[
            name
        ] = value
    defaults = (
        dict(zip(reversed(positional), reversed(function.defaults))) | function.keyword_defaults
    )
    variables = defaults | variables
    if len(variables) < len(positional) + len(keyword_only):
        raise Raises()
    if code.co_flags & inspect.CO_VARARGS:
        variables[next(rest)] = tuple(map(c.kept, args[len(positional) :]))
    elif len(args) > len(positional):
        raise Raises()
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[next(rest)] = objects.new_dict(c, extra.items())
    elif extra:
        raise Raises()
    return variables


def _call_function(c: Context, function: Function, args: list[Value], kwargs: Kwargs) -> Value:
    variables, flags = _bound(c, function, args, kwargs), function.code.co_flags
    if flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unsupported("calls a coroutine")
    if flags & inspect.CO_GENERATOR:
        if ".0" in variables and type(variables[".0"]) is not Cursor:
            # From 3.15 on a generator expression takes its own iterator, and does so at once.
            variables[".0"] = cursor_of(c, variables[".0"])
        return Generator(c.e.block, function, {name: c.kept(x) for name, x in variables.items()})
    return c.run(function, variables)


def _named_tuple(c: Context, cls: Any, args: list[Value], kwargs: Kwargs) -> Value:
    maker = next(base for base in cls.__mro__ if "__new__" in vars(base))
    if "_field_defaults" not in vars(maker) or cls.__init__ is not tuple.__init__:
        raise Unsupported(f"makes a {cls.__name__}")
    given = dict(zip(cls._fields, args))
    values = (
        {
            name: c.world.value_of(x, (cls.__qualname__, name))
            for name, x in cls._field_defaults.items()
        }
        | given
        | kwargs
    )
    if len(args) > len(given) or given.keys() & kwargs or values.keys() != set(cls._fields):
        raise Raises()
    return tuple.__new__(cls, [c.kept(values[name]) for name in cls._fields])


def _construct(c: Context, cls: type, args: list[Value], kwargs: Kwargs) -> Value:
    if type(cls).__call__ is not type.__call__:
        raise Unsupported(f"makes a {cls.__name__}")
    if issubclass(cls, tuple):
        return _named_tuple(c, cls, args, kwargs)
    has_defaults = c.world.member(cls, "__new__") is vars(object)["__new__"] and not hasattr(
        cls, "__del__"
    )
    if not has_defaults or getattr(cls, "__abstractmethods__", None):
        raise Unsupported(f"makes a {cls.__name__}")
    instance = c.new(cls)
    if c.call(c.world.member(cls, "__init__"), [instance, *args], kwargs) is not None:
        raise Raises()
    return instance


def _by_rule(
    c: Context, rule: Callable[..., Value] | None, args: list[Value], kwargs: Kwargs
) -> Value:
    return (
        NotImplemented
        if rule is None or not _accepts(rule, len(args), tuple(kwargs))
        else rule(c, *args, **kwargs)
    )


@functools.cache
def _accepts(rule: Callable[..., Value], count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(count + 1), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _is_numerical(f: Any) -> bool:
    """Whether it is a library's function that only computes, and that the tracer knows."""
    if not (is_named(f) and is_pure(f)):
        return False
    owner = getattr(f, "__self__", None)
    if type(f) is MethodType or type(owner) is np.ufunc:
        return (
            is_named(owner) and not isinstance(owner, type) and package_of(owner) in WITH_HANDLERS
        )
    is_scalar_type = isinstance(f, type) and issubclass(f, np.generic)
    return id(f) in _MAKERS or is_scalar_type or type(f) is np.ufunc or handler_of(f) is not None


def _call_library(c: Context, f: Any, args: list[Value], kwargs: Kwargs) -> Value:
    if type(f) in FOREIGN:
        return FOREIGN[type(f)](c, f, args, kwargs)
    owner = getattr(f, "__self__", None)
    if isinstance(owner, NUMPY_GENERATORS):
        return draws.draw(c, owner, f.__name__, args, kwargs)
    is_math = type(f) is BuiltinFunctionType and package_of(f) in ("math", "cmath")
    is_of_constant = type(f) is BuiltinFunctionType and owner is not None and is_constant(owner)
    if (is_math or is_of_constant or id(f) in _OF_CONSTANTS) and is_constant(
        (*args, *kwargs.values())
    ):
        return operators.folded(f, *args, **kwargs)
    if (result := _by_rule(c, builtin_calls.RULES.get(id(f)), args, kwargs)) is not NotImplemented:
        return result
    is_elementwise = is_math or (
        type(f) is np.ufunc and f.signature is None and f.nout == 1 and len(args) == f.nin
    )
    if (
        is_elementwise
        and not kwargs
        and (not is_math or (f in MATH and all(map(is_number, args))))
        and is_pure(f)
    ):
        return operators.numeric(c, f, args)
    rule = numpy_calls.RULES.get(f.name if type(f) is Member else id(f))
    if rule is None and not (type(f) is Member or (is_math and f in MATH) or _is_numerical(f)):
        raise Unsupported(f"calls {describe(f)}")
    args, kwargs = (
        [lists.as_data(c, x) for x in args],
        {name: lists.as_data(c, x) for name, x in kwargs.items()},
    )
    if (result := _by_rule(c, rule, args, kwargs)) is not NotImplemented:
        return result
    return lists.from_data(c, call_template(c.e, f, args, kwargs, c.before_write))


def _call_method(c: Context, owner: Value, name: str, args: list[Value], kwargs: Kwargs) -> Value:
    is_view = name in ("keys", "values", "items") and objects.are_dicts(owner)
    if type(owner) is Union and not is_view:
        kept, named = [c.kept(x) for x in args], {key: c.kept(x) for key, x in kwargs.items()}
        return c.split(owner, lambda x: call(c, objects.get_attribute(c, x, name), kept, named))
    if is_array(owner) or is_number(owner):
        return call(c, Member(name, True), [owner, *args], kwargs)
    fields = getattr(type(owner), "_fields", ())
    if isinstance(owner, tuple) and not args and kwargs.keys() <= set(fields):
        return tuple.__new__(
            type(owner), [c.kept(kwargs.get(field, x)) for field, x in zip(fields, owner)]
        )
    cls = dict if is_view else objects.class_of(owner)
    if (
        result := _by_rule(c, builtin_calls.METHODS.get((cls, name)), [owner, *args], kwargs)
    ) is NotImplemented:
        raise Unsupported(f"calls {cls.__name__}.{name}")
    return result


def _check_not_replaced(f: Value) -> None:
    """A stand-in that the user has given is Python's to call."""
    reals = f.population.members if type(f) is Agent else [f.real if type(f) is Ref else f]
    for real in reals:
        if given_for(real) is not None or concerns(real):
            raise Unsupported(f"calls {describe(real)}, which pjd.replace has replaced")


def call(c: Context, f: Value, args: list[Value], kwargs: Kwargs) -> Value:
    kind = type(f)
    if GIVEN:
        _check_not_replaced(f)
    if kind is Function:
        return _call_function(c, f, args, kwargs)
    if kind is Method:
        return (
            _call_method(c, f.owner, f.function, args, kwargs)
            if type(f.function) is str
            else call(c, f.function, [f.owner, *args], kwargs)
        )
    if kind is FunctionType and (is_users(f) or f.__module__ == prelude.__name__):
        return _call_function(c, c.world.function(f), args, kwargs)
    if (
        kind is FunctionType and hasattr(f, "_compiled") and not is_users(f)
    ):  # `jit` has no effect in a trace
        return call(c, c.world.value_of(vars(f)["_compiled"].f, None), args, kwargs)
    if kind is MethodType and is_users(f.__func__):
        return call(c, f.__func__, [c.world.value_of(f.__self__, None), *args], kwargs)
    if kind is functools.partial:
        first, named = (c.world.part_of(f, name) for name in ("args", "keywords"))
        return call(
            c,
            c.world.value_of(f.func, None),
            [*operators.unpacked(c, first), *args],
            objects.entries(c, named) | kwargs,
        )
    if kind is Union:
        kept, named = [c.kept(x) for x in args], {key: c.kept(x) for key, x in kwargs.items()}
        return c.split(f, lambda x: call(c, x, kept, named))
    if kind is not Member and (method := objects.special(c, f, "__call__")) is not None:
        return call(c, method, args, kwargs)
    if isinstance(f, type) and (is_plain_class(f) or is_named_tuple(f)):
        return _construct(c, f, args, kwargs)
    if id(f) in builtin_calls.PASSING:
        return _call_library(c, f, args, kwargs)
    count = len(args)
    return for_each_option(
        c,
        lambda *given: _call_library(c, f, list(given[:count]), dict(zip(kwargs, given[count:]))),
        *args,
        *kwargs.values(),
    )
