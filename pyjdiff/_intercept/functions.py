"""Hooked copies of the user's functions."""

import weakref
from types import CodeType, FunctionType
from typing import Any

from pyjdiff._intercept.rewriting import rewrite
from pyjdiff._source import is_library_file

#: By the id of a code object (those from different files can compare equal): its hooked copy, or
#: None if it is one.
_rewritten: dict[int, CodeType | None] = {}


def _remember(code: CodeType, replacement: CodeType | None) -> None:
    _rewritten[id(code)] = replacement
    weakref.finalize(code, _rewritten.pop, id(code), None).atexit = False


def _hooked_code(code: CodeType) -> CodeType:
    if id(code) not in _rewritten:
        copy = rewrite(code, _hooked_code)
        _remember(copy, None)
        _remember(code, copy)
    return _rewritten[id(code)] or code


def is_users(f: Any) -> bool:
    return type(f) is FunctionType and not is_library_file(f.__code__.co_filename)


def hooked(f: Any) -> Any:
    """The hooked copy of a function of the user's. Anything else is returned as it is."""
    if not is_users(f) or (code := _hooked_code(f.__code__)) is f.__code__:
        return f
    copy = FunctionType(code, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy
