"""Copies of hooked code that start at any block, and stop where paths meet.

One is made when a function first branches on a mapped value, so other functions do not pay for it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from pyjdiff._base.source import Source
from pyjdiff._capture.branch_sites import (
    IF_FALSE,
    IF_TRUE,
    Departure,
    Site,
    jumps_if,
    leaving,
    placed,
    slot,
)
from pyjdiff._capture.flow import ITERATOR, Block, Flow, library
from pyjdiff._capture.functions import note_hooked
from pyjdiff._capture.loop_heads import subscript
from pyjdiff._capture.places import MISSING

#: The variables that may yet be read at some block, and its stack. MISSING stands for an empty one.
Values = dict[str, Any]

#: What is above the top of the stack.
_END = object()
#: For the instructions of a cell, whichever way the library gives its name.
_OF_CELLS = ("_DEREF", "LOAD_CLOSURE", "LOAD_FAST")


class Branch(NamedTuple):
    block: Block
    #: The name of the condition's place on the stack.
    condition: str
    on_true: Block
    on_false: Block
    source: Source


class Run:
    """Resumed code gets its values from `run[None]`, and asks `run[block]` whether to stop."""

    def __init__(self, start: list[Any], goes_into: Callable[[Block], bool]) -> None:
        self._start, self._goes_into = [start], goes_into
        self.stop: Block | None = None

    def __getitem__(self, block: Block | None) -> Any:
        if block is None:
            return self._start.pop()
        self.stop = None if self._goes_into(block) else block
        return self.stop is not None


class Resumable:
    def __init__(self, code: CodeType) -> None:
        bytecode = library.Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
        self._filename, self._cells = code.co_filename, (*code.co_cellvars, *code.co_freevars)
        self._variables = [
            x for x in code.co_varnames if x not in self._cells and not x.startswith(".stack")
        ]
        items, exits, yields = self._body(list(bytecode))
        self.flow = flow = Flow(items)
        self.heights = {block: block.depth for block in flow.blocks}
        #: The blocks before which a generator yields the top of its stack.
        self.yields = {block for block in flow.blocks if id(block.instructions[0]) in yields}
        self.branches: dict[Site, Branch] = {}
        self._ladder = [library.Label() for _ in range(code.co_stacksize + 1)]
        for block in flow.blocks:
            for instruction in block.instructions:
                if id(instruction) in exits:
                    self._add_branch(exits[id(instruction)], block, instruction)
        bytecode[:] = self._with_entries(items, exits)
        bytecode.argnames, bytecode.argcount = [".self", ".run"], 2
        bytecode.posonlyargcount = bytecode.kwonlyargcount = 0
        bytecode.cellvars, bytecode.freevars = [], list(self._cells)
        bytecode.flags = library.CompilerFlags(inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS)
        size = code.co_stacksize + max(len(self._variables) + len(self._ladder), len(self._cells))
        self._code = bytecode.to_code(stacksize=size + 4, compute_exception_stack_depths=False)
        note_hooked(self._code, code)

    def _body(self, items: list[Any]) -> tuple[list[Any], dict[int, Site], set[int]]:
        """The code without its start and its ending, and as if no site were left by.

        With it come, by the id of an instruction, those that stand for such exits and for yields.
        """
        instructions = [x for x in items if isinstance(x, library.Instr)]
        exits, rungs = {}, set()
        for load, jump in zip(instructions, instructions[3:]):
            if type(load.arg) is Site:
                exits[id(jump)] = load.arg
                rungs.add(jump.arg)
                jump.set("POP_TOP")
        body: list[Any] = []
        yields, has_started = set[int](), False
        for item in items:
            if isinstance(item, library.Label) and item in rungs:
                break
            if not isinstance(item, library.Instr):
                body.append(item)
            elif item.name == "RESUME" or not has_started:
                has_started |= item.name == "RESUME"
            elif item.name == "RETURN_GENERATOR":  # from 3.15 on, after a generator's first steps
                body.append(library.Instr("LOAD_CONST", None, location=item.location))
            elif item.name == "YIELD_VALUE":
                body += (library.Label(), library.Instr("NOP", location=item.location))
                yields.add(id(body[-1]))
            else:
                name: Any = getattr(item.arg, "name", item.arg)
                if any(part in item.name for part in _OF_CELLS) and name in self._cells:
                    item.arg = library.instr.FreeVar(name)
                body.append(item)
        return body, exits, yields

    def _add_branch(self, site: Site, block: Block, exit_: Any) -> None:
        before = block.instructions[: [*map(id, block.instructions)].index(id(exit_))]
        height = self.heights[block] + sum(x.stack_effect(jump=False) for x in before) - 1
        sides: Any = block.target, block.following
        on_true, on_false = sides if jumps_if(block.instructions[-1]) else sides[::-1]
        source = self._filename, exit_.lineno or 0
        self.branches[site] = Branch(block, slot(height - 1), on_true, on_false, source)

    def _with_entries(self, items: list[Any], exits: dict[int, Site]) -> Iterator[Any]:
        blocks, ladder = self.flow.blocks, self._ladder
        jumps = [after for block in self.flow.all_blocks for after in block.successors]
        counts = dict.fromkeys(jumps, 0)
        for block in jumps:
            counts[block] += 1
        # FOR_ITER counts on finding END_FOR at its target.
        stops = self.yields | {
            x for x in blocks if counts.get(x, 0) > 1 and x.instructions[0].name != "END_FOR"
        }
        sides = {x for branch in self.branches.values() for x in (branch.on_true, branch.on_false)}
        entries = {block: library.Label() for block in blocks if block in stops or block in sides}
        firsts = {id(block.instructions[0]): block for block in entries}
        start = next(x.location for x in blocks[0].instructions if x.lineno)
        yield from placed(self._opening(entries), start)
        for item in items:
            if (first := firsts.get(id(item))) is not None:
                if first in stops:
                    ask = [("LOAD_FAST", ".run"), ("LOAD_CONST", first), subscript()]
                    yield from placed([*ask, (IF_TRUE, ladder[self.heights[first]])], item.location)
                yield entries[first]
            if id(item) in exits:
                height = int(self.branches[exits[id(item)]].condition.removeprefix(".stack")) + 1
                yield from placed([(IF_TRUE, ladder[height])], item.location)
            else:
                yield item
        yield from placed([*leaving(ladder, []), ("RETURN_VALUE",)], start)

    def _opening(self, entries: dict[Block, Any]) -> Iterator[Any]:
        def is_(name: str, value: Any) -> list[Any]:
            return [("LOAD_FAST", name), ("LOAD_CONST", value), ("IS_OP", 0)]

        slots = list(map(slot, range(len(self._ladder) - 1)))
        names = [".entry", *self._variables, *slots]
        yield from [("COPY_FREE_VARS", len(self._cells))] * bool(self._cells)
        yield from (("RESUME", 0), ("LOAD_FAST", ".run"), ("LOAD_CONST", None), subscript())
        yield "UNPACK_SEQUENCE", len(names)
        yield from (("STORE_FAST", name) for name in names)
        for name in self._variables:
            is_set = library.Label()
            yield from (*is_(name, MISSING), (IF_FALSE, is_set), ("DELETE_FAST", name), is_set)
        dispatch = library.Label()
        for name in slots:
            is_set, done = library.Label(), library.Label()
            yield from (*is_(name, _END), (IF_TRUE, dispatch))
            yield from (*is_(name, MISSING), (IF_FALSE, is_set), ("PUSH_NULL",))
            yield from (("JUMP_FORWARD", done), is_set, ("LOAD_FAST", name), done)
            yield "DELETE_FAST", name
        yield dispatch
        for block, label in entries.items():
            yield from (*is_(".entry", block), (IF_TRUE, label))

    def values_at(self, block: Block, values: Values) -> Values:
        live = self.flow.live[block]
        names = [*(x for x in self._variables if x in live), *map(slot, range(self.heights[block]))]
        return {name: values.get(name, MISSING) for name in names}

    def iterator_at(self, header: Block, values: Values) -> Any:
        return values[slot(self.heights[header] - ITERATOR)]

    def function(self, departure: Departure) -> Callable[[Run], Any]:
        """The rest of that call. It returns the call's result, or another `Departure`."""
        code = departure.code
        f = FunctionType(self._code, departure.globals, code.co_name, None, departure.cells)
        # `super()` looks at the first argument.
        has_self = code.co_argcount and "__class__" in code.co_freevars
        return functools.partial(f, departure.values.get(code.co_varnames[0]) if has_self else None)

    def start(self, block: Block, values: Values, goes_into: Callable[[Block], bool]) -> Run:
        """It empties `values`, so that the function alone holds them."""
        slots = (values.get(slot(i), _END) for i in range(len(self._ladder) - 1))
        run = Run([block, *map(values.get, self._variables), *slots], goes_into)
        values.clear()
        return run

    @functools.cached_property
    def raising(self) -> set[Block]:
        """The blocks from which the function is sure to raise."""
        found = set[Block]()
        for block in reversed(self.flow.blocks):
            if all(handler.instructions[0].name != "PUSH_EXC_INFO" for handler in block.handlers):
                after = block.successors
                if block.instructions[-1].name == "RAISE_VARARGS" or (
                    after and found.issuperset(after)
                ):
                    found.add(block)
        return found

    def source_of(self, block: Block) -> Source:
        lines = (x.lineno for x in block.instructions if x.lineno and x.name != "NOT_TAKEN")
        return self._filename, next(lines, 0)

    def cells_used_from(self, starts: list[Block]) -> set[str]:
        pending, seen = list(starts), set(starts)
        while pending:
            block = pending.pop()
            pending += (new := {*block.successors, *block.handlers} - seen)
            seen |= new
        args: Any = (x.arg for block in seen for x in block.instructions)
        return {arg.name for arg in args if type(arg) is library.instr.FreeVar}


_made: dict[int, Resumable] = {}


def resumable(code: CodeType) -> Resumable:
    if id(code) not in _made:
        _made[id(code)] = Resumable(code)
        weakref.finalize(code, _made.pop, id(code), None).atexit = False
    return _made[id(code)]
