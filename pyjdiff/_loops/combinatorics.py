"""The iterators of `itertools`, as cursors."""

import itertools
from collections.abc import Sequence
from types import CellType

import numpy as np

from pyjdiff._loops import lists, operators
from pyjdiff._loops.builtin_calls import rule
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import KEPT_ITEM, cursor_of, make_range, python_integer
from pyjdiff._loops.emitter import ENDLESS
from pyjdiff._loops.indexing import integer, is_integer, narrowed
from pyjdiff._loops.values import (
    FLOAT,
    INT,
    Columns,
    Cursor,
    Range,
    Scalar,
    Unsupported,
    Value,
    bounds_of,
    is_array,
    is_number,
    types_of,
)

#: A product of short pools is written out if it has no more items, as a cell's neighbours are.
_FEW = 9
#: Below this many items, a float's square root tells the pairs apart.
_MOST_PAIRED = 1 << 24
_LARGEST_START, _LARGEST_STEP = 1 << 53, 1 << 16


def _pool(c: Context, values: Value) -> Cursor:
    """`itertools` takes all the items at once, so later changes must not show."""
    if is_array(values) and len(values.shape) == 1:
        values = c.call(np.copy, [values])
    elif lists.is_list(values):
        found = lists.contents(c, values)
        values = lists.item(c, values, slice(None)) if type(found) is Columns else found
    elif not (is_array(values) or type(values) in (range, Range, tuple)):
        raise Unsupported("gives itertools something that is no range, array, list or tuple")
    return cursor_of(c, values)


def _size(c: Context, a: Scalar, b: Scalar) -> Scalar:
    size = operators.binary(c, "mul", python_integer(a), python_integer(b))
    if type(size) is int and size >= ENDLESS:
        raise Unsupported("uses a very large integer")
    return narrowed(size, 0, bounds_of(size)[1])


def product_of(c: Context, pools: Sequence[Cursor]) -> Cursor:
    e, count = c.e, 1
    for pool in pools:
        count = _size(c, count, pool.length)

    def item(position: Scalar) -> Value:
        items = []
        for pool in reversed(pools):
            size = e.apply("maximum", pool.length, 1)
            items.append(c.kept(pool.item(e.apply("remainder", position, size))))
            position = e.apply("floor_divide", position, size)
        return tuple(reversed(items))

    is_short = type(count) is int and count <= _FEW
    return Cursor(e.block, count, item, is_short and all(x.is_unrolled for x in pools))


def pairs_of(c: Context, pool: Cursor) -> Cursor:
    """`combinations(pool, 2)`"""
    e, size = c.e, pool.length
    e.check(e.apply("less", size, _MOST_PAIRED), e.gap("uses a very large integer"))

    def triangle(n: Scalar) -> Scalar:
        return e.apply("floor_divide", e.times(n, e.plus(n, 1)), 2)

    count = triangle(e.apply("maximum", e.minus(size, 1), 0))

    def item(position: Scalar) -> Value:
        # From the end, the rows have 1, 2, 3, ... pairs. The root is never near a whole number.
        left = e.minus(e.minus(count, 1), position)
        root = e.apply("sqrt", e.cast(e.plus(e.times(left, 8), 2), FLOAT))
        row = e.cast(e.times(e.minus(root, 1.0), 0.5), INT)
        row = row if type(row) is not np.int64 else int(row)
        first, second = e.plus(row, 2), e.plus(e.minus(left, triangle(row)), 1)
        return tuple(
            c.kept(pool.item(narrowed(e.minus(size, x), 0, bounds_of(size)[1] - 1)))
            for x in (first, second)
        )

    return Cursor(e.block, count, item, type(count) is int and count <= _FEW and pool.is_unrolled)


@rule(itertools.product)
def _product(c: Context, *pools: Value, repeat: Value = 1) -> Value:
    if type(repeat) is not int or not 0 < repeat <= lists.SHORT:
        return NotImplemented
    return product_of(c, [_pool(c, x) for x in pools] * repeat)


@rule(np.ndindex)
def _indices(c: Context, *sizes: Value) -> Value:
    shape = sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes
    if not all(map(is_integer, shape)):
        return NotImplemented
    for size in shape:
        c.e.check(c.e.apply("less_equal", 0, integer(c.e, size)))
    return product_of(c, [cursor_of(c, make_range(c, size)) for size in shape])


@rule(itertools.combinations)
def _combinations(c: Context, iterable: Value, r: Value) -> Value:
    return pairs_of(c, _pool(c, iterable)) if type(r) is int and r == 2 else NotImplemented


@rule(itertools.pairwise)
def _pairwise(c: Context, values: Value, /) -> Cursor:
    """Each item is read once, and kept for the next pair: the loop may write over it meanwhile."""
    if type(values) is Cursor:  # its items may have to be taken in order
        raise Unsupported("takes the pairs of an iterator")
    e, cursor, place = c.e, cursor_of(c, values), (c.new(CellType), KEPT_ITEM)
    e.check(e.apply("less", 0, cursor.length), e.gap("takes the pairs of nothing"))
    c.state.heap[place] = c.kept(cursor.item(0))  # only to give the place its form

    def item(position: Scalar) -> Value:
        is_later = e.cast(e.apply("less", 0, position), INT)
        old = c.cases(is_later, {0: lambda: cursor.item(0), 1: lambda: c.state.heap[place]})
        c.state.heap[place] = new = c.kept(cursor.item(e.plus(position, 1)))
        return c.kept(old), new

    return Cursor(e.block, e.minus(cursor.length, 1), item, cursor.is_unrolled, cursor.check_end)


@rule(itertools.count)
def counting(c: Context, start: Value = 0, step: Value = 1) -> Cursor:
    if not (is_number(start) and types_of(start) == {int} and type(step) is int):
        raise Unsupported("counts in something other than integers")
    e = c.e
    for x, limit in (start, _LARGEST_START), (step, _LARGEST_STEP):
        for holds in e.apply("less", -limit, x), e.apply("less", x, limit):
            e.check(holds, e.gap("uses a very large integer"))
    return Cursor(
        e.block, ENDLESS, lambda i: python_integer(e.plus(start, e.times(i, step))), False
    )
