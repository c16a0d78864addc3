"""Evaluating polynomials, and series in the bases of `np.polynomial`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import Array, NoRule, dispatch, holds_tracer, implements, lift_all
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.shapes import concatenate, reshaped, static

#: For `x` and a degree `k`, the `a` and `b` of `P[k + 1] = a * P[k] - b * P[k - 1]`.
Recurrence = Callable[[Array, int], tuple[Array, float]]


def _array_not_poly1d(p: Any) -> Array:
    if isinstance(p, np.poly1d):  # the result would be one too, and cannot hold traced values
        raise NoRule("a poly1d")
    return as_array(p)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Array:
    x = _array_not_poly1d(x)
    total = np.zeros_like(x)
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total


def _aligned(a1: Any, a2: Any) -> list[Array]:
    pair = np.atleast_1d(_array_not_poly1d(a1), _array_not_poly1d(a2))
    return [concatenate([np.zeros(max(map(len, pair)) - len(p), p.dtype), p]) for p in pair]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polyint)
def _polyint(p: Any, m: int = 1) -> Array:
    p = _array_not_poly1d(p)
    for _ in range(int(m)):
        p = concatenate([p / np.arange(len(p), 0, -1), np.zeros(1)])
    return p


@implements(np.polyder)
def _polyder(p: Any, m: int = 1) -> Array:
    p = _array_not_poly1d(p)
    for _ in range(int(m)):
        p = p[:-1] * np.arange(len(p))[:0:-1]
    return p


def _basis(recurrence: Recurrence, x: Array, count: int) -> Array:
    """The first `count` polynomials at `x`, along a new last axis."""
    columns = [np.ones_like(x)]
    for degree in range(count - 1):
        a, b = recurrence(x, degree)
        columns.append(a * columns[-1] - b * columns[-2] if b and degree else a * columns[-1])
    return np.stack(columns, -1)[..., :count]


def _powers(x: Array, degree: int) -> tuple[Array, float]:
    return x, 0


@implements(np.vander)
def _vander(x: Any, N: Any = None, increasing: Any = False) -> Array:
    x = as_array(x)
    x = x.astype(np.promote_types(x.dtype, np.int64))
    powers = _basis(_powers, x, len(x) if N is None else static(N))
    return powers if increasing else powers[:, ::-1]


def _define_family(evaluate: Any, vander: Any, recurrence: Recurrence) -> None:
    def series(x: Any, c: Any, tensor: Any = True) -> Array:
        x, c = as_float(x), np.atleast_1d(as_float(c))
        c = reshaped(c, c.shape + (1,) * x.ndim) if tensor else c
        total, previous = c[-1] + np.zeros_like(x), 0
        for degree in reversed(range(len(c) - 1)):  # Clenshaw's algorithm
            a, b = recurrence(x, degree)[0], recurrence(0.0, degree + 1)[1]
            term = c[degree] - b * previous if b else c[degree]
            total, previous = term + a * total, total
        return total

    implements(evaluate)(series)
    implements(vander)(lambda x, deg: _basis(recurrence, np.atleast_1d(as_float(x)), int(deg) + 1))


_define_family(polynomial.polyval, polynomial.polyvander, _powers)
_define_family(chebyshev.chebval, chebyshev.chebvander, lambda x, k: (2 * x if k else x, 1))
_define_family(hermite.hermval, hermite.hermvander, lambda x, k: (2 * x, 2 * k))
_define_family(hermite_e.hermeval, hermite_e.hermevander, lambda x, k: (x, k))
_define_family(
    legendre.legval, legendre.legvander, lambda x, k: ((2 * k + 1) / (k + 1) * x, k / (k + 1))
)
_define_family(
    laguerre.lagval, laguerre.lagvander, lambda x, k: ((2 * k + 1 - x) / (k + 1), k / (k + 1))
)

#: The function that evaluates each class of polynomial objects.
EVALUATORS: dict[type, Any] = {
    np.poly1d: np.polyval,
    polynomial.Polynomial: polynomial.polyval,
    chebyshev.Chebyshev: chebyshev.chebval,
    hermite.Hermite: hermite.hermval,
    hermite_e.HermiteE: hermite_e.hermeval,
    legendre.Legendre: legendre.legval,
    laguerre.Laguerre: laguerre.lagval,
}


def call_polynomial(p: Any, x: Any) -> Any:
    """`p(x)`, for an object of one of those classes."""
    if type(p) is np.poly1d:
        return dispatch(np.polyval, (p.coeffs, x), {})
    x, coefficients = lift_all((x, p.coef))
    if not holds_tracer((x, coefficients)):
        return p(x)
    offset, scale = p.mapparms()
    return dispatch(EVALUATORS[type(p)], (offset + scale * as_array(x), coefficients), {})
