"""Checks of a function from a vector to an array, against differences of its plain values."""

import numpy as np
from helpers import assert_same, executables, finite_differences

import pyjdiff as pjd


def _loss(f):
    def loss(x):
        y = np.ravel(f(x))
        return np.sum(np.cos(np.arange(len(y))) * np.sin(y))

    return loss


def check_gradient(f, x):
    """Under `jit`, at the traced point and at another that the same trace must serve."""
    loss, x = _loss(f), np.array(x)
    compiled = pjd.jit(pjd.value_and_grad(loss))
    for point in (x, 1.07 * x):
        value, gradient = compiled(point)
        assert np.isclose(value, loss(point), 1e-10, 1e-10)
        assert_same(gradient, finite_differences(loss, point, 1e-6), 1e-6)
    assert len(executables(compiled)) == 1


def check_transforms(f, x):
    """Without `jit`: a batch, the gradient through it, and a Hessian."""
    loss, x = _loss(f), np.array(x)
    batch = np.stack([x, 1.03 * x])
    value, gradient = pjd.value_and_grad(lambda batch: np.sum(pjd.vmap(loss)(batch)))(batch)
    assert np.isclose(value, sum(map(loss, batch)), 1e-10, 1e-10)
    assert_same(gradient, np.stack([finite_differences(loss, row, 1e-6) for row in batch]), 1e-6)
    slope = lambda x: (loss(x + 1e-4) - loss(x - 1e-4)) / 2e-4
    assert_same(np.sum(pjd.hessian(loss)(x), 1), finite_differences(slope, x, 1e-4), 1e-4)
