"""Python's functions that stand for operators, on labelled arrays and tracers."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

from pyjdiff._capture.callables import replacement_for, replaces
from pyjdiff._capture.labelled import accessed, has_tables, takes_over
from pyjdiff._trace.labels import LABELS, labelled_type
from pyjdiff._trace.tape import Tape

Function = Callable[..., Any]

ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
COMPARISONS = "lt le eq ne gt ge".split()
SIGNS = "neg pos invert abs".split()

_OF_ONE = [*SIGNS, "getitem", "setitem", "contains"]
_OF_TWO = [*ARITHMETIC, *[f"i{name}" for name in ARITHMETIC], "matmul", *COMPARISONS]
_UNARY = {getattr(operator, f"__{name}__") for name in _OF_ONE}
_UNARY |= {abs, round, list, tuple, set, copy.copy, copy.deepcopy}
_ACCESSES = (operator.getitem, operator.setitem)
#: Python's functions that only call a special method of their first argument.
_OPERATORS = [*_UNARY, *[getattr(operator, f"__{name}__") for name in _OF_TWO], pow, divmod]


@replaces(*_OPERATORS, is_first=True)
def _operator(tape: Tape, f: Function) -> Any:
    if not has_tables():
        return None
    return functools.partial(_call_operator, f, replacement_for(tape, f, after=_operator))


def _call_operator(f: Function, otherwise: Function, /, *args: Any, **kwargs: Any) -> Any:
    if f in _ACCESSES and len(args) > 1 and (table := accessed(*args)) is not None:
        return f(table, *args[1:])
    if f in _UNARY:
        found = labelled_type(args[0]) if args and id(args[0]) in LABELS else None
    else:
        found = takes_over(args) if len(args) == 2 else None
    return f(found.operand(args[0]), *args[1:], **kwargs) if found else otherwise(*args, **kwargs)
