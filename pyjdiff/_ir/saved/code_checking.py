"""What makes the code of a nest valid, as in `julia/ir/code.jl`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.declarations import having
from pyjdiff._ir.nests.code import LOOPS, NONE, WRITES, Call, Code, Instruction, flattened
from pyjdiff._ir.program import ArrayType, TupleType, input_types
from pyjdiff._ir.saved.inference import Malformed, ends_in_tuple, expect, result_type

_ELEMENTWISE = having("elementwise")
_OF_STACK = frozenset(("reserve", "release"))
INSTRUCTIONS = frozenset(("literal", "load", "if", "check", "call", "stop_gradient")).union(
    LOOPS, WRITES, _OF_STACK, _ELEMENTWISE
)

# By their names, since a dtype takes None for float64.
_INDEX, _CONDITION = ["int64"], ["bool"]


def uses_stack(code: Code) -> bool:
    return any(
        x.op in _OF_STACK or (x.array == NONE and (x.op == "load" or x.op in WRITES))
        for x in flattened(code.body)
    )


def check_code(code: Code) -> Code:
    """`code`, if each instruction reads only values in scope, and has the right operands."""
    expect(all(type(t) is ArrayType for t in code.arrays), "a nest takes only arrays")
    outermost = [x.op for x in code.body].count("steps")
    anywhere = [x.op for x in flattened(code.body)].count("steps")
    expect(anywhere == outermost <= 1, "steps is not outermost")
    _check_block(code, code.body, set(), set(range(len(code.dtypes))))
    return code


def _check_block(
    code: Code, block: Sequence[Instruction], in_scope: set[int], undefined: set[int]
) -> None:
    for instruction in block:
        op, result, args = instruction[:3]
        expect(in_scope.issuperset(args), f"{op} reads a value that is not in scope")
        expect(result == NONE or result in undefined, f"{op} defines no new value")
        expect(_fits(code, instruction), f"{op} is malformed")
        if result != NONE:
            undefined.remove(result)
            in_scope.add(result)
        for inner in instruction.blocks:
            _check_block(code, inner, in_scope, undefined)
        if op in LOOPS:
            in_scope.remove(result)
    in_scope.difference_update(instruction.result for instruction in block)


def _fits(code: Code, instruction: Instruction) -> bool:
    (op, number, args, array, param, blocks, _), arrays = instruction, code.arrays
    operands = [code.dtypes[arg].name for arg in args]
    result: Any = None if number == NONE else code.dtypes[number].name
    if not NONE <= array < len(arrays) or len(blocks) != (2 if op == "if" else op in LOOPS):
        return False
    if op == "load" or op in WRITES:
        if op != "load" and (result or not operands or 0 <= array < len(code.inputs)):
            return False
        dtype, index = (result, operands) if op == "load" else (operands[0], operands[1:])
        if array == NONE:
            return dtype is not None and index == _INDEX
        return dtype == arrays[array].dtype.name and index in ([], _INDEX)
    if op in LOOPS:
        can_stop = op != "each" and array != NONE and arrays[array] == ArrayType(np.dtype(bool), ())
        return (array == NONE or can_stop) and operands == [result] == _INDEX
    if op == "literal":
        return not operands and result is not None and _holds(np.dtype(result), param)
    if op in ("if", "check"):
        return operands == _CONDITION and result is None
    if op in _OF_STACK:
        return operands == [result] == _INDEX
    if op == "stop_gradient":
        return operands == [result]
    if op == "call":
        return not operands and result is None and _call_fits(code, param)
    if result is None:
        return False
    types, type_ = (
        tuple(ArrayType(code.dtypes[arg], ()) for arg in args),
        ArrayType(code.dtypes[number], ()),
    )
    try:
        return result_type(op, types, (type_.dtype,) if op == "cast" else ()) == type_
    except Malformed:
        return False


def _holds(dtype: np.dtype[Any], number: Any) -> bool:
    try:
        with np.errstate(over="ignore"):
            return dtype.kind != "c" and (dtype.type(number) == number or dtype.kind == "f")
    except (OverflowError, ValueError):
        return False


def _call_fits(code: Code, call: Call) -> bool:
    (program, passed), arrays = call, code.arrays
    is_local = all(len(arrays) - len(code.locals) <= a < len(arrays) for a in passed)
    if not (is_local and len(set(passed)) == len(passed) and ends_in_tuple(program)):
        return False
    assert isinstance(program.output_type, TupleType)
    return [arrays[a] for a in passed] == [*input_types(program), *program.output_type.elements]
