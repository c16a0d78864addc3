"""Corners of NumPy that the code of packages visits."""

import configparser
import io
import tokenize
import warnings

import numpy as np
import pytest
from helpers import assert_differentiates, executables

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


def test_text_that_is_parsed_from_a_new_stream_is_compiled_and_followed():
    settings = configparser.ConfigParser()
    settings["model"] = {"scale": "2"}

    def f(x):
        stream = io.BytesIO(settings.get("model", "scale").encode())
        return x * float(list(tokenize.tokenize(stream.readline))[1].string)

    slope = pjd.jit(pjd.grad(f))
    assert [slope(1.0), slope(2.0)] == [2, 2] and executables(slope)
    settings["model"]["scale"] = "3"
    assert slope(1.0) == 3


def test_stream_from_outside_is_read_on_every_call():
    stream = io.StringIO("2\n3\n4\n")
    slope = pjd.jit(pjd.grad(lambda x: x * int(next(iter(stream.readline, "")))))
    with warnings.catch_warnings(action="ignore"):
        assert [slope(1.0) for _ in range(3)] == [2, 3, 4]


def test_bound_method_of_an_outside_stream_is_read_on_every_call():
    lines = io.StringIO("2\n3\n4\n").readline
    slope = pjd.jit(pjd.grad(lambda x: x * int(next(tokenize.generate_tokens(lines)).string)))
    with warnings.catch_warnings(action="ignore"):
        assert [slope(1.0) for _ in range(3)] == [2, 3, 4]
