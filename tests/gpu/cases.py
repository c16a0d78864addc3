"""The functions whose saved programs test a GPU, each with its arguments.

Making the arguments needs no Julia. After a change here, run `python tests/gpu/regenerate.py`.
"""

import functools
from pathlib import Path

import looping_models
import numpy as np
from primitive_operands import SPECIAL, operands_for, traced
from primitive_table import TABLE, special
from pyjdiff._gpu.executor import SUPPORTED
from workloads import WORKLOADS

import pyjdiff as pjd
from pyjdiff._ir.declarations import having
from pyjdiff._ir.primitives import UFUNCS

FOLDER = Path(__file__).parent / "programs"
ROWS = [op for op in TABLE if op in SUPPORTED or op in having("expands")]
#: Their vectors are fixed only up to a sign.
SIGNED = ("eigh", "svd", "complement")
WORKLOAD_SCALE = 0.02


def total(tree):
    return sum(
        np.sum(np.sin(np.abs(y) if y.dtype.kind == "c" else y)) for y in pjd.tree.leaves(tree)
    )


def with_gradients(f, *args):
    floats = [i for i, x in enumerate(args) if x.dtype.kind in "fc"]
    return f(*args), pjd.grad(lambda *xs: total(f(*xs)), floats)(*args) if floats else ()


def by_eigenvalue(keys, *parts):
    """`eig` promises no order. The last axis of each part is put in that of the `keys`."""
    order = np.argsort(keys, axis=-1)
    spread = (order if x.ndim == order.ndim else order[..., None, :] for x in parts)
    return [np.take_along_axis(x, at, -1) for x, at in zip(parts, spread)]


def table(dtype, layout="dense"):
    """The value of every primitive, and its gradients."""

    def row(op, *operands):
        def f(*xs):
            results = pjd.tree.map(np.square if op in SIGNED else np.asarray, traced(op)(*xs))
            return by_eigenvalue(results[0], *results) if op == "eig" else results

        results = f(*operands)
        is_smooth = all(y.dtype.kind == "f" for y in pjd.tree.leaves(results))
        return with_gradients(f, *operands) if is_smooth else results

    operands = {op: operands_for(op, dtype, layout) for op in ROWS}
    return lambda given: {op: row(op, *given[op]) for op in ROWS}, (operands,)


def defined_ufuncs(sample):
    """The primitives that NumPy computes in the dtype of `sample`."""
    code = sample.dtype.char
    return {
        op: ufunc
        for op, ufunc in UFUNCS.items()
        if any(types.startswith(f"{code * ufunc.nin}->") for types in ufunc.types)
    }


def edges():
    """Zeros, infinities, NaN, subnormals and overflow, in every elementwise primitive."""
    integers = [0, 1, -1, 2, 7, -7, 2**63 - 1, -(2**63)]
    with np.errstate(all="ignore"):
        samples = {code: np.array(SPECIAL).astype(code) for code in "fd"}
    samples |= {code: np.array(integers).astype(code) for code in "blL?"}

    def of_dtype(x):
        results = {}
        for op, ufunc in defined_ufuncs(x).items():
            second = x & 7 if op == "power" and x.dtype.kind != "f" else x
            results[op] = ufunc(*[x[:, None], second][-ufunc.nin :])
        if x.dtype.kind == "f":
            normal = np.where(abs(x) < 1e-30, 0, x)  # SciPy overflows at the others
            functions = special.erf, special.erfc, special.gammaln, special.digamma
            results |= {f.__name__: f(normal) for f in functions}
            x = np.where(abs(x) < 100, x, 0)
        return results | {"casts": [x.astype(code) for code in "?hdF"]}

    return lambda given: {code: of_dtype(x) for code, x in given.items()}, (samples,)


def complex_numbers():
    rng = np.random.default_rng(0)
    z, a = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((7,), (2, 4, 3)))
    cuts = np.array([complex(x, y) for x in (-2, -0.5, 0.5, 2) for y in (0.0, -0.0, 3)])

    def factors(a):
        square, (u, s, vh) = a.conj().mT @ a, np.linalg.svd(a, full_matrices=False)
        w, v = np.linalg.eigh(square)
        wide = np.linalg.svd(a.mT, full_matrices=False).U
        values, general = np.linalg.eig(a[:, :3])
        # Squares do not depend on signs, but do on phases.
        vectors = [x**2 + 1 for x in (u, vh, wide, v, *by_eigenvalue(values.real, general))]
        solved = np.linalg.solve(np.linalg.cholesky(square), a[:, :3])
        return s, w, vectors, solved, np.linalg.det(a[:, :3]), np.fft.ifft(a)

    def f(z, cuts, a):
        places, ufuncs = np.array([0, 2, 0, 0]), defined_ufuncs(z)
        return (
            {op: ufunc(*[cuts, cuts[::-1]][: ufunc.nin]) for op, ufunc in ufuncs.items()},
            with_gradients(lambda z: (np.tanh(z[places] ** 2), np.sort(z).cumsum(), z.max()), z),
            np.exp(z.astype("F")).sum(),
            with_gradients(factors, a),
        )

    return f, (z, cuts, a)


def shapes():
    """Sizes at which reductions span blocks and products go to cuBLAS, in each layout."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3, 70, 67))
    long, images, kernels = (rng.normal(size=s) for s in [(4099, 5), (3, 4, 9, 8), (6, 2, 3, 2)])
    layer = pjd.nn.Conv2d(
        6, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2), groups=2, bias=False
    )

    def products(a, b):
        flipped, z = a[0, ::-1] @ b[0].T, a[0] + 1j * b[0]
        stacks = a @ b.mT, a.mT @ b, a[:, 1:, 2:] @ b[0, :65], a[::-1].mT @ b
        return [y / 70 for y in (flipped, z @ z.T, a[0] @ b[1, 0], *stacks)]

    def unselected(a, b):
        """The NaN of a row that `where` drops must not reach the gradient of `b`."""
        spoilt = np.where(np.arange(70)[:, None] == 3, np.nan, a[0])
        return np.sum(np.where(np.isnan(spoilt[:, :1]), 0, spoilt @ b[0].T))

    def f(a, b, long, images, kernels):
        counts, places = (3 * a[0]).astype(np.int32), (long[:, 0] > 0) * 2
        return (
            with_gradients(products, a, b),
            pjd.grad(unselected, 1)(a, b),
            [x.T @ x for x in (counts, a[0, :, :66].astype("f"))],
            [[x.sum(axis), x.max(axis)] for x in (long, long.T.copy()) for axis in (0, 1, None)],
            [a.min((0, 2)), a.astype("f").sum(1), (a > 3).any(0), counts.max(1), counts.cumsum(0)],
            with_gradients(lambda x: x[places], long),
            with_gradients(lambda x, k: layer({"weight": k}, x), images, kernels),
        )

    return f, (a, b, long, images, kernels)


def control():
    def f(x, rows):
        def step(carry, row):
            state, kept = carry
            state = pjd.cond(row[0] > 0, np.sin, lambda s: s * row, state + kept)
            return (state, kept), (state.sum(), row)

        (state, kept), stacked = pjd.scan(step, (x, 2 * x), rows, reverse=True)
        kept[0] = 1.0  # which the loop passed through
        grown = pjd.while_loop(lambda v: np.sum(v**2) < 50, lambda v: 1.5 * v + x, state)
        return state, kept, stacked, grown, pjd.scan(lambda c, r: (c * r, c), x, rows[:0])

    rng = np.random.default_rng(0)
    return functools.partial(with_gradients, f), (rng.normal(size=3), rng.normal(size=(5, 3)))


def loops():
    """Python's own, which the host runs, between statements that the device does."""

    def f(points):
        batch = pjd.vmap(looping_models.branching)(np.abs(points))
        return np.sum(np.sqrt(batch)) + looping_models.solving(2 * points[0])

    return pjd.value_and_grad(f), (np.outer([1.0, 1.1, 0.9], looping_models.POINT),)


def layers():
    """A convolution, both directions of a padded LSTM, a GRU and CTC, with a step of Adam."""
    nn, rng, optimiser = pjd.nn, np.random.default_rng(0), pjd.optim.Adam(eps=1.0)
    parts = [nn.Conv1d(3, 2), nn.LSTM(7, bidirectional=True), nn.GRU(7), nn.Dense(4)]
    shapes = [(2, 2, 7), (6, 2, 3), (6, 2, 14), (6, 2, 7)]
    params = [layer.init(rng, np.zeros(shape)) for layer, shape in zip(parts, shapes)]

    def loss(params, x, labels, lengths):
        y = parts[1](params[1], parts[0](params[0], x).transpose(2, 0, 1), lengths=lengths)[0]
        logits = parts[3](params[3], parts[2](params[2], y)[0])
        return np.sum(nn.ctc_loss(logits, labels, lengths, lengths // 3))

    def step(params, *batch):
        value, gradients = pjd.value_and_grad(loss)(params, *batch)
        return value, gradients, optimiser.update(params, gradients, optimiser.init(params))

    return step, (params, rng.normal(size=shapes[0]), np.array([[1, 1], [3, 2]]), np.array([6, 4]))


def failures():
    """Other arguments make it fail each of its checks."""

    def f(x, places, a):
        if x[0] < 0:
            return None
        return x[places], np.linalg.solve(a, x[:2]), np.linalg.cholesky(a[::-1, ::-1])

    return f, (np.arange(3.0), np.array([2, -3]), np.eye(2))


def steps():
    """Steps that differ in their constants, of every width, and in their sizes."""

    def f(x):
        ys = []
        for i in range(1, 9):
            head, whole = x[: 5 * i], (9 * x).astype("b") * np.int8(-i)
            turned = (head.astype("F") * np.complex64(0.1j * i)).real + (head * (i + 0.5j)).imag
            x = x + np.sum(turned * np.arange(i, 6 * i)) / 1000 + (whole > i)
            ys.append(np.where(x > 0, np.float32(0.3 * i), x.astype("f")))
        return ys

    return f, (np.linspace(-1, 1, 40),)


def repeats():
    """Writes through indices that repeat, in runs of all lengths. These sums are exact."""
    rng = np.random.default_rng(0)
    lengths = [1, 30, 1, 32, 33, 31, 896, 1024, 2, 1100, 1, 1]
    places = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    values = rng.integers(-9, 10, (len(places), 2)).astype(float)

    def f(places, values):
        results = []
        for at, rows in (places, values), (0 * places, values[:, 0]), (places[:33], values[:33]):
            for terms in rows, rows.astype("F") * 1j, rows.astype("i"):
                np.add.at(total := np.ones_like(terms[:13]), at, terms)
                results.append(total)
            (last := np.zeros_like(rows[:13]))[at] = rows
            results.append(last)
        return results

    return f, (places, values)


def determinants():
    """Of regular matrices, and of ranks that are short by one and by two."""
    a = np.random.default_rng(0).normal(size=(2, 2, 4, 4))
    a[0, 1, 2] = a[1, 0, :2] = 0

    def f(a):
        real, turned = (
            (lambda a: np.linalg.det(a) + 1),
            (lambda a: np.linalg.det((0.6 + 0.7j) * a).real + 1),
        )
        return with_gradients(real, a), with_gradients(turned, a)

    return f, (a,)


def workload(make):
    objective, args = make(np, WORKLOAD_SCALE)
    return pjd.value_and_grad(objective), args


CASES = {
    "table-float64": functools.partial(table, np.float64),
    "table-float32": functools.partial(table, np.float32),
    "table-empty": functools.partial(table, np.float64, "empty"),
    **{case.__name__: case for case in (edges, complex_numbers, shapes, control, layers, failures)},
    **{case.__name__: case for case in (loops, steps, repeats, determinants)},
    **{make.__name__: functools.partial(workload, make) for make in WORKLOADS},
}


def saved(name):
    return pjd.load(FOLDER / f"{name}.pjd")
