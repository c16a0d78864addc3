"""The distributions of `scipy.stats` whose variable is a vector."""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import gammaln

from pyjdiff._capture.callees import with_hooks
from pyjdiff._capture.lookup import get_attribute
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.densities import is_count
from pyjdiff._ext.scipy.probabilities import LOG_ROOT_TWO_PI, log_student
from pyjdiff._ir.primitives import LOWER
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import holds_differentiated, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float, stopped, times
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import (
    HANDLERS,
    Array,
    Function,
    NoRule,
    implements,
    implements_rounding,
)
from pyjdiff._numpy.linalg import solve_matrices
from pyjdiff._numpy.plain import call_without_rule, run_plain

#: SciPy takes a covariance for singular when its eigenvalues are further apart than this.
_SMALLEST_RATIO = 1e6 * np.finfo(np.float64).eps

#: What a frozen Student distribution keeps of its shape matrix.
_SHAPE_INFO = type(stats.multivariate_t().shape_info)


# Normal and Student


def _whitening(cov: Any, centre: Any) -> tuple[Array, Array]:
    """The matrix that whitens rows of deviations, and the logarithm of the determinant of `cov`."""
    if isinstance(cov, (stats.Covariance, _SHAPE_INFO)):
        matrix = cov.U if type(cov) is _SHAPE_INFO else cov.whiten(np.eye(cov.shape[-1]))
        if np.shape(matrix) != (cov.rank, cov.rank):
            raise NoRule("a singular covariance")
        return matrix, cov.log_pdet
    cov = as_double(1 if cov is None else cov)
    dimension = as_double(centre).size if centre is not None else len(cov) if cov.ndim == 2 else 1
    identity = np.eye(dimension)
    cov = cov.reshape(1, 1) if dimension == 1 else cov if cov.ndim == 2 else cov * identity
    guard_finite(cov)
    spectrum = np.linalg.eigvalsh(stopped(cov))
    require(spectrum[0] > _SMALLEST_RATIO * spectrum[-1], "a singular covariance")
    root = np.linalg.cholesky(cov)
    return solve_matrices(root, identity, LOWER).T, 2 * np.sum(np.log(np.diagonal(root)))


def _elliptical(is_log: bool, x: Any, centre: Any, cov: Any, df: Any) -> Array:
    """Student's density, or without `df` the normal one."""
    x, (whitener, log_determinant) = np.atleast_1d(as_double(x)), _whitening(cov, centre)
    dimension = len(whitener)
    x = x[:, None] if x.ndim == 1 and dimension == 1 else x
    white = (x - (np.zeros(dimension) if centre is None else as_double(centre).ravel())) @ whitener
    distance = np.sum(white * white, -1)
    if df is None:
        density = -distance / 2 - dimension * LOG_ROOT_TWO_PI
    else:
        require(as_double(df) > 0, "degrees of freedom that are not positive")
        density = log_student(distance, as_double(df), dimension)
    density = np.squeeze(density - log_determinant / 2)
    return density if is_log else np.exp(density)


def _normal(
    is_log: bool, x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False
) -> Array:
    return _elliptical(is_log, x, mean, cov, None)


@implements_rounding(stats.multivariate_normal.entropy)
def _normal_entropy(mean: Any = None, cov: Any = 1) -> Array:
    """SciPy's eigenvalues would have no second derivatives where they are repeated."""
    whitener, log_determinant = _whitening(cov, mean)
    return len(whitener) * (LOG_ROOT_TWO_PI + 0.5) + log_determinant / 2


def _student(
    is_log: bool, x: Any, loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: Any = False
) -> Array:
    return _elliptical(is_log, x, loc, shape, 1 if df is None else df)


# On the simplex


def _product_of_powers(log_rest: Array, bases: Array, exponents: Array, is_log: bool) -> Array:
    """`exp(log_rest)` times the product of powers along the last axis."""
    logarithms = times(exponents, np.log(bases))
    if is_log:
        return log_rest + np.sum(logarithms, -1)
    # Where a base is zero the density may still have a slope, which exp(log) would lose.
    vanishing = np.prod(np.where(bases == 0, bases**exponents, 1), -1)
    return vanishing * np.exp(log_rest + np.sum(np.where(bases == 0, 0, logarithms), -1))


def _dirichlet(is_log: bool, x: Any, alpha: Any) -> Array:
    x, alpha = as_float(x), as_double(alpha)
    if len(x) < len(alpha):
        x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
    x = np.moveaxis(x, 0, -1)
    require(~((alpha <= 0) | (x < 0) | (x > 1) | ((x == 0) & (alpha < 1))), "these values")
    require(~(abs(np.sum(x, -1) - 1) > 1e-9), "a point off the simplex")
    log_scale = gammaln(np.sum(alpha)) - np.sum(gammaln(alpha))
    return np.squeeze(_product_of_powers(log_scale, as_double(x), alpha - 1, is_log))


def _multinomial(is_log: bool, x: Any, n: Any, p: Any) -> Array:
    tolerance = 256 * np.finfo(as_float(p).dtype).eps
    x, n, p = as_double(x), np.trunc(as_double(n)), as_double(p)
    # What SciPy does with these differs from version to version.
    require(~(abs(np.sum(p, -1) - 1) > tolerance), "probabilities that do not sum to 1")
    mass = _product_of_powers(gammaln(n + 1) - np.sum(gammaln(x + 1), -1), p, x, is_log)
    is_possible = np.all(is_count(x), -1) & (np.sum(x, -1) == n)
    mass = np.where(is_possible, mass, -np.inf if is_log else 0)
    return np.where((n < 0) | np.any((p < 0) | (p > 1), -1), np.nan, mass)


class _Frozen:
    """A distribution with traced parameters, which SciPy's own frozen classes would convert."""

    def __init__(self, distribution: Any, /, *args: Any, **kwargs: Any) -> None:
        run_plain(distribution, *peek_all(args), **peek_all(kwargs))
        given = inspect.signature(distribution).bind(*args, **kwargs).arguments
        self._distribution = distribution
        self._parameters = {name: _as_kept(name, value) for name, value in given.items()}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._distribution, name, None)
        if method is None or method not in HANDLERS:
            if holds_differentiated(self._parameters):
                return get_attribute(with_hooks(self._distribution)(**self._parameters), name)
            title = f"The {name} of a frozen distribution"
            return getattr(call_without_rule(self._distribution, title, (), self._parameters), name)
        accepted = inspect.signature(method).parameters
        parameters = {key: value for key, value in self._parameters.items() if key in accepted}
        return lambda *args, **kwargs: dispatch(method, args, parameters | kwargs)


def _as_kept(name: str, value: Any) -> Any:
    """SciPy keeps a location or `alpha` of float64 itself, and so sees later writes into it."""
    if not isinstance(value, (np.ndarray, list)):
        return value
    array = as_array(value)
    is_shared = name == "alpha" or (name in ("mean", "loc") and array.dtype == np.float64)
    return array if is_shared and isinstance(value, np.ndarray) else array.copy()


def _define(distribution: Any, example: Any, density: Function, *attributes: str) -> None:
    """The parameters of `density` are these `attributes` of SciPy's frozen `example`."""

    def of_frozen(is_log: bool, frozen: Any, x: Any) -> Array:
        return density(is_log, x, *(getattr(frozen, attribute) for attribute in attributes))

    implements(distribution, direct=True)(functools.partial(_Frozen, distribution))
    name = "pmf" if distribution is stats.multinomial else "pdf"
    for is_log, method in ((False, name), (True, f"log{name}")):
        implements_rounding(getattr(distribution, method))(functools.partial(density, is_log))
        implements_rounding(getattr(type(example), method))(functools.partial(of_frozen, is_log))


_define(stats.multivariate_normal, stats.multivariate_normal(), _normal, "mean", "cov_object")
_define(stats.multivariate_t, stats.multivariate_t(), _student, "loc", "shape_info", "df")
_define(stats.dirichlet, stats.dirichlet([1, 1]), _dirichlet, "alpha")
_define(stats.multinomial, stats.multinomial(1, [0.5, 0.5]), _multinomial, "n", "p")
