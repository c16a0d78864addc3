"""Convolution layers.

A convolution and its two transposes are matrix products with a strided view of the input's windows
(`julia/cpu/convolution.jl`), so no unfolded copy is made.
"""

import math
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._ir.program import ArrayType, Shape
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.running.binding import bind_subprogram
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import Array, as_operand, float_dtype
from pyjdiff.nn._operands import positive_integer
from pyjdiff.nn._parameter import Parameter, uniform
from pyjdiff.nn._windows import Sizes, WindowLayer, extents_of


class _Convolution(WindowLayer):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.out_channels = positive_integer(self, "out_channels", out_channels)
        self.kernel_size = self._option("kernel_size", kernel_size)
        self.stride = self._option("stride", stride)
        is_named = isinstance(padding, str) and padding in ("same", "valid")
        self.padding = str(padding) if is_named else self._option("padding", padding, least=0)
        self.dilation = self._option("dilation", dilation)
        self.groups = positive_integer(self, "groups", groups)
        self.bias = bool(bias)
        if self.out_channels % self.groups:
            cause = f"{self!r} cannot share {out_channels} output channels among {groups} groups."
            raise ValueError(explain(cause, "Make out_channels a multiple of groups."))
        if self.padding == "same" and max(self._per_axis(self.stride)) > 1:
            cause = f"{self!r} cannot keep the size of its input while it strides."
            raise ValueError(explain(cause, "Give the padding as numbers."))

    def _extents(self) -> Shape:
        return extents_of(self._per_axis(self.kernel_size), self._per_axis(self.dilation))

    def _margins(self) -> Shape:
        """The padding at both ends of each axis together."""
        if isinstance(self.padding, str):
            return tuple((extent - 1) * (self.padding == "same") for extent in self._extents())
        return tuple(2 * p for p in self._per_axis(self.padding))

    def parameters(self, x: Any) -> dict[str, Parameter]:
        shape = self._input_shape(x)
        self._check_room(shape, self._extents(), self._margins())
        channels, spare = divmod(shape[-self._rank - 1], self.groups)
        if spare:
            cause = f"cannot share the channels of an input of shape {shape} among its groups."
            self._fail(cause, f"Give it a multiple of {self.groups} channels.")
        kernel = (channels, *self._per_axis(self.kernel_size))
        weight = {
            "weight": uniform((self.out_channels, *kernel), math.prod(kernel), float_dtype(x))
        }
        bias = {"bias": uniform((self.out_channels,), math.prod(kernel), float_dtype(x))}
        return weight | bias if self.bias else weight

    def _check_input(self, params: Any, x: Any) -> None:
        self._input_shape(x)
        self._check_width(params, "weight", x, -self._rank - 1, 1, self.groups)

    def forward(self, context: Context, x: Any) -> Array:
        x, weight, *bias = self._floats(as_operand(x), *context.params.values())
        y = self._convolve(x if x.ndim == weight.ndim else x[None], weight)
        if bias:
            y = y + bias[0].reshape(-1, *[1] * self._rank)
        return y if x.ndim == weight.ndim else y[0]

    def _convolve(self, images: Array, kernels: Array) -> Array:
        margins, stride = self._margins(), self._per_axis(self.stride)
        axes = zip(images.shape[2:], margins, self._extents(), stride)
        positions = tuple((n + margin - extent) // s + 1 for n, margin, extent, s in axes)
        if any(margin % 2 for margin in margins):  # the odd zero goes at the end
            images = np.pad(images, [(0, 0), (0, 0), *[(0, margin % 2) for margin in margins]])
        members, groups = len(images), self.groups
        images = images.reshape(members, groups, kernels.shape[1], *images.shape[2:])
        kernels = kernels.reshape(groups, self.out_channels // groups, *kernels.shape[1:])
        features = bind_subprogram(  # Julia's value is quicker than NumPy's
            "convolve",
            (operand(images.swapaxes(0, 1)), operand(kernels)),
            ArrayType(images.dtype, (groups, members, kernels.shape[1], *positions)),
            stride,
            tuple(margin // 2 for margin in margins),
            self._per_axis(self.dilation),
            False,
        )
        return wrap(features).swapaxes(0, 1).reshape(members, self.out_channels, *positions)


class Conv1d(_Convolution):
    """Convolution of signals, (N, C, L) or (C, L), as in PyTorch.

    The options and limits are those of `Conv2d`, for one axis.

    >>> layer = nn.Conv1d(1, 2, bias=False)
    >>> layer({"weight": [[[-1.0, 1.0]]]}, [[1.0, 4.0, 9.0]])
    array([[3., 5.]])
    """

    _rank = 1


class Conv2d(_Convolution):
    """Convolution of images, (N, C, H, W) or (C, H, W), as in PyTorch.

    - The input channels C are read in `init`. `weight` is (out_channels, C / groups, kernel...) and
      `bias` is (out_channels,).
    - `kernel_size`, `stride`, `padding` and `dilation` are each one number or a pair.
    - `padding` counts zeros at both ends, or is `"same"` or `"valid"`. For other kinds of padding,
      call `np.pad` first.
    - `groups` splits the channels into that many separate convolutions. One with only a channel or
      two in each group is slow: it spends most of its time copying windows.

    It computes in float32 or float64, and refuses complex numbers.

    >>> layer, images = nn.Conv2d(8, 3, padding="same"), np.ones((5, 1, 6, 6), np.float32)
    >>> params = layer.init(np.random.default_rng(0), images)
    >>> params["weight"].shape, layer(params, images).shape
    ((8, 1, 3, 3), (5, 8, 6, 6))
    """

    _rank = 2
