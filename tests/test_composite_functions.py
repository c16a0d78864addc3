"""Composite functions beyond first derivatives at ordinary points."""

import numpy as np
import pytest
from composite_expressions import COMPOSITES, compile_expression, split_expressions
from helpers import assert_differentiates, assert_same, finite_differences

import pyjdiff as pjd

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("expression", split_expressions(COMPOSITES))
def test_second_derivative(expression):
    _, loss = compile_expression(expression)
    x, direction = np.random.default_rng(2).normal(size=(2, 41))
    gradient, step = pjd.grad(loss), 1e-6
    expected = (gradient(x + step * direction) - gradient(x - step * direction)) / (2 * step)
    actual = pjd.grad(lambda x: gradient(x) @ direction)(x)
    scale = max(1, np.max(np.abs(expected)))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * scale, equal_nan=False)


@pytest.mark.parametrize("expression", split_expressions(COMPOSITES))
def test_float32(expression):
    f, _ = compile_expression(expression)
    compiled = pjd.jit(f)
    for point in np.random.default_rng(2).normal(size=(2, 41)).astype(np.float32):
        assert_same(compiled(point), f(point), rtol=1e-4)


SPECIAL_VALUES = """
np.fmax(x, x[::-1]); np.fmin(x, 0); np.fmod(x, x[::-1]); np.heaviside(x, 0.5); np.nan_to_num(x)
np.sinc(x); np.logaddexp2(x, x[::-1]); np.nanmax(x); np.nanmin(x); np.nansum(x); np.nanmean(x)
np.nanmedian(x); np.quantile(x, [0, 0.3, 0.6, 1]); np.nanquantile(x, [0, 0.3, 0.6, 1]); np.ptp(x)
np.interp(x, [0, 1, 1, 2, 2], [1, 2, 4, 8, 9]); np.interp([0, 0.5, 1, 2.5, 3], [0, 1, 2, 3], x)
np.gradient(x); np.gradient(x, [0, 1, 2, 3]); np.gradient(x, [0, 1, 3, 4]); np.unwrap(x)
np.searchsorted(np.sort(x), x); np.searchsorted(np.sort(x), x, "right")
np.max(x, where=x < 1, initial=-5); np.polyval([1, 2], x); np.vander(x)
np.maximum.accumulate(x); np.logaddexp.reduce(x); np.logaddexp.accumulate(x)
np.convolve([1, 2, 3, 4, 5], x); np.correlate(x, [1, 2], "same")
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", split_expressions(SPECIAL_VALUES))
def test_program_gives_numpys_value_at_special_points(expression):
    f = eval(f"lambda x: {expression}")
    compiled = pjd.jit(f)
    points = [[0.3, 1.7, -2, 5], [0, 1, 2, 1], [1, NAN, 2, 0], [NAN] * 4, [3, INF, 1, -1]]
    for point in np.array([*points, [-INF, 2, NAN, 4]]):
        assert_same(compiled(point), f(point))


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: np.average([1, 2], weights=x), ZeroDivisionError),
        (lambda x: np.quantile([1, 2], x), ValueError),
        (lambda x: np.cov([1, 2], aweights=x + np.array([1, 0])), ValueError),
        (lambda x: np.geomspace(x[0] + x[1], 2), ValueError),
        (lambda x: np.choose(x.astype(int), [x, x]), ValueError),
        (lambda x: np.bincount(x.astype(int), x), ValueError),
        (lambda x: np.nanargmax(np.where(x[1] < 0, NAN, x)), ValueError),
        (lambda x: (np.put(y := x * 1, 5 * x.astype(int), 0), y), IndexError),
    ],
)
def test_program_raises_where_numpy_does(f, error):
    compiled = pjd.jit(f)
    compiled(np.array([0.25, 0.5]))
    with pytest.raises(error):
        compiled(np.array([1.0, -1.0]))


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: np.quantile(x, 0.5, method="hazen"), "method='hazen'"),
        (lambda x: np.interp(0.5, x[::-1], x), "do not increase"),
        (lambda x: np.nan_to_num(x, copy=False)[0], "copy="),
        (lambda x: np.var(x, dtype=int) * 1.0, "dtype=int"),
    ],
)
def test_option_that_is_not_covered(f, cause, mode):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        mode(pjd.grad(f))(np.arange(3.0))


def test_sinc_near_zero(mode):
    slope = pjd.grad(np.sinc)
    for x in (0.0, 1e-8, -1e-200):
        np.testing.assert_allclose(mode(slope)(x), -(np.pi**2) * x / 3, rtol=1e-14)
        np.testing.assert_allclose(mode(pjd.grad(slope))(x), -(np.pi**2) / 3, rtol=1e-14)


def test_perfect_correlation_keeps_its_curvature():
    def f(x):
        return np.corrcoef(x, [1.0, 2.0, 4.0])[0, 1]

    x = np.array([1.0, 2.0, 4.0])
    expected = finite_differences(lambda x: finite_differences(f, x, 1e-4)[0], x, 1e-4)
    np.testing.assert_allclose(pjd.grad(lambda x: pjd.grad(f)(x)[0])(x), expected, atol=1e-6)


def test_lane_of_nan_spoils_no_other_gradient():
    def f(x):
        gappy = x + np.array([[0, NAN, 0], [NAN, NAN, NAN]])
        return sum(g(gappy, 1)[0] for g in (np.nanmean, np.nanstd, np.nanmax, np.nanmedian))

    with pytest.warns(RuntimeWarning):
        assert_differentiates(f, np.array([[1.0, 2, 4], [3, 5, 6]]))


def test_convolution_in_several_blocks():
    signal, kernel, weights = np.random.default_rng(0).normal(size=(3, 1500))
    gradient = pjd.grad(lambda k: np.convolve(signal, k)[:1500] @ weights)(kernel)
    assert_same(gradient, np.correlate(weights, signal, "full")[1499:])


def test_layouts_that_are_views_see_later_writes():
    def f(x):
        y = x * 1
        views = np.rot90(y), np.lib.stride_tricks.sliding_window_view(y, 2, 1), np.unstack(y)[1]
        y[1] *= x[0]
        views[0][0] += x[1, 0]
        return sum(np.sum(np.sin(view)) for view in views)

    assert_differentiates(f, np.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.piecewise(x, [x > 0], [np.sin, np.exp]),
        lambda x: np.extract(x > 0, x),
        lambda x: np.bincount((x > 0) * 2, x),
    ],
)
def test_selection_that_was_empty_when_traced(f):
    assert_differentiates(lambda x: np.sum(f(x) ** 2), -np.ones(2), np.array([-1.0, 2.0]))


def test_writers_leave_the_callers_array_alone():
    def f(x):
        np.put_along_axis(x, np.array([0]), x[1] ** 2, 0)
        np.put(x, 1, x[0] * x[2])
        return np.sum(x**2)

    assert_differentiates(f, np.array([1.0, 2.0, 3.0]))


def test_quantile_has_a_slope_at_both_ends(mode):
    slope = mode(pjd.grad(lambda q: np.quantile(np.array([10.0, 20.0, 50.0]), q)))
    assert [slope(0.0), slope(1.0)] == [20, 60]
