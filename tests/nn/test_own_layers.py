"""Layers that users write: with `nn.Layer`, or as any object with `init` and a call."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from helpers import assert_same

import pyjdiff as pjd
from pyjdiff import nn

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.random.default_rng(1).normal(size=(6, 3))


def rng():
    return np.random.default_rng(0)


class Residual(nn.Layer):
    """Has a parameter, a buffer, and sub-layers with both."""

    def __init__(self, hidden, rate=0.25):
        self.hidden, self.rate = hidden, rate
        self.inner = nn.Sequential([nn.Dense(hidden), nn.BatchNorm(), np.tanh])

    def parameters(self, x):
        return {"gain": nn.Parameter(x.shape[-1:], lambda rng, shape: rng.normal(size=shape))}

    def buffers(self, x):
        return {"mean": np.zeros(x.shape[-1], x.dtype)}

    def forward(self, context, x):
        h = context.call("inner", self.inner, x - context.buffers["mean"])
        if context.training:
            context.buffers["mean"] += self.rate * x.mean(axis=0)
        return x + context.params["gain"] * context.call("out", nn.Dense(x.shape[-1]), h)


class TorchResidual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.empty(4))
        self.register_buffer("mean", torch.empty(4))
        self.inner = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5))
        self.out = torch.nn.Linear(5, 4)

    def forward(self, x):
        h = self.inner(x - self.mean).tanh()
        if self.training:
            self.mean = self.mean + 0.25 * x.detach().mean(0)
        return x + self.gain * self.out(h)


NET = nn.Sequential([nn.Dense(4), Residual(5)])


def test_training_and_checkpoints_are_pytorchs(mode, tmp_path):
    params, buffers = NET.init(rng(), X), NET.init_buffers(X)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), TorchResidual()).double()
    module.load_state_dict(pjd.tree.map(torch.tensor, params | buffers))

    def loss(params, buffers, x):
        y, buffers = NET.train(params, x, buffers)
        return np.sum(y**2), buffers

    step, before = mode(pjd.grad(loss, has_aux=True)), buffers
    for x in (X, 2 * X + 1):
        grads, buffers = step(params, buffers, x)
        module.zero_grad()
        module(torch.tensor(x)).square().sum().backward()
        for name, tensor in module.named_parameters():
            np.testing.assert_allclose(grads[name], tensor.grad, atol=1e-10)
        assert_same(buffers, {name: b.numpy() for name, b in module.named_buffers()})
    assert not before["1.mean"].any()
    nn.save(tmp_path / "net.safetensors", params | buffers)
    expected = module.eval()(torch.tensor(X)).detach().numpy()
    assert_same(mode(NET)(nn.load(tmp_path / "net.safetensors"), X), expected)


def test_summary_and_picture():
    rows = [re.split(r"\s{2,}", line) for line in nn.summary(NET, X).splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("0: Dense(4)", "16"),
        ("1: Residual(5)", "4"),
        ("1.inner.0: Dense(5)", "25"),
        ("1.inner.1: BatchNorm()", "10"),
        ("1.inner.2: tanh", "0"),
        ("1.out: Dense(4)", "24"),
        ("total", "79"),
    ]
    figure = pjd.trace(NET, NET.init(rng(), X), X, NET.init_buffers(X)).plot()._figure
    assert "1.out: Dense(4)" in [text.get_text() for text in figure.axes[0].texts]


class Gain:
    def init(self, rng, x):
        return {"gain": rng.random(x.shape[-1])}

    def __call__(self, params, x):
        return x * params["gain"]


class CountingGain(Gain):
    def init_buffers(self, x):
        return {"calls": np.zeros((), int)}

    def __call__(self, params, x, buffers):
        return x * params["gain"] + buffers["calls"]

    def train(self, params, x, buffers, rng):
        return x * params["gain"], {"calls": buffers["calls"] + 1}


def test_any_object_with_init_and_a_call(mode):
    net = nn.Sequential([Gain(), CountingGain(), nn.Dense(2)])
    params, buffers, draws = net.init(rng(), X), net.init_buffers(X), rng().random((2, 3))
    assert_same([params["0.gain"], params["1.gain"]], list(draws))
    buffers = mode(net.train)(params, X, buffers)[1]
    expected = (X * draws[0] * draws[1] + 1) @ params["2.weight"].T + params["2.bias"]
    assert_same(mode(net)(params, X, buffers), expected)
    assert nn.summary(net, X).split()[-1] == "14"


def test_jit_follows_options_and_methods():
    @dataclasses.dataclass
    class Scale(nn.Layer):
        factor: float

        def forward(self, context, x):
            return self.factor * x

    class Shift(nn.Layer):
        def forward(self, context, x):
            return context.call("scale", self.scale, x) + self.table

    class Chain(nn.Sequential):
        def __init__(self):
            super().__init__([shift, nn.LeakyReLU(0.5), lambda x: x * last[0]])

    shift, last = Shift(), [1.0]
    shift.scale, shift.table = Scale(2.0), np.zeros(3)
    net = Chain()
    compiled = pjd.jit(lambda x: net({}, x))
    changes = [
        lambda: None,
        lambda: setattr(shift.scale, "factor", 3.0),
        lambda: shift.table.fill(0.5),
        lambda: setattr(net._layers["1"], "negative_slope", 0.1),
        lambda: last.insert(0, 2.0),
        lambda: setattr(Scale, "forward", lambda self, context, x: -x),
    ]
    for change in changes:
        change()
        assert_same(compiled(X), net({}, X))
    traces = compiled._compiled.traces
    assert_same(compiled(2 * X), net({}, 2 * X))
    assert compiled._compiled.traces == traces


class Tied(nn.Layer):
    def parameters(self, ids):
        return {"shift": nn.Parameter((4,), 0.5)}

    def forward(self, context, ids, mask=None):
        x = context.call("embed", nn.Embedding(7, 4), ids) + context.params["shift"]
        x = x if mask is None else x * mask[:, None]
        return x @ context.params["embed.weight"].T


def test_tied_weights_keywords_and_float32_from_indices(mode):
    ids, mask = np.array([1, 6, 1]), np.float32([1, 0, 2])
    params = Tied().init(rng(), ids, mask=mask)
    table = params["embed.weight"]
    y = mode(Tied())(params, ids, mask=mask)
    assert y.dtype == np.float32
    assert_same(y, (table[ids] + 0.5) * mask[:, None] @ table.T, rtol=1e-5)


def test_embedding_keeps_a_float32_network_float32():
    ids, features, embedding = np.array([1, 0]), np.ones((2, 3), np.float32), nn.Embedding(2, 3)
    assert (embedding(embedding.init(rng(), ids), ids) + features).dtype == np.float32


def test_recurrent_sub_layers_take_lengths_and_give_their_state():
    class Encoder(nn.Layer):
        def forward(self, context, batch):
            x, lengths = batch["x"], batch["lengths"]
            _, h = context.call("gru", nn.GRU(2), x, lengths=lengths, return_state=True)
            return context.call("cell", nn.GRUCell(2), x[0], state=h[0])

    batch = {"x": X.reshape(3, 2, 3), "lengths": np.array([3, 1])}
    params = Encoder().init(rng(), batch)
    own = lambda name: {k.partition(".")[2]: p for k, p in params.items() if k.startswith(name)}
    h = nn.GRU(2)(own("gru"), batch["x"], lengths=[3, 1])[1]
    assert_same(Encoder()(params, batch), nn.GRUCell(2)(own("cell"), batch["x"][0], h[0]))


class Repeated(nn.Layer):
    def __init__(self, layer, times, way="loop"):
        self.layer, self.times, self.way = layer, times, way

    def forward(self, context, x):
        body = lambda h: context.call("body", self.layer, h)
        if self.way == "scan":
            return pjd.scan(lambda h, _: (body(h), None), x, np.ones(self.times))[0]
        for _ in range(self.times):
            x = pjd.checkpoint(body)(x) if self.way == "checkpoint" else body(x)
        return x


class Counter(nn.Layer):
    def buffers(self, x):
        return {"count": 0.0}

    def forward(self, context, x):
        context.buffers["count"] += 1
        return np.sin(x) + context.buffers["count"]


def test_a_long_loop_carries_the_buffers_of_a_shared_layer(mode):
    net, expected = Repeated(Counter(), 150), X
    for count in range(1, 151):
        expected = np.sin(expected) + count
    y, buffers = mode(net.train)({}, X, net.init_buffers(X))
    assert_same((y, buffers["body.count"]), (expected, np.array(150.0)))


def test_a_write_into_the_buffer_of_a_sub_layer_does_not_reach_the_caller(mode):
    class Fading(nn.Layer):
        def forward(self, context, x):
            y = context.call("used", Counter(), x)
            context.skip("idle")
            for buffer in context.buffers.values():
                buffer *= 0.5
            return y

    class Meddling(CountingGain):
        def __call__(self, params, x, buffers):
            buffers["calls"] += 1
            return x

    given = {"used.count": np.array(3.0), "idle.count": np.array(8.0)}
    updated = mode(Fading().train)({}, X, given)[1]
    mode(Fading())({}, X, given)
    assert updated == {"used.count": 2, "idle.count": 4}
    assert given == {"used.count": 3, "idle.count": 8}
    mode(nn.Sequential([Meddling()]))({}, X, given := {"0.calls": np.array(0)})
    assert given == {"0.calls": 0}


def test_a_subclass_of_a_built_in_layer_may_start_otherwise_and_extend_forward(mode):
    class Squashed(nn.Dense):
        def parameters(self, x):
            return {name: p._replace(init=0.5) for name, p in super().parameters(x).items()}

        def forward(self, context, x):
            return np.tanh(super().forward(context, x))

    net = nn.Sequential([Squashed(1)])
    assert_same(mode(net)(net.init(rng(), X), X), np.tanh(0.5 * X.sum(1, keepdims=True) + 0.5))


@pytest.mark.parametrize("way", ["scan", "checkpoint"])
def test_sub_layers_in_bodies(way, mode):
    body = nn.Sequential([nn.Dense(3), np.tanh])
    params = Repeated(body, 3, way).init(rng(), X)
    slope = lambda way: pjd.grad(lambda p: np.sum(Repeated(body, 3, way).train(p, X)[0] ** 2))
    assert_same(mode(slope(way))(params), slope("loop")(params))


def test_buffers_are_updated_inside_checkpoint(mode):
    def count(x):
        y, buffers = Repeated(Counter(), 3, "checkpoint").train({}, x)
        return np.sum(y), buffers["body.count"]

    assert mode(pjd.grad(count, has_aux=True))(np.ones(2))[1] == 3


@pytest.mark.parametrize("update", ["of a sub-layer", "assigned", "in place"])
@pytest.mark.parametrize("way", ["scan", "cond", "vmap", "if in vmap", "if in a loop"])
def test_an_update_that_is_only_traced_is_refused_or_right(way, update):
    class Sometimes(nn.Layer):
        def buffers(self, x):
            return {"seen": 0.0}

        def forward(self, context, x):
            def body(v):
                if update == "assigned":
                    context.buffers["seen"] = 1.0
                elif update == "in place":
                    context.buffers["seen"][...] = 1.0
                else:
                    context.call("body", Counter(), v)
                return np.sin(v)

            context.skip("body")
            if way == "scan":
                return pjd.scan(lambda h, v: (body(v), None), 0.0, x)[0]
            if way == "cond":
                return pjd.cond(x[0] > 0, body, np.sin, x[0])
            if way == "vmap":
                return pjd.vmap(body)(x)
            if way == "if in vmap":
                return pjd.vmap(lambda v: body(v) if v > 0 else v)(x)
            total = 0.0
            for v in x:
                total += body(v) if v > 0 else v
            return total

    train = pjd.jit(Sometimes().train)
    for sign in (1, -1):
        runs = 100 if way in ("scan", "vmap") else (sign > 0) * (1 if way == "cond" else 100)
        try:
            buffers = train({}, sign * np.ones(100), {"seen": 0.0, "body.count": 0.0})[1]
        except pjd.DifferentiationError:
            assert way != "if in a loop"
            return
        expected = (0, runs) if update == "of a sub-layer" else (runs > 0, 0)
        assert (buffers["seen"], buffers["body.count"]) == expected


class Noisy(nn.Layer):
    def forward(self, context, x):
        if not context.training:
            context.skip("spread")
            return x
        return x + context.call("spread", nn.Dense(3), x) * context.rng.normal(size=x.shape)


def test_draws_are_fresh_and_a_sub_layer_may_be_for_training_only():
    params, train, ours, twin = Noisy().init(rng(), X), pjd.jit(Noisy().train), rng(), rng()
    spread = X @ params["spread.weight"].T + params["spread.bias"]
    for _ in range(3):
        assert_same(train(params, X, None, ours)[0], X + spread * twin.normal(size=X.shape))
    assert train._compiled.traces == 1
    assert_same(Noisy()(params, X), X)


def test_a_layer_that_branches_on_values():
    class Capped(nn.Layer):
        def forward(self, context, x):
            return context.call("out", nn.Dense(2), x / x.max() if x.max() > 1 else x)

    net = nn.Sequential([nn.Dense(5), Capped(), nn.Dense(1)])
    assert net.init(rng(), X)["1.out.weight"].shape == (2, 5)
    assert nn.summary(net, X).split()[-1] == "35"


def layer_of(**methods):
    return type("Mine", (nn.Layer,), {"forward": lambda self, context, x: x} | methods)()


def declaring(parameter):
    return layer_of(parameters=lambda self, x: {"w": parameter}).init(rng(), X)


def updating(name, value):
    forward = lambda self, context, x: context.buffers.update({name: value})
    return layer_of(buffers=lambda self, x: {"n": 0}, forward=forward).train({}, X)


def twice(make):
    forward = lambda self, context, x: context.call("a", make(), context.call("a", make(), x))
    return layer_of(forward=forward).init(rng(), X)


@pytest.mark.parametrize(
    ("mistake", "parts"),
    [
        (lambda: nn.Layer()({}, X), "Layer() has no forward"),
        (lambda: declaring(np.ones(3)), "'w' of Mine()|nn.Parameter"),
        (lambda: declaring(nn.Parameter(np.ones(3), 0)), "'w' of Mine()|tuple of integers"),
        (lambda: declaring(nn.Parameter((3,), 0, int)), "int64|a buffer"),
        (lambda: declaring(nn.Parameter((3,), np.ones(2))), "(3,)|(2,)"),
        (lambda: declaring(nn.Parameter((3,), lambda rng, _: rng.random())), "(3,)|shape ()"),
        (lambda: layer_of(parameters=lambda self, x: None).init(rng(), X), "NoneType|dict"),
        (lambda: layer_of(buffers=lambda self, x: {"b": None}).init_buffers(X), "'b'|numbers"),
        (lambda: twice(lambda: nn.Dense(3)), "(layer a)|name of another layer"),
        (lambda: twice(Counter), "(layer a)|name of another layer"),
        (lambda: layer_of()({"w": X}, X), "declares no 'w'"),
        (lambda: layer_of()({"old.w": X}, X), "no layer for 'old.w'|context.skip"),
        (lambda: updating("m", 1), "declares no 'm'|`buffers`"),
        (lambda: updating("n", 0.5), "'n', int64|float64"),
        (lambda: updating("n", np.arange(2)), "shape ()|(2,)"),
        (lambda: Residual(5)(Residual(5).init(rng(), X), X[:, :2]), "'gain' of shape (2,)|(3,)"),
        (lambda: nn.Sequential([layer_of(init=lambda *_: {})]), "its own init|`parameters`"),
    ],
)
def test_mistakes(mistake, parts):
    with pytest.raises((ValueError, TypeError, NotImplementedError)) as caught:
        mistake()
    for part in (*parts.split("|"), __file__):
        assert part in str(caught.value)
