"""Lists. One whose length and indices are known is a tuple of values, and any other is `Columns`.

That a list needs columns, or wider ones, shows only in its use. The compiler then starts again.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.places import MISSING, attributes_of
from pyjdiff._loops import arrays, mixed, populations
from pyjdiff._loops.context import Context
from pyjdiff._loops.indexing import checked_index, integer, is_integer, selected
from pyjdiff._loops.values import (
    BOOL,
    INT,
    ITEMS,
    LOST,
    NUMBER_DTYPES,
    Agent,
    Columns,
    Field,
    Layout,
    Lazy,
    Memory,
    Number,
    Order,
    Raises,
    Record,
    Ref,
    Restart,
    Room,
    Scalar,
    Slice,
    Unsupported,
    Value,
    View,
    common_dtype,
    dtype_of,
    is_array,
    is_number,
    is_static,
    lesser_dtype,
    types_of,
)
from pyjdiff._loops.world import is_named_tuple, order_of
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._trace.labels import LABELS
from pyjdiff._trace.session import leaf_value
from pyjdiff._trace.tracer import lift, peek

#: A list keeps up to this many items as they are if it can, and up to `MOST_CASES` if it must.
SHORT, MOST_CASES = 16, 64
_ARRAY = frozenset((np.ndarray,))
_UNEVEN = "has a list of items that are not all numbers, arrays of one shape, or tuples of those"
Contents = tuple[Value, ...] | Columns


def is_list(value: Value) -> bool:
    """A long tuple from outside counts too."""
    return type(value) in (Ref, Record, Agent) and value.cls in (list, tuple)


def _joined_field(a: Field | None, b: Field | None) -> Field | None:
    if a is None or b is None or a == b:
        return a if a == b else None
    if a.population or b.population:
        return populations.joined(a, b)
    dtype = None if np.ndarray in a.types | b.types else common_dtype(a.types | b.types)
    return None if dtype is None else Field(a.types | b.types, dtype, ())


def _joined(a: Layout | None, b: Layout | None) -> Layout | None:
    if a is None or b is None or a.cls is not b.cls or len(a.fields) != len(b.fields):
        return None
    if a.keys != b.keys:
        return None
    fields: Any = tuple(map(_joined_field, a.fields, b.fields))
    return None if None in fields else Layout(a.cls, fields, a.keys)


def _field_of(c: Context, has_choices: bool, value: Value) -> Field | None:
    if is_array(value):
        return Field(_ARRAY, value.dtype, value.shape) if is_static(value.shape) else None
    if is_number(value):
        return Field(types_of(value), dtype_of(value), ())
    return populations.field_of(c, value, has_choices)


def _keys_of(c: Context, item: Value) -> tuple[str, ...]:
    """Of a dict that the loop has made, and that no list holds yet."""
    is_new = type(item) is Record or (type(item) is Ref and item.real is None)
    keys = tuple(c.keys_of(item)) if is_new and item.cls is dict else ()
    return keys if all(type(key) is str for key in keys) else ()


def _parts_of(c: Context, item: Value) -> tuple[type | None, Sequence[Value]]:
    if (
        is_list(item)
        and (type(item) is Record or (type(item) is Ref and item.real is None))
        and type(found := contents(c, item)) is tuple
    ):
        return list, found
    if keys := _keys_of(c, item):
        return dict, [c.fetch(item, key) for key in keys]
    return (type(item), item) if isinstance(item, tuple) else (None, [item])


def layout_of(c: Context, items: Sequence[Value], has_choices: bool = False) -> Layout | None:
    """Strings and the like are known to the compiler unless they need columns."""

    def of_item(item: Value) -> Layout | None:
        cls, parts = _parts_of(c, item)
        fields: Any = tuple(_field_of(c, has_choices, x) for x in parts)
        return Layout(cls, fields, _keys_of(c, item)) if fields and None not in fields else None

    return functools.reduce(_joined, map(of_item, items))


def _real_field(c: Context, items: Sequence[Any], has_choices: bool) -> Field | None:
    found = _real_numbers(items) or populations.gathered(c, items)
    return found or (populations.real_choices(c, items) if has_choices else None)


def _has_large(numbers: Iterable[Any], types: frozenset[type]) -> bool:
    """Whether there is an integer among them that a column might round."""
    classes = types & {int, np.int64 if lesser_dtype(types) is not None else int}
    return bool(classes) and any(abs(x) >= mixed.EXACT for x in numbers if type(x) in classes)


def _real_numbers(items: Sequence[Any]) -> Field | None:
    if (types := frozenset(map(type, items))) <= NUMBER_DTYPES.keys():
        dtype = common_dtype(types)
        return None if dtype is None or _has_large(items, types) else Field(types, dtype, ())
    kinds: set[Any] = {
        (type(x), getattr(x, "dtype", None), getattr(x, "shape", ())) for x in map(peek, items)
    }
    if (LABELS and not LABELS.keys().isdisjoint(map(id, items))) or any(
        cls is not np.ndarray and cls not in NUMBER_DTYPES for cls, _, _ in kinds
    ):
        return None
    fields = (
        Field(frozenset((cls,)), NUMBER_DTYPES.get(cls, dtype), shape)
        for cls, dtype, shape in kinds
    )
    found = functools.reduce(_joined_field, list[Field | None](fields))
    if found is None or found.dtype.type not in NUMBER_DTYPES:
        return None
    return None if _has_large(map(peek, items), found.types) else found


def _are_records(ref: Ref, items: Sequence[Any], wanted: Layout | None) -> bool:
    """Whether they are dicts to copy into columns. A few stay objects, which can be changed."""
    if type(items[0]) is not dict or populations.is_column(ref):
        return False
    return wanted.cls is dict if wanted else len(set(map(id, items))) > MOST_CASES


def _record_layout(c: Context, items: Sequence[Any]) -> Layout | None:
    keys = tuple(items[0])
    if any(type(key) is not str for key in keys) or any(
        type(item) is not dict or tuple(item) != keys for item in items
    ):
        return None
    found = _real_layout(c, [tuple(item.values()) for item in items], True)
    return found and Layout(dict, found.fields, keys)


def _real_layout(c: Context, items: Sequence[Any], has_choices: bool) -> Layout | None:
    cls = type(items[0]) if isinstance(items[0], tuple) or type(items[0]) is list else None
    if cls and any(type(item) is not cls or len(item) != len(items[0]) for item in items):
        return None
    if cls not in (None, list, tuple) and (
        not is_named_tuple(cls) or any(map(attributes_of, items))
    ):
        return None
    fields: Any = tuple(_real_field(c, x, has_choices) for x in (zip(*items) if cls else [items]))
    return Layout(cls, fields) if fields and None not in fields else None


def _refuse_uneven(c: Context, ref: Ref) -> NoReturn:
    if populations.is_column(ref):
        populations.dissolve(c, ref.key[0])
    raise Unsupported(_UNEVEN)


def needs_columns(c: Context, ref: Ref | Record, *groups: Contents) -> NoReturn:
    """Start again with columns for all of these contents."""
    layouts = [
        x.layout if isinstance(x, Columns) else layout_of(c, x, True)
        for x in groups
        if type(x) is Columns or x
    ]
    known, layout = c.world.knowledge.layouts, functools.reduce(_joined, layouts)
    if isinstance(ref, Record):
        raise Unsupported(_UNEVEN)
    if (layout := _joined(layout, known.get(ref.key, layout))) in (None, known.get(ref.key)):
        _refuse_uneven(c, ref)
    known[ref.key] = layout
    raise Restart


def _empty_columns(c: Context, layout: Layout, length: int) -> Columns:
    room = Room(c.e.block, length)
    memories = (Memory(field.dtype, math.prod(field.shape), room=room) for field in layout.stored)
    return Columns(
        layout,
        tuple(
            arrays.dense_view(c.e, m, (length, *f.shape)) for m, f in zip(memories, layout.stored)
        ),
    )


def _write_row(c: Context, ref: Ref, columns: Columns, position: Scalar, item: Value) -> None:
    e, layout = c.e, columns.layout
    if _joined(layout, layout_of(c, [item], True)) != layout:
        needs_columns(c, ref, columns, (item,))
    values = _parts_of(c, item)[1]
    if layout.cls is list and type(item) is Ref:
        c.state.heap[item, ITEMS] = _Listed(values)
    if layout.cls is dict:  # the list has a copy, so it may not be changed or outlast the loop
        c.put(item, LOST, LOST)
    flags = [
        mixed.flag_among(e, value, field.types)
        for field, value in zip(layout.fields, values)
        if lesser_dtype(field.types) is not None
    ]
    for part, field, value in zip(columns.parts, layout.stored, [*values, *flags]):
        value = value if field.population is None else populations.encoded(c, value)
        if type(value) is View:
            value.memory.listed_at = value.memory.listed_at or e.tick()
            e.listed.append(value.memory)
            part.memory.originals.add(value.memory)
            part.memory.order = min(part.memory.order, arrays.order_of(e, value))
        row = View(
            part.memory, e.times(position, part.strides[0]), part.shape[1:], part.strides[1:]
        )
        arrays.fill(
            e,
            row,
            arrays.materialised(e, arrays.converted(e, value))
            if type(value) is View and value.memory is part.memory
            else value,
        )


class _Listed(tuple[Value, ...]):
    """The items of a list that another list holds a copy of. It can be used no more."""


def new_list(c: Context, items: Sequence[Value]) -> Ref:
    ref, items = c.new(list), tuple(map(c.kept, items))
    if (layout := c.world.knowledge.layouts.get(ref.key)) is None and len(items) > MOST_CASES:
        layout = layout_of(c, items)
    c.state.heap[ref, ITEMS] = found = (
        items if layout is None else _empty_columns(c, layout, len(items))
    )
    if isinstance(found, Columns):
        for position, item in enumerate(items):
            _write_row(c, ref, found, position, item)
    return ref


def repeated(c: Context, item: Value, count: Scalar) -> Ref:
    """`[item] * count`, for a number."""
    ref, e = c.new(list), c.e
    layout: Any = c.world.knowledge.layouts.get(ref.key) or layout_of(c, [item])
    columns = _resized(
        c, _empty_columns(c, layout, 0), count, (count.high if type(count) is Number else count)
    )
    e.repeat("each", count, lambda position: _write_row(c, ref, columns, position, item))
    c.state.heap[ref, ITEMS] = columns
    return ref


def _by_field(layout: Layout, items: Sequence[Any]) -> list[Sequence[Any]]:
    rows = [x.values() if type(x) is dict else x for x in items] if layout.cls is dict else items
    return [items] if layout.cls is None else list(zip(*rows))


def _real_columns(c: Context, layout: Layout, items: Sequence[Any]) -> list[Any]:
    columns, flags = [], []
    for field, column in zip(layout.fields, _by_field(layout, items)):
        c.world.copied += column if field.types == _ARRAY else ()
        column = column if field.population is None else [*map(field.population.number_of, column)]
        if (lesser := lesser_dtype(field.types)) is not None:
            classes = mixed.classes_of_kind(field.types, lesser)
            flags.append(np.array([type(peek(x)) in classes for x in column]))
        is_plain = set(map(type, column)) <= NUMBER_DTYPES.keys()
        columns.append(
            np.array(column, field.dtype) if is_plain else as_array(lift_all(list(column)))
        )
    return columns + flags


def _fill_columns(c: Context, columns: Columns, layout: Layout, given: Sequence[Any]) -> None:
    """From arrays for a `layout` that may be narrower than their own."""
    e, count = c.e, len(layout.fields)
    views = [arrays.dense_view(e, e.operand(leaf_value(lift(x))), np.shape(peek(x))) for x in given]
    own, flags = iter(views[count:]), list[Value]()
    for field, wide, view in zip(layout.fields, columns.layout.fields, views):
        if lesser_dtype(field.types) is not None:
            flags.append(next(own))
        elif lesser_dtype(wide.types) is not None:
            flag = functools.partial(mixed.flag_among, e, types=wide.types)
            flags.append(arrays.mapped(e, flag, [view], BOOL))
    for part, source in zip(columns.parts, [*views[:count], *flags]):
        arrays.fill(e, part, source)


def _note_arrays(c: Context, ref: Ref, columns: Columns, older: list[Sequence[Any]]) -> None:
    """`older` has the arrays that each column is filled from."""
    e, real = c.e, ref.real
    for part, field, found in zip(columns.parts, columns.layout.fields, older):
        if field.types == _ARRAY:
            c.world.items[part.memory], part.memory.order = tuple(found), order_of(found)
    # The items of a lazy list that have never been taken have no other names.
    if type(real) is list or (type(real) is LazyList and (real.first or real._made)):
        iota = Lazy((len(real),), INT, lambda index: index[0])
        c.world.origins[ref] = arrays.materialised(e, iota)


def _read_real(c: Context, ref: Ref) -> Contents:
    world, e, real = c.world, c.e, ref.real
    if ref in c.logs:
        raise Unsupported("reads an outside list that it also adds to")
    table: Any = real.source if type(real) is LazyList else None
    if table is not None and (given := table.with_first(real.first)) is not None:
        found, wanted = table.layout, world.knowledge.layouts.get(ref.key, table.layout)
        world.copied += [*table.columns, *real.first]
        items = [tuple(table.columns) if found.cls else table.columns[0], *real.first]
    else:
        items = world.items_of(lift(real))
        wanted, found, given = world.knowledge.layouts.get(ref.key), None, []
        must = bool(wanted) or len(items) > MOST_CASES
        if len(items) > populations.FEW or (items and wanted):
            is_whole = items is real and not populations.is_column(ref)
            field = populations.gathered(c, items, real if is_whole else None)
            found = field and Layout(None, (field,))
        if items and _are_records(ref, items, wanted):
            world.copied += items
            items = [world.items_of(x) if type(x) is dict else x for x in items]
            if (found := _record_layout(c, items)) is None:
                _refuse_uneven(c, ref)
        if items and not found and (must or len(items) > SHORT or populations.is_column(ref)):
            # Short of that, lists in a list had better stay objects that can be changed.
            if type(items[0]) is list and (wanted or len(items) > MOST_CASES):
                world.copied += items
                items = [world.items_of(x) if type(x) is list else x for x in items]
            found = (
                _real_layout(c, items, must or populations.is_column(ref))
                if type(items[0]) is not list or wanted or len(items) > MOST_CASES
                else None
            )
        if (wanted := wanted or found) is None and len(items) <= MOST_CASES:
            return tuple(world.value_of(x, world.path_to(ref, i)) for i, x in enumerate(items))
        given = _real_columns(c, found, items) if found else []
    if wanted is None or (len(real) and _joined(wanted, found) != wanted):
        _refuse_uneven(c, ref)
    with e.inside(e.preamble):
        columns = _empty_columns(c, wanted, len(real))
        if found and len(real):
            _fill_columns(c, columns, found, given)
            if found.has_arrays:
                _note_arrays(c, ref, columns, _by_field(found, items))
    return columns


def initial_contents(c: Context, ref: Ref) -> Contents:
    if (ref, ITEMS) not in c.world.initial:
        c.world.initial[ref, ITEMS] = _read_real(c, ref)
    return c.world.initial[ref, ITEMS]


def _in_rows(c: Context, row: Agent) -> tuple[Ref, Columns, Scalar, Scalar]:
    """The list that has the items of this one among others, its contents, and where those are."""
    e, rows = c.e, populations.rows_of(c, row.population)
    whole = contents(c, rows.ref)
    if not isinstance(whole, Columns) or whole.layout.cls or whole.layout.fields[0].types == _ARRAY:
        populations.dissolve(c, row.population)
    if rows.width is not None:
        return rows.ref, whole, e.times(row.index, rows.width), rows.width
    start, stop = (arrays.element(e, rows.bounds, [e.plus(row.index, i)]) for i in (0, 1))
    for bound in (start, stop):
        bound.low, bound.high = 0, rows.starts[-1]
    count = e.apply("maximum", e.minus(stop, start), 0)
    return rows.ref, whole, start, e.apply("minimum", count, max(map(len, row.population.members)))


def contents(c: Context, value: Value) -> Contents:
    """Of a list or a tuple."""
    if isinstance(value, tuple):
        return tuple(value)
    if type(value) is Agent:
        _, whole, start, count = _in_rows(c, value)
        parts = (View(part.memory, start, (count,), part.strides) for part in whole.parts)
        return Columns(whole.layout, tuple(parts))
    is_untouched = type(value) is Ref and (value, ITEMS) not in c.state.heap
    found = initial_contents(c, value) if is_untouched else c.fetch(value, ITEMS)
    if type(found) is not tuple and type(found) is not Columns:
        raise Unsupported("uses a list after it has put that into another")
    return found


def is_overwritten(found: Contents) -> bool:
    return isinstance(found, Columns) and any(part.memory.written_in for part in found.parts)


def length(c: Context, value: Value) -> Scalar:
    found = contents(c, value)
    return found.length if isinstance(found, Columns) else len(found)


def _row(c: Context, columns: Columns, position: Scalar) -> Value:
    values, flags = [], iter(columns.parts[len(columns.layout.fields) :])
    for part, field in zip(columns.parts, columns.layout.fields):
        row = selected(c.e, part, position)
        if field.types == _ARRAY:  # a copy, since the row may be replaced
            values.append(copy := arrays.stand_in(c.e, row))
            copy.is_writeable = False
        elif field.population is not None:
            values.append(populations.decoded(c, field, arrays.element(c.e, row, ())))
        else:
            is_lesser = None
            if lesser_dtype(field.types) is not None:
                is_lesser = arrays.element(c.e, selected(c.e, next(flags), position), ())
            values.append(arrays.element(c.e, row, ()).of_types(field.types, is_lesser))
    if (cls := columns.layout.cls) is list:
        return Record(list, (ITEMS,), (tuple(values),))
    if cls is dict:
        return Record(dict, columns.layout.keys, tuple(values), is_shared=True)
    return values[0] if cls is None else tuple.__new__(cls, values)


def _fixed_slice(key: slice | Slice) -> slice:
    if type(key) is Slice:
        raise Unsupported("takes a slice of a list at positions that change")
    return key  # type: ignore[return-value]


def item(c: Context, value: Value, key: Value) -> Value:
    found = contents(c, value)
    if type(key) in (slice, Slice):
        if isinstance(found, Columns):
            parts = (arrays.stand_in(c.e, selected(c.e, part, key)) for part in found.parts)
            return Record(
                list if is_list(value) and value.cls is list else tuple,
                (ITEMS,),
                (Columns(found.layout, tuple(parts)),),
                is_shared=found.layout.cls is dict,
            )
        part = found[_fixed_slice(key)]
        return new_list(c, part) if is_list(value) and value.cls is list else part
    key = integer(c.e, key if type(key) is not bool else int(key))
    if isinstance(found, Columns):
        return _row(c, found, key)
    position = checked_index(c.e, key, len(found))
    if type(position) is not Number:
        return found[position]
    if len(found) > SHORT and type(value) is Ref and layout_of(c, found):
        needs_columns(c, value, found)
    return c.cases(position, {i: lambda x=x: x for i, x in enumerate(found)})  # type: ignore[misc]


def _changing(c: Context, value: Value) -> Contents:
    if type(value) is Agent:
        populations.dissolve(c, value.population)
    found = contents(c, value)
    if value.cls is tuple:
        raise Raises()
    c.put(value, ITEMS, found)
    return found


def _note_replaced(c: Context, ref: Ref, position: Scalar) -> None:
    if (origins := c.world.origins.get(ref)) is not None:
        key = Slice(c.e.block, position, c.e.plus(position, 1), None)
        is_old = c.e.apply("less", position, origins.shape[0])
        c.e.when(is_old, lambda: arrays.fill(c.e, selected(c.e, origins, key), -1))


def _close_gap(c: Context, rows: View, position: Scalar) -> None:
    """Move the rows after `position` up by one."""
    e = c.e
    target = selected(e, rows, Slice(e.block, position, -1, None))
    arrays.assign(e, target, selected(e, rows, Slice(e.block, e.plus(position, 1), None, None)))


def set_item(c: Context, ref: Value, key: Value, new: Value) -> None:
    if type(ref) is Agent and is_integer(key):
        ref, _, start, count = _in_rows(c, ref)
        key = c.e.plus(start, checked_index(c.e, key, count))
    found, new = _changing(c, ref), c.kept(new)
    if not is_integer(key):
        raise Unsupported("assigns to a slice of a list")
    position = checked_index(c.e, key, length(c, ref))
    if isinstance(found, Columns):
        c.before_write()
        for part in found.parts:
            part.memory.written_in = 1
        _write_row(c, ref, found, position, new)
        _note_replaced(c, ref, position)
    elif type(position) is Number:
        needs_columns(c, ref, found, (new,))
    else:
        c.put(ref, ITEMS, (*found[:position], new, *found[position + 1 :]))


def _resized(c: Context, columns: Columns, count: Scalar, growth: float) -> Columns:
    room: Any = columns.parts[0].memory.room
    c.e.check_room(room, count, growth)
    return Columns(
        columns.layout,
        tuple(View(p.memory, 0, (count, *p.shape[1:]), p.strides) for p in columns.parts),
    )


def append(c: Context, ref: Value, new: Value) -> None:
    journal = c.world.tape.journal
    if type(ref) is Ref and journal and ref.real is not None and journal.is_outside(ref.real):
        if (ref, ITEMS) in c.world.initial:
            raise Unsupported("reads an outside list that it also adds to")
        if (
            ref not in c.logs
        ):  # reading it would make it state, which a compiled function must check
            c.logs[ref] = c.world.value_of([], None)
            c.logs[ref].key = ref.key, MISSING
        ref = c.logs[ref]
    found, new = _changing(c, ref), c.kept(new)
    if not isinstance(found, Columns):
        return c.put(ref, ITEMS, (*found, new))
    rounds = [
        block.rounds for block in c.e.block.path[len(ref.block.path) :] if block.rounds is not None
    ]
    grown = _resized(c, found, c.e.plus(found.length, 1), 0 if 0 in rounds else math.prod(rounds))
    _write_row(c, ref, grown, found.length, new)
    c.put(ref, ITEMS, grown)


def pop(c: Context, ref: Value, key: Value = -1) -> Value:
    found, last = _changing(c, ref), item(c, ref, key)
    if not isinstance(found, Columns):
        if type(key) is Number:
            needs_columns(c, ref, found)
        c.put(ref, ITEMS, tuple(x for i, x in enumerate(found) if i != key % len(found)))
        return last
    e, count = c.e, c.e.minus(found.length, 1)
    c.before_write()
    start, origins = checked_index(e, key, found.length), c.world.origins.get(ref)
    for part in found.parts:
        part.memory.written_in = 1
    if type(key) is Number or key != -1:
        for rows in found.parts if origins is None else (*found.parts, origins):
            _close_gap(c, rows, start)
        if origins is not None:
            _note_replaced(c, ref, e.apply("maximum", start, origins.shape[0] - 1))
    else:
        _note_replaced(c, ref, start)
    c.put(ref, ITEMS, _resized(c, found, count, 0))
    return last


def as_data(c: Context, value: Value) -> Value:
    """`value` for NumPy: a list as a Python list of values, or as an array of its columns."""
    if type(value) is Slice:
        raise Unsupported("mixes index arrays with slices that change")
    if not (isinstance(value, tuple) or is_list(value)):
        return value
    found = contents(c, value)
    if not isinstance(found, Columns):
        return (list if is_list(value) and value.cls is list else tuple)(
            as_data(c, x) for x in found
        )
    e, fields = c.e, found.layout.fields
    parts, flags = found.parts[: len(fields)], found.parts[len(fields) :]
    if found.layout.cls is dict:
        raise Unsupported("passes a dict to a library")
    for population in filter(None, (field.population for field in found.layout.fields)):
        if population.cls is list:
            populations.dissolve(c, population)
        raise Unsupported("passes a list of objects to a library")
    if len({part.shape[1:] for part in parts}) > 1:
        raise Raises()
    e.check(e.apply("less", 0, found.length), e.gap("makes an array of an empty list"))
    dtype = np.result_type(*[part.dtype for part in parts])
    if not any(x.dtype == dtype and lesser_dtype(x.types) is None for x in fields):
        for column in flags:
            lesser = arrays.reduced(e, "add", arrays.converted(e, column, INT), [0])
            mixed.stop_if(e, e.apply("equal", lesser, found.length))
    if found.layout.cls is None:
        return arrays.by_rows(e, parts[0])
    whole = arrays.joined(e, [selected(e, part, (slice(None), None)) for part in parts], 1, dtype)
    whole.memory.order = Order.DENSE
    return whole


def from_data(c: Context, value: Any) -> Value:
    if type(value) is list:
        return new_list(c, [from_data(c, x) for x in value])
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [c.kept(from_data(c, x)) for x in value])
    return value
