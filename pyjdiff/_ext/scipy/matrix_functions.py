"""`scipy.linalg`: roots, logarithms and powers of matrices, and the polar decomposition.

None goes through eigenvectors, so eigenvalues may repeat and matrices may be defective.
"""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from pyjdiff._ext.scipy.arrays import as_double, with_value
from pyjdiff._ext.scipy.matrix_equations import Sylvester, rounding_of
from pyjdiff._ext.scipy.matrix_roots import as_root, computed_by
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float, is_complex, squared_magnitude, stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements, implements_rounding
from pyjdiff._numpy.linalg import adjoint, solve_matrices
from pyjdiff._trace.tracer import Tracer

#: Within this distance of the identity, this many nodes of Gauss give a logarithm to rounding.
_NEAR_IDENTITY, _NODES = 0.25, 8
#: Scaled, Newton's iteration for the polar factor has converged after this many steps.
_POLAR_STEPS = 11


def _without_draws(f: Function) -> Function:
    """`f` estimates norms from NumPy's global generator, which changes only its rounding."""

    @functools.wraps(f)
    def call(**arguments: Any) -> Any:
        state = np.random.get_state()
        try:
            return f(**arguments)
        finally:
            np.random.set_state(state)

    return call


_LOGM, _POWER = map(_without_draws, (linalg.logm, linalg.fractional_matrix_power))


def _principal(f: Function, a: Array) -> Array:
    if a.ndim < 2:
        raise NoRule("no matrix")
    x = computed_by(f, {"A": a})
    if is_complex(x) and not is_complex(a):
        raise NoRule("a negative eigenvalue, which lies on its branch cut,")
    return x


@implements(linalg.sqrtm, direct=True, complex=True)
def _sqrtm(A: Any) -> Array:
    x = _principal(linalg.sqrtm, a := as_float(A))
    solver = Sylvester(linalg.sqrtm, 2 * rounding_of(x) ** 0.5)
    return as_root(x, [a], lambda start: lambda x: solver.of_change(x @ x - a, start, start))


class _ChangeOfLogarithm(Sylvester):
    """The Fréchet derivative: square roots lead near the identity, where a quadrature serves."""

    def solve(self, right_side: Any, coefficients: list[Any], is_adjoint: bool) -> Any:
        (a,) = coefficients
        form, vectors = linalg.schur(adjoint(a) if is_adjoint else a, "complex")
        sizes, identity = abs(np.diagonal(form)), np.eye(len(a))
        if sizes.min() <= self._tolerance * sizes.max():
            self.refuse()
        change = adjoint(vectors) @ right_side @ vectors
        while np.linalg.norm(form - identity, 1) > _NEAR_IDENTITY:
            form = linalg.sqrtm(form)
            change = 2 * super().solve(change, [form, form], False)
        total = 0.0
        for node, weight in zip(*np.polynomial.legendre.leggauss(_NODES)):
            inverse = np.linalg.inv(identity + (node + 1) / 2 * (form - identity))
            total = total + weight / 2 * inverse @ change @ inverse
        total = vectors @ total @ adjoint(vectors)
        return total if is_complex(a) else total.real


def _expm(a: Array) -> Array:
    return dispatch(linalg.expm, (a,), {})


@implements(linalg.logm, direct=True, complex=True)
def _logm(A: Any) -> Array:
    x = _principal(_LOGM, a := as_float(A))
    solver = _ChangeOfLogarithm(linalg.logm, rounding_of(a))

    def chord(start: Array) -> Function:
        # The exponential of the start does not change, and so need not be computed.
        return lambda x: solver.of_change(-as_double(a) if x is start else _expm(x) - a, a)

    return as_root(x, [a], chord)


@implements(linalg.fractional_matrix_power, direct=True, complex=True)
def _fractional_power(A: Any, t: Any) -> Array:
    a = as_float(A)
    if type(t) is not Tracer and t == int(t) and a.ndim >= 2:
        return np.linalg.matrix_power(a, int(t))
    value = computed_by(_POWER, {"A": a, "t": (t := as_float(t))})
    power = _expm(t * _logm(as_double(a)))
    return with_value(power, value).astype(value.dtype)


def unitary_factor(a: Array) -> Array:
    """Of the polar decomposition of regular square matrices. Singular values may repeat."""

    def squared_norm(x: Array) -> Array:
        return np.sum(squared_magnitude(stopped(x)), (-2, -1), keepdims=True)

    identity = np.eye(a.shape[-1])
    a = a / np.max(abs(stopped(a)), (-2, -1), keepdims=True)
    for _ in range(_POLAR_STEPS):
        inverse = adjoint(solve_matrices(a, identity))
        scale = (squared_norm(inverse) / squared_norm(a)) ** 0.25
        a = (scale * a + inverse / scale) / 2
    return a


@implements_rounding(linalg.polar, complex=True)
def _polar(a: Any, side: Any = "right") -> tuple[Array, Array]:
    rounding, a = rounding_of(as_float(a)), as_double(a)
    if not a.size:
        raise NoRule("an empty matrix")
    values = np.linalg.svdvals(stopped(a))
    require(values[..., -1] > rounding**0.75 * values[..., 0], "a matrix of less than full rank")
    if a.shape[-2] == a.shape[-1]:
        u = unitary_factor(a)
    else:
        is_tall = a.shape[-2] > a.shape[-1]
        q, r = np.linalg.qr(a if is_tall else adjoint(a))
        u = q @ unitary_factor(r) if is_tall else adjoint(q @ unitary_factor(r))
    p = adjoint(u) @ a if side == "right" else a @ adjoint(u)
    return u, (p + adjoint(p)) / 2
