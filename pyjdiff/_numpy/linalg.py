"""`numpy.linalg`, for real and complex matrices and stacks of them. `eig` is in `eigenvalues`."""

import functools
import math
from typing import Any

import numpy as np

from pyjdiff._ir.primitives import GENERAL, LOWER, OF_QR, OF_SVD, UPPER
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.elementwise import as_float, squared_magnitude, stopped
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, NoRule, implements_rounding
from pyjdiff._numpy.inherited import inherit
from pyjdiff._numpy.shapes import reshaped, static
from pyjdiff._trace.session import results_of
from pyjdiff._trace.tape import bind, bind_known, broadcast_to, cast, guard
from pyjdiff._trace.tracer import Tracer, node_of, peek, wrap

implements = functools.partial(implements_rounding, complex=True)


def is_replayed(x: Array) -> bool:
    return type(x) is Tracer and node_of(x).tape.replayed


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def _guard_success(result: Array, rank: int = 2) -> Array:
    """Where NumPy raises, a primitive fills that matrix's result with NaN: one element tells."""
    if is_replayed(result):
        guard_finite(result[..., *[slice(-1, None)] * rank])
    return result


# Linear systems


def solve_matrices(a: Array, b: Array, structure: int = GENERAL) -> Array:
    if a.ndim == 2 and b.ndim > 2:  # one factorisation serves the whole stack
        stacked = np.moveaxis(b, -2, 0)
        columns = reshaped(stacked, (len(stacked), math.prod(stacked.shape[1:])))
        return np.moveaxis(reshaped(solve_matrices(a, columns, structure), stacked.shape), 0, -2)
    dtype, batch = np.result_type(a.dtype, b.dtype), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = [broadcast_to(cast(operand(x), dtype), batch + x.shape[-2:]) for x in (a, b)]
    return wrap(bind("solve", operands, structure))


def _checked_solution(a: Array, b: Array) -> Array:
    x = solve_matrices(a, b)
    if not is_replayed(x) or not (tape := node_of(x).tape).mapped_regions & tape.open_regions:
        return _guard_success(x)
    # A batch cannot be left to NumPy, so it must tell a singular matrix from a NaN that was given.
    a_finite, b_finite = [np.all(np.isfinite(m), (-2, -1), keepdims=True) for m in (a, b)]
    guard(operand(np.any(np.isnan(x[..., -1:, -1:]) & a_finite & b_finite)))
    return x


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = as_float(a), as_float(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if b.shape[-1] == 0:  # an empty result could not show that `a` is singular
        _inv(a)
    return _checked_solution(a, b)


@implements(np.linalg.inv)
def _inv(a: Any) -> Array:
    a = as_float(a)
    return _checked_solution(a, np.eye(a.shape[-1], dtype=a.dtype))


@implements(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Array:
    a, b = as_float(a), as_float(b)
    order = list(range(a.ndim))
    for axis in () if axes is None else static(axes):
        order.append(order.pop(order.index(axis)))
    a = np.transpose(a, order)
    shape = a.shape[b.ndim - a.ndim :]
    return reshaped(_solve(reshaped(a, (math.prod(shape),) * 2), np.ravel(b)), shape)


@implements(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: Any = 2) -> Array:
    a, ind = as_float(a), static(ind)
    inverse = _inv(reshaped(a, (math.prod(a.shape[ind:]),) * 2))
    return reshaped(inverse, a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.det)
def _det(a: Any) -> Array:
    return wrap(bind("det", (operand(as_float(a)),)))


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> list[Array]:
    return list(results_of(bind("slogdet", (operand(as_float(a)),))))


# Factorisations


@implements(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: Any = False) -> Array:
    a = as_float(a)
    if static(upper):
        return _cholesky(a.mT).mT
    return _guard_success(wrap(bind("cholesky", (operand(a),))))


def with_numpys_signs(columns: Array, *rows: Array) -> list[Array]:
    """Factors that are unique only up to the signs or phases of `columns`, which `rows` share.

    The traced value is NumPy's but the gradient factorises again, and may choose other signs, or
    another basis for a repeated value. This ties it to NumPy's choice.
    """
    if type(columns) is not Tracer:
        return [columns, *rows]
    traced = peek(columns)
    overlaps = np.sum(stopped(columns).conj() * traced, axis=-2, keepdims=True)
    if is_replayed(columns):
        # A run on other matrices takes value and gradient from one factorisation, and keeps its
        # signs. The trace's own results are returned too, when it cannot be run again.
        signs = np.sign(overlaps.real)
        distance = np.sum(abs(stopped(columns) * signs - traced), axis=-2, keepdims=True)
        signs = np.where(distance < np.sqrt(np.finfo(traced.dtype).eps), signs, 1)
        return [columns * signs, *[signs.mT * factor for factor in rows]]

    def pinned(factor: Array, signs: Array) -> Array:
        return peek(factor) + signs * (factor - stopped(factor))

    signs = np.sign(overlaps)
    return [pinned(columns, signs), *[pinned(factor, adjoint(signs)) for factor in rows]]


def _completed(columns: Array, a: Array, factorisation: int, square: Any) -> Array:
    """The thin factor `columns` of `a` with the rest of `square`, which is NumPy's full one."""
    known = square[..., columns.shape[-1] :]
    if not a.size or type(a) is not Tracer:
        return square
    (extra,) = with_numpys_signs(
        wrap(bind_known("complement", (operand(a),), known, factorisation))
    )
    return np.concatenate([columns, extra], axis=-1)


def _eigenpairs(a: Any, UPLO: str) -> tuple[Array, Array]:
    triangle = LOWER if UPLO.upper() == "L" else UPPER
    values, vectors = results_of(bind("eigh", (operand(as_float(a)),), triangle))
    return _guard_success(values, rank=1), vectors


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return _eigenpairs(a, UPLO)[0]


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> list[Array]:
    values, vectors = _eigenpairs(a, UPLO)
    return [values, *with_numpys_signs(vectors)]


@implements(np.linalg.svdvals)
def _svdvals(x: Any) -> Array:
    _, values, _ = results_of(bind("svd", (operand(as_float(x)),)))
    return _guard_success(values, rank=1)


def _hermitian_svd(a: Array, compute_uv: bool) -> Any:
    if not compute_uv:
        return np.sort(abs(_eigvalsh(a)))[..., ::-1]
    values, vectors = _eigh(a)
    order = np.argsort(abs(values))[..., ::-1]
    values = np.take_along_axis(values, order, -1)
    u = np.take_along_axis(vectors, order[..., None, :], -1)
    return u, abs(values), adjoint(np.where(values[..., None, :] < 0, -u, u))


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    a, full_matrices, compute_uv = as_float(a), static(full_matrices), static(compute_uv)
    if static(hermitian):
        return _hermitian_svd(a, compute_uv)
    if not compute_uv:
        return _svdvals(a)
    known, count = np.linalg.svd(peek(a), full_matrices), min(a.shape[-2:])
    thin = known.U[..., :count], known.S, known.Vh[..., :count, :]
    u, s, vh = results_of(bind_known("svd", (operand(a),), thin))
    u, vh = with_numpys_signs(u, vh)
    if known.U.shape != u.shape:
        u = _completed(u, a, OF_SVD, known.U)
    if known.Vh.shape != vh.shape:
        vh = adjoint(_completed(adjoint(vh), a, OF_SVD, adjoint(known.Vh)))
    return u, _guard_success(s, rank=1), vh


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    a = as_float(a)
    rows, columns = a.shape[-2:]
    if mode not in ("reduced", "r", "complete"):
        raise NoRule(f"mode={mode!r}")
    q, r = np.linalg.qr(peek(a))
    # The columns of a wide matrix beyond its first square have no part in `q`.
    node = bind_known("qr", (operand(a[..., :rows]),), (q, r[..., :rows]))
    q, r = with_numpys_signs(*results_of(node))
    if columns > rows:
        r = np.concatenate([r, adjoint(q) @ a[..., rows:]], axis=-1)
    if columns < rows and mode == "complete":
        q = _completed(q, a, OF_QR, np.linalg.qr(peek(a), "complete").Q)
        r = np.concatenate([r, np.zeros_like(a[..., columns:, :])], axis=-2)
    return r if mode == "r" else (q, r)


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Array:
    x, p = as_float(x), static(p)
    if x.size == 0:
        return None
    if p in (None, 2, -2):
        values = _svdvals(x)
        largest, smallest = values[..., 0], values[..., -1]
        ratio = smallest / largest if p == -2 else largest / smallest
        return np.where(np.isnan(ratio), np.inf, ratio)
    require(_slogdet(x)[0] != 0, "a singular matrix")
    return _matrix_norm(x, ord=p) * _matrix_norm(_inv(x), ord=p)


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Array:
    a = as_float(A)
    if a.ndim < 2:
        return np.any(a != 0).astype(np.int64)
    values = _svd(a, compute_uv=False, hermitian=hermitian)
    if tol is None:
        rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
        tol = np.max(values, -1, initial=0) * as_array(rtol)
    return np.count_nonzero(values > as_array(tol)[..., None], -1)


# Least squares


def _full_rank_values(a: Array, cutoff: Any) -> Array:
    """The singular values of `a`, provided that NumPy drops none of them."""
    values = _svdvals(a)
    kept = values[..., -1:] > np.asarray(cutoff)[..., None] * values[..., :1]
    require(kept, "a matrix of less than full rank")
    return values


def _least_squares(a: Array, b: Array | None) -> Array:
    """`pinv(a) @ b`, or `pinv(a)`. By QR, whose gradient allows repeated singular values."""
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = results_of(bind("qr", (operand(a if is_tall else adjoint(a)),)))
    if is_tall:
        return solve_matrices(r, adjoint(q) if b is None else adjoint(q) @ b, UPPER)
    if b is None:
        return adjoint(solve_matrices(r, adjoint(q), UPPER))
    return q @ solve_matrices(adjoint(r), b, LOWER)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = 1e-15) -> Array:
    a, cutoff = as_float(a), static(rtol if rcond is None else rcond)
    if static(hermitian):
        below = np.tril(a, -1)
        a = np.where(np.eye(a.shape[-1], dtype=bool), a.real, below + adjoint(below))
    _full_rank_values(a, max(a.shape[-2:]) * np.finfo(a.dtype).eps if cutoff is None else cutoff)
    return _least_squares(a, None)


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, ...]:
    a, b, cutoff = as_float(a), as_float(b), static(rcond)
    a = a.astype(np.result_type(a.dtype, b.dtype))
    if cutoff is None or not 0 < cutoff < 1:  # LAPACK takes any other for its unit of rounding
        cutoff = np.finfo(np.float64).eps * (max(a.shape) if cutoff is None else 0.5)
    values = _full_rank_values(a, cutoff)
    columns = b[:, None] if b.ndim == 1 else b
    x = _least_squares(a, columns)
    residuals = np.sum(squared_magnitude(columns - a @ x), 0) if a.shape[0] > a.shape[1] else None
    return x[:, 0] if b.ndim == 1 else x, residuals, None, values


# Powers and norms


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Array:
    n = int(static(n))
    if n == 0:
        return None
    if n < 0:
        return _matrix_power(_inv(a), -n)
    a = as_array(a)
    if n == 1:
        return a
    root = _matrix_power(a, n // 2)
    return root @ root @ a if n % 2 else root @ root


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, *, keepdims: Any = False, ord: Any = "fro") -> Array:
    x, ord = as_float(x), static(ord)
    if x.size == 0:
        return None
    if ord in (None, "fro", "f"):
        return np.linalg.norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = _svdvals(x)
    else:
        sizes = np.sum(abs(x), axis=-2 if abs(ord) == 1 else -1)
    norms = as_array((np.sum if ord == "nuc" else np.max if ord > 0 else np.min)(sizes, axis=-1))
    return norms[..., None, None] if keepdims else norms


# NumPy writes these in terms of the functions above, and of those outside `linalg`.
for _name in """
    cross diagonal matmul matrix_transpose multi_dot outer tensordot trace vector_norm
""".split():
    inherit(getattr(np.linalg, _name), complex=True)
