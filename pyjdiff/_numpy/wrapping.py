"""Giving a result the class that NumPy would, by `__array_finalize__` and `__array_wrap__`."""

from typing import Any

import numpy as np

from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.conversions import as_numbers, bare
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Args, Array, Function, Options
from pyjdiff._numpy.hooking import special_method
from pyjdiff._numpy.overrides import inputs_and_options, is_overridden
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.subclasses import (
    BASE,
    PLAIN_ARRAYS,
    SubclassTracer,
    class_of,
    is_instance,
    new_instance,
)
from pyjdiff._trace.tracer import Tracer, lift, view_of

#: NumPy's priority for a scalar.
LOWEST = -1e6


def base_of(array: Any) -> Any:
    """`ndarray.base`. A traced argument is a copy, and so has none."""
    if type(array) is SubclassTracer:
        return BASE.__get__(array)
    if type(array) is not Tracer:
        return vars(np.ndarray)["base"].__get__(array)
    base = array._base
    return base if base is None or base._promotion is None else base._promotion.owner


def _base_for(view: Tracer, cls: type, source: Any) -> Any:
    """NumPy follows the bases of what is viewed for as long as they are of the view's class."""
    if not isinstance(source, np.ndarray) or type(inner := lift(bare(source))) is not Tracer:
        return None
    if view._base is not inner and view._base is not inner._base:
        return None
    while (base := base_of(source)).__class__ is cls:
        source = base
    return source


def viewed(array: Array, cls: type, parent: Any, source: Any = None) -> Array:
    """A view of the bare `array` as a `cls`, which is told that it was made from `parent`.

    `source` is what it is a view of, if not of `parent` or of nothing.
    """
    array = view_of(as_array(array), ()) if type(array) is Tracer else np.asarray(array).view()
    if cls in PLAIN_ARRAYS:
        return array
    instance = new_instance(cls, array)
    if type(array) is Tracer:
        BASE.__set__(instance, _base_for(array, cls, parent if source is None else source))
    if is_overridden(cls, "__array_finalize__") and (
        finalize := special_method(instance, "__array_finalize__")
    ):
        finalize(parent)
    return instance


def default_wrap(
    self: Any, array: Any, context: Any = None, return_scalar: Any = False, /
) -> Array:
    """`ndarray.__array_wrap__`"""
    cls = self.__class__ if isinstance(self, np.ndarray) else np.ndarray
    if cls is np.ndarray and return_scalar and not array.ndim:
        return bare(array)[()]
    return array if array.__class__ is cls else viewed(bare(array), cls, self, array)


def wrapped(owner: Any, array: Array, *details: Any) -> Array:
    wrap = special_method(owner, "__array_wrap__")
    assert wrap is not None
    array = array if isinstance(array, np.ndarray) else as_array(array)
    code = getattr(class_of(owner).__array_wrap__, "__code__", None)
    if code is not None and not code.co_flags & 4:  # older signatures, without *args, take less
        details = details[: code.co_argcount - 2]
    return wrap(array, *details)


def wrapper_among(inputs: Args) -> Any:
    """The input whose `__array_wrap__` a ufunc calls, or None."""
    chosen, best = None, None
    for x in inputs:
        if is_instance(x):
            priority = x.__array_priority__
            if best is None or priority > best or (priority == 0 == best and chosen is None):
                chosen, best = x, priority
        elif isinstance(x, (np.ndarray, np.generic, int, float, complex)):
            priority = 0 if isinstance(x, np.ndarray) else LOWEST
            if best is None or priority > best:
                chosen, best = None, priority
    return chosen


def ufunc_on_instances(
    call: Function, ufunc: np.ufunc, method: str, args: Args, kwargs: Options
) -> Any:
    """For instances of which none has an `__array_ufunc__`. `call` is for their bare arrays."""
    inputs, options = inputs_and_options(ufunc, method, args, kwargs)
    outs = options.pop("out", ())
    if method == "outer":
        if any(isinstance(x, np.matrix) for x in inputs):  # an error, in later versions
            run_plain(ufunc.outer, *peek_all(inputs))
        (left, right), method = inputs, "__call__"
        inputs = _for_outer(left, np.ndim(as_numbers(right))), _for_outer(right, 0)
    plain = {name: as_numbers(value) for name, value in options.items()}
    if outs:
        plain["out"] = tuple(map(bare, outs))
    result = call(ufunc, method, *map(as_numbers, inputs), **plain)
    if method == "at":
        return result
    is_call, results = method == "__call__", []
    owner = wrapper_among(inputs if is_call else inputs[:1]) if options.get("subok", True) else None
    for i, part in enumerate(result if ufunc.nout > 1 else (result,)):
        context = (ufunc, (*inputs, *outs), i) if is_call else None
        if outs and is_instance(out := lift(outs[i])):  # the call may have promoted it
            part = wrapped(out, out, context, False) if is_call else out
        elif owner is not None and not (outs and outs[i] is not None):
            part = wrapped(owner, part, context, not np.ndim(part))
        results.append(part)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _for_outer(x: Any, new_axes: int) -> Array:
    array = as_array(as_numbers(x))[(..., *[None] * new_axes)]
    is_kept = is_instance(x) and not isinstance(x, np.matrix)  # NumPy makes that exception
    return viewed(array, class_of(x), x) if is_kept else array
