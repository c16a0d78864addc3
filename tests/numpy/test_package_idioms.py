"""Corners of NumPy that the code of packages visits."""

import configparser
import io
import os
import tokenize
import warnings

import numpy as np
import pytest
from helpers import assert_differentiates, executables
from numpy.lib.stride_tricks import sliding_window_view

import pyjdiff as pjd

X = np.array([0.3, 1.4, 0.8, 2.1])
TABLE = np.arange(6.0).reshape(3, 1, 2)


def allocated(x):
    with np.nditer([x, TABLE[..., :1], None], ["buffered"], op_dtypes=[float] * 3) as steps:
        for a, b, out in steps:
            out[...] = a * b if a > 1 else np.sin(a)
        return steps.operands[2]


def by_multi_index(x):
    steps, result = np.nditer(x.reshape(2, 2), flags=["multi_index"]), np.zeros((2, 2))
    while not steps.finished:
        result[steps.multi_index[::-1]] = steps[0] ** 2
        steps.iternext()
    return result


def in_place(x):
    y, total = x.copy(), np.zeros(())
    steps = np.nditer([y, total], ["reduce_ok"], [["readwrite"]] * 2)
    for a, _ in steps:
        a *= a
        steps[1] = steps[1] + a
    return y * total


IDIOMS = {
    "nditer that allocates": allocated,
    "nditer with an index": by_multi_index,
    "nditer that writes": in_place,
    "nditer by columns": lambda x: [a * a for a in np.nditer(x.reshape(2, 2), order="F")],
    "broadcast shape": lambda x: x * np.ones(np.broadcast(x, TABLE[..., :1]).shape),
    "broadcast items": lambda x: [a * b for a, b in np.broadcast(x[:2], [[x[2]], [1.0]])],
    "writeable windows": lambda x: sliding_window_view(x, 2, writeable=True),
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


@pytest.mark.parametrize(
    ("iterate", "cause"),
    [
        (lambda x: np.nditer(x.reshape(2, 2).T), "memory layout"),
        (lambda x: np.nditer(x, ["external_loop"]), "external_loop"),
        (lambda x: np.nditer(x, op_axes=[[0]]), "op_axes"),
        (lambda x: np.nditer(x).itviews, "itviews"),
    ],
)
def test_iterator_that_is_refused(iterate, cause):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        pjd.grad(lambda x: np.sum(next(iterate(x))))(X)


def test_write_through_overlapping_windows_is_refused():
    def f(x):
        y = 2 * x
        sliding_window_view(y, 2, writeable=True)[0, 1] = 5.0
        return y.sum()

    with pytest.raises(pjd.DifferentiationError, match="overlap"):
        pjd.grad(f)(X)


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


def test_question_about_a_folder_is_asked_again_on_every_call(tmp_path):
    folder = str(tmp_path / "tables")
    slope = pjd.jit(pjd.grad(lambda x: x * (3 if os.path.isdir(folder) else 2)))
    assert slope(1.0) == 2 and executables(slope)
    os.mkdir(folder)
    assert slope(1.0) == 3
