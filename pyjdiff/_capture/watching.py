"""Watching the user's code that Python or a library calls by itself, and so without hooks.

From the moment that an array hides its values and is not private to the function, this thread's
trace function looks at what each such call can reach. Where a debugger has that place, the profile
function does. Where both are taken, the trace is refused.

The profile function also notices random draws that a replay would freeze. That is slower, so it is
set only during a library's call, or once a hook has met an object that may lead to such code.
"""

import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.libraries import OF_ARRAYS
from pyjdiff._base.memory import owner_of
from pyjdiff._base.source import is_library_file, is_our_file
from pyjdiff._capture import randomness
from pyjdiff._capture.draws import GLOBAL, fingerprint, forbid_replay
from pyjdiff._capture.functions import has_hooks, is_listed, is_users, runs_unhooked
from pyjdiff._capture.given import ORIGINALS
from pyjdiff._capture.reach import INERT, Reach, hidden_in, memory_of
from pyjdiff._capture.sharing import share_all
from pyjdiff._capture.threads import reachable_by_others
from pyjdiff._capture.walking import parts_of, walk
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.promotion import ON_HIDING, Promotion
from pyjdiff._trace.refusals import refusal, refuse, unseen_read
from pyjdiff._trace.tape import CURRENT, Tape

_CONTAINERS = (list, tuple, set, deque)


class _Watches(threading.local):
    open: tuple["Watch", ...] = ()


_WATCHES = _Watches()
#: Files whose code never has to be looked at.
_unwatched: set[str] = set()


class Watch:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.is_paused = False
        #: Whether any hidden array is over memory that NumPy does not own, and cannot tell by base.
        self.has_foreign_memory = False
        #: The functions of libraries whose globals have been looked at since the last change.
        self.cleared: set[CodeType] = set()
        #: By id, the labelled arrays that hold no hidden array.
        self.clean: MutableMapping[int, Any] = weakref.WeakValueDictionary()
        self._of_threads: dict[int, Any] | None = None
        _WATCHES.open += (self,)
        tape.on_close.append(self._close)

    def start(self, may_trace: bool = True) -> None:
        if may_trace and sys.gettrace() in (None, _trace, _trace_draws):
            sys.settrace(sys.gettrace() or _trace)
        elif sys.getprofile() in (None, _observe, _observe_one_call):
            sys.setprofile(_observe)
        else:
            _refuse_unwatched()

    def check(self) -> None:
        if sys.gettrace() is not _trace and sys.getprofile() is not _observe:
            _refuse_unwatched()
        self.look_at_threads(all_of_them=False)  # for arrays that were stored since the last look

    def _close(self) -> None:
        _WATCHES.open = tuple(watch for watch in _WATCHES.open if watch is not self)
        self.tape.watch = None
        if not _WATCHES.open and sys.gettrace() is _trace:
            sys.settrace(None)

    def expose(self, hidden: Iterable[Any], reader: str) -> None:
        error: DifferentiationError | None = None
        for found in hidden:
            error = error or refusal(*unseen_read(reader))
            if type(found) is Promotion:
                found.expose(error)
            else:
                self.tape.refusal = self.tape.refusal or error

    def look_at_threads(self, all_of_them: bool = True) -> None:
        self._of_threads = None  # the function is about to give them work, or to wait for them
        self.expose(hidden_in(self.tape, reachable_by_others(all_of_them)), "another thread")

    def _is_reachable_by_threads(self, array: Any) -> bool:
        if self._of_threads is None:
            self._of_threads = {}
            for value in reachable_by_others(all_of_them=False):
                if (memory := memory_of(value)) is not None:
                    self._of_threads[id(owner_of(memory))] = memory
                elif is_device_array(value):
                    self._of_threads[id(value)] = value
        return id(array) in self._of_threads

    def add(self, array: Any) -> None:
        """`array` is about to hide its values, and others may hold it."""
        hidden = [self.tape.promotions.get(id(array), array)]
        self.has_foreign_memory |= type(hidden[0]) is Promotion and array.base is not None
        self.cleared.clear()
        self.clean.clear()
        self.start()
        if self._is_reachable_by_threads(array):
            self.expose(hidden, "another thread")
        if (library := _library_that_passed(array)) is not None:
            self.expose(hidden, f"{library}, which passed it to a function of yours")

    def on_call(self, frame: FrameType, is_library: bool) -> None:
        if self.is_paused or not self.tape.hides_writes:
            return
        code = frame.f_code
        if not is_library:
            reach = Reach((), names=()).add_frame(frame)
        elif code in self.cleared:
            return
        else:
            self.cleared.add(code)
            reach = Reach(map(frame.f_globals.get, code.co_names))
        reader = f"{code.co_qualname}, which Python or a library calls by itself"
        self.expose(hidden_in(self.tape, reach), reader)


def _refuse_unwatched() -> None:
    refuse(
        "To follow a plain array that holds traced values, or a function given to pjd.replace, "
        "pyjdiff needs the thread's trace function or its profile function; both are taken.",
        "Stop the profiler or the debugger, or make that array from a traced one, such as `0 * x`.",
    )


def _on_hiding(tape: Tape, array: Any) -> None:
    if tape.watch is None:
        tape.watch = Watch(tape)
    tape.watch.add(array)


ON_HIDING.append(_on_hiding)


def package_running(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _library_that_passed(owner: Any) -> str | None:
    """The library that has called the user's code with this array, and may read it afterwards."""
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None:
        code, filename = frame.f_code, caller.f_code.co_filename
        is_library = is_library_file(filename) and not is_our_file(filename)
        if is_library and has_hooks(code) and not has_hooks(caller.f_code):
            given = map(frame.f_locals.get, code.co_varnames[: code.co_argcount])
            wrapped = map(caller.f_locals.get, caller.f_code.co_freevars)
            if (
                any(type(x) is np.ndarray and owner_of(x) is owner for x in given)
                and package_running(caller) not in sys.stdlib_module_names
                and not any(type(f) is FunctionType and f.__code__ is code for f in wrapped)
            ):
                return f"{package_running(caller)}.{caller.f_code.co_qualname}"
        frame = caller
    return None


def _trace(frame: FrameType, event: str, argument: Any) -> None:
    if ORIGINALS and (tell := ORIGINALS.get(id(frame.f_code))):
        tell(frame)
    if frame.f_code.co_filename not in _unwatched:
        _on_call(frame)


def _on_call(frame: FrameType) -> None:
    code, package = frame.f_code, package_running(frame)
    is_library = is_library_file(code.co_filename)
    is_stateless = package in OF_ARRAYS or package in sys.stdlib_module_names
    if (
        is_library
        and package not in sys.stdlib_module_names
        and is_listed(frame.f_globals.get("__name__"), code.co_qualname)
    ):
        # A call by name has been checked by a hook, but Python calls special methods by itself.
        is_implicit = code.co_name.startswith("__") and not has_hooks(code)
        if is_implicit and not _is_called_by_library(frame):
            for watch in _WATCHES.open:
                watch.on_call(frame, is_library=False)
    elif is_our_file(code.co_filename) or (is_library and is_stateless):
        _unwatched.add(code.co_filename)
    elif package == "bytecode":  # which puts the hooks in
        return
    elif is_library or (runs_unhooked(code) and not _only_stores(frame)):
        for watch in _WATCHES.open:
            watch.on_call(frame, is_library)


def _is_called_by_library(frame: FrameType) -> bool:
    """Without hooks, so that a search has been made at the way in."""
    caller = frame.f_back
    if caller is None or is_our_file(name := caller.f_code.co_filename):
        return False
    return is_library_file(name) and not has_hooks(caller.f_code)


def _only_stores(frame: FrameType) -> bool:
    """Whether it is the constructor that Python has written for a dataclass or a named tuple."""
    code = frame.f_code
    is_constructor = code.co_qualname == "__create_fn__.<locals>.__init__"
    return is_constructor or package_running(frame).startswith("namedtuple_")


def _observe(frame: FrameType, event: str, argument: Any) -> None:
    tape = CURRENT.tape
    if tape is None and not _WATCHES.open:
        sys.setprofile(None)
    elif event == "call":
        if _WATCHES.open and sys.gettrace() is not _trace:
            _trace(frame, event, argument)
    elif tape is not None and tape.replayed and tape.unrepeatable is None:
        if event == "c_call":
            if randomness.is_compiled_draw(argument):
                forbid_replay(tape)
        elif event == "return" and _may_have_drawn(frame):
            forbid_replay(tape)


def _may_have_drawn(frame: FrameType) -> bool:
    code = frame.f_code
    if is_our_file(code.co_filename) or randomness.METHOD_NAMES.isdisjoint(code.co_names):
        return False
    if has_hooks(code) or package_running(frame) == "bytecode":
        return False
    values = Reach((), names=(), by_name=True).add_frame(frame)
    # Libraries often look the global generator up and leave it unused, so its state is compared.
    return any(issubclass(type(v), randomness.SOURCES) and v is not GLOBAL for v in values)


def _observe_one_call(frame: FrameType, event: str, argument: Any) -> None:
    _observe(frame, event, argument)


def _trace_draws(frame: FrameType, event: str, argument: Any) -> Any:
    """`_observe` as a trace function."""
    if event == "return":
        _observe(frame, event, argument)
    elif event == "call" and _WATCHES.open:
        _trace(frame, event, argument)
    frame.f_trace_lines = False
    return None if randomness.METHOD_NAMES.isdisjoint(frame.f_code.co_names) else _trace_draws


def call_watched(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tape = CURRENT.tape
    if tape is None or not tape.replayed:
        return f(*args, **kwargs)
    # Under jit the recorder of draws does this, for the whole trace.
    state = tape.open_regions & tape.mapped_regions and fingerprint(GLOBAL)
    profile, trace = sys.getprofile(), sys.gettrace()
    if is_first := profile is None:
        sys.setprofile(_observe_one_call)
    elif profile not in (_observe, _observe_one_call):  # a profiler has that place
        if trace not in (None, _trace, _trace_draws):
            forbid_replay(tape)
        else:
            sys.settrace(_trace_draws)
    try:
        return f(*args, **kwargs)
    finally:
        if is_first and sys.getprofile() is _observe_one_call:
            sys.setprofile(None)
        if sys.gettrace() is _trace_draws:
            sys.settrace(trace or (_trace if _WATCHES.open else None))
        if state and state != fingerprint(GLOBAL):
            forbid_replay(tape)


#: Special methods that have hooks wherever they are called, or that only show or make an object.
_NEVER_IMPLICIT = frozenset(("__init__", "__call__", "__repr__"))


@functools.lru_cache(maxsize=1024)
def _has_implicit_methods(cls: type) -> bool:
    """Whether Python may call the user's code for an instance, with no call in sight."""
    return any(
        (name.startswith("__") and name not in _NEVER_IMPLICIT and is_users(member))
        or is_users(getattr(type(member), "__get__", None))
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


def _leads_to_unhooked_code(root: Any) -> bool:
    for value in walk(pending := [root], INERT):
        kind: Any = type(value)
        if kind is GeneratorType or kind is FunctionType:
            if runs_unhooked(value.gi_code if kind is GeneratorType else value.__code__):
                return True
        elif _has_implicit_methods(value if kind is type else kind):
            return True
        if kind in (*_CONTAINERS, MethodType, functools.partial) or hasattr(kind, "__next__"):
            parts = parts_of(value)  # such as the iterators inside a zip
            if not INERT.issuperset(map(type, parts)):
                pending += parts
    return False


def notice(value: Any, items: bool = False) -> Any:
    """`value`, whose special methods may be about to run, and with `items` those of its items."""
    kind, tape = type(value), CURRENT.tape
    if kind in INERT or tape is None or (kind in _CONTAINERS and not items):
        return value
    may_draw = tape.replayed and sys.getprofile() in (None, _observe_one_call)
    if (may_draw or tape.private) and _leads_to_unhooked_code(value):
        if may_draw:
            sys.setprofile(_observe)  # until the trace ends
        if kind is not FunctionType:  # which is given hooks when it is called
            share_all(tape)
    return value
