"""Elementwise primitives, views, writes, indexing and reductions."""

import functools
import itertools
import math
from typing import Any

import cupy
import numpy as np

from pyjdiff._base.errors import GuardFailed, UndefinedGradient
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import ArrayType, Shape, Type

from .codegen import C_TYPES
from .lowering import RULES, Lowering, Value, lowers
from .steps import Operand, Pointer
from .views import INDEX, View, constant, iota, new_array, widened

#: Each has a function `op_<name>` in the headers.
ELEMENTWISE = having("elementwise") - {"cast"}
#: As in loops.cuh.
_FAN = 32


def _elementwise(op: str, low: Lowering, type_: ArrayType, *operands: View) -> View:
    return low.apply(op, *operands, dtype=type_.dtype)


def _reduction(fold: str, low: Lowering, _: Type, x: View, axes: Shape) -> View:
    return low.reduce(fold, axes, x)


RULES.update(
    {op: functools.partial(_elementwise, op) for op in ELEMENTWISE},
    literal=lambda low, _, dtype, value: constant(value, dtype),
    iota=lambda low, _, count: iota(count),
    getindex=lambda low, _, elements, index: elements[index],
    stop_gradient=lambda low, _, x: x,
    barrier=lambda low, _, x, name: x,
    cast=lambda low, _, x, dtype: low.cast(x, dtype),
    reshape=lambda low, _, x, shape: low.reshape(x, shape),
    permute=lambda low, _, x, axes: x.permuted(axes),
    broadcast_to=lambda low, _, x, shape: x.broadcast_to(shape),
    slice=lambda low, _, x, start, step, shape: x.region(start, step, shape),
    reduce_sum=functools.partial(_reduction, "Sum"),
    reduce_max=functools.partial(_reduction, "Maximum"),
    reduce_min=functools.partial(_reduction, "Minimum"),
)


def _pieces(x: View, axis: int, sizes: Shape) -> tuple[View, ...]:
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(x.narrowed(axis, start, size) for start, size in zip(starts, sizes))


@lowers("split_axis")
def _split_axis(low: Lowering, _: Type, x: View, axis: int, sizes: Shape) -> Value:
    return _pieces(x, axis, sizes)


@lowers("concatenate")
def _concatenate(low: Lowering, type_: ArrayType, parts: tuple[View, ...], axis: int) -> View:
    whole = new_array(type_.dtype, type_.shape)
    for piece, part in zip(_pieces(whole, axis, tuple(p.shape[axis] for p in parts)), parts):
        low.assign(piece, part, is_piece=True)
    return whole


@lowers("set_slice")
def _set_slice(low: Lowering, _: Type, x: View, v: View, start: Shape, step: Shape) -> View:
    x = low.overwritable(x, v)
    low.assign(x.region(start, step, v.shape), v)
    return x


@lowers("add_slice")
def _add_slice(low: Lowering, _: Type, x: View, v: View, start: Shape, step: Shape) -> View:
    x = low.overwritable(x, v)
    region = x.region(start, step, v.shape)
    low.loop(v.shape, "op_add({0}, {1})", [region, v], region)
    return x


# Checks


@lowers("guard")
def _guard(low: Lowering, _: Type, x: View, expected: View) -> Value:
    low.check(GuardFailed, "differ({0}, {1})", x, expected)
    return ()


@lowers("check_defined")
def _check_defined(low: Lowering, _: Type, x: View, fails: View, reason: int) -> View:
    low.check(UndefinedGradient, "{0}", fails)
    return x


# Indexing. An index out of range sets its flag and counts as 0, where CuPy would wrap it around.


def _distance(x: View, count: int) -> str:
    """Of the element that operands 0 to `count - 1` index. Operand `count` is the flag."""
    axes = enumerate(zip(x.shape[:count], x.strides))
    return " + ".join(f"place({{{i}}}, {size}, {{{count}}}) * {by}" for i, (size, by) in axes)


def _distances(low: Lowering, x: View, indices: tuple[View, ...]) -> View:
    return low.compute(_distance(x, len(indices)), INDEX, *indices, low.flag(IndexError))


@lowers("gather")
def _gather(low: Lowering, type_: ArrayType, x: View, indices: tuple[View, ...]) -> View:
    count = len(indices)
    if not x.size:
        _distances(low, x, indices)
        return constant(0, x.dtype, type_.shape)
    x = low.stored(x)
    first = Pointer(View(x.buffer, x.shape[count:], x.strides[count:], x.offset))
    spread = [index.expanded(-1, len(x.shape) - count) for index in indices]
    code = f"{{{count + 1}}}[{_distance(x, count)}]"
    return low.compute(code, x.dtype, *spread, low.flag(IndexError), first)


def _tree_of_sums(low: Lowering, rows: View, writes: str, sorted_by: list[Pointer]) -> View:
    """The nodes that `add_run` in loops.cuh climbs. Each level is a launch."""
    width, sizes = rows.shape[1], [rows.shape[0]]
    while sizes[-1] > _FAN:
        sizes.append(-(-sizes[-1] // _FAN))
    nodes, below = new_array(widened(rows.dtype), (sum(sizes[1:]), width)), rows
    for height, level in enumerate(_pieces(nodes, 0, tuple(sizes[1:]))):
        if height:
            code = f"higher_node({{2}}, {width}, {_FAN**height}, {writes}, {{3}})"
        else:
            total = C_TYPES[nodes.dtype]
            code = f"lowest_node<{total}>({{2}}, {rows.strides[0]}, {writes}, {{3}})"
        operands = Pointer(below.narrowed(0, 0, 1)), iota(level.shape[0]).expanded(-1)
        low.loop(level.shape, code, [*sorted_by, *operands], below := level)
    return nodes


def _scatter(
    adds: bool, low: Lowering, _: Type, x: View, indices: tuple[View, ...], v: View
) -> View:
    """The writes are sorted by place. A thread adds at most `_FAN` terms at each level."""
    x, count = low.overwritable(x, v, *indices), indices[0].size
    places = low.reshape(_distances(low, x, indices), (count,))
    if not (x.size and count):
        return x
    width = math.prod(x.shape[len(indices) :])
    rows = low.stored(low.reshape(v, (count, width)))
    order = argsort(low, places) if count > 1 else low.stored(iota(1))
    sorted_by = [Pointer(view.narrowed(0, 0, 1)) for view in (places, order)]
    writes = f"Writes{{{{{{0}}, {{1}}, {count}}}}}"
    operands: list[Operand] = [
        *sorted_by,
        Pointer(View(x.buffer, (width,), (1,)), is_written=True),
        Pointer(rows.narrowed(0, 0, 1)),
        iota(count).expanded(-1),
    ]
    if adds:
        tree = f"(const {C_TYPES[widened(x.dtype)]} *)nullptr"
        if count > _FAN:
            nodes, tree = _tree_of_sums(low, rows, writes, sorted_by), "{5}"
            operands.append(Pointer(nodes.narrowed(0, 0, 1)))
        code = f"add_run({{2}}, {{3}}, {rows.strides[0]}, {tree}, {width}, {writes}, {{4}})"
    else:
        code = f"write_last({{2}}, {{3}}, {rows.strides[0]}, {writes}, {{4}})"
    low.loop((count, width), code, operands)
    return x


RULES.update(
    scatter=functools.partial(_scatter, False), scatter_add=functools.partial(_scatter, True)
)


def argsort(low: Lowering, x: View) -> View:
    def order(keys: Any) -> list[Any]:
        return [cupy.argsort(keys, axis=-1, kind="stable")]

    x = low.cast(x, np.dtype(np.uint8)) if x.dtype.kind == "b" else x
    return low.call(order, [x], ArrayType(INDEX, x.shape))[0]


RULES.update(argsort=lambda low, _, x: argsort(low, x))


@lowers("true_positions")
def _true_positions(low: Lowering, _: Type, mask: View, count: int) -> View:
    found = low.reduce_code("Sum", [0], "(long long){0}", INDEX, mask)
    low.check(GuardFailed, f"{{0}} != {count}", found)
    if not 0 < count <= mask.size:
        return constant(0, INDEX, (count,))
    return argsort(low, low.apply("invert", mask)).narrowed(0, 0, count)


@lowers("cumulative_sum")
def _cumulative_sum(low: Lowering, _: Type, x: View, axis: int) -> View:
    wide = low.cast(x, widened(x.dtype) if x.dtype.kind in "fc" else INDEX)
    type_ = ArrayType(wide.dtype, x.shape)
    return low.cast(low.call(lambda a: [cupy.cumsum(a, axis=axis)], [wide], type_)[0], x.dtype)


@lowers("fft")
def _fft(low: Lowering, type_: ArrayType, z: View, sign: int) -> View:
    def transform(a: Any) -> list[Any]:
        return [cupy.fft.fft(a) if sign < 0 else cupy.fft.ifft(a, norm="forward")]

    return z if z.shape[-1] == 1 else low.call(transform, [z], type_)[0]
