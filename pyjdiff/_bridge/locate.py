"""Finding a Julia that pyjdiff can run in."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from pyjdiff._bridge.install import installed_julia
from pyjdiff._errors import explain

VERSION = (1, 12)
VERSION_TEXT = ".".join(map(str, VERSION))

_DESCRIBE = """
println(VERSION); println(Sys.BINDIR)
print(abspath(Libc.Libdl.dlpath(Base.isdebugbuild() ? "libjulia-debug" : "libjulia")))
"""


class Julia(NamedTuple):
    version: str
    bindir: str
    library: str

    @property
    def executable(self) -> str:
        return os.path.join(self.bindir, "julia")


class Unsuitable(Exception):
    pass


def cache_folder() -> Path:
    import platformdirs  # which running a saved program does not need

    named = os.environ.get("PYJDIFF_CACHE")
    return Path(named).expanduser().absolute() if named else platformdirs.user_cache_path("pyjdiff")


def find_julia() -> Julia:
    """The Julia in this process, else in PYJDIFF_JULIA, else on PATH, else our own."""
    if running := running_julia():
        return running
    if named := os.environ.get("PYJDIFF_JULIA"):
        way_out = f"Point it at Julia {VERSION_TEXT}, or unset it and pyjdiff will install one."
        return required_julia(named, "PYJDIFF_JULIA names", way_out)
    try:
        return _describe("julia")
    except Unsuitable:
        own = installed_julia(cache_folder(), VERSION_TEXT)
        way_out = f"Delete {cache_folder()} to install it again."
        return required_julia(own, "pyjdiff installed", way_out)


class _Options(ctypes.Structure):
    """The leading fields of `jl_options`."""

    _fields_ = (("quiet", ctypes.c_int8), ("banner", ctypes.c_int8), ("bindir", ctypes.c_char_p))


def running_julia() -> Julia | None:
    """The Julia that juliacall has started, or that has started this Python."""
    library = getattr(sys.modules.get("juliacall"), "CONFIG", {}).get("lib")
    if library is None and os.name == "posix":
        library = ctypes.CDLL(None)
    if not (hasattr(library, "jl_is_initialized") and library["jl_is_initialized"]()):  # type: ignore[index]
        return None
    bindir = os.fsdecode(_Options.in_dll(library, "jl_options").bindir)  # type: ignore[arg-type]
    way_out = f"A process holds one Julia: set PYTHON_JULIACALL_EXE to Julia {VERSION_TEXT}."
    return required_julia(os.path.join(bindir, "julia"), "This process is running", way_out)


def users_depots() -> list[str]:
    """Where the user's own Julia keeps the packages that it has installed."""
    first, *others = os.environ.get("JULIA_DEPOT_PATH", "").split(os.pathsep)
    return [os.path.expanduser(depot) for depot in (first or "~/.julia", *others) if depot]


def required_julia(command: str, origin: str, way_out: str) -> Julia:
    try:
        return _describe(command)
    except Unsuitable as reason:
        raise RuntimeError(explain(f"{origin} {command}, which {reason}.", way_out)) from None


def _describe(command: str) -> Julia:
    executable = shutil.which(command)
    if executable is None:
        raise Unsuitable("does not exist or cannot be run")
    # Asking takes as long as starting Julia, so the answer is kept until the file changes.
    status = os.stat(executable)
    key = f"{os.path.realpath(executable)} {status.st_size} {status.st_mtime_ns}"
    record = cache_folder() / "last-julia.json"
    try:
        julia = Julia(*json.loads(record.read_text())[key])
        if os.path.exists(julia.library):
            return julia
    except (OSError, ValueError, LookupError, TypeError):
        pass
    julia = _ask(executable)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({key: julia}))
    except OSError:
        pass
    return julia


def _ask(executable: str) -> Julia:
    command = [executable, "--startup-file=no", "--compile=min", "-e", _DESCRIBE]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        )
        julia = Julia(*os.fsdecode(answer.stdout).splitlines())
        version = tuple(map(int, julia.version.split(".")[:2]))
    except (OSError, subprocess.SubprocessError, TypeError, ValueError):
        raise Unsuitable("is not a working Julia") from None
    if version != VERSION:
        raise Unsuitable(f"is Julia {julia.version} and not {VERSION_TEXT}")
    if not os.path.exists(julia.library):
        raise Unsuitable("has no libjulia")
    return julia
