"""libjulia in this process.

Julia gets no signal handlers: with them it runs a listener that steals SIGINT and SIGTERM, even
after Python's handlers are put back. But without its SIGSEGV handler, a thread that enters or
exits Julia while another collects garbage crashes. So only two threads ever run Julia, in turn,
and neither exits: Python's main thread, and a thread of ours that works for all the others.

Ours starts Julia, so it alone serves `Threads.@spawn`, and the user's Julia code runs on it.

juliacall enters Julia from the main thread without taking turns with us. So once it is imported,
the main thread makes its own calls, and ours works with collection switched off.
"""

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from pyjdiff._base.errors import explain
from pyjdiff._runtime import libjulia
from pyjdiff._runtime.interrupts import Flags
from pyjdiff._runtime.locate import Julia

_STACK_BYTES = 16 << 20


def has_juliacall() -> bool:
    return "juliacall" in sys.modules


class _Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._result: Any = None
        self._error: Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._result = self._function()
        except Exception as error:
            self._error = error
        self._running.release()

    def ends_within(self, seconds: float) -> bool:
        return self._running.acquire(timeout=seconds)

    def wait(self) -> Any:
        # A signal that reaches another thread does not wake this one.
        while not self.ends_within(0.1):
            pass
        if self._error is not None:
            raise self._error
        return self._result


class Runtime:
    def __init__(self, julia: Julia, plan: libjulia.Plan) -> None:
        self.julia, self.plan = julia, plan
        try:
            self._library = libjulia.load(plan)
        except OSError as error:
            way_out = "Name another Julia in PYJDIFF_JULIA."
            raise RuntimeError(explain(f"Julia cannot be loaded: {error}", way_out)) from None
        #: False if juliacall started it, or if it started Python.
        self.is_ours = not self._library.jl_is_initialized()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._has_thread = self._is_shared = False
        self._process, self._main_thread = os.getpid(), threading.main_thread().ident
        #: Whether our thread may be at work, after Ctrl-C has ended our wait for it.
        self._is_busy = False
        #: Julia's own, once the package is loaded.
        self.interrupts = Flags()

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()

    def _on_own_thread(self, job: Callable[[], Any]) -> Any:
        if not self._has_thread:
            self._has_thread = True
            previous = threading.stack_size(_STACK_BYTES)
            threading.Thread(target=self._serve, name="julia", daemon=True).start()
            threading.stack_size(previous)
            if not self.is_ours:
                self._on_own_thread(self._join_julia)
        if self._is_busy:
            self._wait_until_idle()
        self._is_busy = True
        try:
            self._jobs.put(sent := _Job(job))
            result = sent.wait()
        except BaseException:
            self._is_busy = self.interrupts.must_stop = True
            raise
        self._is_busy = False
        return result

    def _wait_until_idle(self) -> None:
        self._jobs.put(last := _Job(lambda: None))
        last.wait()
        self._is_busy = self.interrupts.must_stop = False

    def _join_julia(self) -> None:
        """Make this thread one of Julia's that serves its own I/O and never holds up the GC."""
        library = self._holding_the_gil()
        library.jl_adopt_thread()
        library.jl_enter_threaded_region()
        library.jl_load_dynamic_library.restype = ctypes.c_void_p
        internal = library.jl_load_dynamic_library(None, 0, 0)  # no name: libjulia-internal
        ctypes.PyDLL("libjulia-internal", handle=internal).jl_gc_safe_enter()

    def _holding_the_gil(self) -> ctypes.PyDLL:
        """libjulia for calls during which juliacall, which needs the GIL, cannot be collecting."""
        return ctypes.PyDLL(self.plan.library)

    def _without_collecting(self, job: Callable[[], Any]) -> Any:
        enable = self._holding_the_gil().jl_gc_enable
        was_enabled = enable(0)
        try:
            return job()
        finally:
            enable(was_enabled)

    def call(self, function: Callable[..., Any], *args: Any, spawns: bool = False) -> Any:
        """Call a `@cfunction`, after `share`. Callers must take turns.

        With `spawns`, it may run the user's code, which may wait for tasks of its own.
        """
        is_main = threading.get_ident() == self._main_thread
        if is_main and (not (spawns and self.is_ours) or has_juliacall()):
            if self._is_busy:
                self._wait_until_idle()
            return function(*args)
        job = functools.partial(function, *args)
        if has_juliacall():
            return self._on_own_thread(functools.partial(self._without_collecting, job))
        # A Julia that started Python has its signal handlers, so any thread may enter it.
        return self._on_own_thread(job) if self.is_ours else job()

    def evaluate(self, source: str) -> None:
        """Run Julia code, starting Julia if need be. It does nothing after `share`."""
        if self.is_ours:
            self._on_own_thread(lambda: None if self._is_shared else self._start_up(source))
        else:
            self.check_may_load_packages()
            self.call(self._include_string, source)

    def check_may_load_packages(self) -> None:
        """Loading one waits for Julia's other threads to pause, which juliacall's never does."""
        is_main = threading.get_ident() == self._main_thread
        if has_juliacall() and not (self.is_ours or is_main):
            cause = "juliacall started Julia, so only the main thread can load Julia code."
            way_out = "Make pyjdiff's first call, and those that take Julia source, in that thread."
            raise RuntimeError(explain(cause, way_out))

    def run_exit_hooks(self) -> None:
        """Before juliacall does so on the main thread, where they would wait for ours."""
        if os.getpid() == self._process:
            hooks = functools.partial(self._include_string, "Base._atexit(Cint(0))")
            self._on_own_thread(functools.partial(self._without_collecting, hooks))

    def shut_down(self) -> None:
        """Run Julia's exit hooks and finalisers, which flush its files. It is of no use after."""
        self._on_own_thread(functools.partial(self._library.jl_atexit_hook, 0))

    @property
    def may_shut_down(self) -> bool:
        """juliacall, or a Julia that started Python, does that itself."""
        if not self.is_ours or has_juliacall():
            return False
        self._jobs.put(last := _Job(lambda: None))
        return last.ends_within(1)  # the user's Julia code may never stop

    def share(self) -> None:
        """Let the main thread in. Ours goes on serving from a call that never holds up the GC."""

        def serve_from_julia() -> None:
            self._is_shared = True
            self._serve()

        def park() -> None:
            if not self._is_shared:
                callback = ctypes.CFUNCTYPE(None)(serve_from_julia)
                address = ctypes.cast(callback, ctypes.c_void_p).value
                self._include_string(f"PyJDiff.park(UInt({address}))")

        if self.is_ours:
            self._jobs.put(_Job(park))
            if not self._on_own_thread(lambda: self._is_shared):
                raise RuntimeError("Julia's main thread could not be parked.")

    def _start_up(self, source: str) -> None:
        if not self._library.jl_is_initialized():
            libjulia.initialise(self._library, self.plan.bindir)
        self._include_string(source)

    def _include_string(self, source: str) -> None:
        """The one way into the parser that needs no compiling. `jl_eval_string` takes 0.3 s."""

        def call(name: str, *args: object) -> ctypes.c_void_p:
            function = (self._holding_the_gil() if has_juliacall() else self._library)[name]
            function.restype = ctypes.c_void_p
            return ctypes.c_void_p(function(*args))

        def value(name: str) -> ctypes.c_void_p:
            return ctypes.c_void_p.in_dll(self._library, name)

        include_string, identity = (
            call("jl_get_global", value("jl_base_module"), call("jl_symbol", name))
            for name in (b"include_string", b"identity")
        )
        text, file = call("jl_cstr_to_string", source.encode()), value("jl_an_empty_string")
        arguments = (ctypes.c_void_p * 4)(identity, value("jl_main_module"), text, file)
        call("jl_call", include_string, arguments, len(arguments))
