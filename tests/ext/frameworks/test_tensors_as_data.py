"""PyTorch's tensors and arrays of float16, as arguments of `jit`."""

import numpy as np
import pytest
import torch
from helpers import assert_same

import pyjdiff as pjd
from pyjdiff import nn

W = np.float32([1, 2, 3])
BATCHES = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float16)


class Centred(nn.Layer):
    def forward(self, context, x):
        return x - x.std(axis=0)


@pytest.mark.parametrize("first", [Centred(), nn.BatchNorm()], ids=repr)
@pytest.mark.parametrize(
    "convert", [np.array, torch.tensor, lambda x: torch.tensor(x).float()], ids=["f2", "t2", "t4"]
)
def test_batches_for_a_network(convert, first):
    net = nn.Sequential([first, nn.Dense(2)])
    params = net.init(np.random.default_rng(0), convert(BATCHES[0]))
    assert params["1.weight"].dtype == np.float32

    def loss(params, batch):
        y = net.train(params, batch["x"])[0]
        return nn.cross_entropy(y, batch["labels"]) + nn.mse_loss(y, batch["x"][:, :2])

    step = pjd.jit(pjd.value_and_grad(loss))
    for i, x in enumerate(BATCHES):
        labels = np.array([i % 2, i // 2])
        expected = pjd.value_and_grad(loss)(params, {"x": x.astype("f4"), "labels": labels})
        found = step(params, {"x": convert(x), "labels": torch.tensor(labels)})
        np.testing.assert_allclose(*(pjd.tree.ravel(t)[0] for t in (found, expected)), atol=1e-4)
    assert step._compiled.traces == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda w, x: np.sum(w * np.asarray(x)) / len(x) * isinstance(x, torch.Tensor),
        lambda w, x: np.sum(w * x.detach().cpu().double().numpy()) / x.size(1) / x.shape[0],
        lambda w, x: np.sum(np.dot(x, w)) + sum(np.dot(row, w) for row in x) * x[1, 2].numpy(),
        lambda w, x: np.sum(pjd.vmap(lambda row: np.dot(row, w) ** 2)(x)),
    ],
)
def test_reading_a_tensor_needs_one_trace(f):
    slope, x = pjd.jit(pjd.grad(f)), torch.zeros(2, 3)
    for batch in BATCHES[:2]:
        for given in (torch.tensor(batch).float(), x.copy_(torch.tensor(batch))):
            assert_same(slope(W, given), pjd.grad(f)(W, given), rtol=1e-5)
    assert slope._compiled.traces == 1


@pytest.mark.parametrize(
    "of_tensor", [lambda x: x.std(0), lambda x: 1 / x, torch.relu, lambda x: x.mul_(2)]
)
def test_pytorchs_own_operations_run_uncompiled(of_tensor):
    f = pjd.jit(pjd.grad(lambda w, x: np.sum(w * of_tensor(x).numpy())))
    with pytest.warns(RuntimeWarning, match="uncompiled on every call"):
        for batch in BATCHES:
            x, twin = torch.tensor(batch).float(), torch.tensor(batch).float()
            assert_same(f(W, x), of_tensor(twin).reshape(-1, 3).sum(0).numpy(), rtol=1e-5)
            assert x.equal(twin)


def test_pytorchs_gradient_is_not_dropped_and_a_tensor_is_not_written():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="requires grad"):
        pjd.jit(np.dot)(W, x)
    assert pjd.jit(lambda x: np.dot(W, x.detach()))(x) == 6
    with pytest.raises(pjd.DifferentiationError, match="writes into an argument"):
        pjd.jit(lambda x: x.numpy().fill(0))(x.detach())
    assert x.tolist() == [1, 1, 1]


def one_hot(w, labels):
    chosen = np.zeros((len(labels), 3))
    chosen[np.arange(len(labels)), labels] = 1
    return chosen * w


@pytest.mark.parametrize(
    "pick", [lambda w, i: w[i], lambda w, i: np.diag(w)[i, i], lambda w, i: W[i] * w[0], one_hot]
)
def test_a_tensor_as_an_index(pick):
    def f(w, i):
        picked = pick(w, i)
        return np.sum(picked**2) * (1 + np.ndim(picked))

    slope = pjd.jit(pjd.grad(f))
    for labels in ([0, 1], [2, 2], [1, 0]):
        assert_same(slope(W, torch.tensor(labels)), pjd.grad(f)(W, np.array(labels)))
    assert slope._compiled.traces == 1
    for one in map(torch.tensor, ([2], [1])):  # which NumPy takes for an integer
        assert_same(pjd.jit(f)(W, one), f(W, one))


@pytest.mark.parametrize("shares_at_first", [True, False])
def test_a_write_into_a_tensor_by_another_name_is_seen(shares_at_first):
    memory = np.zeros(3, np.float32)

    @pjd.jit
    def bump(x):
        memory[:] += 1
        return np.sum(x.numpy())

    if not shares_at_first:
        assert bump(torch.zeros(3)) == 0
    for _ in range(2):
        assert bump(torch.from_numpy(memory)) == memory.sum()


def test_a_tensor_that_numpy_would_wrap_a_result_in_is_refused(mode):
    with pytest.raises(pjd.DifferentiationError, match="arithmetic of its own"):
        mode(pjd.grad(lambda w, x: np.sum(np.clip(w, x, 9))))(W, torch.ones(3))


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: torch.tensor(9 * x).long()])
def test_text_shows_the_data_of_each_call(convert):
    show = lambda x: (str(x), repr(x), f"{x[0, 0]:.2f}")
    compiled = pjd.jit(show)
    for x in map(convert, BATCHES[:2]):
        assert compiled(x) == show(x)


def test_a_copy_of_float16_data_may_be_updated_in_place():
    def f(w, x):
        y, first = np.array(x), x[0, 0]
        row, first_before = y[1], first
        y /= 3
        first += 1
        return w * row * first * first_before

    compiled = pjd.jit(f)
    for batch in BATCHES[:2]:
        assert_same(compiled(W, batch), f(W, batch), rtol=1e-6)
    with pytest.raises(pjd.DifferentiationError, match="writes into an argument"):
        pjd.jit(lambda x: np.negative(x, out=x).shape)(BATCHES[0])


def test_static_tensors_and_traced_programs(tmp_path):
    f = pjd.jit(lambda w, x: np.dot(w, x), static_argnums=1)
    assert [f(W, torch.full((3,), k)) for k in (1.0, 2.0, 3.0)] == [6, 12, 18]
    program = pjd.trace(np.dot, W, torch.ones(3))
    assert program(W, torch.full((3,), 2.0)) == 12
    program.save(tmp_path / "dot.pjd")
    assert pjd.load(tmp_path / "dot.pjd")(W, W) == 14
