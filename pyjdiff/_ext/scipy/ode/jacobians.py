"""The Jacobians that implicit methods need, in the form that each takes."""

import functools
from typing import Any

import numpy as np
from scipy import optimize, sparse

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ext.scipy.ode.native.linearisation import linearised
from pyjdiff._ext.scipy.ode.systems import IMPLICIT, ODEINT, System
from pyjdiff._ir.program import IR
from pyjdiff._numpy.handlers import Function
from pyjdiff._transforms.jacobians import jacobian
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.solvers.callbacks import Evaluator, apply_program

#: Options by which SciPy takes a large Jacobian from few differences.
_STRUCTURE = ("jac_sparsity", "lband", "uband", "ml", "mu")
#: Up to this many states, a dense Jacobian is factorised faster than a sparse one.
_DENSE = 100
#: Beyond this many states, LSODA is given a banded Jacobian.
_DENSE_LSODA = 1000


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


def sparse_jacobian(system: System) -> Function | None:
    """That of the user's own `system`, if it is large and takes few colours."""
    if len(system.start) <= _DENSE or system.lower:
        return None
    linear = linearised(system.slope, system.shared)
    return linear.evaluator(system.shared) if linear and linear.is_sparse else None


def _whole_jacobian(columns: Any) -> Any:
    """Each block of sensitivities depends on itself as the states do, and else only on those."""
    states, count = columns.shape
    columns = sparse.csc_matrix(columns)
    diagonal = sparse.kron(sparse.identity(states // count), columns[:count], "csc")
    return sparse.hstack([columns, diagonal[:, count:]], "csc")


def _packed(matrix: Any, below: int, above: int) -> Any:
    """The diagonals as rows, as LAPACK stores a banded matrix."""
    offsets = range(above, -below - 1, -1)
    return np.array([np.pad(np.diagonal(matrix, k), (max(k, 0), max(-k, 0))) for k in offsets])


def with_jacobian(system: System, size: int, method: str, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` options, and the Jacobian as `jac`. The user's own system has this `size`."""
    options, states = dict(given), len(system.start)
    blocks = states // size
    is_structured = any(options.get(name) is not None for name in _STRUCTURE)
    if method in ("Radau", "BDF") and (of_states := sparse_jacobian(system.original)):
        # Newton's method makes do with the blocks on the diagonal.
        options.pop("jac_sparsity", None)
        return options | {
            "jac": lambda t, y: sparse.block_diag([of_states(t, y[:size])] * blocks, "csc")
        }
    if method not in IMPLICIT or (is_structured and blocks == 1):
        return options
    options.pop("jac_sparsity", None)
    count = system.lower or states
    columns = _columns_of(system.slope, system.shared, count)
    is_lsoda = method in ("LSODA", ODEINT)
    if is_lsoda and count < states and (is_structured or states > _DENSE_LSODA):
        # It takes only bands, so it has to make do with the blocks on the diagonal.
        names = ("lband", "uband")
        bands = [(options.get(n) or 0) if is_structured else size - 1 for n in names]
        options.update(zip(names, bands))
        first = slice(size)
        options["jac"] = lambda t, y: np.tile(_packed(columns(t, y)[first, first], *bands), blocks)
    elif is_lsoda or states <= _DENSE:
        options = {name: x for name, x in options.items() if name not in _STRUCTURE}
        options["jac"] = (
            columns if count == states else lambda t, y: _whole_jacobian(columns(t, y)).toarray()
        )
    else:
        options["jac"] = lambda t, y: _whole_jacobian(columns(t, y))
    return options


def with_more_states(options: dict[str, Any], count: int) -> dict[str, Any]:
    """For `count` more states on which nothing depends, whose rows Newton's method can spare."""
    if (sparsity := options.get("jac_sparsity")) is not None:
        return options | {"jac_sparsity": sparse.block_diag([sparsity, sparse.identity(count)])}
    if "jac" not in options:
        return options

    def jac(t: float, y: Any) -> Any:
        matrix = options["jac"](t, y[:-count])
        if sparse.issparse(matrix):
            return sparse.block_diag([matrix, sparse.csc_matrix((count, count))], "csc")
        return np.pad(matrix, ((0, 0 if "lband" in options else count), (0, count)))

    return options | {"jac": jac}
