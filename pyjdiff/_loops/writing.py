"""Writing the code of a nest directly, for a loop of our own that runs a program of the user's.

Python's operators on a `Term` write instructions, and `with` blocks write loops and branches.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.nests.code import Call, Code
from pyjdiff._ir.program import IR, ArrayType
from pyjdiff._loops.emitter import ENDLESS, Emitter
from pyjdiff._loops.linking import Linker
from pyjdiff._loops.values import BOOL, FLOAT, Block, DType, Memory, Variable, dtype_of


def _operator(op: str, is_swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    return lambda x, y: x.writer.apply(op, *((y, x) if is_swapped else (x, y)))


class Term:
    """A number of the code; or a variable, which is read each time that it is used."""

    __array_ufunc__ = None

    def __init__(self, writer: "Writer", held: Any) -> None:
        self.writer, self.held = writer, held

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    equals = _operator("equal")

    def __neg__(self) -> "Term":
        return self.writer.apply("negative", self)

    def __abs__(self) -> "Term":
        return self.writer.apply("absolute", self)

    def __invert__(self) -> "Term":
        return self.writer.apply("invert", self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value until its code runs")

    def cast(self, dtype: DType) -> "Term":
        return Term(self.writer, self.writer.e.cast(_scalar(self), dtype))

    def now(self) -> "Term":
        """What a variable holds at this point."""
        return Term(self.writer, _scalar(self))

    def set(self, value: Any) -> None:
        self.writer.e.store(self.held, _scalar(value))

    def add(self, value: Any) -> None:
        self.writer.e.store(self.held, _scalar(value), op="accumulate")


def _scalar(x: Any) -> Any:
    if type(x) is not Term:
        return x
    return x.writer.e.load(x.held) if type(x.held) is Variable else x.held


class Vector:
    """The elements of an array from `offset` on."""

    def __init__(self, writer: "Writer", memory: Memory, offset: Any = 0) -> None:
        self.writer, self.memory, self._offset = writer, memory, offset

    def at(self, offset: Any) -> "Vector":
        return Vector(self.writer, self.memory, self._position(offset))

    def _position(self, index: Any) -> Any:
        return self.writer.e.plus(self._offset, _scalar(index))

    def __getitem__(self, index: Any) -> Term:
        return Term(self.writer, self.writer.e.load(self.memory, self._position(index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.writer.e.store(self.memory, _scalar(value), self._position(index))


class Writer:
    def __init__(self) -> None:
        self.e = Emitter()

    def code(self) -> Code:
        return Linker(self.e, 0, []).code()

    def input(self, type_: ArrayType) -> Vector:
        return Vector(self, self.e.operand(type_))

    def output(self, size: int) -> Vector:
        return Vector(self, self.e.output(FLOAT, (size,)))

    def local(self, size: int, dtype: DType = FLOAT) -> Vector:
        return Vector(self, Memory(dtype, size, shape=(size,)))

    def variable(self, value: Any) -> Term:
        value = _scalar(value)
        return Term(self, self.e.variable(value, dtype_of(value)))

    def apply(self, op: str, *operands: Any) -> Term:
        """An elementwise primitive, in the widest dtype of its operands."""
        values = list(map(_scalar, operands))
        first = int(op == "where")
        dtype = functools.reduce(np.promote_types, map(dtype_of, values[first:]))
        dtype = np.promote_types(dtype, FLOAT) if op in ("divide", "power") else dtype
        values[first:] = [self.e.typed(x, dtype) for x in values[first:]]
        return Term(self, self.e.apply(op, *values))

    def where(self, condition: Term, a: Any, b: Any) -> Term:
        return self.apply("where", condition, a, b)

    def max(self, a: Any, b: Any) -> Term:
        """As Python's: it is `a` if either is NaN."""
        return self.where(self.apply("less", a, b), b, a)

    def min(self, a: Any, b: Any) -> Term:
        return self.where(self.apply("less", b, a), b, a)

    def is_finite(self, x: Term) -> Term:
        return abs(x) < math.inf

    @contextlib.contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        e = self.e
        holds = e.typed(_scalar(condition), BOOL)
        with e.inside(Block(e.block)) as block:
            yield
        e.add("if", None, [holds], blocks=[block, Block(e.block)])

    @contextlib.contextmanager
    def _loop(self, op: str, count: Any, stop: Term | None = None) -> Iterator[Term]:
        counter = self.e.counter(count := _scalar(count))
        with self.e.inside(counter.block):
            yield Term(self, counter)
        self.e.close_loop(op, counter, count, None if stop is None else stop.held)

    def range(self, count: Any) -> contextlib.AbstractContextManager[Term]:
        return self._loop("for", count)

    def each(self, count: Any) -> contextlib.AbstractContextManager[Term]:
        """A loop in which no round reads what another writes."""
        return self._loop("each", count)

    def until(self, stop: Term) -> contextlib.AbstractContextManager[Term]:
        """A loop that ends after a round that leaves the variable `stop` true."""
        return self._loop("for", ENDLESS, stop)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Term]) -> Iterator[None]:
        with self.until(stop := self.variable(False)):
            stop.set(~(holds := condition()))
            with self.when(holds):
                yield

    def copy(self, target: Vector, source: Vector, count: Any) -> None:
        with self.each(count) as i:
            target[i] = source[i]

    def sum(self, count: Any, term: Callable[[Term], Term]) -> Term:
        total = self.variable(0.0)
        with self.each(count) as i:
            total.add(term(i))
        return total.now()

    def call(self, program: IR, arrays: Sequence[Vector]) -> None:
        """The `arrays` are whole locals: its inputs, and then its outputs."""
        self.e.add("call", None, param=Call(program, tuple(x.memory for x in arrays)))
