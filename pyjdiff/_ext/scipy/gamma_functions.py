"""The functions of `scipy.special` that come from the gamma function."""

import math
from typing import Any

import numpy as np
from scipy import special

from pyjdiff._ext.scipy.arrays import as_double, constant, with_value
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import primitive, times
from pyjdiff._numpy.handlers import Array, NoRule, implements_rounding

#: The primitive stops at 100, and each derivative takes one more.
_HIGHEST_ORDER = 90

implements_rounding(special.gammaln)(lambda x: primitive("gammaln", x))
implements_rounding(special.digamma)(lambda x: primitive("polygamma", np.float32(0), x))
implements_rounding(special.loggamma)(
    lambda x: np.where(as_double(x) < 0, np.nan, primitive("gammaln", x))
)


def _is_whole(x: Array) -> Array:
    return x == np.floor(x)


def _is_pole(x: Array) -> Array:
    return (x <= 0) & _is_whole(x)


def _alternating(n: Array) -> Array:
    return 1 - 2 * (n % 2)


@implements_rounding(special.polygamma)
def _polygamma(n: Any, x: Any) -> Array:
    n = np.asarray(constant(n, "n"), np.float64)
    if not np.all(_is_whole(n) & (n >= 0) & (n <= _HIGHEST_ORDER)):
        raise NoRule(f"an order other than 0 to {_HIGHEST_ORDER}")
    x = as_double(x)
    return np.where((n > 0) & _is_pole(x), -_alternating(n) * np.inf, primitive("polygamma", n, x))


@implements_rounding(special.gammasgn)
def _gammasgn(x: Any) -> Array:
    x = as_double(x)
    negative = np.where(_is_whole(x), np.nan, _alternating(np.floor(x)))
    return np.where(x > 0, 1, np.where(x == 0, np.sign(1 / x), negative))


@implements_rounding(special.gamma)
def _gamma(x: Any) -> Array:
    x = as_double(x)
    value = _gammasgn(x) * np.exp(special.gammaln(x))
    return with_value(value, np.where(_is_whole(x), np.rint(value), value))


def _reciprocal_gamma(x: Array) -> tuple[Array, Array]:
    """A factor and a logarithm. By reflection, they stay smooth through the poles of gamma."""
    nearest, is_reflected = np.rint(x), x < 0.5
    sine = _alternating(nearest) * np.sin(math.pi * (x - nearest)) / math.pi
    logarithm = special.gammaln(np.where(is_reflected, 1 - x, x))
    return np.where(is_reflected, sine, 1), np.where(is_reflected, logarithm, -logarithm)


@implements_rounding(special.rgamma)
def _rgamma(x: Any) -> Array:
    x = as_double(x)
    factor, logarithm = _reciprocal_gamma(x)
    return np.where(np.isinf(x), 0, times(factor, np.exp(logarithm)))


@implements_rounding(special.multigammaln)
def _multigammaln(a: Any, d: Any) -> Array:
    a, d = as_double(a), int(constant(d, "d"))
    require(~(a <= (d - 1) / 2), "an argument outside its domain")
    terms = special.gammaln(a[..., None] - np.arange(d) / 2)
    return np.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)


def _stirling_remainder(x: Array) -> Array:
    """`gammaln(x)` less Stirling's formula, to rounding for x >= 20."""
    u = 1 / (x * x)
    return (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u / 1188)))) / x


def _ordered(a: Array, b: Array) -> tuple[Array, Array]:
    return np.where(a < b, a, b), np.where(a < b, b, a)


def log_beta(a: Array, b: Array) -> Array:
    """`betaln`, away from the poles of gamma."""
    (small, large), total = _ordered(a, b), a + b
    # For large arguments the two gammaln terms cancel, so their difference is taken by hand.
    series = small * (1 - np.log(total)) - (large - 0.5) * np.log1p(small / large)
    series = series + _stirling_remainder(large) - _stirling_remainder(total)
    direct = special.gammaln(large) - special.gammaln(total)
    return special.gammaln(small) + np.where((large >= 20) & (total >= 20), series, direct)


def log_binomial(n: Array, k: Array) -> Array:
    """For 0 <= k <= n."""
    return -np.log1p(n) - log_beta(k + 1, n - k + 1)


def rising_factorial(a: Array, m: Array) -> Array:
    """`poch`, away from the poles of its numerator."""
    total, (factor, logarithm) = a + m, _reciprocal_gamma(a)
    direct = factor * _gammasgn(total) * np.exp(special.gammaln(total) + logarithm)
    series = (a - 0.5) * np.log1p(m / a) + m * (np.log(total) - 1)
    series = series + _stirling_remainder(total) - _stirling_remainder(a)
    return np.where((a >= 20) & (total >= 20), np.exp(series), direct)


def rising_product(a: Array, m: Array) -> Array:
    """The same as a function of `a`. For a whole `m`, poles cancel."""
    reflected = _alternating(m) * rising_factorial(1 - a - m, m)
    return np.where(_is_whole(m) & (a + m < 0.5), reflected, rising_factorial(a, m))


def _off_the_poles(a: Any, b: Any) -> tuple[Array, Array, Array]:
    """Where two poles of gamma cancel, other arguments of the same beta, and a sign."""
    a, b = as_double(a), as_double(b)
    small, large = _ordered(a, b)
    cancels = _is_pole(small) & _is_pole(a + b) & (large > 0) & (small > -np.inf)
    return np.where(cancels, 1 - a - b, small), large, np.where(cancels, _alternating(large), 1)


@implements_rounding(special.betaln)
def _betaln(a: Any, b: Any) -> Array:
    a, b, _ = _off_the_poles(a, b)
    value = np.where(b == np.inf, -np.inf * np.sign(a), log_beta(a, b))
    return np.where(_is_pole(a) | _is_pole(b), np.inf, np.where(a == np.inf, np.nan, value))


@implements_rounding(special.beta)
def _beta(a: Any, b: Any) -> Array:
    a, b = as_double(a), as_double(b)
    at_pole = np.where(_is_pole(a) & _is_pole(b) & (b % 2 == 1), -np.inf, np.inf)
    a, b, sign = _off_the_poles(a, b)
    factor, logarithm = _reciprocal_gamma(a + b)
    logarithm = logarithm + special.gammaln(a) + special.gammaln(b)
    value = np.where(a + b < 0.5, factor * np.exp(logarithm), np.exp(_betaln(a, b)))
    return np.where(_is_pole(a) | _is_pole(b), at_pole, sign * _gammasgn(a) * _gammasgn(b) * value)


@implements_rounding(special.binom)
def _binom(n: Any, k: Any) -> Array:
    n, k = as_double(n), as_double(k)
    (first, first_log), (second, second_log) = map(_reciprocal_gamma, (k + 1, n - k + 1))
    size = np.exp(special.gammaln(n + 1) + first_log + second_log)
    general = np.where(_is_pole(n + 1), np.nan, _gammasgn(n + 1) * first * second * size)
    value = np.where((k >= 0) & (k <= n), np.exp(log_binomial(n, k)), general)
    # SciPy has these limits. The first two come from its product for fewer than 20 factors.
    endless = np.where(_is_whole(k) & (k < 20), np.where(k == 0, 1, np.inf), np.nan)
    value = np.where(n == np.inf, np.where(k <= -1, 0, endless), value)
    value = np.where((k == -np.inf) & ~_is_pole(n + 1) & ~np.isnan(n), 0, value)
    return with_value(value, np.where(_is_whole(n) & _is_whole(k), np.rint(value), value))


@implements_rounding(special.comb)
def _comb(N: Any, k: Any, *, exact: Any = False, repetition: Any = False) -> Array:
    if exact:
        raise NoRule("exact=True")
    n, k = as_double(N), as_double(k)
    ways = _binom(n + k - 1 if repetition else n, k)
    if repetition:
        return np.where((k == 0) & (n >= 0) & ~np.isfinite(ways), 1, ways)
    return np.where((k >= 0) & (k <= n), ways, 0)


@implements_rounding(special.factorial)
def _factorial(n: Any, exact: Any = False) -> Array:
    if exact:
        raise NoRule("exact=True")
    n = as_double(n)
    return np.where(n < 0, 0, _gamma(n + 1))
