"""The solves that give the derivatives of an initial value problem.

They are compiled if they can be (`smooth`), and otherwise SciPy takes the steps (`stepping`).
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from scipy import integrate

from pyjdiff._ext.scipy.ode.adjoints import Adjoint, refined_gradients
from pyjdiff._ext.scipy.ode.jacobians import sparse_jacobian, with_jacobian, with_more_states
from pyjdiff._ext.scipy.ode.smooth import NotSmooth, SmoothSolver
from pyjdiff._ext.scipy.ode.stepping import Step, Stepper
from pyjdiff._ext.scipy.ode.systems import IMPLICIT, ODEINT, Request, System
from pyjdiff._ext.scipy.ode.tolerances import LOOSEST, Tolerances, refined, rtol_for
from pyjdiff._ext.scipy.ode.values import Solution, is_nested, under_way
from pyjdiff._ir.host import Unfinished, Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.solvers.callbacks import Evaluator
from pyjdiff._transforms.solvers.jumps import Derivation, Slope


def asked_of(request: Request) -> Tolerances:
    """Sensitivities start at zero, where a relative tolerance alone cannot be met."""
    rtol, atol = (np.broadcast_to(x, request.size) for x in (request.rtol, request.atol))
    least = max(float(np.min(rtol)), 100 * np.finfo(float).eps)
    used = min(least, LOOSEST)
    return Tolerances(used, np.where(atol > 0, atol, rtol * 1e-6)[None] * (used / least), used)


class Derivatives:
    """Of the system in `derivation`, by sensitivities or by the adjoint equation.

    The tolerances `asked` are the first to try.
    """

    def __init__(
        self,
        request: Request,
        system: System,
        derivation: Derivation,
        value: Solution,
        asked: Tolerances,
    ) -> None:
        self._request, self._system, self._guide = request, system, value.guide
        self._slope = Slope(derivation)
        tolerances = asked._replace(atol=asked.atol.repeat(len(system.start) // request.size, 0))
        self._asked = self._tolerances = tolerances
        self._least_sizes = tolerances.atol.ravel() / asked.rtol
        self._new_smooth = functools.partial(
            SmoothSolver, request, system, self._slope, value, tolerances
        )
        self._smooth = self._new_smooth()
        #: The rung of tolerances that an adjoint equation will probably need, and then has.
        self.rung = 0
        #: The largest that each state has been in the latest solve that SciPy has stepped.
        self._peaks = abs(system.start)

    def at_times(self, times: Any) -> "Derivatives":
        """Of the same system, with all that has been learnt of it."""
        self._system.times = times
        return self

    @property
    def numbers(self) -> int:
        """How many it holds."""
        return self._smooth.numbers

    @property
    def peaks(self) -> Any:
        """The largest that each state has been, once they have been solved for."""
        return self._peaks if (peaks := self._smooth.peaks) is None else peaks

    def by_sensitivities(self, add_jump: Function | None) -> Any:
        """The states at the times. Only a system with sensitivities needs `add_jump`."""
        if not (self._system.times != self._system.t0).any():
            return np.tile(self._system.start, (len(self._system.times), 1))
        with contextlib.suppress(NotSmooth):
            return self._smooth.sensitivities(self._tolerances)
        evaluate = self._system.checked_evaluator()

        def steps(method: str, tolerances: Tolerances, allowance: float) -> Iterator[Step]:
            stepper = self._stepper(method, evaluate, self._options(method, tolerances), add_jump)
            return stepper.steps(self._system.start, allowance)

        return self._follow(steps)

    def by_adjoint(self, backward: IR, cotangent: Any, of_start: bool) -> list[Any]:
        """The gradients of the start and of the moved operands."""
        system, slope = self._system, self._slope
        sources = [system.start, *(system.shared[i] for i in slope.system.moved)]
        scale = abs(cotangent).max(initial=0)
        stops = list(itertools.accumulate(x.size for x in sources))
        if 0 < scale < np.inf:
            total = scale * self._resolved(backward, cotangent / scale, sources, of_start)
        else:
            total = np.full(stops[-1], 0.0 if scale == 0 else np.nan)
        parts = (total[stop - x.size : stop] for stop, x in zip(stops, sources))
        return [part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, sources)]

    def _resolved(self, backward: IR, cotangent: Any, sources: list[Any], of_start: bool) -> Any:
        """The gradients, from the first rung of tolerances that is fine enough for the least.

        Rungs are skipped only if they would clearly have failed, so that changes no result.
        """
        size, values = len(sources[0]), abs(np.concatenate(sources, None))
        ladder = self._asked.ladder()

        @functools.cache
        def solve(rung: int) -> tuple[Any, float]:
            self._tolerances, self._smooth = ladder[rung], self._new_smooth()
            total, adjoint, values[:size] = self._gradients(backward, cotangent, sources)
            effects = (abs(total) * np.where(values == 0, 1, values))[0 if of_start else size :]
            return total, rtol_for(effects, adjoint @ values[:size])

        def doomed(needed: float) -> int:
            return sum(tolerances.rtol > 1.5 * needed for tolerances in ladder[:-1])

        first = 0
        with contextlib.suppress(Unsolved):  # what other values have needed must not fail these
            first = self.rung and min(self.rung, doomed(solve(self.rung)[1]))
        for rung in range(first, len(ladder)):
            total, needed = solve(rung)
            if ladder[rung].rtol <= needed:
                break
        self.rung = min(rung, doomed(needed))
        return total

    def _gradients(self, backward: IR, cotangent: Any, sources: list[Any]) -> tuple[Any, Any, Any]:
        """With the largest that the adjoint state has been, and the forward one."""
        request, system, size = self._request, self._system, len(sources[0])
        with contextlib.suppress(NotSmooth):
            return self._smooth.gradients(self._tolerances, backward, cotangent, sources)
        pulled = Evaluator(backward, system.shared, 2, 1)
        jacobian = sparse_jacobian(system) if request.method in IMPLICIT else None
        path, peaks = self._path(pulled), np.zeros(size)
        adjoint = Adjoint(request, pulled, jacobian, path, self._slope.traits.is_polynomial)

        def solve(rtol: float, atol: Any, allowance: float) -> tuple[Any, Any, int]:
            found = adjoint.solve(system, cotangent, rtol, atol, allowance)
            peaks[:] = found[1][:size]
            return found

        forward = np.max(np.abs([system.start, *(step.after[:size] for step in path)]), axis=0)
        return refined_gradients(solve, sources, self._tolerances.rtol), peaks, forward

    def _path(self, pulled: Function) -> list[Step]:
        """The steps along which the adjoint equation is solved.

        That reads the Jacobian, which a narrow layer of states may make large where the states
        themselves need no short steps. So integrals of its columns are under error control too.
        """
        system, size = self._system, len(self._system.start)
        evaluate = system.checked_evaluator()
        sizes = np.maximum(np.resize(self._guide.sizes, size), self._least_sizes)
        weights = (2 + np.sin(np.arange(size))) / sizes
        path: list[Step] = []

        def extended(t: float, z: Any) -> Any:
            columns = sizes * pulled(t, z[:size], weights)[:size]
            columns[~np.isfinite(columns)] = 0
            return np.concatenate([evaluate(t, z[:size]), columns])

        def steps(method: str, tolerances: Tolerances, allowance: float) -> list[Step]:
            options = with_more_states(self._options(method, tolerances), size)
            options["atol"] = np.append(options["atol"], np.full(size, max(tolerances.asked, 1e-9)))
            stepper = self._stepper(method, extended, options, None)
            path[:] = stepper.steps(np.pad(system.start, (0, size)), allowance)
            return path

        self._follow(steps)
        return path

    def _follow(self, steps: Callable[[str, Tolerances, float], Iterable[Step]]) -> Any:
        """The states at the times, from steps with tolerances that suit them."""
        system, times, methods = self._system, self._system.times, self._methods()
        if not (is_later := times != system.t0).any():
            return np.tile(system.start, (len(times), 1))

        def solve(tolerances: Tolerances, allowance: float) -> tuple[Any, Any, Any, int]:
            with under_way():
                for method in methods[:-1] if allowance == np.inf else ():
                    with contextlib.suppress(Unfinished):
                        return measured(steps(method, tolerances, allowance))
                return measured(steps(methods[-(allowance == np.inf)], tolerances, allowance))

        def measured(steps: Iterable[Step]) -> tuple[Any, Any, Any, int]:
            states, peaks, count = _read(steps, system)
            self._peaks = peaks
            sizes, shape = np.max(abs(states[is_later]), axis=0), self._tolerances.atol.shape
            if isinstance(steps, list):  # an adjoint equation will read them
                path = [system.start, *(step.after[: len(sizes)] for step in steps)]
                sizes = self._tolerances.sizes_on_path(sizes, np.array(path))
            return states, sizes.reshape(shape), peaks.reshape(shape), count

        return refined(solve, self._tolerances)

    def _methods(self) -> list[str]:
        """In the order in which they are tried."""
        if (method := self._request.method) in ("LSODA", ODEINT):
            return ["Radau"] if is_nested(self._system.slope) else ["LSODA", "Radau"]
        return [method]

    def _options(self, method: str, tolerances: Tolerances) -> dict[str, Any]:
        """Of the user's, only those that say which entries of the Jacobian are zero."""
        names = {"lband": "ml", "uband": "mu"} if method == "LSODA" else {"jac_sparsity": ""}
        users = self._request.options if self._request.method in IMPLICIT else {}
        given = {name: users.get(name, users.get(other)) for name, other in names.items()}
        given = {name: x for name, x in given.items() if x is not None}
        options = with_jacobian(self._system, self._request.size, method, given)
        return options | {"rtol": tolerances.rtol, "atol": tolerances.atol.ravel()}

    def _stepper(
        self, method: str, f: Function, options: dict[str, Any], add_jump: Function | None
    ) -> Stepper:
        request = self._request
        if method == "RK23" and options["rtol"] < np.min(request.rtol):
            method = "RK45"

        def start(t: float, state: Any, stop: float, part: float | None) -> Any:
            longest = min(part or np.inf, request.max_step)
            first = part and min(longest, abs(stop - t))
            return getattr(integrate, method)(
                f, t, state.copy(), stop, first_step=first, max_step=longest, **options
            )

        return Stepper(request, self._system, self._slope, self._guide, start, add_jump)


def _read(steps: Iterable[Step], system: System) -> tuple[Any, Any, int]:
    """The states at the times, the largest that each has been, and the number of steps."""
    times, sign = system.times, np.sign(system.t1 - system.t0)
    states, peaks = np.tile(system.start, (len(times), 1)), abs(system.start)
    size = len(peaks)
    due = [i for i in np.argsort(-sign * times).tolist() if times[i] != system.t0]
    keys, count, steps = (sign * times).tolist(), 0, iter(steps)
    while batch := list(itertools.islice(steps, 32)):
        count += len(batch)
        peaks = np.maximum(peaks, np.max(np.abs([step.after[:size] for step in batch]), axis=0))
        for step in batch:
            inside = []
            while due and keys[due[-1]] < sign * step.stop:
                inside.append(due.pop())
            if inside:
                states[inside] = step.curve(times[inside])[:size].T
            while due and keys[due[-1]] == sign * step.stop:
                states[due.pop()] = step.after[:size]
    return states, peaks, count
