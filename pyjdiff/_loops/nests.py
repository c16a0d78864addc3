"""Writing the code of a `nest` into a loop, as an inner loop."""

import math
from collections.abc import Sequence

from pyjdiff._base.source import NOWHERE
from pyjdiff._ir.nests.code import LOOPS, NONE, WRITES, Call, Code, Instruction, flattened
from pyjdiff._ir.program import ArrayType
from pyjdiff._loops import arrays
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.values import Block, Memory, Number, Scalar, Value, Variable, View, is_array


class _Writer:
    def __init__(self, e: Emitter, code: Code, operands: Sequence[Value], check: int) -> None:
        self.e, self.code, self.check, self.outer_source = e, code, check, e.source
        self.values: dict[int, Number] = {}
        called = {a for x in flattened(code.body) if x.op == "call" for a in x.param.arrays}
        #: For each array of the code: a number, a variable, or a view with no gaps.
        self.places = [self._input(x, type_) for x, type_ in zip(operands, code.inputs)]
        for type_ in (*code.outputs, *code.locals):
            self.places.append(self._zeros(type_, is_whole=len(self.places) in called))

    def _input(self, x: Value, type_: ArrayType) -> Value:
        e = self.e
        if not type_.shape:
            return e.typed(arrays.element(e, x, ()), type_.dtype)
        is_flat = type(x) is View and arrays.has_dense_strides(e, x)
        return x if is_flat else arrays.materialised(e, arrays.converted(e, x))

    def _zeros(self, type_: ArrayType, is_whole: bool) -> Value:
        e, (dtype, shape, _) = self.e, type_
        if not (shape or is_whole):
            return e.variable(dtype.type(0), dtype)
        memory = Memory(dtype, math.prod(shape), shape=shape)
        arrays.fill(e, arrays.dense_view(e, memory, (memory.size,)), dtype.type(0))
        return arrays.dense_view(e, memory, shape)

    def _place(self, array: int, index: Sequence[Number]) -> tuple[Memory | Variable, Scalar]:
        place = self.places[array]
        if type(place) is Variable:
            return place, None
        return place.memory, self.e.plus(place.offset, index[0] if index else 0)

    def load(self, array: int, index: Sequence[Number] = ()) -> Number:
        place = self.places[array]
        return place if type(place) is Number else self.e.load(*self._place(array, index))

    def _block(self, instructions: Sequence[Instruction], block: Block) -> Block:
        source = self.e.source
        with self.e.inside(block):
            self.write(instructions)
        self.e.source = source
        return block

    def write(self, instructions: Sequence[Instruction]) -> None:
        e, values = self.e, self.values
        for op, result, ids, array, param, blocks, source in instructions:
            e.source = self.outer_source if source == NOWHERE else source
            args = [values[id_] for id_ in ids]
            if op == "literal":
                values[result] = e.literal(param, self.code.dtypes[result])
            elif op == "load":
                values[result] = self.load(array, args)
            elif op in WRITES:
                target, index = self._place(array, args[1:])
                e.store(target, args[0], index, op)
            elif op == "check":
                e.check(args[0], self.check)
            elif op == "call":
                memories = tuple(self.places[a].memory for a in param.arrays)
                e.add(op, None, param=Call(param.program, memories))
            elif op == "if":
                e.add(op, None, args, blocks=[self._block(x, Block(e.block)) for x in blocks])
            elif op in LOOPS:
                values[result] = counter = e.counter(args[0])
                self._block(blocks[0], counter.block)
                stop = None if array == NONE else self.places[array]
                e.close_loop("for" if op == "steps" else op, counter, args[0], stop)
            else:
                values[result] = e.add(op, e.define(self.code.dtypes[result]), args)


def inline_nest(e: Emitter, code: Code, operands: Sequence[Value], check: int) -> tuple[Value, ...]:
    """Its outputs, which last until this code next runs. All its checks get the number `check`."""
    writer, source = _Writer(e, code, operands, check), e.source
    writer.write(code.body)
    e.source = source
    first = len(code.inputs)
    return tuple(
        writer.places[i] if is_array(writer.places[i]) else writer.load(i)
        for i in range(first, first + len(code.outputs))
    )
