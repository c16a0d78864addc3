"""A function's bytecode as the compiler walks it: the same few instructions in every Python."""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from pyjdiff._base.source import Source, is_our_file
from pyjdiff._capture.bytecodes import name_of, read
from pyjdiff._capture.flow import ITERATOR, Block, Flow, Loop, library, variables_of

#: They do nothing here, or only end a block.
_IGNORED = frozenset(
    """
    COPY_FREE_VARS FOR_ITER JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD NOP NOT_TAKEN
    PRECALL RESUME RETURN_VALUE
    """.split()
)
_RENAMED = {
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_CLOSURE": "LOAD_CELL",
    "INTRINSIC_UNARY_POSITIVE": "UNARY_POSITIVE",
    "INTRINSIC_LIST_TO_TUPLE": "LIST_TO_TUPLE",
}
_RAISING = ("RAISE_VARARGS", "RERAISE")


class Step(NamedTuple):
    name: str
    arg: Any
    #: None in code of ours, whose errors belong to the line that has called it.
    source: Source | None


def _normalised(instruction: Any) -> Iterator[tuple[str, Any]]:
    name, arg = name_of(instruction), instruction.arg
    if isinstance(arg, (library.instr.CellVar, library.instr.FreeVar)):
        arg = arg.name
        yield ("LOAD_CELL" if "FAST" in name else _RENAMED.get(name, name)), arg
    elif name == "LOAD_FAST_AND_CLEAR":
        yield name, arg
    elif "_FAST" in name:
        for variable, is_assigned in variables_of(instruction):
            yield (
                "STORE_FAST" if is_assigned else "DELETE_FAST" if "DELETE" in name else "LOAD_FAST",
                variable,
            )
    elif name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
        load = [(name.replace("METHOD", "ATTR"), arg[-1] if type(arg) is tuple else arg)]
        null = [("PUSH_NULL", None)] * (arg[0] if type(arg) is tuple else name == "LOAD_METHOD")
        yield from (
            null + load if name == "LOAD_GLOBAL" and sys.version_info < (3, 13) else load + null
        )
    elif name == "BINARY_OP":
        operator = library.BinaryOp(arg).name
        yield ("BINARY_SUBSCR", None) if operator == "SUBSCR" else (name, operator)
    elif name in ("BINARY_SLICE", "STORE_SLICE"):
        yield from (("BUILD_SLICE", 2), (name.replace("SLICE", "SUBSCR"), None))
    elif name == "COMPARE_OP":
        yield name, arg.name[:2].lower()
        yield from [("TO_BOOL", None)] * arg.name.endswith("CAST")
    elif name == "RETURN_CONST":
        yield "LOAD_CONST", arg
    elif name == "RETURN_GENERATOR":
        yield "LOAD_CONST", None
    elif name == "GET_ITER" and ITERATOR > 1:
        yield from [("GET_YIELD_FROM_ITER", None)] if arg else [(name, None), ("PUSH_NULL", None)]
    elif name in ("END_FOR", "POP_ITER"):
        yield from [("POP_TOP", None)] * -instruction.stack_effect()
    elif name.endswith("OR_POP"):
        yield from (("COPY", 1), ("TO_BOOL", None))
    elif name.startswith("POP_JUMP"):
        yield from (
            (("LOAD_CONST", None), ("IS_OP", "NOT" in name))
            if name.endswith("NONE")
            else [("TO_BOOL", None)]
        )
    elif name not in _IGNORED:
        yield _RENAMED.get(name, name), arg


class Decoded:
    """The blocks of some code, and where the compiler turns to each.

    A block with one way into it follows that way at once. One where ways meet follows the one that
    dominates it, and one that a loop leads to follows that loop.
    """

    def __init__(self, code: CodeType) -> None:
        self.code, self.flow = code, Flow(list(read(code)))
        #: The height that `Flow` gives an empty stack. It may miss the value sent to a generator.
        self.base = sum(
            x.stack_effect() - 1
            for x in self.flow.blocks[0].instructions
            if x.name == "RETURN_GENERATOR"
        )
        is_ours = is_our_file(code.co_filename)
        self.steps: dict[Block, list[Step]] = {}
        self.sources: dict[Block, Source | None] = {}
        self.later: dict[Block | Loop, list[Block]] = defaultdict(list)
        self.deferred: set[Block] = set()
        self.raising = {
            block for block in self.flow.blocks if block.instructions[-1].name in _RAISING
        }
        for block in self.flow.blocks:
            sources = [
                None if is_ours or not x.lineno else (code.co_filename, x.lineno)
                for x in block.instructions
            ]
            self.steps[block] = [
                Step(*op, source)
                for x, source in zip(block.instructions, sources)
                for op in _normalised(x)
            ]
            self.sources[block] = sources[-1]
            if block.dominator is not None:
                self._place(block, block.dominator)

    def _place(self, block: Block, dominator: Block) -> None:
        loop, left = dominator.loop, None
        while loop is not None and block not in loop.blocks:
            left, loop = loop, loop.outer
        if left or sum(before.order < block.order for before in block.predecessors) > 1:
            self.later[left or dominator].append(block)
            self.deferred.add(block)


@functools.lru_cache(maxsize=1024)
def _decoded(code: CodeType, filename: str) -> Decoded:
    return Decoded(code)


def decoded(code: CodeType) -> Decoded:
    return _decoded(code, code.co_filename)  # code from different files can be equal


@functools.lru_cache(maxsize=1024)
def assigned_in(loop: Loop) -> frozenset[str]:
    return frozenset(
        name for x in loop.instructions for name, is_assigned in variables_of(x) if is_assigned
    )
