"""First calls, warming up, peak memory and how they grow. Each figure takes a new process."""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from memory import output_and_private_peak, peak_megabytes, private_megabytes
from timing import call_times, print_heading, print_row


def scalar_loop(xp, scale=1):
    """10,000 steps of a damped oscillator, on two numbers."""

    def final_energy(parameters):
        position, speed = parameters[0], parameters[1]
        for _ in range(int(10_000 * scale)):
            speed = speed - 1e-3 * (parameters[2] * position)
            position = position + 1e-3 * speed
        return position**2 + speed**2

    return final_energy, (np.array([1.0, 0.0, 2.0]),)


def filling_loop(xp, scale=1):
    """An array of 2,000 that is filled one element at a time."""

    def total(inputs):
        states = xp.zeros(len(inputs))
        for i in range(1, len(inputs)):
            states[i] = 0.9 * states[i - 1] + inputs[i]
        return xp.sum(states**2)

    return total, (np.linspace(0, 1, int(2000 * scale)),)


def _long_loop(xp, scale, wrap):
    def twenty_steps(v):
        for _ in range(20):
            v = xp.sin(v) + 0.1 * xp.mean(v)
        return v

    def total(v):
        for _ in range(int(2 * scale)):
            v = wrap(twenty_steps)(v)
        return xp.sum(v)

    return total, (np.linspace(0, 1, 100_000),)


def long_loop(xp, scale=1):
    """40 steps on 100,000 numbers."""
    return _long_loop(xp, scale, lambda f: f)


def long_loop_with_checkpoints(xp, scale=1):
    import pyjdiff as pjd

    return _long_loop(xp, scale, pjd.checkpoint)


LOOPS = (scalar_loop, filling_loop, long_loop, long_loop_with_checkpoints)


def start_pyjdiff(workload, scale, kernel_folder):
    import pyjdiff as pjd
    from pyjdiff._runtime import startup

    startup.kernel_folder = lambda _: kernel_folder  # so that it is known what has been cached
    pjd.grad(np.sin)(0.0)
    objective, args = workload(np, scale)
    compiled = pjd.jit(pjd.value_and_grad(objective))
    return lambda: compiled(*args)


def start_jax(workload, scale, form):
    import jax
    import jax_idioms

    jax.grad(jax.numpy.sin)(0.0)
    compiled = jax.jit(jax.value_and_grad(jax_idioms.forms(workload, scale)[form]))
    args = jax.device_put(workload(np, scale)[1])
    return lambda: jax.block_until_ready(compiled(*args))


def measure(library, name, scale, option, seconds, path):
    """In the new process. The median call is taken for each of `seconds` in turn."""
    (workload,) = (w for w in (*runpy.run_path(path)["WORKLOADS"], *LOOPS) if w.__name__ == name)
    call = {"pyjdiff": start_pyjdiff, "jax": start_jax}[library](workload, scale, option)
    before, first = private_megabytes(), call_times(call, 0)[0]
    medians = [statistics.median(call_times(call, span)) for span in seconds]
    return {"first": first, "medians": medians, "peak": peak_megabytes(), "before": before}


def in_new_process(*arguments):
    output, private = output_and_private_peak([sys.executable, __file__, json.dumps(arguments)])
    run = json.loads(output)
    return run | {"private": private, "added": private - run["before"]}


def start_up_seconds():
    source = "import numpy as np, pyjdiff as pjd; pjd.grad(np.sum)(np.ones(10))"
    times = [
        call_times(lambda: subprocess.run([sys.executable, "-c", source], check=True), 0)[0]
        for _ in range(3)
    ]
    return statistics.median(times)


def ours(name, scale, path, *each_process):
    """Processes that run one after another. The first finds no kernel in the cache."""
    with tempfile.TemporaryDirectory() as kernels:
        return [
            in_new_process("pyjdiff", name, scale, kernels, seconds, str(path))
            for seconds in each_process
        ]


def theirs(name, scale, path):
    forms = (0, 1) if name in ("ode", "heat") else (0,)
    runs = [in_new_process("jax", name, scale, form, [0.3], str(path)) for form in forms]
    return min(runs, key=lambda run: run["medians"])


def side_by_side(runs, **digits):
    return [" / ".join(f"{run[key]:.{n}f}" for run in runs) for key, n in digits.items()]


def report(names, path, scales):
    seconds = start_up_seconds()
    print(f"\nA new process imports pyjdiff and has its first gradient in {seconds:.2f} s.")
    for scale in scales:
        title = f"At scale {scale:g}: pyjdiff / its second process, with the kernels cached / JAX"
        print_heading(title, "", "first call s", "peak MB", "private MB")
        for name in names:
            runs = [*ours(name, scale, path, [1], [0.3]), theirs(name, scale, path)]
            print_row(name, *side_by_side(runs, first=2, peak=0, private=0))
    title = "Python loops, at their length / ten times it"
    print_heading(title, "", "first call s", "ms", "added MB")
    for loop in LOOPS:
        runs = [ours(loop.__name__, scale, path, [0.5, 0.3])[0] for scale in (1, 10)]
        for run in runs:
            run["ms"] = 1e3 * run["medians"][-1]
        print_row(loop.__name__, *side_by_side(runs, first=2, ms=2, added=0))


def report_warming(names, path):
    title = "The median call in the fifth second of use, over that in the eighth"
    print_heading(title, "", "ratio")
    for name in names:
        _, fifth, _, eighth = ours(name, 1, path, [4, 1, 2, 1])[0]["medians"]
        print_row(name, fifth / eighth)


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
