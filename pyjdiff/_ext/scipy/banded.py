"""`scipy.linalg`: banded and Toeplitz systems. SciPy solves all but the small ones."""

import functools
from typing import Any

import numpy as np
from scipy import fft, linalg

from pyjdiff._ext.scipy.arrays import LONGEST, rearranged
from pyjdiff._ext.scipy.linear_maps import LinearMap, solution
from pyjdiff._ext.scipy.linear_systems import checked, for_each_matrix, solved
from pyjdiff._ext.scipy.matrix_roots import as_root, computed_by
from pyjdiff._ir.primitives import GENERAL
from pyjdiff._numpy.arguments import promoted
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding
from pyjdiff._numpy.host_calls import may_call_python
from pyjdiff._numpy.linalg import is_replayed
from pyjdiff._numpy.shapes import static

#: Up to this order, a banded system is solved as a dense one.
_LARGEST_DENSE = 512
#: The most numbers that the derivative of a banded Cholesky factor may take.
_MOST_NUMBERS = 2**28


def _is_for_scipy(order: int) -> bool:
    return order > (_LARGEST_DENSE if may_call_python() else LONGEST)


def _delayed(x: Array, lag: int) -> Array:
    """`x` moved down its first axis by `lag`, or up, with zeros coming in."""
    if not lag:
        return x
    zeros = np.zeros((min(abs(lag), len(x)), *x.shape[1:]), x.dtype)
    return np.concatenate([zeros, x[:-lag]] if lag > 0 else [x[-lag:], zeros])


def _band_product(ab: Array, above: int, x: Array) -> Array:
    terms = [_delayed(ab[i][:, None] * x, i - above) for i in range(len(ab))]
    return sum(terms[1:], terms[0])


def _transposed_band(ab: Array, above: int) -> Array:
    return np.stack([_delayed(ab[i], i - above) for i in reversed(range(len(ab)))])


def _lower_band(ab: Array, is_lower: bool) -> Array:
    """A lower triangle from either, with zeros in the corner that is outside the matrix."""
    upper = _transposed_band(ab, 0) if is_lower else ab
    return _transposed_band(upper, len(ab) - 1)


def _by_columns(inverse: LinearMap, product: Function, b: Array, *matrix: Array) -> Array:
    if not b.size:
        raise NoRule("an empty array")
    columns = promoted(b, *matrix)[0].reshape(len(b), -1)
    return solution(inverse, product, columns, matrix).reshape(b.shape)


def _solve_band(transposed: bool, below: int, above: int, b: Any, ab: Any) -> Any:
    if transposed:
        below, above, ab = above, below, _transposed_band(ab, above)
    return linalg.solve_banded((below, above), ab, b, check_finite=False)


@implements_rounding(linalg.solve_banded, complex=True)
def _solve_banded(l_and_u: Any, ab: Any, b: Any, *, check_finite: Any = True) -> Array:
    below, above = map(int, static(tuple(l_and_u)))
    ab, b = checked(ab, check_finite), checked(b, check_finite)
    if _is_for_scipy(ab.shape[-1]):
        inverse = LinearMap(linalg.solve_banded, _solve_band, below, above)

        def solve(ab: Array, b: Array) -> list[Array]:
            return [_by_columns(inverse, functools.partial(_band_product, ab, above), b, ab)]

        return for_each_matrix(solve, (ab, 2), (b, min(b.ndim, 2)))[0]
    columns = np.arange(ab.shape[-1])
    bands = above + columns[:, None] - columns
    entries = ab[..., np.clip(bands, 0, below + above), columns]
    dense = np.where((bands >= 0) & (bands <= below + above), entries, 0)
    return solved(b, (dense, GENERAL))


def _solve_positive_band(_: bool, is_lower: bool, b: Any, ab: Any) -> Any:
    return linalg.solveh_banded(ab, b, lower=is_lower, check_finite=False)


@implements_rounding(linalg.solveh_banded)
def _solveh_banded(ab: Any, b: Any, *, lower: Any = False, check_finite: Any = True) -> Array:
    ab, b, is_lower = checked(ab, check_finite), checked(b, check_finite), bool(static(lower))
    if ab.ndim != 2:
        raise NoRule("a stack")
    width, triangle = len(ab) - 1, _lower_band(ab, is_lower)
    bands = np.concatenate([_transposed_band(triangle, 0)[:-1], triangle])
    if _is_for_scipy(ab.shape[-1]):
        inverse = LinearMap(linalg.solveh_banded, _solve_positive_band, is_lower)
        product = functools.partial(_band_product, bands, width)
        return for_each_matrix(
            lambda b: [_by_columns(inverse, product, b, ab)], (b, min(b.ndim, 2))
        )[0]
    if is_replayed(ab):  # it fails where SciPy raises
        factor = computed_by(linalg.cholesky_banded, {"ab": ab}, lower=is_lower, check_finite=False)
        guard_finite(factor[0, -1])
    return _solve_banded((width, width), bands, b, check_finite=False)


def _solve_with_factor(_: bool, is_lower: bool, b: Any, factor: Any) -> Any:
    return linalg.cho_solve_banded((factor, is_lower), b, check_finite=False)


@implements_rounding(linalg.cho_solve_banded)
def _cho_solve_banded(cb_and_lower: Any, b: Any, *, check_finite: Any = True) -> Array:
    factor, b = checked(cb_and_lower[0], check_finite), checked(b, check_finite)
    if factor.ndim != 2 or b.ndim > 2:
        raise NoRule("a stack")
    is_lower = bool(static(cb_and_lower[1]))

    def product(x: Array) -> Array:
        lower = _lower_band(factor, is_lower)
        return _band_product(lower, 0, _band_product(_transposed_band(lower, 0), len(lower) - 1, x))

    inverse = LinearMap(linalg.cho_solve_banded, _solve_with_factor, is_lower)
    return _by_columns(inverse, product, b, factor)


def _change_of_factor(transposed: bool, change: Any, factor: Any) -> Any:
    """Solves `dL Lᵀ + L dLᵀ = change`. Column after column, that is a banded triangular system."""
    width, count = len(factor) - 1, factor.shape[1]
    system = np.zeros((count, width + 1, width**2 + 1))
    for lag in range(width + 1):
        for i in range(width + 1 - lag):
            system[:, i + lag, lag * width] += factor[lag]
            system[:, lag, lag * width + i] += factor[i + lag]
    bands, form = system.reshape(change.size, -1).T, "T" if transposed else "N"
    result, _ = linalg.lapack.dtbtrs(bands, change.T.reshape(-1, 1), "L", form)
    return result.reshape(count, -1).T


@implements_rounding(linalg.cholesky_banded)
def _cholesky_banded(ab: Any, *, lower: Any = False, check_finite: Any = True) -> Array:
    ab, is_lower = checked(ab, check_finite), bool(static(lower))
    if ab.ndim != 2 or ab.size * len(ab) ** 2 > _MOST_NUMBERS:
        raise NoRule("a stack, or so wide a band (solveh_banded takes any),")
    found = computed_by(linalg.cholesky_banded, {"ab": ab}, lower=is_lower, check_finite=False)
    inverse, wanted = (
        LinearMap(linalg.cholesky_banded, _change_of_factor),
        _lower_band(ab, is_lower),
    )

    def step(start: Array, factor: Array) -> Array:
        terms = [_delayed(_delayed(factor * factor[i], -i).T, i).T for i in range(len(factor))]
        return inverse.of_change(sum(terms, -wanted), start)

    factor = as_root(_lower_band(found, is_lower), [ab], lambda x: functools.partial(step, x))
    # SciPy leaves the corner that is outside the matrix as it was.
    is_inside = _lower_band(np.ones(ab.shape, bool), True)
    if not is_lower:
        factor, is_inside = _transposed_band(factor, 0), _transposed_band(is_inside, 0)
    return np.where(is_inside, factor, ab)


def _levinson(transposed: bool, b: Any, column: Any, row: Any) -> Any:
    edges = (np.r_[column[0], row[1:]], column) if transposed else (column, row)
    return linalg.solve_toeplitz(edges, b, check_finite=False)


@implements_rounding(linalg.solve_toeplitz)
def _solve_toeplitz(c_or_cr: Any, b: Any, check_finite: Any = True) -> Array:
    edges = [checked(x, check_finite) for x in (c_or_cr if type(c_or_cr) is tuple else [c_or_cr])]
    b, column, row = checked(b, check_finite), edges[0], edges[-1]
    if any(x.ndim != 1 for x in edges) or (len(column) > LONGEST and b.ndim > 2):
        raise NoRule("a stack")
    if len(column) <= LONGEST:
        return solved(b, (rearranged(linalg.toeplitz, *edges), GENERAL))

    def product(x: Array) -> Array:
        n, size = len(x), fft.next_fast_len(2 * len(x), real=True)
        diagonals = np.fft.rfft(np.concatenate([row[:0:-1], column]), size)
        return np.fft.irfft(diagonals[:, None] * np.fft.rfft(x, size, 0), size, 0)[
            n - 1 : 2 * n - 1
        ]

    return _by_columns(LinearMap(linalg.solve_toeplitz, _levinson), product, b, column, row)
