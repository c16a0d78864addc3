"""Loading and initialising libjulia, either of which ends the process if it fails.

So `rehearsal.py` first runs this file as a script, for which it imports only the standard library.
"""

import contextlib
import ctypes
import json
import mmap
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

_OPTIONS = ("--startup-file=no", "--threads=1,0", "--gcthreads=1", "--handle-signals=no")
#: What the script prints before and after it starts Julia.
BEGUN, ENDED = "starting Julia", "Julia has started"


class Plan(NamedTuple):
    library: str
    bindir: str
    #: Libraries to make global first, in this order.
    preloads: tuple[str, ...] = ()


def load(plan: Plan) -> ctypes.CDLL:
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # libuv would reuse the number, and then abort
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.platform == "win32":
        # Julia's DLLs lie beside julia.exe. Python searches the first of these, and Julia PATH.
        os.add_dll_directory(plan.bindir)
        os.environ["PATH"] = os.pathsep.join([plan.bindir, *os.get_exec_path()])
    for path in plan.preloads:
        ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    with _without_probing() if loaded_path("libstdc++.so.6") else contextlib.nullcontext():
        return ctypes.CDLL(plan.library, mode=ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def _without_probing() -> Iterator[None]:
    """libjulia forks to choose a libstdc++, and exits if it cannot fork or SIGCHLD is ignored."""
    name = "JULIA_PROBE_LIBSTDCXX"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def initialise(library: ctypes.CDLL, bindir: str) -> None:
    options = [b"julia", *map(str.encode, _OPTIONS)]
    count = ctypes.c_int(len(options))
    values = ctypes.pointer((ctypes.c_char_p * len(options))(*options))
    library.jl_parse_opts(ctypes.byref(count), ctypes.byref(values))
    with contextlib.ExitStack() as restore:
        # libuv makes pipes non-blocking, after which Python's own reads and writes lose data.
        for descriptor in (0, 1, 2):
            with contextlib.suppress(OSError, AttributeError):
                restore.callback(os.set_blocking, descriptor, os.get_blocking(descriptor))
        library.jl_init_with_image_file(os.fsencode(bindir), None)


class _LinkMap(ctypes.Structure):
    """The leading fields of the dynamic linker's `link_map`."""

    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def loaded_path(name: str) -> str | None:
    """The library that Linux will use for this name, because the process has it already."""
    if sys.platform != "linux":
        return None
    try:
        handle = ctypes.c_void_p(ctypes.CDLL(name, mode=os.RTLD_NOLOAD)._handle)
    except OSError:
        return None
    entry, rtld_di_linkmap = ctypes.POINTER(_LinkMap)(), 2
    ctypes.CDLL("libdl.so.2").dlinfo(handle, rtld_di_linkmap, ctypes.byref(entry))
    return os.fsdecode(entry.contents.name)


def memory_limits() -> dict[str, tuple[int, int, int]]:
    """Those that are set, by option of `ulimit`: the resource, its bytes, and the bytes in use."""
    if sys.platform != "linux":
        return {}
    import resource

    found = {}
    for option, kind, field in ("-v", resource.RLIMIT_AS, 0), ("-d", resource.RLIMIT_DATA, 5):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with open("/proc/self/statm") as file:
                found[option] = kind, limit, int(file.read().split()[field]) * mmap.PAGESIZE
    return found


def _rehearse(plan: Plan, loaded: list[str], room: dict[str, int]) -> None:
    """Start Julia in a process that has these libraries, and this much room under each limit."""
    print(BEGUN, flush=True)
    for path in loaded:
        with contextlib.suppress(OSError):  # it may need others that only its importer finds
            ctypes.CDLL(path)
    for option, (kind, limit, used) in memory_limits().items():
        import resource

        resource.setrlimit(kind, (min(used + max(room[option], 0), limit), limit))
    library = load(plan)
    initialise(library, plan.bindir)
    # libjulia goes on without its compiler if that cannot be loaded.
    print(ENDED if library.jl_get_LLVM_VERSION() else "Its compiler cannot be loaded.", flush=True)


if __name__ == "__main__":
    fields, *conditions = json.loads(sys.argv[1])
    try:
        _rehearse(Plan(*fields), *conditions)
    except OSError as error:
        print(error, flush=True)
    os._exit(0)
