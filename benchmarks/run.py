"""Time `jit(value_and_grad(f))` against jitted JAX. `docs/performance.md` has the method."""

import argparse
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax_idioms
import numpy as np

import pyjdiff as pjd

HEADLINE = ("rosenbrock", "logsumexp", "logistic", "mlp")
ROUNDS = 5

START_UP = """
import numpy as np, pyjdiff as pjd
pjd.grad(lambda x, y: np.sum((x, y)[0] * y))(np.ones(10), np.ones(10))
"""


def call_times(call, seconds):
    """The duration of each call in an unbroken run of at least `seconds`."""
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def steady_times(calls, seconds):
    """The median time of each of `calls`. They take turns, so that drift affects all alike."""
    times = [[] for _ in calls]
    for call in calls:
        call_times(call, seconds)
    for _ in range(ROUNDS):
        for call, found in zip(calls, times):
            time.sleep(seconds / 10)  # the previous library's threads stop spinning
            found += call_times(call, seconds / ROUNDS)
    return [statistics.median(found) for found in times]


def jax_call(objective, args):
    compiled, on_device = jax.jit(jax.value_and_grad(objective)), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*on_device))


def check_agreement(ours, theirs):
    for mine, other in zip(pjd.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        tolerance = np.finfo(mine.dtype).eps ** 0.6 * np.max(np.abs(other))
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance)


def measure(workload, scale, seconds):
    """Steady and first-call times, ours and JAX's, and what our plan consists of."""
    objective, args = workload(np, scale)
    compiled = pjd.jit(pjd.value_and_grad(objective))
    calls = [lambda: compiled(*args)]
    calls += [jax_call(form, args) for form in jax_idioms.forms(workload, scale)]
    first = [call_times(call, 0)[0] for call in calls]
    steady = steady_times(calls, seconds)
    best = min(range(1, len(calls)), key=steady.__getitem__)
    check_agreement(calls[0](), calls[best]())
    (((_, executable),),) = compiled._compiled.programs.values()
    return steady[0], steady[best], first[0], first[best], executable.statistics()


def start_up_time():
    def start():
        subprocess.run([sys.executable, "-c", START_UP], cwd=Path(__file__).parent, check=True)

    start()  # warms the caches
    return statistics.median(call_times(start, 0)[0] for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="size factor")
    parser.add_argument("--seconds", type=float, default=2, help="warm-up, and then timing")
    parser.add_argument("--workloads", default=Path(__file__).with_name("workloads.py"))
    options = parser.parse_args()
    workloads = {w.__name__: w for w in runpy.run_path(str(options.workloads))["WORKLOADS"]}
    if unknown := set(options.names) - set(workloads):
        parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(workloads)}")

    print(f"New process, import and first gradient of tiny: {start_up_time():.2f} s\n")
    pjd.grad(np.sin)(0.0), jax.grad(jax.numpy.sin)(0.0)  # first calls do not include start-up
    print("| workload | pyjdiff ms | JAX ms | JAX / pyjdiff | first call s | JAX first call s "
          "| loops compiled |\n|---|--:|--:|--:|--:|--:|--:|")  # fmt: skip
    ratios = {}
    for name in options.names or workloads:
        ours, theirs, first, their_first, plan = measure(
            workloads[name], options.scale, options.seconds
        )
        ratios[name] = theirs / ours
        print(
            f"| {name} | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {ratios[name]:.2f} | {first:.2f} "
            f"| {their_first:.2f} | {plan['compiled_loops']} of {plan['loops']} |",
            flush=True,
        )
    print(f"\nGeometric mean of all: {statistics.geometric_mean(ratios.values()):.2f}")
    if set(HEADLINE) <= set(ratios):
        mean = statistics.geometric_mean(ratios[name] for name in HEADLINE)
        print(f"Geometric mean of {', '.join(HEADLINE)}: {mean:.2f}")


if __name__ == "__main__":
    main()
