"""Calls that take all the items of a list or a generator, which a compiled loop may give as one array."""

import threading
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList

Function = Callable[..., Any]

_NAMES = "array asarray stack vstack concatenate sum mean std var max min prod cumsum diff dot median"
TAKING_WHOLE = frozenset(map(id, (len, sum, *(getattr(np, name) for name in _NAMES.split()))))


class _Drains(threading.local):
    def __init__(self) -> None:
        self.by_frame: dict[FrameType | None, list[Any]] = {}


_DRAINS = _Drains()


def drain_of(frame: FrameType) -> list[Any] | None:
    """If a generator is being summed, it may end early and leave a list of its other items in this."""
    return _DRAINS.by_frame.get(frame)


def _sum_of(callee: Function, values: Any, start: Any) -> Any:
    if type(values) is LazyList:
        whole = values.stacked()
        is_plain = type(whole) is not list and whole.dtype.kind in "fc" and type(start) in (int, float)
        if is_plain and not isinstance(values[-1], (tuple, list)):
            return start + callee(np.sum)(whole, 0)
        values = values.filled()
    return callee(sum)(values, start)


def _sum(callee: Function, values: Any, /, start: Any = 0) -> Any:
    if type(values) is not GeneratorType:
        return _sum_of(callee, values, start)
    frame, rest = values.gi_frame, list[Any]()
    _DRAINS.by_frame[frame] = rest
    try:
        total = callee(sum)(values, start)
    finally:
        _DRAINS.by_frame.pop(frame, None)
    return total + _sum_of(callee, rest[0], 0) if rest else total


def call_on_whole(callee: Function, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`callee` gives what the user's code would call for a function."""
    if f is sum:
        return _sum(callee, *args, **kwargs)
    if args and type(args[0]) is LazyList:
        if f is len:
            return len(*args, **kwargs)
        args = (whole := args[0].stacked(), *args[1:])
        only_stacks = f is np.stack or (f is np.vstack and type(whole) is not list and whole.ndim == 2)
        if f is np.asarray or (only_stacks and type(whole) is not list and not (kwargs or args[1:])):
            f = np.array
    return callee(f)(*args, **kwargs)
