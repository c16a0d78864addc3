"""Writes docs/reference/coverage.md: `pytest --write-coverage tests/numpy/test_coverage.py`.

A function is differentiable if, in an expression of test_numpy_functions.py, its result moves
with the traced values. The tests of that expression then check its first two derivatives.
"""

import ast
import functools
import inspect
import re
import warnings
from collections import Counter
from types import ModuleType

import numpy as np
from composite_expressions import gaps, parts_of
from coverage_classes import CONSTANT, NOTES, REFUSED, WITHOUT_FLOATS
from helpers import ROOT
from test_numpy_functions import CASES

PAGE = ROOT / "docs/reference/coverage.md"
SECTIONS = {"numpy": "", "numpy.linalg": "linalg", "numpy.fft": "fft", "numpy.ndarray": "ndarray"}


@functools.cache
def public():
    """The installed NumPy's functions and the members of its arrays, by name."""
    found = {}
    for prefix, module in (("", np), ("linalg.", np.linalg), ("fft.", np.fft)):
        for name in module.__all__:
            f = getattr(module, name)
            if inspect.isroutine(f) or isinstance(f, np.ufunc):
                found[prefix + name] = f
    members = [name for name in dir(np.ndarray) if hasattr(np.eye(2), name) and name[0] != "_"]
    return found | {f"ndarray.{name}": f"ndarray.{name}" for name in members}


def floats_in(value):
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in floats_in(item)]
    is_numeric = isinstance(value, (np.ndarray, np.flatiter, np.generic, float, complex))
    if not is_numeric or np.asarray(value).dtype.kind not in "fc":
        return []
    return np.ravel(value).tolist()


class Watched(ast.NodeTransformer):
    """Sends every attribute, and every call of one, through `Log`."""

    def visit_Call(self, node):
        if not isinstance(node.func, ast.Attribute):
            return self.generic_visit(node)
        self.generic_visit(node).func.func.attr = "callee"
        return node

    def visit_Attribute(self, node):
        hook = ast.Attribute(ast.Name("log", ast.Load()), "attribute", ast.Load())
        return ast.Call(hook, [self.visit(node.value), ast.Constant(node.attr)], [])


class Log(list):
    """Each use of a function or a member, with the floats that went in and that came out."""

    def attribute(self, owner, name):
        value = getattr(owner, name)
        if isinstance(owner, np.ndarray):
            self.append((f"ndarray.{name}", floats_in(owner), floats_in(value)))
        return value

    def callee(self, owner, name):
        f = getattr(owner, name)
        if not isinstance(owner, (np.ndarray, ModuleType)):
            return f

        def call(*args, **kwargs):
            inputs = floats_in([owner, args, kwargs])
            result = f(*args, **kwargs)
            written = floats_in([owner, args, kwargs])
            has_written = not np.array_equal(inputs, written, equal_nan=True)
            outputs = floats_in(result) + (written if has_written else [])
            key = f"ndarray.{name}" if isinstance(owner, np.ndarray) else f
            self.append((key, inputs, outputs))
            return result

        return call


@functools.cache
def observed():
    """What took moving floats, and what gave them, in plain NumPy's run of the expressions."""
    took, gave = set(), set()
    x, direction = np.random.default_rng(1).normal(size=(2, 41))
    for expression in CASES:
        tree = Watched().visit(ast.parse(f"lambda s, v, m, t: ({expression})", mode="eval"))
        code, logs = (
            compile(ast.fix_missing_locations(tree), "<expression>", "eval"),
            [Log(), Log()],
        )
        for log, point in zip(logs, (x.copy(), x + 1e-7 * direction)):
            with warnings.catch_warnings(action="ignore"):
                eval(code, {"np": np, "gaps": gaps, "log": log})(*parts_of(point))
        for (key, *here), (_, *there) in zip(*logs, strict=True):
            for found, a, b in zip((took, gave), here, there):
                if not np.array_equal(a, b, equal_nan=True):
                    found.add(key)
    return took, gave - {np.empty_like}  # whose elements are whatever the memory held


def classified(name):
    """The class of a public name and its reason, or None."""
    if name in REFUSED:
        return "refused", REFUSED[name][1]
    if name in CONSTANT or name in WITHOUT_FLOATS:
        return "constant", (CONSTANT | WITHOUT_FLOATS)[name]
    return ("differentiable", NOTES.get(name, "")) if public()[name] in observed()[1] else None


def rows():
    """Names that only other versions of NumPy have keep the rows that those gave them."""
    old = re.findall(r"^\| `([\w.]+)` \| ([a-z]+) \| (.*?) ?\|$", PAGE.read_text(), re.M)
    found = {name: (kind, reason) for name, kind, reason in old if name not in public()}
    return found | {name: classified(name) or ("unknown", "") for name in public()}


def share_differentiable(table):
    """Of the functions that map floats to floats: how many are differentiable, and their number."""
    functions = {name: row[0] for name, row in table.items() if not name.startswith("ndarray.")}
    count = list(functions.values()).count("differentiable")
    return count, count + sum(REFUSED[name][0] for name in REFUSED.keys() & functions.keys())


INTRODUCTION = """\
<!-- Generated by tests/numpy/coverage_table.py. Do not edit. -->

# NumPy coverage

Every public function of `numpy`, `numpy.linalg` and `numpy.fft`, and every method and attribute of
an array, is in one of three classes. [NumPy support](numpy.md) has the options and the limits.

| Class | Meaning | What the tests check |
|---|---|---|
| differentiable | Gradients flow through it | The value under `jit`, and two derivatives |
| constant | No gradient flows | It works on differentiated values, or takes no float arrays |
| refused | It cannot take a differentiated value | It raises `DifferentiationError` |

Of the {total} functions that map floats to floats, {count} ({share:.1%}) are differentiable. Step
functions such as `floor` are constant, and are in neither figure. The tables include names that
only some supported versions of NumPy have.
`pytest --write-coverage tests/numpy/test_coverage.py` writes this page.

| Namespace | Differentiable | Constant | Refused |
|---|---|---|---|
"""


def page():
    table = rows()
    count, total = share_differentiable(table)
    summary, sections = INTRODUCTION.format(count=count, total=total, share=count / total), ""
    for title, prefix in SECTIONS.items():
        names = sorted(name for name in table if name.rpartition(".")[0] == prefix)
        counts = Counter(table[name][0] for name in names)
        figures = " | ".join(str(counts[k]) for k in ("differentiable", "constant", "refused"))
        summary += f"| [{title}](#{title.replace('.', '')}) | {figures} |\n"
        sections += f"\n## {title}\n\n| Name | Class | Reason or note |\n|---|---|---|\n"
        for name in names:
            sections += f"| `{name}` | {' | '.join(table[name]).strip()} |\n"
    return summary + sections
