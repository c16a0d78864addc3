"""The two calls into Julia (see `julia/bridge.jl`). They release the GIL, and take turns."""

import ctypes
import functools
import json
import os
import threading
from typing import Any, NoReturn

from pyjdiff._errors import DifferentiationError, GuardFailed, explain

_EXCEPTIONS: dict[str, type[Exception]] = {
    "no_rule": DifferentiationError,
    "undefined": DifferentiationError,
    "guard": GuardFailed,
    "index": IndexError,
    "memory": MemoryError,
}


class JuliaError(RuntimeError):
    """An exception from Julia that has no counterpart in Python."""


class _Connection:
    def __init__(self) -> None:
        from pyjdiff._bridge.startup import start  # `import pyjdiff` stays quick

        runtime, request, run = start()
        text, handle = ctypes.c_char_p, ctypes.c_ssize_t
        self.request = functools.partial(runtime.call, ctypes.CFUNCTYPE(text, text)(request))
        self.run = functools.partial(runtime.call, ctypes.CFUNCTYPE(text, handle, text)(run))
        self.ask("configure", object_header=object.__basicsize__, blas_threads=_blas_threads())

    def ask(self, request: str, **fields: Any) -> Any:
        text = json.dumps({"request": request, **fields}, ensure_ascii=False, separators=(",", ":"))
        return _answer(self.request(text.encode(errors="surrogateescape")))


def _blas_threads() -> int | None:
    """One for each core, as NumPy has, unless the user has chosen. Julia's default is half that."""
    if any(name in os.environ for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")):
        return None
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _answer(reply: bytes) -> Any:
    fields = json.loads(reply.decode(errors="surrogateescape"))
    if "error" in fields:
        raise _EXCEPTIONS.get(fields["error"], JuliaError)(fields["message"])
    return fields["result"]


class _Forked:
    def __getattr__(self, name: str) -> NoReturn:
        cause = "Julia was started before this process was forked, and cannot run in the copy."
        raise RuntimeError(explain(cause, "Start processes by 'spawn' or 'forkserver'."))


# Re-entrant, for a signal handler that calls pyjdiff as a call into Julia returns.
_lock = threading.RLock()
_connection: Any = None


def _after_fork() -> None:
    global _connection
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    if _connection is not None:
        _connection = _Forked()


if hasattr(os, "register_at_fork"):
    # A fork in the middle of a matrix product hangs the parent's BLAS.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )


def ask(request: str, **fields: Any) -> Any:
    """Send a request, starting Julia first if this is the first one."""
    global _connection
    with _lock:
        if _connection is None:
            _connection = _Connection()
        return _connection.ask(request, **fields)


def run(handle: int, array_addresses: bytes) -> None:
    with _lock:
        failure = _connection.run(handle, array_addresses)
    if failure is not None:
        _answer(failure)
