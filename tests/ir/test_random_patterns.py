"""Sparse Jacobians of programs that nobody chose, away from the point where they were traced."""

import contextlib

import numpy as np
import pytest
from random_programs import random_program

import pyjdiff as pjd

#: Few enough for a dense Jacobian to be quick.
MOST_ENTRIES = 200_000


def check_program(seed):
    """The number of entries that the patterns have left out, at all the points that were tried."""
    source, x = random_program(seed, mixed=False)
    exec(source, scope := {"np": np})
    rng, left_out = np.random.default_rng(seed), 0

    def results(x):
        arrays = [np.ravel(a) for a in scope["f"](x)[1] if np.asarray(a).dtype.kind == "f"]
        return np.concatenate(arrays)

    def loss(x):
        return scope["f"](x)[0]

    if x.size * results(x).size > MOST_ENTRIES:
        return 0
    transform, f = (pjd.hessian, loss) if seed % 3 == 0 else (pjd.jacobian, results)
    compiled, dense = pjd.jit(transform(f, sparse=True)), pjd.jit(transform(f))
    for sign, distance in ((1, 1e-3), (-1, 0.5), (1, 2)):
        moved = x.copy(order="K")
        moved[...] = sign * x + distance * rng.normal(size=x.shape)
        expected = None
        # The other side of a branch may be a number, or read-only, which a later line rejects.
        with contextlib.suppress(ValueError, TypeError, AttributeError, pjd.DifferentiationError):
            expected = dense(moved).reshape(-1, x.size)
        if expected is not None:
            matrix, scale = compiled(moved), 1 + np.abs(expected).max(initial=0)
            np.testing.assert_allclose(matrix.toarray(), expected, 0, 1e-9 * scale, err_msg=source)
            left_out += expected.size - matrix.nnz
    return left_out


@pytest.mark.parametrize("part", range(3))
def test_random_patterns(part, request):
    first, count = map(request.config.getoption, ("first_program", "programs"))
    assert sum(map(check_program, range(first + part, first + max(count // 12, 12), 3))) > 0
