"""`checkpoint` and `custom_vjp`."""

import functools

import numpy as np
import pytest
import scipy.special
from helpers import assert_same, executables, finite_differences

import pyjdiff as pjd
from pyjdiff._ir.program import statements_in

X = np.array([0.7, -0.4, 0.9])


def messy(wrapper, x):
    """A branch, a write into an argument, a view as the result, a value that leaves sideways."""
    seen, buffer = [], np.zeros(3)

    @wrapper
    def inner(v, scale):
        v[0] = np.sin(v[1]) if v[0] > 0 else v[2] ** 2
        buffer[1:] = v[:2] * x[1:]
        seen.append(np.cos(v) * scale)
        return {"tail": v[1:], "again": wrapper(np.exp)(v * x), "name": "text", "buffer": buffer}

    y = x * 2
    result = inner(y, scale=3)
    y[2] *= x[0]
    assert result["name"] == "text"
    return np.sum(result["tail"] ** 2) + np.sum(result["again"] * seen[0] + buffer) + y[0]


def test_checkpoint_changes_nothing(mode):
    plain, wrapped = (functools.partial(messy, w) for w in (lambda f: f, pjd.checkpoint))
    for transform in (pjd.value_and_grad, pjd.hessian):
        transformed = mode(transform(wrapped))
        for x in (X, -X):
            assert_same(transformed(x), transform(plain)(x), rtol=1e-12)


def test_checkpoint_with_batches_and_loops():
    def f(wrapper, x):
        step = wrapper(lambda t, v: (np.sin(t * v) + x[0], t))
        return np.sum(wrapper(lambda: pjd.scan(step, 1.0, x)[1])() ** 2)

    plain, wrapped = (functools.partial(f, w) for w in (lambda f: f, pjd.checkpoint))
    batch = np.array([X, -X])
    for transform in (
        lambda f: pjd.vmap(pjd.grad(f)),
        lambda f: pjd.grad(lambda b: np.sum(pjd.vmap(f)(b) ** 2)),
    ):
        assert_same(transform(wrapped)(batch), transform(plain)(batch), rtol=1e-12)


def test_checkpoint_saves_memory():
    def ten_steps(v):
        for _ in range(10):
            v = np.sin(v) + np.roll(v, 1) * v
        return v

    def arena_bytes(block):
        def f(v):
            for _ in range(10):
                v = block(v)
            return np.sum(v)

        compiled = pjd.jit(pjd.value_and_grad(f))
        compiled(np.full(1000, 1e-3))
        return executables(compiled)[0].statistics()["arena_bytes"]

    assert arena_bytes(pjd.checkpoint(ten_steps)) < arena_bytes(ten_steps) / 4


def nested(x, depth, leaks=None):
    """Each level may also hand a value to all the levels around it, through `leaks`."""
    if not depth:
        return x
    y = pjd.checkpoint(lambda v: nested(v, depth - 1, leaks))(np.sin(x))
    if leaks is None:
        return y
    leaks.append(np.cos(y))
    return y + sum(leaks[:1]) * leaks[-1] + sum(leaks[-2:-1])


@pytest.mark.parametrize("leaks", [lambda: None, list])
def test_nested_checkpoints_are_at_most_quadratic(leaks):
    def sizes(depth):
        program = pjd.trace(pjd.grad(lambda x: nested(x, depth, leaks())), 1.0)
        recorded, optimised = program._snapshot.program, program._executable.optimised()
        return np.array([sum(1 for _ in statements_in(p)) for p in (recorded, optimised)])

    assert np.all(sizes(12) <= 4.5 * sizes(6))
    f = lambda x: nested(x, 12, leaks())
    assert pjd.grad(f)(1.0) == pytest.approx(finite_differences(f, 1.0), rel=1e-5)


def test_checkpoints_nested_through_loops_are_at_most_quadratic():
    def f(x, depth):
        loop = lambda v: pjd.scan(lambda c, _: (f(c, depth - 1), None), v, length=1)[0]
        return pjd.checkpoint(loop)(np.sin(x)) if depth else x

    shallow, deep = (pjd.trace(pjd.grad(lambda x, d=d: f(x, d)), 1.0) for d in (4, 8))
    small, large = (len(list(statements_in(p._snapshot.program))) for p in (shallow, deep))
    assert large <= 4.5 * small
    assert deep(0.5) == pytest.approx(pjd.grad(nested)(0.5, 8))


def with_rule(f, fwd, bwd, **options):
    f = pjd.custom_vjp(f, **options)
    f.defvjp(fwd, bwd)
    return f


# Its rule says that it is its own derivative times 3, so every order shows whether that was used.
odd = with_rule(lambda x: np.exp(x), lambda x: (odd(x), odd(x)), lambda y, g: (3 * y * g,))


def test_the_rule_serves_every_order_and_mode(mode):
    forward = lambda f: lambda x: pjd.jvp(f, (x,), (1.0,))[1]
    batched = lambda f: lambda x: np.mean(pjd.vmap(pjd.grad(f))(np.array([x, x])))
    assert mode(odd)(0.5) == pytest.approx(np.exp(0.5))
    for first in (pjd.grad, forward, batched):
        assert mode(first(odd))(0.5) == pytest.approx(3 * np.exp(0.5))
        for second in (pjd.grad, forward, batched):
            assert mode(second(first(odd)))(0.5) == pytest.approx(9 * np.exp(0.5))
            assert mode(pjd.grad(second(first(odd))))(0.5) == pytest.approx(27 * np.exp(0.5))


def test_the_rule_inside_other_transforms(mode):
    def in_loops(x):
        # The carry starts as a constant.
        last = pjd.scan(lambda t, v: (np.log(odd(t)) + v, None), 0.0, x)[0]
        return pjd.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, np.log(odd(s[1]))), (0, last)
        )[1]

    assert_same(mode(pjd.grad(in_loops))(X), np.array([81.0, 27, 9]))
    assert_same(mode(pjd.grad(lambda x: np.sum(pjd.vmap(odd)(x))))(X), 3 * np.exp(X))
    assert_same(
        mode(pjd.hessian(lambda x: np.sum(pjd.checkpoint(odd)(x))))(X), np.diag(9 * np.exp(X))
    )


def test_trees_integers_and_fixed_arguments(mode):
    def f(name, pair, n, scale=2.0):
        return {"y": pair[0] * pair[1] * n * scale, "n": n}

    def bwd(name, pair, g):
        assert name == "label"
        return (g["y"] * 5, None), None, np.sum(g["y"] * pair[0])

    f = with_rule(f, lambda *args: (f(*args), args[1]), bwd, nondiff_argnums=(0,))
    loss = lambda a, b, s: np.sum(f("label", (a, b), n=np.int64(2), scale=s)["y"])
    assert_same(
        mode(pjd.grad(loss, (0, 1, 2)))(X, X, 1.0), (np.full(3, 5.0), np.zeros(3), np.sum(X).item())
    )
    shared = pjd.grad(lambda s: np.sum(pjd.vmap(loss, (0, 0, None))(X, X, s)))
    assert mode(shared)(1.0) == pytest.approx(np.sum(X))


def test_forward_and_residuals_may_use_functions_without_rules(mode):
    wave = lambda x: scipy.special.mathieu_cem(2, 1.5, x)  # with its slope, for a radian
    f = with_rule(
        lambda x: wave(x)[0],
        lambda x: (wave(x)[0], x),
        lambda x, g: (np.radians(wave(x)[1]) * g,),
    )
    slope = mode(pjd.grad(lambda x: np.sum(f(2 * x))))
    for x in (X, X + 1):
        assert_same(slope(x), 2 * np.radians(wave(2 * x)[1]))
    with pytest.raises(pjd.DifferentiationError, match="no differentiation rule"):
        pjd.hessian(lambda x: np.sum(f(x)))(X)


def test_a_rule_that_calls_its_own_function(mode):
    def solve(a, b):
        return np.linalg.solve(pjd.stop_gradient(a), pjd.stop_gradient(b))

    def bwd(saved, g):
        adjoint = solve(saved[0].T, g)
        return -np.outer(adjoint, saved[1]), adjoint

    solve = with_rule(solve, lambda a, b: (solve(a, b), (a, solve(a, b))), bwd)
    loss = lambda solver: lambda x: np.sum(solver(np.eye(3) + np.outer(x, x[::-1] ** 2), x) ** 3)
    assert_same(mode(pjd.grad(loss(solve)))(X), pjd.grad(loss(np.linalg.solve))(X), rtol=1e-10)
    curvature = lambda f: pjd.grad(lambda x: pjd.grad(f)(x) @ X)
    assert_same(mode(curvature(loss(solve)))(X), curvature(loss(np.linalg.solve))(X), rtol=1e-10)


def test_complex_rules_follow_the_convention_for_gradients(mode):
    square = with_rule(np.square, lambda z: (z * z, z), lambda z, g: (2 * np.conj(z) * g,))
    loss = lambda f: lambda z: np.abs(f(z) - 1j) ** 2
    assert_same(mode(pjd.grad(loss(square)))(1 + 2j), pjd.grad(loss(np.square))(1 + 2j))


def test_a_pullback_as_the_residual():
    f = with_rule(np.sin, lambda x: pjd.vjp(np.sin, x), lambda pullback, g: pullback(2 * g))
    assert_same(pjd.jvp(f, (X,), (X,))[1], 2 * np.cos(X) * X)
    assert_same(pjd.hessian(lambda x: np.sum(f(x)))(X), np.diag(-2 * np.sin(X)))


@pytest.mark.parametrize(("bwd", "slope"), [(lambda g: np.clip(g, -1, 1), 1), (lambda g: g + 1, 6)])
def test_a_nonlinear_rule_has_no_forward_mode(bwd, slope):
    f = with_rule(lambda x: x, lambda x: (x, None), lambda _, g: (bwd(g),))
    assert pjd.grad(lambda t: 5 * f(t))(1.0) == slope
    assert_same(pjd.jacobian(lambda t: 5 * f(t) * np.ones(2))(1.0), np.full(2, 1.0 * slope))
    with pytest.raises(pjd.DifferentiationError, match="not linear"):
        pjd.jvp(f, (1.0,), (1.0,))


def test_a_gradient_that_the_rule_would_drop_is_refused(mode):
    def closes_over(x):
        return with_rule(lambda v: v * x, lambda v: (v * x, None), lambda _, g: (g * x,))(x)

    with pytest.raises(pjd.DifferentiationError, match="as an argument"):
        mode(pjd.grad(closes_over))(1.0)
    with pytest.raises(pjd.DifferentiationError):
        pjd.grad(pjd.trace(odd, 1.0))(1.0)


@pytest.mark.parametrize(
    ("fwd", "bwd", "error", "message"),
    [
        (lambda x: x, lambda _, g: (g,), TypeError, "needs a pair"),
        (lambda x: (x, None), lambda _, g: g, TypeError, "Return a tuple"),
        (lambda x: (x, None), lambda _, g: (g[0],), ValueError, "shape"),
    ],
)
def test_misuse(fwd, bwd, error, message):
    with pytest.raises(error, match=message):
        pjd.grad(lambda x: np.sum(with_rule(np.sin, fwd, bwd)(x)))(X)
    with pytest.raises(TypeError, match="defvjp"):
        pjd.custom_vjp(np.sin)(X)


def identity_with(bwd):
    identity = pjd.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (bwd(x, g),))
    return identity


def test_a_rule_does_not_run_for_members_that_do_not_reach_it(mode):
    singular = identity_with(lambda x, g: g / x)
    member = lambda v: pjd.cond(v > 0, singular, np.negative, v)
    gradient = mode(pjd.grad(lambda x: np.sum(pjd.vmap(member)(x))))
    assert_same(gradient(np.array([2.0, 0.0])), np.array([0.5, -1]))


@pytest.mark.filterwarnings("error")
def test_the_stand_in_for_the_cotangent_does_no_harm(mode):
    sign = identity_with(lambda _, g: g / abs(g))
    assert mode(pjd.grad(lambda x: -3 * sign(x)))(1.0) == -1
    grown = identity_with(lambda _, g: pjd.while_loop(lambda v: v < 9, lambda v: 2 * v, g))
    assert mode(pjd.grad(lambda x: 3 * grown(x)))(1.0) == 12


def test_a_rule_does_not_change_what_writes_do(mode):
    def f(x):
        y = x * 1
        identity_with(lambda _, g: g)(y)[0] = 5
        return np.sum(y)

    assert f(X) == mode(f)(X) == mode(pjd.value_and_grad(f))(X)[0] == np.sum(X)
    double = pjd.custom_vjp(lambda x: np.multiply(x, 2, out=x))
    double.defvjp(lambda x: (double(x), None), lambda _, g: (2 * g,))
    with pytest.raises(pjd.DifferentiationError, match="outlives"):
        mode(pjd.grad(lambda x: np.sum(double(x * 1))))(X)
