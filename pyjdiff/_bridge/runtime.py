"""libjulia in this process.

Julia gets no signal handlers: with them it runs a listener that steals SIGINT and SIGTERM, even
after Python's handlers are put back. But without its SIGSEGV handler, a thread that enters or
exits Julia while another collects garbage crashes. So only two threads ever run Julia, in turn,
and neither exits: Python's main thread, and a thread of ours that works for all the others.
"""

import contextlib
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pyjdiff._bridge.locate import Julia
from pyjdiff._errors import explain

_OPTIONS = ("--startup-file=no", "--threads=1,0", "--gcthreads=1", "--handle-signals=no")
_STACK_BYTES = 16 << 20


class Runtime:
    def __init__(self, julia: Julia) -> None:
        self.julia = julia
        try:
            self._library = ctypes.CDLL(julia.library, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            way_out = "Name another Julia in PYJDIFF_JULIA."
            raise RuntimeError(explain(f"Julia cannot be loaded: {error}", way_out)) from None
        #: False if someone else, such as juliacall, started it.
        self.is_ours = not self._library.jl_is_initialized()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._is_shared = False
        if self.is_ours:
            previous = threading.stack_size(_STACK_BYTES)
            threading.Thread(target=self._serve, name="julia", daemon=True).start()
            threading.stack_size(previous)

    def _serve(self) -> None:
        while True:
            job, done = self._jobs.get()
            try:
                done.set_result(job())
            except Exception as error:
                done.set_exception(error)

    def _on_own_thread(self, job: Callable[[], Any]) -> Any:
        if not self.is_ours:
            return job()
        done: Future[Any] = Future()
        self._jobs.put((job, done))
        return done.result()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a `@cfunction`, after `share`. Callers must take turns."""
        if threading.current_thread() is threading.main_thread():
            return function(*args)
        return self._on_own_thread(lambda: function(*args))

    def evaluate(self, source: str) -> None:
        """Run Julia code, starting Julia if need be. It does nothing after `share`."""
        self._on_own_thread(lambda: None if self._is_shared else self._include_string(source))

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
            self._jobs.put((park, Future()))
            if not self._on_own_thread(lambda: self._is_shared):
                raise RuntimeError("Julia's main thread could not be parked.")

    def _initialise(self) -> None:
        options = [b"julia", *map(str.encode, _OPTIONS)]
        count = ctypes.c_int(len(options))
        values = ctypes.pointer((ctypes.c_char_p * len(options))(*options))
        self._library.jl_parse_opts(ctypes.byref(count), ctypes.byref(values))
        with contextlib.ExitStack() as restore:
            # libuv makes pipes non-blocking, after which Python's own reads and writes lose data.
            for descriptor in (0, 1, 2):
                with contextlib.suppress(OSError, AttributeError):
                    restore.callback(os.set_blocking, descriptor, os.get_blocking(descriptor))
            self._library.jl_init_with_image_file(os.fsencode(self.julia.bindir), None)

    def _include_string(self, source: str) -> None:
        """Not `jl_eval_string`, whose way into the parser takes 0.3 s to compile."""

        def call(name: str, *args: object) -> ctypes.c_void_p:
            function = self._library[name]
            function.restype = ctypes.c_void_p
            return ctypes.c_void_p(function(*args))

        if not self._library.jl_is_initialized():
            self._initialise()
        base = ctypes.c_void_p.in_dll(self._library, "jl_base_module")
        main = ctypes.c_void_p.in_dll(self._library, "jl_main_module")
        include_string = call("jl_get_global", base, call("jl_symbol", b"include_string"))
        call("jl_call2", include_string, main, call("jl_cstr_to_string", source.encode()))
