"""Objects that stand in for those of a library, which cannot hold traced values."""

from collections.abc import Callable
from typing import Any


class StandIn:
    """What it has no method for goes to `plain()`, the real thing, unless that drops a gradient."""

    __slots__ = ()

    def plain(self, use: str) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.plain(f"The attribute {name}"), name)


def plain_objects(value: Any, use: str = "This function of SciPy") -> Any:
    """`value`, with the real thing for each stand-in in its lists, tuples and dicts."""
    return map_objects(lambda x: x.plain(use) if issubclass(type(x), StandIn) else x, value)


def holds_stand_in(value: Any) -> bool:
    return map_objects(lambda x: None if issubclass(type(x), StandIn) else x, value) is not value


def map_objects(f: Callable[[Any], Any], value: Any) -> Any:
    """Containers in which nothing changes are returned as they are."""
    if type(value) not in (list, tuple, dict):
        return f(value)
    old = value.values() if type(value) is dict else value
    new = [map_objects(f, item) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    return dict(zip(value, new)) if type(value) is dict else type(value)(new)
