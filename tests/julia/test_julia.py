"""The Julia tests, and the package as a Julia user meets it."""

import os
import re
import select
import subprocess
import time

import pytest
from helpers import ROOT, julia

from pyjdiff._runtime.locate import find_julia
from pyjdiff._runtime.startup import julia_environment


@pytest.fixture
def command():
    julia("nothing")  # installs Julia and compiles the package, if this test comes first
    return [find_julia().executable, "--startup-file=no"]


def test_julia_suite(command):
    # Through the file that Pkg.test() runs. Most of the time goes into compiling the tests.
    command += ["--optimize=0", str(ROOT / "test/runtests.jl")]
    done = subprocess.run(command, env=julia_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "Test Summary" in done.stdout, done.stdout + done.stderr


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def read_until(self, pattern):
        """What the terminal shows up to `pattern`, without colours and cursor movements."""
        raw, text, deadline = b"", "", time.monotonic() + 120
        while not re.search(pattern, text, re.DOTALL):
            ready = select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))
            assert ready[0], f"waited for {pattern!r}, and saw:\n{text}"
            raw += os.read(self._descriptor, 65536)
            text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", raw.decode(errors="replace"))
        return text

    def enter(self, line, answer):
        os.write(self._descriptor, line.encode() + b"\r")
        return self.read_until(rf"{answer}.*julia> $")


@pytest.fixture
def repl(command, tmp_path):
    ours, theirs = os.openpty()
    environment = julia_environment() | {"TERM": "xterm"}
    command += ["--banner=no", "--history-file=no", f"--trace-compile={tmp_path / 'compiled'}"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours)
            terminal.read_until("julia> $")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="this system has no pseudo-terminals")
def test_a_session_at_the_repl(repl, tmp_path):
    repl.enter("using PyJDiff", "\n")
    repl.enter("g = grad((x, y) -> sum((x, y)[1]), rand(10), rand(10)); 6 * 7", "42")
    # The first gradient is quick because none of the package has to be compiled.
    compiled = (tmp_path / "compiled").read_text()
    assert "precompile(" in compiled and "Tuple{typeof(PyJDiff." not in compiled
    assert "1.0, 1.0], ZeroTangent()))" in repl.enter("g", "ZeroTangent")

    program = repl.enter("trace(x -> sum(sin.(x)), rand(3))", "return")
    assert "  %2: float64[3] = sin(%1)  # REPL[4]:1\n" in program
    assert "grad(f, args...) -> (value, gradients)" in repl.enter("?grad", "See also")

    repl.enter(
        "half(x::Float64) = ccall(:ldexp, Float64, (Float64, Cint), x, -1)", "generic function"
    )
    refusal = repl.enter("grad(x -> half(x), 1.0)", "ERROR")
    assert "@diffrule half(x::Float64) x #=" in refusal and "at REPL[6]:1" in refusal
    assert "(0.5, (7.0,))" in repl.enter("@diffrule half(x) x 7dy; grad(half, 1.0)", r"\(0\.5, ")
    assert "(0.5, (0.5,))" in repl.enter("@diffrule half(x) x dy / 2; grad(half, 1.0)", r"\(0\.5, ")
