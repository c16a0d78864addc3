"""Pooling layers, as elementwise operations on strided slices, one axis after the other."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import Array, as_operand
from pyjdiff.nn._windows import Sizes, WindowLayer, extents_of


class _Windows(NamedTuple):
    """The windows along one axis, which counts from the end."""

    axis: int
    size: int
    padding: int
    stride: int
    #: Where each tap (a row) of each window is, from the start of the input without padding.
    places: Array

    def taps(self, x: Array, fill: float) -> list[Array]:
        """For each tap, what it meets in all the windows."""
        widths = [(0, 0)] * x.ndim
        widths[self.axis] = self.padding, max(int(self.places.max()) + 1 - self.size, 0)
        if any(widths[self.axis]):
            x = np.pad(x, widths, constant_values=fill)
        later = [slice(None)] * (-1 - self.axis)
        rows = (self.places[:, [0, -1]] + self.padding).tolist()
        return [x[..., first : last + 1 : self.stride, *later] for first, last in rows]

    def along_axis(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (-1 - self.axis))


class _Pooling(WindowLayer):
    _rank = 2
    dilation: int | tuple[int, ...] = 1

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size = self._option("kernel_size", kernel_size)
        self.stride = None if stride is None else self._option("stride", stride)
        self.padding = self._option("padding", padding, least=0)
        self.ceil_mode = bool(ceil_mode)
        sizes = zip(self._per_axis(self.padding), self._per_axis(self.kernel_size))
        if any(2 * p > k for p, k in sizes):
            cause = f"{self!r} could have windows that hold nothing but padding."
            raise ValueError(explain(cause, "Pad by at most half of kernel_size."))

    def _windows(self, x: Array) -> list[_Windows]:
        shape = self._input_shape(x)
        options = self.kernel_size, self.stride or self.kernel_size, self.padding, self.dilation
        taps, stride, padding, dilation = map(self._per_axis, options)
        extents = extents_of(taps, dilation)
        margins = tuple(2 * p + (s - 1) * self.ceil_mode for p, s in zip(padding, stride))
        self._check_room(shape, extents, margins)
        found = []
        for axis in range(-self._rank, 0):
            size, p, s = shape[axis], padding[axis], stride[axis]
            # A window that hangs over the end must still start inside the input.
            starts = np.arange(-p, min(size + margins[axis] - p - extents[axis] + 1, size), s)
            places = starts + dilation[axis] * np.arange(taps[axis])[:, None]
            found.append(_Windows(axis, size, p, s, places))
        return found


class MaxPool2d(_Pooling):
    """The largest element of each window of (N, C, H, W) or (C, H, W), as in PyTorch.

    Each size is one number or a pair, and `stride` defaults to `kernel_size`. With `ceil_mode`, the
    last window may hang over the end. Of tied maxima, the first in reading order takes the whole
    gradient, where `np.max` would share it equally.

    It computes in float32 or float64, and refuses complex numbers. A window hundreds of elements
    wide makes a long program: for the whole image use `np.max`.

    >>> nn.MaxPool2d(2)({}, np.arange(8.0).reshape(1, 2, 4))
    array([[[5., 7.]]])
    """

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> None:
        self.dilation = self._option("dilation", dilation)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def forward(self, context: Context, x: Any) -> Array:
        (x,) = self._floats(as_operand(x))
        # Along the rows first, so that ties go to the first element in reading order.
        for windows in reversed(self._windows(x)):
            first, *others = windows.taps(x, -np.inf)
            x = first if others else first.copy()
            for tap, before in zip(others, windows.places):
                wins = (tap > x) | (tap != tap)
                if before[0] < 0:  # padding must lose even to -inf
                    wins = wins | windows.along_axis(before < 0)
                x = np.where(wins, tap, x)
        return x


class AvgPool2d(_Pooling):
    """The mean of each window of (N, C, H, W) or (C, H, W), as in PyTorch.

    The options and limits are those of `MaxPool2d`. Padding counts as zeros unless
    `count_include_pad` is off. For the whole image use `np.mean`.

    >>> nn.AvgPool2d(2)({}, np.arange(8.0).reshape(1, 2, 4))
    array([[[2.5, 4.5]]])
    """

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.count_include_pad = bool(count_include_pad)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def forward(self, context: Context, x: Any) -> Array:
        (x,) = self._floats(as_operand(x))
        counts = np.ones((), x.dtype)
        for windows in self._windows(x):
            x = functools.reduce(operator.add, windows.taps(x, 0))
            margin = windows.padding * self.count_include_pad
            counted = (-margin <= windows.places) & (windows.places < windows.size + margin)
            counts = counts * windows.along_axis(counted.sum(axis=0, dtype=x.dtype))
        return x / (counts.flat[0] if np.ptp(counts) == 0 else counts)
