"""Layers, activations and losses against PyTorch."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, executables
from torch import nn as tn
from torch_oracle import assert_close, assert_like_torch, random_like, to_torch

import pyjdiff as pjd
from pyjdiff import nn

DTYPES = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def normal(*shape, dtype=np.float64, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def twin(module, training=False, buffers=None):
    module.train(training)

    def call(params, x):
        state = params | to_torch(buffers or {})
        return torch.func.functional_call(module, state, (x,), strict=True)

    return call


def random_parameters(layer, x):
    rng = np.random.default_rng(2)
    return random_like(rng, layer.init(rng, x))


LAYERS = [
    (nn.Dense(4), tn.Linear(3, 4), (3,)),
    (nn.Dense(4, bias=False), tn.Linear(3, 4, bias=False), (2, 5, 3)),
    (nn.LayerNorm(), tn.LayerNorm(5), (5,)),
    (nn.LayerNorm(num_axes=2, bias=False), tn.LayerNorm((3, 4), bias=False), (2, 3, 4)),
    (nn.LayerNorm(affine=False, eps=0.1), tn.LayerNorm(4, 0.1, elementwise_affine=False), (3, 4)),
    (nn.LeakyReLU(0.2), tn.LeakyReLU(0.2), ()),
    (nn.Flatten(), tn.Flatten(), (2, 3, 4)),
    (nn.Dropout(), tn.Dropout(), (3,)),
    (
        nn.Sequential([nn.Dense(4), nn.LeakyReLU(2)]),
        tn.Sequential(tn.Linear(3, 4), tn.LeakyReLU(2)),
        (3,),
    ),
    (
        nn.Sequential([nn.Sequential([nn.Dense(4), np.tanh]), lambda x: x[:, :3], nn.Dense(2)]),
        tn.Sequential(
            tn.Sequential(tn.Linear(3, 4), tn.Tanh()), tn.ZeroPad1d((0, -1)), tn.Linear(3, 2)
        ),
        (5, 3),
    ),
]


@DTYPES
@pytest.mark.parametrize(("layer", "module", "shape"), LAYERS, ids=[repr(row[0]) for row in LAYERS])
def test_layer(layer, module, shape, dtype):
    x = normal(*shape, dtype=dtype)
    params = random_parameters(layer, x)
    assert {k: v.shape for k, v in params.items()} == {
        k: v.shape for k, v in module.state_dict().items()
    }
    assert_like_torch(layer, twin(module), params, x, higher=dtype is np.float64)


@DTYPES
@pytest.mark.parametrize(
    ("options", "kind", "shape"),
    [
        ({}, tn.BatchNorm1d, (6, 3)),
        ({"affine": False, "momentum": None}, tn.BatchNorm1d, (2, 3, 4)),
        ({"momentum": 0.3, "eps": 0.01}, tn.BatchNorm2d, (2, 3, 4, 5)),
    ],
)
def test_batch_norm(options, kind, shape, dtype):
    layer, x = nn.BatchNorm(**options), normal(*shape, dtype=dtype)
    module = kind(3, **options, dtype=to_torch(x).dtype)
    params, buffers = random_parameters(layer, x), layer.init_buffers(x)
    module.load_state_dict(to_torch(params | buffers))
    train = pjd.jit(layer.train)
    for seed in range(3):
        batch = 2 * normal(*shape, dtype=dtype, seed=seed) + 1
        direct, (y, buffers) = layer.train(params, batch, buffers), train(params, batch, buffers)
        assert_same(direct, (y, buffers), rtol=1e-5)
        assert_close((y, buffers), (module(to_torch(batch)), dict(module.named_buffers())))
    assert len(executables(train)) == 1
    check = functools.partial(assert_like_torch, higher=dtype is np.float64)
    check(lambda p, x: layer.train(p, x, buffers)[0], twin(module, True, buffers), params, x)
    check(lambda p, x: layer(p, x, buffers), twin(module, False, buffers), params, x)


def test_batch_norm_on_the_last_axis_and_far_from_zero():
    x = normal(50, 4, 3, dtype=np.float32) + np.float32(1e4)
    layer = nn.BatchNorm(axis=-1)
    y, _ = layer.train(layer.init(np.random.default_rng(0), x), x)
    exact = x.astype(float)
    expected = (exact - exact.mean((0, 1))) / np.sqrt(exact.var((0, 1)) + 1e-5)
    assert_close(y, expected.astype(np.float32))


def test_running_statistics_carry_no_gradient():
    layer, x = nn.BatchNorm(affine=False), normal(4, 2)
    assert not pjd.grad(lambda x: layer.train({}, x)[1]["running_var"].sum())(x).any()


@DTYPES
@pytest.mark.parametrize(("ids", "padding"), [([[1, 4, 1], [0, 2, 4]], -1), (3, None)])
def test_embedding(ids, padding, dtype):
    layer, ids = nn.Embedding(5, 3, padding, dtype), np.array(ids)
    params = layer.init(np.random.default_rng(0), ids)
    assert params["weight"].dtype == dtype
    assert params["weight"][-1].any() == (padding is None)
    theirs = lambda p: torch.tanh(F.embedding(to_torch(ids), p["weight"], padding))
    assert_like_torch(lambda p: np.tanh(layer(p, ids)), theirs, params)
    lookup = pjd.jit(lambda ids: layer(params, ids))
    for indices in (ids, np.asarray(4 - ids)):
        assert_close(lookup(indices), params["weight"][indices])
    assert len(executables(lookup)) == 1
    assert_close(pjd.vmap(lookup)(np.array([ids, 4 - ids])), params["weight"][[ids, 4 - ids]])


ACTIVATIONS = {
    "relu": (nn.relu, F.relu),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "silu": (nn.silu, F.silu),
    "softplus": (nn.softplus, lambda x: F.softplus(x, threshold=50)),
    "gelu": (nn.gelu, F.gelu),
    "gelu_tanh": (lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "softmax": (nn.softmax, lambda x: F.softmax(x, -1)),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: F.log_softmax(x, 0)),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    assert_like_torch(*ACTIVATIONS[name], np.array([[0, 0.5, -2], [-1000, 30, 1000]]))
    assert_like_torch(*ACTIVATIONS[name], np.array(0.7, np.float32), higher=False)
    assert np.isnan(ACTIVATIONS[name][0](np.array([np.nan]))).all()


def _torch_pinball(predictions, targets):
    quantiles, error = torch.tensor([0.1, 0.5, 0.8], dtype=targets.dtype), targets - predictions
    return ((quantiles - (error < 0).to(error.dtype)) * error).mean()


LABELS = np.array([2, 0, -1, 1])
LOSSES = {
    "mse": (nn.mse_loss, F.mse_loss),
    "l1": (
        lambda a, b: nn.l1_loss(a, b, reduction="sum"),
        lambda a, b: F.l1_loss(a, b, reduction="sum"),
    ),
    "huber": (
        lambda a, b: nn.huber_loss(a, b, delta=0.7, reduction="none"),
        lambda a, b: F.huber_loss(a, b, delta=0.7, reduction="none"),
    ),
    "pinball": (
        lambda a, b: nn.pinball_loss(a, b[:, 0], [0.1, 0.5, 0.8]),
        lambda a, b: _torch_pinball(a, b[:, :1]),
    ),
    "median": (lambda a, b: nn.pinball_loss(a, b, 0.5), lambda a, b: F.l1_loss(a, b) / 2),
    "binary": (
        lambda a, b: nn.binary_cross_entropy_with_logits(9 * a, nn.sigmoid(b)),
        lambda a, b: F.binary_cross_entropy_with_logits(9 * a, torch.sigmoid(b)),
    ),
    "labels": (
        lambda a, b: nn.cross_entropy(a.T, LABELS % 3, axis=0, reduction="none"),
        lambda a, b: F.cross_entropy(a, to_torch(LABELS % 3), reduction="none"),
    ),
    "ignored": (
        lambda a, b: nn.cross_entropy(a, LABELS, ignore_index=-1, label_smoothing=0.25),
        lambda a, b: F.cross_entropy(a, to_torch(LABELS), ignore_index=-1, label_smoothing=0.25),
    ),
    "probabilities": (
        lambda a, b: nn.cross_entropy(a, nn.softmax(b), label_smoothing=0.25),
        lambda a, b: F.cross_entropy(a, F.softmax(b, 1), label_smoothing=0.25),
    ),
}


@DTYPES
@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, dtype):
    args = normal(4, 3, dtype=dtype), normal(4, 3, dtype=dtype, seed=5)
    assert_like_torch(*LOSSES[name], *args, higher=dtype is np.float64)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.25])
@pytest.mark.parametrize("kind", ["labels", "ignored", "probabilities"])
def test_class_weights(kind, smoothing, reduction):
    logits, weight = normal(4, 3, 2), np.array([0.5, 0.0, 3.0])
    labels = np.array([[0, 2], [1, 2], [2, 0], [0, 0]])
    options = {"label_smoothing": smoothing, "reduction": reduction}
    if kind == "ignored":
        labels[2], options["ignore_index"] = 7, 7
    elif kind == "probabilities":
        labels = nn.softmax(normal(4, 3, 2, seed=1), 1)
    ours = lambda x: nn.cross_entropy(x, labels, axis=1, weight=weight, **options)
    theirs = lambda x: F.cross_entropy(x, to_torch(labels), to_torch(weight), **options)
    y, pullback = pjd.vjp(ours, logits)
    expected, their_pullback = torch.func.vjp(theirs, to_torch(logits))
    assert_close((y, pullback(y)), (expected, their_pullback(expected)))


def test_class_weights_are_checked_and_keep_float32(mode):
    loss = mode(
        lambda weight: nn.cross_entropy(np.zeros((2, 2), np.float32), [0, 0], weight=weight)
    )
    assert_close(loss(np.array([2.0, 5.0])), np.log(np.float32(2)))
    assert loss(np.array([0.0, 5.0])) == 0
    with pytest.raises(ValueError, match=r"class weight -1\.0"):
        loss(np.array([1.0, -1.0]))
    with pytest.raises(ValueError, match=r"shape \(3,\), for 2 classes"):
        loss(np.ones(3))


def test_masked_classes_and_wholly_ignored_batches_give_no_nan(mode):
    logits = np.array([[0.0, -np.inf, 0.0]])
    for labels in (np.array([0]), np.array([[1.0, 0, 0]])):
        value, gradient = mode(pjd.value_and_grad(nn.cross_entropy))(logits, labels)
        assert_close((value, gradient), (np.log(2), np.array([[-0.5, 0, 0.5]])))
    assert nn.cross_entropy(logits, [7], ignore_index=7) == 0


@pytest.mark.parametrize("shape", [(), (1000,), (20, 50)])
def test_dropout_draws_the_same_fresh_masks_with_and_without_jit(shape):
    layer, x = nn.Dropout(0.25), np.full(shape, 3, np.float32)
    f = pjd.value_and_grad(lambda x, rng: layer.train({}, x, rng=rng)[0].sum())
    compiled, streams = pjd.jit(f), [np.random.default_rng(0) for _ in range(3)]
    masks = []
    for _ in range(4):
        y, _ = layer.train({}, x, rng=streams[0])
        assert_same(f(x, streams[1]), (y.sum(), np.asarray(y / 3)))
        assert_same(compiled(x, streams[2]), (y.sum(), np.asarray(y / 3)))
        assert set(y.flat) <= {0, 4}
        masks.append(y > 0)
    assert len(executables(compiled)) == 1
    if shape:
        assert abs(np.mean(masks) - 0.75) < 0.03
        assert abs(np.mean(masks[2] & masks[3]) - 0.75**2) < 0.06


def test_dropout_of_nothing_and_of_everything():
    x, rng = normal(5), np.random.default_rng(0)
    assert_same(nn.Dropout(0).train({}, x), (x, {}))
    assert_same(nn.Dropout(1).train({}, x, rng=rng), (np.zeros(5), {}))


def test_dropout_has_second_derivatives():
    def f(x):
        return np.sum(nn.Dropout(0.5).train({}, x, rng=np.random.default_rng(0))[0] ** 3)

    pjd.check_grads(f, (normal(6),), order=2)


def test_inputs_may_be_lists_empty_or_written_in_place(mode):
    layer, rng = nn.Dense(2), np.random.default_rng(0)
    params = layer.init(rng, [1.0, 2.0])

    def f(s):
        steps = [np.zeros(2), np.ones(2)]
        steps[0][1] = s
        return layer(params, steps).sum() + layer(params, [s, 1.0]).sum()

    assert_close(mode(pjd.grad(f))(1.0), params["weight"].sum())
    for shape in ((0, 3), (4, 0)):
        x = np.ones(shape)
        empty = random_parameters(layer, x)
        gradient = mode(pjd.grad(lambda p, x: layer(p, x).sum()))(empty, x)
        assert_close(
            gradient, {"weight": np.zeros((2, shape[1])), "bias": np.full(2, 1.0 * len(x))}
        )


def test_init_reads_only_shapes_and_draws_as_pytorch_does():
    net = nn.Sequential({"a": nn.Dense(400), "norm": nn.BatchNorm(), "b": nn.Dense(100)})
    huge = np.broadcast_to(np.float32(0), (10**9, 25))
    params = net.init(np.random.default_rng(0), huge)
    assert list(net.init_buffers(huge)) == [
        f"norm.{k}" for k, _ in tn.BatchNorm1d(1).named_buffers()
    ]
    for name, bound in (("a.weight", 1 / 5), ("b.weight", 1 / 20)):
        assert params[name].dtype == np.float32
        assert 0.99 * bound < np.abs(params[name]).max() <= bound
        assert abs(params[name].std() / bound - 3**-0.5) < 0.01
    assert (params["norm.weight"] == 1).all() and not params["norm.bias"].any()


def test_a_function_in_a_sequential_is_traced_like_any_of_the_users():
    def swap(x):
        y = np.zeros(2)
        y[0], y[1] = x[1], 2 * x[0]
        return y

    net = nn.Sequential([swap, np.sum])
    assert_close(pjd.grad(net, 1)({}, np.ones(2)), np.array([2.0, 1.0]))


def test_traced_options_are_differentiated_or_refused_and_always_checked(mode):
    smoothed = mode(pjd.grad(lambda a: nn.cross_entropy([1.0, 2.0], 0, label_smoothing=a)))
    assert_close([smoothed(0.0), smoothed(0.5)], [-0.5, -0.5])
    with pytest.raises(ValueError, match=r"label_smoothing=1\.5"):
        smoothed(1.5)
    leaky = mode(lambda slope: nn.LeakyReLU(slope)({}, np.float32(-2)))
    assert_same(leaky(np.float64(0.25)), np.array(-0.5, np.float32))
    with pytest.raises(pjd.DifferentiationError, match="Dropout's p"):
        mode(pjd.grad(lambda p: nn.Dropout(p)({}, p)))(0.5)
