"""Calls of NumPy's functions whose arguments are instances of subclasses, or are convertible."""

import functools
import sys
from types import FunctionType
from typing import Any

import numpy as np

from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.conversions import from_convertible, is_convertible, map_within
from pyjdiff._numpy.handlers import Args, Function, Options
from pyjdiff._numpy.overrides import is_foreign, only_converts

#: NumPy's modules that are written in terms of its arrays, and so are traced like a package.
_TRACED = ("numpy.ma", "numpy.matrixlib")
#: They ask about the object itself.
_NOT_CONVERTING = frozenset(map(id, (np.isscalar, np.iterable, np.result_type)))
#: They look at shapes and dtypes, or make text.
DESCRIBING = _NOT_CONVERTING | {
    id(getattr(np, name))
    for name in "shape ndim size iscomplexobj isrealobj array2string array_str array_repr".split()
}
_DUCKS = [name for name in (*dir(np.ndarray), "amax", "amin") if not name.startswith("_")]
_DUCKS.append("__array_wrap__")


def own_code(f: Function) -> Function:
    """What NumPy runs for `f` if no argument overrides it."""
    return getattr(f, "_implementation", f)


def python_code(f: Function) -> Function | None:
    """`own_code`, unless that is compiled."""
    code = own_code(f)
    return (
        code if type(code) is FunctionType and not _module_of(code).startswith("pyjdiff") else None
    )


def _module_of(f: Any) -> str:
    while type(f) is FunctionType and "__wrapped__" in vars(f):
        f = vars(f)["__wrapped__"]
    if type(f) is FunctionType:
        return str(f.__globals__.get("__name__"))
    return str((f if isinstance(f, type) else type(f)).__module__)


def is_traced_through(f: Any) -> bool:
    """Whether a callable without a handler is of `numpy.ma`, or a helper of NumPy's Python code."""
    f = getattr(f, "__func__", f)
    if f is np.matrix or (module := _module_of(f)).startswith(_TRACED):
        return True
    if type(f) is not FunctionType or not module.startswith("numpy."):
        return False
    public = ".".join(f.__module__.partition("._")[:1])
    return f.__name__.startswith("_") or getattr(sys.modules.get(public), f.__name__, None) is not f


@functools.lru_cache(maxsize=1024)
def _has_ducks(cls: type) -> bool:
    """Whether it has a member that NumPy might use, and not convert the object."""
    return any(hasattr(cls, name) for name in _DUCKS)


def with_conversions(f: Function, args: Args, kwargs: Options) -> tuple[Args, Options] | None:
    """The arguments, with arrays for the objects that `f` converts. None if `f` must be traced."""
    if id(f) in _NOT_CONVERTING or any(
        x is object or (isinstance(x, np.dtype) and x.hasobject) for x in (*args, *kwargs.values())
    ):
        return args, kwargs
    made: dict[int, Any] = {}
    objects: list[Any] = []

    def converted(x: Any) -> Any:
        if id(x) not in made:
            made[id(x)] = from_convertible(x)
        return made[id(x)]

    def noted(x: Any) -> Any:
        objects.extend(filter(is_convertible, [x]))
        return x

    map_within(noted, (args, kwargs))
    if not any(is_foreign(x) or callable(x) or _has_ducks(type(x)) for x in objects):  # type: ignore[arg-type]
        return map_within(converted, (args, kwargs))
    if only_converts(f, args, kwargs, is_convertible, lambda x: peek_all(converted(x))):
        return map_within(lambda x: made.get(id(x), x), (args, kwargs))
    # Such as `np.sum(x)`, which calls `x.sum()`.
    return (
        None
        if python_code(f) and args and is_convertible(args[0]) and not callable(args[0])
        else (args, kwargs)
    )
