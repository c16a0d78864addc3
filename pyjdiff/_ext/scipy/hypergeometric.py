"""The derivatives of hypergeometric functions and orthogonal polynomials, in their argument."""

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import eval_chebyt, eval_chebyu, eval_gegenbauer, eval_genlaguerre, eval_jacobi

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.compiled import derivative, like, partial_of
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding


def _unless_zero(factor: Array, slope: Array) -> Array:
    """A polynomial's last derivative is zero, where its formula may be undefined."""
    return np.where(factor == 0, 0, slope)


def _hyp1f1(a: Array, b: Array, x: Array) -> Array:
    return _unless_zero(a, a / b * np.where(a == -1, 1, special.hyp1f1(a + 1, b + 1, x)))


def _hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    return _unless_zero(a * b, a * b / c * special.hyp2f1(a + 1, b + 1, c + 1, x))


def _check_hyp2f1(a: Array, b: Array, c: Array, x: Array) -> None:
    """At these, SciPy sums the series in one of two ways."""
    is_pole = (c <= 0) & (c == np.floor(c))
    require(~(is_pole & ((a == c) | (b == c))), "a c that is 0, -1, -2, ... and equals a or b")


def _hyperu(a: Array, b: Array, x: Array) -> Array:
    return _unless_zero(a, -a * special.hyperu(a + 1, b + 1, x))


derivative(special.hyp0f1, "parameter", lambda b, x: special.hyp0f1(b + 1, x) / b)
derivative(special.hyp1f1, "parameter a", "parameter b", _hyp1f1)
derivative(
    special.hyp2f1, "parameter a", "parameter b", "parameter c", _hyp2f1, check=_check_hyp2f1
)
derivative(special.hyperu, "parameter a", "parameter b", _hyperu)


# Orthogonal polynomials


def _jacobi(n: Array, a: Array, b: Array, x: Array) -> Array:
    return _unless_zero(n, (n + a + b + 1) / 2 * eval_jacobi(n - 1, a + 1, b + 1, x))


def _gegenbauer(n: Array, a: Array, x: Array) -> Array:
    return _unless_zero(n, 2 * a * eval_gegenbauer(n - 1, a + 1, x))


def _laguerre(n: Array, a: Array, x: Array) -> Array:
    return _unless_zero(n, -eval_genlaguerre(n - 1, a + 1, x))


def _chebyu(n: Array, x: Array) -> Array:
    """It is odd in its degree, about -1."""
    return _unless_zero(n + 1, np.sign(n + 1) * _gegenbauer(abs(n + 1) - 1, 1, x))


def _hermite(f: Function, n: Array, x: Array) -> Array:
    return _unless_zero(n, n * f(np.maximum(n - 1, 0), x))


def _shifted_jacobi(n: Array, p: Array, q: Array, x: Array) -> Array:
    return 2 * _jacobi(n, p - q, q - 1, 2 * x - 1) / special.binom(2 * n + p - 1, n)


def _not_negative(degree: Array) -> Array:
    """Legendre's functions are even in their degree, about -1/2."""
    return np.where(degree < 0, -degree - 1, degree)


derivative(eval_jacobi, "degree", "alpha", "beta", _jacobi)
derivative(eval_gegenbauer, "degree", "alpha", _gegenbauer)
derivative(eval_genlaguerre, "degree", "alpha", _laguerre)
derivative(eval_chebyt, "degree", lambda n, x: _unless_zero(n, n * eval_chebyu(n - 1, x)))
derivative(eval_chebyu, "degree", _chebyu)
derivative(special.eval_laguerre, "degree", lambda n, x: _laguerre(n, 0, x))
derivative(special.eval_legendre, "degree", lambda n, x: _gegenbauer(_not_negative(n), 0.5, x))
derivative(special.eval_hermite, "degree", lambda n, x: 2 * _hermite(special.eval_hermite, n, x))
derivative(
    special.eval_hermitenorm, "degree", lambda n, x: _hermite(special.eval_hermitenorm, n, x)
)
derivative(special.eval_sh_jacobi, "degree", "p", "q", _shifted_jacobi)
like(special.eval_chebyc, lambda n, x: 2 * eval_chebyt(n, x / 2))
like(special.eval_chebys, lambda n, x: eval_chebyu(n, x / 2))
like(special.eval_sh_chebyt, lambda n, x: eval_chebyt(n, 2 * x - 1))
like(special.eval_sh_chebyu, lambda n, x: eval_chebyu(n, 2 * x - 1))
like(special.eval_sh_legendre, lambda n, x: special.eval_legendre(n, 2 * x - 1))


# Associated Legendre functions: a power of the sine, times a function that is smooth at the poles


def _ferrers(m: Array, v: Array, x: Array) -> Array:
    k, v = abs(m), _not_negative(v)
    # SciPy has a recurrence for a degree that is an integer, and else a less accurate series.
    whole = eval_gegenbauer((v - k).astype(np.long), k + 0.5, x)
    smooth = np.where(v == np.floor(v), whole, eval_gegenbauer(v - k, k + 0.5, x))
    scale = np.where(m < 0, 1 / special.poch(v - k + 1, 2 * k), 1 - 2 * (k % 2))
    return scale * 2**k * special.poch(0.5, k) * ((1 - x) * (1 + x)) ** (k / 2) * smooth


derivative(special.lpmv, "order", "degree", partial_of(_ferrers, 2))


def _legendre_p(n: Any, z: Any) -> Array:
    require(as_array(n) >= 0, "a negative degree")
    return special.eval_legendre(n, as_double(z))


def _sph_legendre_p(n: Any, m: Any, theta: Any) -> Array:
    n, m, theta = as_array(n), as_array(m), as_double(theta)
    if n.dtype.kind not in "iu" or m.dtype.kind not in "iu":
        raise NoRule("a degree or an order that is no integer")
    n, k = n.astype(np.long), abs(m.astype(np.long))
    ratio = special.gammaln(as_double(n - k + 1)) - special.gammaln(as_double(n + k + 1))
    scale = np.exp(ratio / 2 + special.gammaln(k + 0.5) + k * math.log(2))
    scale = (
        scale * np.sqrt(n + 0.5) / (math.sqrt(2) * math.pi) * np.where(m > 0, 1 - 2 * (k % 2), 1)
    )
    sine = np.sin(theta)
    sine = np.where(sine < 0, -sine, sine)  # `abs` would lose the slope at the pole
    value = scale * sine**k * eval_gegenbauer(n - k, k + 0.5, np.cos(theta))
    return np.where(k > n, 0, value)


if hasattr(special, "sph_harm_y"):  # from SciPy 1.15 on
    # Their first axis is that of the derivatives, of which only the value is asked for.
    implements_rounding(special.legendre_p, complex=True)(lambda n, z: _legendre_p(n, z)[None])
    implements_rounding(special.sph_legendre_p)(
        lambda n, m, theta: _sph_legendre_p(n, m, theta)[None]
    )

    @implements_rounding(special.sph_harm_y, complex=True)
    def _sph_harm_y(n: Any, m: Any, theta: Any, phi: Any) -> Array:
        return _sph_legendre_p(n, m, theta) * np.exp(1j * (as_array(m) * as_double(phi)))
