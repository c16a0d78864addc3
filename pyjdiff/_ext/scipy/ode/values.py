"""The user's own solve: in compiled code where that has SciPy's method, and otherwise by SciPy."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, optimize, sparse

from pyjdiff._ext.scipy.ode.jacobians import with_jacobian
from pyjdiff._ext.scipy.ode.native.linearisation import linearised
from pyjdiff._ext.scipy.ode.native.marching import Status
from pyjdiff._ext.scipy.ode.native.programs import stays_native
from pyjdiff._ext.scipy.ode.native.solver import Events, Run, march
from pyjdiff._ext.scipy.ode.stepping import Guide
from pyjdiff._ext.scipy.ode.systems import IMPLICIT, ODEINT, UNFINISHED, Request, System
from pyjdiff._ir.host import Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._transforms.running.binding import involves
from pyjdiff._transforms.solvers.callbacks import Evaluator

_EPS = float(np.finfo(float).eps)
_NATIVE_OPTIONS = frozenset(("rtol", "atol", "max_step", "first_step"))

#: The solves under way. In most versions of SciPy, LSODA cannot run inside itself.
_solving: list[None] = []


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    _solving.append(None)
    try:
        yield
    finally:
        _solving.pop()


def is_nested(slope: IR) -> bool:
    return bool(_solving) or involves(("ode",), "", [slope])


class Occurrences(NamedTuple):
    #: For each event function, its roots.
    times: list[Any]
    #: The function that has ended the solve, or -1.
    terminal: int


class Solution(NamedTuple):
    #: At the times that were asked for, in rows.
    states: Any
    #: SciPy's `nfev`, `njev` and `nlu`.
    statistics: Any
    guide: Guide
    #: From any times to the states in rows, if curves have been kept.
    curve: Callable[[Any], Any] | None = None
    #: That of a compiled solve.
    run: Run | None = None
    events: Occurrences | None = None

    @property
    def numbers(self) -> int:
        """About how many it holds."""
        return int(
            self.states.size + 8 * self.guide.sizes.size * len(self.guide.steps) * bool(self.curve)
        )


@functools.cache
def _recording(method: str) -> type:
    """The method, which adds the end of each step to `steps`, and stops after the time `until`."""

    class Recording(getattr(integrate, method)):  # type: ignore[misc]
        status: str

        def __init__(self, *args: Any, steps: list[float], until: float, **options: Any) -> None:
            super().__init__(*args, **options)
            self._ends, self._until = steps, until

        def step(self) -> Any:
            message = super().step()
            self._ends.append(self.t)
            if self.status == "running" and self.direction * (self.t - self._until) >= 0:
                self.status = "finished"
            return message

    return Recording


def _guide(steps: Any, system: System, states: Any) -> Guide:
    steps = np.array(steps)
    steps[-1] = system.t1
    return Guide(steps, abs(states).max(axis=0, initial=0))


def _joined(y: Any) -> Any:
    """Complex states, from their real parts and then their imaginary ones."""
    return y[: len(y) // 2] + 1j * y[len(y) // 2 :]


def _split(y: Any) -> Any:
    return np.concatenate([y.real, y.imag]) if y.dtype.kind == "c" else y


class ValueSolver:
    """With `is_complex`, the states are the user's real parts and then the imaginary ones."""

    def __init__(self, request: Request, is_complex: bool) -> None:
        self._request, self._is_complex = request, is_complex
        options, rtol, atol = request.options, np.asarray(request.rtol), np.asarray(request.atol)
        names = options.keys() - ({"jac_sparsity"} if request.method == "Radau" else set())
        # Whatever SciPy would warn of or reject is left to it.
        self._is_native = bool(
            request.method not in ("BDF", "LSODA", ODEINT)
            and names <= _NATIVE_OPTIONS
            and {rtol.shape, atol.shape} <= {(), (request.size,)}
            and rtol.dtype.kind + atol.dtype.kind in ("ff", "fi", "if", "ii")
            and np.all(rtol >= 100 * _EPS)
            and np.all(atol >= 0)
            and options.get("max_step", 1) > 0
        )

    def solve(
        self,
        system: System,
        bound: float,
        times: Any,
        has_curves: bool,
        is_dense: bool,
        events: Events | None = None,
    ) -> Solution:
        """Step towards `bound`, until the end of the system's span is passed.

        The `times` are in the order in which they come, or `None` for that end alone. Whether the
        user has asked for a `dense` output shows in the counts.
        """
        first = self._request.options.get("first_step")
        is_valid = first is None or 0 < first <= abs(bound - system.t0)
        if self._is_native and is_valid and system.t0 != bound and stays_native(system.slope):
            solution = self._natively(system, bound, times, has_curves, is_dense, events)
            if solution is not None:
                return solution
        return self._by_scipy(system, bound, times, is_dense, events)

    def _natively(
        self,
        system: System,
        bound: float,
        times: Any,
        has_curves: bool,
        is_dense: bool,
        events: Events | None,
    ) -> Solution | None:
        request, size, linear = self._request, len(system.start), None
        if request.method in IMPLICIT:
            linear = linearised(system.slope, system.shared)
            if linear is None or linear.elimination is None:
                return None
        if not np.isfinite(system.start).all() or (events and not stays_native(events.program)):
            return None
        run = march(
            *(request.method, system.slope, system.shared, system.start, [bound]),
            (request.rtol, request.atol),
            times=np.array([system.t1]) if times is None else times,
            events=events,
            linear=linear,
            t0=system.t0,
            until=system.t1,
            first_step=request.options.get("first_step") or 0.0,
            max_step=request.max_step,
            pairs=size // 2 * self._is_complex,
            kept=size if has_curves or is_dense or events else 0,
        )
        if run.status == Status.NOT_FINITE:
            system.checked_evaluator()
        has_succeeded = run.status <= Status.STOPPED
        self.check(run.peaks, has_succeeded, integrate.OdeSolver.TOO_SMALL_STEP)
        path, statistics, found, curved = run.path, run.statistics, None, set[int]()
        if events:
            found, curved = _locate(events, run, system.shared)
        if request.method == "DOP853":  # each of its curves takes three more slopes
            if times is not None:
                end = found.times[found.terminal][-1] if found and run.status else bound
                curved.update(path.steps_at(times[(times - end) * (bound - system.t0) <= 0]))
            statistics[0] += 3 * (len(path.ends) - 1 if is_dense else len(curved))
        guide = _guide(path.ends, system, run.states)
        return Solution(run.states, statistics, guide, path.at if path.size else None, run, found)

    def _by_scipy(
        self, system: System, bound: float, times: Any, is_dense: bool, events: Events | None
    ) -> Solution:
        steps, start, functions = [system.t0], system.start, None
        if events:
            functions = self._event_functions(events, system.shared)
        is_short = times is None and system.t1 != bound
        times = np.array([system.t1]) if is_short else times
        options = {"t_eval": times, "dense_output": is_dense, "events": functions}
        solution = self.by_scipy(system, bound, steps, **options)
        if system.t0 == bound:
            states = np.tile(start, (1 if times is None else len(times), 1))
        else:
            states = _split(np.reshape(solution.y, (len(start) // (1 + self._is_complex), -1))).T
            states = states[-1:] if times is None else states
        found = None
        if events:
            counts = zip(map(len, solution.t_events), events.limits)
            terminal = next((i for i, (count, most) in enumerate(counts) if count >= most), -1)
            found = Occurrences(solution.t_events, terminal)
        statistics = np.array([solution.nfev, solution.njev, solution.nlu], float)
        curve = (lambda times: _split(solution.sol(times)).T) if is_dense else None
        return Solution(states, statistics, _guide(steps, system, states), curve, None, found)

    def _event_functions(self, events: Events, shared: list[Any]) -> list[Any]:
        evaluate = Evaluator(events.program, shared, 2)
        functions: list[Any] = [
            lambda t, y, i=i: evaluate(t, _split(y))[i] for i in range(len(events.limits))
        ]
        for function, direction, limit in zip(functions, events.directions, events.limits):
            function.direction, function.terminal = direction, 0 if limit == math.inf else limit
        return functions

    def by_scipy(self, system: System, bound: float, steps: list[float], **more: Any) -> Any:
        """SciPy's result. The ends of its steps are added to `steps`."""
        request, start = self._request, system.start
        slope = evaluate = system.checked_evaluator()
        options = with_jacobian(system, request.size, request.method, request.options) | more
        if self._is_complex:
            start, slope = _joined(start), lambda t, y: _joined(evaluate(t, _split(y)))
            if jac := options.get("jac"):  # SciPy takes the slope to be analytic
                options["jac"] = lambda t, y: _analytic(jac(t, _split(y)))
        method = _recording(request.method)
        with under_way():
            solution = integrate.solve_ivp(
                slope, (system.t0, bound), start, method, steps=steps, until=system.t1, **options
            )
        self.check(solution.y, solution.success, solution.message)
        return solution

    def tightened(self, factor: float) -> "ValueSolver":
        request = self._request
        rtol, atol = (
            np.maximum(np.multiply(request.rtol, factor), 1e-13),
            np.multiply(request.atol, factor),
        )
        own = slice(request.size // 2 if self._is_complex else None)
        given = {name: x[own] if x.ndim else x for name, x in (("rtol", rtol), ("atol", atol))}
        tighter = request._replace(rtol=rtol, atol=atol, options=request.options | given)
        return ValueSolver(tighter, self._is_complex)

    def every_step(self, system: System, bound: float) -> dict[str, Any]:
        """The `t` and the `y` of a solve without `t_eval`."""
        solution = self.solve(system, bound, None, True, True)
        assert solution.curve is not None
        y = solution.curve(solution.guide.steps).T
        return {"t": solution.guide.steps, "y": _joined(y) if self._is_complex else y}

    def by_odeint(self, system: System) -> tuple[Solution, dict[str, Any]]:
        """With SciPy's report."""
        evaluate, times, tried = system.checked_evaluator(), system.times, [system.t0]

        def slope(t: float, y: Any) -> Any:
            tried.append(t)
            return evaluate(t, y)

        if np.all(times == times[0]):
            states, report = np.tile(system.start, (len(times), 1)), {}
        else:
            options = with_jacobian(system, len(system.start), ODEINT, self._request.options)
            options["Dfun"] = options.pop("jac", None)
            with under_way():
                states, report = integrate.odeint(
                    slope, system.start, times, full_output=1, tfirst=True, **options
                )
            self.check(states, "successful" in report["message"], report["message"])
        # It has kept a step if it has never gone back to an earlier time.
        sign = -1 if system.t1 < system.t0 else 1
        kept = np.unique(np.minimum.accumulate(sign * np.array(tried[::-1])))
        steps = [*sign * kept[kept < sign * system.t1], system.t1]
        return Solution(states, np.zeros(3), _guide(steps, system, states)), report

    def check(self, states: Any, has_succeeded: bool, message: str) -> None:
        if not (has_succeeded and np.isfinite(states).all()):
            reason = "the solution is not finite." if has_succeeded else message
            raise Unsolved(f"{self._request.solver} did not converge: {reason}", UNFINISHED)


def _analytic(jacobian: Any) -> Any:
    """The complex derivative, from that of both parts for the real ones."""
    half = jacobian.shape[0] // 2
    matrix = jacobian[:half, :half] + 1j * jacobian[half:, :half]
    return matrix.tocsc() if sparse.issparse(matrix) else matrix


def _locate(events: Events, run: Run, shared: list[Any]) -> tuple[Occurrences, set[int]]:
    """The roots on the curves of the steps over which a function changes its sign; those steps."""
    evaluate, path = Evaluator(events.program, shared, 2), run.path
    before, after, ways = run.levels[:-1], run.levels[1:], np.array(events.directions)
    rises = (before <= 0) & (after >= 0) & (ways >= 0)
    steps, functions = np.nonzero(rises | ((before >= 0) & (after <= 0) & (ways <= 0)))

    def root(step: int, i: int) -> float:
        span = path.ends[step : step + 2].tolist()
        known = dict(zip(span, run.levels[step : step + 2, i]))

        def level(t: float) -> Any:
            return known[t] if t in known else evaluate(t, path.at(np.array([t]))[0])[i]

        return float(optimize.brentq(level, *span, xtol=4 * _EPS, rtol=4 * _EPS))

    roots, sign = (
        list(map(root, steps.tolist(), functions.tolist())),
        np.sign(path.ends[-1] - path.ends[0]),
    )
    times: list[list[float]] = [[] for _ in events.limits]
    terminal = -1
    for k in np.lexsort([sign * np.array(roots), steps]):
        times[i := int(functions[k])].append(roots[k])
        if len(times[i]) >= events.limits[i]:
            terminal = i
            break
    return Occurrences(list(map(np.array, times)), terminal), set(steps.tolist())
