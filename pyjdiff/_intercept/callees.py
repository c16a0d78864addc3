"""What is called in place of each callee of the user's code. Nothing global is ever changed."""

import functools
import inspect
import logging
import random
import sys
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from pyjdiff._errors import name_of
from pyjdiff._intercept import operands
from pyjdiff._intercept.functions import hooked, is_users
from pyjdiff._intercept.rewriting import install_hooks
from pyjdiff._numpy import dispatch, python_numbers
from pyjdiff._numpy.methods import METHODS
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._tracing.tape import CURRENT, Tape
from pyjdiff._tracing.tracer import lift, peek

Function = Callable[..., Any]

#: These look at their caller's frame, so they cannot be called through a wrapper.
_FRAME_READERS = {id(f) for f in (super, locals, globals, vars, dir, eval, exec, breakpoint)}
_FRAME_READERS |= {id(f) for f in (sys._getframe, inspect.currentframe, warnings.warn)}
#: These call their first argument.
_APPLIERS = {id(f) for f in (map, filter, functools.reduce)}

#: Names of library functions that draw from a generator of their own.
_SAMPLERS = ("rvs", "random", "sample", "resample")


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain = cls.__new__ is object.__new__
    instance = object.__new__(cls) if plain else cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        intercept(instance.__init__)(*args, **kwargs)
    return instance


def intercept(f: Any) -> Any:
    """What to call instead of `f`, so that no traced value slips out of the current trace."""
    tape = CURRENT.tape
    if tape is None:
        return f
    kind = type(f)
    if kind is FunctionType:
        if is_users(f):
            return hooked(f)
    elif kind is MethodType:
        if is_users(f.__func__):
            return MethodType(hooked(f.__func__), f.__self__)
    elif kind is functools.partial:
        return functools.partial(intercept(f.func), *f.args, **f.keywords)
    elif is_users(call := inspect.getattr_static(kind, "__call__", None)):
        return MethodType(hooked(call), f)
    elif isinstance(f, type) and kind.__call__ is type.__call__ and is_users(_init_of(f)):
        return functools.partial(_construct, f)
    return _intercept_library(tape, f)


def _init_of(cls: Any) -> Any:
    return cls.__init__


def _package_of(f: Any) -> str:
    # A wrapper's __module__ is that of the function it wraps, so its globals come first.
    module = f.__globals__.get("__name__") if type(f) is FunctionType else None
    return str(module or getattr(f, "__module__", "")).partition(".")[0]


def _intercept_library(tape: Tape, f: Any) -> Any:
    replacement = python_numbers.REPLACEMENTS.get(id(f))
    if replacement is not None:
        return replacement
    owner = getattr(f, "__self__", None)
    if tape.replayed and (is_random_source(owner) or getattr(f, "__name__", None) in _SAMPLERS):
        tape.unrepeatable = DRAWS
    if type(owner) is np.ndarray:
        return functools.partial(_call_array_method, f)
    if isinstance(f, np.ufunc):
        return functools.partial(call_ufunc, f, "__call__")
    if isinstance(owner, np.ufunc):
        return functools.partial(call_ufunc, owner, f.__name__)
    package = _package_of(f)
    if package in ("numpy", "scipy"):
        return functools.partial(_call_numpy, f)
    if id(f) in _APPLIERS:
        return lambda g, *args, **kwargs: f(intercept(g), *map(lift, args), **kwargs)
    if isinstance(owner, logging.Logger) or package == "logging":
        return functools.partial(_call_logger, f)
    if (tape.promotions or tape.replayed) and callable(f) and id(f) not in _FRAME_READERS:
        return functools.partial(_call_other, f)
    return f


DRAWS = "draws random numbers"


def is_random_source(value: Any) -> bool:
    # np.random is imported lazily; until then nothing can be one of its generators.
    module = sys.modules.get("numpy.random")
    kinds = () if module is None else (module.Generator, module.RandomState, module.BitGenerator)
    return isinstance(value, (random.Random, *kinds))


def _note_random_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tape = CURRENT.tape
    if tape is not None and tape.replayed and any(map(is_random_source, (*args, *kwargs.values()))):
        tape.unrepeatable = DRAWS


def _call_numpy(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note_random_arguments(args, kwargs)
    return dispatch.dispatch(f, args, kwargs)


def _call_array_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    array, args, kwargs = lift(method.__self__), dispatch.lift_all(args), dispatch.lift_all(kwargs)
    if not dispatch.holds_tracer((array, args, kwargs)):
        return method(*args, **kwargs)
    if method.__name__ in METHODS:
        return METHODS[method.__name__](array, *args, **kwargs)
    unbound = getattr(np.ndarray, method.__name__)
    return dispatch.call_without_rule(unbound, name_of(method), (array, *args), kwargs)


def _call_logger(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    return f(*[peek(lift(arg)) for arg in args], **kwargs)


def _call_other(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note_random_arguments(args, kwargs)
    return f(*map(lift, args), **{name: lift(value) for name, value in kwargs.items()})


install_hooks(
    operand=lift,
    attribute=operands.attribute,
    arithmetic=operands.arithmetic,
    comparison=operands.binary,
    subscript=operands.subscript,
    store=operands.store,
    callee=intercept,
)
