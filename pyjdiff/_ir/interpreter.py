"""Running an optimised program one statement at a time, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import IR, ZERO, Statement, TupleType, Type, leaf_types, nest

#: Computes a statement that holds no program, or a nest, from its operands.
Evaluate = Callable[[Statement, list[Any]], Any]


def evaluate_primitive(statement: Statement, operands: list[Any]) -> Any:
    return PRIMITIVES[statement.op](*operands, *statement.params)


def _zeros(type_: Type) -> Any:
    return nest(type_, (np.zeros(leaf.shape, leaf.dtype) for leaf in leaf_types(type_)))


def run_statements(
    program: IR, inputs: Sequence[Any], compute: Evaluate, zeros: Callable[[Type], Any]
) -> Any:
    """The output of `program`, in any kind of value. `compute` gets all but inputs and tuples."""
    values: list[Any] = []
    remaining = iter(inputs)
    for statement in program.statements:
        op, args, _, type_, _ = statement
        if op == "input":
            values.append(next(remaining))
        elif op == "tuple":
            assert isinstance(type_, TupleType)
            parts = zip(args, type_.elements)
            values.append(tuple(zeros(t) if i == ZERO else values[i] for i, t in parts))
        else:
            values.append(compute(statement, [values[i] for i in args]))
    return zeros(program.output_type) if program.output == ZERO else values[program.output]


class Interpreter:
    def __init__(self, evaluate: Evaluate = evaluate_primitive) -> None:
        self._evaluate = evaluate

    def run(self, program: IR, inputs: Sequence[Any]) -> Any:
        return run_statements(program, inputs, self._compute, _zeros)

    def _compute(self, statement: Statement, operands: list[Any]) -> Any:
        if statement.op in CONTROL:
            return CONTROL[statement.op](self, operands, statement.type, *statement.params)
        return self._evaluate(statement, operands)

    def _scan(
        self, operands: list[Any], type_: Type, body: IR, carries: int, sequences: int, *order: int
    ) -> tuple[Any, ...]:
        (steps, backwards), stacked = order, _zeros(type_)[carries:]
        carry, shared = operands[:carries], operands[carries + sequences :]
        for step in range(steps)[:: -1 if backwards else 1]:
            rows = [x[step] for x in operands[carries : carries + sequences]]
            outputs = self.run(body, [*carry, *rows, *shared])
            carry = outputs[:carries]
            for whole, row in zip(stacked, outputs[carries:]):
                whole[step] = row
        return (*carry, *stacked)

    def _cond(self, operands: list[Any], _: Type, on_true: IR, on_false: IR) -> tuple[Any, ...]:
        return self.run(on_true if operands[0] else on_false, operands[1:])

    def _states(self, operands: list[Any], test: IR, body: IR) -> list[list[Any]]:
        """The operands of a while loop before each step, and after the last."""
        states = [operands]
        while self.run(test, states[-1])[0]:
            carry = self.run(body, states[-1])
            states.append([*carry, *operands[len(carry) :]])
        return states

    def _while_loop(self, operands: list[Any], type_: TupleType, *loop: IR) -> tuple[Any, ...]:
        return tuple(self._states(operands, *loop)[-1][: len(type_.elements)])

    def _while_pullback(
        self, operands: list[Any], _: Type, test: IR, body: IR, backward: IR, active: Sequence[int]
    ) -> tuple[Any, ...]:
        count = len(operands) - len(active)
        cotangents = tuple(operands[count:])
        for state in reversed(self._states(operands[:count], test, body)[:-1]):
            cotangents = self.run(backward, [*state, *cotangents])
        return cotangents


CONTROL: dict[str, Callable[..., tuple[Any, ...]]] = {
    "scan": Interpreter._scan,
    "cond": Interpreter._cond,
    "while_loop": Interpreter._while_loop,
    "while_pullback": Interpreter._while_pullback,
}
