"""What a program is lowered to: loops, which become generated kernels, and calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyjdiff._ir.program import Shape

from .views import Buffer, Formula, View


class Pointer(NamedTuple):
    """As an operand, the address of a view's element. The code may go anywhere from there."""

    view: View
    is_written: bool = False


class Flag(NamedTuple):
    """As an operand, the address of a boolean in the program's status."""

    position: int


Operand = View | Pointer | Flag


class Reduction(NamedTuple):
    axes: Shape
    #: Into how many results each sum is cut, so that enough blocks are at work.
    parts: int


class Access(NamedTuple):
    buffer: Buffer
    is_write: bool
    #: Two accesses with equal patterns, other than None, can share a kernel.
    pattern: object = None


@dataclass
class Loop:
    """The C++ expression `code`, with `{i}` for operand i, at each index of `shape`.

    All its views have that shape, which has no axis of size 1.
    """

    shape: Shape
    code: str
    operands: list[Operand]
    #: Where the value goes, unless the code is there for its effect.
    target: View | None = None
    #: The name of the functor that folds values into the target, and over what.
    fold: str | None = None
    reduction: Reduction | None = None
    #: Whether the target is a part of a new buffer that no other part overlaps.
    is_piece: bool = False

    @property
    def weight(self) -> int:
        """Its operands and result, in units of the 8 bytes that most take as parameters."""
        views = [x for x in self.operands if isinstance(x, View)]
        wide = sum(isinstance(x.buffer, Formula) and x.dtype.itemsize > 8 for x in views)
        return len(self.operands) + 1 + 2 * wide

    def accesses(self) -> Iterator[Access]:
        for operand in self.operands:
            if isinstance(operand, Pointer):
                yield Access(operand.view.buffer, operand.is_written)
            elif isinstance(operand, View) and not isinstance(operand.buffer, Formula):
                yield Access(operand.buffer, False, operand)
        if self.target is not None:
            pattern = None if self.fold else "piece" if self.is_piece else self.target
            yield Access(self.target.buffer, True, pattern)


@dataclass
class Call:
    """`function(*arrays)` for the `operands`. It makes the arrays that `results` stand for."""

    function: Callable[..., Any]
    operands: list[View]
    results: list[View]
    #: Whether the status comes before the operands.
    takes_status: bool = False

    def accesses(self) -> Iterator[Access]:
        yield from (Access(view.buffer, False) for view in self.operands)
        yield from (Access(view.buffer, True) for view in self.results)


@dataclass
class Routine:
    """`function(*addresses)`, of `operands` and then of the `target` that it fills."""

    function: Callable[..., None]
    operands: list[View]
    target: View

    def accesses(self) -> Iterator[Access]:
        yield from (Access(view.buffer, False) for view in self.operands)
        yield Access(self.target.buffer, True)


Step = Loop | Call | Routine
