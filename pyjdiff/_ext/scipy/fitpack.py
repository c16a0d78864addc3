"""The routines of FITPACK, under `splrep`, `UnivariateSpline`, `RectBivariateSpline` and their kin.

Only fits whose knots are given, or that interpolate, have rules: smoothing searches for its knots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._ext.scipy import b_splines
from pyjdiff._ext.scipy.arrays import as_double, constant
from pyjdiff._ext.scipy.b_splines import basis, clamped, combined, knots_for
from pyjdiff._ext.scipy.kernels import implements_verified, private
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.shapes import static


def _routine(name: str) -> Callable[[Function], Function]:
    """From SciPy 1.18 on it is in C, some of it under a wrapper with the signature of old."""
    places = (f"_dfitpack:{name}", f"_fitpack2:_{name}", f"_fitpack:{name}")
    return implements_verified(
        next(filter(None, (private(f"interpolate.{p}") for p in places)), None)
    )


def _require_interpolation(s: Any) -> None:
    if s is None or constant(s, "s") != 0:
        raise NoRule("a smoothing factor s other than 0")


def _sites(x: Any, k: Any) -> tuple[Array, int]:
    require(np.diff(x := as_double(x)) > 0, "sites that do not increase")
    return x, int(static(k))


def _padded(c: Array, t: Array) -> Array:
    return np.concatenate([c, np.zeros(len(t) - len(c))])


# One axis


@implements_verified(private("interpolate._fitpack_impl:splrep"))
def _splrep(
    x: Any,
    y: Any,
    w: Any = None,
    xb: Any = None,
    xe: Any = None,
    k: Any = 3,
    task: Any = 0,
    s: Any = None,
    t: Any = None,
    full_output: Any = 0,
    per: Any = 0,
    quiet: Any = 1,
) -> tuple[Any, ...]:
    if static(task) == 1 or static(full_output) or static(per):
        raise NoRule("task=1, full_output= or per=")
    (x, k), y = _sites(x, k), as_double(y)
    if t is None:
        _require_interpolation(0 if s is None and w is None else s)
        t = knots_for(x, k, xb, xe)
        c = b_splines.interpolated([x], [t], [k], y)
    else:
        t = b_splines.with_ends(
            as_double(t), k, x[0] if xb is None else xb, x[-1] if xe is None else xe
        )
        c, _ = b_splines.fitted(t, k, x, y, w)
    return t, _padded(c, t), None


@implements_verified(private("interpolate._fitpack_impl:splprep"))
def _splprep(
    x: Any,
    w: Any = None,
    u: Any = None,
    ub: Any = None,
    ue: Any = None,
    k: Any = 3,
    task: Any = 0,
    s: Any = None,
    t: Any = None,
    full_output: Any = 0,
    nest: Any = None,
    per: Any = 0,
    quiet: Any = 1,
) -> tuple[Any, ...]:
    if any(static((task, full_output, per))):
        raise NoRule("task=, full_output= or per=")
    _require_interpolation(s)
    points = as_double(x).T
    if u is None:  # the share of the way along the chords
        lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
        u, ub, ue = np.cumulative_sum(lengths, include_initial=True), None, None
        u = u / u[-1]
    u, k = _sites(u, k)
    t = knots_for(u, k, ub, ue)
    return [t, list(b_splines.interpolated([u], [t], [k], points).T), None], u


def _state(x: Array, y: Array, w: Any, t: Array, c: Array, squares: Any) -> tuple[Any, ...]:
    """What a `UnivariateSpline` keeps of its fit."""
    w = None if w is None else as_double(w)
    return x, y, w, t[0], t[-1], None, None, None, t, _padded(c, t), squares, None, None, None


@_routine("fpcurf0")
def _interpolate(
    x: Any, y: Any, k: Any, w: Any = None, xb: Any = None, xe: Any = None, s: Any = None
) -> tuple[Any, ...]:
    _require_interpolation(s)
    (x, k), y = _sites(x, k), as_double(y)
    t = knots_for(x, k, xb, xe)
    return _state(x, y, w, t, b_splines.interpolated([x], [t], [k], y), None)


@_routine("fpcurfm1")
def _fit(
    x: Any, y: Any, k: Any, t: Any, w: Any = None, xb: Any = None, xe: Any = None
) -> tuple[Any, ...]:
    (x, k), y, t = _sites(x, k), as_double(y), as_double(t)
    return _state(x, y, w, t, *b_splines.fitted(t, k, x, y, w))


@implements_verified(private("interpolate._fitpack2:_curfit"))
def _interpolate_or_fit(
    x: Any, y: Any, k: Any, *, iopt: Any, t: Any = None, s: Any = None, **options: Any
) -> tuple[Any, ...]:
    if static(iopt) == 1:
        raise NoRule("a fit that goes on from another")
    return _fit(x, y, k, t, **options) if iopt else _interpolate(x, y, k, s=s, **options)


_routine("fpchec")(lambda x, t, k: None)  # it checks the knots, and `fitted` does so on each run


@implements_verified(private("interpolate._fitpack_impl:splev"))
def _splev(x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Any:
    (x, t, c), (k, nu, ext) = map(as_double, (x, *tck[:2])), map(int, static((tck[2], der, ext)))
    if c.ndim > 1:  # a parametric curve
        return [_splev(x, (t, row, k), nu, ext) for row in c]
    points = np.ravel(x)
    is_outside = (points < t[k]) | (points > t[len(t) - k - 1])
    if ext == 2:
        require(~is_outside, "a point outside the knots")
    # FITPACK holds the value beyond the ends, but extrapolates a derivative.
    y = combined(c, [basis(t, k, clamped(t, k, points) if ext == 3 and not nu else points, nu)])
    return (np.where(is_outside, 0, y) if ext == 1 else y).reshape(x.shape)


@implements_verified(private("interpolate._fitpack_impl:splint"))
def _integral(a: Any, b: Any, tck: Any) -> Array:
    t, c, k = as_double(tck[0]), as_double(tck[1]), int(static(tck[2]))
    if c.ndim != 1:
        raise NoRule("a parametric curve")
    areas = b_splines.integrals(t, k, a, b)
    return areas @ c[: len(areas)]


# Two axes


@_routine("regrid_smth")
def _interpolate_grid(
    x: Any, y: Any, z: Any, xb: Any, xe: Any, yb: Any, ye: Any, kx: Any, ky: Any, s: Any, *_: Any
) -> tuple[Any, ...]:
    _require_interpolation(s)
    (x, kx), (y, ky) = _sites(x, kx), _sites(y, ky)
    tx, ty = knots_for(x, kx, xb, xe), knots_for(y, ky, yb, ye)
    c = b_splines.interpolated([x, y], [tx, ty], [kx, ky], as_double(z).reshape(len(x), len(y)))
    return None, tx, None, ty, np.ravel(c), None, None


def _surface(tx: Any, ty: Any, c: Any, kx: Any, ky: Any) -> tuple[Array, list[tuple[Array, int]]]:
    axes = [(as_double(t), int(static(k))) for t, k in ((tx, kx), (ty, ky))]
    return as_double(c).reshape([len(t) - k - 1 for t, k in axes]), axes


def _bases(axes: list[tuple[Array, int]], orders: Any, *points: Any) -> list[b_splines.Basis]:
    return [
        basis(t, k, clamped(t, k, np.ravel(as_double(x))), int(nu))
        for (t, k), nu, x in zip(axes, static(orders), points)
    ]


@_routine("parder")
def _on_grid(
    tx: Any, ty: Any, c: Any, kx: Any, ky: Any, dx: Any, dy: Any, x: Any, y: Any
) -> tuple[Any, ...]:
    c, axes = _surface(tx, ty, c, kx, ky)
    along_x, along_y = _bases(axes, (dx, dy), x, y)
    return combined(combined(c, [along_x]).T, [along_y]).T, None


@_routine("pardeu")
def _at_points(
    tx: Any, ty: Any, c: Any, kx: Any, ky: Any, dx: Any, dy: Any, x: Any, y: Any
) -> tuple[Any, ...]:
    c, axes = _surface(tx, ty, c, kx, ky)
    return combined(c, _bases(axes, (dx, dy), x, y)), None


_routine("bispev")(lambda tx, ty, c, kx, ky, x, y: _on_grid(tx, ty, c, kx, ky, 0, 0, x, y))
_routine("bispeu")(lambda tx, ty, c, kx, ky, x, y: _at_points(tx, ty, c, kx, ky, 0, 0, x, y))


@_routine("dblint")
def _volume(
    tx: Any, ty: Any, c: Any, kx: Any, ky: Any, xb: Any, xe: Any, yb: Any, ye: Any
) -> Array:
    c, (first, second) = _surface(tx, ty, c, kx, ky)
    return b_splines.integrals(*first, xb, xe) @ c @ b_splines.integrals(*second, yb, ye)
