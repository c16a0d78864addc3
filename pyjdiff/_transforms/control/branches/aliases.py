"""What a joined value may be the same object as.

After `y = a if c else b`, `y` is a new array. That is right until one of the three is written into
while another is alive, or until the function asks whether `y is a`.
"""

import weakref
from typing import Any

import numpy as np

from pyjdiff._base.memory import owner_of
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tracer import Tracer


def memory_of(array: Any) -> Any:
    """The object that an array or a tracer shares with all its views."""
    if type(array) is not Tracer:
        return owner_of(array)
    base = array if array._base is None else array._base
    return base if base._promotion is None else base._promotion.owner


class Aliases:
    def __init__(self) -> None:
        #: By the id of some memory: itself, and by id each other with the number of the branch.
        self._links: dict[int, tuple[Any, dict[int, tuple[Any, int]]]] = {}
        #: By id, the joined tuples, each with the number of the branch.
        self._tuples: dict[int, tuple[Any, int]] = {}

    def _others(self, memory: Any) -> list[tuple[Any, int]]:
        own, others = self._links.get(id(memory), (None, {}))
        found = ((ref(), number) for ref, number in others.values() if own and own() is memory)
        return [pair for pair in found if pair[0] is not None]

    def link(self, joined: Any, source: Any, number: int) -> None:
        """Each is some memory."""
        for other, first in [(source, number), *self._others(source)]:
            for a, b in ((joined, other), (other, joined)) if other is not joined else ():
                if id(a) not in self._links or self._links[id(a)][0]() is not a:
                    self._links[id(a)] = weakref.ref(a), {}
                self._links[id(a)][1][id(b)] = weakref.ref(b), min(first, number)

    def forget(self, memory: Any) -> None:
        """The function can no longer reach it, though the tape may."""
        for other, _ in self._others(memory):
            self._links[id(other)][1].pop(id(memory), None)

    def note_tuple(self, joined: Any, number: int) -> None:
        self._tuples[id(joined)] = joined, number

    def behind_write(self, array: Any) -> int | None:
        """The first branch after which a write into `array` may have to show in another."""
        others = self._others(memory_of(array)) if self._links else ()
        return min((number for _, number in others), default=None)

    def behind_identity(self, a: Any, b: Any) -> int | None:
        """The first branch after which `a is b` may hold for some members only."""
        if issubclass(type(a), tuple) and issubclass(type(b), tuple):
            return min(
                (self._tuples[i][1] for i in (id(a), id(b)) if i in self._tuples), default=None
            )
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):  # as is a tracer of one
            return None
        if is_instance(a) or is_instance(b):  # which are never joined
            return None
        return min((n for x, n in self._others(memory_of(a)) if x is memory_of(b)), default=None)
