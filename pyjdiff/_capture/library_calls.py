"""The rules for the callables of NumPy and Python, and for those of any other library."""

import functools
import inspect
import logging
import math
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of, own_name
from pyjdiff._base.libraries import library_type, package_of
from pyjdiff._capture import (
    logged,
    randomness,
    sampling,
    sharing,
    text,
    unhooked,
    writers,
)
from pyjdiff._capture.callables import ANYTHING, calls_through, module_of, replacement_for, replaces
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.functions import hooked
from pyjdiff._capture.labelled import meet
from pyjdiff._capture.objects import proxy_for
from pyjdiff._capture.showing import showing
from pyjdiff._capture.watching import call_watched, notice
from pyjdiff._numpy import dispatch, iteration, polynomials
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_tracers
from pyjdiff._numpy.conversions import from_convertible, map_within
from pyjdiff._numpy.foreign_data import call_on_data
from pyjdiff._numpy.handlers import handler_of
from pyjdiff._numpy.methods import METHODS
from pyjdiff._numpy.plain import call_without_rule
from pyjdiff._numpy.ruleless.calls import MadeObject
from pyjdiff._numpy.ruleless.objects import map_made_objects, plain
from pyjdiff._numpy.ruleless.recording import check_library_state
from pyjdiff._numpy.solver_numbers import ROUNDINGS, rounded
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import is_live, lift, node_of, peek, value_for_text

Function = Callable[..., Any]

_REDUCERS = frozenset("sum prod mean std var min max dot cumsum cumprod".split())

#: These never run the code of a container's items.
_SHALLOW = frozenset("len next append extend insert pop popleft get add setdefault list".split())

_WANTS_VALUE = re.compile("needs a plain value|This value stands for many")

_PLAIN_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


@replaces(*ROUNDINGS)
def _rounding(tape: Tape, f: Any) -> Any:
    return functools.partial(rounded, call_other, f) if tape.mode.branches else None


_TESTS: dict[Any, Any] = {
    bool: lift,
    math.isnan: np.isnan,
    math.isinf: np.isinf,
    math.isfinite: np.isfinite,
}


@replaces(*_TESTS, is_first=True)
def _test(tape: Tape, f: Any) -> Any:
    """Of a mapped number they give a mapped boolean, and so add no branch."""
    if (branches := tape.mode.branches) is None:
        return None
    call = replacement_for(tape, f, after=_test)

    def test(*args: Any) -> Any:
        is_real = len(args) == 1 and is_live(x := args[0]) and x.dtype.kind != "c" and not x.ndim
        result = branches.boolean(_TESTS[f](x)) if is_real and node_of(x).is_mapped else None
        return call(*args) if result is None else result

    return test


@replaces(instances_of=polynomials.EVALUATORS)
def _polynomial(_: Tape, f: Any) -> Any:
    is_exact = type(f) in polynomials.EVALUATORS
    return functools.partial(polynomials.call_polynomial, f) if is_exact else None


@replaces(instances_of=[np.vectorize])
def _vectorized(_: Tape, f: Any) -> Any:
    if type(f) is not np.vectorize or not callable(f.pyfunc):
        return None
    _note_arguments(None, (f.pyfunc,), {})
    return functools.partial(iteration.call_vectorized, f, intercept(f.pyfunc))


@replaces(methods_of=randomness.NUMPY_GENERATORS)
def _draw(tape: Tape, f: Any) -> Any:
    return functools.partial(sampling.call_method, tape, f)


@replaces(methods_of=[list, deque])
def _appender(_: Tape, f: Any) -> Any:
    return functools.partial(_append, f.__self__) if logged.is_append(f, f.__self__) else None


@replaces(methods_of=[np.ndarray])
def _array_method(_: Tape, f: Any) -> Any:
    return functools.partial(_call_array_method, f) if type(f.__self__) is np.ndarray else None


@replaces(super, locals, globals, vars, dir, eval, exec, breakpoint)
@replaces(sys._getframe, inspect.currentframe, warnings.warn)
def _frame_reader(tape: Tape, f: Any) -> Any:
    """These look at their caller's frame, so they cannot be called through a wrapper."""
    if f is eval and tape.showed_floats:
        return functools.partial(text.evaluate, tape)
    if f is eval or f is exec:
        sharing.share_all(tape)
    elif f is breakpoint and tape.watch is not None:
        tape.watch.start(may_trace=False)
    return f


@replaces(print, repr, str, format, ascii, methods_of=[str])
def _printer(tape: Tape, f: Any) -> Any:
    """These only make text of their arguments."""
    owner = getattr(f, "__self__", None)
    prints = not isinstance(owner, str) or (type(owner) is str and f.__name__ == "format")
    return functools.partial(_call_printer, f) if tape.promotions and prints else None


@replaces(modules=["pyjdiff"])
def _ours(_: Tape, f: Any) -> Any:
    """They intercept whatever they call, but for `tree.map`."""
    is_map = module_of(f) == "pyjdiff.tree" and f.__name__ == "map"
    return functools.partial(_map_tree if is_map else _call_lifted, f)


@replaces(modules=[ANYTHING])
def _any_other(tape: Tape, f: Any) -> Any:
    owner = getattr(f, "__self__", None)
    is_builtin = module_of(f) in ("builtins", "None") and f is not memoryview
    is_builtin &= not library_type(type(owner)).is_immutable  # it may claim to be in `builtins`
    if tape.hides_writes or tape.replayed or tape.showed_floats:
        notice(owner, items=own_name(f) not in _SHALLOW)
        if is_builtin:
            return functools.partial(_call_builtin, f)
        return functools.partial(call_watched, call_other, f)
    if is_builtin:
        return functools.partial(_call_builtin, f) if tape.private else f
    if _is_python(f):  # unwrapped, since it may look at its caller's frame
        sharing.share_all(tape)
        return f
    return functools.partial(call_other, f)


def _is_python(f: Any) -> bool:
    return type(f.__func__ if type(f) is MethodType else f) is FunctionType


def _append(owner: Any, value: Any, /) -> None:
    logged.append(owner, sharing.share(value))


@calls_through(np.random.default_rng)
def _default_rng(f: Function, /, seed: Any = None) -> Any:
    if type(seed) is np.random.Generator:
        return seed
    return call_numpy(f, seed)


@calls_through(abs, bool, len, next, round)
def _call_special(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """These only call a special method of their first argument."""
    if args and f is not len:
        unhooked.before_using(args[0])
    if f is not next or type(args[0] if args else None) not in _PLAIN_ITERATORS:
        _note_arguments(None, args, kwargs, items=False)
    args = tuple(map(lift, args))
    return f(*map(proxy_for, args[:1]), *args[1:], **kwargs)


def _map_tree(tree_map: Function, /, f: Any, *trees: Any, **named: Any) -> Any:
    return _call_lifted(tree_map, lambda *xs: intercept(f)(*map(lift, xs)), *trees, **named)


def _call_lifted(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    return f(*map(lift, args), **{name: lift(value) for name, value in kwargs.items()})


def _checked_for_text(f: Function, args: tuple[Any, ...], result: Any) -> Any:
    tape = CURRENT.tape
    if tape is not None and tape.showed_floats and args:
        text.check_parsed(tape, f, args[0], result)
    return result


def _note_arguments(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], items: bool = True
) -> None:
    if (tape := CURRENT.tape) is None:
        return
    if tape.replayed:
        randomness.note_arguments(tape, (*args, *kwargs.values()))
    if tape.replayed or tape.private:
        for value in (*args, *kwargs.values()):
            notice(value, items)
    writers.before_call(tape, f, args, kwargs)


def check_numpy_call(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tape | None:
    if (tape := CURRENT.tape) is not None and tape.hides_writes:
        unhooked.before_numpy_call(tape, f, (*args, *kwargs.values()))
    return tape


@calls_through(modules=["numpy"])
def call_numpy(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note_arguments(f, args, kwargs)
    tape = check_numpy_call(f, args, kwargs)
    if (result := call_on_data(call_numpy, f, args, kwargs)) is not None:
        return result
    if _takes_made_object(args, kwargs):
        if handler_of(f) is None:
            return call_without_rule(f, name_of(f), args, kwargs)
        args, kwargs = map_made_objects(lambda x: plain(x, name_of(f)), (args, kwargs))
    found = meet((*args, *kwargs.values()))
    call = found.call if found else dispatch.dispatch
    result = call(f, tuple(map(hooked, args)), _hooked_values(kwargs))
    if tape is not None:
        if id(f) in sharing.ALLOCATORS and "copy" not in kwargs:
            sharing.note_new(tape, result)
        elif tape.private:
            unhooked.after_numpy_call((*args, *kwargs.values()), result)
    if type(result) is str and holds_tracer(shown := lift_all(args)):
        map_tracers(value_for_text, shown)  # np.array2string and its kin
    return _checked_for_text(f, args, result)


def _takes_made_object(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(issubclass(type(x), MadeObject) for x in (*args, *kwargs.values()))


def _hooked_values(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs and {name: hooked(value) for name, value in kwargs.items()}


@calls_through(instances_of=[np.ufunc], methods_of=[np.ufunc])
def _call_ufunc(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_numpy_call(f, args, kwargs)
    if not isinstance(f, np.ufunc):
        _note_arguments(f, args, kwargs)
        if found := meet(args):
            return found.call(f, args, kwargs)
        return call_ufunc(f.__self__, f.__name__, *args, **kwargs)
    _note_arguments(f, (), {**kwargs, "out": args[f.nin :]} if len(args) > f.nin else kwargs)
    if found := meet(args):
        return found.call(f, args, kwargs)
    return call_ufunc(f, "__call__", *args, **kwargs)


def _call_array_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note_arguments(method, (method.__self__, *(args if method.__name__ == "put" else ())), kwargs)
    tape = check_numpy_call(method, args, kwargs)
    if method.__name__ in _REDUCERS:
        unhooked.before_converting(method.__self__)
    if method.__self__.dtype != object:
        args = map_within(from_convertible, args)
    array, args, kwargs = lift(method.__self__), lift_all(args), lift_all(kwargs)
    if not holds_tracer((array, args, kwargs)):
        result = method(*args, **kwargs)
        if tape is not None and method.__name__ == "copy":
            sharing.note_new(tape, result)
        elif tape is not None and tape.private:
            unhooked.after_numpy_call((array,), result)
        return _checked_for_text(method, (array,), result)
    if method.__name__ in METHODS:
        return METHODS[method.__name__](array, *args, **kwargs)
    unbound = getattr(np.ndarray, method.__name__)
    return call_without_rule(unbound, name_of(method), (array, *args), kwargs)


@calls_through(methods_of=[logging.Logger], modules=["logging"])
def _call_observer(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    with showing(CURRENT.tape, args):
        return f(*[peek(lift(arg)) for arg in args], **kwargs)


def _call_printer(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    _note_arguments(None, args, kwargs)
    args, kwargs = tuple(map(lift, args)), {name: lift(value) for name, value in kwargs.items()}
    with showing(CURRENT.tape, (*args, *kwargs.values())):
        return f(*args, **kwargs)


def _checked_arguments(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _note_arguments(None, args, kwargs, items=own_name(f) not in _SHALLOW)
    args, kwargs = tuple(map(lift, args)), {name: lift(value) for name, value in kwargs.items()}
    if (tape := CURRENT.tape) is not None and (tape.private or tape.hides_writes):
        unhooked.before_library_call(tape, f, module_of(f), (*args, *kwargs.values()))
    return args, kwargs


def _call_builtin(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _call_checked(f, *_checked_arguments(f, args, kwargs))


def call_other(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _checked_arguments(f, args, kwargs)
    if _is_python(f) and not unhooked.is_carrier(f, module_of(f)):
        args, kwargs = tuple(map(hooked, args)), _hooked_values(kwargs)
    if _is_python(f) or (tape := CURRENT.tape) is None:
        return _call_checked(f, args, kwargs)
    return _call_compiled(tape, f, args, kwargs)


def _call_compiled(tape: Tape, f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It may work on tracers as they are. If it asks one for its value, it is a step instead."""
    if _takes_made_object(args, kwargs):
        return call_without_rule(f, name_of(f), args, kwargs)
    earlier = tape.refusal
    try:
        return check_library_state(tape, f, _call_checked(f, args, kwargs))
    except Exception:
        refusal = tape.refusal
        if refusal is earlier or not _WANTS_VALUE.search(str(refusal)):
            raise
        if package_of(type(f)) == "functools" or not holds_tracer((args, kwargs)):  # a cache
            raise
    tape.refusal = earlier
    return call_without_rule(f, name_of(f), args, kwargs)


def _call_checked(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return _checked_for_text(f, args, f(*args, **kwargs))
    except TypeError as error:
        wants_real_thing = not _is_python(f) and re.search(
            "Tracer|buffer API|unbox|No matching", str(error)
        )
        if not (wants_real_thing and holds_tracer((args, kwargs))):
            raise
    return call_without_rule(f, name_of(f), args, kwargs)
