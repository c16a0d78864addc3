"""A solver that stops when its residual is exactly zero, as rounding lets it be at many points."""

import numpy as np
import pytest

import pyjdiff as pjd


def flow(pressure):
    """The secant method meets a straight line at its first step, to within rounding."""
    x0, x1 = 0.5, 0.6
    y0, y1 = 3 * x0 - np.sqrt(pressure), 3 * x1 - np.sqrt(pressure)
    for _ in range(3):
        x0, y0, x1 = x1, y1, x1 - y1 * (x1 - x0) / (y1 - y0)
        if (y1 := 3 * x1 - np.sqrt(pressure)) == 0:
            break
    return x1


def test_root_has_its_slope_wherever_the_residual_vanishes(mode):
    slope = mode(pjd.grad(flow))
    for pressure in 1.5, 3.3, 4.1:
        np.testing.assert_allclose(slope(pressure), 1 / (6 * np.sqrt(pressure)), rtol=1e-7)


def test_hit_on_a_side_that_drops_the_slope_is_refused():
    def f(a):
        rounded = np.round(a, 15)
        return rounded if rounded == a else a

    with pytest.raises(pjd.DifferentiationError, match="account for the change"):
        pjd.grad(f)(2.0)
    with pytest.raises(pjd.DifferentiationError, match="account for the change"):
        pjd.grad(lambda x: f(x[0]) + 1e8 * (x[1] - 1))(np.array([2.0, 1.0]))
