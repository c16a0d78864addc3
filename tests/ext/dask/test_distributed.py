"""Gradients over a cluster of worker processes on loopback."""

import os
import signal
import statistics
import threading
import time

import dask
import distributed_overhead
import numpy as np
import psutil
import pytest
from distributed import get_worker
from helpers import assert_same, posix_only

import pyjdiff as pjd

pytestmark = pytest.mark.xdist_group("distributed")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 3)), RNG.normal(size=50)
PARAMS = {"w": np.array([0.5, -1.0, 2.0]), "b": 0.25}
SHARDS = [{"x": X[a:b], "y": Y[a:b]} for a, b in [(0, 1), (1, 21), (21, 21), (21, 41), (41, 50)]]


def expected(params, scale=1.0):
    residual = X @ params["w"] + params["b"] - Y
    gradient = {"w": 2 * scale * residual @ X, "b": float(2 * scale * residual.sum())}
    return scale * (residual @ residual), gradient


def make_loss(before=lambda: None):
    """A local function, which is pickled whole."""

    def loss(params, shard, scale=1.0):
        before()
        return scale * np.sum((shard["x"] @ params["w"] + params["b"] - shard["y"]) ** 2)

    return loss


@pytest.fixture(scope="module")
def own():
    with pjd.distributed.value_and_grad(make_loss(), SHARDS) as gradient:
        yield gradient
    assert gradient._client.status == "closed"


@pytest.fixture
def client(own):
    return own._client


def test_uneven_shards_on_a_cluster_of_its_own(own, client):
    assert_same(own(PARAMS), expected(PARAMS), rtol=1e-12)
    assert_same(own(PARAMS, 3.0), expected(PARAMS, 3.0), rtol=1e-12)
    workers = client.run(os.getpid).values()
    assert os.getpid() not in workers
    sockets = [s for pid in (os.getpid(), *workers) for s in psutil.Process(pid).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def test_shards_stay_and_each_worker_traces_once_for_each_shape(client, tmp_path):
    def note_trace():
        time.sleep(1.2)  # the worker goes about its own business meanwhile
        with open(tmp_path / "traces", "a") as file:
            file.write(f"{os.getpid()}\n")

    shards = [{"x": x, "y": y} for x, y in zip(np.split(X, 10), np.split(Y, 10))]
    gradient = pjd.distributed.value_and_grad(make_loss(note_trace), shards, client)
    futures = gradient._placement.futures[:-1]
    homes = dict(client.who_has(futures))
    for step in range(5):
        params = PARAMS | {"b": float(step)}
        assert_same(gradient(params), expected(params), rtol=1e-12)
    assert dict(client.who_has(futures)) == homes
    tracers = (tmp_path / "traces").read_text().split()
    assert len(tracers) == len(set(tracers)) == len(client.nthreads())


SETTINGS, LOCK = {"scale": 1.0}, threading.Lock()


def importable_loss(params, shard):
    with LOCK:
        return make_loss()(params, shard, SETTINGS["scale"])


def test_changed_state_reaches_the_workers(client, monkeypatch):
    loss, scale = make_loss(), 1.0
    closure = lambda params, shard: loss(params, shard, scale)
    for f in (importable_loss, closure):
        gradient = pjd.distributed.value_and_grad(f, [{"x": X, "y": Y}], client)
        for scale in (1.0, 3.0):
            monkeypatch.setitem(SETTINGS, "scale", scale)
            assert_same(gradient(PARAMS), expected(PARAMS, scale), rtol=1e-12)


def test_a_shard_is_not_sent_again_once_it_has_changed(client):
    shard = {"x": X.copy(), "y": Y}
    gradient = pjd.distributed.value_and_grad(make_loss(), [shard], client)
    shard["x"][0] = 0
    client.cancel(gradient._placement.futures[0])
    with pytest.raises(RuntimeError, match=r"Shard 0 .* has been changed"):
        gradient._placement.restore()


def test_the_benchmark_checks_the_gradient_and_times_both_sides(client):
    alone, shared = distributed_overhead.measure(client, workers=2, rows=3, columns=2, rounds=1)
    assert alone > 0 and shared > 0


def test_errors(client):
    with pytest.raises(TypeError, match="not a list of shards"):
        pjd.distributed.value_and_grad(make_loss(), X, client)
    with pytest.raises(ValueError, match="no shards"):
        pjd.distributed.value_and_grad(make_loss(), [], client)
    with pytest.raises(ZeroDivisionError):
        pjd.distributed.value_and_grad(make_loss(), [dask.delayed(divmod)(1, 0)], client)
    with pjd.distributed.value_and_grad(pjd.jit(make_loss()), SHARDS, client) as gradient:
        with pytest.raises(ValueError, match="matmul"):
            gradient(PARAMS | {"w": np.ones(7)})
        with pytest.raises(TypeError, match="same numbers on every call"):
            gradient(PARAMS, RNG)
        with pytest.raises(pjd.DifferentiationError, match="cannot be traced"):
            pjd.jit(gradient)(PARAMS)
        assert_same(gradient(PARAMS), expected(PARAMS), rtol=1e-12)
    with pytest.raises(pjd.DifferentiationError, match="would all draw the same numbers"):
        pjd.distributed.value_and_grad(make_loss(lambda: RNG.random()), SHARDS, client)(PARAMS)
    with pytest.raises(RuntimeError, match="closed"):
        gradient(PARAMS)


@posix_only
def test_a_worker_killed_in_the_middle_changes_nothing(own, client, tmp_path):
    before, victim = own(PARAMS), min(client.nthreads())

    def die_once():
        if get_worker().address == victim:
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    scattered = client.scatter([SHARDS[0]], [victim], hash=False)
    doomed = pjd.distributed.value_and_grad(make_loss(), scattered)
    loaded = [pjd.tree.map(dask.delayed(np.copy), shard) for shard in SHARDS[:2]]
    gradient = pjd.distributed.value_and_grad(make_loss(die_once), loaded + SHARDS[2:], client)
    for result in (gradient(PARAMS), own(PARAMS)):  # which finds the worker gone
        assert_same(result, before, rtol=1e-300)
    assert (tmp_path / "died").exists()
    with pytest.raises(RuntimeError, match=r"Shard 0 .* cannot remake it"):
        doomed(PARAMS)


def test_a_captured_loop(client):
    def loss(rate, shard):
        level = 0.0
        for x in shard:
            level = rate * level + x if x > 0 else level
        return level

    shards = list(np.sin(np.arange(4000.0)).reshape(2, -1))
    assert "nest(" in str(pjd.trace(loss, 0.5, shards[0]))
    value, slope = pjd.distributed.value_and_grad(loss, shards, client)(0.5)
    polynomials = [np.polynomial.Polynomial(x[x > 0][::-1]) for x in shards]
    assert value == pytest.approx(sum(p(0.5) for p in polynomials), 1e-12)
    assert slope == pytest.approx(sum(p.deriv()(0.5) for p in polynomials), 1e-12)


def test_stand_ins_go_to_the_workers(client):
    def slope(x):
        return x * 3.0

    def loss(x, shard):
        return slope(x) + np.sin(x) + statistics.NormalDist(1.0).variance * x

    with pjd.distributed.value_and_grad(loss, [np.zeros(1)], client) as gradient:
        assert gradient(0.0)[1] == 5
        with (
            pjd.replace(slope, lambda x: 10 * slope(x)),
            pjd.replace(np.sin, pjd.stop_gradient),
            pjd.replace(statistics.NormalDist.variance, lambda self: 100.0),
        ):
            assert gradient(0.0)[1] == 130
        assert gradient(0.0)[1] == 5
