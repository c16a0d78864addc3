"""Reading an optimised program that anyone may have written.

The executors trust types, and the GPU's writes numbers into CUDA source. So each statement is
checked against its type rule, as Julia does when it reads one, and no string survives but the
names of primitives, of instructions, of special functions and of sources.
"""

import math
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from pyjdiff._base.source import Source
from pyjdiff._ir.declarations import DECLARATIONS, having
from pyjdiff._ir.nests.code import Call, Code, Instruction
from pyjdiff._ir.program import DTYPES, IR, ZERO, ArrayType, Statement, TupleType, Type
from pyjdiff._ir.saved.code_checking import INSTRUCTIONS, check_code, uses_stack
from pyjdiff._ir.saved.inference import Malformed, expect, result_type
from pyjdiff._ir.serialisation import FORMAT_VERSION
from pyjdiff._ir.special import Ufunc

#: The primitives that a file may hold.
STORABLE = frozenset(DECLARATIONS) - having("transient", "calls")

_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_MAX_AXES, _MAX_BYTES = 64, 2**62


class Newer(Exception):
    """The program may be sound, but has what only a later pyjdiff knows."""


def _integer(value: Any) -> int:
    expect(type(value) is int and abs(value) < 2**63, "an integer is not one")
    return value


def _item(items: list[Any], position: Any) -> Any:
    expect(0 <= _integer(position) < len(items), "a position is out of range")
    return items[position]


def _list(value: Any) -> list[Any]:
    expect(type(value) is list, "a list is not one")
    return value


def _dtype(name: Any) -> np.dtype[Any]:
    expect(type(name) is str and name in _DTYPES, "a dtype is unknown")
    return _DTYPES[name]


def _type(encoded: Any) -> Type:
    if type(encoded) is list:
        return TupleType(tuple(map(_type, encoded)))
    dtype, shape = _dtype(encoded["dtype"]), tuple(map(_integer, _list(encoded["shape"])))
    fits = len(shape) <= _MAX_AXES and math.prod(filter(None, shape)) * dtype.itemsize < _MAX_BYTES
    expect(fits and min(shape, default=0) >= 0, "a shape is impossible")
    expect(encoded["device"] == "cpu", "a type has a device")
    return ArrayType(dtype, shape)


def _source(encoded: Any) -> tuple[str, int]:
    """In angle brackets, so that no file of that name is opened to show the line."""
    filename, line = _list(encoded)
    expect(type(filename) is str, "a file name is not a string")
    name = "".join(filter(str.isprintable, PureWindowsPath(filename).name))
    return f"<{name.strip('<>')}>", _integer(line)


def _number(value: Any) -> Any:
    expect(type(value) in (bool, int, float), "a number is not one")
    return value


def _boolean(value: Any) -> bool:
    expect(type(value) is bool, "a boolean is not one")
    return value


def _ufunc(encoded: Any) -> Ufunc:
    name = encoded["ufunc"]
    expect(type(name) is str and name.isidentifier(), "a function's name is not one")
    return Ufunc(name)


def read_program(document: Any) -> IR:
    if (version := _integer(document["version"])) > FORMAT_VERSION:
        raise Newer(f"its IR has version {version}")
    expect(version == FORMAT_VERSION, "the IR has no such version")
    types = list(map(_type, _list(document["types"])))
    sources = list(map(_source, _list(document["sources"])))
    statements: list[Statement] = []
    for op, args, params, type_, source in _list(document["statements"]):
        expect(type(op) is str, "a primitive's name is not a string")
        statement = op, tuple(map(_integer, _list(args))), (), _item(types, type_)
        try:
            statements.append(
                _checked(Statement(*statement, _item(sources, source)), params, statements)
            )
        except Malformed as error:
            raise Malformed(f"{error}, in statement {len(statements)} ({op!r:.40})") from None
    output, output_type = _integer(document["output"][0]), _item(types, document["output"][1])
    expect(output == ZERO or _item(statements, output).type == output_type, "the output is amiss")
    return IR(tuple(statements), output, output_type)


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(_integer, _list(values)))


def _call(encoded: Any) -> Call:
    program, arrays = _list(encoded)
    return Call(read_program(program), _integers(arrays))


#: What reads the parameter of each instruction that has one.
_PARAMS: dict[str, Callable[[Any], Any]] = {"literal": _number, "check": _integer, "call": _call}


def _block(encoded: Any, sources: list[Source]) -> tuple[Instruction, ...]:
    block = []
    for op, result, args, array, param, blocks, source in map(_list, _list(encoded)):
        expect(type(op) is str, "an instruction's name is not a string")
        if op not in INSTRUCTIONS:
            raise Newer(f"it holds the instruction {op!r:.40}")
        param = _PARAMS[op](param) if op in _PARAMS else None
        inner = tuple([_block(part, sources) for part in _list(blocks)])
        fields = _integer(result), _integers(args), _integer(array)
        block.append(Instruction(op, *fields, param, inner, _item(sources, source)))
    return tuple(block)


def _code(document: Any) -> Code:
    arrays: Any = {
        k: tuple(map(_type, _list(document[k]))) for k in ("inputs", "outputs", "locals")
    }
    body = _block(document["body"], list(map(_source, _list(document["sources"]))))
    return check_code(
        Code(**arrays, dtypes=tuple(map(_dtype, _list(document["dtypes"]))), body=body)
    )


#: By its declared type, what reads a parameter.
_READERS: dict[str, Callable[[Any], Any]] = {
    "Int": _integer,
    "Ints": _integers,
    "Bool": _boolean,
    "Real": _number,
    "DataType": _dtype,
    "Program": read_program,
    "Code": _code,
    "Ufunc": _ufunc,
}


def _checked(statement: Statement, encoded: Any, earlier: list[Statement]) -> Statement:
    op, args, _, type_, _ = statement
    if op == "input":
        expect(not args and encoded == [], "an input has operands")
        return statement
    if op == "tuple":
        if not isinstance(type_, TupleType):
            raise Malformed("a tuple has the type of an array")
        pairs = zip(args, type_.elements, strict=True)
        fits = all(i == ZERO or _item(earlier, i).type == element for i, element in pairs)
        expect(fits and encoded == [], "a tuple has the wrong type")
        return statement
    if op not in STORABLE:
        raise Newer(f"it holds the primitive {op!r:.40}")
    kinds, operands = DECLARATIONS[op]["params"].values(), [_item(earlier, i).type for i in args]
    expect(len(_list(encoded)) == len(kinds), "the number of parameters is wrong")
    params = tuple(_READERS[kind](param) for kind, param in zip(kinds, encoded))
    expect(result_type(op, tuple(operands), params) == type_, "the result has the wrong type")
    expect(op != "nest" or not uses_stack(params[0]), "only the sweeps of a gradient have a stack")
    if op == "literal":
        dtype, value = params
        with np.errstate(over="ignore"):  # it raises for a value that is out of range
            expect(dtype.type(value) == value or dtype.kind == "f", "a literal is not whole")
    return statement._replace(params=params)
