"""Refusing a trace in which code without hooks calls a function that the user has replaced.

Such a call cannot be redirected, but the thread's trace function sees its frame: that of the
function itself or, for a ufunc and its kin, that of the tracer's method which NumPy calls.
"""

import functools
import os
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._base.files import is_our_file
from pyjdiff._base.source import describe, user_source
from pyjdiff._capture.given import ORIGINALS, RUNNING, Rules, given_for, key_of
from pyjdiff._capture.places import MISSING, attributes_of, fetch
from pyjdiff._capture.reach import ATOMS, Reach, hidden_by
from pyjdiff._capture.walking import walk
from pyjdiff._capture.watching import Watch, package_running
from pyjdiff._trace.subclasses import SubclassTracer, holder_of, tracer_of
from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import Tracer, is_live, lift, node_of

_DISPATCHER = type(np.sum)
_HOOKS = os.path.dirname(__file__) + os.sep
_OTHER_ATOMS = ATOMS - {Tracer, SubclassTracer}


class _Original(NamedTuple):
    #: What was replaced, and a Python function that a call of it runs.
    replaced: Any
    function: FunctionType
    #: Its first argument, if only one object's calls are meant.
    owner: Any = MISSING

    def runs_in(self, frame: FrameType) -> bool:
        """The closures that one decorator makes have the same code."""
        code, variables = frame.f_code, frame.f_locals
        cells = zip(code.co_freevars, self.function.__closure__ or ())
        if any(variables.get(name, MISSING) is not fetch(cell, None) for name, cell in cells):
            return False
        if self.owner is MISSING or not code.co_argcount:
            return True
        return variables.get(code.co_varnames[0]) is self.owner


def _originals(replaced: Any, f: Any, owner: Any = MISSING) -> Iterator[_Original]:
    if type(f) is FunctionType:
        yield _Original(replaced, f, owner)
    elif type(f) is MethodType:
        yield from _originals(replaced, f.__func__, f.__self__)
    elif type(f) is functools.partial:
        yield from _originals(replaced, f.func)
    elif isinstance(f, type):
        for method in f.__new__, vars(f).get("__init__"):
            yield from _originals(replaced, method) if type(method) is FunctionType else ()
    elif type(call := type(f).__call__) is FunctionType:
        yield _Original(replaced, call, f)
    elif type(f) is not _DISPATCHER and (inner := (attributes_of(f) or {}).get("__wrapped__")):
        yield from _originals(replaced, inner, owner)


class _WithTracers(Reach):
    def _add(self, values: list[Any]) -> None:
        self._pending += values

    def __iter__(self) -> Iterator[Any]:
        for value in walk(self._pending, _OTHER_ATOMS):
            yield value
            if type(value) is SubclassTracer:
                self._pending += tracer_of(value), holder_of(value)
            elif type(value) is not Tracer:
                self._enter(value, type(value))


def tracers_reached(roots: Iterable[Any], frame: FrameType | None = None) -> Iterator[Any]:
    """Traced values, and arrays that hide some, in the `roots` or within the reach of a frame."""
    tape = CURRENT.tape
    reach: Reach = _WithTracers(roots)
    if frame is not None:
        reach = _WithTracers(roots, names=(), into_code=True).add_frame(frame)
    return (x for x in reach if is_live(x) or (tape and tape.hides_writes and hidden_by(tape, x)))


def is_differentiated_within(value: Any) -> bool:
    found = map(lift, tracers_reached([value]))
    return any(type(x) is Tracer and node_of(x).is_differentiated for x in found)


def _refuse(tape: Tape, f: Any, caller: FrameType | None) -> None:
    """At the end of the trace, since an error in the trace function would end the watch."""
    while caller is not None and is_our_file(caller.f_code.co_filename):
        caller = caller.f_back
    inside = f", in {caller.f_code.co_qualname}" if caller else ""
    tape.refusal = tape.refusal or DifferentiationError(
        f"{name_of(f)} has been replaced, but is called on traced values by code that pyjdiff "
        f"cannot see into{inside}.\n{describe(user_source())}\n"
        "Hand that code a function of your own that makes the call, or replace the "
        "function that calls it."
    )


def _on_function(originals: list[_Original], frame: FrameType) -> None:
    if (tape := CURRENT.tape) is None or tape.refusal is not None:
        return
    for original in originals:
        is_bypassed = key_of(original.replaced) not in RUNNING.keys and original.runs_in(frame)
        if is_bypassed and any(True for _ in tracers_reached((), frame)):
            _refuse(tape, original.replaced, frame.f_back)


def _on_protocol(frame: FrameType) -> None:
    f, caller = frame.f_locals[frame.f_code.co_varnames[1]], frame.f_back
    if (tape := CURRENT.tape) is None or caller is None or given_for(f) is None:
        return
    filename = caller.f_code.co_filename
    # Handlers, and NumPy's own functions, are free to be written in terms of any other.
    is_handler = is_our_file(filename) and not filename.startswith(_HOOKS)
    is_call = frame.f_locals.get("method", "__call__") == "__call__"
    if is_call and not is_handler and package_running(caller) != "numpy":
        _refuse(tape, f, caller)


def watch_for(replaced: Iterable[Any]) -> None:
    """From now on, for these functions and no others."""
    by_code: dict[int, list[_Original]] = {}
    found: dict[int, Any] = {}
    for f in replaced:
        for original in _originals(f, f):
            by_code.setdefault(id(original.function.__code__), []).append(original)
        if type(f) is np.ufunc or type(f) is _DISPATCHER:
            name = "__array_ufunc__" if type(f) is np.ufunc else "__array_function__"
            code: CodeType = vars(Tracer)[name].__code__
            found[id(code)] = _on_protocol
    found |= {key: functools.partial(_on_function, xs) for key, xs in by_code.items()}
    ORIGINALS.update(found)
    for key in ORIGINALS.keys() - found.keys():
        del ORIGINALS[key]


class _Watch(Watch):
    """It only keeps the trace function in place."""

    def on_call(self, frame: FrameType, is_library: bool) -> None:
        pass


_watched: weakref.WeakSet[Tape] = weakref.WeakSet()


def _watch(tape: Tape) -> None:
    if ORIGINALS and tape not in _watched:
        _watched.add(tape)
        _Watch(tape).start()


Rules.watch = _watch
