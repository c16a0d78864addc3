"""Stepping through the ODE of a derivative, so that nothing in its slope is stepped over.

SciPy takes the steps. Each is then checked, and taken again in eight parts if it is much longer
than a step of the value's solve inside it, or than a feature that the survey finds along its chord,
or if it holds two kinks.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from pyjdiff._ext.scipy.ode.inspection import Inspector
from pyjdiff._ext.scipy.ode.systems import UNFINISHED, Request, System
from pyjdiff._ir.host import Unfinished
from pyjdiff._transforms.solvers.jumps import Jump, Saltation, Slope

#: Makes SciPy's solver from a time, a state, the last time, and the longest step, if any.
NewSolver = Callable[[float, Any, float, float | None], Any]

_EXPLICIT = (integrate.RK23, integrate.RK45, integrate.DOP853)
#: Nearly eight, so that rounding leaves no ninth part.
_PARTS = 7.9
_MAX_DEPTH = 20
#: How many steps are checked at once. Those after one that fails are wasted.
_FIRST_BATCH, _LARGEST_BATCH, _MAX_NUMBERS = 16, 1024, 2**22


class Guide(NamedTuple):
    """What the value's solve has found: the ends of its steps, and the size of each state."""

    steps: Any
    sizes: Any

    @property
    def allowance(self) -> float:
        """The most steps for a derivative."""
        return 200_000.0 + 200 * len(self.steps)


class Step(NamedTuple):
    start: float
    stop: float
    before: Any
    after: Any
    #: The solution during the step, if that has been asked for.
    curve: Any
    #: The jumps in it, of which `after` has the terms.
    saltations: tuple[Saltation, ...] = ()
    #: Whether these are its only effect on derivatives: the solver may have met part of a spike.
    is_skipped: bool = False

    @property
    def is_divisible(self) -> bool:
        return abs(self.stop - self.start) > 1e-13 * abs(self.stop)


def take_step(solver: Any, name: str) -> None:
    message = solver.step()
    if solver.status == "failed":
        raise Unfinished(f"{name} did not converge for a derivative: {message}", UNFINISHED)


class Stepper:
    """Steps over the span of `system`. The leading states are those of `slope`.

    `add_jump` adds the term of a jump to the sensitivities in a state. Without it the steps are for
    the adjoint equation, and all have curves; with it, only those that hold one of the times.
    """

    def __init__(
        self,
        request: Request,
        system: System,
        slope: Slope,
        guide: Guide,
        new_solver: NewSolver,
        add_jump: Callable[[Any, Saltation], Any] | None,
    ) -> None:
        self._name, self._slope, self._size = request.solver, slope, slope.system.size
        self._new_solver, self._add_jump = new_solver, add_jump
        self._span, self._sign = (system.t0, system.t1), np.sign(system.t1 - system.t0)
        self._times, self._guide = np.sort(self._sign * system.times), self._sign * guide.steps
        #: The share of the usual step down to which one that holds a jump is cut.
        self._share = min(max(float(np.min(request.rtol)), 1e-7), 1e-3)
        self._inspector = Inspector(slope, guide.sizes, system.t1 - system.t0)
        self._batch = 8 * _FIRST_BATCH
        self._allowance = guide.allowance

    def steps(self, start: Any, allowance: float) -> Iterator[Step]:
        """The steps from `start`: at most `allowance`, and not far more than the value took."""
        self._allowance = min(self._allowance, allowance)
        return self._across(self._span[0], start, self._span[1], None, 0, 0.0)

    def _across(
        self, t: float, state: Any, stop: float, longest: float | None, depth: int, usual: float
    ) -> Iterator[Step]:
        """The steps up to `stop`. `usual` is the length of those around, before any was cut."""
        solver = None
        while t != stop:
            solver = solver or self._new_solver(t, state, stop, longest)
            batch = list(itertools.islice(self._taken(solver), self._batch))
            is_coarse, jumps = self._examine(batch, isinstance(solver, _EXPLICIT), depth)
            for i, step in enumerate(batch):
                if depth == 0:
                    usual = max(abs(step.stop - step.start), 0.9 * usual)
                stops = self._cuts(step, is_coarse[i], jumps[i], usual)
                if stops and depth < _MAX_DEPTH:
                    self._batch, solver = _FIRST_BATCH, None
                    for end in stops:
                        part = abs(end - t) / _PARTS
                        for finer in self._across(t, state, end, part, depth + 1, usual):
                            yield finer
                            t, state = finer.stop, finer.after
                    self._batch = min(self._batch, 2 * (i + 1))  # the next cut may be as near
                    break
                if jumps[i]:
                    step = self._over_jumps(step, jumps[i], usual)
                yield step
                t, state = step.stop, step.after
                if step.saltations or is_coarse[i]:  # the rest may not have been surveyed
                    self._batch, solver = _FIRST_BATCH, None
                    break
            else:
                largest = min(_LARGEST_BATCH, max(_FIRST_BATCH, _MAX_NUMBERS // len(state)))
                self._batch = min(2 * self._batch, largest)

    def _taken(self, solver: Any) -> Iterator[Step]:
        times, sign = self._times, self._sign
        upcoming = iter(times[np.searchsorted(times, sign * solver.t, "right") :].tolist())
        due = next(upcoming, np.inf)
        count = 0
        while solver.status == "running":
            t, before = solver.t, solver.y
            self._allowance, count = self._allowance - 1, count + 1
            # LSODA crawls where its Newton steps keep failing, and another method may not.
            is_stuck = type(solver) is integrate.LSODA and solver.njev > 200 + count / 2
            if self._allowance < 0 or is_stuck:
                cause = f"{self._name} did not converge for a derivative: it takes too many steps."
                raise Unfinished(cause, UNFINISHED)
            take_step(solver, self._name)
            if solver.t == t:
                continue
            has_curve = self._add_jump is None or due < sign * solver.t
            while due <= sign * solver.t:
                due = next(upcoming, np.inf)
            curve = solver.dense_output() if has_curve else None
            yield Step(t, solver.t, before, solver.y, curve)

    def _examine(
        self, batch: list[Step], is_explicit: bool, depth: int
    ) -> tuple[Any, list[list[Jump]]]:
        """Whether each step is too long, and the jumps in it that move."""
        if not np.isfinite(batch[-1].after).all():
            cause = f"{self._name} did not converge for a derivative: the solution is not finite."
            raise Unfinished(cause, UNFINISHED)
        ends = np.array([batch[0].start, *(step.stop for step in batch)])
        is_coarse = self._swallows_a_step(self._sign * ends)
        jumps: list[list[Jump]] = [[] for _ in batch]
        if self._slope.traits.is_polynomial:
            return is_coarse, jumps
        # Steps after one that is cut are taken again.
        count = 1 + int(np.argmax(is_coarse)) if is_coarse.any() else len(batch)
        states = [batch[0].before[: self._size], *(s.after[: self._size] for s in batch[:count])]
        points = np.column_stack([ends[: count + 1], states])
        will_cut = depth < _MAX_DEPTH and all(step.is_divisible for step in batch)
        found = self._inspector.inspect(points, is_coarse[:count], is_explicit, depth, will_cut)
        for jump in found.jumps:
            jumps[jump.segment].append(jump)
        return is_coarse, jumps

    def _swallows_a_step(self, ends: Any) -> Any:
        """Whether each step between the `ends` holds one of the value's that is much shorter."""
        # The last is short only because it reaches the end.
        guide = self._guide[:-1]
        guide = guide[np.searchsorted(guide, ends[0]) : np.searchsorted(guide, ends[-1], "right")]
        holders = np.searchsorted(ends, guide[:-1], "right") - 1
        holders = holders.clip(max=len(ends) - 2)
        is_held = (guide[1:] <= ends[holders + 1]) & (4 * np.diff(guide) < np.diff(ends)[holders])
        return np.bincount(holders[is_held], minlength=len(ends) - 1) > 0

    def _cuts(self, step: Step, is_coarse: bool, jumps: list[Jump], usual: float) -> list[float]:
        """The ends of the intervals in which `step` must be taken again, if it must."""
        if not (is_coarse or jumps):
            return []
        length, sign = abs(step.stop - step.start), self._sign
        if not jumps:
            return [step.stop] if step.is_divisible else []
        # A result must be on one side of a jump, and the term of that is added at a step's end.
        times = self._times[(sign * step.start < self._times) & (self._times < sign * step.stop)]
        longest = 0 if any(jump.is_blurred for jump in jumps) else self._share * usual
        is_long = length > max(longest, 256 * jumps[0].width)
        if is_long or (is_coarse and step.is_divisible):
            return [step.stop]
        return [*np.unique(times) * sign, step.stop] if len(times) else []

    def _over_jumps(self, step: Step, jumps: list[Jump], usual: float) -> Step:
        state, saltations = step.after, []
        if is_skipped := any(jump.is_blurred for jump in jumps):
            state = np.append(state[: self._size], step.before[self._size :])
        for jump in jumps:
            changing = np.ones(self._size, bool)
            if self._add_jump is not None:
                changing = step.before[self._size :].reshape(-1, self._size).any(axis=0)
            if saltation := jump.saltation(changing, self._span[1] - self._span[0]):
                is_long = abs(step.stop - step.start) > 1e-3 * usual
                if is_skipped and (is_long or not jump.is_whole):
                    jump.refuse("it is too steep to follow, and too wide to step over")
                saltations.append(saltation)
                state = state if self._add_jump is None else self._add_jump(state, saltation)
        if not saltations:
            return step
        return step._replace(after=state, saltations=tuple(saltations), is_skipped=is_skipped)
