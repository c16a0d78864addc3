"""Starting Julia in this process and loading the PyJDiff package into it."""

import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from pyjdiff._bridge.install import announce
from pyjdiff._bridge.locate import Julia, cache_folder, find_julia
from pyjdiff._errors import explain

_OPTIONS = ("--startup-file=no", "--threads=1,0", "--gcthreads=1", "--handle-signals=yes")
#: Julia needs its handler for SIGSEGV, which its collector uses. These it must give back.
_PYTHONS_SIGNALS = "SIGINT SIGTERM SIGQUIT SIGUSR1 SIGABRT SIGPIPE SIGILL SIGSYS SIGTRAP".split()
_STACK_BYTES = 16 << 20


def project_folder() -> Path:
    """The folder with Project.toml: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    bundled = package / "_julia_project"
    return bundled if bundled.exists() else package.parent


def julia_environment() -> dict[str, str]:
    """For a Julia subprocess that shares our compiled package, and leaves ~/.julia alone."""
    return os.environ | {
        "JULIA_DEPOT_PATH": f"{cache_folder() / 'depot'}{os.pathsep}",
        "JULIA_LOAD_PATH": f"{project_folder()}{os.pathsep}@stdlib",
    }


def _julia_string(text: object) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(text))) + '"'


class _Runtime:
    """Julia's main thread is one of ours, which does nothing once the package is loaded.

    So it does not matter which thread came first or whether that thread ends, and the signals
    that Julia blocks are blocked only there. Every caller is a thread that Julia adopts.
    """

    def __init__(self, julia: Julia) -> None:
        self.julia = julia
        try:
            self._library = ctypes.CDLL(julia.library, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            way_out = "Name another Julia in PYJDIFF_JULIA."
            raise RuntimeError(explain(f"Julia cannot be loaded: {error}", way_out)) from None
        self.is_ours = not self._library.jl_is_initialized()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        if self.is_ours:
            previous = threading.stack_size(_STACK_BYTES)
            threading.Thread(target=self._serve, name="julia", daemon=True).start()
            threading.stack_size(previous)
            self._started = self._submit(self._initialise)

    def _serve(self) -> None:
        while True:
            job, done = self._jobs.get()
            try:
                done.set_result(job())
            except Exception as error:
                done.set_exception(error)

    def _submit(self, job: Callable[[], None], done: Future[None] | None = None) -> Future[None]:
        done = done or Future()
        self._jobs.put((job, done))
        return done

    def _initialise(self) -> None:
        options = [b"julia", *map(str.encode, _OPTIONS)]
        count = ctypes.c_int(len(options))
        values = ctypes.pointer((ctypes.c_char_p * len(options))(*options))
        self._library.jl_parse_opts(ctypes.byref(count), ctypes.byref(values))
        with _signal_handlers_kept():
            self._library.jl_init_with_image_file(os.fsencode(self.julia.bindir), None)

    def _include_string(self, source: str) -> None:
        """Not `jl_eval_string`, whose way into the parser takes 0.3 s to compile."""

        def call(name: str, *args: object) -> ctypes.c_void_p:
            function = self._library[name]
            function.restype = ctypes.c_void_p
            return ctypes.c_void_p(function(*args))

        base = ctypes.c_void_p.in_dll(self._library, "jl_base_module")
        main = ctypes.c_void_p.in_dll(self._library, "jl_main_module")
        include_string = call("jl_get_global", base, call("jl_symbol", b"include_string"))
        call("jl_call2", include_string, main, call("jl_cstr_to_string", source.encode()))

    def evaluate(self, source: str) -> None:
        if self.is_ours:
            self._started.result()
            self._submit(lambda: self._include_string(source)).result()
        else:
            self._include_string(source)

    def park(self) -> None:
        """Open Julia to other threads. Nothing can be evaluated after this."""
        if not self.is_ours:
            return
        parked: Future[None] = Future()

        def wait_forever() -> None:
            parked.set_result(None)
            threading.Event().wait()

        def job() -> None:
            callback = ctypes.CFUNCTYPE(None)(wait_forever)
            address = ctypes.cast(callback, ctypes.c_void_p).value
            self._include_string(f"PyJDiff.park(UInt({address}))")
            raise RuntimeError("Julia's main thread could not be parked.")

        self._submit(job, parked).result()


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """By `sigaction`, since Python's `signal` module works in the main thread only."""
    if sys.platform == "win32":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = {getattr(signal, name): ctypes.create_string_buffer(256) for name in _PYTHONS_SIGNALS}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


_runtime: _Runtime | None = None


def entry_points() -> tuple[int, int]:
    """Start Julia if need be, and return the addresses of `request` and `run_loaded`."""
    global _runtime
    if _runtime is None:
        _runtime = _Runtime(find_julia())
    table = _load_package(_runtime)
    if table is None:
        _precompile(_runtime.julia)
        table = _load_package(_runtime, even_if_stale=True)
    if table is None:
        way_out = f"Delete {cache_folder() / 'depot'} and try again."
        raise RuntimeError(explain("Julia could not load pyjdiff's package.", way_out))
    _runtime.park()
    return table


def _load_package(runtime: _Runtime, even_if_stale: bool = False) -> tuple[int, int] | None:
    project = project_folder()
    uuid = tomllib.loads((project / "Project.toml").read_text())["uuid"]
    table = (ctypes.c_void_p * 2)()
    runtime.evaluate(f"""
        let depot = {_julia_string(cache_folder() / "depot")}, project = {_julia_string(project)}
            if {str(runtime.is_ours).lower()}
                pushfirst!(Base.append_bundled_depot_path!(empty!(DEPOT_PATH)), depot)
                push!(push!(empty!(LOAD_PATH), project), "@stdlib")
            else
                depot in DEPOT_PATH || push!(DEPOT_PATH, depot)
                project in LOAD_PATH || push!(LOAD_PATH, project)
            end
            package = Base.PkgId(Base.UUID("{uuid}"), "PyJDiff")
            if {str(even_if_stale).lower()} || Base.isprecompiled(package)
                Core.eval(Main, :(const PyJDiff = $(Base.require(package))))
                Core.eval(Main, :(PyJDiff.publish_entry_points(UInt({ctypes.addressof(table)}))))
            end
        end
    """)
    return (table[0], table[1]) if table[0] and table[1] else None


def _precompile(julia: Julia) -> None:
    announce("one-time set-up: compiling its Julia package, which takes a minute or two")
    command = [julia.executable, "--startup-file=no", "-e", "using PyJDiff"]
    done = subprocess.run(
        command, env=julia_environment(), stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode != 0:
        output = os.fsdecode(done.stderr).strip()[:1500]
        cause = f"Julia could not compile pyjdiff's package:\n{output}"
        way_out = f"Check that {cache_folder()} is writable (PYJDIFF_CACHE moves it)."
        raise RuntimeError(explain(cause, way_out))
    announce("ready")
