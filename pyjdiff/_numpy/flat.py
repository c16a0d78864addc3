"""`ndarray.flat`, for traced arrays."""

import operator
from typing import Any

import numpy as np

from pyjdiff._numpy.containers import ArrayLike, lift_all, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.indexing import check_apart, getitem
from pyjdiff._numpy.layouts import numbered
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.tracer import ARRAY, kind_of, lift


class FlatIterator(ArrayLike):
    """What `np.flatiter` is to a plain array. It reads and writes `base` as that is at the time."""

    def __init__(self, base: Array) -> None:
        self.base = base if kind_of(base) is ARRAY else as_array(base)
        self.index = 0

    @property
    def coords(self) -> tuple[int, ...]:
        if self.index == len(self):
            return (*self.base.shape[:1], *[0] * (self.base.ndim - 1))
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> "FlatIterator":
        return self

    def __next__(self) -> Array:
        if self.index == len(self):
            raise StopIteration
        element = getitem(self.base, self.coords)
        self.index += 1
        return element

    def _check(self, key: Any) -> Any:
        """`key`, once NumPy has accepted it. Like NumPy's indexing, this restarts the iteration."""
        key, self.index = lift_all(key), 0
        run_plain(np.broadcast_to(False, self.base.shape).flat.__getitem__, peek_all(key))
        return key

    def __getitem__(self, key: Any) -> Array:
        return getitem(np.ravel(lift(self.base)), self._check(key)).copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        positions = getitem(np.ravel(numbered(self.base)), self._check(key))
        check_apart(self.base, values.base if type(values) is FlatIterator else values)
        values = values.copy() if type(values) is FlatIterator else lift_all(values)
        if not np.ndim(positions):  # one element takes no sequence
            run_plain(np.empty(1, self.base.dtype).flat.__setitem__, 0, peek_all(values))
        dispatch(np.put, (self.base, positions, values), {})

    def as_array(self) -> Array:
        return np.ravel(lift(self.base))

    def copy(self) -> Array:
        return np.copy(self.as_array())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.copy(), dtype)


def _define_comparison(name: str) -> None:
    compare = getattr(operator, name)
    setattr(FlatIterator, name, lambda self, other: compare(self.as_array(), other))


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    _define_comparison(_name)
