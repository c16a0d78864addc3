"""What runs a search for a root or an optimum: SciPy's solver, on compiled functions."""

import enum
import functools
import itertools
from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.solvers import pickled
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR, input_types, leaf_types
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.control.templates import Slot, Template
from pyjdiff._transforms.jacobians import hessian
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.solvers.callbacks import Evaluator, apply_program, compiled_derivative

#: The whole numbers of a report that a program holds. It has -1 for those that a solver lacks.
COUNTS = ("status", "nit", "nfev", "njev", "iterations", "function_calls")
_FITTERS = (optimize.least_squares, optimize.leastsq)
_MINIMISERS = (optimize.minimize, optimize.minimize_scalar)


class Derivative(enum.Enum):
    """An option such as `jac`, for which SciPy gets this exact derivative of the function."""

    FIRST = 1, False
    SECOND = 2, False
    JACOBIAN = 0, True
    HESSIAN = 1, True

    def of(self, program: IR, shared: list[Any]) -> Function:
        of_sums, is_jacobian = self.value
        f = compiled_derivative(program, of_sums, is_jacobian)

        def at(x: Any) -> Any:
            value = f(np.array(x, float).ravel(), *shared)
            return value if is_jacobian else value.reshape(np.shape(x))[()]

        return at


@functools.lru_cache(maxsize=128)
def _weighted_hessian(program: IR) -> Function:
    return jit(hessian(lambda x, weights, *shared: weights @ apply_program(program, x, *shared)))


def _made(recipe: dict[str, Any], program: IR, shared: list[Any]) -> Any:
    """A constraint as SciPy takes it, with exact derivatives."""
    cls = recipe.pop("class")
    if cls is not optimize.LinearConstraint:
        recipe |= {"fun": Evaluator(program, shared, 1)}
        recipe |= {"jac": Derivative.JACOBIAN.of(program, shared)}
    if recipe.pop("hess", False):
        recipe["hess"] = lambda x, weights: _weighted_hessian(program)(x, weights, *shared)
    return cls(**recipe)


class Search(HostFunction):
    """Its operands are those of the `options`, and then the shared ones of each of the `functions`.

    These are programs of one vector: the solver's function if it takes one, and its constraints.
    The solution is followed by so many `extras`: the marginals of `linprog`, or an active mask.
    """

    accuracy = 1e-8

    def __init__(
        self, solver: Function, functions: tuple[IR, ...], options: Template, extras: int
    ) -> None:
        key = solver, functions, options.structure, pickled(options.leaves), extras
        super().__init__(name_of(solver), key)
        self._solver, self._functions, self._options = solver, functions, options
        counts = [len(input_types(function)) - 1 for function in functions]
        start = sum(type(leaf) is Slot for leaf in options.leaves)
        self._ends, self._extras = list(itertools.accumulate(counts, initial=start)), extras

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        report = self.report(operands)
        counts = [-1 if report.get(name) is None else report[name] for name in COUNTS]
        parts = [report["x"]]
        if "eqlin" in report:
            parts += [report[name].marginals for name in ("lower", "upper", "ineqlin", "eqlin")]
        elif self._extras:
            parts.append(report.get("active_mask", np.zeros(self._extras)))
        return [np.concatenate(parts, None, dtype=float), np.array(counts, np.int64)]

    def report(self, operands: list[Any]) -> dict[str, Any]:
        """SciPy's, with the solution as `x`."""
        options = self._options.filled(operands)
        shared = [operands[start:stop] for start, stop in itertools.pairwise(self._ends)]
        result = self._call(options, shared) if shared else self._solver(**options)
        report, has_converged, reason = _outcome(result)
        if not has_converged:
            cause = f"{self.name} did not converge: {' '.join(str(reason).split())}"
            way_out = "Start it nearer the solution, or allow it more iterations."
            if self._solver is optimize.linprog:
                way_out = "Make the problem feasible and bounded, or allow it more iterations."
            raise Unsolved(cause, way_out)
        return report

    def _call(self, options: dict[str, Any], shared: list[list[Any]]) -> Any:
        solver, evaluate = self._solver, Evaluator(self._functions[0], shared[0], 1)
        for name, option in options.items():
            if type(option) is Derivative:
                options[name] = option.of(self._functions[0], shared[0])
        if "constraints" in options:
            recipes = options["constraints"]
            options["constraints"] = list(map(_made, recipes, self._functions[1:], shared[1:]))
        if type(bounds := options.get("bounds")) is dict:
            options["bounds"] = bounds.pop("class")(**bounds)
        if solver is optimize.curve_fit:  # its data are in the function already
            if callable(slopes := options["jac"]):
                options["jac"] = lambda _, *x: slopes(x)
            zeros = np.zeros(next(leaf_types(self._functions[0].output_type)).shape)
            return solver(lambda _, *x: evaluate(x), zeros, zeros, **options)

        def f(x: Any) -> Any:
            values = evaluate(np.ravel(x))
            if solver in _MINIMISERS:
                return values[0]
            return values if solver in _FITTERS else values.reshape(np.shape(x))[()]

        return solver(f, **options)


def _outcome(result: Any) -> tuple[dict[str, Any], bool, Any]:
    """The report in a solver's full output, whether it has converged, and if not, why."""
    match result:
        case (optimize.RootResults() as report) | (_, optimize.RootResults() as report):
            return {**report, "x": report.root}, report.converged, report.flag
        case optimize.OptimizeResult():
            return result, result.success, result.message
        case tuple((x, float())):  # of `nnls`, which raises by itself
            return {"x": x}, True, None
        case (x, report, status, message):  # of `fsolve`
            return {**report, "x": x}, status == 1, message
        case (x, _, report, message, status):  # of `leastsq` and `curve_fit`
            return {**report, "x": x, "status": status}, status in (1, 2, 3, 4), message
        case (x, converged, _):  # of `newton` on an array
            return {"x": x}, converged.all(), f"it failed for {np.sum(~converged)} element(s)."
    return {"x": result}, True, None  # `fixed_point` raises by itself
