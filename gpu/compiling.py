"""Reading CUDA sources, and compiling the generated ones through NVRTC for the current device."""

import functools
from pathlib import Path
from typing import Any

import cupy

from . import disk_cache

#: NumPy keeps subnormal numbers, and rounds a product before it adds to it.
EXACT_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")


@functools.cache
def read_source(filename: str) -> str:
    return Path(__file__).with_name(filename).read_text(encoding="utf-8")


def exact_module(source: str) -> Any:
    """A module of `extern "C"` kernels that round as NumPy does, which no `RawModule` can."""
    return _exact_module(source, cupy.cuda.runtime.getDevice())


def _compile(source: str) -> bytes:
    return cupy.cuda.compiler.compile_using_nvrtc(source, EXACT_OPTIONS, cache_in_memory=True)[0]


@functools.cache
def _toolchain(device: int) -> tuple[Any, ...]:
    """An empty kernel's binary shows the compiler's build, its target, and PTX or machine code."""
    versions = cupy.__version__, cupy.cuda.nvrtc.getVersion()
    sample = _compile('extern "C" __global__ void empty() {}')
    return *versions, cupy.cuda.Device(device).compute_capability, sample


@functools.lru_cache(maxsize=256)
def _exact_module(source: str, device: int) -> Any:
    key = repr((source, EXACT_OPTIONS, _toolchain(device)))
    module = cupy.cuda.Module()
    module.load(disk_cache.cached(key, lambda: _compile(source)))
    return module
