"""The name by which a user can import the function that a frame runs."""

import functools
import inspect
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

#: How to get from a member of a class to the function that it calls.
_FUNCTION_OF: dict[type, str] = {
    property: ".fget",
    functools.cached_property: ".func",
    classmethod: ".__func__",
}


class Name(NamedTuple):
    shown: str
    #: What evaluates to the function, if anything does.
    expression: str | None


def _exports(module: str, value: Any, own_name: str) -> str | None:
    found = sys.modules.get(module)
    members = dict(vars(found)) if isinstance(found, ModuleType) else {}
    names = [name for name, x in members.items() if x is value and not name.startswith("_")]
    return f"{module}.{own_name if own_name in names else names[0]}" if names else None


def function_running(frame: FrameType) -> tuple[str, str]:
    """Its module and qualified name. A decorator's wrapper goes by the function that it wraps."""
    code = frame.f_code
    cells: list[Any] = [frame.f_locals.get(name) for name in code.co_freevars]
    for value in cells if "<" in code.co_qualname else ():
        if type(value) is FunctionType:
            outer = value.__globals__.get(value.__name__)
            if type(outer) is FunctionType and vars(outer).get("__wrapped__") is value:
                return str(outer.__module__), outer.__qualname__
    return str(frame.f_globals.get("__name__")), code.co_qualname


@functools.lru_cache(maxsize=4096)
def public_name(module: str, qualname: str) -> Name:
    """Of a function, by where it was defined. The shortest of its public names is preferred."""
    home, (first, *rest) = sys.modules.get(module), qualname.split(".")
    member = outer = vars(home).get(first) if isinstance(home, ModuleType) else None
    for name in rest:
        member = inspect.getattr_static(member, name, None) if isinstance(member, type) else None
    if member is None:
        return Name(f"{module}.{qualname}", None)
    parts = module.split(".")
    parents = (".".join(parts[:n]) for n in range(1, len(parts) + 1))
    exported = next(filter(None, (_exports(parent, outer, first) for parent in parents)), None)
    shown = ".".join([exported or f"{module}.{first}", *rest])
    suffix = _FUNCTION_OF.get(type(member), "")
    # Making an object gives no numbers to have a rule for.
    if rest and rest[-1] in ("__new__", "__init__", "__post_init__"):
        return Name(shown.rpartition(".")[0], None)
    return Name(shown, shown + suffix if suffix or callable(member) else None)
