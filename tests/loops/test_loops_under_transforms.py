"""Captured loops under each transform, with state, with draws, and at scale."""

import copy
import math
import types

import numpy as np
import pytest
from helpers import executables, julia
from loop_checks import POINTS, assert_agrees, assert_compiled, assert_right, differences, noting

import pyjdiff as pjd
from pyjdiff._trace.capturing import Loops

DATA = np.random.default_rng(1).normal(size=300)


def simulation(x):
    y, level = np.sin(x), 0.0
    for t, d in enumerate(DATA):
        if d > x[0]:
            level += 0.1 * math.sin(y[t % 6] * x[1])
            continue
        y[1:] = 0.9 * y[1:] + 0.1 * np.tanh(y[:-1] * x[1:] + level)
        y[:2] += 0.01 * np.linalg.solve(np.outer(x[:2], x[2:4]) + 3 * np.eye(2), y[4:])
    return y @ x + level**2


def test_forward_mode():
    with noting(Loops.LONG) as notes:
        _, change = pjd.jvp(simulation, (POINTS[0],), (POINTS[1],))
    assert_compiled(notes)
    np.testing.assert_allclose(change, differences(simulation, POINTS[0]) @ POINTS[1], 1e-6)


def test_hessian():
    with noting(Loops.LONG) as notes:
        found = pjd.jit(pjd.hessian(simulation))(POINTS[0])
    assert_compiled(notes)
    expected = differences(lambda x: differences(simulation, x, 1e-4), POINTS[0], 1e-4)
    np.testing.assert_allclose(found, expected, 1e-3, 1e-4)


def test_third_derivative():
    def f(x):
        y = 1.0
        for _ in range(400):
            y *= x
        return y

    np.testing.assert_allclose(pjd.grad(pjd.grad(pjd.grad(f)))(1.001), 400 * 399 * 398 * 1.001**397, 1e-11)


def test_members_of_a_batch_take_their_own_ways():
    with noting(Loops.LONG) as notes:
        values, gradients = pjd.vmap(pjd.value_and_grad(simulation))(POINTS)
        summed = pjd.grad(lambda xs: pjd.vmap(simulation)(xs).sum())(POINTS)
    assert_compiled(notes)
    for x, value, gradient, other in zip(POINTS, values, gradients, summed):
        assert_right(simulation, x, (value, gradient))
        assert_right(simulation, x, (value, other))


def newton(a):
    root = a
    while abs(root * root - a) > 1e-13:
        root = (root + a / root) / 2
    return root


def halvings(a):
    count = 0
    while True:
        if a < 1:
            return a + count
        a, count = a / 2, count + 1
        if count == 4:
            break
    return -a


@pytest.mark.parametrize("f", [newton, halvings])
@pytest.mark.parametrize("points", [[3.0, 0.5, 170.0], [1.0, 9.0, 170.0]])
def test_a_while_on_a_mapped_value(f, points):
    np.testing.assert_allclose(pjd.vmap(f)(np.array(points)), [f(a) for a in points], 1e-14)


def test_a_loop_in_the_body_of_a_scan():
    def f(x):
        return pjd.scan(lambda total, row: (total + simulation(x * row), None), 0.0, POINTS)[0]

    with noting(Loops.LONG) as notes:
        found = pjd.value_and_grad(f)(POINTS[0])
    assert_compiled(notes)
    assert_right(lambda x: sum(simulation(x * row) for row in POINTS), POINTS[0], found)


def test_single_precision_stays_single():
    def f(x):
        total = 0.0
        for d in DATA.astype(np.float32):
            total = 0.9 * total + max(x[0] * d, 0) + (x * 0.1).sum()
        return total

    x = POINTS[0].astype(np.float32)
    with noting() as notes:
        value, gradient = pjd.jit(pjd.value_and_grad(f))(x)
    assert_compiled(notes)
    assert type(value) is np.float32 and gradient.dtype == np.float32
    np.testing.assert_allclose(value, f(x), 1e-5)
    np.testing.assert_allclose(gradient, differences(f, POINTS[0]), 1e-4)


def test_one_program_serves_every_path_and_its_size_is_that_of_the_source():
    def sized(steps):
        def f(x):
            level = 0.0
            for t in range(steps):
                level = level * x[1] if math.sin(t) > x[0] - 0.5 else 0.5 * level + x[2]
            return level

        compiled = pjd.jit(pjd.value_and_grad(f))
        for x in POINTS:
            assert_right(f, x, compiled(x))
        (executable,) = executables(compiled)
        return executable.text().count("\n")

    assert sized(1000) == sized(10_000)


def test_a_short_loop_is_captured_once_its_path_has_changed():
    def f(x):
        total = 0.0
        for v in x:
            total += v * v if v > 0.7 else v
        return total

    compiled = pjd.jit(pjd.value_and_grad(f))
    for x in np.random.default_rng(0).uniform(0.2, 1.2, (20, 6)):
        assert_right(f, x, compiled(x))
    assert len(executables(compiled)) == 2


def test_jit_follows_the_state_that_a_loop_reads_and_writes():
    def make():
        model = types.SimpleNamespace(rate=0.9, level=0.0, forcing=DATA.copy(), work=np.zeros(3), shape=math.sin)

        def f(x):
            for t in range(300):
                model.level = model.rate * model.level + model.shape(x[0] * model.forcing[t])
                model.work[t % 3] += model.level
            return model.level + model.work.sum()

        return model, f

    (plain_model, plain), (model, f) = make(), make()
    compiled = pjd.jit(f)
    for change in ({}, {}, {"rate": 0.5}, {"rate": 0.7}, {"forcing": -DATA}, {"shape": math.cos}):
        for x in (plain_model, model):
            vars(x).update(change)
        with noting(Loops.LONG) as notes:
            np.testing.assert_allclose(compiled(POINTS[0]), plain(POINTS[0]), 1e-10)
        assert not any(note.reason for note in notes)
        np.testing.assert_allclose([model.level, *model.work], [plain_model.level, *plain_model.work], 1e-10)


def test_a_list_that_outlives_the_call_is_a_list():
    model = types.SimpleNamespace(levels=[1.0])

    def f(x):
        for d in DATA:
            model.levels.append(0.5 * model.levels[-1] + d * x[0])
        return model.levels[-1], model.levels

    _, returned = pjd.grad(f, has_aux=True)(POINTS[0])
    kept, model.levels = model.levels, [1.0]
    assert type(kept) is type(returned) is list
    np.testing.assert_allclose([kept, returned], [f(POINTS[0])[1]] * 2, 1e-13)


def noisy(x, rng):
    level = 0.0
    for _ in range(300):
        level = 0.9 * level + rng.normal(x[0], x[1]) + np.sum(x[:3] * rng.standard_normal(3))
    return level


def mixed(x, rng):
    level = 0.0
    for _ in range(100):
        for _ in range(5):
            level += rng.uniform(-x[0], 1) * rng.poisson(2.0)
        level = 0.5 * level + rng.exponential(x[1]) * rng.lognormal(0, 0.1, size=2)[1]
    return level


def until_a_time(x, rng):
    time = level = 0.0
    while time < 300:
        time += rng.exponential(x[0])
        level += x[1] if rng.random() < 0.4 else -x[2]
    return level + time


def only_sometimes(x, rng):
    level = 0.0
    for d in DATA:
        if d > x[0] - 1:
            level += rng.normal() * x[1]
    return level + rng.random()


def kinds_in_any_order(x, rng):
    level = 0.0
    for d in DATA:
        level += x[1] * (rng.normal() if d > 0 else rng.random())
    return level


@pytest.mark.parametrize("f", [noisy, mixed, until_a_time, only_sometimes, kinds_in_any_order])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("transform", [lambda f: f, pjd.jit], ids=["eager", "jit"])
def test_draws_are_those_of_plain_python(f, make, transform):
    rng, plain = make(0), make(0)
    gradient = transform(pjd.value_and_grad(lambda x: f(x, rng)))
    for x in POINTS[:2]:
        with noting(Loops.LONG) as notes:
            found = gradient(x)
        assert f is kinds_in_any_order or not any(note.reason for note in notes)
        assert_right(lambda x: f(x, copy.deepcopy(plain)), x, found)
        f(x, plain)
    assert rng.random() == plain.random()


def test_draws_of_a_fixed_number_need_no_new_trace():
    compiled, rng = pjd.jit(pjd.grad(mixed)), np.random.default_rng(0)
    assert len({compiled(x, rng)[0] for x in POINTS}) == 3 and len(executables(compiled)) == 1


@pytest.fixture
def small_budget():
    names = "PyJDiff.CPU.STACK_BUDGET[], PyJDiff.CPU.LEAST_STACK[]"
    before = julia(names)
    julia(f"{names} = 512, 512")
    yield
    julia(f"{names} = {before}")


def factor(x):
    a, low = np.outer(DATA[:30], DATA[:30]) * x[0] + np.eye(30) * (1 + x[1]), np.zeros((30, 30))
    for j in range(30):
        low[j, j] = np.sqrt(a[j, j] - low[j, :j] @ low[j, :j])
        low[j + 1 :, j] = (a[j + 1 :, j] - low[j + 1 :, :j] @ low[j, :j]) / low[j, j]
    return np.sum(np.sin(low))


def ends_early(x):
    return newton(x[0]) + simulation(x) + halvings(7 * x[1])


@pytest.mark.parametrize("f", [simulation, factor, ends_early])
def test_checkpoints_change_nothing(small_budget, f):
    assert_compiled(assert_agrees(f))
