"""Compiled parts of NumPy, in Python: so that a subclass sees the ufuncs that a method calls."""

from typing import Any

import numpy as np
from numpy._core import _methods, _multiarray_umath  # type: ignore[attr-defined]

from pyjdiff._numpy.handlers import Array, Function, implements


def _accumulating(ufunc: np.ufunc) -> Function:
    def method(self: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
        array = np.ndarray.ravel(self) if axis is None or not self.ndim else self
        return ufunc.accumulate(array, -1 if axis is None else axis, dtype, out)

    return method


def _trace(
    self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Array:
    total = np.add.reduce(np.ndarray.diagonal(self, offset, axis1, axis2), -1, dtype, out)
    is_scalar = out is None and isinstance(total, np.ndarray) and not total.ndim
    return np.asarray(total)[()] if is_scalar else total


def _round(self: Any, decimals: int = 0, out: Any = None) -> Array:
    if self.dtype.kind in "iu" and decimals >= 0:
        return np.positive(self, out=out)
    if not decimals:
        return np.rint(self, out=out)
    up, down = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    scale = 10.0 ** abs(decimals)
    return down(np.rint(up(self, scale)), scale, out=out)


def _conjugate(self: Any) -> Array:
    return np.conjugate(self) if self.dtype.kind == "c" else self


PYTHON_FORMS: dict[str, Function] = {
    **{
        name: getattr(_methods, f"_{name}") for name in "sum prod any all mean var std clip".split()
    },
    "max": vars(_methods)["_amax"],
    "min": vars(_methods)["_amin"],
    "cumsum": _accumulating(np.add),
    "cumprod": _accumulating(np.multiply),
    "trace": _trace,
    "round": _round,
    "conj": _conjugate,
    "conjugate": _conjugate,
}

# The compiled functions in which NumPy's Python code ends, each by the public one.
_COMPILED = vars(_multiarray_umath)
implements(_COMPILED["clip"])(lambda a, low, high: np.clip(a, low, high))
implements(_COMPILED["c_einsum"], direct=True, complex=True)(
    lambda *args, **options: np.einsum(*args, **options)
)
implements(_COMPILED["interp"], direct=True)(lambda *args: np.interp(*args))
if "_unique_hash" in _COMPILED:  # its caller then sorts
    implements(_COMPILED["_unique_hash"], direct=True, complex=True)(
        lambda *_, **__: NotImplemented
    )
