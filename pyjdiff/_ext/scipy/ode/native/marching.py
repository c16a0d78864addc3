"""The loop over the steps, which all methods share.

It solves for a value, for sensitivities, or for the adjoint along the path of an earlier solve.
"""

import enum
import math
from typing import Any, Generic, NamedTuple, TypeVar

from pyjdiff._ext.scipy.ode.native.programs import LEAST, on_vectors, optimised, room
from pyjdiff._ir.nests.code import Code
from pyjdiff._ir.program import IR, ArrayType
from pyjdiff._loops.values import INT
from pyjdiff._loops.writing import Term, Vector, Writer

T = TypeVar("T")

#: By how much the length of a step may change at once, and the share of it that is used.
SHRINKAGE, GROWTH, SAFETY = 0.2, 10.0, 0.9


class Status(enum.IntEnum):
    FINISHED = 0
    #: By a terminal event.
    STOPPED = 1
    STEP_TOO_SMALL = 2
    NOT_FINITE = 3
    TOO_MANY_STEPS = 4


class Settings(NamedTuple):
    """The numbers that a run is given. Those that are `int` here are integers in its code."""

    size: int
    t0: float
    sign: float
    #: No step follows one that has reached this time.
    until: float
    #: The order of the error estimate, and the degree of a step's curve.
    order: float
    degree: int
    #: Whether the factors of that curve are `x` and `1 - x` in turn, and not all `x`.
    alternates: int
    #: How many of each the shared operands hold.
    floats: int
    integers: int
    stages: int = 0
    all_stages: int = 0
    first_step: float = 0.0
    max_step: float = math.inf
    allowance: float = math.inf
    #: For complex states, how many there are. Their imaginary parts follow all the real ones.
    pairs: int = 0
    times: int = 0
    stops: int = 1
    events: int = 0
    #: How many steps are recorded, and the curves of how many states.
    capacity: int = 0
    kept: int = 0
    #: The steps of the guide. One of ours holds none that is `ratio` times shorter.
    guide: int = 0
    ratio: float = 4.0
    #: The steps, the states and the kind of curve of the path that an adjoint equation reads.
    path_steps: int = 0
    path_size: int = 0
    path_degree: int = 0
    path_alternates: int = 0
    #: For an implicit method: the size of the Jacobian, how many blocks of states have it, its
    #: entries, those of its factors, and the tolerance of Newton's method.
    block: int = 0
    blocks: int = 0
    entries: int = 0
    filled: int = 0
    newton: float = 0.0
    is_derivative: int = 0


#: The settings that stay the same from one solve of a system to the next.
CONSTANT = (
    *("size", "degree", "alternates", "floats", "integers", "stages", "all_stages", "pairs"),
    *("events", "kept", "path_size", "path_degree", "path_alternates"),
    *("block", "blocks", "entries", "filled", "is_derivative"),
)


class Inputs(NamedTuple, Generic[T]):
    settings: T
    start: T
    #: Each state's `rtol`, and then each one's `atol`.
    tolerances: T
    times: T
    #: The times at which a step must end, of which the last is the end of the span.
    stops: T
    #: For each stop, the row of `seeds` that is added to the adjoint state there, or -1.
    seed_rows: T
    seeds: T
    guide: T
    path_ends: T
    path_curves: T
    #: For each event, its direction and the count at which it ends the solve.
    rules: T
    floats: T
    integers: T
    #: What the method needs.
    table: T
    layout: T


class Outputs(NamedTuple, Generic[T]):
    #: The status, the steps, the slopes, the Jacobians and the factorisations.
    counts: T
    last: T
    peaks: T
    states: T
    ends: T
    #: For each step, the state at its start and the coefficients of its curve.
    curves: T
    #: The values of the event functions at each of the `ends`.
    levels: T


class Blueprint(NamedTuple):
    """All that the code of a run depends on."""

    slope: IR
    events: IR
    jacobian: IR | None
    #: For the states, the forward states, the event functions and the factors of a Jacobian.
    sizes: tuple[int, int, int, int]
    inputs: Inputs[ArrayType]
    outputs: Outputs[int]
    #: If the programs are written into the code, the values of the `CONSTANT` settings.
    constants: tuple[int, ...] = ()


class Marcher:
    """Writes the code. A method says how one step is tried, and what its curve is."""

    #: The most coefficients that a curve has.
    MAX_DEGREE = 7

    def __init__(self, blueprint: Blueprint) -> None:
        self.w = w = Writer()
        self.blueprint = blueprint
        self.given: Inputs[Vector] = Inputs._make(map(w.input, blueprint.inputs))
        self.out: Outputs[Vector] = Outputs._make(map(w.output, blueprint.outputs))
        numbers = [self.given.settings[i] for i in range(len(Settings._fields))]
        kinds = Settings.__annotations__.values()
        settings: Any = [x.cast(INT) if kind is int else x for x, kind in zip(numbers, kinds)]
        for name, x in zip(CONSTANT, blueprint.constants):
            settings[Settings._fields.index(name)] = Term(w, int(x))
        self.s: Any = Settings._make(settings)
        self.size, self.room = self.s.size, room(blueprint.sizes[0])
        self.y, self.f, self.y_new, self.scale = (w.local(self.room) for _ in range(4))
        self.curve = w.local((self.MAX_DEGREE + 1) * self.room)
        #: What the programs are called on, and the slope that comes back.
        self.time, self.point, self.rate = w.local(LEAST), w.local(self.room), w.local(self.room)
        self.forward = w.local(room(blueprint.sizes[1]))
        self._pools = [w.local(x.shape[0], x.dtype) for x in self._pool_types]
        self._levels, self._before, self._counts = (
            w.local(room(blueprint.sizes[2])) for _ in range(3)
        )
        self.t, self.length = w.variable(self.s.t0), w.variable(self.s.first_step)
        self.is_accepted, self.is_retry, self._is_done = (w.variable(False) for _ in range(3))
        self._status, self._steps, self.slopes, self.jacobians, self.factorisations = (
            w.variable(0) for _ in range(5)
        )
        self._next_time, self._next_stop, self._in_guide = (w.variable(0) for _ in range(3))
        self._in_path = w.variable(self.s.path_steps - 1)

    @property
    def _pool_types(self) -> tuple[ArrayType, ArrayType]:
        return self.blueprint.inputs.floats, self.blueprint.inputs.integers

    def restart(self) -> None:
        """Forget the steps so far, since the state is new."""

    def forget_length(self) -> None:
        """The next step is not as long as the controller has asked."""

    def attempt(self, h: Term, t_new: Term) -> None:
        """Try a step to `y_new`, and set `is_accepted`, `is_retry` and the next `length`."""
        raise NotImplementedError

    def accept(self, h: Term, t_new: Term, width: Term) -> None:
        """Give `curve` its coefficients for the first `width` states, and set the slope `f`."""
        raise NotImplementedError

    def run(self, program: IR, arrays: list[Vector], result: Vector) -> None:
        own = tuple(ArrayType(x.memory.dtype, (x.memory.size,)) for x in arrays)
        program = on_vectors(program, own, self._pool_types)
        if self.blueprint.constants:
            pools = self.given.floats, self.given.integers
            self.w.inline(optimised(program), [*arrays, *pools, result])
        else:
            self.w.call(program, [*arrays, *self._pools, result])

    def go_to(self, t: Term) -> None:
        """Set the time for the programs, and the forward state at that time."""
        w, s, ends, step = self.w, self.s, self.given.path_ends, self._in_path
        self.time[0] = t = t.now()
        with w.when(s.path_size > 0):
            with w.as_long_as(lambda: (step > 0) & (s.sign * (t - ends[step]) > 0)):
                step.add(-1)
            with w.as_long_as(
                lambda: (step + 1 < s.path_steps) & (s.sign * (t - ends[step + 1]) < 0)
            ):
                step.add(1)
            curve = self.given.path_curves.at(step * ((s.path_degree + 1) * s.path_size))
            x = (t - ends[step]) / (ends[step + 1] - ends[step])
            self.interpolate(self.forward, curve, x, s.path_size, s.path_degree, s.path_alternates)

    def evaluate(self, t: Term) -> None:
        """The slope at `point` goes to `rate`."""
        self.go_to(t)
        self.run(self.blueprint.slope, [self.time, self.point, self.forward], self.rate)
        self.slopes.add(1)

    def interpolate(
        self, target: Vector, curve: Vector, x: Term, size: Any, degree: Term, alternates: Term
    ) -> None:
        w = self.w
        weight, is_turned = w.variable(1.0), w.variable(False)
        w.copy(target, curve, size)
        with w.range(degree) as d:
            weight.set(share := weight * w.where(is_turned, 1 - x, x))
            is_turned.set((alternates > 0) & ~is_turned)
            row = curve.at((d + 1) * size)
            with w.each(size) as i:
                target[i] += share * row[i]

    def set_scale(self, a: Vector, b: Vector) -> None:
        """What error is allowed in each state, from the larger of two values of it."""
        w, pairs, scale = self.w, self.s.pairs, self.scale
        rtol, atol = self.given.tolerances, self.given.tolerances.at(self.size)
        with w.each(w.where(pairs > 0, 0, self.size)) as i:
            scale[i] = atol[i] + w.apply("maximum", abs(a[i]), abs(b[i])) * rtol[i]
        with w.range(pairs) as i:
            sizes = [w.apply("hypot", y[i], y[pairs + i]) for y in (a, b)]
            scale[i] = scale[pairs + i] = atol[i] + w.apply("maximum", *sizes) * rtol[i]

    def mean_square(self, x: Vector) -> Term:
        """In units of the scale."""
        total = self.w.sum(self.size, lambda i: (x[i] / self.scale[i]) ** 2)
        return total / (self.size - self.s.pairs)

    def norm(self, x: Vector) -> Term:
        return self.w.apply("sqrt", self.mean_square(x))

    def end(self, status: Status) -> None:
        self._status.set(int(status))
        self._is_done.set(True)

    def code(self) -> Code:
        w, s, given = self.w, self.s, self.given
        w.copy(self._pools[0], given.floats, s.floats)
        w.copy(self._pools[1], given.integers, s.integers)
        w.copy(self.y_new, given.start, self.size)
        self._arrive(s.t0)
        is_fresh = w.variable(True)
        with w.until(self._is_done):
            with w.when(is_fresh):
                self._start()
                is_fresh.set(False)
            self._limit_length()
            with w.when(~self._is_done):
                self._step(is_fresh)
        counts = self._status, self._steps, self.slopes, self.jacobians, self.factorisations
        for i, count in enumerate(counts):
            self.out.counts[i] = count
        w.copy(self.out.last, self.y, self.size)
        return w.code()

    def _start(self) -> None:
        w = self.w
        w.copy(self.point, self.y, self.size)
        self.evaluate(self.t)
        w.copy(self.f, self.rate, self.size)
        with w.when(~w.is_finite(w.sum(self.size, lambda i: 0 * self.f[i]))):
            self.end(Status.NOT_FINITE)
        self.restart()
        with w.when(self.length.equals(0) & ~self._is_done):
            self._choose_first_length()

    def _choose_first_length(self) -> None:
        """From the sizes of the state and two derivatives (Hairer, Norsett and Wanner, II.4)."""
        w, s, y, f = self.w, self.s, self.y, self.f
        span = abs(self.given.stops[s.stops - 1] - self.t)
        self.set_scale(y, y)
        state, slope = self.norm(y), self.norm(f)
        trial = w.min(w.where((state < 1e-5) | (slope < 1e-5), 1e-6, 0.01 * state / slope), span)
        with w.each(self.size) as i:
            self.point[i] = y[i] + trial * s.sign * f[i]
        self.evaluate(self.t + trial * s.sign)
        with w.each(self.size) as i:
            self.rate[i] -= f[i]
        bend = self.norm(self.rate) / trial
        suited = (0.01 / w.max(slope, bend)) ** (1 / (s.order + 1))
        suited = w.where((slope <= 1e-15) & (bend <= 1e-15), w.max(1e-6, trial * 1e-3), suited)
        self.length.set(w.min(w.min(100 * trial, suited), w.min(span, s.max_step)))

    def _limit_length(self) -> None:
        """A step is at least ten times the gap from its start to the next float."""
        w, t, length = self.w, self.t, self.length
        is_long = ~self.is_retry & (length > self.s.max_step)
        with w.when(is_long):
            length.set(self.s.max_step)
            self.forget_length()
        with w.when(~(length > 1e-14 * abs(t) + 1e-300)):
            exponent = w.apply("floor", w.apply("log2", abs(t)))
            least = 10 * 2.0 ** w.max(exponent - 52, -1074.0)
            with w.when(~self.is_retry & ~is_long & (length < least)):
                length.set(least)
                self.forget_length()
            with w.when(~(length >= least) & ~self._is_done):
                self.end(Status.STEP_TOO_SMALL)

    def _guided(self, length: Term) -> Term:
        """That `length`, or less if the step would hold a much shorter one of the guide."""
        w, s, guide, first = self.w, self.s, self.given.guide, self._in_guide
        with w.as_long_as(lambda: (first < s.guide) & (s.sign * (guide[first] - self.t) < 0)):
            first.add(1)
        length, j = w.variable(length), w.variable(first)
        with w.as_long_as(lambda: (j < s.guide) & (s.sign * (guide[j + 1] - self.t) <= length)):
            longest = w.max(s.ratio * abs(guide[j + 1] - guide[j]), abs(guide[j] - self.t))
            length.set(w.min(length, longest))
            j.add(1)
        return length.now()

    def _step(self, is_fresh: Term) -> None:
        w, s, given, t = self.w, self.s, self.given, self.t.now()
        wanted, stop = self.length.now(), given.stops[self._next_stop]
        t_new = t + s.sign * self._guided(wanted)
        is_at_stop = s.sign * (t_new - stop) >= 0
        t_new = w.where(is_at_stop, stop, t_new)
        self.attempt(h := t_new - t, t_new)
        with w.when(self.is_accepted):
            self.is_retry.set(False)
            self._record(t, h, t_new)
            self._steps.add(1)
            with w.when(is_at_stop):
                with w.when(self.length > abs(h)):  # it was short for no fault of its own
                    self.length.set(w.max(self.length, wanted))
                with w.when(((row := given.seed_rows[self._next_stop]) >= 0) & (s.path_size > 0)):
                    seed = given.seeds.at(row * s.path_size)
                    with w.each(s.path_size) as i:
                        self.y_new[i] += seed[i]
                    is_fresh.set(True)
                self._next_stop.add(1)
            with w.when(self._steps > s.allowance):
                self.end(Status.TOO_MANY_STEPS)
            with w.when(s.sign * (t_new - s.until) >= 0):
                self.end(Status.FINISHED)
            self._arrive(t_new)

    def _record(self, t: Term, h: Term, t_new: Term) -> None:
        """The states at the times within the step, and its curve."""
        w, s, times, size = self.w, self.s, self.given.times, self.size

        def is_due() -> Term:
            return (self._next_time < s.times) & (s.sign * (times[self._next_time] - t_new) <= 0)

        w.copy(self.curve, self.y, size)
        self.accept(h, t_new, w.where(is_due(), size, s.kept))
        with w.as_long_as(is_due):
            row, x = self.out.states.at(self._next_time * size), (times[self._next_time] - t) / h
            self.interpolate(row, self.curve, x, size, s.degree, s.alternates)
            self._next_time.add(1)
        with w.when(self._steps < s.capacity), w.range(s.degree + 1) as d:
            row = self.out.curves.at((self._steps * (s.degree + 1) + d) * s.kept)
            w.copy(row, self.curve.at(d * size), s.kept)

    def _arrive(self, t: Term) -> None:
        """Move to `y_new`, and count the events on the way there."""
        w, s, out, has_room = self.w, self.s, self.out, self._steps <= self.s.capacity
        self.t.set(t)
        with w.each(self.size) as i:
            self.y[i] = value = self.y_new[i]
            out.peaks[i] = w.apply("maximum", out.peaks[i], abs(value))
        with w.when(has_room):
            out.ends[self._steps] = t
        with w.when(s.events > 0):
            self.time[0] = t
            self.run(self.blueprint.events, [self.time, self.y], self._levels)
            with w.range(s.events) as i:
                before, level, way = self._before[i], self._levels[i], self.given.rules[2 * i]
                rises = (before <= 0) & (level >= 0) & (way >= 0)
                falls = (before >= 0) & (level <= 0) & (way <= 0)
                with w.when((rises | falls) & (self._steps > 0)):
                    self._counts[i] += 1
                    with w.when(self._counts[i] >= self.given.rules[2 * i + 1]):
                        self.end(Status.STOPPED)
                self._before[i] = level
                with w.when(has_room):
                    out.levels[self._steps * s.events + i] = level
