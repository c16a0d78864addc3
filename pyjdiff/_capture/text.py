"""Numbers read back from text, after a traced float was written as text."""

import ast
import configparser
import decimal
import fractions
import io
import math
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
    if kind is np.ndarray:
        return value.ravel()[: None if value.dtype.kind in "SU" else 1].tolist()
    return [value.getvalue() if kind is io.StringIO and not value.closed else value]


def shows_a_number(value: Any) -> bool:
    return any(
        issubclass(type(item), (str, bytes)) and _NUMBER.search(str(item)) for item in _items(value)
    )


def _literals(source: Any) -> list[Any]:
    """Of source code that has been parsed or compiled."""
    if type(source) is CodeType:
        return [x for item in _items(source.co_consts) for x in (item, *_literals(item))]
    nodes = ast.walk(source) if issubclass(type(source), ast.AST) else ()
    return [node.value for node in nodes if type(node) is ast.Constant]


def _may_be_shown(tape: Tape, literal: Any) -> bool:
    """Whether a float that was shown rounds to it. Most literals are a formula's own constants."""
    if type(literal) is not float or not math.isfinite(literal):
        return type(literal) is complex
    last_place = 10.0 ** int(decimal.Decimal(repr(literal)).as_tuple().exponent)
    return any(
        not np.all(abs(abs(part) - abs(literal)) > last_place)
        for shown in tape.showed_floats
        for part in ([shown.real, shown.imag] if np.iscomplexobj(shown) else [shown])
    )


def check_parsed(tape: Tape, f: Any, source: Any, result: Any) -> Any:
    """`result`, which `f` made from `source`, unless it may be a traced float read back."""
    is_real = any(issubclass(type(item), _REALS) for item in _items(result))
    is_real = is_real or any(_may_be_shown(tape, literal) for literal in _literals(result))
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
