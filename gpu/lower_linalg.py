"""Factorisations through cuSOLVER. As in NumPy, they are computed in double precision.

A matrix that cannot be factorised gives NaN, and the host is not asked. The signs of eigenvectors
and singular vectors are cuSOLVER's; complex ones are turned so that the same entry is real as in
LAPACK, which the rules for their gradients rely on.
"""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import numpy as np

from pyjdiff._ir.primitives import GENERAL, LOWER, OF_QR
from pyjdiff._ir.program import ArrayType, Type, leaf_types, nest

from .lower_arrays import argsort
from .lowering import Lowering, Value, lowers
from .views import BOOL, View, constant, iota, real_dtype, widened

_MATRIX = (-2, -1)
_REAL, _COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)


def _solver(
    low: Lowering, function: Callable[..., Any], operands: list[View], *types: ArrayType
) -> list[View]:
    def quietly(*arrays: Any) -> Any:
        with cupyx.errstate(linalg="ignore"):  # whatever the user has set
            result = function(*arrays)
        return result if len(types) > 1 else [result]

    return low.call(quietly, operands, *types)


def _each(a: View, *shape: int, dtype: Any = None) -> ArrayType:
    return ArrayType(a.dtype if dtype is None else dtype, (*a.shape[:-2], *shape))


def _in_double(*ops: str) -> Callable[[Callable[..., list[View]]], Callable[..., list[View]]]:
    def register(factorise: Callable[..., list[View]]) -> Callable[..., list[View]]:
        def rule(low: Lowering, type_: Type, *given: Any) -> Value:
            wide = [low.cast(x, widened(x.dtype)) if isinstance(x, View) else x for x in given]
            results = zip(factorise(low, *wide), leaf_types(type_))
            return nest(type_, iter([low.cast(x, t.dtype) for x, t in results]))

        lowers(*ops)(rule)
        return factorise

    return register


def _conjugate(low: Lowering, z: View) -> View:
    return low.apply("conjugate", z) if z.dtype.kind == "c" else z


def _rows_and_columns(a: View) -> tuple[View, View]:
    return iota(a.shape[-2]).expanded(-1), iota(a.shape[-1])


def _triangle(low: Lowering, a: View, triangle: int, outside: View | None = None) -> View:
    code = f"{{0}} {'>=' if triangle == LOWER else '<='} {{1}} ? {{2}} : {{3}}"
    return low.compute(code, a.dtype, *_rows_and_columns(a), a, outside or constant(0, a.dtype))


def _diagonal(a: View) -> View:
    return View(a.buffer, a.shape[:-1], (*a.strides[:-2], sum(a.strides[-2:])), a.offset)


def _is_finite(low: Lowering, a: View) -> View:
    return low.reduce_code("Minimum", _MATRIX, "is_finite({0})", BOOL, a)


def _only_if(low: Lowering, holds: View, x: View, otherwise: float = np.nan) -> View:
    """`holds` has a boolean for each matrix."""
    holds = holds.expanded(-1, len(x.shape) - len(holds.shape))
    return low.apply("where", holds, x, constant(otherwise, x.dtype))


def _of_finite(low: Lowering, a: View, factorise: Callable[[View], list[View]]) -> list[View]:
    """An iteration might not end on NaN, so it is given zeros instead."""
    finite = _is_finite(low, a)
    return [_only_if(low, finite, x) for x in factorise(_only_if(low, finite, a, 0))]


def _turned(low: Lowering, x: View, anchors: View, back: bool = False) -> View:
    """`x` times the unit numbers that make `anchors` real, or divided by them."""
    if x.dtype.kind != "c":
        return x
    unit = "phase({1})" if back else "op_conjugate(phase({1}))"
    return low.compute(f"op_multiply({{0}}, {unit})", x.dtype, x, anchors)


@_in_double("solve")
def _solve(low: Lowering, a: View, b: View, structure: int) -> list[View]:
    if structure != GENERAL:
        a = _triangle(low, a, structure)
    if structure == LOWER:  # as an upper triangle it needs no pivoting, and loses no accuracy
        a, b = a.flipped(-1).flipped(-2), b.flipped(-2)
    (x,) = _solver(low, cupy.linalg.solve, [a, b], ArrayType(b.dtype, b.shape))
    # A zero pivot spoils only some rows, and perhaps with infinities. Guards look at one entry.
    of_b, of_x = (low.reduce_code("Minimum", [-2], "is_finite({0})", BOOL, y) for y in (b, x))
    operands = _is_finite(low, a).expanded(-1), of_b, of_x
    x = _only_if(low, low.reduce_code("Minimum", [-1], "!{0} || !{1} || {2}", BOOL, *operands), x)
    return [x.flipped(-2) if structure == LOWER else x]


@_in_double("chain_solve")
def _chain_solve(low: Lowering, a: View, b: View, structure: int) -> list[View]:
    used = low.reduce_code("Maximum", [-2], "!is_zero({0})", BOOL, b).expanded(-2)
    return [low.apply("where", used, _solve(low, a, b, structure)[0], constant(0, b.dtype))]


@_in_double("cholesky")
def _cholesky(low: Lowering, a: View) -> list[View]:
    """Where cuSOLVER gives up, the factor's rows no longer have the lengths that `a` asks for."""
    (factor,) = _solver(low, cupy.linalg.cholesky, [a], ArrayType(a.dtype, a.shape))
    square = "op_real(op_multiply({0}, op_conjugate({0})))"
    lengths = low.reduce_code("Sum", [-1], square, _REAL, factor)
    code = "op_real({0}) > 0 && !(fabs({1} - op_real({2})) > 1e-9 * {1})"
    fine = low.reduce_code("Minimum", [-1], code, BOOL, _diagonal(factor), lengths, _diagonal(a))
    return [_only_if(low, fine, factor)]


@_in_double("slogdet")
def _slogdet(low: Lowering, a: View) -> list[View]:
    if not a.size:
        return [constant(1, a.dtype, a.shape[:-2]), constant(0, _REAL, a.shape[:-2])]
    return _solver(low, cupy.linalg.slogdet, [a], _each(a), _each(a, dtype=_REAL))


@_in_double("det")
def _det(low: Lowering, a: View) -> list[View]:
    sign, logarithm = _slogdet(low, a)
    return [low.apply("multiply", sign, low.cast(low.apply("exp", logarithm), a.dtype))]


def _mend_singular(a: Any, cofactors: Any, is_singular: Any) -> Any:
    """The cofactors of a product are those of its factors, which for an SVD need no division."""
    if (found := np.flatnonzero(is_singular.get())).size:
        chosen, n = cupy.asarray(found), a.shape[-1]
        u, s, vh = cupy.linalg.svd(a[chosen])
        others = cupy.exp(cupy.where(cupy.eye(n, dtype=bool), 0, cupy.log(s)[:, None]).sum(axis=2))
        parity = cupy.linalg.slogdet(u)[0] * cupy.linalg.slogdet(vh)[0]
        cofactors[chosen] = (u.conj() * (parity[:, None] * others)[:, None]) @ vh.conj()
    return cofactors


@_in_double("cofactors")
def _cofactors(low: Lowering, a: View) -> list[View]:
    """The determinant times the inverse. The host asks where that fails, and mends those alone."""
    shape, n = a.shape, a.shape[-1]
    a = low.reshape(a, (a.size // n**2, n, n))
    det, finite = _det(low, a)[0], _is_finite(low, a)
    operands = *_rows_and_columns(a), det.expanded(-1, 2), constant(0, a.dtype)
    scaled = low.compute("{0} == {1} ? {2} : {3}", a.dtype, *operands)
    (by_inverse,) = _solve(low, a.transposed(), scaled, GENERAL)
    code = "{0} && !({1} && op_absolute({2}) >= 2.3e-308)"
    is_singular = low.compute(code, BOOL, finite, _is_finite(low, by_inverse), det)
    given = [a, _only_if(low, finite, by_inverse), is_singular]
    return [low.reshape(_solver(low, _mend_singular, given, _each(a, n, n))[0], shape)]


@_in_double("eigh")
def _eigh(low: Lowering, a: View, triangle: int) -> list[View]:
    n = a.shape[-1]

    def factorise(a: View) -> list[View]:
        w, v = _solver(low, cupy.linalg.eigh, [a], _each(a, n, dtype=_REAL), _each(a, n, n))
        return [w, _turned(low, v, v.narrowed(-2, 0 if triangle == LOWER else n - 1, 1))]

    mirrored = _triangle(low, a, triangle, _conjugate(low, a.transposed()))
    return _of_finite(low, mirrored, factorise)


@_in_double("eig")
def _eig(low: Lowering, a: View) -> list[View]:
    n = a.shape[-1]

    def factorise(a: View) -> list[View]:
        types = _each(a, n, dtype=_COMPLEX), _each(a, n, n, dtype=_COMPLEX)
        w, v = _solver(low, cupy.linalg.eig, [a], *types)
        sizes = low.apply("absolute", v, dtype=_REAL)
        largest = argsort(low, sizes.transposed()).narrowed(-1, n - 1, 1).transposed()
        rows, zero = iota(n).expanded(-1), constant(0, _COMPLEX)
        code = "{0} == {1} ? {2} : {3}"
        anchors = low.reduce_code("Sum", [-2], code, _COMPLEX, rows, largest, v, zero)
        norms = low.apply("sqrt", low.reduce_code("Sum", [-2], "{0} * {0}", _REAL, sizes))
        unit = low.apply("divide", v, low.cast(norms, _COMPLEX).expanded(-2))
        return [w, _turned(low, unit, anchors.expanded(-2))]

    return _of_finite(low, a, factorise)


@_in_double("svd")
def _svd(low: Lowering, a: View, is_full: bool = False) -> list[View]:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])

    def factorise(a: View) -> list[View]:
        u, vh = _each(a, m, m if is_full else k), _each(a, n if is_full else k, n)
        svd = functools.partial(cupy.linalg.svd, full_matrices=is_full)
        left, s, right = _solver(low, svd, [a], u, _each(a, k, dtype=real_dtype(a.dtype)), vh)
        if is_full:
            return [left, s, right]
        anchors = left.narrowed(-2, 0, 1) if n > m else right.narrowed(-1, 0, 1).transposed()
        return [
            _turned(low, left, anchors, back=n <= m),
            s,
            _turned(low, right, anchors.transposed(), back=n > m),
        ]

    return _of_finite(low, a, factorise)


@_in_double("qr")
def _qr(low: Lowering, a: View) -> list[View]:
    m, n = a.shape[-2:]
    return _solver(low, cupy.linalg.qr, [a], _each(a, m, n), _each(a, n, n))


@_in_double("complement")
def _complement(low: Lowering, a: View, factorisation: int) -> list[View]:
    m, n = a.shape[-2:]
    if factorisation == OF_QR:
        qr = functools.partial(cupy.linalg.qr, mode="complete")
        basis = _solver(low, qr, [a], _each(a, m, m), _each(a, m, n))[0]
    else:
        u, _, vh = _svd(low, a, is_full=True)
        basis = u if m > n else _conjugate(low, vh.transposed())
    return [basis.narrowed(-1, min(m, n), abs(m - n))]
