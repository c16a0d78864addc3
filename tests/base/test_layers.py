"""What import-linter cannot see of the package's layers."""

import re

import numpy as np
import pytest
from helpers import ROOT

import pyjdiff as pjd
from pyjdiff._capture.callables import calls_through, replaces

CORE = "_base _ir _runtime _trace _numpy _capture _transforms".split()
LIBRARIES = re.compile(r"scipy|pandas|xarray|cupy|torch|\bjax|dask", re.IGNORECASE)
#: Those of the public functions are the manual's reference, which speaks of the libraries.
DOCSTRING = re.compile(r'^ *r?""".*?"""', re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("layer", CORE)
def test_the_core_names_no_other_library(layer):
    paths = list((ROOT / "pyjdiff" / layer).rglob("*.py"))
    found = {path.name: LIBRARIES.findall(DOCSTRING.sub("", path.read_text())) for path in paths}
    assert paths and not {name: names for name, names in found.items() if names}


def test_rules_are_asked_from_the_most_particular_on():
    def in_library(cls):
        cls.__module__ = "a_library.inner"
        return cls

    # They are compiled, as far as the hooks can tell.
    Base = in_library(type("Base", (), {"__call__": staticmethod(float)}))
    Derived, Other = (in_library(type("Class", (base,), {})) for base in (Base, object))
    Other.__call__ = staticmethod(float)
    particular, declined = Derived(), Derived()
    calls_through(modules=["a_library"])(lambda f, x: 2 * x)
    calls_through(instances_of=[Base])(lambda f, x: 3 * x)
    calls_through(particular)(lambda f, x: 5 * x)
    replaces(declined)(lambda tape, f: None)
    slopes = [pjd.grad(lambda x, f=f: f(x))(np.float64(1)) for f in (Other(), declined, particular)]
    assert slopes == [2, 3, 5]
