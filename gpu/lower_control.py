"""Loops and branches. The host drives them, and waits only for the boolean that decides.

A nest is one thread's work on single numbers, so the host runs all of it.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy

from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.program import IR, ArrayType, TupleType, leaf_types, one_statement, statements_in

from .lowering import Lowering, Value, lowers
from .steps import Call
from .views import View, new_array

#: A while loop reads the status this often, since after a failed check it might never end.
_STEPS_BETWEEN_CHECKS = 64
#: What a batch of nests is made of, besides those.
_AROUND_NESTS = frozenset(("input", "literal", "tuple", "getindex", "scan"))


def _control(
    low: Lowering, run: Callable[..., Any], operands: Sequence[View], type_: TupleType, shared: int
) -> Value:
    """The first `shared` results may be operands that were passed through, or each other."""
    dense = list(map(low.dense, operands))
    for view in dense:
        view.buffer.is_private = False
    results = [new_array(t.dtype, t.shape, i >= shared) for i, t in enumerate(leaf_types(type_))]
    low.steps.append(Call(run, dense, results, takes_status=True))
    return tuple(results)


def _on_host(op: str, low: Lowering, type_: TupleType, *given: Any) -> Value:
    operands = [x for x in given if isinstance(x, View)]
    types = [ArrayType(x.dtype, x.shape) for x in operands]
    program = one_statement(op, types, type_, given[len(operands) :])
    statements = tuple(s._replace(source=low.source) for s in program.statements)
    compute, checks = low.on_host(IR(statements, program.output, type_)), low.checks

    def run(status: Any, *arrays: Any) -> list[Any]:
        if status is not None:  # after a failed check, the loop might never end
            checks.report(status, is_final=False)
        return [cupy.asarray(y) for y in compute([x.get() for x in arrays])]

    results = [new_array(t.dtype, t.shape) for t in leaf_types(type_)]
    low.steps.append(Call(run, list(map(low.dense, operands)), results, takes_status=True))
    return tuple(results)


for _op in (*NESTS, "special"):
    lowers(_op)(functools.partial(_on_host, _op))


@lowers("scan")
def _scan(low: Lowering, type_: TupleType, *given: Any) -> Value:
    *operands, program, carries, sequences, steps, backwards = given
    ops = {statement.op for statement in statements_in(program)}
    if ops & NESTS and ops <= NESTS | _AROUND_NESTS:  # one copy each way serves the whole batch
        return _on_host("scan", low, type_, *given)
    stacks = list(leaf_types(type_))[carries:]
    body, order = low.plan(program, rows=len(stacks)), range(steps)[:: -1 if backwards else 1]

    def run(status: Any, *arrays: Any) -> list[Any]:
        carry: Sequence[Any] = arrays[:carries]
        rows, shared = arrays[carries : carries + sequences], arrays[carries + sequences :]
        stacked = [cupy.ndarray(t.shape, t.dtype) for t in stacks]
        for i in order:
            carry = body(status, *carry, *[x[i] for x in rows], *shared, *[y[i] for y in stacked])
        return [*carry, *stacked]

    return _control(low, run, operands, type_, carries)


@lowers("cond")
def _cond(low: Lowering, type_: TupleType, *given: Any) -> Value:
    on_true, on_false = map(low.plan, given[-2:])

    def run(status: Any, choice: Any, *arrays: Any) -> list[Any]:
        return (on_true if choice else on_false)(status, *arrays)

    return _control(low, run, given[:-2], type_, len(type_.elements))


def _iteration(low: Lowering, test: IR, body: IR) -> Callable[..., Iterator[Sequence[Any]]]:
    """What yields the operands of a while loop before each step, and after the last."""
    holds, advance, checks = low.plan(test), low.plan(body), low.checks

    def states(status: Any, state: Sequence[Any]) -> Iterator[Sequence[Any]]:
        yield state
        step = 0
        while holds(status, *state)[0]:
            if (step := step + 1) % _STEPS_BETWEEN_CHECKS == 0 and status is not None:
                checks.report(status, is_final=False)
            carry = advance(status, *state)
            yield (state := [*carry, *state[len(carry) :]])

    return states


@lowers("while_loop")
def _while_loop(low: Lowering, type_: TupleType, *given: Any) -> Value:
    states, count = _iteration(low, *given[-2:]), len(type_.elements)

    def run(status: Any, *arrays: Any) -> Sequence[Any]:
        return deque(states(status, arrays), maxlen=1)[0][:count]

    return _control(low, run, given[:-2], type_, count)


@lowers("while_pullback")
def _while_pullback(low: Lowering, type_: TupleType, *given: Any) -> Value:
    *operands, test, body, program, active = given
    states, backward = _iteration(low, test, body), low.plan(program)
    count = len(operands) - len(active)

    def run(status: Any, *arrays: Any) -> Sequence[Any]:
        cotangents: Sequence[Any] = arrays[count:]
        history = list(states(status, arrays[:count]))[:-1]
        while history:
            cotangents = backward(status, *history.pop(), *cotangents)
        return cotangents

    return _control(low, run, operands, type_, len(active))
