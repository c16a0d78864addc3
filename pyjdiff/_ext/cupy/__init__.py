"""CuPy, as the library of the devices."""

import importlib
import sys
from typing import Any

from pyjdiff._base import libraries
from pyjdiff._ext.cupy import counterparts, matrices
from pyjdiff._trace.devices import register_backend


class _CuPy(libraries.LibraryType):
    package, is_on_device = "cupy", True
    owner = staticmethod(counterparts.face_of)
    passes_for = staticmethod(counterparts.passes_for)

    def selected(self, device: int) -> Any:
        return sys.modules["cupy"].cuda.Device(device)

    def upload(self, array: Any) -> Any:
        return sys.modules["cupy"].asarray(array)

    def synchronize(self) -> None:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()

    def executor(self) -> Any:
        return importlib.import_module("pyjdiff._gpu.executor")


class _Concatenator(libraries.LibraryType):
    def methods(self, cls: type) -> dict[str, Any]:
        return {"__getitem__": counterparts.join}


class _Extension(libraries.LibraryType):
    def methods(self, cls: type) -> dict[str, Any]:
        return matrices.methods_of(cls)


_TRAITS = libraries.CALLED_AS_IS, libraries.PURE, libraries.TAKING_TRACERS
libraries.register_package("cupy", *_TRAITS, libraries.READ_AS_ARRAYS, libraries.ON_DEVICES)
libraries.register_package("cupyx", *_TRAITS)
libraries.register_type("cupy.ndarray", _CuPy())
libraries.register_type("cupy.AxisConcatenator", _Concatenator())
libraries.register_type("cupyx", _Extension())
register_backend(_CuPy())
