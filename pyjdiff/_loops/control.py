"""Walking bytecode, and turning its jumps into nested branches and loops.

A way through the code ends in an `Exit` at a block where it meets others. Whoever holds
all the ways to that block merges them and goes on, under a flag if some ways have gone elsewhere.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pyjdiff._base.source import NOWHERE
from pyjdiff._capture import flow
from pyjdiff._loops import calls
from pyjdiff._loops.context import Context
from pyjdiff._loops.decoding import Step, assigned_in, decoded
from pyjdiff._loops.emitter import ENDLESS, Emitter
from pyjdiff._loops.instructions import Frame, perform
from pyjdiff._loops.merging import Junction
from pyjdiff._loops.values import (
    BOOL,
    Block,
    Cursor,
    Function,
    Number,
    Raises,
    Scalar,
    State,
    Unsupported,
    Value,
    Variable,
)
from pyjdiff._loops.world import World

_MOST_PASSES, _MOST_CALLS = 16, 24
_NO_VARIABLES = frozenset[str]()


@dataclass(eq=False)
class Exit:
    #: None for a return, whose value is on the stack.
    target: flow.Block | None
    state: State
    #: What runs last on this way, and only on this way.
    block: Block


Way = Callable[[], list[Exit]]


class Interpreter(Context):
    def __init__(self, e: Emitter, world: World) -> None:
        super().__init__(e, world)
        #: Why the latest way has come to no exit, and where.
        self.failure, self.failure_source = Unsupported("ends in its first step"), NOWHERE

    def call(
        self, f: Value, args: Sequence[Value], kwargs: dict[str, Value] | None = None
    ) -> Value:
        return calls.call(self, f, list(args), kwargs or {})

    def run(
        self,
        function: Function,
        variables: dict[str, Value],
        on_yield: Callable[[Value], None] | None = None,
    ) -> Value:
        if len(self.site) > _MOST_CALLS:
            raise Unsupported("calls functions too deeply, or one that calls itself")
        self.settle()
        code, caller, source, site = decoded(function.code), self.state, self.e.source, self.site
        frame = Frame(
            code,
            function.globals,
            dict(zip(function.code.co_freevars, function.cells)),
            site,
            on_yield,
            code.base,
            caller=source,
        )
        self.state = State({name: self.kept(x) for name, x in variables.items()}, [], caller.heap)
        result = self._result(caller, lambda: self._node(frame, code.flow.blocks[0]))
        self.e.source, self.site = source, site
        return result

    def _result(self, caller: State, way: Way) -> Value:
        """Of the frame that has just begun. Its `caller` then goes on."""
        self.callers.append(caller)
        try:
            self.merge(way(), _NO_VARIABLES)
        finally:
            self.callers.pop()
        result, caller.heap = self.state.stack[-1], self.state.heap
        self.state = caller
        return result

    def cases(self, tag: Scalar, cases: dict[int, Callable[[], Value]]) -> Value:
        if type(tag) is not Number:
            return cases[tag]()
        self.settle()
        caller, remaining = self.state, list(cases.items())

        def finish(case: Callable[[], Value]) -> list[Exit]:
            result = self.kept(case())
            self.state.stack.append(result)
            return [self._exit(None)]

        def among(first: int, last: int) -> list[Exit]:
            if first == last:
                return finish(remaining[first][1])
            middle = (first + last) // 2
            is_early = self.e.apply("less_equal", tag, remaining[middle][0])
            return self._branch(
                is_early, lambda: among(first, middle), lambda: among(middle + 1, last)
            )

        remaining.sort(key=lambda case: case[0])
        self.state = State({}, [], caller.heap)
        return self._result(caller, lambda: among(0, len(remaining) - 1))

    def _exit(self, target: flow.Block | None) -> Exit:
        self.settle()
        return Exit(target, self.state, self.e.block)

    def _attempt(self, block: Block, way: Way) -> list[Exit]:
        """A way that may never be taken. If it cannot be compiled, a run that takes it stops."""
        e, carried, source, site = self.e, len(self.e.carried), self.e.source, self.site
        with e.inside(block):
            try:
                return way()
            except Unsupported as failure:
                block.instructions.clear()
                del e.carried[carried:]
                e.stop(failure)
                self.failure, self.failure_source = failure.with_traceback(None), e.source
                return []
            finally:
                e.source, self.site = source, site

    def _branch(self, condition: Scalar, on_true: Way, on_false: Way) -> list[Exit]:
        if type(condition) is not Number:
            return on_true() if condition else on_false()
        self.settle()
        e, state, exits = self.e, self.state, list[Exit]()
        blocks = Block(e.block), Block(e.block)
        for block, way in zip(blocks, (on_true, on_false)):
            self.state = state.copy()
            exits += self._attempt(block, way)
        e.add("if", None, [condition], blocks=blocks)
        return self._some(exits)

    def _some(self, exits: list[Exit]) -> list[Exit]:
        if not exits:
            self.e.source = self.failure_source
            raise self.failure
        return exits

    def merge(self, exits: list[Exit], live: frozenset[str], rounds: int = 1) -> None:
        """Go on in the current block, from wherever these ways have ended."""
        if len(exits) == 1 and exits[0].block is self.e.block:
            self.state = exits[0].state
            return
        junction = Junction(self, live)
        for way in exits * rounds:
            junction.absorb(way.state)
        for way in exits:
            with self.e.inside(way.block):
                junction.assign(way.state)
        self.state = junction.read()

    def _resume(self, frame: Frame, target: flow.Block, exits: list[Exit], way: Way) -> list[Exit]:
        """`exits`, with those of `way` in place of the ones to `target`."""
        e, arriving = self.e, [x for x in exits if x.target is target]
        others = [x for x in exits if x.target is not target]

        def go_on() -> list[Exit]:
            self.merge(arriving, frame.code.flow.live[target])
            return way()

        if not (arriving and others):
            return others or go_on()
        flag = Variable(BOOL)
        for x in exits:
            with e.inside(x.block):
                e.store(flag, x.target is target)
        blocks, condition = (Block(e.block), Block(e.block)), e.load(flag)
        others += self._attempt(blocks[0], go_on)
        e.add("if", None, [condition], blocks=blocks)
        return others

    def _with_later(
        self, frame: Frame, owner: flow.Block | flow.Loop, exits: list[Exit]
    ) -> list[Exit]:
        for block in frame.code.later.get(owner, ()):
            exits = self._resume(frame, block, exits, functools.partial(self._node, frame, block))
        return exits

    def _node(self, frame: Frame, block: flow.Block) -> list[Exit]:
        """`block`, and all that it dominates."""
        if block.is_header and block.loop is not None:
            return self._with_later(frame, block.loop, self.loop(frame, block.loop))
        return self._with_later(frame, block, self._straight(frame, block))

    def _go(self, frame: Frame, start: flow.Block, target: Any) -> list[Exit]:
        if target in frame.code.raising:
            raise Raises()
        # A jump that keeps its operand on one way drops it on the other.
        stack, height = self.state.stack, frame.height(target)
        stack[height:] = [None] * (height - len(stack))
        is_exit = target in frame.code.deferred or target.order <= start.order
        return [self._exit(target)] if is_exit else self._node(frame, target)

    def _straight(self, frame: Frame, block: flow.Block) -> list[Exit]:
        code, e = frame.code, self.e
        if block in code.raising:
            raise Raises()
        for step in code.steps[block]:
            self._begin(frame, step)
            perform(self, frame, step)
        e.source, name = frame.located(code.sources[block]) or e.source, block.instructions[-1].name
        if not block.successors:
            self.state.stack[:-1] = []
            return [self._exit(None)]
        if len(block.successors) == 1:
            return self._go(frame, block, block.successors[0])
        if name == "FOR_ITER":
            return self._first_item(frame, block)
        condition = self.state.stack.pop()
        on_true, on_false = (
            (block.following, block.target) if "FALSE" in name else (block.target, block.following)
        )
        for raising, other, holds in ((on_false, on_true, condition), (on_true, on_false, None)):
            if raising in code.raising:
                e.check(
                    holds
                    if holds is not None
                    else e.apply("invert", condition)
                    if type(condition) is Number
                    else not condition
                )
                return self._go(frame, block, other)
        return self._branch(
            condition,
            lambda: self._go(frame, block, on_true),
            lambda: self._go(frame, block, on_false),
        )

    def _first_item(self, frame: Frame, block: flow.Block) -> list[Exit]:
        """A `for` whose body always breaks or returns, and so is no loop."""
        cursor = self._cursor()

        def enter() -> list[Exit]:
            item = cursor.item(0)
            self.state.stack.append(item)
            return self._go(frame, block, block.following)

        has_item = self.e.apply("less", 0, cursor.length)
        return self._branch(has_item, enter, lambda: self._exhausted(frame, block, cursor))

    def _cursor(self) -> Cursor:
        if type(cursor := self.state.stack[-flow.ITERATOR]) is not Cursor:
            raise Unsupported("takes items from an iterator")
        return cursor

    def _begin(self, frame: Frame, step: Step) -> None:
        self.site = (*frame.site, id(step))
        self.e.source = frame.located(step.source) or self.e.source

    def _round(self, frame: Frame, header: flow.Block, position: Scalar) -> list[Exit]:
        """One step of a loop, from its head."""
        if not (header.loop and header.loop.is_for):
            return self._with_later(frame, header, self._straight(frame, header))
        self.e.source = frame.located(frame.code.sources[header]) or self.e.source
        item = self._cursor().item(position)
        self.state.stack.append(item)
        return self._with_later(frame, header, self._go(frame, header, header.following))

    def _unrolled(self, frame: Frame, loop: flow.Loop, cursor: Cursor) -> list[Exit]:
        header = loop.header
        exits = [self._exit(header)]
        for position in range(cursor.length):
            exits = self._resume(
                frame, header, exits, functools.partial(self._round, frame, header, position)
            )
        return self._resume(frame, header, exits, lambda: self._exhausted(frame, header, cursor))

    def _exhausted(self, frame: Frame, header: flow.Block, cursor: Cursor) -> list[Exit]:
        cursor.check_end()
        return self._go(frame, header, header.target)

    def loop(
        self, frame: Frame, loop: flow.Loop, op: str = "for", limit: int | None = None
    ) -> list[Exit]:
        """The ways out of it. With a `limit`, one leads to its head after that many steps."""
        self.settle()
        e, header, entry = self.e, loop.header, self.state
        cursor: Any = self._cursor() if loop.is_for else None
        if cursor is not None and cursor.is_unrolled and op == "for":
            return self._unrolled(frame, loop, cursor)
        count = limit if limit is not None else ENDLESS if cursor is None else cursor.length
        junction, source = (
            Junction(self, frame.code.flow.live[header], is_loop=True),
            frame.located(frame.code.sources[header]) or e.source,
        )
        junction.absorb(entry)
        is_endless = cursor is None or cursor.length == ENDLESS
        self.has_while |= is_endless
        if all(
            memory.dtype.itemsize != 4 for memory in e.externals
        ):  # or `0.0` may turn out narrow
            junction.expect_change(assigned_in(loop))
        carried, listed = len(e.carried), len(e.listed)
        for _ in range(_MOST_PASSES):
            del e.listed[listed:]
            counter = e.counter(count)
            with e.inside(counter.block):
                self.state = junction.read()
                e.carried += junction.memories
                exits = self._round(frame, header, counter)
                del e.carried[carried:]
            if not any([junction.absorb(x.state) for x in exits if x.target is header]):
                break
        else:
            raise Unsupported("has a variable that takes too many kinds of value")
        # What is made before the loop may go into a list once in each round.
        e.listed += {memory for memory in e.listed[listed:] if memory.loops <= e.block.loops}
        leaving = [x for x in exits if x.target is not header]
        if op == "steps" and leaving == exits:
            self._some([])
        e.source = source
        junction.assign(entry)
        stop = e.variable(False, BOOL) if leaving else None
        e.carried += junction.memories  # a list that goes on to the next round is copied here
        for x in exits:
            with e.inside(x.block):
                junction.assign(x.state) if x.target is header else e.store(stop, True)  # type: ignore[arg-type]
        del e.carried[carried:]
        e.close_loop(op, counter, count, stop)
        if is_endless and limit is None:
            if not leaving:
                raise Unsupported("can end only by an error, or by what cannot be compiled")
            return leaving

        def finished() -> list[Exit]:
            self.state = junction.read()
            return (
                [self._exit(header)]
                if limit is not None
                else self._exhausted(frame, header, cursor)
            )

        if stop is None:
            return finished()
        blocks, condition = (Block(e.block), Block(e.block)), e.load(stop)
        leaving += self._attempt(blocks[1], finished)
        e.add("if", None, [condition], blocks=blocks)
        return leaving
