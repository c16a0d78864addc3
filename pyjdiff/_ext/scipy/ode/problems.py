"""An initial value problem in a trace, and the `ode` statements that solve it."""

import copy
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.ode.integrators import Integrator
from pyjdiff._ext.scipy.ode.native.programs import Assembler, stays_native, with_inputs
from pyjdiff._ext.scipy.ode.orders import order_in
from pyjdiff._ext.scipy.ode.systems import System
from pyjdiff._ext.scipy.solvers import must_run, plain_operands
from pyjdiff._ir.host import HostFunction
from pyjdiff._ir.program import ArrayType, TupleType, input_types
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import (
    Callback,
    call_host,
    real_array,
    record,
    trace_callback,
)

#: With more states times differentiated values than this, a derivative solves the adjoint equation.
MAX_SENSITIVITIES = 20_000
#: For more differentiated values than this, so does a single gradient.
FEW_VALUES = 4
_NO_LIMIT = 2**53
_FLOAT = np.dtype(np.float64)


def trace_real(f: Function, samples: list[Array], name: str) -> Callback:
    """`trace_callback`, with each complex operand as two real ones."""
    callback = trace_callback(f, samples, name)
    if not any(x.dtype.kind == "c" for x in callback.shared):
        return callback
    parts = [[x.real, x.imag] if x.dtype.kind == "c" else [x] for x in callback.shared]
    a, types = Assembler(), input_types(callback.program)
    own = list(map(a.input, types[: len(samples)]))
    inputs = [[a.input(ArrayType(x.dtype, x.shape)) for x in part] for part in parts]
    shared = [
        a.add("complex", part, type_) if len(part) == 2 else part[0]
        for part, type_ in zip(inputs, types[len(samples) :])
    ]
    program = a.finish(a.call(callback.program, own + shared))
    return Callback(program, [x for part in parts for x in part], callback.size)


class Problem:
    """`y' = f(t, y)` from `start`, over `span`. `f` is traced at the time `sample`."""

    def __init__(self, f: Function, start: Array, span: Any, sample: Array, name: str) -> None:
        if start.ndim != 1 or not start.size:
            raise ValueError("`y0` must be 1-dimensional, and not empty.")

        def slope(t: Array, y: Array) -> Array:
            return np.broadcast_to(np.ravel(real_array(f(t, y))), start.shape)

        self.slope, self.ends = trace_real(slope, [sample, start], name), [start, *span]

    def until(self, time: Array) -> "Problem":
        """Cut short at this time, for an `Integrator` that has a bound."""
        short, (start, t0, t1), slope = copy.copy(self), self.ends, self.slope
        program = with_inputs(slope.program, 2, (ArrayType(_FLOAT, ()),))
        short.slope = Callback(program, [stop_gradient(t1), *slope.shared], slope.size)
        short.ends = [start, t0, time]
        return short

    def solve(self, solver: HostFunction, times: Array, events: int = 0) -> tuple[Array, Array]:
        """The states at `times`, and the solver's statistics.

        The last times are those of `events`, whose states must stay on their surfaces.
        """
        slope, limit, few = self.slope, _NO_LIMIT, _NO_LIMIT
        if isinstance(solver, Integrator):
            if holds_differentiated([self.ends, times, slope.shared]):
                solver = solver.checking(len(times) - events)
            limit = MAX_SENSITIVITIES
            # One solve of the sensitivities serves every call of a dense output.
            if stays_native(slope.program) and slope.size > 1 and not solver.is_interpolated:
                few = FEW_VALUES
        states, statistics = record_ode(solver, slope, [*self.ends, times], limit, few)
        statistics = stop_gradient(statistics)
        must_run(statistics[2] + 1)  # a count of zero would be a tie
        if isinstance(solver, Integrator) and holds_tracer(times):
            states = self._for_moving_times(solver, times, states)
        return states, statistics

    def _for_moving_times(self, solver: Integrator, times: Array, states: Array) -> Array:
        """The same `states`. If they are stiff, their slopes are no derivative for the time."""
        order = order_in(times)
        if not (len(times) and holds_differentiated(times)):
            return states
        operands = [*self.ends, times, *self.slope.shared, states]
        function = solver.for_corrections(self.slope.program, order)
        (corrections,) = call_host(function, operands, np.zeros(states.shape))
        return states + (times - stop_gradient(times))[:, None] * stop_gradient(corrections)

    def plain(self, times: Any, what: str, way_out: str, is_discrete: bool) -> System:
        """The system with plain values, to work out `what`, which depends on the solver's steps."""
        operands = [*self.ends, times, *self.slope.shared]
        return System(self.slope.program, plain_operands(operands, what, way_out, is_discrete))


def record_ode(
    solver: HostFunction, slope: Callback, own: list[Array], limit: int, few: int
) -> list[Array]:
    """`own` are the start, the two ends of the span, and the times."""
    types = ArrayType(_FLOAT, (len(own[3]), slope.size)), ArrayType(_FLOAT, (3,))
    params = solver, slope.program, limit, returning([]), returning([]), (), (), (), False, few
    return record("ode", [*own, *slope.shared], TupleType(types), *params)
