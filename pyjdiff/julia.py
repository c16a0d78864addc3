"""Julia code, called from Python and differentiated with it."""

import os as _os
from collections.abc import Callable as _Callable
from typing import Any as _Any

from pyjdiff._base.errors import explain as _explain
from pyjdiff._ext.julia import outgoing as _outgoing
from pyjdiff._runtime import calls as _calls

__all__ = ["activate", "eval", "function", "include"]


def eval(source: str) -> _Any:
    """Run Julia `source` in `Main`, and return its last value, or None if it ends in `;`.

    PyJDiff's names are in scope. What it defines, functions and rules alike, takes effect at once,
    in jitted functions too.

    >>> pjd.julia.eval("sum(abs2, [3.0, 4.0])")
    np.float64(25.0)
    """
    if not isinstance(source, str):
        cause = f"pjd.julia.eval takes Julia source, not a {type(source).__name__}."
        raise TypeError(_explain(cause, "Pass a string, or give a path to pjd.julia.include."))
    return _outgoing.evaluate(source)


def include(path: str | _os.PathLike[str]) -> _Any:
    """Run a Julia file in `Main`, and return its last value.

    >>> from pathlib import Path
    >>> _ = Path("constants.jl").write_text("sqrt(16.0)")
    >>> pjd.julia.include("constants.jl")
    np.float64(4.0)
    """
    path = _os.path.abspath(_os.path.expanduser(path))
    if not _os.path.isfile(path):
        raise FileNotFoundError(_explain(f"There is no file {path}.", "Name a Julia source file."))
    return _outgoing.include(path)


def activate(project_folder: str | _os.PathLike[str]) -> None:
    """Let `using` load a Julia project and the packages in its manifest. No file of it changes.

    Those packages must have been installed, by `Pkg.instantiate()` in a Julia process.

    >>> from pathlib import Path
    >>> Path("models").mkdir()
    >>> Path("models/Project.toml").touch()
    >>> pjd.julia.activate("models")
    """
    from pyjdiff._runtime.locate import users_depots

    folder = _os.path.abspath(_os.path.expanduser(project_folder))
    names = ("Project.toml", "JuliaProject.toml")
    if not any(_os.path.isfile(_os.path.join(folder, name)) for name in names):
        cause = f"{folder} is not a Julia project."
        raise FileNotFoundError(_explain(cause, "Name the folder that holds its Project.toml."))
    _calls.ask("activate", folder=folder, depots=users_depots())


def function(source: _Any) -> _Callable[..., _Any]:
    """Return the Julia function that `source` evaluates to. It also takes a function from
    juliacall.

    It can be called on arrays, and inside any transform. There it is differentiated by its rule if
    it has one, and else by tracing into it. See `docs/guides/crossing.md`.

    >>> energy = pjd.julia.function("x -> sum(abs2, x)")
    >>> pjd.grad(energy)(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return _outgoing.function_of(source)
