"""Indexing by a boolean mask, or by integers of which there are more in some steps than others."""

import math

from pyjdiff._loops import arrays
from pyjdiff._loops.arrays import Index
from pyjdiff._loops.context import Context
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.indexing import checked_index, narrowed
from pyjdiff._loops.values import (
    BOOL,
    INT,
    Array,
    Lazy,
    Raises,
    Scalar,
    Unsupported,
    Value,
    View,
    bounds_of,
    is_array,
    is_static,
    shape_of,
)


def selects(x: View, key: Value) -> bool:
    """Whether `key` is of those kinds, for which no template will do."""
    if not (is_array(key) and key.shape and x.shape):
        return False
    is_changing = not is_static((*x.shape, *key.shape))
    return key.dtype == BOOL or (key.dtype == INT and len(key.shape) == 1 and is_changing)


def nonzero(e: Emitter, mask: Array) -> list[View]:
    """For each axis, the indices at which `mask` holds."""
    columns = [arrays.allocate(e, INT, (arrays.size_of(e, mask.shape),)) for _ in mask.shape]
    count = e.variable(0, INT)

    def visit(index: Index) -> None:
        # Written in any case, which needs no branch. The next element overwrites one that fails.
        found = e.load(count)
        for column, i in zip(columns, index):
            e.store(column.memory, i, found)
        holds = e.typed(arrays.element(e, mask, index), BOOL)
        e.store(count, e.plus(found, e.cast(holds, INT)))

    arrays.for_each(e, mask.shape, visit, op="for")
    size = narrowed(e.load(count), 0, math.prod(bounds_of(n)[1] or 1 for n in mask.shape))
    return [View(column.memory, 0, (size,), (1,)) for column in columns]


def _indices(e: Emitter, x: View, key: Array) -> list[View]:
    if key.dtype == INT:
        checked = arrays.mapped(e, lambda i: checked_index(e, i, x.shape[0]), [key], INT)
        return [arrays.materialised(e, checked)]
    if len(key.shape) > len(x.shape):
        raise Raises()
    for size, wanted in zip(key.shape, x.shape):
        arrays.same_size(e, size, wanted)
    return nonzero(e, key)


def _source(e: Emitter, indices: list[View], index: Index) -> list[Scalar]:
    return [*(arrays.element(e, column, index[:1]) for column in indices), *index[1:]]


def taken(c: Context, x: View, key: Array) -> View:
    """`x[key]`"""
    e, indices = c.e, _indices(c.e, x, key)
    shape = (*indices[0].shape, *x.shape[len(indices) :])
    elements = Lazy(
        shape, x.dtype, lambda i: arrays.element(e, x, _source(e, indices, i)), ((x, False),)
    )
    elements.is_ordered = arrays.is_ordered(e, x)
    return arrays.materialised(e, elements)


def put(c: Context, x: View, key: Array, value: Value) -> None:
    """`x[key] = value`"""
    e, indices = c.e, _indices(c.e, x, key)
    shape = (*indices[0].shape, *x.shape[len(indices) :])
    if not x.is_writeable or len(shape_of(value)) > len(shape):
        raise Unsupported("writes into an array that is read-only, or has too few axes")
    arrays.assign(e, copy := arrays.allocate(e, x.dtype, shape), value)
    x.memory.written_in = max(x.memory.written_in, e.block.loops)

    def write(index: Index) -> None:
        position = arrays.position(e, x, _source(e, indices, index))
        e.store(x.memory, arrays.element(e, copy, index), position)

    arrays.for_each(e, shape, write, op="for")
