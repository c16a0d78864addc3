"""Exceptions on their way between the languages (see `julia/crossing/failures.jl`)."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

from pyjdiff._base.errors import DifferentiationError, GuardFailed
from pyjdiff._base.source import describe, is_library_file, with_calls
from pyjdiff._base.warnings import warn
from pyjdiff._ir.host import explain_failure
from pyjdiff._runtime import openssl
from pyjdiff._runtime.messages import Message

_EXCEPTIONS: dict[str, type[Exception]] = {
    "no_rule": DifferentiationError,
    "undefined": DifferentiationError,
    "guard": GuardFailed,
    "index": IndexError,
    "memory": MemoryError,
}
_numbers = itertools.count()


class JuliaError(RuntimeError):
    """An exception from Julia that has no counterpart in Python."""


class Failures:
    """The exceptions that Python handed to Julia in one conversation, which may come back."""

    def __init__(self) -> None:
        self._raised: dict[int, BaseException] = {}

    def outcome_of(self, f: Callable[..., Any], *args: Any) -> Message:
        try:
            return {"result": f(*args)}
        except BaseException as error:
            self._raised[number := next(_numbers)] = error
            return {"error": type(error).__name__, "message": _report(error), "number": number}

    def result_of(self, reply: Message) -> Any:
        for error in self._raised.values():
            if not isinstance(error, Exception):  # Ctrl-C and sys.exit are not Julia's to catch
                raise error
        if "error" not in reply:
            return reply["result"]
        message = with_calls(reply["message"])
        if reply["error"] == "warning":  # of a program that ran to its end
            return warn(message)
        lines = "".join(f"\n{describe((file, line))}" for file, line in reply["frames"])
        original = self._raised.get(reply["number"])
        if original is None:
            text = explain_failure(message, lines) + openssl.advice_on(message)
            raise _EXCEPTIONS.get(reply["error"], JuliaError)(text)
        if lines:
            original.add_note(f"It was raised in a call from Julia{lines}")
        raise original


def _report(error: BaseException) -> str:
    """The message, and the user's lines that it has passed, innermost first."""
    try:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        text = "(its message could not be made)"
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    lines = [describe(frame) for frame in reversed(frames) if not is_library_file(frame[0])]
    report = "\n".join([text, *[line for line in dict.fromkeys(lines) if line not in text]])
    return report.encode(errors="backslashreplace").decode()
