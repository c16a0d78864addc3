"""Warnings that point at the user's line."""

import itertools
import sys
import warnings
from types import FrameType

from pyjdiff._base.source import (
    InPackage,
    describe,
    is_library_file,
    is_our_file,
    source_in,
    user_source,
)


def warn(message: str) -> None:
    """Once for each call into pyjdiff, in which NumPy and several programs may find one cause."""
    frame: FrameType | None = sys._getframe()
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    outermost = next(frame for frame in reversed(stack) if is_our_file(frame.f_code.co_filename))
    # Kept among that frame's variables, so it ends with the call, and other calls pay nothing.
    given = outermost.f_locals.setdefault("<warnings>", set())
    if (cause := message.partition("\n")[0]) not in given:  # Julia adds the line
        given.add(cause)
        inner = itertools.takewhile(lambda f: is_library_file(f.f_code.co_filename), stack)
        if type(source := user_source()) is InPackage and source.users_line:
            message += f"\n{describe(source)}" * (source_in(message) is None)
            filename = source.users_line[0]
            inner = itertools.takewhile(lambda f: f.f_code.co_filename != filename, stack)
        warnings.warn(message, RuntimeWarning, stacklevel=1 + len(list(inner)))
