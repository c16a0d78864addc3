"""Least squares: `least_squares`, `leastsq`, `curve_fit`, `nnls` and `lsq_linear`."""

import inspect
from typing import Any

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.arrays import require_finite
from pyjdiff._ext.scipy.constraints import dense_matrix, limits_of
from pyjdiff._ext.scipy.searches import Derivative
from pyjdiff._ext.scipy.solutions import Options, Solution, take_function, traced
from pyjdiff._ext.scipy.solvers import adapts, refuse_options
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import map_tracers
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import Tracer, freeze_ignoring_gradient
from pyjdiff._transforms.gradients import grad, stop_gradient
from pyjdiff._transforms.jacobians import jacobian
from pyjdiff._transforms.solvers.callbacks import real_array

_LOSSES: dict[str, Function] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}
_EPSILON = np.finfo(float).eps
_CONVERGED = "The solution converged."


def _take_bounds(options: Options, size: int) -> tuple[Array, Array] | None:
    if "bounds" in options:
        options["bounds"] = limits_of(options["bounds"], size)
    return options.get("bounds")


class _Fit:
    """The least cost of the residuals `f`, by a solver with the options of `least_squares`."""

    def __init__(self, solver: Function, options: Options, f: Function, guess: Array) -> None:
        refuse_options(options, "callback")
        if (loss := options.get("loss", "linear")) not in _LOSSES:
            raise NoRule("this loss")
        self._loss, self._scale = loss, real_array(options.get("f_scale", 1.0))
        bounds, self.residuals = _take_bounds(options, guess.size), traced(solver, f, guess)
        extras = guess.size * (solver is optimize.least_squares)
        self.found = Solution(solver, options, guess.size, self.residuals, extras=extras)
        optimum = self.found.minimises(self.cost, bounds)
        self.sides = self.found.extras if optimum is None else optimum.sides

    def _total(self, residuals: Array) -> Array:
        return self._scale**2 * np.sum(_LOSSES[self._loss]((residuals / self._scale) ** 2)) / 2

    def cost(self, x: Array) -> Array:
        return self._total(self.residuals(x))

    def jacobian(self, x: Array) -> Array:
        """SciPy weights each row by the root of the curvature of the loss, if positive."""
        slopes = jacobian(self.residuals)(x)
        if self._loss == "linear":
            return slopes
        curvatures = grad(lambda r: np.sum(grad(self._total)(r)))(self.residuals(x))
        return np.sqrt(np.maximum(curvatures, _EPSILON))[:, None] * slopes

    def covariance(self) -> Array:
        """For residuals of unit variance. The normal equations would lose half of its digits."""
        slopes = self.jacobian(self.found.x)
        if len(slopes) < self.found.x.size:
            raise NoRule("fewer points than parameters")
        triangle: Array = np.linalg.qr(stop_gradient(slopes), "r")
        squares = triangle**2
        require(np.diag(squares) > 1e-28 * np.sum(squares, 0), "a singular Jacobian")
        # Any constant basis gives the same result, and in this one the columns are orthonormal.
        columns = slopes @ (basis := np.linalg.inv(triangle))
        return basis @ np.linalg.solve(columns.T @ columns, basis.T)

    def report(self) -> tuple[Any, str, Any]:
        """The last three parts of a full output."""
        return self.found.result({"fvec": self.residuals}), _CONVERGED, self.found.field("status")


@adapts(optimize.least_squares)
def _least_squares(solver: Function, options: Options) -> Any:
    f = take_function(options, "fun", spreads=True)
    options["x0"] = guess = np.atleast_1d(real_array(options["x0"]))
    options["jac"] = Derivative.JACOBIAN if options.get("jac_sparsity") is None else "2-point"
    fit = _Fit(solver, options, f, guess)
    derived: dict[str, Function] = {"fun": fit.residuals, "jac": fit.jacobian}
    derived |= {"cost": fit.cost, "grad": grad(fit.cost)}
    mask = fit.sides.astype(int)
    return fit.found.result(derived, x=fit.found.x.copy(), success=True, active_mask=mask)


@adapts(optimize.leastsq)
def _leastsq(solver: Function, options: Options) -> Any:
    f, is_full = take_function(options, "func"), options.get("full_output")
    options["x0"] = guess = real_array(options["x0"]).ravel()
    options |= {"Dfun": Derivative.JACOBIAN, "col_deriv": False, "full_output": True}
    fit = _Fit(solver, options, f, guess)
    x = fit.found.x.copy()
    return (x, fit.covariance(), *fit.report()) if is_full else (x, fit.found.field("status"))


def _first_guess(model: Function, bounds: Any) -> Array:
    """Ones, or else the middle of two bounds, or one away from a single bound."""
    kinds = [parameter.kind for parameter in inspect.signature(model).parameters.values()]
    size = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
    if size < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    low, high = stop_gradient(limits_of(bounds, size))
    with np.errstate(invalid="ignore"):
        above = np.where(np.isfinite(high), (low + high) / 2, low + 1)
    return np.where(np.isfinite(low), above, np.where(np.isfinite(high), high - 1, 1.0))


def _take_data(options: Options) -> tuple[Any, Array, Any]:
    """`xdata`, `ydata` and `sigma`, without the points that are to be omitted."""
    x, y, sigma = options.pop("xdata"), real_array(options.pop("ydata")), options.pop("sigma", None)
    is_array = isinstance(x, (list, tuple, np.ndarray, Tracer))
    x, sigma = real_array(x) if is_array else x, sigma if sigma is None else real_array(sigma)
    policy, checks = options.pop("nan_policy", None), options.pop("check_finite", None)
    if policy not in (None, "raise", "omit") or not y.size:
        raise NoRule("this nan_policy, or no data")
    if policy == "omit" and not checks:
        is_missing = np.isnan(y) | np.isnan(x := real_array(x)).reshape(-1, x.shape[-1]).any(0)
        kept = np.flatnonzero(~map_tracers(freeze_ignoring_gradient, is_missing))
        if sigma is not None and sigma.ndim:
            sigma = sigma[kept] if sigma.ndim == 1 else sigma[kept][:, kept]
        x, y = x[..., kept], y[kept]
    elif checks or checks is None or policy:
        require_finite(y, *[x] * is_array)
    return x, y, sigma


@adapts(optimize.curve_fit)
def _curve_fit(solver: Function, options: Options) -> Any:
    given, is_absolute = options.pop("f"), options.pop("absolute_sigma", False)
    is_full, model, (x, y, sigma) = (
        options.get("full_output"),
        intercept(given),
        _take_data(options),
    )
    if (guess := options.get("p0")) is None:
        guess = _first_guess(given, options.get("bounds", (-np.inf, np.inf)))
    options["p0"] = guess = np.atleast_1d(real_array(guess))
    whitening = None
    if sigma is not None and sigma.size != 1 and sigma.shape != (y.size,):
        if sigma.shape != (y.size, y.size):
            raise ValueError("`sigma` has incorrect shape.")
        whitening = np.linalg.inv(np.linalg.cholesky(sigma))

    def residuals(parameters: Array) -> Array:
        errors = real_array(model(x, *parameters)) - y
        if whitening is not None:
            return whitening @ errors
        return errors if sigma is None else errors / sigma

    options.pop("col_deriv", None)
    options["jac"] = Derivative.JACOBIAN if options.get("jac_sparsity") is None else "2-point"
    fit = _Fit(solver, options | {"full_output": True}, residuals, guess)
    best, freedom = fit.found.x, fit.residuals.size - guess.size
    if is_absolute:
        covariance = fit.covariance()
    elif freedom > 0:
        covariance = fit.covariance() * (2 * fit.cost(best) / freedom)
    else:
        covariance = np.full((guess.size, guess.size), np.inf)
    return (best.copy(), covariance, *fit.report()) if is_full else (best.copy(), covariance)


@adapts(optimize.nnls, optimize.lsq_linear)
def _linear(solver: Function, options: Options) -> Any:
    if isinstance(options["A"], LinearOperator):
        raise NoRule("a LinearOperator")
    options["A"], options["b"] = dense_matrix(options["A"]), real_array(options["b"])
    matrix, target = np.atleast_2d(options["A"]), options["b"].ravel()
    size, is_nnls = matrix.shape[1], solver is optimize.nnls
    bounds = limits_of((0, np.inf), size) if is_nnls else _take_bounds(options, size)
    found = Solution(solver, options, size, extras=0 if is_nnls else size)

    def cost(x: Array) -> Array:
        return np.sum((matrix @ x - target) ** 2) / 2

    optimum = found.minimises(cost, bounds)
    x, residuals = found.x.copy(), matrix @ found.x - target
    if is_nnls:
        return x, np.linalg.norm(residuals)
    mask = found.extras if optimum is None else optimum.sides.astype(float)
    return found.result({}, x=x, fun=residuals, cost=cost(x), active_mask=mask, success=True)
