"""The adjoint equation, solved backwards along the steps that a `Stepper` has taken."""

from typing import Any

import numpy as np
from scipy import integrate, sparse

from pyjdiff._ext.scipy.ode.stepping import Step, take_step
from pyjdiff._ext.scipy.ode.systems import IMPLICIT, UNFINISHED, Request, System
from pyjdiff._ext.scipy.ode.tolerances import Tolerances, refined
from pyjdiff._ir.host import Unfinished
from pyjdiff._numpy.handlers import Function


def refined_gradients(solve: Function, sources: list[Any], rtol: float) -> Any:
    """Of all the `sources`, of which the first is the start, for a cotangent that is scaled to 1.

    `solve(rtol, atol, allowance)` is as `Adjoint.solve`.
    """
    # A large parameter's gradient is small in proportion.
    scales = np.maximum(abs(np.concatenate(sources, None)), 1)
    counts = np.array([x.size for x in sources if x.size])
    starts = counts.cumsum() - counts

    def measured(tolerances: Tolerances, allowance: float) -> tuple[Any, Any, Any, int]:
        atol = tolerances.atol.repeat(counts) / scales
        total, peaks, count = solve(tolerances.rtol, atol, allowance)
        sizes = (np.maximum.reduceat(abs(x) * scales, starts)[:, None] for x in (total, peaks))
        return total, next(sizes), next(sizes), count

    return refined(measured, Tolerances(rtol, np.full((len(counts), 1), 1e-3 * rtol), rtol))


class Adjoint:
    """`pulled(t, y, cotangent)` gives the gradients of the slope for the state and the parameters.
    `jacobian(t, y)` is that of the slope, if it is large and sparse.

    The adjoint state stays at zero or decays where the forward one is driven, so its own error
    control may see no reason for short steps. It stops at the ends of the forward ones instead.
    """

    def __init__(
        self,
        request: Request,
        pulled: Function,
        jacobian: Function | None,
        steps: list[Step],
        is_polynomial: bool,
    ) -> None:
        self._jacobian = jacobian
        self._request, self._name, self._pulled = request, request.solver, pulled
        self._saltations = {step.stop: step.saltations for step in steps if step.saltations}
        self._skipped = {step.stop: step.start for step in steps if step.is_skipped}
        if steps:
            ends = np.array([steps[0].start, *(step.stop for step in steps)])
            self._path = integrate.OdeSolution(ends, [step.curve for step in steps])
            self._stops = _thinned(ends) if is_polynomial else ends

    def solve(
        self, system: System, cotangent: Any, rtol: float, atol: Any, allowance: float
    ) -> tuple[Any, Any, int]:
        """The gradients, the largest that each has been, and the number of steps."""
        t0, size, state = system.t0, cotangent.shape[1], np.zeros(len(atol))
        seeds: dict[float, Any] = {}
        for t, row in zip(system.times, cotangent):
            if row.any():
                seeds[t] = seeds.get(t, 0) + row
        last = max(abs(t - t0) for t in seeds)
        marked = (t for t in (*self._saltations, *self._skipped.values()) if abs(t - t0) <= last)
        ordered = sorted({t0, *seeds, *marked}, key=lambda t: -abs(t - t0))
        peaks, count = np.zeros(len(atol)), 0
        for t, stop in zip(ordered, [*ordered[1:], t0]):
            state[:size] += seeds.get(t, 0)
            for slope_change, by_state, by_moved in reversed(self._saltations.get(t, ())):
                state += (slope_change @ state[:size]) * np.append(by_state, by_moved)
            peaks = np.maximum(peaks, abs(state))
            if t == stop or t in self._skipped:
                continue
            inside = self._stops[(self._stops - t) * (self._stops - stop) < 0]
            solver = None
            for end in [*inside[::-1], stop]:
                solver = solver or self._new_solver(t, state, end, size, rtol, atol)
                solver.t_bound, solver.status = end, "running"
                while solver.status == "running":
                    take_step(solver, self._name)
                    peaks, count = np.maximum(peaks, abs(solver.y)), count + 1
                    if count > allowance or not np.isfinite(solver.y).all():
                        cause = f"{self._name} did not converge for the adjoint equation."
                        raise Unfinished(cause, UNFINISHED)
                state = solver.y.copy()
        return state, peaks, count

    def _new_solver(
        self, t: float, state: Any, stop: float, size: int, rtol: float, atol: Any
    ) -> Any:
        def slope(t: float, z: Any) -> Any:
            return -self._pulled(t, self._path(t)[:size], z[:size])

        def linear_map(t: float, _: Any) -> Any:
            y = self._path(t)[:size]
            if self._jacobian is not None:  # Newton's method can spare the rows of the gradients
                matrix = -self._jacobian(t, y).T
            else:
                matrix = sparse.csr_matrix([-self._pulled(t, y, unit) for unit in np.eye(size)]).T
            matrix.resize(len(state), len(state))
            return matrix

        options = {"rtol": rtol, "atol": atol, "max_step": self._request.max_step}
        if self._request.method in IMPLICIT:  # Radau starts again at no cost in order
            return integrate.Radau(slope, t, state, stop, jac=linear_map, **options)
        return getattr(integrate, self._request.method)(slope, t, state, stop, **options)


def _thinned(ends: Any) -> Any:
    """Enough of the `ends` of steps that no interval is more than three times a step inside it."""
    kept, shortest = [ends[0]], np.inf
    for start, stop in zip(ends[:-1].tolist(), ends[1:].tolist()):
        shortest = min(shortest, abs(stop - start))
        if abs(stop - kept[-1]) > 3 * shortest:
            kept.append(start)
            shortest = abs(stop - start)
    return np.array(kept)
