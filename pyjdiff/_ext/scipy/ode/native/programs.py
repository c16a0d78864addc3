"""The programs that a stepper calls, in the one form that it can call."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._base.source import NOWHERE
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import (
    IR,
    ArrayType,
    Statement,
    TupleType,
    Type,
    input_types,
    statements_in,
)
from pyjdiff._loops.values import FLOAT, INT

#: Sizes below this are compiled into a nest's function, so no array is shorter.
LEAST = 10
_CALLS_OUT = having("calls")


def room(size: int) -> int:
    return max(size, LEAST)


def vector(size: int, dtype: Any = FLOAT) -> ArrayType:
    return ArrayType(dtype, (size,))


@functools.lru_cache(maxsize=128)
def stays_native(program: IR) -> bool:
    """Whether it calls neither Python nor the user's Julia code."""
    return not any(s.op in _CALLS_OUT for s in statements_in(program))


class Assembler:
    """A program in the making. Its values are the positions of their statements."""

    def __init__(self) -> None:
        self._statements: list[Statement] = []

    def type(self, x: int) -> Any:
        return self._statements[x].type

    def add(self, op: str, args: Sequence[int], type_: Type, *params: Any) -> int:
        self._statements.append(Statement(op, tuple(args), params, type_, NOWHERE))
        return len(self._statements) - 1

    def input(self, type_: Type) -> int:
        return self.add("input", (), type_)

    def tuple(self, parts: Sequence[int]) -> int:
        return self.add("tuple", parts, TupleType(tuple(map(self.type, parts))))

    def first(self, x: int) -> int:
        return self.add("getindex", [x], self.type(x).elements[0], 0)

    def call(self, program: IR, args: Sequence[int]) -> int:
        return self.first(self.add("call", args, program.output_type, program))

    def reshape(self, x: int, shape: Sequence[int]) -> int:
        return self.add("reshape", [x], ArrayType(self.type(x).dtype, (*shape,)), (*shape,))

    def zeros(self, shape: Sequence[int]) -> int:
        zero = self.add("literal", (), ArrayType(FLOAT, ()), FLOAT, 0.0)
        return self.add("broadcast_to", [zero], ArrayType(FLOAT, (*shape,)), (*shape,))

    def part(self, x: int, start: int, type_: Any) -> int:
        """The array of this type whose elements are those of the vector `x` from `start` on."""
        size, dtype = math.prod(type_.shape), self.type(x).dtype
        x = self.add("slice", [x], vector(size, dtype), (start,), (1,), (size,))
        x = self.reshape(x, type_.shape)
        return x if dtype == type_.dtype else self.add("cast", [x], type_, type_.dtype)

    def finish(self, result: int) -> IR:
        output = self.tuple([result])
        return IR((*self._statements,), output, self.type(output))


def packed(shared: Sequence[Any]) -> list[Any]:
    """The elements of the floats among the `shared` operands, and those of the others."""
    parts: tuple[list[Any], list[Any]] = [], []
    for x in shared:
        parts[x.dtype.kind != "f"].append(x)
    return [
        np.concatenate([*xs, np.zeros(LEAST, dtype)], None, dtype=dtype, casting="unsafe")
        for xs, dtype in zip(parts, (FLOAT, INT))
    ]


@functools.lru_cache(maxsize=256)
def on_vectors(program: IR, own: tuple[ArrayType, ...], pools: tuple[ArrayType, ...]) -> IR:
    """`program` for arrays that are vectors, and may be longer than it needs.

    They are its `own` leading inputs, and then the two `pools` that `packed` makes of the others.
    """
    a, types = Assembler(), input_types(program)
    given, sources = list(map(a.input, own)), list(map(a.input, pools))
    args, starts = [a.part(x, 0, type_) for x, type_ in zip(given, types)], [0, 0]
    rest: list[Any] = types[len(own) :]
    for type_ in rest:
        pool = type_.dtype.kind != "f"
        args.append(a.part(sources[pool], starts[pool], type_))
        starts[pool] += math.prod(type_.shape)
    result = a.call(program, args)
    result = a.reshape(result, [size := math.prod(a.type(result).shape)])
    if size < LEAST:
        parts = a.tuple([result, a.zeros([LEAST - size])])
        result = a.add("concatenate", [parts], vector(LEAST), 0)
    return a.finish(result)


@functools.lru_cache(maxsize=128)
def ignoring_path(slope: IR) -> IR:
    """`slope`, with an input for the forward state, which only an adjoint equation reads."""
    a, (time, state, *shared) = Assembler(), input_types(slope)
    t, y, _, *rest = map(a.input, [time, state, vector(1), *shared])
    return a.finish(a.call(slope, [t, y, *rest]))


@functools.lru_cache(maxsize=128)
def adjoint_slope(backward: IR) -> IR:
    """Of the adjoint state and then the gradients, from the time, those, and the forward state."""
    a, (time, state, *shared, _) = Assembler(), input_types(backward)
    t, adjoint, y, *rest = map(a.input, [time, state, state, *shared])
    pulled = a.call(backward, [t, y, *rest, adjoint])
    return a.finish(a.add("negative", [pulled], a.type(pulled)))


@functools.lru_cache(maxsize=128)
def with_inputs(
    program: IR, own: int, before: tuple[Type, ...], after: tuple[Type, ...] = ()
) -> IR:
    """`program`, with inputs that it ignores `before` its shared ones and `after` them."""
    a, types = Assembler(), input_types(program)
    given = list(map(a.input, [*types[:own], *before, *types[own:], *after]))
    return a.finish(a.call(program, given[:own] + given[own + len(before) :][: len(types) - own]))


@functools.cache
def no_events() -> IR:
    a = Assembler()
    a.input(ArrayType(FLOAT, ()))
    return a.finish(a.input(vector(1)))
