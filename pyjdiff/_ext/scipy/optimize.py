"""`scipy.optimize`: roots and optima, which SciPy finds and `implicit` differentiates."""

import functools
from collections import namedtuple
from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._base.errors import name_of
from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.searches import COUNTS, MINIMISERS, Derivative, Search
from pyjdiff._ext.scipy.solvers import (
    Result,
    adapts,
    inside,
    must_run,
    plain_operands,
    refuse_options,
)
from pyjdiff._numpy.containers import holds_complex
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tape import value_of
from pyjdiff._trace.tracer import PYTHON_NUMBER, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.control.templates import split
from pyjdiff._transforms.gradients import grad
from pyjdiff._transforms.jacobians import jacobian
from pyjdiff._transforms.solvers.callbacks import Callback, call_host, real_array, trace_callback
from pyjdiff._transforms.solvers.implicit import ROOT_TOLERANCE, as_root

Options = dict[str, Any]

#: Minimisers stop when the objective levels out, which leaves its argument less exact than a root.
_OPTIMUM_TOLERANCE = 1e-2
#: Beyond this many, the elements of an array that `newton` solves for must be separate equations.
_MAX_COUPLED = 64
_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")

_ArrayRoots = namedtuple("_ArrayRoots", "root converged zero_der")


class _Solution:
    """The vector `x` that `solver` finds for `function`, from a `guess` of its size.

    It has the derivatives of a root of `equations`, or without those of `function` itself.
    """

    def __init__(
        self,
        solver: Function,
        options: Options,
        function: Callback,
        guess: Array,
        equations: Function | None = None,
    ) -> None:
        self._name, size = name_of(solver), guess.size
        residual = trace_callback(equations, [guess.ravel()], self._name) if equations else function
        if residual.size != size:
            raise NoRule(f"{residual.size} equations for {size} unknowns")
        if holds_complex(options):
            raise NoRule("complex numbers")
        template, own = split(options)
        self._operands = [*map(wrap, own), *function.shared, *residual.shared]
        self._search = Search(solver, function.program, residual.program, template)
        samples = np.empty(size), np.empty(len(COUNTS), np.int64)
        x, self._counts = call_host(self._search, self._operands, *samples)
        must_run(abs(self._counts[0]))
        tolerance = _OPTIMUM_TOLERANCE if solver in MINIMISERS else ROOT_TOLERANCE
        self.x = as_root(x, residual, tolerance, solver is optimize.newton and size > _MAX_COUPLED)

    @functools.cached_property
    def _report(self) -> dict[str, Any]:
        """SciPy's own, from solving again for the traced values."""
        values = [np.array(value_of(operand(x))) for x in self._operands]
        with outside_any_trace():
            return self._search.report(values)

    def _field(self, name: str) -> Any:
        if name in COUNTS:
            count = operand(self._counts[COUNTS.index(name)])
            if value_of(count) < 0:
                raise KeyError(name)
            return wrap(count, PYTHON_NUMBER)
        value = self._report[name]
        if not isinstance(value, str):
            is_discrete = np.asarray(value).dtype.kind in "biu"
            way_out = "Work it out from the solution, such as with pjd.jacobian or pjd.hessian."
            plain_operands(self._operands, f"The {name} of {self._name}", way_out, is_discrete)
        return value

    def result(self, derived: dict[str, Function], **fields: Any) -> Result:
        """A field in `derived` is that function of `x`, traced only if it is read."""
        return Result(fields, lambda n: derived[n](self.x) if n in derived else self._field(n))


def _function(options: Options, name: str, spreads: bool = False, **exact: Derivative) -> Function:
    """Take the user's function and its `args` out of `options`, and put in the `exact` derivatives.

    A solver that `spreads` takes any iterable for `args`, and the others only a tuple.
    """
    f, args = intercept(options.pop(name)), options.pop("args", ())
    args = tuple(args) if spreads or isinstance(args, tuple) else (args,)
    kwargs = options.pop("kwargs", None) or {}
    returns_more = any(options.get(key) is True for key in exact)
    for key, derivative in exact.items():
        if options.get(key) is True or callable(options.get(key)):
            options[key] = derivative
    return lambda x: f(x, *args, **kwargs)[0] if returns_more else f(x, *args, **kwargs)


def _traced(solver: Function, f: Function, guess: Array) -> Callback:
    """`f`, which takes arrays like `guess`, as a function of a vector."""
    return trace_callback(lambda x: f(x.reshape(guess.shape)[()]), [guess.ravel()], name_of(solver))


def _root_result(solver: Function, options: Options, f: Function, guess: Array) -> Result:
    """What `root_scalar` returns, and the full output of the other solvers of one equation."""
    found = _Solution(solver, options, _traced(solver, f, guess), guess)
    if solver is optimize.newton:
        root = found.x.reshape(guess.shape) if guess.ndim else found.x[0]
    else:
        root = wrap(operand(found.x.reshape(())), PYTHON_NUMBER)
    return found.result({}, root=root, converged=True, flag="converged")


@adapts(optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748)
def _bracketed(solver: Function, options: Options) -> Any:
    f, guess = _function(options, "f"), inside(options["a"], options["b"])
    result = _root_result(solver, options | {"full_output": True}, f, guess)
    return (result.root, result) if options.get("full_output") else result.root


@adapts(optimize.root_scalar)
def _root_scalar(solver: Function, options: Options) -> Any:
    f = _function(options, "f", fprime=Derivative.FIRST, fprime2=Derivative.SECOND)
    if options.get("fprime2") is Derivative.SECOND and options.get("fprime") is None:
        options["fprime"] = Derivative.FIRST
    bracket = options.get("bracket")
    guess = real_array(options["x0"]) if bracket is None else inside(*bracket[:2])
    return _root_result(solver, options, f, guess)


@adapts(optimize.newton)
def _newton(solver: Function, options: Options) -> Any:
    f = _function(options, "func", spreads=True, fprime=Derivative.FIRST, fprime2=Derivative.SECOND)
    options["x0"] = guess = real_array(options["x0"])
    result = _root_result(solver, options | {"full_output": True}, f, guess)
    if options.get("full_output") and guess.size > 1:
        return _ArrayRoots(result.root, np.ones(guess.shape, bool), np.zeros(guess.shape, bool))
    return (result.root, result) if options.get("full_output") else result.root


@adapts(optimize.fsolve)
def _fsolve(solver: Function, options: Options) -> Any:
    f = _function(options, "func", fprime=Derivative.JACOBIAN)
    options["x0"] = guess = real_array(options["x0"]).ravel()
    if options.get("fprime"):
        options.pop("band", None)
    function = _traced(solver, f, guess)
    found = _Solution(solver, options | {"full_output": True, "col_deriv": 0}, function, guess)
    if not options.get("full_output"):
        return found.x
    return found.x.copy(), found.result({"fvec": function}), 1, "The solution converged."


@adapts(optimize.root)
def _root(solver: Function, options: Options) -> Any:
    refuse_options(options, "callback")
    f, guess = _function(options, "fun", jac=Derivative.JACOBIAN), real_array(options["x0"])
    is_minpack = options.get("method", "hybr").lower() in ("hybr", "lm")
    options["x0"] = guess = guess.ravel() if is_minpack else guess
    if "col_deriv" in (options.get("options") or {}):
        options["options"] = options["options"] | {"col_deriv": 0}
    function = _traced(solver, f, guess)
    found = _Solution(solver, options, function, guess)
    return found.result({"fun": function}, x=found.x.reshape(guess.shape).copy(), success=True)


@adapts(optimize.fixed_point)
def _fixed_point(solver: Function, options: Options) -> Any:
    f = _function(options, "func", spreads=True)
    options["x0"] = guess = real_array(options["x0"])
    step = _traced(solver, f, guess)
    if step.size != guess.size:
        raise NoRule("a function whose result has another shape than x0")
    return _Solution(solver, options, step, guess, lambda x: step(x) - x).x.reshape(guess.shape)


def _minimum(solver: Function, options: Options, f: Function, guess: Array) -> Any:
    function = _traced(solver, f, guess)
    if function.size != 1:
        raise ValueError("The user-provided objective function must return a scalar value.")
    gradient = grad(lambda x: function(x)[0])
    found = _Solution(solver, options, function, guess, gradient)
    x = found.x.copy() if guess.ndim else found.x[0]
    return found.result({"jac": gradient}, x=x, fun=function(found.x)[0], success=True)


def _limits(bounds: Any, guess: Array) -> tuple[Any, Any]:
    """The arrays in a `Bounds`, which are operands of the search, as the object cannot be."""
    return np.broadcast_to(bounds.lb, guess.shape), np.broadcast_to(bounds.ub, guess.shape)


@adapts(optimize.minimize)
def _minimize(solver: Function, options: Options) -> Any:
    refuse_options(options, "constraints", "callback")
    if options.pop("hessp", None) is not None or callable(options.get("hess")):
        options["hess"] = Derivative.HESSIAN
    options["x0"] = guess = np.atleast_1d(real_array(options["x0"]))
    if isinstance(bounds := options.get("bounds"), optimize.Bounds):
        options["bounds"] = np.column_stack(_limits(bounds, guess))
    f = _function(options, "fun", jac=Derivative.FIRST)
    uses_gradient = str(options.get("method")).lower() not in _WITHOUT_GRADIENT
    options["jac"] = Derivative.FIRST if uses_gradient else None
    return _minimum(solver, options, f, guess)


@adapts(optimize.minimize_scalar)
def _minimize_scalar(solver: Function, options: Options) -> Any:
    f, ends = _function(options, "fun"), options.get("bounds")
    ends = options.get("bracket") if ends is None else ends
    return _minimum(solver, options, f, inside(*((0, 1) if ends is None else ends[:2])))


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


@adapts(optimize.leastsq)
def _leastsq(solver: Function, options: Options) -> Any:
    refuse_options(options, "full_output")
    f = _function(options, "func")
    options["x0"] = guess = real_array(options["x0"]).ravel()
    options |= {"Dfun": Derivative.JACOBIAN, "col_deriv": False, "full_output": True}
    function = _traced(solver, f, guess)
    found = _Solution(solver, options, function, guess, grad(lambda x: np.sum(function(x) ** 2)))
    return found.x, found.result({}).status


_LOSSES: dict[str, Function] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


@adapts(optimize.least_squares)
def _least_squares(solver: Function, options: Options) -> Any:
    refuse_options(options, "callback")
    if (loss := options.get("loss", "linear")) not in _LOSSES:
        raise NoRule("this loss")
    f, scale = _function(options, "fun", spreads=True), real_array(options.get("f_scale", 1.0))
    options["x0"] = guess = np.atleast_1d(real_array(options["x0"]))
    options["jac"] = Derivative.JACOBIAN if options.get("jac_sparsity") is None else "2-point"
    if isinstance(bounds := options.get("bounds"), optimize.Bounds):
        options["bounds"] = _limits(bounds, guess)
    function = _traced(solver, f, guess)

    def cost(x: Array) -> Array:
        return scale**2 * np.sum(_LOSSES[loss]((function(x) / scale) ** 2)) / 2

    found = _Solution(solver, options, function, guess, grad(cost))
    derived: dict[str, Function] = {"fun": function, "cost": cost, "grad": grad(cost)}
    if loss == "linear":  # SciPy rescales it for the others
        derived["jac"] = jacobian(function)
    inactive = np.zeros(guess.shape, int)
    return found.result(derived, x=found.x.copy(), success=True, active_mask=inactive)
