"""`to_device`, and the names of devices."""

import operator
import re
import sys
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._trace.devices import Device, moved
from pyjdiff._trace.tape import CURRENT


def _device_count() -> int:
    try:
        import cupy
    except ImportError as error:
        cause = f"A GPU needs CuPy, which cannot be imported ({error})."
        way_out = 'Install it: pip install "pyjdiff[gpu]", or cupy-cuda12x for a CUDA 12 driver.'
        raise ImportError(explain(cause, way_out), name="cupy") from None
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        cause = f"CuPy finds no GPU, or no CUDA driver that suits it ({error})."
        way_out = (
            "Check that nvidia-smi lists the GPU, and that CuPy is built for its CUDA version."
        )
        raise RuntimeError(explain(cause, way_out)) from None


def _parsed(device: Any) -> Device:
    if type(device).__module__.startswith("cupy") and hasattr(device, "id"):
        return device.id
    if isinstance(device, str) and device == "cpu":
        return None
    match = re.fullmatch(r"cuda(?::([0-9]+))?", device) if isinstance(device, str) else None
    if not match and (isinstance(device, bool) or not isinstance(device, (int, np.integer))):
        way_out = 'Pass "cpu", "cuda", "cuda:0", the number of a GPU or a cupy.cuda.Device.'
        raise ValueError(explain(f"{device!r} is not a device.", way_out))
    count = _device_count()
    if match and match[1] is None:
        return sys.modules["cupy"].cuda.runtime.getDevice()
    number = int(match[1]) if match else operator.index(device)
    if not 0 <= number < count:
        cause = f"There is no cuda:{number}: CuPy finds {count} GPU(s)."
        raise ValueError(explain(cause, "Check the number, and CUDA_VISIBLE_DEVICES."))
    return number


def to_device(tree: Any, device: Any) -> Any:
    """Return `tree` with its arrays on `device`, and its other leaves as they are.

    `device` is `"cpu"`, `"cuda"` for the current GPU, `"cuda:1"`, a GPU's number or a
    `cupy.cuda.Device`. Arrays that are there already are not copied. See `docs/guides/gpu.md`.

    >>> pjd.to_device({"w": np.ones(2), "name": "first"}, "cpu")
    {'w': array([1., 1.]), 'name': 'first'}

    Inside a traced function it does nothing, since everything there follows the arguments' device.
    """
    target = _parsed(device)
    if CURRENT.tape is not None:
        return tree
    leaves, structure = flatten(tree)
    return unflatten(structure, (moved(leaf, target) for leaf in leaves))
