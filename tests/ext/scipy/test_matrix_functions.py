"""Matrix functions and equations, against differences of SciPy's own."""

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from helpers import assert_same
from scipy import linalg, optimize
from solver_checks import close

import pyjdiff as pjd

P = [0.6, 1.3, 0.9]
SHAPES = np.sin(np.arange(27.0) ** 2).reshape(3, 3, 3)
JORDAN = 2 * np.eye(3) + np.eye(3, k=1)
B = np.array([[1.0, 0], [0.5, 1], [0, -1]])


def near(matrix, p):
    """At the point `P` it is exactly this matrix, and it moves off in no special direction."""
    return matrix + SHAPES @ (p - P) / 2


def general(p):
    return 2 * np.eye(3) + SHAPES @ p / 2


def weight(p):
    square = general(p) @ general(p).conj().T
    return (square + square.conj().T) / 2


def lqr(solve, p, **options):
    return solve(general(p) / 2, B * p[:2], weight(p), weight(p)[:2, :2], **options) / 30


def descriptor(solve, p):
    return lqr(solve, p, e=np.eye(3) + SHAPES @ p[::-1] / 9, s=B * p[1:] / 4, balanced=False)


def twisted(p):
    return p * np.exp(0.3j * p[::-1])


def parts(z):
    return np.stack([z.real, z.imag])


SECOND_ORDER = {
    "sqrtm of a defective matrix": lambda p: linalg.sqrtm(near(JORDAN, p)),
    "logm at the identity": lambda p: linalg.logm(near(np.eye(3), p)),
    "sylvester": lambda p: linalg.solve_sylvester(near(JORDAN, p), general(p)[:2, :2], B * p[0]),
    "continuous riccati": lambda p: descriptor(linalg.solve_continuous_are, p),
    "discrete riccati": lambda p: descriptor(linalg.solve_discrete_are, p),
}
FIRST_ORDER = {
    "stacks": lambda p: linalg.sqrtm(np.stack([near(np.eye(3), p), general(p)])),
    "logm": lambda p: linalg.logm(near(9 * JORDAN, p)) + linalg.logm(general(p)),
    "power": lambda p: linalg.fractional_matrix_power(weight(p), p[0]),
    "lyapunov": lambda p: (
        linalg.solve_lyapunov(near(-JORDAN, p), general(p))
        + linalg.solve_discrete_lyapunov(near(JORDAN / 4, p), general(p))
    ),
    "riccati": lambda p: lqr(linalg.solve_continuous_are, p) + lqr(linalg.solve_discrete_are, p),
    "complex functions": lambda p: parts(
        linalg.sqrtm(general(twisted(p))) + linalg.logm(general(twisted(p)))
    ),
    "complex equations": lambda p: parts(
        linalg.solve_discrete_lyapunov(general(twisted(p)) / 5, general(p))
        + lqr(
            linalg.solve_continuous_are,
            twisted(p),
            e=np.eye(3) + SHAPES @ twisted(p) / 9,
            balanced=False,
        )
    ),
    "polar": lambda p: (
        np.stack(linalg.polar(near(np.eye(3), p))) + linalg.polar(general(p)[:2], "left")[0][0]
    ),
    "pinvh": lambda p: linalg.pinvh(near(np.eye(3), p)),
    "tridiagonal": lambda p: (
        np.vstack(linalg.eigh_tridiagonal(p, p[:2] ** 2, select="i", select_range=(1, 2)))
        + linalg.eigvalsh_tridiagonal(p, p[1:])[:2]
    ),
    "pair": lambda p: parts(linalg.eigvals(SHAPES @ p, general(p[::-1]))),
    "modes": lambda p: np.vstack(linalg.eig(weight(p), np.diag(p))).real,
    "eig": lambda p: np.sum(abs(linalg.eig(general(p))[1]), 1),
}


@pytest.mark.parametrize("name", SECOND_ORDER | FIRST_ORDER)
def test_derivatives(name):
    check_gradient((SECOND_ORDER | FIRST_ORDER)[name], P)


@pytest.mark.parametrize("name", [name for name in SECOND_ORDER if name != "sylvester"])
def test_batches_and_hessians(name):
    check_transforms(SECOND_ORDER[name], P)


def test_closed_forms(mode):
    a = np.diag([4.0, 9.0])
    close(mode(pjd.grad(lambda a: np.trace(linalg.sqrtm(a))))(a), np.diag([1 / 4, 1 / 6]), 1e-14)
    slope = mode(pjd.grad(lambda q: np.sum(linalg.solve_sylvester(a, a, q))))(np.ones((2, 2)))
    close(slope, [[1 / 8, 1 / 13], [1 / 13, 1 / 18]], 1e-14)
    riccati = lambda x: linalg.solve_continuous_are([[x[0]]], [[1.0]], [[x[1]]], [[1.0]])[0, 0]
    close(mode(pjd.grad(riccati))(np.array([0.5, 2.0])), [4 / 3, 1 / 3], 1e-13)
    single = mode(pjd.grad(lambda a: np.trace(linalg.logm(a))))(np.float32(JORDAN))
    assert_same(single, np.float32(np.linalg.inv(JORDAN).T))


def test_forward_mode():
    change = pjd.jvp(
        lambda a: linalg.solve_continuous_lyapunov(a, np.eye(3)), (np.eye(3),), (JORDAN,)
    )
    close(change[1], -(JORDAN + JORDAN.T) / 4, 1e-14)


def test_a_third_derivative():
    f = lambda t: linalg.sqrtm(t * JORDAN)[0, 0]
    assert pjd.grad(pjd.grad(pjd.grad(f)))(2.0) == pytest.approx(3 / 8 * 2**-2)


def test_a_derivative_of_a_higher_order_than_was_traced_is_refused(monkeypatch):
    monkeypatch.setattr("pyjdiff._ext.scipy.matrix_roots._order", lambda: 1)
    with pytest.raises(pjd.DifferentiationError, match="higher order"):
        pjd.grad(pjd.grad(lambda t: linalg.sqrtm(t * JORDAN)[0, 0]))(2.0)


def test_inside_a_solver():
    def best(target):
        misfit = lambda x: (linalg.sqrtm(x[0] * JORDAN)[0, 0] - target) ** 2
        return optimize.minimize(misfit, [1.0], tol=1e-10).x[0]

    assert pjd.grad(best)(1.5) == pytest.approx(1.5)


def test_a_tie_after_the_root(mode):
    def f(t):
        excess = linalg.sqrtm(t * np.eye(2))[0, 0] - 2
        return np.maximum(excess, 0) - np.maximum(-excess, 0) + (0 if excess == 0 else excess)

    assert mode(pjd.grad(f))(4.0) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: linalg.sqrtm(np.outer(p, p) + 1e-15 * np.eye(3)), "singular"),
        (lambda p: linalg.sqrtm(np.diag(-p)).imag, "branch cut"),
        (lambda p: linalg.logm(np.diag(p - P[0])), "singular"),
        (lambda p: linalg.solve_sylvester(np.diag(p), -np.diag(p), np.eye(3)), "singular"),
        (lambda p: linalg.solve_continuous_are(p[0] - P[0], 1, 0, 1), "strictly stable"),
        (lambda p: linalg.polar(np.outer(p, p))[0], "full rank"),
        (lambda p: linalg.eigvals(np.diag(p), np.diag([1.0, 1, 0])).real, "singular"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_refusals(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_matrix_functions.py"):
        pjd.grad(lambda p: np.sum(f(p)))(np.array(P))


def test_a_compiled_function_raises_and_turns_complex_as_scipy_does():
    root = pjd.jit(linalg.sqrtm)
    for a in (JORDAN, -JORDAN):
        assert_same(root(a), linalg.sqrtm(a))
    cost = pjd.jit(lambda b: linalg.solve_continuous_are([[1.0]], b, [[1.0]], [[1.0]]))
    close(cost(np.ones((1, 1))), [[1 + 2**0.5]], 1e-14)
    with pytest.raises(np.linalg.LinAlgError):
        cost(np.zeros((1, 1)))
