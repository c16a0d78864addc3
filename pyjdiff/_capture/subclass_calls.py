"""The rules for calls that make, convert or compute with instances of subclasses of ndarray."""

import functools
import math
from collections.abc import Callable
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from pyjdiff._capture.callables import calls_through, module_of, replacement_for, replaces
from pyjdiff._capture.callees import with_hooks
from pyjdiff._capture.subclass_members import GENERIC, base_method, special_method
from pyjdiff._numpy.base_members import get_member, set_member
from pyjdiff._numpy.containers import holds_tracer, lift_all, peek_all
from pyjdiff._numpy.conversions import any_within, bare, is_convertible
from pyjdiff._numpy.hooking import use_lookups
from pyjdiff._numpy.python_numbers import MATH
from pyjdiff._numpy.wrapping import viewed
from pyjdiff._trace.refusals import refuse
from pyjdiff._trace.subclasses import SubclassTracer, holder_of, is_instance
from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import Tracer, is_live, lift

Function = Callable[..., Any]

_TO_ARRAY = vars(Tracer)["__array__"]
_UNDER_ERRSTATE = np.errstate()(len).__code__


def _traced(f: Any) -> Function:
    if type(f) is MethodType:
        return MethodType(_traced(f.__func__), f.__self__)
    if type(f) is FunctionType and f.__code__ is _UNDER_ERRSTATE:  # which has nothing to trace
        inner = vars(f)["__wrapped__"]
        cells = [
            CellType(_traced(inner)) if c.cell_contents is inner else c for c in f.__closure__ or ()
        ]
        return FunctionType(f.__code__, f.__globals__, f.__name__, None, tuple(cells))
    return f if CURRENT.tape is None else with_hooks(f)


use_lookups(_traced, special_method)


def if_traced(tape: Tape, f: Any, after: Any, call: Function, *held: Any) -> Function:
    """What calls `call` if there is a tracer among `held` or the arguments, and else goes on."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        if holds_tracer(lift_all((held, args, kwargs))) or any_within(is_convertible, args):
            return call(*args, **kwargs)
        return replacement_for(tape, f, after=after)(*args, **kwargs)

    return choose


@replaces(methods_of=[np.ndarray, SubclassTracer], is_first=True)
def _method(tape: Tape, f: Any) -> Any:
    owner, name = f.__self__, getattr(f, "__name__", "")
    if type(f) is MethodType:
        if module_of(f.__func__).startswith("pyjdiff"):
            return None
        method = _traced(f.__func__) if holds_tracer(lift(owner)) else None
        return method and MethodType(method, lift(owner))
    if name in GENERIC or not (is_instance(owner) or name.startswith("__")):
        return None
    method = base_method(name)
    if name in ("__array_function__", "__array_ufunc__"):
        return functools.partial(method, owner)
    return if_traced(tape, f, _method, lambda *a, **k: method(lift(owner), *a, **k), owner)


@replaces(_TO_ARRAY, methods_of=[Tracer])
def _conversion(_: Tape, f: Any) -> Any:
    """`x.__array__()`, whose result need not be plain here."""
    if getattr(f, "__func__", f) is not _TO_ARRAY:
        return None
    method = base_method("__array__")
    return method if f is _TO_ARRAY else MethodType(method, f.__self__)


@replaces(instances_of=[MethodDescriptorType, WrapperDescriptorType], is_first=True)
def _unbound_method(tape: Tape, f: Any) -> Any:
    if f.__objclass__ is np.ndarray and f.__name__ not in GENERIC:
        return if_traced(tape, f, _unbound_method, base_method(f.__name__))
    if f.__name__ not in GENERIC or not tape.has_subclasses:
        return None

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is SubclassTracer:
            return GENERIC[f.__name__](self, *args, **kwargs)
        return replacement_for(tape, f, after=_unbound_method)(self, *args, **kwargs)

    return call


@replaces(methods_of=[GetSetDescriptorType], is_first=True)
def _descriptor(tape: Tape, f: Any) -> Any:
    """Such as `np.ndarray.shape.__set__`."""
    descriptor: Any = f.__self__
    if type(f) is not MethodWrapperType or descriptor.__objclass__ is not np.ndarray:
        return None
    name = descriptor.__name__

    def access(self: Any, *given: Any) -> Any:
        if f.__name__ == "__get__":
            return get_member(name, lift(self))
        return set_member(name, lift(self), *given)

    return if_traced(tape, f, _descriptor, access) if f.__name__ in ("__get__", "__set__") else None


@calls_through(np.ndarray.__new__)
def _new_array(new: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("shape", "dtype", "buffer", "offset", "strides", "order"), args), **kwargs)
    given = lift_all(given)
    if not is_live(buffer := bare(given.get("buffer"))):
        return new(cls, **given)
    real = new(np.ndarray, **peek_all(given | {"buffer": buffer}))
    if real.dtype != buffer.dtype or given.get("strides") is not None:
        refuse(
            "An array over the buffer of a traced one must have its dtype, and no strides.",
            "Use .view(cls), or index the traced array.",
        )
    start = given.get("offset", 0) // real.itemsize
    elements = buffer.ravel("F" if buffer.flags.fnc else "C")[start : start + real.size]
    return viewed(elements.reshape(real.shape, order=given.get("order") or "C"), cls, None)


#: The functions of `math` that take something other than floats.
_NOT_OF_FLOATS = (math.floor, math.ceil, math.trunc, math.prod)


@replaces(float, *[f for f in MATH if f not in _NOT_OF_FLOATS], is_first=True)
def _of_numbers(tape: Tape, f: Any) -> Any:
    """These take an instance for a number, by its own `__float__` or `__complex__`."""
    if not (tape.has_subclasses or tape.promotions):
        return None
    call = replacement_for(tape, f, after=_of_numbers)
    takes_complex = f is complex or module_of(f) == "cmath"

    def number(x: Any) -> Any:
        if type(x := lift(x)) is not SubclassTracer:
            return x
        if f in (math.fsum, math.dist):
            return list(map(number, lift(x)))
        method = special_method(x, "__complex__" if takes_complex else "__float__")
        return x if method is None else method()

    return lambda *args, **kwargs: call(*map(number, args), **kwargs)


@replaces(type, callable, is_first=True)
def _of_class(tape: Tape, f: Any) -> Any:
    if not tape.has_subclasses:
        return None
    call = replacement_for(tape, f, after=_of_class)
    return lambda *args, **kwargs: call(*map(holder_of, args), **kwargs)
