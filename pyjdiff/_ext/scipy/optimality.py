"""The derivatives of a constrained optimum: its KKT conditions, as one residual for `implicit`.

Which rows are active is an operand of that residual, so one program serves every active set.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from pyjdiff._ext.scipy.active_sets import OPTIMUM_TOLERANCE, ActiveSet, Structure, Uniqueness
from pyjdiff._ext.scipy.linear_maps import LinearMap
from pyjdiff._ir.host import Unsolved
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tape import bind, bind_known
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.control.linearity import is_affine
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import grad, stop_gradient
from pyjdiff._transforms.solvers.callbacks import Callback, call_host, trace_callback
from pyjdiff._transforms.solvers.implicit import as_root

#: The KKT matrix is dense.
MAX_ROWS = 10_000


class Rows(NamedTuple):
    """`low <= function(x) <= high`. The `name` of a row has a place for its number."""

    name: str
    function: Callback
    low: Array
    high: Array


def require_small(rows: int) -> None:
    if rows > MAX_ROWS:
        raise NoRule(f"more than {MAX_ROWS:,} unknowns and constraints")


def _unless_saddle(_: bool, solver: str, change: Any, is_minimum: Any) -> Any:
    if not is_minimum:
        raise Unsolved(
            f"{solver} did not converge to a minimum: it stopped at a saddle point or a maximum, "
            "where the Hessian (with active constraints, the reduced Hessian) is indefinite, or "
            "else that is singular to within the solver's accuracy.",
            "Start it from a point on no line of symmetry, or remove redundant unknowns.",
        )
    return change


def as_minimum(solver: str, x: Array, is_minimum: Array) -> Array:
    """`x`, whose derivatives are refused at a saddle point. One of many starts may end at one."""
    check = LinearMap(optimize.minimize, _unless_saddle, solver)
    return stopped(x) + check(x - stopped(x), is_minimum)


class Optimum:
    """The `x` that a solver has found for the least `objective` within `bounds` and `constraints`.

    If it `is_differentiated`, it has the `sides` of the unknowns and then of the constraints.
    """

    def __init__(
        self,
        solver: str,
        x: Array,
        objective: Function,
        bounds: Sequence[Array],
        constraints: Sequence[Rows] = (),
        has_constant_costs: bool = False,
    ) -> None:
        self._solver, self._size, self.x = solver, x.size, x
        sizes = [x.size, *(rows.function.size for rows in constraints)]
        ones = np.ones(1 + sum(sizes[1:]))

        def terms(x: Array, weights: Array) -> Array:
            parts = [np.reshape(objective(x), 1), *(rows.function(x) for rows in constraints)]
            return weights * np.concatenate(parts)

        self._terms = trace_callback(terms, [x, ones], solver)
        ends = [[bounds[0], *(rows.low for rows in constraints)]]
        ends += [[bounds[1], *(rows.high for rows in constraints)]]
        self.is_differentiated = bool(x.size) and holds_differentiated([self._terms.shared, ends])
        if not self.is_differentiated:
            return
        require_small(sum(sizes))
        planes = [True, *(_is_plane(rows.function) for rows in constraints)]
        flags = planes, *([holds_differentiated(end) for end in side] for side in ends)
        is_plane, low_moves, high_moves = (tuple(np.repeat(f, sizes).tolist()) for f in flags)
        names = zip(["the bound of element {}", *(rows.name for rows in constraints)], sizes)
        has_constant_dual = has_constant_costs and all(planes)
        moving = tuple(map(holds_differentiated, self._terms.shared))
        structure = Structure(
            is_plane, low_moves, high_moves, moving, has_constant_dual, tuple(names)
        )
        low, high = (np.concatenate(list(map(np.broadcast_to, side, sizes))) for side in ends)
        root, self.sides, self._flags = call_host(
            ActiveSet(solver, self._terms.program, structure),
            [x, np.stack([low, high]), *self._terms.shared],
            *(np.empty(sum(sizes)), np.empty(sum(sizes), np.int64), np.empty(3, bool)),
        )
        self._is_active = self.sides != 0
        self._limits = np.where(self.sides > 0, high, np.where(self._is_active, low, 0.0))
        conditions = trace_callback(self._conditions, [root], solver)
        root = as_root(root, conditions, OPTIMUM_TOLERANCE)
        self.x, self._weights = self._parts(as_minimum(solver, root, self._flags[2]))

    def _parts(self, root: Array) -> tuple[Array, Array]:
        """The unknowns, and the weights of the terms of the Lagrangian.

        An unknown at its bound is that bound itself, so nothing is evaluated beyond one.
        """
        size, is_active = self._size, self._is_active
        x = np.where(is_active[:size], self._limits[:size], root[:size])
        if len(root) == size:
            return x, np.ones(1)
        return x, np.concatenate([np.ones(1), np.where(is_active[size:], root[size:], 0.0)])

    def _slopes(self, x: Array, weights: Array) -> Array:
        return grad(lambda x: np.sum(self._terms(x, weights)))(x)

    def _conditions(self, root: Array) -> Array:
        """An active row is at its limit. Any other has no slope, or no multiplier."""
        x, weights = self._parts(root)
        rows, others = root, self._slopes(x, weights)
        if len(weights) > 1:
            rows = np.concatenate([root[: x.size], self._terms(x, np.ones(len(weights)))[1:]])
            others = np.concatenate([others, root[x.size :]])
        return np.where(self._is_active, rows - self._limits, others)

    def _if_unique(self, array: Array, index: int, part: str) -> Array:
        # Without a traced operand, the check would be no statement of the program.
        operands = [operand(self._flags[index]), operand(stop_gradient(array))]
        passed = (np.ones(()),)
        params: Any = Uniqueness(self._solver, part), returning(passed), 0, False
        packed = bind_known("host", operands, passed, *params)
        return array * wrap(bind("getindex", (packed,), 0))

    def unique_x(self) -> Array:
        """With constant costs, `x` may be one of many, and good only for the objective's value."""
        return self._if_unique(self.x, 0, "the solution is") if self.is_differentiated else self.x

    def marginals(self) -> Array:
        """For each row, the derivative of the objective's least value in its active limit."""
        slopes = np.where(self._is_active[: self._size], self._slopes(self.x, self._weights), 0.0)
        marginals = np.concatenate([slopes, 0.0 - self._weights[1:]])
        return self._if_unique(marginals, 1, "the multipliers (the dual) are")


def _is_plane(function: Callback) -> bool:
    return is_affine(function.program, 1) and not holds_differentiated(function.shared)
