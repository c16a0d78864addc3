"""The older interfaces of `scipy.optimize`, and a corner of `quad`, against closed forms."""

import numpy as np
import pytest
from scipy import integrate, optimize

import pyjdiff as pjd

GRID = np.linspace(0.5, 1.5, 5)


def bowl(x, a):
    return np.exp(x) - a * x


SEARCHES = {
    "fminbound": (lambda a: optimize.fminbound(bowl, -3, 3, (a,), xtol=1e-9), np.log),
    "brent": (lambda a: optimize.brent(lambda x: bowl(x, a), brack=(0, 1)), np.log),
    "golden": (lambda a: optimize.golden(bowl, (a,), tol=1e-9), np.log),
    "leastsq": (
        lambda a: optimize.leastsq(lambda p: np.exp(p[0]) - a * GRID, [0.0])[0][0],
        np.log,
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_search(name, mode):
    search, exact = SEARCHES[name]
    found = mode(pjd.value_and_grad(search))
    for a in 2.0, 3.0:
        np.testing.assert_allclose(found(a), pjd.value_and_grad(exact)(a), rtol=1e-6)


@pytest.mark.parametrize("name", ["leastsq", "fminbound"])
def test_second_derivative_of_a_batch(name):
    search, exact = (pjd.vmap(pjd.hessian(f))(np.array([2.0, 3.0])) for f in SEARCHES[name])
    np.testing.assert_allclose(search, exact, rtol=1e-6)


@pytest.mark.parametrize("derivative", [pjd.grad, lambda f: lambda a: pjd.jvp(f, (a,), (1.0,))[1]])
def test_limit_of_an_integral_that_is_traced_and_infinite(derivative, mode):
    def moment(rate):
        return integrate.quad(lambda t: t * np.exp(-rate * t), 0, rate * np.inf)[0]

    np.testing.assert_allclose(mode(derivative(moment))(2.0), -2 / 2.0**3, rtol=1e-7)
