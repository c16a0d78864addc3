"""Ctrl-C. Each piece of work here would take minutes or never end, unless it is stopped."""

import json
import signal

import pytest
from helpers import posix_only, run_python

pytestmark = [posix_only, pytest.mark.xdist_group("interrupts")]

SCRIPT = """
import faulthandler, json, os, signal, threading, time
import numpy as np, pyjdiff as pjd
from pyjdiff._runtime import calls
from pyjdiff._ir.serialisation import encode

signal.signal(signal.SIGINT, signal.default_int_handler)
square = pjd.jit(pjd.grad(lambda x: x * x))
report = {}

def send_soon(number):
    def send():
        send_soon.at = time.monotonic()
        os.kill(os.getpid(), number)
    threading.Timer(0.25, send).start()

def interrupt(name, f, *args):
    try:
        send_soon(signal.SIGINT)
        f(*args)
    except KeyboardInterrupt:
        raised = time.monotonic() - send_soon.at
        report[name] = float(square(3.0)), raised, time.monotonic() - send_soon.at

def climb(x):
    return pjd.while_loop(lambda x: x < 3, lambda x: x + 1, x)

value, gradient = pjd.jit(climb), pjd.jit(pjd.grad(climb))
value(0.0), gradient(0.0), square(1.0)
faulthandler.enable()
interrupt("while_loop", value, -1e300)
interrupt("its gradient", gradient, -1e300)

def climbs_in_python(x):
    while x < 3:
        x = x + 1
    return x

interrupt("captured loop", pjd.grad(climbs_in_python), -1e300)

def scanned(x):
    inner = lambda x, _: (pjd.scan(lambda x, _: (np.sin(x), None), x, np.zeros(10**5))[0], None)
    return pjd.scan(inner, x, np.zeros(10**5))[0]

interrupt("scan", pjd.grad(scanned), 1.0)
column = np.linspace(0, 1, 10**6)
interrupt("one fused loop", pjd.vmap(lambda a: np.sum(np.sin(a * column))), column[:30_000])

def powers(a):
    return pjd.scan(lambda b, _: (b @ a, None), a, np.zeros(10**5))[0]

interrupt("matrix products", powers, np.eye(500))

def deep(order):
    f = lambda x: np.exp(np.sin(x)) / np.cos(x)
    program = pjd.trace(f, 1.0)._snapshot.program
    document, scalar = encode(program), encode(program)["types"][0]
    for _ in range(order):
        statements = [["input", [], [], 0, 0], ["pullback", [0, 0], [document, 1], 1, 0]]
        statements.append(["getindex", [1], [0], 0, 0])
        types = [scalar, [scalar]]
        document = document | {"types": types, "statements": statements, "output": [2, 0]}
    calls.ask("load", handle=2**40, program=document)

interrupt("differentiating", deep, 40)

handled = []
signal.signal(signal.SIGINT, lambda *_: handled.append(square(2.0)))
start = -1e4
while not handled:  # until a run is long enough to be hit
    start *= 2
    if start == -2e4:
        send_soon(signal.SIGINT)
    assert value(start) == 3
report["handled"] = [float(x) for x in handled]
print(json.dumps(report), flush=True)
send_soon(signal.SIGTERM)
value(-1e300)
"""


@pytest.fixture(scope="module")
def run():
    done = run_python(SCRIPT)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done.returncode


@pytest.mark.parametrize(
    "work",
    [
        "while_loop",
        "its gradient",
        "captured loop",
        "scan",
        "one fused loop",
        "matrix products",
        "differentiating",
    ],
)
def test_work_stops_and_the_next_call_is_right(work, run):
    slope, raised_after, usable_after = run[0][work]
    print(f"raised after {raised_after:.2f} s, usable after {usable_after:.2f} s")
    assert slope == 6 and usable_after < 15  # far from any figure that load could give


def test_a_handler_that_returns_is_called_once_and_the_result_is_right(run):
    assert run[0]["handled"] == [4]


def test_sigterm_ends_a_running_program(run):
    assert run[1] == -signal.SIGTERM
