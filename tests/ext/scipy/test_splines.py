"""SciPy's own spline classes on traced values, against differences of their plain results."""

import numpy as np
import pytest
from gradient_checks import check_gradient, check_transforms
from helpers import executables, run_python
from scipy import interpolate as si
from solver_checks import close

import pyjdiff as pjd

P = [0.6, 1.3, 0.9]
X, Y = np.array([0, 0.7, 1.1, 2, 2.5, 3.2, 4]), np.array([-1, 0, 0.4, 1.5, 2, 3.0])
POINTS = np.array([-0.3, 0.2, 1.7, 2.9, 4.6])


def heights(p, x=X):
    return np.sin(2.2 * p[0] * x) + p[1] * x / 3


def surface(p):
    return np.outer(heights(p), heights(p[::-1], Y))


def rectangle(p, **options):
    return si.RectBivariateSpline(X * p[2], Y, surface(p), **options)


def on_grid(p, method, **options):
    points = np.stack([POINTS[1:4] * p[0], POINTS[:3] * p[1]], -1)
    return si.interpn((X * p[2], Y), surface(p), points, method, **options)


def closed(p):
    return np.append(heights(p)[:-1], heights(p)[0])


CONSTANT = si.RectBivariateSpline(X, Y, surface(np.array(P))), si.UnivariateSpline(X, X**4, s=9)

CASES = {
    "pchip": lambda p: si.PchipInterpolator(X * p[2], heights(p))(POINTS[1:4] * p[1]),
    "pchip of lanes": lambda p: si.pchip_interpolate(X, surface(p).T, POINTS, 1, axis=1),
    "akima": lambda p: si.Akima1DInterpolator(X, heights(p), method="makima")(POINTS[1:4] * p[2]),
    "descending": lambda p: si.PPoly(surface(p)[:3], X[::-1]).antiderivative(2)(POINTS * p[2]) / 9,
    "bernstein": lambda p: si.BPoly(surface(p)[:3], X * p[2])(POINTS * p[1], 1),
    "curve": lambda p: si.splev(p / 2, si.splprep([X, heights(p)], s=0)[0]),
    "b-spline": lambda p: si.make_interp_spline(X * p[2], heights(p), 4)(POINTS * p[1]),
    "ends": lambda p: (
        si.make_interp_spline(X, heights(p), bc_type=([(1, p[2])], "natural"))(POINTS, 1)
        + si.make_interp_spline(X, closed(p), 2, bc_type="periodic")(POINTS * p[2])
    ),
    "calculus": lambda p: (
        (b := si.BSpline(X * p[2], heights(p)[:4], 2)).derivative()(POINTS[1:3])
        + b.integrate(p[0], 2)
    ),
    "least squares": lambda p: (
        si.make_lsq_spline(X, heights(p), [0, 0, 2 * p[2], 4, 4], 1, w=1 + p[0] * X)(POINTS)
        + si.LSQUnivariateSpline(X, heights(p), [2 * p[2]], k=2)(POINTS)
    ),
    "splrep": lambda p: np.stack(
        [si.splev(POINTS * p[1], si.splrep(X * p[2], heights(p)), nu, 3) for nu in (0, 1)]
    ),
    "univariate": lambda p: (
        (s := si.InterpolatedUnivariateSpline(X * p[2], heights(p), k=2, ext=1))(POINTS * p[1])
        + s.integral(-1, p[1])
        + s.derivative()(p[0])
    ),
    "rectangle": lambda p: rectangle(p, ky=2)(POINTS * p[1], POINTS[:4] * p[0]),
    "slopes and volume": lambda p: (
        (s := rectangle(p)).ev(POINTS * p[1], POINTS * p[0], dx=1) + s.integral(0, p[1], p[0], 9)
    ),
    "constant splines": lambda p: CONSTANT[0].ev(p, p[::-1]) + CONSTANT[1](p) / 9,
    "cubic grid": lambda p: si.RegularGridInterpolator(
        (X * p[2], Y), surface(p), "cubic", solver_args={"rtol": 1e-13, "atol": 0.0}
    )((POINTS[1:4] * p[0], p[1])),
    "other methods": lambda p: np.stack([on_grid(p, m) for m in ("nearest", "splinef2d")]),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    check_gradient(CASES[name], P)


@pytest.mark.parametrize("name", ["pchip", "rectangle"])
def test_batches_and_hessians(name):
    check_transforms(CASES[name], P)


def test_one_trace_serves_every_pattern_of_turns():
    curve = lambda y: si.PchipInterpolator(X, y)(POINTS)
    compiled = pjd.jit(curve)
    for y in (X**2, np.cos(3 * X), np.floor(X / 2)):
        close(compiled(y), curve(y), 1e-13)
    assert len(executables(compiled)) == 1


def test_a_value_that_cancels_among_large_ones():
    curve = lambda y: si.splev(X[3], si.splrep(X, 1e12 * y))
    close(pjd.grad(curve)(np.sin(X - X[3])), 1e12 * np.eye(len(X))[3], 1e-12)


def test_a_subclass_keeps_its_class_and_its_gradient(mode):
    class Clipped(si.CubicSpline):
        def __call__(self, x):
            return super().__call__(np.clip(x, self.x[0], self.x[-1]))

    def f(y):
        spline = Clipped(X, y)
        assert isinstance(spline, si.PPoly)
        return spline(9.0)

    close(mode(pjd.grad(f))(X**2), np.eye(len(X))[-1], 1e-12)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: si.UnivariateSpline(X, heights(p))(1.0),
        lambda p: si.splev(1.0, si.splrep(X, heights(p), s=0.1)),
        lambda p: rectangle(p, s=1).ev(1, 1),
    ],
)
def test_smoothing_is_refused(f):
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)smoothing factor.*test_splines.py"):
        pjd.grad(f)(np.array(P))


@pytest.mark.parametrize(
    "f",
    [
        lambda p: si.make_interp_spline(X[:1], p[:1], 1)(0.3),
        lambda p: si.make_interp_spline(p[:1], [2j], 1)(0.3).imag,
        lambda p: si.make_interp_spline([1.0], [2.0], 1)(p[0]),
        lambda p: si.BSpline.construct_fast(X, p, 1)(3.0),
        lambda p: si.BSpline.construct_fast(X[:4], p, 2)(0.3),
    ],
)
def test_a_spline_with_too_few_coefficients_is_refused(f, mode):
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)too few knots.*test_splines.py"):
        mode(pjd.grad(f))(np.array(P))


def test_a_triangulation_may_be_the_first_thing_that_a_process_traces():
    result = run_python("""
        import numpy as np, pyjdiff as pjd
        from scipy.interpolate import LinearNDInterpolator
        plane = LinearNDInterpolator([[0, 0], [1, 0], [0, 1]], [1.0, 3.0, 4.0])
        print(pjd.grad(lambda x: plane(x)[0])(np.array([0.2, 0.3])).round(9))
    """)
    assert result.stdout == "[2. 3.]\n", result.stderr
