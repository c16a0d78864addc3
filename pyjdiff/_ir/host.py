"""The Python functions that statements name; `julia/solvers/host.jl` calls them."""

import itertools
import os
import re
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.source import describe, user_source
from pyjdiff._ir.declarations import having

#: The primitives whose parameter `callee` is a `HostFunction`.
HOST_PRIMITIVES = having(calls="python")

# From a random start, so that a program of another process finds no stranger in this one.
_numbers = itertools.count(int.from_bytes(os.urandom(6)))
_alive: weakref.WeakValueDictionary[int, "HostFunction"] = weakref.WeakValueDictionary()
#: Python's programs keep their functions alive. A program that Julia traced cannot.
_recent: deque["HostFunction"] = deque(maxlen=64)


class Unsolved(Exception):
    """A solver has no result that can be differentiated. It holds the cause and the way out."""


class Unfinished(Unsolved):
    """A solver has given up, where another method or tolerance might not."""


class HostFunction:
    """Those with equal keys do the same, so programs that hold them are one program."""

    #: The share of its results that may be the error of a solver.
    accuracy = 0.0
    #: The whole message that refuses a gradient through it, if it has one of its own.
    refusal: str | None = None
    #: Whether it knows the transpose of its linear part, which is otherwise found by probing.
    has_transpose = False

    def __init__(self, name: str, key: Hashable = None) -> None:
        #: What the user knows it by.
        self.name = name
        self.number = next(_numbers)
        self._key = self.number if key is None else (type(self), key)
        _alive[self.number] = self
        _recent.append(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        """The results of a statement, from its other parameters and copies of its operands."""
        raise NotImplementedError


def accuracy_of(number: int) -> float:
    return _alive[number].accuracy if number in _alive else 0.0


def explain_failure(message: str, lines: str) -> str:
    """Julia's `message` and its `lines`, or the refusal of the function that it knows by number."""
    if (found := re.search(r" \(host function (\d+)\)", message)) is None:
        return message + lines
    function = _alive.get(int(found[1]))
    return (function and function.refusal) or message.replace(found[0], "") + lines


def serve_host(callback: dict[str, Any]) -> dict[str, Any]:
    (number, *params), (filename, lineno) = callback["params"], callback["source"]

    def line() -> str:
        """A statement that is computed as it is traced has none yet."""
        return describe((filename, lineno) if filename else user_source())

    if (function := _alive.get(number)) is None:
        cause = "The program calls a Python function that is gone, or is of another process."
        raise DifferentiationError(f"{cause}\n{line()}\nTrace it again.")
    try:
        return {"results": function.run(callback["host"], params, callback["operands"])}
    except Unsolved as failure:
        cause, way_out = failure.args
        raise DifferentiationError(f"{cause}\n{line()}\n{way_out}") from None
