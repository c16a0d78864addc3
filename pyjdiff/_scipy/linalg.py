"""`scipy.linalg`: linear systems and Cholesky factors of single real matrices."""

from typing import Any

import numpy as np
from scipy import linalg

from pyjdiff._numpy.dispatch import Array, NoRule, guard_finite, implements
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.linalg import solve_matrices
from pyjdiff._numpy.shapes import static
from pyjdiff._primitives import GENERAL, LOWER, UPPER


def _matrix(a: Any, check_finite: Any) -> Array:
    """SciPy raises for NaN and infinity, even where it does not read them."""
    a = as_float(a)
    if a.ndim > 2:
        raise NoRule("a stack of matrices")
    if check_finite:
        guard_finite(a)
    return a


def _solved(a: Array, b: Array, structure: int) -> Array:
    x = solve_matrices(a, b[:, None] if b.ndim == 1 else b, structure)
    guard_finite(x)  # a singular matrix raises
    return x[:, 0] if b.ndim == 1 else x


@implements(linalg.solve)
def _solve(a: Any, b: Any, *, check_finite: Any = True, assume_a: Any = "general") -> Array:
    a, b = _matrix(a, check_finite), _matrix(b, check_finite)
    if assume_a in ("pos", "positive definite"):
        return _cho_solve((_cholesky(a), False), b)
    if assume_a not in ("gen", "general") or a.ndim < 2 or b.shape[:1] != a.shape[:1]:
        raise NoRule(f"assume_a={assume_a!r}, or these shapes,")
    return _solved(a, b, GENERAL)


@implements(linalg.solve_triangular)
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    *,
    check_finite: Any = True,
) -> Array:
    a, b = _matrix(a, check_finite), _matrix(b, check_finite)
    if unit_diagonal:
        a = np.where(np.eye(len(a), dtype=bool), 1, a)
    if static(trans) not in (0, "N"):
        a, lower = a.T, not lower
    return _solved(a, b, LOWER if lower else UPPER)


@implements(linalg.cholesky)
def _cholesky(a: Any, lower: Any = False, *, check_finite: Any = True) -> Array:
    return np.linalg.cholesky(np.atleast_2d(_matrix(a, check_finite)), upper=not lower)


@implements(linalg.cho_solve)
def _cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Array:
    factor, b = _matrix(c_and_lower[0], check_finite), _matrix(b, check_finite)
    factor = factor if c_and_lower[1] else factor.T
    return _solved(factor.T, _solved(factor, b, LOWER), UPPER)


@implements(linalg.cho_factor)
def _cho_factor(a: Any, lower: Any = False, *, check_finite: Any = True) -> tuple[Array, Any]:
    a = np.atleast_2d(as_float(a))
    factor = _cholesky(a, lower, check_finite=check_finite)
    # Older SciPy leaves the other triangle as it was, and newer clears it.
    if linalg.cho_factor(np.array([[2.0, 1.0], [1.0, 2.0]]))[0][1, 0]:
        factor = factor + (np.triu(a, 1) if lower else np.tril(a, -1))
    return factor, None


@implements(linalg.inv)
def _inv(a: Any, *, check_finite: Any = True) -> Array:
    return np.linalg.inv(_matrix(a, check_finite))
