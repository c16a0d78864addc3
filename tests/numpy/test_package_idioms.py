"""Corners of NumPy that the code of packages visits."""

import numpy as np
import pytest
from helpers import assert_differentiates

import pyjdiff as pjd

X = np.array([0.3, 1.4, 0.8, 2.1])
TABLE = np.arange(6.0).reshape(3, 1, 2)

IDIOMS = {
    "broadcast shape": lambda x: x * np.ones(np.broadcast(x, TABLE[..., :1]).shape),
    "broadcast items": lambda x: [a * b for a, b in np.broadcast(x[:2], [[x[2]], [1.0]])],
    "finfo": lambda x: x * np.finfo(x[0]).precision,
    "order of a vector": lambda x: np.ravel(x[None, ::-1], "K").reshape((2, 2), order="A"),
    "signature": lambda x: np.vectorize(np.dot, signature="(n),(n)->()")(x.reshape(2, 2), TABLE),
    "signature of scalars": lambda x: np.vectorize(lambda s, v: s * v, signature="(),(n)->(n)")(
        x, v=x[:2]
    ),
    "signature with a closure": lambda x: np.vectorize(
        lambda v, k: (v * x[k], x[0] * v.sum()), signature="(n)->(n),()", excluded=[1]
    )(TABLE, 2)[0],
    "pieces": lambda x: np.piecewise(x, [x < 1], [lambda s: np.array(s) ** 2, np.sin]),
    "cache": lambda x: np.vectorize(lambda s: s * s if s > 1 else -s, cache=True)(x),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    assert_differentiates(lambda x: np.sum(np.cumsum(IDIOMS[name](x)) ** 2), X)


def test_signature_is_checked_by_numpy():
    inner = np.vectorize(np.dot, signature="(n),(n)->()")
    with pytest.raises(ValueError, match="core dimension"):
        pjd.grad(lambda x: inner(x, x[:2]))(X)


def test_cache_saves_the_trial_call():
    calls = []
    square = np.vectorize(lambda s: calls.append(1) or s * s, cache=True)
    np.testing.assert_allclose(pjd.grad(lambda x: square(x).sum())(X), 2 * X)
    assert len(calls) == len(X)
