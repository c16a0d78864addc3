"""Every public name has an example that runs, and the manual's generated pages are current."""

import doctest
import inspect
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT

import pyjdiff as pjd

generate = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate.py")))
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in generate.MODULES
    for name in generate.public_names(module)
}
DOCUMENTED = PUBLIC | {module.__name__: module for module in generate.MODULES}


def test_every_public_module_has_a_page():
    modules = {getattr(pjd, name) for name in pjd.__all__ if inspect.ismodule(getattr(pjd, name))}
    assert modules | {pjd} == set(generate.MODULES)


def test_every_public_name_has_an_example_that_uses_it():
    def has_example(name, value):
        examples = doctest.DocTestParser().get_examples(value.__doc__ or "")
        return any(
            re.search(rf"\.{name.rpartition('.')[2]}\b", x.source + x.want) for x in examples
        )

    assert [name for name, value in PUBLIC.items() if not has_example(name, value)] == []


def text_of(value):
    return "\n\n".join(inspect.getdoc(x) for x in (value, *generate.own_methods(value).values()))


@pytest.mark.parametrize("name", [x for x, value in DOCUMENTED.items() if ">>>" in text_of(value)])
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "pjd": pjd, "nn": pjd.nn}
    test = doctest.DocTestParser().get_doctest(text_of(DOCUMENTED[name]), names, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(optionflags=flags).run(test).failed == 0


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert stale == [], "run `python docs/generate.py`"


def test_a_method_from_a_private_base_class_is_on_the_page():
    assert "### Adam.update\n\n`update(params, grads, state)`" in generate.python_page(pjd.optim)


def test_every_rule_for_scipy_is_listed():
    """Not the whole page, since the names differ from one release of SciPy to the next."""
    sections = dict(x.split("\n", 1) for x in generate.SCIPY_PAGE.read_text().split("\n## "))
    for module, functions in generate.scipy_rules():
        missing = [name for name in functions if f"`{name}`" not in sections[module]]
        assert missing == [], "run `python docs/generate.py`"


def test_the_code_names_only_pages_that_exist():
    folders = (ROOT / name for name in ("pyjdiff", "gpu", "benchmarks", "checks", "examples"))
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text()):
            assert (ROOT / page).exists(), (path, page)
