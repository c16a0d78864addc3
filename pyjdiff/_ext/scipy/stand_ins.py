"""Objects that stand in for those of a library, which cannot hold traced values."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.source import is_our_file
from pyjdiff._base.trees import items_within
from pyjdiff._capture.library_calls import call_numpy
from pyjdiff._numpy.containers import map_arrays, map_items
from pyjdiff._numpy.handlers import Function, takes_stand_ins
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, lift, node_of


class StandIn:
    """What it has no method for goes to `plain()`, the real thing, unless that drops a gradient."""

    __slots__ = ("_owners", "_remake", "_versions")

    def plain(self, use: str) -> Any:
        raise NotImplementedError

    def share(self, owners: list[Any], make: Function, arguments: Any) -> None:
        """The real thing keeps the memory of the `owners`, and so sees later writes into them.

        They are among the `arguments`, from which `make` gives this object.
        """
        kept = map_arrays(lambda x: x if id(x) in map(id, owners) else np.copy(x), arguments)
        self._owners, self._versions = owners, list(map(_version, owners))
        self._remake = functools.partial(make, kept)

    def current(self) -> Any:
        """This object, or a new one if memory that it shares has been written into."""
        if CURRENT.tape is None or not hasattr(self, "_owners"):
            return self
        return self if list(map(_version, self._owners)) == self._versions else self._remake()

    def __getattr__(self, name: str) -> Any:
        is_for_scipy = not name.startswith("__") and _is_called_by_scipy()
        if name.startswith("_") and (name in StandIn.__slots__ or not is_for_scipy):
            raise AttributeError(name)
        return getattr(self.plain(f"The attribute {name}"), name)


def _version(owner: Any) -> Any:
    """What changes with each write into an array, or into the entries of a sparse matrix."""
    array = lift(owner.entries if issubclass(type(owner), StandIn) else owner)
    return node_of(array) if type(array) is Tracer else array.tobytes()


def plain_objects(value: Any, use: str = "This function of SciPy") -> Any:
    """`value`, with the real thing for each stand-in in its lists, tuples and dicts."""
    return map_objects(lambda x: x.plain(use) if issubclass(type(x), StandIn) else x, value)


def holds_stand_in(value: Any) -> bool:
    return any(issubclass(type(x), StandIn) for x in items_within(value))


def map_objects(f: Callable[[Any], Any], value: Any) -> Any:
    """`map_arrays` for leaves of any type."""
    return map_items(map_objects, f, value) if type(value) in (list, tuple, dict) else f(value)


def call_library(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A function of SciPy, which knows nothing of the objects that stand in for its own."""
    if not takes_stand_ins(f):
        args, kwargs = plain_objects((args, kwargs))
    if any(name.startswith("overwrite_") for name in kwargs) and _is_called_by_scipy():
        kwargs = {name: x for name, x in kwargs.items() if not name.startswith("overwrite_")}
    return call_numpy(f, *args, **kwargs)


def _is_called_by_scipy() -> bool:
    """It lets a function overwrite only the arrays that it has no more use for."""
    frame = sys._getframe()
    while frame.f_back is not None and is_our_file(frame.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("scipy.")
