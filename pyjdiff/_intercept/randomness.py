"""Noticing random draws, which a replayed program must not freeze."""

import pickle
import random
import sys
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

import numpy as np

from pyjdiff._intercept.functions import runs_unhooked
from pyjdiff._tracing.tape import Tape

DRAWS = "draws random numbers, or from a generator made outside it"

#: Names of library functions that draw from a generator of their own.
_SAMPLERS = ("rvs", "random", "sample", "resample")


def _may_draw(value: Any) -> bool:
    if type(value) is GeneratorType:
        return runs_unhooked(value.gi_code)
    # np.random is imported lazily; until then nothing can be one of its generators.
    module = sys.modules.get("numpy.random")
    kinds = () if module is None else (module.Generator, module.RandomState, module.BitGenerator)
    return isinstance(value, (random.Random, *kinds))


def note_arguments(tape: Tape, values: Iterable[Any]) -> None:
    if any(map(_may_draw, values)):
        tape.unrepeatable = DRAWS


def note_callee(tape: Tape, f: Any) -> None:
    if _may_draw(getattr(f, "__self__", None)) or getattr(f, "__name__", None) in _SAMPLERS:
        tape.unrepeatable = DRAWS


def global_state() -> Any:
    """Libraries draw from the global generators without any hook seeing it."""
    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()
