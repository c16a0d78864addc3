"""One Julia for pyjdiff and juliacall, whichever starts it."""

import importlib.util
import json
import os
import shlex
import sys
import tomllib
import types
from unittest.mock import Mock

import pytest
from helpers import run_python
from installing import write_files

import pyjdiff as pjd
from pyjdiff._command import main
from pyjdiff._runtime import locate, openssl
from pyjdiff._runtime.locate import find_julia


def exported(lines):
    return dict(shlex.split(line)[1].split("=", 1) for line in lines.splitlines())


@pytest.fixture(scope="module")
def variables():
    """What `pyjdiff juliacall` says to set."""
    if importlib.util.find_spec("juliacall") is None:
        pytest.skip("juliacall is not installed: it is the extra pyjdiff[juliacall]")
    done = run_python("from pyjdiff._command import main; exit(main(['juliacall']))")
    assert done.returncode == 0, done.stderr
    return exported(done.stdout)


@pytest.mark.parametrize("first", ["import juliacall", "pjd.grad(np.sin)(1.0)"])
def test_shared_julia(first, variables, monkeypatch):
    if first == "import juliacall":
        for name, path in variables.items():
            monkeypatch.setenv(name, path)
    done = run_python(f"""
        import numpy as np, pyjdiff as pjd
        from concurrent.futures import ThreadPoolExecutor
        {first}
        from juliacall import Main as jl
        x = np.array([1.0, 2.0])

        def in_a_thread(f, *args):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(f, *args).result()

        share = pjd.julia.function("x -> (GC.gc(); sleep(0.01); global shared = x)")
        assert in_a_thread(share, 5) == jl.shared
        try:
            in_a_thread(pjd.julia.eval, "import Dates, Logging, Printf, Sockets")
        except RuntimeError as error:
            assert {first!r} == "import juliacall" and "only the main thread" in str(error)
        jl.seval("energy(x) = sum(x .^ 2)")
        compiled = pjd.jit(pjd.grad(pjd.julia.function(jl.energy)))
        print(compiled(x), in_a_thread(compiled, x))
        jl.seval("energy(x) = sum(x .^ 3)")
        print(compiled(x))
        jl.seval("using PyJDiff")
        jl.seval("@diffrule energy(x) x dy .* 7 .* x")
        print(compiled(x))
        jl.seval("GC.gc()")

        # Julia code may call Python by either package.
        through_pythoncall = jl.seval('x -> x * pyconvert(Int, pyimport("math").factorial(3))')
        print(pjd.grad(pjd.julia.function(through_pythoncall))(1.0))
        print(jl.seval('grad(pyfunction("numpy", "sin"), 0.0)[2][1]'))
        print(pjd.julia.function("(f, x) -> f(x)")(jl.sum, x))
    """)
    expected = ["[2. 4.] [2. 4.]", "[ 3. 12.]", "[ 7. 14.]", "6.0", "1.0", "3.0"]
    assert (done.stdout.splitlines(), done.returncode) == (expected, 0), done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a shell script")
def test_second_julia_is_refused_before_it_is_loaded(tmp_path):
    """The refusal comes before any code of juliacall's runs, so an empty module stands for it."""
    (tmp_path / "juliacall.py").touch()
    other = tmp_path / "julia"
    other.write_text(f"#!/bin/sh\nprintf '1.12.0\\n/bin\\n{other}'\n")
    other.chmod(0o755)
    done = run_python(f"""
        import os, sys, pyjdiff as pjd
        pjd.julia.eval("1")
        sys.path.insert(0, {str(tmp_path)!r})
        os.environ["PYTHON_JULIACALL_EXE"] = {str(other)!r}
        os.environ["PYTHON_JULIACALL_PROJECT"] = {str(tmp_path)!r}
        try:
            import juliacall
        except ImportError as error:
            print(error)
        print(pjd.julia.eval("1 + 1"))
    """)
    assert "A process holds one Julia" in done.stdout and done.stdout.endswith("2\n"), done.stderr


@pytest.mark.skipif(os.name != "posix", reason="reads a shell's commands")
def test_set_up_lifts_the_cap_that_an_old_openssl_puts_on_julia(tmp_path, monkeypatch, capsys):
    """With the real juliapkg, which installs nothing while it is offline."""
    pytest.importorskip("juliapkg")
    wanted = {"uuid": "458c3c95-2e84-50aa-8efc-19380b2a3a95", "version": "<=python"}
    needs = json.dumps({"julia": "~1.12", "packages": {"OpenSSL_jll": wanted}})
    files = {"juliacall/__init__.py": "", "juliacall/juliapkg.json": needs}
    write_files(tmp_path, files | {"project/LocalPreferences.toml": "[Other]\nkept = 1"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHON_JULIAPKG_OFFLINE", "yes")
    monkeypatch.setenv("PYTHON_JULIAPKG_PROJECT", str(project := tmp_path / "project"))
    monkeypatch.setattr(openssl, "version", lambda: (3, 0))
    assert main(["juliacall"]) == 0
    assert exported(capsys.readouterr().out) == {
        "PYTHON_JULIACALL_EXE": find_julia().executable,
        "PYTHON_JULIACALL_PROJECT": str(project),
    }
    preferences = tomllib.loads((project / "LocalPreferences.toml").read_text())
    assert preferences == {"Other": {"kept": 1}, "PythonCall": {"exe": sys.executable}}


def test_a_juliacall_that_runs_another_version_is_told_the_steps(monkeypatch):
    pjd.julia.eval("1")
    monkeypatch.setitem(sys.modules, "juliacall", types.ModuleType("juliacall"))
    monkeypatch.setattr(locate, "_describe", Mock(side_effect=locate.Unsuitable("is Julia 1.11")))
    with pytest.raises(RuntimeError, match=r"(?s)is running .*1\.11.*Run `pyjdiff juliacall`"):
        find_julia()
