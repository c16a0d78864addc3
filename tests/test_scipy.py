"""SciPy's values, and the gradients of finite differences."""

import numpy as np
import pytest
from helpers import ROOT, assert_differentiates, assert_same, run_python
from scipy import linalg, special, stats

import pyjdiff as pjd
from pyjdiff._numpy.dispatch import HANDLERS
from pyjdiff._tracing.tape import bind
from pyjdiff._tracing.tracer import node_of, wrap

# `m` is a real matrix, `a` and `b` are positive vectors, `p` a vector in (0, 1) and `k` counts.
EXPRESSIONS = """
special.erf(m); special.erfc(m); special.ndtr(m); special.gammaln(m); special.digamma(m)
special.expit(m); special.log_expit(m); special.logit(p); special.expm1(m); special.log1p(a)
special.betaln(a, b); special.xlogy(m, a); special.xlogy(k, a); special.xlog1py(m, a)
special.logsumexp(m); special.logsumexp(m, 1, keepdims=True); special.logsumexp(m, axis=1, b=a * k)
special.logsumexp([a[0], b[0]]); special.softmax(m, axis=0); special.log_softmax(m)
stats.norm.logpdf(m, a, b); stats.norm.pdf(m, scale=b); stats.cauchy.logpdf(m, loc=a)
stats.laplace.logpdf(m, a, b); stats.expon.logpdf(a, scale=b); stats.t.logpdf(m, a, p, b)
stats.t.logpdf(m, df=np.inf); stats.lognorm.logpdf(a, b, scale=p); stats.gamma.logpdf(a, b, 0, p)
stats.beta.logpdf(p, a, b=b); stats.poisson.logpmf(k, a); stats.binom.logpmf(k, 5, p)
stats.bernoulli.logpmf(k > 0, p); special.betaln(a, 90 * b)
linalg.solve(square(m, a), b); linalg.solve(square(m, a), m.T, assume_a="pos")
linalg.inv(square(m, a))
linalg.solve_triangular(square(m, a), b, lower=True); linalg.cholesky(square(m, a))
linalg.solve_triangular(square(m, a), m.T, "T", False, True); linalg.cho_factor(square(m, a))[0]
linalg.cho_solve(linalg.cho_factor(square(m, a), lower=True), b); np.linalg.norm(m, "nuc")
"""
CASES = [text.strip() for text in EXPRESSIONS.replace("\n", ";").split(";") if text.strip()]
COUNTS = np.array([0, 1, 4])


def square(m, a):
    """Not symmetric, but either triangle is that of a positive definite matrix."""
    return np.diag(a * a + 4) + np.tanh(np.outer(m[0], m[1]))


def function_of(expression):
    return eval(f"lambda m, a, b, p, k: {expression}")


@pytest.mark.parametrize("expression", CASES)
def test_function(expression):
    f = function_of(expression)

    def loss(x):
        return np.sum(np.sin(f(x[:2], np.exp(x[2]), np.exp(x[3]), 0.5 + np.sin(x[4]) / 3, COUNTS)))

    x, other = np.random.default_rng(3).uniform(-0.9, 0.9, (2, 5, 3))
    x[:2] += np.sign(x[:2]) * 1.05  # away from the poles of the gamma function
    other[:2] = abs(other[:2]) + 0.3
    assert_differentiates(loss, x, other)
    pjd.check_grads(loss, (other,), order=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", CASES)
def test_edges_of_the_domain_when_compiled(expression):
    f = function_of(expression)
    compiled = pjd.jit(f)
    compiled(np.ones((2, 3)), np.ones(3), np.ones(3), np.full(3, 0.5), np.ones(3))
    rng = np.random.default_rng(0)
    for _ in range(20):
        m, (a, b, p, k) = (
            rng.choice([-30.5, 0.0, 2.0, 1e3], (2, 3)),
            rng.choice([-1, 0, 0.5, 1, 3], (4, 3)),
        )
        if "b=a * k" in expression:
            a, k = abs(a) + 1, abs(k) + np.array([1, 0, 0])
        if "betaln" in expression:
            a, b = abs(a) + 0.5, abs(b) + 0.5
        if "laplace" in expression:
            m = m / 10  # SciPy takes the log of a density that underflows
        args = m, a, b, p, k
        np.testing.assert_allclose(compiled(*args), f(*args), 1e-11, 1e-14, strict=True)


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


def test_density_that_vanishes_at_an_edge_is_refused():
    with pytest.raises(pjd.DifferentiationError, match="pmf has no"):
        pjd.grad(lambda rate: stats.poisson.pmf(1, rate))(0.0)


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
    pjd.grad(lambda x: stats.norm.logpdf(special.erf(x)))(0.0)
    page = (ROOT / "docs/scipy.md").read_text()
    for f in [f for f, handler in HANDLERS.items() if "_scipy" in handler.__module__]:
        name = getattr(getattr(f, "__self__", None), "name", f.__name__).replace("psi", "digamma")
        assert f"`{name}`" in page and (f".{name}(" in EXPRESSIONS or f".{name}." in EXPRESSIONS)


def test_scipy_is_not_imported_unless_the_user_does():
    done = run_python("""
        import sys, numpy as np, pyjdiff as pjd
        pjd.jit(pjd.grad(lambda x, y: x * np.i0(y)))(1.0, 2.0)
        print("scipy" in sys.modules)
    """)
    assert done.stdout == "False\n"
