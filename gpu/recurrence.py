"""The recurrent primitives on cupy arrays. `variants.py` chooses their kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from pyjdiff._ir.program import Shape
from pyjdiff._ir.recurrence import GATES, GRU, HISTORY

from . import variants
from .variants import Variant, as_struct, parts_of

Array = Any


class _Launch(NamedTuple):
    variant: Variant
    kernel: Any
    grid: Shape
    layout: Any


@functools.cache
def _shared_limit(device: int) -> int:
    return cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]


@functools.lru_cache(maxsize=1024)
def _plan(
    is_backward: bool, cell: int, dtype: np.dtype[Any], shape: Shape, strides: Shape, device: int
) -> _Launch:
    """`strides` are in bytes: of the lengths, and then as `Layout` in cells.cuh lists them."""
    (steps, batch, directions), hidden = shape[:3], shape[3] // GATES[cell]
    variant = variants.persistent(cell, dtype, hidden, _shared_limit(device))
    # Every persistent block reads all the weights, which a few steps of many blocks do not repay.
    if variant is None or (steps < 8 and batch > 1024):
        variant = variants.stepwise(cell, dtype, hidden)
        grid: Shape = (*map(parts_of, (batch, hidden), variant.tile), directions)
    else:
        grid = batch, directions
    name = f"{variant.name}_{'backward' if is_backward else 'forward'}"
    kernel = variants.load(variant.source, name, variant.shared[is_backward], device)
    in_elements = [strides[0] // 8, *(stride // dtype.itemsize for stride in strides[1:])]
    return _Launch(variant, kernel, grid, as_struct(steps, batch, directions, *in_elements))


def _run(
    is_backward: bool,
    cell: int,
    strides: Shape,
    before: Sequence[Array],
    weights: Array,
    after: Sequence[Array],
) -> None:
    """The kernel's arrays come `before` and `after` the weights. The first is shaped as gates."""
    shape, dtype, device = before[0].shape, weights.dtype, cupy.cuda.runtime.getDevice()
    variant, kernel, grid, layout = _plan(is_backward, cell, dtype, shape, strides, device)
    block = (variant.threads,)
    if variant.name == "persistent":
        args = layout, *before, cupy.ascontiguousarray(weights), *after
        kernel(grid, block, args, shared_mem=variant.shared[is_backward])
        return
    (sequences, units, padded), (directions, _, hidden) = variant.tile, weights.shape
    by_gate = weights.reshape(directions, GATES[cell], hidden, hidden)
    panels = cupy.zeros((directions, GATES[cell], grid[1] * units, padded), dtype)
    panels[:, :, :hidden, :hidden] = by_gate.swapaxes(2, 3) if is_backward else by_gate
    rows = GATES[cell] if is_backward else 1
    vectors = cupy.zeros((2, directions, grid[0] * sequences, rows, padded), dtype)
    args = layout, *before, panels, *after, vectors
    for launch in range(shape[0] + 1):
        kernel(grid, block, (*args, launch))


def recurrence(
    inputs: Array, state: Array, weights: Array, biases: Array, lengths: Array, cell: int
) -> tuple[Array, ...]:
    rows, hidden, dtype = inputs.shape[:3], weights.shape[2], inputs.dtype
    results = (
        cupy.empty((*rows, hidden), dtype),
        cupy.empty(state.shape, dtype),
        cupy.empty(inputs.shape, dtype),
        cupy.empty((*rows, HISTORY[cell] * hidden), dtype),
    )
    if state.size:
        strides = *lengths.strides, *state.strides, *biases.strides, 0
        before = cupy.ascontiguousarray(inputs), state
        _run(False, cell, strides, before, weights, (biases, lengths, *results))
    return results


def recurrence_pullback(
    gates: Array,
    history: Array,
    d_outputs: Array,
    d_final: Array,
    weights: Array,
    lengths: Array,
    cell: int,
) -> tuple[Array, ...]:
    d_inputs, d_state = cupy.empty(gates.shape, gates.dtype), cupy.empty(d_final.shape, gates.dtype)
    d_products = cupy.empty(gates.shape, gates.dtype) if cell == GRU else None
    if d_final.size:
        strides = *lengths.strides, *d_final.strides, *d_outputs.strides
        before = cupy.ascontiguousarray(gates), cupy.ascontiguousarray(history), d_outputs, d_final
        _run(True, cell, strides, before, weights, (lengths, d_inputs, d_state, d_products))
    return (d_inputs, d_state, d_products) if cell == GRU else (d_inputs, d_state)
