"""`solve_ivp`, `odeint` and `quad` as `ode` statements."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import integrate

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.ode.events import EventFunctions, rules_of
from pyjdiff._ext.scipy.ode.integrators import Integrator, Setup, Times
from pyjdiff._ext.scipy.ode.problems import Problem
from pyjdiff._ext.scipy.ode.quadrature import Quadrature
from pyjdiff._ext.scipy.ode.systems import ODEINT
from pyjdiff._ext.scipy.solvers import (
    Result,
    adapts,
    inside,
    pickled,
    plain_operands,
    refuse_options,
)
from pyjdiff._numpy.containers import ArrayLike, holds_tracer, lift_all, map_tracers
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import PYTHON_NUMBER, freeze_ignoring_gradient, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import real_array

_METHODS = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
_MESSAGES = "The solver reached the end of the interval.", "A terminal event has ended the solve."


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


def _as_parts(y: Any) -> Array:
    """The solvers take a complex state as its real parts, and then its imaginary ones."""
    return np.concatenate([real_array(np.real(y)), real_array(np.imag(y))])


def _as_given(setup: Setup, y: Array) -> Array:
    """The states along the last axis, as the user has them."""
    half = setup.size // 2
    return y[..., :half] + 1j * y[..., half:] if setup.is_complex and y.size else y


class _Solution:
    """The solution as a function of time, which is what `dense_output` asks for."""

    def __init__(self, setup: Setup, problem: Problem, has_bound: bool, end: Array) -> None:
        self._setup, self._problem, self._end = setup, problem, end
        self._solver = Integrator(setup, Times.ANY, has_bound)
        self.t_min, self.t_max = np.minimum(problem.ends[1], end), np.maximum(problem.ends[1], end)
        self._steps: Any = None

    def __call__(self, t: Any) -> Array:
        if (t := real_array(t)).ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        states = _as_given(self._setup, self._problem.solve(self._solver, np.atleast_1d(t))[0])
        return states.T if t.ndim else states[0]

    def steps(self, name: str, is_discrete: bool) -> Any:
        what = "Without t_eval, the solution of solve_ivp between its first and last time"
        way_out = "Pass t_eval, or dense_output=True and call sol.sol."
        # An event may move the end by a value that the equations do not read.
        plain_operands([self._end], what, way_out, is_discrete)
        system = self._problem.plain(None, what, way_out, is_discrete)
        if self._steps is None:
            with outside_any_trace():
                self._steps = self._solver.values.every_step(system, self._solver.bound_of(system))
        return self._steps[name]


def _result(
    setup: Setup, solution: _Solution, t: Any, y: Any, statistics: Array, **more: Any
) -> Any:
    fields = dict(zip(("nfev", "njev", "nlu"), map(_count, statistics)))
    fields.update(t=t, y=y, sol=solution if setup.is_dense else None, success=True)
    fields.update({"t_events": None, "y_events": None, "status": 0} | more)
    fields["message"] = _MESSAGES[fields["status"]]
    return Result(fields, fields.__getitem__)


def _over_steps(
    setup: Setup, solution: _Solution, problem: Problem, end: Array, last: Array
) -> tuple[Steps, Steps]:
    start, t0, _ = problem.ends
    t = Steps(np.stack([t0, end]), 0, functools.partial(solution.steps, "t"))
    ends = _as_given(setup, np.stack([start, last])).T
    return t, Steps(ends, 1, functools.partial(solution.steps, "y"))


def _with_events(setup: Setup, problem: Problem, events: EventFunctions, times: Any) -> Any:
    found, end = events.search(times), problem.ends[2]
    if is_stopped := found.terminal >= 0:
        problem = problem.until(found.times[found.terminal][-1])
    wanted = end[None][: not is_stopped] if times is None else times[: found.reached]
    solver = Integrator(setup._replace(is_dense=False), Times.ANY, is_stopped)
    stops = np.cumsum([len(wanted), *map(len, found.times)]).tolist()
    states = problem.solve(solver, np.concatenate([wanted, *found.times]), stops[-1] - stops[0])[0]
    crossings = [
        events.crossings(i, found, states[stops[i] : stops[i + 1]]) for i in range(len(found.times))
    ]
    if is_stopped:
        end, last = (x[-1] for x in crossings[found.terminal])
    solution = _Solution(setup, problem, is_stopped, end)
    if times is None:
        t, y = _over_steps(setup, solution, problem, end, last if is_stopped else states[0])
    else:
        t, y = wanted, _as_given(setup, states[: len(wanted)]).T
    t_events, y_events = [x for x, _ in crossings], [_as_given(setup, x) for _, x in crossings]
    more = {"t_events": t_events, "y_events": y_events, "status": int(is_stopped)}
    return _result(setup, solution, t, y, found.statistics, **more)


@adapts(integrate.solve_ivp)
def _solve_ivp(_: Function, options: dict[str, Any]) -> Any:
    fun, args = intercept(options.pop("fun")), options.pop("args", None)
    args = () if args is None else tuple(args)
    (t0, t1), given = map(real_array, options.pop("t_span")), as_array(options.pop("y0"))
    method, times = options.pop("method", "RK45"), options.pop("t_eval", None)
    method = next((n for n in _METHODS if method in (n, getattr(integrate, n))), None)
    if method is None:
        raise NoRule("this method")
    if (is_complex := given.dtype.kind == "c") and method in ("Radau", "LSODA"):
        raise ValueError(f"`y0` is complex, and {method} takes only real states.")
    if times is not None and (times := real_array(times)).ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    column = (slice(None), None) if options.pop("vectorized", False) else slice(None)
    is_dense, _ = bool(options.pop("dense_output", False)), options.pop("jac", None)
    events = options.pop("events", None)
    start = _as_parts(given) if is_complex else real_array(given)
    setup = Setup(start.size, method, _settings(options), is_complex, is_dense)

    def slope(t: Array, y: Array) -> Any:
        rates = fun(t, _as_given(setup, y)[column], *args)
        if not is_complex:
            return rates
        return _as_parts(np.broadcast_to(np.ravel(as_array(lift_all(rates))), given.shape))

    problem = Problem(slope, start, (t0, t1), t0, "solve_ivp")
    if listed := [events] if callable(events) else [] if events is None else list(events):
        functions: list[Function] = [
            lambda t, y, f=f: f(t, _as_given(setup, y), *args) for f in map(intercept, listed)
        ]
        events = EventFunctions(problem, setup, functions, rules_of(listed))
        return _with_events(setup, problem, events, times)
    solution = _Solution(setup, problem, False, t1)
    more: dict[str, Any] = {} if events is None else {"t_events": [], "y_events": []}
    if times is None:
        kind = Times.ANY if is_dense else Times.LAST
        last, statistics = problem.solve(Integrator(setup, kind), t1[None])
        t, y = _over_steps(setup, solution, problem, t1, last[0])
    else:
        states, statistics = problem.solve(Integrator(setup, Times.ORDERED), times)
        t, y = times, _as_given(setup, states).T
    return _result(setup, solution, t, y, statistics, **more)


@adapts(integrate.odeint)
def _odeint(_: Function, options: dict[str, Any]) -> Any:
    is_full = options.pop("full_output", False)
    fun, args = intercept(options.pop("func")), options.pop("args", ())
    start, times = np.atleast_1d(real_array(options.pop("y0"))), real_array(options.pop("t"))
    order = 1 if options.pop("tfirst", False) else -1
    for name in ("Dfun", "col_deriv"):
        options.pop(name, None)
    solver = Integrator(Setup(start.size, ODEINT, _settings(options)), Times.ORDERED)
    span = times[0], times[-1]
    problem = Problem(lambda *both: fun(*both[::order], *args), start, span, times[0], ODEINT)
    states, _ = problem.solve(solver, times)

    def of_steps(name: str) -> Any:
        refusal = f"The {name} of odeint", "Leave it out of the result."
        system = problem.plain(times, *refusal, is_discrete=True)
        with outside_any_trace():
            value = solver.values.by_odeint(system)[1][name]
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
    problem = Problem(lambda x, _: fun(x, *args), np.zeros(1), (a, b), inside(a, b), "quad")
    totals, statistics = problem.solve(solver, b[None])
    value, error = (wrap(operand(x), PYTHON_NUMBER) for x in (totals[0, 0], statistics[0]))
    return (value, error, {"neval": _count(statistics[1])}) if is_full else (value, error)
