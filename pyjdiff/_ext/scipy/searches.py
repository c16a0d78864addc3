"""What runs a search for a root or an optimum: SciPy's solver, on compiled functions."""

import enum
from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.solvers import pickled
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.control.templates import Slot, Template
from pyjdiff._transforms.solvers.callbacks import Evaluator, compiled_derivative

#: The whole numbers of a report that a program holds. It has -1 for those that a solver lacks.
COUNTS = ("status", "nit", "nfev", "njev", "iterations", "function_calls")
_FITTERS = (optimize.least_squares, optimize.leastsq)
MINIMISERS = (optimize.minimize, optimize.minimize_scalar, *_FITTERS)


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


class Search(HostFunction):
    """Its operands are those of the `options`, and the shared ones of `function` and `equations`.

    Both are programs of one vector. SciPy calls the first, and the second is zero at a solution.
    """

    accuracy = 1e-8

    def __init__(self, solver: Function, function: IR, equations: IR, options: Template) -> None:
        key = solver, function, equations, options.structure, pickled(options.leaves)
        super().__init__(name_of(solver), key)
        self._solver, self._options = solver, options
        self._function, self._equations = function, equations
        start = sum(type(leaf) is Slot for leaf in options.leaves)
        self._shared = slice(start, start + sum(s.op == "input" for s in function.statements) - 1)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        report = self.report(operands)
        counts = [-1 if report.get(name) is None else report[name] for name in COUNTS]
        return [np.array(report["x"], float).ravel(), np.array(counts, np.int64)]

    def report(self, operands: list[Any]) -> dict[str, Any]:
        """SciPy's, with the solution as `x`."""
        solver, shared = self._solver, operands[self._shared]
        evaluate = Evaluator(self._function, shared, 1)
        options: dict[str, Any] = {
            name: option.of(self._function, shared) if type(option) is Derivative else option
            for name, option in self._options.filled(operands).items()
        }

        def f(x: Any) -> Any:
            values = evaluate(np.ravel(x))
            if solver in MINIMISERS:
                return values if solver in _FITTERS else values[0]
            return values.reshape(np.shape(x))[()]

        report, has_converged, reason = _outcome(solver(f, **options))
        if not has_converged:
            cause = f"{self.name} did not converge: {' '.join(str(reason).split())}"
            raise Unsolved(cause, "Start it nearer the solution, or allow it more iterations.")
        if (bounds := options.get("bounds")) is not None:
            # `minimize` has a pair for each element, in which None becomes NaN and so no bound.
            low, high = np.array(bounds, float).T if solver is optimize.minimize else bounds
            x = np.array(report["x"], float).ravel()
            self._check_bounds(x, low, high, operands[self._shared.stop :])
        return report

    def _check_bounds(self, x: Any, low: Any, high: Any, shared: list[Any]) -> None:
        """A solver may stop just short of a bound, so a Newton step must stay inside too."""
        slope = Evaluator(self._equations, shared, 1)(x)
        curvature = Derivative.JACOBIAN.of(self._equations, shared)(x)
        free = x - np.linalg.lstsq(np.nan_to_num(curvature), np.nan_to_num(slope))[0]
        is_active = (np.minimum(x, free) <= low) | (np.maximum(x, free) >= high)
        if is_active.any():
            raise Unsolved(
                f"The bounds of element {np.argmax(is_active)} are active at the optimum, and "
                "active bounds have no differentiation rule.",
                "Widen them, fix that element, or optimise a transformed one, such as a logarithm.",
            )


def _outcome(result: Any) -> tuple[dict[str, Any], bool, Any]:
    """The report in a solver's full output, whether it has converged, and if not, why."""
    match result:
        case (optimize.RootResults() as report) | (_, optimize.RootResults() as report):
            return {**report, "x": report.root}, report.converged, report.flag
        case optimize.OptimizeResult():
            return result, result.success, result.message
        case (x, report, status, message):  # of `fsolve`
            return {**report, "x": x}, status == 1, message
        case (x, _, report, message, status):  # of `leastsq`
            return {**report, "x": x, "status": status}, status in (1, 2, 3, 4), message
        case (x, converged, _):  # of `newton` on an array
            return {"x": x}, converged.all(), f"it failed for {np.sum(~converged)} element(s)."
    return {"x": result}, True, None  # `fixed_point` raises by itself
