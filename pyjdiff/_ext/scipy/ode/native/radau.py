"""A step of the three-stage Radau IIA method (Hairer and Wanner, IV.8), with SciPy's controller.

Newton's method takes one Jacobian for each block of states. Any states after the blocks are
integrals, on which no slope depends.
"""

import functools
import sys
from typing import Any

import numpy as np
from scipy import integrate

from pyjdiff._ext.scipy.ode.native.factors import Factors
from pyjdiff._ext.scipy.ode.native.marching import GROWTH, SAFETY, SHRINKAGE, Blueprint, Marcher
from pyjdiff._ext.scipy.ode.native.programs import LEAST, room
from pyjdiff._ext.scipy.ode.native.runge_kutta import Method
from pyjdiff._ir.program import leaf_types
from pyjdiff._loops.values import FLOAT
from pyjdiff._loops.writing import Term, Vector

_COMPLEX = np.dtype(complex)
_ITERATIONS = 6
#: Where a derivative's solve checks the curve: between two nodes, at which it has no defect.
_BETWEEN = 0.4
#: SciPy keeps the coefficients in the module of its class.
_TABLEAU: Any = sys.modules[integrate.Radau.__module__]


@functools.cache
def radau_method() -> Method:
    table = np.concatenate([_TABLEAU.C, np.zeros(LEAST)])
    return Method(table, {"order": 3, "degree": 3, "alternates": False})


def _dot(weights: Any, terms: list[Term]) -> Term:
    first, *rest = (float(a) * x for a, x in zip(weights, terms) if a)
    return sum(rest, first)


class Radau(Marcher):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        w, s = self.w, self.s
        assert blueprint.jacobian is not None
        self._program = blueprint.jacobian
        self._jacobian = w.local(room(int(np.prod(next(leaf_types(self._program.output_type))[1]))))
        sizes = blueprint.sizes[0], blueprint.sizes[3]
        self._real, self._complex = (
            Factors(w, s, self.given.layout, dtype, sizes) for dtype in (FLOAT, _COMPLEX)
        )
        #: For each stage: its change of the state, that in the method's eigenbasis, and its slope.
        self._changes, self._turned, self._rates = (w.local(3 * self.room) for _ in range(3))
        self._first, self._others = w.local(self.room), w.local(self.room, _COMPLEX)
        self._coupled = s.block * s.blocks
        #: The step that the factors are for, or zero. Whether the Jacobian is due, or up to date.
        self._factored = w.variable(0.0)
        self._wants_jacobian, self._is_current = w.variable(True), w.variable(False)
        #: The step before, or zero: as it was taken, and as the controller remembers it.
        self._last, self._old_length, self._old_error = (w.variable(0.0) for _ in range(3))
        self._asked, self._has_failed = w.variable(0.0), w.variable(False)

    def _stages(self, x: Vector) -> list[Vector]:
        return [x.at(k * self.size) for k in range(3)]

    def restart(self) -> None:
        for variable in (self._last, self._old_length):
            variable.set(0.0)
        with self.w.when(self.s.path_size > 0):  # a seed starts a fast transient
            self.length.set(0.0)

    def forget_length(self) -> None:
        self._old_length.set(0.0)

    def _update_jacobian(self, t: Term, y: Vector) -> None:
        w = self.w
        self.go_to(t)
        w.copy(self.point, y, self.size)
        with w.when(self.s.path_size > 0):
            w.copy(self.point, self.forward, self.s.block)
        self.run(self._program, [self.time, self.point], self._jacobian)
        self.jacobians.add(1)
        self._is_current.set(True)
        self._factored.set(0.0)

    def _factorise(self, h: Term) -> None:
        w, sign = self.w, self.w.where(self.s.path_size > 0, -1.0, 1.0)
        # The value's last step keeps the factors of a longer one, as in SciPy.
        is_stale = (self.s.is_derivative > 0) & (abs(h - self._factored) > 0.05 * abs(h))
        with w.when(self._factored.equals(0) | is_stale):
            self._real.factorise(float(_TABLEAU.MU_REAL) / h, self._jacobian, sign)
            self._complex.factorise(complex(_TABLEAU.MU_COMPLEX) / h, self._jacobian, sign)
            self._factored.set(h)
            self.factorisations.add(2)

    def _solve(self, factors: Factors, x: Vector, inverse_shift: Term) -> None:
        factors.solve(x)
        integrals = x.at(self._coupled)
        with self.w.each(self.size - self._coupled) as i:
            integrals[i] *= inverse_shift

    def _guess(self, h: Term) -> None:
        """From the curve of the step before, unless that was far shorter."""
        w, size = self.w, self.size
        is_known = abs(h) < 2 * GROWTH * abs(self._last)
        rows = [self.curve.at(d * size) for d in range(4)]
        with w.range(3) as k:
            x, change = 1 + self.given.table[k] * h / self._last, self._changes.at(k * size)
            with w.each(size) as i:
                ahead = rows[0][i] + x * (rows[1][i] + x * (rows[2][i] + x * rows[3][i]))
                change[i] = w.where(is_known, ahead - self.y[i], 0.0)
        changes, turned = self._stages(self._changes), self._stages(self._turned)
        with w.each(size) as i:
            known = [x[i] for x in changes]
            for target, weights in zip(turned, _TABLEAU.TI):
                target[i] = _dot(weights, known)

    def _newton_step(self, h: Term) -> Term:
        """Improve the stages, and give the norm of that change."""
        w, size, first, others = self.w, self.size, self._first, self._others
        with w.range(3) as k:
            change = self._changes.at(k * size)
            with w.each(size) as i:
                self.point[i] = self.y[i] + change[i]
            self.evaluate(self.t + h * self.given.table[k])
            w.copy(self._rates.at(k * size), self.rate, size)
        changes, turned, rates = map(self._stages, (self._changes, self._turned, self._rates))
        real, pair = float(_TABLEAU.MU_REAL) / h, complex(_TABLEAU.MU_COMPLEX) / h
        with w.each(size) as i:
            known = [x[i] for x in rates]
            a, b, c = (_dot(weights, known) for weights in _TABLEAU.TI)
            first[i] = a - real * turned[0][i]
            both = w.apply("complex", turned[1][i], turned[2][i])
            others[i] = w.apply("complex", b, c) - pair * both
        self._solve(self._real, first, 1 / real)
        self._solve(self._complex, others, 1 / pair)
        total = w.variable(0.0)
        with w.each(size) as i:
            steps = [first[i], w.apply("real", z := others[i]), w.apply("imag", z)]
            known = [x[i] + step for x, step in zip(turned, steps)]
            for j in range(3):
                turned[j][i], changes[j][i] = known[j], _dot(_TABLEAU.T[j], known)
            square = (steps[0] ** 2 + steps[1] ** 2 + steps[2] ** 2) / self.scale[i] ** 2
            total.add(w.where(i < self._coupled, square, 0.0))
        return w.apply("sqrt", total / (3 * self._coupled))

    def _converge(self, h: Term) -> tuple[Term, Term, Term]:
        """Whether Newton's method converges, in how many iterations, and at what rate."""
        w, tolerance = self.w, self.s.newton
        has_converged, is_over = w.variable(False), w.variable(False)
        count, rate, before = w.variable(0), w.variable(0.0), w.variable(0.0)
        # Sensitivities settle after the states do, since their coupling is not in the factors.
        lag = w.where(self.s.blocks > 1, 2, 0)
        # At rest the changes are rounding, which has no rate.
        negligible = w.where(self.s.is_derivative > 0, 1e-3 * tolerance, 0.0)
        self.set_scale(self.y, self.y)
        with w.until(is_over) as k:
            norm = self._newton_step(h)
            # Integrals lag behind the other states, so they take one more iteration.
            is_over.set(has_converged)
            with w.when(~has_converged):
                count.add(1)
                rate.set(w.where(k > 0, norm / before, 0.0))
                left = norm / (1 - rate)
                is_slow = (k > lag) & ((rate >= 1) | (rate ** (_ITERATIONS - k) * left > tolerance))
                is_near = (k > 0) & (rate < 1) & (rate * left < tolerance) & ~is_slow
                has_converged.set(is_near | (norm <= negligible))
                is_lost = is_slow | ~w.is_finite(norm) | (count >= _ITERATIONS)
                is_over.set(w.where(has_converged, self._coupled >= self.size, is_lost))
                before.set(norm)
        return has_converged.now(), count.now(), rate.now()

    def _error(self, h: Term) -> Term:
        """The defect of the curve at the start of the step, with its stiff part filtered out.

        A second estimate replaces a large one after a rejection. A third is of the curve itself,
        which in a stiff state may be far worse than the step's end; derivatives read it.
        """
        w, s, size, defect = self.w, self.s, self.size, self._first
        changes, error = self._stages(self._changes), w.variable(0.0)
        self.set_scale(self.y, self.y_new)
        checks_curve = (s.is_derivative > 0) & s.path_size.equals(0)
        values, slopes = (
            _TABLEAU.P @ powers
            for powers in (_BETWEEN ** np.arange(1, 4), [1, 2 * _BETWEEN, 3 * _BETWEEN**2])
        )
        with w.range(3) as k:
            is_again, is_inside = k.equals(1), k.equals(2)
            is_due = (is_again & self._has_failed & (error > 1)) | (is_inside & checks_curve)
            with w.when(is_due):
                with w.each(size) as i:
                    inside = _dot(values, [x[i] for x in changes])
                    self.point[i] = self.y[i] + w.where(is_inside, inside, defect[i])
                self.evaluate(self.t + w.where(is_inside, _BETWEEN * h, 0.0))
            with w.when(is_due | k.equals(0)):
                weights = [w.where(is_inside, -a, b) / h for a, b in zip(slopes, _TABLEAU.E)]
                with w.each(size) as i:
                    rate = w.where(is_due, self.rate[i], self.f[i])
                    defect[i] = sum((a * x[i] for a, x in zip(weights, changes)), rate)
                self._solve(self._real, defect, h / float(_TABLEAU.MU_REAL))
                norm = self.norm(defect)
                error.set(w.where(is_inside, w.apply("maximum", error, norm), norm))
        return error.now()

    def attempt(self, h: Term, t_new: Term) -> None:
        w = self.w
        self._asked.set(w.where(self.is_retry, self._asked, self.length))
        self.is_accepted.set(False)
        with w.when(self._wants_jacobian):
            self._update_jacobian(self.t, self.y)
            self._wants_jacobian.set(False)
        self._factorise(h)
        self._guess(h)
        has_converged, count, rate = self._converge(h)
        with w.when(~has_converged):
            self._wants_jacobian.set(~self._is_current)
            with w.when(self._is_current):
                self.length.set(abs(h) / 2)
                self._factored.set(0.0)
        with w.when(has_converged):
            last = self._changes.at(2 * self.size)
            with w.each(self.size) as i:
                self.y_new[i] = self.y[i] + last[i]
            self._control(h, self._error(h), count, rate)
        self.is_retry.set(~self.is_accepted)

    def _control(self, h: Term, error: Term, count: Term, rate: Term) -> None:
        """Gustafsson's predictive controller. A small gain in length is not worth new factors."""
        w = self.w
        trend = abs(h) / self._old_length * (self._old_error / error) ** 0.25
        trend = w.where((self._old_length > 0) & (error > 0), w.min(1.0, trend), 1.0)
        safety = SAFETY * (2 * _ITERATIONS + 1) / (2 * _ITERATIONS + count)
        factor = safety * (trend * error**-0.25)
        is_good, is_slow = error <= 1, (count > 2) & (rate > 1e-3)
        stays = is_good & ~is_slow & (factor < 1.2)
        factor = w.where(is_good, w.min(GROWTH, factor), w.max(SHRINKAGE, factor))
        self.length.set(abs(h) * w.where(stays, 1.0, factor))
        self._factored.set(w.where(stays, self._factored, 0.0))
        self.is_accepted.set(is_good)
        self._has_failed.set(~is_good)
        with w.when(is_good):
            self._wants_jacobian.set(is_slow)
            self._is_current.set(False)
            self._old_length.set(w.where(self.s.is_derivative > 0, abs(h), self._asked))
            self._old_error.set(error)

    def accept(self, h: Term, t_new: Term, width: Term) -> None:
        w, size, changes = self.w, self.size, self._stages(self._changes)
        self._last.set(h)
        with w.each(size) as i:
            known = [x[i] for x in changes]
            for d, weights in enumerate(_TABLEAU.P.T):
                self.curve.at((d + 1) * size)[i] = _dot(weights, known)
            self.point[i] = self.y_new[i]
        self.evaluate(t_new)
        w.copy(self.f, self.rate, size)
