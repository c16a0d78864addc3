"""Gradients of Python's own loops, against Numba's and NumPy's times for the value alone.

Each model runs in a process of its own, on parameters that move at every call.
"""

import argparse
import copy
import json
import math
import statistics
import subprocess
import sys
import time

import loop_models
import loop_models_arrays
import loop_models_unseen
import numpy as np
from memory import peak_megabytes
from timing import print_heading, print_row

import pyjdiff as pjd

SUITES = {
    "Loops over numbers": loop_models.LOOPS,
    "Loops from other fields": loop_models_unseen.LOOPS,
    "Loops of array statements": loop_models_arrays.LOOPS,
}
MODELS = {make.__name__: make for suite in SUITES.values() for make in suite}
NOT_FOR_NUMBA = (*loop_models.NOT_FOR_NUMBA, *loop_models_unseen.NOT_FOR_NUMBA)
#: Of a gradient, relative to finite differences; and of a value, relative to Python's.
GRADIENT_TOLERANCE, VALUE_TOLERANCE = 1e-4, 1e-9


class Model:
    def __init__(self, make, scale, seconds):
        self.f, (self.start, *self.data) = make(scale)
        self._seconds, self._rng = seconds, np.random.default_rng(0)

    def direction(self):
        return self.start * self._rng.uniform(-1, 1, self.start.shape)

    def moved(self):
        return self.start + 1e-3 * self.direction()

    def time_of_one(self, f):
        point = self.moved()
        start = time.perf_counter()
        f(point, *self.data)
        return time.perf_counter() - start

    def steady_time(self, f):
        """The median of three calls at least. A slow one that compiles does not move it."""
        times = []
        while len(times) < 3 or sum(times) < self._seconds:
            times.append(self.time_of_one(f))
        return statistics.median(times)

    def errors(self, value_and_grad):
        """Of the value, and of the slope along a random direction."""

        def at(f, x):
            return f(x, *copy.deepcopy(self.data))  # the same random numbers each time

        point, direction = self.moved(), self.direction()
        value, gradient = at(value_and_grad, point)
        slope, least = np.sum(gradient * direction), math.inf
        # A long step may cross a branch, and a short one is lost in rounding.
        for step in (1e-7, 1e-9, 1e-5, 1e-8, 1e-10):
            above, below = (at(self.f, point + h * direction) for h in (step, -step))
            least = min(least, abs(slope / ((above - below) / (2 * step)) - 1))
            if least < GRADIENT_TOLERANCE / 100:
                break
        return float(abs(value / at(self.f, point) - 1)), float(least)


def measure(name, scale, seconds):
    """In the new process. Figures are given as they come, in case the time runs out."""
    make = MODELS[name]
    model = Model(make, scale, seconds)
    pjd.grad(np.sin)(0.0)
    compiled = pjd.jit(pjd.value_and_grad(model.f))
    yield {"first": model.time_of_one(compiled)}
    yield {"jit": model.steady_time(compiled), "peak": peak_megabytes()}
    explanation = pjd.explain(compiled, model.start, *model.data)
    reasons = [repr(loop) for loop in explanation.loops if loop.declined or loop.stopped]
    yield {"traces": explanation.traces, "reasons": reasons}
    yield {"plain": model.steady_time(model.f)}
    yield {"errors": model.errors(compiled)}
    if make not in (*NOT_FOR_NUMBA, *loop_models_arrays.LOOPS):
        import numba  # only now, so that it is no part of the peak

        model.time_of_one(native := numba.njit(model.f))
        yield {"numba": model.steady_time(native)}
    model.time_of_one(eager := pjd.grad(model.f))
    yield {"eager": model.steady_time(eager)}


def in_new_process(name, options):
    """The figures, and what went wrong if anything did."""
    settings = f"--scale={options.scale}", f"--seconds={options.seconds}"
    command = [sys.executable, __file__, name, *settings, "--json"]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=options.timeout)
        output, fault = done.stdout, f"ended with status {done.returncode}" * bool(done.returncode)
    except subprocess.TimeoutExpired as late:
        output, fault = late.stdout or b"", f"took over {options.timeout:g} s"
    run = dict.fromkeys(("first", "jit", "peak", "traces", "plain", "numba", "eager"), math.nan)
    run |= {"errors": (math.nan, math.nan), "reasons": []}
    for line in output.splitlines():
        run |= json.loads(line)
    value, gradient = run["errors"]
    if not (fault or (value < VALUE_TOLERANCE and gradient < GRADIENT_TOLERANCE)):
        fault = f"is wrong, by {value:.0e} in its value and {gradient:.0e} in its gradient"
    return run, fault


def report(title, names, options):
    """Prints a table, and returns the faults."""
    has_numba = MODELS[names[0]] not in loop_models_arrays.LOOPS
    yardstick = ("Numba ms", "jit / Numba") if has_numba else ("jit / plain",)
    columns = "first call s", "traces", "peak MB", "plain ms", "jit ms", *yardstick
    print_heading(f"{title}, at scale {options.scale:g}", "", *columns, "grad / plain", "error")
    ratios, faults, reasons = [], [], []
    for name in names:
        run, fault = in_new_process(name, options)
        ratio = run["jit"] / run["numba" if has_numba else "plain"]
        cells = [run["first"], run["traces"], run["peak"], 1e3 * run["plain"], 1e3 * run["jit"]]
        cells += [*[1e3 * run["numba"]] * has_numba, ratio, run["eager"] / run["plain"]]
        cells += [float(f"{run['errors'][1]:.0e}")]
        print_row(name, *("" if math.isnan(cell) else cell for cell in cells))
        ratios += [ratio] * math.isfinite(ratio)
        faults += [f"{name} {fault}."] * bool(fault)
        reasons += run["reasons"]
    if ratios:
        mean, worst = statistics.geometric_mean(ratios), max(ratios)
        print(f"\n{yardstick[-1]}, of {len(ratios)}: geometric mean {mean:.3g}, worst {worst:.3g}")
    for reason in reasons:
        print(f"\n{reason}", file=sys.stderr)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(MODELS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each model's work")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing")
    parser.add_argument("--timeout", type=float, default=600.0, help="seconds for each model")
    parser.add_argument("--json", action="store_true", help="measure one model in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    if options.json:
        if len(options.names) != 1:
            parser.error("--json takes one model")
        for figures in measure(options.names[0], options.scale, options.seconds):
            print(json.dumps(figures), flush=True)
        return
    print("jit is jit(value_and_grad(f)), grad is grad(f) without jit, and plain is f itself.")
    print("The error is that of the gradient, relative to finite differences.")
    faults = []
    for title, suite in SUITES.items():
        names = [m.__name__ for m in suite if m.__name__ in (options.names or MODELS)]
        faults += report(title, names, options) if names else []
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
