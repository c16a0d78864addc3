"""`scipy.fft`: those of `numpy.fft`, Hermitian ones in more dimensions, cosines and sines."""

from typing import Any

import numpy as np
from scipy import fft

from pyjdiff._ext.scipy.arrays import define_linear
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.fft import implement_module
from pyjdiff._numpy.handlers import Array, implements_rounding
from pyjdiff._numpy.shapes import static

implement_module(fft)


def _define(f: Any, of_axes: Any) -> None:
    define_linear(f)

    @implements_rounding(of_axes)
    def handler(x: Any, type: Any = 2, *, axes: Any = None, norm: Any = None) -> Array:
        x = as_float(x)
        for axis in range(x.ndim) if axes is None else np.atleast_1d(static(axes)).tolist():
            x = dispatch(f, (x, type), {"axis": axis, "norm": norm})
        return x


for _name in ("dct", "idct", "dst", "idst"):
    _define(getattr(fft, _name), getattr(fft, f"{_name}n"))
