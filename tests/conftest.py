import pytest
from helpers import julia

import pyjdiff as pjd
from pyjdiff import _executable


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """Applied to a transformed function: it runs as it is, or under `jit`."""
    return pjd.jit if request.param == "jit" else lambda f: f


@pytest.fixture
def compiled_tier():
    """Every fused loop is compiled before its first run."""
    usual = julia("PyJDiff.COMPILE_AFTER[]")
    julia("PyJDiff.COMPILE_AFTER[] = 0")
    yield
    julia(f"PyJDiff.COMPILE_AFTER[] = {usual}; empty!(PyJDiff.KERNELS); nothing")
    _executable.load.cache_clear()


@pytest.fixture
def threaded():
    """Every loop of more than one tile is shared among three threads, if its stores allow it."""
    settings = "PyJDiff.THREADS[], PyJDiff.ELEMENTS_PER_THREAD[]"
    usual = julia(settings)
    julia(f"{settings} = 3, 1")
    _executable.load.cache_clear()
    yield
    julia(f"{settings} = {usual}")
    _executable.load.cache_clear()


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=150, help="how many random programs to test")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first one")
    parser.addoption("--soak", action="store_true", help="a million calls and 10,000 shapes")
