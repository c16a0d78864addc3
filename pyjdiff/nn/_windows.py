"""What convolution and pooling share: options with an entry for each axis, and their checks."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.program import Shape
from pyjdiff.nn._inputs import Array, shape_of
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import reject_option

#: One number for all axes, or one for each.
Sizes = int | Sequence[int]


class WindowLayer(Layer):
    """A layer that slides a window over the last `_rank` axes of a batch, or of one member."""

    _rank: int

    def _option(self, name: str, value: Any, least: int = 1) -> int | Shape:
        """`value` in the form that it was given in, checked."""
        is_sequence = isinstance(value, (tuple, list))
        sizes = value if is_sequence else [value] * self._rank
        whole = all(isinstance(n, (int, np.integer)) and type(n) is not bool for n in sizes)
        if len(sizes) != self._rank or not whole or min(sizes) < least:
            way_out = f"Pass an integer of at least {least}, or a tuple of {self._rank} of them."
            reject_option(self, name, value, way_out)
        return tuple(map(operator.index, sizes)) if is_sequence else operator.index(value)

    def _per_axis(self, option: int | Shape) -> Shape:
        return option if isinstance(option, tuple) else (option,) * self._rank

    def _input_shape(self, x: Any) -> Shape:
        shape = shape_of(x)
        if len(shape) - self._rank not in (1, 2):
            axes = "C, L" if self._rank == 1 else "C, H, W"
            self._fail(
                f"takes an input of shape (N, {axes}) or ({axes}), and was given one of shape "
                f"{shape}.",
                "Put the channels first, with an axis of length 1 if there is only one.",
            )
        return shape

    def _check_room(self, shape: Shape, extents: Shape, margins: Shape) -> None:
        """Fail unless a window of these `extents` fits in the input with `margins` added."""
        sizes = shape[-self._rank :]
        if 0 in sizes or any(n + m < extent for n, m, extent in zip(sizes, margins, extents)):
            self._fail(
                f"has a window of shape {extents}, which does not fit in an input of shape "
                f"{shape}.",
                "Give it a larger input or more padding, or pool less before it.",
            )

    def _floats(self, *arrays: Array) -> list[Array]:
        """The `arrays` in the float dtype that they promote to."""
        dtype = np.result_type(*[array.dtype for array in arrays])
        dtype = np.dtype(float) if dtype.kind in "biu" else dtype
        if dtype not in (np.float32, np.float64):
            self._fail(f"was given {dtype}.", "Convert to float32 or float64.", TypeError)
        return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def extents_of(taps: Shape, dilation: Shape) -> Shape:
    return tuple(d * (k - 1) + 1 for k, d in zip(taps, dilation))
