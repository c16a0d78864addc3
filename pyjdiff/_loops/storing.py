"""Writing what a loop has left into the user's objects, as the hooks would have."""

import functools
from typing import Any

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.logged import note_item
from pyjdiff._capture.places import fetch, put
from pyjdiff._capture.sharing import share
from pyjdiff._loops.values import Unsupported
from pyjdiff._loops.world import World
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import lift


def check_may_change_lists(world: World) -> None:
    if world.has_copied_list:
        raise Unsupported("changes a list while it loops over one that it has from outside")


def note_items(items: list[Any], start: int) -> None:
    """Traced numbers among them become real ones when the trace ends."""
    for position in range(start, len(items)):
        note_item(items, position, items[position])


def set_tail(tape: Tape, target: Any, kept: int, items: list[Any]) -> None:
    """`target[kept:] = items`"""
    real, journal = lift(target), tape.journal
    if journal is not None and kept + len(items) == len(real):
        for position, item in enumerate(items, kept):
            journal.store(real, position, item)
    elif journal is not None:
        journal.alter(real)
    real[kept:] = items
    note_items(real, kept)


def _fill_in_place(holder: Any, key: Any, lazy: LazyList) -> None:
    """What outlasts the trace is a list again."""
    if fetch(holder, key) is lazy:
        put(holder, key, lazy.filled())


def store(tape: Tape, holder: Any, key: Any, value: Any) -> None:
    value = share(value)
    if tape.journal is not None:
        tape.journal.store(holder, key, value)
    put(holder, key, value)
    note_item(holder, key, value)
    if type(value) is LazyList:
        tape.on_close.append(functools.partial(_fill_in_place, holder, key, value))
