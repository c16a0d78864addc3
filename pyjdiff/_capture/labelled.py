"""Telling when an operation on labelled arrays and tracers is for their `LabelledType` to do."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from pyjdiff._base.libraries import package_of
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_items
from pyjdiff._trace.labels import (
    LABELS,
    LabelledType,
    has_labels,
    is_labelled,
    is_traced_table,
    labelled_type,
)
from pyjdiff._trace.tracer import Tracer, lift

#: By package, for the libraries of labelled arrays: from what the user's function returns to that
#: library, and the function's frame, to what the library gets.
TABLES: dict[str, Callable[[Any, FrameType], Any]] = {}

#: By package: from an object and the key and value of an access to it, to what takes its place.
ACCESSES: dict[str, Callable[..., Any]] = {}

_COMMON = frozenset((Tracer, np.ndarray, np.float64, float, int, tuple, list))
_OPERANDS = (Tracer, np.ndarray, np.generic, float, int, complex, list)


def has_tables() -> bool:
    return not sys.modules.keys().isdisjoint(TABLES.keys())


def meet(values: Sequence[Any]) -> LabelledType | None:
    """If there are both labels and tracers among `values`."""
    if not LABELS and _COMMON.issuperset(map(type, values)):
        return None
    found = next(map(labelled_type, filter(has_labels, values)), None)
    is_traced = found and (any(map(is_traced_table, values)) or holds_tracer(lift_all(values)))
    return found if is_traced else None


def takes_over(pair: tuple[Any, Any]) -> LabelledType | None:
    """For an operator between these."""
    found = meet(pair)
    return (
        found if found and all(isinstance(x, _OPERANDS) or is_labelled(x) for x in pair) else None
    )


def accessed(container: Any, *operands: Any) -> Any:
    """What takes the place of a table that is given traced `operands`, or None.

    Without any, it is for a loop over the table.
    """
    if type(container) in _COMMON or type(container) is dict or not has_tables():
        return None
    access = next(filter(None, map(ACCESSES.get, map(package_of, type(container).__mro__))), None)
    return access and access(container, *operands)


def lift_items(value: Any) -> Any:
    """`lift_all` for what goes back to the user's code, where a table must stay one."""
    if isinstance(value, (list, tuple, dict)):
        return map_items(lambda _, item: lift_items(item), lift, value)
    return lift(value)


def with_labels(tracer: Any) -> Any:
    """What takes the place of a tracer with labels for one operator or subscript."""
    return labelled_type(tracer).operand(tracer)


def fold(
    native: Callable[..., Any], combine: Callable[..., Any], items: Iterator[Any], start: Any
) -> Any:
    """`sum` or `math.prod`. Python does it as far as the first item that has labels."""
    labelled = []

    def leading() -> Iterator[Any]:
        for item in items:
            if has_labels(item):
                labelled.append(item)
                return
            yield item

    total = start if has_labels(start) else native(leading(), start=start)
    for item in itertools.chain(labelled, items):
        found = takes_over((total, item))
        total = combine(found.operand(total) if found else total, item)
    return total
