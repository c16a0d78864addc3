import gc
import os

# Idle threads would spin after each product, on cores that other workers need.
# The libraries read these as they load.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
from tiers import TIERS, executor_settings

import pyjdiff as pjd

# JAX gives expected values, each once, so optimising its programs would only take time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Julia then verifies each program after each of its passes, here and in subprocesses.
os.environ.setdefault("PYJDIFF_VERIFY", "1")


def pytest_collection_finish():
    """Python's collector would otherwise walk every test and every library again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """Applied to a transformed function: it runs as it is, or under `jit`."""
    return pjd.jit if request.param == "jit" else lambda f: f


@pytest.fixture
def compiled_tier():
    """Every array goes through loops, and each is compiled before its first run."""
    with executor_settings(**TIERS["compiled"]):
        yield


@pytest.fixture
def threaded():
    """Every loop of more than one tile is shared among three threads, if its stores allow it."""
    with executor_settings(**TIERS["three threads"]):
        yield


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=150, help="how many random programs to test")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first one")
    parser.addoption("--every-width", action="store_true", help="compile all persistent kernels")
    parser.addoption("--write-coverage", action="store_true", help="write the page of coverage")
    parser.addoption("--soak", action="store_true", help="a million calls and 10,000 shapes")
