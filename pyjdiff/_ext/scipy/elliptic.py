"""The derivatives of the elliptic integrals, and of Jacobi's functions."""

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import ellipe, ellipk, ellipkm1, elliprc, elliprd, elliprf

from pyjdiff._ext.scipy.compiled import derivative, like
from pyjdiff._ext.scipy.series import hypergeometric
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import power_series, times
from pyjdiff._numpy.handlers import Array

#: Within this of a point where a closed form is 0 / 0, a series of so many terms stands in.
_NEAR, _TERMS = 0.2, 32


# Complete


def _k_slope(m: Array, rest: Array, k: Array, e: Array) -> Array:
    """`rest` is `1 - m`, and `k` and `e` are the two integrals."""
    series = math.pi / 8 * power_series(hypergeometric([1.5, 1.5], [2], _TERMS), m)
    return np.where(abs(m) < _NEAR, series, (e / rest - k) / (2 * m))


def _ellipk(m: Array) -> Array:
    return _k_slope(m, 1 - m, ellipk(m), ellipe(m))


def _ellipkm1(p: Array) -> Array:
    # Where `1 - p` rounds to 1, `ellipe` would have an infinite slope.
    return -_k_slope(1 - p, p, ellipkm1(p), np.where(p < 1e-15, 1, ellipe(1 - p)))


def _ellipe(m: Array) -> Array:
    series = -math.pi / 8 * power_series(hypergeometric([0.5, 1.5], [2], _TERMS), m)
    return np.where(abs(m) < _NEAR, series, (ellipe(m) - ellipk(m)) / (2 * m))


derivative(ellipk, _ellipk)
derivative(ellipkm1, _ellipkm1)
derivative(ellipe, _ellipe)
like(special.agm, lambda a, b: math.pi / 4 * (a + b) / ellipkm1(4 * (a / (a + b)) * (b / (a + b))))


# Carlson's


def _rc_slopes(x: Array, y: Array) -> tuple[Array, Array]:
    value, u = elliprc(x, y), 1 - y / x
    series = power_series([(k + 1) / (2 * k + 3) for k in range(_TERMS)], u) / (x * np.sqrt(x))
    near = (y * series - value / 2) / x, -series
    far = (value - 1 / np.sqrt(x)) / (2 * (y - x)), (np.sqrt(x) / y - value) / (2 * (y - x))
    return np.where(abs(u) < _NEAR, near[0], far[0]), np.where(abs(u) < _NEAR, near[1], far[1])


def _by_duplication(x: Array, y: Array, z: Array, p: Array = None) -> Array:
    """R_J, or without `p` R_D. Its derivatives stay accurate where two operands are equal."""
    total, weight = 0.0, 1.0
    for _ in range(18):  # each brings the operands four times as near
        a, b, c = np.sqrt(x), np.sqrt(y), np.sqrt(z)
        shift = a * b + b * c + c * a
        if p is None:
            total = total + 3 * weight / (c * (z + shift))
        else:
            below = p * (a + b + c) + a * b * c
            total = total + 3 * weight * elliprc(1, p * ((p + shift) / below) ** 2) / below
            p = (p + shift) / 4
        x, y, z, weight = (x + shift) / 4, (y + shift) / 4, (z + shift) / 4, weight / 4
    return total + weight * ((x + y + z + 2 * (z if p is None else p)) / 5) ** -1.5


def _check_rj(x: Array, y: Array, z: Array, p: Array) -> None:
    require(~((p < 0) | (p > 1e6 * (x + y + z))), "a p that is negative or above 1e6 (x + y + z)")


def _in_each(slope: Any) -> list[Any]:
    """For a symmetric function of three, from its `slope` in the last."""
    return [lambda x, y, z: slope(y, z, x), lambda x, y, z: slope(z, x, y), slope]


def _rg_slope(x: Array, y: Array, z: Array) -> Array:
    return elliprf(x, y, z) / 4 - times(z, elliprd(x, y, z)) / 12


derivative(elliprc, lambda x, y: _rc_slopes(x, y)[0], lambda x, y: _rc_slopes(x, y)[1], real=True)
derivative(elliprf, *_in_each(lambda x, y, z: -elliprd(x, y, z) / 6))
derivative(special.elliprg, *_in_each(_rg_slope))
like(elliprd, _by_duplication)
like(special.elliprj, _by_duplication, real=True, check=_check_rj)


# Incomplete


def _reduced(phi: Array, sine: Array, cosine: Array) -> tuple[Array, Array]:
    """The half turns in an angle, and the sine of the rest, whose cosine is not negative."""
    turns = np.rint(phi / math.pi)
    sign = 1 - 2 * (turns % 2)
    is_past = sign * cosine < 0  # by rounding
    return turns + is_past * np.sign(sign * sine), np.where(is_past, -sign, sign) * sine


def _delta_squared(phi: Array, m: Array) -> Array:
    return np.where(
        m > 0.5, np.cos(phi) ** 2 + (1 - m) * np.sin(phi) ** 2, 1 - m * np.sin(phi) ** 2
    )


def _f_in_m(phi: Array, m: Array, sine: Array, cosine: Array, delta_squared: Array) -> Array:
    turns, sine = _reduced(phi, sine, cosine)
    return sine**3 * elliprd(cosine**2, 1, delta_squared) / 6 + times(2 * turns, _ellipk(m))


def _e_in_m(phi: Array, m: Array) -> Array:
    turns, sine = _reduced(phi, np.sin(phi), np.cos(phi))
    rest = elliprd(np.cos(phi) ** 2, _delta_squared(phi, m), 1)
    return times(2 * turns, _ellipe(m)) - sine**3 * rest / 6


def _jacobi_in_u(u: Array, m: Array) -> tuple[Array, ...]:
    sn, cn, dn, _ = special.ellipj(u, m)
    return cn * dn, -sn * dn, -m * sn * cn, dn


def _jacobi_in_m(u: Array, m: Array) -> tuple[Array, ...]:
    """The amplitude keeps the integral of the first kind at `u`."""
    sn, cn, dn, phi = special.ellipj(u, m)
    turn = -dn * _f_in_m(phi, m, sn, cn, dn * dn)
    return cn * turn, -sn * turn, -sn * (sn / 2 + m * cn * turn) / dn, turn


derivative(
    special.ellipkinc,
    lambda phi, m: 1 / np.sqrt(_delta_squared(phi, m)),
    lambda phi, m: _f_in_m(phi, m, np.sin(phi), np.cos(phi), _delta_squared(phi, m)),
)
derivative(special.ellipeinc, lambda phi, m: np.sqrt(_delta_squared(phi, m)), _e_in_m)
derivative(special.ellipj, _jacobi_in_u, _jacobi_in_m)
