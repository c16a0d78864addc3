"""Steps whose results carry no gradient need no rule, and their floats are never constants."""

import bisect
import fractions
import math
import pickle
import struct

import numpy as np
import pytest
from helpers import assert_differentiates, assert_same
from scipy import linalg, ndimage, optimize, signal, spatial, special, stats
from scipy.cluster import vq

import pyjdiff as pjd
from pyjdiff._numpy.plain import call_without_rule

RNG = np.random.default_rng(3)
POINTS, FIXED = RNG.normal(size=(7, 2)), RNG.normal(size=(5, 2))
TREE = spatial.KDTree(FIXED)


def mathieu(q):
    return special.mathieu_a(1, q)


def stretch(x, pairs):
    return np.sum((x[pairs[:, 0]] - x[pairs[:, 1]]) ** 2)


def pairs_as_an_array(x):
    return stretch(x, spatial.cKDTree(x).query_pairs(1.5, output_type="ndarray"))


def pairs_as_a_set(x):
    return sum(x[i] @ x[j] for i, j in spatial.KDTree(x).query_pairs(1.5))


def balls(x):
    found = spatial.KDTree(x).query_ball_point(x, 1.5)
    return sum(np.sum(x[near] ** 2) * i for i, near in enumerate(found))


def two_trees(x):
    found = spatial.cKDTree(FIXED).query_ball_tree(spatial.cKDTree(x), 1.5)
    return sum(np.sum(x[near] ** 3) for near in found)


def nearest(x):
    _, found = spatial.KDTree(x).query(x, k=2)
    return np.sum(x * x[found[:, 1]])


def distances(x):
    return np.sum(spatial.KDTree(x).query(x, k=3)[0] ** 3) + TREE.query(x, p=1)[0].sum()


def distances_in_a_box(x):
    tree = spatial.cKDTree(x % 3, boxsize=3)
    far = tree.query(FIXED % 3, k=[1, 3], distance_upper_bound=0.9)[0]
    return np.sum(np.exp(-far)) + tree.query([0.1, 0.1])[0] * tree.data[0, 1]


def triangles(x):
    mesh = spatial.Delaunay(x)
    corners = mesh.points[mesh.simplices]
    return np.sum(np.linalg.det(corners[:, 1:] - corners[:, :1]) ** 2)


def located(x):
    mesh = spatial.Delaunay(x)
    assert isinstance(mesh, spatial.Delaunay)
    return np.sum(x[mesh.simplices[mesh.find_simplex(x.mean(0))]] ** 2)


def hull(x):
    return np.sum(x[spatial.ConvexHull(x).vertices] ** 2)


def assignment(x):
    costs = spatial.distance.cdist(x, FIXED)
    return costs[optimize.linear_sum_assignment(costs)].sum()


def peaks(x):
    return np.sum(x.ravel()[signal.find_peaks(x.ravel(), height=0)[0]] ** 2)


def regions(x):
    labels, count = ndimage.label(x > 0)
    return np.sum(x**2 * labels) / count


def compared_with_a_threshold(x):
    return np.sum(x**2 if mathieu(x[0, 0] ** 2) < 5 else x)


def as_a_constant_weight(x):
    return np.sum(x**2) * np.floor(mathieu(x[0, 0] ** 2))


def checked(x):
    if not linalg.issymmetric(x.T @ x, atol=1e-9) or not math.isfinite(x[0, 0]):
        raise ValueError
    mathieu(x)
    return np.sum(np.asarray_chkfinite(x) ** 2) * np.linalg.matrix_rank(x)


def bisected(x):
    knots = np.sort(x[:, 0])
    return knots[bisect.bisect(knots, x[:, 0].mean())] ** 2


@pytest.mark.parametrize(
    "f",
    [
        pairs_as_an_array, pairs_as_a_set, balls, two_trees, nearest, distances,
        distances_in_a_box, triangles, located, hull, assignment, peaks, regions,
        compared_with_a_threshold, as_a_constant_weight, checked, bisected,
    ],
)  # fmt: skip
def test_discrete_steps(f):
    assert assert_differentiates(f, POINTS, POINTS * 1.001)._compiled.traces == 1


@pytest.mark.parametrize("f", [nearest, distances, assignment, regions])
def test_other_indices_need_no_new_trace(f):
    assert assert_differentiates(f, POINTS, POINTS[::-1] - 0.4)._compiled.traces == 1


@pytest.mark.parametrize("f", [pairs_as_an_array, pairs_as_a_set, hull])
def test_other_sizes_are_traced_again(f):
    assert_differentiates(f, POINTS, np.c_[np.cos(np.arange(7)), np.sin(np.arange(7))])


def test_in_a_batch_and_to_second_order(mode):
    def closest(x):
        gaps = np.sum((x[:, None] - FIXED) ** 2, -1)
        return x - FIXED[np.argmin(gaps, 1)]

    def f(x):
        return np.sum(TREE.query(x)[0] ** 2)

    batch = np.stack([POINTS, -POINTS])
    assert_same(mode(pjd.vmap(pjd.grad(f)))(batch), 2 * np.stack(list(map(closest, batch))), 1e-12)
    assert_same(mode(pjd.hessian(f))(POINTS).reshape(14, 14), 2 * np.eye(14), 1e-12)
    with pytest.raises(pjd.DifferentiationError, match="query_pairs returned other sizes"):
        pjd.vmap(pairs_as_an_array)(np.stack([POINTS, POINTS / 9]))


def test_in_a_batch_without_a_gradient(mode):
    assert_same(mode(pjd.vmap(mathieu))(POINTS), mathieu(POINTS))


def test_data_is_computed_again_under_jit():
    def f(w, data):
        smooth = ndimage.median_filter(data, 3)
        return np.sum(w * smooth[spatial.cKDTree(data).query(FIXED)[1]])

    slope = pjd.jit(pjd.grad(f))
    for data in (POINTS, -POINTS, POINTS**2):
        assert_same(
            slope(FIXED, data), ndimage.median_filter(data, 3)[spatial.KDTree(data).query(FIXED)[1]]
        )
    assert slope._compiled.traces == 1


def test_constant_data_needs_no_python():
    data = POINTS.copy()
    compiled = pjd.jit(lambda w: w * mathieu(data**2))
    for traces in (1, 2, 2):
        assert_same(compiled(2.0), 2 * mathieu(data**2))
        (path, *_) = next(iter(compiled._compiled.programs.values()))
        assert compiled._compiled.traces == traces
        assert ("Python" in path.executable.text()) == (traces == 2)
        data += 1


def test_an_object_that_holds_the_global_generator():
    compiled = pjd.jit(lambda shape: stats.gamma.ppf(0.3, shape))
    for shape in (1.5, 2.5, 3.5):
        assert_same(compiled(shape), stats.gamma.ppf(0.3, shape))
    assert compiled._compiled.traces == 1


def test_data_that_is_refilled():
    large = np.zeros((20_000, 2))  # which a trace does not copy
    compiled = pjd.jit(lambda data: spatial.cKDTree(data).query(FIXED, 2)[0])
    for seed in range(3):
        large[:] = np.random.default_rng(seed).normal(size=large.shape)
        assert_same(compiled(large), spatial.cKDTree(large).query(FIXED, 2)[0], 1e-12)


def test_an_unused_check_still_raises():
    slope = pjd.jit(pjd.grad(lambda x: (spatial.cKDTree(x), np.sum(x**2))[1]))
    assert_same(slope(POINTS), 2 * POINTS)
    with pytest.raises(ValueError, match="finite"):
        slope(POINTS * np.inf)


def test_saving(tmp_path):
    program = pjd.trace(pjd.grad(assignment), POINTS)
    assert_same(program(-POINTS), pjd.grad(assignment)(-POINTS))
    with pytest.raises(pjd.DifferentiationError, match=r"linear_sum_assignment.*cannot be saved"):
        program.save(tmp_path / "program")
    pjd.trace(lambda w, data: w * mathieu(data), 1.0, abs(POINTS)).save(tmp_path / "program")
    assert_same(pjd.load(tmp_path / "program")(2.0, abs(POINTS)), 2 * mathieu(abs(POINTS)))


def test_draws_from_the_global_generator_are_not_repeated():
    def f(data):
        return vq.kmeans2(data, 2, minit="points")[0]

    compiled = pjd.jit(f)
    np.random.seed(1)
    expected = [f(POINTS), f(POINTS)]
    np.random.seed(1)
    assert_same([compiled(POINTS), compiled(POINTS)], expected)


def moved_after_the_tree_was_made(x):
    tree = spatial.cKDTree(x := x * 1)
    x += 1
    return x[tree.query(FIXED)[1]].sum()


def grown(x):
    mesh = spatial.Delaunay(FIXED, incremental=True)
    mesh.add_points(x)
    return mesh.points.sum()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: spatial.ConvexHull(x).volume, "ConvexHull.volume has no"),
        (lambda x: spatial.cKDTree(x).maxes[0], "cKDTree.maxes has no"),
        (
            lambda x: (special.mathieu_b(1, x[1, 1]) < 9) * mathieu(x[0, 0] ** 2),
            "^mathieu_a has no",
        ),
        (lambda x: spatial.cKDTree(x).sparse_distance_matrix(TREE, 9)[0, 0], "has no"),
        (lambda x: pickle.loads(pickle.dumps(spatial.cKDTree(x))).data.sum(), "dumps has no"),
        (lambda x: np.frombuffer(x.tobytes())[0], "tobytes has no"),
        (lambda x: x.view(np.uint8).view(float)[0, 0], "view with another dtype has no"),
        (lambda x: x.ravel().byteswap().byteswap()[0], "byteswap has no"),
        (lambda x: np.divide(*x[0, 0].as_integer_ratio()), "last digit"),
        (lambda x: float.fromhex(x[0, 0].hex()), "hex has no"),
        (lambda x: float(fractions.Fraction(x[0, 0])), "has no|plain value"),
        (lambda x: struct.unpack("d", struct.pack("d", x[0, 0]))[0], "has no|plain value"),
        (lambda x: np.save("unwanted", x) or np.load("unwanted.npy")[0, 0], "save has no"),
        (moved_after_the_tree_was_made, "written into after"),
        (grown, "add_points has no"),
    ],
)
def test_floats_are_never_constants(f, message, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pjd.DifferentiationError, match=f"(?s)({message}).*test_steps_without"):
        mode(pjd.grad(f))(POINTS)


def test_floats_are_refused_in_any_mode():
    def f(x):
        return mathieu(x).sum()

    x = abs(POINTS)
    for call in (
        lambda: pjd.jvp(f, (x,), (x,)),
        lambda: pjd.grad(lambda x: pjd.vmap(f)(x).sum())(x),
        lambda: pjd.grad(lambda x: pjd.scan(lambda c, r: (f(c) + r[0], None), 1.0, x)[0])(x),
    ):
        with pytest.raises(pjd.DifferentiationError, match="mathieu_a has no"):
            call()


def test_a_test_at_a_tie(mode):
    """The shortcut holds only at the point itself."""

    def f(a):
        return np.sum(np.diagonal(a)) if linalg.bandwidth(a) == (0, 0) else np.sum(a)

    np.testing.assert_allclose(mode(pjd.grad(f))(np.diag([1.0, 2.0])), np.ones((2, 2)), 1e-6)
    assert_same(mode(pjd.grad(lambda v: f(np.diag(v))))(np.array([1.0, 2.0])), np.ones(2))


def test_a_whole_number_is_a_tie(mode):
    def f(p):
        return math.prod([3.0] * int(p)) if float(p).is_integer() else 3.0**p

    slope = mode(pjd.grad(f))
    for p in (2.5, 2.0, 3.0, 3.5):
        np.testing.assert_allclose(slope(p), 3**p * np.log(3), 1e-6)


def test_a_tie_in_a_batch_is_refused(mode):
    slopes = mode(pjd.vmap(pjd.grad(lambda p: 4.0 if float(p).is_integer() else p * p)))
    assert_same(slopes(np.array([1.5, 2.5])), np.array([3.0, 5.0]))
    with pytest.raises(pjd.DifferentiationError, match="only at this very point"):
        slopes(np.array([1.5, 2.0]))


def test_a_package_that_may_have_state():
    kept = []

    def keep(x):
        kept.append(x)
        return 0

    for f, message in ((keep, "keeps what it is given"), (lambda x: None, "may keep")):
        with pytest.raises(pjd.DifferentiationError, match=message):
            pjd.grad(lambda x, f=f: (call_without_rule(f, "f", (x,), {}), x.sum())[1])(POINTS)


@pytest.fixture(scope="module")
def numba():
    return pytest.importorskip("numba")


def test_numba(numba):
    @numba.njit("i8(f8[:], i8[:])")
    def positives(x, found):
        count = 0
        for i in range(len(x)):
            if x[i] > 0:
                found[count] = i
                count += 1
        return count

    def f(x):
        found = np.zeros(len(x), int)
        count = positives(x, found)
        return np.sum(x[found[:count]] ** 3)

    x = np.array([1.0, -2.0, 3.0, 4.0])
    compiled = assert_differentiates(f, x, 2 * x)
    assert compiled._compiled.traces == 1
    assert_same(compiled(-x)[1], np.array([0.0, 12.0, 0.0, 0.0]))


def test_what_numba_may_not_do(numba):
    @numba.njit("i8(f8[:], f8)")
    def scale(x, factor):
        x[0] *= factor
        return 0

    def scaled(factor):
        scale(x := np.ones(1), factor)
        return x[0]

    is_above = numba.njit("b1(f8, f8)")(lambda a, b: a * a > b)
    bits = numba.njit("i8(f8[::1])")(lambda x: x.view(np.int64)[0] % 1000)
    draw = numba.njit("i8(f8)")(lambda x: np.random.randint(10**9))

    def root(x):
        low, high = 0.0, 4.0
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (low, middle) if is_above(middle, x) else (middle, high)
        return low

    for f, message in (
        (scaled, "writes into an array of floats"),
        (root, "decides a search"),
        (lambda x: x * bits(np.array([x])), "last digit"),
        (lambda x: x * draw(x), "something else each time"),
    ):
        with pytest.raises(pjd.DifferentiationError, match=message):
            pjd.grad(f)(1.0 if f is scaled else 2.0)


def test_isclose_guards_its_answer():
    slope = pjd.jit(pjd.grad(lambda t: t if math.isclose(t, 0.0, abs_tol=t / 9) else t * t))
    for t in np.linspace(1.0, 2.0, 5):
        np.testing.assert_allclose(slope(t), 2 * t)
    assert slope._compiled.traces == 1


def test_the_parts_of_a_float():
    def f(x):
        (fraction, whole), (mantissa, exponent) = math.modf(x[0]), math.frexp(x[1])
        rest = math.remainder(x[0], x[1]) + math.remainder(x[1], math.inf)
        step = math.ulp(x[0]) + math.nextafter(x[1], 0)
        return fraction * whole + math.ldexp(mantissa**2, exponent) + rest**2 + step

    assert_differentiates(f, np.array([-7.3, 2.6]), np.array([9.9, -5.1]))
    halves = np.array([0.5, 1.5, 2.5, -1.5])
    remainders = pjd.vmap(lambda x: math.remainder(x, 1.0))(halves)
    assert remainders.tolist() == [math.remainder(x, 1.0) for x in halves]


@pytest.mark.parametrize("directive", ["0,2", "0,2,0", "1,2,0", "-1", "1,3"])
def test_r_and_c_take_directives(directive):
    def f(v):
        joined = np.r_[directive, v, 3 * v, [1.0, 2.0]], np.c_[directive, v * v, v]
        return sum(np.sum(x * np.arange(x.size).reshape(x.shape)) for x in joined)

    assert_differentiates(f, np.array([1.0, 2.0]))


@pytest.mark.parametrize(
    ("f", "traces"),
    [
        (lambda w, x: np.sum(x.astype(np.float32) * w), 1),
        (lambda w, x: np.sum(np.asarray(x.T, np.float64)[::-1] * w) / len(x), 1),
        (lambda w, x: x[:2] @ w + np.sum(w * x) + float(x[0]) * w[0], 1),
        (lambda w, x: np.dot(np.asarray(x), w) + np.einsum("i,i", w, x), 1),
        (lambda w, x: np.sum(np.where(x > 0.3, w, x) * np.concatenate([x, w])[:2]), 1),
        (lambda w, x: w[0] * np.dot(x, x), 2),
        (lambda w, x: np.sum(w * (x * 0.1 + np.mean(x))) * isinstance(x, np.ndarray), 2),
    ],
)
def test_float16_data_under_jit(f, traces):
    slope, w = pjd.jit(pjd.grad(f)), np.ones(2, np.float32)
    for x in np.array([[1, 2], [0.3, 7]], np.float16):
        assert_same(slope(w, x), pjd.grad(f)(w, x))
    assert slope._compiled.traces == traces
