"""Iterating over an array, in a way from which a captured loop can tell where it is."""

from typing import Any

from pyjdiff._trace.tracer import lift


class Rows:
    """Python's own iterator over sequences takes it from here."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, position: int) -> Any:
        if position >= len(self.array):
            raise IndexError
        # The loop's body may have written a traced value into an element that was still to come.
        return lift(self.array, fills=False)[position]
