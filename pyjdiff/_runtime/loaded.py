"""A program loaded into Julia."""

import functools
import itertools
import operator
import struct
import weakref
from typing import Any

import numpy as np

from pyjdiff._ir.program import IR, leaf_types
from pyjdiff._ir.serialisation import encode
from pyjdiff._runtime import calls
from pyjdiff._runtime.messages import Reference
from pyjdiff._runtime.progress import Task

_handles = itertools.count()


class Loaded:
    """A program in Julia, differentiated by the rules of one moment."""

    def __init__(self, program: IR) -> None:
        self.handle = next(_handles)
        weakref.finalize(self, calls.released.append, self.handle).atexit = False
        self.rules = calls.generations().rules
        with Task("compiling"):
            reply = calls.ask("load", handle=self.handle, program=encode(program))
        self.calls_out = reply["calls_out"]
        self._makers = [
            functools.partial(np.zeros if is_zero else np.empty, type_.shape, type_.dtype)
            for is_zero, type_ in zip(reply["zeros"], leaf_types(program.output_type))
        ]
        self.computed = [not is_zero for is_zero in reply["zeros"]]
        inputs = [s.type for s in program.statements if s.op == "input"]
        count = sum(1 for type_ in inputs for _ in leaf_types(type_)) + sum(self.computed)
        self._pack = struct.Struct(f"{count}P").pack

    def new_outputs(self) -> list[Any]:
        return list(map(operator.call, self._makers))

    def run(self, arrays: list[Any]) -> None:
        """On the inputs, and then the outputs that are computed."""
        if self.calls_out:
            objects = [Reference(id(array), array) for array in arrays]
            calls.ask("run", handle=Reference(self.handle, self), objects=objects)
        else:
            calls.run(self.handle, self._pack(*map(id, arrays)))
