"""Ways out of a trace: each gives the right result or is refused, and none outlasts the trace."""

import ast
import collections
import configparser
import contextlib
import ctypes
import decimal
import fractions
import functools
import hashlib
import heapq
import io
import json
import math
import pickle
import struct
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.special
import scipy.stats
from helpers import assert_differentiates, assert_same, executables

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("error:.*traced anew")

X = np.array([0.7, 1.3, 2.1])


class Holder:
    def __init__(self, x):
        self.data = np.zeros(3)
        self.data[:] = x


class Descriptor:
    def __get__(self, owner, cls):
        return owner.sign()


class Signed(Holder):
    """Every method only compares, so NaNs in place of the data would not reach the result."""

    described = Descriptor()

    def sign(self):
        return 2 if self.data[0] > 0 else 3

    def __abs__(self):
        return self.sign()

    def __neg__(self):
        return self.sign()

    def __len__(self):
        return self.sign()

    def __next__(self):
        return self.sign()

    def __float__(self):
        return self.sign() / 1

    def __getattr__(self, name):
        return self.sign()

    def __bool__(self):
        return self.sign() == 2

    def __lt__(self, other):
        return self.sign() == 2

    def __contains__(self, item):
        return self.sign() == item

    def __enter__(self):
        return self.sign()

    def __exit__(self, *error):
        pass

    def __int__(self):
        return self.sign()


@pytest.mark.parametrize(
    "use",
    [
        abs,
        len,
        next,
        float,
        bool,
        lambda s: -s,
        lambda s: s.missing + getattr(s, "absent", 0),
        lambda s: (2 if s else 3) + (not s),
        lambda s: s < 1,
        lambda s: 2 in s,
    ],
)
def test_special_methods_have_hooks(use):
    assert_differentiates(lambda x: use(Signed(x)) * np.sum(x**2), X, other=-X)


def test_a_truth_method_may_compare_the_values_of_a_solver():
    class Positive:
        def __init__(self, value):
            self.value = value

        def __bool__(self):
            return self.value > 0

    def area(a):
        return scipy.integrate.quad(lambda t: a * t if Positive(float(t)) else 0 * a, -1, 2)[0]

    assert pjd.grad(area)(1.0) == pytest.approx(2)


SHARED = np.zeros(3)


def signs():
    while True:
        yield 2 if SHARED[0] > 0 else 3


def shared_sign(*_):
    return 2.0 if SHARED[0] > 0 else 3.0


CALLED_BY_C = functools.lru_cache(0)(shared_sign)


class Callback:
    @functools.lru_cache(0)  # noqa: B019
    def sign(self, *_):
        return shared_sign()


def entered(x):
    with Signed(x) as sign:
        return sign


def resumed_in_a_loop(x, started):
    for i, sign in started:
        SHARED[:] = x
        if i:
            return sign


@pytest.mark.parametrize(
    "use",
    [
        resumed_in_a_loop,
        lambda x, started: heapq.heapify([Signed(x), Signed(-x)]) or 1,
        lambda x, started: SHARED.fill(x[0]) or next(started)[1],
        lambda x, started: SHARED.fill(x[0]) or Callback().sign(),
        lambda x, started: SHARED.fill(x[0]) or CALLED_BY_C(),
    ],
)
def test_comparison_in_code_without_hooks_is_refused(use, mode):
    started = enumerate(signs())
    with pytest.raises(pjd.DifferentiationError, match="was read by code"):
        mode(pjd.grad(lambda x: use(x, started) * x[0]))(X)
    assert sys.getprofile() is None


@pytest.mark.parametrize(
    "use",
    [
        entered,
        lambda x: int(Signed(x)),
        lambda x: Signed(x).described,
        lambda x: len(sorted([Signed(x), Signed(-x)])),
    ],
)
def test_comparison_in_a_special_method(use):
    assert_differentiates(lambda x: use(x) * x[0], X, other=-X)


def test_truth_that_later_bytecode_takes_in_sight(mode):
    def f(x):
        return (2 + ((Signed(x) and None) is None)) * x[0]

    if sys.version_info >= (3, 12):
        assert_differentiates(f, X, other=-X)
    else:
        with pytest.raises(pjd.DifferentiationError, match="was read by code"):
            mode(pjd.grad(f))(X)


def test_callbacks_and_generators_that_are_safe():
    steps = (1.0 for _ in iter(int, 1))

    def f(x):
        SHARED[:] = x
        return scipy.integrate.quad(func=shared_sign, a=0, b=1)[0] * next(steps) * SHARED[1]

    assert_same([pjd.grad(f)(X), pjd.grad(f)(-X)], [np.array([0, 2.0, 0]), np.array([0, 3.0, 0])])


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda v: float(str(v)),
        lambda v: float(repr(float(v)).encode()),
        lambda v: np.float64(f"{v:.3f}"),
        lambda v: np.array([f"{v}"], dtype=float)[0],
        lambda v: np.array([f"{v}"]).astype(float)[0],
        lambda v: np.loadtxt(io.StringIO(f"{v} 1"))[0],
        lambda v: float(np.array2string(v[None])[1:-1]),
        lambda v: json.loads(f'{{"a": {v}}}')["a"],
        lambda v: json.loads(json.dumps([v]))[0],
        lambda v: ast.literal_eval(f"{v}"),
        lambda v: eval(f"{v} * X[0]"),
        lambda v: ast.parse(f"{v}", mode="eval").body.value,
        lambda v: configparser.ConfigParser({"v": f"{v}"}).getfloat("DEFAULT", "v"),
        lambda v: complex(f"{v}").real,
        lambda v: float(decimal.Decimal(f"{v}")),
        lambda v: float(fractions.Fraction(f"{v}")),
    ],
)
def test_float_read_back_from_text_is_refused(round_trip, mode):
    with pytest.raises(pjd.DifferentiationError, match="read from text"):
        mode(pjd.grad(lambda x: round_trip(x[0]) * x[1]))(X)


def test_the_constant_of_a_formula_is_not_taken_for_a_shown_float():
    def f(x):
        return len(f"{x}") * ast.parse("2.35 * width", mode="eval").body.left.value * x

    assert pjd.grad(f)(1.5) == 3 * 2.35


def test_text_of_a_float_is_not_frozen():
    for f in (lambda x: f"loss {x:.1f}", lambda x: int(f"{x:.0f}")):
        compiled = pjd.jit(f)
        assert [compiled(1.0), compiled(2.0)] == [f(1.0), f(2.0)]


def test_printing_a_loss(mode, capsys):
    def f(x):
        loss = np.sum(x**2)
        print(f"loss {loss:.2f}", x, json.dumps({"x": float(x[0])}))
        return loss * np.ones(1, "f8")[0] * float("inf") ** 0

    assert_same(mode(pjd.grad(f))(X), 2 * X)
    assert capsys.readouterr().out == f"loss {X @ X:.2f} {X} " + '{"x": 0.7}\n'


LATEST = None


def test_logged_numbers_are_real_afterwards(mode):
    history, recent, slots = [], collections.deque([0.0], 2), [None]
    table, owner = {}, types.SimpleNamespace()

    def f(x):
        global LATEST
        loss = np.sum(x**2)
        history.append(float(loss))
        history.append({"step": 1, "parts": (loss.item(), x.tolist()[0])})
        recent.append(loss.item())
        recent.append(loss)
        table["loss"] = slots[0] = owner.loss = LATEST = float(loss)
        return history[0] + table["loss"] + owner.loss

    assert_same(mode(pjd.grad(f))(X), 6 * X)
    loss = float(np.sum(X**2))
    assert json.dumps(history) == json.dumps([loss, {"step": 1, "parts": [loss, 0.7]}])
    assert_same([table["loss"], slots[0], owner.loss, LATEST], [loss] * 4)
    assert_same(list(recent), [loss, np.float64(loss)])


def test_number_logged_by_an_inner_transform_stays_traced():
    def outer(x):
        log = []
        pjd.grad(lambda y: log.append(y * x) or y)(2.0)
        return log[0]

    assert pjd.grad(outer)(3.0) == 2.0


@pytest.mark.parametrize(
    "f",
    [
        lambda x: struct.unpack("d", struct.pack("d", x[0]))[0],
        lambda x: ctypes.c_double(x[0]).value,
        lambda x: np.frombuffer(x.tobytes())[0],
        lambda x: np.frombuffer(memoryview(x))[0],
        lambda x: x.ctypes.data_as(ctypes.POINTER(ctypes.c_double))[0],
        lambda x: scipy.linalg.blas.dnrm2(x),
        lambda x: scipy.linalg.blas.dnrm2(Holder(x).data),
        lambda x: scipy.ndimage.generic_filter(x, np.sum, 2)[0],
        lambda x: scipy.integrate.tanhsinh(lambda t: t * x[0], 0, 1).integral,
        lambda x: scipy.optimize.fmin(lambda t: (t - x[0]) ** 2, 0)[0],
        lambda x: pd.Series(x).mode().iloc[0],
        lambda x: hashlib.sha256(x).digest()[0] * x[0],
        lambda x: pickle.loads(pickle.dumps({"x": x}))["x"][0],
        lambda x: pickle.loads(pickle.dumps(Holder(x))).data[0],
        lambda x: 1.0 * (pickle.loads(pickle.dumps([Holder(x)]))[0].data[0] > 0),
        lambda x: np.save(io.BytesIO(), x) or x[0],
    ],
)
def test_code_that_would_drop_a_gradient_is_refused_on_the_users_line(f, mode):
    with pytest.raises(pjd.DifferentiationError) as error:
        mode(pjd.grad(f))(X)
    assert f"{__file__}:{f.__code__.co_firstlineno}\n" in str(error.value)


def test_storing_into_an_array_that_the_caller_owns(mode):
    kept, given = np.ones(3), np.ones(3)

    def f(x, work):
        kept[1:] = x[1:] ** 2
        work[:] = kept * x
        return np.sum(work)

    assert_same(mode(pjd.grad(f))(X, given), np.array([1, *3 * X[1:] ** 2]))
    assert_same([kept, given], [np.array([1, *X[1:] ** 2]), np.ones(3)])


def everyday_results():
    out = np.zeros(3)
    out[:] = np.array([1.0, 2.0, 3.0], dtype=float)
    with pytest.raises(ValueError, match="sequence"):
        out[0] = [1.0, 2.0]
    return [
        *(out, np.eye(3).dot(out), math.exp(out[0]), np.random.default_rng(0).normal(out)),
        *(scipy.special.logsumexp(out), scipy.linalg.solve(np.diag(out), out)),
        *(scipy.stats.norm.logpdf(out), float(out[0]), sys.getprofile() is None),
        np.geterr() == ERRSTATE,
    ]


ERRSTATE = np.geterr()


@pytest.mark.parametrize("ending", [float, lambda loss: {}[0], lambda loss: pickle.dumps(loss)])
def test_numpy_and_scipy_are_untouched(ending, mode):
    modules = (np, np.linalg, np.random, math, scipy.special, scipy.linalg, scipy.stats)
    expected, elsewhere = everyday_results(), []
    names = [dict(vars(module)) for module in modules]
    thread = threading.Thread(target=lambda: elsewhere.extend(everyday_results()))

    def unchanged():
        return all(vars(m)[k] is v for m, old in zip(modules, names) for k, v in old.items())

    def f(x):
        loss = scipy.special.logsumexp(x) * abs(Signed(x)) + scipy.stats.norm.logpdf(x[0])
        thread.start()
        thread.join()
        assert unchanged()
        return ending(loss)

    with contextlib.suppress(KeyError, pjd.DifferentiationError):
        mode(pjd.grad(f))(X)
    assert_same([elsewhere, everyday_results()], [expected, expected])
    assert unchanged()


@pytest.mark.parametrize(
    ("check", "is_traced_once"),
    [
        (lambda x: np.testing.assert_array_less(0, x), True),
        (lambda x: np.testing.assert_allclose(x, abs(x), atol=1e-9), True),
        (lambda x: np.testing.assert_array_equal([x[0], x[1]], abs(x[:2])), True),
        (lambda x: np.testing.assert_equal(x[0], abs(x[0])), True),
        (lambda x: np.testing.assert_almost_equal(x, abs(x), 3), True),
        (lambda x: np.testing.assert_allclose(actual=x, desired=abs(x)), False),
        (lambda x: np.testing.assert_equal({"x": x}, {"x": abs(x)}), False),
        (lambda x: np.testing.assert_array_max_ulp(x, abs(x)), False),
    ],
)
def test_checks_by_numpy_testing_are_made_on_every_call(check, is_traced_once):
    def f(x):
        try:
            check(x)
        except AssertionError:
            return 9 * x[0]
        return x[0]

    slope = pjd.jit(pjd.grad(f))
    assert [slope(x)[0] for x in (X, 2 * X)] == [1, 1]
    assert (len(executables(slope)) == 1) == is_traced_once
    assert [slope(x)[0] for x in (-X, X)] == [9, 1]
    with pytest.raises(pjd.DifferentiationError):
        pjd.vmap(f)(np.array([X, -X]))
