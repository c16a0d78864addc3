"""Arrays that are one in Python, and that a compiled loop has left as copies of each other.

A list holds its arrays as the rows of a column. A later write into one of the two would be missed
by the other, so it is refused.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from pyjdiff._loops.values import Memory
from pyjdiff._loops.world import base_of
from pyjdiff._trace.refusals import refuse
from pyjdiff._trace.scopes import Scope
from pyjdiff._trace.session import leaf_value
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import Tracer, lift


def originals_of(memory: Memory) -> set[Memory]:
    """All that it may hold a copy of, however far back."""
    found, pending = set[Memory](), list(memory.ancestors())
    while pending:
        new = {x for original in pending.pop().originals for x in original.ancestors()} - found
        found |= new
        pending += new
    return found


def _owner(array: Any) -> Any:
    base = base_of(array)
    return base._promotion.owner if type(base) is Tracer and base._promotion else base


class _Frozen(Scope):
    """It lies under all the other scopes of a tape, to hear of every write until the trace ends."""

    def __init__(self) -> None:
        self.owners = weakref.WeakValueDictionary[int, Any]()

    def before_write(self, target: Any) -> None:
        if id(_owner(target)) in self.owners:
            refuse(
                "An array that a compiled loop has put into a list or taken from one is written "
                "into afterwards, or the list's item is. They are copies of each other, so the "
                "other would miss that.",
                "Put a .copy() of the array into the list.",
            )


def refuse_writes(tape: Tape, arrays: Iterable[Any]) -> None:
    for array in arrays:
        if not (tape.scopes and type(tape.scopes[0]) is _Frozen):
            tape.scopes.insert(0, _Frozen())
        owner = _owner(lift(array))
        tape.scopes[0].owners[id(owner)] = owner


def as_copy(array: Any, tape: Tape) -> Any:
    copy = Tracer(tape.read(leaf_value(lift(array))))
    refuse_writes(tape, [copy])
    return copy
