"""What can be checked against the real CuPy with no driver. It needs a process of its own."""

import ast
import functools
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import cupy
import cupyx
import cupyx.scipy.special
import numpy as np
import pytest
import scipy
from helpers import ROOT, assert_same, finite_differences, run_python
from pyjdiff._gpu.kernels import Kernels

import pyjdiff as pjd
from pyjdiff._ext.cupy.twins import DIFFERENCES, twin_of
from pyjdiff._gpu import compiling
from pyjdiff._trace.devices import is_device_array

MODULES = {"cupy": cupy, "cupyx": cupyx}
#: One function in CuPy, and two that do the same in NumPy.
SYNONYMS = [{"radians", "deg2rad"}, {"degrees", "rad2deg"}, {"amax", "max"}, {"amin", "min"}]
SYNONYMS += [{"around", "round"}]
STAND_IN = ROOT / "tests" / "cupy_standin" / "dist-packages"


def resolve(dotted):
    first, *rest = dotted.removesuffix(".cublas").split(".")
    return functools.reduce(getattr, rest, MODULES[first])


def signature_of(f):
    """Cython leaves some only in the docstring's first line, with C's types."""
    match = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", (f.__doc__ or "").split("\n")[0])
    if match and (inspect.isclass(f) or not hasattr(f, "__code__")):
        listed = re.sub(r"\(.*?\)", "0", match[1]).replace("\\", "").split(", ") if match[1] else []
        names = [re.sub(r"=.*", "=0", item).split()[-1] for item in listed if item != "self"]
        return inspect.signature(eval(f"lambda {', '.join(names)}: 0"))
    return inspect.signature(f)


def check_calls():
    """Each name that the product takes from CuPy exists, and each call fits its signature."""
    calls = 0
    for path in [*(ROOT / "gpu").glob("*.py"), *(ROOT / "pyjdiff").rglob("*.py")]:
        text = re.sub(
            r'(sys\.modules\[|importlib\.import_module\()"cupy"[])]', "cupy", path.read_text()
        )
        for node in ast.walk(ast.parse(text)) if "cupy" in text else ():
            target = node.func if isinstance(node, ast.Call) else node
            if isinstance(target, ast.Attribute) and re.fullmatch(
                r"cupyx?\.[.\w]+", name := ast.unparse(target)
            ):
                member = resolve(name)
                if isinstance(node, ast.Call):
                    signature_of(member).bind(*node.args, **{k.arg: 0 for k in node.keywords})
                    calls += 1
    assert calls > 20


def check_stand_in():
    """It has no name that CuPy lacks, and cuBLAS's parameters come in the same order."""
    script = """
import cupy, cupyx, inspect
def names(at, prefix, depth):
    for name in dir(at):
        member = getattr(at, name)
        if name[0] != "_" and name not in IMPORTED:
            print(f"{prefix}.{name}")
            if depth and name != "cublas" and (inspect.ismodule(member) or name in OPENED):
                names(member, f"{prefix}.{name}", depth - 1)
IMPORTED = "contextlib cupy SimpleNamespace np on_device zlib".split()
OPENED = "ndarray ufunc RawKernel RawModule Module Device Stream".split()
OPENED += "runtime compiler memory nvrtc".split()
names(cupy, "cupy", 2), names(cupyx, "cupyx", 0)
"""
    path = f"import sys; sys.path[:0] = {[str(STAND_IN), str(Path(__file__).parent)]!r}"
    done = run_python(path + script)
    assert done.returncode == 0 and len(done.stdout.split()) > 100, done.stderr
    for name in done.stdout.split():
        resolve(name)
    batched = (
        "handle transa transb m n k alpha A lda strideA B ldb strideB beta C ldc strideC batchCount"
    )
    single = [name for name in batched.split() if not name.startswith(("stride", "batch"))]
    # The module imports only beside cuBLAS itself, but its docstrings are in the file.
    (binary,) = (Path(cupy.__file__).parents[1] / "cupy_backends/cuda/libs").glob("cublas.*.so")
    found = re.findall(rb"\0[sdcz]gemm(StridedBatched)?\((intptr_t.*?)\)", binary.read_bytes())
    assert len(found) == 8
    for suffix, listed in found:
        names = [item.split()[-1] for item in listed.decode().split(", ")]
        assert names == (batched.split() if suffix else single)


def check_compiler():
    kernels = Kernels()
    # It would ask the driver for the device.
    cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_90", "cubin")
    kernels.number_of("(float *x) { *x = op_exp(*x); }")
    binary = compiling._compile(kernels.source())
    assert binary.startswith(b"\x7fELF") and b"fused0" in binary
    # The key of the disk cache holds such a binary, which must repeat and show the target.
    empty = 'extern "C" __global__ void empty() {}'
    samples = [compiling._compile(empty) for _ in range(2)]
    for target in ("-arch=sm_80", "cubin"), ("-arch=compute_90", "ptx"):
        cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda _, target=target: target
        samples.append(compiling._compile(empty))
    assert samples[0] == samples[1] and len(set(samples)) == 3


def check_tracing():
    """Its functions are never called in a trace, so code written against it needs no driver."""
    assert is_device_array(cupy.ndarray.__new__(cupy.ndarray, _no_init=True))

    def written_against(xp, special, x):
        y = xp.zeros((3, 3)) + xp.eye(3)
        y[0] += xp.matmul(xp.exp(x), y)
        xp.add.at(y, (xp.asarray([1, 1]), xp.arange(2)), special.erf(x[:2]))
        z = xp.abs(xp.fft.fft(xp.linalg.solve(y, x)))
        return xp.einsum("i,i", z, xp.where(x > 0, xp.clip(x, 0, 1), xp.max(x)))

    x = np.array([0.5, -1.0, 2.0])
    gradient = pjd.grad(written_against, 2)
    assert_same(gradient(cupy, cupyx.scipy.special, x), gradient(np, scipy.special, x))
    assert_same(pjd.grad(cupy.fuse()(lambda t: cupy.sin(t)))(0.5), np.cos(0.5).item())
    for name in set(dir(cupy)) & set(np.__all__):
        member = getattr(cupy, name)
        if callable(member) and member is not getattr(np, name):
            twin = twin_of(member).function
            assert twin is getattr(np, name) or {name, twin.__name__} in SYNONYMS, (name, twin)
    kernel = cupy.ElementwiseKernel("T x", "T y", "y = x")
    with pytest.raises(pjd.DifferentiationError, match="no counterpart"):
        pjd.grad(lambda x: kernel(x).sum())(x)


def import_without_cudas_libraries():
    """These parts of cupyx.scipy load them when imported, and a trace calls none."""
    from cupy_backends.cuda import libs

    for name in "cublas", "cusolver", "cusparse":
        setattr(libs, name, sys.modules.setdefault(f"{libs.__name__}.{name}", mock.MagicMock()))
    sys.modules.setdefault("cupyx.cusolver", mock.MagicMock())
    return cupyx.scipy.signal, cupyx.scipy.interpolate


def check_twins():
    """One function of each module, against finite differences of SciPy's."""
    import_without_cudas_libraries()

    def f(sp, x):
        a, grid = np.outer(x, x) + np.eye(4), np.arange(4.0)
        matrix = sp.sparse.diags([x + 3, x[1:]], [0, 1], format="csr")
        spline, plain = sp.interpolate.CubicSpline(grid, x), sp.sparse.eye(4, format="csr")
        assert isinstance(spline, (int, sp.interpolate.PPoly)) and sp.sparse.issparse(matrix)
        assert isinstance(matrix, sp.sparse.csc_matrix | sp.sparse.csr_matrix)
        assert not isinstance(plain, sp.sparse.coo_matrix)
        parts = (
            sp.special.logsumexp(a, 0),
            sp.linalg.solve_triangular(a, x, 0, True),
            sp.linalg.expm(a / 9),
            sp.linalg.toeplitz(x),
            sp.fft.dct(x, norm="ortho"),
            sp.signal.lfilter(x[:2], np.array([1.0, 0.5]), x, zi=None),
            sp.signal.welch(x, nperseg=4)[1] * sp.signal.windows.hann(3),
            sp.ndimage.gaussian_filter(a, 1.0),
            sp.stats.zscore(x),
            spline(grid + 0.3),
            sp.spatial.distance.cdist(a, a + 1),
            sp.spatial.distance_matrix(a, a + 1),
            sp.sparse.linalg.spsolve(matrix, matrix.T @ x),
        )
        return sum(np.sum(np.sin(part)) for part in parts)

    x = np.array([0.5, -1.0, 2.0, 0.3])
    expected = finite_differences(functools.partial(f, scipy), x)
    np.testing.assert_allclose(pjd.grad(f, 1)(cupyx.scipy, x), expected, rtol=1e-6)


def check_differences():
    """The call means what it does in CuPy, or is refused."""
    sp, x, a = cupyx.scipy, np.array([0.5, -1.0, 2.0]), np.ones((3, 3, 3))
    for name in DIFFERENCES:
        assert twin_of(resolve(f"cupyx.scipy.{name}")).name == f"cupyx.scipy.{name}"
    for f, expected in [
        (lambda x: cupy.concatenate(tup=[x, x]), np.tile(x, 2)),
        (lambda x: cupy.reshape(x, newshape=(3, 1)), x[:, None]),
        (lambda x: cupy.array(x, None, True, "K", False, 2), x[None]),
        (lambda x: x[cupy.argmax(x, 0, None, None, True)], x[2:]),
        (lambda x: cupy.diff(x, prepend=None), np.diff(x)),
        (lambda x: cupy.clip(x, None, 1), np.minimum(x, 1)),
        (lambda x: cupy.sum(x, where=x > 0), np.float64(2.5)),
        (lambda x: x[cupy.ravel_multi_index(([4],), (3,))], x[1:2]),
        (lambda x: cupy.put(y := 1 * x, [4], x[0]) or y, x[[0, 0, 2]]),
        (lambda x: cupy.c_[cupy.r_[x, 1], cupy.r_[2, x]], np.c_[np.r_[x, 1], np.r_[2, x]]),
        (lambda x: cupy.asnumpy(x, None, "C", None), x),
        (lambda x: sp.fft.fft(x, plan=object()).real, np.fft.fft(x).real),
        (lambda x: sp.linalg.expm(a=np.diag(x)), np.diag(np.exp(x))),
        (lambda x: x * sp.fft.next_fast_len(11), 12 * x),
        (
            lambda x: sp.linalg.solve_triangular(np.diag(x), x * np.inf),
            np.array([np.nan] * 2 + [np.inf]),
        ),
    ]:
        assert_same(pjd.vjp(f, x)[0], expected)
    for f, cause in [
        (lambda x: sp.signal.lfilter(x, x[:1], x, -1, x[:2]), "filter's state"),
        (lambda x: sp.signal.sosfilt_zi(np.r_[x, x][None]), "filter's state"),
        (lambda x: sp.signal.hilbert2(a[0] * x), "Nyquist"),
        (lambda x: sp.linalg.toeplitz(a[0] * x), "flattens"),
        (lambda x: sp.linalg.solve_triangular(a, a[0] * x), "stack of vectors"),
        (lambda x: sp.sparse.random(3, 3) @ x, "random numbers"),
        (lambda x: sp.sparse.linalg.lsqr(sp.sparse.diags(x), x), "direct solver"),
        (lambda x: sp.ndimage.affine_transform(x, [1], texture_memory=True), "texture_memory"),
        (lambda x: object.__new__(sp.interpolate.PPoly)(x), "made outside"),
    ]:
        with pytest.raises(pjd.DifferentiationError, match=cause):
            pjd.vjp(f, x)


def check_without_a_driver():
    if not cupy.is_available():
        with pytest.raises(RuntimeError, match="no CUDA driver"):
            pjd.to_device(np.ones(2), "cuda")


def main():
    assert Path(cupy.__file__).parents[1] != STAND_IN
    for check in check_calls, check_stand_in, check_compiler, check_tracing, check_without_a_driver:
        check()
    check_twins()
    check_differences()
