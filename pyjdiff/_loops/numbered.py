"""Stand-ins for the iterators of `itertools` and for `np.ndindex`, which do not say where they are.

Each is a `map` over a `Numbered`, so that the hooks take it for an iterator of Python's own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._capture.callables import replacement_for, replaces
from pyjdiff._trace.labels import LABELS
from pyjdiff._trace.rows import Rows
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import Tracer, lift

Function = Callable[..., Any]


class Numbered:
    """The `items` of `product`, `combinations` of two, or `pairwise`, over some `pools`."""

    __slots__ = ("items", "kind", "last", "pools", "position")

    def __init__(self, kind: type, pools: tuple[Any, ...], items: Iterator[Any]) -> None:
        self.kind, self.pools, self.items, self.position = kind, pools, items, 0
        #: The latest item, or None before the first. Once there are no more, it is empty.
        self.last: Any = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.last = next(self.items, ())
        if not self.last:
            raise StopIteration
        self.position += 1
        return self.last

    def remaining(self) -> int:
        sizes = list(map(len, self.pools))
        if self.kind is itertools.product:
            return math.prod(sizes) - self.position
        total = sizes[0] - 1 if self.kind is itertools.pairwise else math.comb(sizes[0], 2)
        return 0 if self.last is not None and not self.last else max(total - self.position, 0)

    def skip(self, steps: int) -> None:
        if self.kind is itertools.pairwise:  # taking the items of an array would record each
            rest: Any = _iterator(self.pools[0])
            rest.__setstate__(self.position + steps)
            self.items, self.last = itertools.pairwise(rest), None
        else:
            next(itertools.islice(self.items, steps, steps), None)
        self.position += steps


def numbered_in(iterator: Any) -> Numbered | None:
    if type(iterator) is not map:
        return None
    reduced: Any = iterator.__reduce__()
    f, first, *_ = reduced[1]
    return first if f is tuple and type(first) is Numbered else None


def _is_sequence(values: Any) -> bool:
    if type(values) in (np.ndarray, Tracer):
        return (
            id(values) not in LABELS
            and getattr(values, "ndim", 0) > 0
            and values.dtype.kind in "biufc"
        )
    return type(values) in (range, list, tuple, LazyList)


def _iterator(values: Any) -> Iterator[Any]:
    return iter(values if type(values) in (range, list, tuple) else Rows(values))


def _pool(values: Any) -> Any:
    return values if type(values) is range else tuple(lift(values))


def _product(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    repeat = kwargs.get("repeat", 1)
    if not (args and all(map(_is_sequence, args)) and type(repeat) is int and repeat > 0):
        return call(*args, **kwargs)
    pools = tuple(map(_pool, args))
    return map(tuple, Numbered(itertools.product, pools * repeat, call(*pools, **kwargs)))


def _combinations(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    is_of_two = len(args) == 2 and type(args[1]) is int and args[1] == 2
    if kwargs or not (is_of_two and _is_sequence(args[0])):
        return call(*args, **kwargs)
    pool = _pool(args[0])
    return map(tuple, Numbered(itertools.combinations, (pool,), call(pool, 2)))


def _pairwise(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not _is_sequence(values := args[0]):
        return call(*args, **kwargs)
    is_plain = type(values) in (range, list, tuple)
    items = call(values) if is_plain else itertools.pairwise(_iterator(values))
    return map(tuple, Numbered(itertools.pairwise, args, items))


def _indices(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    shape = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    if kwargs or not (shape and all(type(n) in (int, np.int64) and n >= 0 for n in shape)):
        return call(*args, **kwargs)
    pools = tuple(map(range, shape))
    return map(tuple, Numbered(itertools.product, pools, itertools.product(*pools)))


_STAND_INS: dict[Any, Function] = {
    itertools.product: _product,
    itertools.combinations: _combinations,
    itertools.pairwise: _pairwise,
    np.ndindex: _indices,
}


@replaces(*_STAND_INS)
def _stand_in(tape: Tape, f: Any) -> Function:
    return functools.partial(_STAND_INS[f], replacement_for(tape, f, _stand_in))
