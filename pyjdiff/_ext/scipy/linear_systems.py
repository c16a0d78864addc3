"""`scipy.linalg`: linear systems, and the Cholesky and LU factors that solve them."""

from typing import Any

import numpy as np
from scipy import linalg

from pyjdiff._ext.scipy.kernels import handles, implements_verified, private
from pyjdiff._ir.primitives import GENERAL, LOWER, UPPER
from pyjdiff._numpy import results
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float, primitive
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.linalg import adjoint, solve_matrices
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.shapes import static
from pyjdiff._trace.tracer import Tracer


def checked(a: Any, check_finite: Any) -> Array:
    """SciPy raises for NaN and infinity, even where it does not read them."""
    a = as_float(a)
    if check_finite:
        guard_finite(a)
    return a


def _symmetric(a: Array, lower: Any) -> Array:
    """The symmetric matrix that one triangle of `a` stands for."""
    is_read = np.tri(a.shape[-1], dtype=bool)
    return np.where(is_read if lower else is_read.T, a, a.mT)


def hermitian(a: Array, lower: Any) -> Array:
    """The Hermitian matrix that one triangle of `a` stands for."""
    if a.dtype.kind != "c":
        return _symmetric(a, lower)
    triangle = np.tril(a, -1) if lower else np.triu(a, 1)
    return np.where(np.eye(a.shape[-1], dtype=bool), a.real, triangle + adjoint(triangle))


def for_each_matrix(f: Function, *operands: tuple[Array, int]) -> list[Array]:
    """The results of `f` over stacks. Each operand comes with the rank that `f` takes it in."""
    batch = np.broadcast_shapes(*[x.shape[: x.ndim - rank] for x, rank in operands])
    if not batch:
        return list(f(*[x for x, _ in operands]))
    stacks = [np.broadcast_to(x, batch + x.shape[x.ndim - rank :]) for x, rank in operands]
    results = zip(*[f(*[stack[index] for stack in stacks]) for index in np.ndindex(batch)])
    return [np.stack(parts).reshape(batch + np.shape(parts[0])) for parts in results]


def solved(b: Array, *systems: tuple[Array, int]) -> Array:
    """`b`, a vector or matrices, divided by each matrix of its structure in turn."""
    x = b[:, None] if b.ndim == 1 else b
    for a, structure in systems:
        x = solve_matrices(a, x, structure)
    guard_finite(x)  # a singular matrix raises
    return x[..., 0] if b.ndim == 1 else x


def _as_assumed(a: Array, assume_a: Any, lower: Any) -> tuple[Array, int]:
    """The matrix that SciPy takes `a` for, and its structure."""
    if assume_a in ("her", "hermitian"):
        return hermitian(a, lower), GENERAL
    if assume_a in ("sym", "symmetric"):
        return _symmetric(a, lower), GENERAL
    if assume_a in ("diagonal", "tridiagonal"):
        width = int(assume_a == "tridiagonal")
        return np.triu(np.tril(a, width), -width), GENERAL
    if assume_a in ("lower triangular", "upper triangular"):
        return a, LOWER if assume_a == "lower triangular" else UPPER
    if assume_a not in (None, "gen", "general", "banded"):
        raise NoRule(f"assume_a={assume_a!r}")
    return a, GENERAL


@implements_rounding(linalg.solve, complex=True)
def _solve(
    a: Any,
    b: Any,
    lower: Any = False,
    *,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Array:
    a, b = np.atleast_2d(checked(a, check_finite)), np.atleast_1d(checked(b, check_finite))
    if transposed and a.dtype.kind == "c":
        raise NoRule("transposed=True, of a complex matrix,")
    if a.size == 1:
        require(a != 0, "a singular matrix")
        return b / (a[..., 0] if b.ndim == 1 else a)
    if assume_a in ("pos", "positive definite"):
        return _cho_solve((_cholesky(a, lower, check_finite=False), lower), b, check_finite=False)
    a, structure = _as_assumed(a, assume_a, lower)
    return solved(b, (a.mT, -structure) if transposed else (a, structure))


@implements_rounding(linalg.inv, complex=True)
def _inv(a: Any, *, check_finite: Any = True, assume_a: Any = None, lower: Any = False) -> Array:
    a = checked(a, check_finite)
    identity = np.eye(a.shape[-1], dtype=a.dtype)
    return _solve(a, identity, lower, check_finite=False, assume_a=assume_a)


def _unit_diagonal(a: Array) -> Array:
    return np.where(np.eye(a.shape[-1], dtype=bool), 1, a)


@implements_rounding(linalg.solve_triangular, complex=True)
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    *,
    check_finite: Any = True,
) -> Array:
    a, b = checked(a, check_finite), checked(b, check_finite)
    if unit_diagonal:
        a = _unit_diagonal(a)
    if static(trans) not in (0, "N"):
        a, lower = adjoint(a) if static(trans) in (2, "C") else a.mT, not lower
    return solved(b, (a, LOWER if lower else UPPER))


# SciPy's own code gets `np.linalg.solve` through a wrapper that calls NumPy's compiled part.
for _place in ("_lib", "_external"):
    _wrapper = private(f"{_place}.array_api_compat.numpy.linalg:solve")
    handles(_wrapper, lambda x1, x2: dispatch(np.linalg.solve, (x1, x2), {}), complex=True)


# Cholesky


@implements_rounding(linalg.cholesky, complex=True)
def _cholesky(a: Any, lower: Any = False, *, check_finite: Any = True) -> Array:
    return np.linalg.cholesky(np.atleast_2d(checked(a, check_finite)), upper=not lower)


@implements_rounding(linalg.cho_solve, complex=True)
def _cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Array:
    factor, lower = checked(c_and_lower[0], check_finite), np.unique(static(c_and_lower[1]))
    if lower.size != 1:  # the factors of a stack come with one flag each
        raise NoRule("both lower and upper factors")
    require(np.diagonal(factor, 0, -2, -1) != 0, "a singular matrix")
    factor = factor if lower[0] else adjoint(factor)
    return solved(checked(b, check_finite), (factor, LOWER), (adjoint(factor), UPPER))


@implements_rounding(linalg.cho_factor, complex=True)
def _cho_factor(a: Any, lower: Any = False, *, check_finite: Any = True) -> tuple[Array, Any]:
    a = np.atleast_2d(as_float(a))
    factor = _cholesky(a, lower, check_finite=check_finite)
    # Older SciPy leaves the other triangle as it was, and newer clears it.
    if linalg.cho_factor(np.array([[2.0, 1.0], [1.0, 2.0]]))[0][1, 0]:
        factor = factor + (np.triu(a, 1) if lower else np.tril(a, -1))
    return factor, None


# LU


def _swapped(order: Array, first: int, second: Array) -> Array:
    places = np.arange(len(order))
    sources = np.where(places == first, second, np.where(places == second, first, places))
    return getitem(order, sources)


def _eliminate(a: Array) -> tuple[Array, Array, Array]:
    """LAPACK's packed factors and pivots, and the order of the rows.

    Halving the columns keeps n² log n intermediate elements, where one at a time would keep n³.
    """
    if min(a.shape) == 1:
        pivot = np.argmax(abs(a[:, 0]), keepdims=True)
        order = _swapped(np.arange(len(a)), 0, pivot)
        a = getitem(a, order)
        return np.concatenate([a[:1], primitive("chain_divide", a[1:], a[:1])]), pivot, order
    half = min(a.shape) // 2
    left, pivots, order = _eliminate(a[:, :half])
    right = getitem(a[:, half:], order)
    top = solve_matrices(_unit_diagonal(left[:half]), right[:half], LOWER)
    corner, later_pivots, later_order = _eliminate(right[half:] - left[half:] @ top)
    reorder = np.concatenate([np.arange(half), half + later_order])
    packed = np.concatenate([getitem(left, reorder), np.concatenate([top, corner])], 1)
    return packed, np.concatenate([pivots, half + later_pivots]), getitem(order, reorder)


# Direct: where two pivots tie to rounding, SciPy's factors may not go with the one chosen here.
@implements(linalg.lu_factor, direct=True)
def _lu_factor(a: Any, *, check_finite: Any = True) -> tuple[Array, Array]:
    expected = run_plain(linalg.lu_factor, peek_all(a), check_finite=bool(check_finite))
    a = checked(a, check_finite)
    if a.ndim < 2 or not a.size:
        raise NoRule("no matrix")
    with np.errstate(all="ignore"):
        packed, pivots = for_each_matrix(lambda matrix: _eliminate(matrix)[:2], (a, 2))
    factors = packed.astype(expected[0].dtype), pivots.astype(expected[1].dtype)
    return results.checked(linalg.lu_factor, factors, expected)


@implements_verified(linalg.lu)
def _lu(a: Any, permute_l: Any = False, *, check_finite: Any = True, p_indices: Any = False) -> Any:
    a = checked(a, check_finite)
    if a.ndim != 2 or min(a.shape) < 2:
        raise NoRule("a stack, a row or a column")
    (packed, _, order), rank = _eliminate(a), min(a.shape)
    lower = np.tril(packed[:, :rank], -1) + np.eye(len(a), rank, dtype=a.dtype)
    upper, places = np.triu(packed[:rank]), np.argsort(order, stable=True)
    if static(permute_l):
        return getitem(lower, places), upper
    rows = places if static(p_indices) else getitem(np.eye(len(a), dtype=a.dtype), places)
    return rows, lower, upper


def _row_order(pivots: Array) -> Array:
    order = np.arange(len(pivots))
    for row, pivot in enumerate(pivots):
        if type(pivot) is Tracer or pivot != row:
            order = _swapped(order, row, pivot)
    return order


@implements_rounding(linalg.lu_solve)
def _lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0, *, check_finite: Any = True) -> Array:
    packed, pivots, b = as_float(lu_and_piv[0]), as_array(lu_and_piv[1]), checked(b, check_finite)
    if not b.size:
        return None
    require(np.diagonal(packed, 0, -2, -1) != 0, "a singular matrix")

    def solve(packed: Array, pivots: Array, b: Array) -> list[Array]:
        unit, order = _unit_diagonal(packed), _row_order(pivots)
        if static(trans):
            permuted = solved(b, (packed.T, LOWER), (unit.T, UPPER))
            return [getitem(permuted, np.argsort(order, stable=True))]
        return [solved(getitem(b, order), (unit, LOWER), (packed, UPPER))]

    return for_each_matrix(solve, (packed, 2), (pivots, 1), (b, min(b.ndim, 2)))[0]
