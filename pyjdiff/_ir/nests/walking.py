"""Walking a program together with the code of its nests, and the programs which that calls."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pyjdiff._base.source import Source
from pyjdiff._ir.declarations import DECLARATIONS
from pyjdiff._ir.nests.code import Call, Code, Instruction, flattened
from pyjdiff._ir.program import IR, Statement, statements_in

#: The primitives that hold code.
NESTS = frozenset(op for op, d in DECLARATIONS.items() if "Code" in d["params"].values())


def all_statements(program: IR) -> Iterator[Statement]:
    for statement in statements_in(program):
        for code in statement.params if statement.op in NESTS else ():
            for instruction in flattened(code.body) if type(code) is Code else ():
                if instruction.op == "call":
                    yield from all_statements(instruction.param.program)
        yield statement


def with_sources(program: IR, changed: Callable[[Source], Source]) -> IR:
    def block(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
        return tuple(
            x._replace(
                param=param(x.param), blocks=tuple(map(block, x.blocks)), source=changed(x.source)
            )
            for x in instructions
        )

    def param(x: Any) -> Any:
        if type(x) is Code:
            return dataclasses.replace(x, body=block(x.body))
        if type(x) is Call:
            return x._replace(program=param(x.program))
        return with_sources(x, changed) if type(x) is IR else x

    statements = tuple(
        s._replace(params=tuple(map(param, s.params)), source=changed(s.source))
        for s in program.statements
    )
    return IR(statements, program.output, program.output_type)
