"""Differentiates through published packages, unedited, as docs/reference/packages.md says."""

import argparse
import ast
import collections
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
REQUIREMENTS = HERE / "requirements.txt"
MANUAL = ROOT / "docs/reference/packages.md"
#: The page is generated from this heading on.
HEADING = "## Results\n"
LEAST_SHARE_RIGHT = 0.9


@dataclass
class Package:
    name: str
    version: str
    module: str
    field: str
    objectives: list[str]


def packages():
    """Read without importing them, which only the check's own environment can do."""
    lines = REQUIREMENTS.read_text().splitlines()
    pins = [line.split("==") for line in lines if line and not line.startswith("#")]
    pinned = {name.lower().replace("-", "_"): (name, version) for name, version in pins}
    found = []
    for path in (HERE / "objectives").glob("[!_]*.py"):
        tree = ast.parse(path.read_text())
        marked = [node.name for node in tree.body if getattr(node, "decorator_list", None)]
        found.append(Package(*pinned[path.stem], path.stem, ast.get_docstring(tree), marked))
    return sorted(found, key=lambda package: (package.field, package.module))


def install(folder):
    """Makes the environment, with pyjdiff's dependencies but not pyjdiff. Returns its Python."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "-r", REQUIREMENTS, *needed], check=True)
    return python


def try_package(package, python, environment, limit):
    """A result for each objective. After a crash or a time-out, a new process takes the rest."""
    results = []
    while left := package.objectives[len(results) :]:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "results.jsonl")
            log.touch()
            command = [python, HERE / "trial.py", log, package.module, *left]
            try:
                ending = subprocess.run(
                    command, env=environment, cwd=folder, timeout=limit, capture_output=True
                ).stderr.decode(errors="replace")
            except subprocess.TimeoutExpired:
                ending = f"no answer in {limit} s"
            results += map(json.loads, log.read_text().splitlines())
        if len(results) < len(package.objectives):
            results.append({"outcome": "failed", "details": {"process": ("failed", ending)}})
    about = {"package": package.name, "version": package.version, "field": package.field}
    return [about | {"objective": name} | one for name, one in zip(package.objectives, results)]


def summary(results):
    counts = collections.Counter(result["outcome"] for result in results)
    names, fields = ({result[key] for result in results} for key in ("package", "field"))
    return (
        f"Of {len(results)} objectives over {len(names)} packages from {len(fields)} fields, "
        f"{counts['right']} are right ({counts['right'] / len(results):.0%}), "
        f"{counts['refused']} are refused, {counts['failed']} fail and {counts['WRONG']} are wrong."
    )


def write_table(results):
    rows = ["| Field | Package | Version | Objective | Result | Under `jit` |", "|---" * 6 + "|"]
    for result in results:
        cells = [result[key] for key in ("field", "package", "version")]
        cells += [result["objective"].replace("_", " "), result["outcome"], result.get("jit", "")]
        rows.append(f"| {' | '.join(cells)} |")
    table = ["<!-- generated: checks/packages/run.py -->", "", summary(results), "", *rows]
    table += ["", "<!-- end -->"]
    method = MANUAL.read_text().partition(HEADING)[0]
    MANUAL.write_text("\n".join([method + HEADING, *table, ""]))


def parse_options(known):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="package", help="the packages to try (default: all)")
    add("--venv", type=Path, default=ROOT / "build" / "packages", help="where to install them")
    add("--installed", action="store_true", help="use this Python, which has them already")
    add("--source", type=Path, default=ROOT, help="the checkout of pyjdiff to try")
    add("--limit", type=float, default=600, help="seconds for each package's process")
    add("--json", type=Path, help="write the results here, with the text of each error")
    add("--verbose", action="store_true", help="print the text of each error")
    add("--write", action="store_true", help="write the table of docs/reference/packages.md")
    options = parser.parse_args()
    options.names = {name.lower() for name in options.names}
    if unknown := options.names - {package.name.lower() for package in known}:
        parser.error(f"no objectives for {', '.join(sorted(unknown))}")
    if options.write and options.names:
        parser.error("--write needs all the packages")
    return options


def main():
    known = packages()
    options = parse_options(known)
    python = sys.executable if options.installed else install(options.venv.resolve())
    environment = os.environ | {"PYTHONPATH": str(options.source.resolve()), "MPLBACKEND": "agg"}
    # Julia may have to compile pyjdiff first, which is no package's time.
    warm_up = "import pyjdiff; pyjdiff.grad(lambda x: x * x)(1.0)"
    subprocess.run([python, "-P", "-c", warm_up], env=environment, check=True)
    results = []
    for package in known:
        if options.names and package.name.lower() not in options.names:
            continue
        for result in try_package(package, python, environment, options.limit):
            results.append(result)
            line = f"{package.name:19}{result['objective']:37}{result['outcome']:9}"
            print((line + result.get("jit", "")).rstrip(), flush=True)
            if options.verbose:
                for mode, (outcome, text) in result["details"].items():
                    print(f"--- {outcome} {mode}\n{text}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(summary(results))
    if options.write:
        write_table(results)
    outcomes = [result["outcome"] for result in results]
    return "WRONG" in outcomes or outcomes.count("right") < LEAST_SHARE_RIGHT * len(outcomes)


if __name__ == "__main__":
    sys.exit(main())
