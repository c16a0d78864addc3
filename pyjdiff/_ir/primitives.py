"""The value of each primitive, in NumPy: `PRIMITIVES[op](*operands, *params)`.

Each is declared in Julia, with its type and derivatives. `interpreter.py` runs those that hold
programs, `nests/evaluation.py` those that hold code, and an extension adds the values that need its
library.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, GuardFailed
from pyjdiff._ir import convolution, ctc
from pyjdiff._ir.chain_products import chain_divide, chain_matmul, chain_multiply
from pyjdiff._ir.declarations import RESULT_DTYPES
from pyjdiff._ir.program import Shape
from pyjdiff._ir.recurrence import recurrence, recurrence_pullback

Array = Any

#: The elementwise primitives of real numbers that are the ufunc of the same name.
UFUNCS: dict[str, np.ufunc] = {
    op: getattr(np, op)
    for op, dtypes in RESULT_DTYPES.items()
    if isinstance(getattr(np, op, None), np.ufunc) and any(dtype.kind != "c" for dtype in dtypes)
}


def _region(start: Shape, step: Shape, shape: Shape) -> tuple[Any, ...]:
    counts = iter(shape)
    key: list[Any] = []
    for first, stride in zip(start, step):
        if stride == 0:
            key.append(first)
        elif count := next(counts):
            stop = first + count * stride
            key.append(slice(first, stop if stop >= 0 else None, stride))
        else:
            key.append(slice(0, 0))
    return (*key, ...)


def _set_slice(x: Array, v: Array, start: Shape, step: Shape) -> Array:
    # NumPy does not protect an assignment between two vectors from their overlap.
    x[_region(start, step, v.shape)] = v.copy() if np.may_share_memory(x, v) else v
    return x


def _add_slice(x: Array, v: Array, start: Shape, step: Shape) -> Array:
    x[_region(start, step, v.shape)] += v
    return x


def _scatter(x: Array, indices: tuple[Array, ...], v: Array) -> Array:
    x[indices] = v
    return x


def _scatter_add(x: Array, indices: tuple[Array, ...], v: Array) -> Array:
    np.add.at(x, indices, v)
    return x


#: Primitives that update their first operand, in the form that overwrites it.
IN_PLACE: dict[str, Callable[..., Array]] = {
    "set_slice": _set_slice,
    "add_slice": _add_slice,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
}


def _on_a_copy(update: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *rest: update(np.array(x), *rest)


def _guard(x: Array, expected: Array) -> tuple[()]:
    if not np.array_equal(x, expected, equal_nan=True):
        raise GuardFailed("a value differs from the one that the program was traced for")
    return ()


def _true_positions(mask: Array, count: int) -> Array:
    positions = np.flatnonzero(mask)
    _guard(len(positions), count)
    return positions


def _split_axis(x: Array, axis: int, sizes: Shape) -> tuple[Array, ...]:
    return tuple(np.split(x, list(itertools.accumulate(sizes[:-1])), axis))


def _cast(x: Array, dtype: np.dtype[Any]) -> Array:
    """Whoever drops an imaginary part has warned of it already."""
    return (x.real if dtype.kind in "fiu" else x).astype(dtype)


def _complex(real: Array, imag: Array) -> Array:
    dtype = np.promote_types(real.dtype, np.complex64)
    z = np.empty(np.broadcast_shapes(real.shape, imag.shape), dtype)
    z.real, z.imag = real, imag
    return z


def _fft(z: Array, sign: int) -> Array:
    if not z.size:
        return z
    return np.fft.fft(z) if sign < 0 else np.fft.ifft(z, norm="forward")


#: Which entries of a matrix `solve` and `eigh` read.
LOWER, GENERAL, UPPER = -1, 0, 1


def _solve(a: Array, b: Array, structure: int) -> Array:
    if structure != GENERAL:
        a = np.tril(a) if structure == LOWER else np.triu(a)
    return np.linalg.solve(a, b)


def _chain_solve(a: Array, b: Array, structure: int) -> Array:
    return np.where(b.any(axis=-2, keepdims=True), _solve(a, b, structure), 0)


def _cofactors_of_one(a: Array) -> Array:
    """The determinant times the inverse; where that fails, products of singular values."""
    if not np.isfinite(a).all():
        return np.nan
    identity = np.eye(len(a))
    if abs(det := np.linalg.det(a)) >= np.finfo(float).tiny:
        with contextlib.suppress(np.linalg.LinAlgError):
            if np.isfinite(result := np.linalg.solve(a, det * identity).T).all():
                return result
    u, s, vh = np.linalg.svd(a)
    others = np.exp(np.where(identity, 0, np.log(s)).sum(axis=1))
    return np.linalg.det(u) * np.linalg.det(vh) * (u.conj() * others) @ vh.conj()


def _cofactors(a: Array) -> Array:
    result, wide = np.empty_like(a), a.astype(np.promote_types(a.dtype, np.float64))
    with np.errstate(all="ignore"):
        for index in np.ndindex(a.shape[:-2]):
            result[index] = _cofactors_of_one(wide[index])
    return result


def _eig(a: Array) -> tuple[Array, ...]:
    return tuple(part.astype(np.promote_types(a.dtype, np.complex64)) for part in np.linalg.eig(a))


#: The factorisations that `complement` can complete.
OF_QR, OF_SVD = 0, 1


def _complement(a: Array, factorisation: int) -> Array:
    rows, columns = a.shape[-2:]
    if factorisation == OF_QR:
        return np.linalg.qr(a, "complete").Q[..., columns:]
    u, _, vh = np.linalg.svd(a)
    return u[..., columns:] if rows > columns else vh.mT[..., rows:].conj()


def _check_defined(x: Array, fails: Array, reason: int) -> Array:
    if fails.any():
        raise DifferentiationError("the gradient does not exist at these values")
    return x


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    **{op: _on_a_copy(update) for op, update in IN_PLACE.items()},
    "literal": lambda dtype, value: dtype.type(value),
    "tuple": lambda *elements: elements,
    "getindex": lambda elements, index: elements[index],
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "known": lambda x, value: value,
    "barrier": lambda x, name: x,
    "guard": _guard,
    "cast": _cast,
    "complex": _complex,
    "real": np.real,
    "imag": np.imag,
    "conjugate": np.conjugate,
    "fft": _fft,
    "where": np.where,
    "chain_multiply": chain_multiply,
    "chain_divide": chain_divide,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "broadcast_to": np.broadcast_to,
    "slice": lambda x, start, step, shape: np.asarray(x)[_region(start, step, shape)],
    "concatenate": np.concatenate,
    "split_axis": _split_axis,
    "gather": lambda x, indices: x[indices],
    "iota": lambda count: np.arange(count, dtype=np.int64),
    "true_positions": _true_positions,
    "argsort": lambda x: np.argsort(x, kind="stable"),
    "reduce_sum": lambda x, axes: np.add.reduce(x, axes, x.dtype),
    "reduce_max": np.maximum.reduce,
    "reduce_min": np.minimum.reduce,
    "cumulative_sum": lambda x, axis: np.add.accumulate(x, axis, x.dtype),
    "matmul": np.matmul,
    "chain_matmul": chain_matmul,
    "convolve": convolution.convolve,
    "convolve_to_images": convolution.convolve_to_images,
    "convolve_to_kernels": convolution.convolve_to_kernels,
    "ctc": ctc.ctc,
    "ctc_gradient": ctc.ctc_gradient,
    "recurrence": recurrence,
    "recurrence_pullback": recurrence_pullback,
    # Where these raise LinAlgError, the executor gives NaN.
    "solve": _solve,
    "chain_solve": _chain_solve,
    "cholesky": np.linalg.cholesky,
    "det": np.linalg.det,
    "slogdet": lambda a: tuple(np.linalg.slogdet(a)),
    "cofactors": _cofactors,
    "eigh": lambda a, triangle: tuple(np.linalg.eigh(a, "L" if triangle == LOWER else "U")),
    "svd": lambda a: tuple(np.linalg.svd(a, full_matrices=False)),
    "qr": lambda a: tuple(np.linalg.qr(a)),
    "eig": _eig,
    "complement": _complement,
    "check_defined": _check_defined,
}
