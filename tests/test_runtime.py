"""Finding Julia, and living in one process with it."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, julia, run_python

import pyjdiff as pjd
from pyjdiff._bridge import install
from pyjdiff._bridge.failures import JuliaError

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")


def test_import_starts_nothing():
    done = run_python("""
        import sys, threading, pyjdiff
        print("pyjdiff._bridge.startup" in sys.modules, threading.active_count())
    """)
    assert done.stdout.split() == ["False", "1"]


@posix_only
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "does not exist"),
        ("exit 3", "is not a working Julia"),
        ("printf '1.10.4\\n/bin\\n/lib'", "is Julia 1.10.4 and not 1.12"),
    ],
)
def test_missing_or_unsuitable_julia(script, cause, tmp_path):
    named = tmp_path / "julia"
    if script is not None:
        named.write_text(f"#!/bin/sh\n{script}\n")
        named.chmod(0o755)
    done = run_python(f"""
        import os, pyjdiff as pjd
        usual = os.environ.get("PYJDIFF_JULIA", "")
        os.environ["PYJDIFF_JULIA"] = {str(named)!r}
        try:
            pjd.grad(lambda x: x * x)(3.0)
        except RuntimeError as error:
            print(error)
        os.environ["PYJDIFF_JULIA"] = usual
        print(pjd.grad(lambda x: x * x)(3.0))
    """)
    first, line, *_, way_out, next_call = done.stdout.splitlines()
    assert cause in first and str(named) in first
    assert line == "  at <string>:6" and "unset it" in way_out
    assert next_call == "6.0"


def use_installer(monkeypatch, script):
    for name in ("_FROM_CONDA_FORGE", "_FROM_JULIALANG"):
        monkeypatch.setattr(install, name, script)


def test_install_says_what_it_does_and_recovers_from_failure(tmp_path, monkeypatch, capsys):
    use_installer(
        monkeypatch, "import os, sys; os.makedirs(sys.argv[1]); print('no route'); exit(1)"
    )
    with pytest.raises(RuntimeError, match=r"(?s)failed: no route.*test_runtime.py.*PYJDIFF_JULIA"):
        install.installed_julia(tmp_path, "1.12")
    assert "one-time set-up: installing Julia 1.12" in capsys.readouterr().err
    use_installer(monkeypatch, "import os, sys; os.makedirs(sys.argv[1]); print(sys.argv[1])")
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(install.installed_julia, [tmp_path] * 3, ["1.12"] * 3))
    assert found == {str(tmp_path / "julia-1.12")}
    assert capsys.readouterr().err.count("installing") == 1


def test_julia_error_is_a_python_exception():
    with pytest.raises(JuliaError, match="DomainError"):
        julia("sqrt(-1.0)")
    assert pjd.grad(np.exp)(0.0) == 1.0


def test_threads_with_garbage_collection():
    shared = pjd.jit(pjd.grad(lambda x: np.sum(x**2)))

    def work(size):
        x = np.arange(float(size))
        for _ in range(30):
            assert_same([shared(x), pjd.grad(lambda y: y @ y)(x)], [2 * x, 2 * x])
        return julia("GC.gc(false); 1")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 9))) == ["1"] * 8


@posix_only
def test_first_use_from_a_thread_leaves_signals_to_python():
    done = run_python("""
        import os, signal, threading, time, pyjdiff as pjd
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        square = pjd.grad(lambda x: x * x)
        thread = threading.Thread(target=square, args=(1.0,))
        thread.start()
        thread.join()
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(20)
        except KeyboardInterrupt:
            print(square(2.0), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(20)
    """)
    assert (done.stdout, done.returncode) == ("4.0\n", -signal.SIGTERM)


@posix_only
def test_fork_is_refused_and_exit_status_is_kept():
    done = run_python("""
        import os, sys, pyjdiff as pjd
        square = pjd.jit(pjd.grad(lambda x: x * x))
        square(1.0)
        if os.fork() == 0:
            try:
                square(2.0)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        sys.exit(int(square(3.5)))
    """)
    assert "'spawn'" in done.stdout and done.returncode == 7


@posix_only
def test_streams_and_signal_handlers_are_left_alone():
    done = run_python("""
        import faulthandler, os, signal, time, pyjdiff as pjd
        from helpers import julia
        square, seen = pjd.jit(pjd.grad(lambda x: x * x)), set()
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
        for number in numbers:
            signal.signal(number, lambda number, _: seen.add(square(float(number)) / 2))
        square(1.0)
        faulthandler.enable()
        for number in numbers * 20:
            os.kill(os.getpid(), number)
        julia('sleep(0.01); println("from Julia")')
        print(seen == set(numbers), os.get_blocking(1), os.get_blocking(2))
    """)
    assert done.stdout == "from Julia\nTrue True True\n"


@posix_only
@pytest.mark.parametrize("delay", [0.1, 0.3, 0.5])
def test_interrupted_start_can_be_tried_again(delay):
    done = run_python(f"""
        import signal, time, pyjdiff as pjd
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, {delay})
            pjd.grad(lambda x: x * x)(1.0)
            time.sleep(5)
        except KeyboardInterrupt:
            print(pjd.grad(lambda x: x * x)(2.0))
    """)
    assert done.stdout == "4.0\n"
