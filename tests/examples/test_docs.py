"""The manual's examples, the example programs and the benchmark all run."""

import os
import re
import subprocess
import sys

import numpy as np
import publish
import pytest
from helpers import ROOT
from pages import run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WRITTEN = [page for page in PAGES if not page.read_text().startswith("<!-- Generated")]
PATH = r"(?<![\w/])(?:benchmarks|examples|tests|julia)/[\w./-]*\w\b(?!\*)"


@pytest.mark.parametrize(
    "page",
    [page for page in WRITTEN if "```python" in page.read_text()],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    for picture in re.findall(r'savefig\("(.*?)"', page.read_text()):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("code", "shown"),
    [("print(1)", "2"), ("print(1)", ""), ("1", "ValueError: ..."), ("1", "RuntimeWarning: ...")],
)
def test_a_page_that_shows_what_does_not_happen_fails(code, shown, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{code}\n```\n\n```text\n{shown}\n```\n")
    with pytest.raises(AssertionError, match="but gives"):
        run_page(page)


def test_the_written_manual_stays_short():
    text = "".join(page.read_text() for page in WRITTEN if page.name != "README.md")
    written = re.sub("<!-- generated.*?<!-- end -->", "", text, flags=re.DOTALL)
    assert len(written.split()) <= 25_000


def test_the_readme_has_the_test_command_of_ci():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1].replace(" --quiet", "")
    assert f"\n{command}\n" in publish.README.read_text()


def test_the_readme_summarises_the_tables_of_the_benchmarks():
    page = publish.PAGE.read_text()
    assert all(publish.find_part(page, name)[1].strip() for name in publish.PARTS)
    assert publish.summary(page) in publish.README.read_text()


def headings_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_and_commands_lead_to_what_exists():
    for page in PAGES:
        text = page.read_text()
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in headings_of(target), (page, name, anchor)
        for path in re.findall(PATH, text):
            assert (ROOT / path).exists(), (page, path)


def test_the_julia_blocks_are_quoted_from_the_source():
    """`tests/julia/docs.jl` runs those that are typed at a prompt."""
    rules = "".join(path.read_text() for path in (ROOT / "julia").rglob("*.jl"))
    manual = "".join(page.read_text() for page in WRITTEN)
    blocks = re.findall(r"```julia\n(.*?)```", manual, re.DOTALL)
    assert blocks and all(block in rules for block in blocks)


def output_of(script, *arguments):
    command = [sys.executable, os.fspath(ROOT / script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_poisson_regression_reaches_the_known_optimum():
    last_line = output_of("examples/poisson_regression.py").splitlines()[-1]
    assert last_line.split() == ["log-likelihood", "-62419.5886", "-62419.5886"]


def test_the_volatility_model_is_compiled_and_reaches_the_optimum_of_arch():
    output = output_of("examples/volatility.py")
    assert output.startswith("Compiled: the loop") and "likelihood once." in output
    rows = np.array([line.split()[1:] for line in output.splitlines()[-6:]], float)
    np.testing.assert_allclose(*rows.T, rtol=0, atol=2e-4)


def test_benchmark_of_loops_prints_a_row_for_each_model():
    names = ["volatility", "reactor", "gram_schmidt"]
    output = output_of("benchmarks/loops.py", *names, "--scale=0.02", "--seconds=0.01")
    assert re.findall(r"^\| (\w+) \| [\d.]+ \| \d+ \|", output, re.M) == names
    assert "jit / Numba, of 1: geometric mean" in output
    assert [list(table) for table in publish.columns_of(output, "jit / Numba")] == [names[:1], []]


def test_benchmark_prints_a_row_for_each_case(tmp_path):
    options = "--scales=0.01", "--seconds=0.01", f"--chart={tmp_path / 'ratios.png'}"
    names, parts = ("heat", "kalman_filter"), ("--parts", "workloads", "programs", "eager")
    output = output_of("benchmarks/run.py", *names, *options, *parts)
    assert re.findall(r"^\| (\w+) \| [\d.]+ \|", output, re.M) == [*names, "heat"]
    assert [list(table) for table in publish.columns_of(output, "ratio at 0.01")] == [
        [name] for name in names
    ]
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")
