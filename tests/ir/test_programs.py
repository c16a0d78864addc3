"""`trace`, and the IR as text and as JSON."""

import json

import numpy as np
import pytest
import scipy.special
from helpers import ROOT, assert_same, julia

import pyjdiff as pjd
from pyjdiff._ir.program import IR, ArrayType, Statement
from pyjdiff._ir.serialisation import decode, encode
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._transforms.running.executable import Executable

X = np.array([0.5, -1.5, 2.0])


def sine_energy(x):
    unused = np.exp(x)  # noqa: F841
    return np.sum(np.sin(x) * np.sin(x))


def test_printing_shows_optimised_statements_with_their_lines():
    line = sine_energy.__code__.co_firstlineno + 2
    assert str(pjd.trace(sine_energy, X)).splitlines() == [
        "program(%1: float64[3]):",
        f"  %2: float64[3] = sin(%1)  # test_programs.py:{line}",
        f"  %3: float64[3] = multiply(%2, %2)  # test_programs.py:{line}",
        f"  %4: float64[] = reduce_sum(%3, [0])  # test_programs.py:{line}",
        "  return %4",
    ]
    assert f"cos(%1)  # test_programs.py:{line}" in str(pjd.trace(pjd.grad(sine_energy), X))


def test_calling_a_program():
    program = pjd.trace(pjd.grad(lambda p: sine_energy(p["x"])), {"x": X})
    assert_same(program({"x": X[::-1]}), {"x": np.sin(2 * X[::-1])})
    with pytest.raises(TypeError, match=r"takes \({'x': float64\[3\]},\), not .*float64\[2\]"):
        program({"x": X[:2]})


def test_program_checks_its_guards(mode):
    program = pjd.trace(lambda x: x**2 if x > 0 else -x, 1.0)
    slope = mode(pjd.grad(program))
    assert (program(3.0), slope(3.0)) == (9.0, 6.0)
    for f in (program, slope):
        with pytest.raises(pjd.DifferentiationError, match="another path"):
            f(-1.0)


def test_frozen_result_is_not_differentiated_as_a_constant():
    program = pjd.trace(lambda x: np.sum(scipy.special.mathieu_a(1, x)), X)
    with pytest.raises(pjd.DifferentiationError, match="no rule"):
        pjd.grad(program)(X)


def test_round_trip_through_json_and_julia():
    scope = {"np": np}
    source = "f = lambda x, y: np.sum(np.where(x > -np.inf, x[::-1] * np.float32(0.1), 0))"
    exec(compile(source, 'odd "name" \\ é\n.py', "exec"), scope)
    program = pjd.trace(pjd.grad(scope["f"], (0, 1)), X.astype("f4"), X)
    for ir in (program._snapshot.program, program._executable.optimised()):
        assert decode(json.loads(json.dumps(encode(ir)))) == ir
        assert_same(Executable(ir)(X.astype("f4"), X), (np.full(3, 0.1, "f4"), np.zeros(3)))
    assert ('odd "name" \\ é\n.py', 1) in [statement.source for statement in ir.statements]


def test_version_1_of_the_format_opens():
    document = json.loads((ROOT / "tests/data/program-v1.json").read_text())
    assert_same(Executable(decode(document))(X), (np.sin(2 * X),))
    with pytest.raises(ValueError, match="format 2"):
        decode(document | {"version": 2})


VECTOR = ArrayType(np.dtype("f8"), (3,))


@pytest.mark.parametrize(
    ("op", "args", "params", "type_", "message"),
    [
        ("slice", (0,), ((1,), (1,), (3,)), VECTOR, "reaches outside"),
        ("sin", (0,), (), VECTOR._replace(shape=(30,)), r"gives float64\[3\]"),
        ("sin", (1,), (), VECTOR, "not yet defined"),
        ("sine", (0,), (), VECTOR, "not a primitive"),
        ("add", (0,), (), VECTOR, "number of operands"),
        ("reshape", (0,), (3,), VECTOR, "wrong type"),
    ],
)
def test_julia_rejects_ill_typed_programs(op, args, params, type_, message):
    first, second = Statement("input", (), (), VECTOR, ("", 0)), (op, args, params, type_, ("", 0))
    with pytest.raises(JuliaError, match=message):
        Executable(IR((first, Statement(*second)), 1, type_))


def test_devices_are_part_of_the_type():
    on_gpu = VECTOR._replace(device="cuda:0")
    executable = Executable(IR((Statement("input", (), (), on_gpu, ("", 0)),), 0, on_gpu))
    assert "float64[3]@cuda:0" in executable.text()
    with pytest.raises(JuliaError, match="array on cuda:0"):
        executable(X)


def test_the_verifier_runs_in_these_tests():
    """`tests/julia/passes.jl` has the faults that it finds."""
    broken = "PyJDiff.Passes.Pass(:sample, identity, _ -> true)"
    julia(f"push!(PyJDiff.Passes.PASSES, {broken}); nothing")
    try:
        with pytest.raises(RuntimeError, match="The pass sample has broken a program"):
            pjd.jit(lambda x: x * 0.731)(np.ones(3))
    finally:
        julia("pop!(PyJDiff.Passes.PASSES); nothing")
