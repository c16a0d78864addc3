"""Functions under `functools.cache` or `lru_cache`, whose keys cannot be traced numbers."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from pyjdiff._capture.callables import replaces
from pyjdiff._capture.members import may_get_hooks
from pyjdiff._numpy.containers import tracers_in
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import ARRAY, Tracer, is_live, node_of

Function = Callable[..., Any]

_CACHE = type(functools.cache(len))
#: For each tape, the results for traced arguments. A recursive function relies on them.
_results: weakref.WeakKeyDictionary[Tape, dict[Any, Any]] = weakref.WeakKeyDictionary()


def cache_of(f: Any) -> Any:
    """The cache that `f` is, or is a method of; or None."""
    f = f.__func__ if type(f) is MethodType else f
    return f if type(f) is _CACHE else None


def is_cached(f: Any) -> bool:
    return (cache := cache_of(f)) is not None and may_get_hooks(cache)


def has_traced_key(tape: Tape, args: Any) -> bool:
    return any(is_live(x) and node_of(x).regions & tape.open_regions for x in tracers_in(args))


def _key(value: Any) -> Any:
    """The same for the same traced number, whatever value it will have."""
    if type(value) is Tracer and value._kind is not ARRAY:
        return Tracer, node_of(value)
    return tuple(map(_key, value)) if type(value) is tuple else (type(value), value)


@replaces(methods_of=[_CACHE])
def _clearing(tape: Tape, method: Any) -> Any:
    def clear() -> None:
        for key in [key for key in _results.get(tape, ()) if key[0] is method.__self__]:
            del _results[tape][key]
        method()

    return clear if method.__name__ == "cache_clear" else None


def call_past_cache(
    tape: Tape, callee: Function, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if type(f) is MethodType:
        f, args = f.__func__, (f.__self__, *args)
    if tape not in _results:
        _results[tape] = {}
        tape.on_close.append(functools.partial(_results.pop, tape))
    # The values of a scope end with it.
    key = (f, _key((args, tuple(kwargs.items()))), *map(id, tape.scopes))
    if key not in _results[tape]:
        _results[tape][key] = callee(f.__wrapped__)(*args, **kwargs), list(tape.scopes)
    return _results[tape][key][0]
