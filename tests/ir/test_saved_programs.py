"""`Program.save` and `pjd.load`, and what they do with bad files."""

import collections
import copy
import dataclasses
import pickle
import random
import re

import cases
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from helpers import ROOT, assert_same
from program_checks import assert_agree
from pyjdiff._gpu.executor import Executor

import pyjdiff as pjd
from pyjdiff._ir.saved import container
from pyjdiff._transforms.running.executable import Executable

X = np.array([0.5, -1.0, 2.0])
SAMPLE = ROOT / "tests" / "data" / "program-v1.pjd"
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Model:
    weights: np.ndarray
    bias: float


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.pjd"


def reloaded(path, f, *args):
    pjd.trace(f, *args).save(path)
    return pjd.load(path)


def test_the_sample_of_version_1():
    """The value and gradient of `sum([1, 2, 3] * sin(p["w"]))`, traced where `p["w"][0] > 0`."""
    value, gradient = pjd.load(SAMPLE)({"w": X})
    assert_same(value, np.sum([1, 2, 3] * np.sin(X)))
    assert_same(gradient, {"w": [1, 2, 3] * np.cos(X)})


def test_version_1_keeps_the_meaning_of_every_primitive():
    """Given 1, it returns what it computes, and what Julia computed when it was saved."""
    program = pjd.load(SAMPLE.with_name("program-v1-primitives.pjd"))
    assert_agree(*program(np.array(1)), slack=100)


def test_trees_and_kinds_come_back(path):
    table = np.array([True, False, True])

    def f(model, mode, count):
        gradient = pjd.grad(lambda m: np.sum(m.weights[table] ** 2) * m.bias)(model)
        extras = {"b": [None, count + 1], 3: mode, "a": model.weights.sum()}
        return gradient, extras, Pair(model.weights, np.zeros((2, 0)))

    program, args = reloaded(path, f, Model(X, 2.0), "fast", 1), (Model(X + 1, 3.0), "fast", 7)
    (gradient, extras, pair), expected = program(*args), f(*args)
    assert_same(gradient, expected[0])
    assert list(extras.items()) == list(expected[1].items()) and type(extras["a"]) is np.float64
    assert_same(dict(pair), expected[2]._asdict())
    assert not np.shares_memory(pair["left"], args[0].weights)
    assert "args[0].weights: float64[3]" in repr(program)


def test_a_program_traced_on_a_gpu_runs_anywhere(path):
    weights = pjd.to_device(X, 1)
    program = reloaded(path, lambda x: x * weights, weights)
    assert_same(program(X + 1), (X + 1) * X)
    assert_same(program(pjd.to_device(X + 1, 0)).get(), (X + 1) * X)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({"w": X[:2]},), r"takes float64\[3\] as args\[0\]\['w'\], and was given float64\[2\]"),
        (({"w": X.astype("f")},), r"given float32\[3\]"),
        (({"v": X},), r"given float64\[3\] as args\[0\]\['v'\]"),
        (({"w": "text"},), "given 'text'"),
        (({"w": X}, 1), "takes no more"),
        ((), "given no more"),
    ],
)
def test_another_signature(args, message):
    with pytest.raises(TypeError, match=message):
        pjd.load(SAMPLE)(*args)


def test_failed_checks_name_the_line():
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)another path.*<model.py>:2"):
        pjd.load(SAMPLE)({"w": -X})
    program, (x, places, a) = cases.saved("failures"), cases.failures()[1]
    with pytest.raises(IndexError, match=r"cases\.py"):
        program(x, places + 1, a)
    with pytest.raises(pjd.DifferentiationError, match=r"cases\.py"):
        program(x, places, 0 * a)


def test_it_cannot_be_differentiated():
    with pytest.raises(pjd.DifferentiationError, match="lost its gradient rules"):
        pjd.grad(lambda p: pjd.load(SAMPLE)(p)[0])({"w": X})


def test_what_cannot_be_saved_is_named(path):
    path.write_bytes(b"old")
    pjd.julia.eval("unsaved(a, b) = a .* b; PyJDiff.@diffrule unsaved(a, b) a dy .* b; nothing")
    unsaved = pjd.julia.function("unsaved")
    with pytest.raises(pjd.DifferentiationError, match="calls unsaved, which cannot be saved"):
        pjd.trace(lambda x: pjd.scan(lambda c, _: (unsaved(c, x), None), x, x), X).save(path)
    with pytest.raises(TypeError, match=r"args\[0\] is a ufunc"):
        pjd.trace(lambda g, x: g(x), np.sin, X).save(path)
    with pytest.raises(TypeError, match="key of type tuple"):
        pjd.trace(lambda x: {(1, 2): x}, X).save(path)
    assert path.read_bytes() == b"old"


def test_solvers_and_black_boxes_are_named(path):
    def root(x):
        return scipy.optimize.brentq(lambda t: t**3 - x[0], 0, 9)

    @pjd.custom_vjp
    def outside(x):
        return scipy.linalg.blas.dscal(2.0, x.copy())

    outside.defvjp(lambda x: (outside(x), None), lambda _, dy: (dy,))
    for f, name in (pjd.grad(root), "scipy.optimize.brentq"), (outside, r"\S*outside"):
        with pytest.raises(pjd.DifferentiationError, match=f"calls {name}, which cannot be saved"):
            pjd.trace(f, X**2).save(path)


def test_an_incomplete_gamma_function_needs_no_host(path):
    program = reloaded(path, pjd.grad(lambda x: np.sum(scipy.special.gammainc(2.0, x))), X**2)
    for device in "cpu", 0:
        slopes = pjd.to_device(program(pjd.to_device(X**4, device)), "cpu")
        np.testing.assert_allclose(slopes, X**4 * np.exp(-(X**4)), rtol=1e-9)


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_gradient_of_a_large_determinant(dtype, path):
    """For `I + u v'`, it is `(1 + v'u) I - v u'`. The second matrix is singular."""
    v, identity = np.random.default_rng(0).normal(size=200).astype(dtype) / 17, np.eye(200)
    v[0], v[1] = 1, dtype(1 + 2j if dtype is complex else 2)
    u = np.stack([v[::-1], -identity[0]])
    a = identity + u[:, :, None] * v
    program = reloaded(path, pjd.grad(lambda a: np.linalg.det(a).real.sum()), a[[0, 0]])
    expected = (1 + u @ v)[:, None, None] * identity - v[:, None] * u[:, None]
    np.testing.assert_allclose(program(a), expected.conj(), atol=1e-9)


def test_attributes_that_are_no_fields_are_part_of_the_signature(path):
    model = Model(X, 2.0)
    model.power = 2
    program = reloaded(path, lambda m: m.weights**m.power, model)
    assert_same(program(model), X**2)
    model.power = 3
    with pytest.raises(TypeError, match=r"takes 2 as args\[0\].power, and was given 3"):
        program(model)


def test_a_later_primitive_or_ir_asks_for_an_upgrade(path):
    document, packed = container.read(SAMPLE)
    program = document["program"]
    for parent, key, later in (program["statements"][-2], 0, "novel"), (program, "version", 2):
        parent[key] = later
        container.write(path, document, container.inflate(packed, 10**7))
        with pytest.raises(ValueError, match=rf"(?s)newer pyjdiff: .*{later}.*Upgrade"):
            pjd.load(path)


def test_every_truncation_and_every_altered_byte_is_caught(path):
    contents = SAMPLE.read_bytes()
    for size in range(len(contents)):
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match="is truncated"):
            pjd.load(path)
        path.write_bytes(contents[:size] + bytes([contents[size] ^ 1]) + contents[size + 1 :])
        with pytest.raises(ValueError, match=r"altered|truncated|not a saved|format version"):
            pjd.load(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_files(path, tmp_path):
    contents = SAMPLE.read_bytes()
    for other, message in [
        (contents[:8] + b"\4" + contents[9:], r"(?s)format version 4, not 1 to 3.*Upgrade"),
        (contents + b"\n", "altered"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (pickle.dumps(Touch(tmp_path / "touched")), "not a saved pyjdiff program"),
    ]:
        path.write_bytes(other)
        with pytest.raises(ValueError, match=message):
            pjd.load(path)
    assert not (tmp_path / "touched").exists()


def test_no_text_of_a_program_reaches_cuda(path):
    text = "x*/ MARKER(); \n#error {0}"
    namespace = {}
    exec(
        compile("def f(p): return {k: v[v.argmax()] for k, v in p.items()}", text, "exec"),
        namespace,
    )
    namespace["f"].__qualname__ = text
    program = reloaded(path, namespace["f"], {text: X})
    assert (
        "MARKER" in repr(program) and "MARKER" not in Executor(program._program, 0).kernels.source()
    )
    assert program({text: pjd.to_device(X, 0)})[text].get() == 2


def places_in(document):
    if isinstance(document, (list, dict)):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield document, key
            yield from places_in(document[key])


REPLACEMENTS = [0, 1, 2, -1, -2, 2**31, 2**63, 10**400, 0.5, np.nan, True, None, [], {}, [1], [[0]]]
REPLACEMENTS += ["MARKER;", "float32", "bool", "O", "f8,f8", "opaque", "add", "reduce_max", "input"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["control", "failures", "shapes", "mixture", "loops"])
def test_mutants_with_a_valid_checksum_are_rejected_or_sound(name, path):
    """One that loads is well typed for Julia too, and gives the GPU nothing but numbers."""
    original, packed = container.read(cases.FOLDER / f"{name}.pjd")
    data, rng, outcomes = (
        container.inflate(packed, 10**7),
        random.Random(name),
        collections.Counter(),
    )
    document = copy.deepcopy(original)
    places = list(places_in(document))
    for _ in range(120):
        parent, key = rng.choice(places)
        before = parent[key]
        is_nudged = type(before) is int and rng.random() < 0.5
        parent[key] = before + rng.choice([-1, 1]) if is_nudged else rng.choice(REPLACEMENTS)
        container.write(path, document, data)
        parent[key] = before
        try:
            program = pjd.load(path)
        except ValueError as error:
            assert re.search("does not hold a valid program|from a newer pyjdiff", str(error))
            outcomes["rejected"] += 1
        else:
            Executable(program._program)
            assert not re.search("MARKER|None|nan;", Executor(program._program, 0).kernels.source())
            outcomes["loaded"] += 1
    assert outcomes["rejected"] > 60 and outcomes["loaded"]
