import warnings
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
from helpers import assert_same

import pyjdiff as pjd


def test_leaves():
    assert pjd.tree.leaves({"b": [1, (2, None)], "a": 3}) == [3, 1, 2]
    assert pjd.tree.leaves(OrderedDict(b=1, a=2)) == [1, 2]
    assert pjd.tree.leaves({1: "x", "a": "y"}) == pjd.tree.leaves({"a": "y", 1: "x"})


def test_map_pairs_dicts_by_key_and_keeps_containers():
    result = pjd.tree.map(lambda a, b: a - b, {"b": [5], "a": 7}, {"a": 1, "b": [2]})
    assert list(result.items()) == [("b", [3]), ("a", 6)]
    assert pjd.tree.map(abs, defaultdict(list, a=-1))["missing"] == []


@pytest.mark.parametrize("other", [[1, 2], (1,), (1, (2,)), {"a": 1}, 1])
def test_map_rejects_other_structures(other):
    with pytest.raises(ValueError, match=r"differ in structure: \(\*, \*\)"):
        pjd.tree.map(max, (1, 2), other)


def test_ravel():
    tree = {"w": np.arange(4, dtype="f4").reshape(2, 2), "b": np.float64(7), "e": np.zeros(0)}
    flat, unravel = pjd.tree.ravel(tree)
    assert_same(flat, np.array([7.0, 0, 1, 2, 3]))
    assert_same(unravel(flat), tree)
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        unravel(flat[1:])


def test_ravel_inside_a_trace(mode):
    flat, unravel = pjd.tree.ravel({"w": np.array([1.0, 2.0]), "b": 3.0})
    assert_same(mode(pjd.grad(lambda v: np.sum(unravel(v)["w"] ** 2)))(flat), np.array([0.0, 2, 4]))
    gradient = mode(pjd.grad(lambda t: np.sum(pjd.tree.ravel(t)[0] ** 2)))([flat, 2.0])
    assert_same(gradient, [2 * flat, 4.0])


@pytest.mark.parametrize("whole", [3, True, np.array(3, np.uint8)])
def test_differentiating_through_a_raveled_integer_warns(mode, whole):
    flat, unravel = pjd.tree.ravel({"capacity": whole, "rate": 0.5})

    def f(vector):
        tree = unravel(vector)
        return tree["capacity"] * tree["rate"]

    with pytest.warns(RuntimeWarning, match=r"rounds tree\['capacity'\] to whole numbers"):
        assert_same(mode(pjd.grad(f))(flat), np.array([0.0, whole]))
    with warnings.catch_warnings(action="error"):
        assert mode(f)(flat) == 0.5 * whole
