"""The equations of an `ode` statement, as `julia/solvers/ode.jl` describes them."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from pyjdiff._ir.host import Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._transforms.solvers.callbacks import Evaluator, program_of
from pyjdiff._transforms.solvers.jumps import Derivation, Saltation

T = TypeVar("T")

ODEINT = "odeint"
IMPLICIT = ("Radau", "BDF", "LSODA", ODEINT)
UNFINISHED = "Try a method for stiff equations, or check that the solution stays finite."
_SHRINK = 2.0**-120


class Request(NamedTuple):
    """The user's call to `solver`, for a system of `size` states."""

    solver: str
    method: str
    size: int
    rtol: Any
    atol: Any
    options: dict[str, Any]
    is_dense: bool = False

    @property
    def max_step(self) -> float:
        return self.options.get("max_step") or self.options.get("hmax") or np.inf

    @property
    def accuracy(self) -> float:
        """The relative error that the solution is taken to have."""
        return min(float(np.max(self.rtol)), 1e-3)


@functools.lru_cache(maxsize=128)
def _input_count(slope: IR) -> int:
    return sum(s.op == "input" for s in slope.statements)


def _own_operands(slope: IR, shared: list[Any]) -> list[Any]:
    """The shared operands that `slope` takes. Each derivative has added others after them."""
    return shared[: _input_count(slope) - 2]


class System:
    """`slope` from `start`: the user's states, and then their sensitivities of each order."""

    def __init__(self, slope: IR, operands: list[Any]) -> None:
        self.start, t0, t1, self.times, *self.shared = operands
        self.slope, self.t0, self.t1 = slope, float(t0), float(t1)
        #: How many of the states are of a lower order than the last.
        self.lower = 0

    @property
    def original(self) -> "System":
        """The user's system, without sensitivities."""
        return self

    def differentiated(self, moved: list[int]) -> Derivation:
        return Derivation(self.slope, self.shared, len(self.start), self.slope, 0, moved, moved)

    def evaluator(self) -> Callable[[float, Any], Any]:
        return Evaluator(self.slope, self.shared, 2)

    def checked_evaluator(self) -> Callable[[float, Any], Any]:
        slope = self.evaluator()
        if not np.isfinite(slope(self.t0, self.start)).all():  # SciPy would never find a step
            cause = "The right-hand side of the ODE, or its derivative, is not finite at the start."
            raise Unsolved(cause, "Start from another state or time.")
        return slope

    def key(self, has_times: bool = True) -> Hashable:
        arrays = self.start, *[self.times] * has_times, *self.shared
        data = b"".join([array.tobytes() for array in arrays])
        data = data if len(data) <= 1024 else hashlib.blake2b(data).digest()
        return self.slope, self.t0, self.t1, data


class Sensitivities(System):
    """A lower system, and a row of changes in its states for each direction."""

    def __init__(self, params: list[Any], operands: list[Any]) -> None:
        slope, _, original, lower, sizes, moving, moved, self._has_directions = params[:8]
        super().__init__(program_of(slope), operands)
        self.lower, self._sizes, inner = sizes[-1], sizes, [0, *sizes][-2]
        original, lower = program_of(original), program_of(lower)
        shared = _own_operands(lower, self.shared)
        self.derivation = Derivation(lower, shared, self.lower, original, inner, moving, moved)

    @property
    def original(self) -> System:
        slope, start = self.derivation.original, self.start[: self._sizes[0]]
        shared = _own_operands(slope, self.shared)
        return System(slope, [start, self.t0, self.t1, self.times, *shared])

    def differentiated(self, moved: list[int]) -> Derivation:
        original, moving = self.derivation.original, sorted({*self.derivation.moving, *moved})
        size = len(self.start)
        return Derivation(self.slope, self.shared, size, original, self.lower, moving, moved)

    def evaluator(self) -> Callable[[float, Any], Any]:
        """Far out on a steep `1 / (1 + exp(x))`, a change of `exp(x)` overflows unless shrunk."""
        evaluate = super().evaluator()

        def slope(t: float, state: Any) -> Any:
            rates = evaluate(t, state)
            if math.isfinite(np.add.reduce(rates)):
                return rates
            shrunk, factors = self._shrunk
            return np.where(np.isfinite(rates), rates, shrunk(t, state * factors) / factors)

        return slope

    @functools.cached_property
    def _shrunk(self) -> tuple[Evaluator, Any]:
        """The slope with smaller directions, and by what factor each state is smaller then."""
        below, moved = len(self.derivation.shared), self.derivation.moved
        first = len(self.original.shared) if len(self._sizes) == 2 else below
        shared = [x * _SHRINK if i >= first else x for i, x in enumerate(self.shared)]
        factors = np.ones(self.lower)
        factors[self._sizes[0] :] = _SHRINK if first < below else 1
        # A change of an earlier direction shrinks with that direction too.
        again = np.array([_SHRINK if i >= first else 1 for i in moved])
        if len(shared) - below == len(moved) and (self._has_directions or len(moved) > 1):
            shared[below:] = [x * factor for x, factor in zip(shared[below:], again)]
        elif moved:
            rows = again.repeat([self.shared[i].size for i in moved])
            shared[-1][len(shared[-1]) - len(rows) :] *= rows[:, None]
        changes = np.tile(_SHRINK * factors, len(self.start) // self.lower - 1)
        return Evaluator(self.slope, shared, 2), np.append(factors, changes)

    def after_jump(self, state: Any, saltation: Saltation) -> Any:
        rows = state[self.lower :].reshape(-1, self.lower)
        moved = [self.shared[i] for i in self.derivation.moved]
        delays = rows @ saltation.delay_by_state
        if moved and self._has_directions:
            delays += np.hstack(self.shared[-len(moved) :]) @ saltation.delay_by_moved
        elif moved:
            scales = np.maximum(abs(np.concatenate([x.ravel() for x in moved])), 1)
            delays[len(delays) - len(scales) :] += scales * saltation.delay_by_moved
        return np.append(state[: self.lower], rows + np.outer(delays, saltation.slope_change))


def system_of(params: list[Any], operands: list[Any]) -> System:
    slope, _, _, _, sizes = params[:5]
    return Sensitivities(params, operands) if sizes else System(program_of(slope), operands)


class Recent(Generic[T]):
    """What the latest solves of values have learnt, for the solves of their derivatives."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[T, int]] = {}
        self._lock = threading.Lock()

    def keep(self, key: Hashable, found: T, numbers: int = 0) -> None:
        """Older ones give way sooner to one that holds many `numbers`."""
        with self._lock:
            (known := self._known).pop(key, None)
            while known and (
                len(known) >= 16 or numbers + sum(x[1] for x in known.values()) > 2**22
            ):
                del known[next(iter(known))]
            known[key] = found, numbers

    def get(self, key: Hashable) -> T | None:
        return self._known.get(key, (None,))[0]

    def take(self, key: Hashable) -> T | None:
        """`get`, for something that one thread at a time may use."""
        with self._lock:
            return self._known.pop(key, (None,))[0]

    def recall(self, key: Hashable, solve: Callable[[], T]) -> T:
        found = self.get(key)
        return solve() if found is None else found
