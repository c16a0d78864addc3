"""`scipy.interpolate`: what its classes need in order to be traced, and by import the rest."""

from typing import Any

import numpy as np
from scipy import interpolate

from pyjdiff._base.libraries import HOOKED_FOR_ANY_TRACER
from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy import b_splines, fitpack, piecewise, scattered  # noqa: F401
from pyjdiff._ext.scipy.arrays import as_double, constant, with_value
from pyjdiff._ext.scipy.b_splines import Basis, basis, combined, is_within, knots_for
from pyjdiff._ext.scipy.kernels import handles, implements_verified, private, verified
from pyjdiff._ext.scipy.matrix_roots import computed_by
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements, implements_complex
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.searching import insertion_points
from pyjdiff._numpy.shapes import static
from pyjdiff._trace.tape import refuse

#: The order of the derivative that is zero at an end.
_NAMED_ENDS = {"clamped": 1, "natural": 2}

_CLASSES = """
    BSpline NdBSpline PPoly RectBivariateSpline RegularGridInterpolator UnivariateSpline interp1d
"""
HOOKED_FOR_ANY_TRACER.update(filter(None, map(vars(interpolate).get, _CLASSES.split())))

# B-splines on one axis


_EVALUATE_SPLINE = private("interpolate._dierckx:evaluate_spline")


def _check_sizes(knots: int, coefficients: int, k: int) -> None:
    """SciPy does not check every spline that it makes, and would read past the end of an array."""
    if knots < 2 * k + 2 or coefficients < knots - k - 1:
        refuse(
            f"A B-spline of degree {k} has too few knots ({knots}) or coefficients "
            f"({coefficients}), so its values are undefined.",
            f"Give it {max(k + 1, knots - k - 1)} samples or coefficients, or lower its degree.",
        )


def _evaluate_spline(t: Any, c: Any, k: Any, *rest: Any) -> Array:
    _check_sizes(len(t), len(c), int(static(k)))
    return verified(_EVALUATE_SPLINE, _spline_values, t, c, k, *rest)


handles(_EVALUATE_SPLINE, _evaluate_spline)


def _spline_values(t: Any, c: Any, k: Any, x: Any, nu: Any, extrapolate: Any) -> Array:
    k, nu = map(int, static((k, nu)))
    has_value = ~np.isnan(x) if static(extrapolate) else is_within(t, k, x)
    return np.where(has_value[:, None], combined(c, [basis(t, k, x, nu)]), np.nan)


def _like(real: Any, rule: Function) -> Any:
    """SciPy's `real` spline, with the knots and coefficients that `rule` traces."""
    t, c = verified(lambda: (real.t, real.c), rule)
    return intercept(type(real).construct_fast)(t, c, real.k, real.extrapolate, real.axis)


def _samples(x: Any, y: Any, axis: int, check_finite: Any) -> tuple[Array, Array]:
    if (x := as_double(x)).size < 2:
        raise NoRule("a single sample")
    y = np.moveaxis(as_double(y), axis, 0)
    if check_finite:
        guard_finite((x, y))
    return x, y


def _conditions(end: Any, lanes: tuple[int, ...]) -> list[tuple[int, Array]]:
    """The order and the value of each derivative that is given at one end."""
    given = [(_NAMED_ENDS[end], np.zeros(lanes))] if isinstance(end, str) else end or []
    return [(int(static(nu)), as_double(value).reshape(1, *lanes)) for nu, value in given]


def _periodic(t: Array, k: int, x: Array, y: Array) -> Array:
    """The last `k` coefficients repeat the first."""
    require(np.isclose(y[0], y[-1], atol=1e-15), "ends that differ")
    repeats = np.add.outer([0, len(x) - 1], np.arange(k)), np.outer([1.0, -1.0], np.ones(k))
    values = np.concatenate([y[:-1], np.zeros((k, *y.shape[1:]))])
    return b_splines.solved([basis(t, k, x[:-1]), repeats], values)


def _interpolant(*args: Any, **kwargs: Any) -> Any:
    """SciPy's own, on plain values."""
    real = run_plain(interpolate.make_interp_spline, *peek_all(args), **peek_all(kwargs))
    _check_sizes(len(real.t), len(real.c), real.k)
    return real


@implements_complex(interpolate.make_interp_spline)
def _complex_interpolant(*args: Any, **kwargs: Any) -> Any:
    _interpolant(*args, **kwargs)
    raise NoRule("complex numbers")


@implements(interpolate.make_interp_spline, direct=True)
def _make_interp_spline(
    x: Any,
    y: Any,
    k: Any = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: Any = 0,
    check_finite: Any = True,
) -> Any:
    real = _interpolant(x, y, static(k), t, bc_type, static(axis), static(check_finite))
    (x, y), k = _samples(x, y, real.axis, check_finite), real.k
    require(np.diff(x) > 0, "sites that do not increase")

    def fit() -> tuple[Array, Array]:
        if k < 2 and t is None:
            return np.concatenate([x[:k], x, x[-1:]]), y.copy()
        if isinstance(bc_type, str) and bc_type == "periodic":
            return real.t, _periodic(real.t, k, constant(x, "x of a periodic spline"), y)
        ends = (bc_type,) * 2 if bc_type is None or isinstance(bc_type, str) else bc_type
        ends = [None if isinstance(end, str) and end == "not-a-knot" else end for end in ends]
        left, right = (_conditions(end, y.shape[1:]) for end in ends)
        if t is not None:
            knots = as_double(t).copy()
            require(np.diff(knots) >= 0, "knots that decrease")
            require(is_within(knots, k, x), "sites outside the knots")
        else:
            knots = (
                b_splines.with_ends(x[1:-1], k, x[0], x[-1]) if left or right else knots_for(x, k)
            )
        rows: list[tuple[Basis, Array]] = [(basis(knots, k, x[:1], nu), v) for nu, v in left]
        rows += [(basis(knots, k, x), y), *((basis(knots, k, x[-1:], nu), v) for nu, v in right)]
        equations, values = zip(*rows)
        return knots, b_splines.solved(equations, np.concatenate(values))

    return _like(real, fit)


@implements(interpolate.make_lsq_spline, direct=True)
def _make_lsq_spline(
    x: Any,
    y: Any,
    t: Any,
    k: Any = 3,
    w: Any = None,
    axis: Any = 0,
    check_finite: Any = True,
    **method: Any,
) -> Any:
    arguments = peek_all((x, y, t, static(k), w, static(axis), static(check_finite)))
    real = run_plain(interpolate.make_lsq_spline, *arguments, **method)
    (x, y), t = _samples(x, y, real.axis, check_finite), as_double(t).copy()
    require(np.diff(x) >= 0, "sites that decrease")
    return _like(real, lambda: (t, b_splines.fitted(t, real.k, x, y, w)[0]))


# Grids


@implements_verified(private("interpolate._dierckx:evaluate_ndbspline"))
def _evaluate_on_axes(
    xi: Any, t: Any, len_t: Any, k: Any, nu: Any, extrapolate: Any, c: Any, lanes: Any, *_: Any
) -> Array:
    lengths, degrees, orders = (static(x).tolist() for x in (len_t, k, nu))
    axes = [(t[i, :n], degrees[i], xi[:, i]) for i, n in enumerate(lengths)]
    c = c.reshape(*(len(knots) - degree - 1 for knots, degree, _ in axes), static(lanes))
    values = combined(c, [basis(*axis, order) for axis, order in zip(axes, orders)])
    tests = [~np.isnan(axis[2]) if static(extrapolate) else is_within(*axis) for axis in axes]
    return np.where(np.all(np.stack(tests), 0)[:, None], values, np.nan)


_MAKE_NDBSPL = private("interpolate._ndbspline:make_ndbspl")


def _iterated(values: Any, k: Any, solver: Any, options: Any, **sites: Any) -> Any:
    return _MAKE_NDBSPL(tuple(sites.values()), values, k, solver=solver, **dict(options)).c


def _spline_on_grid(points: Any, values: Any, k: Any, *, solver: Any, **options: Any) -> Any:
    """SciPy's iterative solver stops early. The values are its own, the derivatives exact."""
    sites, values, k = list(map(as_double, points)), as_double(values), int(static(k))
    arrays = {"values": values, **{f"x{i}": x for i, x in enumerate(sites)}}
    if not all(type(x) in (int, float) for x in options.values()):
        raise NoRule("solver_args that are not numbers")
    found = computed_by(_iterated, arrays, k=k, solver=solver, options=tuple(options.items()))
    knots = [knots_for(x, k) for x in sites]
    c = b_splines.interpolated(sites, knots, [k] * len(sites), values)
    return intercept(interpolate.NdBSpline)(tuple(knots), with_value(c, found), k)


handles(_MAKE_NDBSPL, _spline_on_grid)


@implements_verified(private("interpolate._rgi:find_indices"))
def _cells(grid: Any, xi: Any) -> tuple[Array, Array]:
    """For each axis, the cell of each point and its share of the way across that."""
    cells, shares = [], []
    for knots, points in zip(grid, xi):
        if len(knots) == 1:
            cells.append(np.full(len(points), -1))
            shares.append(np.where(np.isnan(points), np.nan, 0.0))
            continue
        low = insertion_points(stopped(knots[1:-1]), stopped(points), "right")
        start, stop = getitem(knots, low), getitem(knots, low + 1)
        cells.append(np.where(np.isnan(points), -1, low))
        shares.append((points - start) / (stop - start))
    return np.stack(cells), np.stack(shares)


_BILINEAR = private("interpolate._rgi:evaluate_linear_2d")


def _bilinear(values: Any, indices: Any, shares: Any, grid: Any, out: Any) -> Array:
    def evaluate_linear_2d(*args: Any) -> Any:
        return _BILINEAR(*args, np.empty(out.shape, out.dtype))

    def rule(values: Array, indices: Array, shares: Array, _: Any) -> Array:
        bases = [
            (np.stack([cell, cell + 1]), np.stack([1 - share, share]))
            for cell, share in zip(indices, shares)
        ]
        return combined(values, bases)

    return verified(evaluate_linear_2d, rule, values, indices, shares, grid)


handles(_BILINEAR, _bilinear, complex=True)
