"""Dense, Embedding, Dropout and Flatten."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pyjdiff._base.errors import explain
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.draws import can_draw_for_members, draw_for_members
from pyjdiff._ir.program import Shape
from pyjdiff._numpy.indexing import getitem
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import freeze
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import (
    Array,
    as_operand,
    check_generator,
    float_dtype,
    shape_of,
)
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import (
    as_real,
    first_invalid,
    number_within,
    positive_integer,
    reject_option,
)
from pyjdiff.nn._parameter import Parameter, uniform


class Dense(Layer):
    """`x @ weight.T + bias` on the last axis: PyTorch's `Linear`.

    `out_features` is the width of the output. That of the input is read in `init`.

    >>> layer, x = nn.Dense(2), np.ones((5, 3))
    >>> params = layer.init(np.random.default_rng(0), x)
    >>> params["weight"].shape, params["bias"].shape, layer(params, x).shape
    ((2, 3), (2,), (5, 2))
    """

    def __init__(self, out_features: int, bias: bool = True) -> None:
        self.out_features = positive_integer(self, "out_features", out_features)
        if not isinstance(bias, (bool, np.bool_)):
            way_out = "Pass only the width of the output: init reads that of the input."
            reject_option(self, "bias", bias, way_out, TypeError)
        self.bias = bias

    def parameters(self, x: Any) -> dict[str, Parameter]:
        if not (shape := shape_of(x)):
            self._fail("was given an input of shape ().", "Give it a last axis of features.")
        shapes = {"weight": (self.out_features, shape[-1]), "bias": (self.out_features,)}
        names = ("weight", "bias") if self.bias else ("weight",)
        return {name: uniform(shapes[name], shape[-1], float_dtype(x)) for name in names}

    def _check_input(self, params: Any, x: Any) -> None:
        self._check_width(params, "weight", x)

    def forward(self, context: Context, x: Any) -> Array:
        x, arrays = as_operand(x), context.params
        self._hint_width(self.out_features)
        *leading, width = x.shape
        y = x.reshape(math.prod(leading), width) @ arrays["weight"].T  # one product, not a batch
        return (y + arrays["bias"] if self.bias else y).reshape(*leading, self.out_features)


class Embedding(Layer):
    """The rows of a learned table, `weight`, for integers of any shape.

    The table has `num_embeddings` rows of width `embedding_dim`, and starts standard normal. Row
    `padding_idx` starts at zero and gets no gradient. A negative index is an error.

    Indices say nothing of precision, so the table has the given `dtype`, and the layers after it
    follow that. Pass `"float64"` for a network in double precision.

    >>> layer, words = nn.Embedding(1000, 8), np.array([[4, 17, 4]])
    >>> y = layer(layer.init(np.random.default_rng(0), words), words)
    >>> y.shape, y.dtype
    ((1, 3, 8), dtype('float32'))
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.num_embeddings = positive_integer(self, "num_embeddings", num_embeddings)
        self.embedding_dim = positive_integer(self, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            number_within(self, "padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
            padding_idx = operator.index(padding_idx) % num_embeddings
        self.padding_idx, self.dtype = padding_idx, np.dtype(dtype).name
        if self.dtype not in ("float32", "float64"):
            cause = f"Embedding was given dtype={self.dtype}."
            raise TypeError(explain(cause, "Pass float32 or float64."))

    def parameters(self, x: Any) -> dict[str, Parameter]:
        shape = self.num_embeddings, self.embedding_dim
        return {"weight": Parameter(shape, self._draw, np.dtype(self.dtype))}

    def _draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        table = intercept(rng.standard_normal)(shape)
        if self.padding_idx is None:
            return table
        return np.where(np.arange(shape[0])[:, None] == self.padding_idx, 0, table)

    def forward(self, context: Context, x: Any) -> Array:
        x, table = as_operand(x), context.params["weight"]
        if x.dtype.kind not in "iu":
            self._fail(f"was given {x.dtype} indices.", "Pass integers.", TypeError)
        x = x.astype(np.int64, copy=False)
        if (outside := first_invalid(x, (x >= 0) & (x < len(table)))) is not None:
            cause = f"has a table of shape {table.shape}, and was given the index {outside}."
            self._fail(cause, f"Pass indices from 0 to {len(table) - 1}.", IndexError)
        self._hint_width(self.embedding_dim)
        rows = getitem(table, x)
        if self.padding_idx is None:
            return rows
        return np.where((x == self.padding_idx)[..., None], stop_gradient(rows), rows)


class Dropout(Layer):
    """In `train`, zeroes each element with probability `p`, and divides the rest by `1 - p`.

    `train` needs an `rng`, from which a compiled function draws a new mask on every call. Under
    `vmap` each member gets its own mask; with `jit` too, `rng` must then be an argument. Like any
    random draw, it is refused inside `pjd.scan`, `pjd.cond` and `pjd.while_loop`.

    >>> y, _ = nn.Dropout(0.5).train({}, np.ones(100), rng=np.random.default_rng(0))
    >>> np.unique(y), nn.Dropout(0.5)({}, np.ones(2))
    (array([0., 2.]), array([1., 1.]))
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = freeze(number_within(self, "p", p, 0, 1), "Dropout's p")

    def forward(self, context: Context, x: Any) -> Array:
        return self._dropped(x, context.rng) if context.training else as_real(self, x)

    def _dropped(self, x: Any, rng: np.random.Generator | None) -> Array:
        x = as_real(self, x)
        if self.p == 0:
            return x
        check_generator(self._title(), rng)
        assert rng is not None
        if CURRENT.tape is not None and CURRENT.tape.mode.shapes_only:
            return x
        if CURRENT.tape is not None and can_draw_for_members(CURRENT.tape):
            kept = draw_for_members(CURRENT.tape, rng.random, x.shape, np.float32) >= self.p
        else:
            kept = intercept(rng.random)(x.shape, np.float32) >= self.p
        return np.where(kept, x * (1 / (1 - self.p) if self.p < 1 else 0.0), 0)


class Flatten(Layer):
    """Joins the axes from `start_axis` on into one.

    >>> nn.Flatten()({}, np.ones((5, 3, 4))).shape
    (5, 12)
    """

    def __init__(self, start_axis: int = 1) -> None:
        self.start_axis = operator.index(start_axis)

    def forward(self, context: Context, x: Any) -> Array:
        x = as_operand(x)
        if not -x.ndim <= self.start_axis < x.ndim:
            cause = f"was given an input of shape {x.shape}, which has no axis {self.start_axis}."
            self._fail(cause, "Add a batch axis, or choose another start_axis.")
        return x.reshape(*x.shape[: self.start_axis], math.prod(x.shape[self.start_axis :]))
