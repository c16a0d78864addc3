"""Running a compiled loop in the trace, and recording it."""

import functools
import operator
import re
from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._base.source import Source, source_in, user_source
from pyjdiff._capture import draws
from pyjdiff._ir.nests.code import RAISES, Code
from pyjdiff._ir.nests.dependence import dependence_of
from pyjdiff._ir.program import TupleType
from pyjdiff._loops.draws import Schedule
from pyjdiff._trace.tape import Node, Tape, bind, bind_known, guard, value_of
from pyjdiff._trace.ties import note_generator
from pyjdiff._trace.tracer import Kind, Tracer, node_of, wrap
from pyjdiff._transforms.running.binding import bind_unless_endless
from pyjdiff._transforms.running.executable import load_statement


class Stopped(Exception):
    """A check has failed, in the step with this number; or in none, for -1."""

    def __init__(self, step: int, check: int, source: Source) -> None:
        self.step, self.check, self.source = step, check, source


class Drawn(NamedTuple):
    """The operand that holds the draws from a generator, and the output that counts those taken."""

    generator: Any
    schedule: Schedule
    operand: int
    output: int


class Outputs:
    """Those of a `nest` on the tape. Each depends only on the operands that it is made of."""

    def __init__(
        self, tape: Tape, code: Code, operands: Sequence[Any], packed: Any, has_run: bool
    ) -> None:
        self.has_run = has_run
        self._tape, self._code, self._operands, self._packed = tape, code, operands, packed

    def _node(self, position: int) -> Any:
        at_all, smoothly = (
            marks[~(len(self._operands) + position)] for marks in dependence_of(self._code)
        )
        nodes = [
            (1 << i, x) for i, x in enumerate(self._operands) if type(x) is Node and at_all >> i & 1
        ]
        if not nodes and self.has_run:
            return value_of(self._packed)[position]
        node: Any = bind("getindex", (self._packed,), position)
        if self.has_run:
            mapped = self._tape.mapped_regions
            node.regions = functools.reduce(
                operator.or_,
                (x.regions if smoothly & bit else x.regions & mapped for bit, x in nodes),
            )
        return node

    def value(self, position: int, kind: Kind) -> Any:
        return wrap(self._node(position), kind)

    def integer(self, position: int) -> int:
        return int(guard(self._node(position)))


def _computed(code: Code, operands: Sequence[Any]) -> Any:
    values = [np.asarray(value_of(x)) for x in operands]
    try:
        return load_statement("nest", values, TupleType(code.outputs), (code,))(*values)
    except GuardFailed as failure:
        found = re.search(r"at step (-?\d+), for check (\d+)", str(failure))
        step, check = map(int, found.groups() if found else (-1, RAISES))
        raise Stopped(step, check, source_in(str(failure)) or user_source()) from None


def _peeked(drawn: Drawn, count: int) -> Any:
    state = draws.state_of(drawn.generator)
    try:
        return drawn.schedule.draw(drawn.generator, count)
    finally:
        draws.set_state(drawn.generator, state)


def run(
    tape: Tape, code: Code, operands: list[Any], drawn: Sequence[Drawn], is_skipped: bool
) -> Outputs:
    """Nothing has changed if it raises `Stopped`."""
    for x in drawn:
        operands[x.operand] = _peeked(x, code.inputs[x.operand].shape[0])
    if is_skipped:
        given = [tape.read(x) for x in operands]
        packed = bind_unless_endless("nest", given, TupleType(code.outputs), code)
    else:
        values = _computed(code, operands)
        for x in drawn:
            note_generator(x.generator)
            numbers = draws.draw(
                tape, MethodType(x.schedule.draw, x.generator), int(values[x.output])
            )
            spare = np.zeros(code.inputs[x.operand].shape[0] - len(numbers))
            numbers = np.concatenate([numbers, spare]) if spare.size else numbers
            operands[x.operand] = node_of(numbers) if type(numbers) is Tracer else numbers
        packed = bind_known("nest", operands, values, code)
    if type(packed) is Node:  # its checks must run, and its ties be watched, whatever is used of it
        bind_known("guard", (bind_known("getindex", (packed,), np.False_, 0), np.False_), ())
    outputs = Outputs(tape, code, operands, packed, not is_skipped)
    for x in drawn:
        outputs.integer(x.output)
    return outputs
