"""Which of the user's loops this thread captures, and who wants to hear of them."""

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pyjdiff._base.source import NOWHERE, Source


class Loops(enum.IntEnum):
    NONE = enum.auto()
    LONG = enum.auto()
    #: Short ones too, if they decide something from a traced value.
    DECIDING = enum.auto()
    ALL = enum.auto()


class Outcome(enum.Enum):
    #: It has begun, and is traced step by step unless something else is noted.
    ENTERED = enum.auto()
    COMPILED = enum.auto()
    #: It is not captured, at least from this step on.
    DECLINED = enum.auto()
    #: The compiled loop came to a step that Python had to take.
    STOPPED = enum.auto()


class Note(NamedTuple):
    loop: Source
    outcome: Outcome
    #: How many of its steps had been taken.
    step: int = 0
    #: It completes "it ...", and is about that line.
    reason: str = ""
    source: Source = NOWHERE


class _Settings(threading.local):
    loops = Loops.LONG
    notes: list[Note] | None = None


CAPTURING = _Settings()


@contextmanager
def capturing(loops: Loops) -> Iterator[None]:
    before, CAPTURING.loops = CAPTURING.loops, loops
    try:
        yield
    finally:
        CAPTURING.loops = before
