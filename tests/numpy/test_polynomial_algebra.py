"""The arithmetic and calculus of polynomial objects, and zeros that NumPy drops from them."""

import numpy as np
import pytest
from helpers import assert_differentiates
from numpy.polynomial import (
    Chebyshev,
    Hermite,
    HermiteE,
    Laguerre,
    Legendre,
    Polynomial,
    chebyshev,
    legendre,
    polynomial,
)

import pyjdiff as pjd

X = np.array([0.3, 1.4, 0.8, 2.1])
GRID = np.linspace(0, 1, 6)

ALGEBRA = {
    "calculus": lambda x: Polynomial(x).deriv().integ(k=x[0])(GRID),
    "arithmetic": lambda x: (x[0] * Chebyshev(x) * Chebyshev([1, 2]) - 1)(GRID),
    "division": lambda x: np.concatenate([p.coef for p in divmod(Polynomial(x), [x[1], 2])]),
    "roots": lambda x: Polynomial.fromroots(x).deriv().roots(),
    "fit": lambda x: Polynomial.fit(x[0] * GRID, np.exp(x[1] * GRID), 2).convert().coef,
    "domain": lambda x: Legendre([1.0, 2.0, 3.0], [0, x[3]])(GRID),
    "interpolate": lambda x: Chebyshev.interpolate(lambda t: np.exp(x[0] * t), 3).coef,
    "functions": lambda x: chebyshev.cheb2poly(legendre.legmul(polynomial.polypow(x[:2], 2), x)),
    "poly1d calculus": lambda x: np.polyint(np.polyder(np.poly1d(x), 2))(GRID),
    "poly1d product": lambda x: np.polyadd(np.polymul(np.poly1d([1, 2]), x), np.poly1d(x))(GRID),
    "poly1d composition": lambda x: np.poly1d([1, 2])(np.poly1d(x))(GRID),
    "padded": lambda x: np.polymul([0, 0, x[0], 1], [0, x[1], 2]),
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra(name):
    assert_differentiates(lambda x: np.sum(np.cumsum(ALGEBRA[name](x)) ** 2), X)


@pytest.mark.parametrize("kind", [Polynomial, Chebyshev, Hermite, HermiteE, Laguerre, Legendre])
def test_composition_is_that_of_the_values(kind):
    def composed(x):
        return kind(x, [0, x[3]])(Chebyshev(x[:3], [-1, 2]))(0.4)

    def in_turn(x):
        return kind(x, [0, x[3]])(Chebyshev(x[:3], [-1, 2])(0.4))

    value, gradient = pjd.value_and_grad(composed)(X)
    np.testing.assert_allclose(value, composed(X), rtol=1e-12)
    np.testing.assert_allclose(gradient, pjd.grad(in_turn)(X), rtol=1e-10)


@pytest.mark.parametrize(
    "at_two",
    [
        lambda x: np.poly1d(x)(2.0),
        lambda x: np.polyval(np.trim_zeros(x, "f"), 2.0),
        lambda x: np.polyval(np.polymul(x, [1, -1]), 2.0),
        lambda x: (np.poly1d(x + 1) - np.poly1d([1, 0, 0]))(2.0),
        lambda x: (Polynomial(x[::-1]) * Polynomial([-1, 1]))(2.0),
    ],
)
def test_leading_coefficient_keeps_its_gradient_at_zero(at_two, mode):
    slope = mode(pjd.grad(at_two))
    for x in np.arange(1.0, 4.0), np.arange(3.0), np.arange(3.0):
        np.testing.assert_allclose(slope(x), [4, 2, 1], rtol=1e-9)


def test_second_derivative_at_a_leading_zero():
    found = pjd.hessian(lambda x: np.poly1d(x)(2.0) ** 2 / 2)(np.arange(3.0))
    np.testing.assert_allclose(found, np.outer([4, 2, 1], [4, 2, 1]), rtol=1e-7)
