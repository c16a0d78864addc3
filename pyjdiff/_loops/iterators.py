"""The real iterator of the loop that is captured: a cursor for its rest, and moving it on."""

import gc
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._loops import combinatorics
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import cursor_of, enumerated, part_of, zipped
from pyjdiff._loops.holders import count_holders
from pyjdiff._loops.numbered import Numbered, numbered_in
from pyjdiff._loops.values import INT, Agent, Cursor, Scalar, Unsupported, Value
from pyjdiff._trace.rows import Rows

#: The classes of Python's own iterators that say where they are.
_FORWARDS = frozenset(type(iter(x)) for x in list[Any]((range(0), [], (), Rows(()))))
_BACKWARDS = frozenset((reversed, type(reversed([]))))


def length_of(iterator: Any) -> int | None:
    """How many items it has left, if that is known."""
    if type(iterator) is zip or type(iterator) is enumerate:
        lengths = [length_of(x) for x in iterator.__reduce__()[1] if type(x) is not int]
        return None if None in lengths else min(filter(None, lengths), default=0)
    if (numbered := numbered_in(iterator)) is not None:
        return numbered.remaining()
    # The user's own `__length_hint__` is not to be called.
    return (
        length
        if type(iterator).__module__ == "builtins"
        and (length := operator.length_hint(iterator, -1)) >= 0
        else None
    )


def _start_and_step(count: Any) -> tuple[int, int]:
    """Of an `itertools.count`, which tells them only in its text."""
    if any(type(x) not in (int, type) for x in gc.get_referents(count)):
        raise Unsupported("counts in something other than integers")
    start, step, *_ = (*map(int, re.findall(r"-?\d+", repr(count))), 1)
    return start, step


def _over(c: Context, source: Any, path: Any) -> Cursor:
    if c.world.tape.journal is not None and c.world.tape.journal.is_copy(source):
        c.world.has_copied_list = True
    return cursor_of(c, c.world.value_of(source, path))


def _rest_of_pairs(c: Context, numbered: Numbered, pool: Cursor, path: Any) -> Cursor:
    """Python's own steps may have written over the item that `pairwise` has kept."""
    e, start, (source,) = c.e, numbered.position, numbered.pools
    if type(c.world.value_of(source, path)) is Agent:
        raise Unsupported("takes the pairs of one of many lists")
    # The compiled steps may not, since `skip` reads that item again.
    c.world.copied += [source, source.first] if type(source) is LazyList else [source]
    kept = c.world.value_of(numbered.last[1], (path, "last")) if numbered.last else None

    def item(i: Scalar) -> Value:
        position = e.plus(start, i)
        is_later = e.cast(e.apply("less", 0, i), INT) if numbered.last else 1
        old = c.cases(is_later, {0: lambda: kept, 1: lambda: pool.item(position)})
        return c.kept(old), c.kept(pool.item(e.plus(position, 1)))

    return Cursor(e.block, numbered.remaining(), item, False, pool.check_end)


def _rest_of(c: Context, numbered: Numbered, path: Any) -> Cursor:
    pools = [_over(c, x, (path, i)) for i, x in enumerate(numbered.pools)]
    if numbered.kind is itertools.pairwise:
        return _rest_of_pairs(c, numbered, pools[0], path)
    whole = (
        combinatorics.product_of(c, pools)
        if numbered.kind is itertools.product
        else combinatorics.pairs_of(c, pools[0])
    )
    return part_of(c, whole, numbered.position, 1, numbered.remaining())


def real_cursor(
    c: Context, holder: Sequence[Any], position: int, path: Any = "iterator", holders: int = 1
) -> Cursor:
    """For the iterator at a `position` of `holder`. It is not moved on, so no other may hold it."""
    kind, numbered = type(holder[position]), numbered_in(holder[position])
    if numbered is None and kind not in (*_FORWARDS, *_BACKWARDS, zip, enumerate, itertools.count):
        raise Unsupported(f"takes its items from a {kind.__name__}")
    if count_holders(operator.getitem, holder, position) > holders:
        raise Unsupported("takes its items from an iterator that other code holds too")
    if numbered is not None:
        return _rest_of(c, numbered, path)
    if kind is itertools.count:
        return combinatorics.counting(c, *_start_and_step(holder[position]))
    reduced: Any = (*holder[position].__reduce__(), None)
    args, state = reduced[1:3]
    if kind is zip:
        # These `args` are the very tuple that it keeps. Those of `enumerate` are a new one.
        return zipped(
            c, [real_cursor(c, args, i, (path, i)) for i in range(len(args))], bool(state)
        )
    if kind is enumerate:
        return enumerated(c, real_cursor(c, args, 0, path, 2), args[1])
    cursor = _over(c, args[0].array if type(args[0]) is Rows else args[0], path)
    if kind in _BACKWARDS:
        return part_of(c, cursor, state or 0, -1, 0 if state is None else state + 1)
    return part_of(
        c, cursor, state or 0, 1, c.e.apply("maximum", c.e.minus(cursor.length, state or 0), 0)
    )


def advanced(iterator: Any, steps: int) -> Any:
    """One like that which `real_cursor` has accepted, after that many steps."""
    if (numbered := numbered_in(iterator)) is not None:
        numbered.skip(steps)
        return iterator
    if type(iterator) is itertools.count:
        start, step = _start_and_step(iterator)
        return itertools.count(start + steps * step, step)
    make, args, *state = iterator.__reduce__()
    if type(iterator) is zip:
        return zip(*[advanced(x, steps) for x in args], strict=any(state))
    if type(iterator) is enumerate:
        return enumerate(advanced(args[0], steps), args[1] + steps)
    position = (state[0] or 0) if state else 0
    if type(args[0]) is range:
        return iter(args[0][position + steps :])
    iterator.__setstate__(position - steps if make is reversed else position + steps)
    return iterator
