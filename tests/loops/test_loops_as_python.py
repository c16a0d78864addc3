"""Where a compiled loop holds values in another form than Python, no difference may show."""

import itertools
import math
import operator

import numpy as np
import pytest
from loop_checks import (
    POINTS,
    assert_agrees,
    assert_compiled,
    assert_curvature,
    assert_right,
    noting,
)

import pyjdiff as pjd

X = POINTS[0]
pytestmark = pytest.mark.filterwarnings("ignore:jit.*traced anew")


class Thing:
    def __init__(self, a):
        self.a, self.old = a, 2 * a


def truncated(number):
    """1.5 in an array that has its dtype from `number`."""
    a = np.full(2, number)
    a[0] = 1.5
    return a[0]


def assert_as_python(f):
    with noting() as notes:
        assert_right(f, X, pjd.value_and_grad(f)(X))
    return notes


# Numbers of two kinds


def total_that_stays_an_integer(x):
    a = b = 0
    for i in range(20):
        a = a + (x[0] if i > 30 * x[2] else 1)
        b += x[1] if i > 30 else 2
    return a * truncated(a) + x[0] * truncated(b) + isinstance(b, int) + isinstance(a, float)


def integer_through_operations(x):
    level = 0
    for i in range(20):
        level = max(0, -(2 * level) + (x[0] - 0.7) * (i % 2))
    return x[1] * truncated(level) + level + math.copysign(1, -level)


def integers_in_a_list(x):
    items, table, whole = [], [0] * 30, []
    for i in range(20):
        items.append(i if i % 2 else x[0] * i)
        table[i] = table[i - 1] + (x[1] if i > 5 else 1)
        whole.append(x[0] if i > 50 * x[0] + 20 else 1)
    weights = list(map(truncated, (items[2], items[3], table[2], table[9], table[25])))
    return np.dot(weights, x[:5]) + table[19] + x[0] * truncated(np.array(whole)[0])


def integers_of_many_objects(x):
    things = list(map(Thing, [0.0, 0] * 6))
    for i in range(24):
        things[i % 12].a += x[0] if i % 12 == 1 else 1
    a, b, c = things[1].a, things[2].a, things[3].a
    return a * truncated(a) + x[1] * truncated(b) + x[2] * truncated(c)


def integer_that_becomes_complex(x):
    z = 0
    for i in range(20):
        z = z * 0.5j + x[0] if i > 2 else z + 1
    return abs(z)


def clipped_integer(x):
    v = 1
    for i in range(20):
        v = np.clip(v + (x[0] if i > 40 * x[0] + 20 else 1), 0, 9)
    return x[1] * truncated(v)


@pytest.mark.parametrize(
    "f",
    [
        total_that_stays_an_integer,
        integer_through_operations,
        integers_in_a_list,
        integers_of_many_objects,
        integer_that_becomes_complex,
        clipped_integer,
    ],
)
def test_a_compiled_loop_keeps_integers(f):
    assert_compiled(assert_as_python(f))


def test_jit_follows_whether_a_variable_is_an_integer():
    assert_compiled(assert_agrees(total_that_stays_an_integer))


def clipped_in_a_list(x):
    return [max(0, x[0] - 0.1 * i) for i in range(20)]


def clipped_in_many_objects(x):
    things = list(map(Thing, [1.0] * 12))
    for i in range(12):
        things[i].a = max(0, x[0] - 0.1 * i)
    return list(map(operator.attrgetter("a"), things))


@pytest.mark.parametrize("clipped", [clipped_in_a_list, clipped_in_many_objects])
def test_jit_follows_which_items_are_integers(clipped):
    def f(x):
        items = clipped(x)
        return x[1] * (truncated(items[1]) + 2 * truncated(items[7]) + isinstance(items[-1], int))

    compiled = pjd.jit(pjd.value_and_grad(f))
    for first in 0.45, 0.95, 0.05, 0.45:
        x = np.array([first, 2.0])
        with noting() as notes:
            assert_right(f, x, compiled(x))
        assert not any(note.reason for note in notes)


@pytest.mark.parametrize("clipped", [clipped_in_a_list, clipped_in_many_objects])
@pytest.mark.parametrize("take", [lambda items: items[7], lambda items: np.array(items)[7]])
def test_the_kind_of_an_item_that_differs_between_members_may_not_show(clipped, take):
    with noting():
        found = pjd.vmap(lambda x: take(clipped(x)) + 0.5)(POINTS)
        np.testing.assert_allclose(found, np.maximum(0, POINTS[:, 0] - 0.7) + 0.5)
        with pytest.raises(pjd.DifferentiationError, match="an int for some members"):
            pjd.vmap(lambda x: truncated(take(clipped(x))))(POINTS)


def test_a_number_of_two_kinds_under_transforms():
    def f(x):
        level = 0
        for i in range(20):
            level = max(0, level * x[1] + (x[0] - 0.7) * i)
        return level * x[1]

    expected = list(map(f, POINTS))
    with noting() as notes:
        np.testing.assert_allclose(pjd.vmap(f)(POINTS), expected)
        np.testing.assert_allclose(pjd.scan(lambda c, x: (c, f(x)), 0.0, POINTS)[1], expected)
        assert pjd.eval_shape(f, X).dtype == np.float64
    assert_compiled(notes)
    assert_curvature(f, X, POINTS[2])


def test_a_kind_that_differs_between_members_may_not_show():
    def f(x):
        level = 0
        for i in range(20):
            level = max(0, level + (x[0] - 0.7) * i)
        return truncated(level + 1)

    with noting(), pytest.raises(pjd.DifferentiationError, match="an int for some members"):
        pjd.vmap(f)(POINTS)


USES_OF_A_NUMBER = """
truncated(v)
put(np.array([v, 1]))
put(np.arange(2) * v)
put(np.append(np.arange(2), v))
put(np.zeros(2, np.asarray(v).dtype))
put(np.array([v] * (i + 1)))
np.reciprocal(v)
(v * 3**33 * 27 + 1) % 2
np.sqrt(-v if i < 99 else 1j).imag
""".strip().splitlines()


def put(a):
    a[0] = 1.5
    return a[0]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("use", USES_OF_A_NUMBER)
def test_a_step_in_which_the_kind_of_a_number_shows(use):
    source = f"""def f(x):
    total = 0.0
    for i in range(12):
        v = 3 if i == 10 else 2.5
        total += x[0] * ({use})
    return total"""
    exec(source, names := dict(globals()))
    assert_as_python(names["f"])


def test_a_large_integer_beside_a_float():
    def f(x):
        n = 2**53 - 9
        for i in range(20):
            n = n + 1 if i < 99 * x[0] + 20 else 0.5
        return x[0] * (n % 4)

    assert_as_python(f)


def side_in_an_array(v):
    y = v if v > 0.7 else 0
    z = 2 * y + 1 if v < 1.1 else 1.0
    return v * truncated(z)


def class_of_a_side(v):
    y = v if v > 0.7 else 0
    return v * isinstance(y + 1, int) + (type(y) is int)


@pytest.mark.parametrize("f", [side_in_an_array, class_of_a_side])
def test_a_join_under_vmap_keeps_integers(f):
    values = np.array([0.9, 0.3, 1.2])
    np.testing.assert_allclose(pjd.vmap(f)(values), list(map(f, values)))


def test_many_joins_may_widen_where_that_cannot_show():
    def f(v):
        a = np.zeros(12)
        for i in range(12):
            a[i] = v - i if v > i else 0
        return a.sum()

    values = np.array([3.5, 9.25])
    np.testing.assert_allclose(pjd.vmap(f)(values), list(map(f, values)))


# Arrays in lists


def listed_late(x, first):
    u, path = first, []
    for i in range(20):
        if i > 3:
            path.append(u)
        if i > 5:
            u = np.sin(u + x)
    first += 1
    return np.sum(path)


def swapped(x, first):
    rows = [first, *np.outer(np.arange(20.0), x)]
    for i in range(20):
        rows[i], rows[i + 1] = rows[i + 1], rows[i]
    first += 1
    return np.sum(rows)


def popped_into_a_variable(x, first):
    rows = [*np.outer(np.arange(19.0), x), first, x * 3]
    for _ in range(20):
        last = rows.pop(0)
    first += 1
    return last.sum()


def given_to_another_object(x, first):
    things = [Thing(a=first), *(Thing(a=x * i) for i in range(12))]
    for i in range(1, 13):
        things[i].a = things[i - 1].a
    first += 1
    return things[5].a.sum()


@pytest.mark.parametrize("make", [np.sin, lambda _: np.ones(6)], ids=["traced", "plain"])
@pytest.mark.parametrize(
    "f", [listed_late, swapped, popped_into_a_variable, given_to_another_object]
)
def test_a_write_that_a_copy_would_miss_is_refused(f, make):
    with noting(), pytest.raises(pjd.DifferentiationError, match="has put into a list"):
        pjd.grad(lambda x: f(x, make(x)))(X)


def moved_by_pop(x):
    rows = [x * i for i in range(30)]
    kept, gone = rows[25], rows[3]
    for i in range(12):
        rows.append(np.sin(rows.pop(i % 3)))
    kept += 1
    gone += 1
    rows[0][0] = 2.0
    return np.sum(np.square(rows) * np.arange(30)[:, None])


def taken_between_two_loops(x):
    rows = []
    for i in range(20):
        rows.append(x * i)
    kept = rows[1]
    for i in range(2, 20):
        rows[i] = np.sin(rows[i])
    kept += 1
    return np.sum(np.square(rows))


def only_stacked(x):
    things, total = list(map(Thing, np.outer(np.arange(12), x))), 0.0
    for _ in range(12):
        total += np.array([thing.a for thing in things]).sum()
    things[3].a += 1
    return total * things[3].a.sum()


def handed_on_and_replaced(x):
    things = list(map(Thing, np.outer(np.arange(12), x)))
    for _ in range(2):
        for thing in things:
            thing.old, thing.a = thing.a, np.sin(thing.a) + thing.old
    things[3].a += 1
    return things[3].a @ things[3].old


@pytest.mark.parametrize(
    "f", [moved_by_pop, taken_between_two_loops, only_stacked, handed_on_and_replaced]
)
def test_older_arrays_stay_themselves(f):
    assert_compiled(assert_as_python(f))


def test_listing_the_arrays_of_many_objects():
    def f(x):
        things, seen = [Thing(a=x * i) for i in range(12)], []
        for thing in things:
            seen.append(thing.a)
        things[3].a += 1
        return np.sum(np.square(seen))

    assert_as_python(f)


def test_a_body_may_not_write_into_the_arrays_of_outside_objects():
    def f(x):
        things = [Thing(a=x * i) for i in range(12)]

        def body(v):
            for thing in things:
                thing.a[0] += v
            return things[3].a[0]

        return pjd.scan(lambda carry, v: (carry + body(v), None), 0.0, x)[0]

    with noting() as notes, pytest.raises(pjd.DifferentiationError, match="outlives it"):
        pjd.grad(f)(X)
    assert any("not its own" in note.reason for note in notes)


# The order of arrays in memory

LAYOUTS = """
a.T * 2
(a * 2).T
(a * 2)[::2]
(a * 2)[1:, ::-2]
(a * 2)[:, 1]
np.zeros((3, 4), order="F")
np.cumsum(a.T, axis=0)
np.zeros_like(a.T)
a[:, [1, 2, 4]]
a.T + a
a.T.copy()
a.T @ a.T
(a.T * 2).reshape(4, 9)
outside[1:, 1:] * a[0, 0]
outside.T * a[0, 0]
""".strip().splitlines()
#: NumPy's order is known for these, so the loop is compiled.
KNOWN = {*LAYOUTS[1:5], *LAYOUTS[9:14]}


@pytest.mark.parametrize("expression", LAYOUTS)
def test_a_new_array_leaves_in_its_own_order(expression):
    source = f"""def f(x):
    a, outside = np.outer(x, x + 1), np.outer(x, x + 2)
    for i in range(10):
        a = np.sin(a)
        b = {expression}
    b.ravel()[0] += x[0]
    b.T.ravel()[-1] += 2 * x[1]
    return b.sum()"""
    exec(source, names := dict(globals()))
    notes = assert_as_python(names["f"])
    if expression in KNOWN:
        assert_compiled(notes)


def test_arrays_by_columns_in_a_list():
    def f(x):
        a, items = np.outer(x, x + 1), []
        for i in range(10):
            items.append(a.T * i)
        items[3].ravel()[0] += x[0]
        return np.sum(items)

    assert_as_python(f)


# Iterators and populations


def pairs_from_one_iterator(x):
    total = 0.0
    for a, b in zip(*[iter(range(40))] * 2):
        total += x[0] * a * b
    return total


def zipped_iterator_with_a_name(x):
    numbers, total = iter(range(40)), 0.0
    for a, _ in zip(numbers, itertools.count()):
        total += x[0] * a
        if a > 20:
            break
    return total * next(numbers)


def one_of_ragged_rows(x):
    rows, total = [[1.0 * j for j in range(i + 3)] for i in range(20)], 0.0
    for i, v in enumerate(rows[15]):
        total += x[0] * v * rows[i][1]
    return total


def rows_in_a_tuple(x):
    rows = tuple([0.0] * 3 for _ in range(20))
    for i in range(20):
        rows[i][1] += x[0] * (1 + rows[i - 1][1])
    return rows[19][1]


def view_in_a_tuple_that_is_walked(x):
    things = [Thing(a=x * i) for i in range(12)]
    for thing in things:
        for i, v in enumerate((x * 1, thing.a)):
            if i == 0:
                thing.a = np.sin(thing.a)
            v += 1
    return things[3].a.sum()


def empty_view_of_a_dict(x):
    total, table = 0.0, {}
    for _ in range(12):
        total += x[0] if table.values() else x[1]
    return total


@pytest.mark.parametrize(
    "f",
    [
        pairs_from_one_iterator,
        zipped_iterator_with_a_name,
        one_of_ragged_rows,
        rows_in_a_tuple,
        view_in_a_tuple_that_is_walked,
        empty_view_of_a_dict,
    ],
)
def test_iterators_and_populations(f):
    assert_as_python(f)
