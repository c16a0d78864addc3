"""Running a stepper's nest, and reading the path that it has recorded."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._ext.scipy.ode.native.linearisation import Linearisation
from pyjdiff._ext.scipy.ode.native.marching import (
    CONSTANT,
    Blueprint,
    Inputs,
    Outputs,
    Settings,
    Status,
)
from pyjdiff._ext.scipy.ode.native.programs import (
    LEAST,
    adjoint_slope,
    ignoring_path,
    no_events,
    packed,
    room,
    vector,
)
from pyjdiff._ext.scipy.ode.native.radau import Radau, radau_method
from pyjdiff._ext.scipy.ode.native.runge_kutta import RungeKutta, explicit_method
from pyjdiff._ir.program import IR, TupleType, one_statement
from pyjdiff._loops.values import FLOAT, INT, Unsupported
from pyjdiff._transforms.running.executable import Executable
from pyjdiff._transforms.solvers.callbacks import invalid_point

#: After this many slopes, which take about as long as compiling does, a stepper is compiled for
#: its slope alone. That gains nothing if the slope reads a large array.
SPECIALISED_AFTER, _LARGE = 400_000, 2**16

_INTEGERS = "seed_rows", "integers", "layout"
_constants = operator.attrgetter(*CONSTANT)
_NONE, _NO_INTEGERS = np.zeros(LEAST), np.zeros(LEAST, np.int64)
_NO_SEEDS = np.zeros(16, np.int64)


def _capacity(count: float) -> int:
    """Lengths that vary are rounded up, since each needs a plan of its own."""
    return 1 << max(int(count), 15).bit_length()


def _padded(x: Any, length: int) -> Any:
    if len(x) == length:
        return x if x.flags.c_contiguous else x.copy()
    result = np.zeros(length, x.dtype)
    result[: len(x)] = x
    return result


class Path(NamedTuple):
    """The steps of a solve, with the curves of its first `size` states."""

    ends: Any
    #: As the nest has left them, with room for more.
    coefficients: Any
    size: int
    degree: int
    alternates: bool
    last: Any

    @property
    def _curves(self) -> Any:
        shape = len(self.ends) - 1, self.degree + 1, self.size
        return self.coefficients[: shape[0] * shape[1] * shape[2]].reshape(shape)

    @property
    def states(self) -> Any:
        """At the `ends`, in rows."""
        return np.concatenate([self._curves[:, 0], self.last[None, : self.size]])

    @property
    def bends(self) -> Any:
        """For each step, by how much the tangent at its start misses its end."""
        curves = self._curves
        return curves[:, 2] if self.alternates else -curves[:, 2:].sum(axis=1)

    def steps_at(self, times: Any) -> Any:
        inner = self.ends[1:-1]
        is_forward = self.ends[-1] > self.ends[0]
        return inner.searchsorted(times) if is_forward else (-inner).searchsorted(-times)

    def at(self, times: Any) -> Any:
        """The states at these times, in rows."""
        steps, factors = self.steps_at(times), np.ones((len(times), 1, self.degree + 1))
        starts = self.ends[steps]
        factors[:, 0, 1:] = x = ((times - starts) / (self.ends[steps + 1] - starts))[:, None]
        if self.alternates:
            factors[:, 0, 2::2] = 1 - x
        return (factors.cumprod(2) @ self._curves[steps])[:, 0]


class Run(NamedTuple):
    status: Status
    steps: int
    #: SciPy's `nfev`, `njev` and `nlu`, without the slopes that only curves need.
    statistics: Any
    #: At the times that were asked for, in rows.
    states: Any
    #: The largest that each state has been.
    peaks: Any
    path: Path
    #: The values of the event functions at the ends of the steps.
    levels: Any


class Events(NamedTuple):
    #: From the time, the state and the shared operands, to the value of each.
    program: IR
    directions: tuple[float, ...]
    #: The count at which each ends the solve.
    limits: tuple[float, ...]


class Seeds(NamedTuple):
    """The sources of an adjoint equation, which runs backwards along `path`."""

    path: Path
    cotangents: Any
    #: For each stop, its row of those, or -1.
    rows: Any


def _load(blueprint: Blueprint) -> Executable:
    try:
        code = (RungeKutta if blueprint.jacobian is None else Radau)(blueprint).code()
    except Unsupported:  # the slope has loops or branches of its own
        return _load(blueprint._replace(constants=()))
    program = one_statement("nest", code.inputs, TupleType(code.outputs), (code,))
    return Executable(program, minds_ties=False)


@functools.lru_cache(maxsize=256)
def _plan(
    slope: IR,
    events: IR,
    jacobian: IR | None,
    constants: tuple[int, ...],
    is_specialised: bool,
    steps: int,
    times: int,
    *lengths: int,
) -> Executable:
    """With room for this many `steps` and `times`, for inputs of these `lengths`."""
    s, names = SimpleNamespace(**dict(zip(CONSTANT, constants))), Inputs._fields
    inputs = (vector(n, INT if name in _INTEGERS else FLOAT) for name, n in zip(names, lengths))
    outputs = 5, s.size, s.size, times * s.size, steps + 1
    more = steps * (s.degree + 1) * s.kept, (steps + 1) * s.events
    sizes = s.size, s.path_size, s.events, s.filled
    arrays: Any = Inputs._make(inputs), Outputs._make(map(room, (*outputs, *more)))
    return _load(
        Blueprint(slope, events, jacobian, sizes, arrays[0], arrays[1], constants * is_specialised)
    )


@dataclass
class _History:
    """What solves of one kind have learnt."""

    #: For how many steps the next has room.
    capacity: int
    slopes: int = 0


@functools.lru_cache(maxsize=256)
def _history(slope: IR, method: str, kept: int, is_derivative: bool) -> _History:
    return _History(_capacity(np.clip(2**12 // (1 + 5 * kept), 127, 4095)))


def march(
    method: str,
    slope: IR,
    shared: Sequence[Any],
    start: Any,
    stops: Any,
    tolerances: tuple[Any, Any],
    *,
    times: Any = _NONE[:0],
    guide: Any = _NONE[:1],
    events: Events | None = None,
    seeds: Seeds | None = None,
    linear: Linearisation | None = None,
    **settings: Any,
) -> Run:
    """Solve from the time `t0` among the `settings`, through each of the `stops`.

    The `times` are in the order in which they come. With `seeds`, the `slope` is the program that
    pulls back a cotangent. Radau's method needs the Jacobian, which is `linear`.
    """
    size, kept = len(start), settings.setdefault("kept", 0)
    table, own = radau_method() if linear else explicit_method(method)
    settings |= own | {"size": size, "times": len(times), "stops": len(stops)}
    settings.setdefault("until", stops[-1])
    settings.update(sign=1 if stops[-1] > settings["t0"] else -1, guide=len(guide) - 1)
    both = np.zeros(room(2 * size))
    both[:size], both[size : 2 * size] = tolerances
    rules, layout, jacobian = _NONE, _NO_INTEGERS, None
    rows, cotangents, ends, curves = _NO_SEEDS, _NONE, _NONE, _NONE
    if events:
        settings["events"] = count = len(events.limits)
        rules = _padded(np.transpose(events[1:]).ravel(), room(2 * count))
    if seeds:
        path, rows, cotangents = seeds.path, seeds.rows, seeds.cotangents.ravel()
        settings.update(path_steps=len(path.ends) - 1, path_size=path.size)
        settings.update(path_degree=path.degree, path_alternates=path.alternates)
        ends, curves = _padded(path.ends, _capacity(len(path.ends))), path.coefficients
        cotangents = _padded(cotangents, room(path.size * _capacity(len(seeds.cotangents))))
    if linear:
        rtol = float(both[:size].min())
        settings |= linear.settings | {"blocks": 1 if seeds else size // len(linear.colours)}
        share = max(rtol**0.5, 0.003) if settings.get("is_derivative") else rtol**0.5
        settings["newton"] = max(10 * np.finfo(float).eps / rtol, min(0.03, share))
        layout, jacobian = linear.layout(seeds is not None), linear.program_after(shared)
        shared = [*shared, linear.colours]
    floats, integers = packed(shared)
    settings.update(floats=len(floats), integers=len(integers))
    stops = _padded(np.asarray(stops, float), _capacity(len(stops)))
    arrays = [
        *(_padded(start, room(size)), both, _padded(times, _capacity(len(times))), stops),
        *(_padded(rows, len(stops)), cotangents, _padded(guide, _capacity(len(guide)))),
        *(ends, curves, rules, floats, integers, table, layout),
    ]
    slope = adjoint_slope(slope) if seeds else ignoring_path(slope)
    history = _history(slope, method, kept, "is_derivative" in settings)
    return _run(slope, events, jacobian, arrays, settings, history)


def _run(
    slope: IR,
    events: Events | None,
    jacobian: IR | None,
    arrays: list[Any],
    settings: dict[str, Any],
    history: _History,
) -> Run:
    while True:
        s = Settings(capacity=0 if "path_size" in settings else history.capacity, **settings)
        inputs = [np.array(s, float), *arrays]
        is_busy = history.slopes >= SPECIALISED_AFTER and s.floats <= _LARGE
        rows = s.times if s.times * s.size > 4096 else _capacity(s.times)
        programs = slope, events.program if events else no_events(), jacobian
        executable = _plan(*programs, _constants(s), is_busy, s.capacity, rows, *map(len, inputs))
        try:
            out: Outputs[Any] = Outputs._make(executable.run(inputs))
        except GuardFailed as failure:
            raise invalid_point(failure) from None
        status, steps = Status(int(out.counts[0])), int(out.counts[1])
        history.slopes += int(out.counts[2])
        if status > Status.STOPPED or not s.capacity:
            break
        is_roomy = s.capacity > 4 * steps and out.curves.size > 2**15
        if steps > s.capacity or is_roomy:
            history.capacity = _capacity(1.1 * steps)
        if steps <= s.capacity:
            break
    taken, steps = steps, min(steps, s.capacity)
    return Run(
        status,
        taken,
        out.counts[2:5],
        out.states[: s.times * s.size].reshape(s.times, s.size),
        out.peaks[: s.size],
        Path(out.ends[: steps + 1], out.curves, s.kept, s.degree, s.alternates > 0, out.last),
        out.levels[: (steps + 1) * s.events].reshape(steps + 1, s.events),
    )
