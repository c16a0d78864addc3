"""Traced values that one language lends to the other.

The callee makes each one an input of a program of its own, and hands that back with the origin of
every input. An origin may be a value of the callee's own language, which a function called back
has closed over; the caller then borrows it in turn. So no path through both loses a gradient.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._tracing.tape import Node, Tape


@dataclass
class Lender:
    """A call to Julia during a trace, and the nodes that Julia has been given, by id."""

    tape: Tape
    lent: dict[int, Node] = field(default_factory=dict)

    def lend(self, node: Node, is_array: bool = True) -> list[Any]:
        self.lent[node.id] = node = self.tape.detached(self.tape.read(node))
        return ["traced", node.id, np.asarray(node.value), is_array, node.is_mapped]


@dataclass
class Borrower:
    """A call from Julia during a trace. `origins` has Julia's number for each borrowed node."""

    tape: Tape
    #: The region that stands for whatever Julia will do with the program.
    bit: int
    origins: dict[int, int] = field(default_factory=dict)

    def borrow(self, number: int, value: Any, is_mapped: bool) -> Node:
        tape = self.tape
        node = tape.input(value)
        node.regions |= self.bit * (value.dtype.kind in "fc")
        node.regions |= (tape.open_regions & tape.mapped_regions) * is_mapped
        self.origins[node.id] = number
        return node


class _Open(threading.local):
    """The innermost call in each direction."""

    lender: Lender | None = None
    borrower: Borrower | None = None


OPEN = _Open()


@contextmanager
def opened(**calls: Lender | Borrower | None) -> Iterator[None]:
    outer = vars(OPEN).copy()
    vars(OPEN).update(calls)
    try:
        yield
    finally:
        vars(OPEN).clear()
        vars(OPEN).update(outer)
