"""Loops that are easy to compile to other numbers or other effects than Python's."""

import types

import numpy as np
import pytest
from loop_checks import POINTS, assert_compiled, assert_right, noting

import pyjdiff as pjd
from pyjdiff._loops import merging

X = POINTS[0]


def lists_of_two_earlier_steps(x):
    old, now = [x[0] * i for i in range(20)], [x[1] * i for i in range(20)]
    for _ in range(12):
        new = [0.9 * now[i] - 0.5 * old[i] + x[2] for i in range(20)]
        old, now = now, new
    return sum(now) + 2 * sum(old)


def integer_that_wraps(x):
    h, total = np.int64(7), x[1]
    with np.errstate(over="ignore"):
        for _ in range(60):
            h = h * 31 + 7
            total += x[0] if h < 0 else 0.0
    return total


def drawn_integers(x):
    rng, total = np.random.default_rng(0), 0.0
    for _ in range(20):
        counts = rng.integers(0, 6, size=3)
        counts[0] = 2.5
        total += x[rng.integers(6)] * counts.sum()
    return total + rng.random()


def results_in_out(x):
    a, b = x * 1, np.zeros(6)
    for _ in range(12):
        np.add(a, a[::-1], out=b)
        np.multiply(b, 0.4, out=a)[0] += x[1]
    return a @ b


def trajectory_from_an_argument(x):
    states = []
    for _ in range(20):
        states.append(x)
        x = np.sin(x)
    return np.sum(states)


def chain_that_repeats_its_last(x):
    chain = [x]
    for i in range(20):
        chain.append(chain[-1] if i % 3 else 0.9 * chain[-1])
    return np.sum(chain)


@pytest.mark.parametrize(
    "f",
    [
        lists_of_two_earlier_steps,
        integer_that_wraps,
        drawn_integers,
        results_in_out,
        trajectory_from_an_argument,
        chain_that_repeats_its_last,
    ],
)
def test_compiled_as_python_means_it(f):
    with noting() as notes:
        assert_right(f, X, pjd.value_and_grad(f)(X))
    assert_compiled(notes)


def drawn_seeds(x):
    rng, total = np.random.default_rng(0), 0.0
    for _ in range(20):
        total += x[0] * (int(rng.integers(2**60)) % 7)
    return total


def view_of_a_view(x):
    a = np.outer(x, x)
    for _ in range(12):
        corner = a[:, 0].reshape(2, 3).transpose()
        corner[0, 0] += x[1]
    return a.sum()


def copy_into_a_reshaped_column(x):
    a = np.outer(x, x)
    for _ in range(12):
        np.copyto(a[:, 0].reshape(2, 3), 1.1 * a[:2, :3])
    return a.sum()


def view_by_columns(x):
    a = np.outer(x, x).T
    for i in range(12):
        flat = a.reshape(-1, order="F")
        flat[i] += x[1]
    return a.sum()


def copy_of_an_array_by_columns(x):
    total = 0.0
    for _ in range(12):
        a = np.zeros((2, 3), order="F")
        flat = a.ravel()
        flat[0] = x[1]
        total += a.sum() + x[0]
    return total


def any_that_stops_early(x):
    o, total = types.SimpleNamespace(a=x[0]), 0.0

    def step():
        o.a = 1.01 * o.a
        return o.a > 0

    for _ in range(20):
        if any(step() for _ in range(2)):
            total += o.a
    return total


def slice_between_two_loops(x):
    h = []
    for i in range(20):
        h.append(x * i)
    w = h[2:6]
    for i in range(20):
        h.append(h[i] * 0.5)
    w[2][1] = 3.0
    return np.sum(h)


def view_of_a_growing_dict(x):
    total = 0.0
    for _ in range(20):
        d = {"a": x[0]}
        values = d.values()
        d["b"] = x[1]
        total += sum(values)
    return total


def first_array_of_a_trajectory(x):
    u = first = x * 2
    path = []
    for _ in range(20):
        path.append(u)
        u = np.sin(u)
    first[:] = 0
    return np.sum(path)


def items_that_are_not_replaced(x):
    rows = list(np.outer(np.arange(20.0), x))
    kept, gone = rows[1], rows[2]
    for i in range(2, 20, 2):
        rows[i] = np.sin(rows[i - 1])
    kept += 1
    gone += 1
    return np.sum(np.square(rows))


def rows_in_a_list(x):
    a = np.outer(np.arange(20.0), x)
    rows = [a[i] for i in range(20)]
    rows[15][0] = 3.0
    a *= 2
    return a.sum() + np.sum(rows)


def chosen_array(x):
    members = list(np.outer(np.arange(20.0), x))
    for i in range(20):
        if i == 7:
            best = members[i]
    members[7][0] = 9.0
    return best.sum()


def chosen_list(x):
    points = list([[x[0] * i, 1.0] for i in range(70)])
    for i in range(70):
        if i == 7:
            best = points[i]
    best[0] = 9.0
    return points[7][0] + x[1]


def filtered_arrays(x):
    particles = list(np.outer(np.arange(20.0), x))
    for particle in [p for p in particles if p[0] > 1]:
        particle += x[1]
    return np.sum(particles)


def filtered_lists(x):
    points = list([[x[0] * i, 1.0] for i in range(70)])
    for point in [p for p in points if p[0] > 1]:
        point[1] += x[1]
    return np.sum(points)


@pytest.mark.parametrize(
    "f",
    [
        drawn_seeds,
        view_of_a_view,
        copy_into_a_reshaped_column,
        view_by_columns,
        copy_of_an_array_by_columns,
        rows_in_a_list,
        chosen_array,
        chosen_list,
        filtered_arrays,
        filtered_lists,
        any_that_stops_early,
        slice_between_two_loops,
        view_of_a_growing_dict,
        first_array_of_a_trajectory,
        items_that_are_not_replaced,
    ],
)
def test_left_to_python(f):
    with noting():
        assert_right(f, X, pjd.value_and_grad(f)(X))


def test_a_write_into_an_array_that_a_list_may_have_twice_is_refused():
    def f(x):
        chain = []
        for i in range(20):
            if i % 3 == 0:
                x = 1.1 * x
            chain.append(x)
        chain[4][0] = 0.0
        return np.sum(chain)

    with noting(), pytest.raises(pjd.DifferentiationError, match="has put into a list"):
        pjd.grad(f)(X)


@pytest.mark.parametrize("wrap", [lambda f: f, pjd.jit])
def test_logged_numbers_are_real_afterwards(wrap):
    log, record = [], types.SimpleNamespace()

    def f(x):
        total = 0.0
        for _ in range(20):
            total += x[0]
            log.append(total)
            record.last = total
        return total

    with noting() as notes:
        wrap(pjd.grad(f))(X)
    assert_compiled(notes)
    assert {type(x) for x in (*log, record.last)} == {np.float64}
    np.testing.assert_allclose(log, X[0] * np.arange(1, 21))


def test_merging_that_would_never_end_is_given_up_once(monkeypatch):
    monkeypatch.setattr(merging, "_MOST_WORK", 20_000)
    source = f"""def f(x):
    total = 0.0
    for i in range(9):
        tree = (total,)
        {"tree = (tree, tree); " * 50}
        if x[0] > 0.5:
            total += x[1] * i
        total += len(tree) * x[2]
    return total"""
    exec(source, names := {})
    with noting() as notes:
        assert_right(names["f"], X, pjd.value_and_grad(names["f"])(X))
    reasons = [note.reason for note in notes if note.reason]
    assert reasons == ["has too many branches and values to compile"]
