"""The IR as Python builds it. `docs/internals/ir.md` describes it, and `julia/ir` has the same."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import NOWHERE, Source
from pyjdiff._ir.declarations import PARAMS

Shape = tuple[int, ...]

DTYPES = frozenset(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split())

#: In place of a statement, as an element of a tuple or as the output: a symbolic zero.
ZERO = -1


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class TupleType(NamedTuple):
    elements: tuple[Type, ...]


Type = ArrayType | TupleType


class Statement(NamedTuple):
    """`op` applied to earlier statements (`args`, by position) and to static `params`."""

    op: str
    args: tuple[int, ...]
    params: tuple[Any, ...]
    type: Type
    source: Source

    def param(self, name: str) -> Any:
        return self.params[PARAMS[self.op][name]]

    @property
    def programs(self) -> list[IR]:
        return [param for param in self.params if type(param) is IR]


#: A statement that does nothing, to stand where one has been taken out.
NOTHING = Statement("tuple", (), (), TupleType(()), NOWHERE)


@dataclass(slots=True)
class IR:
    """A pure function in single-assignment form, whose arguments are its `input` statements.

    It never changes.
    """

    statements: tuple[Statement, ...]
    output: int
    output_type: Type
    _hash: int = field(default=0, init=False, repr=False, compare=False)

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash(self.statements) ^ self.output
        return self._hash


def one_statement(op: str, types: Sequence[Type], result: Type, params: tuple[Any, ...]) -> IR:
    statements = [Statement("input", (), (), type_, NOWHERE) for type_ in types]
    statements.append(Statement(op, tuple(range(len(types))), params, result, NOWHERE))
    return IR(tuple(statements), len(types), result)


def statements_in(program: IR) -> Iterator[Statement]:
    """At any depth."""
    for statement in program.statements:
        for param in statement.params:
            if type(param) is IR:
                yield from statements_in(param)
        yield statement


def needed_in(program: IR, kept: Container[str] = ()) -> set[int]:
    """The positions of the output, of the `kept` primitives, and of all that those read."""
    needed = {program.output}
    for i in reversed(range(len(program.statements))):
        if i in needed or program.statements[i].op in kept:
            needed.update((i, *program.statements[i].args))
    return needed


def input_types(program: IR) -> list[Type]:
    return [statement.type for statement in program.statements if statement.op == "input"]


def holds_floats(type_: Type) -> bool:
    """Whether a value of this type can carry a gradient."""
    if isinstance(type_, ArrayType):
        return type_.dtype.kind in "fc"
    return any(map(holds_floats, type_.elements))


def type_of(value: Any) -> Type:
    """The type of an array, or of nested tuples of arrays."""
    if type(value) is tuple:
        return TupleType(tuple(map(type_of, value)))
    return ArrayType(value.dtype, value.shape)


def leaf_types(type_: Type) -> Iterator[ArrayType]:
    if isinstance(type_, ArrayType):
        yield type_
    else:
        for element in type_.elements:
            yield from leaf_types(element)


def leaf_values(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for element in value:
            yield from leaf_values(element)
    else:
        yield value


def nest(type_: Type, leaves: Iterator[Any]) -> Any:
    """The inverse of `leaf_values`."""
    if isinstance(type_, ArrayType):
        return next(leaves)
    return tuple([nest(element, leaves) for element in type_.elements])
