"""Installing Julia into the user's cache, once."""

import os
import platform
import shutil
import sys
from pathlib import Path

from pyjdiff._base.errors import explain
from pyjdiff._runtime.children import run_child
from pyjdiff._runtime.progress import Task

# Both installers run in a process of their own: they bring an event loop, threads and TLS
# libraries that must not meet the user's.
_FROM_CONDA_FORGE = """
import asyncio, os, sys, rattler
async def install(folder, version):
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [f"julia {version}.*"], virtual_packages=virtual)
    await rattler.install(records, folder, show_progress=True)
    print(os.path.join(folder, "bin", "julia"), flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
asyncio.run(install(*sys.argv[1:]))
"""
_FROM_JULIALANG = """
import os, sys
os.environ["PYTHON_JULIAPKG_PROJECT"] = sys.argv[1]
from juliapkg.compat import Compat
from juliapkg.find_julia import find_julia  # `juliapkg.executable` would fetch a registry too
print(find_julia(Compat.parse("~" + sys.argv[2]), os.path.join(sys.argv[1], "julia"), True)[0])
"""


def announce(message: str) -> None:
    print(f"pyjdiff: {message}", file=sys.stderr, flush=True)


def installed_julia(cache: Path, version: str) -> str:
    """The executable of pyjdiff's own Julia, which is installed first if need be."""
    folder = cache / f"julia-{version}"
    receipt = folder / "installed"  # written last, so that an interrupted install is done again
    if not _is_complete(receipt):
        import filelock

        try:
            cache.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(cache / "install.lock"):
                if not _is_complete(receipt):
                    shutil.rmtree(folder, ignore_errors=True)
                    with Task(None):  # the installer has progress bars
                        receipt.write_bytes(_install(folder, version))
        except OSError as error:
            raise _failure(version, folder, str(error)) from None
    return os.fsdecode(receipt.read_bytes())


def is_on_conda_forge() -> bool:
    """Whether it builds Julia for this platform. pyproject.toml chooses the installer likewise."""
    return sys.platform != "win32" and platform.machine() == "x86_64"


def _is_complete(receipt: Path) -> bool:
    return os.path.exists(receipt) and os.path.exists(receipt.read_bytes())


def _install(folder: Path, version: str) -> bytes:
    announce(f"one-time set-up: installing Julia {version} (1.3 GB) into {folder}")
    script = _FROM_CONDA_FORGE if is_on_conda_forge() else _FROM_JULIALANG
    # Progress bars are drawn on a terminal only; elsewhere the output is kept for the error.
    command = [sys.executable, "-P", "-c", script, str(folder), version]
    status, output = run_child(command, show_errors=os.isatty(2))
    last_line = (output.strip().splitlines() or [b"see the output above"])[-1]
    if status != 0:
        raise _failure(version, folder, os.fsdecode(last_line)[:300])
    return last_line


def _failure(version: str, folder: Path, reason: str) -> RuntimeError:
    cause = f"No Julia {version} was found, and installing it into {folder} failed: {reason}"
    way_out = (
        "Check the network and that the folder is writable (PYJDIFF_CACHE moves it), "
        f"or install Julia {version} and name its executable in PYJDIFF_JULIA."
    )
    return RuntimeError(explain(cause, way_out))
