"""Reading and writing `x[key]`, as a chain of view steps."""

import math
import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pyjdiff._ir.program import DTYPES, Shape
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_tracers, peek_all
from pyjdiff._numpy.conversions import (
    SIMPLE,
    any_within,
    as_element,
    as_numbers,
    bare,
    map_within,
    needs_converting,
)
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.foreign_data import Data, as_indices
from pyjdiff._numpy.handlers import Array, implements
from pyjdiff._numpy.integers import check_store
from pyjdiff._numpy.plain import RAISED, run_plain
from pyjdiff._numpy.results import check_shape
from pyjdiff._trace.promotion import can_promote, promote
from pyjdiff._trace.refusals import refuse_dtype, refuse_foreign
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tape import (
    CURRENT,
    Node,
    Tape,
    Value,
    bind,
    broadcast_to,
    cast,
    check_not_mapped,
    refuse,
    reshape,
    specialise,
    value_of,
)
from pyjdiff._trace.tracer import (
    ARRAY,
    NUMPY_SCALAR,
    Tracer,
    freeze,
    kind_of,
    lift,
    node_of,
    peek,
    view_of,
    wrap,
    write,
)
from pyjdiff._trace.views import (
    Gather,
    Permute,
    Reshape,
    ScatterAdd,
    Slice,
    Step,
    StridedGather,
    read_through,
)

_INDEX = np.dtype(np.int64)


class Selection(NamedTuple):
    steps: list[Step]
    is_view: bool


def nonzero(mask: Value) -> list[Value]:
    """The indices of the true elements, one vector for each axis."""
    check_not_mapped(mask)
    count = int(np.count_nonzero(value_of(mask)))
    positions = bind("true_positions", (reshape(mask, (value_of(mask).size,)),), count)
    indices = []
    for size in reversed(mask.shape[1:]):
        divisor = np.int64(max(size, 1))
        indices.append(bind("remainder", (positions, divisor)))
        positions = bind("floor_divide", (positions, divisor))
    return [positions, *reversed(indices)]


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _entries(key: Any, ndim: int) -> list[Any]:
    """A valid key with its ellipsis spelled out, and with values in place of array-likes."""
    entries: list[Any] = []
    for entry in _as_tuple(key):
        if entry is None or entry is Ellipsis or type(entry) in (int, slice):
            entries.append(entry)
        elif issubclass(type(entry), np.integer):
            entries.append(int(entry))
        else:
            value = operand(entry)
            is_index = value.dtype == object  # of a class with __index__
            entries.append(operator.index(entry) if is_index else value)
    used = sum(map(_axes_taken, entries))
    if not any(entry is Ellipsis for entry in entries):
        entries.append(Ellipsis)
    at = next(i for i, entry in enumerate(entries) if entry is Ellipsis)
    # The ellipsis stays, because even an empty one separates the index arrays around it.
    return [*entries[:at], *[slice(None)] * (ndim - used), *entries[at:]]


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if type(entry) not in (int, slice) and entry.dtype == bool else 1


def select(shape: Shape, key: Any) -> Selection:
    """What `key`, which NumPy has accepted, selects of an array of `shape`."""
    if type(key) is int:
        start = (key % shape[0], *[0] * (len(shape) - 1))
        return Selection([Slice(start, (0, *[1] * (len(shape) - 1)), shape[1:])], True)
    entries = _entries(key, len(shape))
    is_basic = [e is None or e is Ellipsis or type(e) in (int, slice) for e in entries]
    start_, step, sliced, expanded = [], [], [], []
    indices: dict[int, Value] = {}  # by axis of `expanded`
    advanced_at, sizes = [], iter(shape)
    for position, entry in enumerate(entries):
        if entry is None:
            expanded.append(1)
        elif type(entry) is slice:
            chosen = range(*entry.indices(next(sizes)))
            start_.append(chosen.start if chosen else 0)
            step.append(chosen.step if len(chosen) > 1 else 1)
            sliced.append(len(chosen))
            expanded.append(len(chosen))
        elif type(entry) is int:
            start_.append(entry % (next(sizes) or 1))
            step.append(0)
            advanced_at.append((position, len(expanded)))
        elif entry is not Ellipsis:
            advanced_at.append((position, len(expanded)))
            if entry.dtype == bool and entry.ndim == 0:  # a new axis, kept or emptied
                indices[len(expanded)] = np.zeros(int(specialise(entry)), _INDEX)
                expanded.append(1)
                continue
            for index in nonzero(entry) if entry.dtype == bool else [cast(entry, _INDEX)]:
                indices[len(expanded)] = index
                start_.append(0)
                step.append(1)
                sliced.append(next(sizes))
                expanded.append(sliced[-1])
    region = Slice(tuple(start_), tuple(step), tuple(sliced))
    steps: list[Step] = [region] if region.shape != shape or any(s != 1 for s in step) else []
    if expanded != sliced:
        steps.append(Reshape(tuple(expanded)))
    if all(is_basic):
        return Selection(steps, True)
    adjacent = advanced_at[-1][0] - advanced_at[0][0] == len(advanced_at) - 1
    destination = advanced_at[0][1] if adjacent else 0
    if steps and expanded == sliced and _picks_little(indices, sliced):
        steps = [_gather_in_region(shape, region, indices, destination)]
    else:
        steps += _gather_steps(indices, len(expanded), destination)
    keys = _as_tuple(key)
    is_integer = [type(k) is Tracer and k._kind is not ARRAY and k.dtype != bool for k in keys]
    return Selection(steps, sum(is_integer) == is_basic.count(False))


def _gather_steps(indices: dict[int, Value], ndim: int, destination: int) -> list[Step]:
    """Index the axes in `indices`, and put the axes of the index arrays at `destination`."""
    shape = np.broadcast_shapes(*[index.shape for index in indices.values()])
    rest = [axis for axis in range(ndim) if axis not in indices]
    values = [broadcast_to(_snapshot(index), shape) for index in indices.values()]
    steps: list[Step] = [Gather(tuple(values))]
    if [*indices, *rest] != list(range(ndim)):
        steps.insert(0, Permute((*indices, *rest)))
    if destination and shape:
        others = range(len(shape), len(shape) + len(rest))
        steps.append(Permute((*others[:destination], *range(len(shape)), *others[destination:])))
    return steps


def _picks_little(indices: dict[int, Value], region: list[int]) -> bool:
    count = math.prod(np.broadcast_shapes(*[index.shape for index in indices.values()]))
    return 0 < 32 * count <= math.prod(region[axis] for axis in indices) and 0 not in region


def _gather_in_region(
    shape: Shape, region: Slice, indices: dict[int, Value], destination: int
) -> Gather:
    """`region` and then `indices` as one step, whose write or gradient costs what it picks."""
    picks = np.broadcast_shapes(*[index.shape for index in indices.values()])
    kept = [axis for axis, stride in enumerate(region.step) if stride]
    sizes = dict(zip(kept, region.shape))
    arrays = {kept[axis]: index for axis, index in indices.items()}
    count = len(shape)  # whole axes at the end stay rows
    while count - 1 not in arrays and region.step[count - 1] == 1:
        if sizes[count - 1] != shape[count - 1]:
            break
        count -= 1
    rest = [axis for axis in kept if axis < count and axis not in arrays]
    before, after = rest[:destination], rest[destination:]
    result = (*[sizes[axis] for axis in before], *picks, *[sizes[axis] for axis in after])
    values: list[Value] = []
    for axis in range(count):
        if axis in arrays:
            index, trailing = _snapshot(arrays[axis]), len(after)
        else:
            counted = np.arange(sizes.get(axis, 1), dtype=_INDEX)
            index = region.start[axis] + region.step[axis] * counted
            later = sum(other > axis for other in rest)
            trailing = later + len(picks) * (axis in before)
            index, trailing = (index, trailing) if axis in sizes else (index.reshape(()), 0)
        values.append(broadcast_to(reshape(index, (*index.shape, *[1] * trailing)), result))
    return Gather(tuple(values))


def _snapshot(index: Value) -> Value:
    return index.tape.detached(index) if type(index) is Node else np.array(index)


def bare_key(key: Any) -> Any:
    key = lift_all(as_indices(key) if Data.exist else key)
    is_plain = type(key) is slice or not any_within(is_instance, (key,))
    return key if is_plain else map_within(bare, key)


def stored(array: Any, key: Any, value: Any) -> Any:
    """`value` as `array[key] = value` converts it."""
    if type(value := lift_all(value)) in SIMPLE or not needs_converting(value):
        return value
    if is_instance(value) and not isinstance(peek(array)[peek_all(key)], np.ndarray):
        return as_element(value, array.dtype.kind)
    return as_numbers(value, array.dtype.kind)


def getitem(x: Any, key: Any) -> Array:
    x = lift(x)
    if type(key) is not int:
        key = bare_key(key)
    if type(x) is not Tracer:
        if not holds_tracer(key):
            return x[key]
        x = _as_tracer(x)
    expected = run_plain(operator.getitem, peek(x), key if type(key) is int else peek_all(key))
    steps, is_view = select(x._node.shape, key)
    if type(expected) is not np.ndarray:
        return wrap(check_shape(read_through(node_of(x), steps), expected), NUMPY_SCALAR)
    if is_view:
        view = view_of(x, [StridedGather(*s) if type(s) is Gather else s for s in steps])
        return check_shape(view, expected)
    node = check_shape(read_through(node_of(x), steps), expected)
    return wrap(Node(node.tape, node.id, expected, node.regions))


def _current_tape() -> Tape:
    if CURRENT.tape is None:
        refuse_foreign()
    return CURRENT.tape


def _as_tracer(array: Any) -> Tracer:
    return Tracer(_current_tape().read(operand(array)))


def indexed_by_tracer(tape: Tape, array: Any, key: Any) -> Array:
    """What to index in place of the plain `array`, whose own `__getitem__` would freeze `key`."""
    keys = [lift_all(k) for k in _as_tuple(key) if type(k) is not slice]
    if array.dtype not in DTYPES or not holds_tracer(keys):
        return array
    if all(k is None or k is Ellipsis or np.isscalar(peek(k)) for k in keys):
        # The result may be a view, which has to stay one.
        if can_promote(array) and array.flags.writeable:
            return promote(tape, array)
        if array.flags.writeable and len(keys) < array.ndim:
            return array
    return _as_tracer(array)


def store_target(tape: Tape, array: Array, key: Any, value: Any) -> tuple[Array, Any, Any]:
    """The container, key and value with which to carry out `array[key] = value`."""
    if type(array) is Tracer or not holds_tracer((lift_all(key), value)):
        return array, key, value
    if array.dtype.kind in "biu":
        if holds_tracer(value):
            check_store(array, key, value)
            value = as_array(value).astype(array.dtype)
        key, value = map_tracers(lambda t: freeze(t, "An index"), (lift_all(key), value))
        return array, key, value
    if array.dtype not in DTYPES:
        refuse_dtype(array.dtype)
    return promote(tape, array), key, value


def setitem(x: Any, key: Any, value: Any) -> None:
    x, key = lift(x), bare_key(key)
    value = stored(x, key, value) if isinstance(x, np.ndarray) else lift_all(value)
    if type(x) is not Tracer:
        if isinstance(x, np.ndarray) and holds_tracer((key, value)):
            x, key, value = store_target(_current_tape(), x, key, value)
        if type(x) is not Tracer:
            x[key] = value
            return
    if x._kind is not ARRAY:
        raise TypeError(f"'{type(peek(x)).__name__}' object does not support item assignment")
    region = run_plain(operator.getitem, peek(x), peek_all(key))
    if type(value) is Tracer and _overlap_is_undefined(peek(x), peek_all(key), region, peek(value)):
        _refuse_overlap()
    check_store(x, key, value)
    fitted = _fit(value, x._node.dtype)
    is_mask = type(key) is Tracer and key.dtype == bool and key.shape == x.shape[: key.ndim]
    rest = x.shape[key.ndim :] if is_mask else ()
    if is_mask and set(fitted.shape[: max(fitted.ndim - len(rest), 0)]) <= {1}:
        # One value serves all that the mask selects, so this holds for any count of them.
        mask = reshape(node_of(key), key.shape + (1,) * len(rest))
        write(x, [], bind("where", (mask, _spread(fitted, rest), node_of(x))))
    else:
        write(x, select(x._node.shape, key).steps, _spread(fitted, region.shape))


def _refuse_overlap() -> NoReturn:
    refuse(
        "The source of this assignment overlaps its target in a way that NumPy does not "
        "protect against, so the result depends on the order of its loop.",
        "Assign a .copy() of the source.",
    )


def check_apart(target: Any, source: Any) -> None:
    """For the functions of NumPy that write one element at a time, without copying the source."""
    target, source = peek(lift(target)), peek(lift(source))
    if type(source) is np.ndarray and source.size > 1 and np.shares_memory(target, source):
        _refuse_overlap()


def _overlap_is_undefined(x: Any, key: Any, region: Any, source: Any) -> bool:
    """NumPy copies an overlapping source first, except for masks and unevenly strided vectors."""
    if np.size(source) < 2 or not np.may_share_memory(x, source):
        return False
    only = key[0] if type(key) is tuple and len(key) == 1 else key
    if isinstance(only, (np.ndarray, list)) and np.asarray(only).dtype == bool:
        return np.ndim(only) == x.ndim and np.shares_memory(x, source)
    if region.ndim != 1 or region.strides[0] == source.strides[-1]:
        return False
    return region.strides[0] * source.strides[-1] > 0 and np.shares_memory(region, source)


def _fit(value: Any, dtype: np.dtype[Any]) -> Value:
    fitted = operand(value)
    if not holds_tracer(value):  # an array of objects may hold tracers all the same
        return cast(fitted, dtype) if type(fitted) is Node else np.asarray(value, dtype)
    if fitted.dtype.kind == "c" and dtype.kind != "c":  # NumPy warns, or raises for Python's own
        run_plain(operator.setitem, np.empty(fitted.shape, dtype), ..., peek_all(value))
    return cast(fitted, dtype)


def _spread(value: Value, shape: Shape) -> Value:
    extra = value.ndim - len(shape)
    kept = value.shape[extra:] if extra > 0 and set(value.shape[:extra]) == {1} else value.shape
    if len(kept) > len(shape) or any(a not in (1, b) for a, b in zip(kept[::-1], shape[::-1])):
        if CURRENT.tape is not None:
            CURRENT.tape.unrepeatable = RAISED
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {shape}"
        )
    return broadcast_to(reshape(value, kept), shape)


def add_at(x: Any, key: Any, value: Any) -> None:
    """`np.add.at`"""
    # NumPy raises its errors on one element that stands for all, since a copy would cost the array.
    plain = np.asarray(peek(x))
    stand_in = as_strided(np.zeros(1, plain.dtype), plain.shape, (0,) * plain.ndim)
    with np.errstate(over="ignore", invalid="ignore"):
        run_plain(np.add.at, stand_in, peek_all(key), peek_all(value))
    x, key, value = store_target(_current_tape(), x, key, value)
    if type(x) is not Tracer:
        return np.add.at(x, key, value)
    steps = select(x.shape, key).steps
    if not any(isinstance(step, Gather) for step in steps):
        return setitem(x, key, getitem(x, key) + as_array(value))
    steps = [ScatterAdd(step.indices) if isinstance(step, Gather) else step for step in steps]
    write(x, steps, _spread(_fit(value, x.dtype), peek(x)[peek_all(key)].shape))


@implements(np.copyto, direct=True, complex=True)
def _copyto(dst: Array, src: Array, casting: Any = "same_kind", where: Array = True) -> None:
    if kind_of(dst) is not ARRAY:
        raise TypeError(f"the output must be an array, not {type(peek(dst)).__name__}")
    plain = peek_all(src)
    sample = plain if np.isscalar(plain) else np.empty(0, np.asarray(plain).dtype)
    np.copyto(np.empty(0, dst.dtype), sample, casting)
    src = as_array(src) if type(src) is Tracer else src  # it is cast without a check
    setitem(dst, ..., src if where is True else np.where(as_array(where), as_array(src), dst))
