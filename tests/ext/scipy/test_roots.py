"""Roots, optima and `implicit`, against closed forms."""

import math

import numpy as np
import pytest
from helpers import executables
from scipy import optimize as so
from solver_checks import check, close

import pyjdiff as pjd

P = [2.0, 0.7]


def cubic(x, a, b):
    return b * x**3 - a


def cube_root(p):
    return (p[0] / p[1]) ** (1 / 3)


def cubic_slope(x, a, b):
    return 3 * b * x**2


def bisection(a, b):
    assert type(a) in (float, np.float64)
    low, high = 0.0, 9.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if cubic(middle, a, b) < 0 else (low, middle)
    return low


SCALAR = {
    "brentq": lambda p: so.brentq(cubic, 0, 2 * p[0], args=(p[0], p[1])),
    "root_scalar": lambda p: so.root_scalar(cubic, (p[0], p[1]), bracket=[0, 9]).root,
    "newton": lambda p: so.newton(lambda x: cubic(x, *p), p[0]),
    "fixed_point": lambda p: so.fixed_point(lambda x: np.sqrt(p[0] / p[1] / x), 1.0),
    "implicit": lambda p: pjd.implicit(cubic, bisection)(*p),
}
VARIANTS = {
    "bisect": lambda p: so.bisect(lambda x: cubic(x, *p), 0, 9, full_output=True)[1].root,
    "branch": lambda p: so.brentq(lambda x: math.log(p[1] * x**3 / p[0]) if x > 0 else -1, -1, 9),
    "halley": lambda p: so.newton(cubic, 1, cubic_slope, p, fprime2=lambda x, a, b: 6 * b * x),
    "joint": lambda p: (
        so.root_scalar(lambda x: (cubic(x, *p), cubic_slope(x, *p)), x0=1, fprime=True).root
    ),
    "array": lambda p: so.newton(cubic, np.ones((10, 10)), cubic_slope, tuple(p)).mean(),
    "minimize_scalar": lambda p: so.minimize_scalar(lambda x: p[1] * x**4 / 4 - p[0] * x).x,
    "closure": lambda p: pjd.implicit(lambda x: cubic(x, *p), lambda: cube_root(p))(),
}


@pytest.mark.parametrize("name", SCALAR | VARIANTS)
def test_scalar_roots(name):
    check((SCALAR | VARIANTS)[name], P, cube_root, order=2 if name in SCALAR else 1)


def system(x, p):
    return [x[0] * x[1] - p[0], x[0] / x[1] - p[1]]


def crossing(p):
    return np.sqrt([p[0] * p[1], p[0] / p[1]])


def distance(x, p):
    return np.sum(np.array(system(x, p)) ** 2)


SYSTEMS = {
    "fsolve": lambda p: so.fsolve(system, [1, 1], args=p),
    "root": lambda p: so.root(lambda x: system(x, p), [1, 1]).x,
    "minimize": lambda p: so.minimize(distance, [1, 1], args=(p,), tol=1e-9).x,
    "least_squares": lambda p: so.least_squares(system, [1, 1], kwargs={"p": p}, gtol=1e-13).x,
}
METHODS = {
    "fprime": lambda p: so.fsolve(system, p, (p,), lambda x, p: np.eye(2), full_output=True)[0],
    "lm": lambda p: so.root(system, [1, 1], (p,), "lm").x,
    "krylov": lambda p: so.root(system, [1.0, 1.5], (p,), "krylov", tol=1e-10).x,
    "simplex": lambda p: so.minimize(distance, [1, 1], (p,), "Nelder-Mead", tol=1e-9).x,
    "bounded": lambda p: so.minimize(distance, [1, 1], (p,), bounds=[(0.1, None)] * 2, tol=1e-14).x,
    "newton": lambda p: (
        so.minimize(
            pjd.value_and_grad(distance),
            [1, 1],
            (p,),
            "trust-exact",
            True,
            pjd.hessian(distance),
            tol=1e-9,
        ).x
    ),
}


@pytest.mark.parametrize("name", SYSTEMS | METHODS)
def test_systems(name):
    check((SYSTEMS | METHODS)[name], P, crossing, order=2 if name in SYSTEMS else 1)


def test_the_other_fields_of_an_optimum():
    design, data = np.vander(np.arange(4.0), 2), np.array([1.0, 0, 3, 2])

    def f(p):
        fit = so.least_squares(lambda x: design @ x * p[0] - data ** p[1], [0, 0], bounds=(-9, 9))
        best = so.minimize(lambda x: (x[0] - p[0]) ** 2 + p[1] * x[0], 0.0)
        assert fit.success and best.success and best.message and not hasattr(best, "cost")
        return np.array([fit.cost, fit.fun[1], fit.jac[3, 0], best.fun, best.jac[0]])

    def exact(p):
        left = (design @ np.linalg.pinv(design) - np.eye(4)) @ data ** p[1]
        return np.array([left @ left / 2, left[1], 3 * p[0], p[0] * p[1] - p[1] ** 2 / 4, 0])

    check(f, P, exact, order=1)
    spread = lambda p: so.minimize(lambda x: p * x[0] ** 4 + x[0] ** 2 - x[0], 0.0).hess_inv[0, 0]
    with pytest.raises(pjd.DifferentiationError, match="hess_inv"):
        pjd.grad(spread)(1.0)
    compiled = pjd.jit(spread)
    for p in (1.0, 3.0):
        close(compiled(p), spread(p), 1e-4)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses(loss):
    options = {"loss": loss, "ftol": None, "xtol": 1e-14, "gtol": 1e-14}
    f = lambda p: so.least_squares(lambda x: x - [0, p[1], 0.3, 4], 0.2, f_scale=p[0], **options).x
    close(
        pjd.jacobian(f)(np.array(P))[0],
        [(f(P + h) - f(P - h))[0] / 2e-3 for h in 1e-3 * np.eye(2)],
        1e-3,
    )


def test_batches_trees_and_single_precision(mode):
    def solver(c):
        return {"x": np.sqrt(c), "pair": np.array([c, 1 / c])}

    solve = pjd.implicit(lambda s, c: (s["x"] ** 2 - c, s["pair"] * [1, c] - [c, 1]), solver)
    f = lambda c: solve(c)["x"] + solve(c)["pair"][1] + so.brentq(lambda x: x - c, 0, 9)
    c = np.array([1, 4], np.float32)
    for transformed in (pjd.vmap(pjd.grad(f)), pjd.grad(lambda c: np.sum(pjd.vmap(f)(c)))):
        slopes = mode(transformed)(c)
        assert slopes.dtype == np.float32
        close(slopes, 0.5 / np.sqrt(c) - 1 / c**2 + 1, 1e-6)


def test_a_root_in_each_step_of_a_scan():
    def implicit_euler(rate):
        step = lambda y, _: (so.newton(lambda z: z + rate * z - y, y), None)
        return pjd.scan(step, 1.0, length=3)[0]

    close(pjd.hessian(implicit_euler)(0.5), 12 / 1.5**5, 1e-8)


def test_units_do_not_make_a_root_singular():
    f = lambda p: so.fsolve(
        lambda x: [1e9 * (x[0] + 1e-9 * x[1] - p), x[0] - 2e-9 * x[1]], [1, 1e9]
    )
    close(pjd.jacobian(f)(3.0) * [1, 1e-9], np.array([2, 1]) / 3, 1e-9)


def test_a_small_root_that_is_found_roughly_has_an_exact_slope():
    rough = pjd.implicit(lambda x, p: p * x - 1e-9, lambda p: 3e-9 / p)
    close(pjd.grad(rough)(2.0), -1e-9 / 4, 1e-9)
    close(pjd.hessian(rough)(2.0), 1e-9 / 4, 1e-9)


@pytest.mark.parametrize("size", [1e-9, 1e-20])
def test_a_root_below_the_absolute_tolerance_has_all_its_digits(size, mode):
    root = lambda p: so.bisect(lambda x: np.sinh(x) - size * p, -0.1, 1)
    optimum = lambda p: so.minimize(lambda x: (x[0] - size * p) ** 2, [0.0]).x[0]
    for f in (root, optimum):
        close(mode(pjd.grad(lambda p, f=f: np.log(f(p))))(2.0), 0.5, 1e-8)


def test_a_small_root_of_an_equation_that_bends_on_its_scale():
    f = lambda p: so.newton(lambda x: x * x - 0.9e-14 * p, 1.0)
    close(pjd.grad(f)(1.0), math.sqrt(0.9e-14) / 2, 1e-8)


def test_a_small_kink_matters_only_at_the_optimum():
    f = lambda p: so.minimize_scalar(lambda x: (x - p) ** 2 + 1e-8 * abs(x - 5)).x
    close(pjd.grad(f)(4.0), 1.0, 1e-8)
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)kink.*test_roots.py"):
        pjd.grad(f)(5 + 2e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: so.fsolve(lambda x: x * x + p, 1.0)[0], "fsolve did not converge"),
        (lambda p: so.root(lambda x: x * x + p, 1.0).x[0], "root did not converge"),
        (lambda p: so.newton(lambda x: x * x + p, 2.0, disp=False), "newton did not converge"),
        (
            lambda p: so.minimize(lambda x: np.cosh(x[0] - p), 9, options={"maxiter": 1}).fun,
            "iterations",
        ),
        (lambda p: so.least_squares(lambda x: np.exp(x) - p, 9, max_nfev=2).x[0], "not converge"),
        (lambda p: pjd.implicit(lambda x, p: x - p, lambda p: p + 0.1)(p), "did not converge"),
        (lambda p: so.brentq(lambda x: 1 / (x - p), 0, 2.1), "singular|did not converge"),
        (lambda p: so.brentq(lambda x: x**3 - (p - 1), -1, 2, maxiter=999), "singular"),
        (lambda p: so.newton(lambda x: x * x - 2 * x + p, 2.0, maxiter=999), "singular"),
        (lambda p: so.fsolve(lambda x: [x[0] + x[1] - p] * 2, [0.5, 0.5])[0], "singular"),
        (lambda p: so.minimize(lambda x: (x[0] * x[1] - p) ** 2, [1, 2]).x[0], "singular"),
        (lambda p: so.minimize_scalar(lambda x: (x - p / 1e3) ** 2 + abs(x) / 200).x, "kink"),
        (
            lambda p: so.newton(lambda x: x + 1e-3 * x.mean() - p, np.zeros(99))[0],
            "depend on each other",
        ),
    ],
)
def test_failures_name_their_cause_and_line(f, cause):
    for transformed in (pjd.grad(f), pjd.jit(lambda p: pjd.jvp(f, (p,), (1.0,)))):
        with pytest.raises(pjd.DifferentiationError, match=rf"(?s)({cause}).*test_roots.py"):
            transformed(1.0)


def test_scipys_own_errors_may_be_caught():
    def f(p):
        try:
            return so.brentq(lambda x: x * x - p, 0, 3)
        except ValueError:
            return 7 * p

    slope = pjd.jit(pjd.grad(f))
    close([slope(p) for p in (4.0, 16.0, 1.0)], [0.25, 7, 0.5], 1e-9)
    assert len(executables(slope)) == 1


def test_a_write_into_the_solution_leaves_the_report_as_it_was():
    def f(p):
        x, report, _, _ = so.fsolve(lambda x: x**3 - p, np.ones(2), full_output=True)
        x *= 2
        return x + report["fvec"]

    check(f, [0.6, 1.3], lambda p: 2 * np.cbrt(p), order=1)
