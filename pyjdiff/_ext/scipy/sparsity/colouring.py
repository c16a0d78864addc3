"""Choosing few products with a Jacobian from which each of its entries can be read."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

Matrix = Any

#: The colour of a column that no product needs.
UNUSED = -1


def colour_columns(pattern: Matrix) -> Any:
    """A colour for each column, from 0, such that no two of one colour share a row."""
    by_column = pattern.tocsc()
    used, colours = (
        np.flatnonzero(np.diff(by_column.indptr)),
        np.full(pattern.shape[1], UNUSED, np.int64),
    )
    if 2 * np.bincount(by_column.indices).max(initial=0) > len(used) > 100:
        colours[used] = np.arange(len(used))  # a search could not even halve them
        return colours
    # Each takes the first colour that is free, which in their own order suits grids and bands.
    # For each row, the colours in it are the bits of one integer.
    taken, starts = [0] * pattern.shape[0], by_column.indptr.tolist()
    for column in used.tolist():
        rows = by_column.indices[starts[column] : starts[column + 1]].tolist()
        others = functools.reduce(operator.or_, map(taken.__getitem__, rows))
        bit = ~others & (others + 1)
        colours[column] = bit.bit_length() - 1
        for row in rows:
            taken[row] |= bit
    return colours


class Colouring(NamedTuple):
    """Each colour of the `columns` is a forward product, and each of the `rows` a reverse one."""

    columns: Any
    rows: Any
    #: For each entry in order, its place in the forward products and then the reverse ones.
    places: Any

    @property
    def products(self) -> int:
        return int(self.columns.max(initial=UNUSED) + self.rows.max(initial=UNUSED) + 2)


def _longest(lines: Any) -> int:
    return int(np.bincount(lines).max(initial=0))


def _splits(rows: Any, columns: Any) -> list[tuple[int, Any]]:
    """Ways to leave the longest rows to reverse mode: a least cost, and the other entries."""
    lengths, found = np.bincount(rows)[rows], []
    for limit in np.unique(np.frexp(np.bincount(rows))[1])[:-1]:
        is_short = lengths < 2 ** int(limit)
        # A second mode is a second program to compile and to run.
        least = 2 * (_longest(rows[is_short]) + _longest(columns[~is_short]))
        found.append((least, is_short))
    return found


def _coloured(pattern: Matrix, rows: Any, is_forward: Any) -> Colouring:
    """A product holds all the entries of each row that is read from it. None may clash."""
    (height, width), columns = pattern.shape, pattern.indices

    def colours(ours: Any, theirs: Any, is_read: Any, shape: tuple[int, int]) -> Any:
        clash = np.isin(theirs, theirs[is_read]) & np.isin(ours, ours[is_read])
        entries = np.ones(np.count_nonzero(clash), bool), (theirs[clash], ours[clash])
        return colour_columns(type(pattern)(entries, shape))

    of_columns = colours(columns, rows, is_forward, (height, width))
    of_rows = colours(rows, columns, ~is_forward, (width, height))
    first = (of_columns.max(initial=UNUSED) + 1) * height
    places = np.where(
        is_forward, of_columns[columns] * height + rows, first + of_rows[rows] * width + columns
    )
    return Colouring(of_columns, of_rows, places)


def colour(pattern: Matrix, may_go_forward: bool) -> Colouring:
    """By rows or by columns, or by both if a few of either are long. `pattern` is in CSR form."""
    rows, columns = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr)), pattern.indices
    ways = [(_longest(columns), np.zeros(len(rows), bool))]
    if may_go_forward:
        ways += [(_longest(rows), np.ones(len(rows), bool)), *_splits(rows, columns)]
        ways += [(least, ~is_short) for least, is_short in _splits(columns, rows)]
    (_, first), *others = sorted(ways, key=operator.itemgetter(0))[:2]
    best = _coloured(pattern, rows, first)
    for least, is_forward in others:
        if 3 * least < 2 * best.products:
            best = min(best, _coloured(pattern, rows, is_forward), key=lambda x: x.products)
    return best
