"""The CuPy executor with no GPU: its kernels on the host and in NVRTC, and its use of CuPy."""

import functools
import os
import re
import subprocess
import sys

import cases
import cuda_host
import cupy
import gpu_recurrent
import numpy as np
import nvrtc
import pytest
from cupy._machine import machine
from helpers import ROOT, assert_same, run_python
from program_checks import SLACK, assert_agree
from pyjdiff._gpu.executor import Executor
from random_programs import random_program
from test_random_programs import define
from workloads import RECURRENT, WORKLOADS

import pyjdiff as pjd
from pyjdiff._gpu import compiling
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import IR, ArrayType, Statement
from pyjdiff._transforms.running.devices import executor_for
from pyjdiff._transforms.snapshot import Call

RUN = ROOT / "tests" / "gpu" / "run.py"


def test_the_gpu_command_passes_with_no_julia_and_no_dependencies(tmp_path):
    for name in "bytecode", "platformdirs", "rattler", "juliapkg", "scipy", "pytest":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYJDIFF_JULIA": "/no/julia"}
    command = [sys.executable, RUN, "--stand-in", "program-", "executor-", "kernel-ctc-float32"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"program-{name} passed" in done.stdout for name in cases.CASES)


@pytest.mark.parametrize(
    ("sanitizer", "names"), [("address", ["shapes", "repeats"]), ("thread", ["mixture"])]
)
def test_generated_kernels_are_clean(sanitizer, names):
    command = [sys.executable, RUN, "--stand-in", *[f"program-{name}" for name in names]]
    done = cuda_host.run_sanitized(sanitizer, command, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["table-float64", "control", "loops", "layers", "mixture", "heat"])
def test_the_saved_programs_give_what_julia_does(name):
    """So NumPy, which is the oracle on a GPU, is itself checked."""
    f, args = cases.CASES[name]()
    assert_agree(cases.saved(name)(*args), pjd.jit(f)(*args), SLACK.get(name, 1))


def test_the_table_holds_every_primitive_that_needs_no_scipy():
    covered = {s.op for s in cases.saved("table-float64")._program.statements}
    optimised_away = {"identity", "stop_gradient", "barrier"}
    assert {op for op in cases.ROWS if op in PRIMITIVES} - optimised_away <= covered


def source_of(program):
    return Executor(program, 0).kernels.source()


def assert_compiles(program, architecture, *options):
    source, options = source_of(program), (*compiling.EXACT_OPTIONS, *options)
    kernels = nvrtc.compile_cubin(source, (), architecture, options, ftz=False)
    assert len(kernels) == source.count("__global__") > 0


@pytest.mark.parametrize("make", WORKLOADS)
def test_the_kernels_of_a_workload_compile(make):
    """At its full size, as the optimiser emits them today. Those of `ode` repeat at each step."""
    objective, args = make(np, cases.WORKLOAD_SCALE if make.__name__ == "ode" else 1)
    program = pjd.trace(pjd.value_and_grad(objective), *args)._executable.optimised()
    for architecture in nvrtc.ARCHITECTURES:
        assert_compiles(program, architecture)


@pytest.mark.parametrize(
    "name", [*RECURRENT, "table-float32", "edges", "complex_numbers", "steps", "repeats"]
)
def test_the_kernels_of_a_saved_program_compile(name):
    for architecture in nvrtc.ARCHITECTURES if name in RECURRENT else ["sm_90"]:
        assert_compiles(cases.saved(name)._program, architecture, "--Ofast-compile=max")


def counts_of(f, *args):
    args = pjd.to_device(args, 0)
    f(*args)
    machine.reset()
    result = f(*args)
    return dict(machine.counts), result


def unrolled(f, *args):
    program = pjd.trace(f, *args)
    assert "nest" not in str(program)
    return program._executable.optimised()


def test_steps_that_differ_in_a_number_share_kernels():
    def kernels(steps, rate):
        def f(k, y):
            for i in range(steps):
                y = y + rate * (np.sin(0.01 * i) * k - y * np.sum(y * y))
            return np.sum(y**2)

        return source_of(unrolled(pjd.grad(f), np.ones(50), np.ones(50)))

    assert kernels(100, 0.01).count("__global__") < 30
    assert kernels(10, 0.01) == kernels(10, 0.03)


def test_steps_that_differ_in_size_share_kernels():
    def kernels(size):
        def substitute(a, b):
            x = np.zeros(size)
            for i in range(size):
                x[i] = (b[i] - np.sum(a[i, :i] * x[:i])) / a[i, i]
            return x

        return source_of(unrolled(substitute, np.eye(size), np.ones(size))).count("__global__")

    assert kernels(60) < 25
    assert re.search(r"const int n0", source_of(cases.saved("steps")._program))


def test_additions_to_one_place_are_a_tree():
    """Its shape shows in the rounding: one thread that added in turn would lose every 1."""
    count = 32**3 + 5
    terms, places = np.r_[2.0**53, np.zeros(31), np.ones(count - 32)], np.zeros(count, int)
    f = pjd.jit(lambda places, terms: np.bincount(places, terms, 1))
    assert abs(int(f(*pjd.to_device((places, terms), 0)).get()[0]) - 2**53 - (count - 32)) <= 1


def test_only_singular_matrices_take_an_svd(monkeypatch):
    shapes, svd = [], cupy.linalg.svd
    monkeypatch.setattr(cupy.linalg, "svd", lambda a: shapes.append(a.shape) or svd(a))
    f = pjd.jit(pjd.grad(lambda a: np.sum(np.linalg.det(a))))
    for last, taken in (4.0, []), (0.0, [(1, 3, 3)]):
        a = np.array([np.eye(3), np.diag([2, 3, last])])
        expected = [np.eye(3), np.diag([3 * last, 2 * last, 6])]
        np.testing.assert_allclose(f(pjd.to_device(a, 0)).get(), expected, atol=1e-14)
        assert shapes == taken
    a[1, 0, 1] = np.nan
    assert_agree(f(pjd.to_device(a, 0)), np.array([np.eye(3), np.full((3, 3), np.nan)]))
    assert shapes == taken


def test_another_order_of_eigenvalues_is_no_tie():
    a = np.array([[1.0, 2, 3], [0, 5, 6], [0, 0, 9]])
    program = pjd.trace(pjd.grad(lambda a: np.sum(np.abs(np.linalg.eigvals(a)) ** 2)), a)
    assert_agree(program(pjd.to_device(a, 0)), 2 * a.T, slack=100)


def test_the_stand_in_has_another_order_of_eigenvalues():
    a = np.diag(np.arange(5.0))
    values, vectors = (x.get() for x in cupy.linalg.eig(cupy.asarray(a)))
    assert all(values != np.linalg.eigvals(a))
    np.testing.assert_allclose(a @ vectors, vectors * values)


@pytest.mark.parametrize(("name", "most"), [("tiny", 1), ("logsumexp", 9), ("rosenbrock", 4)])
def test_workloads_are_fused(name, most):
    counts, _ = counts_of(cases.saved(name), *cases.CASES[name]()[1])
    assert counts.keys() == {"launch"} and counts["launch"] <= most


def test_equal_groups_share_a_kernel():
    executor, args = Executor(cases.saved("heat")._program, 0), cases.CASES["heat"]()[1]
    counts, _ = counts_of(cases.saved("heat"), *args)
    assert executor.kernels.source().count("__global__") < counts["launch"] / 10


@pytest.mark.parametrize(("shape", "calls"), [((70, 2, 70), 2), ((700, 2, 9), 3)])
def test_products_copy_no_operand(shape, calls):
    a = np.random.default_rng(0).normal(size=shape)
    f = lambda a: (a[:, 0].T @ a[:, 1], a.transpose(1, 2, 0) @ a.swapaxes(0, 1))
    counts, result = counts_of(pjd.jit(f), a)
    assert counts == {"library": calls}
    assert_same(pjd.to_device(result, "cpu"), f(a))


def test_buffers_are_updated_in_place_and_freed():
    def f(x):
        y = x.copy()
        for i in range(20):
            y[i] += x[-i]
        for _ in range(10):
            y = np.sin(y[::-1])
        return y, y, x

    x, compiled = np.arange(1000.0), pjd.jit(f)
    compiled(given := pjd.to_device(x, 0))
    machine.reset()
    before, results = machine.bytes_in_use, compiled(given)
    assert machine.peak_bytes - before <= 4 * x.nbytes
    assert len({array.data.ptr for array in (given, *results)}) == 4
    assert_same(pjd.to_device(results, "cpu"), f(x))


def test_a_checkpoint_saves_memory():
    def block(x):
        for _ in range(6):
            x = np.sin(x[::-1])
        return x

    def peak(wrap):
        f = pjd.jit(
            pjd.grad(lambda x: np.sum(functools.reduce(lambda y, _: wrap(block)(y), range(8), x)))
        )
        f(x := pjd.to_device(np.ones(1000), 0))
        machine.reset()
        before, _ = machine.bytes_in_use, f(x)
        return machine.peak_bytes - before

    assert peak(pjd.checkpoint) < peak(lambda f: f) / 2


def is_traceable(program):
    source, x = program
    try:
        pjd.vjp(define(source), x)
    except pjd.DifferentiationError as error:
        assert "overlaps its target" in str(error)
        return False
    return True


def test_random_programs(request):
    """Views, writes and aliasing, twenty programs to a module."""
    first, count = (request.config.getoption(name) for name in ("--first-program", "--programs"))
    for start in range(first, first + count // 8, 20):
        sources, points = zip(*filter(is_traceable, map(random_program, range(start, start + 20))))
        gradients = [pjd.value_and_grad(define(source), has_aux=True) for source in sources]
        f = pjd.jit(lambda xs, gradients=gradients: [g(x) for g, x in zip(gradients, xs)])
        f(on_device := pjd.to_device(points, 0))
        counts, results = counts_of(f, on_device)
        assert counts["launch"] and "upload" not in counts
        assert_agree(results, f(points), slack=1e4)


def test_a_primitive_with_no_implementation_is_named():
    vector = ArrayType(np.dtype(float), (3,))
    statements = [
        Statement(op, args, (), vector, ("f.py", 7))
        for op, args in [("input", ()), ("novel", (0,))]
    ]
    with pytest.raises(
        pjd.DifferentiationError, match=r"holds novel, which cannot run on a GPU.\s+at f.py:7"
    ):
        executor_for(IR(tuple(statements), 1, vector), 0)


def test_strided_arguments():
    x = np.arange(12.0).reshape(3, 4)
    f = pjd.jit(lambda x: x * np.arange(x.shape[1]))
    for view in lambda x: x.T, lambda x: x[::-1, 1:]:
        assert_same(f(view(pjd.to_device(x, 0))).get(), f(view(x)))


def test_a_loop_ends_after_a_failed_check():
    def f(x, place):
        return pjd.while_loop(lambda total: total < 3, lambda total: total + x[place], 0.0)

    program, x = pjd.trace(f, np.arange(2.0), np.array(1)), np.arange(2.0)
    with pytest.raises(IndexError):
        program(*pjd.to_device((x, np.array(2)), 0))


def test_a_captured_loop_is_not_entered_after_a_failed_check():
    def f(x, place):
        step, total = x[place], 0.0
        while total < 3000:
            total += step
        return total

    x = np.array([1.0, 0.0])
    program = pjd.trace(f, x, np.array(0))
    assert "nest(" in str(program)
    with pytest.raises(IndexError):
        program(*pjd.to_device((x, np.array(2)), 0))


def test_the_benchmarks_programs_take_its_arguments():
    for name, (_, args) in gpu_recurrent.programs().items():
        cases.saved(name)._check(Call(args, {}))


def test_against_the_real_cupy():
    assert cupy.__version__.endswith("+standin")
    done = run_python("import sys; sys.path.append('gpu'); import real_cupy; real_cupy.main()")
    assert done.returncode == 0, done.stdout + done.stderr
