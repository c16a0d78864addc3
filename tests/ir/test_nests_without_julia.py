"""Captured loops in files, in NumPy, under `debug_nans`, and inside other statements."""

import collections
import math
import random
import re

import numpy as np
import pytest
from helpers import ROOT, assert_same, finite_differences, run_python
from looping_models import FORCING, MODELS, POINT, branching, instructions_in, stencil
from primitive_operands import SPECIAL
from test_saved_programs import REPLACEMENTS, places_in

import pyjdiff as pjd
from pyjdiff._ir.declarations import DECLARATIONS, RESULT_DTYPES, having
from pyjdiff._ir.nests import evaluation
from pyjdiff._ir.nests.code import NONE, Code, Instruction
from pyjdiff._ir.picture.graph import graph_of
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import ArrayType, TupleType, one_statement
from pyjdiff._ir.saved import container
from pyjdiff._ir.saved.checking import Newer, read_program
from pyjdiff._ir.saved.code_checking import INSTRUCTIONS, check_code
from pyjdiff._ir.saved.inference import Malformed
from pyjdiff._ir.saved.interpreting import interpret
from pyjdiff._runtime import calls
from pyjdiff._runtime.failures import JuliaError

SAMPLE = ROOT / "tests" / "data" / "program-v2.pjd"
OTHER = POINT * 1.03
BOOL, INT, FLOAT = map(np.dtype, (bool, np.int64, float))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.pjd"


def reloaded(path, f, *args):
    pjd.trace(f, *args).save(path)
    program = pjd.load(path)
    assert "steps" in instructions_in(program._program)
    return program


def assert_is_of(model, value, gradient):
    np.testing.assert_allclose(value, model(OTHER), rtol=1e-12)
    expected = finite_differences(model, OTHER, 1e-6)
    np.testing.assert_allclose(gradient, expected, atol=1e-7 * abs(expected).max())


def test_the_sample_of_version_2():
    program = pjd.load(SAMPLE)
    assert SAMPLE.read_bytes()[8] == 2
    assert INSTRUCTIONS - having("elementwise") - instructions_in(program._program) <= {
        "stop_gradient"
    }
    for model, results in zip(MODELS, program(OTHER), strict=True):
        assert_is_of(model, *results)


def test_it_runs_with_no_julia_on_either_device():
    done = run_python(f"""
        import sys
        sys.path.insert(0, "cupy_standin/dist-packages")
        import numpy as np, pyjdiff as pjd
        program, point = pjd.load({str(SAMPLE)!r}), np.array({OTHER.tolist()})
        results = program(pjd.to_device(point, 1))
        assert all(gradient.device.id == 1 for _, gradient in results)
        pjd.tree.map(np.testing.assert_allclose, pjd.to_device(results, "cpu"), program(point))
        assert "pyjdiff._runtime.startup" not in sys.modules
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_gradient(model, path, monkeypatch):
    program = reloaded(path, pjd.value_and_grad(model), POINT)
    assert_is_of(model, *program(OTHER))
    assert str(ROOT) not in str(container.read(path)[0])

    pauses, pause = [], evaluation._Machine.pause
    monkeypatch.setattr(evaluation._Machine, "pause", lambda *a: pauses.append(1) or pause(*a))
    monkeypatch.setattr(evaluation, "STACK_BUDGET", 40)
    assert_is_of(model, *program(OTHER))
    assert len(pauses) > 4


def test_saved_batches_and_second_derivatives(path):
    batch = np.stack([POINT, OTHER])
    values, gradients = reloaded(path, pjd.vmap(pjd.value_and_grad(branching)), batch[::-1])(batch)
    assert_is_of(branching, values[1], gradients[1])
    expected = finite_differences(lambda p: pjd.grad(stencil)(p)[1], OTHER)
    np.testing.assert_allclose(
        reloaded(path, pjd.hessian(stencil), POINT)(OTHER)[1], expected, 1e-6
    )


def test_only_a_program_with_a_nest_has_version_2(path):
    for f, version in (np.sin, 1), (branching, 2):
        pjd.trace(f, POINT).save(path)
        assert path.read_bytes()[8:12] == version.to_bytes(4, "little")


def draining(p):
    level = 10.0
    for _ in range(1000):
        level -= p[0]
        total = math.sqrt(level)
    return total


@pytest.mark.parametrize("device", ["cpu", 1])
def test_a_failed_check_names_its_line(device, path):
    program, line = (
        reloaded(path, draining, np.array([0.001])),
        draining.__code__.co_firstlineno + 4,
    )
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s)another path.*step 20\b.*>:{line}\n"):
        program(pjd.to_device(np.array([0.5]), device))


def instruction(op, result=NONE, *args, array=NONE, param=None, blocks=()):
    return Instruction(op, result, args, array, param, blocks, ("model.py", 1))


def run_code(code, *arrays):
    nest = one_statement("nest", code.inputs, TupleType(code.outputs), (check_code(code),))
    return interpret(nest, list(arrays))


def mapped(loop, op, operands, dtype):
    """The elementwise `op`, by a nest."""
    count, size = len(operands), len(operands[0])
    body = [instruction("load", 2 + i, 1, array=i) for i in range(count)]
    body.append(instruction(op, 2 + count, *range(2, 2 + count)))
    body.append(instruction("store", NONE, 2 + count, 1, array=count))
    whole = instruction("literal", 0, param=size), instruction(loop, 1, 0, blocks=(tuple(body),))
    inputs = tuple(ArrayType(x.dtype, x.shape) for x in operands)
    dtypes = INT, INT, *(x.dtype for x in operands), dtype
    return run_code(Code(inputs, (ArrayType(dtype, (size,)),), (), dtypes, whole), *operands)[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("loop", ["for", "each"])
@pytest.mark.parametrize("dtype", list(map(np.dtype, ["f8", "i8", "?", "f4", "c16", "u1"])))
def test_special_values_are_numpys(dtype, loop):
    numbers = SPECIAL if dtype.kind in "fc" else [0, 1, -1, 2, 7, -7, 2**63 - 1, -(2**63)]
    values = np.array(numbers).astype(dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    for op in sorted(op for op, dtypes in RESULT_DTYPES.items() if dtype in dtypes):
        arity = len(DECLARATIONS[op]["operands"])
        second = b & 7 if op == "power" and dtype.kind in "iu" else b
        operands = [np.arange(len(a)) % 3 == 0, a, second][-arity:]
        if op == "power":  # NumPy takes a root of -inf to be NaN for a scalar, and inf in an array
            operands[0] = np.where(a == -np.inf, a[0], a)
        if op == "polygamma":
            operands[0] = np.ones_like(a)
        expected = PRIMITIVES[op](*operands)
        actual = mapped(loop, op, operands, RESULT_DTYPES[op][dtype])
        if expected.dtype.kind in "fc":
            limits = np.finfo(expected.dtype)
            np.testing.assert_allclose(actual, expected, 8 * limits.eps, limits.tiny, err_msg=op)
        else:
            np.testing.assert_array_equal(actual, expected, op)
    for target in BOOL, INT, FLOAT, np.dtype("f4"), np.dtype("c16"):
        expected = PRIMITIVES["cast"](a, target)
        np.testing.assert_array_equal(mapped(loop, "cast", [a], target), expected, strict=True)


def test_deeper_loops_than_python_compiles():
    """Sixty loops of one round, each of which holds a branch, and counts before and after it."""
    depth, block = 60, ()
    add = instruction("accumulate", NONE, 0, array=1)
    for level in range(depth):
        branch = instruction("if", NONE, 1, blocks=(block, ()))
        block = (instruction("for", 2 + level, 0, blocks=((add, branch, add),)),)
    start = instruction("literal", 0, param=1), instruction("literal", 1, param=True)
    end = instruction("load", 2 + depth, array=1), instruction("store", NONE, 2 + depth, array=0)
    number, dtypes = (ArrayType(INT, ()),), (INT, BOOL, *[INT] * (depth + 1))
    assert run_code(Code((), number, number, dtypes, (*start, *block, *end))) == [2 * depth]


def test_a_write_outside_an_array_is_an_error():
    body = instruction("literal", 0, param=3), instruction("store", NONE, 0, 0, array=0)
    with pytest.raises(ValueError, match="reaches outside an array"):
        run_code(Code((), (ArrayType(INT, (3,)),), (), (INT,), body))


def nests_of_the_sample():
    """Each as a program of its own, in JSON."""
    program = container.read(SAMPLE)[0]["program"]
    for op, args, params, type_, source in program["statements"]:
        if op in ("nest", "nest_pullback"):
            inputs = [["input", [], [], program["statements"][i][3], source] for i in args]
            statements = [*inputs, [op, list(range(len(args))), params, type_, source]]
            yield program | {"statements": statements, "output": [len(args), type_]}


def python_accepts(program):
    try:
        read_program(program)
    except Malformed:
        return False
    return True


def julia_accepts(program):
    *inputs, (op, _, params, _, _) = program["statements"]
    try:
        calls.ask("infer", op=op, types=[program["types"][x[3]] for x in inputs], params=params)
    except JuliaError:
        return False
    return True


def test_both_languages_accept_and_reject_the_same_code():
    rng, outcomes = random.Random(0), collections.Counter()
    for program in nests_of_the_sample():
        bodies = [code["body"] for code in program["statements"][-1][2] if type(code) is dict]
        places = [(at, key) for at, key in places_in(bodies) if type(at[key]) is int]
        for parent, key in rng.sample(places, 25):
            before, parent[key] = parent[key], parent[key] + rng.choice([-2, -1, 1, 2])
            is_valid = julia_accepts(program)
            assert python_accepts(program) == is_valid, parent
            parent[key] = before
            outcomes[is_valid] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def test_a_damaged_nest_gives_the_usual_error(path):
    (document, packed), rng, rejected = container.read(SAMPLE), random.Random(0), 0
    data, statements = container.inflate(packed, 10**7), document["program"]["statements"]
    places = list(places_in([s[2] for s in statements if s[0].startswith("nest")]))
    for parent, key in rng.sample(places, 40):
        before, parent[key] = parent[key], rng.choice(REPLACEMENTS)
        container.write(path, document, data)
        parent[key] = before
        try:
            pjd.load(path)
        except ValueError as error:
            assert re.search("does not hold a valid program|from a newer pyjdiff", str(error))
            rejected += 1
    assert rejected > 20


def test_no_text_of_a_file_reaches_python():
    program = next(nests_of_the_sample())
    literal = next(x for x in program["statements"][-1][2][0]["body"] if x[0] == "literal")
    for position in range(len(literal)):
        before, literal[position] = literal[position], "print('text')"
        with pytest.raises(Newer if position == 0 else Malformed):
            read_program(program)
        literal[position] = before


def single(p):
    level = 1.0
    for t in range(300):
        unused = np.where(level < 0, np.sqrt(-level), 0.0)
        level = level * 0.5 + np.log(p[0] + t * p[1]) ** 2 + unused  # blamed
    return level


def in_an_array(p):
    u = np.ones(40)
    for t in range(300):
        logs = np.log(p[0] + t * p[1] + np.arange(40))  # blamed
        u = u * 0.5 + logs
    return np.sum(u)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("f", [single, in_an_array])
def test_debug_nans_names_the_line_in_the_loop(f):
    program = pjd.trace(pjd.value_and_grad(f), np.array([100.5, 1.0]))
    assert "nest(" in str(program)
    message = r"(?s)^log\(-0.5\) is the first.*# blamed"
    with pjd.debug_nans(), pytest.raises(FloatingPointError, match=message):
        program(np.array([100.5, -1.0]))


def with_a_rule(f):
    ruled = pjd.custom_vjp(f)
    ruled.defvjp(pjd.value_and_grad(f), lambda slope, dy: (dy * slope,))
    return ruled


AROUND = {
    "checkpoint": pjd.checkpoint,
    "custom_vjp": with_a_rule,
    "scan": lambda f: (
        lambda p: pjd.scan(lambda c, q: (c + f(q) / 2, None), 0.0, np.stack([p, p]))[0]
    ),
    "cond": lambda f: lambda p: pjd.cond(p[0] > 0, f, np.sum, p),
    "program": lambda f: pjd.trace(f, POINT),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_statement_around_a_captured_loop(name, path):
    f = pjd.value_and_grad(AROUND[name](branching))
    assert_is_of(branching, *f(OTHER))
    assert_is_of(branching, *reloaded(path, f, POINT)(OTHER))


def test_a_root_found_by_a_captured_loop(mode):
    def relax(a):
        x = 1.0
        for t in range(3000):
            x -= 0.1 * (x * x - a) * abs(FORCING[t % 300])
        return x

    assert_same(mode(pjd.grad(pjd.implicit(lambda x, a: x * x - a, relax)))(4.0), 0.25)


def test_its_shapes_and_its_picture():
    program = pjd.trace(pjd.grad(branching), POINT)
    assert pjd.eval_shape(program, POINT).shape == (4,)
    graph = graph_of(program._executable.optimised(), ["p"], [])
    assert ("code", "nest_pullback", "for t in range(300):") in graph.boxes
