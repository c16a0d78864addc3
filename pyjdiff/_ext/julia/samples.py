"""The arguments of a trace's latest calls to Julia, from which its loops are compiled."""

import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import Tracer, lift, peek

_MOST_SAMPLES = 8


@dataclass(eq=False)
class Sample:
    #: The arguments and the keywords, as plain values.
    arguments: Any
    calls_python: bool


@dataclass
class Samples:
    """Of one function."""

    latest: deque[Sample] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    #: One for each way through the function that a loop has been compiled with.
    used: deque[Sample] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))


_samples: weakref.WeakKeyDictionary[Tape, defaultdict[int, Samples]] = weakref.WeakKeyDictionary()


def samples_of(tape: Tape, handle: int) -> Samples:
    """A trace keeps none until this is first called, so that one without loops pays nothing."""
    if tape not in _samples:
        _samples[tape] = defaultdict(Samples)
        tape.on_close.append(lambda: _samples.pop(tape, None))
    return _samples[tape][handle]


def _copied(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple.__new__(type(x) if hasattr(x, "_fields") else tuple, map(_copied, x))
    if isinstance(x, list):
        return list(map(_copied, x))
    if type(x) is dict:
        return {key: _copied(item) for key, item in x.items()}
    x = peek(x) if type(x := lift(x)) is Tracer else x
    return np.array(x) if isinstance(x, np.ndarray) else x


def note_call(tape: Tape, handle: int, arguments: Any, calls_python: bool) -> None:
    if tape in _samples:
        _samples[tape][handle].latest.append(Sample(_copied(arguments), calls_python))
