"""The hook before each branch, by which a function leaves its frame if the condition is mapped.

The function then stores its stack in variables, hands those and its cells to the tape's
`mode.branches`, and returns what that gives. The rest of it runs as the code of `resuming.py`.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from pyjdiff._capture.flow import Block, Flow, library
from pyjdiff._capture.loop_heads import LOAD_CELL, Op, subscript
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer

_VERSION = sys.version_info[:2]
_FORWARD = "_FORWARD" if _VERSION == (3, 11) else ""
IF_TRUE, IF_FALSE, IF_NONE = (f"POP_JUMP{_FORWARD}_IF_{x}" for x in ("TRUE", "FALSE", "NONE"))
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site:
    """One branch. `site[condition]` says whether the function is to leave its frame."""

    def __getitem__(self, condition: Any) -> bool:
        if type(condition) is not Tracer or (tape := CURRENT.tape) is None:
            return False
        return tape.mode.branches is not None and tape.mode.branches.splits_at(self, condition)


@dataclass
class Departure:
    """What a frame held when the function left it."""

    code: CodeType
    globals: dict[str, Any]
    #: Its variables, and its stack under the names of `slot`. Empty ones are left out.
    values: dict[str, Any]
    cells: tuple[Any, ...]


class _Leave:
    def __getitem__(self, cells: tuple[Any, ...]) -> Departure:
        frame = sys._getframe(1)
        values = dict(variables := frame.f_locals)
        if type(variables) is dict:  # before 3.13 the frame keeps it, and so the values, alive
            variables.clear()
        return Departure(frame.f_code, frame.f_globals, values, cells)


class _GoOn:
    def __getitem__(self, departure: Departure) -> Any:
        assert CURRENT.tape is not None
        return CURRENT.tape.mode.branches.go_on(departure)


class _Next:
    def __getitem__(self, items: Iterator[Any]) -> tuple[Any] | None:
        return next(zip(items), None)


def slot(position: int) -> str:
    return f".stack{position}"


def call(hook: Any) -> list[Op]:
    return [("LOAD_CONST", hook), ("SWAP", 2), subscript()]


def placed(ops: Any, location: Any) -> list[Any]:
    return [library.Instr(*op, location=location) if type(op) is tuple else op for op in ops]


def jumps_if(instruction: Any) -> bool | None:
    """The truth for which it jumps, if it is a branch on one."""
    name = instruction.name
    return "IF_TRUE" in name if "IF_TRUE" in name or "IF_FALSE" in name else None


def _heights(flow: Flow) -> dict[Block, int]:
    """Of the stack at the start of each block. `Flow` misses what a generator starts with."""
    opening = itertools.takewhile(lambda x: x.name != "RESUME", flow.blocks[0].instructions)
    offset = sum(x.stack_effect(jump=False) for x in opening)
    return {block: block.depth - offset for block in flow.blocks}


def leaving(ladder: list[Any], cells: list[Any]) -> Iterator[Any]:
    """Makes a `Departure`. A jump with so many entries on the stack goes to that rung."""
    for height in range(len(ladder) - 1, 0, -1):
        yield from (ladder[height], ("STORE_FAST", slot(height - 1)))  # it may store a NULL
    yield ladder[0]
    yield from ((LOAD_CELL, cell) for cell in cells)
    yield from (("BUILD_TUPLE", len(cells)), *call(_Leave()))


def _can_resume(code: CodeType, instructions: list[Any]) -> bool:
    """Others may be sent values, or have a cell and a variable of one name in a comprehension."""
    suspends = code.co_flags & _SUSPENDS
    if suspends and (code.co_name, suspends) != ("<genexpr>", inspect.CO_GENERATOR):
        return False
    body = itertools.dropwhile(lambda x: x.name != "RESUME", instructions)
    return (
        bool(code.co_flags & inspect.CO_OPTIMIZED)
        and all(x.name != "MAKE_CELL" for x in body)
        and set(code.co_freevars).isdisjoint((*code.co_varnames, *code.co_cellvars))
    )


def _with_late_truth(items: list[Any], unhooked: set[int]) -> list[Any]:
    """From 3.13 on, leave the truth of a value to the `not` or the branch that needs it."""
    result: list[Any] = []
    last: Any = None
    for item in items:
        if not isinstance(item, library.Instr):
            last = None if isinstance(item, library.Label) else last
            result.append(item)
            continue
        is_branch = jumps_if(item) is not None
        if last is not None and (is_branch or item.name == "UNARY_NOT"):
            if last.name == "COMPARE_OP":
                last.arg = library.Compare[last.arg.name.removesuffix("_CAST")]
            if last.name == "TO_BOOL" and not is_branch:
                last.set("NOP")
            elif last.name in ("COMPARE_OP", "UNARY_NOT") and is_branch:
                result += placed([("TO_BOOL",)], item.location)
                unhooked.add(id(result[-1]))
        result.append(last := item)
    return result


def with_branch_sites(code: CodeType, items: list[Any], unhooked: set[int]) -> list[Any]:
    """The `items` of its bytecode with those hooks, whose instructions are added to `unhooked`."""
    items = _with_late_truth(items, unhooked) if _VERSION >= (3, 13) else items
    instructions = [x for x in items if isinstance(x, library.Instr)]
    if all(jumps_if(x) is None for x in instructions) or not _can_resume(code, instructions):
        return items
    #: By the id of the instruction that takes a truth, the height of the stack before it.
    sites: dict[int, int] = {}
    for block, height in _heights(Flow(items)).items():
        *body, test = block.instructions
        if jumps_if(test) is None:
            continue
        if _VERSION >= (3, 13):
            if not body or body[-1].name != "TO_BOOL":
                continue
            test = body.pop()
        if not body or body[-1].name not in ("LOAD_CONST", "IS_OP", "CONTAINS_OP"):
            sites[id(test)] = height + sum(x.stack_effect(jump=False) for x in body)
    if not sites:
        return items
    ladder = [library.Label() for _ in range(max(sites.values()) + 1)]
    result, own = [], list[Any]()
    for item in items:
        if id(item) in sites:
            own += placed([("COPY", 1), *call(Site())], item.location)
            own += placed([(IF_TRUE, ladder[sites[id(item)]])], item.location)
            result += own[-5:]
        result.append(item)
    start = next(x for x in instructions if x.name == "RESUME").location
    ending = placed(_ending(code, ladder), start)
    # What it returns or yields passes through the usual hook.
    unhooked.update(map(id, own))
    unhooked.update(id(x) for x in ending if "_VALUE" not in getattr(x, "name", ""))
    return result + ending


def _ending(code: CodeType, ladder: list[Any]) -> Iterator[Any]:
    cells = [
        *map(library.instr.CellVar, code.co_cellvars),
        *map(library.instr.FreeVar, code.co_freevars),
    ]
    yield from leaving(ladder, cells)
    # An array that a variable still held would pass for one that the function may yet read.
    for name in (*map(slot, range(len(ladder) - 1)), *code.co_varnames):
        if name not in code.co_cellvars:
            yield from (("LOAD_CONST", None), ("STORE_FAST", name))
    yield from call(_GoOn())
    if code.co_flags & inspect.CO_GENERATOR:
        again, done = library.Label(), library.Label()
        yield from (again, ("COPY", 1), *call(_Next()), ("COPY", 1), (IF_NONE, done))
        yield "UNPACK_SEQUENCE", 1
        yield ("YIELD_VALUE",) if _VERSION == (3, 11) else ("YIELD_VALUE", int(_VERSION == (3, 12)))
        yield from (("RESUME", 1), ("POP_TOP",), ("JUMP_BACKWARD", again))
        yield from (done, ("SWAP", 2), ("POP_TOP",))
    yield ("RETURN_VALUE",)
