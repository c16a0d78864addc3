"""Reading and assembling bytecode, without those shortcuts of newer Pythons that hide something."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NoReturn

from pyjdiff._capture.flow import library
from pyjdiff._trace.refusals import refuse

#: The instructions that need no hook, or get theirs from an earlier one, in any Python so far.
WITHOUT_HOOKS = frozenset(
    # Those that only move values or jump, and the interpreter's own
    """
    CACHE COPY COPY_FREE_VARS DELETE_FAST END_FOR ENTER_EXECUTOR EXIT_INIT_CHECK EXTENDED_ARG
    INTERPRETER_EXIT INTRINSIC_1_INVALID INTRINSIC_2_INVALID JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD KW_NAMES LOAD_ASSERTION_ERROR LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_SMALL_INT NOP
    NOT_TAKEN POP_ITER POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_TOP PUSH_NULL RESERVED RESUME RETURN_CONST RETURN_GENERATOR STORE_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST SWAP TRACE_RECORD
    """
    # Those that make containers, functions and types
    """
    BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_TUPLE
    INTRINSIC_LIST_TO_TUPLE INTRINSIC_PARAMSPEC INTRINSIC_SET_FUNCTION_TYPE_PARAMS
    INTRINSIC_SET_TYPEPARAM_DEFAULT INTRINSIC_SUBSCRIPT_GENERIC INTRINSIC_TYPEALIAS
    INTRINSIC_TYPEVAR INTRINSIC_TYPEVARTUPLE INTRINSIC_TYPEVAR_WITH_BOUND
    INTRINSIC_TYPEVAR_WITH_CONSTRAINTS LIST_APPEND LIST_TO_TUPLE MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE
    """
    # Those whose operand an earlier hook has seen
    """
    CALL END_SEND FOR_ITER GET_LEN MATCH_KEYS POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE SEND
    WITH_EXCEPT_START
    """
    # Exceptions
    """
    CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW INTRINSIC_PREP_RERAISE_STAR
    INTRINSIC_STOPITERATION_ERROR POP_EXCEPT PREP_RERAISE_STAR PUSH_EXC_INFO RERAISE
    """
    # Imports, and the names of a class body, of annotations or of the source given to `exec`
    """
    DELETE_NAME IMPORT_NAME IMPORT_STAR INTRINSIC_IMPORT_STAR INTRINSIC_PRINT LOAD_BUILD_CLASS
    LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS LOAD_NAME
    PRINT_EXPR SETUP_ANNOTATIONS
    """
    # Those of coroutines, whose special methods are watched as all code without hooks is
    """
    ASYNC_GEN_WRAP BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE
    INTRINSIC_ASYNC_GEN_WRAP
    """.split()
)


class _NoCallee:
    """Python writes out `any(generator)` and its kin, if the callee is the real one. Compared with
    this instead, they stay calls."""


_COMMON_CONSTANTS = {
    "ASSERTION_ERROR": AssertionError,
    "NOT_IMPLEMENTED_ERROR": NotImplementedError,
    "CONSTANT_NONE": None,
    "CONSTANT_EMPTY_STR": "",
    "CONSTANT_TRUE": True,
    "CONSTANT_FALSE": False,
    "CONSTANT_MINUS_ONE": -1,
    **{f"BUILTIN_{name}": _NoCallee for name in ("TUPLE", "ALL", "ANY", "LIST", "SET")},
}
#: `bytecode` can neither read nor write BUILD_INTERPOLATION. It is shown a BUILD_SLICE instead,
#: whose argument is greater by this.
_DISGUISE = 16


def name_of(instruction: Any) -> str:
    """That of an intrinsic is its function's."""
    is_intrinsic = instruction.name.startswith("CALL_INTRINSIC")
    return instruction.arg.name if is_intrinsic else instruction.name


def refuse_code(code: CodeType, cause: str, line: int | None = None) -> NoReturn:
    refuse(
        f"The bytecode that Python {sys.version.split()[0]} has made of {code.co_qualname} "
        f"({code.co_filename}, line {line or code.co_firstlineno}) {cause}.",
        "Upgrade pyjdiff and the package `bytecode`, or use an earlier Python.",
    )


def _disguised(code: CodeType) -> CodeType:
    opcode, data = dis.opmap.get("BUILD_INTERPOLATION"), bytearray(code.co_code)
    if opcode is None or opcode not in data[::2]:
        return code
    for i in range(0, len(data), 2):
        if data[i] == opcode:
            data[i : i + 2] = dis.opmap["BUILD_SLICE"], data[i + 1] + _DISGUISE
    return code.replace(co_code=bytes(data))


def _plainer(item: Any) -> Iterator[Any]:
    name = item.name if isinstance(item, library.Instr) else ""
    if "_BORROW" in name:  # a loop may replace a list of which it counts no other holder
        item.name = name.replace("_BORROW", "")
    elif name == "LOAD_COMMON_CONSTANT":
        item.set("LOAD_CONST", _COMMON_CONSTANTS[item.arg.name])
    elif name == "BUILD_SLICE" and item.arg >= _DISGUISE:
        conversion, flags = divmod(item.arg - _DISGUISE, 4)
        for constant in [""] * (1 - flags % 2) + [(None, "s", "r", "a")[conversion]]:
            yield library.Instr("LOAD_CONST", constant, location=item.location)
        item.set("BUILD_TUPLE", 4)
    yield item


def read(code: CodeType) -> Any:
    """As a `Bytecode`. Each interpolation of a template string is a tuple in it: of the value, the
    expression, the format and the conversion."""
    try:
        bytecode = library.Bytecode.from_code(_disguised(code))
        bytecode[:] = [x for item in bytecode for x in _plainer(item)]
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        refuse_code(code, f"cannot be read: {error!r}")
    return bytecode


def assemble(bytecode: Any, original: CodeType) -> CodeType:
    try:
        return bytecode.to_code()
    except RecursionError:
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        refuse_code(original, f"cannot be written again: {error!r}")
