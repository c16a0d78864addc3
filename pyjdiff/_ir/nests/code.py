"""Loops and branches over numbers and flat arrays. See `docs/internals/ir.md#nests`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import Source
from pyjdiff._ir.program import IR, ArrayType

#: For a value or an array that an instruction does not have. To a load or a write, the stack.
NONE = -1
LOOPS = frozenset(("steps", "for", "each"))
WRITES = frozenset(("store", "accumulate"))
#: The numbers of the checks that fail where Python would raise, and where an array of no known size
#: is full. Any greater one stands for code that was left out.
RAISES, FULL = 0, 1


class Instruction(NamedTuple):
    op: str
    result: int
    args: tuple[int, ...]
    array: Any
    #: A literal's number, a check's, or a `Call`.
    param: Any
    blocks: tuple[Sequence["Instruction"], ...]
    source: Source


class Call(NamedTuple):
    program: IR
    #: Its inputs, and then its outputs.
    arrays: tuple[Any, ...]


@dataclass(slots=True)
class Code:
    """Its arrays are the inputs, the outputs and the locals, in that order. It never changes."""

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    locals: tuple[ArrayType, ...]
    #: Of each value.
    dtypes: tuple[np.dtype[Any], ...]
    body: Sequence[Instruction]
    #: What its last outputs count, if it has been made to look for ties. Julia is not told.
    tallies: tuple[Any, ...] = ()
    _hash: int = field(default=0, init=False, repr=False, compare=False)

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((self.inputs, self.body))
        return self._hash

    @property
    def arrays(self) -> tuple[ArrayType, ...]:
        return (*self.inputs, *self.outputs, *self.locals)


def flattened(block: Sequence[Instruction]) -> Iterator[Instruction]:
    """The instructions at any depth, each before those that it holds."""
    for instruction in block:
        yield instruction
        for inner in instruction.blocks:
            yield from flattened(inner)
