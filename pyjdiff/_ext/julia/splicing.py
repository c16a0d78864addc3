"""Adding the statements of a program that Julia has traced to the tape."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.source import describe
from pyjdiff._ir.program import IR, ZERO, Statement, TupleType, Type, leaf_types, nest
from pyjdiff._trace.tape import GiveUp, Node, Tape, Value


def splice(
    tape: Tape, program: IR, inputs: Sequence[Value], decisions: Collection[int]
) -> list[Node]:
    """The elements of the output. Julia has computed them, so they hold stand-ins.

    `decisions` are the positions of the guards that stand for branches, and not for errors.
    """
    nodes: list[Any] = []
    remaining = iter(inputs)
    for position, statement in enumerate(program.statements):
        op, _, params, type_, source = statement
        if op == "input":
            nodes.append(tape.read(next(remaining)))
        elif op == "literal":
            nodes.append(tape.read(statement.param("dtype").type(statement.param("value"))))
        elif position == program.output:
            return _operands(tape, statement, nodes)
        elif op == "guard" and not (tape.replayed or _keeps_nest(program, position, decisions)):
            nodes.append(None)
        else:
            operands = _operands(tape, statement, nodes)
            if position in decisions:
                _check_decision(tape, statement, operands[0])
            nodes.append(tape.record(op, operands, params, _zeros(type_)))
            if source[0]:
                tape.statements[-1] = tape.statements[-1]._replace(source=source)
    raise ValueError("the program does not end in a tuple")


def _keeps_nest(program: IR, position: int, decisions: Collection[int]) -> bool:
    """Whether it is the guard of a nest's first output, by which that nest's ties are watched."""
    path = [program.statements[position]]
    while len(path) < 4 and path[-1].args and path[-1].op != "tuple":
        path.append(program.statements[path[-1].args[0]])
    is_of_nest = [x.op for x in path] == ["guard", "equal", "getindex", "nest"]
    return is_of_nest and path[2].params == (0,) and position not in decisions


def _operands(tape: Tape, statement: Statement, nodes: list[Node]) -> list[Node]:
    types = statement.type.elements if isinstance(statement.type, TupleType) else ()
    return [
        tape.read(_zeros(types[i])) if arg == ZERO else nodes[arg]
        for i, arg in enumerate(statement.args)
    ]


def _zeros(type_: Type) -> Any:
    arrays = (np.broadcast_to(leaf.dtype.type(0), leaf.shape) for leaf in leaf_types(type_))
    return nest(type_, arrays)


def _check_decision(tape: Tape, statement: Statement, decided: Node) -> None:
    if decided.is_mapped:
        raise DifferentiationError(
            "This value stands for many: the members of a vmap, the steps of a loop, or any value "
            "of its shape. So Julia cannot branch on it, or take a size from it.\n"
            f"{describe(statement.source)}\n"
            "Branch with pjd.cond around the call to Julia, or with ifelse inside it."
        )
    if tape.mode.may_give_up:
        raise GiveUp
