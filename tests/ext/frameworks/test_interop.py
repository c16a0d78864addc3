"""`to_torch` and `to_jax`, against the same functions written in those frameworks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import finite_differences
from looping_models import POINT, branching

import pyjdiff as pjd
from pyjdiff.interop import to_jax, to_torch

A, B = np.random.default_rng(0).normal(size=(2, 3, 3))


@pytest.fixture(autouse=True)
def jax_defaults():
    """Other tests switch 64 bits on."""
    with jax.enable_x64(False):
        yield


def model(xp, p, x, power, index):
    y = xp.sin(p["a"] @ x) ** power * p["b"]
    return {"y": y[index], "count": (y > 0).sum(), "unused": y * 2}


def in_numpy(p, x, power, index):
    return model(np, p, x, power, index)


def close(actual, expected, rtol=1e-10):
    def plain(x):
        return np.asarray(x.detach().resolve_conj() if torch.is_tensor(x) else x)

    for a, b in zip(pjd.tree.leaves(actual), pjd.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(plain(a), plain(b), rtol=rtol, atol=rtol, strict=True)


def test_torch_derivatives_of_two_orders(mode):
    def derivatives(f):
        a, b, x = (torch.tensor(v, requires_grad=True) for v in (A, B[0], B[1]))
        result = f({"a": a.T, "b": b.detach()}, x, 3, index=torch.tensor([2, 0, 2]))
        first = torch.autograd.grad(result["y"].exp().sum(), (a, x), create_graph=True)
        return result, first, torch.autograd.grad((first[0] ** 2).sum(), (a, x))

    close(derivatives(to_torch(mode(in_numpy))), derivatives(lambda *a, **k: model(torch, *a, **k)))


def test_torch_func_transforms(mode):
    f = lambda xp, x: xp.tanh(x) * x.sum()
    ours, theirs = to_torch(mode(lambda x: f(np, x))), lambda x: f(torch, x)
    for transform in (
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).prod()), 1),
        lambda f: torch.func.grad(lambda x: torch.func.vmap(f)(x).prod()),
        lambda f: torch.func.jacrev(torch.func.jacrev(lambda x: f(x[0]))),
    ):
        close(transform(ours)(torch.tensor(A)), transform(theirs)(torch.tensor(A)))


def test_torch_shares_memory_and_keeps_it_safe():
    seen, kept = [], np.zeros(3)
    x = torch.arange(6.0).reshape(2, 3).T
    same, constant = to_torch(lambda x: seen.append(x) or (x[::-1], kept))(x)
    assert np.shares_memory(seen[0], x.numpy()) and seen[0].dtype == np.float32
    same += 1
    constant += 1
    assert x[0, 0] == 0 and not kept.any()
    with pytest.raises(ValueError, match="read-only"):
        to_torch(lambda x: x.fill(0))(x)
    with pytest.raises(TypeError, match=r"(?s)bfloat16.*test_interop.py"):
        to_torch(np.sin)(x.bfloat16())


def test_complex_gradients_follow_each_framework():
    f, z = lambda xp, z: xp.exp(z * z.conj() + 2j * z), (A[0] + 1j * B[0]).astype("c8")
    loss = lambda f: lambda z: (f(z) * (1 + 2j)).real.sum()
    ours, theirs = loss(to_torch(lambda z: f(np, z))), loss(lambda z: f(torch, z))
    close(torch.func.grad(ours)(torch.tensor(z)), torch.func.grad(theirs)(torch.tensor(z)), 1e-4)
    ours, theirs = loss(to_jax(lambda z: f(np, z))), loss(lambda z: f(jnp, z))
    close(jax.grad(ours)(z), jax.jit(jax.grad(theirs))(z), 1e-4)


def test_draws_are_those_of_the_value(mode):
    rng = np.random.default_rng(0)
    noisy = mode(lambda x: x * rng.normal(size=3).astype(x.dtype))
    x, in_torch = torch.ones(3, requires_grad=True), to_torch(noisy)
    for y in [in_torch(x) for _ in range(4)]:
        close(torch.autograd.grad(y.sum(), x)[0], y)
    total = jax.value_and_grad(lambda x: to_jax(noisy)(x).sum())
    values, gradients = jax.jit(jax.vmap(total))(jnp.ones((4, 3)))
    close(gradients.sum(axis=1), values, 1e-5)
    assert len(set(values.tolist())) == 4


class Cubic:
    """It reads a number and an array, and either can change."""

    def __init__(self):
        self.weight, self.data = 1.0, np.ones((), "f4")

    def __call__(self, x):
        return self.weight * self.data * x**3

    def scale(self, weight, data):
        self.weight, self.data[...] = weight, data


def test_torch_gives_the_derivatives_of_each_value(mode):
    cubic, x = Cubic(), torch.tensor(2.0, requires_grad=True)
    f, values = to_torch(mode(cubic)), []
    for state in [(1.0, 1), (2.0, 1), (2.0, 3), (5.0, 3)]:
        cubic.scale(*state)
        values.append(f(x))
    cubic.scale(7.0, 7)
    for y, k in zip(values, [1, 2, 6, 15]):
        derivatives = [y]
        for _ in range(3):
            derivatives += torch.autograd.grad(derivatives[-1], x, create_graph=True)
        assert derivatives == [8 * k, 12 * k, 12 * k, 6 * k]


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit])
def test_jax_gives_the_derivatives_of_each_value(mode, compiled):
    cubic, found = Cubic(), []
    f = compiled(jax.value_and_grad(to_jax(mode(cubic))))
    for state in [(1.0, 1), (2.0, 3)]:
        cubic.scale(*state)
        found.append(jax.block_until_ready(jax.vjp(f, 2.0)))
    cubic.scale(7.0, 7)
    for (values, pullback), k in zip(found, [1, 6]):
        assert (*values, *pullback((1.0, 0.0)), *pullback((0.0, 1.0))) == (8 * k, *[12 * k] * 3)


def test_a_function_that_changes_its_state_runs_once(mode):
    count = [0.0]

    def f(x):
        count[0] += 1
        return count[0] * x * x

    x, rows = torch.tensor(3.0), torch.tensor([3.0, 3.0])
    assert torch.func.grad(torch.func.grad(to_torch(mode(f))))(x) == 2
    assert torch.func.vmap(torch.func.grad(to_torch(mode(f))))(rows).tolist() == [12, 18]
    assert jax.grad(to_jax(mode(f)))(3.0) == 24


def test_nested_transforms_want_different_arguments(mode):
    f = mode(lambda x, y: x * x * np.sin(y))
    mixed = torch.func.grad(torch.func.grad(to_torch(f)), 1)(torch.tensor(3.0), torch.tensor(0.0))
    assert mixed == 6 == jax.grad(jax.jit(jax.grad(to_jax(f))), 1)(3.0, 0.0)


def test_a_custom_rule_is_differentiated_again_or_refused(mode):
    weight, sine = [1.0], pjd.custom_vjp(np.sin)
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (2 * np.cos(x) * g,))
    f, x = to_torch(mode(lambda x: weight[0] * sine(x))), torch.tensor(1.0, requires_grad=True)
    slope = lambda y: torch.autograd.grad(y, x, create_graph=True)[0]
    close(slope(slope(f(x))), -2 * torch.sin(x), 1e-6)
    y, weight[0] = f(x), 5.0
    close(slope(y), 2 * torch.cos(x), 1e-6)
    with pytest.raises(pjd.DifferentiationError, match="has changed since it gave its value"):
        slope(slope(y))


def test_a_recording_that_jax_has_outlived_is_made_again_or_refused(monkeypatch):
    monkeypatch.setattr("pyjdiff._ext.frameworks.recordings._KEPT_BYTES", 0)
    cubic = Cubic()
    f = jax.jit(to_jax(cubic))
    first = jax.block_until_ready(jax.vjp(f, 2.0))[1]
    cubic.scale(2.0, 1)
    jax.block_until_ready(jax.vjp(f, 2.0))
    with pytest.raises(Exception, match="has changed since it gave its value"):
        first(1.0)[0].block_until_ready()
    cubic.scale(1.0, 1)
    assert first(1.0) == (12,)


def test_a_plain_function_sees_its_state_change():
    scale = [1.0]
    f = lambda x: scale[0] * x**2
    in_torch, in_jax = torch.func.grad(to_torch(f)), jax.grad(to_jax(f))
    for scale[0] in (1.0, 3.0):
        assert in_torch(torch.tensor(2.0)) == 4 * scale[0] == in_jax(2.0)


def test_a_numpy_argument_may_be_reused_before_the_gradient(mode):
    f, batch = mode(lambda w, batch: np.sum(w * batch)), np.ones(3, "f4")
    w = torch.zeros(3, requires_grad=True)
    loss, (_, pullback) = to_torch(f)(w, batch), jax.vjp(lambda w: to_jax(f)(w, batch), 0 * batch)
    batch[:] = 5
    close([torch.autograd.grad(loss, w), pullback(1.0)], [np.ones(3, "f4")] * 2)


def test_jax_transforms(mode):
    def derivatives(f):
        def loss(a, x):
            result = f({"a": a.T, "b": jnp.asarray(B[0])}, x, 3, index=jnp.array([2, 0, 2]))
            return jnp.exp(result["y"]).sum() * result["count"]

        first = jax.value_and_grad(loss, (0, 1))
        second = jax.grad(lambda a, x: (first(a, x)[1][0] ** 2).sum())
        both = jax.vmap(lambda a, x: (first(a, x), second(a, x)), (None, 0))
        return jax.jit(both)(A.astype("f4"), B.astype("f4"))

    expected = derivatives(lambda *a, **k: model(jnp, *a, **k))
    close(derivatives(to_jax(mode(in_numpy))), expected, 2e-3)


def test_jax_jit_of_a_function_that_branches():
    slope = jax.jit(jax.grad(to_jax(lambda x: x**2 if x > 0 else np.float64(-3) * x)))
    assert [slope(2.0), slope(-2.0)] == [4, -3]


def test_julia_functions():
    f = pjd.julia.function("x -> sum(abs2, x)")
    close(torch.func.grad(to_torch(f))(torch.tensor(A[0])), 2 * A[0])
    close(jax.jit(jax.grad(to_jax(pjd.jit(f))))(A[0]), 2 * A[0].astype("f4"), 1e-6)


def test_a_captured_loop(mode):
    f, expected = mode(branching), finite_differences(branching, POINT, 1e-6)
    close(torch.func.grad(to_torch(f))(torch.tensor(POINT)), expected, 1e-6)
    with jax.enable_x64(True):
        close(jax.grad(to_jax(f))(jnp.array(POINT)), expected, 1e-6)
    close(jax.jit(jax.grad(to_jax(f)))(POINT.astype("f")), expected.astype("f"), 1e-3)


def test_inside_torch_compile():
    square = to_torch(lambda x: np.sum(x**2))

    def step(x):
        (loss := square(3 * x)).backward()
        return loss

    for compiled in (lambda x: square(3 * x), step):
        x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
        loss = torch.compile(compiled, backend="eager")(x)
        if compiled is not step:
            loss.backward()
        assert (loss.item(), x.grad.tolist()) == (45, [18, 36])


def test_an_empty_batch():
    f = lambda x: np.sum(x**2)
    for g in (to_torch(f), torch.func.grad(to_torch(f))):
        with pytest.raises(ValueError, match="empty batch"):
            torch.func.vmap(g)(torch.zeros(0, 2))
    assert jax.vmap(jax.grad(to_jax(f)))(jnp.zeros((0, 2))).shape == (0, 2)
