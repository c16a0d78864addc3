"""The derivatives of special functions that are integrals of elementary ones."""

import math

import numpy as np
from scipy import special
from scipy.special import dawsn, wofz

from pyjdiff._ext.scipy.compiled import derivative, like, private
from pyjdiff._ext.scipy.series import hypergeometric
from pyjdiff._numpy.elementwise import from_parts, is_complex, power_series, times
from pyjdiff._numpy.handlers import Array

_ROOT_PI, _ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)


# The error function. From `_FAR` on, the equations of its scaled forms cancel, and their asymptotic
# series reach rounding.

_FAR = 8


def _far_dawsn(z: Array) -> Array:
    """The slope of Dawson's function near the real axis."""
    u = (1 / z) ** 2
    return -u / 2 * power_series(hypergeometric([1.5, 1], [], 24), u)


def _side(z: Array) -> Array:
    """Away from the real axis, so many Gaussians are added to that function."""
    return np.where(abs(z.imag) < 1, 0, np.sign(z.imag))


def _wofz(z: Array) -> Array:
    far = 2j / _ROOT_PI * _far_dawsn(z) + times(_side(z) - 1, 2 * z * np.exp(-z * z))
    return np.where(abs(z) < _FAR, 2j / _ROOT_PI - 2 * z * wofz(z), far)


def _dawsn(z: Array) -> Array:
    far = _far_dawsn(z)
    if is_complex(z):
        far = far - times(_side(z), 1j * _ROOT_PI * z * np.exp(-z * z))
    return np.where(abs(z) < _FAR, 1 - 2 * z * dawsn(z), far)


def _voigt(x: Array, sigma: Array, gamma: Array) -> Array:
    """In its wings it is a series in `sigma`, which may be zero."""
    point = from_parts(x, gamma)
    z, area = point / (sigma * _ROOT_TWO), sigma * _ROOT_TWO * _ROOT_PI
    series = power_series(hypergeometric([0.5, 1], [], 24), 2 * (sigma / point) ** 2) / point
    gaussian = np.where(sigma == 0, 0, times(1 - _side(z), np.exp(-z * z).real / area))
    return np.where(
        abs(point) < _FAR * _ROOT_TWO * abs(sigma),
        wofz(z).real / area,
        gaussian - series.imag / math.pi,
    )


def _gaussian(z: Array) -> Array:
    return np.exp(-z * z / 2) / (_ROOT_TWO * _ROOT_PI)


derivative(special.erf, lambda z: 2 / _ROOT_PI * np.exp(-z * z), only_complex=True)
derivative(special.erfc, lambda z: -2 / _ROOT_PI * np.exp(-z * z), only_complex=True)
derivative(special.erfi, lambda z: 2 / _ROOT_PI * np.exp(z * z))
derivative(special.erfcx, lambda z: 1j * _wofz(from_parts(-z.imag, z.real)), only_complex=True)
derivative(special.ndtr, _gaussian, only_complex=True)
derivative(
    special.log_ndtr,
    lambda z: _ROOT_TWO / _ROOT_PI / special.erfcx(-z / _ROOT_TWO),
    only_complex=True,
)
derivative(wofz, _wofz)
derivative(dawsn, _dawsn)
like(special.voigt_profile, _voigt)
derivative(special.fresnel, lambda z: (np.sin(math.pi / 2 * z * z), np.cos(math.pi / 2 * z * z)))
derivative(
    special.owens_t,
    lambda h, a: -_gaussian(h) * special.erf(times(a, h) / _ROOT_TWO) / 2,
    lambda h, a: np.exp(-(h * h + times(a, h) ** 2) / 2) / (2 * math.pi * (1 + a * a)),
)


# Exponential and trigonometric integrals


def _over_x(f: np.ufunc, x: Array) -> Array:
    """`f(x) / x`, for `sin` or `sinh`."""
    square = x * x / (-4 if f is np.sin else 4)
    return np.where(abs(x) < 1, power_series(hypergeometric([], [1.5], 12), square), f(x) / x)


def _expn(n: Array, x: Array) -> Array:
    n = n.astype(np.long)
    return -np.where(n == 0, np.exp(-x) * (1 + x) / x / x, special.expn(np.maximum(n - 1, 0), x))


def _scaled_exp1(x: Array) -> Array:
    """The slope of `x * exp(x) * exp1(x)`."""
    far = power_series([(k + 1) * math.factorial(k + 1) for k in range(30)], -1 / x) / x / x
    return np.where(x > 70, far, (1 + 1 / x) * private("_scaled_exp1")(x) - 1)


def _spence(x: Array) -> Array:
    series = power_series([-1 / (k + 1) for k in range(32)], 1 - x)
    return np.where(abs(1 - x) < 0.2, series, np.log(x) / (1 - x))


derivative(special.exp1, lambda x: -np.exp(-x) / x)
derivative(special.expi, lambda x: np.exp(x) / x)
derivative(special.expn, "order", _expn)
derivative(private("_scaled_exp1"), _scaled_exp1)
derivative(special.sici, lambda x: (_over_x(np.sin, x), np.cos(x) / x))
derivative(special.shichi, lambda x: (_over_x(np.sinh, x), np.cosh(x) / x))
derivative(special.spence, _spence)
