"""The stand-ins that the user has given to functions, with `pjd.replace`."""

import threading
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, FrameType, MethodType, MethodWrapperType
from typing import Any

from pyjdiff._trace.current import CURRENT

Function = Callable[..., Any]

#: By the `key_of` a function, what a trace calls in its place. Most of the time it is empty.
GIVEN: dict[Hashable, Function] = {}
#: Called whenever that changes, for the caches that depend on it.
ON_CHANGE: list[Callable[[], None]] = []
#: By the id of code that a stand-in should run in place of, what to tell of a frame that runs it.
ORIGINALS: dict[int, Callable[[FrameType], None]] = {}


class Rules:
    """What `jit` and the tape know of `GIVEN`."""

    #: Equal for equal stand-ins, so that a program can tell whether it was traced with these.
    version: Any = ()
    #: Has the trace function of the current tape look for `ORIGINALS`.
    watch: Callable[[Any], None]


class _Running(threading.local):
    #: The functions whose stand-ins are running, to which each is the original.
    keys: frozenset[Hashable] = frozenset()


RUNNING = _Running()
_COMPILED_METHODS = BuiltinMethodType, MethodWrapperType


def key_of(f: Any) -> Hashable:
    """A method is a new object each time that it is read, and a callee need not be hashable."""
    if type(f) is MethodType:
        return id(f.__self__), id(f.__func__)
    return (id(f.__self__), f.__name__) if type(f) in _COMPILED_METHODS else id(f)


def concerns(f: Any) -> bool:
    """Whether `f` has a stand-in, for all callers or as the method of some object."""
    return any(key == id(f) or (type(key) is tuple and key[1] == id(f)) for key in list(GIVEN))


def given_for(f: Any) -> Function | None:
    """What to call for `f`, if the user has replaced it. That sees to hooks and the journal."""
    if not GIVEN:
        return None
    if CURRENT.tape is not None:
        Rules.watch(CURRENT.tape)
    if (key := key_of(f)) in GIVEN:
        return None if key in RUNNING.keys else GIVEN[key]
    if type(f) is MethodType:
        unbound: Any = f.__func__
    elif type(f) in _COMPILED_METHODS:
        unbound = getattr(type(f.__self__), f.__name__, None)
    else:
        return None
    call = None if id(unbound) in RUNNING.keys else GIVEN.get(id(unbound))
    return call and MethodType(call, f.__self__)
