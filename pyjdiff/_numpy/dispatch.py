"""Routing a call to one of NumPy's functions that has tracers among its arguments.

NumPy itself runs first, on the plain values, so errors, dtypes and values are its own.
A handler then says the same thing in primitives, and may take its arguments to be valid.
"""

from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._numpy import handlers, overrides
from pyjdiff._numpy.containers import holds_complex, holds_tracer, lift_all, peek_all
from pyjdiff._numpy.conversions import SIMPLE, any_within, is_convertible
from pyjdiff._numpy.errstate import honour_errstate, honour_own_state, raised_errors
from pyjdiff._numpy.handlers import Args, Array, Function, NoRule, Options
from pyjdiff._numpy.hooking import traced
from pyjdiff._numpy.integers import guard_integer_arguments
from pyjdiff._numpy.objects import (
    DESCRIBING,
    is_traced_through,
    own_code,
    python_code,
    with_conversions,
)
from pyjdiff._numpy.overwriting import overwritten
from pyjdiff._numpy.plain import call_without_rule, run_plain
from pyjdiff._numpy.probes import call_on_instances
from pyjdiff._numpy.results import with_values_of
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, lift, node_of, peek

#: The names of functions that work in the dtype of `out`, if that is the wider.
_ACCUMULATING = frozenset(
    """sum prod cumsum cumprod nansum nanprod nancumsum nancumprod cumulative_sum cumulative_prod
    trace einsum reduce accumulate reduceat""".split()
)
#: The options that need no looking into.
_SETTINGS = frozenset((int, float, bool, str, type, type(None)))
_NO_VALUE = type(overrides.NO_VALUE)


def dispatch(f: Function, args: Args, kwargs: Options) -> Any:
    """`f(*args, **kwargs)`, recorded."""
    if SIMPLE.issuperset(map(type, args)) and _SETTINGS.issuperset(map(type, kwargs.values())):
        args = tuple(map(lift, args))
        return _on_arrays(f, args, kwargs, Tracer in map(type, args), None)
    if f is not np.fromiter:  # which consumes a `flat`, where the others convert it
        args, kwargs = lift_all(args), lift_all(kwargs)
    if "like" in kwargs and _asks_for_ndarray(kwargs["like"]):
        kwargs = {name: value for name, value in kwargs.items() if name != "like"}
    is_traced = holds_tracer((args, kwargs))
    foreign = overrides.own_arithmetic_in(args, kwargs, is_traced)
    if foreign is not None and (turns := overrides.function_turns(f, args, kwargs)):
        return overrides.take_turns(turns, f, foreign, args, kwargs)
    return without_turns(f, args, kwargs, is_traced, foreign)


def _asks_for_ndarray(like: Any) -> bool:
    is_plain = is_instance(like) and not overrides.overrides(like, "__array_function__")
    return is_plain or type(like) is Tracer


def without_turns(f: Function, args: Args, kwargs: Options, is_traced: bool, foreign: Any) -> Any:
    """`dispatch` for lifted arguments, once none is left to take the call over."""
    values = (*args, *kwargs.values()) if kwargs else args
    if _NO_VALUE in map(type, values):
        args, kwargs = handlers.without_defaults(f, args, kwargs, overrides.NO_VALUE)
    if any_within(is_convertible, values) and (handlers.handler_of(f) or is_traced_through(f)):
        converted = with_conversions(f, args, kwargs) if handlers.handler_of(f) else None
        if converted is None:
            return traced(own_code(f))(*args, **kwargs)
        args, kwargs = converted
        values, is_traced = (*args, *kwargs.values()), holds_tracer(converted)
        foreign = overrides.own_arithmetic_in(args, kwargs, is_traced)
    if foreign is not None and is_traced and any_within(is_instance, values):
        return _on_instances(f, args, kwargs)
    return _on_arrays(f, args, kwargs, is_traced, foreign)


def _on_instances(f: Function, args: Args, kwargs: Options) -> Any:
    """For instances of subclasses of ndarray, which have had their turns."""
    if id(f) in DESCRIBING:
        return own_code(f)(*peek_all(args), **peek_all(kwargs))
    if handlers.handler_of(f) is not None:
        return call_on_instances(
            own_code(f), lambda *a, **k: dispatch(f, a, k), python_code(f), args, kwargs
        )
    if is_traced_through(f):
        return traced(f)(*args, **kwargs)
    return call_without_rule(own_code(f), name_of(f), args, kwargs)


def _on_arrays(f: Function, args: Args, kwargs: Options, is_traced: bool, foreign: Any) -> Any:
    if not is_traced and (not handlers.takes_stand_ins(f) or CURRENT.tape is None):
        return f(*args, **kwargs)
    if CURRENT.tape is not None and CURRENT.tape.replayed:
        honour_own_state(CURRENT.tape, f)
    if (handler := handlers.handler_of(f)) is None:
        if is_traced_through(f):
            return traced(f)(*args, **kwargs)
        return call_without_rule(f, name_of(f), args, kwargs)
    if not (foreign is None or f in handlers.DIRECT or overrides.only_converts(f, args, kwargs)):
        return overrides.without_own_arithmetic(f, foreign, args, kwargs)
    args, kwargs = handlers.name_surplus(f, handler, args, kwargs)
    # `overwrite_input` only allows a write, and NumPy's own run must not make it.
    options = {k: value for k, value in kwargs.items() if k not in ("out", "overwrite_input")}
    permissions = {k: bool(options.pop(k)) for k in list(options) if k.startswith("overwrite_")}
    out = kwargs.get("out")
    if isinstance(out, np.ndarray) and getattr(f, "__name__", "") in _ACCUMULATING:
        args = _widened(args, len(args) if f is np.einsum else 1, out.dtype)
    try:
        if permissions:
            reused = overwritten(f, args, options, permissions)
            result = dispatch(f, args, options)
            return result if reused is None else store_output(reused, result)
        result = _call_handler(f, handler, args, options)
        if not (out is None or np.can_cast(np.result_type(peek(result)), out.dtype, "same_kind")):
            run_plain(f, *peek_all(args), **peek_all(options), out=np.empty_like(peek(out)))
            raise NoRule(f"an output of {out.dtype}")
    except NoRule as reason:
        return call_without_rule(f, f"{name_of(f)} with {reason}", args, kwargs)
    if CURRENT.tape is not None and CURRENT.tape.replayed:
        if raised_errors():
            arrays: Any = (x for x in args if isinstance(x, (np.ndarray, np.generic)))
            operands = [node_of(x) if type(x) is Tracer else x for x in arrays]
            honour_errstate(result, getattr(f, "__name__", ""), operands)
        guard_integer_arguments(f, (*args, *kwargs.values()), result)
    return result if out is None else store_output(out, result)


def _call_handler(f: Function, handler: Function, args: Args, options: Options) -> Any:
    is_real = f not in handlers.COMPLEX_SAFE
    if is_real and holds_complex((args, options)):
        if f not in handlers.COMPLEX_HANDLERS:
            raise NoRule("complex numbers")
        handler, is_real = handlers.COMPLEX_HANDLERS[f], False
    taken = handlers.options_for(f, handler, len(args), options)
    if f in handlers.DIRECT:
        return handler(*args, **taken)
    rounds = f in handlers.ROUNDING
    return rehearsed(f, lambda *_, **__: handler(*args, **taken), args, options, rounds, is_real)


def rehearsed(
    f: Function,
    handler: Function,
    args: Args,
    kwargs: Options,
    rounds: bool = False,
    is_real: bool = False,
) -> Any:
    """Run `f` on plain values, and then `handler`, whose result is given the values of `f`'s."""
    plain = peek_all(args)
    if CURRENT.tape is not None and (shapes := CURRENT.tape.mode.shapes_only):
        trial = shapes.of_call(f, plain, peek_all(kwargs), exact=False)
        result = handler(*args, **kwargs)
        return with_values_of(f, result, shapes.like(result, trial), rounds)
    expected = run_plain(f, *plain, **peek_all(kwargs))
    if is_real and holds_complex(expected):
        raise NoRule("a complex result")
    with np.errstate(all="ignore"):  # NumPy has warned already
        result = with_values_of(f, handler(*args, **kwargs), expected, rounds)
    # An operand that is returned stays the very object, whose shape and flags can be assigned.
    return args[0] if args and expected is plain[0] and type(expected) is np.ndarray else result


def _widened(args: Args, count: int, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    def widen(x: Any) -> Any:
        is_narrower = isinstance(x, np.ndarray) and x.dtype != dtype and np.can_cast(x.dtype, dtype)
        return x.astype(dtype) if is_narrower else x

    return (*map(widen, args[:count]), *args[count:])


def store_output(out: Array, result: Array, casting: Any = "same_kind", where: Any = True) -> Array:
    """What `out=` does."""
    if np.broadcast_shapes(out.shape, np.shape(result)) != out.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the "
            f"broadcast shape {np.broadcast_shapes(out.shape, np.shape(result))}"
        )
    if where is not True and result.dtype != out.dtype:  # the other elements must stay exact
        np.copyto(np.empty(0, out.dtype), np.empty(0, result.dtype), casting)
        result = result.astype(out.dtype)
    dispatch(np.copyto, (out, result, casting, where), {})
    return lift(out)
