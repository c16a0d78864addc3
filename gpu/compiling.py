"""Reading CUDA sources, and compiling the generated ones through NVRTC for the current device."""

import functools
from pathlib import Path
from typing import Any

import cupy

#: NumPy keeps subnormal numbers, and rounds a product before it adds to it.
EXACT_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")


@functools.cache
def read_source(filename: str) -> str:
    return Path(__file__).with_name(filename).read_text(encoding="utf-8")


def exact_module(source: str) -> Any:
    """A module of `extern "C"` kernels that round as NumPy does, which no `RawModule` can."""
    return _exact_module(source, cupy.cuda.runtime.getDevice())


@functools.lru_cache(maxsize=256)
def _exact_module(source: str, device: int) -> Any:
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, EXACT_OPTIONS)
    module = cupy.cuda.Module()
    module.load(binary)
    return module
