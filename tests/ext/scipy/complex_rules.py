"""Calls of SciPy on a complex vector `z` and matrix `a`, by the functions that each one reaches."""

import numpy as np
from scipy import fft, interpolate, linalg, ndimage, signal, sparse
from scipy.sparse import linalg as solvers

EYE, KNOTS = np.eye(2), np.array([0.0, 1.0, 2.5])
B = np.array([1 + 0.5j, -0.3j])


def assembled(z):
    matrix = sparse.lil_array((2, 2), dtype=complex)
    matrix[0, 1] = z[0]
    matrix[[0, 1], [0, 1]] = z[1:3]
    return matrix.tocsr() @ B


def hermitian(a):
    return a @ a.conj().T + EYE


def iterative(name, is_hermitian=False):
    def solve(z, a):
        matrix = sparse.csr_array(hermitian(a) if is_hermitian else a)
        return getattr(solvers, name)(matrix, z[:2], rtol=1e-13)[0]

    return solve


def preconditioned(z, a):
    factors = solvers.spilu(matrix := sparse.csc_array(a))
    inverse = solvers.LinearOperator((2, 2), factors.solve, dtype=complex)
    return solvers.gmres(matrix, z[:2], rtol=1e-13, M=inverse)[0]


def integrated(z, _):
    curve = interpolate.PPoly(z.reshape(2, 2), KNOTS)
    return curve([0.3, 1.7]) + curve.antiderivative()(2.0) + curve.integrate(0.2, 2.0)


CALLS = {
    "lil_insert lil_fancy_set lil_flatten_to_array": lambda z, a: assembled(z),
    "dct dst idct idst": lambda z, a: fft.dct(z) * fft.dst(z) + fft.idct(z, 3) * fft.idst(z, 1),
    "dctn dstn idctn idstn": lambda z, a: fft.dctn(a) * fft.dstn(a) + fft.idctn(a) * fft.idstn(a),
    "evaluate fix_continuity integrate": integrated,
    "evaluate_bernstein": lambda z, a: interpolate.BPoly(a, KNOTS)([0.3, 1.7]),
    "evaluate_linear_2d": lambda z, a: interpolate.interpn(([0, 1], [0, 2]), a, [0.3, 0.4]),
    "pinvh polar": lambda z, a: linalg.pinvh(hermitian(a)) + np.multiply(*linalg.polar(a)),
    "sqrtm logm": lambda z, a: linalg.sqrtm(a) * linalg.logm(a),
    "fractional_matrix_power": lambda z, a: linalg.fractional_matrix_power(a, 0.3),
    "solve_sylvester": lambda z, a: linalg.solve_sylvester(a, a.T @ a, a * a),
    "solve_continuous_lyapunov": lambda z, a: linalg.solve_continuous_lyapunov(a, a * a),
    "solve_discrete_lyapunov": lambda z, a: linalg.solve_discrete_lyapunov(a / 9, a * a),
    "solve_continuous_are": lambda z, a: linalg.solve_continuous_are(a, a.T, hermitian(a), EYE),
    "solve_discrete_are": lambda z, a: linalg.solve_discrete_are(a, a.T, hermitian(a), EYE),
    "fourier_shift detrend": lambda z, a: ndimage.fourier_shift(z, 0.3) * signal.detrend(z),
    "splu": lambda z, a: solvers.splu(sparse.csc_array(a)).solve(z[:2], "H"),
    "factorized": lambda z, a: solvers.factorized(sparse.csc_array(a))(z[:2]),
    "spilu": preconditioned,
    "expm_multiply": lambda z, a: solvers.expm_multiply(sparse.csr_array(a), z[:2]),
    "cg": iterative("cg", is_hermitian=True),
    **{
        name: iterative(name) for name in "bicg bicgstab cgs gmres lgmres gcrotmk qmr tfqmr".split()
    },
}
#: SciPy takes no complex numbers in these, or their rules refuse them with a cause of their own.
REAL_ONLY = {"KDTree", "cKDTree", "eigsh", "make_interp_spline", "minres"}
NAMES = {name for names in CALLS for name in names.split()} | REAL_ONLY
