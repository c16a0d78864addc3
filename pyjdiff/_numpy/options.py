"""Fitting the arguments of a call to the signature of its handler, which may lack some of them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]

#: Options that change no value: they ask for a check, or say where the result is to live.
_WITHOUT_EFFECT = frozenset(("casting", "device", "subok"))


class NoRule(Exception):
    """Raised by a handler for options that it does not cover."""


def _parameters(f: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(f).parameters
    except (TypeError, ValueError):  # as for the compiled functions of some versions of NumPy
        return {}


@functools.cache
def _surplus_names(f: Function, handler: Function, count: int) -> tuple[str, ...]:
    """What `f` calls those of `count` positional arguments that `handler` has no place for."""
    own = _parameters(handler).values()
    if any(p.kind is p.VAR_POSITIONAL for p in own):
        return ()
    places = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in own)
    surplus = list(_parameters(f).values())[places:count]
    is_named = [p.kind is p.POSITIONAL_OR_KEYWORD for p in surplus]
    return tuple(p.name for p in surplus) if sum(is_named) == count - places else ()


def name_surplus(
    f: Function, handler: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with `out` and what follows it given by name."""
    names = _surplus_names(f, handler, len(args))
    if not names:
        return args, kwargs
    return args[: -len(names)], dict(**dict(zip(names, args[-len(names) :])), **kwargs)


@functools.cache
def _unknown_names(handler: Function, count: int, names: tuple[str, ...]) -> tuple[str, ...]:
    signature = inspect.signature(handler)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    unknown = () if takes_any else tuple(n for n in names if n not in signature.parameters)
    try:
        signature.bind(*range(count), **{name: None for name in names if name not in unknown})
    except TypeError:
        raise NoRule(", ".join(f"{name}=" for name in unknown) or "these arguments") from None
    return unknown


def _is_default(f: Function, name: str, value: Any) -> bool:
    parameter = _parameters(f).get(name)
    if parameter is None or type(value) is not type(parameter.default):
        return False
    return value is parameter.default or (type(value) in (int, str) and value == parameter.default)


def options_for(
    f: Function, handler: Function, count: int, options: dict[str, Any]
) -> dict[str, Any]:
    """The `options` that `handler` takes. Any other must make no difference to `f`."""
    unknown = _unknown_names(handler, count, tuple(options))
    if not unknown:
        return options
    refused = [n for n in unknown if not (n in _WITHOUT_EFFECT or _is_default(f, n, options[n]))]
    if refused:
        raise NoRule(", ".join(f"{name}=" for name in refused))
    return {name: value for name, value in options.items() if name not in unknown}
