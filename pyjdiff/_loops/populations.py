"""Lists of objects. Their columns hold numbers, each of which stands for an object.

Many instances of one class, or many lists, are a population, and any one of them is an `Agent`.
What they hold is then in columns too. A few sundry things, such as strings, are a `Union`.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Sequence
from types import FunctionType, NoneType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._loops.context import Context
from pyjdiff._loops.holders import count_holders
from pyjdiff._loops.tables import Table
from pyjdiff._loops.values import (
    INT,
    ITEMS,
    NUMBER_DTYPES,
    Agent,
    Field,
    Number,
    Population,
    Ref,
    Restart,
    Scalar,
    Union,
    Value,
)
from pyjdiff._loops.world import is_plain_class
from pyjdiff._trace.tracer import lift, peek

#: Up to this many objects each get code of their own, and so many sundry things can share a column.
FEW, _MOST_CHOICES = 8, 32
#: In a row this long, an `int` among floats is a first value and no index.
_WIDE = 16
_OBJECT = frozenset((object,))


def _class_of(real: Any) -> type:
    return list if type(real) is LazyList else type(real)


def _is_sundry(real: Any) -> bool:
    return type(real) in (str, NoneType, FunctionType) or isinstance(real, enum.Enum)


def _is_all_lazy(row: Any) -> bool:
    return type(row) is LazyList and row.is_lazy and not row.first


def _have_one_kind(c: Context, rows: Sequence[Any]) -> bool:
    """Whether these lists hold only objects, or only numbers that can share a dtype."""
    types = set[type]()
    for row in rows:
        items = [row[0]] if _is_all_lazy(row) and len(row) else c.world.items_of(lift(row))
        plain = set(map(type, items))
        types |= plain if plain <= NUMBER_DTYPES.keys() else {type(peek(x)) for x in items}
    if not types <= NUMBER_DTYPES.keys():
        return all(cls in (list, str, LazyList) or is_plain_class(cls) for cls in types)
    kinds = {NUMBER_DTYPES[cls].kind for cls in types}
    return len(kinds) == 1 or (kinds == {"i", "f"} and min(map(len, rows)) > _WIDE)


def gathered(c: Context, items: Sequence[Any], holder: Any = None) -> Field | None:
    """For items of one population. If they can be made one, the compiler starts again."""
    known, cls = c.world.knowledge.populations, _class_of(items[0])
    if not c.world.knowledge.has_populations or not (cls is list or is_plain_class(cls)):
        return None
    found: Any = list(dict.fromkeys(known[id(x)] for x in items if id(x) in known))
    if None in found or any(_class_of(x) is not cls for x in items):
        return None
    if len(found) == 1 and all(id(x) in known for x in items):
        return Field(_OBJECT, INT, (), found[0])
    if not found and len(set(map(id, items))) <= FEW:
        return None
    population, *others = found or [Population(cls)]
    items = [*items, *(x for other in others for x in other.members)] if others else items
    if cls is list and type(holder) is list and not population.members:
        alone = (i for i in range(len(holder)) if count_holders(operator.getitem, holder, i) == 1)
        population.owned = {id(holder[i]): i for i in alone}
        population.holder = holder
    if cls is list and not _have_one_kind(c, [*population.members, *items]):
        return None
    for x in items:
        population.number_of(x)
        known[id(x)] = population
    population.are_owned.clear()
    c.world.knowledge.layouts.clear()
    raise Restart


def dissolve(c: Context, population: Population) -> NoReturn:
    """Start again, with code of its own for each member."""
    c.world.knowledge.populations.update(dict.fromkeys(population.numbers))
    c.world.knowledge.layouts.clear()
    raise Restart


def _among(c: Context, things: Sequence[Any]) -> Field | None:
    sundries = c.world.knowledge.sundries
    choices = frozenset(map(sundries.number_of, things))
    return Field(_OBJECT, INT, (), sundries, choices) if len(choices) <= _MOST_CHOICES else None


def real_choices(c: Context, items: Sequence[Any]) -> Field | None:
    are_objects = all(
        _is_sundry(x) or type(x) in (list, dict) or is_plain_class(type(x)) for x in items
    )
    return _among(c, items) if are_objects else None


def field_of(c: Context, value: Value, has_choices: bool) -> Field | None:
    if type(value) is Agent:
        return Field(_OBJECT, INT, (), value.population)
    options = value.options.values() if type(value) is Union else [value]
    if not has_choices or not all(
        x.real is not None if type(x) is Ref else _is_sundry(x) for x in options
    ):
        return None
    return _among(c, list(_reals_of(value).values()))


def _reals_of(value: Value) -> dict[int, Any]:
    options = value.options if type(value) is Union else {0: value}
    return {tag: x.real if type(x) is Ref else x for tag, x in options.items()}


def joined(a: Field, b: Field) -> Field | None:
    choices = a.choices | b.choices
    fits = a.population is b.population and len(choices) <= _MOST_CHOICES
    return a._replace(choices=choices) if fits else None


def encoded(c: Context, value: Value) -> Scalar:
    if type(value) is Agent:
        return value.index
    numbers = {tag: c.world.knowledge.sundries.number_of(x) for tag, x in _reals_of(value).items()}
    return functools.reduce(
        lambda rest, tag: c.e.apply(
            "where", c.e.apply("equal", value.tag, tag), numbers[tag], rest
        ),
        list(numbers)[1:],
        next(iter(numbers.values())),
    )


def decoded(c: Context, field: Field, number: Number) -> Value:
    population: Any = field.population
    number = number.of_types(frozenset((int,)))
    number.low, number.high = 0, max(field.choices or [len(population.members) - 1])
    if population.cls is not None:
        return Agent(population, number)
    options = {
        i: c.world.value_of(population.members[i], ("item", i)) for i in sorted(field.choices)
    }
    return Union(number, options) if len(options) > 1 else options.popitem()[1]


def column_list(c: Context, population: Population, key: Any, items: Any) -> Ref:
    """A list of the compiler's own, of what the members hold."""
    ref = c.world.value_of(items, (getattr(population.cls, "__qualname__", None), key))
    ref.key = population, key
    return ref


def is_column(ref: Ref) -> bool:
    return type(ref.key) is tuple and type(ref.key[0]) is Population


class Rows(NamedTuple):
    """The lists of a population, as parts of one."""

    ref: Ref
    #: Where each starts, and where the last ends.
    starts: list[int]
    width: int | None
    #: `starts` as an array of the code, if there is no one `width`.
    bounds: Value


def _chained(c: Context, rows: Sequence[Any]) -> Any:
    tables: Any = [x.source if _is_all_lazy(x) else None for x in rows]
    if (
        None in tables
        or len({x.layout for x in tables}) > 1
        or tables[0].layout.cls
        or tables[0].layout.has_objects
    ):
        return [x for row in rows for x in c.world.items_of(lift(row))]
    wholes = [np.concatenate(list(map(lift, parts))) for parts in zip(*[x.columns for x in tables])]
    return LazyList([], Table(tables[0].layout, wholes))


def rows_of(c: Context, population: Population) -> Rows:
    if (population, ITEMS) not in c.world.columns:
        ref = column_list(c, population, ITEMS, _chained(c, population.members))
        widths = list(map(len, population.members))
        starts, is_even = [0, *itertools.accumulate(widths)], len(set(widths)) == 1
        bounds = None if is_even else c.world.value_of(np.array(starts), None)
        c.world.columns[population, ITEMS] = Rows(
            ref, starts, widths[0] if is_even else None, bounds
        )
    return c.world.columns[population, ITEMS]
