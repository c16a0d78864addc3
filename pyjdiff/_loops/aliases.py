"""Arrays of a loop that share memory. To its code, each operand is an array of its own."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pyjdiff._loops.values import Memory, Restart, Unsupported
from pyjdiff._loops.world import World, base_of
from pyjdiff._trace.tracer import Tracer, lift, peek, steps_of
from pyjdiff._trace.views import Gather


def _is_moving(array: Any) -> bool:
    """Whether it is a view at a traced index, which may lie elsewhere in another run."""
    return type(array) is Tracer and any(isinstance(step, Gather) for step in steps_of(array))


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is not Tracer or type(b) is not Tracer:
        return type(a) is type(b) is np.ndarray and np.shares_memory(a, b)
    return base_of(a) is base_of(b) and (
        _is_moving(a) or _is_moving(b) or np.shares_memory(peek(a), peek(b))
    )


def _lies_in(array: Any, base: Any) -> bool:
    """Whether an offset and strides say where it is in `base`."""
    part, whole = peek(array), peek(base)
    is_even = (
        type(whole) is np.ndarray
        and part.dtype == whole.dtype
        and all(n % part.itemsize == 0 for n in part.strides)
    )
    return (
        is_even
        and whole.flags.c_contiguous
        and part.flags.aligned
        and np.shares_memory(part, whole)
        and not _is_moving(array)
    )


def are_apart(world: World, copied: Sequence[Any]) -> bool:
    """Whether none of these arrays may overlap another of them, or of the loop's."""
    own, spans = set(map(id, copied)), []
    for array in [*world.arrays.values(), *world.copied]:
        if type(contents := peek(lifted := lift(array, fills=False))) is np.ndarray:
            is_traced = type(lifted) is Tracer
            bounds = (0, math.inf) if _is_moving(lifted) else byte_bounds(contents)
            spans.append((id(base_of(lifted)) * is_traced, *bounds, id(array) in own))
    for _, group in itertools.groupby(sorted(spans), operator.itemgetter(0)):
        end = own_end = -1.0
        for _, start, stop, is_own in group:
            if start < (end if is_own else own_end):
                return False
            end, own_end = max(end, stop), max(own_end, stop if is_own else -1)
    return True


def check_apart(world: World, written: Sequence[Memory]) -> None:
    """If a `written` array overlaps another, start again with both as views of their base."""
    for memory in written:
        array = lift(world.arrays[memory])
        base, others = (
            base_of(array),
            [lift(x) for other, x in world.arrays.items() if other is not memory],
        )
        if any(_overlap(array, lift(x, fills=False)) for x in world.copied):
            raise Unsupported("writes into an array that it also has in a list")
        if any(_overlap(array, x) for x in others):
            views = [x for x in (array, *others) if base_of(x) is base or _overlap(array, x)]
            if id(base) in world.knowledge.shared or not all(
                base_of(x) is base and _lies_in(x, base) for x in views
            ):
                raise Unsupported("writes into an array that it also has by another name")
            world.knowledge.shared.add(id(base))
            raise Restart
