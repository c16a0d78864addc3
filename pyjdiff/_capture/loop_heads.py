"""The hooks at the head of a loop, where `pyjdiff._loops` may run the rest of it as compiled code.

Before each step the loop asks its `Head` whether to try. If so, it hands over the top of its stack
and its cells, and gets them back with an outcome. That is None if Python is to take the step. Else
it is new values for the variables, and which exit the loop has taken; or None, to go on from there.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from pyjdiff._capture.flow import ITERATOR, Block, Flow, Loop, library, variables_of
from pyjdiff._capture.places import MISSING

#: The name of an instruction, and its argument if it has one.
Op = tuple[Any, ...]

_VERSION = sys.version_info[:2]
_FORWARD = "_FORWARD" if _VERSION == (3, 11) else ""
_TO_BOOL: list[Op] = [("TO_BOOL",)] if _VERSION >= (3, 13) else []
LOAD_CELL = "LOAD_FAST" if _VERSION >= (3, 13) else "LOAD_CLOSURE"
#: They add to a collection that lies so deep in the stack.
_COLLECTING = frozenset("LIST_APPEND SET_ADD MAP_ADD LIST_EXTEND SET_UPDATE DICT_UPDATE".split())


def subscript() -> Op:
    return ("BINARY_OP", library.BinaryOp["SUBSCR"]) if _VERSION >= (3, 14) else ("BINARY_SUBSCR",)


class Head:
    """The head of one loop in the user's code. `pyjdiff._loops` has the subclass that decides."""

    def __init__(self, code: CodeType, number: int, loop: Loop) -> None:
        #: The code without hooks, and the position of the loop among those of its `Flow`.
        self.code, self.number = code, number
        instructions = loop.instructions
        #: The variables and the cells that it uses, and how many entries of the stack.
        cells = dict.fromkeys(code.co_cellvars, library.instr.CellVar) | dict.fromkeys(
            code.co_freevars, library.instr.FreeVar
        )
        names = sorted({name for x in instructions for name in _names_in(x)})
        self.variables = [name for name in names if name not in cells]
        self.cells = [(cells[name], name) for name in names if name in cells]
        self.entries = max([ITERATOR * loop.is_for, *_depths_reached(loop)])

    def __bool__(self) -> bool:
        """Before each step: whether to try."""
        raise NotImplementedError

    def __getitem__(self, given: Any) -> Any:
        """With a pair of the entries and the cells, try. With a tuple of the iterator, begin."""
        raise NotImplementedError


#: What makes the head of each loop.
HEAD: list[Callable[[CodeType, int, Loop], Head]] = []


def _names_in(instruction: Any) -> list[str]:
    """Of the variables and the cells that it uses."""
    arg: Any = instruction.arg
    uses_one = any(part in instruction.name for part in ("_FAST", "_DEREF", "_CLOSURE"))
    return (
        [str(getattr(x, "name", x)) for x in (arg if type(arg) is tuple else (arg,))]
        if uses_one
        else []
    )


def _depths_reached(loop: Loop) -> Iterator[int]:
    for block in loop.blocks:
        height = block.depth - loop.header.depth
        for instruction in block.instructions:
            height += instruction.stack_effect(jump=False)
            arg: Any = instruction.arg
            if instruction.name in _COLLECTING:
                yield arg - height


def _with_indices(op: Op, loop: Loop, entries: int, above: int = 0) -> Iterator[Op]:
    """Puts what `op` loads in the place of each loop's index, since no list can hold a NULL."""
    around: Loop | None = loop
    while around is not None and ITERATOR > 1:
        if around.is_for and (depth := loop.header.depth - around.header.depth + 1) <= entries:
            yield from (op, ("SWAP", depth + above + 1), ("POP_TOP",))
        around = around.outer


def _can_capture(code: CodeType, loop: Loop) -> bool:
    names = {instruction.name for instruction in loop.instructions}
    may_yield = code.co_name == "<genexpr>" or "YIELD_VALUE" not in names
    assigned = {name for x in loop.instructions for name, is_set in variables_of(x) if is_set}
    # From 3.12 on, the variable of a comprehension may take the slot of a cell.
    return (
        may_yield
        and assigned.isdisjoint(code.co_cellvars + code.co_freevars)
        and names.isdisjoint(("SEND", "MAKE_CELL"))
    )


def with_loop_heads(code: CodeType, items: list[Any]) -> tuple[list[Any], set[int]]:
    """The `items` of its bytecode with those hooks, and the ids of the added instructions."""
    repeats = any(isinstance(x, library.Instr) and "BACKWARD" in x.name for x in items)
    if not (HEAD and repeats and code.co_flags & inspect.CO_OPTIMIZED):
        return items, set()
    flow, original = Flow(items), code.replace()  # a copy, which does not keep `code` alive
    #: By the id of an instruction, what goes before it.
    before: dict[int, list[Any]] = {}
    labels: dict[Block, Any] = {}
    for number, loop in enumerate(flow.loops):
        if _can_capture(code, loop):
            head, first = HEAD[0](original, number, loop), loop.header.instructions[0]
            again = library.Label()
            for block in loop.header.predecessors:
                if block in loop.blocks and block.target is loop.header:
                    block.instructions[-1].arg = again
            targets = [labels.setdefault(block, library.Label()) for block in loop.exits]
            before[id(first)] = [
                library.Instr(*op, location=first.location) if type(op) is tuple else op
                for op in _head(head, loop, again, targets)
            ]
    own = {id(item) for added in before.values() for item in added}
    for block, label in labels.items():
        before.setdefault(id(block.instructions[0]), []).insert(0, label)
    return [x for item in items for x in (*before.get(id(item), ()), item)], own


def _head(head: Head, loop: Loop, again: Any, targets: list[Any]) -> Iterator[Any]:
    declined, step = library.Label(), library.Label()
    ask: list[Op] = [("LOAD_CONST", head), ("SWAP", 2), subscript()]
    yield ("COPY", ITERATOR) if loop.is_for else ("LOAD_CONST", None)
    yield from (("BUILD_TUPLE", 1), *ask, ("POP_TOP",))
    yield from (again, ("LOAD_CONST", head), *_TO_BOOL, (f"POP_JUMP{_FORWARD}_IF_FALSE", step))
    yield from _with_indices(("LOAD_CONST", None), loop, head.entries)
    yield "BUILD_LIST", head.entries
    yield from ((LOAD_CELL, kind(name)) for kind, name in head.cells)
    yield from (("BUILD_TUPLE", len(head.cells)), ("BUILD_TUPLE", 2), *ask)
    if_none: list[Op] = [("COPY", 1), (f"POP_JUMP{_FORWARD}_IF_NONE", declined)]
    yield "UNPACK_SEQUENCE", head.entries + 1
    yield from (*_with_indices(("PUSH_NULL",), loop, head.entries, above=1), *if_none)
    yield "UNPACK_SEQUENCE", len(head.variables) + 1
    for name in head.variables:
        is_set = library.Label()
        yield from (("COPY", 1), ("STORE_FAST", name), ("LOAD_CONST", MISSING), ("IS_OP", 0))
        yield from ((f"POP_JUMP{_FORWARD}_IF_FALSE", is_set), ("DELETE_FAST", name), is_set)
    yield from if_none
    for number, (block, target) in enumerate(zip(loop.exits, targets)):
        other = library.Label()
        if block is not loop.exits[-1]:
            yield from (("COPY", 1), ("LOAD_CONST", number), ("COMPARE_OP", library.Compare.EQ))
            yield from (*_TO_BOOL, (f"POP_JUMP{_FORWARD}_IF_FALSE", other))
        # What an exit has on the stack above the loop's own entries, it only drops.
        extra = block.depth - loop.header.depth
        yield from [("POP_TOP",)] * (1 + max(-extra, 0)) + [("LOAD_CONST", None)] * extra
        is_behind = block.position < loop.header.position
        yield from (("JUMP_BACKWARD" if is_behind else "JUMP_FORWARD", target), other)
    yield from (declined, ("POP_TOP",), step)
