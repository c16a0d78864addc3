"""The incomplete gamma and beta functions, with derivatives of any order in their shapes too.

The smaller tail is an integral over the logarithm, or the logit, of the variable. There the
integrand is smooth and log-concave, so one rule with fixed nodes reaches rounding for any shapes,
and the derivatives of that rule are the rule for the derivatives.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.gamma_functions import log_beta
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, implements_rounding

_NODES = np.linspace(0, 1, 80)
#: The integral is cut off where the logarithm of the integrand has fallen to this.
_NEGLIGIBLE = -45
#: The first node, in the variable t of s = exp(t - exp(-t)). That makes s about 3e-18.
_FIRST = -3.6


class SmallerTail(NamedTuple):
    """`base ** exponent * exp(rest)`. It is the lower tail or the upper one."""

    is_lower: Array
    base: Array
    log_base: Array
    exponent: Array
    rest: Array
    #: The logarithm of its ratio to the density of the variable's logarithm, or logit.
    log_ratio: Array

    def logarithm(self) -> Array:
        return self.exponent * self.log_base + self.rest

    def value(self) -> Array:
        # At zero it may still have a slope, which exp(log) would lose.
        at_zero = self.base**self.exponent * np.exp(self.rest)
        return np.where(self.base == 0, at_zero, np.exp(self.logarithm()))

    def lower(self) -> Array:
        return np.where(self.is_lower, value := self.value(), 1 - value)

    def upper(self) -> Array:
        return np.where(self.is_lower, 1 - (value := self.value()), value)


def _log_integral(exponent: Callable[[Array], Array], rate: Array) -> Array:
    """Of `exp(exponent(s))` over s > 0, for a concave `exponent` that first falls at `rate`."""
    scale = stopped(1 / np.maximum(rate, 1))
    doublings: Array = np.zeros(scale.shape)
    for step in (32, 16, 8, 4, 2, 1, 0.5):
        is_within = exponent(scale * 2.0 ** (doublings + step)) > _NEGLIGIBLE
        doublings = doublings + step * is_within
    span = (doublings + 0.5) * math.log(2) + 0.1 - _FIRST
    t = _FIRST + _NODES.reshape(-1, *[1] * scale.ndim) * span
    s = scale * np.exp(t - np.exp(-t))
    return np.log(np.sum(s * (1 + np.exp(-t)) * np.exp(exponent(s)), 0) * span * _NODES[1])


def require_moderate(shape: Array) -> None:
    """Beyond these shapes, cancellation leaves fewer than six digits."""
    is_beyond = ((shape > 0) & (shape < 1e-7)) | (shape > 1e9)
    require(~is_beyond, "a shape below 1e-7 or above 1e9")


def gamma_tail(a: Array, x: Array) -> SmallerTail:
    """For a > 0 and x >= 0."""
    # Far from a large shape the tail is negligible, and its logarithm keeps its digits.
    require_moderate(np.where((a < 1) | ~(abs(x - a) > 40 * np.sqrt(a)), a, 1))
    is_finite = x < np.inf
    x = np.where(is_finite, x, a + 2)
    is_lower = x < a + 1
    sign = np.where(is_lower, -1.0, 1.0)
    total = _log_integral(lambda s: sign * a * s - x * np.expm1(sign * s), abs(a - x) + np.sqrt(x))
    rest = np.where(is_finite, total - x - special.gammaln(a), -np.inf)
    return SmallerTail(is_lower, x, np.log(x), a, rest, total)


def beta_tail(a: Array, b: Array, x: Array, y: Array) -> SmallerTail:
    """For positive shapes and 0 <= x <= 1. `y` is `1 - x`, which the caller may know better."""
    require_moderate(np.minimum(a, b))
    is_lower = x < (a + 1) / (a + b + 2)
    a, b, x, y = (np.where(is_lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    log_x, log_y = (np.where(u < 0.5, np.log(u), np.log1p(-v)) for u, v in ((x, y), (y, x)))
    rate = abs(a * y - b * x) + np.sqrt((a + b) * x * y)
    total = _log_integral(lambda s: -a * s - (a + b) * np.log1p(x * np.expm1(-s)), rate)
    return SmallerTail(is_lower, x, log_x, a, total + b * log_y - log_beta(a, b), total)


def _define(lower: Any, upper: Any, tail: Callable[..., SmallerTail], end: float) -> None:
    def handler(side: Callable[[SmallerTail], Array], *args: Any) -> Array:
        *shapes, x = map(as_double, args)
        is_valid = (x >= 0) & (x <= end)
        for shape in shapes:
            require((shape != 0) & (shape != np.inf), "a shape that is zero or infinite")
            is_valid = is_valid & (shape > 0)
        return np.where(is_valid, side(tail(*shapes, x)), np.nan)

    implements_rounding(lower)(lambda *args: handler(SmallerTail.lower, *args))
    implements_rounding(upper)(lambda *args: handler(SmallerTail.upper, *args))


_define(special.gammainc, special.gammaincc, gamma_tail, np.inf)
_define(special.betainc, special.betaincc, lambda a, b, x: beta_tail(a, b, x, 1 - x), 1)
