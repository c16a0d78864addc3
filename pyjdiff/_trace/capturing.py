"""Which of the user's loops this thread captures, and who wants to hear of them."""

import enum
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pyjdiff._base.source import NOWHERE, Source
from pyjdiff._runtime.progress import Task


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


class Contents(NamedTuple):
    """Of a compiled loop."""

    #: The lines that gave instructions.
    lines: frozenset[Source]
    #: The loop's own function, and those that it has called. They may define others.
    functions: tuple[CodeType, ...]


class Note(NamedTuple):
    #: Its first line.
    loop: Source
    outcome: Outcome
    #: How many of its steps had been taken.
    step: int = 0
    #: It completes "it ...", and is about that line.
    reason: str = ""
    source: Source = NOWHERE
    last_line: int = 0
    contents: Contents | None = None

    def covers(self, source: Source) -> bool:
        return source[0] == self.loop[0] and self.loop[1] <= source[1] <= self.last_line


class _Settings(threading.local):
    loops = Loops.LONG
    notes: list[Note] | None = None

    def __init__(self) -> None:
        #: By its first line, why Python last had to take a step of each loop in the open trace.
        self.failures: dict[Source, Note] = {}
        #: The outermost trace that has come to a long loop.
        self.tape: Any = None


CAPTURING = _Settings()


def tell(note: Note) -> None:
    if note.reason:
        CAPTURING.failures[note.loop] = note
    if CAPTURING.notes is not None:
        CAPTURING.notes.append(note)


def meet_loop(tape: Any) -> None:
    """The loop is worth capturing. Only such a trace can be long, so no other pays for this."""
    if CAPTURING.tape is not None and CAPTURING.tape.live:
        return
    CAPTURING.tape, task = tape, Task("tracing", lambda: len(tape.statements))

    def end() -> None:
        task.end()
        CAPTURING.tape, CAPTURING.failures = None, {}

    tape.on_close.append(end)


def failure_of_open_loop() -> Note | None:
    """Of the innermost loop that is running step by step because it could not be compiled."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        line = frame.f_code.co_filename, frame.f_lineno or 0
        if around := [note for note in CAPTURING.failures.values() if note.covers(line)]:
            return max(around, key=lambda note: note.loop)
        frame = frame.f_back
    return None


@contextmanager
def capturing(loops: Loops) -> Iterator[None]:
    before, CAPTURING.loops = CAPTURING.loops, loops
    try:
        yield
    finally:
        CAPTURING.loops = before
