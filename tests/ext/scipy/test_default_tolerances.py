"""Gradients through `solve_ivp` at SciPy's loose defaults, against complex steps at tight ones."""

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp

import pyjdiff as pjd

TIGHT = {"method": "DOP853", "rtol": 1e-10, "atol": 1e-24}
TIMES = np.linspace(2, 20, 10)


def van_der_pol(t, y, p):
    return np.stack([y[1], p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]])


def spring(t, y, p):
    return np.stack([y[1], -0.1 * p[0] * y[1] - 4 * p[1] * y[0]])


def decay(t, y, p):
    return np.stack([-p[0] * y[0], p[0] * y[0] - 2 * p[1] * y[1]])


def growth(t, y, p):
    return np.stack([p[0] * y[0] * (1 - y[0]), y[0] - 2 * p[1] * y[1]])


def solved(slope, start, p, **options):
    return solve_ivp(slope, (0, 20), np.array(start, p.dtype), args=(p,), **options)


def assert_right(gradient, f, count=2, tolerance=0.02):
    """Over four values take the adjoint equation."""
    expected = [f(np.ones(2) + 1e-40j * unit, **TIGHT).imag / 1e-40 for unit in np.eye(2)]
    np.testing.assert_allclose(gradient(np.ones(count))[:2], expected, tolerance)


def squares(y):
    return np.sum(y**2)


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize(
    ("slope", "start", "loss"),
    [
        (van_der_pol, [2, 0], np.sum),
        (van_der_pol, [2, 0], squares),
        (spring, [1e-6, 0], squares),
        (decay, [1e-6, 0], squares),
        (decay, [1, 0], lambda y: np.log(y[0, 6] * y[1, 6])),
        (growth, [1e-8, 0], squares),
    ],
)
def test_loose_tolerances_and_solutions_that_atol_hides(slope, start, loss, count, mode):
    f = lambda p, **options: loss(solved(slope, start, p, t_eval=TIMES, **options).y)
    assert_right(mode(pjd.grad(f)), f, count)


@pytest.mark.parametrize(
    "read",
    [
        lambda solve: solve().y[:, -1],
        lambda solve: solve(dense_output=True).sol(TIMES),
        lambda solve: solve(t_eval=TIMES, events=lambda t, y, p: t - 7.0).y,
    ],
)
def test_each_way_of_reading_a_small_solution(read):
    def f(p, **options):
        return squares(read(lambda **more: solved(spring, [1e-6, 0], p, **more, **options)))

    assert_right(pjd.grad(f), f)


def test_odeint_of_a_small_solution():
    f = lambda k: squares(odeint(lambda y, t: -k * y, [1e-9], [0, 3.0])[1])
    np.testing.assert_allclose(pjd.grad(f)(1.0), -6e-18 * np.exp(-6), 0.02)


def test_values_are_scipys_unless_they_are_differentiated_and_far_off():
    def with_gradient(f):
        return pjd.vjp(f, np.ones(2))[0]

    usual, small = (lambda p, y=y: solved(spring, [y, 0], p, t_eval=TIMES).y for y in (1, 1e-6))
    np.testing.assert_allclose(with_gradient(usual), usual(np.ones(2)), 1e-9)
    np.testing.assert_allclose(pjd.jit(small)(np.ones(2)), small(np.ones(2)), 1e-6)
    exact = solved(spring, [1e-6, 0], np.ones(2), t_eval=TIMES, **TIGHT).y
    np.testing.assert_allclose(with_gradient(small), exact, 0.03)
