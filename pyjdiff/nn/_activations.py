"""Activations. Each branch of a `where` is smooth, so higher derivatives are right at zero."""

import math
from typing import Any

import numpy as np

from pyjdiff._base.extras import import_extra
from pyjdiff._numpy.elementwise import primitive
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff.nn._context import Context
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._inputs import (
    Array,
)
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import as_real, number_within, reject_option


@compiles_on_devices
def relu(x: Any) -> Array:
    """`max(x, 0)`, with a derivative of 0 at 0."""
    x = as_real("relu", x)
    return np.where(x <= 0, 0, x)


class LeakyReLU(Layer):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = number_within(self, "negative_slope", negative_slope, -np.inf, np.inf)

    def forward(self, context: Context, x: Any) -> Array:
        x = as_real(self, x)
        return np.where(x > 0, x, self.negative_slope * x)


@compiles_on_devices
def sigmoid(x: Any) -> Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    x = as_real("sigmoid", x)
    small = np.exp(np.where(x > 0, -x, x))
    return np.where(x > 0, 1, small) / (1 + small)


@compiles_on_devices
def silu(x: Any) -> Array:
    """`x * sigmoid(x)`."""
    x = as_real("silu", x)
    return x * sigmoid(x)


@compiles_on_devices
def softplus(x: Any) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    x = as_real("softplus", x)
    return np.where(x > 0, x, 0) + np.log1p(np.exp(np.where(x > 0, -x, x)))


@compiles_on_devices
def gelu(x: Any, approximate: str = "none") -> Array:
    """`x` times the normal distribution function at `x`, or with "tanh" a quicker likeness."""
    x = as_real("gelu", x)
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        reject_option("gelu", "approximate", approximate, 'Pass "none" or "tanh".')
    import_extra("scipy.special", 'gelu without approximate="tanh"', "nn")
    return 0.5 * x * primitive("erfc", x * -math.sqrt(0.5))


@compiles_on_devices
def softmax(x: Any, axis: int = -1) -> Array:
    """Probabilities along `axis` that are proportional to `exp(x)`."""
    weights = np.exp(_below_peak(as_real("softmax", x), axis))
    return weights / np.sum(weights, axis, keepdims=True)


@compiles_on_devices
def log_softmax(x: Any, axis: int = -1) -> Array:
    """The logarithm of `softmax`, accurate also where that underflows."""
    shifted = _below_peak(as_real("log_softmax", x), axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _below_peak(x: Array, axis: int) -> Array:
    return x - np.max(stop_gradient(x), axis, keepdims=True)
