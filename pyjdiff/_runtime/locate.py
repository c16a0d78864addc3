"""Finding a Julia that pyjdiff can run in."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pyjdiff._base.errors import explain
from pyjdiff._runtime.install import installed_julia

VERSION = (1, 12)
VERSION_TEXT = ".".join(map(str, VERSION))
JULIACALL_WAY_OUT = (
    "A process holds one Julia. Run `pyjdiff juliacall`, set the two variables that it prints, "
    "and start Python again."
)

_DESCRIBE = """
println(VERSION); println(Sys.BINDIR)
println(abspath(Libc.Libdl.dlpath(Base.isdebugbuild() ? "libjulia-debug" : "libjulia")))
foreach(println, Libc.Libdl.dllist())
"""


class Julia(NamedTuple):
    version: str
    bindir: str
    library: str
    #: The size and time of each file that it loads as it starts.
    files: dict[str, list[int]]

    @property
    def executable(self) -> str:
        return executable_in(self.bindir)


def executable_in(bindir: str) -> str:
    return os.path.join(bindir, "julia.exe" if sys.platform == "win32" else "julia")


class Unsuitable(Exception):
    """Its arguments are the fault, and then what Julia said, if anything."""


class _Broken(Unsuitable):
    pass


def cache_folder() -> Path:
    import platformdirs  # which running a saved program does not need

    named = os.environ.get("PYJDIFF_CACHE")
    return Path(named).expanduser().absolute() if named else platformdirs.user_cache_path("pyjdiff")


def depot_folder() -> Path:
    """Where Julia keeps our compiled package."""
    return cache_folder() / "depot"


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
    way_out = f"A process holds one Julia, so start this one from Julia {VERSION_TEXT}."
    if "juliacall" in sys.modules:
        way_out = JULIACALL_WAY_OUT
    return required_julia(executable_in(bindir), "This process is running", way_out)


def users_depots() -> list[str]:
    """Where the user's own Julia keeps the packages that it has installed."""
    first, *others = os.environ.get("JULIA_DEPOT_PATH", "").split(os.pathsep)
    return [os.path.expanduser(depot) for depot in (first or "~/.julia", *others) if depot]


def required_julia(command: str, origin: str, way_out: str) -> Julia:
    try:
        return _describe(command)
    except Unsuitable as reason:
        fault, *said = reason.args
        cause = "\n".join([f"{origin} {command}, which {fault}.", *said])
        raise RuntimeError(explain(cause, way_out)) from None


def _describe(command: str) -> Julia:
    executable = shutil.which(command)
    if executable is None:
        raise Unsuitable("does not exist or cannot be run")
    # Asking takes as long as starting Julia, so the answer is kept until one of its files changes.
    record, key = cache_folder() / "last-julia.json", os.path.realpath(executable)
    try:
        (version, bindir, library), stamps = json.loads(record.read_text())[key]
        if stamps == stamps_of(stamps):
            return Julia(version, bindir, library, stamps)
    except (OSError, ValueError, LookupError, TypeError):
        pass
    try:
        julia = _ask(executable, os.environ)
    except _Broken:  # if a variable is at fault, starting Julia says which
        rest = {name: text for name, text in os.environ.items() if not name.startswith("JULIA_")}
        julia = _ask(executable, rest | {"JULIA_PROBE_LIBSTDCXX": "0"})
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({key: [julia[:3], julia.files]}))
    return julia


def stamps_of(paths: Iterable[str]) -> dict[str, list[int]]:
    return {path: [(status := os.stat(path)).st_size, status.st_mtime_ns] for path in paths}


def complaint_in(output: str) -> str:
    """The beginning of what a Julia said as it failed."""
    return "\n".join(line[:400] for line in output.strip().splitlines()[:4]) or "(nothing)"


def _ask(executable: str, environment: Mapping[str, str]) -> Julia:
    command = [executable, "--startup-file=no", "--compile=min", "-e", _DESCRIBE]
    try:
        answer = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise Unsuitable("is not a working Julia", str(error)[:400]) from None
    try:
        answer.check_returncode()
        version, bindir, library, *others = os.fsdecode(answer.stdout).splitlines()
        is_supported = tuple(map(int, version.split(".")[:2])) == VERSION
    except (subprocess.CalledProcessError, ValueError):
        said = [complaint_in(os.fsdecode(answer.stderr))] if answer.stderr else []
        raise _Broken("is not a working Julia", *said) from None
    if not is_supported:
        raise Unsuitable(f"is Julia {version} and not {VERSION_TEXT}")
    if not os.path.exists(library):
        raise Unsuitable("has no libjulia")
    files = filter(os.path.isfile, [os.path.realpath(executable), library, *others])
    return Julia(version, bindir, library, stamps_of(files))
