"""The scope of one side of a branch on a mapped value, whose changes are noted and taken back.

To it, all that was there before the branch is outside.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.memory import owner_of
from pyjdiff._capture.places import DICTS, Place, fetch, restorer
from pyjdiff._capture.reach import memory_of
from pyjdiff._capture.state.journal import InnerScope
from pyjdiff._capture.state.scopes import StateScope, Store
from pyjdiff._trace.promotion import can_promote, promote
from pyjdiff._trace.scopes import Scope
from pyjdiff._trace.tape import Node, Tape
from pyjdiff._trace.tracer import Tracer


def outlasts(tape: Tape, node: Node, start: int) -> bool:
    """Whether `node` can still be read once the statements from `start` on are withdrawn."""
    return node.id < start or tape.statements[node.id].op in ("input", "literal")


class Rewinding(Scope):
    """A scope that can take back its writes into tracers, and into the arrays that it promotes."""

    #: By id, each such tracer with its node before the first write.
    overwritten: dict[int, tuple[Tracer, Node]]

    def before_write(self, target: Any) -> None:
        is_first = type(target) is Tracer and id(target) not in self.overwritten
        if is_first and outlasts(self.tape, target._node, self.start):
            self.overwritten[id(target)] = target, self.tape.detached(target._node)

    def rewind(self) -> dict[int, tuple[Tracer, Node]]:
        """Returns the tracers that had changed, with their last nodes."""
        last = {k: (x, x._node) for k, (x, old) in self.overwritten.items() if x._node.id != old.id}
        for tracer, node in self.overwritten.values():
            tracer._node = node
        self.overwritten = {}
        return last


class SideScope(Rewinding, InnerScope):
    """`cannot_follow` is told why the side's changes cannot be taken back, if they cannot."""

    def __init__(
        self, tape: Tape, roots: Any, cannot_follow: Callable[[str], Any], **mode: Any
    ) -> None:
        self.overwritten, self._cannot_follow = {}, cannot_follow
        #: By id, the owners of the older arrays that the side has reached.
        self._memory: dict[int, Any] = {}
        self._trail: list[Callable[[], Any]] = []
        #: By id, the older containers that it may have changed as a whole, with their first items.
        self._containers: dict[int, tuple[Any, Any]] = {}
        super().__init__(tape, roots, **mode)
        self._stale = dict(self.journal.stale)

    def meet(self, value: Any) -> None:
        if (memory := memory_of(value)) is not None:
            self._memory[id(owner_of(memory))] = owner_of(memory)
            if memory.dtype == object:  # its items have no hooks
                self.adopt_all(memory.ravel().tolist())
        elif type(value) is LazyList:  # nor have its changes
            self.adopt_all(value.filled())
            self._note_contents(value.filled())

    meet_exposed = meet

    def holds(self, owner: Any) -> bool:
        """Whether the memory of a plain array is older than the side."""
        others = self._memory.values() if owner.base is not None else ()
        return id(owner) in self._memory or any(np.may_share_memory(owner, x) for x in others)

    def give_up(self, reason: str) -> None:
        self._cannot_follow(f"a side {reason}")

    def conflict(self) -> None:
        """A side may read what it changes, since it runs once."""

    def before_write(self, target: Any) -> None:
        if type(target) is Tracer:
            super().before_write(target)
        elif self.holds(owner_of(target)):
            if can_promote(target) and target.flags.writeable:
                promote(self.tape, target)  # so the write goes to a tracer
            elif target.flags.writeable:
                self._cannot_follow(f"a side writes into a plain array of {target.dtype}")

    def store(self, holder: Any, key: Any, keeps_old: bool) -> None:
        place = id(holder), key
        if place not in self.stores and self.is_outside(holder):
            self.adopt_all(old := fetch(holder, key))
            if id(holder) not in self._containers:
                self._trail.append(lambda: self.journal.put(holder, key, old))
            self._forget_later(place)
        super().store(holder, key, keeps_old)

    def _forget_later(self, place: Place) -> None:
        """To the other side, the place is not yet assigned, so reading it depends on its value."""
        for scope in self.journal.scopes:
            store = scope.stores.get(place)
            if not isinstance(scope, SideScope) and (store is None or store.keeps_old):
                was_read = place in scope.read_places
                self._trail.append(functools.partial(_forget, scope, place, store, was_read))

    def alter(self, container: Any) -> None:
        if id(container) in self._containers or not self.is_outside(container):
            return
        if not hasattr(container, "copy"):  # a stream, which is a log unless it is read
            body = next(x for x in self.journal.scopes if not isinstance(x, SideScope))
            if not body.is_outside(container):
                self._cannot_follow("a side writes to a stream")
            return
        self._note_contents(container)
        self.adopt_all(list(container.values() if type(container) in DICTS else container))

    def _note_contents(self, container: Any) -> None:
        if id(container) not in self._containers:
            self._containers[id(container)] = container, container.copy()
            self._trail.append(restorer(container))

    def take_back(self) -> None:
        """Note what the side leaves in older tracers, places and containers, and undo that."""
        self.tracers = self.rewind()
        self.places = {at: (x, fetch(x.holder, x.key)) for at, x in self.stores.items()}
        self.contents = {
            key: (container, container.copy())
            for key, (container, first) in self._containers.items()
            if not _has_same_items(container, first)
        }
        while self._trail:
            self._trail.pop()()
        self.stale, self.journal.stale = self.journal.stale, self._stale


def _forget(scope: StateScope, place: Place, store: Store | None, was_read: bool) -> None:
    if store is None:
        scope.stores.pop(place, None)
    else:
        store.keeps_old = True
    if not was_read:
        scope.read_places.discard(place)


def _has_same_items(a: Any, b: Any) -> bool:
    pairs = [(a, b), (a.values(), b.values())] if type(a) in DICTS else [(a, b)]
    return len(a) == len(b) and all(x is y for pair in pairs for x, y in zip(*pair))
