"""The solves of a derivative in compiled code, for a slope with no jump that moves.

Each has an error control of its own, and takes no step that holds a much shorter one of the
value's. Its chords are inspected afterwards, and it is repeated with shorter steps at narrow edges.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.ode.adjoints import refined_gradients
from pyjdiff._ext.scipy.ode.inspection import Inspector
from pyjdiff._ext.scipy.ode.native.linearisation import Linearisation, linearised
from pyjdiff._ext.scipy.ode.native.marching import Status
from pyjdiff._ext.scipy.ode.native.programs import stays_native
from pyjdiff._ext.scipy.ode.native.solver import Path, Run, Seeds, march
from pyjdiff._ext.scipy.ode.screening import doubtful_steps
from pyjdiff._ext.scipy.ode.systems import IMPLICIT, UNFINISHED, Request, System
from pyjdiff._ext.scipy.ode.tolerances import LOOSEST, Tolerances, refined
from pyjdiff._ext.scipy.ode.values import Solution
from pyjdiff._ir.host import Unfinished
from pyjdiff._ir.program import IR
from pyjdiff._transforms.solvers.jumps import Slope
from pyjdiff._transforms.solvers.roughness import pattern

#: How often a step may be cut, and at which shares of it.
_ROUNDS, _CUTS = 3, np.linspace(0, 1, 9)
#: From this `rtol` on, the eighth order pays.
_TIGHT = 1e-5
#: The curves of sensitivities are kept for a dense output if their steps hold no more numbers.
_MOST_KEPT = 2**19


@functools.lru_cache(maxsize=8)
def _schedule(
    sign: int, seeded: tuple[float, ...], more: tuple[float, ...]
) -> tuple[Any, Any, Any]:
    """The times at which an adjoint solve starts and stops, for a forward one with this `sign`.

    Also the row of the seeds for each `seeded` time, and for each stop its row, or -1.
    """
    keys = -sign * np.array(seeded)
    distinct, rows = np.unique(keys, return_inverse=True)
    marks = np.union1d(distinct, np.maximum(-sign * np.array(more), distinct[0]))
    places = np.full(len(marks), -1)
    places[marks.searchsorted(distinct)] = np.arange(len(distinct))
    return -sign * marks, rows, places[1:]


def _off_zero(x: Any) -> Any:
    return np.where(x == 0, 1e-4 * abs(pattern(x.size)).reshape(x.shape), x).astype(x.dtype)


def is_path_enough(request: Request) -> bool:
    """Whether an adjoint equation may read the path of the user's own solve.

    A stiff solve's curves are poorer than its steps. A dense one's states may be for other times.
    """
    is_fine = bool(np.min(request.rtol) <= LOOSEST)
    return is_fine and request.method not in IMPLICIT and not request.is_dense


class NotSmooth(Exception):
    """SciPy must take the steps."""


class SmoothSolver:
    """`asked` are the tolerances that are tried first."""

    def __init__(
        self, request: Request, system: System, slope: Slope, value: Solution, asked: Tolerances
    ) -> None:
        self._request, self._system, self._slope = request, system, slope
        self._value, self._asked, self._sign = value, asked, 1 if system.t1 > system.t0 else -1
        self._is_possible = stays_native(system.slope) and system.t0 != system.t1
        # No edge of a polynomial moves, but a step may pass over a pulse in time. A table has too
        # many knots to look for one.
        traits = slope.traits
        self._is_inspected = not traits.is_polynomial or (traits.is_forced and traits.is_seamless)
        self._linear: Linearisation | None = None
        #: Times at which steps end, for the sake of edges; and whether the slope has any roughness.
        self._stops, self._is_rough = np.array([system.t1]), False
        #: The latest forward solve, and its tolerances.
        self._run: Run | None = None
        self._tolerances: Tolerances | None = None

    @property
    def numbers(self) -> int:
        return self._run.path.coefficients.size if self._run else 0

    @property
    def peaks(self) -> Any:
        """The largest that each state has been, or None if SciPy takes the steps."""
        return self._run.peaks if self._run and self._is_possible else None

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        if self._is_possible and self._request.method in IMPLICIT and self._linear is None:
            original = self._system.original
            self._linear = linearised(original.slope, original.shared)
            self._is_possible = bool(self._linear and self._linear.elimination)
        if not self._is_possible:
            raise NotSmooth
        try:
            yield
        except (Unfinished, NotSmooth):  # SciPy's steps may get through, or will say why not
            self._is_possible = False
            raise NotSmooth from None

    def sensitivities(self, tolerances: Tolerances) -> Any:
        size = len(self._system.start)
        is_dense = self._request.is_dense and size * len(self._value.guide.steps) <= _MOST_KEPT
        surveyed = self._slope.system.size * self._is_inspected
        with self._trying():
            return self._follow(self._tolerances or tolerances, size if is_dense else surveyed)

    def gradients(
        self, tolerances: Tolerances, backward: IR, cotangent: Any, sources: list[Any]
    ) -> tuple[Any, Any, Any]:
        """With the largest that the adjoint state has been, and the forward one."""
        if not stays_native(backward) or (self._system.lower and self._request.method in IMPLICIT):
            raise NotSmooth
        system, sign, run = self._system, self._sign, self._value.run
        is_own = run and run.path.size == len(system.start) and not system.lower
        with self._trying():
            is_enough = is_own and tolerances is self._asked and is_path_enough(self._request)
            if (
                run
                and is_enough
                and not self._slope.traits.switches
                and self._is_resolved(run.path)
            ):
                self._run, self._tolerances = run, tolerances
            self._follow(tolerances, len(system.start), is_read=True)
            assert self._run is not None
            path, is_seeded = self._run.path, cotangent.any(axis=1)
            # A pulse in the Jacobian may lie between kinks or edges in neighbouring steps.
            more = path.ends.tolist() if self._is_rough else [system.t0]
            marks, rows, places = _schedule(sign, (*system.times[is_seeded].tolist(),), (*more,))
            sums = cotangent[is_seeded]
            if len(rows) > rows.max() + 1:  # a time comes twice
                np.add.at(sums := np.zeros_like(sums), rows, cotangent[is_seeded])
            else:
                sums[rows] = cotangent[is_seeded]
            start = np.zeros(sum(x.size for x in sources))
            start[: path.size] = sums[0]
            if len(marks) == 1:
                return start, np.zeros(path.size), self._run.peaks
            last = path.steps_at(marks[0])
            first = abs(path.ends[last + 1] - path.ends[max(last - 1, 0)]) / 2

            is_free = self._is_free(tolerances.rtol) and len(marks) < len(path.ends)

            def solve(rtol: float, atol: Any, allowance: float) -> tuple[Any, Any, int]:
                found = self._march(
                    *(backward, start, marks[1:], rtol, atol, allowance),
                    t0=marks[0],
                    guide=path.ends[last::-1],
                    ratio=(1.5 if self._is_inspected else 3.0) * (1 + is_free),
                    method="DOP853" if is_free else None,
                    seeds=Seeds(path, sums, places),
                    first_step=first,
                )
                peaks[:] = found.peaks[: path.size]
                return found.path.last[: len(start)], found.peaks, found.steps

            peaks = np.zeros(path.size)
            return refined_gradients(solve, sources, tolerances.rtol), peaks, self._run.peaks

    def _march(
        self,
        slope: IR,
        start: Any,
        stops: Any,
        rtol: float,
        atol: Any,
        allowance: float,
        method: str | None = None,
        **options: Any,
    ) -> Run:
        request = self._request
        method = "Radau" if self._linear else method or request.method
        if method == "RK23" and rtol < np.min(request.rtol):
            method = "RK45"
        run = march(
            *(method, slope, self._system.shared, start, stops, (rtol, atol)),
            linear=self._linear,
            max_step=request.max_step,
            allowance=min(allowance, self._value.guide.allowance),
            is_derivative=True,
            **options,
        )
        if run.status != Status.FINISHED or not np.isfinite(run.peaks).all():
            raise Unfinished(f"{request.solver} did not converge for a derivative.", UNFINISHED)
        return run

    def _follow(self, tolerances: Tolerances, kept: int, is_read: bool = False) -> Any:
        """The states at the times, from a solve with tolerances that suit them.

        The whole path `is_read` if an adjoint equation follows.
        """
        system, sign, shape = self._system, self._sign, tolerances.atol.shape
        is_later = system.times != system.t0
        if not is_later.any():
            is_later = ~is_later

        def solve(tolerances: Tolerances, allowance: float) -> tuple[Any, Any, Any, int]:
            run = self._run
            if run and run is self._value.run and tolerances is self._tolerances:
                states = self._value.states
            elif run and tolerances is self._tolerances and run.path.size == len(system.start):
                states = run.path.at(system.times)
            else:
                keys = np.unique(sign * system.times)
                run = self._forward(tolerances, allowance, sign * keys, kept, is_read)
                states = run.states[keys.searchsorted(sign * system.times)]
                if self._tolerances is None or tolerances.rtol <= self._tolerances.rtol:
                    self._run, self._tolerances = run, tolerances
            sizes = abs(states[is_later]).max(axis=0)
            if is_read:
                sizes = tolerances.sizes_on_path(sizes, run.path.states)
            return states, sizes.reshape(shape), run.peaks.reshape(shape), run.steps

        return refined(solve, tolerances)

    def _is_free(self, rtol: float) -> bool:
        """Whether the eighth order, which needs fewer slopes, may replace the user's method."""
        is_smooth = not self._is_rough and self._slope.traits.is_seamless
        return is_smooth and not self._linear and rtol <= _TIGHT

    def _forward(
        self, tolerances: Tolerances, allowance: float, times: Any, kept: int, is_read: bool
    ) -> Run:
        system, rtol, atol = self._system, tolerances.rtol, tolerances.atol
        for _ in range(_ROUNDS + 1):
            is_free = is_read and rtol < self._asked.rtol / 30 and self._is_free(rtol)
            run = self._march(
                *(system.slope, system.start, self._stops, rtol, atol.ravel(), allowance),
                t0=system.t0,
                times=times,
                guide=self._value.guide.steps[:-1],  # the last is short only to reach the end
                # The curve of a long step of that order is poor where the equations are stiff.
                ratio=1.5 if is_free else 4.0,
                method="DOP853" if is_free else None,
                kept=kept,
            )
            if self._is_resolved(run.path):
                return run
        if self._slope.traits.is_polynomial:  # SciPy's steps would not be inspected at all
            return run
        raise NotSmooth

    def _is_resolved(self, path: Path) -> bool:
        """Whether no step of `path` is too long. If one is, later solves stop inside it."""
        system, slope, sign = self._system, self._slope, self._sign
        if not self._is_inspected:
            return True
        points = np.column_stack([path.ends, path.states[:, : slope.system.size]])
        if path.ends[-1] != system.t1:  # it has passed a terminal event
            points[-1] = system.t1, *path.at(np.array([system.t1]))[0]
        bends = path.bends[:, : slope.system.size]
        steps = doubtful_steps(slope.system.slope, slope.shared, points, bends).nonzero()[0]
        if not len(steps):
            return True
        sizes, span = abs(points[:, 1:]).max(axis=0), system.t1 - system.t0
        chords, is_coarse = points[[steps, steps + 1]], np.zeros(len(steps), bool)
        found = Inspector(slope, sizes, span).inspect(chords, is_coarse, not self._linear, 0, False)
        if found.jumps:
            raise NotSmooth
        self._is_rough |= found.is_broken
        moving, shared = slope.system.moving, slope.shared
        if slope.traits.is_forced and not all(
            x.all() for x in (sizes, *(shared[i] for i in moving))
        ):
            # A pulse of no height is in no value, but it is in the derivative for that height.
            shared = [_off_zero(x) if i in moving else x for i, x in enumerate(shared)]
            chords[..., 1:] += _off_zero(sizes) - sizes
            nearby = Slope(slope.system._replace(shared=shared))
            Inspector(nearby, sizes, span).inspect(chords, is_coarse, False, 0, False)
        if not is_coarse.any():
            return True
        starts, stops = sign * chords[:, is_coarse, 0]
        cuts = np.outer(starts, 1 - _CUTS) + np.outer(stops, _CUTS)
        cuts = cuts[(sign * system.t0 < cuts) & (cuts < sign * system.t1)]
        self._stops, self._is_rough = sign * np.union1d(sign * self._stops, cuts), True
        return False
