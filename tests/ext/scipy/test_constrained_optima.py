"""Optima with active bounds and constraints, against closed forms and enumerated active sets."""

import itertools

import numpy as np
import pytest
from helpers import executables
from scipy import optimize as so
from scipy import sparse
from solver_checks import check, close, differences

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("ignore:delta_grad")
HERE = "test_constrained_optima.py"


def test_an_active_bound():
    def second(a):
        misfit = lambda x: (x[0] + a) ** 2 + (x[1] - x[0] - 2 * a) ** 2
        return so.minimize(misfit, [1.0, 1.0], bounds=[(0, None), (0, None)]).x[1]

    close(pjd.grad(second)(1.5), 2.0, 1e-9)


def test_a_budget():
    def share(risk):
        rule = {"type": "eq", "fun": lambda w: w[0] + w[1] - 1}
        variance = lambda w: risk * w[0] ** 2 + w[1] ** 2
        return so.minimize(variance, [0.5, 0.5], constraints=rule, tol=1e-12).x[0]

    close(pjd.grad(share)(3.0), -1 / 16, 1e-9)


@pytest.mark.parametrize(
    "method", "L-BFGS-B TNC Powell Nelder-Mead SLSQP trust-constr COBYLA COBYQA".split()
)
def test_each_method_with_a_bound_that_moves(method):
    def f(p):
        bowl = lambda x: (x[0] - 2) ** 2 + (x[1] - p[0] * x[0]) ** 2
        return so.minimize(bowl, [0.5, 0.5], method=method, bounds=so.Bounds(0, [p[1], 9])).x

    close(pjd.jacobian(f)(np.array([0.8, 1.5])), np.array([[0, 1], [1.5, 0.8]]), 1e-8)


DISCS = {
    "dict": lambda r: {"type": "ineq", "fun": lambda x, r: r**2 - x @ x, "args": (r,)},
    "closure": lambda r: so.NonlinearConstraint(lambda x: x @ x / r**2, -np.inf, 1),
    "limit": lambda r: [so.NonlinearConstraint(lambda x: x @ x, 0.1, r**2, hess=lambda x, v: 0)],
    "generator": lambda r: ({"type": "eq", "fun": lambda x: x @ x - r**2} for _ in range(1)),
}


@pytest.mark.parametrize(
    ("method", "form"),
    [
        ("SLSQP", "closure"),
        ("COBYLA", "dict"),
        ("COBYQA", "dict"),
        ("trust-constr", "limit"),
        (None, "generator"),
    ],
)
def test_a_linear_objective_on_a_disc(method, form):
    """Only the constraint reads the radius, and only its curvature holds the optimum."""
    f = lambda r: (
        so.minimize(
            lambda x: -3 * x[0] - 4 * x[1], [0.5, 0.5], method=method, constraints=DISCS[form](r)
        ).x
    )
    close(pjd.jacobian(f)(2.0), np.array([0.6, 0.8]), 1e-8)


def test_a_curved_constraint_and_its_multiplier_to_second_order():
    def f(p):
        rules = [DISCS["dict"](p[1]), {"type": "eq", "fun": lambda x: x[2]}]
        gain = lambda x: -p[0] * x[0] - x[1] + 2 * x[2]
        best = so.minimize(gain, [0.5, 0.5, 0], constraints=rules, tol=1e-10)
        return np.array([*best.x, best.fun, *best.multipliers])

    def exact(p):
        slope, radius = np.hypot(p[0], 1), p[1]
        x = np.array([p[0], 1, 0]) * radius / slope
        return np.array([*x, -radius * slope, 2, slope / radius / 2])

    check(f, [0.7, 1.3], exact)


def enumerated(curvature, slope, rows, low, high):
    """The optimum of a convex program whose first row is an equality, and the sides of its rows."""
    size = len(slope)
    for others in itertools.product((0, -1, 1), repeat=len(rows) - 1):
        sides = np.array([1, *others])
        limits, active = np.where(sides > 0, high, low)[sides != 0], rows[sides != 0]
        if len(active) > size or np.isinf(limits).any():
            continue
        matrix = np.block([[curvature, active.T], [active, np.zeros((len(active),) * 2)]])
        if np.linalg.matrix_rank(matrix) == len(matrix):
            x, multipliers = np.split(np.linalg.solve(matrix, np.append(-slope, limits)), [size])
            is_feasible = np.all((rows @ x > low - 1e-9) & (rows @ x < high + 1e-9))
            if is_feasible and np.all((multipliers * sides[sides != 0])[1:] > 0):
                return sides
    raise AssertionError("The program has no solution.")


def random_program(p, stiffness):
    root, rows = p[:9].reshape(3, 3), p[9:18].reshape(3, 3)
    low = np.array([0.1 * p[21], -np.inf, -np.inf, *(-1 - p[24:27] ** 2)])
    high = np.array([0.1 * p[21], *(0.5 + p[22:24] ** 2), np.inf, 1, 1 + p[27] ** 2])
    curvature = stiffness * (root @ root.T + np.eye(3))
    return curvature, 5 * p[18:21], np.vstack([rows, np.eye(3)]), low, high


def by_minimize(p, method="SLSQP"):
    curvature, slope, rows, low, high = random_program(p, 1)
    rules = [so.LinearConstraint(rows[i], low[i], high[i]) for i in (slice(1), slice(1, 3))]
    cost, bounds = lambda x: x @ curvature @ x / 2 + slope @ x, so.Bounds(low[3:], high[3:])
    best = so.minimize(cost, np.zeros(3), method=method, bounds=bounds, constraints=rules)
    return np.append(best.x, best.fun)


def by_linprog(p):
    _, slope, rows, low, high = random_program(p, 0)
    bounds = np.column_stack([low[3:], np.minimum(high[3:], 50)])
    best = so.linprog(slope, rows[1:3], high[1:3], rows[:1], high[:1], bounds)
    bound = best.lower.marginals + best.upper.marginals
    return np.r_[best.x, best.fun, best.slack, best.eqlin.marginals, best.ineqlin.marginals, bound]


def on_active_set(p, stiffness):
    """The exact results near `p`, and the sides of the rows there."""

    def program(p):
        *rest, high = random_program(p, stiffness)
        return *rest, high if stiffness else np.minimum(high, 50)

    sides = enumerated(*program(p))

    def exact(p):
        curvature, slope, rows, low, high = program(p)
        limits, active = np.where(sides > 0, high, low)[sides != 0], rows[sides != 0]
        matrix = np.block([[curvature, active.T], [active, np.zeros((len(active),) * 2)]])
        x, multipliers = np.split(np.linalg.solve(matrix, np.append(-slope, limits)), [3])
        marginals = np.zeros(6)
        marginals[sides != 0] = -multipliers
        results = np.r_[x, x @ curvature @ x / 2 + slope @ x]
        return results if stiffness else np.r_[results, (high - rows @ x)[1:3], marginals]

    return exact, tuple(sides)


@pytest.mark.parametrize(("f", "stiffness"), [(by_minimize, 1), (by_linprog, 0)])
def test_one_trace_serves_random_programs_with_any_active_set(f, stiffness):
    rng = np.random.default_rng(0)
    points, direction = rng.normal(size=(8, 28)), rng.normal(size=28)
    weights = rng.normal(size=len(f(points[0])))
    loss = lambda p: weights @ f(p)
    both = pjd.jit(lambda p: (f(p), *pjd.jvp(pjd.grad(loss), (p,), (direction,))))
    gradients, seen = [], set()
    for p in points:
        exact, sides = on_active_set(p, stiffness)
        slopes = lambda p, exact=exact: weights @ differences(exact, p, 1e-4)
        value, gradient, change = both(p)
        close(value, exact(p), 2e-3)
        close(gradient, slopes(p), 1e-6)
        close(change, (slopes(p + 1e-5 * direction) - slopes(p - 1e-5 * direction)) / 2e-5, 1e-3)
        gradients.append(slopes(p)), seen.add(sides)
    assert len(executables(both)) == 1 and len(seen) > 4
    close(pjd.vmap(pjd.grad(loss))(points[:3]), np.array(gradients[:3]), 1e-6)


def test_an_interior_point_method_on_random_programs():
    slopes = pjd.jit(pjd.jacobian(lambda p: by_minimize(p, "trust-constr")))
    for p in np.random.default_rng(1).normal(size=(4, 28)):
        close(slopes(p), differences(on_active_set(p, 1)[0], p, 1e-4), 1e-6)


CLIPPED = {
    "trust-constr": lambda a, top: so.minimize(
        lambda x: (x[0] - a) ** 2, [0.5], method="trust-constr", bounds=[(0, top)]
    ).x[0],
    "trf": lambda a, top: so.least_squares(lambda x: x - a, 0.5, bounds=(0, top)).x[0],
    "scalar": lambda a, top: so.minimize_scalar(lambda x: (x - a) ** 2, bounds=(0, top)).x,
    "lsq_linear": lambda a, top: so.lsq_linear([[1.0], [2.0]], [a, 2 * a], (0, top)).x[0],
}


@pytest.mark.parametrize("name", CLIPPED)
def test_a_bound_is_told_from_an_optimum_just_inside_it(name):
    slopes = pjd.jit(pjd.grad(CLIPPED[name], (0, 1)))
    for a, expected in (2.0, (0, 1)), (1 + 1e-7, (0, 1)), (1 - 1e-7, (1, 0)), (-1e-7, (0, 0)):
        assert slopes(a, 1.0) == pytest.approx(expected)
    for a in (1.0, 0.0):
        with pytest.raises(pjd.DifferentiationError, match=rf"(?s)degenerate.*zero mult.*{HERE}"):
            slopes(a, 1.0)
    assert pjd.jit(CLIPPED[name])(1.0, 1.0) == pytest.approx(1, 1e-2)


@pytest.mark.parametrize(("unit", "worth"), [(1e-6, 1), (1e6, 1e-9), (1, 1e9)])
def test_units_make_no_vertex_degenerate(unit, worth):
    def f(p):
        rows = np.array([[1, 2 / unit], [3, 1 / unit]]) * [[1], [1e4]]
        return so.linprog([-worth * 1e3, -worth * 1e3 / unit], rows, p * [1, 1e4]).x / [1, unit]

    if unit * 1e-6 > worth:
        worth = 1.0  # below HiGHS's own tolerance
    close(pjd.jacobian(f)(np.array([4.0, 6.0])), np.linalg.inv([[1, 2], [3, 1]]), 1e-8)


def test_functions_that_end_at_their_bounds():
    def entropy(a):
        cost = lambda x: x[0] * np.log(x[0]) + a * x[0]
        return so.minimize(cost, [0.5], method="trust-constr", bounds=so.Bounds(0, 1, True)).x[0]

    close(pjd.grad(entropy)(14.0), -np.exp(-15), 1e-6)
    concave = lambda top: so.fminbound(lambda x: -(x**2), 0, top)
    close(pjd.grad(concave)(2.0), 1.0, 1e-9)


def test_a_method_that_ignores_its_bounds():
    f = lambda a: so.minimize(lambda x: (x[0] - a) ** 2, 0, method="BFGS", bounds=[(0, 1)]).x[0]
    with pytest.warns(RuntimeWarning, match="cannot handle bounds"):
        close(pjd.grad(f)(2.0), 1.0, 1e-9)


def test_outside_constraints_are_read_on_each_call():
    limits, level = so.Bounds([0.0, 0.0], [1.0, 9.0]), {"sum": 3.0}
    rule = so.NonlinearConstraint(lambda x: x[0] + x[1] - level["sum"], 0, 0)
    best = lambda: so.minimize(lambda x: x @ x, [0.5, 0.5], bounds=limits, constraints=rule).x[1]
    slope = pjd.jit(pjd.grad(lambda a: a * best()))
    close(slope(1.0), 2.0, 1e-6)
    limits.ub[0] = 0.5
    close(slope(1.0), 2.5, 1e-6)
    level["sum"] = 4.0
    close(slope(1.0), 3.5, 1e-6)
    rule.lb = rule.ub = 1.0
    close(slope(1.0), 4.5, 1e-6)


def test_rosen_is_traced():
    x = np.array([0.3, 1.2, -0.4])
    close(pjd.grad(so.rosen)(x), so.rosen_der(x), 1e-12)
    close(pjd.jacobian(so.rosen_der)(x), so.rosen_hess(x), 1e-12)
    f = lambda top: so.minimize(so.rosen, [0, 0], bounds=[(None, top), (None, None)]).x[1]
    close(pjd.grad(f)(0.5), 1.0, 1e-8)


def assignment(costs, totals=(1.0,) * 6):
    sums = sparse.vstack([sparse.kron(*pair) for pair in itertools.permutations(FACTORS)])
    return so.linprog(costs, A_eq=sums, b_eq=totals, bounds=(0, 1))


FACTORS = np.eye(3), np.ones((1, 3))
COSTS = np.array([4.0, 1, 3, 2, 0, 5, 3, 2, 2.5])


def test_redundant_constraints_that_stay_put_leave_the_derivative_in_the_costs(mode):
    chosen = np.array([0.0, 1, 0, 1, 0, 0, 0, 0, 1])
    close(mode(pjd.grad(lambda c: assignment(c).fun + assignment(c).x[0]))(COSTS), chosen, 1e-9)

    def corner(gains):
        budget = {"type": "eq", "fun": lambda w: np.sum(w) - 1}
        loss = lambda w: w @ w / 2 - gains @ w
        return so.minimize(loss, np.ones(3) / 3, bounds=[(0, 1)] * 3, constraints=budget).fun

    slopes = mode(pjd.grad(corner))
    close(slopes(np.array([5.0, 1, 2])), np.array([-1.0, 0, 0]), 1e-9)
    close(slopes(np.array([5.0, 1, 4.5])), np.array([-0.75, 0, -0.25]), 1e-9)


def tied(limit):
    return so.linprog([-1, -1], [[1, 1]], [limit])


def test_a_tie_leaves_the_derivative_of_the_value_in_the_limits(mode):
    close(mode(pjd.grad(lambda b: tied(b).fun))(1.0), -1.0, 1e-12)


def test_marginals_without_a_gradient_are_scipys():
    marginals = lambda c: assignment(c).eqlin.marginals
    close(pjd.jit(marginals)(COSTS), marginals(COSTS), 1e-12)


def within(rules, objective=lambda x: x @ x, start=(2.0, 2.0), **options):
    rules = [{"type": "ineq", "fun": rule} for rule in rules]
    return so.minimize(objective, start, constraints=rules, **options).x[0]


def cut_short(method):
    bounds = so.Bounds(-9, 9)
    options = {"maxfun" if method == "TNC" else "maxiter": 4 if method == "COBYLA" else 1}
    return lambda p: (
        so.minimize(
            lambda x: np.cosh(x[0] - p) + x[1] ** 4,
            [5, 3],
            (),
            method,
            bounds=bounds,
            options=options,
        ).fun
    )


FAILURES = {
    "zero multiplier": (lambda p: within([lambda x: x[0] - p + 1]), "row 0 of constraint 0.*zero"),
    "equal bounds": (
        lambda p: so.minimize(lambda x: (x - 1) @ (x - 1), [1, 0], bounds=[(p, 1), (0, 9)]).x[0],
        "element 0 is active with a zero",
    ),
    "twice": (lambda p: within([lambda x: x[0] - p, lambda x: 2 * x[0] - 2]), "depends on"),
    "three lines": (
        lambda p: so.linprog([-1, -1], [[1, 1]], [2 * p], bounds=(0, 1)).fun,
        "dual. are not unique",
    ),
    "tangent": (
        lambda p: within([lambda x: x[0] - 1, lambda x: x[0] - 1 - x[1] ** 2], lambda x: p * x @ x),
        "degenerate",
    ),
    "tied costs": (lambda p: so.linprog([-p, -1], [[1, 1]], [1]).fun, "degenerate.*not unique"),
    "tied solution": (lambda p: tied(p).x[0], "degenerate.*solution is not unique"),
    "tied assignment": (lambda p: assignment(p * np.ones(9)).fun, "degenerate.*not unique"),
    "totals": (lambda p: assignment(COSTS, np.r_[p, np.ones(5)]).fun, "degenerate.*depends on"),
    "dual": (lambda p: assignment(p * COSTS).eqlin.marginals[0], "degenerate.*dual"),
    "flat": (lambda p: within([lambda x: x[0] - p], lambda x: x[0] ** 2), "reduced Hessian"),
    "exact fit": (lambda p: so.nnls(np.tri(2), [p, 1])[0][0], "element 1 is active with a zero"),
    "kink": (
        lambda p: within([lambda x: p - np.sum(abs(x))], lambda x: np.sum((x - [3, 0.1]) ** 2)),
        "kink|converge",
    ),
    "loose": (
        lambda p: within([lambda x: x[0] - p], lambda x: 1e-9 * x @ x),
        "did not converge",
    ),
    "no point": (lambda p: within([lambda x: x[0] - p, lambda x: -x[0]]), "did not converge"),
    "infeasible": (lambda p: so.linprog([1], [[1]], [-p]).fun, "did not converge.*infeasible"),
    "unbounded": (lambda p: so.linprog([-p]).fun, "did not converge.*unbounded"),
    "integers": (lambda p: so.linprog([-p], [[2]], [3], integrality=1).fun, "integrality"),
    "scalar": (
        lambda p: so.minimize_scalar(np.cosh, bounds=(-9, p), options={"maxiter": 2}).x,
        "did not converge",
    ),
    **{
        method: (cut_short(method), "did not converge")
        for method in "L-BFGS-B TNC Powell Nelder-Mead SLSQP trust-constr COBYLA COBYQA".split()
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAILURES)
def test_failures_name_their_cause_and_line(name):
    f, cause = FAILURES[name]
    for transformed in (pjd.grad(f), pjd.jit(lambda p: pjd.jvp(f, (p,), (1.0,)))):
        with pytest.raises(pjd.DifferentiationError, match=rf"(?s)({cause}).*{HERE}"):
            transformed(1.0)


@pytest.mark.parametrize("bounds", [None, [(-5, 5)]])
def test_a_maximum_is_refused_only_where_it_is_used(bounds):
    def found(a, start):
        return so.minimize(lambda x: (x[0] ** 2 - a) ** 2, [start], bounds=bounds, tol=1e-10)

    slope = pjd.jit(pjd.grad(lambda a, start: found(a, start).x[0]))
    close(slope(4.0, 1.5), 0.25, 1e-6)
    with pytest.raises(pjd.DifferentiationError, match=f"(?s)saddle point.*{HERE}"):
        slope(4.0, 0.0)
    best = lambda a: min(found(a, 0.0), found(a, 1.5), key=lambda result: result.fun).x[0]
    close(pjd.grad(best)(4.0), 0.25, 1e-6)
