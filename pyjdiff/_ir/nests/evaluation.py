"""The values of `nest` and `nest_pullback` without Julia.

When the stack passes its budget, the forward sweep leaves a checkpoint and starts the stack anew.
When the reverse sweep has emptied the stack, that is filled again from the checkpoint before.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._base.source import describe
from pyjdiff._ir.nests.code import FULL, RAISES, Call, Code, Instruction
from pyjdiff._ir.nests.scalars import NATIVE, DType, to_scalar
from pyjdiff._ir.nests.translation import translated
from pyjdiff._ir.program import IR, ArrayType, Statement, input_types

#: Runs the program of a `call` on its inputs.
RunProgram = Callable[[IR, Sequence[Any]], Any]
#: Computes again an elementwise statement that has yielded a NaN, and marks that.
MarkNans = Callable[[Statement, list[Any]], Any]

#: In slots of eight bytes.
STACK_BUDGET = 1 << 24

_REASONS = {RAISES: "Python would raise an error", FULL: "a list outgrows its room"}


class _Checkpoint(NamedTuple):
    #: The step and the values that it needs, and the sweep's own arrays. None at the start.
    state: tuple[Any, ...] | None
    arrays: list[Any] | None
    ceiling: float


class _Machine:
    """What the translated code calls."""

    def __init__(self, run_program: RunProgram, mark_nans: MarkNans | None) -> None:
        self._run_program, self._mark_nans = run_program, mark_nans
        self.top, self.ceiling = 0, math.inf
        self.is_in_call, self._is_recording = False, False
        self._stack = np.zeros(1, np.uint64)
        self._checkpoints: list[_Checkpoint] = []
        #: What is running.
        self._code: Code
        #: Of the forward sweep.
        self._forward: Code
        self._arrays: list[Any]
        #: The marked NaN of each instruction that has yielded a single one.
        self._nans: dict[int, Any] = {}

    def _run(self, code: Code, arrays: list[Any], state: tuple[Any, ...] | None = None) -> int:
        self._code = code
        return translated(code, self._mark_nans is not None)(self, arrays, state)

    def sweep(self, code: Code, operands: Sequence[Any]) -> tuple[Any, ...]:
        self._run(code, arrays := _arrays_of(code, operands))
        return tuple(x.reshape(t.shape) for x, t in zip(arrays[len(operands) :], code.outputs))

    def record(self, forward: Code, operands: Sequence[Any]) -> None:
        self._forward, self._arrays = forward, _arrays_of(forward, operands)
        self._is_recording, self.ceiling = True, STACK_BUDGET
        self._checkpoints.append(_Checkpoint(None, None, self.ceiling))
        self.top = self._run(forward, self._arrays)
        self._checkpoints.pop()
        self._is_recording, self.ceiling = False, math.inf

    def pause(self, state: tuple[Any, ...]) -> bool:
        """The stack has passed its ceiling. Whether the run is to end there."""
        if not self._is_recording:
            return True
        own = [array.copy() for array in self._arrays[len(self._forward.inputs) :]]
        # Once the checkpoints outweigh the stack it grows with them, as the root of the steps.
        held = len(self._checkpoints) * sum(array.nbytes for array in own)
        self.ceiling = max(self.ceiling, held // 8)
        self._checkpoints.append(_Checkpoint(state, own, self.ceiling))
        return False

    def refill(self, top: int, count: int) -> int:
        """The top of a stack from which `count` slots can be released."""
        if top or not self._checkpoints or self.ceiling != math.inf:
            raise IndexError
        (state, own, self.ceiling), backward = self._checkpoints.pop(), self._code
        inputs, self.top = self._arrays[: len(self._forward.inputs)], 0
        arrays = _arrays_of(self._forward, inputs) if own is None else inputs + own
        top = self._run(self._forward, arrays, state)
        self._code, self.ceiling = backward, math.inf
        if not 0 <= count <= top:
            raise IndexError
        return top

    def grow(self, top: int, count: int) -> None:
        if not 0 <= count < 2**48:
            raise IndexError
        stack = np.zeros((top + count) * 3 // 2 + 4096, np.uint64)
        stack[:top] = self._stack[:top]
        self._stack = stack

    def views(self, dtypes: Sequence[DType]) -> list[Any]:
        """For each dtype, the stack as an array and for single elements; and then its capacity."""
        capacity = len(self._stack) - 1  # a complex128 takes the next slot too
        arrays = [np.ndarray(capacity, dtype, self._stack, strides=(8,)) for dtype in dtypes]
        return [*(view for array in arrays for view in (array, self.elements(array))), capacity]

    @staticmethod
    def elements(array: Any) -> Any:
        return memoryview(array) if array.dtype in NATIVE else array

    def fail(self, check: Instruction, step: int) -> NoReturn:
        when = f" at step {step}" if step >= 0 else ""
        reason = _REASONS.get(check.param, "it comes to code that was not compiled")
        raise GuardFailed(f"a compiled loop stops{when}, as {reason}\n{describe(check.source)}")

    def call(self, call: Call, arrays: list[Any]) -> None:
        types = self._code.arrays
        whole = [arrays[a].reshape(types[a].shape) for a in call.arrays]
        count, self.is_in_call = len(input_types(call.program)), True
        for array, result in zip(whole[count:], self._run_program(call.program, whole[:count])):
            array[...] = result
        self.is_in_call = False

    def blame(self, site: tuple[Instruction, list[DType]], value: Any, *operands: Any) -> Any:
        """`value`, with a mark in each NaN that no operand had."""
        assert self._mark_nans is not None
        (instruction, dtypes), is_single = site, not isinstance(value, np.ndarray)
        if is_single and id(site) in self._nans:
            return self._nans[id(site)]
        arrays, is_new = list(map(np.asarray, operands, dtypes)), np.isnan(value)
        for array in arrays:
            is_new = is_new & (array == array)
        if not is_new.any():
            return value
        dtype = self._code.dtypes[instruction.result]
        params, type_ = (dtype,) * (instruction.op == "cast"), ArrayType(dtype, np.shape(value))
        statement = Statement(instruction.op, (), params, type_, instruction.source)
        marked = self._mark_nans(statement, arrays)
        return self._nans.setdefault(id(site), to_scalar(dtype, marked)) if is_single else marked


def _arrays_of(code: Code, operands: Sequence[Any]) -> list[Any]:
    """They are flat. A memoryview takes only those that are aligned and of the plain dtype."""
    inputs = [
        np.require(x, t.dtype, ["C", "A", "E"]).reshape(-1).view(t.dtype)
        for x, t in zip(operands, code.inputs)
    ]
    return inputs + [np.zeros(math.prod(t.shape), t.dtype) for t in code.arrays[len(inputs) :]]


def evaluate_nest(
    statement: Statement,
    operands: Sequence[Any],
    run_program: RunProgram,
    mark_nans: MarkNans | None = None,
) -> tuple[Any, ...]:
    machine = _Machine(run_program, mark_nans)
    try:
        with np.errstate(all="ignore"):
            if statement.op == "nest":
                return machine.sweep(statement.param("code"), operands)
            machine.record(statement.param("forward"), operands)
            return machine.sweep(statement.param("backward"), operands)
    except IndexError:
        if machine.is_in_call:
            raise
        cause = "The program is not valid: a nest reaches outside an array."
        raise ValueError(f"{cause}\n{describe(statement.source)}") from None
