"""What is called in place of each callee of the user's code. Nothing global is ever changed."""

import builtins
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from pyjdiff._base.classes import member_of
from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture import caches, randomness
from pyjdiff._capture.callables import has_own_rule, module_of, replacement_for
from pyjdiff._capture.functions import (
    always_gets_hooks,
    hooked,
    hooked_function,
    is_hooked_on_demand,
    is_users,
    wraps_users,
)
from pyjdiff._capture.given import GIVEN, given_for
from pyjdiff._capture.members import class_member, has_users_method, may_get_hooks
from pyjdiff._capture.on_demand import reaches_gradient
from pyjdiff._capture.state.calls import given_to_partial, journalled, returning_contents
from pyjdiff._capture.whole_lists import TAKING_WHOLE, call_on_whole
from pyjdiff._numpy.handlers import handler_of
from pyjdiff._numpy.hooking import special_method, use_hooks
from pyjdiff._numpy.shortcuts import SHORTCUTS
from pyjdiff._trace.labels import LABELS
from pyjdiff._trace.subclasses import SubclassTracer, holder_of
from pyjdiff._trace.tape import CURRENT, Tape

Function = Callable[..., Any]

_COMPILED = frozenset((BuiltinFunctionType, np.ufunc, type(np.sum)))
_BUILT_IN_CLASSES = frozenset(id(x) for x in vars(builtins).values() if type(x) is type)
_MAKES_INSTANCES = vars(type)["__call__"]


def intercept(f: Any) -> Any:
    """What to call instead of `f`, so that no traced value slips out of the current trace."""
    call, tape = callee(f), CURRENT.tape
    if tape is None or tape.journal is None or not callable(f):
        return call
    return returning_contents(tape.journal, f, call)


def callee(f: Any) -> Any:
    """`intercept` for hooked code, which will tell the journal what it reads of the result."""
    tape = CURRENT.tape
    if tape is None or not callable(f):
        return special_method(f, "__call__") or f if type(f) is SubclassTracer else f
    if GIVEN and (call := given_for(f)) is not None:
        return call
    if f is sum or (LazyList.exist and id(f) in TAKING_WHOLE):
        return functools.partial(call_on_whole, functools.partial(_followed, tape), f)
    if (kind := type(f)) is functools.partial:
        args, keywords = given_to_partial(tape.journal, f)
        return functools.partial(callee(f.func), *args, **keywords)
    if kind in _COMPILED or id(f) in _BUILT_IN_CLASSES:
        return _followed(tape, f)
    if _starts_on_demand(f) and not _has_rule(tape, f):
        return functools.partial(_call_on_demand, tape, f)
    if caches.is_cached(f):
        return functools.partial(_call_cached, tape, f)
    return _followed(tape, f)


def _constructors(cls: type) -> list[Any]:
    new = member_of(cls.__mro__, "__new__")
    return [getattr(new, "__func__", new), member_of(cls.__mro__, "__init__")]


def _starts_on_demand(f: Any) -> bool:
    if type(f) is FunctionType or type(f) is MethodType:
        return is_hooked_on_demand(f if type(f) is FunctionType else f.__func__)
    if (call := class_member(f, "__call__")) is not _MAKES_INSTANCES:
        return is_hooked_on_demand(call)
    steps = _constructors(f)
    return any(map(is_hooked_on_demand, steps)) and not any(map(always_gets_hooks, steps))


def _has_rule(tape: Tape, f: Any) -> bool:
    # Asking for a handler also loads those of the library, whose code may be about to need them.
    is_key = type(f) is MethodType or class_member(f, "__hash__") is object.__hash__
    return handler_of(f if is_key else type(None)) is not None or has_own_rule(tape, f)


def _call_on_demand(tape: Tape, f: Any, /, *args: Any, **kwargs: Any) -> Any:
    # From Python 3.14 on, the method of a singledispatchmethod is an object, and hides its cases.
    is_dispatcher = type(f).__module__ == "functools"
    if not (is_dispatcher or reaches_gradient(tape, f, (*args, *kwargs.values()))):
        return _followed(tape, f)(*args, **kwargs)
    return with_hooks(f)(*args, **kwargs)


def _call_cached(tape: Tape, f: Any, /, *args: Any, **kwargs: Any) -> Any:
    if caches.has_traced_key(tape, (args, kwargs)):
        return caches.call_past_cache(tape, callee, f, args, kwargs)
    return _followed(tape, f)(*args, **kwargs)


def with_hooks(f: Any) -> Any:
    """For a callable that starts with Python code, whoever has written that."""
    if type(f) is FunctionType:
        return hooked_function(f)
    if type(f) is MethodType:
        return MethodType(hooked_function(f.__func__), f.__self__)
    if (call := class_member(f, "__call__")) is _MAKES_INSTANCES:
        return functools.partial(construct, f)
    return MethodType(hooked_function(call), f)


def _followed(tape: Tape, f: Any) -> Any:
    if tape.journal is None:
        return _unjournalled(tape, f)
    return journalled(tape.journal, f, functools.partial(_unjournalled, tape))


def _unjournalled(tape: Tape, f: Any) -> Any:
    if id(f) in SHORTCUTS and not LABELS:
        return functools.partial(_call_common, tape, f)
    kind = type(f)
    if kind is FunctionType:
        if is_users(f):
            return hooked_function(f)
        if wraps_users(f):
            return _through_decorator(f)
    elif kind is MethodType:
        if always_gets_hooks(f.__func__):
            return MethodType(_unjournalled(tape, f.__func__), f.__self__)
    elif kind not in _COMPILED and id(f) not in _BUILT_IN_CLASSES:
        if has_users_method(call := class_member(f, "__call__")):
            return callee(call.__get__(f, kind))
        if call is _MAKES_INSTANCES and any(map(always_gets_hooks, _constructors(f))):
            return functools.partial(construct, f)
    return _of_library(tape, f)


def _of_library(tape: Tape, f: Any) -> Any:
    if tape.replayed:
        randomness.note_callee(tape, f, module_of(f))
    return replacement_for(tape, f)


def _call_common(tape: Tape, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = SHORTCUTS[id(f)](args, kwargs)
    return _of_library(tape, f)(*args, **kwargs) if result is None else result


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`"""
    if (new := cls.__new__) is object.__new__:
        instance = new(cls)
    else:
        needs_hooks = may_get_hooks(new) or issubclass(cls, np.ndarray)
        instance = (callee(new) if needs_hooks else new)(cls, *args, **kwargs)
    if cls not in type(holder_of(instance)).__mro__:
        return instance
    init = class_member(holder_of(instance), "__init__")
    if init is not object.__init__ or new is object.__new__:
        call = callee(init.__get__(instance, type(instance)))
        if (result := call(*args, **kwargs)) is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return instance


def _through_decorator(f: Any) -> Any:
    if hasattr(f, "registry") and hasattr(f, "dispatch"):  # functools.singledispatch
        return lambda x, *args, **kwargs: callee(f.dispatch(x.__class__))(x, *args, **kwargs)
    # The method of a singledispatchmethod holds its implementations in no cell.
    # A context manager that decorates has code of its own to run.
    is_whole = module_of(f) == "functools" or f.__code__.co_qualname.startswith("ContextDecorator")
    return hooked_function(f) if is_whole else hooked(f)


use_hooks(intercept)
