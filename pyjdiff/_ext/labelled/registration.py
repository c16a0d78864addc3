"""Registering a library of labelled arrays."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from pyjdiff._base import libraries
from pyjdiff._base.source import is_library_file, is_our_file
from pyjdiff._capture.functions import runs_unhooked
from pyjdiff._capture.labelled import TABLES
from pyjdiff._capture.watching import package_running
from pyjdiff._ext.labelled import operators  # noqa: F401, since it registers its rules
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._trace.labels import LabelledType
from pyjdiff._trace.tape import refuse

#: The folder with the methods of tracers.
_FACE = os.path.dirname(inspect.getfile(dispatch)) + os.sep


class _AnyObject(libraries.LibraryType):
    is_hashed_by_contents = True


class Labelled(LabelledType):
    is_hashed_by_contents = True

    def check_reader(self, like: Any) -> None:
        if _is_used_without_hooks():
            refuse(
                f"A traced {type(like).__name__} is used by code that pyjdiff cannot see "
                "into, which would take it for an array, with NumPy's std, sum and indexing.",
                "Call that code directly, or pass it .to_numpy().",
            )


def register(package: str, name: str, entry: Labelled, handed_back: Callable[[Any], Any]) -> None:
    """`name` is the base class of the labelled arrays of that `package`."""
    libraries.register_type(f"{package}.{name}", entry)
    libraries.register_type(package, _AnyObject())
    traits = libraries.CALLED_AS_IS, libraries.PURE, libraries.OF_ARRAYS, libraries.READ_AS_ARRAYS
    libraries.register_package(package, *traits)
    TABLES[package] = lambda value, _: handed_back(value)


def _is_used_without_hooks() -> bool:
    """Whether code without hooks has called a method of a tracer, and that is what is running."""
    frame = sys._getframe(1)
    ours: list[str] = []
    while is_library_file(filename := frame.f_code.co_filename) and frame.f_back is not None:
        # A compiled library has no frame, so it is known by the function of ours that calls it.
        if frame.f_code.co_name == "call_other" or package_running(frame) in TABLES:
            return any(name.startswith(_FACE) for name in ours)
        if is_our_file(filename):
            ours.append(filename)
        frame = frame.f_back
    return ours[-1].startswith(_FACE) and runs_unhooked(frame.f_code)
