"""The interpolation of `scipy.ndimage`, against SciPy's values and differences of them."""

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from helpers import assert_same
from scipy import ndimage
from solver_checks import close

import pyjdiff as pjd

P = [0.6, 1.3, 0.9]
MODES = "constant grid-constant nearest reflect grid-mirror mirror wrap grid-wrap".split()
SPOTS = np.array([[-3.4, 0.3, 1.6, 3.25, 9.3], [0.4, -0.35, 2.2, 1.3, 5.4]])


def image(p):
    return np.sin(np.add.outer(p[0] * np.arange(4), p[1] * np.arange(5) ** 2 / 4))


@pytest.mark.parametrize("boundary", MODES)
def test_values_far_beyond_the_ends_when_compiled(boundary):
    def f(line, x):
        options = {"mode": boundary, "cval": 0.7}
        return [ndimage.map_coordinates(line, x, order=n, **options) for n in range(6)]

    compiled, line, x = pjd.jit(f), np.cos(np.arange(5.0)), np.arange(-20, 20, 0.25)[None]
    compiled(line + 1, x / 7)
    assert_same(compiled(line, x), f(line, x), 1e-12)


CASES = {
    "points": lambda p: ndimage.map_coordinates(image(p), SPOTS * p[2], order=5, mode="mirror"),
    "fill": lambda p: ndimage.map_coordinates(
        image(p), SPOTS + p[2] / 9, None, 2, "grid-constant", p[0]
    ),
    "shift": lambda p: ndimage.shift(image(p), p[:2] / 2, order=1, cval=p[2]),
    "zoom": lambda p: ndimage.zoom(image(p), (1.5, 0.8), order=5, mode="reflect", grid_mode=True),
    "rotate": lambda p: ndimage.rotate(image(P), 20 * p[0], reshape=False, mode="nearest"),
    "planes": lambda p: ndimage.rotate(np.stack([image(p), image(2 * p)], 1), 45, (0, 2), order=0),
    "affine": lambda p: (
        ndimage.affine_transform(image(P), np.stack([p, p[::-1] ** 2]), order=4, mode="grid-wrap")
        + ndimage.affine_transform(image(p), p[:2], p[2], mode="mirror", prefilter=False)
    ),
    "coefficients": lambda p: (
        ndimage.spline_filter(image(p)) + ndimage.spline_filter1d(image(p), 2)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    check_gradient(CASES[name], P)


def test_batches_hessians_and_single_precision():
    check_transforms(CASES["points"], P)
    batch = np.array([P, np.multiply(P, 1.03)], np.float32)
    f = lambda p: ndimage.map_coordinates(np.float32(image(P)) * p[0], SPOTS * p[2])
    assert_same(pjd.vmap(f)(batch), np.array([f(p) for p in batch]), rtol=1e-5)


def test_no_shift_is_no_special_point(mode):
    plane, spots = (
        np.add.outer(2.0 * np.arange(6), 3.0 * np.arange(6)),
        np.array([[2.0, 3], [1, 2]]),
    )
    sampled = lambda by: ndimage.map_coordinates(plane, spots + by[:, None], order=1).sum()
    close(mode(pjd.grad(sampled))(np.zeros(2)), [4, 6], 1e-14)
    moved = lambda by: np.sum(
        plane * ndimage.shift(image(P)[:, 1:2] * plane[:4], by, mode="reflect")[0]
    )
    expected = [(moved(h) - moved(-h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    close(mode(pjd.grad(moved))(np.zeros(2)), expected, 1e-6)


def test_an_image_of_integers_with_a_result_of_floats():
    read = lambda x: ndimage.map_coordinates(np.arange(6) ** 2, x, float, order=1)[0]
    assert pjd.grad(read)(np.array([[2.5]])) == 5
