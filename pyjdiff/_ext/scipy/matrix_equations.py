"""`scipy.linalg`: the equations of Sylvester, Lyapunov and Riccati."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.matrix_roots import LinearSolver, as_root, computed_by
from pyjdiff._ir.host import Unsolved
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.elementwise import as_float, is_complex, stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements
from pyjdiff._numpy.linalg import adjoint, solve_matrices
from pyjdiff._numpy.shapes import static

_implements = functools.partial(implements, direct=True, complex=True)


@functools.lru_cache(maxsize=2)
def _schur(elements: bytes, dtype: Any, size: int) -> tuple[Any, Any, Any]:
    """The form, its vectors and its eigenvalues. A Jacobian needs the same ones many times."""
    form, vectors = linalg.schur(np.frombuffer(elements, dtype).reshape(size, size))
    return form, vectors, np.linalg.eigvals(form)


class Sylvester(LinearSolver):
    """The `x` for which `a x + x b` is the right side, for the derivatives of `f`.

    It is singular if two eigenvalues cancel to within `tolerance` of the largest.
    """

    def __init__(self, f: Function, tolerance: float) -> None:
        super().__init__(name_of(f), (f, tolerance))
        self._tolerance = tolerance

    def refuse(self) -> Any:
        raise Unsolved(
            f"{self.name} has no derivative here: its equation is singular to within rounding, as "
            "for a singular matrix or a system that is not strictly stable.",
            "Add a small multiple of the identity, or rescale the unknowns.",
        )

    def solve(self, right_side: Any, coefficients: list[Any], is_adjoint: bool) -> Any:
        if not all(np.isfinite(x).all() for x in coefficients):
            self.refuse()
        (s, u, first), (t, v, second) = (_schur(x.tobytes(), x.dtype, len(x)) for x in coefficients)
        largest = max(np.max(abs(first)), np.max(abs(second)))
        if np.min(abs(first[:, None] + second)) <= self._tolerance * largest:
            self.refuse()
        trsyl, form = linalg.get_lapack_funcs("trsyl", (s, t)), "C" if is_adjoint else "N"
        y, scale, _ = trsyl(s, t, adjoint(u) @ right_side @ v, form, form)
        return u @ (y / scale) @ adjoint(v)


def rounding_of(x: Array) -> float:
    return float(8 * np.finfo(x.dtype).eps)


def _matrices(**given: Any) -> dict[str, Array]:
    return {name: np.atleast_2d(as_float(x)) for name, x in given.items() if x is not None}


def _lyapunov_step(solver: Sylvester, a: Array, e: Array | None, is_discrete: bool) -> Function:
    """Solves `aᴴ x e + eᴴ x a = r`, or `aᴴ x a - eᴴ x e = r`, for the change of `r`."""
    a, identity = stopped(a), np.eye(a.shape[-1])
    if e is None and not is_discrete:
        return lambda r: solver.of_change(r, adjoint(a), a)
    e = identity if e is None else stopped(e)
    if is_discrete:  # the Cayley transform
        a, e = a - e, a + e
    inverse = solve_matrices(e, identity)
    k = a @ inverse
    return lambda r: solver.of_change(
        (1 + is_discrete) * adjoint(inverse) @ r @ inverse, adjoint(k), k
    )


def _require_alike(x: Array, *coefficients: Array) -> None:
    """SciPy would take a real Schur form for a triangular one."""
    if is_complex(x) and not all(map(is_complex, coefficients)):
        raise NoRule("real and complex matrices together")


@_implements(linalg.solve_sylvester)
def _sylvester(a: Any, b: Any, q: Any) -> Array:
    given = _matrices(a=a, b=b, q=q)
    x, (a, b, q) = computed_by(linalg.solve_sylvester, given), given.values()
    _require_alike(x, a, b)
    solver = Sylvester(linalg.solve_sylvester, rounding_of(x))
    return as_root(x, [a, b, q], lambda _: lambda x: solver.of_change(a @ x + x @ b - q, a, b))


@_implements(linalg.solve_continuous_lyapunov)
def _continuous_lyapunov(a: Any, q: Any) -> Array:
    given = _matrices(a=a, q=q)
    x, (a, q) = computed_by(linalg.solve_continuous_lyapunov, given), given.values()
    _require_alike(x, a)
    solver = Sylvester(linalg.solve_continuous_lyapunov, rounding_of(x))

    def step(x: Array) -> Array:
        return solver.of_change(a @ x + x @ adjoint(a) - q, a, adjoint(a))

    return as_root(x, [a, q], lambda _: step)


@_implements(linalg.solve_discrete_lyapunov)
def _discrete_lyapunov(a: Any, q: Any, method: Any = None) -> Array:
    if np.ndim(a := as_float(a)) < 2 or np.ndim(q := as_float(q)) < 2:
        raise NoRule("no matrix")
    x = computed_by(linalg.solve_discrete_lyapunov, {"a": a, "q": q}, method=method)
    if (method or ("direct" if a.shape[-1] < 10 else "")).lower() != "direct":
        _require_alike(x, a)
    solver = Sylvester(linalg.solve_discrete_lyapunov, rounding_of(x))

    def chord(_: Array) -> Function:
        solve = _lyapunov_step(solver, adjoint(a), None, is_discrete=True)
        return lambda x: solve(a @ x @ adjoint(a) - x + q)

    return as_root(x, [a, q], chord)


def _largest(x: Array) -> Array:
    return np.max(abs(stopped(x)), (-2, -1))


def _define_riccati(f: Function, is_discrete: bool) -> None:
    @_implements(f)
    def handler(
        a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: Any = True
    ) -> Array:
        given = _matrices(a=a, b=b, q=q, r=r, e=e, s=s)
        x = computed_by(f, given, balanced=bool(static(balanced)))
        a, b, q, r = (as_double(given[name]) for name in "abqr")
        e, s = given.get("e"), given.get("s")
        if s is not None and is_complex(s) and not is_complex(x):
            raise NoRule("real and complex matrices together")

        def terms(x: Array) -> tuple[Array, Array]:
            """The residual, and the gain of the feedback. SciPy takes only Hermitian weights."""
            xe, weight = x if e is None else x @ e, (r + adjoint(r)) / 2
            ex = x if e is None else adjoint(e) @ x
            if is_discrete:
                linear = adjoint(a) @ x @ a - (x if e is None else ex @ e)
                left, right = adjoint(a) @ x @ b, adjoint(b) @ x @ a
                weight = weight + adjoint(b) @ x @ b
            else:
                linear, left, right = adjoint(a) @ xe + ex @ a, ex @ b, adjoint(b) @ xe
            if s is not None:
                left, right = left + s, right + adjoint(s)
            gain = solve_matrices(weight, right)
            return linear - left @ gain + (q + adjoint(q)) / 2, gain

        def chord(start: Array) -> Function:
            residual, gain = terms(start)
            of_a, of_e = _largest(a), 1 if e is None else _largest(e)
            size = _largest(start) * (of_a**2 + of_e**2 if is_discrete else of_a * of_e)
            size = size + _largest(q) + _largest(r) * _largest(gain) ** 2
            require(
                _largest(residual) <= rounding_of(x) ** 0.3 * size, "a result that is no solution"
            )
            # On the edge of stability the root is double, and so has half the digits.
            solver = Sylvester(f, rounding_of(x) ** 0.5 / 4)
            solve = _lyapunov_step(solver, a - b @ gain, e, is_discrete)
            return lambda x: solve(terms(x)[0])

        return as_root(x, list(given.values()), chord)


_define_riccati(linalg.solve_continuous_are, is_discrete=False)
_define_riccati(linalg.solve_discrete_are, is_discrete=True)
