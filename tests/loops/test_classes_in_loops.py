"""A compiled loop never goes round what a class, or the user's stand-in for a function, does."""

import collections
import enum
import functools
import math
import types

import numpy as np
import pytest
from loop_checks import POINTS, assert_right, noting

import pyjdiff as pjd

X = POINTS[0]
CLOCK = types.SimpleNamespace(now=0)


class Doubling:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, 2 * value)


class Reading:
    a = 1.0

    def __getattribute__(self, name):
        return CLOCK.now if name == "a" else object.__getattribute__(self, name)


class Now:
    def __get__(self, instance, owner):
        return CLOCK.now


class Undeletable(Now):
    def __delete__(self, instance):
        raise AttributeError


class Timed:
    a, b = Now(), Undeletable()

    def __init__(self):
        vars(self)["b"] = 100.0


class Meta(type):
    @property
    def a(cls):
        return CLOCK.now

    def __getattr__(cls, name):
        if name != "b":
            raise AttributeError(name)
        return CLOCK.now

    def __instancecheck__(cls, instance):
        return CLOCK.now > 4

    def __call__(cls, *args):
        return CLOCK.now


class Odd(metaclass=Meta):
    pass


class Made:
    def __new__(cls):
        return CLOCK.now


class Posing:
    @property
    def __class__(self):
        return float


class Phase(enum.Enum):
    ONE = 1

    @property
    def a(self):
        return CLOCK.now


Pair = collections.namedtuple("Pair", "a b")


class Backwards(Pair):
    def __iter__(self):
        return iter((self.b, self.a))


class Shadowed(Pair):
    @property
    def a(self):
        return CLOCK.now


class Counted(Pair):
    def __init__(self, *_):
        CLOCK.now += 1


class Adding:
    def __add__(self, other):
        return 1.0

    def _add(self, factor, other):
        return factor * other

    __iadd__ = functools.partialmethod(_add, 3.0)


class Numbers:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, 2.0])

    def __rmul__(self, other):
        return 7.0


class Scaled(np.ndarray):
    def __getitem__(self, key):
        return 3 * np.asarray(self)[key]


def set_and_read(thing, value):
    thing.a = value
    return thing.a


def added(a, b):
    a += b
    return a


def first(pair):
    a, _ = pair
    return a


USES = {
    "set_and_read(o, i)": Doubling,
    "o.a": Reading,
    "o.a + 0": Timed,
    "o.b": Timed,
    "Timed.a": int,
    "Odd.a": int,
    "Odd.b": int,
    "Odd()": int,
    "isinstance(i, Odd)": int,
    "Made()": int,
    "isinstance(o, float)": Posing,
    "(o.__class__ is float)": Posing,
    "Phase.ONE.a": int,
    "first(o)": lambda: Backwards(1.0, 2.0),
    "first(Backwards(1.0, i))": int,
    "Shadowed(1.0, i).a": int,
    "Counted(1.0, i).a * CLOCK.now": int,
    "added(o, i)": Adding,
    "np.sum(np.float64(i) * o)": Numbers,
    "o[i]": lambda: np.arange(12.0).view(Scaled),
    "o[i % 2].sum()": lambda: np.ma.array(np.ones((2, 3)), mask=np.eye(2, 3)),
    "o[i % 2][i % 3]": lambda: [np.arange(3.0).view(Scaled) for _ in range(20)],
}
SOURCE = """def f(x):
    o, total = make(), 0.0
    for i in range(12):
        CLOCK.now = i
        total += x[0] * ({})
    return total"""


@pytest.mark.parametrize("use", USES)
def test_a_class_has_its_say(use):
    exec(SOURCE.format(use), names := dict(globals(), make=USES[use]))
    with noting():
        assert_right(names["f"], X, pjd.value_and_grad(names["f"])(X))


def square(v):
    return v * v


class Box:
    def __init__(self, v=1.0):
        self.v = v

    def __call__(self, v):
        return v

    def __add__(self, v):
        return v

    def method(self, v):
        return v

    @property
    def size(self):
        return 1.0


BOX, BOXES = Box(), [Box() for _ in range(12)]
REPLACED = {
    "square(x[0])": square,
    "sum(map(square, x[:1]))": square,
    "functools.partial(square, x[0])()": square,
    "np.sin(x[0])": np.sin,
    "np.linalg.norm(x)": np.linalg.norm,
    "math.exp(x[0])": math.exp,
    "Box(x[0])": Box,
    "BOX(x[0])": BOX,
    "BOX + x[0]": Box.__add__,
    "BOX.method(x[0])": BOX.method,
    "BOX.method(x[1])": Box.method,
    "BOX.size": Box.size,
    "BOXES[i](x[0]) if i == 5 else 7.0": BOXES[5],
    "BOXES[i].method(x[0]) if i == 5 else 7.0": BOXES[5].method,
}


@pytest.mark.parametrize("use", REPLACED)
def test_a_replaced_function_is_not_inlined(use):
    exec(SOURCE.format(use), names := dict(globals(), make=int))
    with pjd.replace(REPLACED[use], lambda *_: 7.0), noting():
        gradient = pjd.grad(names["f"])(X)
    np.testing.assert_allclose(gradient, 12 * 7.0 * np.eye(6)[0])


def test_a_loop_that_calls_python_code_of_a_library():
    stats = pytest.importorskip("scipy.stats")

    def f(x):
        total = 0.0
        for i in range(10):
            total += stats.rayleigh.logpdf(1.0 + i, scale=x[0]) + stats.variation(x + i)
        return total

    with noting():
        assert_right(f, X, pjd.value_and_grad(f)(X))


def with_subclasses(x):
    scaled, masked, total = x.view(Scaled), np.ma.array(x, mask=[0, 1] * 3), 0.0
    rows = [(x * i).view(Scaled) for i in range(20)]
    for i in range(12):
        total += scaled[i % 6] + rows[i][1]
    for i in range(12):
        total += (masked * i).sum()
    for _ in range(12):
        total += x[0] * isinstance(scaled, Scaled) + x[1] * (type(scaled) is Scaled)
    for i in range(12):
        total += x.view(Scaled)[i % 6]
    for _ in range(12):
        x = np.sin(x) + masked.size
    return total + x[0]


def with_tables(x):
    pd = pytest.importorskip("pandas")
    series, total = pd.Series(x, index=range(5, -1, -1)), 0.0
    table = pd.DataFrame({"a": x, "b": [1.0, np.nan] * 3})
    for i in range(12):
        total += i * series[i % 6]
    for i in range(12):
        total += i * (table["a"] * table["b"]).sum()
    for _ in range(12):
        total += x[0] * isinstance(table, pd.DataFrame) + x[1] * isinstance(series, np.ndarray)
    return total


@pytest.mark.parametrize("f", [with_subclasses, with_tables])
def test_traced_objects_keep_their_own_behaviour(f):
    with noting():
        assert_right(f, X, pjd.value_and_grad(f)(X))
