"""`sparse=True`. Entries are compared with dense Jacobians, and patterns with their mathematics."""

import functools

import numpy as np
import pytest
from scipy import integrate, optimize, sparse

import pyjdiff as pjd
from pyjdiff._ext.scipy.sparsity import graph, nests, programs
from pyjdiff._ext.scipy.sparsity.colouring import colour
from pyjdiff._ext.scipy.sparsity.patterns import pattern_of
from pyjdiff._transforms.pullbacks import Differentiation

N = 12
BAND = sparse.diags_array([1.0, -2.0, 1.5], offsets=[-1, 0, 1], shape=(N, N))
DENSE_BAND, GRID = BAND.toarray(), np.linspace(0, 1, N)
PLACES = np.array([3, 3, 0, 7, -1])


def point(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape or N)


def assert_matches(matrix, dense):
    assert type(matrix) is sparse.csr_array
    matrix.check_format()
    np.testing.assert_allclose(matrix.toarray(), dense.reshape(matrix.shape), 1e-10, 1e-12)


def stencil(u):
    out = u.copy()
    middle = u[1:-1, 1:-1]
    out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - middle**3
    return out


def looped_stencil(u):
    out = u.copy()
    for i in range(1, len(u) - 1):
        for j in range(1, len(u) - 1):
            out[i, j] = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - u[i, j] ** 3
    return out


def scattered(x):
    y = np.zeros(N)
    np.add.at(y, PLACES, x[:5] ** 2)
    y[PLACES[2:]] = x[5:8]
    return y


@pjd.custom_vjp
def straight_through(x):
    return np.round(x)


straight_through.defvjp(lambda x: (np.round(x), None), lambda _, dy: (dy + np.roll(dy, 1),))


def doubled_until(x):
    return pjd.while_loop(lambda y: np.sum(y**2) < 1e4, lambda y: 2 * y + np.sin(y), x)


def shifted_until(x):
    return pjd.while_loop(lambda y: y[0] ** 2 < 50, lambda y: 2 * np.roll(y, 1), x)


def counted(x):
    step = lambda s: (s[0] + 1, s[1] * np.roll(s[1], 1))
    return pjd.while_loop(lambda s: s[0] < 2, step, (0, x))[1]


#: Each with the number of entries that it may have at some point.
CASES = {
    "where": (lambda x: np.where(x > 0, x**2, np.roll(x, 1)), 2 * N),
    "constant where": (lambda x: np.where(np.arange(N) < 4, x**2, np.roll(x, 1)), N),
    "maximum": (lambda x: np.maximum(x[1:], x[:-1]), 2 * (N - 1)),
    "max of rows": (lambda x: x.reshape(3, 4).max(1), N),
    "cond": (lambda x: pjd.cond(x[0] > 0, np.sin, lambda y: y[::-1], x), 2 * N),
    "gather": (lambda x: x[PLACES] ** 2, 5),
    "scatter": (scattered, 5),
    "sorted rows": (lambda x: np.sort(x.reshape(3, 4)), 4 * N),
    "upwind": (lambda x: x[np.where(x > 0, np.arange(N) - 1, np.arange(N))] ** 2, 2 * N),
    "shifted index": (lambda x: x[np.arange(N - 1) + (x[1:] > 0)] ** 2, 2 * (N - 1)),
    "traced index": (lambda x: np.append(x**2, x[np.argmax(x)]), 2 * N),
    "sparse product": (lambda x: BAND @ np.sin(x), 3 * N - 2),
    "banded product": (lambda x: np.sin(x) @ (2 * DENSE_BAND), 3 * N - 2),
    "convolution": (lambda x: np.convolve(x**2, [1.0, 2, 3], "valid"), 3 * (N - 2)),
    # Two neighbours and, since under jit the points may move, either end of the grid.
    "interpolation": (lambda x: np.interp(GRID[2:7] + 0.01, GRID, x), 4 * 5),
    "cumsum": (np.cumsum, N * (N + 1) // 2),
    "fft of rows": (lambda x: np.fft.fft(x.reshape(3, 4)).real, 4 * N),
    "solves": (lambda x: np.linalg.solve(x.reshape(3, 2, 2), np.ones((3, 2, 1))), 2 * N),
    "arrow": (lambda x: np.append(x[1:] * x[0], np.sum(x**2)), 3 * N - 2),
    "scan": (lambda x: pjd.scan(lambda c, v: (v, c * v), 1.0, x)[1], 2 * N - 1),
    "scan by index": (
        lambda x: pjd.scan(lambda c, i: (c, x[i] * x[i - 1]), 0.0, np.arange(N))[1],
        2 * N,
    ),
    "while": (doubled_until, N),
    "while that spreads": (shifted_until, N * N),
    "counted while": (counted, 3 * N),
    "custom rule": (straight_through, 2 * N),
    "stop_gradient": (lambda x: x * pjd.stop_gradient(np.sum(x)), N),
    "gradient": (pjd.grad(lambda x: np.sum(np.diff(x) ** 4)), 3 * N - 2),
    "vmap": (lambda x: pjd.vmap(np.prod)(x.reshape(4, 3)), N),
    "constant": (lambda x: np.ones(3), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_one_pattern_holds_at_every_point(name):
    f, count = CASES[name]
    eager, dense = pjd.jacobian(f, sparse=True), pjd.jit(pjd.jacobian(f))
    compiled = pjd.jit(eager)
    for x in (point(0), -point(0), point(1)):
        assert_matches(compiled(x), dense(x))
    assert_matches(eager(x), dense(x))
    assert compiled(x).nnz == count
    assert eager(x).nnz == (2 * 5 if name == "interpolation" else count)
    assert compiled._compiled.traces == 1


def test_a_stencil_has_five_entries_a_row_and_takes_few_products():
    u, n = point(0, 40, 40), 40
    line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(n, n))
    inside = np.pad(np.ones((n - 2, n - 2)), 1).ravel()
    inner = sparse.kronsum(line, line) - sparse.diags_array(3 * u.ravel() ** 2)
    expected = sparse.diags_array(inside) @ inner + sparse.diags_array(1 - inside)
    for f in (stencil, looped_stencil):
        for wrapped in (pjd.jit, lambda f: f):
            matrix = wrapped(pjd.jacobian(f, sparse=True))(u)
            assert abs(matrix - expected).max() < 1e-12
            assert matrix.nnz == 5 * (n - 2) ** 2 + 4 * (n - 1)
    assert "nest(" in str(pjd.trace(looped_stencil, u))
    assert colour(matrix, True).products <= 7


LONG = 600


def branching(x):
    out = np.zeros(LONG)
    for i in range(1, LONG - 1):
        flux = x[i - 1] * x[i] if x[i] > 0 else np.sin(x[i + 1])
        out[i] = flux * x[i - 1 if x[i] > 1 else i + 1]
    return out


def iterating(x):
    out = np.zeros(LONG)
    for i in range(1, LONG):
        y, z = x[i] ** 2 + 0.1, 1.0
        while y < 3:
            y, z = 2 * y + z, x[i - 1] ** 2
        out[i] = y
    return out


def breaking(x):
    out = np.zeros(LONG)
    for i in range(LONG - 3):
        last = 0.0
        for j in range(3):
            last = x[i + j] ** 2
            if last > 0.5:
                break
        out[i] = last
    return out


def binning(x):
    out, bins = np.zeros(LONG), np.zeros(3)
    for i in range(LONG):
        bins[int(abs(x[i]) * 2) % 3] += x[i] ** 2
        out[i] = x[i] * (x[:3][int(abs(x[i]) * 2) % 3])
    return np.append(out, bins)


def chain_energy(x):
    total = 0.0
    for i in range(LONG - 1):
        total += (x[i + 1] - x[i]) ** 4 + x[i] / (2 + x[i + 1] ** 2)
    return total


@pytest.mark.parametrize(
    ("f", "per_row"),
    [(branching, 3), (iterating, 2), (breaking, 3), (binning, 7), (pjd.grad(chain_energy), 3)],
)
def test_compiled_loops(f, per_row):
    compiled, dense = pjd.jit(pjd.jacobian(f, sparse=True)), pjd.jit(pjd.jacobian(f))
    for seed in range(4):
        assert_matches(matrix := compiled(x := point(seed, LONG)), dense(x))
    assert matrix.nnz <= per_row * LONG
    traces = compiled._compiled.traces
    assert_matches(compiled(x := point(4, LONG)), dense(x))
    assert compiled._compiled.traces == traces


def test_a_loop_that_is_too_long_to_follow_is_dense(monkeypatch):
    monkeypatch.setattr(nests, "_BUDGET", 100)
    f, x = (lambda x: 2 * branching(x)), point(0, LONG)
    assert_matches(matrix := pjd.jacobian(f, sparse=True)(x), pjd.jacobian(f)(x))
    assert matrix.nnz > 100 * LONG


def test_a_long_scan_is_followed_once():
    x = point(0, 5000)
    f = lambda x: pjd.scan(lambda c, v: (v, c * v), 1.0, x)[1]
    expected = sparse.diags_array([x[1:], np.append(1, x[:-1])], offsets=[-1, 0])
    assert abs((matrix := pjd.jacobian(f, sparse=True)(x)) - expected).max() == 0
    assert matrix.nnz == 2 * len(x) - 1


@pytest.mark.parametrize(("limit", "count"), [(10**8, 6 * N - 1), (0, N * N)])
def test_a_scan_whose_steps_are_copied_or_made_a_cycle(monkeypatch, limit, count):
    monkeypatch.setattr(programs, "_UNROLLED", 0)
    monkeypatch.setattr(programs, "LIMIT", limit)

    def f(x):
        step = lambda c, v: ((c[1], v * x[-1]), c[0] * c[1] + limit * v)
        return pjd.scan(step, (x[0], x[1]), x[::-1])[1]

    x = point(0)
    assert_matches(matrix := pjd.jacobian(f, sparse=True)(x), pjd.jacobian(f)(x))
    assert matrix.nnz <= count


@pytest.mark.parametrize("name", ["scan", "while", "counted while", "cond", "upwind", "solves"])
def test_hessians_through_control_flow(name):
    f = lambda x: np.sum(np.sin(CASES[name][0](x)))
    compiled, dense = pjd.jit(pjd.hessian(f, sparse=True)), pjd.jit(pjd.hessian(f))
    for x in (point(0), -point(0)):
        assert_matches(compiled(x), dense(x))
    assert compiled(x).nnz <= 5 * N


def test_convolutions_of_images():
    layer, x = pjd.nn.Conv2d(3, 3, stride=2, padding=1), point(0, 2, 2, 6, 6)
    images = functools.partial(layer, layer.init(np.random.default_rng(0), x))
    for f in (images, pjd.grad(lambda x: np.sum(images(x) ** 3))):
        assert_matches(matrix := pjd.jacobian(f, sparse=True)(x), dense := pjd.jacobian(f)(x))
        assert matrix.nnz == np.count_nonzero(dense)


def test_hessians_with_a_dense_row_and_column():
    x = point(0, 2000)
    matrix = pjd.jit(pjd.hessian(lambda x: np.sum(x[0] * x[1:] ** 2), sparse=True))(x)
    expected = np.diag(np.append(0, np.full(len(x) - 1, 2 * x[0])))
    expected[0, 1:] = expected[1:, 0] = 2 * x[1:]
    assert_matches(matrix, expected)
    assert matrix.nnz == 3 * (len(x) - 1)
    assert colour(matrix, True).products == 3
    rosen = lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    matrix = pjd.hessian(rosen, sparse=True)(x[:50])
    assert_matches(matrix, optimize.rosen_hess(x[:50]))
    assert matrix.nnz == 3 * 50 - 2


@pytest.mark.parametrize("seed", range(40))
def test_every_entry_can_be_read_from_its_product(seed):
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=rng.integers(1, 130, 2))
    kept = rng.random(dense.shape) < rng.choice([0.01, 0.05, 0.7])
    kept[rng.random(len(kept)) < 0.02] = kept[:, rng.random(kept.shape[1]) < 0.02] = True
    dense *= kept
    columns, rows, places = colour(sparse.csr_array(kept), True)
    forward = [dense @ (columns == c) for c in range(columns.max() + 1)]
    reverse = [(rows == c) @ dense for c in range(rows.max() + 1)]
    np.testing.assert_array_equal(np.concatenate([[], *forward, *reverse])[places], dense[kept])


@pytest.mark.parametrize("seed", range(10))
def test_what_nodes_reach_in_random_graphs(seed):
    rng, g = np.random.default_rng(seed), graph.Graph()
    sources, nodes = g.new((20,)), g.new((200,))
    edges = rng.choice(nodes, count := 150 + 30 * seed), rng.integers(2, g.size, count)
    g.link(*edges)
    steps = sparse.csr_array((np.ones(count), edges), (g.size, g.size))
    expected = np.isfinite(sparse.csgraph.shortest_path(steps))[nodes[:50]][:, sources]
    np.testing.assert_array_equal(g.reached(nodes[:50], sources).toarray(), expected)


@pytest.mark.parametrize("wrapped", [pjd.jit, lambda f: f], ids=["jit", "eager"])
def test_outside_zeros_and_indices_may_change(wrapped):
    matrix, places, mask = np.eye(N), np.arange(N), np.zeros(N)

    def f(x, more):
        unseen = np.linalg.solve(DENSE_BAND, mask * x)
        return matrix @ x**2 + np.sin(x[places]) + x[more] ** 3 + unseen

    jacobian, more, x = wrapped(pjd.jacobian(f, sparse=True)), np.arange(N), point(0)
    jacobian(x, more)
    for changed, place, value in [(matrix, (2, 7), 3), (places, 1, 9), (more, 4, 0), (mask, 5, 1)]:
        changed[place] = value
        assert_matches(jacobian(x, more), pjd.jacobian(f)(x, more))


@pytest.mark.parametrize("wrapped", [pjd.jit, lambda f: f], ids=["jit", "eager"])
def test_the_elements_that_a_mask_selects_are_guarded(wrapped):
    def f(x):
        y = np.zeros(N)
        y[x != 0] = x[x != 0] ** 2 + np.sin(x[x != 0]) ** 2 / x[x != 0]
        y[x > 0.5] += x[x > 0.5] ** 3
        return y

    total = lambda x: np.sum(x[x > 0.5] ** 3)
    for transform, g in ((pjd.jacobian, f), (pjd.hessian, total)):
        found = wrapped(transform(g, sparse=True))
        for x in (GRID + 0.01, GRID[::-1] + 0.01, GRID[::-1].copy()):  # the last has a tie
            np.testing.assert_allclose(found(x).toarray(), transform(g)(x), atol=1e-7)
            assert found(x).nnz <= N


def test_numbers_that_change_need_no_new_trace():
    def f(t, y, rates):
        return np.where(t > 1, rates * y, np.roll(y, 1)) * t

    jacobian = pjd.jit(pjd.jacobian(f, 1, sparse=True))
    for t in range(3):
        arguments = np.float64(t), point(t), point(t + 5)
        assert_matches(jacobian(*arguments), pjd.jacobian(f, 1)(*arguments))
    assert jacobian._compiled.traces == 1


def test_a_pattern_for_a_full_matrix_is_not_kept_for_a_banded_one():
    jacobian = pjd.jacobian(lambda x, a: a @ x, sparse=True)
    assert [jacobian(GRID, a).nnz for a in (point(0, N, N), DENSE_BAND)] == [N * N, 3 * N - 2]


def test_the_pattern_of_a_program_for_one_of_its_inputs():
    f = lambda t, y, a: a @ y * t
    program = (
        Differentiation(f, (1.0, GRID, DENSE_BAND), {}, (0, 1, 2)).trace(lambda y: y)[2].program
    )
    assert pattern_of(program, [1], [None] * 3).matrix.nnz == N * N
    banded = pattern_of(program, [1], [None, None, DENSE_BAND])
    np.testing.assert_array_equal(banded.matrix.toarray(), DENSE_BAND != 0)
    assert banded.colouring.products == 3
    assert pattern_of(program, [1], [None, None, 2 * DENSE_BAND]) is banded


@pytest.mark.parametrize("wrapped", [pjd.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("copies", [1, 5])
def test_trees_and_several_arguments_are_one_matrix(wrapped, copies):
    def f(p, s):
        return {"y": np.tile(p["b"] * s, copies), "x": [p["a"].T ** 2, 3.0]}

    p = {"b": np.float32([1, 2]), "a": np.array([[3.0, 4], [5, 6]], order="F")}
    expected = np.zeros((5 + 2 * copies, 7))
    expected[range(4), [0, 2, 1, 3]] = 6, 10, 8, 12
    expected[5:, 4:] = np.tile([[7, 0, 1], [0, 7, 2]], (copies, 1))
    assert_matches(wrapped(pjd.jacobian(f, (0, 1), sparse=True))(p, 7.0), expected)
    assert wrapped(pjd.jacobian(np.sin, sparse=True))(p["b"]).dtype == np.float32
    assert wrapped(pjd.jacobian(np.sin, sparse=True))(np.ones(0)).shape == (0, 0)


def test_results_share_nothing():
    jacobian = pjd.jit(pjd.jacobian(np.square, sparse=True))
    for _ in range(3):
        assert_matches(matrix := jacobian(GRID), np.diag(2 * GRID))
        matrix.eliminate_zeros()


def test_ties():
    def special_case(x):
        return np.append(x[0], 0.0 if x[1] == 0 else np.sin(x[1]) * x[2])

    halves = lambda x: np.maximum(x, 0) - np.maximum(-x, 0)
    x = np.array([1.0, 0, 3])
    for wrapped in (pjd.jit, lambda f: f):
        assert_matches(wrapped(pjd.jacobian(halves, sparse=True))(x), np.eye(3))
        chosen = lambda x: np.where(x == 0, 0, x) * x[0]
        assert_matches(wrapped(pjd.jacobian(chosen, sparse=True))(x), pjd.jacobian(chosen)(x))
        matrix = wrapped(pjd.jacobian(special_case, sparse=True))(x)
        np.testing.assert_allclose(matrix.toarray(), [[1, 0, 0], [0, 3, 0]], atol=1e-7)


def test_an_infinite_entry_spoils_no_other():
    x = np.array([0.0, 1, 4, 9])
    with np.errstate(divide="ignore"):
        matrix = pjd.jacobian(np.sqrt, sparse=True)(x)
    np.testing.assert_allclose(matrix.toarray(), np.diag([np.inf, 1 / 2, 1 / 4, 1 / 6]))


def test_inside_other_transforms():
    def product(x, a):  # the zeros of `a` have gradients
        return np.sum((pjd.jacobian(lambda y: a @ y**2, sparse=True)(x) @ GRID) ** 2)

    x = point(0)
    expected = pjd.grad(lambda x, a: np.sum((a @ (2 * x * GRID)) ** 2), (0, 1))(x, DENSE_BAND)
    for wrapped in (pjd.jit, lambda f: f):
        for found, wanted in zip(wrapped(pjd.grad(product, (0, 1)))(x, DENSE_BAND), expected):
            np.testing.assert_allclose(found, wanted)
    taken = lambda x, i: pjd.jacobian(lambda y: y[i] ** 2, sparse=True)(x).toarray()
    xs, places = point(1, 2, 3), np.array([[0, 1], [2, 0]])
    expected = [np.diag(2 * x)[i] for x, i in zip(xs, places)]
    np.testing.assert_allclose(pjd.vmap(taken)(xs, places), expected)
    with pytest.raises(TypeError, match="cannot be traced"):
        pjd.vmap(pjd.jacobian(np.sin, sparse=True))(xs)


def test_a_compiled_function_may_go_on_with_the_matrix():
    @pjd.jit
    def newton(x):
        matrix = pjd.jacobian(lambda y: BAND @ y - y**3, sparse=True)(x)
        return sparse.linalg.spsolve(matrix, x), (2 * matrix).tocsc()

    for x in (point(0), point(1)):
        (step, doubled), dense = newton(x), DENSE_BAND - np.diag(3 * x**2)
        np.testing.assert_allclose(dense @ step, x)
        assert type(doubled) is sparse.csc_array
        np.testing.assert_allclose(doubled.toarray(), 2 * dense)


def test_it_serves_scipys_solvers():
    residual = lambda x: BAND @ (x - GRID) - 3 * (x - GRID) - x**3 + GRID**3
    jac = pjd.jit(pjd.jacobian(residual, sparse=True))
    found = optimize.least_squares(residual, np.ones(N), jac, loss="soft_l1", gtol=1e-12)
    np.testing.assert_allclose(found.x, GRID, atol=1e-6)

    def final(rate, method):
        slope = lambda t, y: rate * (BAND @ y)
        jac = pjd.jit(pjd.jacobian(slope, 1, sparse=True))
        return integrate.solve_ivp(slope, (0, 1), GRID, method, jac=jac, rtol=1e-7).y[3, -1]

    exact = sparse.linalg.expm_multiply(2 * BAND.tocsc(), GRID)
    for method in ("BDF", "Radau"):
        assert final(2.0, method) == pytest.approx(exact[3], rel=1e-4)
    assert pjd.grad(final)(2.0, "BDF") == pytest.approx((BAND @ exact)[3], rel=1e-3)

    def fitted(a):
        residual = lambda x: x**3 - a * (1 + GRID)
        jac = pjd.jacobian(residual, sparse=True)
        return optimize.least_squares(residual, np.ones(N), jac, gtol=1e-13).x[0]

    assert pjd.grad(fitted)(8.0) == pytest.approx(1 / 12, rel=1e-5)


def test_a_black_box_is_dense_between_its_own_operands():
    @pjd.custom_vjp
    def hidden(x):
        return np.array(x.tobytes() and np.frombuffer(x.tobytes())[::-1])

    hidden.defvjp(lambda x: (hidden(x), None), lambda _, dy: (np.frombuffer(dy.tobytes())[::-1],))
    f, x = (lambda x: np.append(hidden(x[:3]), x[3:] ** 2)), point(0)
    assert_matches(matrix := pjd.jacobian(f, sparse=True)(x), pjd.jacobian(f)(x))
    assert matrix.nnz == 9 + N - 3


def test_refusals(tmp_path):
    @pjd.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, dy: (dy / np.linalg.norm(dy),))
    with pytest.raises(pjd.DifferentiationError, match="not linear"):
        pjd.jacobian(lambda x: clipped(x), sparse=True)(GRID)
    with pytest.raises(TypeError, match="real arguments and results"):
        pjd.jacobian(np.fft.fft, sparse=True)(GRID)
    with pytest.raises(TypeError, match="result of floats"):
        pjd.jacobian(np.argsort, sparse=True)(GRID)
    with pytest.raises(pjd.DifferentiationError, match="more than 100,000,000 entries"):
        pjd.jacobian(lambda x: x / np.sum(x), sparse=True)(np.ones(20_000))
    with pytest.raises(pjd.DifferentiationError, match="eval_shape"):
        pjd.eval_shape(pjd.jacobian(np.sin, sparse=True), GRID)
    with pytest.raises(TypeError, match="csr_array"):
        pjd.trace(pjd.jacobian(np.sin, sparse=True), GRID).save(tmp_path / "program")
