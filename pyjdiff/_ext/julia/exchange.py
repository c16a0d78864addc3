"""Traced values that one language hands to the other.

The callee makes each one an input of a program of its own, and hands that back with the origin of
every input. An origin may be a value of the callee's own language, which a function called back
has closed over; the caller then takes it in as well. So no path through both loses a gradient.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._ext.julia.values import HELD
from pyjdiff._runtime.messages import Message
from pyjdiff._trace.session import tracing
from pyjdiff._trace.tape import Node, Tape


@dataclass
class CallOut:
    """A call to Julia during a trace, and the nodes that Julia has been given, by id."""

    tape: Tape
    #: The call from Julia that this one is made in, whose values Julia may have closed over.
    within: "CallIn | None"
    exported: dict[int, Node] = field(default_factory=dict)
    calls_python: bool = False

    def export(self, node: Node, is_array: bool = True) -> list[Any]:
        node = self.exported[node.id] = self.tape.detached(node)
        return ["traced", node.id, np.asarray(node.value), is_array]

    @property
    def regions(self) -> int:
        """The open regions on which any value that Julia computes may depend."""
        bits = (node.regions for node in self.exported.values())
        outer = self.within.regions if self.within else 0
        return functools.reduce(operator.or_, bits, outer) & self.tape.open_regions


@dataclass
class CallIn:
    """A call from Julia during a trace. `origins` has Julia's number for each node taken in."""

    tape: Tape
    regions: int
    origins: dict[int, int] = field(default_factory=dict)

    def take_in(self, number: int, value: Any) -> Node:
        node = self.tape.input(value)
        node.regions |= self.regions & (
            -1 if value.dtype.kind in "fc" else self.tape.mapped_regions
        )
        self.origins[node.id] = number
        return node


class _Open(threading.local):
    """The innermost call in each direction."""

    call_out: CallOut | None = None
    call_in: CallIn | None = None


OPEN = _Open()


@contextmanager
def opened(**calls: CallOut | CallIn | None) -> Iterator[None]:
    outer = vars(OPEN).copy()
    vars(OPEN).update(calls)
    try:
        yield
    finally:
        vars(OPEN).clear()
        vars(OPEN).update(outer)


#: The tapes of finished calls, by the number of the Julia trace that made each.
_lingering: dict[int, list[Tape]] = {}


@contextmanager
def lingering_tape(replayed: bool, julia_trace: int) -> Iterator[Tape]:
    """A new tape. Until Julia's trace ends, a tracer stored from it is not taken for plain."""
    with contextlib.ExitStack() as after, tracing(replayed, arguments=()) as tape:
        try:
            yield tape
        finally:
            on_close, tape.on_close = tape.on_close, []
            for name, value in ("live", True), ("replayed", True), ("on_close", on_close):
                after.callback(setattr, tape, name, value)
            _lingering.setdefault(julia_trace, []).append(tape)


def take_news(message: Message) -> None:
    """Let go of what Julia has done with."""
    for number in message["ended"]:
        for tape in _lingering.pop(number, ()):
            tape.close()
    for handle in message["release"]:
        del HELD[handle]
