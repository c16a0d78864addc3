"""Writing instructions. What is known is folded, and the ranges of integers are kept track of."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.source import NOWHERE, Source
from pyjdiff._ir.declarations import having
from pyjdiff._ir.nests.code import FULL, NONE, RAISES, Instruction
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._loops.values import (
    BOOL,
    FLOAT,
    INT,
    Block,
    DType,
    Memory,
    Number,
    Raises,
    Room,
    Scalar,
    Unsupported,
    Variable,
    View,
    bounds_of,
    dtype_of,
)

#: The length of a loop that only its own tests end.
ENDLESS = 2**62
_MOST_VALUES = 60_000
_COMPARISONS = having("compares")
_ON_INTEGERS: dict[str, Any] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "minimum": min, "maximum": max, "floor_divide": operator.floordiv, "remainder": operator.mod,
    "less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne,
}  # fmt: skip
_OF_PARTS = ("absolute", "real", "imag")


def _product(a: float, b: float) -> float:
    return 0 if a == 0 or b == 0 else a * b


def _range_of(op: str, x: Scalar, y: Scalar) -> tuple[float, float]:
    (a, b), (c, d) = bounds_of(x), bounds_of(y)
    if op == "add":
        return a + c, b + d
    if op == "subtract":
        return a - d, b - c
    if op == "multiply":
        corners = [_product(p, q) for p in (a, b) for q in (c, d)]
        return min(corners), max(corners)
    if op in ("minimum", "maximum"):
        choose = min if op == "minimum" else max
        return choose(a, c), choose(b, d)
    if op == "remainder" and c > 0:
        return 0, d - 1
    if op == "floor_divide" and c > 0 and a >= 0:
        return 0, b if b == math.inf else b // c
    return -math.inf, math.inf


def _terms_of(x: Scalar) -> dict[int | None, int]:
    return (x.terms or {x.id: 1}) if type(x) is Number else {None: x}


def _combined(op: str, x: Scalar, y: Scalar) -> dict[int | None, int] | None:
    """The terms of a sum, a difference or a multiple."""
    if op == "multiply":
        number, factor = (x, y) if type(x) is Number else (y, x)
        return (
            None
            if type(factor) is Number
            else {k: v * factor for k, v in _terms_of(number).items() if factor}
        )
    terms = dict(_terms_of(x))
    for key, count in _terms_of(y).items():
        terms[key] = terms.get(key, 0) + (count if op == "add" else -count)
    return {key: count for key, count in terms.items() if count}


def difference(x: Scalar, y: Scalar) -> int | None:
    """Between two integers, if it is known."""
    if type(x) is not Number and type(y) is not Number:
        return x - y
    terms = _combined("subtract", x, y) or {}
    return terms.get(None, 0) if terms.keys() <= {None} else None


def _decided(op: str, x: Scalar, y: Scalar) -> bool | None:
    """A comparison of integers, if their ranges settle it."""
    gap = difference(x, y)
    low, high = _range_of("subtract", x, y) if gap is None else (gap, gap)
    if op in ("equal", "not_equal"):
        return (low == high == 0) == (op == "equal") if low > 0 or high < 0 or low == high else None
    holds = operator.lt if op == "less" else operator.le
    return True if holds(high, 0) else None if holds(low, 0) else False


class Emitter:
    def __init__(self) -> None:
        #: The literals and the operands; then what is made of those; then the loop.
        self.prologue = Block(None)
        self.preamble = Block(self.prologue)
        self.block = self.main = Block(self.preamble)
        self.source: Source = NOWHERE
        self.dtypes: list[DType] = []
        #: Arrays and numbers of the trace, and the memory that stands for each.
        self.operands: list[Any] = []
        self.externals: list[Memory] = []
        self.outputs: list[Memory] = []
        #: The arrays that the open loops carry, as they were at the start of this round.
        self.carried: list[Memory] = []
        #: Why each piece of code was left out, by the number of its check after `FULL`.
        self.gaps: list[tuple[str, Source]] = []
        #: The memories that stand for one of several, and those that lists hold copies of.
        self.merged: list[Memory] = []
        self.listed: list[Memory] = []
        #: For the memory of each new array, that array.
        self.wholes: dict[Memory, View] = {}
        self.clock = 0

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def define(self, dtype: DType, block: Block | None = None) -> Number:
        if len(self.dtypes) > _MOST_VALUES:
            raise Unsupported("is too long")
        self.dtypes.append(dtype)
        return Number(len(self.dtypes) - 1, dtype, block or self.block, frozenset((dtype.type,)))

    def add(
        self,
        op: str,
        result: Number | None,
        args: Sequence[Number] = (),
        array: Any = NONE,
        param: Any = None,
        blocks: Sequence[Block] = (),
    ) -> Any:
        inner = tuple(block.instructions for block in blocks)
        ids = tuple([x.id for x in args])
        self.block.instructions.append(
            Instruction(
                op, NONE if result is None else result.id, ids, array, param, inner, self.source
            )
        )
        return result

    def _pure(self, op: str, dtype: DType, args: Sequence[Number]) -> Number:
        key = (op, dtype, *[x.id for x in args])
        for block in reversed(self.block.path):
            if key in block.known:
                return block.known[key]
        self.block.known[key] = result = self.add(op, self.define(dtype), args)
        return result

    def literal(self, value: Any, dtype: DType) -> Number:
        if (key := (dtype, repr(value))) in self.prologue.known:
            return self.prologue.known[key]
        source, self.source = self.source, NOWHERE
        with self.inside(self.prologue):
            number = dtype.type(value)
            if dtype.kind == "c":
                result = self._pure(
                    "complex", dtype, [self.literal(x, x.dtype) for x in (number.real, number.imag)]
                )
            elif (
                dtype.kind == "f" and number == 0 and np.signbit(number)
            ):  # code is compared with `==`
                result = self._pure("negative", dtype, [self.literal(0.0, dtype)])
            else:
                result = self.add(
                    "literal",
                    self.define(dtype),
                    param=math.nan if number != number else number.item(),
                )
        if dtype == INT:
            result.low = result.high = int(number)
        self.prologue.known[key], self.source = result, source
        return result

    def typed(self, x: Scalar, dtype: DType) -> Number:
        """`x` as a value of the code."""
        return (
            self.cast(x, dtype) if type(x) is Number else self.literal(self.cast(x, dtype), dtype)
        )

    def cast(self, x: Scalar, dtype: DType) -> Any:
        if type(x) is not Number:
            if type(x) is int and abs(x) > ENDLESS:
                raise Unsupported("uses a very large integer")
            with np.errstate(all="ignore"):
                return PRIMITIVES["cast"](np.asarray(x), dtype)[()]
        if x.dtype == dtype:
            return x
        result = self._pure("cast", dtype, [x])
        if dtype == INT and x.dtype.kind in "biu" and x.dtype.itemsize < 8:
            result.low, result.high = (
                (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            )
        return result

    def apply(self, op: str, *operands: Scalar) -> Scalar:
        """An elementwise primitive. A constant takes the dtype of the other operands."""
        if op == "where":
            return self._where(*operands)
        if op == "stop_gradient" and type(operands[0]) is not Number:
            return operands[0]
        dtype = next((x.dtype for x in operands if type(x) is Number), None)
        if dtype is None:
            if all(type(x) is int for x in operands) and op in _ON_INTEGERS:
                return _ON_INTEGERS[op](*operands)
            with np.errstate(all="ignore"):
                return PRIMITIVES[op](*map(np.asarray, operands))[()]
        if dtype == INT and len(operands) == 2:
            return self._of_integers(op, *[x if type(x) is Number else int(x) for x in operands])
        if dtype == BOOL and op in ("bitwise_and", "bitwise_or"):
            for x, other in (operands, operands[::-1]):
                if type(x) is not Number:
                    return other if bool(x) == (op == "bitwise_and") else bool(x)
        result = dtype
        if op in _COMPARISONS:
            result = BOOL
        elif op == "complex" or (dtype.kind == "c" and op in _OF_PARTS):
            result = (
                np.promote_types(dtype, np.complex64) if op == "complex" else np.finfo(dtype).dtype
            )
        return self._pure(op, result, [self.typed(x, dtype) for x in operands])

    def _where(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        if type(condition) is not Number:
            return a if condition else b
        dtype = dtype_of(a if type(a) is Number else b)
        a, b = self.typed(a, dtype), self.typed(b, dtype)
        result = self._pure("where", dtype, [condition, a, b])
        result.low, result.high = min(a.low, b.low), max(a.high, b.high)
        return result

    def _of_integers(self, op: str, x: Scalar, y: Scalar) -> Scalar:
        terms = None
        if op in _COMPARISONS:
            known = _decided(op, x, y)
            return (
                self._pure(op, BOOL, [self.typed(x, INT), self.typed(y, INT)])
                if known is None
                else known
            )
        if op in ("minimum", "maximum"):
            for a, b in ((x, y), (y, x)):
                if _decided("less_equal", a, b):
                    return a if op == "minimum" else b
        elif op in ("add", "subtract", "multiply"):
            for a, b in ((x, y), (y, x))[: 1 + (op != "subtract")]:
                if type(b) is int and b == (op == "multiply"):
                    return a
            if (
                (terms := _combined(op, x, y)) is not None
                and terms.keys() <= {None}
                and abs(terms.get(None, 0)) < ENDLESS
            ):
                return terms.get(None, 0)
        result = self._pure(op, INT, [self.typed(x, INT), self.typed(y, INT)])
        low, high = _range_of(op, x, y)
        if not any(2 * ENDLESS <= abs(bound) < math.inf for bound in (low, high)):  # or it may wrap
            result.low, result.high, result.terms = low, high, terms
        return result

    def plus(self, x: Scalar, y: Scalar) -> Scalar:
        return self.apply("add", x, y)

    def minus(self, x: Scalar, y: Scalar) -> Scalar:
        return self.apply("subtract", x, y)

    def times(self, x: Scalar, y: Scalar) -> Scalar:
        return self.apply("multiply", x, y)

    def is_finite(self, x: Scalar) -> Scalar:
        return self.apply("less", self.apply("absolute", x), math.inf)

    def check(self, holds: Scalar, number: int = RAISES) -> None:
        """Stop the run unless it `holds`, so that Python takes that step."""
        if type(holds) is Number:
            if not any(("check", holds.id) in block.known for block in self.block.path):
                self.block.known["check", holds.id] = holds
                self.add("check", None, [holds], param=number)
        elif not holds:
            raise Raises() if number <= FULL else Unsupported(self.gaps[number - FULL - 1][0])

    def gap(self, reason: str) -> int:
        """The number for a check that fails where the loop does what cannot be compiled."""
        if (reason, self.source) not in self.gaps:
            self.gaps.append((reason, self.source))
        return FULL + 1 + self.gaps.index((reason, self.source))

    def stop(self, failure: Unsupported) -> None:
        number = RAISES if isinstance(failure, Raises) else self.gap(str(failure))
        self.add("check", None, [self.literal(False, BOOL)], param=number)

    def load(self, array: Memory | Variable, index: Scalar = None) -> Number:
        args = [] if index is None else [self.typed(index, INT)]
        return self.add("load", self.define(array.dtype), args, array)

    def store(
        self, array: Memory | Variable, value: Scalar, index: Scalar = None, op: str = "store"
    ) -> None:
        args = [
            self.typed(value, array.dtype),
            *([] if index is None else [self.typed(index, INT)]),
        ]
        self.add(op, None, args, array)
        if type(array) is Memory:
            array.written_at = self.tick()

    def variable(self, value: Scalar, dtype: DType = FLOAT) -> Variable:
        self.store(variable := Variable(dtype), value)
        return variable

    def when(self, condition: Scalar, then: Callable[[], Any]) -> None:
        if type(condition) is Number:
            with self.inside(Block(self.block)) as block:
                then()
            self.add("if", None, [condition], blocks=[block, Block(self.block)])
        elif condition:
            then()

    def counter(self, count: Scalar) -> Number:
        """That of a new loop, whose body is its `block`."""
        rounds = bounds_of(count)[1]
        counter = self.define(
            INT, Block(self.block, math.inf if rounds >= ENDLESS else max(rounds, 0))
        )
        counter.low, counter.high = 0, max(rounds - 1, 0)
        return counter

    def close_loop(
        self, op: str, counter: Number, count: Scalar, stop: Variable | None = None
    ) -> None:
        self.add(op, counter, [self.typed(count, INT)], stop or NONE, blocks=[counter.block])

    def repeat(self, op: str, count: Scalar, body: Callable[[Scalar], Any]) -> None:
        if type(count) is not Number and count == 1:
            body(0)
            return
        counter = self.counter(count)
        with self.inside(counter.block):
            body(counter)
        self.close_loop(op, counter, count)

    def memory(self, dtype: DType, size: int, room: Room | None = None, **fields: Any) -> Memory:
        """New memory. Each time that this code runs it is other memory than any still in use."""
        memory = Memory(
            dtype,
            size,
            room=room,
            avoids=tuple(self.carried),
            loops=self.block.loops,
            made_at=self.tick(),
            **fields,
        )
        memory.origin = self.add("origin", self.define(INT), array=memory)
        return memory

    def operand(self, value: Any, **fields: Any) -> Memory:
        """The memory of an array or a number of the trace."""
        with self.inside(self.prologue):
            memory = self.memory(
                value.dtype,
                math.prod(value.shape),
                shape=value.shape,
                operand=len(self.operands),
                **fields,
            )
        memory.avoids, memory.made_at = (), 0
        self.operands.append(value)
        self.externals.append(memory)
        return memory

    def output(
        self, dtype: DType, shape: tuple[int, ...] | None, size: int = 1, room: Room | None = None
    ) -> Memory:
        self.outputs.append(
            Memory(dtype, size if shape is None else math.prod(shape), room=room, shape=shape)
        )
        return self.outputs[-1]

    def check_room(self, room: Room, rows: Scalar, growth: float) -> None:
        """`room` must have that many `rows`, of which this code may add `growth` in all."""
        capacity = self.add("capacity", self.define(INT), param=(room, growth))
        self.check(self.apply("less_equal", rows, capacity), FULL)

    def is_same(self, a: Memory, b: Memory) -> Scalar:
        """Whether they are one array of the user's now."""
        if a is b or a.dtype != b.dtype or (a.sources is None and b.sources is None):
            return a is b
        return self.add(
            "same", self.define(BOOL), [self.typed(m.origin, INT) for m in (a, b)], param=(a, b)
        )
