"""From a solver's rough optimum to the constraints that are active there, and their multipliers.

A solver may stop short of a bound, or on one that does not hold the optimum. So a few steps of
sequential quadratic programming follow it, and nothing is decided from its tolerances.

The *rows* of a problem are its unknowns and then its constraints, each between two limits. The
*side* of a row is -1 at its lower limit, 1 at its upper one, and otherwise 0. A multiplier has the
sign of its side, and is the rate at which the objective falls as that limit rises.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import IR
from pyjdiff._transforms.solvers.callbacks import Evaluator, compiled_derivative

#: Minimisers stop when the objective levels out, which leaves its argument less exact than a root.
OPTIMUM_TOLERANCE = 1e-2
_MAX_STEPS = 16
#: A sum is zero below this share of its own terms, or the second share of the largest of its kind.
_OF_TERMS, _OF_LARGEST = 1e-11, 1e-13
#: A row of unit length that is nearer than this to the span of others depends on them.
_DEPENDENT = 1e-9
#: An active set that would change with this share of an operand is degenerate.
_NUDGE = 1e-13
#: A balanced Hessian is indefinite if an eigenvalue is this share of its size below zero.
_CONCAVE = 1e-8


class Structure(NamedTuple):
    """What is known of a problem when it is traced."""

    #: For each row, whether it is linear and has no differentiated coefficient.
    is_plane: tuple[bool, ...]
    #: For each row, whether its lower limit is differentiated; and its upper one.
    low_moves: tuple[bool, ...]
    high_moves: tuple[bool, ...]
    #: For each shared operand, whether it is differentiated.
    moving: tuple[bool, ...]
    #: Whether it is a linear program in which only limits are differentiated.
    has_constant_dual: bool
    #: What the user knows the rows by: pairs of a name and a number of rows.
    names: tuple[tuple[str, int], ...]

    def name(self, row: int) -> str:
        for name, count in self.names:
            if row < count:
                return name.format(row)
            row -= count
        raise IndexError(row)


def _not_converged(solver: str, reason: str) -> Unsolved:
    way_out = "Tighten its tolerance, scale the problem, or smooth any kink such as that of abs."
    return Unsolved(f"{solver} did not converge to a smooth optimum: {reason}.", way_out)


def _degenerate(solver: str, reason: str, way_out: str) -> Unsolved:
    cause = f"The active set of {solver} is degenerate, so its result has no derivative: {reason}."
    return Unsolved(cause, way_out)


def _units(curvature: Any, gradients: Any) -> Any:
    """Those of the unknowns in which the KKT matrix is balanced, by Ruiz's iteration."""

    def largest(matrix: Any, axis: int | None) -> Any:
        found = np.max(matrix, axis, initial=0)
        return np.where(found > 0, found, 1)

    square, wide = abs(curvature), abs(gradients)
    square, wide = square / largest(square, None), wide / largest(wide, 1)[:, None]
    units = np.ones(len(square))
    for _ in range(12):
        columns, rows = largest(np.vstack([square, wide]), 0) ** -0.5, largest(wide, 1) ** -0.5
        square, wide = square * np.outer(columns, columns), wide * np.outer(rows, columns)
        units *= columns
    return units


class _Model:
    """The quadratic program for a step from `x`, in balanced `units` and with rows of length 1."""

    def __init__(self, x: Any, extent: Any, terms: Any, slopes: Any, curvature: Any, limits: Any):
        self.units = units = _units(curvature, slopes[1:])
        rows = np.vstack([np.diag(units), slopes[1:] * units])
        self.lengths = np.where(rows.any(1), np.linalg.norm(rows, axis=1), 1)
        self.rows = rows / self.lengths[:, None]
        self.slope, self.curvature = slopes[0] * units, curvature * np.outer(units, units)
        self.below, self.above = (limits - np.append(x, terms[1:])) / self.lengths
        self.is_equality = limits[0] == limits[1]
        self.nearer = np.where(self.above < -self.below, 1, -1)
        self.gaps = np.maximum(np.minimum(-self.below, self.above), 0)
        self.spans = abs(self.rows) @ (np.maximum(abs(x), 1) / units)
        self.is_near = self.gaps <= OPTIMUM_TOLERANCE * self.spans
        extent = extent / units
        #: How far from its limit rounding may leave a row that is at it.
        self.rounding = _OF_TERMS * abs(self.rows) @ extent + _OF_LARGEST * extent.max()
        # The last is the size of the terms that cancel in the slope of a sum of squares.
        self._slope_terms = abs(self.slope) + abs(self.curvature) @ extent
        self._slope_terms += np.sqrt(abs(terms[0] * np.diag(self.curvature)))

    def estimate(self) -> tuple[Any, Any]:
        """Sides and multipliers that nearly cancel the slope, favouring rows at their limits."""
        near = np.flatnonzero(self.is_near | self.is_equality)
        multipliers = np.zeros(len(self.rows))
        if len(near):
            both = np.flatnonzero(self.is_equality)
            rows, signs = np.append(near, both), np.append(self.nearer[near], -self.nearer[both])
            penalties = np.diag(self.gaps[rows] / np.where(self.spans > 0, self.spans, 1)[rows])
            matrix = np.vstack([self.rows[rows].T * signs, penalties[penalties.any(1)]])
            wanted = np.pad(-self.slope, (0, len(matrix) - len(self.slope)))
            size = np.max(abs(wanted)) or 1.0
            found = optimize.nnls(matrix, wanted / size, maxiter=30 * len(rows))[0]
            np.add.at(multipliers, rows, size * signs * found)
        # A row is taken for active if, once released, it would pass its limit.
        stiffness = np.maximum(np.sum((self.rows @ self.curvature) * self.rows, 1), 0)
        pulled = np.flatnonzero(abs(multipliers) > stiffness * self.gaps)
        order = pulled[np.argsort(self.gaps[pulled], kind="stable")]
        sides = np.zeros(len(self.rows), np.int64)
        chosen = self.independent(order)
        sides[chosen] = self.nearer[chosen]
        return sides, multipliers

    def independent(self, order: Any) -> Any:
        """The equalities and then the rows in `order`, but for any that depend on earlier ones."""
        basis, chosen = np.empty_like(self.curvature), list[int]()
        for i in dict.fromkeys([*np.flatnonzero(self.is_equality), *order]):
            known, rest = basis[: len(chosen)], self.rows[i]
            for _ in range(2):  # one pass leaves the rounding errors of a nearly dependent row
                rest = rest - (known @ rest) @ known
            if (length := np.linalg.norm(rest)) > _DEPENDENT:
                basis[len(chosen)] = rest / length
                chosen.append(i)
        return np.array(chosen, int)

    def spaces(self, active: Any) -> tuple[Any, Any]:
        """The pseudo-inverse of those independent rows, and a basis of their null space."""
        q, r = np.linalg.qr(self.rows[active].T, "complete")
        count = len(active)
        inverse = linalg.solve_triangular(r[:count], q[:, :count].T).T if count else q[:, :0]
        return inverse, q[:, count:]

    def modes(self, free: Any) -> tuple[Any, Any, Any]:
        """The reduced Hessian's eigenvalues and directions, and which of them curve upwards."""
        values, vectors = np.linalg.eigh(free.T @ self.curvature @ free)
        return values, free @ vectors, values > _OF_LARGEST * np.max(abs(self.curvature))

    def multipliers(self, active: Any, inverse: Any, step: Any) -> tuple[Any, Any]:
        """Those after `step`, and their rounding errors."""
        found, errors = np.zeros((2, len(self.rows)))
        found[active] = -(self.slope + self.curvature @ step) @ inverse
        terms = self._slope_terms + abs(found) @ abs(self.rows)
        errors[active] = (_OF_TERMS * terms + _OF_LARGEST * terms.max()) @ abs(inverse)
        return found, errors

    def response(self, active: Any, tilt: Any, shift: Any) -> Any:
        """How far the optimum moves if `tilt` is added to the slope, and `shift` to the rows."""
        inverse, free = self.spaces(active)
        values, directions, is_convex = self.modes(free)
        step, directions = -inverse @ shift[active], directions[:, is_convex]
        return step - directions @ ((tilt + self.curvature @ step) @ directions / values[is_convex])

    def solve(self, sides: Any) -> tuple[Any, Any, Any] | None:
        """The step, its sides and its multipliers, by an active-set method from those `sides`."""
        active = self.independent(np.flatnonzero(sides))
        sides, given = np.zeros_like(sides), np.where(sides, sides, -1)
        sides[active], step = given[active], np.zeros(len(self.slope))
        for _ in range(20 + 4 * len(sides)):
            inverse, free = self.spaces(active := np.flatnonzero(sides))
            targets = np.where(sides > 0, self.above, self.below)[active]
            step = step + inverse @ (targets - self.rows[active] @ step)
            is_free = np.linalg.norm(self.rows @ free, axis=1) > _DEPENDENT
            step, blocking, side = self._descend(step, free, is_free)
            if side:
                sides[blocking] = side
                continue
            found, errors = self.multipliers(active, inverse, step)
            is_loose = (sides != 0) & ~self.is_equality
            reached = self.rows @ step
            excess = np.maximum(self.below - reached, reached - self.above) - self.rounding
            excess[active] = 0
            # Taking the first row of several is Bland's rule, which cannot cycle.
            if (is_wrong := is_loose & (sides * found < -errors)).any():
                sides[np.argmax(is_wrong)] = 0
            elif excess[worst := np.argmax(excess)] > _OF_LARGEST * np.max(abs(step)):
                side = 1 if reached[worst] > self.above[worst] else -1
                if not is_free[worst]:  # it takes the place of the row whose multiplier ends first
                    shares = side * sides[active] * (self.rows[worst] @ inverse)
                    if not (may_go := is_loose[active] & (shares > _DEPENDENT)).any():
                        return None
                    ratios = abs(found[active][may_go]) / shares[may_go]
                    sides[active[may_go][np.argmin(ratios)]] = 0
                sides[worst] = side
            else:
                return step, sides, found
        return None

    def _descend(self, step: Any, free: Any, is_free: Any) -> tuple[Any, int, int]:
        """On to the minimum in the `free` directions, or to the row and the side that block it."""
        values, directions, is_convex = self.modes(free)
        slopes = (self.slope + self.curvature @ step) @ directions
        newton = -directions[:, is_convex] @ (slopes[is_convex] / values[is_convex])
        is_falling = ~is_convex & (abs(slopes) > _OF_TERMS * self._slope_terms.max())
        ray = -directions[:, is_falling] @ slopes[is_falling]
        # A ray says nothing of what is far away, so it is followed only to a limit close by.
        for way, most, may_block in (ray, np.inf, is_free & self.is_near), (newton, 1, is_free):
            rates = self.rows @ way
            room = np.where(rates > 0, self.above, self.below) - self.rows @ step
            approaches = may_block & (abs(rates) > _OF_LARGEST * np.max(abs(way)))
            shares = np.where(approaches, np.maximum(room / rates, 0), np.inf)
            if shares[first := int(np.argmin(shares))] < most:
                return step + shares[first] * way, first, int(np.sign(rates[first]))
        return step + newton, 0, 0


class ActiveSet(HostFunction):
    """From a solver's optimum, the limits of the rows and the shared operands of `terms`.

    `terms(x, weights)` is the objective and then the constraints, each times its weight. The
    results are the optimum followed by the constraints' multipliers, the sides, and three flags:
    whether the optimum is unique, whether the multipliers are, and whether it is no saddle point.
    """

    def __init__(self, solver: str, terms: IR, structure: Structure) -> None:
        super().__init__(solver, (solver, terms, structure))
        self._terms, self._structure = terms, structure

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        start, limits, *shared = operands
        with np.errstate(all="ignore"):
            x, model, step, sides = self._refined(start, limits, shared)
            noise = self._noise(x, shared)
            sides, multipliers, flags = self._classified(model, step, sides, noise)
        if not sides.any() and np.all(abs(x - start) <= OPTIMUM_TOLERANCE / 10 * abs(x)):
            x = start
        x = np.where(sides[: len(x)], np.where(sides > 0, limits[1], limits[0])[: len(x)], x)
        return [np.append(x, (multipliers / model.lengths)[len(x) :]), sides, np.array(flags)]

    def _refined(self, start: Any, limits: Any, shared: list[Any]) -> tuple[Any, _Model, Any, Any]:
        """The optimum, with the model, the step and the sides that have led there."""
        size, evaluate = len(start), Evaluator(self._terms, shared, 2)
        low, high = limits[:, :size]
        jacobian, hessian = (compiled_derivative(self._terms, n, True) for n in (0, 1))

        def model_at(x: Any, multipliers: Any) -> _Model | None:
            weights = np.append(1.0, multipliers)
            ones = np.ones_like(weights)
            terms, slopes = evaluate(x, ones), jacobian(x, ones, *shared)
            curvature, is_held = hessian(x, weights, *shared), (x == low) | (x == high)
            # A power such as x ** 1.5 has no second derivative at its bound, and needs none.
            curvature = np.where(
                ~np.isfinite(curvature) & (is_held | is_held[:, None]), 0, curvature
            )
            if not all(np.isfinite(part).all() for part in (terms, slopes, curvature)):
                return None
            return _Model(x, np.maximum(abs(x), abs(start)), terms, slopes, curvature, limits)

        x = np.clip(start, low, high)
        if (model := model_at(x, np.zeros(limits.shape[1] - size))) is not None:
            sides, multipliers = model.estimate()
            if not all(self._structure.is_plane):
                model = model_at(x, (multipliers / model.lengths)[size:])
        before = np.inf
        for count in range(_MAX_STEPS):
            if model is None:
                raise _not_converged(self.name, "a value or a derivative is not finite there")
            if (solved := model.solve(sides)) is None:
                raise _not_converged(self.name, "no point near its result meets the constraints")
            earlier, (step, sides, multipliers) = sides, solved
            moved = np.clip(x + model.units * step, low, high)
            moved = np.where(sides[:size], np.where(sides[:size] > 0, high, low), moved)
            if np.any(abs(moved - start) > OPTIMUM_TOLERANCE * np.maximum(abs(start), 1)):
                raise _not_converged(self.name, "Newton's method would still move its result")
            if np.all(abs(step) <= model.rounding[:size]):
                break
            length = np.max(abs(moved - x) / np.maximum(abs(start), 1))
            if count == _MAX_STEPS - 1 or (count > 2 and length > 0.95 * before):
                if np.any((earlier != sides) & ~model.is_equality):
                    reason = "Newton's method goes back and forth between two, as at a kink"
                    raise _degenerate(self.name, reason, "Smooth the function, or move the limit.")
                break  # at the function's own noise, or at a kink, which `as_root` tells apart
            weights, before = (multipliers / model.lengths)[size:], length
            if (model := model_at(moved, weights)) is None:  # such as a logarithm at its bound
                model = model_at(moved := x + 0.9 * (moved - x), weights)
            x = moved
        assert model is not None
        return moved, model, step, sides

    def _noise(self, x: Any, shared: list[Any]) -> tuple[Any, Any]:
        """How the slope and the rows change with the last digits of what is differentiated.

        Terms that cancel inside a function, as in `x - p + 1`, show in no other way.
        """
        random, ones = np.random.default_rng(0), np.ones(1 + len(self._structure.is_plane) - len(x))
        nudged = [
            (a * (1 + _NUDGE * random.normal(size=np.shape(a)))).astype(a.dtype) if moves else a
            for a, moves in zip(map(np.asarray, shared), self._structure.moving)
        ]
        jacobian = compiled_derivative(self._terms, 0, True)

        def at(operands: list[Any]) -> Any:
            rows = Evaluator(self._terms, operands, 2)(x, ones)[1:]
            return np.concatenate([jacobian(x, ones, *operands)[0], 0 * x, rows])

        try:
            change = np.nan_to_num(at(nudged) - at(shared), posinf=0, neginf=0)
        except (DifferentiationError, Unsolved):  # the function insists on exact values
            change = np.zeros(2 * len(x) + len(ones) - 1)
        return change[: len(x)], change[len(x) :]

    def _classified(
        self, model: _Model, step: Any, sides: Any, noise: tuple[Any, Any]
    ) -> tuple[Any, Any, list[bool]]:
        """Independent rows that hold the optimum, as sides; their multipliers; the flags."""
        structure = self._structure
        tilt, shift = noise[0] * model.units, noise[1] / model.lengths
        drift = model.response(np.flatnonzero(sides), tilt, shift)
        doubt = 8 * (abs(step) + abs(drift))
        reach = model.rounding + abs(model.rows) @ doubt + abs(shift)
        is_touching = (model.gaps <= reach) | model.is_equality
        sides = np.where(sides, sides, model.nearer * is_touching)
        active = model.independent([*np.flatnonzero(sides)])
        inverse, free = model.spaces(active)
        multipliers, errors = model.multipliers(active, inverse, step)
        errors[active] += (doubt @ abs(model.curvature) + abs(tilt)) @ abs(inverse)
        sides = np.where(model.is_equality, np.where(multipliers > 0, 1, -1), sides)
        strengths = sides * multipliers
        spare = np.setdiff1d(np.flatnonzero(sides), active)
        if len(spare):
            # Each combination of rows that is zero can be added to the multipliers.
            nulls = np.zeros((len(spare), len(sides)))
            nulls[:, active], nulls[np.arange(len(spare)), spare] = model.rows[spare] @ inverse, -1
            nulls[abs(nulls) <= _DEPENDENT] = 0
            moves = np.where(sides > 0, structure.high_moves, structure.low_moves)
            moves = np.where(
                model.is_equality, np.any([structure.low_moves, structure.high_moves], 0), moves
            )
            if (is_bad := nulls.any(0) & (moves | ~np.array(structure.is_plane))).any():
                reason = (
                    f"the gradient of {structure.name(int(np.argmax(is_bad)))} depends on those of "
                    "other active constraints, so the multipliers (the dual) are not unique"
                )
                raise _degenerate(self.name, reason, "Remove the constraints that are redundant.")
            if (is_shared := nulls.any(0) & ~model.is_equality).any():
                shifts = (nulls * sides)[:, is_shared]
                strengths[is_shared] = _evened(strengths[is_shared], shifts)
                errors[is_shared] = errors[nulls.any(0)].max()
        is_loose = (sides != 0) & ~model.is_equality
        if np.any(is_loose & (strengths < -errors)):
            raise _not_converged(self.name, "the objective falls away from an active limit")
        # Equal limits that may move apart are two inequalities, and one of them must hold the row.
        may_part = np.not_equal(structure.low_moves, structure.high_moves)
        may_part[: len(step)] |= structure.low_moves[: len(step)]
        is_weak = (is_loose | (model.is_equality & may_part)) & (strengths <= errors)
        if is_weak.any() and not structure.has_constant_dual:
            reason = (
                f"{structure.name(int(np.argmax(is_weak)))} is active with a zero multiplier, so "
                "the optimum has a kink there or is not unique"
            )
            raise _degenerate(self.name, reason, "Move that limit, or break the tie in the costs.")
        values, _, is_convex = model.modes(free)
        is_saddle = np.any(values < -_CONCAVE * np.max(abs(model.curvature)))
        if not (is_convex.all() or is_saddle):
            reason = (
                "the reduced Hessian is singular, so the optimum is not unique or is no strict "
                "minimum"
            )
            raise _degenerate(self.name, reason, "Remove redundant unknowns, or add a penalty.")
        sides[spare] = 0
        return sides, multipliers, [not is_weak.any(), not len(spare), not is_saddle]


def _evened(strengths: Any, shifts: Any) -> Any:
    """`strengths` plus the combination of `shifts` that makes the least of them largest."""
    size = np.max(abs(strengths)) or 1.0
    matrix = np.column_stack([-shifts.T, np.ones(len(strengths))])
    bounds = [(None, None)] * len(shifts) + [(None, 1)]
    found = optimize.linprog(-np.eye(len(bounds))[-1], matrix, strengths / size, bounds=bounds)
    return strengths + size * found.x[:-1] @ shifts if found.success else strengths


class Curvature(HostFunction):
    """From a zero of the gradient `slopes` and its shared operands, to whether it is no saddle."""

    def __init__(self, solver: str, slopes: IR) -> None:
        super().__init__(solver, (solver, slopes))
        self._slopes = slopes

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            hessian = compiled_derivative(self._slopes, 0, True)(*operands)
        if not np.isfinite(hessian).all():  # the rule of `implicit` refuses that
            return [np.array(True)]
        units = _units(hessian := hessian + hessian.T, hessian[:0])
        balanced = hessian * np.outer(units, units)
        margin = _CONCAVE * (np.max(abs(balanced)) or 1.0)
        _, failure = linalg.lapack.dpotrf(balanced + margin * np.eye(len(units)))
        return [np.array(not failure)]


class Uniqueness(HostFunction):
    """From whether a part of an optimum is unique to 1, by which that part is multiplied.

    So a program that has no use for the part does not ask.
    """

    def __init__(self, solver: str, part: str) -> None:
        super().__init__(solver, (solver, part))
        self._part = part

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        if not operands[0]:
            way_out = "Use only fun, remove redundant constraints, or break the tie in the costs."
            raise _degenerate(self.name, f"{self._part} not unique", way_out)
        return [np.ones(())]
