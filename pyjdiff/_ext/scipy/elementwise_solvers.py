"""`scipy.optimize.elementwise`: a root, a minimum or a bracket for each element of an array."""

from typing import Any

import numpy as np
from scipy.optimize import elementwise

from pyjdiff._base.errors import explain, name_of
from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.solvers import Result, adapts, pickled, refuse_options
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import grad, stop_gradient
from pyjdiff._transforms.solvers.callbacks import (
    Callback,
    Evaluator,
    real_array,
    record,
    trace_callback,
)
from pyjdiff._transforms.solvers.implicit import as_root

_COUNTS = ("status", "nit", "nfev")
_FINDERS = (elementwise.find_root, elementwise.find_minimum)


class _Search(HostFunction):
    """Its operands are the starting vectors that have these `names`, and those of `function`."""

    accuracy = 1e-8

    def __init__(self, solver: Function, function: IR, names: list[str], options: Any) -> None:
        if solver not in _FINDERS:
            cause = f"The bracket of {name_of(solver)} has no differentiation rule in its start."
            self.refusal = explain(cause, "Only pass it to find_root or find_minimum.")
        key = solver, function, tuple(names), pickled(options), self.refusal
        super().__init__(name_of(solver), key)
        self._solver, self._function, self._names, self._options = solver, function, names, options

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        starts = operands[: len(self._names)]
        evaluate = Evaluator(self._function, operands[len(starts) :], 1)
        whole = np.array(starts[len(starts) // 2 if self._solver in _FINDERS else 0])

        def f(x: Any, places: Any) -> Any:
            """SciPy asks only for the elements that go on, and perhaps twice for one."""
            places = np.ravel(np.broadcast_to(places, x.shape)).astype(int)
            values, left = np.empty(x.size), np.arange(x.size)
            while len(left):
                now = left[np.unique(places[left], return_index=True)[1]]
                whole[places[now]] = np.ravel(x)[now]
                values[now], left = evaluate(whole)[places[now]], np.setdiff1d(left, now)
            return values.reshape(x.shape)

        options = {"args": (np.arange(len(whole)),), **self._options}
        if self._solver in _FINDERS:
            report = self._solver(f, tuple(starts), **options)
        else:
            report = self._solver(f, **dict(zip(self._names, starts)), **options)
        if not np.all(report.success):
            cause = f"{self.name} did not converge for {np.sum(~report.success)} element(s)."
            raise Unsolved(cause, "Give each a valid bracket, or leave it out.")
        points = [report.x] if self._solver in _FINDERS else report.bracket
        return [np.array(points, float), np.array([report[name] for name in _COUNTS], np.int64)]


class _Problem:
    def __init__(self, solver: Function, options: dict[str, Any], starts: dict[str, Any]) -> None:
        refuse_options(options, "callback")
        f, args = intercept(options.pop("f")), options.pop("args", ())
        args = list(map(as_array, args if np.iterable(args) else (args,)))
        arrays = list(map(as_array, starts.values()))
        floats = [x.dtype for x in (*arrays, *args) if x.dtype.kind in "fc"]
        if floats and np.result_type(*floats) != np.float64:
            raise NoRule("numbers that are not of double precision")
        self.shape = shape = np.broadcast_shapes(*[x.shape for x in (*arrays, *args)])
        args = [np.broadcast_to(x, shape) for x in args]
        vectors = [np.broadcast_to(real_array(x), shape).ravel() for x in arrays]
        self.name, self.guess = name_of(solver), vectors[0]
        if solver in _FINDERS:
            self.guess = 0.618 * vectors[0] + 0.382 * vectors[-1]
        self.function = trace_callback(
            lambda x: f(x.reshape(shape), *args), [self.guess], self.name
        )
        if self.function.size != self.guess.size or not self.guess.size:
            raise NoRule("a function whose result has another shape than its arguments")
        search = _Search(solver, self.function.program, list(starts), constant(options, "options"))
        count = 1 if solver in _FINDERS else 2 + (solver is elementwise.bracket_minimum)
        samples = np.empty((count, self.guess.size)), np.empty((3, self.guess.size), np.int64)
        # A bracket moves with its start, so a gradient that reaches one must be refused.
        vectors = stop_gradient(vectors) if solver in _FINDERS else vectors
        operands, results = [*vectors, *stop_gradient(self.function.shared)], returning(samples)
        params = search, results, 0, False
        self.points, self._counts = record("host", operands, results.output_type, *params)

    def shaped(self, vector: Array) -> Array:
        return vector.reshape(self.shape)[()]

    def result(self, **fields: Any) -> Result:
        def rest(name: str) -> Any:
            if "bracket" in name:
                refuse_function(f"The {name} of {self.name}")
            raise KeyError(name)

        counts = {name: self.shaped(x.astype(np.int32)) for name, x in zip(_COUNTS, self._counts)}
        return Result(fields | counts | {"success": counts["status"] == 0}, rest)


@adapts(*_FINDERS)
def _find(solver: Function, options: dict[str, Any]) -> Result:
    ends = {str(i): x for i, x in enumerate(options.pop("init"))}
    problem = _Problem(solver, options, ends)
    equations: Callback = problem.function
    if solver is elementwise.find_minimum:
        slopes = grad(lambda x: np.sum(problem.function(x)))
        equations = trace_callback(slopes, [problem.points[0]], problem.name)
    x = as_root(problem.points[0], equations, is_elementwise=True)
    return problem.result(x=problem.shaped(x), f_x=problem.shaped(problem.function(x)))


@adapts(elementwise.bracket_root, elementwise.bracket_minimum)
def _bracket(solver: Function, options: dict[str, Any]) -> Result:
    names = [name for name in "xm0 xl0 xr0 xmin xmax factor".split() if name in options]
    starts = {name: x for name in names if (x := options.pop(name)) is not None}
    problem = _Problem(solver, options, starts)
    values = [problem.shaped(problem.function(x)) for x in problem.points]
    return problem.result(
        bracket=tuple(map(problem.shaped, problem.points)), f_bracket=tuple(values)
    )
