"""Interpolation and sparse matrices of traced values, against differences of SciPy's own."""

from operator import imul, itruediv

import numpy as np
import pytest
from helpers import assert_same
from scipy import sparse
from scipy.interpolate import CubicHermiteSpline, CubicSpline, RegularGridInterpolator, interp1d
from scipy.sparse.linalg import cg, spsolve
from solver_checks import check, close

import pyjdiff as pjd

P = [0.6, 1.3, 0.9]
KNOTS, POINTS = np.array([0, 0.7, 1.1, 2, 3.2]), np.array([[0.2, 1.9], [2.6, 0.9]])


def table(p, count=5):
    x = KNOTS[:count] * p[2] if count <= 5 else np.linspace(0, 3, count) * p[2]
    return x, np.stack([np.sin(p[0] * x), p[1] * np.cos(x)])


def spline(p, count=5, ends="not-a-knot"):
    x, y = table(p, count)
    y = np.append(y[:, :-1], y[:, :1], 1) if ends == "periodic" else y
    return CubicSpline(x, y, 1, ends)


def grid(p, **options):
    values = np.sin(np.multiply.outer(np.outer(KNOTS, KNOTS[:3] + p[0]), p[1:]))
    return RegularGridInterpolator((KNOTS * p[2], KNOTS[2::-1]), values, **options)


def written_into(p):
    a = A.copy()
    a.data[:3] = p
    return a


A = sparse.csr_array(np.array([[4.0, 1, 0], [0, 3, 1], [2, 0, 5]]))
PLACES = [0, 1, 1, 2, 0, 1], [0, 1, 1, 2, 2, 0]
V = np.array([1.0, -2, 0.5])


def stiffness(p, cls=sparse.csr_array):
    return cls((np.append(p + 1, p**2), PLACES), shape=(3, 3))


def laplacian(p):
    line = sparse.diags([-p[0], 3 * p, -p[1:]], [-1, 0, 1], shape=(3, 3))
    return sparse.kron(line, sparse.identity(3)) + sparse.kron(A, line)


SECOND_ORDER = {
    "linear": lambda p: interp1d(*table(p))(POINTS * p[1] / 1.4),
    "cubic": lambda p: spline(p)(POINTS * p[1]),
    "grid": lambda p: grid(p)((POINTS * p[0], p[1] / 2.1)),
    "products": lambda p: stiffness(p) @ np.sin(p) + p @ stiffness(p, sparse.coo_matrix).T,
    "spsolve": lambda p: spsolve(stiffness(p), p * V),
}
FIRST_ORDER = {
    "kinds": lambda p: np.array(
        [
            interp1d(*table(p), k, fill_value="extrapolate")(POINTS * p[1])
            for k in ("cubic", "zero", "nearest", "previous", 1)
        ]
    ),
    "unsorted": lambda p: (
        interp1d(KNOTS[::-1], table(p)[1].T, "quadratic", 0)(p / 2)
        + interp1d(KNOTS, table(p)[1], "next")(p).T
    ),
    "fill": lambda p: interp1d(*table(p), bounds_error=False, fill_value=(p[:2], 2))([-1, p[0], 9]),
    "constant line": lambda p: (
        interp1d(KNOTS, KNOTS**2)(p) + interp1d(KNOTS, KNOTS**4, "cubic")(p) / 9
    ),
    "ends": lambda p: np.array(
        [spline(p, 4, e)(p) for e in ("natural", "periodic", ((2, p[:2]), (1, p[1:])))]
    ),
    "few knots": lambda p: np.array(
        [spline(p, n, e)(p) for n in (2, 3) for e in ("not-a-knot", "periodic")]
    ),
    "many knots": lambda p: spline(p, 600)(POINTS),
    "calculus": lambda p: (
        spline(p)(p[0], 2)
        + spline(p).derivative()(1)
        + spline(p).integrate(p[0], 2)
        + spline(p, 4, "periodic").integrate(-1, 4 * p[1])
    ),
    "hermite": lambda p: CubicHermiteSpline(KNOTS[:3], p, p**2)(p[0]),
    "outside": lambda p: sum(
        grid(p, bounds_error=False, fill_value=v)([[9, 0.3], p[:2] / 2.1]) for v in (None, 1.0)
    ),
    "constant grid": lambda p: RegularGridInterpolator([KNOTS], KNOTS**2)(p),
    "layouts": lambda p: sparse.bmat(
        [[sparse.csc_array((p, [2, 0, 1], [0, 1, 1, 3])), A], [None, sparse.csr_array(np.diag(p))]]
    ).toarray(),
    "arithmetic": lambda p: (
        (
            A * p[0] - stiffness(p) / p[1] + (A * p) @ stiffness(p) - A.multiply(-stiffness(p))
        ).toarray()
        / 9
    ),
    "matrices": lambda p: (p[0] * sparse.csr_matrix(A) * stiffness(p, sparse.csc_matrix)) * V / 9,
    "parts": lambda p: (
        (k := stiffness(p)).diagonal()
        + k.sum(0)
        + k[1, 1]
        + k[[2, 0]][:, 1:].sum()
        + (k + np.eye(3))[0]
    ),
    "written": lambda p: written_into(p).T @ V + spsolve(written_into(p), V),
    "columns": lambda p: spsolve(laplacian(p).tocsc(), np.ones((9, 2)) * p[:2]) + spsolve(A, p)[0],
    "complex": lambda p: abs(spsolve(stiffness(p) + 1j * p[0] * A, V + 1j * p)),
}


@pytest.mark.parametrize("name", SECOND_ORDER | FIRST_ORDER)
def test_derivatives(name):
    check((SECOND_ORDER | FIRST_ORDER)[name], P, order=2 if name in SECOND_ORDER else 1)


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_batches_and_single_precision(name):
    f, batch = SECOND_ORDER[name], np.array([P, np.multiply(P, 1.03)], np.float32)
    assert_same(pjd.vmap(f)(batch), np.array([f(p) for p in batch]), rtol=1e-5)


def sharing(make, write, read):
    """Reads an object that is made from an array, after a write into one or the other."""

    def f(p):
        array = np.cumsum(p)
        made = make(array)
        write(array, made, p)
        return np.append(read(made), array)

    return f


def by_rows(entries):
    return sparse.csr_array((entries, [2, 0, 1], [0, 1, 1, 3]))


def into_array(array, _, p):
    array *= p[0]


def at(point):
    return lambda f: f(point)


def times_v(a):
    return a @ V


WRITES = {
    "entries": (by_rows, into_array, times_v),
    "coordinates": (lambda x: sparse.coo_array((x, ([2, 0, 2], [1, 0, 1]))).T, into_array, times_v),
    "copied entries": (lambda x: by_rows(x).tocsc(), into_array, times_v),
    "keys": (lambda x: by_rows(x).asformat("dok"), into_array, times_v),
    "scaled": (by_rows, lambda _, a, p: imul(a, p[0]), times_v),
    "same format": (lambda x: 2 * by_rows(x), lambda _, a, p: imul(a.tocsr(), p[0]), times_v),
    "transposed": (lambda x: 2 * by_rows(x), lambda _, a, p: itruediv(a.T, p[0]), times_v),
    "copy": (by_rows, lambda _, a, p: imul(a.copy(), p[0]), times_v),
    "grid values": (lambda x: RegularGridInterpolator([KNOTS[:3]], x), into_array, at([0.3])),
    "grid knots": (lambda x: RegularGridInterpolator([x], V), into_array, at([1.0])),
    "strided knots": (lambda x: RegularGridInterpolator([x[::2]], V[:2]), into_array, at([1.0])),
    "line": (lambda x: interp1d(x, x, copy=False, assume_sorted=True), into_array, at(1.0)),
    "copied line": (lambda x: interp1d(KNOTS[:3], x), into_array, at(0.3)),
    "fitted line": (
        lambda x: interp1d(KNOTS[:3], x, 2, copy=False, assume_sorted=True),
        into_array,
        at(0.3),
    ),
    "derivative": (
        lambda x: CubicSpline(KNOTS[:3], x),
        lambda _, s, p: imul(s.derivative(0).c, p[0]),
        at(0.3),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_later_write_is_seen_where_scipy_shares_memory(name):
    check(sharing(*WRITES[name]), P, order=1)


def test_a_point_outside_raises_as_in_scipy():
    for f in (
        lambda p: interp1d(KNOTS, p * KNOTS)(p),
        lambda p: grid(p * np.ones(3))([p * p, 0.3]).sum(),
    ):
        slope = pjd.jit(pjd.grad(f))
        close(slope(0.9), (f(0.9 + 1e-6) - f(0.9 - 1e-6)) / 2e-6, 1e-6)
        with pytest.raises(ValueError, match=r"above the interpolation range|out of bounds"):
            slope(4.0)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: spsolve(sparse.csr_array(np.outer(p, [1, 0, 0])), V), "singular"),
        (lambda p: cg(stiffness(p), V)[0], "did not converge"),
        (lambda p: stiffness(p).power(2).sum(), "power"),
        (lambda p: stiffness(p).setdiag(1), "in place"),
        (lambda p: spline(p).roots()[0], "roots"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_refusals(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_tables.py"):
        pjd.grad(lambda p: np.sum(f(p)))(np.array(P))


def test_what_has_no_rule_still_runs_under_jit():
    f = lambda p: cg(stiffness(p) @ stiffness(p).T, V)[0] + stiffness(p).power(2).sum()
    compiled = pjd.jit(f)
    for p in (np.array(P), np.ones(3)):
        close(compiled(p), f(p), 1e-9)


def test_a_singular_matrix_gives_nan_where_no_gradient_is_taken():
    solve = pjd.jit(lambda p: spsolve(sparse.diags_array(p).tocsc(), np.ones(2)))
    np.testing.assert_allclose(solve(np.array([1.0, 2.0])), [1, 0.5])
    with pytest.warns(sparse.linalg.MatrixRankWarning):
        assert np.isnan(solve(np.array([1.0, 0.0]))).all()
