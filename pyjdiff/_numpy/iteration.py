"""Functions that hand the parts of an array to Python code."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._ir.program import Shape
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_arrays, peek_all
from pyjdiff._numpy.creation import as_array, converted
from pyjdiff._numpy.dispatch import rehearsed
from pyjdiff._numpy.elementwise import as_mask
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements
from pyjdiff._numpy.hooking import with_hooks
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.inherited import own_code
from pyjdiff._numpy.layouts import numbered
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.results import checked
from pyjdiff._numpy.selection import with_axis
from pyjdiff._numpy.shapes import reshaped, static
from pyjdiff._trace.tracer import ARRAY, kind_of, lift


def _recording(f: Function, results: list[Any]) -> Function:
    """`f` for NumPy to call on plain arrays. What it closes over may still be traced."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = lift_all(f(*args, **kwargs))
        results.append(map_arrays(lambda array: array.copy(), result))  # it may reuse a buffer
        return peek_all(result)

    return call


# Direct, since `func1d` must run only once on each lane.
@implements(np.apply_along_axis, direct=True, always=True, complex=True)
def _apply_along_axis(func1d: Function, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Array:
    results: list[Any] = []
    record = _recording(func1d, results)
    if not holds_tracer((axis, arr)):
        plain = np.apply_along_axis(lambda lane: record(lane, *args, **kwargs), axis, arr)
        if not holds_tracer(results):
            return plain
    a, axis = with_axis(arr, int(axis))
    lanes = np.moveaxis(a, axis, -1)
    for index in () if results else np.ndindex(lanes.shape[:-1]):
        record(lanes[index], *args, **kwargs)
    results = [as_array(result) for result in results]
    if not results:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    first = results[0]
    stacked = np.stack([np.broadcast_to(r.astype(first.dtype), first.shape) for r in results])
    gathered = reshaped(stacked, lanes.shape[:-1] + first.shape)
    result = np.moveaxis(gathered, range(-first.ndim, 0), range(axis, axis + first.ndim))
    blank = np.broadcast_to(np.zeros((), first.dtype), first.shape)
    expected = np.apply_along_axis(lambda _: blank, axis, np.broadcast_to(False, a.shape))
    return checked(np.apply_along_axis, result, expected)


implements(np.apply_over_axes, direct=True, complex=True)(own_code(np.apply_over_axes))


@implements(np.fromfunction, direct=True, complex=True)
def _fromfunction(function: Function, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*np.indices(static(shape), dtype), **kwargs)


@implements(np.fromiter, direct=True, always=True, complex=True)
def _fromiter(iter: Any, dtype: Any, count: Any = -1) -> Array:
    count = operator.index(count)
    items = [
        np.copy(item) if kind_of(item) is ARRAY else item  # the iterator may reuse a buffer
        for item in map(lift_all, itertools.islice(lift(iter), None if count < 0 else count))
    ]
    if not holds_tracer(items) or np.dtype(dtype) == object:
        return np.fromiter(items, dtype, count)

    def stacked(items: list[Any], dtype: Any, count: int) -> Array:
        element = np.dtype(dtype)
        rows = (
            [np.broadcast_to(as_array(x), element.shape) for x in items] if element.shape else items
        )
        return converted(rows, element.base)

    return rehearsed(np.fromiter, stacked, (items, dtype, count), {})


@implements(np.ndenumerate, direct=True, complex=True)
def _ndenumerate(arr: Any) -> Iterator[tuple[Shape, Array]]:
    a = as_array(arr)
    return ((index, a[index]) for index in np.ndindex(a.shape))


@implements(np.piecewise, direct=True, complex=True)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    x, masks = as_array(x), as_mask(condlist)
    masks = masks[None] if masks.shape == x.shape else masks
    if masks.shape[1:] != x.shape or len(funclist) - len(masks) not in (0, 1):
        raise NoRule("these conditions")
    masks = reshaped(masks, (len(masks), x.size))
    result = np.zeros(x.size, x.dtype)
    for mask, piece in zip([*masks, ~np.any(masks, 0)], funclist):
        if callable(piece):
            chosen = getitem(np.ravel(x), mask)
            if not chosen.size:
                continue
            piece = with_hooks(piece)(chosen, *args, **kw)
        values = np.ravel(as_array(lift_all(piece))).astype(x.dtype)
        if values.size != 1:
            values = np.broadcast_to(values, int(np.sum(mask)))
            values = getitem(values, np.cumsum(mask) - 1) if values.size else result
        result = np.where(mask, values, result)
    expected = run_plain(np.piecewise, peek_all(x), peek_all(condlist), [0] * len(funclist))
    return checked(np.piecewise, reshaped(result, x.shape), expected)


def _vectorize_plain(f: Any, body: Function, args: Any, kwargs: Any) -> Any:
    rows: list[Any] = []
    options = {"excluded": f.excluded, "cache": f.cache}
    plain = np.vectorize(_recording(body, rows), f.otypes, **options)(*args, **kwargs)
    if not holds_tracer(rows):
        return plain
    if f.excluded.issuperset([*range(len(args)), *kwargs]):
        return rows[0]
    # NumPy visits the elements in the order of their memory, after any trial call.
    turns = itertools.count()
    order = np.vectorize(lambda *_, **__: next(turns), [int], excluded=f.excluded)(*args, **kwargs)
    rows = [row if type(row) is tuple else (row,) for row in rows[-order.size :]]
    results = [
        np.stack([as_array(rows[i][k]).astype(part.dtype) for i in order.flat]).reshape(part.shape)
        for k, part in enumerate(plain if type(plain) is tuple else (plain,))
    ]
    return tuple(results) if type(plain) is tuple else results[0]


def _vectorize_cores(f: Any, body: Function, args: Any, kwargs: Any) -> Any:
    """With a signature. NumPy loops over the positions of the elements, and checks the shapes."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    mapped = [key for key in given if key not in f.excluded]
    if not mapped:
        return body(*args, **kwargs)
    traced = {key: as_array(given[key]) for key in mapped if holds_tracer(given[key])}
    rows: list[Any] = []

    def call(*cores: Any) -> Any:
        values = given | dict(zip(mapped, cores))
        values |= {key: np.ravel(a)[values[key]] for key, a in traced.items()}
        positional = [values.pop(i) for i in range(len(args))]
        return _recording(body, rows)(*positional, **values)

    operands = [numbered(traced[key]) if key in traced else given[key] for key in mapped]
    plain = np.vectorize(call, f.otypes, signature=f.signature)(*operands)
    if not holds_tracer(rows):
        return plain
    columns = zip(*[row if type(row) is tuple else (row,) for row in rows])
    results = [
        np.stack([converted(core, part.dtype) for core in column]).reshape(part.shape)
        for column, part in zip(columns, plain if type(plain) is tuple else (plain,))
    ]
    return tuple(results) if type(plain) is tuple else results[0]


def call_vectorized(f: Any, body: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)` for an `np.vectorize` object, with `body` in place of its function."""
    args, kwargs = lift_all((args, kwargs))
    if f.signature is not None:
        return _vectorize_cores(f, body, args, kwargs)
    if not holds_tracer((args, kwargs)):
        return _vectorize_plain(f, body, args, kwargs)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    mapped = [key for key in given if key not in f.excluded]
    if not mapped:
        return body(*args, **kwargs)
    arrays = np.broadcast_arrays(*[as_array(given[key]) for key in mapped])
    if not arrays[0].size:
        return f(*peek_all(args), **peek_all(kwargs))

    def outputs(elements: list[Any]) -> list[Array]:
        values = given | dict(zip(mapped, elements))
        positional = [values.pop(i) for i in range(len(args))]
        result = lift_all(body(*positional, **values))
        return [as_array(part) for part in (result if type(result) is tuple else (result,))]

    # As in NumPy, a trial call with NumPy's scalars decides the dtypes; the rest get Python's.
    trial = [] if f.otypes else outputs([np.ravel(a)[0] for a in arrays])
    dtypes = f.otypes or [part.dtype for part in trial]
    rows = [
        trial if f.cache and trial and not turn else outputs(list(row))
        for turn, row in enumerate(zip(*[np.ravel(a).tolist() for a in arrays]))
    ]
    results = [
        np.reshape(converted([part[()] for part in column], dtype), arrays[0].shape)
        for column, dtype in zip(zip(*rows, strict=True), dtypes, strict=True)
    ]
    return tuple(results) if len(results) > 1 else results[0]
