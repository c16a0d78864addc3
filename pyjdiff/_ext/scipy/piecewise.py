"""The compiled parts of `PPoly` and `BPoly`, and so of cubic, PCHIP and Akima splines."""

import functools
import math
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.kernels import handles, implements_verified, private, verified
from pyjdiff._numpy.arguments import holds
from pyjdiff._numpy.dispatch import store_output
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.searching import insertion_points
from pyjdiff._numpy.shapes import static

_INTEGRATE = private("interpolate._ppoly:integrate")
_FIX_CONTINUITY = private("interpolate._ppoly:fix_continuity")

# `c[k, i, lane]` multiplies a power of `t - x[i]`, the highest first.


def _derivative(c: Array, nu: int) -> Array:
    if nu >= len(c):
        return np.zeros((1, *c.shape[1:]), c.dtype)
    factors = [float(math.perm(power, nu)) for power in range(len(c) - 1, nu - 1, -1)]
    return c[:-nu] * np.reshape(factors, (-1, 1, 1)) if nu else c


def _horner(rows: Any, offset: Array) -> Array:
    total, *others = rows
    for row in others:
        total = total * offset + row
    return total


def _in_powers(c: Array, x: Array, piece: Array, offset: Array, nu: int) -> Array:
    return _horner([getitem(row, piece) for row in _derivative(c, nu)], offset)


def _in_bernstein_basis(c: Array, x: Array, piece: Array, offset: Array, nu: int) -> Array:
    """By de Casteljau's algorithm, whose first `nu` rounds differentiate."""
    rows, width = getitem(c, (slice(None), piece)), getitem(np.diff(x), piece)[:, None]
    for done in range(len(c) - 1):
        slopes = np.diff(rows, axis=0) / width
        rows = slopes * len(slopes) if done < nu else rows[:-1] + offset * slopes
    return rows[0] * (nu < len(c))


def _values(
    polynomial: Function, c: Array, x: Array, points: Array, nu: Any, extrapolate: Any
) -> Array:
    ends, along = (x, points) if holds(x[-1] >= x[0]) else (-x, -points)
    piece = insertion_points(ends[1:-1], along, "right")
    total = polynomial(c, x, piece, (points - getitem(x, piece))[:, None], int(static(nu)))
    has_value = ~np.isnan(points)
    if not static(extrapolate):
        has_value = (along >= ends[0]) & (along <= ends[-1])
    return np.where(has_value[:, None], total, np.nan)


def _define_evaluation(f: Any, polynomial: Function) -> None:
    def handler(c: Any, x: Any, xp: Any, dx: Any, extrapolate: Any, out: Any) -> None:
        def evaluate(*args: Any) -> Any:
            f(*args, result := np.empty(out.shape, out.dtype))
            return result

        rule = functools.partial(_values, polynomial)
        store_output(out, verified(evaluate, rule, c, x, xp, dx, extrapolate))

    handles(f, handler, complex=True)


def _continuous(c: Array, x: Array, order: Any) -> Array:
    """`c`, whose derivatives up to `order` start in each piece where they end in the last."""
    rows, widths = list(c), np.diff(x)[:, None]
    for nu in range(int(static(order)), -1, -1):
        *higher, _ = _derivative(np.stack(rows), nu) / math.factorial(nu)
        rises = _horner(higher, widths) * widths
        rows[-nu - 1] = rows[-nu - 1][0] + np.cumulative_sum(
            rises[:-1], axis=0, include_initial=True
        )
    return np.stack(rows)


def _fix_continuity(c: Any, x: Any, order: Any) -> None:
    def fix_continuity(c: Any, x: Any, order: Any) -> Any:
        _FIX_CONTINUITY(c, x, order)
        return c

    store_output(c, verified(fix_continuity, _continuous, c, x, order))


def _area(c: Array, x: Array, a: Any, b: Any, extrapolate: Any) -> Array:
    raised = c / np.arange(len(c), 0.0, -1)[:, None, None]
    integral = _continuous(np.concatenate([raised, np.zeros((1, *c.shape[1:]))]), x, 0)
    start, stop = _values(_in_powers, integral, x, as_double([a, b]), 0, extrapolate)
    return stop - start


def _integrate(c: Any, x: Any, a: Any, b: Any, extrapolate: Any) -> Array:
    """SciPy gives `out` by name, and so the dispatcher stores the result."""

    def integrate(*args: Any) -> Any:
        _INTEGRATE(*args, out=(result := np.empty(c.shape[2], c.dtype)))
        return result

    return verified(integrate, _area, c, x, a, b, extrapolate)


_define_evaluation(private("interpolate._ppoly:evaluate"), _in_powers)
_define_evaluation(private("interpolate._ppoly:evaluate_bernstein"), _in_bernstein_basis)
handles(_FIX_CONTINUITY, _fix_continuity, complex=True)
handles(_INTEGRATE, _integrate, complex=True)


def _end_slope(h: Array, d: Array) -> Array:
    """That of the parabola through three samples, limited so that the end piece is monotone."""
    slope = d[0] + (d[0] - d[1]) * (h[0] / (h[0] + h[1]))
    share = slope * np.sign(d[0])
    return np.where(share > 3 * abs(d[0]), 3 * d[0], np.where(share > 0, slope, 0))


@implements_verified(private("interpolate:PchipInterpolator._find_derivatives"))
def _monotone_slopes(x: Any, y: Any, xp: Any = None) -> Array:
    """SciPy's own code selects by masks, so that each pattern of turns would take a trace."""
    h = np.diff(x, axis=0)
    d = np.diff(y, axis=0) / h
    if len(d) == 1:
        return np.concatenate([d, d])
    left, right = h[:-1] + 2 * h[1:], 2 * h[:-1] + h[1:]
    is_monotone = np.sign(d[:-1]) * np.sign(d[1:]) > 0
    divisor = np.where(is_monotone, left * d[1:] + right * d[:-1], 1)
    inner = np.where(is_monotone, (left + right) * d[:-1] * (d[1:] / divisor), 0)
    return np.concatenate([_end_slope(h, d)[None], inner, _end_slope(h[::-1], d[::-1])[None]])
