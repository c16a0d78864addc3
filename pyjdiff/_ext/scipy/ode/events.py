"""The events of `solve_ivp`.

A search without gradients finds their times, and an `ode` statement gives the states there. A
change of the parameters moves such a state off the surface of its event. Following the flow back
to that surface is an ODE too, if the event function takes the place of time (Henon, 1982). Its
span is empty, so it moves nothing, but its derivatives of any order are those of the event.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.ode.integrators import Setup, check_order
from pyjdiff._ext.scipy.ode.native.programs import with_inputs
from pyjdiff._ext.scipy.ode.native.solver import Events
from pyjdiff._ext.scipy.ode.orders import open_derivatives
from pyjdiff._ext.scipy.ode.problems import Problem, record_ode, trace_real
from pyjdiff._ext.scipy.ode.systems import (
    Recent,
    Request,
    Sensitivities,
    System,
    system_of,
)
from pyjdiff._ext.scipy.ode.values import Solution, ValueSolver
from pyjdiff._ext.scipy.ode.velocities import Velocities
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR, input_types
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._trace.tape import guard
from pyjdiff._transforms.gradients import grad, stop_gradient
from pyjdiff._transforms.solvers.callbacks import Callback, Evaluator, call_host, real_array
from pyjdiff._transforms.solvers.jumps import Derivation, Slope
from pyjdiff._transforms.vmap import vmap

#: The speed of a crossing may change by this share within the solver's error of it.
_STEADY = 0.2

_searches: Recent[Solution] = Recent()


def rules_of(events: Sequence[Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The direction of each event, and the count at which it ends the solve."""
    read = intercept(getattr)  # so that `jit` notices a change
    counts = [read(event, "terminal", None) or math.inf for event in events]
    if not all(count == math.inf or int(count) == count > 0 for count in counts):
        cause = "The `terminal` attribute of each event must be a boolean or positive integer."
        raise ValueError(cause)
    return tuple(float(read(e, "direction", 0)) for e in events), tuple(map(float, counts))


class Search(HostFunction):
    """From the operands of an `ode` statement, and then those of the events.

    It gives the counts, which decide shapes; or, once those are known, the times of the events and
    what must be added to the slope at each. That serves only a first derivative.
    """

    def __init__(
        self,
        setup: Setup,
        slope: IR,
        events: Events,
        has_times: bool,
        is_counting: bool,
        order: int = 0,
    ) -> None:
        key = setup, slope, events, has_times
        super().__init__("scipy.integrate.solve_ivp", (key, is_counting, order))
        self._common, self._is_counting, self._order = key, is_counting, order
        self._values = ValueSolver(request := setup.request(), setup.is_complex)
        self._request = request
        self.accuracy = request.accuracy

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        setup, slope, events, has_times = self._common
        system = System(slope, operands)
        key, times = (self._common, system.key()), system.times if has_times else None
        solution = None if self._is_counting else _searches.get(key)
        if solution is None:
            if has_times:
                check_order(system.times, system.t0, system.t1)
            solution = self._values.solve(system, system.t1, times, False, setup.is_dense, events)
            _searches.keep(key, solution, solution.numbers)
        assert solution.events is not None
        roots, terminal = solution.events
        if not self._is_counting:
            if solution.curve is None:
                solution = self._values.solve(system, system.t1, times, False, True, events)
            assert solution.curve is not None
            states = solution.curve(flat := np.concatenate(roots, dtype=float))
            if self._order and terminal >= 0:
                last = sum(map(len, roots[: terminal + 1])) - 1
                _check_alone(system, events, solution, flat[last], states[last])
            if not self._order:
                return [flat, np.zeros_like(states)]
            velocities = Velocities(self._request, self._values, system, solution)
            return [flat, velocities.corrections(flat, states, self._order)]
        end = roots[terminal][-1] if terminal >= 0 else system.t1
        reached = np.count_nonzero((system.times - end) * (system.t1 - system.t0) <= 0)
        return [np.array([terminal, reached, *map(len, roots)], np.int64), solution.statistics]


def _check_alone(system: System, events: Events, solution: Solution, t: float, y: Any) -> None:
    """The end has a kink if anything else would have ended the solve at this same time."""
    assert solution.events is not None
    (roots, terminal), span = solution.events, system.t1 - system.t0
    reach = np.sign(span) * (1e-10 * abs(t - system.t0) + 1e-14 * abs(t) + 1e-15)
    levels, rates = Evaluator(events.program, system.shared, 2), system.evaluator()(t, y)
    before, after = (levels(t + dt, y + dt * rates) for dt in (-reach, reach))
    ways = np.array(events.directions)
    crosses = ((before < 0) & (after > 0) & (ways >= 0)) | (
        (before > 0) & (after < 0) & (ways <= 0)
    )
    ends = crosses & (np.array(list(map(len, roots))) + 1 >= events.limits)
    ends[terminal] = abs(system.t1 - t) <= abs(reach)
    if ends.any():
        raise Unsolved(
            f"The event of solve_ivp at {t:.6g} has no derivative: another terminal event, or the "
            "end of t_span, comes at the same time.",
            "Keep only one of them, or start from values at which they come apart.",
        )


class Crossing(HostFunction):
    """Runs an `ode` over an empty span, of the time and the state as functions of an event's level.

    Two more states are there for their slopes: the level, and the solver's error in it.
    """

    def __init__(self) -> None:
        super().__init__("scipy.integrate.solve_ivp", "crossing")

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        if op != "ode_pullback":
            system = system_of(params, operands)
            if isinstance(system, Sensitivities):
                self._check(system.original, system.derivation.moving)
            return [system.start[None], np.zeros(3)]
        system, (cotangent,), moved = system_of(params, operands[:-1]), operands[-1], params[-1]
        if cotangent.any():
            self._check(system.original, system.differentiated(moved).moving)
        return [cotangent, *(np.zeros_like(system.shared[i]) for i in moved)]

    def _check(self, system: System, moving: Sequence[int]) -> None:
        """The crossing must be much the same wherever the solver's error may have put it."""
        program, count, time = system.slope, len(system.shared), system.start[0]
        moving, size = [i for i in moving if i < count], len(system.start)
        slope = Slope(Derivation(program, system.shared, size, program, 0, moving, moving))
        centre = np.append(0, system.start)
        with np.errstate(all="ignore"):
            rates = slope.at(centre)
            level, error = rates[-2:]
            reach = max(error, (1e-10 * abs(time) + 1e-14) / abs(rates[0])) * np.append(1, rates)
            reach[-2:] = 0
            sides = np.array([centre - reach, centre + reach])
            changes = np.array([slope.at(side)[0] for side in sides]) / rates[0] - 1
        reason = None
        # Beyond a terminal event, the equations may have no value.
        if (
            not np.isfinite(reach).all()
            or np.isnan(changes).all()
            or np.any(abs(changes) > _STEADY)
        ):
            reason = "the solution only grazes it, to within the solver's tolerances"
        elif abs(level) > reach[0]:
            reason = "its function jumps across zero"
        if not slope.traits.is_polynomial and np.isfinite(reach).all():
            least = np.full(size, np.inf)
            least[:-2] = 1e4 * abs(rates[:-2])  # a jump below 1e-9 of the slope is no matter
            wide = centre + np.outer([-4, 4], reach)
            survey, _ = slope.survey(wide[:1], wide[1:], least)
            if any(found.jump[:-2].any() for found in survey.breaks):
                reason = "the right-hand side or the event function switches there too"
        if reason is not None:
            raise Unsolved(
                f"The event of solve_ivp at {time:.6g} has no derivative: {reason}.",
                "Tighten rtol and atol, or use an event that the solution crosses with smooth "
                "equations; after a terminal one, start again with the new equations.",
            )


class Found(NamedTuple):
    #: For each event function, its times, which have no gradients.
    times: list[Array]
    #: For each of those, what is added to the slope there.
    corrections: list[Array]
    #: The function that has ended the solve, or -1.
    terminal: int
    #: How many of `t_eval` come before that.
    reached: int
    statistics: Array


class EventFunctions:
    """The `functions` of a time and a real state, for the `problem`."""

    def __init__(
        self, problem: Problem, setup: Setup, functions: list[Function], rules: Any
    ) -> None:
        start, t0, _ = problem.ends
        self._problem, self._setup, self._rules = problem, setup, rules
        self._functions = [
            trace_real(lambda t, y, f=f: real_array(f(t, y)).reshape(1), [t0, start], "solve_ivp")
            for f in functions
        ]

    def search(self, times: Array | None) -> Found:
        """How many there are is guarded."""
        (start, t0, t1), slope = self._problem.ends, self._problem.slope
        levels = trace_real(
            lambda t, y: np.concatenate([f(t, y) for f in self._functions]),
            [t0, start],
            "solve_ivp",
        )
        before, after = (tuple(input_types(f.program)[2:]) for f in (slope, levels))
        events = Events(with_inputs(levels.program, 2, before), *self._rules)
        common = self._setup, with_inputs(slope.program, 2, (), after), events, times is not None
        operands = [start, t0, t1, np.zeros(0) if times is None else times]
        operands += [*slope.shared, *levels.shared]
        samples = np.zeros(2 + levels.size, np.int64), np.zeros(3)
        counts, statistics = call_host(Search(*common, True), operands, *samples)
        terminal, reached, *lengths = guard(operand(counts)).tolist()
        found = [np.zeros(sum(lengths)), np.zeros((sum(lengths), len(start)))]
        if any(lengths):
            order = open_derivatives() * holds_differentiated(operands)
            found = call_host(Search(*common, False, order), operands, *found)
            found = stop_gradient(found)  # or the loop that `vmap` makes would ask for a rule
        stops = np.cumsum(lengths).tolist()
        roots, corrections = ([x[b - n : b] for n, b in zip(lengths, stops)] for x in found)
        return Found(roots, corrections, terminal, reached, statistics)

    def crossings(self, i: int, found: Found, states: Array) -> tuple[Array, Array]:
        """The times of function `i` and the `states` at them, with the derivatives of events."""
        if not len(times := found.times[i]):
            return times, np.zeros(0)
        level, points = self._functions[i], np.concatenate([times[:, None], states], 1)
        points = np.concatenate([points, np.zeros((len(times), 2))], 1)

        def settled(point: Array, correction: Array) -> Array:
            flow = _along_level(self._problem.slope, correction, level, self._setup.request())
            slope = trace_real(flow, [np.zeros(()), point], "solve_ivp")
            height = level(point[0], point[1:-2])[0]
            own = [point, height - stop_gradient(height), np.zeros(()), np.zeros(1)]
            return record_ode(Crossing(), slope, own, 0, 0)[0][0]

        both = points, found.corrections[i]
        points = vmap(settled)(*both) if len(times) > 1 else settled(points[0], both[1][0])[None]
        return points[:, 0], points[:, 1:-2]


def _along_level(slope: Callback, correction: Array, level: Callback, request: Request) -> Function:
    """The slope of a `Crossing`."""

    def height(point: Array) -> Array:
        return level(point[0], point[1:])[0]

    def flow(_: Array, state: Array) -> Array:
        point = state[:-2]
        normal = grad(height)(point)
        velocity = np.concatenate([np.ones(1), slope(point[0], point[1:]) + correction])
        errors = request.atol + request.rtol * abs(stop_gradient(point[1:]))
        error = np.sqrt(np.sum((stop_gradient(normal[1:]) * errors) ** 2))
        return np.concatenate([velocity / np.sum(normal * velocity), [height(point), error]])

    return flow
