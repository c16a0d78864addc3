"""Whose code a file holds: ours, a library's, an installed package's, or the user's.

A library's files are those under the module that was imported by its name. A package is installed
if an installer says so. The name of a folder never decides that by itself.
"""

import functools
import os
import re
import site
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, TypeVar

from pyjdiff._base.libraries import CALLED_AS_IS

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
GPU_FOLDER = (
    _PACKAGE + "_gpu_sources"
    if os.path.isdir(_PACKAGE + "_gpu_sources")
    else os.path.normpath(_PACKAGE + "../gpu")
)
_STANDARD_LIBRARY = os.path.dirname(functools.__file__)


class ByFile(dict[str, T]):
    """A cache whose answer for a file is provisional until a library of that name is imported."""

    def __init__(self, find: Callable[[str], T]) -> None:
        self._find = find
        self._provisional: dict[str, tuple[list[str], T]] = {}

    def __missing__(self, filename: str) -> T:
        if filename in self._provisional:
            awaited, answer = self._provisional[filename]
            if sys.modules.keys().isdisjoint(awaited):
                return answer
        answer = self._find(filename)
        parts = PurePath(filename).parts
        if awaited := [x for x in parts if x in CALLED_AS_IS and x not in sys.modules]:
            self._provisional[filename] = awaited, answer
        else:
            self[filename] = answer
        return answer


_real_path = functools.cache(os.path.realpath)


def _parts_under(folder: str, filename: str) -> tuple[str, ...]:
    """The way from a folder to a file in it, by links or not. It is empty for any other file."""
    for start, end in (folder, filename), (_real_path(folder), _real_path(filename)):
        if end.startswith(start := start + os.sep):
            return PurePath(end.removeprefix(start)).parts
    return ()


def path_in_library(filename: str) -> tuple[str, ...]:
    """Such as `("numpy", "ma", "core.py")`, for a file of a library that is called as it is."""
    if filename.startswith("<"):
        return ()
    for name in sys.modules.keys() & CALLED_AS_IS:
        module = sys.modules.get(name)
        home = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        # A lone module, or a folder without `__init__`, only shares the library's name.
        if not isinstance(home, str) or not os.path.basename(home).startswith("__init__."):
            continue
        if parts := _parts_under(os.path.dirname(home), filename):
            return name, *parts
        parts = PurePath(filename).parts
        if home.endswith(".pyc") and name in parts:  # its code names the files it was compiled from
            return parts[parts.index(name) :]
    return ()


@functools.cache
def _site_folders() -> frozenset[str]:
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    folders -= {sys.prefix, sys.base_prefix}  # which Windows counts among them
    return frozenset(map(_real_path, folders))


@functools.lru_cache(maxsize=256)
def _records_in(folder: Path, _changed_at: int) -> list[frozenset[str]]:
    """For each distribution in a folder or an archive, the top names that its installer lists."""
    root: Any = zipfile.Path(folder) if folder.is_file() else folder
    records = [x / "RECORD" for x in root.iterdir() if x.name.endswith((".dist-info", ".egg-info"))]
    texts = (x.read_text(encoding="utf-8") if x.is_file() else "" for x in records)
    return [frozenset(re.findall(r"^[^/,\n]+", text, re.MULTILINE)) for text in texts]


def _is_installed_in(folder: Path, name: str) -> bool:
    if str(folder) in _site_folders():
        return True
    if name.partition(".")[0] not in sys.modules and str(folder) not in sys.path:
        return False
    try:
        records = _records_in(folder, folder.stat().st_mtime_ns)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False
    if folder.name in ("site-packages", "dist-packages"):  # a system's installer lists no files
        return bool(records)
    return any(name in names for names in records)


def _installed_package_of(filename: str) -> str | None:
    """By its real path, since a link from an environment to a project is an editable install."""
    if not filename or filename.startswith("<"):
        return None
    path = Path(_real_path(filename))
    found = (x for x in (path, *path.parents) if x.name and _is_installed_in(x.parent, x.name))
    return next((x.name.partition(".")[0] for x in found), None)


#: The top module of an installed file.
installed_package_of = ByFile(_installed_package_of).__getitem__


def is_in_package(filename: str) -> bool:
    return installed_package_of(filename) is not None


def is_our_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def _is_standard(filename: str) -> bool:
    parts = () if filename.startswith("<") else _parts_under(_STANDARD_LIBRARY, filename)
    name = parts[0].partition(".")[0] if parts else ""
    is_named = name in (*sys.stdlib_module_names, "lib-dynload") or name.startswith("_sysconfig")
    return is_named and not is_in_package(filename)


def _is_library_file(filename: str) -> bool:
    if filename.startswith((_PACKAGE, GPU_FOLDER + os.sep, "<frozen ")):
        return True
    if parts := path_in_library(filename):
        return parts != ("numpy", "lib", "mixins.py")  # these are operators of the user's classes
    return bool(filename) and _is_standard(filename)


#: Whether its code is called as it is, without hooks.
is_library_file = ByFile(_is_library_file).__getitem__
