"""The derivatives of the Bessel functions and their kin."""

import functools
import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import i0e, i1e, iv, ive, jv, k0, k0e, k1, k1e, kv, kve, y0, y1, yv

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.compiled import derivative, private
from pyjdiff._ext.scipy.series import hypergeometric
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import is_complex, power_series, stopped, times
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding


def _difference(f: Function, v: Array, x: Array) -> Array:
    return (f(v - 1, x) - f(v + 1, x)) / 2


def _mean(f: Function, v: Array, x: Array) -> Array:
    return (f(v - 1, x) + f(v + 1, x)) / 2


def _k_slope(f: Function, v: Array, x: Array) -> Array:
    """It shares the function's own value, and its two terms have one sign."""
    size = np.where(v < 0, -v, v)
    return -f(size - 1, x) - times(size / x, f(v, x))


def _over_x(f: Function, x: Array, sign: int, scale: Array = 1) -> Array:
    """`f(x) / x` for `j1`, whose `sign` is -1, or for `i1` times `scale`."""
    series = power_series(hypergeometric([], [2], 12), sign * x * x / 4) / 2
    return np.where(abs(x) < 1, series * scale, f(x) / x)


def _log_k_in_order(v: Array, x: Array) -> Array:
    """K is the integral of `exp(-x cosh(t)) cosh(v t)`, which suits the trapezoid rule."""
    if is_complex(x):
        raise NoRule("order, where its argument is complex")
    size = abs(v)
    peak, crest = np.arcsinh(size / x), np.hypot(x, v)
    end = peak + 3
    for _ in range(3):  # where the integrand has fallen by exp(-45)
        end = np.arccosh((crest + 45 + size * (end - peak)) / x)
    t = stopped(end) * np.linspace(0, 1, 128)
    exponent = -2 * x * np.sinh(t / 2) ** 2 - stopped(size * peak - (crest - x))
    rising, falling = np.exp(exponent + v * t), np.exp(exponent - v * t)
    odd = np.where(size * t < 1, 2 * np.exp(exponent) * np.sinh(v * t), rising - falling)
    ratio = np.sum(t * odd) / np.sum(np.where(t == 0, 0.5, 1) * (rising + falling))
    return np.where(x > 1e-20, ratio, np.nan)  # below that, the nodes are too far apart


derivative(special.j0, lambda x: -special.j1(x))
derivative(special.j1, lambda x: special.j0(x) - _over_x(special.j1, x, -1))
derivative(y0, lambda x: -y1(x))
derivative(y1, lambda x: y0(x) - y1(x) / x)
derivative(special.i1, lambda x: special.i0(x) - _over_x(special.i1, x, 1))
derivative(k0, lambda x: -k1(x))
derivative(k1, lambda x: -k0(x) - k1(x) / x)
derivative(jv, "order", lambda v, x: _difference(jv, v, x))
derivative(yv, "order", lambda v, x: _difference(yv, v, x))
derivative(iv, "order", lambda v, x: _mean(iv, v, x))
derivative(kv, lambda v, x: kv(v, x) * _log_k_in_order(v, x), lambda v, x: _k_slope(kv, v, x))
derivative(special.yn, "order", lambda n, x: _difference(yv, np.trunc(as_double(n)), x))
derivative(special.kn, "order", lambda n, x: _k_slope(kv, np.trunc(as_double(n)), x))
derivative(special.hankel1, "order", lambda v, z: _difference(special.hankel1, v, z))
derivative(special.hankel2, "order", lambda v, z: _difference(special.hankel2, v, z))


# Scaled by an exponential


def _scaled(value: Array, near: Array, v: Array, x: Array, rate: Array) -> Array:
    """The slope of `value`, which is `exp(rate * x)` times a function whose slope gives `near`.

    The two terms cancel for large `x`, where Hankel's expansion takes over.
    """
    term, total, weighted = 1.0, 1.0, 0.5
    for k in range(1, 11):
        term = term * (v * v - (k - 0.5) ** 2) / (2 * k * rate * x)
        total, weighted = total + term, weighted + (k + 0.5) * term
    is_far = abs(x) > 200 + 5 * v * v
    if is_complex(x):
        is_far = is_far & (x.real >= 0)
    return np.where(is_far, -value * weighted / total / x, near + rate * value)


def _ive(v: Array, x: Array) -> Array:
    return _scaled(ive(v, x), _mean(ive, v, x), v, x, -np.sign(x))


def _i1e(x: Array) -> Array:
    return _scaled(i1e(x), i0e(x) - _over_x(i1e, x, 1, np.exp(-abs(x))), 1, x, -np.sign(x))


def _hankel(f: Function, rate: complex, v: Array, z: Array) -> Array:
    return _scaled(f(v, z), _difference(f, v, z), v, z, rate)


derivative(i1e, _i1e)
derivative(k0e, lambda x: _scaled(k0e(x), -k1e(x), 0, x, 1))
derivative(k1e, lambda x: _scaled(k1e(x), -k0e(x) - k1e(x) / x, 1, x, 1))
derivative(
    kve,
    lambda v, x: kve(v, x) * _log_k_in_order(v, x),
    lambda v, x: _scaled(kve(v, x), _k_slope(kve, v, x), v, x, 1),
)
derivative(special.hankel1e, "order", functools.partial(_hankel, special.hankel1e, -1j))
derivative(special.hankel2e, "order", functools.partial(_hankel, special.hankel2e, 1j))
# The scales of these three are not analytic.
derivative(ive, "order", _ive, real=True)
derivative(special.jve, "order", lambda v, x: _difference(jv, v, x), real=True)
derivative(special.yve, "order", lambda v, x: _difference(yv, v, x), real=True)


# Spherical


def _spherical(name: str, below: int, above: int, parity: int | None) -> None:
    """The slope has these signs for the orders `below` and `above`. `parity` is that of order 0."""
    ufunc = private(f"_{name}")

    def slope(f: Function, n: Array, x: Array) -> Array:
        lower = np.where(n == 0, 0, n * f(np.where(n == 0, 0, n - 1), x))
        return (below * lower + above * (n + 1) * f(n + 1, x)) / (2 * n + 1)

    def anywhere(n: Array, x: Array) -> Array:
        """The ufunc itself takes no negative numbers."""
        if is_complex(x):
            return ufunc(n, x)
        if parity is None:
            return np.where(x < 0, ufunc(n, x + 0j).real, ufunc(n, x))
        return np.where(x < 0, parity * (1 - 2 * (n % 2)), 1) * ufunc(n, np.where(x < 0, -x, x))

    @implements_rounding(getattr(special, name), complex=True)
    def handler(n: Any, z: Any, derivative: Any = False) -> Array:
        n, z = as_array(n).astype(np.long), as_double(z)
        return slope(anywhere, n, z) if derivative else anywhere(n, z)

    derivative(ufunc, "order", functools.partial(slope, ufunc))


_spherical("spherical_jn", 1, -1, 1)
_spherical("spherical_yn", 1, -1, -1)
_spherical("spherical_in", 1, 1, 1)
_spherical("spherical_kn", -1, -1, None)


# The functions of Airy, Struve and Kelvin


def _airy(x: Array) -> tuple[Array, ...]:
    ai, aip, bi, bip = special.airy(x)
    return aip, x * ai, bip, x * bi


def _struve(f: Function, sign: int, v: Array, x: Array) -> Array:
    """Near zero, the slope of the power series. Its factors come from the last one down."""
    factor, series = special.rgamma(v + 13.5), 0.0
    for k in reversed(range(12)):
        factor = factor * (v + k + 1.5)
        series = series * (sign * x * x / 4) + factor * (k + (v + 1) / 2) / math.gamma(k + 1.5)
    is_near = (abs(x) < 1) & (v > -3.7)  # at lower orders, its first terms may all vanish
    return np.where(is_near, times((x / 2) ** v, series), f(v - 1, x) - v * f(v, x) / x)


def _kelvin_curvature(x: Array) -> Array:
    """The second derivative of `ber + 1j * bei`."""
    z = x * np.exp(0.75j * math.pi)
    return 1j * _difference(jv, 1, z)


derivative(special.airy, _airy)
derivative(special.struve, "order", functools.partial(_struve, special.struve, -1))
derivative(special.modstruve, "order", functools.partial(_struve, special.modstruve, 1))
derivative(special.ber, special.berp)
derivative(special.bei, special.beip)
derivative(special.ker, special.kerp)
derivative(special.kei, special.keip)
derivative(special.berp, lambda x: _kelvin_curvature(x).real)
derivative(special.beip, lambda x: _kelvin_curvature(x).imag)
derivative(special.kerp, lambda x: -special.kerp(x) / x - special.kei(x))
derivative(special.keip, lambda x: -special.keip(x) / x + special.ker(x))
