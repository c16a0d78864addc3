"""Compiling the PyJDiff package, and loading it into this process's Julia."""

import ctypes
import os
import shutil
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyjdiff._base.errors import explain
from pyjdiff._runtime.children import run_child
from pyjdiff._runtime.install import announce
from pyjdiff._runtime.libjulia import Plan
from pyjdiff._runtime.locate import Julia, cache_folder, depot_folder, find_julia, running_julia
from pyjdiff._runtime.progress import Task
from pyjdiff._runtime.rehearsal import safe_plan
from pyjdiff._runtime.runtime import Runtime
from pyjdiff._runtime.sharing import JuliacallWatch
from pyjdiff._runtime.sources import copy_in, source_folder

_runtime: Runtime | None = None
#: Julia writes the addresses of its entry points here, perhaps after Ctrl-C has ended our wait.
_entry_points = (ctypes.c_void_p * 2)()
#: And here, why it could not load the package.
_load_failure = ctypes.create_string_buffer(1500)


def project_folder() -> Path:
    return copy_in(cache_folder(), source_folder())


def kernel_folder(runtime: Runtime) -> str | None:
    """Where compiled kernels are kept. In another's Julia, their functions may be redefined."""
    return str(cache_folder() / "kernels") if runtime.is_ours else None


def julia_environment() -> dict[str, str]:
    """For a Julia subprocess that shares our compiled package, and leaves ~/.julia alone."""
    return os.environ | {
        "JULIA_DEPOT_PATH": f"{depot_folder()}{os.pathsep}",
        "JULIA_LOAD_PATH": f"{project_folder()}{os.pathsep}@stdlib",
    }


def _julia_string(text: object) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(text))) + '"'


def start(ask: Callable[..., Any]) -> tuple[Runtime, int, int]:
    """Julia, and the addresses of `request` and `run_loaded`. It may be tried again.

    `ask` sends Julia a request, once it has started.
    """
    global _runtime
    if _runtime is None:
        if julia := running_julia():
            _runtime = Runtime(julia, Plan(julia.library, julia.bindir))
        else:
            _runtime = Runtime(julia := find_julia(), safe_plan(julia))
        if _runtime.is_ours:
            sys.meta_path.insert(0, JuliacallWatch(_runtime, ask))
    if not _entry_points[1]:
        _load_package(_runtime)
    if not _entry_points[1]:
        with Task("compiling its Julia package"):
            _precompile(_runtime.julia)
        _load_package(_runtime, even_if_stale=True)
    request, run = _entry_points
    if not (request and run):
        said = _load_failure.value.decode(errors="replace")
        way_out = f"Delete {depot_folder()} and try again."
        raise RuntimeError(explain(f"Julia could not load pyjdiff's package: {said}", way_out))
    _runtime.share()
    return _runtime, request, run


def has_loaded_julia() -> bool:
    return _runtime is not None


def loaded_plan() -> Plan | None:
    return _runtime.plan if _runtime else None


def attach(request: int | None, run: int | None) -> None:
    """Take the entry points from a Julia that has loaded the package by itself."""
    _entry_points[:] = [request, run]


def package_id() -> str:
    """Julia source for the package, wherever it was loaded from."""
    uuid = tomllib.loads((source_folder() / "Project.toml").read_text())["uuid"]
    return f'Base.PkgId(Base.UUID("{uuid}"), "PyJDiff")'


def _load_package(runtime: Runtime, even_if_stale: bool = False) -> None:
    project, table = project_folder(), ctypes.addressof(_entry_points)
    room = len(_load_failure) - 1
    runtime.evaluate(f"""
        try
            local depot, project = {_julia_string(depot_folder())}, {_julia_string(project)}
            if {str(runtime.is_ours).lower()}
                pushfirst!(Base.append_bundled_depot_path!(empty!(DEPOT_PATH)), depot)
                push!(push!(empty!(LOAD_PATH), project), "@stdlib")
            else
                depot in DEPOT_PATH || push!(DEPOT_PATH, depot)
                project in LOAD_PATH || push!(LOAD_PATH, project)
            end
            local package = {package_id()}
            local is_loaded = Base.root_module_exists(package)
            if {str(even_if_stale).lower()} || is_loaded || Base.isprecompiled(package)
                local loaded = Base.require(package)
                isdefined(Main, :PyJDiff) || Core.eval(Main, :(const PyJDiff = $loaded))
                Core.eval(loaded, :(publish_entry_points(UInt({table}))))
            end
        catch failure
            local text = Vector{{UInt8}}(Base.sprint(Base.showerror, failure) * "\\0")
            local buffer = Ptr{{UInt8}}(UInt({ctypes.addressof(_load_failure)}))
            copyto!(unsafe_wrap(Array, buffer, {room}), first(text, {room}))
        end
    """)


def _precompile(julia: Julia) -> None:
    announce("one-time set-up: compiling its Julia package, which takes a few minutes")
    command = [julia.executable, "--startup-file=no", "-e", "using PyJDiff"]
    environment = julia_environment()
    if os.cpu_count() in (2, 3):  # Julia would take half of them, and so only one
        environment.setdefault("JULIA_IMAGE_THREADS", "2")
    status, output = run_child(command, environment)
    if status != 0 and b"_from_serialized" in output:  # Julia stumbles over a damaged image
        for folder in depot_folder().glob("compiled/*/PyJDiff"):
            shutil.rmtree(folder, ignore_errors=True)
        status, output = run_child(command, environment)
    if status != 0:
        cause = f"Julia could not compile pyjdiff's package:\n{os.fsdecode(output).strip()[:1500]}"
        way_out = f"Check that {cache_folder()} is writable (PYJDIFF_CACHE moves it)."
        raise RuntimeError(explain(cause, way_out))
    announce("ready")
