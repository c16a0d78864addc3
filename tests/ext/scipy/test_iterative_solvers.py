"""`scipy.sparse.linalg`, against the dense solvers and finite differences."""

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from helpers import executables
from scipy import linalg as dense
from scipy import sparse
from scipy.sparse import linalg

import pyjdiff as pjd

N = 12
GRID = np.linspace(0, 1, N)
P = np.array([0.3, 0.8])


def matrix(p, skew=0.0):
    side = -1 - p[0] * GRID[1:]
    return sparse.diags([side, 3 + p[1] * GRID, side + skew], [-1, 0, 1]).tocsc()


def mass(p):
    return sparse.diags(
        [0.1 * p[1] + 0 * GRID[1:], 1 + p[0] * GRID, 0.1 * p[1] + 0 * GRID[1:]], [-1, 0, 1]
    ).tocsc()


def load(p):
    return np.cos(3 * GRID + p[0])


def check_against(f, reference, rtol=1e-8):
    """The gradient of a weighted sum, at two points that one trace serves."""
    weighted = lambda g: (
        lambda p: np.sum(np.sin(np.arange(1, np.size(y := g(p)) + 1)) * np.ravel(y))
    )
    compiled = pjd.jit(pjd.value_and_grad(weighted(f)))
    for p in (P, 1.3 * P):
        value, gradient = compiled(p)
        np.testing.assert_allclose(value, weighted(f)(p), 1e-8)
        steps = 1e-20j * np.eye(2)
        expected = [weighted(reference)(p + step).imag * 1e20 for step in steps]
        np.testing.assert_allclose(gradient, expected, rtol)
    assert len(executables(compiled)) == 1


def exact(p, skew=0.0):
    return np.linalg.solve(matrix(p, skew).toarray(), load(p))


@pytest.mark.parametrize(
    "name", "bicg bicgstab cg cgs gcrotmk gmres lgmres minres qmr tfqmr".split()
)
def test_a_loose_solve_has_the_gradient_of_the_solution(name):
    solve, skew = getattr(linalg, name), 0.0 if name in ("cg", "minres") else 0.4
    check_against(lambda p: solve(matrix(p, skew), load(p), rtol=1e-2)[0], lambda p: exact(p, skew))


def _with_incomplete_factors(p):
    a = matrix(p, 0.4)
    factors = linalg.spilu(a, drop_tol=0.3)
    return linalg.gmres(a, load(p), M=linalg.LinearOperator(a.shape, factors.solve))[0]


def _without_a_matrix(p):
    a = matrix(p, 0.4)
    jacobi = linalg.LinearOperator((N, N), lambda x: x / a.diagonal())
    return linalg.bicgstab(linalg.LinearOperator((N, N), lambda x: a @ x), load(p), M=jacobi)[0]


FACTORS = linalg.splu(matrix(P))


@pytest.mark.parametrize(
    "f",
    [
        lambda p: linalg.gmres(matrix(p, 0.4).toarray(), load(p), M=mass(p), atol=1e-9 * p[0])[0],
        lambda p: linalg.gmres(matrix(p, 0.4), load(p), exact(p, 0.4))[0],
        lambda p: linalg.gmres(linalg.aslinearoperator(matrix(p, 0.4)), load(p))[0],
        lambda p: linalg.gmres(
            matrix(p, 0.4), load(p), M=linalg.LinearOperator((N, N), FACTORS.solve)
        )[0],
        _with_incomplete_factors,
        _without_a_matrix,
    ],
)
def test_operators_preconditioners_and_starts(f):
    check_against(f, lambda p: exact(p, 0.4))


def test_an_operator_may_hold_the_only_traced_value():
    f = lambda k: linalg.cg(linalg.LinearOperator((N, N), lambda x: k * x), GRID)[0].sum()
    assert pjd.grad(f)(2.0) == pytest.approx(-GRID.sum() / 4)
    assert pjd.jit(f)(2.0) == pytest.approx(GRID.sum() / 2)


@pytest.mark.parametrize("wrapped", [lambda a: a, linalg.aslinearoperator])
def test_complex_systems(wrapped):
    f = lambda p: linalg.gmres(wrapped(matrix(p, 0.4j)), load(p) + 1j * p[1], rtol=1e-13)[0].imag
    check_gradient(f, P)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_adjoint_solve_has_its_own_scale(scale):
    f = lambda b: scale * linalg.cg(matrix(P), b, atol=1e-3)[0][0]
    np.testing.assert_allclose(
        pjd.grad(f)(GRID) / scale, np.linalg.inv(matrix(P).toarray())[0], atol=1e-10
    )


def test_a_solve_that_does_not_converge_raises():
    f = lambda d: linalg.cg(sparse.diags(d), GRID, maxiter=2)
    slope = pjd.jit(pjd.grad(lambda d: f(d)[0].sum()))
    np.testing.assert_allclose(slope(np.ones(N)), -GRID)
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)did not converge.*test_iterative"):
        slope(1 + GRID)
    assert pjd.jit(f)(1 + GRID)[1] == 2


def test_an_adjoint_solve_that_does_not_converge_raises():
    singular = sparse.diags(GRID)
    with pytest.raises(pjd.DifferentiationError, match=r"derivative of .*cg did not converge"):
        pjd.grad(lambda b: linalg.cg(singular, b)[0].sum())(GRID)


def test_singular_factors_raise_on_a_later_call():
    f = pjd.jit(lambda d: linalg.splu(sparse.diags(d).tocsc()).solve(GRID))
    f(1 + GRID)
    with pytest.raises(RuntimeError, match="singular"):
        f(GRID)


def test_the_lowest_mode():
    def lowest(well):
        a = sparse.diags([-np.ones(11), 2 + well, -np.ones(11)], [-1, 0, 1])
        return linalg.eigsh(a, k=1, which="SA")[0][0]

    mode = np.sin(np.pi * np.arange(1, 13) / 13)
    np.testing.assert_allclose(pjd.grad(lowest)(np.zeros(12)), mode**2 / (mode @ mode))


def joined(values, vectors):
    return np.concatenate([values, np.ravel(vectors * vectors[0])])


@pytest.mark.parametrize(
    "f",
    [
        lambda p: joined(*linalg.eigsh(matrix(p), 2)),
        lambda p: joined(*linalg.eigsh(matrix(p).toarray(), 2, mass(p), which="SA")),
        lambda p: joined(*linalg.eigsh(matrix(p), 2, mass(p), sigma=2 + 0.1 * p[0])),
        lambda p: joined(*linalg.eigsh(matrix(p), 2, mass(p), sigma=0.1, mode="buckling")),
        lambda p: joined(*linalg.eigsh(linalg.aslinearoperator(matrix(p)), 2)),
        lambda p: linalg.eigsh(matrix(p), 3, which="SA", return_eigenvectors=False),
        lambda p: linalg.eigsh(matrix(p), 2, v0=1 + GRID)[1],
    ],
)
def test_eigenpairs(f):
    check_gradient(f, P)


def test_the_signs_of_vectors_do_not_change_between_calls():
    f = lambda p: linalg.eigsh(matrix(p), 4)[1]
    compiled = pjd.jit(f)
    for vectors in (compiled(P), compiled(1.0001 * P), pjd.vjp(f, P)[0]):
        np.testing.assert_allclose(vectors, compiled(P), atol=1e-3)


def ring(well, k):
    """Its lowest eigenvalue is simple, and the next ones come in pairs."""
    steps = sparse.eye_array(N, k=1) + sparse.eye_array(N, k=1 - N)
    return linalg.eigsh(sparse.diags(3 + well) - steps - steps.T, k, which="SA")


@pytest.mark.parametrize(
    "f", [lambda w: ring(w, 2)[0].sum(), lambda w: ring(w, 3)[0][1], lambda w: ring(w, 3)[1][0, 2]]
)
def test_a_repeated_eigenvalue_is_refused(f):
    with pytest.raises(pjd.DifferentiationError, match="eigenvalue is repeated"):
        pjd.grad(f)(np.zeros(N))


def test_what_is_smooth_beside_a_repeated_eigenvalue():
    np.testing.assert_allclose(pjd.grad(lambda w: ring(w, 2)[0][0])(np.zeros(N)), 1 / N)
    np.testing.assert_allclose(pjd.grad(lambda w: ring(w, 3)[0].sum())(np.zeros(N)), 3 / N)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: linalg.eigsh(matrix(p, 0.4), 1)[0], "not symmetric"),
        (lambda p: linalg.eigsh(matrix(p), 1, ncv=3, maxiter=1)[0], "did not converge"),
        (lambda p: linalg.cg(matrix(p), GRID, callback=len)[0], "callback"),
        (
            lambda p: linalg.eigsh(matrix(P), 1, sigma=0, OPinv=np.linalg.inv(matrix(p).toarray()))[
                0
            ],
            "OPinv",
        ),
        (lambda p: linalg.spilu(matrix(p)).solve(GRID), "spilu"),
    ],
)
def test_refusals(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        pjd.grad(lambda p: np.sum(f(p)))(P)


def test_modes_of_a_long_tridiagonal_matrix():
    x = np.linspace(-40, 40, 4200)

    def modes(p):
        side = np.full(len(x) - 1, -p[1])
        values, vectors = dense.eigh_tridiagonal(p[0] * x**2 / 99, side, False, "i", (0, 1))
        return np.append(values, vectors[2090] ** 2)

    check_gradient(modes, P)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: linalg.expm_multiply(-9 * matrix(p, 0.4), load(p)),
        lambda p: linalg.expm_multiply(1j * matrix(p).toarray(), np.outer(load(p), p)).imag,
        lambda p: linalg.expm_multiply(-matrix(p), GRID, p[0], 2 * p[1], 3, endpoint=False),
    ],
)
def test_the_action_of_an_exponential(f):
    check_gradient(f, P)


def test_an_exponential_has_derivatives_where_its_series_ends_at_once():
    f = lambda a: linalg.expm_multiply(sparse.diags(a * GRID), np.ones(N)).sum()
    assert pjd.grad(pjd.grad(f))(0.0) == pytest.approx(GRID @ GRID)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: linalg.gmres(matrix(p, 0.4), load(p), rtol=1e-14)[0],
        lambda p: joined(*linalg.eigsh(matrix(p), 2, mass(p), sigma=0.0)),
        lambda p: linalg.expm_multiply(-matrix(p), load(p)),
        lambda p: FACTORS.solve(load(p) ** 2, "T"),
    ],
)
def test_batches_and_second_derivatives(f):
    check_transforms(f, P)


def second_differences(size):
    return sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(size, size))


def test_a_false_report_of_convergence_raises():
    a, b = second_differences(2000), 1 + np.random.default_rng(0).normal(size=2000)
    f = lambda p, rtol: np.sum(linalg.minres(a, p * b, rtol=rtol)[0] ** 2)
    with pytest.raises(pjd.DifferentiationError, match="though its info is 0"):
        pjd.grad(f)(1.0, 1e-5)
    assert pjd.grad(f)(1.0, 1e-14) == pytest.approx(2 * np.sum(linalg.spsolve(a.tocsc(), b) ** 2))


@pytest.mark.parametrize("penalty", [1e12, 1e30])
def test_a_huge_row_does_not_hide_the_others(penalty):
    a = second_differences(N).toarray()
    a[0, 0], b = penalty, np.append(penalty, np.ones(N - 1))
    f = lambda p: linalg.cg(a, GRID + p * b, M=np.diag(1 / np.diag(a)))[0]
    np.testing.assert_allclose(pjd.jvp(f, (0.0,), (1.0,))[1], np.linalg.solve(a, b), 1e-7)


def test_a_singular_system_has_no_derivative_in_its_null_space():
    a, b = np.array([[1.0, -1, 0], [-1, 2, -1], [0, -1, 1]]), np.array([1.0, 2, -3])
    f = lambda p, start: linalg.cg(a, p * b, start * np.ones(3), rtol=1e-12)[0]
    least = np.linalg.pinv(a) @ b
    assert pjd.grad(lambda p: b @ f(p, p))(1.0) == pytest.approx(b @ least)
    np.testing.assert_allclose(pjd.jvp(lambda p: f(p, 1.0), (1.0,), (1.0,))[1], least)
    with pytest.raises(pjd.DifferentiationError, match="seems singular"):
        pjd.jvp(lambda p: f(p, p), (1.0,), (1.0,))
    with pytest.raises(pjd.DifferentiationError, match="seems singular"):
        pjd.grad(lambda p: f(1.0, p).sum())(1.0)


def test_a_mapped_band_behind_stop_gradient():
    band, ones, scales = np.outer([-1.0, 3, -1], np.ones(600)), np.ones(600), np.array([1.0, 2])
    f = lambda p: dense.solve_banded((1, 1), pjd.stop_gradient(p * band), p * ones).sum()
    slopes = pjd.grad(lambda p: pjd.vmap(f)(p).sum())(scales)
    np.testing.assert_allclose(slopes, dense.solve_banded((1, 1), band, ones).sum() / scales)
