"""Which elements depend on which, as a graph, and the sources that each node can reach in it.

An array is described by integer `Ids` of its shape. Moving elements only moves their ids. A node is
made where different ones meet, so that all of n elements depending on m others takes n + m edges.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from pyjdiff._base.errors import DifferentiationError, explain
from pyjdiff._ir.program import Shape

Ids = Any
Matrix = Any

#: The ids of an element that depends on no source: if it is known to be zero, and otherwise.
ZERO, CONSTANT = 0, 1
FIRST_NODE = 2
#: The most nodes, edges, or entries of the sets that the nodes reach.
LIMIT = 100_000_000


class TooDense(DifferentiationError):
    """The pattern would not fit in memory."""


def check_size(count: float) -> None:
    if count > LIMIT:
        cause = f"Finding the pattern of this sparse Jacobian takes more than {LIMIT:,} entries."
        way_out = "If most results may depend on most arguments, use products: pjd.jvp or pjd.vjp."
        raise TooDense(explain(cause, way_out))


def has_nodes(ids: Ids) -> bool:
    return bool(np.max(ids, initial=ZERO) >= FIRST_NODE)


class Graph:
    def __init__(self) -> None:
        self.size, self.edge_count = FIRST_NODE, 0
        self._children, self._parents = [np.empty(0, np.int32)], [np.empty(0, np.int32)]

    def new(self, shape: Shape) -> Ids:
        first, self.size = self.size, self.size + math.prod(shape)
        check_size(self.size)
        return np.arange(first, self.size, dtype=np.int32).reshape(shape)

    def link(self, children: Ids, parents: Ids) -> None:
        """Let each of the `children` depend on its parent. The two broadcast."""
        children, parents = np.broadcast_arrays(children, parents)
        is_edge = (children >= FIRST_NODE) & (parents >= FIRST_NODE)
        self.edge_count += int(np.count_nonzero(is_edge))
        check_size(self.edge_count)
        self._children.append(children[is_edge].astype(np.int32, copy=False))
        self._parents.append(parents[is_edge].astype(np.int32, copy=False))

    def edges(self) -> tuple[Ids, Ids]:
        return np.concatenate(self._children), np.concatenate(self._parents)

    def union(self, a: Ids, b: Ids) -> Ids:
        """Element by element."""
        ids, lower = np.asarray(np.maximum(a, b)), np.asarray(np.minimum(a, b))
        if (meet := (lower >= FIRST_NODE) & (lower != ids)).any():
            nodes = self.new((int(np.count_nonzero(meet)),))
            self.link(nodes, np.stack([ids[meet], lower[meet]]))
            ids[meet] = nodes
        return ids

    def merged(self, ids: Ids, axes: Shape) -> Ids:
        """The union along `axes`, which are kept with one element."""
        result = np.array(np.max(ids, axes, initial=ZERO, keepdims=True))
        meet = np.any((ids >= FIRST_NODE) & (ids != result), axes, keepdims=True)
        result[meet] = self.new((int(np.count_nonzero(meet)),))
        self.link(np.where(meet, result, ZERO), ids)
        return result

    def grouped(self, count: int, groups: Any, ids: Ids) -> Ids:
        """For each of `count` groups, the union of the `ids` that are in it."""
        groups, ids = (x.ravel() for x in np.broadcast_arrays(groups, ids))
        result, meet = np.zeros(count, np.int32), np.zeros(count, bool)
        np.maximum.at(result, groups, ids)
        meet[groups[(ids >= FIRST_NODE) & (ids != result[groups])]] = True
        result[meet] = self.new((int(np.count_nonzero(meet)),))
        self.link(np.where(meet, result, ZERO)[groups], ids)
        return result

    def include(self, other: "Graph", copies: int = 1, reverse: bool = False) -> "Copies":
        """Add copies of the `other` graph, perhaps with every edge turned round."""
        check_size(copies * max(other.size, other.edge_count))
        placed = Copies(self.new((copies, other.size))[:, 0])
        self.link(*map(placed, other.edges()[:: -1 if reverse else 1]))
        return placed

    def reached(self, sinks: Ids, sources: Ids) -> Matrix:
        """Whether each sink depends on each source. Those are distinct, and have no parents."""
        ends = self.new((sinks.size,))
        self.link(ends, sinks.ravel())
        parents = _matrix(*self.edges(), (self.size, self.size))
        return _reached(*_contracted(*_acyclic(parents, ends, sources.ravel())))


class Copies:
    """Gives the ids that those of a graph have in its copies, along a new first axis."""

    def __init__(self, offsets: Ids) -> None:
        self._offsets = offsets

    def __call__(self, ids: Ids) -> Ids:
        check_size(self._offsets.size * np.size(ids))
        offsets = self._offsets.reshape(-1, *[1] * np.ndim(ids))
        return np.where(ids >= FIRST_NODE, ids + offsets, ids)


def _matrix(rows: Any, columns: Any, shape: Shape) -> Matrix:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _rows_of(matrix: Matrix) -> Any:
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def _acyclic(parents: Matrix, sinks: Ids, sources: Ids) -> tuple[Matrix, Ids, Ids]:
    """With one node for each cycle, which a loop of unknown length leaves."""
    count, labels = csgraph.connected_components(parents, connection="strong")
    rows, columns = labels[_rows_of(parents)], labels[parents.indices]
    differ = rows != columns
    return _matrix(rows[differ], columns[differ], (count, count)), labels[sinks], labels[sources]


def _contracted(parents: Matrix, sinks: Ids, sources: Ids) -> tuple[Matrix, Ids, Ids]:
    """Without the nodes that can be bypassed with few new edges.

    A share of them goes in each round, so a chain as long as a running sum takes few rounds, and
    the set of each of its links is never formed.
    """
    rng = np.random.default_rng(0)
    while True:
        count, rows, columns = parents.shape[0], _rows_of(parents), parents.indices
        ins, outs = np.diff(parents.indptr), np.bincount(columns, minlength=count)
        goes = ins * outs <= ins + outs + 3
        goes[sinks] = goes[sources] = False
        if 50 * np.count_nonzero(goes) <= count - len(sinks) - len(sources):
            return parents, sinks, sources
        ranks, clash = rng.random(count), goes[rows] & goes[columns]
        goes[np.where(ranks[rows[clash]] < ranks[columns[clash]], rows[clash], columns[clash])] = 0
        kept, gone = np.flatnonzero(~goes), np.flatnonzero(goes)
        staying, numbers = parents[kept], np.cumsum(~goes) - 1
        parents = staying[:, kept] + staying[:, gone] @ parents[gone][:, kept]
        sinks, sources = numbers[sinks], numbers[sources]


def _ranges(starts: Any, counts: Any) -> Any:
    """One range after another."""
    ends = np.cumsum(counts)
    return np.arange(counts.sum()) + np.repeat(starts - ends + counts, counts)


class _Sets:
    """For each node, the numbers of the sources that it reaches."""

    def __init__(self, count: int, sources: Ids) -> None:
        self.starts, self.counts = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.width = self._used = len(sources)
        self._numbers = np.arange(self.width, dtype=np.int32)
        self.starts[sources], self.counts[sources] = self._numbers, 1

    def of(self, nodes: Ids) -> Matrix:
        counts = self.counts[nodes]
        numbers = self._numbers[_ranges(self.starts[nodes], counts)]
        parts = np.ones(len(numbers), bool), numbers, np.append(0, np.cumsum(counts))
        return sparse.csr_array(parts, (len(nodes), self.width))

    def add(self, nodes: Ids, parents: Matrix) -> None:
        """`parents` has a row for each of the `nodes`."""
        read, columns = np.unique(parents.indices, return_inverse=True)
        parents = sparse.csr_array((parents.data, columns, parents.indptr), (len(nodes), len(read)))
        check_size(self._used + np.minimum(parents @ self.counts[read], self.width).sum())
        found = parents @ self.of(read)
        end = self._used + found.nnz
        if end > len(self._numbers):
            self._numbers = np.append(self._numbers[: self._used], np.empty(end, np.int32))
        self._numbers[self._used : end] = found.indices
        self.starts[nodes] = self._used + found.indptr[:-1]
        self.counts[nodes], self._used = np.diff(found.indptr), end


def _reached(parents: Matrix, sinks: Ids, sources: Ids) -> Matrix:
    """Level by level: all the nodes whose parents have their sets get theirs at once."""
    sets, children = _Sets(parents.shape[0], sources), parents.T.tocsr()
    waiting = np.diff(parents.indptr)
    level = np.flatnonzero(waiting == 0)
    while len(level):
        nodes, counts = np.unique(children[level].indices, return_counts=True)
        waiting[nodes] -= counts
        level = nodes[waiting[nodes] == 0]
        sets.add(level, parents[level])
    return sets.of(sinks)
