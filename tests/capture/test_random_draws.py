"""Random numbers: NumPy's own stream, under every transform, and never frozen."""

import copy
import cProfile
import dataclasses
import itertools
import os
import random
import secrets
import sys
import uuid

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from helpers import assert_same, finite_differences
from numpy.random import default_rng

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("error:.*traced anew")

X = np.array([0.5, 1.5, 2.0])
POINTS = [X, X + 1, -X, 2 * X, -3 * X, X]


def compare_with_numpy(f, make=default_rng, points=POINTS):
    """`jit(f)` gives what `f` does and leaves the same stream. Returns the number of traces."""
    traces = []
    compiled = pjd.jit(lambda x, rng: (traces.append(None), f(x, rng))[1])
    for seed in (0, 1):
        ours, numpys = make(seed), make(seed)
        for x in points:
            assert_same(compiled(x, ours), f(x, numpys))
        assert ours.normal() == numpys.normal()
    return len(traces)


def shuffled(x, rng):
    y = np.outer(x, x + 1)
    rng.shuffle(y[1:], axis=1)
    return y


def overwritten(x, rng):
    noise = rng.random(3)
    noise[1:] += x[1:]
    return noise


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: x * (rng.random(x.shape, dtype=np.float32) < 0.8) / 0.8,
        lambda x, rng: (rng.normal(), rng.integers(9), rng.binomial(5, [0.2, 0.7]), rng.random(())),
        lambda x, rng: x[rng.integers(3, size=5)].sum() + X[rng.permutation(3)],
        lambda x, rng: rng.choice(X, 2, replace=False, p=X / 4) + rng.permuted(X)[1:],
        lambda x, rng: (rng.choice(x), rng.choice(np.outer(x, X), 2, axis=1), rng.permutation(x)),
        lambda x, rng: rng.normal(x, abs(x[0]), (2, 3)) + rng.uniform(high=x[0] ** 2),
        lambda x, rng: default_rng(rng).multivariate_normal(X, np.eye(3)) * x,
        lambda x, rng: pjd.grad(lambda y, r: np.sum(y**2 * r.normal(size=3)))(x, rng),
        lambda x, rng: pjd.hessian(lambda y: np.sum(rng.normal(y) ** 3))(x),
        lambda x, rng: pjd.vmap(np.multiply)(x, rng.random(3)) + rng.random(),
        lambda x, rng: pjd.jit(lambda r: r.random())(rng),
        lambda x, rng: x,
        lambda x, rng: pjd.tree.map(rng.normal, [x, 2 * x]),
        lambda x, rng: pjd.grad(pjd.checkpoint(lambda y: np.sum(rng.normal(y) ** 2)))(x),
        shuffled,
        overwritten,
    ],
)
def test_generator_argument_is_traced_once(f):
    assert compare_with_numpy(f) == 1


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox])
def test_other_bit_generators(bits):
    def f(x, rng):
        return rng.laplace(x) if x[0] > 0 else rng.random(dtype=np.float32)

    assert compare_with_numpy(f, lambda seed: np.random.Generator(bits(seed))) == 2


def test_paths_that_fail_take_nothing_from_the_stream():
    def f(x, rng):
        first = rng.normal(size=3) if x[0] > 0 else rng.integers(5)
        return first * rng.random(2)[0] if rng.random() < 0.5 else first + x

    assert compare_with_numpy(f, points=POINTS * 4) == 4


def test_error_leaves_the_stream_as_numpy_does():
    def f(x, rng):
        return rng.random() + rng.normal(0, x) + rng.random()

    compiled, ours, numpys = pjd.jit(f), default_rng(0), default_rng(0)
    assert compiled(1.0, ours) == f(1.0, numpys)
    for function, rng in ((compiled, ours), (f, numpys)):
        with pytest.raises(ValueError, match="scale < 0"):
            function(-1.0, rng)
    assert compiled(2.0, ours) == pytest.approx(f(2.0, numpys))


def test_generator_in_a_tree_that_is_returned():
    @dataclasses.dataclass
    class State:
        weights: np.ndarray
        rng: np.random.Generator

    step = pjd.jit(lambda s: dataclasses.replace(s, weights=s.weights + s.rng.random(3)))
    for seed in (0, 1):
        rng = default_rng(seed)
        state = step(step(State(X, rng)))
        assert state.rng is rng
        assert_same(state.weights, X + default_rng(seed).random((2, 3)).sum(0))


def test_aliases():
    def run(transform):
        shared, other, third = default_rng(0), default_rng(1), default_rng(2)
        f = transform(lambda a, b: (a.random(), shared.random(), b["r"].random(), a.random()))
        pairs = [(shared, shared)] * 3 + [(other, third), (other, other), (third, shared)]
        return [f(a, {"r": b}) for a, b in pairs], shared.random()

    assert run(pjd.jit) == run(lambda f: f)


@pytest.mark.parametrize("make", [default_rng, np.random.RandomState, lambda seed: np.random])
def test_captured_generator_is_traced_once(make):
    def run(transform):
        np.random.seed(3)
        rng, traces = make(3), []
        f = transform(lambda x: (traces.append(None), x * rng.normal() + rng.uniform(size=3))[1])
        return [f(x) for x in POINTS], rng.normal(), len(traces)

    *results, traces = run(pjd.jit)
    assert_same(results, list(run(lambda f: f)[:2]))
    assert traces == 1


def test_what_is_made_at_the_first_call_is_made_once():
    state = {}

    def f(x):
        if not state:
            state.update(weights=np.random.normal(size=3), rng=default_rng(0))
        return x * state["weights"], state["rng"].random()

    compiled = pjd.jit(f)
    products, draws = zip(*[compiled(X) for _ in range(4)])
    assert_same(products, (X * state["weights"],) * 4)
    assert list(draws) == default_rng(0).random(4).tolist()


def test_subclass_that_overrides_a_draw():
    class Doubled(np.random.Generator):
        def random(self):
            return 2 * super().random()

    compare_with_numpy(lambda x, rng: x * rng.random(), lambda s: Doubled(np.random.PCG64(s)))


def filled(x, rng):
    plain, traced = np.empty(3), x * 1
    rng.random(out=plain)
    rng.standard_normal(None, np.float64, traced)
    return plain + traced


def shuffled_in_place(x, rng):
    order, items = np.arange(3), list(x)
    rng.shuffle(order)
    rng.shuffle(items)
    return x[order] * items


def rewound(x, rng):
    state = rng.bit_generator.state
    noise = rng.random(3)
    rng.bit_generator.state = state
    return x * noise * rng.random(4)[3]


class Noisy:
    def __init__(self, rng):
        self.rng = rng

    def __enter__(self):
        return self.rng.random()

    def __exit__(self, *error):
        pass


def entered(x, rng):
    with Noisy(rng) as noise:
        return x * noise * rng.random()


@pytest.mark.parametrize(
    "f",
    [
        filled,
        shuffled_in_place,
        rewound,
        lambda x, rng: x * rng.spawn(1)[0].random(),
        lambda x, rng: x * copy.deepcopy(rng).random() + rng.random(),
        lambda x, rng: x * scipy.stats.norm.rvs(random_state=rng),
        lambda x, rng: x * scipy.stats.qmc.Halton(1, seed=rng).random(1)[0, 0],
        lambda x, rng: x * len(rng.choice(["a", "bb", "ccc"])),
        lambda x, rng: x * rng.choice([1, 2.5, 2**70]) ** 0 * rng.random(),
        lambda x, rng: x * rng.bytes(1)[0],
        lambda x, rng: x * np.random.Generator.random(rng),
        lambda x, rng: x * np.fromiter(iter(rng.random, None), float, 3),
        lambda x, rng: x * default_rng(7).random(),
        lambda x, rng: (np.random.seed(7), x * np.random.rand())[1],
    ],
)
def test_draws_that_cannot_be_redone_are_traced_again(f):
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        compare_with_numpy(f, points=POINTS[:3])


def test_draws_in_a_context_manager():
    compare_with_numpy(entered)


BATCHES = (rng.normal() for rng in itertools.repeat(default_rng(0)))
CAPTURED = default_rng(0)
FROZEN = scipy.stats.norm()
FROZEN.random_state = default_rng(0)
SERIES = pd.Series(np.arange(1e5))
OPTIONS = {"maxiter": 1, "popsize": 2, "polish": False}


@np.vectorize
def jittered(value):
    return value + CAPTURED.normal()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.SystemRandom().random(),
        lambda: next(BATCHES),
        lambda: default_rng().random(),
        lambda: np.random.SeedSequence().entropy % 2**40,
        lambda: int.from_bytes(os.urandom(5)),
        lambda: secrets.randbelow(2**40),
        lambda: uuid.uuid4().int % 2**40,
        lambda: scipy.stats.norm.rvs(),
        lambda: FROZEN.rvs(),
        lambda: next(iter(CAPTURED.random, None)),
        lambda: np.vectorize(CAPTURED.normal)(X)[0],
        lambda: np.apply_along_axis(CAPTURED.normal, 0, X)[0],
        lambda: scipy.stats.qmc.Sobol(1).random(1)[0, 0],
        lambda: scipy.stats.qmc.discrepancy(scipy.stats.qmc.Halton(1).integers(2**30) / 2**30),
        lambda: scipy.optimize.differential_evolution(np.sum, [(0, 1)], **OPTIONS).fun,
        lambda: SERIES.sample(3).sum(),
        lambda: pd.Series([1]).apply(FROZEN.rvs)[0][0],
    ],
)
def test_private_generators_are_not_frozen(draw):
    f = pjd.jit(pjd.grad(lambda x: x * draw()))
    with pytest.warns(RuntimeWarning, match="on every call"):
        assert len({f(1.0) for _ in range(3)}) == 3
    with pytest.raises(pjd.DifferentiationError, match=r"draws random numbers|an iterator"):
        pjd.vmap(lambda x: x * draw())(X)


def test_draws_in_a_vectorized_function_are_redone():
    def f(x, rng):
        return x * np.vectorize(lambda value: value + rng.normal())(X)

    compare_with_numpy(f)
    compiled = pjd.jit(pjd.grad(lambda x: x * jittered(X)[0]))
    assert len({compiled(1.0) for _ in range(3)}) == 3
    with pytest.raises(pjd.DifferentiationError, match="draws random numbers"):
        pjd.vmap(lambda x: x * jittered(X)[0])(X)


def test_libraries_that_draw_nothing_are_traced_once():
    def f(x, rng):
        spread = scipy.stats.gamma(2.0).ppf(0.3) * SERIES[:9].rolling(2).mean().max()
        return scipy.stats.norm.logpdf(x, 0, spread) * rng.random()

    assert compare_with_numpy(f, points=POINTS[:2]) == 1


def test_one_draw_cannot_serve_a_batch_or_a_fixed_program(mode):
    with pytest.raises(pjd.DifferentiationError, match="draws random numbers"):
        mode(lambda x, rng: pjd.vmap(lambda v: rng.normal(v))(x))(X, default_rng(0))
    with pytest.raises(pjd.DifferentiationError, match="draws random numbers"):
        pjd.trace(lambda x, rng: x * rng.random(), X, default_rng(0))


@pytest.mark.parametrize("make", [default_rng, np.random.RandomState])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x, rng: rng.normal(x, x[0], (2, 3)),
        lambda x, rng: rng.normal(scale=float(x[1])),
        lambda x, rng: rng.uniform(-x, [x[0], 1, 2]),
        lambda x, rng: rng.lognormal(x[:, None], sigma=x),
        lambda x, rng: rng.exponential(x),
        lambda x, rng: rng.laplace(x[0], x[1], size=20),
        lambda x, rng: rng.logistic(x, 2),
        lambda x, rng: rng.gumbel(1, x),
        lambda x, rng: rng.rayleigh(x),
        lambda x, rng: rng.gamma([0.5, 1, 3], x),
        lambda x, rng: rng.choice(x, 7),
        lambda x, rng: rng.permutation(x) * X,
    ],
)
def test_reparameterisation(draw, make):
    def f(x, rng):
        drawn = draw(x, rng)
        return np.sum(np.sin(drawn)), (drawn, rng.normal())

    gradient = pjd.grad(f, has_aux=True)
    slope, draws = gradient(X, make(0))
    np.testing.assert_equal(draws, f(X, make(0))[1])
    assert_same(slope, finite_differences(lambda x: f(x, make(0))[0], X, 1e-7), rtol=1e-5)
    compare_with_numpy(gradient, make, [X, X / 2, X / 3])


def test_draws_cannot_serve_a_loop(mode):
    def f(x, rng):
        return pjd.scan(lambda total, v: (total + v * rng.normal(), v), 0.0, x)[0]

    with pytest.raises(pjd.DifferentiationError, match="draws random numbers"):
        mode(f)(X, default_rng(0))


def test_reparameterisation_of_the_global_generator():
    np.random.seed(0)
    slope = pjd.grad(lambda sigma: np.random.normal(1, sigma))(2.0)
    assert slope == np.random.RandomState(0).normal()


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, rng: rng.gamma(x[0]),
        lambda x, rng: rng.beta(1, x[0]),
        lambda x, rng: rng.choice(X, p=x / 4),
        lambda x, rng: rng.multivariate_normal(x, np.eye(3))[0],
    ],
)
def test_other_differentiated_parameters_are_refused(draw, mode):
    with pytest.raises(pjd.DifferentiationError, match="no derivative for this parameter") as error:
        mode(pjd.grad(draw))(X, default_rng(0))
    assert f"{__file__}:{draw.__code__.co_firstlineno}\n" in str(error.value)


def test_parameters_that_are_data():
    compare_with_numpy(lambda x, rng: rng.poisson(abs(x)) + rng.random(int(abs(x[0]))).sum())


def test_a_librarys_own_generator_under_a_profiler():
    f = pjd.jit(lambda x: x * scipy.stats.qmc.Halton(1).integers(2**40)[0, 0])
    with cProfile.Profile():
        assert f(1.0) != f(1.0)
    assert sys.gettrace() is None
