"""Filters, transforms and linear solvers on a million points, as multiples of SciPy's own time.

python benchmarks/linear_maps.py [name ...]

The times are those of the process, and the least of three calls after the one that traces.
"""

import sys
import time

import numpy as np
from scipy import fft, integrate, interpolate, linalg, ndimage, signal, sparse
from scipy.sparse.linalg import cg, eigsh, expm_multiply, splu
from timing import print_heading, print_row

import pyjdiff as pjd

N = 1_000_000
B, A = signal.butter(4, 0.2)
SOS = signal.butter(8, 0.2, output="sos")
GRID = np.linspace(0, 1, N)
LOAD = np.cos(40 * GRID)
WELL = np.where(np.arange(N) == N // 2, -5.0, 0.0)


def band(x):
    return np.stack([np.full(N, -1.0), 3 + x, np.full(N, -1.0)])


def matrix(x):
    return sparse.diags([np.full(N - 1, -1.0), 3 + x, np.full(N - 1, -1.0)], [-1, 0, 1])


CASES = {
    "dct": fft.dct,
    "idst": fft.idst,
    "dct4": lambda x: fft.dct(x, 4),
    "dctn": lambda x: fft.dctn(x.reshape(1000, -1)),
    "hilbert": lambda x: signal.hilbert(x).imag,
    "detrend": signal.detrend,
    "savgol_filter": lambda x: signal.savgol_filter(x, 21, 3),
    "lfilter": lambda x: signal.lfilter(B, A, x),
    "sosfilt": lambda x: signal.sosfilt(SOS, x),
    "filtfilt": lambda x: signal.filtfilt(B, A, x),
    "sosfiltfilt": lambda x: signal.sosfiltfilt(SOS, x),
    "spline_filter": ndimage.spline_filter,
    "simpson": lambda x: integrate.simpson(x, GRID),
    "CubicSpline": lambda x: interpolate.CubicSpline(GRID, x)(0.99 * GRID),
    "solve_banded": lambda x: linalg.solve_banded((1, 1), band(x), LOAD),
    "solveh_banded": lambda x: linalg.solveh_banded(band(x)[:2], LOAD),
    "cholesky_banded": lambda x: linalg.cholesky_banded(band(x)[:2]),
    "splu": lambda x: splu(matrix(x).tocsc()).solve(LOAD),
    "cg": lambda x: cg(matrix(x), LOAD)[0],
    "eigsh": lambda x: eigsh(matrix(x + WELL), 1, which="SA")[0],
    "expm_multiply": lambda x: expm_multiply(-matrix(x).tocsr(), LOAD),
}


def seconds(f, x):
    f(x)
    times = []
    for _ in range(3):
        x = 1.001 * x  # the factors of a matrix that comes again are kept
        start = time.process_time()
        f(x)
        times.append(time.process_time() - start)
    return min(times)


def main(names):
    x = np.random.default_rng(0).random(N)
    print_heading("A million points", "Function", "SciPy, ms", "Value", "Value and gradient")
    for name in names or CASES:

        def loss(x, f=CASES[name]):
            return np.sum(f(x) ** 2)

        plain = seconds(loss, x)
        ratios = (seconds(pjd.jit(f), x) / plain for f in (loss, pjd.value_and_grad(loss)))
        print_row(name, 1e3 * plain, *ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
