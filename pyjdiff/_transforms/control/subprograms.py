"""The program of a body, and how it takes the values that it has captured."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._base.trees import Structure
from pyjdiff._ir.program import IR, NOTHING, ArrayType, TupleType, Type, leaf_types
from pyjdiff._trace.session import leaves_of
from pyjdiff._trace.tape import Node, Value
from pyjdiff._trace.tracer import PYTHON_NUMBER, Kind


@dataclass
class Body:
    """A program whose inputs are `own` arrays and then `captures`, and that returns arrays."""

    program: IR
    own: int
    captures: list[Node]
    structure: Structure
    kinds: list[Kind]
    #: What it returned when it was traced.
    samples: list[Any]

    @property
    def types(self) -> list[ArrayType]:
        return list(leaf_types(self.program.output_type))


def over_shared_operands(*bodies: Body) -> tuple[list[IR], list[Value]]:
    """The programs, each taking its own inputs and then the arrays that any of them captured."""
    captures = {node.id: node for body in bodies for node in body.captures}
    types = {id_: node.tape.statements[id_].type for id_, node in captures.items()}
    operands = [leaf for id_, node in captures.items() for leaf in leaves_of(types[id_], node)]
    return [taking(body, types) for body in bodies], operands


def taking(body: Body, captured: dict[int, Type]) -> IR:
    """The program, taking its own inputs and then each array of the `captured` nodes, by id."""
    old = body.program.statements
    statements = list(old[: body.own])

    def add_input(type_: Type) -> int:
        if isinstance(type_, TupleType):
            args = tuple(map(add_input, type_.elements))
            statements.append(NOTHING._replace(args=args, type=type_))
        else:
            statements.append(NOTHING._replace(op="input", type=type_))
        return len(statements) - 1

    places = {id_: add_input(type_) for id_, type_ in captured.items()}
    remaining, positions = iter(body.captures), list(range(body.own))
    for statement in old[body.own :]:
        if statement.op == "input":
            positions.append(places[next(remaining).id])
        else:
            positions.append(len(statements))
            statements.append(statement._replace(args=tuple(positions[i] for i in statement.args)))
    return IR(tuple(statements), positions[body.program.output], body.program.output_type)


def adapts(kind: Kind, given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether a value takes on the dtype `wanted`, as a Python number does in arithmetic."""
    return kind is PYTHON_NUMBER and np.result_type(given.type(0).item(), wanted) == wanted
