"""`scipy.interpolate`: a constant piecewise polynomial, evaluated at traced points."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.interpolate import PPoly

from pyjdiff._numpy.dispatch import Array, NoRule, dispatch, implements
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.shapes import static
from pyjdiff._scipy.arrays import as_double


@implements(PPoly.__call__)
def _evaluate(spline: Any, x: Any, nu: Any = 0, extrapolate: Any = None) -> Array:
    x, knots = as_double(x), spline.x
    if knots[-1] < knots[0]:
        raise NoRule("breakpoints that decrease")
    extrapolate = spline.extrapolate if extrapolate is None else static(extrapolate)
    if extrapolate == "periodic":
        x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
    points = np.ravel(x)
    piece = np.searchsorted(knots[1:-1], points, "right")
    coefficients = spline.derivative(static(nu)).c
    outputs = coefficients.shape[2:]
    offset = (points - getitem(knots, piece))[:, None]
    leading, *rows = coefficients.reshape(*coefficients.shape[:2], -1)
    total = np.where(np.isnan(offset), np.nan, getitem(leading, piece))
    for row in rows:
        total = total * offset + getitem(row, piece)
    if not extrapolate:
        total = np.where(((points >= knots[0]) & (points <= knots[-1]))[:, None], total, np.nan)
    places = range(spline.axis, spline.axis + x.ndim)
    return np.moveaxis(total.reshape(x.shape + outputs), range(x.ndim), places)


def _call(spline: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(PPoly.__call__, (spline, *args), kwargs)


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """What the user's code calls in place of the methods of a class of `scipy.interpolate`."""
    return {"__call__": _call} if issubclass(cls, PPoly) and cls.__call__ is PPoly.__call__ else {}
