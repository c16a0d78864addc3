"""Putting back the arrays and the generators that a call can reach, whoever has changed them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._base.memory import owner_of, real_parts, same_bits
from pyjdiff._capture.draws import GLOBAL, set_state, state_of
from pyjdiff._capture.randomness import NUMPY_GENERATORS
from pyjdiff._capture.reach import Reach
from pyjdiff._ir.program import DTYPES


def _put_back(array: Any, old: Any) -> None:
    for now, before in zip(real_parts(array), real_parts(old)):
        np.copyto(now, before, where=~same_bits(now, before))


def _is_restorable(array: Any) -> bool:
    """A file that is mapped into memory may be too large to copy."""
    return array.flags.writeable and array.dtype in DTYPES and owner_of(array).base is None


@contextlib.contextmanager
def restoring_arrays_and_generators(*roots: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for value in Reach((GLOBAL, *roots), into_code=True):
            if type(value) is np.ndarray and _is_restorable(value):
                stack.callback(_put_back, value, value.copy("K"))
            elif issubclass(type(value), NUMPY_GENERATORS):
                stack.callback(set_state, value, state_of(value))
            elif type(value) is random.Random:
                stack.callback(value.setstate, value.getstate())
        yield
