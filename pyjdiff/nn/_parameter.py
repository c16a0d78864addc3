"""How a layer declares what it learns."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._capture.callees import intercept
from pyjdiff._ir.program import Shape
from pyjdiff.nn._inputs import Array, as_operand, default_dtype


class Parameter(NamedTuple):
    """An array that a `Layer` learns, as its method `parameters` declares it.

    - `shape` is a tuple. Every call of the layer checks the array that it is given against it.
    - `init` is the starting value: a number or an array, which is broadcast to `shape`, or a
      function `init(rng, shape)` of a NumPy generator.
    - `dtype` is by default float64 if the layer's input holds float64, and else float32, as for
      an input of indices.

    >>> class Affine(nn.Layer):
    ...     def parameters(self, x):
    ...         return {
    ...             "gain": nn.Parameter(x.shape[-1:], lambda rng, shape: rng.random(shape)),
    ...             "shift": nn.Parameter((), 0.5),
    ...         }
    ...     def forward(self, context, x):
    ...         return x * context.params["gain"] + context.params["shift"]
    >>> params = Affine().init(np.random.default_rng(0), np.ones((4, 3), np.float32))
    >>> params["gain"].shape, params["shift"]
    ((3,), array(0.5, dtype=float32))
    """

    shape: Shape
    init: Any
    dtype: Any = None


def uniform(shape: Shape, fan_in: int, dtype: np.dtype[Any]) -> Parameter:
    """Uniform within 1 / sqrt(fan_in) of zero, as PyTorch starts most layers."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return Parameter(shape, lambda rng, shape: intercept(rng.uniform)(-bound, bound, shape), dtype)


def completed(title: str, parameter: Any, x: Any) -> Parameter:
    """What a user's layer has declared for the input `x`, checked and with its dtype."""
    if not isinstance(parameter, Parameter):
        cause = f"{title} is declared as a {type(parameter).__name__}."
        raise TypeError(explain(cause, "Declare it as nn.Parameter(shape, init)."))
    shape, init, dtype = parameter
    try:
        shape = tuple(map(operator.index, shape if isinstance(shape, (tuple, list)) else [shape]))
    except TypeError:
        cause = f"{title} is declared with the shape {shape!r}."
        raise TypeError(explain(cause, "Give nn.Parameter a tuple of integers first.")) from None
    dtype = default_dtype(x) if dtype is None else np.dtype(dtype)
    if dtype.char not in "fdFD":
        cause = f"{title} is declared as {dtype}, which cannot have a gradient."
        raise TypeError(explain(cause, "Use float32 or float64, or make it a buffer."))
    return Parameter(shape, init, dtype)


def drawn(title: str, parameter: Parameter, rng: np.random.Generator) -> Array:
    shape, init, dtype = parameter
    value = as_operand(intercept(init)(rng, shape) if callable(init) else init)
    # One draw for a whole array would start all its elements alike.
    fits = value.shape == shape if callable(init) else _broadcasts(value.shape, shape)
    if not fits or not np.can_cast(value.dtype, dtype, "same_kind"):
        cause = (
            f"{title} is declared as {dtype} of shape {shape}, and its init gives {value.dtype} "
            f"of shape {value.shape}."
        )
        raise ValueError(explain(cause, "Make the init agree with the shape and the dtype."))
    return np.broadcast_to(value, shape).astype(dtype, order="C")


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1]))
