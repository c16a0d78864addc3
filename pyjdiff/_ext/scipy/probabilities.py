"""The distribution functions of `scipy.special`, and their inverses, on which `scipy.stats` rests.

An inverse keeps its distribution function at a given probability, and that gives its derivatives.
"""

import functools
import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import betainc, betaincc, betainccinv, betaincinv, gammainc, gammaincc, gammaln

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.compiled import derivative, like, partial_of, private
from pyjdiff._ext.scipy.gamma_functions import log_beta
from pyjdiff._ext.scipy.incomplete import beta_tail, gamma_tail, require_moderate
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import times
from pyjdiff._numpy.handlers import Array, Function, implements_rounding

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
#: Two formulas that both hold near zero change places here, where a tie is unlikely.
OFF_CENTRE = 0.1371


def _is(ufunc: Any, formula: Function) -> None:
    """`ufunc` is this `formula` of functions that have rules."""
    if ufunc is not None:
        implements_rounding(ufunc)(lambda *args: formula(*map(as_double, args)))


def _drift(tail: Function, position: int, *args: Array) -> Array:
    """How fast a quantile's logarithm, or logit, moves with one shape of its `tail`."""
    smaller = tail(*args)
    slope = partial_of(lambda *args: tail(*args).logarithm(), position)(*args)
    return np.where(smaller.is_lower, -slope, slope) * np.exp(smaller.log_ratio)


def _check_shapes(*args: Array) -> None:
    """The last is a probability."""
    require_moderate(functools.reduce(np.minimum, map(as_double, args[:-1])))


# Gamma


def _gamma_quantile(ufunc: np.ufunc, sign: int) -> None:
    def in_a(a: Array, p: Array) -> Array:
        return times(x := ufunc(a, p), _drift(gamma_tail, 0, a, x))

    def in_p(a: Array, p: Array) -> Array:
        return sign * np.exp((x := ufunc(a, p)) + gammaln(a) - special.xlogy(a - 1, x))

    derivative(ufunc, in_a, in_p, check=_check_shapes)


_gamma_quantile(special.gammaincinv, 1)
_gamma_quantile(special.gammainccinv, -1)
_is(special.chdtr, lambda v, x: gammainc(v / 2, x / 2))
_is(special.chdtrc, lambda v, x: gammaincc(v / 2, x / 2))
_is(special.chdtri, lambda v, p: 2 * special.gammainccinv(v / 2, p))
_is(special.gdtr, lambda a, b, x: np.where(x < 0, np.nan, gammainc(b, a * x)))
_is(special.gdtrc, lambda a, b, x: np.where(x < 0, np.nan, gammaincc(b, a * x)))
_is(special.gdtrix, lambda a, b, p: special.gammaincinv(b, p) / a)
_is(special.pdtr, lambda k, m: np.where(k < 0, np.nan, gammaincc(np.floor(abs(k)) + 1, m)))
_is(special.pdtrc, lambda k, m: np.where(k < 0, np.nan, gammainc(np.floor(abs(k)) + 1, m)))


# Beta, Student and Fisher


def _beta_quantile(ufunc: np.ufunc, mirrored: np.ufunc, sign: int) -> None:
    def point(a: Array, b: Array, p: Array) -> tuple[Array, Array]:
        x = ufunc(a, b, p)
        return x, np.where(x < 0.9, 1 - x, mirrored(b, a, p))

    def in_shape(position: int, a: Array, b: Array, p: Array) -> Array:
        x, y = point(a, b, p)
        return times(x * y, _drift(beta_tail, position, a, b, x, y))

    def in_p(a: Array, b: Array, p: Array) -> Array:
        x, y = point(a, b, p)
        return sign * np.exp(log_beta(a, b) - special.xlogy(a - 1, x) - special.xlogy(b - 1, y))

    shapes = (functools.partial(in_shape, i) for i in (0, 1))
    derivative(ufunc, *shapes, in_p, check=_check_shapes)


def _beta_pdf(x: Array, a: Array, b: Array) -> Array:
    return np.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - log_beta(a, b))


def log_student(squared_distance: Array, df: Array, dimension: int) -> Array:
    is_normal, half = np.isinf(df), dimension / 2
    df = np.where(is_normal, 1, df)
    scale = math.lgamma(half) - log_beta(df / 2, np.float64(half)) - half * np.log(math.pi * df)
    finite = scale - (df / 2 + half) * np.log1p(squared_distance / df)
    return np.where(is_normal, -squared_distance / 2 - dimension * LOG_ROOT_TWO_PI, finite)


def _student_tail(df: Array, t: Array) -> tuple[Any, ...]:
    """The operands of `beta_tail` for both tails beyond `t`."""
    return df / 2, np.float64(0.5), df / (df + t * t), 1 / (1 + df / (t * t))


def _stdtr_in_df(df: Array, t: Array) -> Array:
    return -np.exp(log_student(t * t, df, 1)) * _student_drift(df, t)


def _student_drift(df: Array, t: Array) -> Array:
    """The derivative in `df` of the quantile that is at `t`."""
    rate = 1 / df - _drift(beta_tail, 0, *_student_tail(df, t)) / 2
    return np.where(np.isinf(df), 0, t / 2 * rate)


def _f_tail(tail: Function, m: Array, n: Array, x: Array) -> Array:
    """The upper one is the lower one of the mirrored distribution."""
    smaller = beta_tail(m / 2, n / 2, 1 / (1 + n / (m * x)), n / (m * x + n))
    return np.where((m > 0) & (n > 0) & (x >= 0), tail(smaller), np.nan)


def _fdtri(m: Array, n: Array, p: Array) -> Array:
    return n / m * betaincinv(m / 2, n / 2, p) / betainccinv(n / 2, m / 2, p)


def _counted(tail: np.ufunc, outside: int, k: Array, n: Array, p: Array) -> Array:
    """A tail of the binomial distribution, which is `outside` at its last count."""
    k, n = np.floor(k), np.trunc(n)
    require((k >= 0) & (k <= n), "a count outside 0 to n")
    inside = tail(k + 1, np.where(k < n, n - k, 1), p)
    return np.where((k == n) & (p >= 0) & (p <= 1), outside, inside)


_beta_quantile(betaincinv, betainccinv, 1)
_beta_quantile(betainccinv, betaincinv, -1)
like(private("_beta_pdf"), _beta_pdf)
like(
    private("_beta_ppf"),
    lambda p, a, b: betaincinv(a, b, p),
    check=lambda p, a, b: _check_shapes(a, b, p),
)
derivative(
    special.stdtr,
    _stdtr_in_df,
    lambda df, t: np.exp(log_student(t * t, df, 1)),
    check=lambda df, t: _check_shapes(df / 2, 0.5, t),
)
derivative(
    special.stdtrit,
    lambda df, p: _student_drift(df, special.stdtrit(df, p)),
    lambda df, p: np.exp(-log_student(special.stdtrit(df, p) ** 2, df, 1)),
    check=lambda df, p: _check_shapes(df / 2, 0.5, p),
)
_is(special.fdtr, functools.partial(_f_tail, lambda smaller: smaller.lower()))
_is(special.fdtrc, functools.partial(_f_tail, lambda smaller: smaller.upper()))
like(special.fdtri, _fdtri, check=lambda m, n, p: _check_shapes(m / 2, n / 2, p))
_is(special.bdtr, functools.partial(_counted, betaincc, 1))
_is(special.bdtrc, functools.partial(_counted, betainc, 0))


# Others


def _inverts(ufunc: Any, f: Function, is_cdf: bool = False) -> None:
    """With the result of `ufunc` in place of its first operand, `f` gives that operand."""
    if ufunc is None:
        return

    def partial(i: int, *args: Array) -> Array:
        at = (y := ufunc(*args), *args[1:])
        slope = (-partial_of(f, i)(*at) if i else 1) / partial_of(f, 0)(*at)
        return np.where((y == 0) | (y == 1), 0, slope) if is_cdf else slope

    derivative(ufunc, *(functools.partial(partial, i) for i in range(ufunc.nin)))


def _inverse_gaussian(sign: int, x: Array, mean: Array, shape: Array) -> Array:
    """The lower tail for a `sign` of 1, and the upper one for -1."""
    root, ratio = np.sqrt(shape / x), x / mean
    reflected = np.exp(2 * shape / mean + special.log_ndtr(-root * (ratio + 1)))
    return special.ndtr(sign * root * (ratio - 1)) + sign * reflected


def _skew_normal(sign: int, x: Array, loc: Array, scale: Array, a: Array) -> Array:
    z = (x - loc) / scale
    return special.ndtr(sign * z) - 2 * sign * special.owens_t(z, a)


def _tukey_quantile(p: Array, shape: Array) -> Array:
    return special.boxcox(p, shape) - special.boxcox1p(-p, shape)


def _noncentral(ufunc: Any, sign: int) -> None:
    """A tail of the noncentral chi-squared distribution."""
    derivative(
        ufunc,
        lambda x, df, nc: sign * _ncx2_slope(x, df, nc),
        "degrees of freedom",
        lambda x, df, nc: -sign * _ncx2_pdf(x, df + 2, nc),
    )


def _ncx2_slope(x: Array, df: Array, nc: Array) -> Array:
    """The density, which SciPy takes for zero where `x` is."""
    is_near = x * (1 + nc) < OFF_CENTRE
    half, near = df / 2, np.where(is_near, x, 0)
    rest = np.exp(-(near + nc) / 2 - gammaln(half)) * special.hyp0f1(half, nc * near / 4) / 2
    return np.where(is_near & (x >= 0), (near / 2) ** (half - 1) * rest, _ncx2_pdf(x, df, nc))


def _ncx2_pdf_in_x(x: Array, df: Array, nc: Array) -> Array:
    own = _ncx2_pdf(x, df, nc)
    return (times((df - 2) / x, own) + nc / x * _ncx2_pdf(x, df + 2, nc) - own) / 2


def log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the normal distribution's mass from `a` to `b`, however far out they are."""
    a, b = np.where(a > OFF_CENTRE, -b, a), np.where(a > OFF_CENTRE, -a, b)
    central = np.log((special.erf(b / math.sqrt(2)) - special.erf(a / math.sqrt(2))) / 2)
    upto_a, upto_b = special.log_ndtr(a), special.log_ndtr(b)
    return np.where(b > -OFF_CENTRE, central, upto_b + np.log(-np.expm1(upto_a - upto_b)))


def _ndtri_exp(y: Array) -> Array:
    return math.sqrt(math.pi / 2) * special.erfcx(-special.ndtri_exp(y) / math.sqrt(2))


like(private("_nbinom_mean"), lambda n, p: n * (1 - p) / p)
like(private("_nbinom_variance"), lambda n, p: n * (1 - p) / p**2)
derivative(special.ndtri_exp, _ndtri_exp)
like(private("_cauchy_ppf"), lambda p, loc, scale: loc - scale / np.tan(math.pi * p))
like(private("_cauchy_isf"), lambda p, loc, scale: loc + scale / np.tan(math.pi * p))
derivative(private("_cosine_cdf"), lambda x: (abs(x) < math.pi) * np.cos(x / 2) ** 2 / math.pi)
_inverts(private("_cosine_invcdf"), private("_cosine_cdf"))
_inverts(private("_invgauss_ppf"), functools.partial(_inverse_gaussian, 1))
_inverts(private("_invgauss_isf"), functools.partial(_inverse_gaussian, -1))
like(private("_skewnorm_cdf"), functools.partial(_skew_normal, 1))
_inverts(private("_skewnorm_ppf"), functools.partial(_skew_normal, 1))
_inverts(private("_skewnorm_isf"), functools.partial(_skew_normal, -1))
_inverts(special.tklmbda, _tukey_quantile, is_cdf=True)
if (_ncx2_pdf := private("_ncx2_pdf")) is not None:
    derivative(
        _ncx2_pdf,
        _ncx2_pdf_in_x,
        "degrees of freedom",
        lambda x, df, nc: (_ncx2_pdf(x, df + 2, nc) - _ncx2_pdf(x, df, nc)) / 2,
    )
    _noncentral(special.chndtr, 1)
    _noncentral(private("_ncx2_sf"), -1)
    _inverts(special.chndtrix, special.chndtr)
    _inverts(private("_ncx2_isf"), private("_ncx2_sf"))
