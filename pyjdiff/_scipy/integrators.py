"""What runs an `ode` statement: SciPy's integrators, on compiled functions."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, optimize, sparse

from pyjdiff._errors import DifferentiationError
from pyjdiff._host.callbacks import Evaluator, apply_program, program_of
from pyjdiff._host.functions import HostFunction, Unsolved
from pyjdiff._host.jumps import watching_for_jumps
from pyjdiff._ir import IR
from pyjdiff._jacobians import jacobian
from pyjdiff._jit import jit

Function = Callable[..., Any]

ODEINT, SUCCESS = "odeint", "Integration successful."
_ODEINT_TOLERANCE = 1.49012e-8
_IMPLICIT = ("Radau", "BDF", "LSODA", ODEINT)
#: Options by which SciPy takes a large Jacobian from few differences.
_STRUCTURE = ("jac_sparsity", "lband", "uband", "ml", "mu")
#: Up to this many states, a dense Jacobian is factorised faster than a sparse one.
_DENSE = 100
_DENSE_LSODA = 1000
_FEW = 16

_UNFINISHED = "Try a method for stiff equations, or check that the solution stays finite."


#: The solves under way. In most versions of SciPy, LSODA cannot run inside itself.
_solving: list[None] = []


def _solve_with(solver: Function, *args: Any, **options: Any) -> Any:
    _solving.append(None)
    try:
        return solver(*args, **options)
    finally:
        _solving.pop()


class System(NamedTuple):
    """The equations of an `ode` statement; `julia/solvers/ode.jl` describes the fields."""

    slope: IR
    shared: list[Any]
    watched: int
    moving: list[int]
    states: int

    def checked_slope(self, start: Any, t0: float, t1: float) -> Function:
        slope = watching_for_jumps(self.slope, self.shared, self.watched, self.moving, t1 - t0)
        if not np.isfinite(slope(t0, start)).all():  # SciPy would look for a first step for ever
            cause = "The right-hand side of the ODE, or its derivative, is not finite at the start."
            raise Unsolved(cause, "Start from another state or time.")
        return slope


@functools.lru_cache(maxsize=128)
def _leading_columns(slope: IR) -> Function:
    """The Jacobian of `slope` for the `head` of its state."""

    def of_head(head: Any, tail: Any, t: Any, *shared: Any) -> Any:
        return apply_program(slope, t, np.concatenate([head, tail]), *shared)

    return jit(jacobian(of_head))


def _columns_of(slope: IR, shared: list[Any], count: int) -> Function:
    def columns(t: float, y: Any) -> Any:
        head, tail = y[:count].copy(), y[count:].copy()
        try:
            matrix = _leading_columns(slope)(head, tail, np.array(t, float), *shared)
        except DifferentiationError:  # as for a black box; Newton's method needs no exact one
            evaluate = Evaluator(slope, shared, 2)
            matrix = optimize.approx_fprime(head, lambda head: evaluate(t, np.append(head, tail)))
        return np.nan_to_num(matrix.reshape(len(y), count), posinf=0, neginf=0)

    return columns


def _whole_jacobian(columns: Any) -> Any:
    """Each block of sensitivities depends on itself as the states do, and else only on those."""
    states, count = columns.shape
    diagonal = sparse.kron(
        sparse.identity(states // count), sparse.csc_matrix(columns[:count]), "csc"
    )
    return sparse.hstack([sparse.csc_matrix(columns), diagonal[:, count:]], "csc")


class Integrator(HostFunction):
    """`solve_ivp` or `odeint`, of the user's `size` states and then their sensitivities."""

    def __init__(self, size: int, method: str, options: bytes, is_ordered: bool) -> None:
        name = "odeint" if method == ODEINT else "solve_ivp"
        super().__init__(f"scipy.integrate.{name}", (size, method, options, is_ordered))
        self.size, self.method, self.is_ordered = size, method, is_ordered
        self.options = pickle.loads(options)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        if op == "ode_pullback":
            return self._pull_back(params, operands)
        (start, t0, t1, times), shared = operands[:4], operands[4:]
        t0, t1 = float(t0), float(t1)
        system = System(program_of(params[0]), shared, params[2], params[3], len(start))
        if self.method == ODEINT:
            return [self.odeint(system, start, times)[0], np.zeros(3)]
        order: Any = slice(None)
        if not self.is_ordered:
            if np.any((times < min(t0, t1)) | (times > max(t0, t1))):
                cause = "The dense output of solve_ivp is asked for a time outside t_span."
                raise Unsolved(cause, "Widen t_span to hold all those times.")
            sign = -1 if t1 < t0 else 1
            times, order = np.unique(sign * times, return_inverse=True)
            times = sign * times
        if (states := self._sooner(system, start, t0, t1, times)) is not None:
            return [states[order], np.zeros(3)]
        solution = self.solve(system, start, t0, t1, t_eval=times)
        states = np.reshape(solution.y, (len(start), -1)).T
        states = np.tile(start, (len(times), 1)) if t0 == t1 else states
        return [states[order], np.array([solution.nfev, solution.njev, solution.nlu], float)]

    def _sooner(self, system: System, start: Any, t0: float, t1: float, times: Any) -> Any:
        """Many sensitivities by `odeint`, if that suits, whose steps do not run in Python.

        A few keep to the user's Runge-Kutta method, whose error varies more smoothly.
        """
        is_many = _FEW * self.size < system.states <= _DENSE_LSODA
        if not is_many or self.method in _IMPLICIT or t1 <= t0 or _solving:
            return None
        options = dict(zip(("rtol", "atol"), self._tolerances()), tcrit=[t1], mxstep=100_000)
        if (longest := self.options.get("max_step", np.inf)) < np.inf:
            options["hmax"] = longest
        solver = Integrator(self.size, ODEINT, pickle.dumps(options), True)
        with contextlib.suppress(Unsolved):  # the user's method has the last word
            return solver.odeint(system, start, np.append(t0, times))[0][1:]
        return None

    def _settings(self, system: System) -> dict[str, Any]:
        """The options for the whole of `system`, with its Jacobian as `jac`."""
        options, blocks = dict(self.options), system.states // self.size
        if blocks > 1:
            rtol, atol = (np.broadcast_to(x, self.size) for x in self._tolerances())
            # Sensitivities start at zero, where a relative tolerance alone cannot be met.
            floors = np.tile(np.where(atol > 0, atol, rtol * 1e-6), blocks - 1)
            options["atol"] = np.concatenate([atol, floors])
            if np.ndim(options.get("rtol", 0)):
                options["rtol"] = np.tile(rtol, blocks)
        is_structured = any(options.get(name) is not None for name in _STRUCTURE)
        if self.method not in _IMPLICIT or (is_structured and blocks == 1):
            return options
        options.pop("jac_sparsity", None)
        count = system.watched or system.states
        columns = _columns_of(system.slope, system.shared, count)
        is_lsoda = self.method in ("LSODA", ODEINT)
        if is_lsoda and count < system.states and (is_structured or system.states > _DENSE_LSODA):
            # It takes only bands, so it has to make do with the blocks on the diagonal.
            names = ("ml", "mu") if self.method == ODEINT else ("lband", "uband")
            bands = [(options.get(n) or 0) if is_structured else self.size - 1 for n in names]
            options.update(zip(names, bands))
            first = slice(self.size)
            options["jac"] = lambda t, y: np.tile(
                _packed(columns(t, y)[first, first], *bands), blocks
            )
        elif is_lsoda or system.states <= _DENSE:
            options.update((name, None) for name in _STRUCTURE if name in options)
            is_whole = count == system.states
            options["jac"] = (
                columns if is_whole else lambda t, y: _whole_jacobian(columns(t, y)).toarray()
            )
        else:
            options["jac"] = lambda t, y: _whole_jacobian(columns(t, y))
        return options

    def _tolerances(self) -> list[Any]:
        defaults = (_ODEINT_TOLERANCE,) * 2 if self.method == ODEINT else (1e-3, 1e-6)
        given = self.options.get("rtol"), self.options.get("atol")
        return [default if x is None else x for x, default in zip(given, defaults)]

    def solve(self, system: System, start: Any, t0: float, t1: float, **more: Any) -> Any:
        slope, options = system.checked_slope(start, t0, t1), self._settings(system)
        return _finished(
            _solve_with(integrate.solve_ivp, slope, (t0, t1), start, self.method, **options, **more)
        )

    def odeint(self, system: System, start: Any, times: Any) -> tuple[Any, dict[str, Any]]:
        """The states, and SciPy's report."""
        slope, options = system.checked_slope(start, times[0], times[-1]), self._settings(system)
        if len(start) > self.size:
            options["mxstep"] = 10 * (options.get("mxstep") or 500)
        if np.all(times == times[0]):
            return np.tile(start, (len(times), 1)), {}
        options["Dfun"] = options.pop("jac", None)
        states, report = _solve_with(
            integrate.odeint, slope, start, times, full_output=1, tfirst=True, **options
        )
        if "successful" not in report["message"] or not np.isfinite(states).all():
            reason = "the solution is not finite." if "successful" in report["message"] else ""
            raise Unsolved(f"odeint did not converge: {reason or report['message']}", _UNFINISHED)
        return states, report

    def _pull_back(self, params: list[Any], operands: list[Any]) -> list[Any]:
        """Solve for the adjoint state and the parameters' gradients, from the last time back."""
        (start, t0, t1, times), shared, cotangent = operands[:4], operands[4:-1], operands[-1]
        t0, t1, sources = float(t0), float(t1), [start, *(shared[i] for i in params[5])]
        size, scale = len(start), np.max(np.abs(cotangent), initial=0)
        state = np.full(sum(x.size for x in sources), 0.0 if np.isfinite(scale) else np.nan)
        if 0 < scale < np.inf:
            forward = self if self.method != ODEINT else self._as_solve_ivp()
            system = System(program_of(params[0]), shared, params[2], params[3], size)
            path = forward.solve(system, start, t0, t1, dense_output=True).sol
            pulled = Evaluator(program_of(params[4]), shared, 2, 1)
            options = forward._adjoint_settings(path, pulled, sources)
            order = [i for i in np.argsort(-abs(times - t0)) if cotangent[i].any()]
            for i, stop in zip(order, [*times[order[1:]], t0]):
                state[:size] += cotangent[i] / scale
                if times[i] != stop:
                    backward = integrate.solve_ivp(
                        lambda t, z: -pulled(t, path(t), z[:size]),
                        (times[i], stop),
                        state,
                        t_eval=[stop],
                        **options,
                    )
                    state = _finished(backward).y[:, 0].copy()
            state *= scale
        parts = np.split(state, np.cumsum([x.size for x in sources])[:-1])
        return [part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, sources)]

    def _as_solve_ivp(self) -> "Integrator":
        """`odeint` has no dense output, but is the same LSODA."""
        options = dict(zip(("rtol", "atol"), self._tolerances()))
        options["max_step"] = self.options.get("hmax") or np.inf
        options.update(lband=self.options.get("ml"), uband=self.options.get("mu"))
        return Integrator(self.size, "LSODA", pickle.dumps(options), False)

    def _adjoint_settings(
        self, path: Function, pulled: Function, sources: list[Any]
    ) -> dict[str, Any]:
        """The cotangent is scaled to 1, and a large parameter's gradient is small in proportion."""
        rtol, size = np.min(self._tolerances()[0]), len(sources[0])
        sizes = np.concatenate([np.maximum(abs(x.ravel()), 1) for x in sources])
        options = {"rtol": rtol, "atol": 1e-3 * rtol / sizes, "method": self.method}
        options["max_step"] = self.options.get("max_step", np.inf)
        if self.method in _IMPLICIT:

            def linear_map(t: float, _: Any) -> Any:
                y = path(t)
                matrix = sparse.csr_matrix([-pulled(t, y, unit) for unit in np.eye(size)]).T
                matrix.resize(len(sizes), len(sizes))
                return matrix

            options.update(jac=linear_map, method="Radau")  # which starts again at no cost in order
        return options


def _finished(solution: Any) -> Any:
    if not solution.success or not np.isfinite(solution.y).all():
        reason = "the solution is not finite." if solution.success else solution.message
        raise Unsolved(f"solve_ivp did not converge: {reason}", _UNFINISHED)
    return solution


def _packed(matrix: Any, below: int, above: int) -> Any:
    """The diagonals as rows, as LAPACK stores a banded matrix."""
    offsets = range(above, -below - 1, -1)
    return np.array([np.pad(np.diagonal(matrix, k), (max(k, 0), max(-k, 0))) for k in offsets])


class Quadrature(HostFunction):
    """`quad`, for a slope that does not depend on the state. Each element has its own test."""

    def __init__(self, options: bytes) -> None:
        super().__init__("scipy.integrate.quad", options)
        self.options = pickle.loads(options)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        (start, a, b, _), shared = operands[:4], operands[4:]
        text, _, watched, moving = params
        slope = watching_for_jumps(program_of(text), shared, watched, moving, np.inf)
        at = functools.cache(lambda x: slope(x, start))
        reports = []
        for i in range(len(start)):
            element = lambda x, i=i: at(x)[i]  # noqa: E731
            report = integrate.quad(element, float(a), float(b), full_output=1, **self.options)
            if len(report) > 3 or not np.isfinite(report[0]):
                what = "a derivative of the integral" if watched else "the integral"
                reason = " ".join(report[3].split()) if len(report) > 3 else "it is not finite."
                way_out = "Raise limit, name the difficult places in points, or split the interval."
                raise Unsolved(f"quad did not converge for {what}: {reason}", way_out)
            reports.append(report)
        totals = start + [report[0] for report in reports]
        return [totals[None], np.array([reports[0][1], at.cache_info().misses, 0.0])]
