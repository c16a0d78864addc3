"""Generators whose items will all be taken at once, so that a captured loop may give them together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, GeneratorType
from typing import Any


class _Drains(threading.local):
    def __init__(self) -> None:
        self.by_frame: dict[FrameType | None, list[Any]] = {}


_DRAINS = _Drains()


@contextmanager
def draining(values: Any) -> Iterator[list[Any]]:
    """If `values` is a generator, it may end early, and leave a list of its other items in this one."""
    frame, rest = values.gi_frame if type(values) is GeneratorType else None, list[Any]()
    _DRAINS.by_frame[frame] = rest
    try:
        yield rest
    finally:
        _DRAINS.by_frame.pop(frame, None)


def drain_of(frame: FrameType) -> list[Any] | None:
    return _DRAINS.by_frame.get(frame)
