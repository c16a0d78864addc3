"""SciPy's Python code, traced as it is, and the rules for the compiled code under it."""

import numpy as np
import pytest
from gradient_checks import check_gradient
from helpers import assert_same
from scipy import constants, fft, interpolate, linalg, ndimage, signal, stats
from scipy.optimize import elementwise

import pyjdiff as pjd
from pyjdiff._ext.scipy.kernels import private, verified
from pyjdiff._numpy.handlers import NoRule

P = [0.6, 1.3, 0.9]
TIMES = np.arange(8) / 4
SITES = np.sin(np.arange(16.0) ** 2).reshape(8, 2)


def wave(p):
    return p[0] * np.sin(3 * p[1] * TIMES) + p[2] * TIMES


def picture(p):
    return np.add.outer(wave(p)[:4], wave(p[::-1])[:5] ** 2)


def joined(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


CASES = {
    "state space": lambda p: joined(*signal.tf2ss(p[:2], p), abs(signal.freqs(p[:2], p, TIMES)[1])),
    "sections": lambda p: signal.sosfilt([[*p, 1, p[0] / 2, p[1] / 4]], TIMES),
    "both ways": lambda p: signal.filtfilt(p[:2], [1, p[2] / 3], wave(p)),
    "rates": lambda p: joined(signal.upfirdn(p, wave(p), 3, 2), fft.dctn(picture(p))),
    "blur": lambda p: joined(
        ndimage.gaussian_filter(picture(p), p[:2], (1, 2), radius=3),
        ndimage.gaussian_laplace(picture(p), 0.5),
        ndimage.gaussian_gradient_magnitude(picture(p), 0.5),
        ndimage.fourier_shift(wave(p), p[0]).imag,
    ),
    "ranks": lambda p: joined(
        signal.medfilt(wave(p)), ndimage.grey_dilation(picture(p), (2, 3), origin=(0, 1))
    ),
    "structured": lambda p: (
        linalg.solveh_banded([wave(p) / 4, wave(p) + 3], TIMES)[:3] + linalg.solve_toeplitz(p, p**2)
    ),
    "factors": lambda p: joined(
        *linalg.lu(m := np.sin(picture(p) ** 2 + np.eye(4, 5))), linalg.null_space(m) ** 2
    ),
    "triangles": lambda p: interpolate.griddata(SITES, wave(p), (p / 3, p[::-1] / 9), fill_value=0),
    "radial": lambda p: interpolate.RBFInterpolator(SITES, wave(p))(p[None, :2]),
    "density": lambda p: stats.gaussian_kde(wave(p)).logpdf(p) + stats.gaussian_kde(TIMES)(p),
    "moments": lambda p: stats.kurtosis(wave(p)) + stats.skew(wave(p)),
    "units": lambda p: constants.convert_temperature(p, "C", "F"),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    check_gradient(CASES[name], P)


def test_a_root_and_a_minimum_for_each_element():
    def f(p):
        cube = lambda t, p: t**3 - p
        bracket = elementwise.bracket_root(cube, 0.0, args=(p,)).bracket
        lowest = elementwise.find_minimum(lambda t: np.exp(t) - p[0] * t, (-5, 0, 4))
        return np.sum(elementwise.find_root(cube, bracket, args=(p,)).x) + lowest.x

    p = np.array(P)
    assert_same(pjd.grad(f)(p), p ** (-2 / 3) / 3 + [1 / p[0], 0, 0], 1e-6)
    with pytest.raises(pjd.DifferentiationError, match="did not converge for 1 element"):
        pjd.grad(lambda p: elementwise.find_root(lambda t, p: t - p, (0, 1), args=(p,)).x.sum())(p)


def test_a_rule_that_does_not_fit_this_release_is_not_used():
    def f(x):
        assert verified(np.sin, np.sin, x) == np.sin(x)
        with pytest.raises(NoRule, match="other values"):
            verified(np.sin, np.cos, x)
        return x

    pjd.grad(f)(1.0)
    assert private("interpolate._ppoly:absent") is private("absent:evaluate") is None
