"""Programs loaded into Julia, and looked up by their structure."""

import contextlib
import functools
import itertools
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._bridge import calls
from pyjdiff._ir import IR, Statement, Type, leaf_types, leaf_values, nest, type_of
from pyjdiff._nans import DEBUGGING, find_nan, holds_nan
from pyjdiff._serialisation import decode, encode
from pyjdiff._source import Source
from pyjdiff._tracing.tape import CURRENT, Value, bind_known, value_of

_handles = itertools.count()
#: Handles that Julia drops at the next load; a finaliser may run at any time, so it cannot call.
_released: deque[int] = deque()


class Executable:
    def __init__(self, program: IR) -> None:
        self._handle = next(_handles)
        weakref.finalize(self, _released.append, self._handle).atexit = False
        release = []
        with contextlib.suppress(IndexError):
            while True:
                release.append(_released.popleft())
        zeros = calls.ask("load", handle=self._handle, program=encode(program), release=release)
        self.output_type = program.output_type
        self._outputs = [
            (np.zeros if is_zero else np.empty, type_.shape, type_.dtype)
            for is_zero, type_ in zip(zeros, leaf_types(program.output_type))
        ]
        self._computed = [not is_zero for is_zero in zeros]
        inputs = [s.type for s in program.statements if s.op == "input"]
        count = sum(1 for type_ in inputs for _ in leaf_types(type_)) + sum(self._computed)
        self._pack = struct.Struct(f"{count}P").pack

    def run(self, arrays: list[Any]) -> list[Any]:
        """The output's arrays, given the inputs'. These are ndarrays of exactly the input types."""
        outputs = [make(shape, dtype) for make, shape, dtype in self._outputs]
        computed = itertools.compress(outputs, self._computed)
        calls.run(self._handle, self._pack(*map(id, arrays), *map(id, computed)))
        if DEBUGGING.get() and _is_final() and holds_nan(outputs):
            raise find_nan(self.optimised(), arrays)
        return outputs

    def __call__(self, *inputs: Any) -> Any:
        arrays = [np.asarray(leaf) for leaf in leaf_values(inputs)]
        return nest(self.output_type, iter(self.run(arrays)))

    def text(self) -> str:
        return calls.ask("print", handle=self._handle)

    def optimised(self) -> IR:
        """The program as Julia runs it: gradients expanded, simplified, without dead code."""
        return decode(calls.ask("fetch", handle=self._handle))

    def statistics(self) -> dict[str, int]:
        """Counts of the steps, loops and memory in the plan of the latest run."""
        return calls.ask("statistics", handle=self._handle)


def _is_final() -> bool:
    """Whether a result goes to the user now. Inside a transform, a NaN may yet be discarded."""
    return CURRENT.tape is None or not (CURRENT.tape.regions or CURRENT.tape.replayed)


@functools.lru_cache(maxsize=128)
def load(program: IR) -> Executable:
    return Executable(program)


def bind_subprogram(op: str, operands: Sequence[Value], result: Type, *params: Any) -> Value:
    """`bind` for a primitive that holds a program, and so takes Julia to compute."""
    if CURRENT.tape is not None and CURRENT.tape.shapes_only:
        return bind_known(op, operands, CURRENT.tape.shapes_only.of_type(result), *params)
    values = [value_of(operand) for operand in operands]
    nowhere: Source = ("", 0)
    statements = [Statement("input", (), (), type_of(value), nowhere) for value in values]
    statements.append(Statement(op, tuple(range(len(values))), params, result, nowhere))
    value = load(IR(tuple(statements), len(values), result))(*values)
    return bind_known(op, operands, value, *params)
