"""LU factors of `shift * I - J`, for a Jacobian whose pattern is known beforehand.

Rows and columns are ordered once, for little fill, and there is no pivoting. The factors only
drive Newton's method, which checks its own progress; where that fails the step is halved, and the
diagonal grows.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pyjdiff._ext.scipy.ode.native.programs import room
from pyjdiff._loops.values import DType
from pyjdiff._loops.writing import Term, Vector, Writer


class Elimination(NamedTuple):
    #: The states, in the order in which they are eliminated.
    order: Any
    #: The pattern of both factors in that order, by rows.
    filled: Any
    #: The multiplications of one factorisation.
    work: int

    def places(self, rows: Any, columns: Any) -> Any:
        """Where these entries of the matrix are among those of the factors."""
        rank, size = np.argsort(self.order), len(self.order)
        own = np.repeat(np.arange(size), np.diff(self.filled.indptr)) * size + self.filled.indices
        return np.searchsorted(own, rank[rows] * size + rank[columns])

    def layout(self, rows: Any, columns: Any, sources: Any) -> Any:
        """What `Factors` reads. The Jacobian has these entries, at these `sources` of an array."""
        filled, order = self.filled, self.order
        parts = order, filled.indptr, self.places(order, order), filled.indices
        return np.concatenate([*parts, self.places(rows, columns), sources], dtype=np.int64)


def eliminate(pattern: Any, most: float) -> Elimination | None:
    """For a pattern and its transpose alike; or `None` if that takes more than `most` work."""
    size = pattern.shape[0]
    links = sparse.csc_array((pattern + pattern.T) != 0, dtype=float)
    dominant = sparse.csc_array(links + (size + 1) * sparse.eye_array(size))
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    order = np.argsort(splu(dominant, "MMD_AT_PLUS_A", **options).perm_c)
    upper = sparse.triu(links[order][:, order], 1, "csr")
    later = [set(row.tolist()) for row in np.split(upper.indices, upper.indptr[1:-1])]
    work = 0
    for row in later:  # eliminating a state links all its later neighbours
        if (work := work + len(row) ** 2) > most:
            return None
        if row:
            later[first := min(row)].update(row - {first})
    rows = np.repeat(np.arange(size), list(map(len, later)))
    columns = np.array([j for row in later for j in row], int)
    upper = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
    filled = sparse.csr_array(upper + upper.T + sparse.eye_array(size))
    filled.sort_indices()
    return Elimination(order, filled, work)


class Factors:
    """Writes the code for one dtype. `s` are the settings, and `sizes` the most that they say."""

    def __init__(
        self, w: Writer, s: Any, layout: Vector, dtype: DType, sizes: tuple[int, int]
    ) -> None:
        self._w, self._s = w, s
        self._order, self._starts = layout, layout.at(s.block)
        self._diagonals = self._starts.at(s.block + 1)
        self._columns = self._diagonals.at(s.block)
        self._places = self._columns.at(s.filled)
        self._sources = self._places.at(s.entries)
        #: The diagonal holds its reciprocals.
        self._row, self._values = (w.local(room(size), dtype) for size in sizes)

    def factorise(self, shift: Term, jacobian: Vector, sign: Term) -> None:
        """For `shift * I - sign * jacobian`. An entry that is not finite counts as zero."""
        w, s, values, row, columns = self._w, self._s, self._values, self._row, self._columns
        with w.range(s.filled) as p:
            values[p] = 0.0
        with w.range(s.entries) as p:
            entry = jacobian[self._sources[p]]
            values[self._places[p]] = w.where(w.is_finite(entry), -sign * entry, 0.0)
        with w.range(s.block) as i:
            start, diagonal, stop = self._starts[i], self._diagonals[i], self._starts[i + 1]
            with w.range(stop - start) as p:
                row[columns[start + p]] = values[start + p]
            with w.range(diagonal - start) as p:
                pivot = self._diagonals[k := columns[start + p]]
                row[k] = multiple = row[k] * values[pivot]
                with w.range(self._starts[k + 1] - pivot - 1) as q:
                    row[columns[pivot + 1 + q]] -= multiple * values[pivot + 1 + q]
            row[i] = 1 / (row[i] + shift)
            with w.range(stop - start) as p:
                values[start + p] = row[columns[start + p]]

    def _less_row(self, value: Term, start: Term, stop: Term) -> Term:
        left = self._w.variable(value)
        with self._w.range(stop - start) as p:
            left.set(left - self._values[start + p] * self._row[self._columns[start + p]])
        return left.now()

    def solve(self, x: Vector) -> None:
        """In place, for each block of states."""
        w, s, row = self._w, self._s, self._row
        with w.range(s.blocks) as b:
            block = x.at(b * s.block)
            with w.range(s.block) as i:
                row[i] = self._less_row(block[self._order[i]], self._starts[i], self._diagonals[i])
            with w.range(s.block) as back:
                diagonal = self._diagonals[i := s.block - 1 - back]
                left = self._less_row(row[i], diagonal + 1, self._starts[i + 1])
                block[self._order[i]] = row[i] = left * self._values[diagonal]
