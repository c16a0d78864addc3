"""Comparing a function whose loops are captured with plain Python, and with finite differences."""

import contextlib

import numpy as np

import pyjdiff as pjd
from pyjdiff._trace.capturing import CAPTURING, Loops, Outcome, capturing

POINTS = np.random.default_rng(0).uniform(0.2, 1.2, (3, 6))


@contextlib.contextmanager
def noting(loops=Loops.ALL):
    """The notes on the loops in this block, all of which are captured if they can be."""
    CAPTURING.notes = notes = []
    try:
        with capturing(loops):
            yield notes
    finally:
        CAPTURING.notes = None


def with_outcome(notes, outcome):
    return [note for note in notes if note.outcome is outcome]


def assert_compiled(notes):
    assert not any(note.reason for note in notes), [note for note in notes if note.reason][:3]
    assert with_outcome(notes, Outcome.COMPILED)


def differences(f, x, step=1e-6):
    return np.array([(f(x + h) - f(x - h)) / (2 * step) for h in step * np.eye(len(x))])


def assert_right(f, x, found, tolerance=1e-6):
    value, gradient = found
    np.testing.assert_allclose(value, f(x.copy()), tolerance * 1e-4, 1e-12)
    expected = differences(f, x)
    np.testing.assert_allclose(
        gradient, expected, tolerance, tolerance * np.max(np.abs(expected), initial=0.01)
    )


def assert_curvature(f, x, direction, step=1e-5):
    """The product with the Hessian, against differences of the gradient, itself checked."""
    with capturing(Loops.ALL):
        gradient = pjd.grad(f)
        found = pjd.jvp(gradient, (x,), (direction,))[1]
        expected = (gradient(x + step * direction) - gradient(x - step * direction)) / (2 * step)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5 * np.max(np.abs(expected), initial=0.01))


def assert_agrees(f, loops=Loops.ALL):
    """With `jit` and without. Returns the notes of the first trace."""
    compiled = pjd.jit(pjd.value_and_grad(f))
    with noting(loops) as notes:
        assert_right(f, POINTS[0], compiled(POINTS[0]))
    with capturing(loops):
        for x in POINTS[1:]:
            assert_right(f, x, compiled(x))
        assert_right(f, POINTS[1], pjd.value_and_grad(f)(POINTS[1]))
    return notes
