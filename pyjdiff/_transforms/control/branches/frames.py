"""Running the rest of a call that has branched on a mapped value.

A side runs up to the first blocks that other paths may reach too. A join may so leave members at
several blocks, each with a flag. The earliest block then runs as one side of a branch on its flag,
until all members are at one block again. So `a and b`, `break` and `return` need no more paths.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.source import Source
from pyjdiff._capture.branch_sites import Departure, slot
from pyjdiff._capture.flow import Block
from pyjdiff._capture.resuming import Values, resumable
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._capture.walking import parts_of, walk
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.tape import CURRENT, Node
from pyjdiff._transforms.control.branches.joining import REACHED
from pyjdiff._transforms.control.branches.sides import Outcomes

if TYPE_CHECKING:
    from pyjdiff._capture.state.sides import SideScope

#: How many steps of a `while` and of a `for` may each let some members leave the loop.
_MOST_STEPS = {False: 100, True: 2000}
_RESULT = slot(0)

Bounds = Callable[[Block], bool]


class Splitter(Protocol):
    """What a frame needs of `Branches`."""

    site: Any

    def truth(self, value: Any) -> Node: ...
    def forbid(self, condition: Node, outcome: bool, source: Source) -> None: ...
    def give_up(self, cause: str, source: Source | None = None) -> NoReturn: ...
    def refuse_endless(self, source: Source) -> NoReturn: ...
    def spoil(self, iterator: Any) -> None: ...
    def split(self, condition: Node, sides: Any, source: Source, unused: Any) -> Outcomes: ...


def _branches() -> Splitter:
    assert CURRENT.tape is not None
    return CURRENT.tape.mode.branches


class _Exit:
    """Stands for the `__exit__` of a `with` that is older than the side, and must end only once."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __call__(self, *_: Any) -> None:
        _branches().give_up("a side leaves a `with` block")


def _is_exit(value: Any) -> bool:
    kinds = (MethodType, FunctionType, BuiltinFunctionType, MethodDescriptorType)
    return type(value) in kinds and value.__name__ == "__exit__"


def _is_for(block: Block) -> bool:
    """Whether it is the header of a `for` loop, whose first instructions may be a hook's."""
    own = (x for x in block.loop.blocks if x.loop is block.loop) if block.loop else ()
    return block.is_header and any(x.instructions[0].name == "FOR_ITER" for x in own)


def _parts_of_iterator(iterator: Any) -> list[Any]:
    """What its next items may come from."""
    found = []
    for value in walk(pending := [iterator]):
        found.append(value)
        if hasattr(kind := type(value), "__next__") and is_users_class(kind):
            _branches().give_up("some members leave a loop over an iterator that has no hooks")
        if hasattr(kind, "__next__") or kind in (tuple, set, frozenset, deque, Rows):
            pending += parts_of(value)
    return found


class Frame:
    def __init__(self, departure: Departure) -> None:
        code = departure.code
        self._code, self._run = resumable(code), resumable(code).function(departure)
        self._cells = dict(zip((*code.co_cellvars, *code.co_freevars), departure.cells))
        self._own_cells = code.co_cellvars
        self._departure = departure

    def finish(self) -> Any:
        """What the call returns. For a generator, an iterator of what it has yet to yield."""
        if self._departure.code.co_flags & inspect.CO_GENERATOR:
            return self._items(self._branch(self._departure, lambda _: True))
        outcomes = self._advance(self._branch(self._departure, lambda _: True), lambda _: True)
        return outcomes[None][_RESULT]

    def _items(self, outcomes: Outcomes) -> Iterator[Any]:
        while list(outcomes := self._advance(outcomes, lambda _: True)) != [None]:
            block = next(x for x in outcomes if x in self._code.yields)
            if len(outcomes) > 1:
                _branches().give_up("only one side yields", self._code.source_of(block))
            yield self._top(block, outcomes[block])
            outcomes = self._resume(block, outcomes.pop(block), lambda _: True)

    def _top(self, block: Block, values: Values) -> Any:
        return values[slot(self._code.heights[block] - 1)]

    def _resume(self, block: Block, values: Values, is_inside: Bounds) -> Outcomes:
        run = self._code.start(block, values, lambda x: x not in self._code.yields and is_inside(x))
        result = self._run(run)
        if type(result) is not Departure:
            return {None: {_RESULT: result}}
        if run.stop is not None:
            return {run.stop: self._code.values_at(run.stop, result.values)}
        return self._branch(result, is_inside)

    def _branch(self, departure: Departure, is_inside: Bounds) -> Outcomes:
        code, branches = self._code, _branches()
        block, name, *entries, source = code.branches[branches.site]
        condition = branches.truth(departure.values[name])
        starts = [{entry: code.values_at(entry, departure.values)} for entry in entries]
        departure.values.clear()
        for outcome, entry in zip((True, False), entries):
            if entry in code.raising:
                with _Blocks(starts):
                    branches.forbid(condition, outcome, code.source_of(entry))
                return starts[outcome]
        # A side that is empty starts where the other may come to.
        runs = [
            all(x is block or entry.dominates(x) for x in entry.predecessors) for entry in entries
        ]
        bounds = [
            functools.partial(_within, is_inside, entry if is_own else None, ())
            for entry, is_own in zip(entries, runs)
        ]
        return self._split(condition, starts, bounds, source)

    def _split(
        self, condition: Node, starts: list[Outcomes], bounds: list[Any], source: Source
    ) -> Outcomes:
        def run(outcomes: Outcomes, is_inside: Bounds, scope: SideScope) -> Outcomes:
            for block, values in outcomes.items():
                if block is None or not is_inside(block):
                    continue
                for name, value in values.items():
                    # A comprehension or a call fills such a container without a hook.
                    if name.startswith(".stack") and type(value) in (list, set, dict):
                        scope.alter(value)
                if _is_for(block):
                    for part in _parts_of_iterator(self._code.iterator_at(block, values)):
                        scope.adopt_all(part)
                        iterators.extend([part] * hasattr(type(part), "__next__"))
                return self._advance({block: dict(values)}, is_inside, block)
            return outcomes

        iterators: list[Any] = []
        with _Blocks(starts) as blocks:
            roots: list[Any] = [
                self._run,
                self._cells,
                *([x for v in y.values() for x in v.values()] for y in starts),
            ]
            for value in (x for values in roots[2:] for x in values if type(x) is LazyList):
                value.filled()  # here, so that its items outlast the sides
            sides = [(functools.partial(run, *pair), roots) for pair in zip(starts, bounds)]
            outcomes = blocks.restored(_branches().split(condition, sides, source, self._unused))
        for iterator in iterators:  # how far it has got depends on the member
            _branches().spoil(iterator)
        return outcomes

    def _unused(self, outcomes: Outcomes) -> set[int]:
        """The ids of the function's own cells that it does not use from these blocks on."""
        if not self._own_cells:
            return set()
        used = self._code.cells_used_from([block for block in outcomes if block is not None])
        return {id(self._cells[name]) for name in self._own_cells if name not in used}

    def _may_start(self, block: Block, outcomes: Outcomes) -> bool:
        """A loop's next step waits for the members that are still in this one."""
        others = [x for x in outcomes if x is not None and x is not block]
        if block.loop is None or not block.is_header:
            return block not in self._code.yields
        if _is_for(block):
            iterator = self._code.iterator_at(block, outcomes[block])
            if any(x is iterator for other in others for x in outcomes[other].values()):
                return False
        return block.loop.blocks.isdisjoint(others)

    def _advance(
        self, outcomes: Outcomes, is_inside: Bounds, entry: Block | None = None
    ) -> Outcomes:
        """Run until all members have left the blocks that are inside, which begin at `entry`."""
        steps: dict[Block, int] = {}
        while True:
            ready = [x for x in outcomes if x and is_inside(x) and self._may_start(x, outcomes)]
            if len(outcomes) == 1 and ready:
                values, steps = outcomes.pop(ready[0]), {}
                values.pop(REACHED, None)
                outcomes = self._resume(ready[0], values, is_inside)
                continue
            # The next step of a loop that this side is a step of is left to the caller, so that
            # the steps follow one another and do not nest.
            block = min((x for x in ready if x is not entry), key=lambda x: x.order, default=None)
            if block is None:
                return outcomes
            if block.is_header:
                steps = {x: n for x, n in steps.items() if x.loop and block in x.loop.blocks}
                steps[block] = steps.get(block, 0) + 1
                if steps[block] > _MOST_STEPS[_is_for(block)]:
                    _branches().refuse_endless(self._code.source_of(block))
            outcomes = self._run_first(block, outcomes, is_inside)

    def _run_first(self, block: Block, outcomes: Outcomes, is_inside: Bounds) -> Outcomes:
        values = outcomes.pop(block)
        condition = _branches().truth(values.pop(REACHED))
        waiting = tuple(x for x in outcomes if x is not None and x.order > block.order)
        bounds = [functools.partial(_within, is_inside, block, waiting), lambda _: False]
        return self._split(
            condition, [{block: values}, outcomes], bounds, self._code.source_of(block)
        )


def _within(outer: Bounds, entry: Block | None, waiting: tuple[Block, ...], block: Block) -> bool:
    """Whether only the paths from `entry` lead to `block`, and no `waiting` members may."""
    if entry is None or not (entry.dominates(block) and outer(block)):
        return False
    is_in_loop = entry.is_header and entry.loop is not None and block in entry.loop.blocks
    return is_in_loop or all(block.order < x.order for x in waiting)


class _Blocks:
    """The `with` blocks that a branch is in. No side may end them, so an error in here does."""

    def __init__(self, starts: list[Outcomes]) -> None:
        self._starts = starts
        #: For each `__exit__`, its stand-in and the arguments that come first.
        self._exits: dict[Any, tuple[_Exit, list[Any]]] = {}
        for values in (values for outcomes in starts for values in outcomes.values()):
            stack = [name for name in values if name.startswith(".stack")]
            for name, above in zip(stack, [*stack[1:], ""]):
                if _is_exit(method := values[name]):
                    # From 3.14 on the stack has a function, and above it the instance.
                    is_unbound = sys.version_info >= (3, 14) and not hasattr(method, "__self__")
                    first = [values[above]] if is_unbound else []
                    key = id(method), *map(id, first)
                    values[name] = self._exits.setdefault(key, (_Exit(method), first))[0]

    def __enter__(self) -> _Blocks:
        return self

    def restored(self, outcomes: Outcomes) -> Outcomes:
        own = {id(exit_) for exit_, _ in self._exits.values()}
        for values in outcomes.values() if own else ():
            values.update({name: x.method for name, x in values.items() if id(x) in own})
        return outcomes

    def __exit__(self, *error: Any) -> None:
        for outcomes in self._starts:
            self.restored(outcomes)
        for exit_, first in reversed(self._exits.values()) if error[0] else ():
            exit_.method(*first, *error)
