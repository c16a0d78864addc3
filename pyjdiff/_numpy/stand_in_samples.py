"""Harmless values for mapped operands, in code that is traced on values that would not reach it.

`math.sqrt(x)` under `if x > 0` is traced even if the `x` at hand is negative. That `x` is only a
sample, so another may take its place: the statements are the same, with their checks.
"""

from typing import Any

import numpy as np

from pyjdiff._numpy.handlers import Function
from pyjdiff._trace.tape import Node, Tape
from pyjdiff._trace.tracer import PYTHON_NUMBER, Tracer, is_live, node_of
from pyjdiff._trace.views import sample_row

_OF_VALUES = (ArithmeticError, IndexError, ValueError)


def is_off_path(tape: Tape) -> bool:
    return tape.mode.speculative or bool(tape.made_up_regions & tape.open_regions)


def _is_mapped(value: Any) -> bool:
    return is_live(value) and node_of(value).is_mapped


def stand_in(tracer: Tracer, shift: int = 0) -> Tracer:
    node = tracer._node.tape.read(node_of(tracer))  # so that regions capture the real one
    sample = sample_row(np.empty((0, *node.shape), node.dtype), 0)
    sample = np.asarray(sample + node.dtype.type(shift))
    return Tracer(Node(node.tape, node.id, sample, node.regions), tracer._kind)


def as_operand(value: Any) -> Any:
    """Python's own numbers raise at zero, and turn complex below it."""
    is_number = _is_mapped(value) and value._kind is PYTHON_NUMBER
    return stand_in(value, int(value.dtype.kind != "f")) if is_number else value


def as_index(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(as_index, key))
    return stand_in(key, 0) if _is_mapped(key) and key.dtype.kind in "iu" else key


def call_on_any(f: Function, is_pure: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args)`, on stand-ins if it raises for their values.

    If it `is_pure`, it neither writes into them nor returns a view, and gets stand-ins first.
    """
    if not any(map(_is_mapped, args)):
        return f(*args, **kwargs)
    error, tape = None, next(filter(_is_mapped, args))._node.tape
    unrepeatable = tape.unrepeatable
    for shift in (order := (0, 1, None) if is_pure else (None, 0, 1)):
        given = [x if shift is None or not _is_mapped(x) else stand_in(x, shift) for x in args]
        nodes = [x._node for x in given if type(x) is Tracer]
        try:
            result = f(*given, **kwargs)
        except _OF_VALUES as raised:
            error = raised if shift is None else error
            if shift != order[-1]:
                tape.unrepeatable = unrepeatable
            continue
        copies = [x for x in given if type(x) is Tracer]
        is_shared = any(result is x or getattr(result, "_base", None) is x for x in copies)
        if error is None or not (is_shared or nodes != [x._node for x in copies]):
            return result
    assert error is not None
    raise error
