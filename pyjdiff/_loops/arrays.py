"""Operations on arrays as loops over their elements. Sizes may be known only when the loop runs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._loops.emitter import Emitter, difference
from pyjdiff._loops.values import (
    INT,
    Array,
    DType,
    Lazy,
    Memory,
    Number,
    Order,
    Raises,
    Room,
    Scalar,
    Unsupported,
    Value,
    View,
    bounds_of,
    dtype_of,
    is_array,
    is_static,
    shape_of,
)

Shape = tuple[Scalar, ...]
Index = Sequence[Scalar]


def is_one(size: Scalar) -> bool:
    return type(size) is int and size == 1


def are_equal(xs: Sequence[Scalar], ys: Sequence[Scalar]) -> bool:
    """Whether these integers are known to be."""
    return len(xs) == len(ys) and all(difference(x, y) == 0 for x, y in zip(xs, ys))


def size_of(e: Emitter, shape: Shape) -> Scalar:
    return functools.reduce(e.times, shape, 1)


def dense_view(e: Emitter, memory: Memory, shape: Shape, offset: Scalar = 0) -> View:
    return View(
        memory, offset, shape, tuple(size_of(e, shape[axis + 1 :]) for axis in range(len(shape)))
    )


def has_dense_strides(e: Emitter, x: View) -> bool:
    wanted = dense_view(e, x.memory, x.shape).strides
    return all(is_one(n) or difference(a, b) == 0 for n, a, b in zip(x.shape, x.strides, wanted))


def is_dense(e: Emitter, x: View) -> bool:
    """Whether it is known to lie by rows with no gaps, here and in NumPy."""
    return has_dense_strides(e, x) and x.memory.order is Order.DENSE


def _long_axes(x: Value) -> int:
    """How many there are along which it moves."""
    strides = x.strides if type(x) is View else itertools.repeat(1)
    return sum(not is_one(n) and bounds_of(step) != (0, 0) for n, step in zip(shape_of(x), strides))


def is_ordered(e: Emitter, x: Value) -> bool:
    """Whether NumPy is known to lay out a copy of it by rows."""
    if _long_axes(x) < 2 or type(x) is Lazy:
        return _long_axes(x) < 2 or x.is_ordered
    if x.memory.order is Order.UNKNOWN or has_dense_strides(e, x):
        return x.memory.order is not Order.UNKNOWN
    bounds = [bounds_of(step) for n, step in zip(x.shape, x.strides) if not is_one(n)]
    sizes = [(max(low, -high, 1), max(-low, high)) for low, high in bounds if low or high]
    return all(outer[0] >= inner[1] for outer, inner in itertools.pairwise(sizes))


def order_of(e: Emitter, x: View) -> Order:
    return Order.DENSE if is_dense(e, x) else Order.ROWS if is_ordered(e, x) else Order.UNKNOWN


def space_for(e: Emitter, shape: Shape) -> tuple[int, Room | None]:
    """The size and the room of memory for an array of this shape."""
    most = math.prod(max(bounds_of(size)[1], 1) for size in shape)
    if is_static(shape) or most < 1 << 24:
        return math.prod(shape) if is_static(shape) else int(most), None
    e.check_room(room := Room(e.block), size_of(e, shape), math.inf)
    return 1, room


def allocate(e: Emitter, dtype: DType, shape: Shape) -> View:
    memory = e.memory(dtype, *space_for(e, shape))
    return e.wholes.setdefault(memory, dense_view(e, memory, shape))


def position(e: Emitter, x: View, index: Index) -> Scalar:
    # The terms of inner loops come last, so that the others are added once for each row.
    terms = sorted(
        zip(index, x.strides),
        key=lambda term: len(term[0].block.path) if type(term[0]) is Number else 0,
    )
    return functools.reduce(e.plus, [e.times(i, stride) for i, stride in terms], x.offset)


def element(e: Emitter, x: Value, index: Index) -> Scalar:
    """Of an array or a number, as if it were broadcast to as many axes as `index` has."""
    if not is_array(x):
        return x
    own = [0 if is_one(size) else i for size, i in zip(x.shape, index[len(index) - len(x.shape) :])]
    return x.element(own) if type(x) is Lazy else e.load(x.memory, position(e, x, own))


def for_each(
    e: Emitter,
    shape: Shape,
    body: Callable[[Index], Any],
    order: Sequence[int] | None = None,
    op: str = "each",
) -> None:
    """`body` for every index. The last axis in `order` is the innermost."""
    axes, index = list(range(len(shape)) if order is None else order), [0] * len(shape)

    def descend(depth: int, i: Scalar) -> None:
        if depth:
            index[axes[depth - 1]] = i
        if depth == len(axes):
            body(index)
        else:
            e.repeat(op, shape[axes[depth]], functools.partial(descend, depth + 1))

    descend(0, 0)


def memory_order(x: View) -> list[int]:
    """Its axes from the one with the longest stride to that with the shortest."""
    return sorted(
        range(len(x.shape)), key=lambda axis: -min(abs(bounds_of(x.strides[axis])[1]), 1e18)
    )


def reads_of(x: Value, is_aligned: bool = False) -> tuple[tuple[View, bool], ...]:
    if type(x) is Lazy:
        return tuple((view, flag and is_aligned) for view, flag in x.reads)
    return ((x, is_aligned),) if type(x) is View else ()


def same_size(e: Emitter, a: Scalar, b: Scalar) -> Scalar:
    if difference(a, b) != 0:
        are_known = type(a) is int and type(b) is int
        e.check(
            e.apply("equal", a, b),
            *[] if are_known else [e.gap("combines arrays of unequal sizes")],
        )
    return min(a, b, key=lambda size: (type(size) is not int, bounds_of(size)[1]))


def broadcast_shapes(e: Emitter, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes])
    sizes = ([size for size in column if not is_one(size)] or [1] for column in columns)
    return tuple(functools.reduce(functools.partial(same_size, e), column) for column in sizes)


def mapped(e: Emitter, f: Callable[..., Scalar], operands: Sequence[Value], dtype: DType) -> Lazy:
    """`f` of each element of the operands, which broadcast."""
    shape = broadcast_shapes(e, *map(shape_of, operands))

    def is_repeated(x: Value) -> bool:
        return sum(not is_one(n) for n in shape_of(x)) < sum(not is_one(n) for n in shape)

    given = [materialised(e, x) if type(x) is Lazy and is_repeated(x) else x for x in operands]
    reads = tuple(
        read
        for x in given
        for read in reads_of(x, not is_repeated(x) and len(shape_of(x)) == len(shape))
    )
    result = Lazy(shape, dtype, lambda index: f(*[element(e, x, index) for x in given]), reads)
    # Where the operands disagree, NumPy goes by rows.
    deciding = [x for x in given if _long_axes(x) == _long_axes(result)]
    result.is_ordered = any(is_ordered(e, x) for x in deciding) or all(
        is_ordered(e, x) for x in given
    )
    return result


def converted(e: Emitter, x: Value, dtype: DType | None = None) -> Lazy:
    """A copy."""
    return mapped(
        e, functools.partial(e.cast, dtype=dtype or dtype_of(x)), [x], dtype or dtype_of(x)
    )


def fill(e: Emitter, target: View, value: Value, op: str = "store") -> None:
    """`value` fits `target`, and does not read what that is."""

    def write(index: Index) -> None:
        e.store(target.memory, element(e, value, index), position(e, target, index), op)

    for_each(e, target.shape, write, memory_order(target))


def materialised(e: Emitter, x: Value) -> View:
    if type(x) is View:
        return x
    fill(e, result := allocate(e, dtype_of(x), shape_of(x)), x)
    result.memory.order = Order.DENSE if is_ordered(e, x) else Order.UNKNOWN
    return result


def stand_in(e: Emitter, x: View) -> View:
    """A copy of some items of a list, where Python would have the very same ones."""
    copy = materialised(e, converted(e, x))
    copy.memory.originals.add(x.memory)
    copy.memory.order = x.memory.order
    return copy


def by_rows(e: Emitter, x: Value) -> Lazy:
    """A copy that NumPy lays out by rows, whatever the order of `x`."""
    (copy := converted(e, x)).is_ordered = True
    return copy


def _may_overlap(e: Emitter, a: Memory, b: Memory) -> bool:
    """Two variables that started as different arrays are taken to stay so, under a check."""
    if a is b or not (a.roots or {a}).isdisjoint(b.roots or {b}):
        return True
    if any(x.sources is None and x.made_at > y.made_at for x, y in ((a, b), (b, a))):
        return False
    if type(is_same := e.is_same(a, b)) is Number:
        e.check(
            e.apply("invert", is_same), e.gap("writes into an array that it reads by another name")
        )
    return False


def is_same_view(a: View, b: View) -> bool:
    return a.memory is b.memory and are_equal(
        (a.offset, *a.shape, *a.strides), (b.offset, *b.shape, *b.strides)
    )


def assign(e: Emitter, target: View, value: Value) -> None:
    """`target[...] = value`. As in NumPy, all is read before anything is written."""
    if not target.is_writeable:
        raise Unsupported("writes into an array that is read-only, or is not its own")
    if type(value) is View and is_same_view(value, target):
        return
    shape = shape_of(value)
    while len(shape) > len(target.shape) and is_one(shape[0]):
        shape = (value := reshaped(e, materialised(e, value), shape[1:])).shape
    if len(shape) > len(target.shape):
        raise Raises()
    for size, wanted in zip(reversed(shape), reversed(target.shape)):
        if not is_one(size):
            same_size(e, size, wanted)
    target.memory.written_in = max(target.memory.written_in, e.block.loops)
    reads = reads_of(value, len(shape) == len(target.shape)) if target.shape else ()
    hazards = [
        v
        for v, is_aligned in reads
        if not (is_aligned and is_same_view(v, target)) and _may_overlap(e, v.memory, target.memory)
    ]
    rank = sum(not is_one(size) for size in target.shape)
    if any(sum(not is_one(size) for size in view.shape) >= rank for view in hazards):
        return fill(e, target, materialised(e, converted(e, value)))
    # A row or a column is copied sooner than all that is made of it. The copy stands in meanwhile.
    originals = {view: (view.memory, view.offset, view.strides) for view in hazards}
    try:
        for view in originals:
            copy = materialised(e, converted(e, view))
            view.memory, view.offset, view.strides = copy.memory, copy.offset, copy.strides
        fill(e, target, value)
    finally:
        for view, fields in originals.items():
            view.memory, view.offset, view.strides = fields


def permuted(x: View, axes: Sequence[int]) -> View:
    shape, strides = (tuple(part[axis] for axis in axes) for part in (x.shape, x.strides))
    return View(x.memory, x.offset, shape, strides, x.is_writeable)


def reshaped(e: Emitter, x: View, shape: Shape) -> View:
    """A view, unless it takes a copy or it cannot be told whether NumPy's would be one."""
    own = [(size, stride) for size, stride in zip(x.shape, x.strides) if not is_one(size)]
    if are_equal([size for size, _ in own], [size for size in shape if not is_one(size)]):
        strides = iter(own)
        return View(
            x.memory,
            x.offset,
            shape,
            tuple(0 if is_one(n) else next(strides)[1] for n in shape),
            x.is_writeable,
        )
    source = x if is_dense(e, x) else materialised(e, by_rows(e, x))
    result = dense_view(e, source.memory, shape, source.offset)
    result.is_writeable = source.is_writeable
    return result


def broadcast(x: View, shape: Shape) -> View:
    own = [0 if is_one(size) else stride for size, stride in zip(x.shape, x.strides)]
    return View(x.memory, x.offset, shape, (*[0] * (len(shape) - len(own)), *own), False)


def _summed(
    e: Emitter,
    dtype: DType,
    shape: Shape,
    term: Callable[[Index], Scalar],
    order: Sequence[int] | None = None,
) -> Scalar:
    wide = np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype
    total = e.variable(0, wide)
    for_each(e, shape, lambda index: e.store(total, term(index), op="accumulate"), order)
    return e.cast(e.load(total), dtype)


def _extreme(
    e: Emitter, op: str, dtype: DType, shape: Shape, term: Callable[[Index], Scalar]
) -> Scalar:
    e.check(e.apply("less", 0, size_of(e, shape)))
    limits = (
        (-math.inf, math.inf)
        if dtype.kind == "f"
        else (0, 1)
        if dtype.kind == "b"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    best, ties = e.variable(dtype.type(limits[op == "minimum"]), dtype), e.variable(0, INT)

    def compare(index: Index) -> None:
        x, before = e.typed(term(index), dtype), e.load(best)
        e.store(
            ties,
            e.apply("equal", *[e.apply("stop_gradient", y) for y in (x, before)]),
            op="accumulate",
        )
        e.store(best, e.apply(op, before, x))

    def share() -> None:
        """Elements that tie get equal parts of the gradient."""

        def attains(index: Index) -> Scalar:
            return e.apply("equal", e.apply("stop_gradient", term(index)), peak)

        count = _summed(e, dtype, shape, lambda index: e.cast(attains(index), dtype))
        total = _summed(
            e,
            dtype,
            shape,
            lambda index: e.apply("where", attains(index), e.minus(term(index), peak), 0),
        )
        e.store(best, e.plus(peak, e.apply("divide", total, count)))

    for_each(e, shape, compare, op="for")
    if dtype.kind == "f":
        peak = e.apply("stop_gradient", e.load(best))
        e.when(e.apply("bitwise_and", e.apply("less", 0, e.load(ties)), e.is_finite(peak)), share)
    return e.load(best)


def reduced(e: Emitter, op: str, x: Array, axes: Sequence[int]) -> Value:
    """`op` is `add`, `maximum` or `minimum`. Over all the axes it gives a number."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    inner, places = tuple(x.shape[axis] for axis in axes), np.argsort([*kept, *axes]).tolist()
    if x.dtype.kind == "c" and op != "add":
        raise Unsupported("orders complex numbers")

    def at(outer: Index) -> Scalar:
        def term(index: Index) -> Scalar:
            whole = [*outer, *index]
            return element(e, x, [whole[place] for place in places])

        return (
            _summed(e, x.dtype, inner, term)
            if op == "add"
            else _extreme(e, op, x.dtype, inner, term)
        )

    shape = tuple(x.shape[axis] for axis in kept)
    return (
        materialised(e, Lazy(shape, x.dtype, at, is_ordered=is_ordered(e, x))) if kept else at([])
    )


def product(e: Emitter, a: View, b: View, times: str = "multiply") -> View:
    """Of stacks of matrices with one dtype."""
    count, shape = same_size(e, a.shape[-1], b.shape[-2]), (*a.shape[:-1], b.shape[-1])

    def term(index: Index, k: Scalar) -> Scalar:
        left = element(e, a, [*index[:-1], k])
        return e.apply(times, left, element(e, b, [*index[:-2], k, index[-1]]))

    # The innermost loop goes along the rows of whichever factor is a matrix.
    rank, inner = len(shape), len(shape) - 1 - is_one(shape[-1])
    stride = (
        (b.strides[-1] if inner == rank - 1 else a.strides[-2])
        if not is_one(shape[inner])
        else None
    )
    if not is_one(stride) or bounds_of(shape[inner])[1] <= 8:
        return materialised(
            e,
            Lazy(
                shape,
                a.dtype,
                lambda index: _summed(e, a.dtype, (count,), lambda k: term(index, k[0])),
            ),
        )
    fill(e, result := allocate(e, a.dtype, shape), 0)
    order = [*(axis for axis in range(rank + 1) if axis != inner), inner]
    for_each(
        e,
        (*shape, count),
        lambda i: e.store(
            result.memory, term(i[:-1], i[-1]), position(e, result, i[:-1]), "accumulate"
        ),
        order,
    )
    return result


def joined(e: Emitter, parts: Sequence[Array], axis: int, dtype: DType) -> View:
    """`np.concatenate`"""
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if len(part.shape) != len(shape):
            raise Raises()
        shape = [
            e.plus(a, b) if i == axis else same_size(e, a, b)
            for i, (a, b) in enumerate(zip(shape, part.shape))
        ]
    result, start = allocate(e, dtype, tuple(shape)), 0
    for part in parts:
        fill(
            e,
            View(result.memory, e.times(start, result.strides[axis]), part.shape, result.strides),
            part,
        )
        start = e.plus(start, part.shape[axis])
    if not all(is_ordered(e, part) for part in parts):
        result.memory.order = Order.UNKNOWN
    return result
