"""Copies of code objects in which operands and callees pass through hooks.

Bytecode is rewritten, and not source, because functions from `exec` or a REPL have none. Every
original instruction stays, with its line; a hook only swaps what is on the stack before it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

from pyjdiff._extras import LazyModule

if TYPE_CHECKING:
    import bytecode as library
    from bytecode import Instr
else:  # running a saved program does not need it
    library = LazyModule("bytecode")

_VERSION = sys.version_info[:2]


#: By name: see `install_hooks`.
_hooks: dict[str, object] = {}

#: Instructions that read an array, and how deep in the stack it is.
_READERS = {
    **dict.fromkeys(
        """
        GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND CONVERT_VALUE FORMAT_SIMPLE
        JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP BEFORE_WITH LOAD_SPECIAL
        """.split(),
        1,
    ),
    "FORMAT_WITH_SPEC": 2,
}

#: Other instructions that may run an object's own code, without hooks, and how deep that object is.
_DELEGATORS = {
    **dict.fromkeys(
        """
        DELETE_ATTR DICT_MERGE DICT_UPDATE SET_UPDATE MATCH_MAPPING MATCH_SEQUENCE LOAD_SUPER_ATTR
        """.split(),
        1,
    ),
    "DELETE_SUBSCR": 2,
    "MATCH_CLASS": 3,
}

#: Instructions that call a special method of the top of the stack, and leave only its result.
_CONSUMERS = {"UNARY_POSITIVE", "UNARY_NEGATIVE", "UNARY_INVERT", "TO_BOOL"}
if _VERSION < (3, 13):  # later versions put TO_BOOL before these
    _CONSUMERS.update(
        """
        UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE
        POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
        """.split()
    )

_CALL = "PRECALL" if _VERSION == (3, 11) else "CALL"
_COMPREHENDED = ("GET_ITER", "GET_AITER")
#: From 3.13 on, the slot for `self` lies between the callee and its arguments.
_SELF_SLOT = int(_VERSION >= (3, 13))


def install_hooks(**hooks: Callable[[Any], Any]) -> None:
    """Hooks on one value return its replacement. Hooks on several take them as a tuple, and return
    it reversed, ready to be unpacked."""
    for name, hook in hooks.items():
        # `object + x` calls the hook. Unlike a call, that is the same bytecode in every Python.
        _hooks[name] = type("Hook", (), {"__add__": staticmethod(hook)})()


def rewrite(code: CodeType, nested: Callable[[CodeType], CodeType]) -> CodeType:
    """`code` with hooks, and with `nested` applied to the functions defined in it."""
    bytecode = library.Bytecode.from_code(code)
    rewritten: list[Any] = []
    keyword_names: list[Instr] = []
    previous = None
    for item in bytecode:
        if not isinstance(item, library.Instr):
            rewritten.append(item)
        elif item.name == "KW_NAMES":  # must stay right before its call
            keyword_names = [item]
        else:
            if isinstance(item.arg, CodeType):
                item.arg = nested(item.arg)
            before = list(_prelude(item, previous))
            instead, previous = _without_shortcuts(item), item
            rewritten += [library.Instr(*op, location=item.location) for op in before]
            rewritten += keyword_names
            rewritten += [library.Instr(*op, location=item.location) for op in instead] or [item]
            keyword_names = []
    bytecode[:] = rewritten
    return bytecode.to_code()


def _is_implicit_call(call: Instr, previous: Instr) -> bool:
    """Before 3.13, a comprehension or a decorator has its argument where other calls have their
    callee. A decorator is known by standing above what it decorates."""
    if _SELF_SLOT or (call.name, call.arg) != (_CALL, 0):
        return False
    last_line = call.location.end_lineno if call.location else None
    return previous.name in _COMPREHENDED or (last_line or 0) < (previous.lineno or 0)


def _prelude(instruction: Instr, previous: Instr | None) -> Iterator[tuple[Any, ...]]:
    name = instruction.name
    arg: Any = instruction.arg
    if previous is not None and _is_implicit_call(instruction, previous):
        if previous.name not in _COMPREHENDED:  # a decorator runs without hooks
            yield from _on_slot("delegate", 1)
    elif name == "BINARY_SUBSCR" or (
        name == "BINARY_OP" and library.BinaryOp(arg).name == "SUBSCR"
    ):
        yield from _on_group("subscript", 2)
    elif name == "BINARY_OP":
        yield from _on_group(
            "update" if "INPLACE" in library.BinaryOp(arg).name else "arithmetic", 2
        )
    elif name == "GET_ITER":
        yield from _on_slot("iterable", 1)
    elif name in ("COMPARE_OP", "CONTAINS_OP"):
        yield from _on_group("comparison" if name == "COMPARE_OP" else "membership", 2)
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield from _on_slot("attribute", 1)
    elif name == "STORE_ATTR":
        yield from (("LOAD_CONST", arg), *_on_group("store_attribute", 3), ("POP_TOP",))
    elif name == "STORE_GLOBAL":
        yield from (("LOAD_CONST", arg), *_on_group("store_global", 2), ("POP_TOP",))
    elif name in ("STORE_SUBSCR", "STORE_SLICE"):
        if name == "STORE_SLICE":
            yield "BUILD_SLICE", 2
        yield from _on_group("store", 3)
    elif name == "BINARY_SLICE":
        yield "BUILD_SLICE", 2
        yield from _on_group("subscript", 2)
    elif name in _READERS:
        yield from _on_slot("operand", _READERS[name])
    elif name in _DELEGATORS:
        yield from _on_slot("delegate", _DELEGATORS[name])
    elif name == "FORMAT_VALUE":
        yield from _on_slot("operand", 2 if arg & 4 else 1)
    elif name in _CONSUMERS or (
        name == "CALL_INTRINSIC_1" and arg.name == "INTRINSIC_UNARY_POSITIVE"
    ):
        yield from _on_slot("consumed", 1)
    elif name in (_CALL, "CALL_KW"):
        yield from _on_slot("callee", arg + 1 + _SELF_SLOT + (name == "CALL_KW"))
    elif name == "CALL_FUNCTION_EX":
        keywords = 1 if _VERSION >= (3, 14) else arg & 1
        yield from _on_slot("operand", keywords + 1)
        yield from _on_slot("callee", keywords + 2 + _SELF_SLOT)


def _on_slot(hook: str, depth: int) -> Iterator[tuple[Any, ...]]:
    swap = [("SWAP", depth)] if depth > 1 else []
    yield from swap
    yield from (("LOAD_CONST", _hooks[hook]), ("SWAP", 2), ("BINARY_OP", library.BinaryOp.ADD))
    yield from swap


def _on_group(hook: str, count: int) -> Iterator[tuple[Any, ...]]:
    yield "BUILD_TUPLE", count
    yield from _on_slot(hook, 1)
    yield "UNPACK_SEQUENCE", count


def _without_shortcuts(instruction: Instr) -> list[tuple[Any, ...]]:
    """A plainer equivalent, if one is needed. Methods are loaded bound, so hooks see `self`."""
    name = instruction.name
    arg: Any = instruction.arg
    null: list[tuple[Any, ...]] = [("PUSH_NULL",)] if _SELF_SLOT else [("PUSH_NULL",), ("SWAP", 2)]
    if name == "STORE_SLICE":
        return [("STORE_SUBSCR",)]
    if name == "BINARY_SLICE":
        return [
            ("BINARY_OP", library.BinaryOp["SUBSCR"]) if _VERSION >= (3, 14) else ("BINARY_SUBSCR",)
        ]
    if name == "LOAD_METHOD":
        return [("LOAD_ATTR", arg), *null]
    if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and isinstance(arg, tuple) and arg[0]:
        return [(name, (False, *arg[1:])), *null]
    return []
