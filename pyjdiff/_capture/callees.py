"""What is called in place of each callee of the user's code. Nothing global is ever changed."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture import randomness
from pyjdiff._capture.callables import module_of, replacement_for
from pyjdiff._capture.functions import hooked, hooked_function, is_users, wraps_users
from pyjdiff._capture.objects import class_member
from pyjdiff._capture.state.calls import journalled, returning_contents
from pyjdiff._capture.whole_lists import TAKING_WHOLE, call_on_whole
from pyjdiff._numpy.overrides import use_hooks
from pyjdiff._numpy.shortcuts import SHORTCUTS
from pyjdiff._trace.labels import LABELS
from pyjdiff._trace.tape import CURRENT, Tape

Function = Callable[..., Any]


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
        return f
    if f is sum or (LazyList.exist and id(f) in TAKING_WHOLE):
        return functools.partial(call_on_whole, functools.partial(_followed, tape), f)
    return _followed(tape, f)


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
        if is_users(f.__func__) or wraps_users(f.__func__):
            return MethodType(_unjournalled(tape, f.__func__), f.__self__)
    elif kind is functools.partial:
        return functools.partial(intercept(f.func), *f.args, **f.keywords)
    elif is_users(call := class_member(f, "__call__")):
        return MethodType(hooked(call), f)
    elif call is vars(type)["__call__"] and is_users(f.__init__):
        return functools.partial(_construct, f)
    return _of_library(tape, f)


def _of_library(tape: Tape, f: Any) -> Any:
    if tape.replayed:
        randomness.note_callee(tape, f, module_of(f))
    return replacement_for(tape, f)


def _call_common(tape: Tape, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = SHORTCUTS[id(f)](args, kwargs)
    return _of_library(tape, f)(*args, **kwargs) if result is None else result


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain = cls.__new__ is object.__new__
    instance = object.__new__(cls) if plain else hooked(cls.__new__)(cls, *args, **kwargs)
    if isinstance(instance, cls):
        callee(instance.__init__)(*args, **kwargs)
    return instance


def _through_decorator(f: Any) -> Any:
    if hasattr(f, "registry") and hasattr(f, "dispatch"):  # functools.singledispatch
        return lambda x, *args, **kwargs: intercept(f.dispatch(x.__class__))(x, *args, **kwargs)
    return hooked(f)


use_hooks(intercept)
