"""NumPy's functions that must work on arrays whose sizes change. Any other is a template.

Each of these gives `NotImplemented` for arguments that it leaves to a template.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._ir.program import DTYPES
from pyjdiff._loops import arrays, lists, masks, mixed, operators, products
from pyjdiff._loops.context import Context
from pyjdiff._loops.indexing import integer, is_integer, selected
from pyjdiff._loops.objects import is_constant
from pyjdiff._loops.values import (
    BOOL,
    FLOAT,
    INT,
    DType,
    Lazy,
    Number,
    Raises,
    Value,
    View,
    dtype_of,
    is_array,
    is_number,
    is_static,
    shape_of,
)
from pyjdiff._transforms.gradients import stop_gradient

#: By the id of a function; and by the name of a method of arrays.
RULES: dict[int | str, Callable[..., Value]] = {}


def _rule(*functions: Any) -> Callable[[Any], Any]:
    def register(f: Any) -> Any:
        RULES.update({x if type(x) is str else id(x): f for x in functions})
        return f

    return register


def _dtype(given: Value, default: DType) -> DType:
    dtype = default if given is None else operators.folded(np.dtype, given)
    if dtype not in DTYPES:
        raise Raises(f"makes an array of {dtype}")
    return dtype


@_rule(np.full)
def _full(c: Context, shape: Value, fill_value: Value, dtype: Value = None) -> Value:
    if not is_number(fill_value):
        return NotImplemented
    sizes = tuple(
        integer(c.e, n) for n in ([shape] if is_integer(shape) else operators.unpacked(c, shape))
    )
    for size in sizes:
        c.e.check(c.e.apply("less_equal", 0, size))
    dtype = mixed.sure_dtype(c.e, fill_value) if dtype is None else _dtype(dtype, FLOAT)
    value = c.e.cast(operators.storable(c, fill_value, dtype), dtype)
    return Lazy(sizes, dtype, lambda _: value)


@_rule(np.full_like)
def _full_like(c: Context, a: Value, fill_value: Value, dtype: Value = None) -> Value:
    if (
        not is_array(a)
        or (result := _full(c, a.shape, fill_value, _dtype(dtype, a.dtype))) is NotImplemented
    ):
        return NotImplemented
    result.is_ordered = arrays.is_ordered(c.e, a)
    return result


def _filled(value: int) -> Callable[..., Value]:
    return lambda c, shape, dtype=None: _full(c, shape, value, _dtype(dtype, FLOAT))


def _filled_like(value: int) -> Callable[..., Value]:
    return lambda c, a, dtype=None: _full_like(c, a, value, dtype)


_rule(np.zeros, np.empty)(_filled(0))
_rule(np.ones)(_filled(1))
_rule(np.zeros_like, np.empty_like)(_filled_like(0))
_rule(np.ones_like)(_filled_like(1))


@_rule(np.arange)
def _arange(c: Context, *args: Value) -> Value:
    if not (1 <= len(args) <= 2 and all(is_integer(x) and dtype_of(x) == INT for x in args)):
        return NotImplemented
    start, stop = (integer(c.e, x) for x in ((0, *args)[-2:]))
    return Lazy(
        (c.e.apply("maximum", c.e.minus(stop, start), 0),),
        INT,
        lambda index: c.e.plus(start, index[0]),
    )


@_rule("copy")
def _copy_by_rows(c: Context, a: Value) -> Value:
    return arrays.by_rows(c.e, a) if is_array(a) else NotImplemented


@_rule(np.array, np.copy, "astype")
def _copy(c: Context, a: Value, dtype: Value = None) -> Value:
    if not is_array(a) or type(dtype) is str or (a.dtype.kind == "c" and dtype is not None):
        return NotImplemented
    return arrays.converted(c.e, a, _dtype(dtype, a.dtype))


@_rule(np.asarray)
def _as_array(c: Context, a: Value, dtype: Value = None) -> Value:
    return a if is_array(a) and _dtype(dtype, a.dtype) == a.dtype else _copy(c, a, dtype)


@_rule("fill")
def _fill(c: Context, a: Value, value: Value) -> Value:
    return operators.set_item(c, a, Ellipsis, value) if is_number(value) else NotImplemented


def _axes(a: Value, axis: Value) -> list[int] | None:
    rank = len(shape_of(a))
    if not is_array(a) or axis is None:
        return list(range(rank)) if is_array(a) else None
    given = axis if type(axis) is tuple else (axis,)
    axes = {i % rank for i in given if type(i) is int and -rank <= i < rank}
    return sorted(axes) if 0 < len(axes) == len(given) else None


def _reduction(op: str, dtypes: Callable[[DType], DType]) -> Callable[..., Value]:
    def reduce(c: Context, a: Value, axis: Value = None) -> Value:
        if (axes := _axes(a, axis)) is None:
            return NotImplemented
        return arrays.reduced(c.e, op, arrays.converted(c.e, a, dtypes(a.dtype)), axes)

    return reduce


_sum = _rule(np.sum, "sum")(_reduction("add", lambda dtype: np.zeros(0, dtype).sum().dtype))
_rule(np.max, np.amax, "max")(_reduction("maximum", lambda dtype: dtype))
_rule(np.min, np.amin, "min")(_reduction("minimum", lambda dtype: dtype))


@_rule(np.mean, "mean")
def _mean(c: Context, a: Value, axis: Value = None) -> Value:
    if (axes := _axes(a, axis)) is None:
        return NotImplemented
    dtype = a.dtype if a.dtype.kind in "fc" else FLOAT
    count = c.e.cast(arrays.size_of(c.e, tuple(a.shape[i] for i in axes)), dtype)
    return operators.numeric(c, np.divide, [_sum(c, arrays.converted(c.e, a, dtype), axis), count])


def _is_changing(a: Value) -> bool:
    return not is_static(shape_of(a))


@_rule(np.var, "var")
def _variance(c: Context, a: Value, axis: Value = None, *, ddof: Value = 0) -> Value:
    axes = _axes(a, axis)
    if axes is None or not _is_changing(a) or a.dtype.kind == "c" or type(ddof) is not int:
        return NotImplemented
    e, whole = c.e, arrays.materialised(c.e, a)
    if is_array(mean := _mean(c, whole, axis)):
        key = tuple(None if i in axes else slice(None) for i in range(len(a.shape)))
        mean = selected(e, arrays.materialised(e, mean), key)
    squares = operators.numeric(c, np.square, [operators.numeric(c, np.subtract, [whole, mean])])
    count = e.apply("maximum", e.minus(arrays.size_of(e, tuple(a.shape[i] for i in axes)), ddof), 0)
    return operators.numeric(c, np.divide, [_sum(c, squares, axis), e.cast(count, squares.dtype)])


@_rule(np.std, "std")
def _deviation(c: Context, a: Value, axis: Value = None, *, ddof: Value = 0) -> Value:
    variance = _variance(c, a, axis, ddof=ddof)
    return variance if variance is NotImplemented else operators.numeric(c, np.sqrt, [variance])


def _running(op: str, keeps_all: bool) -> Callable[..., Value]:
    def accumulate(c: Context, a: Value) -> Value:
        if not _is_changing(a) or len(a.shape) != 1 or a.dtype.kind == "c":
            return NotImplemented
        e, dtype = c.e, np.zeros(0, a.dtype).sum().dtype
        total = e.variable(int(op == "multiply"), dtype)
        results = arrays.allocate(e, dtype, a.shape) if keeps_all else None

        def step(i: Value) -> None:
            x = e.apply(op, e.load(total), e.typed(arrays.element(e, a, [i]), dtype))
            e.store(total, x)
            if results is not None:
                e.store(results.memory, x, i)

        e.repeat("for", a.shape[0], step)
        return e.load(total) if results is None else results

    return accumulate


_rule(np.prod, "prod")(_running("multiply", False))
_rule(np.cumprod, "cumprod")(_running("multiply", True))
_rule(np.cumsum, "cumsum")(_running("add", True))


def _reshaped(c: Context, a: Value, shape: tuple[Value, ...], needs_dense: bool) -> Value:
    """NumPy may have a view where this is a copy, or the reverse. Such a result is not kept."""
    e, whole = c.e, arrays.materialised(c.e, a)
    result = arrays.reshaped(e, whole, shape)
    is_sure = arrays.is_dense(e, whole) or (result.memory is whole.memory and not needs_dense)
    if (type(a) is Lazy and not a.is_view) or (type(a) is View and is_sure):
        return result
    (copy := arrays.converted(e, result)).is_view = True
    return copy


@_rule(np.reshape)
def _reshape(c: Context, a: Value, shape: Value, /) -> Value:
    given = shape if type(shape) in (tuple, list) else (shape,)
    if not (is_array(a) and all(map(is_integer, given)) and (given or not _is_changing(a))):
        return NotImplemented
    e, sizes = c.e, [integer(c.e, n) for n in given]
    known = [n for n in sizes if type(n) is Number or n != -1]
    if is_static((*a.shape, *sizes)) or len(known) < len(sizes) - 1:
        return NotImplemented
    for size in known:
        e.check(e.apply("less", 0, size), e.gap("reshapes to a size that is not positive"))
    total, rest = arrays.size_of(e, a.shape), arrays.size_of(e, tuple(known))
    if len(known) < len(sizes):
        free = total if arrays.is_one(rest) else e.apply("floor_divide", total, rest)
        sizes = [n if type(n) is Number or n != -1 else free for n in sizes]
    e.check(e.apply("equal", arrays.size_of(e, tuple(sizes)), total))
    return _reshaped(c, a, tuple(sizes), False)


_rule("reshape")(lambda c, a, *shape: _reshape(c, a, shape[0] if len(shape) == 1 else shape))


@_rule(np.ravel, "ravel")
def _ravel(c: Context, a: Value) -> Value:
    if not _is_changing(a):
        return NotImplemented
    return _reshaped(c, a, (arrays.size_of(c.e, a.shape),), True)


_rule("flatten")(
    lambda c, a: _ravel(c, arrays.converted(c.e, a)) if _is_changing(a) else NotImplemented
)


@_rule(np.append)
def _append(c: Context, arr: Value, values: Value) -> Value:
    if is_number(values) and len(shape_of(arr)) == 1:
        number, is_wide = values, arr.dtype == dtype_of(values)
        dtype = arr.dtype if is_wide else mixed.sure_dtype(c.e, number)
        values = Lazy((1,), dtype, lambda _: number)
    is_flat = len(shape_of(arr)) == len(shape_of(values)) == 1
    return _concatenate(c, (arr, values)) if is_flat else NotImplemented


@_rule(np.nonzero, "nonzero")
def _nonzero(c: Context, a: Value) -> Value:
    if not shape_of(a):
        return NotImplemented
    mask = a if a.dtype == BOOL else operators.numeric(c, np.not_equal, [a, 0])
    return tuple(masks.nonzero(c.e, mask))


_rule(np.flatnonzero)(lambda c, a: _nonzero(c, a)[0] if len(shape_of(a)) == 1 else NotImplemented)


def _quantified(is_all: bool) -> Callable[..., Value]:
    def quantify(c: Context, a: Value) -> Value:
        if not is_array(a) or not a.shape:
            return NotImplemented
        flags = arrays.converted(c.e, a, BOOL)
        count = _sum(c, operators.numeric(c, np.invert, [flags]) if is_all else flags)
        return c.e.typed(c.e.apply("equal" if is_all else "not_equal", count, 0), BOOL)

    return quantify


_rule(np.all, "all")(_quantified(True))
_rule(np.any, "any")(_quantified(False))


def _position(is_largest: bool) -> Callable[..., Value]:
    def find(c: Context, a: Value) -> Value:
        if not is_array(a) or len(a.shape) != 1 or a.dtype.kind == "c":
            return NotImplemented
        e = c.e
        e.check(e.apply("less", 0, a.shape[0]))
        best, found = e.variable(arrays.element(e, a, [0]), a.dtype), e.variable(0, INT)

        def compare(i: Value) -> None:
            x, before = e.typed(arrays.element(e, a, [i := e.plus(i, 1)]), a.dtype), e.load(best)
            holds = e.apply("less_equal", *((x, before) if is_largest else (before, x)))
            # The first NaN wins.
            wins = e.apply(
                "bitwise_and", e.apply("invert", holds), e.apply("equal", before, before)
            )
            e.store(best, e.apply("where", wins, x, before))
            e.store(found, e.apply("where", wins, e.typed(i, INT), e.load(found)))

        e.repeat("for", e.minus(a.shape[0], 1), compare)
        return e.load(found)

    return find


_rule(np.argmax, "argmax")(_position(True))
_rule(np.argmin, "argmin")(_position(False))


@_rule(np.dot, "dot", np.matmul)
def _dot(c: Context, a: Value, b: Value) -> Value:
    return (
        products.matmul(c, a, b)
        if all(1 <= len(shape_of(x)) <= 2 for x in (a, b))
        else NotImplemented
    )


@_rule(np.inner)
def _inner(c: Context, a: Value, b: Value) -> Value:
    return products.matmul(c, a, b) if len(shape_of(a)) == len(shape_of(b)) == 1 else NotImplemented


@_rule(np.outer)
def _outer(c: Context, a: Value, b: Value) -> Value:
    if not len(shape_of(a)) == len(shape_of(b)) == 1:
        return NotImplemented
    column = selected(c.e, arrays.materialised(c.e, a), (slice(None), None))
    return operators.numeric(c, np.multiply, [column, b])


@_rule(np.linalg.norm)
def _norm(c: Context, x: Value, *, axis: Value = None) -> Value:
    if type(axis) is tuple or _axes(x, axis) is None or x.dtype.kind != "f":
        return NotImplemented
    return operators.numeric(c, np.sqrt, [_sum(c, operators.numeric(c, np.square, [x]), axis)])


def _of_elements(f: Any) -> Callable[..., Value]:
    def apply(c: Context, *args: Value) -> Value:
        are_plain = len(args) == 3 and all(is_array(x) or is_number(x) for x in args)
        return (
            operators.numeric(c, f, args)
            if are_plain and any(map(shape_of, args))
            else NotImplemented
        )

    return apply


_choose = _of_elements(np.where)
_rule(np.where)(lambda c, *args: (_nonzero if len(args) == 1 else _choose)(c, *args))
_rule(np.clip, "clip")(_of_elements(np.clip))


@_rule(np.diff)
def _diff(c: Context, a: Value) -> Value:
    if not shape_of(a) or a.dtype == BOOL:
        return NotImplemented
    whole = arrays.materialised(c.e, a)
    ends = [selected(c.e, whole, (Ellipsis, key)) for key in (slice(1, None), slice(-1))]
    return operators.numeric(c, np.subtract, ends)


@_rule(np.concatenate)
def _concatenate(c: Context, parts: Value) -> Value:
    if (
        type(parts) not in (list, tuple)
        or not all(map(shape_of, parts))
        or all(is_static(x.shape) for x in parts)
    ):
        return NotImplemented
    return arrays.joined(c.e, parts, 0, np.result_type(*[x.dtype for x in parts]))


@_rule(stop_gradient)
def _stop_gradient(c: Context, x: Value) -> Value:
    if is_array(x):
        return arrays.mapped(c.e, functools.partial(c.e.apply, "stop_gradient"), [x], x.dtype)
    if type(x) in (tuple, list):
        return lists.from_data(c, type(x)(_stop_gradient(c, item) for item in x))
    return (
        c.e.apply("stop_gradient", x).of_types(x.types, x.is_lesser)
        if type(x) is Number
        else x
        if is_constant(x)
        else NotImplemented
    )
