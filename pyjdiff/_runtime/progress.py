"""One line on a terminal that says what a slow call is doing.

The call only lists its tasks. A thread, which lasts as long as there are any, draws the line after
the cursor. It is erased when the last task ends, and before Python writes anything else there.
"""

import _thread
import contextlib
import functools
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Self

from pyjdiff._base.source import Source, is_library_file, is_our_file

#: How long a call must have taken, and the terminal have been quiet, before the line is drawn.
DELAY_SECONDS = 2.0
_PERIOD_SECONDS = 0.2
_ERASE = "\x1b[K"
#: The cursor is saved and put back, and what does not fit is cut off instead of wrapping.
_LINE = "\x1b7\x1b[K\x1b[?7l{}\x1b[?7h\x1b8"


class Task:
    """What this thread is `doing` until `end`. With None, something else draws on the terminal."""

    def __init__(self, doing: str | None, operations: Callable[[], int] | None = None) -> None:
        self.doing, self.operations = doing, operations
        self._display = _display if _is_terminal(sys.stderr) and _display.add(self) else None

    def end(self) -> None:
        if self._display is not None:
            self._display.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.end()


def _file_of(stream: Any) -> Any:
    buffer = stream.buffer if type(stream) is io.TextIOWrapper else None
    return getattr(buffer, "raw", buffer)


def _is_terminal(stream: Any) -> bool:
    file = _file_of(stream)
    is_terminal = type(file) is io.FileIO and not file.closed and file.isatty()
    return is_terminal and os.environ.get("TERM") != "dumb"


def _stack_of(thread: int) -> list[Source]:
    """Its lines, innermost first."""
    frame = sys._current_frames().get(thread)
    return (
        [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)] if frame else []
    )


def _describe(task: Task, stack: list[Source], seconds: float) -> str | None:
    is_debugging = any(os.path.basename(file) == "bdb.py" for file, _ in stack)
    if task.doing is None or is_debugging:
        return None
    count = f", {task.operations():,} operations" if task.operations else ""
    lines = (f", at {os.path.basename(f)}:{line}" for f, line in stack if not is_library_file(f))
    text = f"pyjdiff: {task.doing}{count}{next(lines, '')} ({seconds:.0f} s)"
    return "".join(filter(str.isprintable, text))


class _Display:
    """It shows the innermost task of one thread: the first that has any."""

    def __init__(self) -> None:
        # Re-entrant, for a signal handler that prints.
        self._lock = threading.RLock()
        self._tasks: list[Task] = []
        self._owner = self._descriptor = 0
        self._start = self._quiet_since = 0.0
        self._has_thread = self._is_drawn = False
        #: The files under `sys.stdout` and `sys.stderr` whose writes erase the line first.
        self._watched: list[Any] = []

    def add(self, task: Task) -> bool:
        with self._lock:
            if not self._tasks:
                self._owner, self._descriptor = threading.get_ident(), sys.stderr.fileno()
                self._start = self._quiet_since = time.monotonic()
            elif self._owner != threading.get_ident():
                return False
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    _thread.start_new_thread(self._keep_drawing, ())
                    self._has_thread = True
            self._tasks.append(task)
            return True

    def remove(self, task: Task) -> None:
        with self._lock:
            if task in self._tasks:  # with any whose own end Ctrl-C has skipped
                del self._tasks[self._tasks.index(task) :]
            if not self._tasks:
                self._erase()
                self._stop_watching()

    def _keep_drawing(self) -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            with self._lock:
                if not self._tasks:
                    self._has_thread = False
                    return
                self._watch()
                if time.monotonic() - self._quiet_since >= DELAY_SECONDS:
                    self._draw()

    def _draw(self) -> None:
        stack = _stack_of(self._owner)
        if not any(is_our_file(file) for file, _ in stack):  # Ctrl-C has skipped a task's end
            return self.remove(self._tasks[0])
        text = _describe(self._tasks[-1], stack, time.monotonic() - self._start)
        if text is None:
            return self._erase()
        self._is_drawn = True
        self._send(_LINE.format(text))

    def _erase(self) -> None:
        if self._is_drawn:
            self._send(_ERASE)
            self._is_drawn = False

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, text.encode(errors="replace"))

    def _watch(self) -> None:
        """Below the streams, which loggers hold on to and which `jit` checks by identity."""
        for file in map(_file_of, filter(_is_terminal, (sys.stdout, sys.stderr))):
            if "write" not in vars(file):
                file.write = functools.partial(self._write_instead, file)
                self._watched.append(file)

    def _stop_watching(self) -> None:
        while self._watched:
            vars(self._watched.pop()).pop("write", None)

    def _write_instead(self, file: io.FileIO, data: Any) -> int:
        with self._lock:
            self._erase()
            self._quiet_since = time.monotonic()
            return io.FileIO.write(file, data)

    def after_fork(self) -> None:
        self._stop_watching()
        vars(self).update(vars(_Display()))


_display = _Display()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_display.after_fork)
