"""`solve_ivp`, `odeint` and `quad` as `ode` statements."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import integrate

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.ode.integrators import Integrator
from pyjdiff._ext.scipy.ode.quadrature import Quadrature
from pyjdiff._ext.scipy.ode.systems import ODEINT, System
from pyjdiff._ext.scipy.solvers import (
    Result,
    adapts,
    inside,
    must_run,
    pickled,
    plain_operands,
    refuse_options,
)
from pyjdiff._ir.program import ArrayType, TupleType
from pyjdiff._numpy.containers import ArrayLike, holds_tracer, lift_all, map_tracers
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import PYTHON_NUMBER, freeze_ignoring_gradient, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import real_array, record, trace_callback

#: With more states times differentiated values than this, a gradient solves the adjoint equation.
MAX_SENSITIVITIES = 20_000
_NO_LIMIT = 2**53

_METHODS = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
_FLOAT = np.dtype(np.float64)


class _Problem:
    """`y' = f(t, y)` from `start`, over `span`. `f` is traced at the time `sample`."""

    def __init__(self, f: Function, start: Array, span: Any, sample: Array, name: str) -> None:
        if start.ndim != 1 or not start.size:
            raise ValueError("`y0` must be 1-dimensional, and not empty.")

        def slope(t: Array, y: Array) -> Array:
            return np.broadcast_to(np.ravel(real_array(f(t, y))), start.shape)

        self.slope, self.ends = trace_callback(slope, [sample, start], name), [start, *span]

    def solve(self, solver: Integrator | Quadrature, times: Array) -> tuple[Array, Array]:
        """The states at `times`, and the solver's statistics."""
        slope, empty = self.slope, returning([])
        limit = MAX_SENSITIVITIES if type(solver) is Integrator else _NO_LIMIT
        types = ArrayType(_FLOAT, (len(times), slope.size)), ArrayType(_FLOAT, (3,))
        params = solver, slope.program, limit, empty, empty, (), (), (), False
        operands = [*self.ends, times, *slope.shared]
        states, statistics = record("ode", operands, TupleType(types), *params)
        must_run(statistics[2])
        return states, stop_gradient(statistics)

    def plain(self, times: Any, what: str, way_out: str, is_discrete: bool) -> System:
        """The system with plain values, to work out `what`, which depends on the solver's steps."""
        operands = [*self.ends, times, *self.slope.shared]
        return System(self.slope.program, plain_operands(operands, what, way_out, is_discrete))


def _settings(options: dict[str, Any]) -> bytes:
    return pickled({name: constant(value, name) for name, value in options.items()})


def _count(statistic: Array) -> Any:
    return wrap(operand(statistic.astype(np.int64)), PYTHON_NUMBER)


class Steps(ArrayLike, NDArrayOperatorsMixin):
    """An array over the steps that a solver chose. Only its two `ends` are values of the program.

    `whole(is_discrete)` gives all of it, where no gradient is lost by that.
    """

    def __init__(self, ends: Array, axis: int, whole: Callable[[bool], Any]) -> None:
        self._ends, self._axis, self._whole = ends, axis, whole
        self.ndim, self.dtype = ends.ndim, ends.dtype

    def as_array(self) -> Array:
        return self._whole(False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.as_array(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*lift_all(args), **lift_all(kwargs))

    def __getitem__(self, key: Any) -> Any:
        parts = list(key) if type(key) is tuple else [key]
        if not all(isinstance(p, (int, np.integer, slice)) or p is ... for p in parts):
            return self.as_array()[key]
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - len(parts) + (... in parts))
        if parts[self._axis] in (0, -1, slice(-1, None), slice(None, 1)):
            return self._ends[key]
        if parts[self._axis] != slice(None):
            return self.as_array()[key]
        axis = sum(type(part) is slice for part in parts[: self._axis])
        return Steps(self._ends[key], axis, lambda is_discrete: self._whole(is_discrete)[key])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self))) if self._axis else iter(self.as_array())

    def __len__(self) -> int:
        return len(self._ends) if self._axis else self.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._whole(True).shape

    @property
    def size(self) -> int:
        return self._whole(True).size

    @property
    def T(self) -> "Steps":
        axis = self.ndim - 1 - self._axis
        return Steps(self._ends.T, axis, lambda is_discrete: self._whole(is_discrete).T)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.as_array(), name)

    def __repr__(self) -> str:
        return f"Steps(first and last: {self._ends!r})"


class _Solution:
    """The solution as a function of time, which is what `dense_output` asks for."""

    def __init__(self, solver: Integrator, problem: _Problem) -> None:
        self._solver, self._problem = solver, problem
        self.t_min, self.t_max = np.minimum(*problem.ends[1:]), np.maximum(*problem.ends[1:])
        self._steps: Any = None

    def __call__(self, t: Any) -> Array:
        if (t := real_array(t)).ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        states = self._problem.solve(self._solver, np.atleast_1d(t))[0]
        return states.T if t.ndim else states[0]

    def steps(self, name: str, is_discrete: bool) -> Any:
        what = "Without t_eval, the solution of solve_ivp between its first and last time"
        way_out = "Pass t_eval, or dense_output=True and call sol.sol."
        system = self._problem.plain(None, what, way_out, is_discrete)
        if self._steps is None:
            with outside_any_trace():
                self._steps = self._solver.solve(system, [])
        return self._steps[name]


@adapts(integrate.solve_ivp)
def _solve_ivp(_: Function, options: dict[str, Any]) -> Any:
    refuse_options(options, "events")
    fun, args = intercept(options.pop("fun")), options.pop("args", None)
    args = () if args is None else tuple(args)
    (t0, t1), start = map(real_array, options.pop("t_span")), real_array(options.pop("y0"))
    method, times = options.pop("method", "RK45"), options.pop("t_eval", None)
    method = next((n for n in _METHODS if method in (n, getattr(integrate, n))), None)
    if method is None:
        raise NoRule("this method")
    column = (slice(None), None) if options.pop("vectorized", False) else slice(None)
    is_dense, _ = options.pop("dense_output", False), options.pop("jac", None)
    integrator = functools.partial(Integrator, start.size, method, _settings(options))
    problem = _Problem(lambda t, y: fun(t, y[column], *args), start, (t0, t1), t0, "solve_ivp")
    solution = _Solution(dense := integrator(is_ordered=False), problem)
    if times is None:
        last, statistics = problem.solve(dense, t1[None])
        t = Steps(np.stack([t0, t1]), 0, functools.partial(solution.steps, "t"))
        y = Steps(np.stack([start, last[0]], 1), 1, functools.partial(solution.steps, "y"))
    else:
        if (t := real_array(times)).ndim != 1:
            raise ValueError("`t_eval` must be 1-dimensional.")
        states, statistics = problem.solve(integrator(is_ordered=True), t)
        y = states.T
    fields = dict(zip(("nfev", "njev", "nlu"), map(_count, statistics)))
    fields.update(t=t, y=y, sol=solution if is_dense else None, t_events=None, y_events=None)
    fields.update(status=0, success=True, message="The solver reached the end of the interval.")
    return Result(fields, fields.__getitem__)


@adapts(integrate.odeint)
def _odeint(_: Function, options: dict[str, Any]) -> Any:
    is_full = options.pop("full_output", False)
    fun, args = intercept(options.pop("func")), options.pop("args", ())
    start, times = np.atleast_1d(real_array(options.pop("y0"))), real_array(options.pop("t"))
    order = 1 if options.pop("tfirst", False) else -1
    for name in ("Dfun", "col_deriv"):
        options.pop(name, None)
    solver, span = Integrator(start.size, ODEINT, _settings(options), True), (times[0], times[-1])
    problem = _Problem(lambda *both: fun(*both[::order], *args), start, span, times[0], ODEINT)
    states, _ = problem.solve(solver, times)

    def of_steps(name: str) -> Any:
        refusal = f"The {name} of odeint", "Leave it out of the result."
        system = problem.plain(times, *refusal, is_discrete=True)
        with outside_any_trace():
            value = solver.odeint(system, [])[1][name]
        if np.asarray(value).dtype.kind == "f":  # only now is it known that it has a gradient
            problem.plain(times, *refusal, is_discrete=False)
        return value

    return (states, Result({"message": "Integration successful."}, of_steps)) if is_full else states


def _limit(end: Array) -> Array:
    """An infinite limit does not move, and the integrand may be NaN there."""
    return np.where(np.isinf(end), stop_gradient(end), end) if holds_tracer(end) else end


@adapts(integrate.quad)
def _quad(_: Function, options: dict[str, Any]) -> Any:
    refuse_options(options, "complex_func")
    fun, args = intercept(options.pop("func")), options.pop("args", ())
    args = args if isinstance(args, tuple) else (args,)
    limits = options.pop("a"), options.pop("b")
    if options.get("weight") is not None and holds_tracer(limits):
        raise NoRule("weight= and traced limits")
    a, b = (_limit(real_array(limit).reshape(())) for limit in limits)
    is_full = options.pop("full_output", False)
    options["points"] = map_tracers(freeze_ignoring_gradient, options.get("points"))
    solver = Quadrature(_settings(options))
    problem = _Problem(lambda x, _: fun(x, *args), np.zeros(1), (a, b), inside(a, b), "quad")
    totals, statistics = problem.solve(solver, b[None])
    value, error = (wrap(operand(x), PYTHON_NUMBER) for x in (totals[0, 0], statistics[0]))
    return (value, error, {"neval": _count(statistics[1])}) if is_full else (value, error)
