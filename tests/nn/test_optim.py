"""Optimisers against torch.optim's trajectories."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_same, executables
from torch_oracle import assert_close, random_like, to_torch

import pyjdiff as pjd
from pyjdiff import nn, optim

OPTIMISERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
]


def cosine(step):
    return 0.05 * (1 + math.cos(math.pi * step / 10))


@pytest.mark.parametrize(("name", "options"), OPTIMISERS)
def test_trajectory(name, options, mode):
    rng = np.random.default_rng(0)
    params = {"w": np.ones((2, 3)), "more": [np.ones(2, np.float32), np.array(1.0)]}
    params["z"] = np.array([1 + 2j, -1j])
    tensors = pjd.tree.leaves(to_torch(params))
    theirs = getattr(torch.optim, name)(tensors, lr=1.0, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, cosine)
    ours = getattr(optim, name)(cosine, **options)
    state, update = ours.init(params), mode(ours.update)
    for _ in range(8):
        grads = random_like(rng, params)
        grads["z"] *= 1 - 3j
        for tensor, grad in zip(tensors, pjd.tree.leaves(to_torch(grads))):
            tensor.grad = grad
        theirs.step(), schedule.step()
        arguments = params, grads, state
        before = pjd.tree.map(np.copy, arguments)
        params, state = update(*arguments)
        assert_same(arguments, before)
        assert_close(params, tensors)
    assert state["step"] == 8
    assert mode is not pjd.jit or len(executables(update)) == 1


@pytest.mark.parametrize(
    ("schedule", "traces"),
    [
        (lambda step: 0.5 ** (step // 3), 1),
        (lambda step: (step + 1) ** -0.5, 1),
        (lambda step: np.interp(step, [0, 4, 12], [0, 1, 0.1]), 1),
        (lambda step: np.linspace(1, 0, 12)[step], 1),
        (lambda step: min(1, (step + 1) / 4), 2),
        (lambda step: 1 if step < 5 else 0.1, 2),
    ],
)
def test_a_schedule_is_traced_once_for_each_branch(schedule, traces):
    sgd = optim.SGD(schedule)
    update, x, state = pjd.jit(sgd.update), 0.0, sgd.init(0.0)
    for _ in range(12):
        x, state = update(x, -1.0, state)
    assert_same(x, float(sum(map(schedule, range(12)))))
    assert len(executables(update)) <= traces


def test_a_jitted_training_step_is_traced_once_and_equals_the_plain_one():
    net = nn.Sequential([nn.Dense(8), nn.BatchNorm(), nn.relu, nn.Dropout(0.3), nn.Dense(3)])
    adam, data = optim.AdamW(cosine), np.random.default_rng(0)

    def loss(params, buffers, x, labels, rng):
        logits, buffers = net.train(params, x, buffers, rng)
        return nn.cross_entropy(logits, labels), buffers

    def step(params, buffers, state, *batch):
        grads, buffers = pjd.grad(loss, has_aux=True)(params, buffers, *batch)
        del grads["0.bias"]  # mere rounding, before a BatchNorm, which Adam would magnify
        grads = optim.clip_by_global_norm(grads | {"0.bias": np.zeros(8)}, 0.5)
        params, state = adam.update(params, grads, state)
        return params, buffers, state

    x = data.normal(size=(16, 4))
    params = net.init(data, x)
    plain = jitted = params, net.init_buffers(x), adam.init(params)
    compiled, streams = pjd.jit(step), (np.random.default_rng(1), np.random.default_rng(1))
    for _ in range(4):
        batch = data.normal(size=(16, 4)), data.integers(3, size=16)
        plain, jitted = step(*plain, *batch, streams[0]), compiled(*jitted, *batch, streams[1])
        assert_same(jitted, plain, rtol=1e-9)
    assert len(executables(compiled)) == 1


def test_updates_can_be_scanned_and_differentiated():
    def final(lr, decay):
        adam = optim.Adam(lambda step: lr / (1 + step), weight_decay=decay)
        body = lambda carry, _: (adam.update(carry[0], 2 * carry[0], carry[1]), None)
        start = np.array([1.0, -2.0])
        return np.sum(pjd.scan(body, (start, adam.init(start)), np.zeros(3))[0][0] ** 2)

    pjd.check_grads(final, (0.3, 0.5))


def test_clipping(mode):
    clip = mode(optim.clip_by_global_norm)
    for size, expected in ((1e30, 1), (2, 1), (0.5, 0.5), (0, 0)):
        like = lambda k: {"a": np.array([3 * k], np.float32), "b": (4j * k,)}
        assert_same(clip(like(size), 5.0), like(float(expected)), rtol=1e-6)
    assert optim.clip_by_global_norm({}, 1) == {}


ONES = {"w": np.ones(3)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.SGD(-1), "SGD was given lr=-1"),
        (lambda: optim.Adam(ONES), "Adam was given lr={"),
        (lambda: optim.Adam(0.1, 0.9), "betas=0.9"),
        (lambda: optim.Adam(betas=(0.9, 1)), "betas=1"),
        (lambda: optim.SGD(nesterov=True), "momentum"),
        (lambda: optim.SGD().init({"n": np.array(1)}), r"params\['n'\] of type int64"),
        (lambda: optim.SGD().update(ONES, {"w": np.ones(1)}, {"step": 0}), r"\(3,\).*\(1,\)"),
        (lambda: optim.SGD().update(ONES, {"v": np.ones(3)}, {"step": 0}), "same structure"),
        (lambda: optim.Adam().update(ONES, ONES, optim.SGD().init(ONES)), "needs a state"),
        (lambda: optim.SGD(lambda _: -1).update(ONES, ONES, {"step": 0}), "learning rate"),
        (lambda: optim.clip_by_global_norm(ONES, -1), "max_norm=-1"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    ("name", "options", "own"),
    [
        ("SGD", {"weight_decay": 0.1}, {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5}),
        ("Adam", {"weight_decay": 0.1}, {"betas": (0.5, 0.6), "eps": 0.1}),
        ("AdamW", {"weight_decay": 0.1}, {"lr": 0.3}),
    ],
)
def test_groups_freezing_and_thawing(name, options, own, mode, tmp_path):
    rng = np.random.default_rng(0)
    params = {"body": [{"bias": np.ones(2), "weight": np.ones(3)}], "head.bias": np.ones(1)}
    params["head.weight"] = np.ones(2)
    tensors = pjd.tree.leaves(to_torch(params))
    settings = [own | {"weight_decay": 0}, own, {"weight_decay": 0}, {}]
    their_groups = [{"params": [tensor]} | more for tensor, more in zip(tensors, settings)]
    theirs = getattr(torch.optim, name)(their_groups, lr=0.05, **options)
    groups, state = {"body": own | {"weight_decay": 0.1}, "*.bias": {"weight_decay": 0}}, None
    for frozen, positions in [("body", [0, 1]), (["head.w*", "*.0.bias"], [0, 3]), ((), [])]:
        ours = getattr(optim, name)(0.05, **options, groups=groups, frozen=frozen)
        state, update = state or ours.init(params), mode(ours.update)
        for _ in range(3):
            grads, before = random_like(rng, params), pjd.tree.leaves(params)
            for i, (tensor, grad) in enumerate(zip(tensors, pjd.tree.leaves(to_torch(grads)))):
                tensor.grad = None if i in positions else grad
            theirs.step()
            params, state = update(params, grads, state)
            assert_close(params, tensors)
            assert all((pjd.tree.leaves(params)[i] == before[i]).all() for i in positions)
        nn.save(tmp_path / "state.safetensors", state)
        state = nn.load(tmp_path / "state.safetensors")


def test_frozen_parameters_cost_no_memory_no_trace_and_no_share_of_the_norm():
    params, adam = {"a": np.ones(50), "b": np.ones(1)}, optim.Adam(frozen="a")
    grads, state = {"a": np.full(50, np.nan), "b": np.array([4.0])}, adam.init(params)
    assert optim.clip_by_global_norm(grads, 2.0, frozen="a")["b"] == 2
    update = pjd.jit(adam.update)
    for _ in range(3):
        params, state = update(params, grads, state)
    assert (params["a"] == 1).all() and state["exp_avg"]["a"].size == 1
    assert update._compiled.traces == 1


def test_brackets_in_a_name_stand_for_themselves():
    params, sgd = {"k[0]": 1.0, "k0": 1.0}, optim.SGD(0.5, frozen="k[0]")
    assert sgd.update(params, params, sgd.init(params))[0] == {"k[0]": 1.0, "k0": 0.5}


def test_jit_follows_the_settings_of_a_group():
    sgd, params = optim.SGD(groups={"a": {"lr": 1.0}}), {"a": np.ones(1)}
    update, state = pjd.jit(sgd.update), sgd.init(params)
    for lr in (1.0, 0.5, 0.25):
        sgd.groups["a"]["lr"] = lr
        assert update(params, params, state)[0]["a"] == 1 - lr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "enc"}, "(?s)'enc', which matches no parameter.*encoder.w"),
        ({"groups": {("encoder", "*.bias"): {"lr": 1}}}, "bias', which matches no parameter"),
        ({"frozen": [np.ones(2)]}, "not the arrays"),
        ({"groups": [{"params": []}]}, "a list as its groups"),
        ({"groups": {"encoder": {"momentum": 0.9}}}, "A group may set"),
        ({"groups": {"encoder": {"lr": -1}}}, "lr=-1"),
    ],
)
def test_mistaken_groups(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optim.Adam(**options).init({"encoder": {"w": np.ones(2)}})
