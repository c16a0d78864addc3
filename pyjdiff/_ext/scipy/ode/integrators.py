"""What runs the `ode` statement of an initial value problem."""

import contextlib
import enum
import functools
import operator
import pickle
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._ext.scipy.ode.derivatives import Derivatives, asked_of
from pyjdiff._ext.scipy.ode.mending import Screen, mended
from pyjdiff._ext.scipy.ode.native.programs import stays_native
from pyjdiff._ext.scipy.ode.smooth import is_path_enough
from pyjdiff._ext.scipy.ode.systems import (
    ODEINT,
    Recent,
    Request,
    Sensitivities,
    System,
    system_of,
)
from pyjdiff._ext.scipy.ode.tolerances import Tolerances
from pyjdiff._ext.scipy.ode.values import Solution, ValueSolver
from pyjdiff._ext.scipy.ode.velocities import Velocities
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.solvers.callbacks import program_of
from pyjdiff._transforms.solvers.jumps import Derivation

_ODEINT_TOLERANCE = 1.49012e-8

_solutions: Recent[Solution] = Recent()
_sensitivities: Recent[Derivatives] = Recent()
_velocities: Recent[Velocities] = Recent()


class Times(enum.Enum):
    """What the times of a statement are."""

    #: The end of the span alone.
    LAST = enum.auto()
    #: Those of `t_eval`.
    ORDERED = enum.auto()
    #: Any within the span, in any order.
    ANY = enum.auto()


class Setup(NamedTuple):
    """The user's call, for `size` real states."""

    size: int
    method: str
    options: bytes
    is_complex: bool = False
    is_dense: bool = False

    def request(self) -> Request:
        options = pickle.loads(self.options)
        defaults = (_ODEINT_TOLERANCE,) * 2 if self.method == ODEINT else (1e-3, 1e-6)
        given = options.get("rtol"), options.get("atol")
        rtol, atol = (
            default if x is None else np.tile(x, 2) if self.is_complex and np.ndim(x) else x
            for x, default in zip(given, defaults)
        )
        solver = "odeint" if self.method == ODEINT else "solve_ivp"
        return Request(solver, self.method, self.size, rtol, atol, options, self.is_dense)


def check_order(times: Any, t0: float, t1: float) -> None:
    listed = times.tolist()
    if listed and (min(listed) < min(t0, t1) or max(listed) > max(t0, t1)):
        raise ValueError("Values in `t_eval` are not within `t_span`.")
    if t0 != t1 and any(map(operator.ge if t0 < t1 else operator.le, listed, listed[1:])):
        raise ValueError("Values in `t_eval` are not properly sorted.")


class Integrator(HostFunction):
    """`solve_ivp` or `odeint`, of the user's states and then their sensitivities.

    If it `has_bound`, an event has cut its span short. The first shared operand is then the end of
    the user's span, which the steps head for. The states at the first `checked` times are mended
    where they are far off.
    """

    def __init__(
        self, setup: Setup, times: Times, has_bound: bool = False, checked: int = 0
    ) -> None:
        self._request = request = setup.request()
        super().__init__(f"scipy.integrate.{request.solver}", (setup, times, has_bound, checked))
        self._setup, self._times, self._has_bound, self._checked = setup, times, has_bound, checked
        self._call = setup, times.value, has_bound
        self._screen = Screen(request)
        self.values = ValueSolver(request, setup.is_complex)
        #: Whether it stands for `sol.sol`.
        self.is_interpolated = setup.is_dense and times is Times.ANY
        self.accuracy = request.accuracy
        #: Whether an adjoint equation has read the value's path, as the next will.
        self._keeps_path = False
        #: The rung of tolerances that the latest one has needed. Neither changes a result.
        self._rung = 0

    def checking(self, count: int) -> "Integrator":
        return Integrator(self._setup, self._times, self._has_bound, count)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        is_pullback = op == "ode_pullback"
        system = system_of(params, operands[:-1] if is_pullback else operands)
        if is_pullback:
            return self._pull_back(system, params, operands[-1])
        if self._times is Times.ANY:
            low, high = sorted((system.t0, system.t1))
            if len(system.times) and (system.times.min() < low or system.times.max() > high):
                cause = "The dense output of solve_ivp is asked for a time outside t_span."
                raise Unsolved(cause, "Widen t_span to hold all those times.")
        if isinstance(system, Sensitivities):
            return [self._finely(system, system.derivation, system.after_jump)[0], np.zeros(3)]
        key = self._key_of(system)
        if self._is_reused(system) and (known := _solutions.get(key)) and known.curve:
            states, statistics = known.curve(system.times), known.statistics
        else:
            states, statistics, *_ = self._solve(system, key)
        return [self._mended(system, states), statistics]

    def _mended(self, system: System, states: Any) -> Any:
        request, count = self._request, self._checked
        if count and self._screen.doubts(system.times[:count], system.t0, states[:count]):
            # A finer solve that fails is the derivative's to refuse, if one is taken.
            with contextlib.suppress(Unsolved):
                fine, peaks = self._finely(system, system.differentiated([]), None)
                rows = mended(request, states[:count], fine[:count], peaks)
                return np.concatenate([rows, states[count:]])
        return states

    def _pull_back(self, system: System, params: list[Any], cotangent: Any) -> list[Any]:
        of_start, backward, moved = params[-3:]
        if not isinstance(system, Sensitivities) and is_path_enough(self._request):
            self._keeps_path, known = True, _solutions.get(key := self._key_of(system))
            if known and known.run and not known.curve:  # the first gradient must be like the rest
                self._solve(system, key)
        derivatives = self._derivatives(system, system.differentiated(moved))
        derivatives.rung = self._rung
        gradients = derivatives.by_adjoint(program_of(backward), cotangent, of_start)
        self._rung = derivatives.rung
        return gradients

    def for_corrections(self, slope: IR, order: int) -> "Corrections":
        setup, request = self._setup._replace(is_dense=True), self._request
        if setup.method == ODEINT:  # which has no curves
            options = {"rtol": request.rtol, "atol": request.atol, "max_step": request.max_step}
            bands = {"lband": request.options.get("ml"), "uband": request.options.get("mu")}
            setup = setup._replace(method="LSODA", options=pickle.dumps(options | bands))
        return Corrections(Integrator(setup, Times.ANY, self._has_bound), slope, order)

    def corrections(self, system: System, states: Any, order: int) -> Any:
        key = self._key_of(system)
        if not (is_reused := self._is_reused(system)) or not (known := _velocities.take(key)):
            solution = (is_reused and _solutions.get(key)) or self._solve(system, key)
            known = Velocities(self._request, self.values, system, solution)
        found = known.corrections(system.times, states, order)
        if is_reused:
            _velocities.keep(key, known, 2**20)
        return found

    def bound_of(self, system: System) -> float:
        return float(system.shared[0]) if self._has_bound else system.t1

    def _is_reused(self, system: System) -> bool:
        """Whether one solve serves any times. What a black box reads may change between calls."""
        is_dense = self.is_interpolated and len(system.times) > 0
        return is_dense and system.t0 != system.t1 and stays_native(system.slope)

    def _key_of(self, system: System) -> Any:
        return self._call, system.key(not self._is_reused(system))

    @functools.cached_property
    def _asked(self) -> Tolerances:
        return asked_of(self._request)

    def _derivatives(self, system: System, derivation: Derivation) -> Derivatives:
        key = self._key_of(original := system.original)
        value = _solutions.get(key) or self._solve(original, key)
        return Derivatives(self._request, system, derivation, value, self._asked)

    def _finely(
        self, system: System, derivation: Derivation, add_jump: Function | None
    ) -> tuple[Any, Any]:
        """The states from a derivative's solve, and the largest that each has been."""
        key = self._key_of(system) if self._is_reused(system) else None
        derivatives = _sensitivities.take(key) or self._derivatives(system, derivation)
        found = derivatives.at_times(system.times).by_sensitivities(add_jump), derivatives.peaks
        if key is not None:
            _sensitivities.keep(key, derivatives, derivatives.numbers)
        return found

    def _solve(self, system: System, key: Any) -> Solution:
        times, order, sign = system.times, None, -1 if system.t1 < system.t0 else 1
        if self._setup.method == ODEINT:
            solution = self.values.by_odeint(system)[0]
        else:
            if self._times is Times.ORDERED:
                check_order(times, system.t0, system.t1)
            elif self._times is Times.ANY:
                times, order = np.unique(sign * times, return_inverse=True)
                times = sign * times
            else:
                times = None
            bound, is_dense = self.bound_of(system), self._setup.is_dense
            solution = self.values.solve(system, bound, times, self._keeps_path, is_dense)
            if order is not None:
                solution = solution._replace(states=solution.states[order])
        _solutions.keep(key, solution, solution.numbers)
        return solution


class Corrections(HostFunction):
    """From the operands of an `ode` statement, and then its states, to what their slopes lack."""

    def __init__(self, dense: Integrator, slope: IR, order: int) -> None:
        super().__init__(dense.name, (dense, slope, order))
        self._dense, self._slope, self._order = dense, slope, order

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        system = System(self._slope, operands[:-1])
        return [self._dense.corrections(system, operands[-1], self._order)]
