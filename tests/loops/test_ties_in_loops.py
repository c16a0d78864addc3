"""A tie inside a captured loop gives the function's own derivative, as any other does."""

import math

import numpy as np
import pytest
from loop_checks import assert_compiled, differences, noting

import pyjdiff as pjd
from pyjdiff._trace.capturing import Loops, Outcome

DATA = np.random.default_rng(1).normal(size=500)
TRANSFORMS = pytest.mark.parametrize("transform", [lambda f: f, pjd.jit], ids=["eager", "jit"])


def skips_zeros(x):
    total = 0.0
    for t, d in enumerate(DATA):
        if x[t % 3] == 0:
            continue
        total += x[t % 3] * d
    return total


def softplus(x):
    total = 0.0
    for d in DATA:
        total += (
            np.sum(np.maximum(x * d, 0) + np.log1p(np.exp(-abs(x * d))))
            + max(x[0], 0)
            + min(x[0], 0)
        )
    return total


def guards_a_quotient(x):
    total = 0.0
    for d in DATA:
        total += 1.0 if abs(x[0] * d) < 1e-8 else np.expm1(x[0] * d) / (x[0] * d)
    return total + x[1]


def starts_converged(x):
    root, total = 1.0, 0.0
    for _ in range(200):
        while abs(root * root - (1 + x[0])) > 1e-12:
            root = (root + (1 + x[0]) / root) / 2
        total += root
    return total


def starts_converged_and_breaks(x):
    root, total = 1.0, 0.0
    for _ in range(200):
        for _ in range(50):
            residual = root * root - (1 + x[0])
            if abs(residual) < 1e-10:
                break
            root -= residual / (2 * root)
        total += root
    return total


def lacks_the_other_side(x):
    total = 0.0
    for d in DATA:
        if x[0] != 0:
            total += sorted([x[0] * d, 100.0])[0]
    return total + x[1]


@TRANSFORMS
@pytest.mark.parametrize(
    "f",
    [
        skips_zeros,
        softplus,
        guards_a_quotient,
        starts_converged,
        starts_converged_and_breaks,
        lacks_the_other_side,
    ],
)
def test_the_derivative_of_a_smooth_function_at_a_tie(f, transform):
    x = np.array([0.0, 0.5, 0.0])
    with noting(Loops.LONG) as notes:
        found = transform(pjd.grad(f))(x)
    assert notes[1].outcome is Outcome.COMPILED
    np.testing.assert_allclose(found, differences(f, x, 1e-4), 1e-6, 1e-8)


@TRANSFORMS
def test_a_true_kink_keeps_its_convention(transform):
    def f(x):
        total = 0.0
        for d in DATA:
            total += abs(x[0]) * d * d + np.max(x[1:]) + (x[4] if x[4] > 1 else 3 * x[4] - 2)
        return total

    found = transform(pjd.grad(lambda x: f(x) - 0 * x[0]))(np.array([0.0, 2.0, 2.0, 2.0, 1.0]))
    np.testing.assert_allclose(found, 500 * np.array([0, 1 / 3, 1 / 3, 1 / 3, 3]), 1e-12, 1e-12)


def bisects(x):
    total = 0.0
    for d in DATA[:50]:
        low, high = 0.0, 10.0
        while high - low > 1e-9:
            middle = (low + high) / 2
            if middle**2 < x[0] + d * d:
                low = middle
            else:
                high = middle
        total += low
    return total + x[1]


def bisects_arrays(x):
    low, high = np.zeros(50), np.full(50, 10.0)
    for _ in range(300):
        middle = (low + high) / 2
        is_low = middle**2 < x[0] + DATA[:50] ** 2
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return low.sum() + x[1]


def scans(x):
    level = 0.0
    while level**2 < x[0]:
        level += 1e-4
    return level + x[1]


def searches_a_grid(x):
    best, least = 0.0, np.inf
    for point in np.linspace(0, 3, 3000):
        if (cost := (point**2 - x[0]) ** 2) < least:
            best, least = point, cost
    return best


@TRANSFORMS
@pytest.mark.parametrize("f", [bisects, bisects_arrays, scans, searches_a_grid])
def test_an_answer_that_is_reached_by_comparisons_is_refused(f, transform):
    with (
        noting(Loops.LONG) as notes,
        pytest.raises(pjd.DifferentiationError, match="reached through this comparison"),
    ):
        transform(pjd.grad(f))(np.array([2.0, 1.0]))
    assert_compiled(notes)


def keeps_its_rate(x):
    level, rate, is_on = 1.0, 1.0, True
    for _ in range(3000):
        if is_on and level < 0.2:
            is_on, rate = False, 0.5
        level *= 1 - rate * x[0]
    return level


def sets_its_rate(x):
    level, is_on = 1.0, True
    for _ in range(3000):
        if is_on and level < 0.2:
            is_on = False
        rate = 0.5 * x[1]
        if is_on:
            rate *= 2
        level *= 1 - rate * x[0]
    return level


@TRANSFORMS
@pytest.mark.parametrize("f", [keeps_its_rate, sets_its_rate])
def test_a_switch_that_ends_at_its_threshold_is_no_search(f, transform):
    x = np.array([1e-3, 1.0])
    on = math.ceil(math.log(0.2) / math.log(1 - x[0]))
    slope = -f(x) * (on / (1 - x[0]) + (3000 - on) * 0.5 / (1 - 0.5 * x[0]))
    with noting(Loops.LONG) as notes:
        assert transform(pjd.grad(f))(x)[0] == pytest.approx(slope, 1e-10)
    assert_compiled(notes)


def test_ties_that_stay_together_change_nothing():
    def f(x):
        total = 0.0
        for i in range(40):
            for j in range(40):
                gap = abs(x[0] * (DATA[i] - DATA[j]))
                if gap != 0 and gap > 1e-12:
                    total += min(1 / gap, x[1])
        return total

    x = np.array([0.7, 3.0])
    np.testing.assert_allclose(pjd.jit(pjd.grad(f))(x), differences(f, x, 1e-7), 1e-6)


def test_each_member_of_a_batch_has_its_own_ties():
    xs = np.array([[0.3, 0.5, 0.2], [0.0, 0.5, 0.0]])
    np.testing.assert_allclose(
        pjd.vmap(pjd.grad(skips_zeros))(xs), [differences(skips_zeros, x) for x in xs], 1e-6
    )


@TRANSFORMS
def test_tie_that_hides_all_the_dependence_in_code_left_out(transform):
    def f(x):
        total = 0.0
        for d in DATA[:8]:
            if x[0] * d != 0:
                total += x[0] * d * len(f"{d:.0e}"[-3:])
        return total

    with noting():
        gradient = transform(pjd.grad(f))(np.zeros(1))
    np.testing.assert_allclose(gradient, [3 * DATA[:8].sum()], rtol=1e-6)
