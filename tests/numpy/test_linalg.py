"""`numpy.linalg`: values against NumPy, gradients against finite differences and mathematics."""

import contextlib
import re
import threading

import numpy as np
import pytest
from helpers import ROOT, assert_differentiates, assert_same, executables, finite_differences
from numpy import linalg as la

import pyjdiff as pjd
from pyjdiff._numpy.handlers import HANDLERS
from pyjdiff._trace.tracer import peek

# `a` is square, `p` is positive definite by either triangle, `t` is tall, and `v` is a vector.
STACKABLE = """
la.solve(a, t.mT); la.solve(a, v); la.solve(FIXED, t.mT); la.inv(a); la.det(a); la.slogdet(a)
la.cholesky(p); la.cholesky(p, upper=True); la.eigvalsh(a); la.eigvalsh(a, "U"); la.eigh(a)
la.eigh(a, UPLO="U").eigenvectors; la.svdvals(t); la.svd(t.mT, compute_uv=False); la.svd(a)
la.svd(t, full_matrices=False); la.svd(t.mT, False); la.svd(t, False).Vh; la.qr(t); la.qr(t.mT)
la.qr(a, "complete").Q; la.qr(t, "r"); la.pinv(t); la.pinv(t.mT, rtol=None); la.matrix_power(a, 0)
la.matrix_power(a, 1); la.matrix_power(a / 2, 5); la.matrix_power(p, -2); la.matmul(t, a)
la.trace(t, offset=-1); la.diagonal(t, offset=1); la.matrix_transpose(t); la.vecdot(t, v)
la.cross(t, v); la.vector_norm(t, axis=(-1, -2), keepdims=True, ord=3); la.matrix_norm(t)
la.matrix_norm(t, ord="nuc"); la.matrix_norm(t, ord=2, keepdims=True); la.matrix_norm(t, ord=-1)
la.matrix_norm(t, ord=np.inf); la.tensordot(t, v, axes=1); la.svd(t); la.svd(t.mT).Vh
la.qr(t, "complete"); la.svd(t[..., :2]).U[..., :2]; la.svd(a, hermitian=True); la.cond(t, -2)
la.pinv(a, hermitian=True); la.cond(a, "fro"); la.matrix_rank(t) * la.norm(t, 1, (-1, -2))
la.eig(a); la.eigvals(p + SPIN); la.eig(p + SPIN)
"""
SINGLE = """
la.lstsq(t, t[:, 0] ** 2); la.lstsq(t.mT, a); la.lstsq(a, v, rcond=-1); la.lstsq(FIXED, v)[0]
la.multi_dot([v, a, t.mT, t, v]); la.multi_dot([t, a, v]); la.multi_dot((t, a)); la.outer(v, v)
la.vector_norm(t); la.solve([[v[0], 1], [2, v[1] + 5]], [1, 2]); la.solve(a, np.stack([a.T, p]))
la.tensorsolve(a[:, None], v, axes=(0, 1)); la.tensorinv(p[None]); np.poly(a / 3); np.poly(v)
np.roots([1, v[0], 9 + v[1]]); np.roots([1, 5 + v[0], 2 + v[1], 0])
"""
FIXED = np.array([[3, 1, 0], [-1, 4, 1], [0, 2, 5]], np.float32)
SPIN = np.array([[0, 9, 0], [-9, 0, 0], [0, 0, 9]], np.float32)
SIZE = 9 + 9 + 12


def listed(text):
    return [expression.strip() for expression in re.split("[;\n]", text) if expression.strip()]


def function_of(expression):
    f = eval(f"lambda a, p, t, v: ({expression})")

    def of_vectors(x):
        def matrices(start, rows):
            return x[..., start : start + 3 * rows].reshape(*x.shape[:-1], rows, 3)

        shift = np.diag([2, -3, 5]).astype(x.dtype)
        v = np.sum(x[..., 20:23].reshape(-1, 3), axis=0)
        return f(matrices(0, 3) + shift, matrices(9, 3) + 2 * abs(shift), matrices(18, 4), v)

    return of_vectors


def loss_of(f):
    def loss(x):
        leaves = [np.ravel(leaf) for leaf in pjd.tree.leaves(f(x)) if leaf.dtype.kind in "fc"]
        parts = [leaf.real + 2 * leaf.imag if np.iscomplexobj(leaf) else leaf for leaf in leaves]
        waves = [np.sin(part / 3 + np.arange(part.size, dtype=part.dtype)) for part in parts]
        return sum(np.sum(wave) for wave in waves)

    return loss


def points(*batch):
    return np.random.default_rng(3).uniform(-1, 1, (2, *batch, SIZE))


@pytest.mark.parametrize(
    ("expression", "batch"),
    [(e, ()) for e in listed(STACKABLE + SINGLE)] + [(e, (2, 1)) for e in listed(STACKABLE)],
)
def test_value_and_two_derivatives(expression, batch):
    f, (x, other) = function_of(expression), points(*batch)
    compiled, loss = pjd.jit(f), loss_of(f)
    for point in (x, other):
        assert_same(compiled(point), f(point), rtol=1e-11)
    assert len(executables(compiled)) == 1
    gradient = assert_differentiates(loss, x, other)

    def slope(x):
        return np.sum(pjd.grad(loss)(x) * other)

    expected = finite_differences(lambda x: np.sum(gradient(x)[1] * other), x)
    for curvature in (pjd.grad(slope), pjd.jit(pjd.grad(slope))):
        np.testing.assert_allclose(curvature(x), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("expression", listed(STACKABLE + SINGLE))
def test_float32(expression, mode):
    f, x = function_of(expression), points()[0].astype(np.float32)
    assert_same(mode(f)(x), f(x), rtol=1e-4)
    expected = finite_differences(loss_of(f), x).astype(np.float32)
    assert_same(mode(pjd.grad(loss_of(f)))(x), expected, rtol=1e-3)


@pytest.mark.parametrize("expression", listed(STACKABLE))
def test_empty_stack(expression, mode):
    f, x = function_of(expression), np.zeros((0, SIZE))
    assert_same(mode(f)(x), f(x))
    assert_same(mode(pjd.grad(loss_of(f)))(x), x)


SQUARE = [la.inv, la.det, la.slogdet, la.cholesky, la.eigh, la.svd, la.qr, la.pinv]


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("f", SQUARE)
def test_smallest_matrices(f, size):
    x = np.full((2, size, size), 1.5)
    assert_same(pjd.jit(f)(x), f(x))
    assert_differentiates(loss_of(f), x)
    pjd.check_grads(loss_of(f), (x,), order=2)


@pytest.mark.parametrize("f", SQUARE)
def test_large_matrices_in_a_thread(f):
    """LAPACK changes to blocked and threaded algorithms, which need a deep stack."""
    noise, direction = np.random.default_rng(0).normal(size=(2, 150, 150))
    x, loss, found = np.diag(np.linspace(0.5, 1.5, 150)) + noise / 100, loss_of(f), []
    thread = threading.Thread(target=lambda: found.extend([pjd.jit(f)(x), pjd.grad(loss)(x)]))
    thread.start()
    thread.join()
    assert_same(found[0], f(x), rtol=1e-9)
    expected = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.sum(found[1] * direction), expected, rtol=1e-4)


def test_mixed_dtypes(mode):
    integers, narrow = FIXED.astype(int), np.ones(3, np.float32)
    assert_same(mode(la.solve)(integers, narrow), la.solve(integers, narrow))
    assert_same(mode(la.det)(integers), la.det(integers))
    assert_same(mode(lambda a: la.matrix_power(a, 3))(integers), integers @ integers @ integers)
    gradient = mode(pjd.grad(lambda b: la.solve(integers, b)[0]))(narrow)
    assert_same(gradient, la.inv(FIXED)[0])


def cofactors(a):
    return np.cross(np.roll(a, -1, axis=0), np.roll(a, -2, axis=0))


@pytest.mark.parametrize(
    "a",
    [
        [[1, 2, 3], [2, 4, 6], [0, 1, 1]],
        [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],
        np.outer([0.1, 0.7, 0.3], [1.1, 1.3, 1.7]),
        np.zeros((3, 3)),
        FIXED.astype(float) * 1e-120,
    ],
)
def test_det_of_singular_matrices(a, mode):
    a = np.array(a, float)
    gradient = mode(pjd.grad(la.det))(a)
    np.testing.assert_allclose(gradient, cofactors(a), rtol=0, atol=1e-13 * np.max(a) ** 2)


def from_spectrum(function):
    def entry(a):
        w, v = la.eigh((a + a.T) / 2)
        return ((v * function(w)) @ v.T)[0, 1]

    return entry


ROTATION = la.qr(np.random.default_rng(0).normal(size=(3, 3))).Q
RANK_TWO = np.arange(1, 10).reshape(3, 3) / 10


@pytest.mark.parametrize(
    ("f", "a", "message"),
    [
        (from_spectrum(np.exp), np.eye(2), "eigenvalues are repeated"),
        (from_spectrum(np.log), np.eye(2), "eigenvalues are repeated"),
        (from_spectrum(np.exp), ROTATION * [1, 1, 2] @ ROTATION.T, "eigenvalues are repeated"),
        (from_spectrum(np.log), np.diag([1.0, 1.0, 2.0]), "eigenvalues are repeated"),
        (lambda a: la.eigh(a)[1][0, 1] ** 2, np.diag([1.0, 1.0, 2.0]), "eigenvalues are repeated"),
        (lambda a: la.svd(a).Vh[:2].sum(), np.diag([1.0, 1.0, 2.0]), "values are repeated"),
        (lambda a: pjd.grad(lambda a: la.eigvalsh(a)[0])(a)[0, 0], np.eye(2), "are repeated"),
        (lambda a: la.svd(a).U[0, 1], 2 * ROTATION, "singular values are repeated"),
        (lambda a: la.svd(a).U[0, 2], RANK_TWO, "repeated or zero"),
        (lambda a: la.qr(a).Q[0, 2], RANK_TWO, "columns are dependent"),
        (lambda a: la.slogdet(a)[1], np.ones((2, 2)), "singular matrix"),
        (lambda a: pjd.grad(la.det)(a)[0, 0], RANK_TWO, "second derivative of det"),
        (lambda a: la.pinv(a)[0, 0], RANK_TWO, "less than full rank"),
        (lambda a: la.lstsq(a, a[0])[0][0], RANK_TWO, "less than full rank"),
        (lambda a: la.svd(a[:1]).Vh[2, 0], RANK_TWO, "arbitrary basis"),
        (lambda a: la.qr(a[:, :1], "complete").Q[0, 1], RANK_TWO, "arbitrary basis"),
        (lambda a: np.sum(la.eigvals(a) ** 2), np.tri(2), "defective"),
        (lambda a: abs(la.eigvals(a)[0]), ROTATION @ np.tri(3) @ ROTATION.T, "defective"),
        (lambda a: la.eig(a).eigenvectors[0, 1], np.eye(2), "eigenvalues are repeated"),
        (lambda a: la.eigh(a)[1][1, 1].imag, np.diag([1, 2 + 0j]), "phase"),
        (lambda a: la.cond(a, 1), np.ones((2, 2)), "singular matrix"),
    ],
)
def test_missing_gradients_are_refused(f, a, message, mode):
    with pytest.raises(pjd.DifferentiationError, match=f"(?s){message}.*test_linalg.py"):
        mode(pjd.grad(f))(a)


@pytest.mark.parametrize(
    ("f", "bad"), [(from_spectrum(np.exp), np.eye(3)), (lambda a: la.pinv(a)[0, 0], RANK_TWO)]
)
def test_a_compiled_gradient_refuses_too(f, bad):
    compiled = pjd.jit(pjd.grad(f))
    good = FIXED.astype(float)
    compiled(good)
    with pytest.raises(pjd.DifferentiationError):
        compiled(bad)
    np.testing.assert_allclose(compiled(good), finite_differences(f, good), 1e-6, 1e-7)


def test_repeated_values_that_do_have_gradients(mode):
    identity = np.eye(3)

    def gradient(f, a):
        return mode(pjd.grad(f))(a)

    assert_same(gradient(lambda a: np.sum(np.exp(la.eigh(a)[0])), identity), np.e * identity)
    assert_same(gradient(lambda a: la.eigvalsh(a)[-1], identity), identity / 3)
    assert_same(gradient(lambda a: np.sum(la.svdvals(a)), ROTATION), ROTATION)
    assert_same(gradient(lambda a: np.sum(la.svdvals(a)), 0 * identity), 0 * identity)
    assert_same(gradient(lambda a: np.sum(la.eigvals(a) ** 2), identity), 2 * identity)
    assert_same(gradient(lambda a: np.trace(la.pinv(a)), identity), -identity)


def top_eigenvector(a):
    w, v = la.eig(a)
    return v[:, np.argmax(w.real)]


def sorted_first(a):
    w, v = la.eigh(a)
    return v[:, np.argsort(-w)].T[0]


TOP = ROTATION * [2, 2, 7] @ ROTATION.T
SKEWED = (ROTATION + np.tri(3)) * [2, 2, 7] @ la.inv(ROTATION + np.tri(3))
RANK_ONE = np.outer([1.0, 2.0, -1.0, 0.5], [3.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("vector", "a"),
    [
        (lambda a: la.eigh(a).eigenvectors[:, -1], TOP),
        (lambda a: la.eigh(a).eigenvectors[..., -1].ravel(), np.stack([TOP, 2 * TOP + np.eye(3)])),
        (lambda a: la.eigh(a).eigenvectors[:, -1], TOP * np.outer([1, 1j, 1], [1, -1j, 1])),
        (sorted_first, TOP),
        (top_eigenvector, SKEWED),
        (lambda a: la.svd(a).U[:, 0] + la.svd(a).Vh[0] ** 3, TOP),
        (lambda a: la.svd(a).U[:, 0], RANK_ONE),
        (lambda a: la.svd(a, full_matrices=False).Vh[0], RANK_ONE.T),
    ],
)
def test_a_simple_vector_beside_repeated_ones(vector, a, mode):
    def f(a):
        return np.sum(abs(v := vector(a)) ** 2 * np.arange(len(v)))

    expected = finite_differences(f, a)
    np.testing.assert_allclose(mode(pjd.grad(f))(a), expected, 1e-6, 1e-7)


def test_a_simple_vector_in_forward_mode_and_in_a_batch(mode):
    def f(a):
        return la.eigh(a).eigenvectors[0, -1] ** 2

    expected, direction = finite_differences(f, TOP), np.arange(9.0).reshape(3, 3)
    change = mode(lambda a: pjd.jvp(f, (a,), (direction,))[1])(TOP)
    np.testing.assert_allclose(change, np.sum(expected * direction), 1e-6)
    gradients = mode(pjd.vmap(pjd.grad(f)))(np.stack([TOP, 2 * TOP]))
    np.testing.assert_allclose(gradients, [expected, expected / 2], 1e-6, 1e-8)
    with pytest.raises(pjd.DifferentiationError, match="eigenvalues are repeated"):
        mode(pjd.grad(f))(-TOP)


def test_an_unselected_singular_matrix_gives_no_nan(mode):
    def f(stack):
        sign, logarithm = la.slogdet(stack)
        return np.sum(np.where(sign != 0, logarithm, 0))

    gradient = mode(pjd.grad(f))(np.stack([2 * np.eye(2), np.ones((2, 2))]))
    assert_same(gradient, np.stack([np.eye(2) / 2, np.zeros((2, 2))]))


@pytest.mark.parametrize("name", ["eigh", "svd", "qr"])
def test_the_gradient_follows_the_signs_that_numpy_chose(name, monkeypatch, mode):
    """NumPy may be built on another LAPACK than Julia's, so here it flips every sign."""
    kernel = {"eigh": "eigh_lo", "svd": "svd_f", "qr": "qr_reduced"}[name]
    original = getattr(la._umath_linalg, kernel)

    def flipped(*args, **kwargs):
        result = original(*args, **kwargs)
        if name == "qr":
            np.negative(args[0], out=args[0])  # NumPy reads `r` from it next
            return -result
        return tuple(part if part.ndim == 1 else -part for part in result)

    f, a = getattr(la, name), FIXED + RANK_TWO  # LAPACK's signs jump where an entry is zero
    usual = f(a)
    monkeypatch.setattr(la._umath_linalg, kernel, flipped)
    assert not all(map(np.allclose, f(a), usual))
    expected = finite_differences(loss_of(f), a)
    np.testing.assert_allclose(mode(pjd.grad(loss_of(f)))(a), expected, rtol=1e-6, atol=1e-8)


def test_signs_in_a_trace_that_jit_cannot_keep(monkeypatch):
    original = la._umath_linalg.eigh_lo

    def flipped(*args, **kwargs):
        values, vectors = original(*args, **kwargs)
        return values, -vectors

    def f(a):
        with contextlib.suppress(la.LinAlgError):
            la.inv(0 * a)
        return la.eigh(a).eigenvectors[0, 0]

    monkeypatch.setattr(la._umath_linalg, "eigh_lo", flipped)
    assert not executables(assert_differentiates(f, FIXED + RANK_TWO))


def test_the_gradient_follows_the_order_of_numpys_eigenvalues(monkeypatch, mode):
    original = la._umath_linalg.eig

    def rolled(*args, **kwargs):
        values, vectors = original(*args, **kwargs)
        return np.roll(values, 1, -1), -np.roll(vectors, 1, -1)

    monkeypatch.setattr(la._umath_linalg, "eig", rolled)
    loss, a = loss_of(la.eig), FIXED + RANK_TWO + SPIN
    np.testing.assert_allclose(mode(pjd.grad(loss))(a), finite_differences(loss, a), 1e-6, 1e-8)


def test_eigenvalues_turn_complex():
    symmetric, compiled = FIXED + FIXED.T + np.eye(3), pjd.jit(la.eigvals)
    matrices = np.stack([symmetric, symmetric + SPIN, 2 * symmetric])
    for a in matrices:
        assert_same(compiled(a), la.eigvals(a), rtol=1e-12)
    assert_same(pjd.vmap(la.eigvals)(matrices), la.eigvals(matrices), rtol=1e-12)


def test_a_root_at_zero_moves():
    """The roots of x**2 + b * x + c are near -b + c / b and -c / b."""
    jacobian = pjd.jacobian(np.roots)(np.array([1.0, 2.0, 0.0]))
    assert_same(jacobian, np.array([[2, -1, 0.5], [0, 0, -0.5]]))


def test_a_leading_coefficient_of_zero(mode):
    """A simple root `r` moves by `-r**k / p'(r)` with the coefficient of that power."""
    gradient = mode(pjd.grad(lambda p: np.roots(p)[-1].real))(np.array([0.0, 1.0, 2.0]))
    np.testing.assert_allclose(gradient, [-4, 2, -1], 1e-6)


def test_phases_that_jump_do_not_matter_to_a_projector(mode):
    def f(a):
        vector = la.eigh(a).eigenvectors[:, 1]
        return np.outer(vector, vector.conj())[1, 2].imag

    a = np.array([[9, 0, 0], [0, 1, 0], [0, 1 + 2j, 3]])
    assert_same(mode(pjd.grad(f))(a), finite_differences(f, a), rtol=1e-7)


def test_forward_mode_gives_an_arbitrary_basis_no_number():
    _, change = pjd.jvp(lambda a: la.svd(a).U, (RANK_TWO[:, :1],), (np.ones((3, 1)),))
    assert np.isfinite(change[:, 0]).all() and np.isnan(change[:, 1:]).all()


def test_batches_with_bad_members():
    stack = np.stack([np.full((3, 3), np.nan), FIXED, np.ones((3, 3))])
    for members in (stack[:2], stack[1::-1]):
        assert_same(pjd.vmap(la.inv)(members), la.inv(members))
        assert_same(pjd.vmap(la.solve, (None, 0))(stack[1], members), la.solve(stack[1], members))
    with pytest.raises(pjd.DifferentiationError, match="would raise an error for a member"):
        pjd.vmap(la.inv)(stack[1:])
    for f in (la.inv, la.cholesky):
        assert_same(pjd.vmap(f)(stack[:0]), stack[:0])
    assert_same(pjd.vmap(la.matrix_rank)(stack[1:]), np.array([3, 1]))


def test_constant_eigenvectors_are_those_of_the_value():
    """Rounding picks the basis for a repeated eigenvalue, and Julia's `exp` rounds its own way."""
    seen = []

    def f(x):
        vectors = pjd.stop_gradient(la.eigh(np.exp(np.log(x))).eigenvectors)
        seen.append(np.array(peek(vectors)))
        return np.sum(vectors * x)

    weights = np.linspace(0.3, 2, 8)
    assert_same(pjd.grad(f)(np.outer(weights, weights)), seen[0])


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (la.inv, np.ones((2, 2))),
        (lambda a: la.solve(a, np.zeros(2)), np.ones((2, 2))),
        (lambda a: la.solve(a, np.zeros((2, 0))), np.ones((2, 2))),
        (la.cholesky, np.diag([1.0, -1.0])),
        (la.svdvals, np.full((2, 2), np.nan)),
        (la.eigvals, np.full((2, 2), np.nan)),
    ],
)
def test_numpy_raises_from_a_compiled_run(f, bad):
    def unused(stack):
        f(stack)
        return np.sum(stack)

    good = np.stack([np.eye(2)] * 2)
    for compiled in (pjd.jit(unused), pjd.jit(pjd.grad(unused))):
        compiled(good)
        with pytest.raises(la.LinAlgError) as raised:
            compiled(np.stack([np.eye(2), bad]))
        assert any(entry.name == "unused" for entry in raised.traceback)


def test_a_penalty_for_a_failed_factorisation(mode):
    def f(a):
        try:
            return np.sum(np.log(np.diag(la.cholesky(a))))
        except la.LinAlgError:
            return 1e25

    transformed, identity = mode(pjd.value_and_grad(f)), np.eye(2)
    for scale in (-1, 4, -1, 4):
        value, gradient = transformed(scale * identity)
        assert value == pytest.approx(np.log(4) if scale > 0 else 1e25)
        assert_same(gradient, identity / 8 * (scale > 0))


def test_the_other_triangle_is_never_read(mode):
    clean = np.array([[4.0, 0.0], [2.0, 5.0]])
    dirty = np.where(clean == 0, np.nan, clean)
    for f in (la.cholesky, la.eigh):
        assert_same(mode(f)(dirty), f(clean))
        gradient = mode(pjd.grad(loss_of(f)))(dirty)
        np.testing.assert_allclose(gradient, finite_differences(loss_of(f), clean), 1e-6, 1e-9)


def test_writing_to_one_factor_leaves_the_others():
    def f(a):
        u, s, vh = la.svd(a)
        u[0] *= s
        s[1:] = 0
        return u, s, vh

    assert_same(pjd.jit(f)(FIXED), f(FIXED), rtol=1e-5)
    assert_differentiates(loss_of(f), FIXED.astype(float))


def test_every_function_is_tested_and_documented():
    names = {name for name in la.__all__ if getattr(la, name) in HANDLERS}
    assert names == set(re.findall(r"\bla\.(\w+)\(", STACKABLE + SINGLE))
    section = (ROOT / "docs/reference/coverage.md").read_text().split("## numpy.linalg")[1]
    assert names <= set(re.findall(r"`(?:linalg\.)?(\w+)`", section.split("##")[0]))


def test_second_derivative_of_a_determinant_at_the_zero_matrix():
    with pytest.raises(pjd.DifferentiationError, match="singular"):
        pjd.hessian(np.linalg.det)(np.zeros((2, 2)))
