"""Text of an object that holds a hidden array shows the array's true contents."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyjdiff._capture.reach import Reach, hidden_in
from pyjdiff._trace.promotion import Promotion
from pyjdiff._trace.tape import CURRENT, Tape


@contextlib.contextmanager
def showing(tape: Tape | None, values: Iterable[Any]) -> Iterator[None]:
    """For code that only makes text of `values`: the arrays in them hold their true contents."""
    found = hidden_in(tape, Reach(values)) if tape is not None and tape.promotions else []
    with contextlib.ExitStack() as stack:
        for promotion in {x for x in found if type(x) is Promotion}:
            promotion.tape.showed_floats.append(math.nan)  # which stands for any
            stack.enter_context(promotion.shown())
            if (watch := promotion.tape.watch) is not None:
                stack.callback(setattr, watch, "is_paused", watch.is_paused)
                watch.is_paused = True
        yield


class Shown:
    """Takes the place of a value in an f-string."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def _text(self, make: Callable[..., str], *args: Any) -> str:
        with showing(CURRENT.tape, [self._value]):
            return make(self._value, *args)

    __repr__ = functools.partialmethod(_text, repr)
    __str__ = functools.partialmethod(_text, str)
    __format__ = functools.partialmethod(_text, format)
