"""The CTC primitives on cupy arrays. It is left to the caller to warn of a label too long."""

import math
from typing import Any

import cupy
import numpy as np

from . import variants
from .variants import WARP, as_struct, parts_of

Array = Any

#: The shared memory that a kernel has without asking for more.
_SHARED_BYTES = 48 << 10


class _Lattices:
    """The operands of a primitive, as every kernel of ctc.cu takes them."""

    def __init__(
        self, scores: Array, labels: Array, frame_counts: Array, label_counts: Array, blank: int
    ) -> None:
        self.members, self.width = math.prod(scores.shape[:-2]), labels.shape[-1]
        self.states, self.variant = 2 * self.width + 1, variants.ctc(scores.dtype)
        scores = scores.reshape(self.members, *scores.shape[-2:])
        strides = [stride // scores.itemsize for stride in scores.strides]
        integers = map(cupy.ascontiguousarray, (labels, frame_counts, label_counts))
        self.operands = as_struct(*scores.shape, self.width, blank, *strides), scores, *integers

    def launch(
        self, name: str, grid: tuple[int, ...], threads: int, *arrays: Array, shared: int = 0
    ) -> None:
        kernel = variants.load(self.variant.source, name, 0, cupy.cuda.runtime.getDevice())
        block = (min(WARP * parts_of(threads, WARP), self.variant.threads),)
        kernel(grid, block, (*self.operands, *arrays), shared_mem=shared)

    def follow_paths(self, ends: int, sums: Array, totals: Array, losses: Array) -> None:
        """From the first frame and, if `ends` is 2, from the last too."""
        shared, rows = 2 * self.states * 8, None
        if shared > _SHARED_BYTES:
            shared, rows = 0, cupy.empty((ends, self.members, 2, self.states), np.float64)
        grid = self.members, ends
        self.launch("ctc_paths", grid, self.states, rows, sums, totals, losses, shared=shared)


def ctc(scores: Array, *rest: Any) -> Array:
    losses = cupy.empty(scores.shape[:-2], scores.dtype)
    if losses.size:
        _Lattices(scores, *rest).follow_paths(1, None, None, losses)
    return losses


def ctc_gradient(scores: Array, *rest: Any) -> Array:
    gradient = cupy.empty(scores.shape, scores.dtype)
    if gradient.size:
        lattices = _Lattices(scores, *rest)
        members, frames, threads = lattices.members, scores.shape[-2], lattices.variant.threads
        sums = cupy.empty((2, members, frames, lattices.states), np.float64)
        totals = cupy.empty((members,), np.float64)
        links = cupy.empty((members, lattices.width, 2), np.int32)
        lattices.follow_paths(2, sums, totals, None)
        lattices.launch("ctc_links", (members,), lattices.width + 1, links)
        grid = (parts_of(members * frames * WARP, threads),)
        lattices.launch("ctc_shares", grid, threads, links, sums, totals, gradient)
    return gradient
