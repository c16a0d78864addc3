"""Derivatives of integrals and ODEs with steep edges, narrow peaks, tiny scales and jumps.

All are solved at SciPy's default tolerances.
"""

import math

import numpy as np
import pytest
from scipy import special, stats
from scipy.integrate import odeint, quad, solve_ivp
from scipy.linalg.blas import dscal
from solver_checks import close

import pyjdiff as pjd
from pyjdiff._ext.scipy.ode import problems, smooth
from pyjdiff._transforms.solvers import jumps

METHODS = ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA", "odeint"]


@pytest.fixture(params=["sensitivities", "adjoint"])
def either_rule(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(problems, "MAX_SENSITIVITIES", 0)


def end_of(slope, start, time, method="RK45", **options):
    if method == "odeint":
        return odeint(slope, start, [0, time], tfirst=True)[-1, 0]
    return solve_ivp(slope, (0, time), start, method, **options).y[0, -1]


def electrons(level, width, top=20.0):
    return quad(lambda e: np.sqrt(e) * special.expit((level - e) / width), 0, top)[0]


@pytest.mark.parametrize("top", [20.0, np.inf])
def test_an_edge_of_any_width_in_an_integral(top, mode):
    slope = mode(pjd.grad(electrons))
    for width in (5e-3, 1e-6, 1e-9, 1e-20):
        close(slope(5.5, width, top), math.sqrt(5.5), 1e-5)


def test_other_derivatives_of_an_edge():
    levels = np.array([2.0, 5.5])
    close(pjd.vmap(pjd.grad(electrons), (0, None))(levels, 1e-4), np.sqrt(levels), 1e-6)
    close(pjd.jvp(lambda x: electrons(x, 1e-4), (5.5,), (2.0,))[1], 2 * math.sqrt(5.5), 1e-6)
    close(pjd.hessian(electrons)(5.5, 1e-4), 0.5 / math.sqrt(5.5), 1e-4)
    with pytest.raises(pjd.DifferentiationError, match="lost to rounding"):
        pjd.hessian(electrons)(5.5, 1e-8)


def test_a_narrow_peak_in_an_integral():
    f = lambda p: quad(lambda x: x**2 * stats.norm.pdf(x, p, 0.01), 0, 3)[0]
    close(np.array([pjd.grad(f)(1.5), pjd.hessian(f)(1.5)]), [3, 2], 1e-6)


@pytest.mark.parametrize(
    ("weight", "wvar", "value"),
    [
        ("cos", 3.0, math.cos(2.1)),
        ("cauchy", 1.2, -2),
        ("alg", (-0.5, 0.3), 0.7**-0.5 * 1.3**0.3),
        ("alg-logb", (0.5, -0.3), 0.7**0.5 * 1.3**-0.3 * math.log(1.3)),
        ("alg-log", (0.5, 0), 0.7**0.5 * math.log(0.7) * math.log(1.3)),
    ],
)
def test_an_edge_or_a_jump_picks_out_the_weight(weight, wvar, value):
    def f(p, width):
        edge = lambda x: special.expit((p - x) / width)
        return quad(edge, 0, 2, weight=weight, wvar=wvar, limit=200)[0]

    close(np.array([pjd.grad(f)(0.7, width) for width in (1e-5, 1e-30)]), [value] * 2, 1e-5)


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (lambda p: quad(lambda x: (1 - np.cos(p * x)) / x**2, 0, 3)[0], special.sici(3.9)[0]),
        (lambda p: quad(lambda x: np.sqrt(p * p - x * x), 0, p)[0], math.pi * 1.3 / 2),
        (lambda p: quad(lambda x: np.sqrt(abs(x - p)), 0, 2)[0], 1.3**0.5 - 0.7**0.5),
        (lambda p: quad(lambda x: abs(x - 1) ** (p - 2), 0, 2, points=[1])[0], -2 / 0.3**2),
        (lambda p: quad(lambda x: 1 + 1e-14 * p * np.cos(60 * x), 0, 3)[0], math.sin(180) / 60e14),
        (lambda p: quad(lambda x: 1e-30 * np.tanh(1e4 * (p - x)), 0, 3)[0], 2e-30),
    ],
    ids=["cancelling", "circle", "cusp", "fixed pole", "tiny part", "tiny whole"],
)
def test_rough_and_tiny_integrands(f, slope):
    close(pjd.grad(f)(1.3), slope, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_smoothed_switch(method, either_rule):
    def by_time(start):
        rate = lambda t: 0.1 + 0.2 / (1 + np.exp((start - t) / 0.01))
        return end_of(lambda t, y: -rate(t) * y, [1.0], 20, method)

    def by_state(level):
        return end_of(lambda t, y: 1 + 2 * special.expit((y - level) / 1e-6), [0.0], 2, method)

    close(pjd.grad(by_time)(7.0), 0.2 * math.exp(-4.6), 1e-2)
    close(pjd.grad(by_state)(0.7), -2.0, 2e-2)


@pytest.mark.parametrize(
    "edge", [np.tanh, lambda x: np.clip(x, -1, 1), lambda x: x / np.sqrt(1 + x * x)]
)
def test_edges_of_many_widths_and_heights(edge, either_rule):
    def f(p, width, height):
        return end_of(lambda t, y: [np.cos(t) + height * edge((t - p) / width)], [0.0], 3)

    rng, slope = np.random.default_rng(0), pjd.jit(pjd.grad(f))
    for height in (1.0, 1e-7):
        for width in 10 ** rng.uniform(-8, -2, 2):
            close(slope(rng.uniform(0.5, 2), width, height), -2 * height, 1e-2)


def test_the_second_derivative_of_a_smoothed_switch():
    f = lambda p: end_of(lambda t, y: -y * special.expit((t - p) / 1e-3), [1.0], 3)
    close(pjd.hessian(f)(1.0), math.exp(-2), 1e-2)


def test_the_adjoint_meets_an_early_dose(mode):
    def remaining(doses):
        flow = lambda t, y: doses * np.exp(-(((t - 2) / 0.5) ** 2)) - 0.005 * y
        return solve_ivp(flow, (0, 100), np.zeros(len(doses))).y[:, -1].sum()

    each = 0.5 * math.sqrt(math.pi) * math.exp(-0.49)
    close(mode(pjd.grad(remaining))(np.ones(142)), np.full(142, each), 5e-3)


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (
            lambda p: end_of(lambda t, y: np.exp(-4 * (t - 2 * p) ** 2) - 0.005 * y, [0.0], 100),
            0.005 * math.sqrt(math.pi) * math.exp(-0.49),
        ),
        (lambda p: end_of(lambda t, y: -p * y, [1.0], 30), -30 * math.exp(-30)),
        (lambda p: end_of(lambda t, y: [y[1], -p * y[0]], [1e-10, 0], 10), -5e-10 * math.sin(10)),
        (
            lambda p: end_of(lambda t, y: [1e-10 * p * np.cos(20 * t)], [1.0], 3),
            1e-10 * math.sin(60) / 20,
        ),
    ],
    ids=["left after a pulse", "decayed", "tiny states", "tiny effect"],
)
def test_tolerances_suit_the_derivative(f, slope, either_rule):
    close(pjd.grad(f)(1.0), slope, 1e-2)


def test_a_derivative_that_is_only_rounding():
    f = lambda p: end_of(lambda t, y: -y * (0.7 * p + 0.1 * p) / p, [1.0], 3)
    assert abs(pjd.grad(f)(1.3)) < 1e-14


#: Each falls by 1 at `p`, and does not depend on it otherwise.
STEPS = {
    "comparison": lambda t, p: 1.0 * (t < p),
    "if": lambda t, p: 1.0 if t < p else 0.0,
    "floor": lambda t, p: np.floor((p - t) / 5),
    "norm": lambda t, p: (p - t) / np.linalg.norm([p - t]) / 2,
    "root": lambda t, p: (p - t) / np.sqrt((p - t) ** 2) / 2,
    "arctan2": lambda t, p: np.arctan2(0.0, t - p) / np.pi,
    "tanh": lambda t, p: np.tanh(1e20 * (p - t)) / 2,
    "small": lambda t, p: 1e8 * np.cos(t) + (t < p),
    "loop": lambda t, p: pjd.scan(lambda u, x: (u + x * (t < p), None), 0.0, np.ones(2) / 2)[0],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_jump_of_any_making_has_its_term(name):
    step = STEPS[name]
    close(pjd.grad(lambda p: quad(step, 0, 2, (p,))[0])(0.7), 1.0, 1e-5)
    close(pjd.grad(lambda p: end_of(lambda t, y: [step(t, p)], [0.0], 2))(0.7), 1.0, 1e-5)


def test_a_jump_inside_an_inner_solver():
    inner = lambda t, p: quad(lambda s: 2 * s * (t < p), 0, 1)[0]
    close(pjd.grad(lambda p: quad(inner, 0, 2, (p,), points=[0.7])[0])(0.7), 1.0, 1e-6)


@pytest.mark.parametrize(
    ("f", "p", "slope"),
    [
        (lambda p: quad(lambda x: (1 + x) * (x < p), 0, p)[0], 0.7, 1.7),
        (lambda p: quad(lambda x: (1 + x) * (x <= p), 0, p)[0], 0.7, 1.7),
        (lambda p: quad(lambda x: np.sign(p - x), 2, p)[0], 0.7, -1.0),
        (lambda p: quad(lambda x: 1.0 * (x < 1 + p), -1, 2.3)[0], 1e-12, 1.0),
        (lambda p: quad(lambda x: 1.0 * (x < 1 + 1e-6 * p), -1, 2.3)[0], 1.0, 1e-6),
        (lambda p: quad(lambda x: 1.0 * (x < p), 0, 2e-9)[0], 7e-10, 1.0),
        (lambda p: quad(lambda x: np.floor(p * x), 0, 2, limit=500)[0], 2.2, 10 / 2.2**2),
    ],
)
def test_jumps_at_the_limits_and_on_other_scales(f, p, slope):
    close(pjd.grad(f)(p), slope, 1e-4)


@pytest.mark.parametrize("method", ["RK45", "BDF", "odeint"])
def test_a_jump_at_a_level_of_the_state(method, either_rule):
    def f(p):
        return end_of(lambda t, y: np.where(y < p[1], p[0], -0.1 * y + 3), p[2:], 1, method)

    rate, level, start = p = np.array([0.7, 0.5, 0.1])
    left = math.exp(-0.1 * (1 - (level - start) / rate))
    by_delay = -0.1 * (30 - level) * left
    expected = [-by_delay * (level - start) / rate**2, left + by_delay / rate, -by_delay / rate]
    close(pjd.grad(f)(p), expected, 1e-3)
    close(pjd.jvp(f, (p,), (np.ones(3),))[1], sum(expected), 1e-3)


def test_a_jump_between_results_and_backwards(either_rule):
    def f(p):
        return solve_ivp(lambda t, y: [t * (t < p)], (2, 0), [0.0], t_eval=[1.5, 0.5, 0]).y[0]

    close(pjd.jacobian(f)(0.7), [0, -0.7, -0.7], 1e-5)


def test_dry_friction_until_it_sticks():
    """Each half swing is shorter by twice the friction."""
    f = lambda p, time: end_of(
        lambda t, y: [y[1], -y[0] - p * np.sign(y[1])], [1.0, 0], time, atol=1e-4
    )
    close(pjd.grad(f)(0.05, 7.0), -5 * math.cos(7) + 1, 1e-2)
    with pytest.raises(pjd.DifferentiationError, match="slides along it"):
        pjd.grad(f)(0.3, 6.4)


def test_a_moving_kink_has_two_derivatives():
    f = lambda p: quad(lambda x: np.maximum(x - p, 0) * np.exp(-x), 0, np.inf)[0]
    close(np.array([pjd.grad(f)(1.1), pjd.hessian(f)(1.1)]), np.exp(-1.1) * np.array([-1, 1]), 1e-6)


step_in_a_box = pjd.custom_vjp(lambda x: np.sign(dscal(1.0, np.array([x]))[0]))
step_in_a_box.defvjp(lambda x: (step_in_a_box(x), None), lambda _, g: (0 * g,))


@pytest.mark.parametrize(
    ("transform", "integrand", "cause"),
    [
        (pjd.grad, lambda x, p: 1.0 * (x < 0.7) + 1e-3 * (x < p), "several jumps meet"),
        (pjd.grad, lambda x, p: np.round(p * x, 7), "switches too often"),
        (pjd.grad, lambda x, p: p * x + 1e-5 * step_in_a_box(x - p), "custom_vjp"),
        (pjd.hessian, lambda x, p: x * (x < p), "only a first derivative"),
    ],
)
def test_what_has_no_term_is_refused(transform, integrand, cause):
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_sharp_features.py"):
        transform(lambda p: quad(integrand, 0, 2, (p,), epsabs=1e-5)[0])(0.7)


def test_a_jump_of_no_height_still_has_no_second_derivative():
    with pytest.raises(pjd.DifferentiationError, match="only a first derivative"):
        pjd.grad(pjd.grad(lambda a, b: quad(lambda x: a * (x < b), 0, 2)[0], 1))(0.0, 0.7)


def test_the_knots_of_a_table_are_not_searched_where_none_can_move(monkeypatch):
    monkeypatch.setattr(jumps.Slope, "survey", lambda *_: pytest.fail("it has been surveyed"))
    times = np.linspace(0, 1, 500)
    f = lambda p: end_of(lambda t, y: -p * np.interp(t, times, times**2) * y, [1.0], 1)
    close(pjd.grad(f)(3.0), -math.exp(-1) / 3, 1e-3)


def test_steps_after_one_that_is_cut_are_not_surveyed_to_the_end(monkeypatch):
    starts, samples, at_each = np.linspace(3, 15, 20), [], jumps.Slope.at_each

    def counted(self, points):
        samples.append(len(points))
        return at_each(self, points)

    def left(starts):
        def slope(t, y):
            return -y * (0.1 + 0.2 * special.expit((t - starts) / 0.01))

        return solve_ivp(slope, (0, 20), np.ones(20)).y[:, -1].sum()

    monkeypatch.setattr(jumps.Slope, "at_each", counted)
    monkeypatch.setattr(smooth, "stays_native", lambda _: False)  # SciPy takes the steps
    assert np.allclose(pjd.grad(left)(starts), 0.2 * np.exp(0.2 * starts - 6), 0.02, 0)
    assert sum(samples) < 70_000
