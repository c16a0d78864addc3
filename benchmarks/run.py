"""Time pyjdiff against JAX, PyTorch and autograd, as `docs/reference/performance.md` says."""

import argparse
import functools
import runpy
import statistics
from pathlib import Path

import autograd
import autograd.numpy
import costs
import jax
import jax_idioms
import numpy as np
from applications import APPLICATIONS
from chart import draw_chart
from libraries import JAX, PYJDIFF, TORCH
from programs import PROGRAMS
from timing import call_times, print_heading, print_row, steady_times

import pyjdiff as pjd

PARTS = ("workloads", "programs", "eager", "costs", "warming")


def check_agreement(ours, theirs):
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        tolerance = np.finfo(mine.dtype).eps ** 0.55 * np.max(np.abs(np.asarray(other)))
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance)


def race(ours, peers, seconds):
    """Our steady time, and that of the fastest of `peers`."""
    for peer in peers:
        check_agreement(ours(), peer())
    call_times(ours, seconds)  # longer than the peers, since loops are compiled as they get hot
    own, *others = steady_times([ours, *peers], seconds)
    return own, min(others)


def workload_calls(workload, scale):
    objective, args = workload(np, scale)
    peers = [JAX.call(jax.value_and_grad(f), args) for f in jax_idioms.forms(workload, scale)]
    return PYJDIFF.call(pjd.value_and_grad(objective), args), peers


def program_calls(program, scale):
    ours, *peers = (library.call(*program(library, scale)) for library in (PYJDIFF, JAX, TORCH))
    return ours, peers


def compare(title, cases, calls_of, options):
    """Print a table, and return each case's ratio at each scale."""
    columns = [f"{what} at {scale:g}" for scale in options.scales for what in ("ms", "ratio")]
    print_heading(title, "", *columns)
    ratios = {}
    for case in cases:
        times = [race(*calls_of(case, scale), options.seconds) for scale in options.scales]
        ratios[case.__name__] = [theirs / ours for ours, theirs in times]
        print_row(case.__name__, *(x for a, b in times for x in (1e3 * a, b / a)))
    means = map(statistics.geometric_mean, zip(*ratios.values()))
    print_row("geometric mean", *(cell for mean in means for cell in ("", mean)))
    return ratios


def compare_without_jit(workloads, seconds):
    print_heading("Without jit", "", "ms", "autograd ms", "ratio")
    for workload in workloads:
        objective, args = workload(np, 1)
        ours = functools.partial(pjd.grad(objective), *args)
        peer = functools.partial(autograd.grad(workload(autograd.numpy, 1)[0]), *args)
        try:
            peer()
        except (TypeError, ValueError):  # it cannot assign into an array
            print_row(workload.__name__, 1e3 * steady_times([ours], seconds)[0], "", "")
            continue
        own, theirs = race(ours, [peer], seconds)
        print_row(workload.__name__, 1e3 * own, 1e3 * theirs, theirs / own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads and programs to run (default: all)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scales", nargs="+", type=float, default=[0.1, 1, 10], help="of size")
    parser.add_argument("--seconds", type=float, default=0.75, help="warm-up, and then timing")
    parser.add_argument("--workloads", default=Path(__file__).with_name("workloads.py"))
    parser.add_argument("--chart", help="a file to draw the ratios in")
    options = parser.parse_args()
    workloads = runpy.run_path(str(options.workloads))["WORKLOADS"]
    programs = (*PROGRAMS, *APPLICATIONS)
    known = [case.__name__ for case in (*workloads, *programs)]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {', '.join(unknown)}; there are {', '.join(known)}")
    workloads, programs = (
        [case for case in cases if case.__name__ in (options.names or known)]
        for cases in (workloads, programs)
    )
    ratios = {}
    if "workloads" in options.parts and workloads:
        ratios |= compare("Against JAX", workloads, workload_calls, options)
    if "programs" in options.parts and programs:
        ratios |= compare("Against the faster of JAX and PyTorch", programs, program_calls, options)
    if options.chart:
        draw_chart(ratios, options.scales, options.chart)
    if "eager" in options.parts:
        compare_without_jit(workloads, options.seconds)
    names = [workload.__name__ for workload in workloads]
    if "costs" in options.parts:
        costs.report(names, options.workloads, options.scales)
    if "warming" in options.parts:
        costs.report_warming(names, options.workloads)


if __name__ == "__main__":
    main()
