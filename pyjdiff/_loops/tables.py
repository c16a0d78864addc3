"""The columns of a list, once the loop has run."""

import operator
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._capture.functions import hooked_function
from pyjdiff._loops.mixed import classes_of_kind
from pyjdiff._loops.values import PYTHON_DTYPES, DType, Layout, lesser_dtype
from pyjdiff._numpy.python_numbers import as_python_number
from pyjdiff._trace.tape import guard
from pyjdiff._trace.tracer import is_live, lift, node_of, peek
from pyjdiff._transforms.gradients import stop_gradient


def _assign(array: Any, value: Any) -> None:
    array[...] = value


def overwrite(array: Any, value: Any) -> None:
    """As the user's own code would, so that the array may be a plain one."""
    hooked_function(_assign)(array, value)


def holds_for_all(flag: Any) -> bool:
    """False if it is mapped, since the members of a batch must have one dtype."""
    if not is_live(flag):
        return bool(flag)
    return not node_of(flag).is_mapped and bool(guard(node_of(flag)))


def widened(number: Any, is_lesser: Any) -> Any:
    """`number`, whose kind may not show if it is the lesser for some members of a batch."""
    is_mapped = is_live(number) and is_live(is_lesser) and node_of(is_lesser).is_mapped
    if is_mapped and (branches := node_of(number).tape.mode.branches) is not None:
        branches.note_widened(number)
    return number


def _as_lesser(x: Any, dtype: DType) -> Any:
    return (stop_gradient(x) if dtype.kind == "i" else x).real.astype(dtype)


class Table(NamedTuple):
    layout: Layout
    #: One for each stored field.
    columns: list[Any]

    @property
    def length(self) -> int:
        return len(self.columns[0])

    def item(self, position: int) -> Any:
        values, flags = [], iter(self.columns[len(self.layout.fields) :])
        for column, field in zip(self.columns, self.layout.fields):
            x, types, is_lesser = lift(column)[position], field.types, False
            if (lesser := lesser_dtype(types)) is not None:
                if holds_for_all(is_lesser := lift(next(flags))[position]):
                    x = _as_lesser(x, lesser)
                types = classes_of_kind(types, x.dtype)
            if field.population is not None:
                x = field.population.members[operator.index(x)]
            elif types <= PYTHON_DTYPES.keys():
                x = as_python_number(x) if is_live(x) else x.item()
            values.append(widened(x, is_lesser))
        if (cls := self.layout.cls) is dict:
            return dict(zip(self.layout.keys, values))
        return values[0] if cls is None else values if cls is list else tuple.__new__(cls, values)

    def part(self, positions: range) -> "Table":
        return Table(
            self.layout,
            [lift(x)[positions.start : positions.stop : positions.step] for x in self.columns],
        )

    def with_first(self, first: list[Any]) -> list[Any] | None:
        """The columns now. The list's `first` items are no rows of them, and may have changed."""
        if self.layout.has_objects:  # their numbers mean nothing to NumPy, or to another loop
            return None
        columns = list(map(lift, self.columns))
        for position, item in enumerate(first):
            if type(item) in (list, dict):
                return None
            for i, value in enumerate([item] if self.layout.cls is None else item):
                if np.ndim(peek(value)):
                    columns[i] = columns[i].copy() if position == 0 else columns[i]
                    overwrite(columns[i][position], value)
                    columns[i] = lift(columns[i])
        return columns

    def stacked(self, first: list[Any]) -> Any:
        columns = None if self.layout.cls is dict else self.with_first(first)
        if columns is None or not self.length:
            return None
        for i, field in enumerate(self.layout.fields):
            if (lesser := lesser_dtype(field.types)) is not None:
                if holds_for_all(is_lesser := columns.pop(len(self.layout.fields)).all()):
                    columns[i] = _as_lesser(columns[i], lesser)
                widened(columns[i], is_lesser)
        if len({x.shape for x in columns}) > 1:
            return None
        return columns[0] if self.layout.cls is None else np.stack(columns, 1)
