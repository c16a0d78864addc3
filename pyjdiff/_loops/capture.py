"""Compiling the rest of one loop, from the state of its frame."""

import collections
import functools
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import numpy as np

from pyjdiff._base.source import Source, user_source
from pyjdiff._capture.flow import ITERATOR
from pyjdiff._capture.loop_heads import Head
from pyjdiff._capture.places import MISSING
from pyjdiff._capture.whole_lists import drain_of
from pyjdiff._ir.nests.code import Code
from pyjdiff._ir.nests.dependence import dependence_of
from pyjdiff._loops import agents, draws, iterators, lists, running
from pyjdiff._loops.aliases import check_apart
from pyjdiff._loops.changes import Changes
from pyjdiff._loops.context import Context
from pyjdiff._loops.control import Exit, Interpreter
from pyjdiff._loops.copies import refuse_writes
from pyjdiff._loops.decoding import decoded
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.exporting import Exporter, Maker
from pyjdiff._loops.instructions import Frame, for_each_option
from pyjdiff._loops.linking import Linker, written_operands
from pyjdiff._loops.merging import DEAD
from pyjdiff._loops.running import Drawn
from pyjdiff._loops.values import (
    BOOL,
    INT,
    UNBOUND,
    Exhausted,
    Number,
    Ref,
    Restart,
    State,
    Unsupported,
    Value,
    is_array,
    is_number,
)
from pyjdiff._loops.world import Knowledge, World
from pyjdiff._trace.tape import Node, Tape
from pyjdiff._trace.tracer import Tracer, lift, node_of

#: The references to a variable's value: the frame's, ours, and before 3.13 that of `f_locals`.
_HOLDERS_OF_VARIABLE = 2 if sys.version_info >= (3, 13) else 3
_MOST_RESTARTS = 64
_MUST_RUN = "must run to show what it leaves, and is traced without real values"


@dataclass
class Start:
    """A frame at the head of a loop."""

    head: Head
    frame: FrameType
    #: The top of its stack, and its cells.
    entries: list[Any]
    cells: tuple[Any, ...]

    def __post_init__(self) -> None:
        found = self.frame.f_locals
        top = id(self.entries[-ITERATOR]) if self.entries else None
        self.naming_iterator = [name for name, x in found.items() if id(x) == top]
        self.variables = {name: found[name] for name in self.head.variables if name in found}


class Failure(Exception):
    """Why a loop is not captured, to complete "it ...", and the line at fault."""

    def __init__(self, reason: str, source: Source) -> None:
        self.reason, self.source = reason, source


class Hopeless(Failure):
    """Another try would take as long, and end the same way."""


def _collect(c: Context, terms: Ref, value: Value) -> None:
    """Python adds these after any that it makes itself, which only numbers allow."""
    if not (is_number(value) or is_array(value)):
        raise Unsupported("is in a generator of other things than numbers and arrays")
    lists.append(c, terms, value)


class Capture:
    """With a `limit`, it takes only that many steps. `guess` stands for unknown sizes."""

    def __init__(
        self, tape: Tape, start: Start, knowledge: Knowledge, limit: int | None, guess: int
    ) -> None:
        self.tape, self.start, self.limit = tape, start, limit
        for _ in range(_MOST_RESTARTS):
            self.e = e = Emitter()
            self.c = Interpreter(e, World(e, tape, knowledge))
            try:
                self._compile()
                self.code = self._linked(guess)
            except Restart:
                self.__exit__()
                continue
            except Exhausted:
                self.__exit__()
                raise Hopeless("has too many branches and values to compile", e.source) from None
            except (Unsupported, RecursionError) as failure:
                self.__exit__()
                raise Failure(
                    str(failure) if isinstance(failure, Unsupported) else "is too long", e.source
                ) from None
            return
        raise Failure("has too many lists", self.e.source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.c.world.release()
        self.c.failure.__traceback__ = None  # its frames hold them too

    def _compile(self) -> None:
        c, e, start, head = self.c, self.e, self.start, self.start.head
        code, world = decoded(head.code), c.world
        self.loop = loop = code.flow.loops[head.number]
        e.source, live = code.sources[loop.header] or e.source, code.flow.live[loop.header]
        cells = {
            name: world.value_of(cell, name) for (_, name), cell in zip(head.cells, start.cells)
        }
        frame = Frame(
            code, start.frame.f_globals, cells, (), hidden=loop.header.depth - head.entries
        )
        frame.caller = user_source()
        e.source = frame.located(code.sources[loop.header]) or e.source
        self._drain, self._yielded = drain_of(start.frame), None
        if self._drain is not None and self.limit is None:
            self._yielded = yielded = lists.new_list(c, ())
            frame.on_yield = functools.partial(
                for_each_option, c, functools.partial(_collect, c, yielded)
            )
        variables = {
            name: world.value_of(x, name) for name, x in start.variables.items() if name in live
        }
        stack = [
            world.value_of(x, i) if type(x) is list else _Entry(i)
            for i, x in enumerate(start.entries)
        ]
        c.state = State(variables, stack, c.state.heap)
        if loop.is_for:
            # A variable that is never read again may hold the iterator, as in a comprehension.
            unread = (_HOLDERS_OF_VARIABLE - 1) * sum(
                name not in live
                and name not in head.variables
                and name in head.code.co_varnames
                and name not in head.code.co_cellvars
                for name in start.naming_iterator
            )
            cursor = iterators.real_cursor(c, start.entries, -ITERATOR, holders=1 + unread)
            c.state.stack[-ITERATOR] = cursor
        self._first = dict(variables)
        self._finish(code.flow.live, c.loop(frame, loop, "steps", self.limit))

    def _finish(self, live: Any, exits: list[Exit]) -> None:
        c, e, start, targets = self.c, self.e, self.start, [*self.loop.exits, self.loop.header]
        if self.limit is not None:  # an earlier exit would have to be told from the pause
            for x in exits:
                if x.target is not self.loop.header:
                    with e.inside(x.block):
                        e.stop(Unsupported("ends sooner than it did when it was traced"))
            exits = [x for x in exits if x.target is self.loop.header]
        if not exits:
            raise Unsupported("can end only by an error, or by what cannot be compiled")
        names = [
            name for name in start.head.variables if any(name in live[x.target] for x in exits)
        ]
        kept = start.head.entries - ITERATOR * self.loop.is_for
        for x in exits:
            x.state.variables = {
                name: x.state.variables.get(name, UNBOUND) if name in live[x.target] else DEAD
                for name in names
            }
            x.state.stack[kept:] = [targets.index(x.target)]  # type: ignore[arg-type]
        # Twice, since a way on which a variable is dead must see its final form.
        c.merge(exits, frozenset(names), rounds=2)
        agents.settle(c)
        e.output(BOOL, ())
        # The list of a comprehension must stay a real one until its outermost loop ends.
        is_outermost = len(start.entries) == 1 + ITERATOR
        holders = collections.Counter(map(id, start.entries if is_outermost else ()))
        holders.update(
            id(x) for name, x in start.variables.items() for _ in range(_HOLDERS_OF_VARIABLE)
        )
        self._exporter = exporter = Exporter(c)
        self._written = written_operands(e)
        check_apart(c.world, self._written)
        self._changes = Changes(exporter, self._written, holders if self.limit is None else None)
        *stack, exit_ = c.state.stack
        self._exit: Maker = exporter.export(
            exit_.of_types(frozenset((np.int64,))) if type(exit_) is Number else exit_
        )
        self._variables = {
            name: exporter.export(x)
            for name, x in c.state.variables.items()
            if x is not self._first.get(name, c) or self._changes.is_replaced(x)
        }
        self._stack = {i: exporter.export(x) for i, x in enumerate(stack) if type(x) is not _Entry}
        self._rest = None if self._yielded is None else exporter.export(self._yielded)
        self._taken = [
            exporter.output(e.typed(c.fetch(pool.taken, None), INT)) for pool in c.pools.values()
        ]
        self._copied = exporter.copied_arrays()

    @property
    def lists_older_array(self) -> bool:
        """Whether its first step may put a copy into a list, of an array that has other names."""
        return any(not self.c.world.arrays.keys().isdisjoint(m.ancestors()) for m in self.e.listed)

    @property
    def _lacks_values(self) -> bool:
        made_up = any(
            type(x) is Node and x.regions & self.tape.made_up_regions for x in self.e.operands
        )
        return made_up or self.tape.mode.shapes_only is not None

    @property
    def is_skipped(self) -> bool:
        """Whether its values are made up too. In a branch not taken, a `while` might never end."""
        return self._lacks_values or (self.tape.mode.speculative and self.c.has_while)

    def _linked(self, guess: int) -> Code:
        e, self._drawn = self.e, list[Drawn]()
        literals = {x.result: x.param for x in e.prologue.instructions if x.op == "literal"}
        for pool, output in zip(self.c.pools.values(), self._taken):
            schedule, kinds = draws.schedule_of(pool, e.main.instructions, literals)
            e.operands[pool.kinds.operand], pool.kinds.room.rows = kinds, len(kinds)
            self._drawn.append(Drawn(pool.generator, schedule, pool.numbers.operand, output))
        code = Linker(e, guess, self._written).code()
        if self.is_skipped and (self._exporter.needs_integers or self._drawn):
            raise Unsupported(_MUST_RUN)
        # What comes of plain values alone stays plain, and Python may decide from it.
        traced = sum(1 << i for i, x in enumerate(e.operands) if type(x) is Node)
        marks, first = dependence_of(code).at_all, len(code.inputs)
        needed = set(range(1, len(code.outputs))) - self._exporter.optional
        if self._lacks_values and not all(marks[~(first + i)] & traced for i in needed):
            raise Unsupported(_MUST_RUN)
        return code

    def run(self) -> tuple[Any, ...] | None:
        """The outcome for the frame, whose entries are changed to match. It may raise `Stopped`."""
        start, tape, e = self.start, self.tape, self.e
        outputs = running.run(tape, self.code, list(e.operands), self._drawn, self.is_skipped)
        self._changes.apply(outputs)
        for memory, array in self.c.world.arrays.items() if self._written else ():
            # It may be another name for an argument that was copied, and has now been written.
            if memory not in self._written and type(lifted := lift(array)) is Tracer:
                tape.read(node_of(lifted))
        values = start.variables | {name: make(outputs) for name, make in self._variables.items()}
        for position, make in self._stack.items():
            start.entries[position] = make(outputs)
        if self._drain is not None and self._rest is not None:
            self._drain.append(self._rest(outputs))
        if self.limit is not None and self.loop.is_for:
            start.entries[-ITERATOR] = iterators.advanced(start.entries[-ITERATOR], self.limit)
        refuse_writes(tape, self._copied(outputs))
        exit_ = self._exit(outputs) if self.limit is None else None
        return (*[values.get(name, MISSING) for name in start.head.variables], exit_)


@dataclass(eq=False)
class _Entry:
    """An entry of the stack that the loop leaves alone."""

    position: int
