"""Writing a call into a loop, from a trace of each way through its function that has been seen.

The ways are tried in turn. A step that goes none of them stops the loop, and Python takes it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import NOWHERE
from pyjdiff._ir.nests.code import LOOPS, NONE, flattened
from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.program import IR, ArrayType, Statement, needed_in
from pyjdiff._loops import arrays, inlining
from pyjdiff._loops.context import Context
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.nests import inline_nest
from pyjdiff._loops.values import BOOL, INT, Block, Scalar, Unsupported, Value, Variable, shape_of

#: A call to another language takes at least as long as to record this many statements.
_CALL_COST = 30


class Way(NamedTuple):
    program: IR
    #: The positions of the guards that stand for branches. Any other is against an error.
    decisions: frozenset[int]
    #: For each input, a value of the loop or a constant array.
    operands: Sequence[Value]
    #: For each result, its position in the program's output or a constant array.
    results: Sequence[Any]


@contextlib.contextmanager
def _only_if(e: Emitter, condition: Scalar) -> Iterator[None]:
    holds = e.typed(condition, BOOL)
    with e.inside(Block(e.block)) as block:
        yield
    e.add("if", None, [holds], blocks=[block, Block(e.block)])


def _are_equal(e: Emitter, x: Value, wanted: Value) -> Scalar:
    def agree(a: Scalar, b: Scalar) -> Scalar:
        if type(b) is np.bool_:
            return a if b else e.apply("invert", e.typed(a, BOOL))
        return e.apply("equal", a, b)

    shape = shape_of(x)
    if not shape:
        return agree(arrays.element(e, x, ()), arrays.element(e, wanted, ()))
    count = arrays.mapped(e, lambda a, b: e.cast(agree(a, b), INT), [x, wanted], INT)
    return e.apply(
        "equal", arrays.reduced(e, "add", count, range(len(shape))), arrays.size_of(e, shape)
    )


def _write_way(c: Context, way: Way, targets: Sequence[Any], is_done: Variable, gap: int) -> None:
    e, program, source = c.e, way.program, c.e.source
    decisions = {id(program.statements[i]) for i in way.decisions}

    def value(x: Value) -> Value:
        return inlining.constant(e, x) if type(x) is np.ndarray else x

    def lowered(e: Emitter, statement: Statement, operands: list[Any]) -> Value:
        e.source = source if statement.source == NOWHERE else statement.source
        if statement.op == "guard":
            holds = _are_equal(e, *operands)
            if id(statement) in decisions:
                return branches.enter_context(_only_if(e, holds))
            return e.check(holds, gap)
        if statement.op == "nest":
            code = statement.param("code")
            c.has_while |= any(x.op in LOOPS and x.array != NONE for x in flattened(code.body))
            return inline_nest(e, code, operands, gap)
        if statement.op in NESTS:
            raise Unsupported("calls a function that takes the gradient of a loop")
        return inlining.lowered(e, statement, operands)

    with contextlib.ExitStack() as branches:
        branches.callback(setattr, e, "source", source)
        needed, operands = needed_in(program, inlining.CHECKS | NESTS), map(value, way.operands)
        outputs = inlining.inline(e, program, needed, list(operands), (), lower=lowered)
        for target, x in zip(targets, way.results):
            result = outputs[x] if type(x) is int else value(x)
            if type(target) is Variable:
                e.store(target, arrays.element(e, result, ()))
            else:
                arrays.fill(e, target, result)
        e.store(is_done, True)


def write_call(
    c: Context, name: str, ways: Sequence[Way], types: Sequence[ArrayType | np.dtype[Any]]
) -> list[Value]:
    """The results: for each array among their `types` a new one, and for each dtype a number."""
    e, targets, c.call_cost = c.e, list[Any](), _CALL_COST
    for type_ in types:
        if isinstance(type_, ArrayType):
            targets.append(arrays.allocate(e, type_.dtype, type_.shape))
        else:
            targets.append(e.variable(type_.type(0), type_))
    is_done, gap = e.variable(False, BOOL), e.gap(f"goes another way through {name}, or raises")
    _write_way(c, ways[0], targets, is_done, gap)
    if ways[0].decisions:
        for way in ways[1:]:
            write = functools.partial(_write_way, c, way, targets, is_done, gap)
            e.when(e.apply("invert", e.load(is_done)), write)
        e.check(e.load(is_done), gap)
    return [e.load(x) if type(x) is Variable else x for x in targets]
