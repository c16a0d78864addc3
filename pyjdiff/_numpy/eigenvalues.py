"""Eigenvalues of general matrices, and the roots of polynomials."""

from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import holds, require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.elementwise import as_float, is_complex, stopped
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, implements
from pyjdiff._numpy.linalg import is_replayed, with_numpys_signs
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.results import checked
from pyjdiff._numpy.shapes import concatenate
from pyjdiff._trace.session import results_of
from pyjdiff._trace.tape import Value, bind, bind_known, reshape
from pyjdiff._trace.tracer import Tracer, node_of, peek, wrap
from pyjdiff._trace.views import Gather

_MAY_BE_REAL = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


def _traced_order(values: Array) -> Gather:
    """What puts each row of `values` in the order that it has now, which is NumPy's.

    The gradient factorises again, and may find them in another. The indices stay nodes, since a
    tracer of integers would be made a constant.
    """
    traced, values = peek(values), stopped(values)  # so that a distance of zero is no tie
    rows, positions = np.indices(traced.shape, np.int64)
    close = np.sqrt(np.finfo(traced.dtype).eps) * np.max(abs(traced), -1, keepdims=True)
    # The members of a cluster measure from one centre, so that each gets a value of its own.
    leaders = np.argmax(abs(traced[:, :, None] - traced[:, None]) <= close[..., None], -1)
    distances = operand(abs(values[:, None] - traced[rows, leaders, None]))
    nearest: Value = bind("argsort", (distances,))
    ranks = np.argmax(nearest.value == positions[..., None], -1)
    order = Gather((rows, positions, ranks)).read(nearest)
    if is_replayed(values):  # other matrices keep the order in which they come
        is_same = np.all(abs(values[rows, wrap(order)] - traced) <= close, -1, keepdims=True)
        order = operand(np.where(is_same, wrap(order), positions))
    return Gather((rows, order))


def eigenpairs(a: Array, values: Any, vectors: Any = None) -> list[Array]:
    """NumPy's `values` of `a`, and its `vectors` if they are given, as traced arrays."""
    dtype, size = np.promote_types(a.dtype, np.complex64), a.shape[-1]
    if type(a) is not Tracer or not a.size:
        return [values] if vectors is None else [values, vectors]
    known = (
        values.astype(dtype),
        np.zeros(a.shape, dtype) if vectors is None else vectors.astype(dtype),
    )
    w, v = results_of(bind_known("eig", (operand(a),), known))
    guard_finite(w[..., -1])  # NumPy raises for NaN and infinity
    order = _traced_order(w.reshape(-1, size))
    results = [wrap(reshape(order.read(operand(w.reshape(-1, size))), w.shape))]
    if vectors is not None:
        columns = reshape(order.read(operand(v.mT.reshape(-1, size, size))), v.shape)
        results += with_numpys_signs(wrap(columns).mT)
    # The members of a batch could disagree, so there the results stay complex.
    if _MAY_BE_REAL and not is_complex(a) and not node_of(a).is_mapped:
        is_real = holds(w.imag == 0)
        results = [part.real if is_real else part for part in results]
    return [part.copy() for part in results]


def _checked(f: Any, result: Array, expected: Any) -> Array:
    """`checked`, but in a batch a result stays complex even if this member's is real."""
    if type(result) is Tracer and node_of(result).is_mapped:
        expected = expected.astype(np.result_type(expected, result.dtype))
    return checked(f, result, expected)


@implements(np.linalg.eigvals, direct=True, complex=True)
def _eigvals(a: Any) -> Array:
    values = run_plain(np.linalg.eigvals, peek_all(a))
    return _checked(np.linalg.eigvals, eigenpairs(as_float(a), values)[0], values)


@implements(np.linalg.eig, direct=True, complex=True)
def _eig(a: Any) -> Any:
    expected = run_plain(np.linalg.eig, peek_all(a))
    pairs = zip(eigenpairs(as_float(a), *expected), expected)
    return type(expected)(*[_checked(np.linalg.eig, *pair) for pair in pairs])


def _companion_roots(p: Array) -> Array:
    shift = np.eye(len(p) - 1, k=-1, dtype=p.dtype)[1:]
    return np.linalg.eigvals(concatenate([-p[None, 1:] / p[0], shift])[: len(p) - 1])


@implements(np.roots, direct=True, complex=True)
def _roots(p: Any) -> Array:
    expected = run_plain(np.roots, peek_all(p))
    p = np.trim_zeros(np.atleast_1d(as_float(p)), "f")
    if len(p) < 2:
        return expected
    length = len(np.trim_zeros(peek(p), "b"))
    require((p[length - 1] != 0) & np.all(p[length:] == 0), "these coefficients")
    roots = _companion_roots(p)
    if length == len(p):
        return _checked(np.roots, roots, expected)
    # NumPy puts the roots at zero last. They move with the coefficients like any others.
    wanted = concatenate([_companion_roots(p[:length]), np.zeros(len(p) - length)])
    roots = np.take(roots, np.argmin(abs(wanted[:, None] - roots), 1))
    return _checked(np.roots, roots.astype(np.result_type(roots.dtype, expected)), expected)


@implements(np.poly, complex=True, rounds=True)
def _poly(seq_of_zeros: Any) -> Array:
    given = np.atleast_1d(as_float(seq_of_zeros))
    if not given.size:
        return None
    roots = np.linalg.eigvals(given) if given.ndim == 2 else given
    if is_complex(given):  # the result is real if the roots come in conjugate pairs
        holds(np.sort(roots) == np.sort(np.conjugate(roots)))
    coefficients = np.ones(1, roots.dtype)
    for root in roots:
        coefficients = np.pad(coefficients, (0, 1)) - np.pad(root * coefficients, (1, 0))
    return coefficients
