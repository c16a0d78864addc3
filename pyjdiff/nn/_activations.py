"""Activations. Each branch of a `where` is smooth, so higher derivatives are right at zero."""

import math
from typing import Any

import numpy as np

from pyjdiff._base.extras import import_extra
from pyjdiff._numpy.elementwise import primitive
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff.nn._context import Context
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._inputs import Array
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import as_real, number_within, reject_option


@compiles_on_devices
def relu(x: Any) -> Array:
    """`max(x, 0)`, with a derivative of 0 at 0.

    >>> nn.relu([-1.0, 0.0, 2.0])
    array([0., 0., 2.])
    """
    x = as_real("relu", x)
    return np.where(x <= 0, 0, x)


class LeakyReLU(Layer):
    """A layer that gives `x` where it is positive, and `negative_slope * x` elsewhere.

    >>> nn.LeakyReLU(0.1)({}, [-1.0, 2.0])
    array([-0.1,  2. ])
    """

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = number_within(self, "negative_slope", negative_slope, -np.inf, np.inf)

    def forward(self, context: Context, x: Any) -> Array:
        x = as_real(self, x)
        return np.where(x > 0, x, self.negative_slope * x)


@compiles_on_devices
def sigmoid(x: Any) -> Array:
    """`1 / (1 + exp(-x))`, without overflow. For `tanh`, use NumPy's.

    >>> nn.sigmoid([-1000.0, 0.0, 1000.0])
    array([0. , 0.5, 1. ])
    """
    x = as_real("sigmoid", x)
    small = np.exp(np.where(x > 0, -x, x))
    return np.where(x > 0, 1, small) / (1 + small)


@compiles_on_devices
def silu(x: Any) -> Array:
    """`x * sigmoid(x)`, which is also called swish.

    >>> nn.silu([0.0, 1.0]).round(3)
    array([0.   , 0.731])
    """
    x = as_real("silu", x)
    return x * sigmoid(x)


@compiles_on_devices
def softplus(x: Any) -> Array:
    """`log(1 + exp(x))`, a smooth `relu`, without overflow.

    >>> nn.softplus([0.0, 1000.0]).round(3).tolist()
    [0.693, 1000.0]
    """
    x = as_real("softplus", x)
    return np.where(x > 0, x, 0) + np.log1p(np.exp(np.where(x > 0, -x, x)))


@compiles_on_devices
def gelu(x: Any, approximate: str = "none") -> Array:
    """`x` times the standard normal distribution function at `x`.

    This needs SciPy. With `approximate="tanh"` it is PyTorch's approximation, which does not. In
    float32 it rounds to 0 below about -5.5, as PyTorch's does.

    >>> nn.gelu([-1.0, 0.0, 1.0]).round(3)
    array([-0.159,  0.   ,  0.841])
    """
    x = as_real("gelu", x)
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        reject_option("gelu", "approximate", approximate, 'Pass "none" or "tanh".')
    import_extra("scipy.special", 'gelu without approximate="tanh"', "nn")
    if x.dtype == np.float32:  # `erf` is thrice as fast, and errs by under 1e-6 in the left tail
        return 0.5 * x * (1 + primitive("erf", x * math.sqrt(0.5)))
    return 0.5 * x * primitive("erfc", x * -math.sqrt(0.5))


@compiles_on_devices
def softmax(x: Any, axis: int = -1) -> Array:
    """Probabilities along `axis` that are proportional to `exp(x)`. Mask an entry with `-inf`.

    >>> nn.softmax([0.0, np.log(3), -np.inf])
    array([0.25, 0.75, 0.  ])
    """
    weights = np.exp(_below_peak(as_real("softmax", x), axis))
    return weights / np.sum(weights, axis, keepdims=True)


@compiles_on_devices
def log_softmax(x: Any, axis: int = -1) -> Array:
    """The logarithm of `softmax`, accurate also where that underflows.

    >>> nn.log_softmax([0.0, 1000.0])
    array([-1000.,     0.])
    """
    shifted = _below_peak(as_real("log_softmax", x), axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _below_peak(x: Array, axis: int) -> Array:
    return x - np.max(stop_gradient(x), axis, keepdims=True)
