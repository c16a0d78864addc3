"""`numpy.linalg`, for real matrices and stacks of them."""

import functools
import math
from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import Array, NoRule, guard_finite, implements
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.shapes import reshaped, static
from pyjdiff._primitives import GENERAL, LOWER, UPPER
from pyjdiff._tracing.tape import Value, bind, bind_known, broadcast_to, cast
from pyjdiff._tracing.tracer import Tracer, node_of, peek, wrap


def _elements(node: Value, count: int) -> list[Array]:
    return [wrap(bind("getindex", (node,), index)) for index in range(count)]


def _is_replayed(x: Array) -> bool:
    return type(x) is Tracer and node_of(x).tape.replayed


def _guard_success(result: Array, rank: int = 2) -> Array:
    """Where NumPy raises, a primitive fills that matrix's result with NaN: one element tells."""
    if _is_replayed(result):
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


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = as_float(a), as_float(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if b.shape[-1] == 0:  # an empty result could not show that `a` is singular
        _inv(a)
    return _guard_success(solve_matrices(a, b))


@implements(np.linalg.inv)
def _inv(a: Any) -> Array:
    a = as_float(a)
    return _guard_success(solve_matrices(a, np.eye(a.shape[-1], dtype=a.dtype)))


@implements(np.linalg.det)
def _det(a: Any) -> Array:
    return wrap(bind("det", (operand(as_float(a)),)))


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> list[Array]:
    return _elements(bind("slogdet", (operand(as_float(a)),)), 2)


# Factorisations


@implements(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: Any = False) -> Array:
    a = as_float(a)
    if static(upper):
        return _cholesky(a.mT).mT
    return _guard_success(wrap(bind("cholesky", (operand(a),))))


def _as_traced(columns: Array, *rows: Array) -> list[Array]:
    """Factors that are unique only up to the signs of `columns`, which `rows` share.

    The traced value is NumPy's but the gradient factorises again, and may choose other signs, or
    another basis for a repeated value. This ties it to NumPy's choice.
    """
    if type(columns) is not Tracer:
        return [columns, *rows]
    traced = peek(columns)
    signs = np.sign(np.sum(columns * traced, axis=-2, keepdims=True))
    if _is_replayed(columns):
        # A run on other matrices takes value and gradient from one factorisation, and keeps its
        # signs. The trace's own results are returned too, when it cannot be run again.
        distance = np.sum(abs(columns * signs - traced), axis=-2, keepdims=True)
        signs = np.where(distance < np.sqrt(np.finfo(traced.dtype).eps), signs, 1)
        return [columns * signs, *[signs.mT * factor for factor in rows]]

    def pinned(factor: Array, signs: Array) -> Array:
        change = factor - wrap(bind("stop_gradient", (node_of(factor),)))
        return peek(factor) + signs * change

    return [pinned(columns, signs), *[pinned(factor, signs.mT) for factor in rows]]


def _eigenpairs(a: Any, UPLO: str) -> tuple[Array, Array]:
    triangle = LOWER if UPLO.upper() == "L" else UPPER
    values, vectors = _elements(bind("eigh", (operand(as_float(a)),), triangle), 2)
    return _guard_success(values, rank=1), vectors


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return _eigenpairs(a, UPLO)[0]


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> list[Array]:
    values, vectors = _eigenpairs(a, UPLO)
    return [values, *_as_traced(vectors)]


@implements(np.linalg.svdvals)
def _svdvals(x: Any) -> Array:
    return _guard_success(_elements(bind("svd", (operand(as_float(x)),)), 2)[1], rank=1)


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    a, full_matrices = as_float(a), static(full_matrices)
    if static(hermitian):
        raise NoRule("hermitian=True")
    if not static(compute_uv):
        return _svdvals(a)
    if full_matrices and a.shape[-2] != a.shape[-1]:
        raise NoRule("full_matrices=True, of a matrix that is not square,")
    known = tuple(np.linalg.svd(peek(a), full_matrices))
    u, s, vh = _elements(bind_known("svd", (operand(a),), known), 3)
    u, vh = _as_traced(u, vh)
    return u, _guard_success(s, rank=1), vh


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    a = as_float(a)
    rows, columns = a.shape[-2:]
    if mode not in ("reduced", "r") and not (mode == "complete" and rows <= columns):
        raise NoRule(f"mode={mode!r}")
    q, r = np.linalg.qr(peek(a))
    # The columns of a wide matrix beyond its first square have no part in `q`.
    node = bind_known("qr", (operand(a[..., :rows]),), (q, r[..., :rows]))
    q, r = _as_traced(*_elements(node, 2))
    if columns > rows:
        r = np.concatenate([r, q.mT @ a[..., rows:]], axis=-1)
    return r if mode == "r" else (q, r)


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
    q, r = _elements(bind("qr", (operand(a if is_tall else a.mT),)), 2)
    if is_tall:
        return solve_matrices(r, q.mT if b is None else q.mT @ b, UPPER)
    return solve_matrices(r, q.mT, UPPER).mT if b is None else q @ solve_matrices(r.mT, b, LOWER)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = 1e-15) -> Array:
    a, cutoff = as_float(a), static(rtol if rcond is None else rcond)
    if static(hermitian):
        raise NoRule("hermitian=True")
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
    residuals = np.sum((columns - a @ x) ** 2, axis=0) if a.shape[0] > a.shape[1] else None
    return x[:, 0] if b.ndim == 1 else x, residuals, None, values


# Products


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


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Array:
    factors = [as_array(x) for x in arrays]
    if len(factors) == 2:
        return np.dot(*factors)
    first, last = factors[0], factors[-1]
    factors = [np.atleast_2d(first), *map(np.atleast_2d, factors[1:-1]), last]
    factors[-1] = last[:, None] if last.ndim == 1 else last
    sizes = [factors[0].shape[0], *[x.shape[1] for x in factors]]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications for `factors[start:stop]`, and where to split them."""
        outer = sizes[start] * sizes[stop]
        splits = range(start + 1, stop)
        costs = [
            (cheapest(start, k)[0] + cheapest(k, stop)[0] + outer * sizes[k], k) for k in splits
        ]
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Array:
        split = cheapest(start, stop)[1]
        return factors[start] if split == start else product(start, split) @ product(split, stop)

    return reshaped(product(0, len(factors)), first.shape[:-1] + last.shape[1:])


# The names of the array API


@implements(np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Array:
    a, b = (np.moveaxis(as_array(x), axis, -1) for x in (x1, x2))
    return (a[..., None, :] @ b[..., None])[..., 0, 0]


@implements(np.linalg.cross)
def _cross(x1: Any, x2: Any, *, axis: Any = -1) -> Array:
    return np.cross(as_array(x1), as_array(x2), axis=axis)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Array:
    x, axis = as_float(x), static(axis)
    if x.size == 0:
        return None
    axes = range(x.ndim) if axis is None else [int(i) % x.ndim for i in np.atleast_1d(axis)]
    rest = [size for i, size in enumerate(x.shape) if i not in axes]
    count = math.prod(x.shape[i] for i in axes)
    vectors = reshaped(np.moveaxis(x, axes, range(len(axes))), (count, *rest))
    norms = as_array(np.linalg.norm(vectors, ord, axis=0))
    return np.expand_dims(norms, tuple(axes)) if keepdims else norms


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


@implements(np.linalg.trace)
def _trace(x: Any, *, offset: Any = 0, dtype: Any = None) -> Array:
    return np.sum(np.diagonal(as_array(x), offset, -2, -1), -1, dtype)


implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(as_array(x), offset, -2, -1))
implements(np.linalg.matmul)(lambda x1, x2: as_array(x1) @ as_array(x2))
implements(np.linalg.matrix_transpose)(lambda x: as_array(x).mT)
implements(np.linalg.outer)(lambda x1, x2: np.outer(as_array(x1), as_array(x2)))
implements(np.linalg.tensordot)(
    lambda x1, x2, *, axes=2: np.tensordot(as_array(x1), as_array(x2), axes)
)
