"""`scan`, `while_loop` and `cond` against the Python loops and branches that they stand for."""

import functools
import itertools

import numpy as np
import pytest
from helpers import assert_same, executables, finite_differences

import pyjdiff as pjd
from pyjdiff._ir.interpreter import Interpreter


class Unrolled:
    """The same three functions in plain Python, which is the reference."""

    @staticmethod
    def scan(f, init, xs=None, length=None, reverse=False):
        steps = range(length if xs is None else len(pjd.tree.leaves(xs)[0]))
        carry, ys = init, []
        for i in steps[:: -1 if reverse else 1]:
            carry, y = f(carry, pjd.tree.map(lambda x, i=i: x[i], xs))
            ys.append(y)
        return carry, pjd.tree.map(lambda *rows: np.stack(rows), *ys[:: -1 if reverse else 1])

    @staticmethod
    def cond(p, on_true, on_false, *args):
        return on_true(*args) if p else on_false(*args)

    @staticmethod
    def while_loop(test, body, value):
        while test(value):
            value = body(value)
        return value


def recurrence(c, x):
    w = np.outer(x, x[::-1])

    def step(state, row):
        h = np.tanh(w @ state["h"] + row[0] * x)
        return {"h": h, "n": state["n"] + 1}, (h[state["n"] % 3], row[1] * state["n"])

    state, (a, b) = c.scan(step, {"n": 0, "h": np.zeros(3)}, (np.arange(5.0), np.tile(x, (5, 1))))
    return np.sum(state["h"]) + np.sum(a * a) + np.sum(np.sin(b))


def backwards(c, x):
    total, partial = c.scan(lambda t, v: (t * np.cos(v) + v, t), 1, x[::-1], reverse=True)
    return total * np.sum(partial * [1, 2, 3])


def swapped_carries(c, x):
    """The gradient reaches the third carry only at the third step."""
    step = lambda s, _: ((s[0] * 0.9, s[0] + s[1], s[1] * s[2] + 1), None)
    return c.scan(step, (x[0] * x[1], 0.5, 0.25), length=4)[0][2]


def writes(c, x):
    def step(buffer, i):
        scratch, table = np.zeros(2), np.ones(3)
        table[2] = 3
        scratch[1] = buffer[i - 1] * x[i] * table[i]
        buffer[i] += np.sum(np.sin(scratch))
        return buffer, None

    return np.sum(c.scan(step, x * 1, np.array([1, 2, 1, 0]))[0] ** 2)


def nested_scans(c, x):
    def outer(a, v):
        inner, ys = c.scan(lambda b, u: (np.sin(b * u + v), b), a, x)
        return inner + ys[1], inner

    return np.sum(c.scan(outer, x[0], x * x)[1])


def branch(c, x):
    return np.sum(c.cond(x[0] > 0, lambda v: np.sqrt(v[0]) * x, lambda v: v * x[1], x) ** 2)


def constant_branch(c, x):
    return x[1] * c.cond(x[0] > 0, lambda: 2, lambda: np.log(-x[0]))


def branch_in_scan(c, x):
    def step(t, v):
        return c.cond(v > 0, lambda: t + np.log(v), lambda: t * v), t

    last, all_ = c.scan(step, 0.5, x)
    return last * np.sum(all_)


def scan_in_branch(c, x):
    loop = lambda: c.scan(lambda t, v: (np.sin(t + v), None), x[0], x)[0]
    return c.cond(x[0] > 0, loop, lambda: x[1] * x[2])


def indexing_branch(c, x):
    """The index is out of range wherever the branch is not taken."""
    i = np.sum(x < 0) * 2 - 2
    return c.cond(i < 3, lambda: x[i] * x[0], lambda: x[1] ** 3)


def newton(c, x):
    a = 1 + 50 * x[0] ** 2
    step = lambda s: (s[0] + 1, (s[1] + a / s[1]) / 2)
    count, root = c.while_loop(lambda s: abs(s[1] ** 2 - a) > 0.02, step, (0, a + x[1] ** 2))
    return root * x[2] + count


def counted_while(c, x):
    def step(state):
        i, v = state
        return i + 1, np.sin(v) * x + x[i % 3]

    return np.sum(c.while_loop(lambda s: s[0] < 4, step, (0, np.ones(3)))[1] ** 2)


def sometimes_never(c, x):
    return np.sum(c.while_loop(lambda v: v[0] > 0, lambda v: v * x[1] ** 2 - 0.4, x) ** 3)


def while_in_while(c, x):
    def step(v):
        return c.while_loop(lambda u: u > 0.3, lambda u: u * 0.6 * np.cos(x[1]), v) + v * 1.3

    return c.while_loop(lambda v: v < 3, step, x[0] ** 2 + 0.1)


def while_in_scan_and_back(c, x):
    def shrink(v):
        return c.scan(lambda t, u: (t * 0.8 * np.cos(u), None), v, x)[0]

    step = lambda t, v: (c.while_loop(lambda u: u > 0.2, shrink, t + v * v), t)
    return np.sum(c.scan(step, x[0], x)[1] ** 2)


def while_in_branch(c, x):
    """For a negative number, the loop would never end."""
    halve = lambda: c.while_loop(lambda v: not_small(v), lambda v: v / 2, x[0])
    not_small = lambda v: (v > 0.11) | (v <= 0)
    return c.cond(x[0] > 0, halve, lambda: x[0] * x[2]) * x[1]


def complex_carry(c, x):
    z = c.scan(lambda z, v: (z * np.exp(1j * v) + v, None), 1j, x)[0]
    return c.while_loop(lambda z: abs(z) < 4, lambda z: z * (1.5 + 1j * x[0]), z).imag


def gradient_inside(c, x):
    energy = lambda v: np.sum(np.cos(v * x))
    return np.sum(c.scan(lambda v, _: (v - 0.1 * pjd.grad(energy)(v), None), x, length=3)[0] ** 2)


def batch_inside(c, x):
    step = lambda t, v: (t + pjd.vmap(lambda u: np.sin(u * v))(t), None)
    return np.sum(c.scan(step, x, x)[0])


def factorisation(c, x):
    def step(a, v):
        return np.linalg.inv(a) + np.eye(2) * (1 + v * v), np.linalg.cholesky(a)[1, 0]

    return np.sum(c.scan(step, np.array([[2.0, 0.5], [0.5, 3.0]]), x)[1])


PROGRAMS = [
    recurrence, backwards, swapped_carries, writes, nested_scans, branch, constant_branch,
    branch_in_scan, scan_in_branch, indexing_branch, newton, counted_while, sometimes_never,
    while_in_while, while_in_scan_and_back, while_in_branch, gradient_inside, batch_inside,
    factorisation, complex_carry,
]  # fmt: skip
POINTS = np.array([[0.7, -0.4, 0.9], [-0.3, -0.8, -0.5], [0.2, 0.6, -0.7]])


def both(program):
    return (lambda x: program(pjd, x)), (lambda x: program(Unrolled, x))


@pytest.mark.parametrize("program", PROGRAMS)
def test_value_and_gradient(program, mode):
    f, reference = both(program)
    transformed = mode(pjd.value_and_grad(f))
    for x in POINTS:
        assert_same(f(x), reference(x), rtol=1e-12)
        value, gradient = transformed(x)
        np.testing.assert_allclose(value, reference(x), rtol=1e-12)
        np.testing.assert_allclose(gradient, finite_differences(reference, x, 1e-6), 1e-6, 1e-8)


def directional(f):
    return lambda x: pjd.jvp(f, (x,), (np.array([1.0, -2.0, 0.5]),))[1]


def summed_over_batch(f):
    return lambda x: np.sum(pjd.vmap(f)(x * np.sign(POINTS * POINTS[0])) * [1, 2, 3])


def projected_gradient(f):
    return lambda x: np.sum(np.sin(pjd.grad(f)(x)))


def looped_over_batch(f):
    return lambda x: sum(w * f(v) for w, v in zip([1, 2, 3], x * np.sign(POINTS * POINTS[0])))


@pytest.mark.parametrize("program", PROGRAMS)
def test_transforms_nest_in_any_order(program):
    transforms = [directional, projected_gradient, summed_over_batch]
    deeper = [(projected_gradient, summed_over_batch, directional)]
    for chain in [*itertools.product(transforms, repeat=2), *deeper]:
        f, reference = both(program)
        for transform in chain:
            f = transform(f)
            reference = (looped_over_batch if transform is summed_over_batch else transform)(
                reference
            )
        np.testing.assert_allclose(f(POINTS[0]), reference(POINTS[0]), 1e-9, 1e-12)


@pytest.mark.parametrize("program", PROGRAMS)
def test_hessian(program):
    f, reference = both(program)
    compiled = pjd.jit(pjd.hessian(f))
    for x in POINTS[:2]:
        np.testing.assert_allclose(compiled(x), pjd.hessian(reference)(x), 1e-9, 1e-12)


@pytest.mark.parametrize(
    "program", [branch, branch_in_scan, newton, sometimes_never, while_in_while]
)
def test_one_trace_serves_every_path(program):
    compiled = pjd.jit(pjd.grad(both(program)[0]))
    for x in POINTS:
        compiled(x)
    assert len(executables(compiled)) == 1


@pytest.mark.parametrize("program", PROGRAMS)
def test_numpy_runs_the_optimised_program_alike(program):
    traced = pjd.trace(pjd.value_and_grad(both(program)[0]), POINTS[0])
    inputs = [POINTS[2], *traced._snapshot.constants]
    with np.errstate(all="ignore"):
        value, gradient = Interpreter().run(traced._executable.optimised(), inputs)
    np.testing.assert_allclose(value, program(Unrolled, POINTS[2]), 1e-12)
    np.testing.assert_allclose(gradient, pjd.grad(both(program)[1])(POINTS[2]), 1e-9, 1e-12)


def test_the_program_does_not_grow_with_the_loop():
    def f(x):
        return np.sum(pjd.scan(lambda t, v: (t * np.cos(v), t), 1.0, x)[1])

    short, long = (str(pjd.trace(pjd.grad(f), np.ones(n))) for n in (3, 100_000))
    assert short.count("\n") == long.count("\n")
    assert long.count("scan(") == 2
    assert str(pjd.trace(pjd.value_and_grad(f), np.ones(3))).count("scan(") == 2


def test_a_long_while_loop():
    f = lambda r: pjd.while_loop(lambda s: s[0] < 10**5, lambda s: (s[0] + 1, s[1] * r), (0, 1.0))[
        1
    ]
    r = 1 + 1e-5
    assert pjd.grad(f)(r) == pytest.approx(1e5 * r ** (10**5 - 1), rel=1e-9)


def test_python_numbers_take_the_dtype_of_the_loop():
    x = np.arange(3, dtype=np.float32)
    assert_same(pjd.scan(lambda t, v: (t + v, t), 0, x), (np.float32(3), np.float32([0, 0, 1])))
    assert_same(pjd.scan(lambda t, v: (0, t), np.float32(2), x)[0], np.float32(0))
    assert_same(pjd.vmap(lambda v: pjd.cond(v > 0, lambda: v, lambda: 5))(x), np.float32([5, 1, 2]))
    assert_same(pjd.while_loop(lambda i: i < 3, lambda i: i + 1, 0), 3)
    assert_same(pjd.scan(lambda n, _: (n + (n < 2) + (n < 1), None), 0, length=3)[0], 2)


def test_arithmetic_on_a_python_counter():
    step = lambda i, _: (i + 1, (2 * i, i**2, 7 % i, 7 // i))
    assert_same(pjd.scan(step, 1, length=4)[1], Unrolled.scan(step, 1, length=4)[1])
    with pytest.raises(pjd.DifferentiationError, match="later step"):
        pjd.scan(lambda n, _: (n * 1000, None), 1, length=8)


def test_no_steps():
    f = lambda x: pjd.scan(lambda t, v: (t * v, t), x, np.zeros((0, 2)))
    assert_same(f(np.ones(2)), (np.ones(2), np.zeros((0, 2))))
    assert_same(pjd.grad(lambda x: np.sum(f(x)[0]))(np.ones(2)), np.ones(2))


def test_a_branch_that_cannot_be_traced_is_guarded():
    def f(a):
        return pjd.cond(a[0, 0] > 0, lambda: np.linalg.cholesky(a)[0, 0], lambda: a[0, 0] ** 2)

    for signs in ([1, -1, 1], [-1, 1, -1]):
        compiled = pjd.jit(pjd.grad(f))
        for sign in signs:
            assert compiled(sign * 4 * np.eye(2))[0, 0] == (0.25 if sign > 0 else -8)
    stack = np.array([4 * np.eye(2), -4 * np.eye(2)])
    assert_same(pjd.vmap(f)(stack), np.array([2.0, 16.0]))
    assert_same(pjd.vmap(f)(stack[::-1]), np.array([16.0, 2.0]))
    with pytest.raises(pjd.DifferentiationError, match=r"values that would\snot reach it"):
        pjd.vmap(lambda v: pjd.cond(v > 0, lambda: {}["missing"], lambda: v))(-np.ones(2))


def test_python_loops_and_recursion_in_a_branch():
    def halved(v):
        while not 0 < v < 1:
            v = v / 2
        return v

    compiled = pjd.jit(pjd.grad(lambda v: pjd.cond(v[0] > 0, halved, np.square, v[0])))
    assert [compiled(np.array([v]))[0] for v in (-3.0, 3.0, 5.0)] == [-6, 0.25, 0.125]

    def power(x, n):
        return pjd.cond(n == 0, lambda: 1.0, lambda: x * power(x, n - 1))

    assert pjd.jit(pjd.grad(power))(2.0, np.int64(3)) == 12


def doubled(a):
    """At least 9, by doubling, with a guard in the body. It never ends for 0."""
    step = lambda r: 2 * r * np.linalg.inv([[1 + r * r]])[0, 0] * (1 + r * r)
    return pjd.while_loop(lambda r: r < 9, step, a)


@functools.cache
def traced_doubled():
    return pjd.trace(doubled, np.float64(1))


ENDLESS_AT_ZERO = {
    "loop": doubled,
    "grad": pjd.grad(doubled),
    "vmap": lambda a: pjd.vmap(doubled)(a * np.ones(2))[1],
    "scan": lambda a: pjd.scan(lambda t, _: (doubled(t), None), a, length=2)[0],
    "cond": lambda a: pjd.cond(a < 5, doubled, np.negative, a),
    "checkpoint": pjd.checkpoint(doubled),
    "trace": lambda a: traced_doubled()(a),
}


@pytest.mark.parametrize("name", ENDLESS_AT_ZERO)
def test_a_loop_that_is_not_reached_does_not_run(name):
    f = lambda a: pjd.cond(a > 0, ENDLESS_AT_ZERO[name], np.negative, a)
    shared = lambda a: pjd.vmap(lambda v: pjd.cond(v > 0, lambda: f(v), lambda: v))(a)
    for points in (np.array([0.0, 1.0]), np.array([1.0, 0.0])):
        compiled = pjd.jit(f)
        for values in (list(map(compiled, points)), pjd.vmap(f)(points), shared(points)):
            np.testing.assert_allclose(values, 16 * points)


def test_an_unreached_loop_over_shared_values():
    def f(a, use=lambda r: r):
        member = lambda v: pjd.cond(v * a > 0, lambda: v * use(doubled(a)), lambda: v)
        return pjd.vmap(member)(np.array([-1.0, 1.0]))

    compiled = pjd.jit(f)
    np.testing.assert_allclose([compiled(np.float64(a)) for a in (0, 1)], [[-1, 1], [-1, 16]])
    np.testing.assert_allclose(f(1.0, lambda r: 1 if r > 9 else 2), [-1, 1])
    with pytest.raises(pjd.DifferentiationError, match="stands for many"):
        f(1.0, lambda r: len(range(int(r))))


def test_a_loop_is_not_run_on_the_stand_in_for_no_rows():
    rows = np.zeros(0, int)
    grow = lambda n: pjd.while_loop(lambda k: k < 9, lambda k: k + k, n)
    assert_same(pjd.vmap(grow)(rows), rows)
    assert_same(pjd.scan(lambda t, n: (t, grow(n)), None, rows)[1], rows)


def test_a_branch_that_is_given_up_draws_nothing():
    def f(x, rng):
        return pjd.cond(x[0] > 0, lambda: x[0], lambda: rng.normal() + x[5]) + rng.normal()

    with pytest.raises(pjd.DifferentiationError, match="draws random numbers"):
        pjd.jit(f)(np.ones(2), np.random.default_rng(0))


def test_a_branch_that_is_given_up_may_have_filled_its_own_array():
    def filled(v):
        out = np.zeros(2)
        out[0] = v
        return out.sum() if v > 2 else 2 * v

    compiled = pjd.jit(pjd.grad(lambda x: pjd.cond(x[0] > 0, filled, np.square, x[0])))
    assert [compiled(np.array([v]))[0] for v in (-3.0, 3.0, 1.0)] == [-6, 1, 2]


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_share_no_memory_with_the_caller(sign, mode):
    def overwrite(state):
        state["plain"][0], state["traced"][0], state["count"] = 7, 7, state["count"] + 1
        return state

    def f(x):
        state = {"plain": np.zeros(2), "traced": x * 1, "count": 0}
        result = pjd.cond(x[0] > 0, overwrite, lambda state: state, state)
        result["traced"][1] = 5
        return state, result

    x, taken = sign * np.ones(2), int(sign > 0)
    expected = (
        {"plain": np.zeros(2), "traced": x, "count": 0},
        {
            "plain": np.array([7.0 * taken, 0]),
            "traced": np.array([8.0 * taken - 1, 5]),
            "count": taken,
        },
    )
    assert_same(mode(f)(x), expected)


def test_outer_decisions_inside_a_body_are_guarded():
    def f(x):
        return pjd.scan(lambda t, v: (t + (v if x[0] > 0 else 3 * v), None), 0.0, x)[0]

    compiled = pjd.jit(pjd.grad(f))
    assert [compiled(np.array([s, 1.0]))[1] for s in (1, -1, 1)] == [1, 3, 1]


def test_a_view_read_in_a_body_lives_on():
    def f(x):
        y = x * 1
        tail = y[1:]
        y[1] = y[0] ** 2
        return pjd.scan(lambda t, v: (t + v * tail[0], None), 0.0, x)[0] + tail[0]

    assert_same(pjd.grad(f)(np.array([2.0, 1.0])), np.array([20.0, 4.0]))


def outer_traced_write(x):
    total = x * 0

    def step(t, v):
        total[0] += x[0]
        return t + total[0], None

    return pjd.scan(step, 0.0, x)[0]


def outer_plain_write(x):
    total = np.zeros(1)

    def step(t, v):
        total[0] += v
        return t + total[0], None

    return pjd.scan(step, 0.0, x)[0]


def outer_constant_write(x):
    count = np.zeros(1)

    def step(t, v):
        count[0] += 1
        return t + v * count[0], None

    return pjd.scan(step, 0.0, x)[0]


def write_in_an_untaken_branch(x):
    weights = np.ones(2)
    untaken = lambda v: weights.fill(5) or v
    return np.sum(pjd.vmap(lambda v: pjd.cond(v > 0, np.sin, untaken, v))(x) * weights)


def leak(x):
    seen = []
    pjd.scan(lambda t, v: (seen.append(2 * x[0]), None), None, x)
    return seen[0]


REFUSED = [
    (outer_traced_write, "outlives"),
    (outer_plain_write, "outlives"),
    (lambda x: pjd.scan(lambda n, v: (n + 1, print(n)), 0, x)[0], "printed"),
    (outer_constant_write, "outlives"),
    (write_in_an_untaken_branch, "outlives"),
    (leak, "used after it"),
    (lambda x: pjd.scan(lambda t, v: (t + len(range(int(v))), None), 1.0, x)[0], r"pjd\.cond"),
    (lambda x: pjd.scan(lambda t, v: (t + np.random.rand(), None), x[0], x)[0], "random"),
    (
        lambda x: pjd.scan(lambda t, v: (t + np.linalg.inv([[v - 2]])[0, 0], None), 0.0, x)[0],
        "later",
    ),
]


@pytest.mark.parametrize(("f", "message"), REFUSED)
def test_refusals(f, message, mode):
    with pytest.raises(pjd.DifferentiationError, match=message) as refusal:
        mode(pjd.grad(f))(np.array([1.0, 2.0]))
    assert __file__ in str(refusal.value)


ONES = np.ones(2)
MISUSES = [
    (lambda: pjd.scan(lambda t, v: t, 0.0, ONES), TypeError, "needs a pair"),
    (lambda: pjd.scan(lambda t, v: ((t, t), v), 0.0, ONES), TypeError, "carry as it took it"),
    (lambda: pjd.scan(lambda t, v: (t + ONES, v), 0.0, ONES), TypeError, r"float64\[2\]"),
    (lambda: pjd.scan(lambda t, v: (t + v, v), np.float32(0), ONES), TypeError, "float32"),
    (lambda: pjd.scan(lambda t, v: (t, v), 0.0, (ONES, np.ones(3))), ValueError, "gives 3"),
    (lambda: pjd.scan(lambda t, v: (t, v), 0.0), ValueError, "number of steps"),
    (lambda: pjd.scan(lambda t, v: (t, v), 0.0, [1.0, 2.0]), ValueError, "not a list"),
    (lambda: pjd.scan(lambda t, v: (t, v), "text", ONES), TypeError, "init is a str"),
    (lambda: pjd.scan(lambda t, i: (ONES[i], None), 0.0, np.arange(3)), IndexError, "index 2"),
    (lambda: pjd.while_loop(lambda v: v > 0, np.negative, ONES), TypeError, "one boolean"),
    (lambda: pjd.cond(ONES > 0, int, int), TypeError, "one boolean"),
    (lambda: pjd.vmap(lambda v: pjd.cond(v, lambda: v, lambda: ONES))(ONES), TypeError, "alike"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISUSES)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
