"""Everyday code that NumPy's protocols alone would let escape."""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from math import exp as math_exp

import numpy as np
import pytest
from helpers import assert_differentiates, assert_same
from numpy import array, zeros

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("error:.*traced anew")

X = np.array([0.7, 1.3, 2.1])
A = np.arange(9.0).reshape(3, 3) / 7
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


@program
def arrays_from_scalars(x):
    turn = array([[np.cos(x[0]), -x[1]], (1, x[2])], dtype=float)
    lists = np.sum([x[0], x[1] ** 2]) + np.exp([x[0], x[2]]) @ turn @ (np.ones(2) * [x[1], 2])
    return lists + np.sum(np.r_[x, 1.0, x[0]] ** 2) + np.full(2, x[1]).sum() * np.float64(x[0])


@program
def conversions(x):
    return A.dot(np.asarray(x, dtype=float)).dot(copy.deepcopy(x)) + sum(x.tolist()) * x[:1].item()


@program
def python_numbers(x):
    a, b, c = map(float, x)
    assert isinstance(a, float) and type(x) is np.ndarray and isinstance(x[0], np.floating)
    return math_exp(a) * math.log(b, 2) + math.atan2(b, c) + max(a, b) ** 2 * math.floor(c) + c % 1


@program
def store_into_zeros(x):
    path = zeros(4)
    for i in range(3):
        path[i + 1] = path[i] * x[i] + x[0]
    return np.sum(path**2) + path.mean() + sum(path) + sum([path, path])[1] + (-path)[2]


@program
def store_into_a_computed_array(x):
    b = 2 * A
    b[0] = x
    b[1:, 1:] *= x[1]
    b += x
    return np.trace(b @ b.T)


@program
def views_taken_before_the_store(x):
    b = np.ones((3, 4), order="F")
    views = [
        b[1],
        b.T,
        b[::-1, ::2],
        b.T.reshape(-1)[5:],
        b.diagonal(),
        np.broadcast_to(b, (2, 3, 4)),
    ]
    b[:, 1] = x
    views[0][2:] = x[:2] ** 2
    views[3][0] = x[2] ** 3
    return sum(np.sum(np.sin(view)) for view in views) + np.sum(np.concatenate(views[:1]))


@program
def rows_of_an_iterator(x):
    b, v = np.ones((3, 3)), np.arange(3.0)
    for i, (row, element) in enumerate(zip(b, v)):
        row[i] = v[i] = element + x[i] ** 2
    return np.sum(b @ v)


@program
def writes_through_views(x):
    y = np.outer(x, x)
    column, flat = y[:, 1], y.reshape(-1)
    column *= x
    flat[::4] += column
    y.T[0, 1:] = y[0, :-1]
    first, _ = np.split(y, [1])
    first -= x**3
    return np.sum(y**2) + flat[3]


@program
def views_of_views_that_are_not_slices(x):
    y = np.outer(x, x)
    windows = np.lib.stride_tricks.sliding_window_view(y, 2, 0).T
    views = [y.diagonal(), y.diagonal(1).reshape(1, 2), windows, np.einsum("ii->i", y).T]
    y[np.argmax(x)].reshape(3, 1)[1] = x[0] ** 3
    y[:2] *= x
    return sum(np.sum(np.sin(view)) for view in views) + np.sum(y**2)


@program
def repeated_indices(x):
    last, once, every, slots = np.zeros(2), np.zeros(2), np.zeros(2), [1, 1, 0]
    last[slots] = x
    once[slots] += x**2
    np.add.at(every, slots, x**3)
    return last @ once + every @ every


@program
def out_arguments(x):
    buffer, square = np.ones(3), np.zeros((3, 3))
    np.multiply(x, x, out=buffer)
    np.log(x, out=buffer, where=x > 1)
    np.fill_diagonal(square, buffer)
    np.dot(square, x, out=buffer)
    square.fill(x[0])
    return np.sum(buffer**2) + square[1, 2]


@program
def writes_its_argument(x):
    x -= x.mean()
    x[0] = x[1] ** 2
    return x @ x


@program
def scalars_are_immutable(x):
    y = x * 1
    first = alias = y[0]
    alias += 1
    y[0] = 5
    return first * alias + y @ y


@program
def traced_integers(x):
    best, table, order = np.argmax(x), A.copy(), np.zeros(3, int)
    table[best][0] = x[0]
    order[:] = np.argsort(-x)
    return A[best] @ x + np.sum(table**2) + x[order][0] + np.sum(x[:best]) + [1, 2, 3][best]


class Model:
    def __init__(self, x):
        self.state = np.zeros(3)
        self.state[:] = x

    def __call__(self, k):
        return math.sin(self.energy()) * k

    def energy(self):
        return float(self.state @ self.state)


class Child(Model):
    def energy(self):
        return super().energy() + math.cos(self.state[0])


class Vector:
    def __init__(self, *components):
        self.data = np.zeros(len(components))
        self.data[:] = components

    def __getitem__(self, key):
        return self.data[key]

    def __setitem__(self, key, value):
        self.data[key] = value

    def __add__(self, other):
        return Vector(*(self.data + other.data))

    def __rmul__(self, factor):
        return Vector(*(factor * self.data))

    @property
    def largest(self):
        return self.data[np.argmax(self.data)]

    @largest.setter
    def largest(self, value):
        self.data[np.argmax(self.data)] = value

    @functools.cached_property
    def length(self):
        return math.sqrt(self.data @ self.data)


@program
def properties_and_operators(x):
    v = Vector(*x)
    v += x[0] * v + 2 * v
    v[:2] = v[1:] ** 2
    v.largest = v.largest / 3
    return v.length * v.length + v[0] + v.largest


def helper(x, /, *rest, scale=1.0, **options):
    return scale * math.tanh(x) + sum(rest) + options.get("shift", 0)


@program
def objects_and_calls(x):
    partial = functools.partial(helper, scale=x[1])
    return Child(x)(2) + partial(x[0], *x, **{"shift": x[2]}) + functools.reduce(helper, x)


@program
def python_syntax(x):
    def terms():
        yield from (math.sqrt(v) for v in x)

    @functools.wraps(helper)
    def doubled(v):
        return 2 * helper(v)

    head, *tail = squares = [math.pow(v, 2) for v in x if v > 0]
    with np.errstate(all="raise"):
        try:
            total = {i: t for i, t in enumerate(terms())}[5]
        except KeyError:
            total = doubled(head)
        finally:
            assert len(squares) == 3, "unreachable"
    match tail:
        case [a, b] if 0 < a < b:
            total += a * b
    while total > 1 and not total < 0:
        total /= 2
    return total + locals()["head"]


@program
def calls_that_python_makes_itself(x):
    @dataclasses.dataclass
    class Point:
        SCALE = 2
        first: float

    assert x.ndim == 1, Point
    corners = [x[i + j] for i, j in np.ndindex(2, 2)]
    return (
        Point.SCALE * Point(x[0]).first * sum(c * x[i] for i, c in np.ndenumerate(X)) * corners[3]
    )


@np.errstate(all="ignore")
def quiet_exp(v):
    return math.exp(v)


@contextlib.contextmanager
def buffered(v):
    yield np.array([v, 1.0])


@functools.singledispatch
def describe(value):
    return 0.0


describe.register(np.ndarray, lambda value: math.sin(value[0]))


@program
def decorators_and_type_dispatch(x):
    with buffered(x[1]) as pair:
        total = quiet_exp(x[0]) * pair[0] + describe(x)
    match x, x[0]:
        case np.ndarray(), float():
            total *= x[2]
    assert (
        hasattr(x, "__len__") and not hasattr(x[0], "__len__") and getattr(x[0], "__iter__", 1) == 1
    )
    np.testing.assert_allclose(x, x)
    return total * math.fsum(x * range(3)) * (not math.isclose(x[0], 5))


def test_fsum_keeps_what_a_plain_sum_loses():
    f = pjd.jit(pjd.value_and_grad(lambda d: math.fsum([1e100, 1e50, 3 * d, -1e100, -1e50])))
    assert [f(0.5), f(0.75), f(math.inf)] == [(1.5, 3), (2.25, 3), (math.inf, 3)]


def test_fsum_of_many_sizes(mode):
    def f(d, sizes):
        return math.fsum([*sizes, 3 * d, *-sizes]) ** 2

    both = mode(pjd.value_and_grad(f))
    for sizes in np.arange(6.0), 10.0 ** np.arange(300, 0, -50), np.ones(6):
        assert both(0.5, sizes) == (2.25, 9)
    with pytest.raises(OverflowError):
        both(0.5, np.full(6, 1e308))
    with pytest.raises(ValueError, match="inf"):
        both(0.5, np.full(6, np.inf))


@program
def written_arrays_inside_containers(x):
    rows = [np.zeros(2), np.zeros(2), np.zeros(2)]
    for row, value in zip(rows, x):
        row[:] = value
    kept = copy.deepcopy({"rows": rows})["rows"]
    rows[0][0] = 9
    return max(kept, key=np.linalg.norm) @ sorted(rows, key=np.sum)[0] + np.sum(x[:2][kept[1] > 0])


@program
def write_ahead_of_an_iterator(x):
    u, total = np.ones(4), 0.0
    for i, v in enumerate(u):
        u[(i + 1) % 4] = x[i % 3] * v
        total += max(0.0, v)
    return total


@pytest.mark.parametrize("f", PROGRAMS)
def test_program(f):
    assert_differentiates(f, X, other=np.array([0.8, 1.9, 1.2]))


def test_function_without_source():
    scope = {"np": np}
    exec("def f(x):\n out = np.zeros(2)\n out[1] = x[0] ** 2\n return out.sum()", scope)
    assert_differentiates(scope["f"], X)


def test_closures_and_globals_are_shared():
    calls = 0

    def f(x):
        nonlocal calls
        calls += 1
        return x * calls

    assert [pjd.grad(f)(1.0), pjd.grad(f)(1.0), calls] == [1.0, 2.0, 2]


def test_stored_values_are_plain_afterwards(mode):
    log = []

    def f(x):
        buffer = np.zeros(2)
        buffer[0] = loss = np.sum(x**2)
        log.extend([float(loss), x * 2, buffer, f"{loss:.2f}", "%.1f" % loss])  # noqa: UP031
        return loss

    mode(pjd.grad(f))(X)
    loss = np.sum(X**2)
    assert float(log[0]) == loss and log[3:] == [f"{loss:.2f}", f"{loss:.1f}"]
    assert_same([log[1] + 1, np.asarray(log[1]), log[1].sum()], [2 * X + 1, 2 * X, 2 * X.sum()])
    assert_same(log[2], np.array([loss, 0]))
    assert_same(pjd.grad(lambda y: np.sum(y * log[1]))(X), 2 * X)


@pytest.mark.parametrize(
    "first_write",
    [
        "pass",
        "work[0] = 5",
        "work -= 1",
        "work.fill(2)",
        "np.exp(work, work)",
        "np.copyto(work, 3)",
    ],
)
def test_other_arguments_are_left_unchanged(first_write, mode):
    scope = {"np": np}
    exec(f"def f(x, work):\n {first_write}\n work[1:] = x[1:] ** 2\n return np.sum(work)", scope)
    work = np.ones(3)
    assert_same(mode(pjd.grad(scope["f"]))(X, work), 2 * X * [0, 1, 1])
    assert_same(work, np.ones(3))


def test_argument_reached_by_another_name(mode):
    stored = X.copy()

    def f(x):
        stored[:] = x
        return np.sum(stored * x)

    assert_same(mode(pjd.grad(f))(stored), 2 * X)
    assert_same(stored, X)


def test_nothing_global_changes():
    before, seen = (dict(vars(np)), dict(vars(math))), []

    def elsewhere():
        seen.append((type(np.zeros(2)), type(np.array([1.0])), np.random.default_rng(0).normal()))

    def f(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert all(vars(np)[k] is v for k, v in before[0].items()) and vars(math) == before[1]
        return x * np.random.default_rng(0).normal()

    draw = np.random.default_rng(0).normal()
    assert pjd.grad(f)(1.0) == draw
    assert seen == [(np.ndarray, np.ndarray, draw)]


def views_of_a_scalars_array(x):
    for cell in ((x[0] * x[1])[...], np.asarray(x[0] + 1), np.array(x[2] ** 2)):
        np.expand_dims(cell, 0)[0] *= x[1]
        cell.reshape(-1)[:] += x[2]
        x = x + cell
    return np.sum(x**2)


def overlap_through_new_axes(x):
    y = np.concatenate([x, x[:2] ** 2])
    y[::2, None] = y[:3].reshape(3, 1)
    return np.sum(y**3 * np.arange(5))


@pytest.mark.parametrize("f", [views_of_a_scalars_array, overlap_through_new_axes])
def test_writes_where_the_traced_layout_is_not_numpys(f):
    assert_differentiates(f, np.array([0.3, -0.7, 1.1]))
