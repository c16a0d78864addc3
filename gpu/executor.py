"""Running an optimised program on one device, in the current stream."""

import functools
from typing import Any

import cupy
import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._ir.program import IR
from pyjdiff._ir.saved.interpreting import interpret

from . import lower_arrays as lower_arrays
from . import lower_control as lower_control
from . import lower_convolution as lower_convolution
from . import lower_layers as lower_layers
from . import lower_linalg as lower_linalg
from .kernels import Kernels
from .lowering import RULES, Lowering, OnHost
from .plan import contiguous
from .status import Checks

#: The primitives that run on a GPU.
SUPPORTED = frozenset((*RULES, "input", "tuple"))


def _in_numpy(program: IR) -> Any:
    return functools.partial(interpret, program)


class Executor:
    """Making one needs no device. Its kernels are compiled at the first run."""

    def __init__(self, program: IR, device: int, on_host: OnHost = _in_numpy) -> None:
        self.kernels, self._checks = Kernels(), Checks()
        self._plan = Lowering(self.kernels, self._checks, on_host).plan(program, fresh=True)
        self._device, self._is_compiled = device, False

    def run(self, arrays: list[Any]) -> list[Any]:
        """The arrays of the output, for inputs that are on this device or on the host."""
        if cupy.cuda.runtime.getDevice() != self._device:
            with cupy.cuda.Device(self._device):
                return self.run(arrays)
        try:
            if not self._is_compiled:
                self.kernels.compile()
                self._is_compiled = True
            inputs = [
                cupy.asarray(x, order="C") if type(x) is np.ndarray else contiguous(x)
                for x in arrays
            ]
            if not self._checks:
                return self._plan(None, *inputs)
            status = cupy.zeros(len(self._checks), bool)
            outputs = self._plan(status, *inputs)
        except cupy.cuda.memory.OutOfMemoryError as error:
            failure = str(error)  # the error's frames hold the run's buffers
        else:
            self._checks.report(status)
            return outputs
        cause = f"The program does not fit in the memory of cuda:{self._device}. {failure}"
        way_out = "Use a smaller batch, or save less for the gradient with pjd.checkpoint."
        raise MemoryError(explain(cause, way_out))
