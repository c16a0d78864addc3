"""The control flow of a function's bytecode: its blocks, their dominators, and its loops."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyjdiff._base.extras import LazyModule

if TYPE_CHECKING:
    import bytecode as library
    from bytecode import Instr
else:  # running a saved program does not need it
    library = LazyModule("bytecode")

__all__ = ["ITERATOR", "Block", "Flow", "Loop", "library", "variables_of"]

#: How deep in the stack a `for` loop has its iterator. From 3.15 on an index lies above that, with
#: which Python walks a list itself. Hooked code always has a real iterator, and NULL for the index.
ITERATOR = 2 if sys.version_info >= (3, 15) else 1

#: A function that names one of these may read any of its variables.
_INTROSPECTION = frozenset(("locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe"))


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. Only the last may jump."""

    instructions: list[Instr] = field(default_factory=list)
    #: Where its last instruction jumps to, and where it goes otherwise.
    target: Block | None = None
    following: Block | None = None
    #: Where an exception in it may go.
    handlers: list[Block] = field(default_factory=list)
    predecessors: list[Block] = field(default_factory=list)
    #: Its place in the code.
    position: int = 0
    #: Its place in an order in which only the jumps that repeat a loop go back.
    order: int = -1
    #: The height of the stack at its start.
    depth: int = 0
    dominator: Block | None = None
    #: The innermost loop that it is in.
    loop: Loop | None = None

    @property
    def successors(self) -> list[Block]:
        return [block for block in (self.following, self.target) if block is not None]

    @property
    def is_header(self) -> bool:
        return self.loop is not None and self.loop.header is self

    def dominates(self, other: Block | None) -> bool:
        while other is not None and other.order > self.order:
            other = other.dominator
        return other is self


@dataclass(eq=False)
class Loop:
    header: Block
    blocks: set[Block]
    outer: Loop | None

    @property
    def is_for(self) -> bool:
        return self.header.instructions[0].name == "FOR_ITER"

    @functools.cached_property
    def exits(self) -> list[Block]:
        """The blocks outside it that it may go to."""
        found = {after for block in self.blocks for after in block.successors} - self.blocks
        return sorted(found, key=lambda block: block.order)

    @functools.cached_property
    def instructions(self) -> list[Instr]:
        blocks = sorted(self.blocks, key=lambda block: block.order)
        return [instruction for block in blocks for instruction in block.instructions]


def variables_of(instruction: Instr) -> Iterator[tuple[str, bool]]:
    """The local variables that it uses, in order, each with whether it is assigned."""
    arg: Any = instruction.arg
    uses = [
        part == "STORE"
        for part in instruction.name.split("_")
        if part in ("LOAD", "STORE", "DELETE")
    ]
    if "_FAST" in instruction.name:
        names = arg if type(arg) is tuple else (arg,)
        yield from ((name, use) for name, use in zip(names, uses) if type(name) is str)


class Flow:
    """`items` are those of a `Bytecode`. Code that only exceptions lead to is in no loop."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.all_blocks = _split(items)
        #: Those that can be reached without an exception, in their order.
        self.blocks = _ordered(self.all_blocks[0])
        self.loops: list[Loop] = []
        for block in self.blocks:
            for after in block.successors:
                after.predecessors.append(block)
        for block in self.blocks[1:]:
            earlier = [before for before in block.predecessors if before.order < block.order]
            block.dominator = functools.reduce(_common_dominator, earlier)
            first = earlier[0]
            *body, last = first.instructions
            effects = [x.stack_effect(jump=False) for x in body]
            block.depth = first.depth + sum(effects) + last.stack_effect(jump=first.target is block)
        for block in self.blocks:
            self._find_loop(block)

    def _find_loop(self, header: Block) -> None:
        pending = [block for block in header.predecessors if header.dominates(block)]
        if not pending:
            return
        loop = Loop(header, {header}, header.loop)
        while pending:
            if (block := pending.pop()) not in loop.blocks:
                loop.blocks.add(block)
                pending += block.predecessors
        for block in loop.blocks:
            block.loop = loop
        self.loops.append(loop)

    @functools.cached_property
    def live(self) -> dict[Block, frozenset[str]]:
        """For each block, the variables whose values at its start may yet be read."""
        instructions = [x for block in self.all_blocks for x in block.instructions]
        if any(_names_introspection(x.arg) for x in instructions if x.name != "LOAD_CONST"):
            names = frozenset(name for x in instructions for name, _ in variables_of(x))
            return dict.fromkeys(self.all_blocks, names)
        live, has_grown = dict.fromkeys(self.all_blocks, frozenset[str]()), True
        while has_grown:
            has_grown = False
            for block in reversed(self.all_blocks):
                found = set[str]().union(*(live[after] for after in block.successors))
                for instruction in reversed(block.instructions):
                    for name, is_assigned in reversed(list(variables_of(instruction))):
                        (found.discard if is_assigned else found.add)(name)
                found = found.union(*(live[handler] for handler in block.handlers))
                if found != live[block]:
                    live[block], has_grown = frozenset(found), True
        return live


def _names_introspection(arg: Any) -> bool:
    name = arg[-1] if type(arg) is tuple else arg
    return type(name) is str and name in _INTROSPECTION


def _split(items: Sequence[Any]) -> list[Block]:
    blocks, labelled, handled = [Block()], dict[Any, Block](), list[tuple[Block, Any]]()
    handler = None
    for item in items:
        if isinstance(item, library.Label):
            if blocks[-1].instructions:
                blocks.append(Block())
            labelled[item] = blocks[-1]
        elif isinstance(item, library.instr.TryBegin):
            handler = item.target
        elif isinstance(item, library.instr.TryEnd):
            handler = None
        elif isinstance(item, library.Instr):
            blocks[-1].instructions.append(item)
            handled += [(blocks[-1], handler)] * (handler is not None)
            if item.has_jump() or item.is_final():
                blocks.append(Block())
    blocks = [block for block in blocks if block.instructions]
    for position, (block, following) in enumerate(zip(blocks, [*blocks[1:], None])):
        block.position, last = position, block.instructions[-1]
        block.target = labelled[last.arg] if last.has_jump() else None
        block.following = None if last.is_final() else following
    for block, label in dict.fromkeys(handled):
        block.handlers.append(labelled[label])
    return blocks


def _ordered(entry: Block) -> list[Block]:
    """In reverse postorder, and otherwise as they are written."""
    finished, seen = list[Block](), {entry}
    pending = [(entry, entry.successors)]
    while pending:
        block, remaining = pending[-1]
        if not remaining:
            finished.append(pending.pop()[0])
        elif (after := remaining.pop()) not in seen:
            seen.add(after)
            pending.append((after, after.successors))
    finished.reverse()
    for order, block in enumerate(finished):
        block.order = order
    return finished


def _common_dominator(a: Any, b: Any) -> Any:
    while a is not b:
        a, b = (a.dominator, b) if a.order > b.order else (a, b.dominator)
    return a
