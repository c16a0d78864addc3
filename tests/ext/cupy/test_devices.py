"""Transforms, layers and optimisers on cupy arrays, against the same calls on NumPy arrays."""

import copy
import functools
import math
import statistics
import struct
import sys
import types

import cupy
import cupyx
import cupyx.scipy.sparse
import cupyx.scipy.special
import numpy as np
import pytest
import scipy.integrate
import scipy.spatial
import scipy.special
from cupy._machine import machine
from helpers import assert_same, executables, finite_differences
from looping_models import MODELS, POINT, branching

import pyjdiff as pjd
from pyjdiff import nn

X = np.array([0.5, -1.0, 2.0])
WEIGHTS = np.array([1.0, 2.0, 3.0])


@pytest.fixture(autouse=True)
def fresh_machine():
    machine.reset()
    yield
    machine.reset()


def on_host(tree, device=1):
    """`tree`, all of whose arrays must be on `device`."""
    leaves = [leaf for leaf in pjd.tree.leaves(tree) if type(leaf) is not float]
    assert {(type(leaf), leaf.device.id) for leaf in leaves} == {(cupy.ndarray, device)}
    return pjd.to_device(tree, "cpu")


def assert_follows(f, *args):
    """On the device that is not the current one."""
    expected = pjd.tree.map(lambda y: y if type(y) is float else np.asarray(y), f(*args))
    assert_same(on_host(f(*pjd.to_device(args, 1))), expected)
    assert cupy.cuda.Device().id == 0


def wave(x):
    return np.sin(x) * WEIGHTS


def energy(x):
    return np.sum(wave(x))


TRANSFORMS = {
    "grad": pjd.value_and_grad(energy),
    "vjp": lambda x: pjd.vjp(energy, x)[1](1.0),
    "jvp": lambda x: pjd.jvp(wave, (x,), (x,)),
    "jacobian": pjd.jacobian(wave),
    "hessian": pjd.hessian(energy),
    "vmap": pjd.vmap(pjd.grad(np.sin)),
    "scan": lambda x: pjd.scan(lambda total, row: (total + row, total), 0.0, x),
    "while_loop": lambda x: pjd.while_loop(lambda v: v[2] < 9, lambda v: 2 * v, x),
    "cond": lambda x: pjd.cond(x[0], np.sin, np.cos, x),
    "program": lambda x: pjd.trace(wave, X)(x),
    "ravel": lambda x: (lambda flat, unravel: (flat, unravel(flat)))(
        *pjd.tree.ravel({"x": [x, x]})
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_follow_their_arguments(name):
    assert_follows(TRANSFORMS[name], X)
    assert machine.counts["launch"] or name in ("cond", "ravel")


def test_transforms_nest_under_jit():
    names = sorted(set(TRANSFORMS) - {"program"})
    assert_follows(pjd.jit(lambda x: [TRANSFORMS[name](x) for name in names]), X)


def test_shapes_and_checks_take_cupy_arrays():
    x = pjd.to_device(X, 0)
    assert pjd.eval_shape(wave, x).shape == (3,) and not machine.counts["download"]
    pjd.check_grads(energy, (x,))
    assert machine.counts["launch"]


def test_a_compiled_call_stays_on_the_device_and_in_the_stream():
    f, x = pjd.jit(pjd.value_and_grad(energy)), pjd.to_device(X, 1)
    f(x)
    with cupy.cuda.Device(1):
        stream = cupy.cuda.Stream()
    machine.reset()
    with stream:
        f(x)
    assert machine.counts == {"launch": 1} and machine.queues == {(1, stream)}


def test_jit_keeps_a_program_for_each_device():
    traces = []
    f = pjd.jit(lambda x, scale: traces.append(x.device) or (wave(x), 2 * scale))
    for device in 0, 1, 0, 1:
        assert_same(on_host(f(pjd.to_device(X, device), 1.5), device), (wave(X), 3.0))
    assert_same(f(X, 1.5), (wave(X), 3.0))
    assert traces == [cupy.cuda.Device(0), cupy.cuda.Device(1), "cpu"]


@pytest.mark.parametrize("transform", [pjd.jit, pjd.grad, pjd.vmap, lambda f: pjd.trace(f, X, X)])
@pytest.mark.parametrize("other", ["cpu", "cuda:0"])
def test_two_devices_are_named(transform, other):
    with pytest.raises(ValueError, match=rf"args\[0\] is on cuda:1, and args\[1\] is on {other}"):
        transform(np.dot)(pjd.to_device(X, 1), pjd.to_device(X, other))


def test_guards_and_errors_are_numpys():
    def f(x, places):
        return np.sum(x[places]) if x[0] > 0 else np.linalg.solve(np.diag(x), x)[0]

    compiled, places = pjd.jit(f), np.array([0, 2, 2])
    for x in X, -X, X:
        assert_follows(compiled, x, places)
    arguments = pjd.to_device((X, places), 1)
    machine.reset()
    compiled(*arguments)
    assert (machine.counts["sync"], machine.counts["upload"]) == (1, 0)
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
        compiled(*pjd.to_device((X, places + 1), 1))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        compiled(*pjd.to_device((X * [-1, 0, 1], places), 1))


@pytest.mark.parametrize("wrap", [lambda f: f, pjd.vmap])
def test_a_zero_pivot_is_caught_wherever_it_is(wrap):
    """CuPy's solutions have a finite last entry, and an infinite one."""
    f = pjd.jit(wrap(lambda a: np.linalg.solve(a, np.ones(2))))
    f(pjd.to_device(np.eye(2)[None], 0))
    for diagonal in [0.0, 1.0], [1.0, 0.0]:
        with pytest.raises((np.linalg.LinAlgError, pjd.DifferentiationError)):
            f(pjd.to_device(np.diag(diagonal)[None], 0))


def test_a_large_result_of_a_stopped_first_run_is_the_traces(monkeypatch):
    """The device sums in double precision, so it takes the other branch than the trace."""
    monkeypatch.setattr("pyjdiff._transforms.jit.MAX_KEPT_BYTES", 0)
    f = pjd.jit(lambda x: x * WEIGHTS if np.sum(x) == 0 else -x)
    x = np.array([1e8, 1, -1e8], np.float32)
    assert_same(on_host(f(pjd.to_device(x, 1))), x * WEIGHTS)


def test_no_product_is_sent_to_the_device():
    def uploads(size):
        a = pjd.to_device(np.eye(size), 0)
        machine.reset()
        pjd.grad(lambda a: np.sum((a @ a) ** 2))(a)
        return machine.counts["upload"]

    assert uploads(math.ceil(pjd._numpy.products._COSTLY_PRODUCT ** (1 / 3))) == uploads(2)


def test_an_undefined_gradient_is_explained(mode):
    f = mode(pjd.grad(lambda a: np.linalg.slogdet(a)[1]))
    f(pjd.to_device(np.eye(2), 0))
    with pytest.raises(pjd.DifferentiationError, match="slogdet has no gradient"):
        f(pjd.to_device(np.ones((2, 2)), 0))


def test_a_pullback_is_of_the_vectors_that_were_returned():
    """The stand-in's eigenvectors have other signs than NumPy's."""
    a = np.array([[2.0, 1.0], [1.0, 3.0]])
    assert_follows(pjd.value_and_grad(lambda a: np.linalg.eigh(a)[1][0, 0]), a)


def written_against(xp, special, data):
    def f(x):
        xp_of_x = cupy.get_array_module(x)
        assert xp_of_x is xp and isinstance(x, xp.ndarray)
        y = xp.zeros(4)
        y[1:] = xp.exp(x) @ xp.stack([data, data[::-1], xp.asarray(WEIGHTS)])
        y += xp.concatenate([x, xp.ones(1)]) * data.sum()
        xp.add.at(y, xp.asarray([0, 0]), x[:2])
        xp.asarray(y)[3] *= 2
        y = xp.where(y > 0, special.expit(y / 50), y) + xp.fft.fft(y).real + data[x.argmax()]
        return xp.linalg.norm(y) + data.dot(x)

    return f


def test_code_written_against_cupy(mode):
    f = written_against(cupy, cupyx.scipy.special, pjd.to_device(WEIGHTS, 0))
    gradient = mode(pjd.grad(f))(pjd.to_device(X, 1))
    expected = finite_differences(written_against(np, scipy.special, WEIGHTS), X)
    np.testing.assert_allclose(on_host(gradient), expected, rtol=1e-6)


def test_code_written_against_cupy_runs_where_nothing_is_traced():
    x, weights = pjd.to_device((X, WEIGHTS), 1)

    def f(x):
        return cupy.sin(x) * weights

    assert_same(on_host(pjd.cond(x[0], f, np.cos, x)), wave(X))
    assert_same(on_host(nn.Sequential([f])({}, x)), wave(X))
    pjd.check_grads(f, (x,), order=2)
    with pytest.raises(AssertionError, match="is wrong"):
        pjd.check_grads(lambda x: f(x) * pjd.stop_gradient(x), (x,))


class Model:
    def __init__(self, weights):
        self.weights, self.layer = weights, {"weight": weights[None], "bias": weights[:1]}

    def __call__(self, x):
        weights, total = self.weights, 0
        for weight, item in zip(weights, x):
            total += weight * item * float(weights[0]) / len(weights)
        scaled = weights.copy()
        scaled *= x
        steps = pjd.scan(lambda c, row: (c * row + weights[1], c), 1.0, x)[0]
        parts = np.array([weights, scaled]), np.exp(weights) @ x, x[weights > 1], -weights * x
        return total + steps + sum(map(np.sum, parts)) + nn.Dense(1)(self.layer, x)[0], weights


def test_captured_arrays_in_everyday_code(mode):
    run = lambda weights, x: mode(pjd.grad(Model(weights), has_aux=True))(x)
    assert_same(on_host(run(*pjd.to_device((WEIGHTS, X), 1))), run(WEIGHTS, X))
    assert_same(run(pjd.to_device(WEIGHTS, 1), X)[0], run(WEIGHTS, X)[0])


def test_debug_nans_names_the_statement():
    with (
        pjd.debug_nans(),
        pytest.raises(FloatingPointError, match="sqrt"),
        np.errstate(all="ignore"),
    ):
        pjd.jit(np.sqrt)(pjd.to_device(X, 1))


def test_uploads_and_downloads_copy():
    host = WEIGHTS.copy()

    def f(x):
        with x.device:
            uploaded = cupy.asarray(host)
        uploaded[0] = x[0]
        downloaded = x.get()
        downloaded[1] = 0
        return np.sum(uploaded * cupy.asnumpy(x) + downloaded)

    assert_same(on_host(pjd.grad(f)(pjd.to_device(X, 1))), np.array([2 * X[0] + 1, 2, 4]))
    assert_same(host, WEIGHTS)


def test_cupys_concatenators(mode):
    weights = pjd.to_device(WEIGHTS, 1)

    def f(x):
        y = cupy.r_[weights, 0.0]
        y[3] = x[0]
        return np.sum(cupy.c_[cupy.r_[1, x], y] ** 2) + cupy.r_[weights, x][0] * x[1]

    gradient, x = mode(pjd.grad(f)), pjd.to_device(X, 1)
    for first in 1.0, 5.0:
        with weights.device:
            weights[0] = first
        assert_same(on_host(gradient(x)), np.array([4 * X[0], 2 * X[1] + first, 2 * X[2]]))


@pytest.mark.parametrize("download", [cupy.asnumpy, lambda x, **options: x.get(**options)])
def test_a_download_into_an_array(download, mode):
    def f(x, make=lambda: np.zeros(3)):
        out = make()
        return np.sum(download(x, out=out) * out * download(x, stream=None, out=None))

    x = pjd.to_device(X, 1)
    assert_same(on_host(mode(pjd.grad(f))(x)), 3 * X**2)
    for error, make in [
        (TypeError, lambda: np.zeros(3, "f")),
        (TypeError, lambda: [0.0] * 3),
        (ValueError, lambda: np.zeros((2, 3))),
    ]:
        with pytest.raises(error, match="`out`"):
            mode(pjd.grad(functools.partial(f, make=make)))(x)


def test_a_captured_sparse_matrix(mode):
    dense = np.array([[1.0, 0, 2], [0, 3, 0], [0, 4, 0]])
    matrix, x = cupyx.scipy.sparse.csr_matrix(dense), pjd.to_device(X, 0)

    def f(a, x):
        return x @ (a @ x) + (x @ a)[0] + (2 * a).dot(x)[1] + a.dot(x)[0] + (a.T @ x)[2]

    def with_another(x):
        return (cupyx.scipy.sparse.csr_matrix(np.diag(x)) @ matrix @ x)[0]

    gradient = mode(pjd.grad(lambda x: f(matrix, x) + with_another(x)))
    for scale in 1, 2, 4:
        expected = scale * finite_differences(lambda x: f(dense, x) + x[0] * (dense @ x)[0], X)
        np.testing.assert_allclose(gradient(x).get(), expected, atol=1e-7)
        matrix.data *= 2

    def writing(x):
        matrix.data[:3] = x
        return (matrix @ x)[0]

    with pytest.raises(pjd.DifferentiationError, match="was read by code"):
        mode(pjd.grad(writing))(x)


def test_a_subclass_of_a_sparse_matrix_keeps_its_arithmetic():
    class Tripling(cupyx.scipy.sparse.csr_matrix):
        def __matmul__(self, other):
            return 3 * other

    matrix = Tripling(np.eye(3))
    assert_same(pjd.grad(lambda x: np.sum(matrix @ x))(pjd.to_device(X, 0)).get(), np.full(3, 3.0))


def test_writes_into_a_captured_array_reach_its_views_and_the_device():
    scratch = pjd.to_device(np.zeros(4), 1)
    tail = scratch[1:]

    def f(x):
        scratch[1:] = x
        return np.sum(tail**2)

    assert_same(on_host(pjd.grad(f)(pjd.to_device(X, 1))), 2 * X)
    assert_same(on_host(scratch), np.array([0, *X]))


@pytest.mark.parametrize("is_traced", [True, False])
def test_code_without_hooks_never_reads_a_captured_array_as_it_was(is_traced, mode):
    def after_a_write(read):
        holder = types.SimpleNamespace(array=pjd.to_device(np.zeros(4), 0))
        holder.tail = holder.array[1:]

        def f(x):
            holder.array[1:] = x if is_traced else X
            return np.sum(x * read(holder))

        return mode(pjd.grad(f))(pjd.to_device(X, 0)).get()

    class Lazy:
        def __init__(self, holder):
            self.holder = holder

        def __float__(self):
            return float(self.holder.tail[0])

    for read in lambda h: statistics.fmean([Lazy(h)]), lambda h: struct.pack("d", Lazy(h))[-1]:
        with pytest.raises(pjd.DifferentiationError, match="cannot see into"):
            after_a_write(read)
    assert_same(after_a_write(lambda holder: copy.deepcopy(holder).tail), (1 + is_traced) * X)


@pytest.mark.parametrize("module", ["cupyx.scipy.sparse", "statistics"])
def test_a_library_object_that_holds_a_written_array_is_refused(module):
    namespace = {"__name__": module}
    source = "class Matrix:\n def sum(self): return self.data.sum()"
    exec(compile(source, statistics.__file__, "exec"), namespace)
    matrix = namespace["Matrix"]()
    matrix.data, x = pjd.to_device((WEIGHTS, X), 0)
    assert_same(pjd.grad(lambda x: x[0] * matrix.sum())(x).get(), np.array([6.0, 0, 0]))

    def f(x):
        matrix.data[:] = x
        return x[0] * matrix.sum()

    with pytest.raises(pjd.DifferentiationError, match="was read by code"):
        pjd.grad(f)(x)


@pytest.mark.parametrize("array", ["self.parts[0]['data']", "TABLE['data']"])
def test_a_library_that_holds_a_written_array_elsewhere_is_refused(array):
    table = {"data": pjd.to_device(WEIGHTS, 0)}
    namespace = {"__name__": "cupyx.scipy.sparse", "TABLE": table}
    source = (
        f"class Matrix:\n def sum(self): return self.add()\n def add(self): return {array}.sum()"
    )
    exec(compile(source, f"{cupyx.__path__[0]}/matrix.py", "exec"), namespace)
    matrix = namespace["Matrix"]()
    matrix.parts = [table] * array.startswith("self")

    def f(x):
        table["data"][:] = x
        return x[0] * float(matrix.sum())

    with pytest.raises(pjd.DifferentiationError, match="was read by code"):
        pjd.grad(f)(pjd.to_device(X, 0))


def test_an_argument_shares_its_memory():
    buffer, x = pjd.to_device((np.ones(4), X), 0)

    def f(x, written, read):
        (buffer if written is None else written)[-3:] = x
        return np.sum(x * (buffer if read is None else read)[-3:])

    for pair in (buffer, buffer), (None, buffer), (buffer, None):
        assert_same(pjd.grad(f)(x, *pair).get(), 2 * X)
    assert_same(buffer.get(), np.ones(4))
    for pair in (buffer[1:], buffer), (None, buffer[1:]):
        with pytest.raises(pjd.DifferentiationError, match="also has as another array"):
            pjd.grad(f)(x, *pair)
    columns = pjd.to_device(np.ones((3, 2)), 0)
    assert_same(pjd.grad(f)(x, columns[:, 0], columns[:, 1]).get(), np.ones(3))


def test_a_write_that_hooks_miss_is_refused():
    weights = pjd.to_device(WEIGHTS, 0)

    class Doubler:
        def __float__(self):
            weights[...] = 2 * weights
            return 1.0

    def f(x):
        return np.sum(x * weights * statistics.fmean([Doubler()]) * weights)

    with pytest.raises(pjd.DifferentiationError, match="was written by code"):
        pjd.grad(f)(pjd.to_device(X, 0))


@pytest.mark.filterwarnings("ignore:jit.*traced anew")
def test_random_numbers_are_never_frozen():
    x = pjd.to_device(X, 0)
    from_cupy = pjd.jit(lambda x: x * cupy.random.standard_normal(3))
    assert len({from_cupy(x).get()[0] for _ in range(3)}) == 3
    from_numpy, (ours, theirs) = (
        pjd.jit(lambda x, rng: x * rng.random(3)),
        map(np.random.default_rng, (0, 0)),
    )
    for _ in range(2):
        assert_same(from_numpy(x, ours).get(), X * theirs.random(3))


def test_what_cannot_run_is_refused_by_name():
    x = pjd.to_device(X, 0)
    kernel = cupy.RawModule(code='extern "C" __global__ void k(double *x) {}').get_function("k")
    with pytest.raises(pjd.DifferentiationError, match="RawKernel has no counterpart"):
        pjd.grad(lambda x: kernel((1,), (1,), (x,)))(x)
    pjd.julia.eval("device_blind(x) = 2 .* x; PyJDiff.@diffrule device_blind(x) x 2 .* dy; nothing")
    blind = pjd.julia.function("device_blind")
    with pytest.raises(pjd.DifferentiationError, match=r"calls device_blind, .* GPU"):
        pjd.jit(pjd.grad(lambda x: np.sum(blind(x) ** 2)))(x)


def test_solvers_are_refused_by_name(mode):
    def f(x):
        return scipy.integrate.quad(lambda t: x[0] * t, 0, 1)[0]

    with pytest.raises(pjd.DifferentiationError, match=r"calls scipy.integrate.quad, .* GPU"):
        mode(pjd.grad(f))(pjd.to_device(X, 0))


def test_training_outside_jit_stays_on_the_device(tmp_path):
    rng, optimiser = np.random.default_rng(0), pjd.optim.SGD(0.1, momentum=0.9)
    net, x = nn.Sequential([nn.Dense(2), nn.relu]), rng.normal(size=(4, 3))
    gradient = pjd.jit(pjd.grad(lambda params, x: np.sum(net(params, x))))

    def train(x):
        params = net.init(np.random.default_rng(1), x)
        state = optimiser.init(params)
        for optimiser.lr in 0.1, 0.5, 0.1:
            machine.reset()
            params, state = optimiser.update(params, gradient(params, x), state)
            y = nn.softmax(net(params, x), axis=0)
        assert not machine.counts["download"]
        nn.save(tmp_path / "state", (params, state))
        return y, nn.load(tmp_path / "state", like=(params, state))

    assert_follows(train, x)


@pytest.mark.parametrize("wrap", [lambda f: f, pjd.checkpoint])
def test_layers_that_hold_the_users_code_see_its_state(wrap):
    scales = [1.0]
    net = nn.Sequential([wrap(functools.wraps(nn.relu)(lambda x: scales[0] * x))])
    for scales[0] in 2.0, 3.0:
        assert_same(on_host(net({}, pjd.to_device(X, 1))), scales[0] * X)


def test_a_long_label_warns_from_the_device():
    loss, logits = pjd.jit(lambda x, labels: nn.ctc_loss(x, labels, [2], [2])), np.zeros((2, 1, 3))
    assert_follows(loss, logits, np.array([[1, 2]]))
    with pytest.warns(RuntimeWarning, match="too long"):
        assert loss(*pjd.to_device((logits, np.array([[1, 1]])), 1)).get() == np.inf


def test_to_device():
    tree = {"a": X, "b": (np.float32(2), 3, "text", None)}
    moved = pjd.to_device(tree, cupy.cuda.Device(1))
    assert moved["b"][1:] == tree["b"][1:] and moved["b"][0].dtype == np.float32
    assert pjd.to_device(moved, "cuda:1")["a"] is moved["a"]
    assert_same(on_host(pjd.to_device(moved["a"], "cuda"), 0), X)
    for device, message in (2, "no cuda:2"), (-1, "no cuda:-1"), ("gpu", "not a device"):
        with pytest.raises(ValueError, match=message):
            pjd.to_device(tree, device)


def test_a_missing_driver_or_cupy_is_explained(monkeypatch):
    machine.has_driver = False
    with pytest.raises(RuntimeError, match="no CUDA driver"):
        pjd.to_device(X, "cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"pyjdiff\[gpu\]"):
        pjd.to_device(X, 0)
    assert_same(pjd.grad(energy)(X), np.cos(X) * WEIGHTS)


def test_running_out_of_memory_leaves_nothing_behind():
    f, x = pjd.jit(lambda x: (np.sin(x).cumsum(), x + 1)), pjd.to_device(np.ones(1000), 0)
    expected, before = pjd.to_device(f(x), "cpu"), machine.bytes_in_use
    machine.memory_limit = before + 20_000
    with pytest.raises(MemoryError, match="does not fit in the memory of cuda:0") as raised:
        f(x)
    assert machine.bytes_in_use <= before and __file__ in str(raised.value)
    machine.memory_limit = None
    assert_same(pjd.to_device(f(x), "cpu"), expected)


@pytest.mark.parametrize("model", MODELS)
def test_a_captured_loop(model, mode):
    f = mode(pjd.value_and_grad(model))
    for point in POINT, 1.03 * POINT:
        value, gradient = on_host(f(pjd.to_device(point, 1)))
        expected = finite_differences(model, point, 1e-6)
        np.testing.assert_allclose(value, model(point), rtol=1e-12)
        np.testing.assert_allclose(gradient, expected, atol=1e-7 * abs(expected).max())
    if mode is pjd.jit:
        (executable,) = executables(f)
        assert "nest_pullback(" in executable._host.text()


def test_a_batch_of_captured_loops_is_copied_as_a_whole():
    def copies(size):
        f, points = pjd.jit(pjd.vmap(branching)), np.outer(np.linspace(1, 1.1, size), POINT)
        f(given := pjd.to_device(points, 1))
        machine.reset()
        values, counts = f(given), dict(machine.counts)
        np.testing.assert_allclose(on_host(values), list(map(branching, points)), rtol=1e-12)
        return counts

    assert copies(3) == copies(12)


def test_an_error_in_a_captured_loop_is_pythons():
    def draining(rate):
        level = 10.0
        for _ in range(1000):
            level -= rate[0]
            root = math.sqrt(level)
        return root

    f = pjd.jit(pjd.grad(draining))
    np.testing.assert_allclose(on_host(f(pjd.to_device(np.array([0.001]), 1))), [-500 / 3])
    with pytest.raises(ValueError, match=r"math domain error|nonnegative"):
        f(pjd.to_device(np.array([0.5]), 1))


def test_a_special_function_runs_on_the_host():
    slope = pjd.jit(pjd.grad(lambda x: np.sum(WEIGHTS * scipy.special.jv(2, x))))
    assert_same(on_host(slope(pjd.to_device(X, 1))), WEIGHTS * scipy.special.jvp(2, X))


def test_a_step_without_a_rule_is_taken_again_for_other_values(mode):
    def springs(x):
        i, j = scipy.spatial.KDTree(x[:, None]).query_pairs(1.6, output_type="ndarray").T
        return np.sum((x[i] - x[j]) ** 2)

    gradient = mode(pjd.grad(springs))
    for x, expected in ([0.0, 1, 5], [-2.0, 2, 0]), ([0.0, 4, 5], [0.0, -2, 2]):
        assert_same(on_host(gradient(pjd.to_device(np.array(x), 1))), np.array(expected))


def test_a_step_without_a_rule_in_a_batch_is_refused():
    def count(row):
        return row[
            scipy.spatial.KDTree(WEIGHTS[:, None]).query_ball_point(row[:1], 1, return_length=True)
        ]

    f, rows = pjd.jit(pjd.vmap(count)), np.array([X, -X])
    assert_same(f(rows), np.array([count(row) for row in rows]))
    with pytest.raises(pjd.DifferentiationError, match=r"query_ball_point, .* GPU"):
        f(pjd.to_device(rows, 0))
