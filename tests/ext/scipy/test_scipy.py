"""SciPy's values, and the gradients of finite differences."""

import re

import numpy as np
import pytest
import scipy_expressions
from helpers import ROOT, assert_same, executables, run_python
from scipy import linalg, ndimage, optimize, signal, spatial, special, stats
from scipy.spatial import distance
from scipy_expressions import ELEMENTWISE, OTHERS, function_of, split

import pyjdiff as pjd
from pyjdiff._numpy.handlers import HANDLERS
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import node_of, wrap

COUNTS = np.array([0, 1, 4])
POSITIVE = [[0.7, 1.3, 2.2], [1.9, 0.6, 1.1], [0.3, 0.55, 0.7]]


@pytest.mark.parametrize("expression", ELEMENTWISE + OTHERS)
def test_function(expression):
    f = function_of(expression)

    def loss(x):
        y = f(x[:2], np.exp(x[2]), np.exp(x[3]), 0.5 + np.sin(x[4]) / 3, COUNTS)
        return np.sum(np.sin(y + np.arange(len(y))))  # each place counts differently

    points = x, other = np.random.default_rng(3).uniform(-0.9, 0.9, (2, 5, 3))
    x[:2] += np.sign(x[:2]) * 1.05  # away from the poles of the gamma function
    other[:2] = abs(other[:2]) + 0.3
    directions = np.random.default_rng(4).normal(size=(3, 5, 3))

    def slopes(g, point):
        return [(g(point + 1e-6 * d) - g(point - 1e-6 * d)) / 2e-6 for d in directions]

    compiled = pjd.jit(pjd.value_and_grad(loss))
    results = [pjd.value_and_grad(loss)(x), compiled(x), compiled(other)]
    for point, (value, gradient) in zip((x, x, other), results):
        assert_same(value, loss(point), 1e-10)
        assert_close(np.tensordot(directions, gradient), slopes(loss, point))
    assert len(executables(compiled)) == 1
    assert_same(pjd.vmap(loss)(points), np.array([loss(x), loss(other)]), 1e-10)
    bend = pjd.grad(lambda v: np.sum(pjd.grad(loss)(v) * directions[0]))(other)
    assert_close(bend, slopes(lambda v: compiled(v)[1], other)[0])


@pytest.mark.parametrize("expression", ELEMENTWISE + OTHERS)
def test_float32_beside_constants(expression):
    f = function_of(expression)
    m, (a, b, p) = np.float32([[1.2, -1.7, 0.4], [0.3, 2.1, -0.6]]), np.float32(POSITIVE)
    if "p.sum()" in expression:
        p = np.float32([0.25, 0.125, 0.625])  # SciPy wants a sum of exactly 1
    for g, x in (lambda m: f(m, a, b, p, COUNTS), m), (lambda a: f(m, a, b, p, COUNTS), a):
        assert_same(pjd.jit(g)(x), g(x), 1e-4)


def assert_close(actual, expected):
    scale = max(1, np.max(np.abs(expected)))
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6 * scale, equal_nan=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", [e for e in ELEMENTWISE if "multigammaln" not in e])
def test_edges_of_the_domain_when_compiled(expression):
    f = function_of(expression)
    compiled = pjd.jit(f)
    compiled(np.ones((2, 3)), np.ones(3), np.ones(3), np.full(3, 0.5), np.ones(3))
    rng = np.random.default_rng(0)
    for _ in range(20):
        m = rng.choice([-30.5, -2.0, 0.0, 2.0, 1e3], (2, 3))
        a, b, p, k = rng.choice([-1, 0, 0.5, 1, 3], (4, 3))
        if "logsumexp" in expression:  # without any weight, SciPy's own sum overflows
            a, k = abs(a) + 1.25, abs(k) + np.array([1, 0, 0])
        if "laplace" in expression:
            m = m / 10  # SciPy takes the log of a density that underflows
        args = m, a, b, p, k
        np.testing.assert_allclose(compiled(*args), f(*args), 1e-11, 1e-14, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "expression",
    split("""
    special.gamma(x); special.rgamma(x); special.gammasgn(x); special.loggamma(x); special.erfcx(x)
    special.factorial(x); special.log_ndtr(x); special.entr(x); special.exprel(x); special.ndtri(x)
    special.erfinv(x); special.erfcinv(x); special.softplus(x); special.huber(1, x)
    special.boxcox(x, 0.5); special.boxcox1p(x, 0); special.rel_entr(x, 2); special.betaln(x, 0)
    special.softmax(np.stack([x, -x, np.ones_like(x)]), 0); stats.cauchy.logpdf(x)
    stats.norm.logcdf(x); stats.logistic.logpdf(x); stats.uniform.pdf(x); stats.expon.logpdf(x)
    stats.lognorm.logpdf(x, 1); stats.invgamma.logpdf(x, 2); stats.norm.logpdf(1, 0, x)
    """),
)
def test_extremes_when_compiled(expression):
    f = eval(f"lambda x: {expression}")
    sizes = [0, 1e-300, 1e-20, 0.09, 0.11, 0.49, 0.51, 1 - 1e-15, 1, 1.99, 4.9, 5.1, 7, 25.5, 150.5]
    x = np.array([*sizes, 1e200, np.inf, np.nan])
    x, compiled = np.concatenate([x, -x]), pjd.jit(f)
    compiled(np.full_like(x, 0.5))
    np.testing.assert_allclose(
        compiled(x), f(x), 1e-12, 1e-16 if "loggamma" in expression else 1e-305
    )


def test_derivatives_in_the_tails(mode):
    z = np.array([-30.0, -6.0, -0.1, 0.0, 3.0])
    slope = mode(pjd.vmap(pjd.grad(special.ndtri)))(special.ndtr(z))
    np.testing.assert_allclose(slope, 1 / stats.norm.pdf(z), 1e-11)
    assert mode(pjd.grad(special.log_ndtr))(-1e8) == pytest.approx(1e8, rel=1e-14)
    assert mode(pjd.grad(pjd.grad(special.log_ndtr)))(-1e8) == pytest.approx(-1, rel=1e-14)
    third = mode(pjd.grad(pjd.grad(pjd.grad(special.erfinv))))(0.0)
    assert third == pytest.approx(np.pi**1.5 / 4, rel=1e-13)


def test_slopes_through_zeros(mode):
    def f(v):
        masses = stats.poisson.pmf(1, v[0]) + stats.binom.pmf(0, 4, v[1]) + stats.gamma.pdf(v[2], 2)
        return masses + special.rgamma(v[3] - 3) + special.exprel(v[4]) + special.boxcox(v[5], 1)

    assert_same(mode(pjd.grad(f))(np.zeros(6)), np.array([1, -4, 1, -6, 0.5, 1]))


def test_whole_numbers_stay_whole_when_compiled():
    f = pjd.jit(lambda n: (special.factorial(n), special.comb(n, 3)))
    assert [f(n) for n in (4, 5, 12)] == [(24, 4), (120, 10), (479001600, 220)]


def test_methods_bound_outside(mode):
    assert mode(pjd.grad(stats.norm(1, 2).logpdf))(3.0) == pytest.approx(-0.5)
    product = scipy_expressions.SPARSE_MATRIX.dot
    assert_same(mode(pjd.jacobian(product))(np.ones(3)), product(np.eye(3)))


def test_solvers_run_on_constants(mode):
    def f(v):
        slope = optimize.curve_fit(lambda t, c: c * t, [1, 2], [2, 4])[0][0]
        return v * slope * optimize.brentq(lambda y: y - 3, 0, 9)

    assert mode(pjd.grad(f))(1.0) == pytest.approx(6)


def test_frozen_distributions_and_later_writes(mode):
    def f(v):
        mean = np.zeros(2)  # SciPy's distributions keep the array itself
        univariate = stats.norm(mean)
        mean[0] = v
        multivariate = stats.multivariate_normal(mean, np.eye(2), False, 0)
        mean[1] = v
        densities = np.sum(univariate.logpdf(1.0)) + multivariate.logpdf([1.0, 5.0])
        return densities + v * stats.norm(2.0).mean()

    assert f(0.25) == pytest.approx(mode(pjd.value_and_grad(f))(0.25)[0])
    assert mode(pjd.grad(f))(0.25) == pytest.approx(2 * 0.75 + (0.75 + 4.75) + 2)


@pytest.mark.parametrize(
    ("expression", "bad"),
    [
        ("stats.multivariate_normal.logpdf([0, 0], [0, 1], x)", [1, 1e-12]),
        ("stats.dirichlet.logpdf(x, [1, 2])", [0.5, 0.6]),
        ("special.multigammaln(x + 1, 2)", [-0.7, 1]),
        ("distance.cityblock([0, 1], [1, 0], x)", [-1, 1]),
        ("distance.squareform(x * (1 - np.eye(2)))", [1, 2]),
        ("signal.lfilter([1], x, [1, 2])", [0, 1]),
        ("linalg.solve(np.diag(x), [1, 1], assume_a='pos')", [1, -1]),
        ("linalg.norm(x)", [np.inf, 1]),
    ],
)
def test_raises_as_scipy_does_when_compiled(expression, bad):
    compiled = pjd.jit(eval(f"lambda x: {expression}", vars(scipy_expressions)))
    compiled(np.array([0.5, 0.5]))
    with pytest.raises(ValueError):
        compiled(np.array(bad, float))


def test_polygamma_is_scipys():
    x = np.concatenate([np.linspace(-7.3, 30, 200), [1e-8, 1e8]])
    f = pjd.jit(lambda n, x: wrap(bind("polygamma", (node_of(n), node_of(x)))))
    for order in range(5):
        expected = special.polygamma(order, x)
        np.testing.assert_allclose(f(np.array(order, float), x), expected, 1e-10, 1e-13)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_and_infinities(mode):
    gradient = mode(pjd.grad(lambda v: special.xlogy(v[0], v[1]) + special.xlogy(0, v[2])))
    assert_same(gradient(np.array([0.0, 2.0, 0.0])), np.array([np.log(2), 0, 0]))
    extreme = np.array([-np.inf, 1e4, 1e4])
    assert_same(mode(pjd.grad(special.logsumexp))(extreme), np.array([0, 0.5, 0.5]))
    assert_same(mode(pjd.grad(lambda v: np.sum(special.expit(v))))(extreme), np.zeros(3))


def test_large_arguments_do_not_cancel():
    large = np.array([30.0, 1e7, 1e13, 1e100])
    assert_same(
        pjd.vmap(lambda df: stats.t.logpdf(1.0, df))(large), stats.t.logpdf(1.0, large), 1e-8
    )
    assert abs(pjd.grad(lambda log_df: stats.t.logpdf(1.0, np.exp(log_df)))(35.0)) < 1e-12
    slope = pjd.grad(lambda a: special.betaln(a, 0.5))(np.float32(1e6))
    assert slope == pytest.approx(-0.5e-6, rel=1e-5)


def test_linear_algebra_raises_as_scipy_does():
    f = pjd.jit(lambda a: linalg.solve_triangular(a, np.ones(2)))
    f(np.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        f(np.diag([1.0, 0.0]))
    with pytest.raises(ValueError, match="infs or NaNs"):
        f(np.array([[1.0, 0.0], [np.nan, 1.0]]))


def test_float32_stays_float32(mode):
    x = np.array([0.5, 3], "f4")
    value, gradient = mode(pjd.value_and_grad(lambda v: np.sum(special.gammaln(v))))(x)
    assert_same((value, gradient), (np.sum(special.gammaln(x)), special.digamma(x)))


def test_every_handler_is_tested_and_in_the_manual():
    pjd.grad(lambda x: linalg.norm([x]))(1.0)
    page = (ROOT / "docs/reference/scipy-coverage.md").read_text()
    tested = " ".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for module in (linalg, signal, ndimage, spatial, distance):
        members = {name: vars(module).get(name) for name in module.__all__}
        for name in [name for name, f in members.items() if callable(f) and f in HANDLERS]:
            assert f"`{name}`" in page and re.search(rf"\.{name}\b", tested), name


def test_scipy_is_not_imported_unless_the_user_does():
    done = run_python("""
        import sys, numpy as np, pyjdiff as pjd
        pjd.jit(pjd.grad(lambda x, y: x * np.hanning(y)[1]))(1.0, 3)
        print("scipy" in sys.modules)
    """)
    assert done.stdout == "False\n"
