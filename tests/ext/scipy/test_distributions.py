"""Quantiles, truncated distributions, and those whose code in SciPy is traced."""

import mpmath as mp
import numpy as np
import pytest
from helpers import executables
from scipy import integrate, special, stats

import pyjdiff as pjd


def differences(f, x, h=1e-4):
    def central(h):
        return np.array([(f(x + step) - f(x - step)) / (2 * h) for step in h * np.eye(len(x))])

    return (4 * central(h) - central(2 * h)) / 3


def assert_slopes(f, x, mapped=True):
    """Without `jit`, with it at another point too, and for a batch."""
    x = np.array(x, float)
    points, compiled = np.array([x, x * 1.01]), pjd.jit(pjd.value_and_grad(f))
    expected = [differences(f, point) for point in points]
    np.testing.assert_allclose(pjd.grad(f)(x), expected[0], 1e-6, 1e-8)
    for point, slope in zip(points, expected):
        value, gradient = compiled(point)
        np.testing.assert_allclose([value, *gradient], [f(point), *slope], 1e-6, 1e-8)
    assert len(executables(compiled)) == 1
    if mapped:
        values, gradients = pjd.vmap(pjd.value_and_grad(f))(points)
        np.testing.assert_allclose(values, list(map(f, points)), 1e-10)
        np.testing.assert_allclose(gradients, expected, 1e-6, 1e-8)


SHAPES = {
    "norm": [],
    "lognorm": [0.6],
    "gamma": [2.3],
    "chi2": [0.7],
    "beta": [2.3, 0.6],
    "t": [3.5],
    "f": [4.5, 7.2],
    "expon": [],
    "cauchy": [],
    "weibull_min": [1.7],
    "gumbel_r": [],
    "logistic": [],
    "uniform": [],
    "genextreme": [-0.2],
    "genpareto": [0.3],
    "invgauss": [0.8],
    "truncnorm": [-0.5, 2.0],
    "truncexpon": [2.5],
    "truncpareto": [1.5, 4.0],
    "truncweibull_min": [1.5, 0.3, 2.0],
}


@pytest.mark.parametrize("name", SHAPES)
def test_quantiles(name):
    d = getattr(stats, name)
    assert_slopes(
        lambda t: d.ppf(*t) + 2 * d(*t[1:]).isf(t[0] / 3),
        [0.3, *SHAPES[name], 0.4, 1.3],
        name != "invgauss",
    )


@pytest.mark.parametrize("name", [name for name in SHAPES if name.startswith("trunc")] + ["rice"])
def test_densities_and_tails(name):
    d, x = getattr(stats, name), np.array([-9, 1.9, 2.2, 9])

    def f(t):
        return np.sum(d.pdf(x, *t) + x * d.cdf(x, *t)) + d.logpdf(2, *t) + d.logsf(2, *t)

    assert_slopes(f, [*SHAPES.get(name, [0.8]), 0.4, 1.3])


def test_summaries():
    def f(t):
        d = stats.gamma(*t)
        return d.mean() + 2 * d.std() + 3 * d.entropy() + d.interval(0.9)[1] + d.median()

    assert_slopes(f, [2.3, 0.4, 1.3])
    assert_slopes(lambda t: stats.nbinom.mean(*t) + stats.nbinom.var(*t), [2.3, 0.4], False)


def test_a_shape_of_zero():
    """SciPy has a formula of its own for it, without the shape."""
    gumbel = -np.log(-np.log(0.9))
    assert np.isclose(pjd.grad(lambda c: stats.genextreme.ppf(0.9, c))(0.0), -(gumbel**2) / 2)


def test_a_truncated_normal_far_out():
    def mass(mean, start):
        return mp.erfc((start - mean) / mp.mpf(0.5) / mp.sqrt(2))

    def peer(mean):
        return -2 * (0.1 - mean) ** 2 + mp.log(mass(mean, 0.1)) - 2 * mp.log(mass(mean, 0))

    def f(mean):
        shapes = -mean / 0.5, np.inf, mean, 0.5
        return stats.truncnorm.logpdf(0.1, *shapes) + stats.truncnorm(*shapes).logsf(0.1)

    both = pjd.jit(pjd.value_and_grad(pjd.grad(f)))
    for mean in -300.0, 0.0, 5.0, -8.0:
        with mp.workdps(40):
            expected = [float(mp.diff(peer, mean, order)) for order in (1, 2)]
        np.testing.assert_allclose(both(mean), expected, 1e-9, 1e-9)
    np.testing.assert_allclose(pjd.grad(f)(-8.0), expected[0], 1e-9)


def test_the_quantile_of_a_truncated_normal_far_out():
    assert_slopes(lambda t: stats.truncnorm.ppf(t[0], t[1], np.inf) - t[1], [0.3, 30])
    assert_slopes(lambda t: stats.truncnorm.isf(t[0], t[1], t[2]), [0.3, -12, -11.9])


#: An inverse, the function that it inverts, and shapes to try.
INVERSES = [
    (special.gammaincinv, lambda a, x: mp.gammainc(a, 0, x, True), [(0.3,), (40.0,)]),
    (special.gammainccinv, lambda a, x: mp.gammainc(a, x, mp.inf, True), [(2.5,)]),
    (special.betaincinv, lambda a, b, x: mp.betainc(a, b, 0, x, True), [(0.7, 30.0), (4.0, 2.0)]),
    (special.betainccinv, lambda a, b, x: mp.betainc(b, a, 0, 1 - x, True), [(3.0, 40.0)]),
    (special.stdtrit, lambda n, t: mp.betainc(n / 2, 0.5, 0, n / (n + t * t), True) / 2, [(3.5,)]),
]


@pytest.mark.parametrize(("inverse", "peer", "shapes"), INVERSES)
def test_inverses_far_out(inverse, peer, shapes):
    slope = pjd.jit(pjd.grad(lambda t: inverse(*t)))
    for t in (np.array([*shape, p]) for shape in shapes for p in (1e-40, 0.4)):
        with mp.workdps(40):
            *_, x = point = [*map(mp.mpf, t[:-1]), mp.mpf(inverse(*t))]
            units = np.eye(len(t), dtype=int).tolist()
            *drifts, density = (
                mp.diff(peer, point, e, h=abs(x if e[-1] else 1) * 1e-15) for e in units
            )
            expected = [float(-drift / density) for drift in (*drifts, -1)]
        np.testing.assert_allclose(slope(t), expected, 1e-9)


FROM_OTHERS = """
chdtrc(a, b) chdtri(a, p) gdtr(a, b, p) gdtrix(a, b, p) pdtrc(2, a) fdtrc(a, b, p) fdtri(a, b, p)
chndtr(a, 3, b) chndtrix(p, 3, b) tklmbda(p, a-1) tklmbda(b, a) round(a)*b yvp(1, a) h1vp(1, a).imag
h2vp(1, a).imag berp(a) beip(a) kerp(a) keip(a) bdtr(1, 3, p) bdtrc(3, 3, p)
"""


@pytest.mark.parametrize("call", FROM_OTHERS.replace(", ", ",").split())
def test_in_every_operand(call):
    g, t = eval(f"lambda a, b, p: special.{call}"), np.array([1.3, 2.6, 0.3])
    f = lambda t: g(*t)
    value, gradient = pjd.jit(pjd.value_and_grad(f))(t)
    np.testing.assert_allclose([value, *gradient], [f(t), *differences(f, t)], 1e-6, 1e-8)


def test_second_derivatives_of_quantiles():
    def f(t):
        return stats.gamma.ppf(t[0], t[1]) + stats.beta.ppf(*t) + stats.t.ppf(t[0], t[2])

    for x in np.array([[0.3, 2.3, 1.6], [0.5, 1, 1]]):
        np.testing.assert_allclose(
            pjd.hessian(f)(x), differences(pjd.jit(pjd.grad(f)), x), 1e-6, 1e-8
        )


def test_the_entropy_of_a_multivariate_normal(mode):
    v = np.array([2.0, 5.0])
    direct = lambda v: stats.multivariate_normal.entropy(np.zeros(2), np.diag(v))
    for f in direct, lambda v: stats.multivariate_normal(cov=np.diag(v)).entropy():
        value, gradient = mode(pjd.value_and_grad(f))(v)
        np.testing.assert_allclose([value, *gradient], [f(v), *(0.5 / v)])
    np.testing.assert_allclose(mode(pjd.hessian(direct))(np.ones(2)), -np.eye(2) / 2)


def test_other_methods_of_frozen_distributions_of_vectors():
    assert_slopes(
        lambda t: stats.dirichlet(t).entropy() + stats.dirichlet(t).mean()[0], [2, 3], False
    )


def test_a_traced_density_in_an_integrand():
    def mass(t):
        return integrate.quad(lambda x: stats.genpareto.pdf(x, *t), 0.5, 2)[0]

    t = np.array([0.3, 0.4, 1.3])
    expected = differences(lambda t: np.diff(stats.genpareto.cdf([0.5, 2], *t))[0], t)
    np.testing.assert_allclose(pjd.grad(mass)(t), expected, 1e-6)


def test_the_ends_of_a_batch_of_quantiles():
    q = np.array([0.5, 0, 1, 2, np.nan])
    for f in stats.genpareto(-0.5).ppf, lambda q: stats.truncnorm.isf(q, -1, 2):
        np.testing.assert_allclose(pjd.vmap(f)(q), f(q))


@pytest.mark.parametrize("shapes", [[-1.0, 2.0], [2.0, -1.0]])
def test_invalid_parameters_in_a_batch_are_refused(shapes):
    with pytest.raises(pjd.DifferentiationError, match="test_distributions"):
        pjd.vmap(lambda a: stats.gamma.ppf(0.3, a))(np.array(shapes))


def test_a_slope_that_cancels_to_zero_at_the_least_shape():
    """Rice's density is even in its shape, though SciPy's formula for it has a kink at zero."""
    slopes = [pjd.grad(stats.rice.logpdf, 1)(x, 0.0) for x in (0.9, 1.0, 1.3)]
    np.testing.assert_allclose(slopes, 0, atol=1e-12)
