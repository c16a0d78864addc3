"""`scipy.special`: what comes from `exp`, `log` and `erf`, and by import the rest."""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from pyjdiff._capture.callees import with_hooks
from pyjdiff._ext.scipy import (  # noqa: F401
    bessel,
    elliptic,
    gamma_functions,
    hypergeometric,
    incomplete,
    integrals,
    probabilities,
    zeta,
)
from pyjdiff._ext.scipy.arrays import as_double, as_signed_float
from pyjdiff._ext.scipy.compiled import derivative, like, private
from pyjdiff._numpy.arguments import promoted
from pyjdiff._numpy.bessel import bessel_i0
from pyjdiff._numpy.elementwise import as_float, is_complex, power_series, primitive, stopped, times
from pyjdiff._numpy.errstate import OWN_STATES
from pyjdiff._numpy.handlers import Array, NoRule, implements, implements_rounding
from pyjdiff._numpy.solver_numbers import is_in_solver

implements_rounding(special.logit)(lambda p: np.log(as_float(p)) - np.log1p(-as_float(p)))
implements_rounding(special.log_expit)(lambda x: -np.logaddexp(0, -as_float(x)))
implements_rounding(special.expm1, complex=True)(lambda x: np.expm1(as_float(x)))
implements_rounding(special.log1p, complex=True)(lambda x: np.log1p(as_float(x)))
implements_rounding(special.i0)(lambda x: bessel_i0(x))
implements_rounding(special.i0e)(lambda x: bessel_i0(x, scaled=True))
if hasattr(special, "softplus"):  # from SciPy 1.15 on
    implements_rounding(special.softplus)(lambda x: np.logaddexp(0, as_float(x)))
implements_rounding(special.cbrt)(lambda x: np.cbrt(as_float(x)))
implements_rounding(special.exp2)(lambda x: 2 ** as_float(x))
implements_rounding(special.exp10)(lambda x: 10 ** as_double(x))
implements_rounding(special.round)(lambda x: np.rint(as_float(x)))
implements_rounding(special.radian)(lambda d, m, s: np.radians(as_double(d) + (m + s / 60) / 60))

_DEGREE = math.pi / 180
derivative(special.sindg, lambda x: _DEGREE * special.cosdg(x))
derivative(special.cosdg, lambda x: -_DEGREE * special.sindg(x))
derivative(special.tandg, lambda x: _DEGREE / special.cosdg(x) ** 2)
derivative(special.cotdg, lambda x: -_DEGREE / special.sindg(x) ** 2)
derivative(special.cosm1, lambda x: -np.sin(x))
like(special.powm1, lambda x, y: x**y)
derivative(private("_log1mexp"), lambda x: -1 / np.expm1(-x))
derivative(private("_log1pmx"), lambda x: -x / (1 + x))
derivative(private("_lgam1p"), lambda x: special.digamma(1 + x))


def _raises() -> bool:
    """A lack of memory does so by default."""
    return any(way == "raise" for kind, way in special.geterr().items() if kind != "memory")


OWN_STATES.update(
    (id(f), _raises)
    for f in (*vars(special).values(), *vars(special._ufuncs).values())
    if type(f) is np.ufunc
)


def _call_with_hooks(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    return with_hooks(f)(*args, **kwargs)


# SciPy's own code for these is traced. A handler lets a loop that calls one be compiled.
for _name in "lambertw zeta jvp yvp ivp kvp h1vp h2vp".split():
    _f = getattr(special, _name)
    implements(_f, direct=True, complex=True)(functools.partial(_call_with_hooks, _f))


# Lambert's function


def _lambertw(z: Array, k: Array, tol: Array) -> Array:
    w = private("_lambertw")(z, k, tol)
    return np.exp(-w) / (1 + w)


def _wrightomega(z: Array) -> Array:
    w = special.wrightomega(z)  # each form has a slope that does not cancel on its side
    return np.where(abs(w) < 1, w / (1 + w), 1 - 1 / (1 + w))


derivative(private("_lambertw"), _lambertw, "branch", "tolerance")
derivative(special.wrightomega, _wrightomega)


#: Well before the derivatives of `exp(-x)` overflow, and unlikely to be met exactly.
_FAR_LEFT = -17.318


@implements_rounding(special.expit)
def _expit(x: Any) -> Array:
    x = as_float(x)
    if is_in_solver():  # a solver would take it for a switch
        return 1 / (1 + np.exp(-x))
    is_far = x < _FAR_LEFT
    small = np.exp(np.where(is_far, x, -x))
    return np.where(is_far, small, 1) / (1 + small)


# Entropies and losses


def _times_log(x: Any, y: Any, log: np.ufunc) -> Array:
    """0 where `x` is, unless `y` is NaN."""
    x, y = map(as_float, promoted(x, y))
    logarithm = log(y)
    is_undefined = np.isnan(y) | (~np.isfinite(x) & (logarithm == 0))
    return np.where(is_undefined, np.nan, times(x, logarithm))


implements_rounding(special.xlogy)(lambda x, y: _times_log(x, y, np.log))
implements_rounding(special.xlog1py)(lambda x, y: _times_log(x, y, np.log1p))
implements_rounding(special.entr)(
    lambda x: np.where(as_float(x) < 0, -np.inf, -_times_log(x, x, np.log))
)


def _divergence(x: Any, y: Any, with_masses: bool) -> Array:
    x, y = as_double(x), as_double(y)
    is_near = (x < 2 * y) & (y < 2 * x)
    value = times(x, np.where(is_near, np.log1p((x - y) / y), np.log(x) - np.log(y)))
    is_infinite = (x < 0) | (y < 0) | ((x == np.inf) & (y == 0))
    value = np.where(is_infinite, np.inf, value + (y - x) if with_masses else value)
    return np.where(np.isnan(x) | np.isnan(y), np.nan, value)


implements_rounding(special.rel_entr)(lambda x, y: _divergence(x, y, with_masses=False))
implements_rounding(special.kl_div)(lambda x, y: _divergence(x, y, with_masses=True))


@implements_rounding(special.huber)
def _huber(delta: Any, r: Any) -> Array:
    delta, r = map(as_float, promoted(delta, r))
    loss = np.where(abs(r) <= delta, r * r / 2, delta * (abs(r) - delta / 2))
    return np.where(delta < 0, np.inf, loss)


@implements_rounding(special.pseudo_huber)
def _pseudo_huber(delta: Any, r: Any) -> Array:
    delta, r = map(as_float, promoted(delta, r))
    share = primitive("chain_divide", r, np.hypot(delta, r) + delta)
    share = np.where(np.isinf(r), np.sign(r), share)
    return np.where(delta < 0, np.inf, times(times(delta, share), r))


# Quotients that are 0 / 0 at zero

#: Below this a series stands in, since the derivatives of the quotient cancel.
_NEAR_ZERO = 0.1


def _exprel_series(x: Array) -> Array:
    total = 1.0
    for k in range(13, 1, -1):
        total = 1 + x / k * total
    return total


@implements_rounding(special.exprel)
def _exprel(x: Any) -> Array:
    x = as_double(x)
    quotient = np.where(x == np.inf, x, np.expm1(x) / x)
    return np.where(abs(x) < _NEAR_ZERO, _exprel_series(x), quotient)


def _box_cox(base: Array, logarithm: Array, power: Array) -> Array:
    exponent = times(power, logarithm)
    # At a base of zero, only `**` has the slope.
    rise = np.where(base == 0, (base + 0.0) ** power - 1, np.expm1(exponent))
    value = np.where(abs(exponent) < _NEAR_ZERO, logarithm * _exprel_series(exponent), rise / power)
    return np.where(np.isnan(power) | (np.isinf(power) & (logarithm == 0)), np.nan, value)


implements_rounding(special.boxcox)(
    lambda x, k: _box_cox(as_double(x), np.log(as_double(x)), as_double(k))
)
implements_rounding(special.boxcox1p)(
    lambda x, k: _box_cox(1 + as_double(x), np.log1p(as_double(x)), as_double(k))
)


def _inverse_box_cox(y: Array, power: Array) -> Array:
    series = y * power_series([1 / k for k in range(1, 21)], -y * power)
    logarithm = np.where(abs(y * power) < _NEAR_ZERO, series, np.log1p(y * power) / power)
    # At a base of zero, only `**` has the slope.
    return np.where((base := 1 + y * power) == 0, base ** (1 / power), np.exp(logarithm))


like(special.inv_boxcox, _inverse_box_cox)
like(special.inv_boxcox1p, _inverse_box_cox)  # which is less by one


# Sums of exponentials


def _shifted(a: Array, axis: Any, counts: Any = True) -> tuple[Array, Array]:
    """`a` less its largest element that `counts`, and that element, which no result depends on."""
    peak = np.max(np.where(counts, a.real, -np.inf), axis, keepdims=True)
    peak = stopped(np.where(np.isfinite(peak), peak, 0))
    return a - peak, peak


@implements_rounding(special.logsumexp, complex=True)
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    a, weights = (as_float(a), None) if b is None else map(as_float, promoted(a, b))
    a = np.atleast_1d(a)
    if is_complex(a) and return_sign:
        raise NoRule("complex numbers and return_sign=True")
    if a.size == 0:
        return (None, None) if return_sign else None
    shifted, peak = _shifted(a, axis, True if weights is None else weights != 0)
    terms = np.exp(shifted) if weights is None else times(weights, np.exp(shifted))
    total = np.sum(terms, axis, keepdims=True)
    results = [np.log(abs(total)) + peak, np.sign(total)] if return_sign else [np.log(total) + peak]
    results = [result if keepdims else np.squeeze(result, axis) for result in results]
    return results if return_sign else results[0]


@implements_rounding(special.softmax)
def _softmax(x: Any, axis: Any = None) -> Array:
    x = as_signed_float(x)
    weights = np.exp(x - stopped(np.max(x, axis, keepdims=True)))
    return weights / np.sum(weights, axis, keepdims=True)


@implements_rounding(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Array:
    shifted = _shifted(as_signed_float(x), axis)[0]
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


# The error function

_ROOT_PI, _ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)

implements_rounding(special.erf)(lambda x: primitive("erf", x))
implements_rounding(special.erfc)(lambda x: primitive("erfc", x))
implements_rounding(special.ndtr)(lambda x: special.erfc(as_float(x) * -math.sqrt(0.5)) / 2)


@implements_rounding(special.erfcx)
def _erfcx(x: Any) -> Array:
    x = fraction = as_double(x)
    for k in range(16, 0, -1):  # Laplace's continued fraction, which is good to rounding from 5 on
        fraction = x + (k / 2) / fraction
    return np.where(x > 5, 1 / (_ROOT_PI * fraction), np.exp(x * x) * special.erfc(x))


@implements_rounding(special.log_ndtr)
def _log_ndtr(x: Any) -> Array:
    t = as_double(x) / _ROOT_TWO
    return np.where(t < -1, np.log(_erfcx(-t) / 2) - t * t, np.log1p(-special.erfc(t) / 2))


def _inverse_erf(y: Array, tail: Array) -> Array:
    """`tail` is `1 - abs(y)`, which the caller knows more accurately."""
    is_central, sign = tail > 0.5, np.where(y < 0, -1.0, 1.0)
    # The guess for the tails is formula 26.2.23 of Abramowitz and Stegun.
    t = np.sqrt(2 * (math.log(2) - np.log(tail)))
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    below = 1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    central = _ROOT_PI / 2 * y * (1 + math.pi / 12 * y * y)
    x = stopped(np.where(is_central, central, sign * (t - above / below) / _ROOT_TWO))
    # Each step of Halley's method cubes the error, as a function of `y`: so the derivatives
    # converge with the value.
    for _ in range(3):
        excess = np.where(is_central, special.erf(x) - y, sign * (tail - special.erfc(sign * x)))
        growth = np.exp(x * x / 2)  # its square may overflow
        step = excess * growth * growth * (_ROOT_PI / 2)
        x = x - step / (1 + x * step)
    return np.where(tail == 0, sign * np.inf, x)


@implements_rounding(special.erfinv)
def _erfinv(y: Any) -> Array:
    y = as_double(y)
    return _inverse_erf(y, 1 - abs(y))


@implements_rounding(special.erfcinv)
def _erfcinv(q: Any) -> Array:
    q = as_double(q)
    return _inverse_erf(1 - q, np.where(q < 1, q, 2 - q))


implements_rounding(special.ndtri)(lambda p: -_ROOT_TWO * _erfcinv(2 * as_double(p)))
