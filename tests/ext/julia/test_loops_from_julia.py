"""Julia calling a Python function whose loop is captured."""

import numpy as np
from helpers import finite_differences
from looping_models import POINT, branching

import pyjdiff as pjd


def test_python_differentiates_through_julia(mode):
    pjd.julia.eval("here_and_beyond(f, p) = f(p) + f(1.1 .* p); nothing")
    twice = pjd.julia.function("here_and_beyond")
    f = pjd.grad(lambda p: twice(branching, p))
    expected = finite_differences(lambda p: branching(p) + branching(1.1 * p), POINT, 1e-6)
    np.testing.assert_allclose(mode(f)(POINT), expected, rtol=1e-6)
    assert "nest_pullback(" in str(pjd.trace(f, POINT))


def test_julia_differentiates_the_loop(mode):
    pjd.julia.eval("slope_in_julia(f, p) = PyJDiff.grad(f, p)[2][end]; nothing")
    slope = pjd.julia.function("slope_in_julia")
    f = mode(lambda p: slope(branching, p))
    for point in POINT, 1.2 * POINT:  # which takes other branches
        np.testing.assert_allclose(f(point), finite_differences(branching, point, 1e-6), rtol=1e-6)
