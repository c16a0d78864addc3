"""What the other threads of the process can get at."""

import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from pyjdiff._base.source import is_in_package, is_library_file, is_our_file
from pyjdiff._capture.reach import KEEPERS, Reach


def reachable_by_others(all_of_them: bool) -> Iterator[Any]:
    """A worker's arrays can nearly always be reached from the main thread, which handed out the
    work, and from the other workers. So those two count only with `all_of_them`."""
    stacks = {ident: _stack(frame) for ident, frame in sys._current_frames().items()}
    own = _entry(stacks.pop(threading.get_ident()))  # or this frame would hold itself
    main = threading.main_thread().ident
    all_of_them |= threading.get_ident() == main
    for ident, stack in stacks.items():
        if all_of_them or (ident != main and _entry(stack) not in (own, None)):
            yield from _reach_of(stack)


def _stack(frame: FrameType | None) -> list[FrameType]:
    """From the outermost frame to `frame`."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def _entry(stack: list[FrameType]) -> CodeType | None:
    """What the thread was started to run."""
    return next((frame.f_code for frame in stack if frame.f_globals is not vars(threading)), None)


def _reach_of(stack: list[FrameType]) -> Reach:
    """The installed packages that a kernel or a test runner has called are left out."""
    reach, is_kept = Reach((), names=(), into_code=True), False
    for frame in stack:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        filename = frame.f_code.co_filename
        is_kept |= package in KEEPERS
        if is_our_file(filename) or (is_kept and is_in_package(filename)):
            continue
        if not is_library_file(filename):
            reach.add_frame(frame)
        elif not is_kept:
            reach.add_variables(frame)
    return reach
