"""`scipy.integrate`: the rules for samples."""

from typing import Any

import numpy as np
from scipy import integrate

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, dispatch, implements
from pyjdiff._numpy.shapes import static
from pyjdiff._scipy.linear_maps import define_linear

implements(integrate.trapezoid, complex=True)(
    lambda y, x=None, dx=1.0, axis=-1: dispatch(np.trapezoid, (y, x, dx, axis), {})
)
define_linear(integrate.simpson, "y")


@implements(integrate.cumulative_trapezoid, complex=True)
def _cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None
) -> Array:
    y, axis = as_array(y), static(axis)
    widths = as_array(dx)
    if x is not None:
        x = as_array(x)
        widths = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    elif widths.ndim:
        widths = np.moveaxis(widths[(None,) * (y.ndim - widths.ndim)], axis, -1)
    y = np.moveaxis(y, axis, -1)
    areas = widths * (y[..., 1:] + y[..., :-1]) / 2
    totals = np.cumulative_sum(areas, axis=-1, include_initial=static(initial) is not None)
    return np.moveaxis(totals, -1, axis)
