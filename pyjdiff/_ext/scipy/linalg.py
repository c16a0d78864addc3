"""`scipy.linalg`: spectra, least squares and special matrices, and by import the rest."""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from pyjdiff._ext.scipy import banded, matrix_exponential, matrix_functions  # noqa: F401
from pyjdiff._ext.scipy.arrays import LONGEST, as_double, constant, rearranged
from pyjdiff._ext.scipy.linear_systems import checked, for_each_matrix, hermitian
from pyjdiff._ext.scipy.matrix_roots import computed_by
from pyjdiff._ir.primitives import LOWER, UPPER
from pyjdiff._numpy import results
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.eigenvalues import eigenpairs
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, NoRule, implements, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.linalg import adjoint, is_replayed, solve_matrices
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.shapes import static
from pyjdiff._trace.tracer import Tracer, peek

implements_rounding(linalg.det, complex=True)(
    lambda a, *, check_finite=True: np.linalg.det(as_double(checked(a, check_finite)))
)
implements_rounding(linalg.block_diag, complex=True)(
    lambda *arrs: rearranged(linalg.block_diag, *arrs)
)
implements_rounding(linalg.circulant, complex=True)(lambda c: rearranged(linalg.circulant, c))


def _define_by_edges(f: Any) -> None:
    implements_rounding(f)(lambda c, r=None: rearranged(f, c) if r is None else rearranged(f, c, r))


_define_by_edges(linalg.toeplitz)
_define_by_edges(linalg.hankel)


@implements_rounding(linalg.norm, complex=True)
def _norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True
) -> Array:
    # In double precision, since the result may be one of Python's floats.
    a, ord = as_double(checked(a, check_finite)), constant(ord, "ord")
    if a.ndim == 1 and a.size and ord in (None, 2) and axis is None and not keepdims:
        largest = stopped(np.max(abs(a)))  # here SciPy's squares do not overflow
        scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
        return scale * np.linalg.norm(a / scale)
    return np.linalg.norm(a, ord, static(axis), static(keepdims))


# Factors that are unique only up to signs


def _signs(factor: Array, scipys: Any, axis: int) -> Any:
    """What turns each vector of NumPy's `factor`, along `axis`, into SciPy's."""
    agreement = np.sum(peek(factor).conj() * scipys, axis, keepdims=True).real
    return np.where(agreement < 0, -1, 1).astype(scipys.dtype)


def _as_scipys(factor: Array, scipys: Any) -> Array:
    """SciPy's factor with the derivatives of ours: a repeated value has many bases."""
    if type(factor) is not Tracer or is_replayed(factor):
        return factor
    return scipys + (factor - stopped(factor))


@implements_rounding(linalg.eigh, complex=True)
def _eigh(
    a: Any,
    b: Any = None,
    *,
    lower: Any = True,
    eigvals_only: Any = False,
    type: Any = 1,
    check_finite: Any = True,
    subset_by_index: Any = None,
    driver: Any = None,
) -> Any:
    lower, kind, subset = static((lower, type, subset_by_index))
    reduced = hermitian(checked(a, check_finite), lower)
    if b is not None:
        root = np.linalg.cholesky(hermitian(checked(b, check_finite), lower))
        if kind == 1:
            reduced = solve_matrices(root, adjoint(solve_matrices(root, reduced, LOWER)), LOWER)
        else:
            reduced = adjoint(root) @ reduced @ root
    chosen = slice(None) if subset is None else slice(int(subset[0]), int(subset[1]) + 1)
    if eigvals_only:
        return np.linalg.eigvalsh(reduced)[..., chosen]
    # From one triangle, all of LAPACK's drivers give the same phases up to a sign.
    pairs = np.linalg.eigh(reduced, "L" if lower else "U")
    values, vectors = (part[..., chosen] for part in pairs)
    if b is not None:
        vectors = root @ vectors if kind == 3 else solve_matrices(adjoint(root), vectors, UPPER)
    options = {"lower": lower, "type": kind, "subset_by_index": subset, "driver": driver}
    scipys = linalg.eigh(*peek_all((a, b)), check_finite=False, **options)[1]
    return values, _as_scipys(vectors * _signs(vectors, scipys, -2), scipys)


implements_rounding(linalg.eigvalsh, complex=True)(functools.partial(_eigh, eigvals_only=True))


@implements_rounding(linalg.eigh_tridiagonal)
def _eigh_tridiagonal(
    d: Any,
    e: Any,
    eigvals_only: Any = False,
    select: Any = "a",
    select_range: Any = None,
    check_finite: Any = True,
    *,
    lapack_driver: Any = "auto",
) -> Any:
    d, e = checked(d, check_finite), checked(e, check_finite)
    select, subset = static((select, select_range))
    if d.ndim != 1 or e.ndim != 1:
        raise NoRule("a stack")
    if select not in ("a", "all", 0, "i", "index", 2):
        raise NoRule(f"select={select!r}")
    chosen = slice(None) if select in ("a", "all", 0) else slice(subset[0], subset[1] + 1)
    if len(d) > LONGEST:
        from pyjdiff._ext.scipy.eigenmodes import of_tridiagonal  # SciPy's is slow to import

        if chosen == slice(None):
            raise NoRule(f"more than {LONGEST} rows and no select_range")
        pairs = of_tridiagonal(d, e, chosen, lapack_driver)
        return pairs[0] if static(eigvals_only) else pairs
    dense = np.diag(d) + np.diag(e, -1)
    if static(eigvals_only):
        return np.linalg.eigvalsh(dense)[chosen]
    values, vectors = (part[..., chosen] for part in np.linalg.eigh(dense))
    options = {"select": select, "select_range": subset, "lapack_driver": lapack_driver}
    scipys = computed_by(_tridiagonal_vectors, {"d": d, "e": e}, **_hashable(options))
    return values, _along(vectors, scipys)


def _tridiagonal_vectors(**arguments: Any) -> Any:
    return linalg.eigh_tridiagonal(**arguments)[1]


def _hashable(options: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if np.ndim(x) else x for name, x in options.items()}


def _along(vectors: Array, scipys: Array) -> Array:
    """Real `vectors` with the signs of SciPy's, whose algorithm is not that of NumPy."""
    return vectors * np.where(np.sum(stopped(vectors) * scipys, -2, keepdims=True) < 0, -1, 1)


@implements_rounding(linalg.eigvalsh_tridiagonal)
def _eigvalsh_tridiagonal(
    d: Any,
    e: Any,
    select: Any = "a",
    select_range: Any = None,
    check_finite: Any = True,
    *,
    lapack_driver: Any = "auto",
) -> Array:
    return _eigh_tridiagonal(d, e, True, select, select_range, check_finite)


# General matrices


def _matching(a: Any, b: Any, values: Any) -> Any:
    """The order that makes `values` SciPy's eigenvalues of the pair."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

    distances = abs(linalg.eigvals(a, b)[:, None] - values)
    return linear_sum_assignment(distances)[1].astype(np.int64)


def _vectors_of_pair(a: Any, b: Any) -> Any:
    return linalg.eig(a, b)[1]


# A refusal to call them, as on a GPU, gives this name.
_matching.__qualname__ = _vectors_of_pair.__qualname__ = "scipy.linalg.eig of a pair"


def _eig_of_pair(a: Array, b: Array, has_vectors: bool) -> list[Array]:
    if a.ndim != 2 or b.ndim != 2:
        raise NoRule("stacks of pairs")
    sizes = np.linalg.svdvals(stopped(b))
    require(sizes[-1] > np.finfo(b.dtype).eps ** 0.75 * sizes[0], "a singular matrix b")
    reduced = solve_matrices(as_double(b), as_double(a))
    values, *vectors = np.linalg.eig(reduced) if has_vectors else [np.linalg.eigvals(reduced)]
    order = computed_by(_matching, {"a": a, "b": b, "values": values})
    if has_vectors:
        scipys = computed_by(_vectors_of_pair, {"a": a, "b": b})
        if scipys.dtype.kind == "c":
            raise NoRule("complex vectors of a pair, whose phases are arbitrary,")
        vectors = [_along(getitem(vectors[0].real, (slice(None), order)), scipys)]
    return [getitem(values, order), *vectors]


@implements(linalg.eig, direct=True, complex=True)
def _eig(
    a: Any, b: Any = None, left: Any = False, right: Any = True, *, check_finite: Any = True
) -> Any:
    left, right, check_finite = map(bool, static((left, right, check_finite)))
    expected = run_plain(linalg.eig, *peek_all((a, b)), left, right, check_finite=check_finite)
    if left:
        raise NoRule("left=True")
    wanted, a = expected if right else (expected,), np.atleast_2d(checked(a, check_finite))
    if b is None:
        a = a.astype(wanted[0].dtype if a.dtype.kind == "c" else wanted[0].real.dtype)
        parts = eigenpairs(a, *wanted)
    else:
        parts = _eig_of_pair(a, checked(b, check_finite), right)
    # In a batch the vectors stay complex, even if this member's are real.
    values, *vectors = (
        x.astype(np.promote_types(y.dtype, np.complex64) if x.dtype.kind == "c" else y.dtype)
        for x, y in zip(parts, wanted)
    )
    values = results.checked(linalg.eig, values, wanted[0])
    return (values, *vectors) if right else values


@implements(linalg.eigvals, direct=True, complex=True)
def _eigvals(a: Any, b: Any = None, *, check_finite: Any = True) -> Array:
    return _eig(a, b, right=False, check_finite=check_finite)


@implements_rounding(linalg.svdvals, complex=True)
def _svdvals(a: Any, *, check_finite: Any = True) -> Array:
    return np.linalg.svdvals(checked(a, check_finite))


@implements_rounding(linalg.svd)
def _svd(
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    *,
    check_finite: Any = True,
    lapack_driver: Any = "gesdd",
) -> Any:
    if not compute_uv:
        return _svdvals(a, check_finite=check_finite)
    a = checked(a, check_finite)
    u, s, vh = np.linalg.svd(a, full_matrices := static(full_matrices))
    options = {"check_finite": False, "lapack_driver": lapack_driver}
    left, _, right = linalg.svd(peek(a), full_matrices, **options)
    signs, count = _signs(u, left, -2), s.shape[-1]
    # The rows that complete a wide matrix's have no column to share a sign with.
    row_signs = np.concatenate(
        [signs.mT[..., :count, :], _signs(vh, right, -1)[..., count:, :]], -2
    )
    return _as_scipys(u * signs, left), s, _as_scipys(row_signs * vh, right)


@implements_rounding(linalg.qr)
def _qr(a: Any, *, mode: Any = "full", pivoting: Any = False, check_finite: Any = True) -> Any:
    a = checked(a, check_finite)
    spare_rows = max(a.shape[-2] - a.shape[-1], 0)
    if pivoting:
        raise NoRule("pivoting=True")
    if mode not in ("economic", "r") and (mode == "raw" or spare_rows):
        raise NoRule(f"mode={mode!r}, of a matrix of this shape,")
    q, r = np.linalg.qr(a)
    left, right = linalg.qr(peek(a), mode="economic", check_finite=False)
    signs = _signs(q, left, -2)
    q, r = _as_scipys(q * signs, left), _as_scipys(signs.mT * r, right)
    if mode != "r":
        return q, r
    r = np.pad(r, [*[(0, 0)] * (a.ndim - 2), (0, spare_rows), (0, 0)])
    return (r,) if a.ndim == 2 else r


# Least squares


def _require_full_rank(a: Array, absolute: Any, relative: Any) -> None:
    if not a.size:
        raise NoRule("an empty matrix")
    values = np.linalg.svdvals(a)
    cutoff = absolute + relative * values[..., 0]
    require(values[..., -1] > cutoff, "a matrix of less than full rank")


@implements_rounding(linalg.pinv)
def _pinv(
    a: Any,
    *,
    atol: Any = None,
    rtol: Any = None,
    return_rank: Any = False,
    check_finite: Any = True,
) -> Any:
    a, atol, rtol = checked(a, check_finite), constant(atol, "atol"), constant(rtol, "rtol")
    usual = max(a.shape[-2:]) * np.finfo(a.dtype).eps
    _require_full_rank(a, atol or 0, usual if rtol is None else rtol)
    inverse = np.linalg.pinv(a, 0)
    return (inverse, None) if return_rank else inverse


@implements_rounding(linalg.pinvh, complex=True)
def _pinvh(
    a: Any,
    atol: Any = None,
    rtol: Any = None,
    lower: Any = True,
    return_rank: Any = False,
    check_finite: Any = True,
) -> Any:
    a = hermitian(checked(a, check_finite), static(lower))
    return _pinv(a, atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


@implements_rounding(linalg.lstsq)
def _lstsq(
    a: Any, b: Any, cond: Any = None, *, check_finite: Any = True, lapack_driver: Any = None
) -> tuple[Array, ...]:
    a, b, cond = checked(a, check_finite), checked(b, check_finite), constant(cond, "cond")
    rounding = np.finfo(np.result_type(a.dtype, b.dtype)).eps
    _require_full_rank(a, 0, rounding if cond is None or not 0 < cond < 1 else cond)

    def solve(a: Array, b: Array) -> tuple[Array, ...]:
        x, residuals, _, values = np.linalg.lstsq(a, b, np.finfo(np.float64).tiny)
        return x, residuals.reshape(b.shape[1:]) if residuals.size else residuals, values

    x, residuals, values = for_each_matrix(solve, (a, 2), (b, min(b.ndim, 2)))
    return (x, None, None, None) if lapack_driver == "gelsy" else (x, residuals, None, values)
