"""Device arrays of float16, which the IR lacks. They are read as float32, and so summed in it.

Only a gradient and a layer's output are rounded back. Of any other result nothing says whether its
function meant it to be float16.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._trace.devices import has_devices, is_device_array
from pyjdiff._trace.tape import CURRENT

F = TypeVar("F", bound=Callable[..., Any])

#: From a call's result, arguments and keyword arguments to its result with some leaves rounded.
Rounding = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_roundings: weakref.WeakKeyDictionary[Any, Rounding] = weakref.WeakKeyDictionary()


def is_float16(leaf: Any) -> bool:
    return is_device_array(leaf) and leaf.dtype == np.float16


def _converted(array: Any, dtype: type) -> Any:
    with array.device:
        return array.astype(dtype)


def widened(leaf: Any) -> Any:
    return _converted(leaf, np.float32) if is_float16(leaf) else leaf


def _narrowed(leaf: Any) -> Any:
    is_single = is_device_array(leaf) and leaf.dtype == np.float32
    return _converted(leaf, np.float16) if is_single else leaf


def round_outputs(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If float16 is the only kind of float among the arguments."""
    arrays = filter(is_device_array, flatten((args, kwargs))[0])
    if {array.dtype.char for array in arrays if array.dtype.kind in "fc"} != {"e"}:
        return result
    leaves, structure = flatten(result)
    return unflatten(structure, map(_narrowed, leaves))


def round_gradients(argnums: int | Sequence[int], index: int | None) -> Rounding:
    """For a function whose gradient is its result, or stands at `index` in it."""

    def rounding(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        narrow = list(map(is_float16, flatten([args[number] for number in numbers])[0]))
        if not any(narrow):
            return result
        leaves, structure = flatten(result if index is None else result[index])
        rounded = (
            _narrowed(leaf) if is_narrow else leaf for leaf, is_narrow in zip(leaves, narrow)
        )
        gradient = unflatten(structure, rounded)
        return gradient if index is None else (*result[:index], gradient, *result[index + 1 :])

    return rounding


def rounds_float16(rounding: Rounding) -> Callable[[F], F]:
    """A decorator. `rounding` applies to a call outside any trace, and directly under `jit`."""

    def decorate(f: F) -> F:
        @functools.wraps(f)
        def rounded(*args: Any, **kwargs: Any) -> Any:
            result = f(*args, **kwargs)
            if not has_devices() or CURRENT.tape is not None:
                return result
            return rounding(result, args, kwargs)

        return rounded_under_jit(cast(F, rounded), rounding)

    return decorate


def rounded_under_jit(f: F, rounding: Rounding) -> F:
    _roundings[f] = rounding
    return f


def rounding_of(f: Any) -> Rounding | None:
    return _roundings.get(f) if type(f) is FunctionType else None
