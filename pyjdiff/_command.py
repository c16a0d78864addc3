"""The `pyjdiff` command."""

import argparse
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import pyjdiff as pjd
from pyjdiff._runtime import calls, openssl, startup
from pyjdiff._runtime.locate import cache_folder, find_julia, users_depots
from pyjdiff._runtime.sharing import set_up_juliacall


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="pyjdiff", description=pjd.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("julia", help="run Julia with PyJDiff loaded; it takes Julia's arguments")
    commands.add_parser("doctor", help="report the Julia, BLAS, threads, caches and GPU in use")
    commands.add_parser(
        "juliacall", help="set up juliacall for pyjdiff's Julia, and say what to set"
    )
    try:
        if arguments[:1] == ["julia"]:
            return _julia(arguments[1:])
        if parser.parse_args(arguments).command == "juliacall":
            return _juliacall()
        for name, finding in _findings():
            print(f"{name:<10}{finding}", flush=True)
    except RuntimeError as error:
        lines = str(error).splitlines()
        at = next((i for i, line in enumerate(lines) if line.startswith("  at ")), len(lines))
        # The line that it points to is this command's own.
        rest = [line for line in lines[at:] if not line.startswith("  ")]
        print("pyjdiff:", "\n".join(lines[:at] + rest), file=sys.stderr)
        return 1
    return 0


def _julia(arguments: list[str]) -> int:
    executable, environment = find_julia().executable, startup.julia_environment()
    project = startup.project_folder()
    # The user's own environments and packages stay in reach, behind ours.
    users_path = os.environ.get("JULIA_LOAD_PATH", "")
    environment["JULIA_LOAD_PATH"] = os.pathsep.join([str(project), users_path])
    environment["JULIA_DEPOT_PATH"] += os.pathsep.join([*users_depots(), ""])
    environment.setdefault("PYJDIFF_PYTHON", sys.executable)
    command = [executable, f"--load={project / 'julia' / 'repl_startup.jl'}", *arguments]
    if os.name != "posix":
        return subprocess.run(command, env=environment).returncode
    os.execve(executable, command, environment)


def _juliacall() -> int:
    if importlib.util.find_spec("juliacall") is None:
        raise RuntimeError('juliacall is not installed. It is the extra "juliacall" of pyjdiff.')
    for name, path in set_up_juliacall(find_julia().executable).items():
        is_windows = sys.platform == "win32"
        print(f'set "{name}={path}"' if is_windows else f"export {name}={shlex.quote(path)}")
    return 0


def _findings() -> Iterator[tuple[str, str]]:
    yield "pyjdiff", f"{_version_of('pyjdiff')} in {Path(pjd.__file__).parent}"
    yield "Python", f"{platform.python_version()} at {sys.executable}"
    blas = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {})
    yield "NumPy", f"{np.__version__}, with {blas.get('name', 'no BLAS')} {blas.get('version', '')}"
    julia = find_julia()
    yield "Julia", f"{julia.version} at {julia.executable}"
    start = time.perf_counter()
    slope = pjd.grad(lambda x: x * x)(3.0)
    seconds = time.perf_counter() - start
    if slope != 6:
        raise RuntimeError(f"The derivative of x * x at 3 came out as {slope}.")
    if (plan := startup.loaded_plan()) and plan.preloads:
        system, own = plan.preloads
        yield "libstdc++", f"{system} is too old for Julia, so {own} supplies what it lacks"
    facts = calls.ask("describe")
    yield "BLAS", f"{', '.join(facts['blas'])}, in Julia"
    yield "Threads", f"{facts['blas_threads']} for BLAS, {facts['loop_threads']} for large loops"
    yield "Cache", f"{cache_folder()} ({_megabytes(cache_folder())} MB)"
    yield "Compiled", str(facts["image"])
    yield (
        "GPU",
        f"{_cuda_devices()}; CuPy is {'' if importlib.util.find_spec('cupy') else 'not '}installed",
    )
    yield "juliacall", _version_of("juliacall")
    if openssl.is_too_old():
        version = ".".join(map(str, openssl.version() or ()))
        yield "OpenSSL", f"{version}, so add Julia packages in `pyjdiff julia`, not from Python"
    yield "Gradient", f"right; the first took {seconds:.1f} s"


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _megabytes(folder: Path) -> int:
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(os.lstat(file).st_size for file in files if os.path.lexists(file)) // 10**6


def _cuda_devices() -> str:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "there is no CUDA driver"
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return "the CUDA driver finds no device"
    return f"the CUDA driver finds {count.value} device(s)"
