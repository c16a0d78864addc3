"""A step of an explicit Runge-Kutta pair whose last stage is the first of the next step."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from pyjdiff._ext.scipy.ode.native.marching import GROWTH, SAFETY, SHRINKAGE, Blueprint, Marcher
from pyjdiff._loops.writing import Term, Vector

#: Each row of the table has this many weights, one for each stage.
_WIDTH = 16
#: Its rows: one for each stage, the nodes, two estimates of the error, and those of the curve.
_NODES, _ERROR, _COARSE_ERROR, _CURVE = range(_WIDTH, _WIDTH + 4)


class Method(NamedTuple):
    table: Any
    #: Its part of the `Settings`.
    settings: dict[str, Any]


@functools.cache
def explicit_method(name: str) -> Method:
    """From SciPy's class. The new state is a stage, and those that only a curve needs follow it."""
    cls = getattr(integrate, name)
    count, table = cls.n_stages, np.zeros((_CURVE + Marcher.MAX_DEGREE, _WIDTH))
    table[:count, : cls.A.shape[1]], table[count, :count] = cls.A, cls.B
    table[_NODES, : count + 1] = [*cls.C, 1]
    if has_more := hasattr(cls, "A_EXTRA"):
        table[count + 1 : _WIDTH], table[_NODES, count + 1 :] = cls.A_EXTRA, cls.C_EXTRA
        table[_ERROR, : count + 1], table[_COARSE_ERROR, : count + 1] = cls.E5, cls.E3
        # The first three coefficients are those of the cubic through both ends, with their slopes.
        change, (first, last) = table[count], np.eye(_WIDTH)[[0, count]]
        curve = np.array([change, first - change, 2 * change - first - last, *cls.D])
    else:
        table[_ERROR, : count + 1], curve = cls.E, cls.P.T
    table[_CURVE : _CURVE + len(curve), : curve.shape[1]] = curve
    settings = {"order": cls.error_estimator_order, "degree": len(curve), "alternates": has_more}
    return Method(table.ravel(), settings | {"stages": count + 1, "all_stages": curve.shape[1]})


class RungeKutta(Marcher):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._stages, self._sum = self.w.local(_WIDTH * self.room), self.w.local(self.room)

    def _combine(self, target: Vector, row: Any, count: Term, h: Term, width: Any) -> None:
        """`h` times the first `count` stages, weighted by this row of the table."""
        w, weights = self.w, self.given.table.at(row * _WIDTH)
        first = h * weights[0]
        with w.each(width) as i:
            target[i] = first * self._stages[i]
        with w.range(count - 1) as j, w.when(~(weight := h * weights[j + 1]).equals(0)):
            stage = self._stages.at((j + 1) * self.size)
            with w.each(width) as i:
                target[i] += weight * stage[i]

    def _take_stages(self, first: Any, stop: Term, h: Term) -> None:
        w, s, size = self.w, self.s, self.size
        with w.range(stop - first) as k:
            # The integrals beside an adjoint state are in no slope, so only their ends matter.
            is_inner = (s.path_size > 0) & ((stage := first + k) + 1 < s.stages)
            self._combine(
                self.point, stage, stage, h, width := w.where(is_inner, s.path_size, size)
            )
            with w.each(width) as i:
                self.point[i] += self.y[i]
            self.evaluate(self.t + self.given.table[_NODES * _WIDTH + stage] * h)
            w.copy(self._stages.at(stage * size), self.rate, size)

    def _error(self, h: Term) -> Term:
        """The eighth-order method has a coarser estimate too, which tempers its finer one."""
        w, s = self.w, self.s
        squares = w.variable(0.0), w.variable(0.0)
        with w.range(1 + s.alternates) as k:
            self._combine(self._sum, _ERROR + k, s.stages, h, self.size)
            squares[1].set(self.mean_square(self._sum))
            squares[0].set(w.where(k.equals(0), squares[1], squares[0]))
        fine, coarse = squares
        tempered = w.where(fine.equals(0), 0.0, fine / w.apply("sqrt", fine + 0.01 * coarse))
        return w.where(s.alternates > 0, tempered, w.apply("sqrt", fine))

    def attempt(self, h: Term, t_new: Term) -> None:
        w = self.w
        w.copy(self._stages, self.f, self.size)
        self._take_stages(1, self.s.stages, h)
        w.copy(self.y_new, self.point, self.size)
        self.set_scale(self.y, self.y_new)
        error = self._error(h)
        self.is_accepted.set(is_good := error < 1)
        factor = SAFETY * error ** (-1 / (self.s.order + 1))
        grown = w.min(w.where(self.is_retry, 1.0, GROWTH), factor)
        self.length.set(abs(h) * w.where(is_good, grown, w.max(SHRINKAGE, factor)))
        self.is_retry.set(~is_good)

    def accept(self, h: Term, t_new: Term, width: Term) -> None:
        w, s = self.w, self.s
        w.copy(self.f, self.rate, self.size)
        with w.when(width > 0):
            slopes = self.slopes.now()
            self._take_stages(s.stages, s.all_stages, h)
            self.slopes.set(slopes)  # SciPy makes fewer curves, so the caller counts these
            with w.range(s.degree) as d:
                row = self.curve.at((d + 1) * self.size)
                self._combine(row, _CURVE + d, s.all_stages, h, width)
