"""Loops of array statements, in the form of `loop_models.py`. NumPy's value is the yardstick."""

import numpy as np


def elimination(scale=1):
    """A dense system, by an LU factorisation and two triangular solves on slices."""
    n = max(int(300 * scale ** (1 / 3)), 2)
    rng = np.random.default_rng(0)

    def objective(a, b):
        lu, x = a.copy(), b.copy()
        for k in range(n - 1):
            lu[k + 1 :, k] /= lu[k, k]
            lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
        for i in range(n):
            x[i] -= lu[i, :i] @ x[:i]
        for i in reversed(range(n)):
            x[i] = (x[i] - lu[i, i + 1 :] @ x[i + 1 :]) / lu[i, i]
        return np.sum(x**2)

    return objective, (rng.normal(size=(n, n)) / n**0.5 + 3 * np.eye(n), rng.normal(size=n))


def gram_schmidt(scale=1):
    """Each column is normalised, and taken out of all the later ones."""
    n = max(int(200 * scale ** (1 / 3)), 2)
    rng = np.random.default_rng(0)

    def objective(a, weights):
        x = a.copy()
        for i in range(n):
            x[:, i] /= np.linalg.norm(x[:, i])
            x[:, i + 1 :] -= np.outer(x[:, i], x[:, i] @ x[:, i + 1 :])
        return np.sum(weights * x)

    return objective, (rng.normal(size=(2 * n, n)), rng.normal(size=(2 * n, n)))


def relaxation(scale=1):
    """Jacobi's iteration for a screened Poisson equation, until its residual is small."""
    n = max(int(100 * scale**0.5), 4)

    def objective(source):
        u, residual = np.zeros((n, n)), np.inf
        while residual > 1e-8:
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            new = (around + source[1:-1, 1:-1]) / 4.05
            residual = np.max(np.abs(new - u[1:-1, 1:-1]))
            u[1:-1, 1:-1] = new
        return np.mean(u**2)

    return objective, (np.random.default_rng(0).random((n, n)),)


LOOPS = (elimination, gram_schmidt, relaxation)
