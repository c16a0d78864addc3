"""Composite functions beyond first derivatives at ordinary points."""

import numpy as np
import pytest
import scipy.special
from composite_expressions import COMPOSITES, compile_expression, split_expressions
from helpers import assert_differentiates, assert_same, executables, finite_differences

import pyjdiff as pjd

NAN, INF = np.nan, np.inf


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
np.unique(x, True, True, True); np.unique_counts(x); np.isin(x, x[:2]); np.setxor1d(x, [1, 2])
np.intersect1d(x, x[1:]); np.setdiff1d(x, [1]); np.lexsort([x]); np.partition(x, 2)[2]; np.i0(x)
np.histogram(x, [0, 1, 1, 2, 2]); np.histogramdd([x], [[0, 1, 2, 2]]); np.signbit(-x); np.fix(x)
np.fmax.reduce(x); np.hypot.reduce(x); np.logaddexp2.reduce(x); np.nanmin(x, initial=0.5)
np.nanquantile(x, [0, 0.5], method="inverted_cdf", weights=[1, 2, 0, 1]); np.trim_zeros(x)
np.polynomial.polynomial.polyder(x)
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
        (lambda x: np.asarray_chkfinite(np.where(x < 0, NAN, x)), ValueError),
        (lambda x: np.histogram([0.3], x), ValueError),
        (lambda x: np.histogram([0.3], 2, (x[0], x[1])), ValueError),
        (lambda x: np.unravel_index(x.astype(int), (2, 2)), ValueError),
        (lambda x: np.quantile([1, 2], 0.5, method="inverted_cdf", weights=x), ValueError),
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
        (lambda x: np.ravel(np.outer(x, x), "K")[0], "order='K'"),
        (lambda x: np.interp(x.mean(), -np.sort(-x), x), "do not increase"),
        (lambda x: np.frombuffer(x, np.float32)[0], "another dtype"),
        (lambda x: np.polydiv([1, 1, 1, 2], x + 1 - x)[1][0], "leading coefficient of zero"),
        (lambda x: np.polynomial.polynomial.polyint(x[0])[0], "a single zero"),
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


DISCRETE = """
np.isin(m, np.rint(v)); np.lexsort(np.rint(m)); np.sort(np.argpartition(v, 1)[:2]); np.signbit(m)
np.searchsorted(v, m, sorter=np.argsort(v)); np.digitize(m, -np.cumsum(v * v)); np.isposinf(m)
np.unravel_index(np.argmax(m), m.shape); np.histogram(t, 5); np.histogram2d(v, m[0], 3)
np.partition(m, 2)[:, 2]; np.frexp(m); np.quantile(m, 0.5, method="inverted_cdf", weights=m * m)
"""


@pytest.mark.parametrize("expression", split_expressions(DISCRETE))
def test_one_program_serves_all_values(expression):
    f, _ = compile_expression(expression)
    compiled, points = pjd.jit(f), np.random.default_rng(4).normal(size=(5, 41))
    expected = [f(point) for point in points]
    assert_same([compiled(point) for point in points], expected)
    assert len(executables(compiled)) == 1
    assert_same(pjd.vmap(f)(points), pjd.tree.map(lambda *parts: np.stack(parts), *expected))


@pytest.mark.parametrize(
    "f",
    [
        np.unique,
        np.trim_zeros,
        lambda x: np.intersect1d(x, [0, 2]),
        lambda x: np.arange(x[0], 3.25, 0.5),
        lambda x: np.histogram_bin_edges(x**4, "fd"),
    ],
)
def test_size_follows_the_values(f):
    compiled = pjd.jit(f)
    for point in np.array([[1.0, 2, 3, 4], [0, 2, 2, 0], [2, 1, 1, 9], [0, 0, 0, 0], [4, 3, 2, 1]]):
        assert_same(compiled(point), f(point))


def test_partition_has_numpys_order_and_the_gradient_of_that():
    x, other, weights = np.random.default_rng(5).normal(size=(3, 2000))
    value, gradient = pjd.value_and_grad(lambda x: np.partition(x, 700) @ weights)(x)
    assert_same([value, gradient @ x], [np.partition(x, 700) @ weights] * 2, rtol=1e-12)
    compiled = pjd.jit(lambda x: np.partition(x, 700))
    assert_same(compiled(x), np.partition(x, 700))
    replayed = compiled(other)
    assert_same(np.sort(replayed), np.sort(other))
    assert replayed[:700].max() < replayed[700] < replayed[701:].min()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_parts_of_floats_are_exact(dtype):
    def f(x):
        exponents = np.array([-3000, -1074, -140, -1, 0, 130, 1030, 2090])
        return (
            *np.frexp(x),
            np.spacing(x),
            np.nextafter(x, x[:, None]),
            np.ldexp.outer(x, exponents),
        )

    info = np.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.tiny, 0.3, 1, 4, info.max, INF, NAN], dtype)
    x, compiled = np.concatenate([x, -x]), pjd.jit(f)
    compiled(np.ones_like(x))
    for actual, expected in zip(compiled(x), f(x)):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_i0_is_accurate_to_rounding_in_two_derivatives():
    x = np.array([0, 1e-9, -0.5, 3, 8, 15, 19.999, -20, 20.001, 35, 600])
    slope = pjd.grad(lambda x: np.sum(np.i0(x)))
    compiled = pjd.jit(lambda x: (np.i0(x), slope(x), pjd.grad(lambda x: np.sum(slope(x)))(x)))
    compiled(np.ones_like(x))
    for order, actual in enumerate(compiled(x)):
        np.testing.assert_allclose(actual, scipy.special.ivp(0, x, order), rtol=1e-14)


def test_flat_reads_and_writes_the_array_as_it_is():
    def f(x):
        y = np.outer(x, x).T
        elements = y.flat
        first = next(elements)
        y[0, 1] = np.sin(x[0])
        second, position = next(elements), (elements.index, *elements.coords)
        taken = y.flat[:2]
        y.flat[::4] += x
        y[1:].flat = y[0].flat
        return first * second + np.sum(taken**2) + np.sum(np.sin(y) * position) + sum(y.flat)

    assert_differentiates(f, np.array([1.0, 2.0, 3.0]))


def test_overwrite_input_leaves_the_traced_value_alone(mode):
    def f(x):
        return np.median(x, overwrite_input=True) + x[0] ** 2

    assert_same(
        mode(pjd.value_and_grad(f))(np.array([3.0, 1, 2])), (np.float64(11), np.array([6.0, 0, 1]))
    )


def test_traced_values_through_the_flat_of_a_plain_array():
    def f(x):
        gram, other = np.ones((3, 3)), np.zeros(4)
        elements = gram.T.flat
        gram.flat[::4] += x
        other.flat[1:] = x.flat
        return np.sum(np.sin(gram)) * elements[4] + other @ other

    assert_differentiates(f, np.array([1.0, 2.0, 3.0]))


def test_interp_in_a_table_that_is_out_of_order_elsewhere():
    places, heights = np.array([0.0, 1.0, 2.1, 2.0, 3.0, 5.0]), np.array([1.0, 3, 9, 2, 4, 10])
    slope = pjd.jit(pjd.grad(lambda x: np.interp(x, places, heights)))
    assert [slope(0.5), slope(2.5), slope(4.0), slope(9.0)] == [2, 2, 3, 0]
    with pytest.raises(pjd.DifferentiationError, match="do not increase"):
        slope(2.05)
