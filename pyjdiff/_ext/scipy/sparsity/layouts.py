"""A sparse matrix as a result: the program gives its entries, and the rest is constant."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._base.trees import Recipe
from pyjdiff._ext.scipy.traced_sparse import TracedSparse
from pyjdiff._trace.devices import is_device_array, to_host


@dataclass(eq=False)
class Layout(Recipe):
    #: A sorted CSR array with the same places.
    like: Any
    names = ("data",)

    def build(self, kind: type, children: list[Any]) -> Any:
        if isinstance(entries := children[0], str):  # in a sketch of the tree
            return entries
        entries = to_host(entries) if is_device_array(entries) else entries
        if type(entries) is not np.ndarray:
            stored = self.like.tocoo()
            return TracedSparse(entries, stored.row, stored.col, kind(self.like))
        # Each matrix has indices of its own, since some of SciPy's methods change them in place.
        parts = entries, self.like.indices.copy(), self.like.indptr.copy()
        matrix = sparse.csr_array(parts, self.like.shape)
        matrix.has_canonical_format = True
        return matrix if kind is sparse.csr_array else kind(matrix)


def opened(matrix: TracedSparse) -> tuple[type, Layout, list[Any]]:
    marks = np.ones(len(matrix.rows), bool)
    like = sparse.csr_array((marks, (matrix.rows, matrix.columns)), matrix.shape)
    if max(like.nnz, *like.shape) < 2**31:
        like.indices, like.indptr = like.indices.astype(np.int32), like.indptr.astype(np.int32)
    return type(matrix.holding(marks)), Layout(like), [matrix.entries]
