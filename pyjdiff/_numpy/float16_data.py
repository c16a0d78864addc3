"""An array of float16, which the IR lacks, as an argument of `jit`. The program takes float32.

Whatever widens it gets traced values. Anything else computes in float16, and so gets the real
array, under a guard.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.containers import map_items
from pyjdiff._numpy.handlers import Args, Array, Function, Options
from pyjdiff._trace.tracer import ARRAY, freeze, kind_of, peek

_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.astype)
_CLASSES = (np.float32, np.float64)
_REARRANGING = frozenset("copy flatten ravel reshape squeeze swapaxes transpose".split())


def is_float16_data(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.dtype == np.float16


def _is_wide(dtype: Any) -> bool:
    return dtype is not None and np.dtype(dtype) in DTYPES and np.dtype(dtype).kind in "fc"


def _replaced(f: Function, value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return map_items(_replaced, f, value)
    return f(value) if type(value) is Float16Data else value


class Float16Data(NDArrayOperatorsMixin):
    __slots__ = ("wide",)

    #: NumPy's functions and the tracers let it go first, as they would a library's class.
    has_own_arithmetic = True
    dtype, itemsize = np.dtype(np.float16), 2

    def __init__(self, wide: Array) -> None:
        self.wide = wide

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if kind_of(self.wide) is ARRAY else np.float16

    def plain(self) -> Any:
        narrow = np.asarray(freeze(self.wide, "Arithmetic in float16"), np.float16)
        narrow.flags.writeable = False
        return narrow if kind_of(self.wide) is ARRAY else narrow[()]

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Array:
        if _is_wide(dtype):
            return self.wide.astype(dtype, *args[:1])
        return self.plain().astype(dtype, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "wide":
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "item", "tolist"):
            return getattr(self.wide, name)
        if name in ("T", "mT"):
            return Float16Data(getattr(self.wide, name))
        if name in _REARRANGING:
            return lambda *args, **kwargs: Float16Data(getattr(self.wide, name)(*args, **kwargs))
        return getattr(self.plain(), name)

    def __getitem__(self, key: Any) -> Any:
        return Float16Data(self.wide[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.wide[key] = np.asarray(_replaced(Float16Data.plain, value), np.float16)

    def __len__(self) -> int:
        return len(self.wide)

    def __iter__(self) -> Any:
        return map(Float16Data, self.wide)

    def __bool__(self) -> bool:
        return bool(self.wide)

    def __int__(self) -> int:
        return int(self.wide)

    def __float__(self) -> float:
        return float(self.wide)

    def __repr__(self) -> str:
        return repr(peek(self.wide).astype(np.float16))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.plain(), dtype)

    def __array_function__(self, f: Function, types: Any, args: Args, kwargs: Options) -> Any:
        args, kwargs = _replaced(Float16Data.plain, (args, kwargs))
        return f(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        is_widened = any(_is_wide(getattr(peek(x), "dtype", None)) for x in args)
        if is_widened and method == "__call__" and not kwargs:
            return ufunc(*_replaced(lambda x: x.wide, args))
        args, kwargs = _replaced(Float16Data.plain, (args, kwargs))
        return getattr(ufunc, method)(*args, **kwargs)


def widened_for(f: Function, args: Args, kwargs: Options) -> Args:
    """The arguments of `f`, with traced values for the first if `f` only widens that."""
    dtype = f if f in _CLASSES else (*args[1:2], kwargs.get("dtype"))[0]
    is_widened = (f in _CLASSES or f in _CONVERTERS) and _is_wide(dtype)
    return (args[0].wide.copy(), *args[1:]) if is_widened else args
