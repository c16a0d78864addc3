"""Cases at the edges of the sweeps of a loop, and of the join of a branch on a mapped value."""

from collections import defaultdict, deque

import numpy as np
import pytest
from loop_checks import assert_compiled, assert_right, noting

import pyjdiff as pjd

XS = np.array([-1.3, 0.4, 2.2, 0.9, -0.2])


def invariant_that_is_nan(x):
    total = 0.0
    for i in range(5):
        a = x[i]
        for j in range(5):
            if a > 0:
                total += a * np.log(a) * x[j]
    return total


def overwritten_nan(x):
    y = 0.0
    for i in range(4):
        y = np.log(x[i]) * x[2]
    return y


@pytest.mark.parametrize("f", [invariant_that_is_nan, overwritten_nan])
def test_a_nan_that_does_not_count_has_no_gradient(f):
    with np.errstate(invalid="ignore"):
        with noting() as notes:
            found = pjd.value_and_grad(f)(XS)
        assert_compiled(notes)
        assert_right(f, XS, found)


def deques_of_two_capacities(x):
    recent = deque([1.0, x], maxlen=2) if x > 0 else deque([x, 2.0], maxlen=3)
    recent.append(5.0)
    return recent[0]


def two_default_factories(x):
    table = defaultdict(lambda: 1.0) if x > 0 else defaultdict(lambda: 2.0)
    return table["absent"] * x


def keys_in_two_orders(x):
    table = {}
    if x > 0:
        table["a"], table["b"] = 1.0, x
    else:
        table["b"], table["a"] = 3.0 * x, x * x
    return next(iter(table.values()))


def nan_fails_both_comparisons(x):
    root = np.sqrt(x)
    first = "low" if root < 1 else "high"
    second = "above" if root >= 0.5 else "not"
    return (len(first) + 10 * len(second)) * x


@pytest.mark.parametrize(
    "f",
    [
        deques_of_two_capacities,
        two_default_factories,
        keys_in_two_orders,
        nan_fails_both_comparisons,
    ],
)
def test_each_member_gets_what_its_own_side_leaves(f):
    with np.errstate(invalid="ignore"):
        found = pjd.value_and_grad(lambda xs: np.sum(pjd.vmap(f)(xs)))(XS)
        assert_right(lambda xs: sum(map(f, xs)), XS, found)


def test_a_side_that_writes_into_an_array_of_objects():
    def f(x):
        items = np.array([1.0, None], object)
        if x > 0:
            items[0] = 2.0
        return items[0] * x

    np.testing.assert_allclose(pjd.vmap(f)(XS), [f(x) for x in XS])


def test_two_variables_that_end_as_one_older_array_stay_one():
    def f(x):
        u, v = np.sin(x), np.cos(x)
        for _ in range(4):
            if x[1] > 0:
                v = u
            if x[2] > 9:
                u = np.cos(v)
        u *= 2
        return u @ x + v.sum()

    with noting() as notes:
        found = pjd.value_and_grad(f)(XS)
    assert_compiled(notes)
    assert_right(f, XS, found)
