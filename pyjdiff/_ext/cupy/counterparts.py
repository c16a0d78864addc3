"""Code written against CuPy, in a trace: each function is NumPy's or SciPy's of that name."""

import functools
import importlib
import sys
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.libraries import package_of
from pyjdiff._base.memory import owner_of
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.draws import forbid_replay
from pyjdiff._capture.objects import Owner
from pyjdiff._capture.unhooked import before_library_call
from pyjdiff._ext.cupy.matrices import is_device_matrix, with_host_matrices
from pyjdiff._ext.cupy.twins import Twin, translated, twin_of
from pyjdiff._numpy.containers import map_arrays
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.joining import Concatenator
from pyjdiff._trace.devices import (
    PLACEMENT,
    STANDING_IN,
    is_device_array,
    may_be_on_device,
    note_device,
)
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.tape import CURRENT, Tape, refuse
from pyjdiff._trace.tracer import Tracer, lift, peek

Function = Callable[..., Any]

_PACKAGES = "cupy", "cupyx"
_VALUES = (Tracer, np.ndarray, np.generic)


def _attribute(array: Any, device: int | None, name: str) -> Any:
    """Of a value that the traced code takes for a cupy array."""
    if name == "argsort":
        return lambda *args, **kwargs: dispatch(np.argsort, (array, *args), kwargs)
    if device is None:
        return getattr(array, name)
    if name == "get":
        return functools.partial(_download, array)
    if name == "set":
        return lambda arr, stream=None: _set(array, arr)
    if name == "device":
        return sys.modules["cupy"].cuda.Device(device)
    return getattr(array, name)


def _download(
    a: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
) -> Any:
    copy = intercept(np.array)(a, order=order)
    if out is None:
        return copy
    if not isinstance(peek(target := lift(out)), np.ndarray) or is_device_array(out):
        raise TypeError(f"`out` must be a NumPy array, and not {type(out).__name__}")
    if target.dtype != copy.dtype:
        raise TypeError(f"`out` is of {target.dtype}, and the array of {copy.dtype}")
    if target.shape != copy.shape:
        raise ValueError(f"`out` has the shape {target.shape}, and the array {copy.shape}")
    intercept(np.copyto)(out, copy)
    return out


def _set(array: Any, contents: Any) -> None:
    if CURRENT.tape is not None:
        before_write(CURRENT.tape, array)
    dispatch(np.copyto, (array, contents), {})


def face_of(owner: Any) -> Owner | None:
    if CURRENT.tape is None:  # a function that was defined in a trace keeps its hooks
        return None
    if is_device_array(owner) or (may_be_on_device() and issubclass(type(owner), _VALUES)):
        device = owner.device.id if is_device_array(owner) else PLACEMENT.device
        return Owner(array := lift(owner), functools.partial(_attribute, array, device))
    return None


def passes_for(value: Any, kinds: Any) -> bool:
    """Whether `value` would be an instance of `kinds`, as CuPy's object that it stands for."""
    if PLACEMENT.device is not None and isinstance(value, _VALUES):
        return issubclass(sys.modules["cupy"].ndarray, kinds)
    return may_be_on_device() and _is_of_twin(value, kinds)


def _is_of_twin(value: Any, kinds: Any) -> bool:
    if not isinstance(kinds, type):
        parts = kinds if type(kinds) is tuple else typing.get_args(kinds)
        return any(_is_of_twin(value, part) for part in parts)
    twin = twin_of(kinds) if package_of(kinds) == "cupyx" else None
    return twin is not None and isinstance(twin.function, type) and isinstance(value, twin.function)


def _homes(f: Any) -> list[str]:
    owners = f, type(f), type(getattr(f, "__self__", None))
    return [str(getattr(owner, "__module__", "")) for owner in owners]


def _array_module(on_device: str, on_host: str, /, *args: Any) -> Any:
    is_on_device = PLACEMENT.device is not None or any(
        is_device_array(x) or is_device_matrix(x) for x in args
    )
    return importlib.import_module(on_device if is_on_device else on_host)


def _call_twin(f: Function, twin: Twin, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = translated(f, twin, args, kwargs)
    if twin.name.startswith("cupyx"):
        args, kwargs = with_host_matrices((args, kwargs))
    converts = twin.function is np.asarray or twin.function is np.asanyarray
    first = lift(args[0]) if converts and args else None
    if type(first) is np.ndarray and id(owner_of(first)) not in STANDING_IN:
        args = first.copy("K"), *args[1:]  # as an upload would, so that writes do not reach it
    result = intercept(twin.function)(*args, **kwargs)
    if type(result) is np.ndarray and result.base is None:
        STANDING_IN[id(result)] = result
    return result


def join(concatenator: Any, key: Any) -> Any:
    """`cupy.r_[key]` or `cupy.c_[key]`."""
    cupy = sys.modules["cupy"]
    if CURRENT.tape is None or not (concatenator is cupy.r_ or concatenator is cupy.c_):
        return concatenator[key]
    note_device()
    result = Concatenator(np.r_ if concatenator is cupy.r_ else np.c_)[key]
    if type(result) is np.ndarray:
        STANDING_IN[id(owner_of(result))] = owner_of(result)
    return result


def _call_without_counterpart(tape: Tape, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    def reject(array: Any) -> Any:
        if twin := twin_of(type(getattr(f, "__self__", f))):
            refuse(
                f"This {twin.name} was made outside the function, so it cannot be traced.",
                "Make it inside, where SciPy's takes its place.",
            )
        refuse(
            f"CuPy's {name_of(f)} has no counterpart in NumPy or SciPy, so it cannot be traced.",
            "Write this step with functions that they have too, or call it outside and pass its "
            "result in.",
        )

    map_arrays(reject, (args, kwargs))
    before_library_call(tape, f, "cupy", (*args, *kwargs.values()))
    if any(name.startswith("cupy.random") for name in _homes(f)):
        forbid_replay(tape)
    return f(*args, **kwargs)


@replaces(modules=_PACKAGES, instances_of=_PACKAGES, methods_of=_PACKAGES)
def _replacement(tape: Tape, f: Any) -> Any:
    if not any(name.partition(".")[0] in _PACKAGES for name in _homes(f)):
        return None  # it is of a subclass
    cupy, owner = sys.modules["cupy"], getattr(f, "__self__", None)
    note_device()
    if is_device_array(owner):
        return intercept(getattr(face_of(owner), f.__name__))
    if f is cupy.get_array_module:
        return functools.partial(_array_module, "cupy", "numpy")
    if f is getattr(sys.modules.get("cupyx.scipy"), "get_array_module", None):
        return functools.partial(_array_module, "cupyx.scipy", "scipy")
    if f is cupy.asnumpy:
        return _download
    if type(f).__name__ == "Fusion":  # what cupy.fuse makes of a function
        return intercept(f.func)
    if (twin := twin_of(f)) is not None:
        return functools.partial(_call_twin, f, twin)
    return functools.partial(_call_without_counterpart, tape, f)
