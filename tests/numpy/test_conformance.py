"""Each handler's composition has the value, shape and dtype of the real function."""

import re
import sys

import numpy as np
import pytest
import scipy.special
from conformance import RANKS, check
from conformance_calls import CALLS, NAMESPACE, TESTED_ELSEWHERE

import pyjdiff as pjd
from pyjdiff._base.errors import name_of
from pyjdiff._ir.primitives import UFUNCS
from pyjdiff._numpy import handlers, methods, python_forms, python_numbers, shortcuts

PARTS = 12
SHARING = (
    r"stats\.\w+\.\w+|np\.(?!linalg)\w+\.(reduce.*|accumulate|at|outer)|np\.polynomial\.[chl].*"
)
X = np.array([[1.0, 2.0, 3.0]])


def is_public(f):
    """SciPy's private functions are tested through the public ones that call them."""
    module, name = getattr(f, "__module__", None), getattr(f, "__name__", "")
    if getattr(scipy.special, name, None) is f or getattr(scipy.special._ufuncs, name, None) is f:
        return False  # test_special_derivatives.py sees to it that each of these is tested
    if not str(module).startswith("scipy."):
        return type(f).__name__ != "fortran" and f not in python_forms._COMPILED.values()
    return vars(sys.modules[module.partition("._")[0]]).get(name) is f


def test_every_handler_has_calls():
    """A new one needs an entry in conformance_calls.py."""
    for load in handlers.HANDLER_LOADERS:
        load()
    called = [eval(name, NAMESPACE) for name in (*CALLS, *TESTED_ELSEWHERE) if name[0] != "."]
    handled = [*handlers.HANDLERS, *UFUNCS.values(), *python_numbers.MATH]
    of_ufuncs = [f for f in handled if isinstance(getattr(f, "__self__", None), np.ufunc)]
    assert [name_of(f) for f in set(handled) - {*called, *of_ufuncs} if is_public(f)] == []
    assert shortcuts.SHORTCUTS.keys() <= set(map(id, called))
    assert [name for name in methods.METHODS if f".{name}" not in CALLS] == []
    for ufunc in (f for f in handled if isinstance(f, np.ufunc) and hasattr(np, f.__name__)):
        if getattr(np, ufunc.__name__) is ufunc and (ufunc.nin, ufunc.nout) == (2, 1):
            assert ufunc.signature or ufunc is np.ldexp or f"np.{ufunc.__name__}.reduce" in CALLS


@pytest.mark.parametrize("part", range(PARTS))
def test_compositions_are_the_real_functions(part):
    for position, name in list(enumerate(CALLS))[part::PARTS]:
        # Edge values take the most time, so each function meets them at one rank. Distributions,
        # ufunc methods and series each have one set of handlers, and so share out the ranks.
        chosen = (position + position // 5) % len(RANKS)
        ranks = [chosen] if re.fullmatch(SHARING, name) else RANKS
        computed = [check(name, rank, 0, at_edges=rank == chosen) for rank in ranks]
        others = (check(name, rank, seed) for seed in range(1, 9) for rank in RANKS)
        assert any(computed) or any(others), f"no call of {name} was computed by its handler"


@pytest.mark.parametrize(
    ("f", "wrong", "given"),
    [
        (np.square, lambda x: (x * x).T, r"float64\[3, 1\]"),
        (np.square, lambda x: (x * x).astype(np.float32), r"float32\[1, 3\]"),
        (np.square, lambda x: x * x + 0j, r"complex128\[1, 3\]"),
        (np.std, lambda x: np.sum(x).astype(np.float32), r"float32\[\]"),
        (np.modf, lambda x: (x, x, x), "a tuple of 3"),
        (np.flip, lambda x: np.zeros(3), r"float64\[3\]"),
    ],
)
def test_composition_of_another_type_is_an_error(f, wrong, given, mode, monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, f, wrong)
    with pytest.raises(pjd.DifferentiationError, match=f"version of it gives {given}"):
        mode(pjd.grad(lambda x: np.sum(f(x))))(X)


def test_a_handler_that_runs_first_is_checked_too(monkeypatch):
    monkeypatch.setattr("pyjdiff._numpy.eigenvalues.eigenpairs", lambda a, *_: [a])
    with pytest.raises(pjd.DifferentiationError, match="version of it"):
        pjd.grad(lambda a: np.sum(np.linalg.eigvals(a)))(np.eye(2))
