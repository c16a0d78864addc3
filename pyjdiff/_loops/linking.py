"""From an emitter's instructions to `Code`: giving each memory its place in an array.

A variable of the user's may hold one array now and another later. All the memories that it may hold
form a *pool*, which is one array of the code, so the variable is only an integer: where its memory
starts. Memory that is made in a loop has a slot more than the loop carries, and takes a free one.
"""

import math
from collections.abc import Sequence
from typing import Any

from pyjdiff._ir.nests.code import NONE, WRITES, Call, Code, Instruction, flattened
from pyjdiff._ir.program import ArrayType
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.values import BOOL, INT, Block, Memory, Number, Room, Unsupported, Variable

#: Up to this many rows, a room is as large as the loop's bounds allow.
_MOST_ROWS_UNASKED = 1 << 22


def _size_of(memory: Memory) -> int:
    return memory.size * (memory.room.rows if memory.room else 1)


def _slot_size(memory: Memory) -> int:
    """An array is known by where it starts, so an empty one needs a place of its own too."""
    return max(_size_of(memory), 1)


def _check_lists(e: Emitter, memories: Sequence[Memory]) -> None:
    """A list holds copies of the arrays that are put into it, so those must never change after."""
    for listed in e.listed:
        earlier = listed.ancestors()
        for memory in earlier.union(m for m in memories if m.ancestors() & earlier):
            is_fresh = memory.sources is None and memory.operand is None
            has_changed = memory.made_at < listed.listed_at and (
                memory.written_at > listed.listed_at or memory.written_in > memory.loops
            )
            if has_changed if is_fresh else memory.written_at:
                raise Unsupported("writes into an array that it also puts into a list")


def write_targets(e: Emitter) -> set[Memory]:
    """Those that the instructions so far name. One may stand for several."""
    return {
        x.array
        for x in flattened(e.main.instructions)
        if x.op in WRITES and type(x.array) is Memory
    }


def written_operands(e: Emitter) -> list[Memory]:
    """Those that the code so far may write into."""
    found = set[Memory]().union(*(memory.ancestors() for memory in write_targets(e)))
    return [memory for memory in e.externals if memory in found]


class Linker:
    """`guess` is the number of rows for a room whose needs are not known."""

    def __init__(self, e: Emitter, guess: int, written: Sequence[Memory]) -> None:
        self.e = e
        instructions = [
            x for block in (e.prologue, e.preamble, e.main) for x in flattened(block.instructions)
        ]
        self._settle_rooms([x.param for x in instructions if x.op == "capacity"], guess)
        used = [x.array for x in instructions if type(x.array) is Memory]
        used += [m for x in instructions if x.op == "same" for m in x.param]
        memories = list(dict.fromkeys(used))
        _check_lists(e, memories)
        self._pools: dict[Memory, Memory] = {}
        for memory in memories:
            for source in memory.ancestors():
                self._pools[self._pool(source)] = self._pool(memory)
        self.written = written
        self._bases: dict[Memory, int] = {}
        self._sizes: dict[Memory, int] = {}
        self._members: dict[Memory, int] = {}
        for memory in (x.array for x in instructions if x.op == "origin"):
            pool, slots = self._pool(memory), 1 + len(self._avoided(memory))
            self._bases[memory] = self._sizes.get(pool, 0)
            self._sizes[pool] = self._bases[memory] + slots * _slot_size(memory)
            self._members[pool] = self._members.get(pool, 0) + slots
        self._numbers: dict[Any, int] = {m: len(e.operands) + i for i, m in enumerate(e.outputs)}
        self._locals: list[ArrayType] = []
        with e.inside(e.prologue):
            for memory in e.externals:
                self._take_in(memory)

    def _settle_rooms(self, needs: list[tuple[Room, float]], guess: int) -> None:
        for room in dict.fromkeys(room for room, _ in needs):
            most = sum(growth for other, growth in needs if other is room)
            room.rows += int(most if most <= _MOST_ROWS_UNASKED else min(most, guess))

    def _pool(self, memory: Memory) -> Memory:
        while (parent := self._pools.get(memory, memory)) is not memory:
            memory = parent
        return memory

    def _avoided(self, memory: Memory) -> list[Memory]:
        return [other for other in memory.avoids if self._pool(other) is self._pool(memory)]

    def _is_alone(self, memory: Memory) -> bool:
        return self._members.get(self._pool(memory), 1) == 1

    def _take_in(self, memory: Memory) -> None:
        """An operand is read where it lies, unless it changes or is in a pool."""
        if self._is_alone(memory) and memory not in self.written:
            self._numbers[self._pool(memory)] = memory.operand or 0
            return
        given, written_at = Memory(memory.dtype, memory.size), memory.written_at
        self._numbers[given] = memory.operand or 0
        self.e.repeat("each", memory.size, lambda i: self.e.store(memory, self.e.load(given, i), i))
        memory.written_at = written_at

    def _number(self, array: Memory | Variable) -> int:
        key = array if isinstance(array, Variable) else self._pool(array)
        if key not in self._numbers:
            shape: tuple[int, ...] = ()
            if isinstance(key, Memory):
                is_whole = key.shape is not None and key.operand is None
                shape = (
                    key.shape or () if is_whole else (max(self._sizes.get(key, _size_of(key)), 1),)
                )
            self._numbers[key] = len(self.e.operands) + len(self.e.outputs) + len(self._locals)
            self._locals.append(ArrayType(array.dtype, shape))
        return self._numbers[key]

    def _raw(self, op: str, dtype: Any, *args: int, result: int = NONE, param: Any = None) -> int:
        e = self.e
        result = e.define(dtype).id if result == NONE else result
        e.block.instructions.append(Instruction(op, result, args, NONE, param, (), e.source))
        return result

    def _origin(self, memory: Memory, result: int) -> None:
        avoided, base, size = (
            [other.origin.id for other in self._avoided(memory)],
            self._bases[memory],
            _slot_size(memory),
        )
        chosen = self._raw(
            "literal", INT, param=base + len(avoided) * size, result=NONE if avoided else result
        )
        for slot in reversed(range(len(avoided))):
            start = self._raw("literal", INT, param=base + slot * size)
            is_taken = self._raw("literal", BOOL, param=False)
            for origin in avoided:
                is_taken = self._raw(
                    "bitwise_or", BOOL, is_taken, self._raw("equal", BOOL, start, origin)
                )
            chosen = self._raw(
                "where", INT, is_taken, chosen, start, result=NONE if slot else result
            )

    def _linked(self, instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
        e = self.e
        with e.inside(Block(None)) as block:
            for instruction in instructions:
                op, result, args, array, param, blocks, e.source = instruction
                if op == "origin":
                    self._origin(array, result)
                elif op == "capacity":
                    self._raw("literal", INT, result=result, param=param[0].rows)
                elif op == "is_mixed":
                    self._raw("literal", BOOL, result=result, param=param.kinds.room.rows > 1)
                elif op == "draw":
                    continue
                elif op == "same" and self._pool(param[0]) is self._pool(param[1]):
                    self._raw("equal", BOOL, *args, result=result)
                elif op == "same":
                    self._raw("literal", BOOL, result=result, param=False)
                elif array is NONE and not blocks and op != "call":
                    block.instructions.append(instruction)
                else:
                    if (
                        type(array) is Memory
                        and type(array.origin) is Number
                        and not self._is_alone(array)
                    ):
                        args = (*args[:-1], self._raw("add", INT, array.origin.id, args[-1]))
                    if op == "call":
                        param = Call(param.program, tuple(map(self._number, param.arrays)))
                    number, inner = (
                        NONE if array is NONE else self._number(array),
                        tuple(map(self._linked, blocks)),
                    )
                    block.instructions.append(
                        Instruction(op, result, args, number, param, inner, instruction.source)
                    )
        return tuple(block.instructions)

    def code(self) -> Code:
        e = self.e
        body = self._linked(
            [x for block in (e.prologue, e.preamble, e.main) for x in block.instructions]
        )
        inputs, outputs = (
            tuple(ArrayType(m.dtype, (_size_of(m),) if m.shape is None else m.shape) for m in part)
            for part in (e.externals, e.outputs)
        )
        if sum(math.prod(type_.shape) for type_ in (*outputs, *self._locals)) > 1 << 31:
            raise Unsupported("may need too much memory")
        return Code(inputs, outputs, tuple(self._locals), tuple(e.dtypes), body)
