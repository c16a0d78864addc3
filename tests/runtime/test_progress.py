"""The line that a slow call draws. Each call waits, at its input, until the test has seen it."""

import os
import re
import select
import subprocess
import sys

import pytest
from helpers import ROOT, posix_only

pytestmark = posix_only

SCRIPT = """
import os, sys
import numpy as np
import pyjdiff as pjd
from pyjdiff._runtime import calls, progress, startup
from pyjdiff._transforms import jit
progress.DELAY_SECONDS = float(sys.argv[1])

def wait():
    os.read(0, 1)  # line 10

def after_waiting(f):
    return lambda *args, **kwargs: (wait(), f(*args, **kwargs))[1]

def model(x):
    for _ in range(2000):
        x = x + 1
    wait()
    print("from the model", flush=True)
    wait()
    return 8 * x

ask, startup.start = calls.ask, after_waiting(startup.start)
calls.generations()
calls.ask = after_waiting(ask)
pjd.jit(np.sin)(1.0)
calls.ask = ask
print("results", pjd.grad(model)(1.0), flush=True)
jit.take_snapshot = after_waiting(jit.take_snapshot)
try:
    pjd.jit(lambda x: 1 // 0)(1.0)
except ZeroDivisionError:
    print("patched", "write" in vars(sys.stdout.buffer.raw), flush=True)
"""
DRAWN = r"\x1b7\x1b\[K\x1b\[\?7l(.*?)\x1b\[\?7h\x1b8"
RESULTS = "from the model\nresults 8.0\npatched False\n"


@pytest.fixture
def command(tmp_path):
    (script := tmp_path / "fit.py").write_text(SCRIPT)
    return [sys.executable, os.fspath(script)]


def on_terminal(command, awaited=(), term="xterm"):
    """All that it writes. It gets a byte of input as each pattern appears, and then no more."""
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": term, "PYTHONUNBUFFERED": ""}
    options = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs, "bufsize": 0}
    output, awaited, position = "", list(awaited), 0
    with subprocess.Popen(command, cwd=ROOT / "tests", env=environment, **options) as child:
        os.close(theirs)
        while True:
            if not awaited:
                child.stdin.close()
            try:
                is_ready = select.select([ours], [], [], 600)[0] and len(output) < 200_000
                data = os.read(ours, 4096) if is_ready else b""
            except OSError:  # as Linux says that the other end is closed
                data = b""
            if not data:
                break
            output += data.decode()
            if awaited and re.search(awaited[0], output[position:]):
                awaited, position = awaited[1:], len(output)
                child.stdin.write(b".")
    os.close(ours)
    assert child.returncode == 0 and not awaited, output[-2000:]
    return output.replace("\r\n", "\n")


def test_the_line_says_what_is_happening_and_is_erased(command):
    tracing = r"tracing, \d+ operations, at fit.py:10 "
    awaited = ["starting Julia", "compiling, at fit.py:10 ", tracing, f"model\r\n.*{tracing}"]
    output = on_terminal([*command, "0"], [*awaited, f"(?s)results.*{tracing}"])
    # Whatever else is written, the line is erased first.
    assert re.sub(f"({DRAWN})+\x1b\\[K", "", output) == RESULTS


def test_a_quick_call_draws_nothing(command):
    assert on_terminal([*command, "inf"]) == RESULTS


@pytest.mark.parametrize("is_dumb", [False, True])
def test_nothing_is_drawn_elsewhere(is_dumb):
    source = """if True:
        from pyjdiff._runtime import progress
        with progress.Task("compiling"):
            print(progress._display._has_thread)
    """
    command = [sys.executable, "-c", source]
    if is_dumb:
        assert on_terminal(command, term="dumb") == "False\n"
    else:
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests")
        assert (done.stdout, done.stderr) == ("False\n", "")
