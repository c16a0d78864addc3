"""Run the benchmarks, and write their tables into the manual and their summary into the README.

Use an idle machine: on a busy one, threads that wait for each other distort the ratios.
A part that fails keeps its old table.
"""

import argparse
import datetime
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs/reference/performance.md", ROOT / "README.md"

#: The arguments of Python for each generated part of the page.
PARTS = {
    "jit": "benchmarks/run.py --parts workloads programs --scales 1"
    " --chart docs/reference/performance.png",
    "eager": "benchmarks/run.py --parts eager --seconds 0.4",
    "loops": "benchmarks/loops.py --seconds 0.25",
    "odes": "benchmarks/ode_gradients.py --seconds 0.5",
    "recurrent": "benchmarks/recurrent.py --seconds 1",
    "forecaster": "benchmarks/forecaster_step.py --rounds 1 --seconds 2",
    "plates": "benchmarks/plate_reader_step.py --rounds 1 --seconds 2",
    "transformer": "benchmarks/transformer_step.py --seconds 1",
    "costs": "benchmarks/run.py --parts costs --scales 1",
    "sparse": "benchmarks/sparse_jacobians.py",
    "scipy": "benchmarks/linear_maps.py",
    "cluster": "benchmarks/distributed_overhead.py --rounds 10",
}
#: The README's rows: what is timed, its peer, and the part, table and column that hold its ratios.
COMPARISONS = (
    ("Array code under `jit`", "Jitted JAX", "jit", 0, "ratio at 1"),
    ("Programs from many fields", "The faster of JAX and PyTorch", "jit", 1, "ratio at 1"),
    ("Recurrent layers", "The same", "recurrent", 0, "faster peer / pyjdiff"),
    ("Gradients of ODEs", "diffrax", "odes", 0, "Times as fast"),
    ("Array code without `jit`", "autograd", "eager", 0, "ratio"),
)
LIBRARIES = ("NumPy", "SciPy", "JAX", "torch", "autograd", "Numba", "diffrax")


def find_part(text, name):
    return re.search(f"<!-- generated: {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)


def write_part(page, name, content):
    text = page.read_text()
    start, end = find_part(text, name).span(1)
    page.write_text(f"{text[:start]}\n{content.strip()}\n\n{text[end:]}")


def columns_of(text, heading):
    """For each table with that heading, the numbers under it by row. Means are left out."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
        if heading in head:
            cells = {row[0]: row[head.index(heading)] for row in rows if "mean" not in row[0]}
            found.append({name: float(cell) for name, cell in cells.items() if cell})
    return found


def mean_and_range(ratios):
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return "{} ({} to {})".format(*(f"{x:.{1 if x < 10 else 0}f}" for x in figures))


def summary(text):
    """The README's figures, from the text of the page."""
    lines = ["| | Against | Cases | Times as fast | Slower on |", "|---|---|--:|--:|---|"]
    for title, peer, part, table, heading in COMPARISONS:
        ratios = columns_of(find_part(text, part)[1], heading)[table]
        lost = ", ".join(f"`{name}`" for name, ratio in ratios.items() if ratio < 1) or "None"
        cells = title, peer, str(len(ratios)), mean_and_range(ratios.values()), lost
        lines.append(f"| {' | '.join(cells)} |")
    loops = columns_of(find_part(text, "loops")[1], "jit / Numba")
    ratios = [ratio for table in loops for ratio in table.values()]
    start_up = re.search(r"first gradient in ([\d.]+) s", find_part(text, "costs")[1])[1]
    return "\n".join(lines) + (
        f"\n\nOn {len(ratios)} simulators written as plain loops, the value and the gradient"
        f" together take {mean_and_range(ratios)} times\nwhat Numba needs for the value alone."
        f" A new process has its first gradient in {float(start_up):.1f} s."
    )


def output_of(arguments):
    command = [sys.executable, *shlex.split(arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    name = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{cores} cores of {name[1] if name else platform.machine()}"


def versions():
    """Asking for Julia's also installs and compiles it, so that no benchmark times that."""
    julia = re.search(r"Julia\D*(\d+\.\d+\.\d+)", output_of("-m pyjdiff doctor"))[1]
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return f"The latest run had Python {platform.python_version()}, Julia {julia}, {libraries}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all of {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    write_part(PAGE, "versions", versions())
    failed = []
    for name in names:
        start = time.perf_counter()
        try:
            tables = output_of(PARTS[name]).strip()
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        source = f"From `python {PARTS[name]}`, on {datetime.date.today()}, with {processor()}."
        write_part(PAGE, name, f"{tables}\n\n{source}")
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
    write_part(README, "summary", summary(PAGE.read_text()))
    if failed:
        raise SystemExit(f"These parts failed, and keep their old tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
