"""Refusals are short, and name the cause, the user's line and the way out."""

import functools
import pickle
import pprint
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from helpers import assert_same

import pyjdiff as pjd

X = np.array([0.5, 1.5, 2.0])


def check_message(error, cause, line, way_out):
    message = str(error.value)
    assert cause in message and way_out in message
    assert f"{__file__}:{line}\n" in message
    assert len(message.splitlines()) <= 4 and len(message) < 500 + len(__file__)
    assert_same(pjd.grad(lambda x: np.sum(x**2))(X), 2 * X)  # the next call works


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: np.sum(scipy.special.mathieu_a(1, x)), "mathieu_a has no differentiation rule"),
        (lambda x: np.vecdot(x, x, axes=[0, 0]), "vecdot with axes= has no"),
        (lambda x: np.frompyfunc(max, 2, 1).reduce(x), "reduce with the dtype object has no"),
        (lambda x: x.view(np.int64)[0] * 1.0, "ndarray.view with another dtype has no"),
        (lambda x: x.data[0], "data needs a plain value"),
        (lambda x: pickle.loads(pickle.dumps(x))[0], "Pickling needs a plain value"),
        (lambda x: functools.cache(np.sin)(x[0]), "a cache needs a plain value"),
        (lambda x: np.zeros(2).flat.__setitem__(0, x[0]), "needs a plain value"),
    ],
)
def test_function_without_a_rule(f, cause, mode):
    with pytest.raises(pjd.DifferentiationError) as error:
        mode(pjd.grad(f))(X)
    check_message(error, cause, f.__code__.co_firstlineno, "pjd.stop_gradient")


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: x.astype(np.float16)[0], "dtype float16"),
        (lambda x: np.zeros(3, np.float16).fill(x[0]), "dtype float16"),
        (lambda x: ThreadPoolExecutor(1).submit(np.sum, x).result(), "another thread"),
        (lambda x: float(f"{x[0]:.3f}"), "read from text"),
        (lambda x: (x * 1).resize(4, refcheck=False), "cannot change"),
        (lambda x: pjd.stop_gradient(x).byteswap(True), "writes into a traced array"),
        (lambda x: pprint.pformat([Hidden(x)]), "was read by code"),
        (lambda x: np.copyto((y := np.tile(x, 2))[::2], y[:3]), "overlaps its target"),
        (lambda x: np.fill_diagonal((y := np.outer(x, x)), y[::-1, 0]), "overlaps its target"),
        (lambda x: np.place((y := x * 1), [0, 1, 1], y[:2]), "overlaps its target"),
        (lambda x: (y := x * 1).flat.__setitem__(slice(1, 3), y[:2]), "overlaps its target"),
    ],
)
def test_other_refusals(f, cause, mode):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        mode(pjd.grad(f))(X)


@pytest.mark.parametrize(
    ("f", "found"),
    [
        (lambda x: x * 2, "an array of shape (3,)"),
        (lambda x: x[:1], "an array of shape (1,)"),
        (lambda x: (x[0], x[1]), "a tuple"),
        (lambda x: None, "None"),
        (lambda x: np.argmax(x), "int64"),
    ],
)
def test_output_that_is_not_a_scalar(f, found, mode):
    with pytest.raises(TypeError) as error:
        mode(pjd.grad(f))(X)
    check_message(error, found, error.tb.tb_lineno, "np.sum")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        (3, "Argument 0 of numpy.sum is of type int"),
        (np.arange(3), "is of type int64"),
        (X > 0, "is of type bool"),
        ({"w": X, "layers": [X, 2]}, "Argument 0['layers'][1] of"),
        ("text", "is of type str"),
    ],
)
def test_integer_argument(argument, cause, mode):
    with pytest.raises(TypeError) as error:
        mode(pjd.grad(np.sum))(argument)
    way_out = "a dataclass or a dict" if type(argument) is str else "dtype=float"
    check_message(error, cause, error.tb.tb_lineno, way_out)


def test_misuse():
    with pytest.raises(TypeError, match="takes a function"):
        pjd.grad(X)
    with pytest.raises(TypeError, match="got 1 positional"):
        pjd.grad(np.sin, argnums=1)(1.0)
    with pytest.raises(ValueError, match="repeats"):
        pjd.grad(np.sin, argnums=(0, -1))(1.0)
    with pytest.raises(TypeError, match="did not return a pair"):
        pjd.grad(np.sin, has_aux=True)(1.0)
    with pytest.raises(TypeError, match="returned a object"):
        pjd.jit(lambda x: object())(X)


def test_refusal_cannot_be_swallowed():
    def f(x):
        try:
            return np.sum(scipy.special.mathieu_a(1, x))
        except Exception:
            return 0.0

    with pytest.raises(pjd.DifferentiationError, match="mathieu_a"):
        pjd.grad(f)(X)


class Hidden:
    """Code without hooks sees the memory of `buffer`."""

    def __init__(self, x):
        self.buffer = np.zeros(3)
        self.buffer[:] = x

    def __hash__(self):
        return int(self.buffer[0] > 0)

    def wipe(self):
        thread = threading.Thread(target=lambda: self.buffer.fill(0))
        thread.start()
        thread.join()
        return 0


def test_unseen_access_to_a_written_array_is_refused(mode):
    with pytest.raises(pjd.DifferentiationError, match="was read by code"):
        mode(pjd.grad(lambda x: len({Hidden(x)}) * x[0]))(X)
    with pytest.raises(pjd.DifferentiationError, match="was written by code"):
        mode(pjd.grad(lambda x: (h := Hidden(x)).wipe() + h.buffer[0]))(X)


def test_numpys_errors_arise_on_the_users_line(mode):
    def f(x):
        return np.sum(x + np.ones(4))

    with pytest.raises(ValueError, match="could not be broadcast") as error:
        mode(pjd.grad(f))(X)
    lines = [frame.lineno for frame in traceback.extract_tb(error.tb) if frame.name == "f"]
    assert lines == [f.__code__.co_firstlineno + 1]


def test_written_array_is_plain_again_after_an_error():
    shared = np.zeros(3)

    def f(x):
        shared[0] = x[0]
        raise KeyError

    with pytest.raises(KeyError):
        pjd.grad(f)(X)
    assert_same(shared, np.array([0.5, 0, 0]))
