"""The methods of ndarray that call ufuncs, in Python, so that a subclass sees those calls."""

from typing import Any

import numpy as np
from numpy._core import _methods, umath  # type: ignore[attr-defined]

from pyjdiff._numpy.handlers import Array, Function, implements


def _accumulating(ufunc: np.ufunc) -> Function:
    def method(self: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
        array = np.ndarray.ravel(self) if axis is None or not self.ndim else self
        return ufunc.accumulate(array, axis or 0, dtype, out)

    return method


def _trace(
    self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Array:
    total = np.add.reduce(np.ndarray.diagonal(self, offset, axis1, axis2), -1, dtype, out)
    is_scalar = out is None and isinstance(total, np.ndarray) and not total.ndim
    return np.asarray(total)[()] if is_scalar else total


def _conjugate(self: Any) -> Array:
    return np.conjugate(self) if self.dtype.kind == "c" else self


PYTHON_FORMS: dict[str, Function] = {
    **{name: getattr(_methods, f"_{name}") for name in "sum prod any all mean var std clip".split()},
    "max": _methods._amax,
    "min": _methods._amin,
    "cumsum": _accumulating(np.add),
    "cumprod": _accumulating(np.multiply),
    "trace": _trace,
    "conj": _conjugate,
    "conjugate": _conjugate,
}

implements(umath.clip)(lambda a, low, high: np.clip(a, low, high))
