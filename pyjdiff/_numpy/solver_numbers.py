"""`int`, `min` and `max` of mapped numbers, computed so that they add no branch."""

import math
import operator
from typing import Any

import numpy as np

from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Function
from pyjdiff._numpy.python_numbers import as_python_number
from pyjdiff._numpy.stand_in_samples import is_off_path, stand_in
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import is_live, node_of, peek

ROUNDINGS: dict[Function, Function] = {
    int: np.trunc,
    math.floor: np.floor,
    math.ceil: np.ceil,
}


def is_in_solver() -> bool:
    return CURRENT.tape is not None and CURRENT.tape.mode.in_solver


def is_in_body() -> bool:
    return CURRENT.tape is not None and CURRENT.tape.mode.branches is not None


def _is_real(x: Any) -> bool:
    return isinstance(peek(x), (int, float, np.integer, np.floating))


def _varies(x: Any) -> bool:
    return is_live(x) and node_of(x).is_mapped and _is_real(x)


def rounded(call: Function, builtin: Function, /, *args: Any, **kwargs: Any) -> Any:
    """One of the `ROUNDINGS`. Any other argument than a mapped number is left to `call`."""
    if kwargs or len(args) != 1 or not _varies(x := args[0]):
        return call(builtin, *args, **kwargs)
    x = stand_in(x) if is_off_path(x._node.tape) else x
    guard_finite(x)
    return as_python_number(ROUNDINGS[builtin](x), np.int64)


def extreme(builtin: Function, values: list[Any]) -> Any:
    """`builtin(values)`, which is `min` or `max`."""
    if not (any(map(_varies, values)) and all(map(_is_real, values))):
        return builtin(values)
    beats: Function = operator.lt if builtin is min else operator.gt
    best = values[0]
    for x in values[1:]:
        best = np.where(beats(x, best), x, best)[()]
    return best
