"""Series in the bases of `np.polynomial`: values, calculus and fits."""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial
from numpy.polynomial.polyutils import mapparms

from pyjdiff._base.libraries import HOOKED_ON_DEMAND
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import holds_tracer, lift_all, peek_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.handlers import Array, implements, implements_rounding
from pyjdiff._numpy.hooking import with_hooks
from pyjdiff._numpy.inherited import inherit, own_code
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.polynomials import (
    COMPOSERS,
    EVALUATORS,
    Recurrence,
    basis_values,
    fit,
    power_recurrence,
)
from pyjdiff._numpy.shapes import concatenate, reshaped, static
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import wrap


class _Family:
    """Registers the handlers for the module of `cls`, whose functions start with `prefix`."""

    def __init__(self, cls: type, prefix: str, recurrence: Recurrence) -> None:
        self.module, self.prefix, self.recurrence = sys.modules[cls.__module__], prefix, recurrence
        for name in "val val2d val3d grid2d grid3d vander2d vander3d".split():
            inherit(self.function(name), complex=name == "val")
        implements_rounding(self.function("vander"), complex=True)(self.vander)
        implements_rounding(self.function("der"))(self.derivative)
        implements_rounding(self.function("int"))(self.integral)
        implements_rounding(self.function("fit"))(self.fit)
        implements(cls, direct=True)(functools.partial(_construct, cls))
        EVALUATORS[cls], COMPOSERS[cls] = self.function("val"), self.compose

    def function(self, name: str) -> Any:
        return getattr(self.module, self.prefix + name)

    def vander(self, x: Any, deg: Any) -> Array:
        x = np.atleast_1d(as_float(x))
        return basis_values(self.recurrence, x, int(deg) + 1, x * 0 + 1)  # NaN stays, as in NumPy

    def _apply_linear(self, name: str, c: Array, m: int = 1) -> Array:
        """Differentiation or integration along the first axis, by the matrix that NumPy gives."""
        matrix = self.function(name)(np.eye(len(c)), m).astype(c.dtype)
        columns = operand(reshaped(c, (len(c), math.prod(c.shape[1:]))))
        product = bind("chain_matmul", (matrix, columns))  # its zeros do not spread a NaN
        return reshaped(wrap(product), (len(matrix), *c.shape[1:]))

    def derivative(self, c: Any, m: Any = 1, scl: Any = 1, axis: Any = 0) -> Array:
        c = np.moveaxis(np.atleast_1d(as_float(c)), static(axis), 0)
        if int(m) >= len(c):
            return np.moveaxis(c[:1] * 0, 0, static(axis))
        return np.moveaxis(self._apply_linear("der", c, int(m)) * scl ** int(m), 0, static(axis))

    def integral(
        self, c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: Any = 0
    ) -> Array:
        c = np.moveaxis(np.atleast_1d(as_float(c)), static(axis), 0)
        constants = list(k) if np.iterable(peek_all(k)) else [k]
        for constant in constants + [0] * (int(m) - len(constants)):
            c = c * scl
            if len(c) == 1:  # NumPy would return one coefficient, with no gradient for this one
                require(np.any(c != 0), "a series that is a single zero")
            c = self._apply_linear("int", c)
            at_bound = own_code(self.function("val"))(lbnd, c)
            c = concatenate([c[:1] + constant - at_bound, c[1:]])
        return np.moveaxis(c, 0, static(axis))

    def fit(
        self, x: Any, y: Any, deg: Any, rcond: Any = None, full: Any = False, w: Any = None
    ) -> Any:
        x, deg = as_float(x), static(deg)
        degrees = np.sort(deg) if np.ndim(deg) else np.arange(deg + 1)
        basis = self.vander(x, degrees[-1])[:, degrees]
        fitted, details, _, _ = fit(basis, x, y, rcond, w)
        coefficients = np.eye(degrees[-1] + 1)[:, degrees] @ fitted
        return (coefficients, details) if full else coefficients

    def compose(self, outer: Any, inner: Any) -> Any:
        """`outer(inner)`. NumPy would hide the arithmetic of `inner` in an array of objects."""
        parts = lift_all([(p.coef, p.domain, p.window) for p in (outer, inner)])
        if not holds_tracer(parts):
            return outer(inner)
        (weights, domain, window), (x, x_domain, x_window) = parts
        add, multiply = with_hooks(inner._add), with_hooks(inner._mul)
        offset, scale = mapparms(domain, window)
        x, before, latest = add(scale * x, [offset]), np.zeros(1), np.ones(1)
        total = weights[:1]
        for degree in range(len(weights) - 1):
            (at_zero, b), (at_one, _) = (self.recurrence(end, degree) for end in (0.0, 1.0))
            a = add((at_one - at_zero) * x, [at_zero])
            before, latest = latest, add(multiply(a, latest), -b * before)
            total = add(total, weights[degree + 1] * latest)
        return _construct(type(inner), total, x_domain, x_window, inner.symbol)


def _construct(
    cls: Any, /, coef: Any, domain: Any = None, window: Any = None, symbol: Any = "x"
) -> Any:
    """An object with traced numbers. NumPy's own code refuses them when it converts them."""
    series = run_plain(cls, *peek_all((coef, domain, window)), symbol)
    for name, given in {"coef": coef, "domain": domain, "window": window}.items():
        if holds_tracer(given):
            setattr(series, name, np.atleast_1d(as_array(given)).astype(vars(series)[name].dtype))
    return series


# The algebra of series, and the methods of their classes, are traced as NumPy has written them.
HOOKED_ON_DEMAND.add("numpy.polynomial.")
inherit(polynomial.polyvalfromroots)
_Family(polynomial.Polynomial, "poly", power_recurrence)
_Family(chebyshev.Chebyshev, "cheb", lambda x, k: (2 * x if k else x, 1))
_Family(hermite.Hermite, "herm", lambda x, k: (2 * x, 2 * k))
_Family(hermite_e.HermiteE, "herme", lambda x, k: (x, k))
_Family(legendre.Legendre, "leg", lambda x, k: ((2 * k + 1) / (k + 1) * x, k / (k + 1)))
_Family(laguerre.Laguerre, "lag", lambda x, k: ((2 * k + 1 - x) / (k + 1), k / (k + 1)))
