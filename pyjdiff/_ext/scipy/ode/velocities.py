"""How fast a solution moves at an event or at a differentiated time.

That is its slope, but the slope of a stiff state magnifies the error in that state. An implicit
method's curve is then a better guide. An explicit method's is not, so it solves again, more finely.
"""

import functools
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.ode.systems import IMPLICIT, Request, System
from pyjdiff._ext.scipy.ode.values import Solution, ValueSolver
from pyjdiff._ir.host import Unsolved
from pyjdiff._transforms.solvers.roughness import pattern


class Velocities:
    """Of the `solution` of `system`, which has curves."""

    def __init__(
        self, request: Request, solver: ValueSolver, system: System, solution: Solution
    ) -> None:
        assert solution.curve is not None
        self._request, self._solver, self._system = request, solver, system
        self._curve, self._ends = solution.curve, solution.guide.steps
        self._slope, self._sign = system.evaluator(), np.sign(system.t1 - system.t0)
        self._pattern = pattern(len(system.start))
        #: The share of a slope that may be its error.
        self._share = max(20 * request.accuracy, 1e-4)

    def corrections(self, times: Any, states: Any, order: int) -> Any:
        """What to add to the slope at the `times` and `states`, for a derivative of this order."""
        if self._sign == 0:
            return np.zeros_like(states)
        if self._request.method in IMPLICIT:
            found = np.array(list(map(self._by_curve, times, states)))
        else:
            found = self._by_finer_solve(times, states)
        if order > 1 and found.any():
            cause = (
                "A stiff solution has only a first derivative at an event or a differentiated time."
            )
            raise Unsolved(cause, "Take no higher one, or tighten rtol and atol.")
        return found

    def _errors(self, y: Any) -> Any:
        return self._request.atol + self._request.rtol * abs(y)

    def _by_curve(self, t: float, y: Any) -> Any:
        ends, sign = self._ends, self._sign
        i = max(np.searchsorted(sign * ends, sign * t) - 1, 0)
        gone, length = t - ends[i], abs(ends[min(i + 1, len(ends) - 1)] - ends[i])
        if abs(gone) <= 1e-11 * abs(t):  # at the end of a step, the error is least
            return np.zeros_like(y)
        gap = t - (t - 1e-4 * gone)  # so that the times are evenly spaced, however late
        row = [2.5, -4, 1.5] @ self._curve(t - gap * np.arange(1, 4)) / gap - self._slope(t, y)
        row[abs(row) * min(length, 100 * abs(gone)) <= 3 * self._errors(y) + 1e-5 * abs(y)] = 0
        return row

    @functools.cached_property
    def _speeds(self) -> Any:
        """The mean of each state's, without the jitter from step to step."""
        ends = self._ends[: -1 : 1 + len(self._ends) // 64]
        travel = abs(np.diff(self._curve(ends), axis=0)).sum(axis=0)
        return travel / (abs(ends[-1] - ends[0]) or 1)

    def _by_finer_solve(self, times: Any, states: Any) -> Any:
        system, sign, factor = self._system, self._sign, 1.0
        slopes = np.array(list(map(self._slope, times, states)))
        allowed = self._share * np.maximum(abs(slopes), self._speeds)
        for t, y, slope, most in zip(times, states, slopes, allowed):
            try:
                doubts = abs(self._slope(t, y + self._errors(y) * self._pattern) - slope)
            except (Unsolved, IndexError):  # the function has no value there
                doubts = np.full_like(y, np.inf)
            if t != system.t0 and (is_large := ~(doubts <= most)).any():
                factor = min(factor, max(1e-6, np.min(most[is_large] / doubts[is_large]) / 100))
        if factor == 1:
            return np.zeros_like(states)
        keys, order = np.unique(sign * times, return_inverse=True)
        short = System(
            system.slope, [system.start, system.t0, sign * keys[-1], times, *system.shared]
        )
        finer = self._solver.tightened(factor).solve(short, system.t1, sign * keys, False, False)
        found = np.array(list(map(self._slope, times, finer.states[order]))) - slopes
        return np.where(abs(found) > allowed / 4, found, 0)
