"""Bad input and limits: each gives an exception, and the process and the arrays stay intact."""

import functools
import itertools
import subprocess
import sys
import xml.etree.ElementTree

import numpy as np
import pytest
from helpers import ROOT, assert_same, julia

import pyjdiff as pjd
from pyjdiff._base import limits
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._trace import tape

TABLE = np.arange(3.0)


def write_to_a_copy(x, i):
    x.copy()[i] = 0
    return x.sum()


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[i].sum(),
        lambda x, i: (x[i], x.sum())[1],
        lambda x, i: (x[i[0]], x.sum())[1],
        lambda x, i: np.concatenate([x] * 9)[i].sum() + 0 * (x[i], 1)[1],
        lambda x, i: x.sum() + TABLE[i].sum(),
        write_to_a_copy,
        lambda x, i: (np.add.at(x.copy(), i, 1), x.sum())[1],
        lambda x, i: (pjd.vmap(lambda k: x[k])(i), x.sum())[1],
        lambda x, i: pjd.scan(lambda c, k: (c + 1, x[k]), x[0], i)[0],
        lambda x, i: (pjd.scan(lambda c, k: (c + x[k], None), 0.0, i), x.sum())[1],
        lambda x, i: pjd.cond(x[0] > 0, lambda: (x[i], x[0])[1], lambda: x[1]),
        lambda x, i: pjd.checkpoint(lambda x: (x[i], x.sum())[1])(x),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, pjd.grad], ids=["value", "grad"])
def test_an_index_out_of_range_raises_even_if_its_result_is_unused(f, transform):
    x, compiled = np.ones(3), pjd.jit(transform(f))
    expected = compiled(x, np.array([0, -3]))
    for index in (3, -4, 2**62):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(x, np.array([index, 0]))
    assert_same([compiled(x, np.array([0, -3])), x], [expected, np.ones(3)])


@pytest.mark.parametrize(
    "f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0])]
)
@pytest.mark.parametrize("is_used", [True, False])
def test_a_singular_matrix(f, is_used):
    compiled = pjd.jit(pjd.grad(lambda a: (a.sum(), f(a).sum())[is_used]))
    expected = compiled(np.eye(2))
    with pytest.raises(np.linalg.LinAlgError):
        compiled(np.ones((2, 2)))
    assert_same(compiled(np.eye(2)), expected)


@pytest.mark.parametrize("size", [2**21, 2**22])
def test_an_impossible_allocation(size, mode):
    row = np.ones(size)
    for f in (lambda a: a * row, lambda a: np.cumsum(a * row)[-1]):
        with pytest.raises(MemoryError):
            mode(pjd.vmap(f))(row)
    assert pjd.grad(np.sin)(0.0) == 1


def nested(depth, leaf=2.0):
    return functools.reduce(lambda tree, i: [tree] if i % 2 else {"k": tree}, range(depth), leaf)


def test_tree_depth(mode):
    square = mode(pjd.grad(lambda tree: pjd.tree.leaves(tree)[0] ** 2))
    assert square(nested(200)) == nested(200, 4.0)
    (cycle := []).append(cycle)
    for tree in (nested(210), nested(100_000), cycle):
        with pytest.raises(ValueError, match=r"(?s)more than 200 levels.*test_limits.py"):
            square(tree)


def test_depth_between_the_languages():
    identity = pjd.julia.function("identity")
    deepest = functools.reduce(lambda tree, _: [tree, "leaf"], range(200), None)
    assert identity(deepest) == deepest
    with pytest.raises(ValueError, match="more than 200 levels"):
        identity(nested(100_000))
    for source in (
        "let a = Any[]; push!(a, a) end",
        "foldl((a, _) -> Any[a], 1:10^6; init=[])",
        "grad(x -> 1.0, foldl((a, _) -> Any[a], 1:10^6; init=[1.0]))",
    ):
        with pytest.raises(JuliaError, match="levels deep"):
            pjd.julia.eval(source)


def test_trace_length(monkeypatch, mode):
    def endless(x):
        while True:
            x = np.sin(x)

    monkeypatch.setattr(tape, "MAX_TRACE_LENGTH", 1000)
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)1,000 operations.*np.sin\(x\).*scan"):
        mode(pjd.grad(endless))(1.0)


def test_a_trace_that_is_too_long_says_why_its_loop_is_not_compiled(monkeypatch, mode):
    def step(x):
        print(end="")
        return np.sin(x)

    def chatty(x):
        for _ in range(10**9):
            x = step(x)

    monkeypatch.setattr(tape, "MAX_TRACE_LENGTH", 1000)
    with pytest.raises(
        pjd.DifferentiationError, match=r"(?s)for _ in range.*since it calls print.*print\(end"
    ):
        mode(pjd.grad(chatty))(1.0)


@pytest.mark.parametrize("limit", ["MAX_OPEN_OPERATIONS", "MAX_OPEN_STEPS"])
def test_a_loop_that_is_not_compiled_goes_on_only_if_it_is_known_to_fit(monkeypatch, mode, limit):
    taken = []

    def f(x, steps):
        for i in steps():
            print(end="")
            taken.append(i)
            x = x * 1.001
        return x

    monkeypatch.setattr(limits, limit, 200)
    assert mode(pjd.grad(lambda x: f(x, lambda: range(1000))))(1.0) == pytest.approx(1.001**1000)
    for steps, cause in ((lambda: range(10**8), "would pass"), (itertools.count, "unknown length")):
        taken.clear()
        with pytest.raises(pjd.DifferentiationError, match=f"(?s){cause}.*is not compiled"):
            mode(pjd.grad(lambda x, steps=steps: f(x, steps)))(1.0)
        assert max(taken, default=0) < 300


def test_a_trace_that_is_too_long_is_tried_again_only_if_its_data_made_it_so(monkeypatch, capsys):
    data = np.ones(2000)

    def of_argument(x):
        print("started")
        for i in range(len(data)):
            x = np.sin(x) + data[i]
            print(end="")
        return x

    def of_data(x):
        total = 0.0
        for i in range(len(data)):
            total += data[i]
            print(end="")
        return total * x

    monkeypatch.setattr(tape, "MAX_TRACE_LENGTH", 1000)
    with pytest.raises(pjd.DifferentiationError, match="1,000 operations"):
        pjd.jit(pjd.grad(of_argument))(1.0)
    assert capsys.readouterr().out == "started\n"
    assert pjd.jit(pjd.grad(of_data))(1.0) == 2000


def test_trace_length_in_julia():
    usual = julia("PyJDiff.IR.MAX_TRACE_LENGTH[]")
    julia("PyJDiff.IR.MAX_TRACE_LENGTH[] = 1000")
    try:
        with pytest.raises(pjd.DifferentiationError, match="1000 operations"):
            pjd.julia.eval("grad(x -> (while true; x = sin(x); end), 1.0)")
    finally:
        julia(f"PyJDiff.IR.MAX_TRACE_LENGTH[] = {usual}")


HOSTILE = ['$(exit(7))"\\', "'; exit(7) #\n=#", "$\\frac{$", "<b>&</svg>", "address", "\x01é\u2028"]


def test_names_and_keys_stay_text(tmp_path, compiled_tier):
    namespace = {"np": np}
    source = "def f(p): return sum(np.sum(np.exp(v) * v) for v in p.values())"
    exec(compile(source, "".join(HOSTILE).replace("/", ""), "exec"), namespace)
    f, params = namespace["f"], {key: np.zeros(2) for key in HOSTILE}
    f.__name__ = f.__qualname__ = HOSTILE[0]
    assert_same(pjd.jit(pjd.grad(f))(params), {key: np.ones(2) for key in HOSTILE})
    for value in (dict(zip(HOSTILE, HOSTILE)), HOSTILE, dict(enumerate(HOSTILE))):
        assert pjd.julia.function("identity")(value) == value
    program = pjd.trace(f, params)
    assert "address" in str(program)
    program.plot(tmp_path / "picture.svg")
    tags = {
        element.tag.partition("}")[2]
        for element in xml.etree.ElementTree.parse(tmp_path / "picture.svg").iter()
    }
    assert "svg" in tags and "b" not in tags


def test_damaged_programs_and_messages():
    command = [sys.executable, "ir/fuzzing.py", "0", "200"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, (done.stdout.split()[-1:], done.stderr)
    ran, refused, slope = map(float, done.stdout.split()[-3:])
    assert ran > 30 and refused > 30 and slope == 6
