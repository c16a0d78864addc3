"""Checks of the CuPy executor. Each saved program must give on the device what it does in NumPy."""

import functools
import importlib
import os
import tempfile
from unittest import mock

import cases
import cupy
import numpy as np

import pyjdiff as pjd
from pyjdiff._base.trees import flatten, paths
from pyjdiff._gpu import compiling
from pyjdiff._ir.primitives import PRIMITIVES


def use_pytorchs_special_functions():
    """As the oracle, in place of SciPy's."""
    import torch

    def on_arrays(f):
        return lambda x: f(torch.tensor(x, dtype=torch.float64)).numpy().astype(x.dtype)

    def polygamma(orders, x):
        # By the zeta function, since PyTorch's trigamma has only nine digits.
        n, wide = torch.tensor(np.floor(orders)).double(), torch.tensor(x).double()
        higher = (-1) ** (n + 1) * torch.lgamma(n + 1).exp() * torch.special.zeta(n + 1, wide)
        return torch.where(n == 0, torch.special.digamma(wide), higher).numpy().astype(x.dtype)

    PRIMITIVES.update({op: on_arrays(getattr(torch.special, op)) for op in ("erf", "erfc")})
    gammaln = on_arrays(torch.special.gammaln)
    PRIMITIVES.update(gammaln=lambda x: np.where(np.isinf(x), x, gammaln(x)), polygamma=polygamma)


try:
    importlib.import_module("scipy.special")
except ImportError:
    use_pytorchs_special_functions()


def assert_agree(actual, expected, slack=1):
    """Names every leaf that differs, since a GPU is not at hand for long."""
    (found, _), (wanted, structure) = flatten(pjd.to_device(actual, "cpu")), flatten(expected)
    faults = []
    for a, b, path in zip(found, wanted, paths(structure), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        tolerance = slack * 200 * np.finfo(b.dtype).eps if b.dtype.kind in "fc" else 0
        try:
            if tolerance and slack:
                scale = np.max(np.abs(b), where=np.isfinite(b), initial=1)
                np.testing.assert_allclose(a, b, tolerance, tolerance * scale, strict=True)
            elif b.dtype.kind == "f":  # each element, to a few units in its last place
                limits = np.finfo(b.dtype)
                rtol, atol = 64 * limits.eps, 4 * limits.smallest_subnormal
                np.testing.assert_allclose(a, b, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(a, b, strict=True)
        except AssertionError as error:
            faults.append(f"{path}: {error}")
    assert not faults, "\n".join(faults)


#: How many times the usual tolerance. Gradients of factorisations amplify rounding.
SLACK = {
    "edges": 0,
    "repeats": 0,
    "table-float64": 100,
    "table-float32": 10,
    "complex_numbers": 1000,
}


def check_program(name):
    program, (_, args) = cases.saved(name), cases.CASES[name]()
    on_device = pjd.to_device(args, "cuda")
    results = program(*on_device)
    assert all(type(leaf) is cupy.ndarray for leaf in pjd.tree.leaves(results))
    assert_agree(results, program(*args), SLACK.get(name, 1))
    np.testing.assert_equal(pjd.to_device(on_device, "cpu"), args)


def check_failures():
    program, (_, (x, places, a)) = cases.saved("failures"), cases.failures()
    guard = pjd.DifferentiationError
    for error, args in [
        (guard, (-1 - x, places, a)),
        (IndexError, (x, places + 1, a)),
        (IndexError, (x, places - 1, a)),
        (guard, (x, places, np.ones((2, 2)))),
        (guard, (x, places, np.diag([1.0, -1.0]))),
        (guard, (x, places, np.array([[0.0, 1], [0, 1]]))),
        (guard, (x, places, np.array([[1.0, 2], [2, 1]]))),
    ]:
        with np.testing.assert_raises_regex(error, r"cases\.py"):
            program(*pjd.to_device(args, "cuda"))
    assert_agree(program(*pjd.to_device((x, places, a), "cuda")), program(x, places, a))


def check_streams_and_devices():
    """On each device in turn, from another one, with operands that are still being computed."""
    program, (_, args) = cases.saved("logistic"), cases.CASES["logistic"]()
    for device in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(device):
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream:
                halves = pjd.to_device([x / 2 for x in args], device)
                operands = [half + half for half in halves]
                with cupy.cuda.Device(0):
                    results = program(*operands)
                stream.synchronize()
        assert {leaf.device.id for leaf in pjd.tree.leaves(results)} == {device}
        assert_agree(results, program(*args))


def check_repeatable():
    """CuPy's own sums through repeated indices would not be."""
    program, args = cases.saved("shapes"), pjd.to_device(cases.shapes()[1], "cuda")
    np.testing.assert_equal(*[pjd.to_device(program(*args), "cpu") for _ in range(2)])


def check_disk_cache():
    """Within one process, a module comes back from its file once it is forgotten."""
    program, (_, args) = cases.saved("tiny"), cases.CASES["tiny"]()
    compiler = cupy.cuda.compiler
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=folder, CUPY_CACHE_IN_MEMORY="0"),
        mock.patch.object(compiler, "compile_using_nvrtc", wraps=compiler.compile_using_nvrtc) as f,
    ):
        for compilations in 2, 1:  # the first is of the empty kernel that identifies the compiler
            (
                f.reset_mock(),
                compiling._exact_module.cache_clear(),
                compiling._toolchain.cache_clear(),
            )
            results = cases.saved("tiny")(*pjd.to_device(args, "cuda"))
            assert f.call_count == compilations
            assert_agree(results, program(*args))


CHECKS = {f"program-{name}": functools.partial(check_program, name) for name in cases.CASES} | {
    f"executor-{check.__name__[6:]}": check
    for check in (check_failures, check_streams_and_devices, check_repeatable, check_disk_cache)
}
#: Between them they make each kind of call to CuPy that generated code relies on.
FIRST = [f"program-{name}" for name in "tiny steps repeats determinants shapes control".split()]
FIRST += [name for name in CHECKS if name.startswith("executor-")]
