"""The two calls into Julia (see `julia/bridge.jl`). They release the GIL, and take turns.

A request is a conversation. When its Julia code calls Python, the request returns with that call,
and a further request hands Julia the outcome. So Python code runs on the thread that asked, while
no lock is held and no Julia frame is on the stack (see `julia/crossing/conversations.jl`).
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from pyjdiff._base.errors import explain
from pyjdiff._runtime import interrupts, messages
from pyjdiff._runtime.failures import Failures
from pyjdiff._runtime.messages import Message
from pyjdiff._runtime.progress import Task


class _Connection:
    def __init__(self) -> None:
        from pyjdiff._runtime.runtime import has_juliacall
        from pyjdiff._runtime.startup import kernel_folder, start  # `import pyjdiff` stays quick

        self.runtime, request, run = start(ask)
        self._has_juliacall = has_juliacall
        text, handle = ctypes.c_char_p, ctypes.c_ssize_t
        self._request = ctypes.CFUNCTYPE(text, text)(request)
        # Julia code that juliacall's users write may call Python through PythonCall.
        self._request_with_gil = ctypes.PYFUNCTYPE(text, text)(request)
        self.run = functools.partial(self.runtime.call, ctypes.CFUNCTYPE(text, handle, text)(run))
        settings = {
            "object_header": object.__basicsize__,
            "blas_threads": self._blas_threads(),
            "kernel_folder": kernel_folder(self.runtime),
        }
        #: Julia's world age, which any definition advances.
        self.world = ctypes.c_size_t.from_address(self._set_up("configure", **settings))
        if self.runtime.is_ours or has_juliacall():  # else Julia is the host, and has the signals
            self.runtime.interrupts = interrupts.watch_signals(
                lambda source: self._set_up("watch_signals", source=source)
            )
        #: Whether Julia has run the user's source, which may leave files open or exit hooks.
        self.has_run_source = False

    def _set_up(self, request: str, **fields: Any) -> Any:
        message = {"request": request, "id": next(_conversations), **fields}
        return Failures().result_of(self.exchange(message))

    def exchange(self, message: Message) -> Message:
        request = self._request_with_gil if self._has_juliacall() else self._request

        def job() -> Message:
            text, _copies_to_keep = messages.write(message)
            return messages.read(request(text))

        return self.runtime.call(job, spawns=True)

    def _blas_threads(self) -> int | None:
        """One for each core, as NumPy has, unless the user has chosen. Julia's default is half."""
        chosen = any(name in os.environ for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))
        if chosen or not self.runtime.is_ours:
            return None
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class _Closed(NamedTuple):
    cause: str
    way_out: str

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(explain(self.cause, self.way_out))


_FORKED = _Closed(
    "Julia was started before this process was forked, and cannot run in the copy.",
    "Start processes by 'spawn' or 'forkserver'.",
)
_SHUT_DOWN = _Closed(
    "Python is exiting, and Julia has been shut down.",
    "Register exit handlers that use pyjdiff after importing it.",
)


class _Serving(threading.local):
    #: The conversation whose call to Python this thread is in the middle of.
    conversation: int | None = None


# Re-entrant, for a signal handler that calls pyjdiff as a call into Julia returns.
_lock = threading.RLock()
_connection: Any = None
_conversations = itertools.count()
_serving = _Serving()
#: What answers Julia's calls to Python.
_servers: list[Callable[[Message], Message]] = []
serve_with = _servers.append

#: Handles that Julia drops at the next request; a finaliser may run at any time, so it cannot call.
released: deque[int] = deque()
#: Conversations that an interrupt made Python walk away from.
_abandoned: deque[int] = deque()


def _after_fork() -> None:
    global _connection
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    startup = sys.modules.get("pyjdiff._runtime.startup")
    # A start that failed or was interrupted may have left Julia running, too.
    if getattr(startup, "has_loaded_julia", bool)():
        _connection = _FORKED


if hasattr(os, "register_at_fork"):
    # A fork in the middle of a matrix product hangs the parent's BLAS.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


@atexit.register  # now, so that it follows the handlers of whoever imports us
def _shut_down() -> None:
    global _connection
    if type(_connection) is not _Connection or not _connection.has_run_source:
        return
    if _lock.acquire(timeout=1):  # a daemon thread may be in the middle of a long call
        try:
            if (runtime := _connection.runtime).may_shut_down:
                _connection = _SHUT_DOWN
                runtime.shut_down()
        finally:
            _lock.release()


def _drain(pending: deque[int]) -> list[int]:
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(pending.popleft())
    return taken


def connect() -> None:
    """Start Julia, if that has not been done."""
    global _connection
    with _lock:
        if _connection is None:
            with Task("starting Julia"):
                _connection = _Connection()


def prepare_for_source() -> None:
    connect()
    _connection.runtime.check_may_load_packages()
    _connection.has_run_source = True


def _exchange(message: Message) -> Message:
    with _lock:
        connect()
        chores = {"release": _drain(released), "abandon": _drain(_abandoned)}
        return _connection.exchange(message | chores)


def ask(request: str, **fields: Any) -> Any:
    """Send a request, and serve the calls to Python that it leads to."""
    id_, outer, failures = next(_conversations), _serving.conversation, Failures()
    try:
        reply = _exchange({"request": request, "id": id_, "within": outer, **fields})
        while "callback" in reply:
            _serving.conversation = id_
            outcome = failures.outcome_of(_servers[0], reply["callback"])
            reply = _exchange({"request": "resume", "id": id_, **outcome})
    except BaseException:
        _abandoned.append(id_)
        raise
    finally:
        _serving.conversation = outer
    return failures.result_of(reply)


def run(handle: int, array_addresses: bytes) -> None:
    try:
        with _lock:
            failure = _connection.run(handle, array_addresses)
    except SystemError as error:  # the loop of a library's ufunc has left an exception set
        raise error.__cause__ or error from None
    if failure is not None:
        reply = messages.read(failure)
        if reply["error"] == "interrupted":
            interrupts.handle_sigint()
            return run(handle, array_addresses)  # the handler did not raise
        Failures().result_of(reply)


def is_unchanged(watch: int) -> bool:
    """Whether the state that Julia has copied into the object with this handle is as it was."""
    with _lock:
        return _connection.run(watch, b"") is None


class Generations(NamedTuple):
    """Numbers that change when Julia's functions may have, and when the primitives' rules may."""

    functions: int
    rules: int


_known = (0, Generations(0, 0))


def generations() -> Generations:
    """They are asked for only if the world age has moved, which takes no call to see."""
    global _known
    if _connection is None:
        connect()
    world, known = _connection.world.value, _known
    if world != known[0]:
        known = _known = world, Generations(*ask("generations"))
    return known[1]
