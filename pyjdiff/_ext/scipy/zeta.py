"""The derivatives of the zeta functions, and of the gamma functions of complex numbers."""

import math

import numpy as np
from scipy import special

from pyjdiff._ext.scipy.compiled import derivative, like, partial_of, private
from pyjdiff._ext.scipy.gamma_functions import rising_factorial, rising_product
from pyjdiff._numpy.handlers import Array

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SUMMED = 12


def _hurwitz(s: Array, q: Array) -> Array:
    """The sum of `(q + k) ** -s`: its first terms, and the rest by Euler and Maclaurin."""
    start = q + _SUMMED
    rest, term = start / (s - 1) + 0.5, s / start / 2
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        rest = rest + bernoulli * term
        term = term * (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2)) / start / start
    return sum((q + k) ** -s for k in range(_SUMMED)) + rest * start**-s


def _riemann(s: Array) -> Array:
    size = np.exp(s * math.log(2 * math.pi) + special.gammaln(1 - s)) / math.pi
    return np.where(s < -0.5, size * np.sin(math.pi / 2 * s) * _hurwitz(1 - s, 1), _hurwitz(s, 1))


def _trigamma(z: Array) -> Array:
    # The square of the sine in the reflection would overflow, so it is written with an exponential.
    turn = 2j * math.pi * (z - np.rint(z.real)) * np.where(z.imag < 0, -1, 1)
    reflected = -4 * math.pi**2 * np.exp(turn) / np.expm1(turn) ** 2 - _hurwitz(2, 1 - z)
    return np.where(z.real < 0, reflected, _hurwitz(2, z))


def _rgamma(z: Array) -> Array:
    """Near the poles of gamma, the slope of the reflection formula."""
    pole = np.rint(z.real)
    turn, sign = math.pi * (z - pole), 1 - 2 * (pole % 2)
    near = special.gamma(1 - z) * (np.cos(turn) - special.digamma(1 - z) * np.sin(turn) / math.pi)
    is_near = (pole <= 0) & (abs(turn) < 0.5)
    return np.where(is_near, sign * near, -special.rgamma(z) * special.digamma(z))


_zeta = private("_zeta")
derivative(_zeta, partial_of(_hurwitz, 0), lambda s, q: -s * _zeta(s + 1, q), real=True)
like(private("_riemann_zeta"), _riemann, real=True)
like(special.zetac, _riemann)
derivative(special.poch, partial_of(rising_product, 0), partial_of(rising_factorial, 1))
derivative(special.digamma, _trigamma, only_complex=True)
derivative(special.loggamma, special.digamma, only_complex=True)
derivative(special.gamma, lambda z: special.gamma(z) * special.digamma(z), only_complex=True)
derivative(special.rgamma, _rgamma, only_complex=True)
