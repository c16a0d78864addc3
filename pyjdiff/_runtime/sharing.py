"""Letting juliacall join a Julia that pyjdiff has started.

juliacall skips starting a Julia that is running, so its project never becomes the active one, and
it would load a second libjulia if it chose another. Both are put right just before it is imported.
"""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from pyjdiff._base.errors import explain
from pyjdiff._runtime import openssl
from pyjdiff._runtime.children import run_child
from pyjdiff._runtime.locate import JULIACALL_WAY_OUT, executable_in, required_julia, users_depots
from pyjdiff._runtime.progress import Task
from pyjdiff._runtime.runtime import Runtime

# With an old OpenSSL in Python, juliapkg refuses Julia 1.12, because PythonCall loads Pkg by way of
# CondaPkg. But PythonCall leaves CondaPkg out if a preference names the Python, and is then safe.
_RESOLVE = """
import pathlib, ssl, sys
has_old_openssl, *sys.path[:] = sys.argv[1:]
import juliapkg, tomlkit
if has_old_openssl:
    ssl.OPENSSL_VERSION_INFO = (3, 5, 0, 0, 0)
    file = pathlib.Path(juliapkg.state.STATE["project"], "LocalPreferences.toml")
    preferences = tomlkit.parse(file.read_bytes() if file.exists() else "")
    if preferences.setdefault("PythonCall", {}).get("exe", "@CondaPkg") == "@CondaPkg":
        preferences["PythonCall"]["exe"] = sys.executable
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(tomlkit.dumps(preferences), encoding="utf-8")
found = juliapkg.executable(), juliapkg.project()
print("", *found, sep="\\n")
"""


def set_up_juliacall(executable: str) -> dict[str, str]:
    """Install its Julia packages for this Julia, and give the variables that make it use both."""
    given = {name: value for name, value in sys._xoptions.items() if name.startswith("juliapkg-")}
    options = [f"-X{name}={'yes' if value is True else value}" for name, value in given.items()]
    flag = "yes" if openssl.is_too_old() else ""
    command = [sys.executable, *options, "-P", "-c", _RESOLVE, flag, *map(str, sys.path)]
    environment = os.environ | {"PYTHON_JULIAPKG_EXE": executable, "PYTHONUTF8": "1"}
    with Task(None):  # Pkg has progress bars
        status, output = run_child(command, environment, show_errors=True)
    if status != 0:
        cause = "juliacall's Julia packages could not be installed: see the output above."
        raise RuntimeError(explain(cause, "Check the network, and run `pyjdiff juliacall`."))
    *_, executable, project = os.fsdecode(output).splitlines()
    return {"PYTHON_JULIACALL_EXE": executable, "PYTHON_JULIACALL_PROJECT": project}


def _option(name: str) -> str | None:
    given = sys._xoptions.get(f"juliacall-{name}")
    return given or os.environ.get(f"PYTHON_JULIACALL_{name.upper()}")


class JuliacallWatch:
    """An entry of `sys.meta_path` that finds nothing itself."""

    def __init__(self, runtime: Runtime, ask: Callable[..., Any]) -> None:
        self._runtime, self._ask = runtime, ask

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "juliacall" or _option("init") == "no":
            return None
        others = (finder for finder in sys.meta_path if type(finder) is not JuliacallWatch)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            # Not now: `importlib.util.find_spec` comes here too, and must have no effect.
            def prepare_and_execute(module: Any) -> None:
                self._prepare()
                try:
                    execute(module)
                finally:
                    atexit.register(self._runtime.run_exit_hooks)

            spec.loader.exec_module = prepare_and_execute  # type: ignore[method-assign]
        return spec

    def _prepare(self) -> None:
        ours = self._runtime.julia
        if bindir := _option("bindir"):
            executable: str | None = _option("exe") or executable_in(bindir)
        elif (executable := _option("exe")) is None and _option("project") is None:
            os.environ.update(set_up_juliacall(ours.executable))
            os.environ.setdefault("PYTHON_JULIAPKG_EXE", ours.executable)  # for its later uses
            executable = _option("exe")
        project, way_out = _option("project"), JULIACALL_WAY_OUT
        if executable is None or project is None:
            return  # juliacall says that it needs both
        theirs = required_julia(executable, "juliacall would run", way_out)
        if not os.path.samefile(theirs.library, ours.library):
            cause = f"juliacall would run {executable}, but pyjdiff runs {ours.executable}."
            raise ImportError(explain(cause, way_out))
        self._ask("activate", folder=os.path.abspath(project), depots=users_depots())
