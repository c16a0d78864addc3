"""Calls to ufuncs and to Python's operators."""

import itertools
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._ir.primitives import UFUNCS
from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer, lift_all, peek_all
from pyjdiff._numpy.conversions import (
    SIMPLE,
    any_within,
    from_convertible,
    is_convertible,
    map_within,
)
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import dispatch, store_output
from pyjdiff._numpy.errstate import honour_errstate
from pyjdiff._numpy.handlers import Args, Array, Function, Options, handler_of
from pyjdiff._numpy.integers import LIMIT, guard_conversions
from pyjdiff._numpy.overrides import (
    foreign_in,
    own_arithmetic_in,
    take_turns,
    ufunc_turns,
    with_hooks,
    without_own_arithmetic,
)
from pyjdiff._numpy.plain import call_without_rule, run_plain
from pyjdiff._numpy.results import checked
from pyjdiff._numpy.ufunc_methods import call_method
from pyjdiff._numpy.wrapping import ufunc_on_instances
from pyjdiff._trace.holding import with_ties_held
from pyjdiff._trace.refusals import refuse_dtype
from pyjdiff._trace.session import check_plain, plain_array
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tape import CURRENT, Node, Value, bind, bind_known, cast, guard
from pyjdiff._trace.tracer import PYTHON_NUMBER, Tracer, kind_of, lift, peek, wrap

_OPS = {ufunc: op for op, ufunc in UFUNCS.items()}
_SWAPPED = {np.greater: "less", np.greater_equal: "less_equal"}
_OPTIONS = {"out", "where", "dtype", "casting", "order", "subok"}
_PYTHON_NUMBERS = (float, int, bool, complex)
_COMPARISONS = frozenset((np.less, np.less_equal, np.equal, np.not_equal, *_SWAPPED))


def is_primitive(ufunc: np.ufunc) -> bool:
    return ufunc in _OPS or ufunc in _SWAPPED


def record(ufunc: np.ufunc, compute: Function, args: Args) -> Array:
    """A primitive ufunc on lifted `args`, with the value that `compute` gives."""
    args = with_ties_held(ufunc, tuple([_number_or_array(arg) for arg in args]))
    plain = [peek(arg) for arg in args]
    result = run_plain(compute, *plain)
    if type(result) is int and max(abs(n) for n in (result, *plain)) >= LIMIT:
        return call_without_rule(compute, "An integer this large", args, {})
    value = plain_array(result)
    dtype = _compared_dtype(plain) if ufunc in _COMPARISONS else value.dtype
    if ufunc is np.absolute:  # which is real for a complex operand
        dtype = np.result_type(plain[0])
    if dtype not in DTYPES:
        if not holds_differentiated(args):
            return call_without_rule(compute, name_of(ufunc), args, {})
        refuse_dtype(dtype)
    if dtype.kind in "iu":
        guard_conversions(args, (dtype,))
    values = [_operand_as(arg, dtype) for arg in args]
    if ufunc in _COMPARISONS and dtype.kind == "f" and all(map(_is_integer_array, plain)):
        values = _comparable(*args)
    if ufunc is np.power:
        node = bind_power(values[0], values[1], value)
    elif ufunc in _SWAPPED:
        node = bind_known(_SWAPPED[ufunc], values[::-1], value)
    else:
        node = bind_known(_OPS[ufunc], values, value)
    return honour_errstate(wrap(node, kind_of(result)), ufunc.__name__, values)


def _number_or_array(arg: Any) -> Any:
    if type(arg) in (Tracer, *_PYTHON_NUMBERS) or isinstance(arg, np.generic):
        return arg
    check_plain(arg)
    return as_array(arg)


def _compared_dtype(values: list[Any]) -> np.dtype[Any]:
    dtype = np.result_type(*values)
    if dtype.kind in "iu" and any(type(value) is int for value in values):
        # NumPy compares with any Python integer, even one that the array could not hold.
        limits = np.iinfo(dtype)
        if not all(limits.min <= value <= limits.max for value in values if type(value) is int):
            return np.dtype(np.float64)
        return np.promote_types(dtype, np.int64) if dtype != np.uint64 else dtype
    return dtype


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "iu"


def _comparable(a: Array, b: Array) -> list[Value]:
    """Numbers in the order of a signed and an unsigned integer, which no dtype holds both of."""
    is_first_signed = a.dtype.kind == "i"
    is_negative = (a if is_first_signed else b) < 0
    stand_ins = (0, 1) if is_first_signed else (1, 0)
    unsigned = [as_array(x).astype(np.uint64) for x in (a, b)]
    return [operand(np.where(is_negative, n, x)) for n, x in zip(stand_ins, unsigned)]


def _operand_as(arg: Any, dtype: np.dtype[Any]) -> Value:
    return dtype.type(arg) if type(arg) in _PYTHON_NUMBERS else cast(operand(arg), dtype)


def bind_power(base: Value, exponent: Value, value: Any) -> Value:
    if type(exponent) is Node and exponent.dtype.kind == "i":  # NumPy refuses negative ones
        guard(bind("less", (exponent, exponent.dtype.type(0))))
    elif type(exponent) is not Node and exponent.ndim == 0:
        if exponent == 2:
            return bind_known("multiply", (base, base), value)
        if exponent in (3, 4):
            with np.errstate(all="ignore"):
                square = bind("multiply", (base, base))
            return bind_known("multiply", (square, base if exponent == 3 else square), value)
    return bind_known("power", (base, exponent), value)


def call_ufunc(ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and method == "__call__" and SIMPLE.issuperset(map(type, args)):
        args = tuple(map(lift, args))
        if Tracer not in map(type, args):
            return ufunc(*args)
        if len(args) == ufunc.nin and ufunc.nout == 1:
            return _apply(ufunc, args)
    args, kwargs = lift_all(args), lift_all(kwargs)
    f = ufunc if method == "__call__" else getattr(ufunc, method)
    is_traced = holds_tracer((args, kwargs))
    if kwargs and is_traced and kwargs.get("out") is ...:  # it asks for an array, never a scalar
        del kwargs["out"]
        result = call_ufunc(ufunc, method, *args, **kwargs)
        return as_array(result) if isinstance(result, np.generic) else result
    foreign = own_arithmetic_in(args, kwargs, is_traced)
    if foreign is not None and (turns := ufunc_turns(ufunc, method, args, kwargs)):
        return take_turns(turns, f, foreign, args, kwargs)
    wrappers = [] if foreign is None else list(filter(_has_own_wrap, foreign_in(args)))
    if any_within(is_convertible, args):
        converted = map_within(from_convertible, args)
        is_traced = is_traced or holds_tracer(converted)
        if not wrappers:
            return call_ufunc(ufunc, method, *converted, **kwargs)
    if not is_traced:
        return f(*args, **kwargs)
    if wrappers and "out" not in kwargs:
        return _through_array_wrap(f, foreign, args, kwargs)
    if foreign is not None:
        if any_within(is_instance, (*args, *kwargs.values())):
            return ufunc_on_instances(call_ufunc, ufunc, method, args, kwargs)
        args = tuple(map(_converted, args))
    if type(kwargs.get("out")) is tuple and len(kwargs["out"]) == ufunc.nout == 1:
        kwargs = {**kwargs, "out": kwargs["out"][0]}
    if method != "__call__":
        return call_method(ufunc, method, args, kwargs)
    if not kwargs and len(args) == ufunc.nin:
        if ufunc.nout == 1 or handler_of(ufunc) is not None:
            return _apply(ufunc, args)
        if CURRENT.tape is not None and CURRENT.tape.mode.trial:
            return CURRENT.tape.mode.trial.call_ufunc(ufunc, args)
    if ufunc.nout == 1 and kwargs.keys() <= _OPTIONS and len(args) <= ufunc.nin + 1:
        return _apply_with_options(ufunc, args[: ufunc.nin], *args[ufunc.nin :], **kwargs)
    if ufunc.nout > 1 and (len(args) > ufunc.nin or "out" in kwargs):
        outs = kwargs["out"] if "out" in kwargs else args[ufunc.nin :]
        options = {name: value for name, value in kwargs.items() if name != "out"}
        results = call_ufunc(ufunc, method, *args[: ufunc.nin], **options)
        pairs = itertools.zip_longest(outs, results)
        return tuple(result if out is None else store_output(out, result) for out, result in pairs)
    if handler_of(ufunc) is not None:
        return dispatch(ufunc, args, kwargs)
    return call_without_rule(ufunc, name_of(ufunc), args, kwargs)


def _has_own_wrap(x: Any) -> bool:
    return not is_instance(x) and hasattr(x, "__array_wrap__")


def _converted(x: Any) -> Any:
    return as_array(x) if any(True for _ in foreign_in((x,))) else x


def _through_array_wrap(f: Any, owner: Any, args: Args, kwargs: Options) -> Any:
    """NumPy hands the result of a ufunc to the `__array_wrap__` of an operand."""
    is_simple = isinstance(f, np.ufunc) and f.nout == 1 and len(args) == f.nin and not kwargs
    is_chosen = len(list(foreign_in(args))) == 1 and getattr(owner, "__array_priority__", 0) > 0
    if not (is_simple and is_chosen and any(x is owner for x in args)):
        return without_own_arithmetic(f, owner, args, kwargs)

    def turn() -> Any:
        result = as_array(_apply(f, tuple(map(_converted, args))))
        return with_hooks(owner.__array_wrap__)(result, (f, args, 0), not result.ndim)

    return take_turns([turn], f, owner, args, kwargs)


def _in_loop_dtypes(ufunc: np.ufunc, args: Args, dtype: Any = None) -> tuple[Any, ...]:
    """`args` in the dtypes that NumPy computes in, if it has a loop for them that we can hold."""
    args = tuple(map(_number_or_array, args))
    is_weak = [kind_of(x) is PYTHON_NUMBER and x.__class__ is not bool for x in args]
    given = [x.__class__ if weak else np.result_type(peek(x)) for x, weak in zip(args, is_weak)]
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    try:
        loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), casting="unsafe", **signature)  # type: ignore[arg-type]
    except TypeError:
        return args
    if not DTYPES.issuperset(loop[: ufunc.nin]):
        return args if dtype is None else tuple(as_array(x).astype(dtype) for x in args)
    converted = []
    for x, own, wanted in zip(args, given, loop):
        if isinstance(own, type) and wanted.kind != "b":
            run_plain(wanted.type, peek(x))  # it raises for an `int` that does not fit
            guard_conversions((x,), (wanted,))
        is_same = not isinstance(own, type) and own == wanted
        converted.append(x if is_same else wrap(cast(operand(x), wanted)))
    return tuple(converted)


def _apply(ufunc: np.ufunc, args: Args) -> Array:
    if not holds_tracer(args):
        return ufunc(*args)
    if is_primitive(ufunc):
        return record(ufunc, ufunc, args)
    if ufunc is not np.matmul and handler_of(ufunc) is not None:
        args = _in_loop_dtypes(ufunc, args)
    return dispatch(ufunc, args, {})


def _apply_with_options(
    ufunc: np.ufunc,
    args: Args,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: Any = True,
) -> Array:
    out = out[0] if type(out) is tuple else out
    if isinstance(dtype, type) and issubclass(dtype, np.dtype):
        dtype = dtype.type
    if casting != "same_kind":
        target = None if out is None else np.empty_like(peek_all(out))
        run_plain(ufunc, *peek_all(args), out=target, dtype=dtype, casting=casting)
    if dtype is not None:
        expected = run_plain(ufunc, *peek_all(args), dtype=dtype, casting=casting)
        if ufunc not in _COMPARISONS:  # theirs is the dtype of the result alone
            args = _in_loop_dtypes(ufunc, args, dtype)
    if where is True:
        result = _apply(ufunc, args)
    else:
        with np.errstate(all="ignore"):  # the masked elements are computed too
            result = _apply(ufunc, args)
    if dtype is not None:
        checked(ufunc, result, expected)
    if out is not None:
        return store_output(out, result, casting, where)
    if where is not True:  # NumPy leaves the masked elements unspecified
        result = as_array(np.where(as_array(where), result, result))[()]
    return np.copy(result, order) if order in ("C", "F") and np.ndim(result) > 1 else result
