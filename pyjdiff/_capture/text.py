"""Numbers read back from text, after a traced float was written as text."""

import ast
import configparser
import decimal
import fractions
import io
import re
import sys
from types import CodeType
from typing import Any

import numpy as np

from pyjdiff._trace.tape import Tape, refuse

_NUMBER = re.compile(r"(?<![\w.])\d+(\.\d*)?([eE][-+]?\d+)?(?![\w.])")
_REALS = (float, complex, np.inexact, decimal.Decimal, fractions.Fraction)
_PARSERS = (configparser.RawConfigParser, configparser.SectionProxy)


def _items(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return [x for item in (value.values() if kind is dict else value) for x in _items(item)]
    if kind is CodeType:
        return _items(value.co_consts)
    if issubclass(kind, ast.AST):
        return [node.value for node in ast.walk(value) if type(node) is ast.Constant]
    if kind is np.ndarray:
        return value.ravel()[: None if value.dtype.kind in "SU" else 1].tolist()
    return [value.getvalue() if kind is io.StringIO and not value.closed else value]


def shows_a_number(value: Any) -> bool:
    return any(
        issubclass(type(item), (str, bytes)) and _NUMBER.search(str(item)) for item in _items(value)
    )


def check_parsed(tape: Tape, f: Any, source: Any, result: Any) -> Any:
    """`result`, which `f` made from `source`, unless it may be a traced float read back."""
    is_real = any(issubclass(type(item), _REALS) for item in _items(result))
    # The argument of a parser's method is only the key to its text.
    is_kept = issubclass(type(getattr(f, "__self__", None)), _PARSERS)
    if (is_real or (f is int and tape.replayed)) and (is_kept or shows_a_number(source)):
        if is_real:
            refuse(
                "A float is read from text after a traced one was written as text, which would "
                "drop its gradient.",
                "Round with np.round, or parse the text before the function is called.",
            )
        tape.unrepeatable = "reads a number from text"
    return result


def evaluate(tape: Tape, source: Any, /, *scopes: Any, **named: Any) -> Any:
    """`eval`, in the scope of its caller."""
    if not named and (not scopes or scopes[0] is None):
        caller = sys._getframe(1)
        scopes = caller.f_globals, *(scopes[1:] or [caller.f_locals])
    return check_parsed(tape, eval, source, eval(source, *scopes, **named))
