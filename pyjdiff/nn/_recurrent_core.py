"""What recurrent layers and cells share: their parameters, their states, and one fused layer.

A layer is one matrix product, which projects every step of the input for both directions, and one
`recurrence` primitive. Its gradient is one `recurrence_pullback` and a product each for the input
and the two weights, of which those that nothing reads are dropped. An unused output or state has a
symbolic zero for its gradient. In both kernels, each thread takes some sequences in one direction
through all their steps. On cupy arrays they are CUDA kernels.

`vmap` with shared weights runs the same kernels on a larger batch, and `vmap` over weights runs
them for one member after another. `jvp` and higher derivatives are those of the same steps written
as a `scan` (`julia/nn/references.jl`).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._base.source import NOWHERE
from pyjdiff._ir import recurrence as _recurrence
from pyjdiff._ir.program import IR, ArrayType, Shape, Statement, TupleType, Type, type_of
from pyjdiff._ir.recurrence import GATES, HISTORY, LSTM, STATES
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.tape import CURRENT, bind, bind_known, value_of
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.running.executable import load
from pyjdiff.nn._inputs import Array, Arrays, float_dtype
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._operands import as_real, positive_integer, reject_option
from pyjdiff.nn._parameter import Parameter, uniform


def _recurrence_value(values: Sequence[Any], cell: int, result: TupleType) -> tuple[Any, ...]:
    """The primitive's value, from Julia. What only its gradient reads is not computed."""
    count, wanted = len(values), TupleType(result.elements[:2])
    statements = (
        *(Statement("input", (), (), type_of(value), NOWHERE) for value in values),
        Statement("recurrence", tuple(range(count)), (cell,), result, NOWHERE),
        *(Statement("getindex", (count,), (i,), result.elements[i], NOWHERE) for i in (0, 1)),
        Statement("tuple", (count + 1, count + 2), (), wanted, NOWHERE),
    )
    return (*load(IR(statements, count + 3, wanted))(*values), *map(_unread, result.elements[2:]))


def _unread(type_: Type) -> Any:
    assert isinstance(type_, ArrayType)
    return np.broadcast_to(np.zeros((), type_.dtype), type_.shape)


def _recur(cell: int, *arrays: Array) -> tuple[Array, Array]:
    """The outputs and the final state of the `recurrence` primitive."""
    operands = [operand(array) for array in arrays]
    if CURRENT.tape is not None and CURRENT.tape.mode.shapes_only:
        results = bind("recurrence", [CURRENT.tape.read(value) for value in operands], cell)
    else:
        inputs, state, weights = arrays[:3]
        outputs, history = ((*inputs.shape[:3], n * weights.shape[2]) for n in (1, HISTORY[cell]))
        shapes = outputs, state.shape, inputs.shape, history
        result = TupleType(tuple(ArrayType(inputs.dtype, shape) for shape in shapes))
        value = _recurrence_value([value_of(value) for value in operands], cell, result)
        results = bind_known("recurrence", operands, value, cell)
    return wrap(bind("getindex", (results,), 0)), wrap(bind("getindex", (results,), 1))


def checked_flag(owner: object, name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        way_out = "Pass True or False. The first argument is the hidden width, not the input's."
        reject_option(owner, name, value, way_out, TypeError)
    return bool(value)


def elman_cell(owner: object, nonlinearity: Any) -> int:
    if nonlinearity not in ("tanh", "relu"):
        reject_option(owner, "nonlinearity", nonlinearity, 'Pass "tanh" or "relu".')
    return _recurrence.TANH if nonlinearity == "tanh" else _recurrence.RELU


class Recurrent(Layer):
    _cell: int
    _parameter_names = r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?"

    def __init__(self, hidden_size: int, bias: bool = True) -> None:
        self.hidden_size = positive_integer(self, "hidden_size", hidden_size)
        self.bias = checked_flag(self, "bias", bias)

    def _cell_parameters(self, x: Any, width: int, suffix: str) -> dict[str, Parameter]:
        rows = GATES[self._cell] * self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, width)}
        shapes["weight_hh"] = rows, self.hidden_size
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        dtype = float_dtype(x)
        return {k + suffix: uniform(shape, self.hidden_size, dtype) for k, shape in shapes.items()}

    def _state_parts(self, state: Any, shape: Shape, axes: str, x_shape: Shape) -> list[Array]:
        """`h`, and for an LSTM `c`, each of `shape`; or nothing, for a state of zeros."""
        if state is None:
            return []
        is_pair = isinstance(state, (tuple, list)) and len(state) == 2
        if self._cell == LSTM and not is_pair:
            given = f"an array of shape {state.shape}" if hasattr(state, "shape") else "no pair"
            cause = f"needs a pair (h, c) of shape {shape} as its state, and was given {given}."
            self._fail(cause, "Pass the state that it returned, or None for zeros.", TypeError)
        parts = [as_real(self, part) for part in (state if self._cell == LSTM else [state])]
        for part in parts:
            if part.shape != shape:
                self._fail(
                    f"needs a state of shape {shape} for an input of shape {x_shape}, and was "
                    f"given one of shape {part.shape}.",
                    f"The axes of a state are ({axes}). Pass None for zeros.",
                )
        return parts

    def _run_layer(
        self, arrays: Arrays, suffixes: Sequence[str], x: Array, state: list[Array], lengths: Array
    ) -> tuple[Array, list[Array]]:
        """One layer on (steps, batch, width), with each part of the state (directions, batch, H).

        There is a suffix of the parameters' names for each direction.
        """
        (steps, batch, width), hidden = x.shape, self.hidden_size
        directions, rows = len(suffixes), GATES[self._cell] * hidden
        dtype = np.result_type(*(a.dtype for a in (x, *state, *arrays.values())))

        def joined(*names: str, shape: Shape) -> Array:
            parts = [arrays[name + suffix] for name in names for suffix in suffixes]
            whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
            return whole.astype(dtype, copy=False).reshape(shape)

        # Both directions project the input in one product.
        projection = joined("weight_ih", shape=(directions * rows, width))
        inputs = x.astype(dtype, copy=False).reshape(steps * batch, width) @ projection.T
        if state:
            start = np.concatenate(state, axis=2).astype(dtype, copy=False).transpose(1, 0, 2)
        else:
            start = np.zeros((batch, directions, STATES[self._cell] * hidden), dtype)
        shape = 2, directions, rows
        outputs, final = _recur(
            self._cell,
            inputs.reshape(steps, batch, directions, rows),
            start,
            joined("weight_hh", shape=(directions, rows, hidden)),
            joined("bias_ih", "bias_hh", shape=shape) if self.bias else np.zeros(shape, dtype),
            lengths,
        )
        final = final.transpose(1, 0, 2)
        parts = [final[..., i * hidden : (i + 1) * hidden] for i in range(STATES[self._cell])]
        return outputs.reshape(steps, batch, directions * hidden), parts

    def _as_state(self, parts: list[Array]) -> Any:
        return tuple(parts) if self._cell == LSTM else parts[0]
