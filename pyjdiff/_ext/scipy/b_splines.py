"""B-splines whose knots, coefficients or points may be traced: their values, and fitting them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.sparse import solve_entries
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.searching import insertion_points
from pyjdiff._trace.tracer import peek

#: The indices of the `k + 1` B-splines that are not zero at some points, and their values there.
Basis = tuple[Array, Array]


def basis(t: Array, k: int, points: Array, nu: int = 0) -> Basis:
    """By the recurrence of Cox and de Boor, whose last `nu` rounds differentiate.

    Both arrays have a column for each point. Beyond the base interval, the end pieces go on.
    """
    first = insertion_points(stopped(t[k + 1 : len(t) - k - 1]), stopped(points), "right")
    near = getitem(t, first + np.arange(1, 2 * k + 1)[:, None])
    values: Array = np.full((1, len(points)), float(nu <= k))
    for degree in range(1, k + 1):
        low, high = near[k - degree : k], near[k : k + degree]
        is_empty = stopped(high) == stopped(low)
        shares = np.where(is_empty, 0, values / np.where(is_empty, 1, high - low))
        down, up = (-degree, degree) if degree > k - nu else (high - points, points - low)
        values = np.pad(down * shares, ((0, 1), (0, 0))) + np.pad(up * shares, ((1, 0), (0, 0)))
    return first + np.arange(k + 1)[:, None], values


def combined(c: Array, bases: Sequence[Basis]) -> Array:
    """A row for each point, of the spline that has one of the `bases` for each leading axis."""
    count = len(bases)
    spread = [tuple(range(1, count - axis)) for axis in range(count)]
    total = getitem(c, tuple(np.expand_dims(b[0], new) for b, new in zip(bases, spread)))
    for (_, values), new in zip(bases, spread):
        values = np.expand_dims(values, new)
        total = np.sum(total * values.reshape(values.shape + (1,) * (c.ndim - count)), 0)
    return total


def is_within(t: Array, k: int, points: Array) -> Array:
    return (points >= t[k]) & (points <= t[len(t) - k - 1])


def clamped(t: Array, k: int, points: Array) -> Array:
    """A point at an end of the base interval keeps the slope on the inside."""
    low, high = t[k], t[len(t) - k - 1]
    return np.where(points < low, low, np.where(points > high, high, points))


def with_ends(inner: Array, k: int, start: Any, stop: Any) -> Array:
    ones = np.ones(k + 1)
    return np.concatenate([as_double(start) * ones, inner, as_double(stop) * ones])


def knots_for(x: Array, k: int, start: Any = None, stop: Any = None) -> Array:
    """Those of the not-a-knot interpolant at the sites `x`, which FITPACK takes too."""
    candidates, spare = (x, k // 2 + 1) if k % 2 else ((x[1:] + x[:-1]) / 2, k // 2)
    start, stop = x[0] if start is None else start, x[-1] if stop is None else stop
    return with_ends(candidates[spare : len(candidates) - spare], k, start, stop)


def _fixed(indices: Array) -> Any:
    """The places of a matrix's entries are constants, and other places take another trace."""
    places = np.array(peek(indices))
    require(indices == places, "sites that lie between other knots")
    return places


def solved(equations: Sequence[Basis], values: Array) -> Array:
    """The coefficients for which each point of the `equations` gives its row of `values`."""
    starts = np.cumsum([0, *(indices.shape[1] for indices, _ in equations)])
    columns = [_fixed(indices) for indices, _ in equations]
    rows = [np.indices(part.shape)[1] + start for part, start in zip(columns, starts)]
    entries = [entries for _, entries in equations]
    flat = [
        np.concatenate([np.ravel(part) for part in parts]) for parts in (entries, rows, columns)
    ]
    lanes = values.reshape(len(values), math.prod(values.shape[1:]))
    return solve_entries(flat[0], flat[1], flat[2], lanes).reshape(values.shape)


def interpolated(sites: Sequence[Array], knots: Sequence[Array], degrees: Any, z: Array) -> Array:
    """The coefficients of the spline through the grid of values `z`, one axis after another."""
    for axis, (x, t, k) in enumerate(zip(sites, knots, degrees)):
        z = np.moveaxis(solved([basis(t, k, x)], np.moveaxis(z, axis, 0)), 0, axis)
    return z


def design_matrix(t: Array, k: int, points: Array, nu: int = 0) -> Array:
    indices, values = basis(t, k, points, nu)
    return np.sum(
        np.where(indices[..., None] == np.arange(len(t) - k - 1), values[..., None], 0), 0
    )


def fitted(t: Array, k: int, x: Array, y: Array, weights: Any) -> tuple[Array, Array]:
    """The coefficients of least squares, and the sum of those squares."""
    require(np.diff(t) >= 0, "knots that decrease")
    require(is_within(t, k, x), "sites outside the knots")
    weights = 1.0 if weights is None else as_double(weights)[:, None]
    a, b = weights * design_matrix(t, k, x), weights * y.reshape(len(y), -1)
    c = np.linalg.lstsq(a, b)[0]
    return c.reshape(-1, *y.shape[1:]), np.sum((a @ c - b) ** 2)


def integrals(t: Array, k: int, a: Any, b: Any) -> Array:
    """Of each B-spline, over the part of the base interval from `a` to `b`."""
    longer = np.concatenate([t[:1], t, t[-1:]])
    start, stop = design_matrix(longer, k + 1, clamped(t, k, as_double([a, b])))
    return np.cumsum((stop - start)[:0:-1])[::-1] * (t[k + 1 :] - t[: -k - 1]) / (k + 1)
