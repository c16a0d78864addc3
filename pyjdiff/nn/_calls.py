"""Which layers are running in this thread, for error messages, summaries and pictures."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple


class LayerCall(NamedTuple):
    """A finished call of a layer."""

    #: Such as "2.0" for the first layer of the third; empty for the outermost.
    place: str
    layer: Any
    #: The arrays that it learns itself, without those of its sub-layers.
    parameters: list[Any]
    x: Any
    y: Any
    #: The positions of the statements that it put on the tape. None if it has sub-layers.
    statements: range | None

    @property
    def title(self) -> str:
        return f"{self.place}: {self.layer!r}" if self.place else repr(self.layer)


class WidthHint(NamedTuple):
    """`text` explains why a layer that was sized for `mistaken_for` is given `width`."""

    width: int
    mistaken_for: int
    text: str


class Observer:
    """Keeps an entry for each call of a layer, in the order in which the calls began."""

    def __init__(self) -> None:
        self.entries: list[Any] = []

    def entry(self, call: LayerCall) -> Any:
        raise NotImplementedError

    def note(self, call: LayerCall, position: int) -> None:
        """There were `position` entries when the call began."""
        if call.statements is not None:  # layers that it called as functions are part of it
            self.entries[position:] = [self.entry(call)]
        elif call.parameters:
            self.entries.insert(position, self.entry(call))


class _State(threading.local):
    place: str = ""
    hint: WidthHint | None = None
    observer: Observer | None = None


STATE = _State()


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(STATE, name)
    setattr(STATE, name, value)
    try:
        yield
    finally:
        setattr(STATE, name, before)


def inside(name: str) -> contextlib.AbstractContextManager[None]:
    """Layers that are called in here are at `name` within the current place."""
    return setting("place", f"{STATE.place}.{name}" if STATE.place else name)
