"""Watching code that runs without hooks, for what would otherwise go unnoticed.

Such code may draw random numbers that a replay would freeze, or compare the NaNs that stand for
traced values in a plain array. The watch is this thread's profile function. That slows Python
down, so it is set only during a library's call, or once a hook has met an object that may lead to
such code.
"""

import contextlib
import functools
import gc
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import (
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from pyjdiff._intercept import randomness
from pyjdiff._intercept.draws import GLOBAL, fingerprint, forbid_replay
from pyjdiff._intercept.functions import is_users, runs_unhooked
from pyjdiff._intercept.harmless import before_using
from pyjdiff._intercept.objects import is_hidden
from pyjdiff._source import is_library_file, is_our_file
from pyjdiff._tracing.tape import CURRENT, refuse
from pyjdiff._tracing.tracer import Tracer

_INERT = frozenset(
    (Tracer, np.ndarray, np.float64, float, int, bool, str, type(None), range, slice, ModuleType)
)
_CONTAINERS = (list, tuple, set, deque)
#: How many items of a container are taken to speak for all.
_SAMPLE = 4


def _named_values(frame: FrameType, breadth: int | None = None) -> Iterator[Any]:
    """What the frame's code can get at: its variables, their items, and attributes it names."""
    names, seen = frame.f_code.co_names, set()
    pending = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        kind = type(value)
        if issubclass(kind, (*_CONTAINERS, dict)):
            pending += gc.get_referents(value)[:breadth]
        if kind is ModuleType or kind not in _INERT:
            pending += _attributes(value, names)


def _attributes(value: Any, names: tuple[str, ...]) -> list[Any]:
    """Without running any code of the value's own."""
    classes = (*type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ()))
    tables: list[Any] = list(map(vars, classes))
    if any("__dict__" in table for table in tables):
        try:
            own = object.__getattribute__(value, "__dict__")
        except (AttributeError, TypeError):
            own = {}
        # All of a library's module leads to all others, and so to some generator.
        is_library = type(value) is ModuleType and is_library_file(own.get("__file__") or "")
        if not (is_library or {"__dict__", "vars", "getattr"}.isdisjoint(names)):
            return list(own.values())
        tables.append(own)
    found = [table[name] for table in tables for name in names if name in table]
    for slot in [member for member in found if type(member) is MemberDescriptorType]:
        with contextlib.suppress(AttributeError, TypeError):
            found.append(slot.__get__(value))
    return found


def _observe(frame: FrameType, event: str, argument: Any) -> None:
    tape, code = CURRENT.tape, frame.f_code
    if tape is None:
        sys.setprofile(None)
    elif event == "call":
        if tape.hides_writes and runs_unhooked(code):
            _check_reads(frame)
    elif tape.replayed and tape.unrepeatable is None:
        if event == "c_call":
            if randomness.is_compiled_draw(argument):
                forbid_replay(tape)
        elif event == "return" and _may_have_drawn(frame):
            forbid_replay(tape)


def _check_reads(frame: FrameType) -> None:
    if any(map(is_hidden, _named_values(frame))):
        refuse(
            f"An array that holds traced values was read by code that pyjdiff cannot see into: "
            f"{frame.f_code.co_qualname}, which Python or a library calls by itself.",
            "Call it directly, or make that array from a traced one, such as `0 * x`.",
        )


def _may_have_drawn(frame: FrameType) -> bool:
    code = frame.f_code
    if is_our_file(code.co_filename) or randomness.METHOD_NAMES.isdisjoint(code.co_names):
        return False
    if not (is_library_file(code.co_filename) or runs_unhooked(code)):
        return False
    values = _named_values(frame, breadth=16)
    # Libraries often look the global generator up and leave it unused, so its state is compared.
    return any(issubclass(type(v), randomness.SOURCES) and v is not GLOBAL for v in values)


def _observe_one_call(frame: FrameType, event: str, argument: Any) -> None:
    _observe(frame, event, argument)


def call_watched(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tape = CURRENT.tape
    if tape is None or not (tape.hides_writes or tape.replayed):
        return f(*args, **kwargs)
    # Under jit the recorder of draws does this, for the whole trace.
    state = tape.open_regions & tape.mapped_regions and fingerprint(GLOBAL)
    if is_first := sys.getprofile() is None:
        sys.setprofile(_observe_one_call)
    try:
        return f(*args, **kwargs)
    finally:
        if is_first and sys.getprofile() is _observe_one_call:
            sys.setprofile(None)
        if state and state != fingerprint(GLOBAL):
            forbid_replay(tape)


def _watch_until_the_trace_ends() -> None:
    if sys.getprofile() in (None, _observe_one_call):
        sys.setprofile(_observe)


#: Special methods that have hooks wherever they are called, or that only show or make an object.
_HARMLESS = frozenset(("__init__", "__call__", "__repr__"))


@functools.lru_cache(maxsize=1024)
def _has_implicit_methods(cls: type) -> bool:
    """Whether Python may call the user's code for an instance, with no call in sight."""
    return any(
        (name.startswith("__") and name not in _HARMLESS and is_users(member))
        or is_users(getattr(type(member), "__get__", None))
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


@functools.lru_cache(maxsize=1024)
def _has_attribute_code(cls: type, special: str) -> bool:
    return any(
        is_users(member if name == special else getattr(type(member), "__get__", None))
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


def notice_owner(owner: Any, special: str) -> None:
    """`notice` for an attribute, which can run only a descriptor or that `special` method."""
    cls: Any = type(owner)
    if cls not in _INERT and _has_attribute_code(cls, special):
        notice(owner)


def _leads_to_unhooked_code(value: Any, depth: int = 3) -> bool:
    kind: Any = type(value)
    if kind in _INERT:
        return False
    if kind is GeneratorType and runs_unhooked(value.gi_code):
        return True
    if kind is FunctionType:
        return runs_unhooked(value.__code__)
    if _has_implicit_methods(value if kind is type else kind):
        return True
    if kind in _CONTAINERS:
        parts = value
    elif kind in (MethodType, functools.partial) or hasattr(kind, "__next__"):
        parts = gc.get_referents(value)  # such as the iterators inside a zip
    else:
        return False
    return depth > 0 and any(
        _leads_to_unhooked_code(part, depth - 1) for part in itertools.islice(parts, _SAMPLE)
    )


def notice(value: Any) -> Any:
    """`value`, which is about to be used in a way that may run its special methods."""
    if type(value) not in _INERT and (tape := CURRENT.tape) is not None:
        if tape.borrowed is not None:
            before_using(value)
        # An iterator goes on running after this, when an array may have been written into.
        at_risk = tape.hides_writes or tape.replayed or hasattr(type(value), "__next__")
        if at_risk and sys.getprofile() is not _observe and _leads_to_unhooked_code(value):
            _watch_until_the_trace_ends()
    return value
