"""Running Python code with hooks. They are of a higher layer, which puts its functions here."""

from collections.abc import Callable
from typing import Any

from pyjdiff._numpy.handlers import Function

_GIVEN: dict[str, Callable[..., Any]] = {}


def use_hooks(intercept: Function) -> None:
    _GIVEN["intercept"] = intercept


def use_lookups(traced: Function, special_method: Function) -> None:
    _GIVEN.update(traced=traced, special_method=special_method)


def with_hooks(f: Function) -> Function:
    """What the user's code would call for `f`."""
    return _GIVEN["intercept"](f)


def traced(f: Function) -> Function:
    """The Python code of `f` with hooks, though it is a library's."""
    return _GIVEN["traced"](f)


def special_method(value: Any, name: str) -> Function | None:
    """The method that Python would find in the class of `value`, bound and with hooks."""
    return _GIVEN["special_method"](value, name)
