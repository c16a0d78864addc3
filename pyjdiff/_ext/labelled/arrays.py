"""Labelled arrays as bare ones, which is how most functions of NumPy and SciPy take them."""

import copy
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._capture.unhooked import before_using
from pyjdiff._numpy.containers import map_arrays
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.overrides import is_foreign
from pyjdiff._numpy.plain import refuse_function, run_plain
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._trace.labels import (
    LABELS,
    has_labels,
    is_labelled,
    is_traced_table,
    labelled_type,
    with_values,
    without_labels,
)
from pyjdiff._trace.tape import CURRENT, guard
from pyjdiff._trace.tracer import is_live, lift, peek

#: NumPy hands these to the method of that name.
DELEGATED = frozenset(
    id(getattr(np, name))
    for name in """
        sum prod mean std var min max amin amax any all cumsum cumprod argmax argmin argsort round
        around transpose squeeze take repeat clip
    """.split()
)


def untraced(value: Any) -> Any:
    """What `value` would be without the trace."""
    if id(value) in LABELS:
        return with_values(LABELS[id(value)][1], np.array(peek(value)))
    if is_traced_table(value):
        return labelled_type(value).untraced(value)
    before_using(value)
    return peek(lift(value))


def by_position(value: Any) -> Any:
    if not is_labelled(value):
        return lift(value)
    if is_traced_table(value):
        return without_labels(value)
    if hasattr(type(value), "data") and is_foreign(value.data):
        kinds = type(value).__name__, type(value.data).__name__
        refuse_function("Arithmetic with a {} that holds a {}".format(*kinds))
    return np.asarray(value)


def labelled_like(expected: Any, result: Any) -> Any:
    """`result`, with the labels of `expected` if that has any."""
    if not is_labelled(expected):
        return result
    values = as_array(result) if is_live(result) else np.asarray(result)
    return labelled_type(expected).relabelled(expected, values)


def call_on_arrays(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Most functions convert their arguments to arrays. NumPy's may hand them to the library."""
    ufunc, tape = getattr(f, "__self__", f), CURRENT.tape
    is_ufunc = isinstance(ufunc, np.ufunc)
    calls_back = any(callable(x) and type(x) is not type for x in (*args, *kwargs.values()))
    is_numpys = is_ufunc or str(getattr(f, "__module__", "")).startswith("numpy")
    expected = None
    if is_ufunc:
        _check_ufunc(f, args, kwargs)
    if is_numpys and not (
        calls_back or f is np.empty_like or tape is None or tape.mode.shapes_only
    ):
        with np.errstate(all="ignore"):
            expected = run_plain(f, *map(_copy, args), **{k: _copy(x) for k, x in kwargs.items()})
    if id(f) in DELEGATED:  # the library's method skips gaps, and so agrees only without any
        for x in map(_bare, filter(has_labels, (*args, *kwargs.values()))):
            if is_live(x) and x.dtype.kind in "fc":
                guard(operand(np.any(np.isnan(x))))
    args, kwargs = tuple(map(_bare, args)), {k: _bare(x) for k, x in kwargs.items()}
    if is_ufunc:
        result = call_ufunc(ufunc, "__call__" if f is ufunc else f.__name__, *args, **kwargs)
    else:
        result = dispatch(f, args, kwargs)
    return _checked(f, expected, result)


def _check_ufunc(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """It will work by position, and on copies of any tables."""
    is_call = isinstance(f, np.ufunc)
    written = args[f.nin :] if is_call else args[: f.__name__ == "at"]
    out = kwargs.get("out")
    if any(map(is_labelled, (*written, *(out if type(out) is tuple else [out])))):
        refuse_function(f"{name_of(f)}, writing into a labelled array,")
    operands = [untraced(x) for x in args[: f.nin] if has_labels(x)] if is_call else []
    if len(operands) > 1 and f.signature is None:
        first, second = (
            with_values(x, np.arange(x.size).reshape(x.shape) * unit)
            for x, unit in zip(operands, (1, 1j))
        )
        if not np.array_equal(first + second, np.asarray(first) + np.asarray(second)):
            refuse_function(f"{name_of(f)} of operands with different labels, in this form,")


def _copy(value: Any) -> Any:
    """`untraced` for a function that may write."""
    if has_labels(value):
        return untraced(value).copy()
    return map_arrays(lambda x: copy.copy(peek(lift(x))), value)


def _bare(value: Any) -> Any:
    return by_position(without_labels(value))


def _checked(f: Any, expected: Any, result: Any) -> Any:
    """`result`, with the labels of `expected`, whose values it must have."""
    if type(expected) in (list, tuple) and any(map(is_labelled, expected)):
        return type(expected)(_checked(f, *pair) for pair in zip(expected, result, strict=True))
    is_numbers = is_labelled(expected) or isinstance(expected, (np.ndarray, np.generic))
    if is_numbers and (wanted := np.asarray(expected)).dtype.kind in "biufc":
        found = np.asarray(peek(result))
        if found.shape != wanted.shape or not np.allclose(found, wanted, 1e-4, 1e-4, True):
            refuse_function(f"{name_of(f)} of a labelled array, in this form,")
    return labelled_like(expected, result)
