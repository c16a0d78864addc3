"""Least squares, elementwise searches and multiple integrals, against closed forms and SciPy."""

import numpy as np
import pytest
from helpers import executables
from scipy import integrate
from scipy import optimize as so
from scipy.optimize import elementwise
from solver_checks import check, close, differences

import pyjdiff as pjd

T = np.linspace(0, 2, 7)
Y = 2 * np.exp(-0.8 * T) + 0.05 * np.cos(9 * T)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def decay_slopes(t, size, rate):
    return np.stack([np.exp(-rate * t), -t * size * np.exp(-rate * t)], 1)


def flat(fit):
    return np.append(fit[0], 100 * fit[1])


def test_a_weighted_line_to_second_order():
    def f(p):
        line = lambda t, a, b: a + b * t ** p[2]
        return flat(so.curve_fit(line, T + p[0], Y ** p[1], sigma=1 + p[0] * T))

    def exact(p):
        design = np.stack([T**0, (T + p[0]) ** p[2]], 1) / (1 + p[0] * T)[:, None]
        best, (squares,), *_ = np.linalg.lstsq(design, Y ** p[1] / (1 + p[0] * T))
        return flat((best, np.linalg.inv(design.T @ design) * squares / 5))

    check(f, [0.5, 0.9, 1.2], exact)


FITS = {
    "matrix": lambda p: {"sigma": 0.1 * p[1] ** abs(T - T[:, None]), "absolute_sigma": True},
    "bound": lambda p: {"bounds": (0, [9, p[1]]), "sigma": [0.1]},
    "dogbox": lambda p: {"bounds": so.Bounds(0, [9, p[1]]), "method": "dogbox", "p0": [1, 0.3]},
    "robust": lambda p: {"method": "trf", "loss": "soft_l1", "f_scale": p[1] / 9},
}


@pytest.mark.parametrize("name", FITS)
def test_curve_fit(name):
    def f(p, **options):
        return flat(so.curve_fit(decay, T, Y + p[0] * T, **FITS[name](p), **options))

    exact, p = lambda p: f(p, jac=decay_slopes, **TIGHT), np.array([0.1, 0.6])
    slopes = pjd.jit(pjd.jacobian(f))
    for point in (p, 0.9 * p):
        close(slopes(point), differences(exact, point, 1e-2), 2e-4)
    assert len(executables(slopes)) == 1


def test_a_batch_of_fits_and_their_full_output():
    def f(y):
        best, covariance, report, _, _ = so.curve_fit(lambda t, a: a * t, T, y, full_output=True)
        same, unit, *_ = so.leastsq(lambda a: a * T - y, [1.0], full_output=True)
        return best[0] + same[0] + covariance[0, 0] + report["fvec"][1] * unit[0, 0]

    def exact(y):
        errors = (best := T @ y / (T @ T)) * T - y
        return 2 * best + (errors @ errors / 6 + errors[1]) / (T @ T)

    batch = np.stack([Y, Y**2])
    close(pjd.vmap(pjd.grad(f))(batch), np.array([differences(exact, y) for y in batch]), 1e-7)


def test_missing_data(mode):
    fit = lambda y, **options: so.curve_fit(lambda t, a: a + 0 * t, T, y, **options)[0][0]
    y = np.where(T == 1, np.nan, Y)
    close(mode(pjd.grad(lambda y: fit(y, nan_policy="omit")))(y), (T != 1) / 6, 1e-9)
    value = pjd.jit(fit)
    close(value(Y), Y.mean(), 1e-7)
    with pytest.raises(ValueError, match="infs or NaNs"):
        value(y)


@pytest.mark.parametrize("name", ["nnls", "bvls"])
def test_random_nonnegative_fits(name):
    def f(p):
        matrix, target = p[:24].reshape(6, 4), p[24:]
        if name == "nnls":
            return np.append(*so.nnls(matrix, target))
        fit = so.lsq_linear(matrix, target, (0, 0.3 + p[0] ** 2), name)
        return np.r_[fit.x, fit.cost, fit.fun, fit.active_mask]

    slopes = pjd.jit(pjd.jacobian(f))
    for p in np.random.default_rng(2).normal(size=(6, 30)):
        close(slopes(p), differences(f, p, 1e-5), 1e-6)
    assert len(executables(slopes)) == 1


def test_a_minimum_for_each_element():
    def f(p):
        bowl = lambda t, a: np.exp(t) - a * t
        bracket = elementwise.bracket_minimum(bowl, p / 3, args=(p,)).bracket
        best = elementwise.find_minimum(bowl, bracket, args=(p,))
        return best.x + best.f_x

    check(f, [2.0, 0.7], lambda p: np.log(p) + p - p * np.log(p))
    one = lambda x: elementwise.find_minimum(
        lambda t, a: np.exp(t) - a * t, (-2, 0.5, 3), args=(x,)
    )
    close(pjd.grad(lambda x: one(x).x)(2.0), 0.5, 1e-7)


def test_dblquad():
    def f(p):
        density = lambda y, x, k: np.exp(k * x) * y
        return integrate.dblquad(density, 0, p[0], 0, lambda x: p[1] * np.sqrt(1 + x), (p[2],))[0]

    def exact(p):
        primitive = lambda x: np.exp(p[2] * x) * ((1 + x) / p[2] - 1 / p[2] ** 2)
        return p[1] ** 2 / 2 * (primitive(p[0]) - primitive(0))

    slopes = pjd.jit(pjd.grad(f))
    for p in np.array([[0.8, 1.1, 0.5], [1.2, 0.7, -0.4]]):
        close(slopes(p), differences(exact, p), 1e-7)
    assert len(executables(slopes)) == 1


def test_tplquad_and_nquad_give_their_limits_the_right_variables():
    def solid(b):
        top = lambda x, y: 2 * x + y**2
        return integrate.tplquad(lambda z, y, x: x, 0, b, 0, lambda x: x, 0, top)[0]

    close(pjd.grad(solid)(1.0), 7 / 3, 1e-8)
    wedge = lambda a: integrate.nquad(lambda y, x: y * x, [lambda x: (0, a * x), (0, 1)])[0]
    close(pjd.hessian(wedge)(2.0), 1 / 4, 1e-8)


def test_quad_vec():
    rates = np.array([[1.0, 2.0], [3.0, 0.5]])
    decays = lambda t, k: np.exp(-k * rates * t)
    f = lambda p: integrate.quad_vec(decays, p[0], np.inf, args=(p[1],))[0]
    check(f, [0.1, 0.8], lambda p: decays(*p) / (p[1] * rates), order=1)
    powers = lambda a: integrate.quad_vec(lambda t: np.array([t, 1]) * a**2, 0, a)[0].sum()
    close(pjd.hessian(powers)(2.0), 36.0, 1e-8)
    steps = lambda a: integrate.quad_vec(lambda t: np.array([t < a, 1e-6 * (t < 2 * a), 0]), 0, 1)
    close(pjd.jacobian(lambda a: steps(a)[0] * [1, 1e6, 1])(0.3), np.array([1.0, 2, 0]), 1e-5)


WIDE = np.cos(np.arange(48.0) ** 2).reshape(8, 6)
FAILURES = {
    "lm": (lambda p: so.curve_fit(decay, T, p * Y, [9, 9], maxfev=2)[0], "Optimal parameters"),
    "trf": (
        lambda p: so.curve_fit(decay, T, p * Y, [9, 9], bounds=(0, 20), maxfev=2)[0],
        "Optimal parameters",
    ),
    "unused": (lambda p: so.curve_fit(lambda t, a, b: a * t, T, p * Y)[0], "singular"),
    "redundant": (lambda p: so.curve_fit(lambda t, a, b: a * b * t, T, p * Y)[0], "singular"),
    "leastsq": (lambda p: so.leastsq(lambda x: np.exp(x) - p, 9, maxfev=2)[0], "not converge"),
    "nnls": (lambda p: so.nnls(WIDE, p * WIDE.sum(1), maxiter=1)[0], "iterations"),
    "lsq_linear": (
        lambda p: so.lsq_linear(WIDE, p * WIDE[:, 0], (0.1, 0.5), max_iter=1).x,
        "not converge",
    ),
    "find_minimum": (
        lambda p: elementwise.find_minimum(lambda t: np.cosh(t - p), (-5, 0, 9), maxiter=1).x,
        "not converge",
    ),
    "no bracket": (
        lambda p: elementwise.bracket_root(lambda t: t * t + p, 0.0, maxiter=5).f_bracket[0],
        "not converge",
    ),
    "bracket": (lambda p: elementwise.bracket_root(lambda t: t - 5, p).bracket[1], "its start"),
    "quad_vec": (lambda p: integrate.quad_vec(lambda t: p / t, 0, 1, limit=9)[0], "not converge"),
    "dblquad": (lambda p: integrate.dblquad(lambda y, x: p / y, 0, 1, 0, 1)[0], "not converge"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAILURES)
def test_failures_give_no_gradient(name):
    f, cause = FAILURES[name]
    with pytest.raises((pjd.DifferentiationError, RuntimeError), match=cause):
        pjd.grad(lambda p: np.sum(f(p)))(1.0)
