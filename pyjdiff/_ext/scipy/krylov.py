"""`cg`, `gmres` and their kin. The derivatives are those of the equation, not of the steps."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.sparse import linalg

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._ext.scipy.arrays import as_double, constant, with_value
from pyjdiff._ext.scipy.linear_maps import LinearMap, as_solution
from pyjdiff._ext.scipy.operators import Form, as_operator, restored, takes_operators
from pyjdiff._ir.host import HostFunction, Unfinished
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import kind_of, wrap
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import call_host

#: A solve for a derivative leaves this share of its right side, whatever the user's tolerances.
_RESIDUAL = 1e-10
#: It leaves this share with each row divided by its size.
_RESIDUAL_BY_ROWS = 1e-8
#: A result that leaves more than this, and far more than the user allowed, is no solution.
_ROUGH = 1e-3
#: It gets there in rounds, since rounding may keep one run of a solver from ever doing so.
_ROUNDS, _GAIN_OF_A_ROUND = 8, 1e-6
#: These options are operands, since they are often computed from the right side.
_TOLERANCES = ("rtol", "atol")

Forms = tuple[Form | None, ...]
Settings = tuple[tuple[str, Any], ...]


def run_solver(f: Function, a: Any, b: Any, rtol: float, **options: Any) -> Any:
    # `minres` measures the residual against the matrix times the solution, which is far larger.
    return f(a, b, rtol=rtol * (1e-6 if f is linalg.minres else 1), **options)[0]


def _rounding(a: Any, x: Any) -> Any:
    return a @ (0.7 * x) / 0.7 - a @ x


def solve_accurately(
    f: Function,
    a: Any,
    b: Any,
    methods: Iterable[Function],
    start: Any = None,
    share: float = _RESIDUAL,
    weights: Any = None,
) -> Any:
    """The `x` for which `a @ x` is `b`, by its true residual, for a derivative of `f`.

    Each of the `methods` takes a right side and a tolerance. If they break down, GMRES goes on.
    The residual is that `share` of `b`, in a norm that may have `weights` for the rows.
    """
    if not np.isfinite(scale := np.max(abs(b))):
        return np.full_like(b, np.nan)
    if not scale:
        return b * 0

    def norm(y: Any) -> Any:
        return np.linalg.norm(y if weights is None else weights * y)

    b = b / scale
    x = np.zeros_like(b) if start is None else start.astype(b.dtype) / scale
    residual, size = b if start is None else b - a @ x, norm(b)
    if (error := norm(residual)) <= share * size:
        return scale * x
    last: Function = functools.partial(run_solver, linalg.gmres, a, restart=50, maxiter=20)
    for method in (*methods, last):
        for _ in range(_ROUNDS):
            with np.errstate(all="ignore"):
                rtol = max(share * size / error / 2, _GAIN_OF_A_ROUND)
                if weights is not None:  # the rounding in large rows would hide the others
                    residual = np.where(abs(weights * residual) > 1e-15 * size, residual, 0)
                    rtol = _GAIN_OF_A_ROUND
                length = np.linalg.norm(residual)
                trial = x + length * method(residual / length, rtol)
                left, before = b - a @ trial, error
                if norm(left) < error:
                    x, residual, error = trial, left, norm(left)
            if error <= share * size:
                return scale * x
            if error > before / 2:
                break
        if error <= min(10 * norm(_rounding(a, x)), 1e-4 * size):
            return scale * x
    raise Unfinished(
        f"The linear solve for the derivative of {name_of(f)} did not converge: it left "
        f"{error / size:.1e} of its right side.",
        "Check that the system is not singular. Raise maxiter, or precondition it.",
    )


def _preconditioners(f: Function) -> tuple[str, ...]:
    return ("M1", "M2") if f is linalg.qmr else ("M",)


def _transposed_preconditioner(m: Any) -> Any:
    try:
        m.T @ np.ones(m.shape[0], m.dtype)
    except DifferentiationError:  # any preconditioner gives the same solution
        return m
    return m.T


def _shifted(a: Any, shift: Any, dtype: Any) -> Any:
    if not shift:
        return a
    return linalg.LinearOperator(a.shape, lambda x: a @ x - shift * x, dtype=dtype)


def _system(
    transposed: bool, f: Function, forms: Forms, settings: Settings, dtype: Any, arrays: Any
) -> tuple[Any, list[Function]]:
    """The matrix, and the methods for `solve_accurately`."""
    a, *inverses = restored(forms, arrays, dtype)
    if transposed:
        inverses = [m if m is None else _transposed_preconditioner(m) for m in inverses[::-1]]
        a = a.T
    options = {name: value for name, value in settings if name not in (*_TOLERANCES, "show")}
    options.update(zip(_preconditioners(f), inverses))
    a = _shifted(a, options.pop("shift", 0), dtype)
    return a, [functools.partial(run_solver, f, a, **options)]


def _solve_each_row(f: Function, a: Any, methods: list[Function], b: Any, start: Any = None) -> Any:
    """Beside a huge row, such as a penalty for a boundary value, the others count for nothing."""
    x, random = solve_accurately(f, a, b, methods, start), np.random.default_rng(0)
    sizes: Any = sum(abs(a @ random.uniform(-1, 1, len(b)).astype(b.dtype)) for _ in range(3))
    if not sizes.any():
        return x
    weights = sizes[sizes > 0].min() / np.where(sizes > 0, sizes, sizes.max())
    return solve_accurately(f, a, b, methods, x, _RESIDUAL_BY_ROWS, weights)


def _check_regular(f: Function, a: Any, methods: list[Function], dtype: Any) -> None:
    """The equation does not say how a solution moves within the null space of its matrix."""
    noise = np.random.default_rng(0).normal(size=a.shape[0]).astype(dtype)
    try:
        solve_accurately(f, a, noise, methods, share=2 * _GAIN_OF_A_ROUND)
    except Unfinished:
        raise Unfinished(
            f"The matrix given to {name_of(f)} seems singular: a solve with a random right side "
            "did not converge. So its solution is not unique, and has no such derivative.",
            "Fix one unknown or add to the diagonal. If it is regular, raise maxiter.",
        ) from None


def _solve(
    transposed: bool, f: Function, forms: Forms, settings: Settings, only_b_moves: bool, *given: Any
) -> Any:
    b, *arrays = given
    a, methods = _system(transposed, f, forms, settings, b.dtype, arrays)
    # A transposed system has a solution only for a cotangent that ignores the null space.
    if not (transposed or only_b_moves):
        _check_regular(f, a, methods, b.dtype)
    return _solve_each_row(f, a, methods, b)


def _check_residual(f: Function, a: Any, b: Any, x: Any, options: dict[str, Any]) -> None:
    """An `info` of 0 may rest on an estimate, or for `minres` on a far weaker test."""
    a, size = _shifted(a, options.get("shift", 0), b.dtype), np.linalg.norm(b)
    asked = max(options.get("rtol", 0) * size, options.get("atol", 0))
    error = np.linalg.norm(b - a @ x)
    if error > max(10 * asked, _ROUGH * size) and error > 10 * np.linalg.norm(_rounding(a, x)):
        raise Unfinished(
            f"{name_of(f)} did not converge, though its info is 0: it left {error / size:.1e} of "
            "its right side, so its result has no derivative.",
            "Lower rtol, precondition the system, or use spsolve.",
        )


class _Iteration(HostFunction):
    """SciPy's solution, one that is accurate enough for a gradient in the matrix, and `info`."""

    def __init__(self, f: Function, forms: Forms, settings: Settings, *uses: bool) -> None:
        super().__init__(name_of(f), (f, forms, settings, uses))
        self._f, self._forms, self._settings = f, forms, settings
        self._must_converge, self._refines, self._equation_moves = uses

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        (b, x0, tolerances, *arrays), f = operands, self._f
        a, *inverses = restored(self._forms, arrays, b.dtype)
        options = dict(self._settings, **dict(zip(_preconditioners(f), inverses)))
        options.update((n, x) for n, x in zip(_TOLERANCES, tolerances.tolist()) if n in options)
        x, info = f(a, b.copy(), x0 if x0.size else None, **options)
        if self._must_converge:
            if info or not np.isfinite(x).all():
                raise Unfinished(
                    f"{self.name} did not converge (info is {info}), so its result has no "
                    "derivative.",
                    "Raise maxiter, precondition the system, or use spsolve.",
                )
            _check_residual(f, a, b, x, options)
        accurate = as_double(x)
        if self._refines or (self._must_converge and not self._equation_moves):
            system = _system(False, f, self._forms, self._settings, accurate.dtype, arrays)
            if self._refines:
                accurate = _solve_each_row(f, *system, as_double(b), x)
            else:  # the derivative in x0 and M is zero only if the solution is unique
                _check_regular(f, *system, accurate.dtype)
        return [x.astype(b.dtype), accurate, np.array(info, np.int64)]


@takes_operators(
    *[
        getattr(linalg, f)
        for f in "bicg bicgstab cg cgs gcrotmk gmres lgmres minres qmr tfqmr".split()
    ]
)
def _iterate(f: Function, A: Any, b: Any, x0: Any = None, **options: Any) -> tuple[Array, Any]:
    for name in ("callback", "CU", "outer_v"):
        if options.pop(name, None) is not None:
            raise NoRule(f"{name}=")
    if hasattr(type(A), "psolve") or not hasattr(A, "dtype"):
        raise NoRule("an operator that has a psolve, or no dtype,")
    b = as_array(b)
    if not b.size or b.shape not in ((A.shape[0],), (A.shape[0], 1)):
        raise NoRule("a right side of this shape")
    dtypes = (t if np.dtype(t).kind in "fc" else float for t in (A.dtype, b.dtype))
    b = b.ravel().astype(np.result_type(np.float32, *dtypes))
    convert = functools.partial(as_operator, size=len(b), is_complex=b.dtype.kind == "c", solver=f)
    a, *inverses = map(convert, [A, *[options.pop(name, None) for name in _preconditioners(f)]])
    if type(x0) is str:  # "Mb"
        x0 = inverses[0].times(as_double(b))
    x0 = np.empty(0, b.dtype) if x0 is None else as_array(x0).ravel().astype(b.dtype)
    only_b_moves = not holds_differentiated([x0, a.arrays, [m.arrays for m in inverses]])
    must_converge = holds_differentiated(b) or not only_b_moves
    arrays = [*a.arrays, *[x for m in inverses for x in stop_gradient(m.arrays)]]
    forms = tuple(m.form for m in (a, *inverses))
    tolerances = np.stack([as_double(options.get(name, 0.0)) for name in _TOLERANCES])
    options.update((name, None) for name in _TOLERANCES if name in options)
    settings = tuple(
        (name, np.asarray(constant(value, name)).item()) for name, value in options.items()
    )
    moves = holds_differentiated(a.arrays), holds_differentiated([a.arrays, b])
    iteration = _Iteration(f, forms, settings, must_converge, *moves)
    samples = np.empty(b.shape, b.dtype), as_double(np.empty(b.shape, b.dtype)), np.array(0)
    x, accurate, info = call_host(iteration, [b, x0, tolerances, *arrays], *samples)
    shift = dict(settings).get("shift", 0)

    def product(x: Array) -> Array:
        return a.times(x) - shift * x if shift else a.times(x)

    inverse = LinearMap(f, _solve, f, forms, settings, only_b_moves)
    root = as_solution(accurate, inverse, product, b, arrays)
    x = with_value(root, x).astype(b.dtype)
    return x, 0 if must_converge else wrap(operand(info), kind_of(0))
