"""`scipy.optimize`: roots and minima, which SciPy finds and `implicit` differentiates."""

from collections import namedtuple
from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.constraints import dense_matrix, limits_of, limits_of_pairs
from pyjdiff._ext.scipy.optimality import Rows
from pyjdiff._ext.scipy.searches import Derivative
from pyjdiff._ext.scipy.solutions import Options, Solution, linear_function, take_function, traced
from pyjdiff._ext.scipy.solvers import Result, adapts, inside, refuse_options
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import PYTHON_NUMBER, wrap
from pyjdiff._transforms.gradients import grad
from pyjdiff._transforms.solvers.callbacks import Callback, real_array, trace_callback
from pyjdiff._transforms.solvers.implicit import as_root

#: Beyond this many, the elements of an array that `newton` solves for must be separate equations.
_MAX_COUPLED = 64
_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
#: SciPy warns that these methods cannot handle bounds, or constraints, and goes on without them.
_WITHOUT_BOUNDS = ("cg", "bfgs", "newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact")
_WITHOUT_CONSTRAINTS = (*_WITHOUT_BOUNDS, "nelder-mead", "powell", "l-bfgs-b", "tnc")

_ArrayRoots = namedtuple("_ArrayRoots", "root converged zero_der")


def _solved(
    solver: Function,
    options: Options,
    function: Callback,
    guess: Array,
    equations: Function | None = None,
) -> Solution:
    """With the derivatives of a root of `equations`, or without those of `function` itself."""
    name, size = name_of(solver), guess.size
    residual = trace_callback(equations, [guess.ravel()], name) if equations else function
    if residual.size != size:
        raise NoRule(f"{residual.size} equations for {size} unknowns")
    found = Solution(solver, options, size, function)
    are_separate = solver is optimize.newton and size > _MAX_COUPLED
    found.x = as_root(found.x, residual, is_elementwise=are_separate)
    return found


def _root_result(solver: Function, options: Options, f: Function, guess: Array) -> Result:
    """What `root_scalar` returns, and the full output of the other solvers of one equation."""
    found = _solved(solver, options, traced(solver, f, guess), guess)
    if solver is optimize.newton:
        root = found.x.reshape(guess.shape) if guess.ndim else found.x[0]
    else:
        root = wrap(operand(found.x.reshape(())), PYTHON_NUMBER)
    return found.result({}, root=root, converged=True, flag="converged")


@adapts(optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748)
def _bracketed(solver: Function, options: Options) -> Any:
    f, guess = take_function(options, "f"), inside(options["a"], options["b"])
    result = _root_result(solver, options | {"full_output": True}, f, guess)
    return (result.root, result) if options.get("full_output") else result.root


@adapts(optimize.root_scalar)
def _root_scalar(solver: Function, options: Options) -> Any:
    f = take_function(options, "f", fprime=Derivative.FIRST, fprime2=Derivative.SECOND)
    if options.get("fprime2") is Derivative.SECOND and options.get("fprime") is None:
        options["fprime"] = Derivative.FIRST
    bracket = options.get("bracket")
    guess = real_array(options["x0"]) if bracket is None else inside(*bracket[:2])
    return _root_result(solver, options, f, guess)


@adapts(optimize.newton)
def _newton(solver: Function, options: Options) -> Any:
    f = take_function(
        options, "func", spreads=True, fprime=Derivative.FIRST, fprime2=Derivative.SECOND
    )
    options["x0"] = guess = real_array(options["x0"])
    result = _root_result(solver, options | {"full_output": True}, f, guess)
    if options.get("full_output") and guess.size > 1:
        return _ArrayRoots(result.root, np.ones(guess.shape, bool), np.zeros(guess.shape, bool))
    return (result.root, result) if options.get("full_output") else result.root


@adapts(optimize.fsolve)
def _fsolve(solver: Function, options: Options) -> Any:
    f = take_function(options, "func", fprime=Derivative.JACOBIAN)
    options["x0"] = guess = real_array(options["x0"]).ravel()
    if options.get("fprime"):
        options.pop("band", None)
    function = traced(solver, f, guess)
    found = _solved(solver, options | {"full_output": True, "col_deriv": 0}, function, guess)
    if not options.get("full_output"):
        return found.x
    return found.x.copy(), found.result({"fvec": function}), 1, "The solution converged."


@adapts(optimize.root)
def _root(solver: Function, options: Options) -> Any:
    refuse_options(options, "callback")
    f, guess = take_function(options, "fun", jac=Derivative.JACOBIAN), real_array(options["x0"])
    is_minpack = options.get("method", "hybr").lower() in ("hybr", "lm")
    options["x0"] = guess = guess.ravel() if is_minpack else guess
    if "col_deriv" in (options.get("options") or {}):
        options["options"] = options["options"] | {"col_deriv": 0}
    function = traced(solver, f, guess)
    found = _solved(solver, options, function, guess)
    return found.result({"fun": function}, x=found.x.reshape(guess.shape).copy(), success=True)


@adapts(optimize.fixed_point)
def _fixed_point(solver: Function, options: Options) -> Any:
    f = take_function(options, "func", spreads=True)
    options["x0"] = guess = real_array(options["x0"])
    step = traced(solver, f, guess)
    if step.size != guess.size:
        raise NoRule("a function whose result has another shape than x0")
    return _solved(solver, options, step, guess, lambda x: step(x) - x).x.reshape(guess.shape)


def _objective(solver: Function, f: Function, guess: Array) -> Callback:
    function = traced(solver, f, guess)
    if function.size != 1:
        raise ValueError("The user-provided objective function must return a scalar value.")
    return function


def _constraint(solver: Function, given: Any, number: int, guess: Array) -> tuple[Rows, Options]:
    """Its rows, and what `Search` makes it from again."""
    name = f"row {{}} of constraint {number}"
    if isinstance(given, dict):
        function = traced(solver, take_function(dict(given), "fun", spreads=True), guess)
        high = 0.0 if given["type"].lower() == "eq" else np.inf
        return Rows(name, function, 0.0, high), {"class": dict, "type": given["type"]}
    if isinstance(given, optimize.LinearConstraint):
        recipe = {"class": optimize.LinearConstraint, "A": dense_matrix(given.A)}
        function = linear_function(recipe["A"], guess, name_of(solver))
    elif isinstance(given, optimize.NonlinearConstraint):
        recipe = {"class": optimize.NonlinearConstraint, "hess": callable(given.hess)}
        function = traced(solver, take_function({"fun": given.fun}, "fun"), guess)
    else:
        raise TypeError(f"Constraint {number} is no dict, LinearConstraint or NonlinearConstraint.")
    low, high = limits_of(given, function.size)
    recipe |= {"lb": low, "ub": high, "keep_feasible": given.keep_feasible}
    return Rows(name, function, low, high), recipe


def _take_bounds(options: Options, size: int) -> tuple[Array, Array] | None:
    if (bounds := options.get("bounds")) is None:
        return None
    if isinstance(bounds, optimize.Bounds):
        low, high = limits_of(bounds, size)
        recipe = {"lb": low, "ub": high, "keep_feasible": bounds.keep_feasible}
        options["bounds"] = {"class": optimize.Bounds, **recipe}
    else:
        low, high = limits_of_pairs(bounds, size)
        options["bounds"] = np.stack([low, high], 1)
    return low, high


@adapts(optimize.minimize)
def _minimize(solver: Function, options: Options) -> Any:
    refuse_options(options, "callback")
    if options.pop("hessp", None) is not None or callable(options.get("hess")):
        options["hess"] = Derivative.HESSIAN
    options["x0"] = guess = np.atleast_1d(real_array(options["x0"]))
    function = _objective(solver, take_function(options, "fun", jac=Derivative.FIRST), guess)
    method, bounds = str(options.get("method")).lower(), _take_bounds(options, guess.size)
    options["jac"] = None if method in _WITHOUT_GRADIENT else Derivative.FIRST
    given = options.get("constraints") or []
    given = given if isinstance(given, (list, tuple)) else [given]
    pairs = [_constraint(solver, x, i, guess) for i, x in enumerate(given)]
    constraints, options["constraints"] = [x for x, _ in pairs], [recipe for _, recipe in pairs]
    found = Solution(solver, options, guess.size, function, *(c.function for c in constraints))
    optimum = found.minimises(
        lambda x: function(x)[0],
        None if method in _WITHOUT_BOUNDS else bounds,
        [] if method in _WITHOUT_CONSTRAINTS else constraints,
    )
    derived = {"grad" if method == "trust-constr" else "jac": grad(lambda x: function(x)[0])}
    if optimum and method in ("none", "slsqp") and given and all(type(x) is dict for x in given):
        sizes = [rows.function.size for rows in constraints]
        order = np.argsort(np.repeat([rows.high for rows in constraints], sizes), kind="stable")
        derived["multipliers"] = lambda x: optimum.marginals()[x.size + order]  # equalities first
    return found.result(derived, x=found.x.copy(), fun=function(found.x)[0], success=True)


@adapts(optimize.minimize_scalar)
def _minimize_scalar(solver: Function, options: Options) -> Any:
    f, bounds = take_function(options, "fun"), options.get("bounds")
    ends = options.get("bracket") if bounds is None else bounds
    function = _objective(solver, f, inside(*((0, 1) if ends is None else ends[:2])))
    found = Solution(solver, options, 1, function)
    found.minimises(lambda x: function(x)[0], None if bounds is None else limits_of(bounds, 1))
    derived = {"jac": grad(lambda x: function(x)[0])}
    return found.result(derived, x=found.x[0], fun=function(found.x)[0], success=True)


@adapts(optimize.fminbound, optimize.brent, optimize.golden)
def _older_scalar_minimiser(solver: Function, options: Options) -> Any:
    """Each is a method of `minimize_scalar`."""
    refuse_options(options, "full_output")
    call: Options = {"fun": options.pop("func"), "args": options.pop("args", ())}
    if solver is optimize.fminbound:
        call |= {"method": "bounded", "bounds": (options.pop("x1"), options.pop("x2"))}
        names = {"xtol": "xatol", "maxfun": "maxiter"}
    else:
        call |= {"method": solver.__name__, "bracket": options.pop("brack", None)}
        names = {"tol": "xtol"}
    options.pop("disp", None)
    call["options"] = {names.get(name, name): value for name, value in options.items()}
    return _minimize_scalar(optimize.minimize_scalar, call).x
