"""Copies of code objects in which operands and callees pass through hooks.

Bytecode is rewritten, and not source, because functions from `exec` or a REPL have none. Every
original instruction stays, with its line; a hook only swaps what is on the stack before it.
"""

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode, Instr

_VERSION = sys.version_info[:2]


class Hooks(NamedTuple):
    """Those that take a tuple of operands return it reversed, ready to be unpacked."""

    operand: Callable[[Any], Any]
    operands: Callable[[tuple[Any, Any]], tuple[Any, Any]]
    subscript: Callable[[tuple[Any, Any]], tuple[Any, Any]]
    store: Callable[[tuple[Any, Any, Any]], tuple[Any, Any, Any]]
    callee: Callable[[Any], Any]


#: Instructions that read an array, and how deep in the stack it is.
_READERS = {
    **dict.fromkeys(
        """
        UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE
        UNPACK_EX LIST_EXTEND LOAD_ATTR LOAD_METHOD CONVERT_VALUE FORMAT_SIMPLE TO_BOOL
        """.split(),
        1,
    ),
    "FORMAT_WITH_SPEC": 2,
    "BINARY_SLICE": 3,
}
if _VERSION < (3, 13):  # later versions put TO_BOOL before these
    _READERS |= dict.fromkeys(
        """
        UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP
        POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
        """.split(),
        1,
    )

_CALL = "PRECALL" if _VERSION == (3, 11) else "CALL"
#: From 3.13 on, the slot for `self` lies between the callee and its arguments.
_SELF_SLOT = int(_VERSION >= (3, 13))


def _as_operator(hook: Callable[[Any], Any]) -> object:
    """An object for which `object + x` is `hook(x)`; unlike a call, that is the same bytecode in
    every version of Python."""
    return type("Hook", (), {"__add__": staticmethod(hook)})()


class Rewriter:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = {name: _as_operator(hook) for name, hook in hooks._asdict().items()}

    def rewrite(self, code: CodeType, nested: Callable[[CodeType], CodeType]) -> CodeType:
        """`code` with hooks, and with `nested` applied to the functions defined in it."""
        bytecode = Bytecode.from_code(code)
        rewritten: list[Any] = []
        keyword_names: list[Instr] = []
        for item in bytecode:
            if not isinstance(item, Instr):
                rewritten.append(item)
            elif item.name == "KW_NAMES":  # must stay right before its call
                keyword_names = [item]
            else:
                if isinstance(item.arg, CodeType):
                    item.arg = nested(item.arg)
                before, instead = list(self._prelude(item)), _without_shortcuts(item)
                rewritten += [Instr(*op, location=item.location) for op in before]
                rewritten += keyword_names
                rewritten += [Instr(*op, location=item.location) for op in instead] or [item]
                keyword_names = []
        bytecode[:] = rewritten
        return bytecode.to_code()

    def _prelude(self, instruction: Instr) -> Iterator[tuple[Any, ...]]:
        name = instruction.name
        arg: Any = instruction.arg
        if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and BinaryOp(arg).name == "SUBSCR"):
            yield from self._on_group("subscript", 2)
        elif name in ("BINARY_OP", "COMPARE_OP", "CONTAINS_OP"):
            yield from self._on_group("operands", 2)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            if name == "STORE_SLICE":
                yield "BUILD_SLICE", 2
            yield from self._on_group("store", 3)
        elif name in _READERS:
            yield from self._on_slot("operand", _READERS[name])
        elif name == "FORMAT_VALUE":
            yield from self._on_slot("operand", 2 if arg & 4 else 1)
        elif name == "CALL_INTRINSIC_1" and arg.name == "INTRINSIC_UNARY_POSITIVE":
            yield from self._on_slot("operand", 1)
        elif name in (_CALL, "CALL_KW"):
            yield from self._on_slot("callee", arg + 1 + _SELF_SLOT + (name == "CALL_KW"))
        elif name == "CALL_FUNCTION_EX":
            keywords = 1 if _VERSION >= (3, 14) else arg & 1
            yield from self._on_slot("operand", keywords + 1)
            yield from self._on_slot("callee", keywords + 2 + _SELF_SLOT)

    def _on_slot(self, hook: str, depth: int) -> Iterator[tuple[Any, ...]]:
        swap = [("SWAP", depth)] if depth > 1 else []
        yield from swap
        yield from (("LOAD_CONST", self._hooks[hook]), ("SWAP", 2), ("BINARY_OP", BinaryOp.ADD))
        yield from swap

    def _on_group(self, hook: str, count: int) -> Iterator[tuple[Any, ...]]:
        yield "BUILD_TUPLE", count
        yield from self._on_slot(hook, 1)
        yield "UNPACK_SEQUENCE", count


def _without_shortcuts(instruction: Instr) -> list[tuple[Any, ...]]:
    """A plainer equivalent, if one is needed. Methods are loaded bound, so hooks see `self`."""
    name = instruction.name
    arg: Any = instruction.arg
    null: list[tuple[Any, ...]] = [("PUSH_NULL",)] if _SELF_SLOT else [("PUSH_NULL",), ("SWAP", 2)]
    if name == "STORE_SLICE":
        return [("STORE_SUBSCR",)]
    if name == "LOAD_METHOD":
        return [("LOAD_ATTR", arg), *null]
    if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and isinstance(arg, tuple) and arg[0]:
        return [(name, (False, *arg[1:])), *null]
    return []
