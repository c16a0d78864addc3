"""Iterators over ranges, arrays and containers, and `zip`, `enumerate` and `reversed`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pyjdiff._loops import arrays, lists, objects
from pyjdiff._loops.context import Context
from pyjdiff._loops.emitter import ENDLESS
from pyjdiff._loops.indexing import count_between, integer, selected
from pyjdiff._loops.values import (
    Columns,
    Cursor,
    Number,
    Raises,
    Range,
    Scalar,
    Union,
    Unsupported,
    Value,
    View,
    is_array,
    views_in,
)

#: A loop inside a captured one is written out if it has no more steps than this.
_FEW_NUMBERS, _FEW_ITEMS = 3, 8
_INT = frozenset((int,))
#: The key of the place where a cursor keeps an item. Nothing else can see that change.
KEPT_ITEM = object()
_RESIZED = "changes the length of a list that it loops over"


def python_integer(x: Scalar) -> Scalar:
    return x.of_types(_INT) if type(x) is Number else int(x)


def make_range(c: Context, *args: Value) -> Range | range:
    if not 1 <= len(args) <= 3:
        raise Raises()
    given = [integer(c.e, x) for x in args]
    start, stop, step = (0, given[0], 1) if len(given) == 1 else (*given, 1)[:3]
    c.e.check(c.e.apply("not_equal", step, 0))
    if type(step) is Number:
        count = c.e.minus(0, c.e.apply("floor_divide", c.e.minus(start, stop), step))
        return Range(c.e.block, start, step, c.e.apply("maximum", count, 0))
    return (
        Range(c.e.block, start, step, count_between(c.e, start, stop, step))
        if Number in map(type, given)
        else range(start, stop, step)
    )


def row_of(c: Context, x: View, position: Value) -> Value:
    row = selected(c.e, x, position)
    return row if row.shape else arrays.element(c.e, row, ())


def over_dict(c: Context, table: Value, part: Callable[[Any, Value], Value]) -> Cursor:
    """The values are read when they are reached, as they are from a view of a dict."""
    tables = list(table.options.values()) if type(table) is Union else [table]
    keys, others = tuple(objects.entries(c, tables[0])), tables[1:]

    def check_keys() -> None:
        if any(tuple(objects.entries(c, x)) != keys for x in tables):
            raise Unsupported("has a dict whose keys change")

    check_keys()

    def item(key: Any) -> Value:
        return part(
            key, c.split(table, lambda x: c.fetch(x, key)) if others else c.fetch(table, key)
        )

    return Cursor(
        c.e.block,
        len(keys),
        lambda i: c.cases(i, {k: functools.partial(item, key) for k, key in enumerate(keys)}),
        True,
        check_keys,
    )


def cursor_of(c: Context, value: Value) -> Cursor:
    """`iter(value)`"""
    e = c.e
    if type(value) is Cursor:
        if value.is_used or value.block.loops != e.block.loops:
            raise Unsupported("takes items from one iterator in several places")
        value.is_used = True
        return Cursor(e.block, value.length, value.item, value.is_unrolled, value.check_end)
    if objects.are_dicts(value):
        return over_dict(c, value, lambda key, _: key)
    if type(value) is Union:
        if not all(
            is_array(x) or x is None or isinstance(x, tuple) or lists.is_list(x)
            for x in value.options.values()
        ):
            raise Unsupported("takes items from something that differs in kind from step to step")
        size = c.split(value, lambda x: cursor_of(c, x).length)

        def check_size() -> None:
            e.check(
                e.apply("equal", c.split(value, lambda x: cursor_of(c, x).length), size),
                e.gap(_RESIZED),
            )

        is_short = type(size) is int and size <= _FEW_ITEMS
        return Cursor(
            e.block,
            size,
            lambda i: c.split(value, lambda x: cursor_of(c, x).item(i)),
            is_short,
            check_size,
        )
    if type(value) is range:
        if max(abs(value.start), abs(value.stop)) >= ENDLESS:
            raise Unsupported("uses a very large integer")
        value = Range(e.block, value.start, value.step, len(value))
    if type(value) is Range:
        is_short = type(value.length) is int and value.length <= _FEW_NUMBERS
        return Cursor(
            e.block,
            value.length,
            lambda i: python_integer(e.plus(value.start, e.times(i, value.step))),
            is_short,
        )
    if is_array(value):
        if not (view := c.kept(value)).shape:
            raise Raises()
        c.iterated.append(view.memory)
        return Cursor(e.block, view.shape[0], functools.partial(row_of, c, view), False)
    if type(value) is str:
        return cursor_of(c, tuple(value))
    if not (isinstance(value, tuple) or lists.is_list(value)):
        raise Unsupported(f"takes items from a {objects.class_of(value).__name__}")
    found = lists.contents(c, value)
    count = lists.length(c, value)
    c.iterated += (view.memory for view in views_in(found))

    def check_length() -> None:
        e.check(e.apply("equal", lists.length(c, value), count), e.gap(_RESIZED))

    def item(position: Scalar) -> Value:
        check_length()
        return lists.item(c, value, position)

    is_unrolled = not isinstance(found, Columns) and (
        count <= _FEW_ITEMS or not lists.is_list(value) or lists.layout_of(c, found) is None
    )
    return Cursor(e.block, count, item, is_unrolled, check_length)


def zipped(c: Context, cursors: Sequence[Cursor], strict: bool = False) -> Cursor:
    e = c.e
    for cursor in cursors[1:] if strict else ():
        e.check(e.apply("equal", cursor.length, cursors[0].length))
    count = functools.reduce(
        functools.partial(e.apply, "minimum"), [x.length for x in cursors] or [0]
    )
    is_unrolled = type(count) is int and any(x.is_unrolled for x in cursors)
    return Cursor(
        e.block,
        count,
        lambda i: tuple([c.kept(x.item(i)) for x in cursors]),
        is_unrolled,
        lambda: [x.check_end() for x in cursors],
    )


def enumerated(c: Context, cursor: Cursor, start: Value = 0) -> Cursor:
    first = integer(c.e, start)
    return Cursor(
        c.e.block,
        cursor.length,
        lambda i: (python_integer(c.e.plus(i, first)), cursor.item(i)),
        cursor.is_unrolled,
        cursor.check_end,
    )


def part_of(c: Context, cursor: Cursor, start: Scalar, step: int, count: Scalar) -> Cursor:
    return Cursor(
        c.e.block,
        count,
        lambda i: cursor.item(c.e.plus(start, c.e.times(i, step))),
        cursor.is_unrolled,
        cursor.check_end,
    )


def backwards(c: Context, value: Value) -> Cursor:
    if type(value) is Cursor:
        raise Raises()
    cursor = cursor_of(c, value)
    return part_of(c, cursor, c.e.minus(cursor.length, 1), -1, cursor.length)
