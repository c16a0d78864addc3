"""What a sparse Jacobian of a five-point stencil costs, in calls of the NumPy function."""

import os
import statistics
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # waiting threads would count as processor time

import numpy as np
from timing import print_heading, print_row

import pyjdiff as pjd

SIZE = 300
ROUNDS, CALLS = 5, 15


def sliced(u):
    out, middle = u.copy(), u[1:-1, 1:-1]
    neighbours = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    out[1:-1, 1:-1] = neighbours - 4 * middle + np.exp(middle)
    return out


def rolled(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u * u


def looped(u):
    out = u.copy()
    for i in range(1, SIZE - 1):
        for j in range(1, SIZE - 1):
            neighbours = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1]
            out[i, j] = neighbours - 4 * u[i, j] + np.exp(u[i, j])
    return out


def processor_times(calls):
    """The median time of each, in rounds. Other processes would lengthen only the longer calls."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, found in zip(calls, times):
            for _ in range(CALLS):
                start = time.process_time()
                call()
                found.append(time.process_time() - start)
    return [statistics.median(found) for found in times]


def measure(f, baseline, u):
    eager = pjd.jacobian(f, sparse=True)
    compiled, start = pjd.jit(eager), time.process_time()
    matrix = compiled(u)
    first = time.process_time() - start
    step = 1e-6 * np.random.default_rng(1).normal(size=u.shape)
    change = (baseline(u + step) - baseline(u - step)) / 2
    np.testing.assert_allclose(matrix @ step.ravel(), change.ravel(), atol=1e-12)
    plain, *others = processor_times([lambda: baseline(u), lambda: compiled(u), lambda: eager(u)])
    print_row(f.__name__, f"{matrix.nnz:,}", first, 1e3 * plain, *(t / plain for t in others))


def main():
    u = np.random.default_rng(0).normal(size=(SIZE, SIZE))
    pjd.jacobian(np.sin, sparse=True)(np.ones(3))  # starts Julia
    columns = "Stencil", "Entries", "First call, s", "NumPy, ms", "With `jit`", "Without"
    print_heading(f"A five-point stencil on {SIZE} by {SIZE} points", *columns)
    for f, baseline in ((sliced, sliced), (rolled, rolled), (looped, sliced)):
        measure(f, baseline, u)


if __name__ == "__main__":
    main()
