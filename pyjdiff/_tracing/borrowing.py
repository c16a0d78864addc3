"""Large plain arrays that a gradient reads where they lie, for as long as nothing can change them.

A constant must reach the program as it was at its use, and a copy of a data matrix costs more than
the arithmetic on it. So the copy is put off until something may write into the array, which in most
functions is never. `pyjdiff/_intercept/harmless.py` tells when that is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyjdiff._tracing.memory import owner_of
from pyjdiff._tracing.refusals import refuse

if TYPE_CHECKING:
    from pyjdiff._tracing.tape import Node, Tape

_SAMPLES = 61


def _sample(array: Any) -> bytes:
    return array.flat[:: array.size // _SAMPLES + 1 | 1].tobytes()


class Borrowed(dict[Any, tuple["Node", bytes]]):
    """By address and layout, each borrowed input, and a sample of it that shows an unseen write."""

    def input(self, tape: Tape, array: Any) -> Node | None:
        if len(tape.regions) != 1 or tape.replayed:
            return None
        owner = owner_of(array)
        # Files and other processes can change memory that is not NumPy's, and a small view would
        # keep the whole of a temporary alive.
        if not owner.flags.owndata or owner.nbytes > 2 * array.nbytes:
            return None
        key = array.__array_interface__["data"][0], array.dtype, array.shape, array.strides
        if key not in self:
            self[key] = tape.input(array.view()), _sample(array)
        return self[key][0]

    def copy_overlapping(self, array: Any = None) -> None:
        """Give the inputs that may share memory with `array`, or all, copies of their own."""
        for key, (node, _) in list(self.items()):
            if array is None or np.may_share_memory(array, node.value):
                _check(*self.pop(key))
                node.value = node.value.copy(order="K")

    def check(self) -> None:
        for node, sample in self.values():
            _check(node, sample)


def _check(node: Node, sample: bytes) -> None:
    if _sample(node.value) != sample:
        refuse(
            f"An array of shape {node.shape} that the function has used was then changed by code "
            "that pyjdiff cannot see, such as another thread.",
            "Use a copy of it.",
        )


def stop_borrowing(tape: Tape | None) -> None:
    """Code is about to run that may write anywhere, now or when the function returns to it."""
    if tape is not None and (borrowed := tape.borrowed) is not None:
        tape.borrowed = None
        borrowed.copy_overlapping()
