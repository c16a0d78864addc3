"""RNN, GRU and LSTM over whole sequences, and their cells, for loops that the user writes."""

from typing import Any

import numpy as np

from pyjdiff._ir import recurrence as _recurrence
from pyjdiff._ir.program import Shape
from pyjdiff.nn._basic import Dropout
from pyjdiff.nn._context import Context
from pyjdiff.nn._inputs import (
    Array,
    Arrays,
    as_operand,
    check_generator,
    describe,
    shape_of,
)
from pyjdiff.nn._layer import entry_point
from pyjdiff.nn._operands import (
    as_real,
    first_invalid,
    is_zero,
    number_within,
    positive_integer,
    reject_option,
)
from pyjdiff.nn._parameter import Parameter
from pyjdiff.nn._recurrent_core import Recurrent, checked_flag, elman_cell
from pyjdiff.nn._running import Run

_AXES = {"TNC": "(steps, batch, features)", "NTC": "(batch, steps, features)"}


class _SequenceLayer(Recurrent):
    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        layout: str = "TNC",
        bias: bool = True,
    ) -> None:
        super().__init__(hidden_size, bias)
        self.num_layers = positive_integer(self, "num_layers", num_layers)
        self.bidirectional = checked_flag(self, "bidirectional", bidirectional)
        self.dropout = number_within(self, "dropout", dropout, 0, 1)
        if layout not in tuple(_AXES):
            way_out = 'Pass "TNC" (steps first) or "NTC" (batch first).'
            reject_option(self, "layout", layout, way_out)
        self.layout = layout

    @entry_point
    def __call__(  # type: ignore[override]
        self,
        params: Arrays,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, Any]:
        """The last layer's output at every step, and the final state of every layer.

        `x` is in the layer's layout, or one sequence (steps, features), or a list of steps. `state`
        is (layers * directions, batch, hidden) in either layout, and a pair of those for an LSTM.
        A sequence stops at its entry of `lengths`, and its later outputs are zero. Dropout between
        layers is drawn from `rng`, and there is none without it.
        """
        options = {"state": state, "lengths": lengths, "return_state": True}
        return Run(self, rng is not None, rng)(self, params, x, None, options)[0]

    def forward(
        self,
        context: Context,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        return_state: bool = False,
    ) -> Any:
        rng = context.rng if context.training else None
        drops = context.training and self.num_layers > 1 and not is_zero(self.dropout)
        if drops or rng is not None:
            check_generator(self._title(), rng)
        y, state = self._run(context.params, x, state, lengths, rng)
        return (y, state) if return_state else y

    def _check_input(self, params: Any, x: Any) -> None:
        self._input_shape(x)
        self._check_width(params, "weight_ih_l0", x)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def parameters(self, x: Any) -> dict[str, Parameter]:
        width = self._input_shape(x)[-1]
        found: dict[str, Parameter] = {}
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                found |= self._cell_parameters(x, width, suffix)
            width = self.hidden_size * (1 + self.bidirectional)
        return found

    def _input_shape(self, x: Any) -> Shape:
        x = describe(x)
        for position, step in enumerate(x if isinstance(x, (list, tuple)) else ()):
            if (shape := shape_of(step)) != shape_of(x[0]):
                cause = f"was given a first step of shape {shape_of(x[0])}, and step {position} of "
                self._fail(f"{cause}shape {shape}.", "Pad the sequences, and pass their lengths.")
        if len(shape := shape_of(x)) not in (2, 3):
            self._fail(
                f"was given an input of shape {shape}.",
                f"Pass {_AXES[self.layout]}, (steps, features) for one sequence, or a list.",
            )
        return shape

    def _run(
        self, arrays: Arrays, x: Any, state: Any, lengths: Any, rng: np.random.Generator | None
    ) -> tuple[Array, Any]:
        x_shape, is_list = self._input_shape(x), isinstance(describe(x), (list, tuple))
        x, is_batch = as_real(self, x), len(x_shape) == 3
        is_batch_first = is_batch and self.layout == "NTC"
        if is_batch_first and not is_list:
            x = x.swapaxes(0, 1)
        x = x if is_batch else x[:, None]
        (steps, batch, _), directions, hidden = x.shape, 1 + self.bidirectional, self.hidden_size
        lengths = self._checked_lengths(lengths, steps, (batch,) * is_batch, x_shape, is_list)
        state_shape = (self.num_layers * directions, *(batch,) * is_batch, hidden)
        axes = f"layers * directions, {'batch, ' * is_batch}hidden"
        starts = [
            part.reshape(self.num_layers, directions, batch, hidden)
            for part in self._state_parts(state, state_shape, axes, x_shape)
        ]
        finals = []
        for layer in range(self.num_layers):
            if layer and rng is not None:
                x = Dropout(self.dropout)._dropped(x, rng)
            start = [part[layer] for part in starts]
            x, final = self._run_layer(arrays, self._suffixes(layer), x, start, lengths)
            finals.append(final)
        why = f"is bidirectional, and two directions double the width, to {2 * hidden}."
        self._hint_width(x.shape[2], hidden if self.bidirectional else None, why)
        y = x[:, 0] if not is_batch else x.swapaxes(0, 1) if is_batch_first else x
        return y, self._as_state([np.concatenate(p).reshape(state_shape) for p in zip(*finals)])

    def _checked_lengths(
        self, lengths: Any, steps: int, shape: Shape, x_shape: Shape, is_list: bool
    ) -> Array:
        """`lengths` of `shape`, which is () for one sequence, as a vector of int64."""
        if lengths is None:
            return np.full(shape or 1, steps, np.int64)
        lengths = as_operand(lengths)
        if lengths.shape != shape:
            way_out = "Pass one length for each sequence."
            if shape and lengths.shape == (steps,) and not is_list:
                other = "NTC" if self.layout == "TNC" else "TNC"
                way_out = f'If the input is {_AXES[other]}, make the layer with layout="{other}".'
            reading = f"{self.layout}, {_AXES[self.layout]}" if shape else "one sequence"
            self._fail(
                f"reads an input of shape {x_shape} as {'a list of steps' if is_list else reading}"
                f", so it needs lengths of shape {shape}, and was given shape {lengths.shape}.",
                way_out,
            )
        if lengths.dtype.kind not in "iu" and lengths.size:
            self._fail(f"was given lengths of dtype {lengths.dtype}.", "Pass integers.", TypeError)
        lengths = lengths.astype(np.int64).reshape(shape or 1)
        if (wrong := first_invalid(lengths, (lengths >= 0) & (lengths <= steps))) is not None:
            self._fail(
                f"was given the length {wrong}, among lengths of shape {shape}, for an input of "
                f"shape {x_shape}, which has {steps} steps.",
                f"Pass lengths from 0 to {steps}.",
            )
        return lengths


class RNN(_SequenceLayer):
    """`h = tanh(W_ih x + b_ih + W_hh h + b_hh)` at each step of whole sequences.

    `nonlinearity` is `"tanh"` or `"relu"`. The other options and the call are those of `LSTM`, with
    one array as the state.

    >>> layer, x = nn.RNN(5), np.ones((7, 3))  # one sequence of 7 steps
    >>> y, h = layer(layer.init(np.random.default_rng(0), x), x)
    >>> y.shape, h.shape
    ((7, 5), (1, 5))
    """

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        layout: str = "TNC",
        bias: bool = True,
        nonlinearity: str = "tanh",
    ) -> None:
        super().__init__(hidden_size, num_layers, bidirectional, dropout, layout, bias)
        self._cell, self.nonlinearity = elman_cell(self, nonlinearity), nonlinearity


class GRU(_SequenceLayer):
    """Gated recurrent units, with PyTorch's equations and order of gates: reset, update, new.

    The options and the call are those of `LSTM`, with one array as the state.

    >>> layer, x = nn.GRU(5, layout="NTC"), np.ones((4, 7, 3))  # batch, steps, features
    >>> y, h = layer(layer.init(np.random.default_rng(0), x), x)
    >>> y.shape, h.shape
    ((4, 7, 5), (1, 4, 5))
    """

    _cell = _recurrence.GRU


class LSTM(_SequenceLayer):
    """Long short-term memory over whole sequences, with the state `(h, c)`.

    It has PyTorch's equations, order of gates (input, forget, cell, output), names and shapes, so
    the `state_dict` of the same layer is its `params`. PyTorch's `proj_size` is not supported, and
    its `weight_hr` parameters are refused.

    >>> x = np.ones((7, 4, 3))  # steps, batch, features
    >>> layer = nn.LSTM(5, num_layers=2, bidirectional=True)
    >>> params = layer.init(np.random.default_rng(0), x)
    >>> y, (h, c) = layer(params, x, lengths=[7, 2, 5, 7])
    >>> y.shape, h.shape
    ((7, 4, 10), (4, 4, 5))

    Options
    -------

    - `hidden_size` is the width of the state, and of each direction's output.
    - Each of the `num_layers` reads the outputs of the one before.
    - If `bidirectional`, a second direction runs backwards. Its outputs follow the first's on the
      last axis.
    - `dropout` is the probability of zeroing an output of any layer but the last.
    - `layout` is `"TNC"` for (steps, batch, features), or `"NTC"` for (batch, steps, features).
    - `bias` says whether there are `bias_ih` and `bias_hh`.

    Calling
    -------

    `y, state = layer(params, x, state=None, lengths=None, rng=None)`

    - `x` is an array in the layer's layout; one sequence, (steps, features); or a list of steps,
      each (batch, features) or (features,). There may be 0 features. `y` is always an array, in the
      layout.
    - `state` is (layers * directions, batch, hidden) in either layout, without the batch axis for
      one sequence. An LSTM takes and returns a pair of those. `None` is zeros.
    - `lengths` has an integer from 0 to the number of steps for each sequence, in any order, or is
      one integer for one sequence. Under `jit`, new lengths need no new trace.
    - There is dropout only if `rng`, a NumPy generator, is given. `train` needs it.

    With `lengths`, the second direction starts at each sequence's own last step, the final state is
    the one at its own end, and outputs beyond that are zero. The padding reaches no value and no
    gradient, even if it is NaN; but NaN there makes the gradient much slower than any finite
    padding does.

    The result has the dtype that the input, the state and the parameters promote to. `jvp`, and
    derivatives above the first, are several times slower than the gradient.

    In a `Sequential`, in `train` and in `Context.call`, the output is `y` alone. The last two take
    the keywords `state` and `lengths`, and with `return_state=True` the output is `(y, state)`.
    """

    _cell = _recurrence.LSTM


class _Cell(Recurrent):
    @entry_point
    def __call__(self, params: Arrays, x: Any, state: Any = None) -> Any:  # type: ignore[override]
        """The next state, `h` or for an LSTM `(h, c)`. `x` is (batch, features) or (features,)."""
        options = {"state": state, "return_state": True}
        return Run(self, False, None)(self, params, x, None, options)[0][1]

    def forward(
        self, context: Context, x: Any, state: Any = None, return_state: bool = False
    ) -> Any:
        parts = self._step(context.params, x, state)
        return (parts[0], self._as_state(parts)) if return_state else parts[0]

    def _check_input(self, params: Any, x: Any) -> None:
        self._check_width(params, "weight_ih", x)

    def parameters(self, x: Any) -> dict[str, Parameter]:
        if len(shape := shape_of(x)) not in (1, 2):
            way_out = "Pass one step, as (batch, features) or (features,)."
            self._fail(f"was given an input of shape {shape}.", way_out)
        return self._cell_parameters(x, shape[-1], "")

    def _step(self, arrays: Arrays, x: Any, state: Any) -> list[Array]:
        x = as_real(self, x)
        batch = len(x) if x.ndim == 2 else 1
        shape, axes = (*x.shape[:-1], self.hidden_size), "batch, " * (x.ndim - 1) + "hidden"
        parts = self._state_parts(state, shape, axes, x.shape)
        start = [part.reshape(1, batch, self.hidden_size) for part in parts]
        step, lengths = x.reshape(1, batch, x.shape[-1]), np.ones(batch, np.int64)
        self._hint_width(self.hidden_size)
        return [p.reshape(shape) for p in self._run_layer(arrays, [""], step, start, lengths)[1]]


class RNNCell(_Cell):
    """One step of `RNN`, which is called as `GRUCell` is.

    >>> cell, x = nn.RNNCell(5, nonlinearity="relu"), np.ones(3)
    >>> cell(cell.init(np.random.default_rng(0), x), x).shape
    (5,)
    """

    def __init__(self, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        super().__init__(hidden_size, bias)
        self._cell, self.nonlinearity = elman_cell(self, nonlinearity), nonlinearity


class GRUCell(_Cell):
    """One step of `GRU`: `cell(params, x, state=None)` returns the next `h`.

    `x` is (batch, features) or (features,). A cell works in a Python loop and in `pjd.scan`. A
    layer is faster where it fits, since a cell copies its weights at every step. In `Context.call`,
    pass the keyword `state`; with `return_state=True` the output is `(h, state)`.

    >>> cell, x = nn.GRUCell(5), np.ones((7, 4, 3))
    >>> params, h = cell.init(np.random.default_rng(0), x[0]), None
    >>> for step in x:
    ...     h = cell(params, step, h)
    >>> h.shape
    (4, 5)
    """

    _cell = _recurrence.GRU


class LSTMCell(_Cell):
    """One step of `LSTM`, which is called as `GRUCell` is, with the state `(h, c)`.

    >>> cell, x = nn.LSTMCell(5), np.ones((4, 3))
    >>> params = cell.init(np.random.default_rng(0), x)
    >>> h, c = cell(params, x, cell(params, x))
    >>> h.shape, c.shape
    ((4, 5), (4, 5))
    """

    _cell = _recurrence.LSTM
