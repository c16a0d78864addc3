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
#: It gets there in rounds, since rounding may keep one run of a solver from ever doing so.
_ROUNDS, _GAIN_OF_A_ROUND = 8, 1e-6
#: These options are operands, since they are often computed from the right side.
_TOLERANCES = ("rtol", "atol")

Forms = tuple[Form | None, ...]
Settings = tuple[tuple[str, Any], ...]


def run_solver(f: Function, a: Any, b: Any, rtol: float, **options: Any) -> Any:
    # `minres` measures the residual against the matrix times the solution, which is far larger.
    return f(a, b, rtol=rtol * (1e-6 if f is linalg.minres else 1), **options)[0]


def solve_accurately(
    f: Function, a: Any, b: Any, methods: Iterable[Function], start: Any = None
) -> Any:
    """The `x` for which `a @ x` is `b`, by its true residual, for a derivative of `f`.

    Each of the `methods` takes a right side and a tolerance. If they break down, GMRES goes on.
    """
    if not 0 < (scale := np.max(abs(b))) < np.inf:
        return b * 0
    b = b / scale
    x = np.zeros_like(b) if start is None else start.astype(b.dtype) / scale
    residual, size = b if start is None else b - a @ x, np.linalg.norm(b)
    if (error := np.linalg.norm(residual)) <= _RESIDUAL * size:
        return scale * x
    last: Function = functools.partial(run_solver, linalg.gmres, a, restart=50, maxiter=20)
    for method in (*methods, last):
        for _ in range(_ROUNDS):
            with np.errstate(all="ignore"):
                rtol = max(_RESIDUAL * size / error / 2, _GAIN_OF_A_ROUND)
                trial = x + error * method(residual / error, rtol)
                left, before = b - a @ trial, error
                if np.linalg.norm(left) < error:
                    x, residual, error = trial, left, np.linalg.norm(left)
            if error <= _RESIDUAL * size:
                return scale * x
            if error > before / 2:
                break
        rounding = np.linalg.norm(a @ (0.7 * x) / 0.7 - a @ x)
        if error <= min(10 * rounding, 1e-4 * size):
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


def _solve(
    transposed: bool,
    f: Function,
    forms: Forms,
    settings: Settings,
    b: Any,
    *arrays: Any,
    start: Any = None,
) -> Any:
    a, *inverses = restored(forms, arrays, b.dtype)
    if transposed:
        inverses = [m if m is None else _transposed_preconditioner(m) for m in inverses[::-1]]
        a = a.T
    options = {name: value for name, value in settings if name not in (*_TOLERANCES, "show")}
    options.update(zip(_preconditioners(f), inverses))
    if shift := options.pop("shift", 0):
        a = linalg.LinearOperator(a.shape, lambda x, a=a: a @ x - shift * x, dtype=b.dtype)
    return solve_accurately(f, a, b, [functools.partial(run_solver, f, a, **options)], start)


class _Iteration(HostFunction):
    """SciPy's solution, one that is accurate enough for a gradient in the matrix, and `info`."""

    def __init__(self, f: Function, forms: Forms, settings: Settings, *uses: bool) -> None:
        super().__init__(name_of(f), (f, forms, settings, uses))
        self._f, self._forms, self._settings = f, forms, settings
        self._must_converge, self._refines = uses

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        (b, x0, tolerances, *arrays), f = operands, self._f
        a, *inverses = restored(self._forms, arrays, b.dtype)
        options = dict(self._settings, **dict(zip(_preconditioners(f), inverses)))
        options.update((n, x) for n, x in zip(_TOLERANCES, tolerances.tolist()) if n in options)
        x, info = f(a, b.copy(), x0 if x0.size else None, **options)
        if self._must_converge and (info or not np.isfinite(x).all()):
            raise Unfinished(
                f"{self.name} did not converge (info is {info}), so its result has no derivative.",
                "Raise maxiter, precondition the system, or use spsolve.",
            )
        accurate = as_double(x)
        if self._refines:
            accurate = _solve(False, f, self._forms, self._settings, as_double(b), *arrays, start=x)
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
    must_converge = holds_differentiated([b, x0, a.arrays, [m.arrays for m in inverses]])
    arrays = [*a.arrays, *[x for m in inverses for x in stop_gradient(m.arrays)]]
    forms = tuple(m.form for m in (a, *inverses))
    tolerances = np.stack([as_double(options.get(name, 0.0)) for name in _TOLERANCES])
    options.update((name, None) for name in _TOLERANCES if name in options)
    settings = tuple(
        (name, np.asarray(constant(value, name)).item()) for name, value in options.items()
    )
    iteration = _Iteration(f, forms, settings, must_converge, holds_differentiated(a.arrays))
    samples = np.empty(b.shape, b.dtype), as_double(np.empty(b.shape, b.dtype)), np.array(0)
    x, accurate, info = call_host(iteration, [b, x0, tolerances, *arrays], *samples)
    shift = dict(settings).get("shift", 0)

    def product(x: Array) -> Array:
        return a.times(x) - shift * x if shift else a.times(x)

    root = as_solution(accurate, LinearMap(f, _solve, f, forms, settings), product, b, arrays)
    x = with_value(root, x).astype(b.dtype)
    return x, 0 if must_converge else wrap(operand(info), kind_of(0))
