"""Hot kernels as object code, which later processes link instead of compiling."""

import json
import os

import numpy as np
import pytest
from helpers import julia, run_python
from tiers import TIERS, executor_settings

import pyjdiff as pjd

X = np.linspace(0.1, 2, 700)


@pytest.fixture(autouse=True)
def needs_object_code():
    if julia("PyJDiff.CPU.HAS_OBJECT_CODE") != "true":
        pytest.skip("kernels are not cached on this platform")


def run_anew(folder, f=lambda x: np.exp(x) * x + 1, **settings):
    """`f(X)`, with no kernel in memory. The answer is whether anything was compiled."""
    cache = {"KERNEL_FOLDER": json.dumps(str(folder)), "MAX_CACHED_KERNELS": 100}
    with executor_settings(**TIERS["compiled"] | cache | settings):
        before = julia("PyJDiff.CPU.WORKSPACE.kernel_worlds")
        np.testing.assert_allclose(pjd.jit(f)(X), f(X), rtol=1e-13)
        return julia("PyJDiff.CPU.WORKSPACE.kernel_worlds") != before


def test_a_second_process_compiles_nothing_and_has_the_same_results(tmp_path):
    source = f"""
        import hashlib, sys, numpy as np, pyjdiff as pjd
        from pyjdiff._runtime import libjulia, startup
        libjulia._OPTIONS += ("--trace-compile=stderr",)
        startup.kernel_folder = lambda _: {str(tmp_path)!r}
        f = pjd.jit(pjd.value_and_grad(lambda x: np.sum(np.sin(x * x) * np.tanh(x) / (x + 2))))
        x = np.random.default_rng(0).random(300_000)
        for _ in range(100):
            value, gradient = f(x)
            print(value.hex(), hashlib.sha256(gradient).hexdigest())
        print("end of calls", file=sys.stderr)
        from helpers import executables, julia
        print(executables(f)[0].statistics()["compiled_loops"] > 0)
        print(julia("PyJDiff.CPU.WORKSPACE.kernel_worlds"))
    """
    first, second = run_python(source), run_python(source)
    *results, compiled = first.stdout.splitlines()
    assert results[-1] == "True" and compiled != "0"
    assert second.stdout.splitlines() == [*results, "0"]
    assert second.stderr.startswith("end of calls")  # Julia names each method that it compiles


DAMAGE = {
    "empty": lambda contents, other: b"",
    "cut short": lambda contents, other: contents[:-100],
    "one bit": lambda contents, other: (
        contents[:-999] + bytes([contents[-999] ^ 1]) + contents[-998:]
    ),
    "another kernel's": lambda contents, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_written_again(damage, tmp_path):
    run_anew(tmp_path / "other", lambda x: np.exp(x) * x - 1)
    assert run_anew(tmp_path / "own")
    (path,), (other,) = (tmp_path / "own").iterdir(), (tmp_path / "other").iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert run_anew(tmp_path / "own")
    assert not run_anew(tmp_path / "own")


def test_a_cache_that_cannot_be_written_means_compiling(tmp_path):
    (tmp_path / "file").touch()
    assert run_anew(tmp_path / "file") and run_anew(tmp_path / "file")
    run_anew(tmp_path / "kernels")
    (path,) = (tmp_path / "kernels").iterdir()
    path.unlink()
    path.mkdir()
    assert run_anew(tmp_path / "kernels")
    assert list((tmp_path / "kernels").iterdir()) == [path]


def test_another_processor_has_files_of_its_own(tmp_path):
    run_anew(tmp_path)
    name = julia("Sys.CPU_NAME")
    julia('setglobal!(Sys, :CPU_NAME, "another")')
    try:
        assert run_anew(tmp_path)
    finally:
        julia(f'setglobal!(Sys, :CPU_NAME, "{name}")')
    assert not run_anew(tmp_path)


def test_the_files_that_were_used_longest_ago_are_deleted(tmp_path):
    run_anew(tmp_path)
    (used,) = tmp_path.iterdir()
    os.utime(used, (0, 0))
    for age in range(1, 8):
        (tmp_path / str(age)).touch()
        os.utime(tmp_path / str(age), (age, age))
    assert not run_anew(tmp_path)
    run_anew(tmp_path, lambda x: np.exp(x) * x - 1, MAX_CACHED_KERNELS=4)
    names = {path.name for path in tmp_path.iterdir()}
    assert len(names) == 3 and {used.name, "7"} < names


def test_a_redefined_scalar_function_reaches_kernels_and_not_the_cache(tmp_path):
    run_anew(tmp_path, lambda x: np.sqrt(x) * x)
    stored = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = run_python(f"""
        import numpy as np, pyjdiff as pjd
        from helpers import julia
        from pyjdiff._runtime import startup
        startup.kernel_folder = lambda _: {str(tmp_path)!r}
        julia("PyJDiff.CPU.COMPILE_AFTER[] = 0")
        f, x = pjd.jit(lambda x: np.sqrt(x) * x), np.full(700, 4.0)
        print(f(x)[-1], julia("PyJDiff.CPU.WORKSPACE.kernel_worlds"))
        julia("PyJDiff.Math.numpy_sqrt(x::Float64) = -x")
        print(f(x)[-1], pjd.jit(lambda x: np.sqrt(x) - x)(x)[-1])
    """)
    assert done.stdout.split() == ["8.0", "0", "-16.0", "-8.0"]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == stored


@pytest.mark.parametrize(
    ("body", "links"),
    [
        ("unsafe_store!(p, 1.5 * unsafe_load(p) + 0.1)", True),
        ("foreach(i -> unsafe_store!(p, 0.0, i), 1:n)", True),  # memset
        ("unsafe_store!(p, $(Ref(1.0))[])", False),
        ("unsafe_store!(p, @noinline sin(unsafe_load(p)))", False),
        ("unsafe_store!(p, Threads.threadid())", False),
        ("n < 0 && error()", False),
    ],
)
def test_only_self_contained_code_is_linked(body, links):
    answer = julia(f"""
        let f = (@eval (p, n) -> ({body}; nothing)), CPU = PyJDiff.CPU
            CPU.link_object(CPU.object_code(f, Core.svec(Ptr{{Float64}}, Int))) != C_NULL
        end
    """)
    assert answer == str(links).lower()


@pytest.mark.parametrize("is_linked", [True, False])
def test_segments_pass_values_on(is_linked, tmp_path):
    def f(x):
        rows = x.reshape(7, 100)
        level = rows[:, :1]
        waves = np.sin(rows * level) * level + np.arctan2(np.cos(rows), level)
        return np.sum(np.tan(waves / 9) * rows + level, axis=1)

    assert run_anew(tmp_path, f, **({} if is_linked else {"STOCK_GENERATION": 0}))
    assert any(tmp_path.iterdir()) == is_linked
