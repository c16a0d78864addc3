"""Transforms, filters and structured systems, at lengths where no matrix is written out."""

import itertools

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from helpers import executables
from scipy import fft, linalg, ndimage, signal

import pyjdiff as pjd

N = 17_000
B, A = signal.butter(3, 0.2)
SOS = signal.butter(4, 0.3, output="sos")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def check_directions(f, size):
    """The value, and the slope along a direction, at two points that one trace serves."""
    weights, direction = noise(np.size(f(noise(size))), seed=1), noise(size, seed=2)
    loss = lambda x: np.sum(weights * np.ravel(f(x)))
    compiled = pjd.jit(pjd.value_and_grad(loss))
    for x in (noise(size), noise(size, seed=3)):
        value, gradient = compiled(x)
        np.testing.assert_allclose(value, loss(x), 1e-9)
        slope = (loss(x + 1e-5 * direction) - loss(x - 1e-5 * direction)) / 2e-5
        np.testing.assert_allclose(gradient @ direction, slope, 1e-6)
    assert len(executables(compiled)) == 1


@pytest.mark.parametrize("f", [fft.dct, fft.idct, fft.dst, fft.idst])
def test_every_kind_of_cosine_and_sine_transform(f):
    scalings = [(None, None), ("ortho", None), ("forward", True), ("ortho", False)]
    cases = list(itertools.product((1, 2, 3, 4), (4, 7), scalings))

    def transforms(x):
        return np.concatenate([f(x, t, n, norm=s, orthogonalize=o) for t, n, (s, o) in cases], -1)

    np.testing.assert_allclose(pjd.jit(transforms)(np.eye(5)), transforms(np.eye(5)), atol=1e-13)


def test_short_signals_have_scipys_values():
    def results(x):
        parts = [
            signal.savgol_filter(x, width, 3, deriv, 0.5, mode=mode, cval=2.0)
            for width, deriv in ((7, 0), (6, 1))
            for mode in ("interp", "mirror", "nearest", "wrap", "constant")
        ]
        z = fft.dctn(x + 1j * x**2, s=(3, 8))
        parts += [z.real, z.imag, fft.dst(x[:1], 3, axis=0), signal.hilbert(x, 9).imag]
        parts += [signal.detrend(x, bp=[1, 9]), signal.filtfilt(B, A, x, method="gust")]
        return np.concatenate([np.ravel(part) for part in parts])

    x = noise(2, 20)
    np.testing.assert_allclose(pjd.jit(results)(x), results(x), atol=1e-11)


def _band(x):
    return np.array([[0.0], [0.0], [9.0]]) + 0.5 * x[: 3 * 600].reshape(3, -1)


def _with_states(x):
    y, state = signal.sosfilt(SOS, x[8:].reshape(2, -1), zi=x[:8].reshape(2, 2, 2))
    z, last = signal.lfilter(B, A[:3], x[3:], zi=x[:3])
    return np.concatenate([y[:, :9].ravel(), y[:, -9:].ravel(), state.ravel(), z[:9], last])


LONG = {
    "dct": lambda x: fft.dct(x) + fft.idst(x, norm="ortho"),
    "hilbert": lambda x: signal.hilbert(x).imag,
    "detrend, savgol_filter": lambda x: signal.savgol_filter(signal.detrend(x), 11, 3),
    "filtfilt": lambda x: signal.filtfilt(B, A, x),
    "sosfiltfilt": lambda x: signal.sosfiltfilt(SOS, x.reshape(-1, 2), 0),
    "states": _with_states,
    "coefficients": lambda x: signal.lfilter(B + 0.01 * x[:4], A + 0.001 * x[4:8], x),
    "solve_banded": lambda x: linalg.solve_banded((0, 2), _band(x), x[-1200:].reshape(-1, 2)),
    "complex": lambda x: linalg.solve_banded((1, 1), _band(x)[[0, 2, 1]] + 1j, x[-600:]).imag,
    "solveh_banded": lambda x: linalg.solveh_banded(_band(x), x[-600:]),
    "cholesky_banded": lambda x: linalg.cholesky_banded(_band(x)),
    "cho_solve_banded": lambda x: linalg.cho_solve_banded(
        (linalg.cholesky_banded(_band(x)[::-1], lower=True), True), x[-600:]
    ),
    "solve_toeplitz": lambda x: linalg.solve_toeplitz(
        (np.append(9, x[:4099] / 99), x[5000:9100] / 99), x[-4100:]
    ),
    "spline_filter": lambda x: np.concatenate(
        [
            ndimage.spline_filter1d(x, 3, mode=mode)[[0, 1, 2, -2, -1]]
            for mode in "mirror nearest wrap reflect constant grid-wrap grid-constant".split()
        ]
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_long_signals(name):
    check_directions(LONG[name], 2 * N + 8)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: signal.lfilter([p[0]], [1.0, -p[1]], np.cos(np.arange(N)))[-3:],
        lambda p: signal.sosfilt(SOS, np.sin(p[0] + p[1] * np.linspace(0, 1, N)))[-3:],
        lambda p: linalg.solve_banded(
            (1, 1), np.outer(np.stack([p[0], 3 + p[1], p[1]]), np.ones(600)), p[0] * np.ones(600)
        )[:3],
        lambda p: linalg.cholesky_banded(np.outer(np.stack([p[0], 3 + p[1]]), np.ones(4))),
    ],
)
def test_batches_and_second_derivatives(f):
    check_transforms(f, [0.4, 0.7])


def test_forward_mode():
    x, tangent = noise(N), noise(N, seed=1)
    _, moved = pjd.jvp(lambda x: signal.filtfilt(B, A, x), (x,), (tangent,))
    np.testing.assert_allclose(moved, signal.filtfilt(B, A, tangent), atol=1e-12)


def test_a_short_filter_is_differentiable_with_gustafssons_method():
    check_gradient(lambda x: signal.filtfilt(B, A, x, method="gust"), noise(12))


def test_a_singular_band_raises_on_a_later_call():
    slope = pjd.jit(pjd.grad(lambda ab: np.sum(linalg.solve_banded((1, 1), ab, np.ones(600)))))
    slope(np.outer([1.0, 4.0, 1.0], np.ones(600)))
    with pytest.raises(np.linalg.LinAlgError):
        slope(np.zeros((3, 600)))


def test_a_program_of_short_signals_can_be_saved(tmp_path):
    def loss(x):
        y = signal.sosfiltfilt(SOS, signal.filtfilt(B, A, signal.detrend(x)))
        return np.sum(fft.dct(signal.savgol_filter(signal.hilbert(y).imag, 5, 2)) ** 2)

    slope = pjd.jit(pjd.grad(loss))
    pjd.trace(pjd.grad(loss), noise(40)).save(tmp_path / "slope.pjd")
    x = noise(40, seed=1)
    np.testing.assert_allclose(pjd.load(tmp_path / "slope.pjd")(x), slope(x), atol=1e-10)


def test_a_filter_may_be_designed_under_jit_without_a_gradient():
    f = lambda x: signal.sosfilt(signal.butter(2, x[0], output="sos"), np.arange(6.0))
    compiled = pjd.jit(f)
    for x in (np.array([0.3]), np.array([0.4])):
        np.testing.assert_allclose(compiled(x), f(x))


def test_the_spacing_and_the_margin_of_a_smoothing_filter():
    f = lambda p: signal.savgol_filter(np.arange(9.0), 5, 2, 1, p[0], -1, "constant", p[1])
    check_gradient(f, [0.4, 0.7])


def test_a_long_recursive_filter_can_be_saved(tmp_path):
    x = np.sin(np.arange(17_000.0))
    smoothed = lambda x: signal.lfilter([0.2], [1, -0.8], x)
    pjd.trace(smoothed, x).save(tmp_path / "filter")
    np.testing.assert_allclose(pjd.load(tmp_path / "filter")(2 * x), smoothed(2 * x), atol=1e-12)


def test_a_banded_solve_of_middling_size_can_be_saved(tmp_path):
    band, b = np.outer([-1.0, 3, -1], np.ones(520)), np.arange(520.0)
    f = lambda b: linalg.solve_banded((1, 1), band, b)
    pjd.trace(f, b).save(tmp_path / "banded.json")
    np.testing.assert_allclose(pjd.load(tmp_path / "banded.json")(b), f(b))
