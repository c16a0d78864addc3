"""Warnings that point at the user's line."""

import sys
import warnings
from types import FrameType

from pyjdiff._source import is_library_file


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
