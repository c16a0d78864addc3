"""BatchNorm and LayerNorm."""

import math
import operator
from typing import Any

import numpy as np

from pyjdiff._ir.program import Shape
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import Array, Arrays, float_dtype, shape_of
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import as_real, number_within, positive_integer
from pyjdiff.nn._parameter import Parameter


def _moments(x: Array, axes: Shape) -> tuple[Array, Array, Array, Array]:
    """A constant near the mean, `x` less that constant, and the mean and variance of the rest.

    Any constant gives the same function. This one leaves nothing to cancel in the variance, and
    spares the gradient a pass over the data.
    """
    centre = np.mean(stop_gradient(x), axes, keepdims=True)
    deviations = x - centre
    offset = np.mean(deviations, axes, keepdims=True)
    variance = np.mean(deviations * deviations, axes, keepdims=True) - offset * offset
    return centre, deviations, offset, variance


def _affine(shape: Shape, x: Any, has_weight: bool, has_bias: bool) -> dict[str, Parameter]:
    weight = {"weight": Parameter(shape, 1, float_dtype(x))} if has_weight else {}
    return weight | ({"bias": Parameter(shape, 0, float_dtype(x))} if has_bias else {})


class BatchNorm(Layer):
    """Normalises each channel, along `axis`, over all other axes: PyTorch's BatchNorm1d to 3d.

    `eps` is added to the variance. If `affine`, a learned `weight` and `bias` follow.

    `train` uses the statistics of the batch, and moves the running ones `momentum` of the way
    towards them, or with `momentum=None` keeps their plain average. Evaluation uses the running
    ones, from `buffers` or else from `params`, where a PyTorch `state_dict` has them. Without
    either it warns, and takes a mean of 0 and a variance of 1.

    >>> layer, x = nn.BatchNorm(), np.array([[1.0, 10.0], [3.0, 30.0]])
    >>> params = layer.init(np.random.default_rng(0), x)
    >>> y, buffers = layer.train(params, x, layer.init_buffers(x))
    >>> y[0].round(3), buffers["running_mean"]
    (array([-1., -1.]), array([0.2, 2. ]))
    """

    def __init__(
        self, *, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, axis: int = 1
    ) -> None:
        self.eps = number_within(self, "eps", eps, 0, np.inf)
        self.momentum = (
            None if momentum is None else number_within(self, "momentum", momentum, 0, 1)
        )
        self.affine, self.axis = affine, operator.index(axis)

    def _channels(self, x: Any) -> int:
        shape = shape_of(x)
        if len(shape) < 2 or not -len(shape) <= self.axis < len(shape):
            cause = f"was given an input of shape {shape}."
            self._fail(cause, f"Give it a batch axis, and channels along axis {self.axis}.")
        return shape[self.axis]

    def parameters(self, x: Any) -> dict[str, Parameter]:
        return _affine((self._channels(x),), x, self.affine, self.affine)

    def buffers(self, x: Any) -> Arrays:
        return {
            "running_mean": np.zeros(self._channels(x), float_dtype(x)),
            "running_var": np.ones(self._channels(x), float_dtype(x)),
            "num_batches_tracked": np.zeros((), np.int64),
        }

    def _check_input(self, params: Any, x: Any) -> None:
        if self.affine and len(shape_of(x)) > 1:
            self._check_width(params, "weight", x, self.axis)

    def forward(self, context: Context, x: Any) -> Array:
        x, running = as_real(self, x), context.buffers
        if not context.training:
            mean, variance = (self._spread(running[k], x) for k in ("running_mean", "running_var"))
            return self._scaled(context.params, x - mean, 0, variance)
        axes = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        if (count := math.prod(x.shape[axis] for axis in axes)) < 2:
            cause = f"was given an input of shape {x.shape}, with {count} value for each channel."
            self._fail(cause, "Train on at least two, since it estimates their variance.")
        centre, deviations, offset, variance = _moments(x, axes)
        running["num_batches_tracked"] = batches = running["num_batches_tracked"] + 1
        share = 1 / batches if self.momentum is None else self.momentum
        seen = {"running_mean": centre + offset, "running_var": variance * (count / (count - 1))}
        for name, value in stop_gradient(seen).items():
            running[name] = (1 - share) * running[name] + share * value.ravel()
        return self._scaled(context.params, deviations, offset, variance)

    def _spread(self, per_channel: Array, x: Array) -> Array:
        return per_channel.reshape(-1, *[1] * (x.ndim - 1 - self.axis % x.ndim))

    def _scaled(self, arrays: Arrays, x: Array, mean: Any, variance: Array) -> Array:
        """One product and one sum for each element; the rest is done once for each channel."""
        scale, bias = 1 / np.sqrt(variance + self.eps), 0
        if self.affine:
            scale, bias = scale * self._spread(arrays["weight"], x), self._spread(arrays["bias"], x)
        return x * scale + (bias - mean * scale)


class LayerNorm(Layer):
    """Normalises each sample over its last `num_axes` axes.

    `eps` is added to the variance. If `affine`, a learned `weight` follows, and a `bias` unless
    that is off.

    >>> layer, x = nn.LayerNorm(), np.array([[1.0, 3.0]])
    >>> layer(layer.init(np.random.default_rng(0), x), x).round(3)
    array([[-1.,  1.]])
    """

    def __init__(
        self, *, num_axes: int = 1, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        self.num_axes = positive_integer(self, "num_axes", num_axes)
        self.eps = number_within(self, "eps", eps, 0, np.inf)
        self.affine, self.bias = affine, bias

    def parameters(self, x: Any) -> dict[str, Parameter]:
        if len(shape := shape_of(x)) < self.num_axes:
            cause = f"was given an input of shape {shape}."
            self._fail(cause, f"Give it at least num_axes={self.num_axes} axes.")
        return _affine(shape[-self.num_axes :], x, self.affine, self.affine and self.bias)

    def _check_input(self, params: Any, x: Any) -> None:
        if self.affine:
            self._check_width(params, "weight", x)

    def forward(self, context: Context, x: Any) -> Array:
        x, arrays = as_real(self, x), context.params
        _, deviations, offset, variance = _moments(x, tuple(range(-self.num_axes, 0)))
        y = (deviations - offset) * (1 / np.sqrt(variance + self.eps))
        y = y * arrays["weight"] if "weight" in arrays else y
        return y + arrays["bias"] if "bias" in arrays else y
