"""The table of handlers, and fitting the arguments of a call to the signature of one.

A handler computes a library's function by primitives, or by other functions that have handlers.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

#: An ndarray, a number or a tracer.
Array = Any
Function = Callable[..., Any]
Args = tuple[Any, ...]
Options = dict[str, Any]
F = TypeVar("F", bound=Function)

HANDLERS: dict[Any, Function] = {}
#: The handlers that take the place of the usual ones when an operand is complex.
COMPLEX_HANDLERS: dict[Any, Function] = {}
#: Each registers the handlers of a library, as far as the user has imported it.
HANDLER_LOADERS: list[Callable[[], None]] = []
#: The functions that have each option of `implements`; for `always`, their ids.
DIRECT: set[Any] = set()
ROUNDING: set[Any] = set()
COMPLEX_SAFE: set[Any] = set()
_ALWAYS: set[int] = set()

#: Options that change no value: they ask for a check, or say where the result is to live.
_WITHOUT_EFFECT = frozenset(("casting", "device", "subok"))


class NoRule(Exception):
    """Raised by a handler for options that it does not cover."""


def implements(
    *functions: Any,
    direct: bool = False,
    always: bool = False,
    complex: bool = False,
    rounds: bool = False,
) -> Callable[[F], F]:
    """Register a handler for `functions`.

    `direct`: the real function does not run first, as it writes, calls back or is too common to run
    twice. The handler raises its errors.
    `always`: it runs with no tracer among the arguments too, since an iterator may yield one.
    `complex`: it is right for complex numbers. One written for reals would drop a conjugate unseen.
    `rounds`: it may work in a wider dtype than the function's result, to which that is rounded.
    """

    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        DIRECT.update(functions if direct else ())
        _ALWAYS.update(map(id, functions if always else ()))
        COMPLEX_SAFE.update(functions if complex else ())
        ROUNDING.update(functions if rounds else ())
        return handler

    return register


implements_rounding = functools.partial(implements, rounds=True)


def implements_complex(f: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        COMPLEX_HANDLERS[f] = handler
        return handler

    return register


def takes_stand_ins(f: Any) -> bool:
    """Whether the handler of `f` runs whatever its arguments are, and so sees them itself."""
    return id(f) in _ALWAYS


def handler_of(f: Function) -> Function | None:
    if not isinstance(f, Hashable):
        return None
    if f not in HANDLERS:
        for load in HANDLER_LOADERS:
            load()
    return HANDLERS.get(f)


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
    f: Function, handler: Function, args: Args, kwargs: Options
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


def without_defaults(
    f: Function, args: Args, kwargs: Options, default: Any
) -> tuple[Args, Options]:
    """The same call, without the arguments that are given as the `default` that they have."""
    parameters = _parameters(f)
    first = next((i for i, x in enumerate(args) if x is default), len(args))
    later = list(parameters.values())[first : len(args)]
    if sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in later) == len(args) - first:
        args, kwargs = args[:first], {**{p.name: x for p, x in zip(later, args[first:])}, **kwargs}
    return args, {k: x for k, x in kwargs.items() if not (x is default and _is_default(f, k, x))}


def options_for(f: Function, handler: Function, count: int, options: Options) -> dict[str, Any]:
    """The `options` that `handler` takes. Any other must make no difference to `f`."""
    unknown = _unknown_names(handler, count, tuple(options))
    if not unknown:
        return options
    refused = [n for n in unknown if not (n in _WITHOUT_EFFECT or _is_default(f, n, options[n]))]
    if refused:
        raise NoRule(", ".join(f"{name}=" for name in refused))
    return {name: value for name, value in options.items() if name not in unknown}
