"""Noticing random draws that cannot be redone, which a replayed program must not freeze."""

import _random
import os
import random
from collections.abc import Iterable
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

from pyjdiff._base.errors import own_name
from pyjdiff._capture.draws import forbid_replay
from pyjdiff._capture.functions import runs_unhooked
from pyjdiff._trace.tape import Tape

#: Names of functions that draw from a generator of their own, perhaps in compiled code.
_SAMPLERS = ("rvs", "random", "sample", "rand", "randn", "randint", "urandom", "getrandom")

NUMPY_GENERATORS = (Generator, RandomState)
SOURCES = (*NUMPY_GENERATORS, BitGenerator, SeedSequence, _random.Random)

#: Every method by which one of the `SOURCES` may be drawn from.
METHOD_NAMES = frozenset(
    name
    for kind in (*SOURCES, random.Random)
    for name in dir(kind)
    if callable(getattr(kind, name)) and not name.startswith("_")
) - {"getstate", "seed"}


def _may_draw(value: Any) -> bool:
    if type(value) is GeneratorType:
        return runs_unhooked(value.gi_code)
    if type(value) in (MethodType, BuiltinMethodType):
        value = value.__self__
    return issubclass(type(value), SOURCES)


def note_arguments(tape: Tape, values: Iterable[Any]) -> None:
    if any(map(_may_draw, values)):
        forbid_replay(tape)


def note_callee(tape: Tape, f: Any, module: str) -> None:
    owner = getattr(f, "__self__", None)
    if f is np.random.default_rng or issubclass(type(owner), NUMPY_GENERATORS):  # see `sampling`
        return
    if _may_draw(owner) or own_name(f) in _SAMPLERS or module.startswith("numpy.random"):
        forbid_replay(tape)


def is_compiled_draw(f: Any) -> bool:
    is_method = issubclass(type(getattr(f, "__self__", None)), _random.Random)
    return f is os.urandom or (is_method and f.__name__ != "getstate")
