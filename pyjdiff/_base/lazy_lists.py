"""The list that a compiled loop has built. Most go into an array, and never need their items."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Source(Protocol):
    """The items of a list, as the arrays that a compiled loop has filled."""

    @property
    def length(self) -> int: ...

    def item(self, position: int) -> Any: ...

    def part(self, positions: range) -> "Source": ...

    def stacked(self, first: list[Any]) -> Any:
        """What NumPy would make of the list, if it has these `first` items of its own; or None."""


class LazyList:
    """It stands for the list of its `first` items, and adds the others once they are needed."""

    __slots__ = ("_made", "first", "source")
    #: Whether there has ever been one.
    exist = False

    def __init__(self, first: list[Any], source: Source) -> None:
        LazyList.exist = True
        self.first = first
        #: None once it is filled.
        self.source: Source | None = source
        self._made: dict[int, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def become(self, kept: int, source: Source) -> None:
        """Another loop has changed all but so many of its items."""
        if any(
            type(x) in (list, tuple, dict) or getattr(x, "ndim", 0) for x in self._made.values()
        ):
            self.filled()  # an item that was taken may be changed, and must stay the same object
        del self.first[kept:]
        self.source, self._made = source, {}

    def filled(self) -> list[Any]:
        if self.source is not None:
            self.first += [self[i] for i in range(len(self.first), len(self))]
            self.source = None
        return self.first

    @property
    def is_lazy(self) -> bool:
        """A list or a dict among its items is no view of the source, and may have changed."""
        return self.source is not None and {list, dict}.isdisjoint(map(type, self._made.values()))

    def stacked(self) -> Any:
        """What NumPy would make of it; or the list, if that is not known."""
        whole = self.source.stacked(self.first) if self.source and self.is_lazy else None
        return self.filled() if whole is None else whole

    def __len__(self) -> int:
        return len(self.first) if self.source is None else self.source.length

    def __getitem__(self, key: Any) -> Any:
        if self.source is None or not (type(key) is slice or hasattr(key, "__index__")):
            return self.filled()[key]
        at = range(len(self))[key]
        if isinstance(at, range):
            is_plain = (
                at.step > 0
                and len(at) > 1
                and self.is_lazy
                and type(self[-1]) not in (list, dict)  # taken, so `become` keeps what is shared
            )
            return (
                LazyList(self.first[at.start : at.stop : at.step], self.source.part(at))
                if is_plain
                else self.filled()[key]
            )
        if at >= len(self.first) and at not in self._made:
            self._made[at] = self.source.item(at)
        return self.first[at] if at < len(self.first) else self._made[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.filled())

    def __getattr__(self, name: str) -> Any:
        return getattr([] if name.startswith("__array") else self.filled(), name)

    def __radd__(self, other: Any) -> Any:
        return other + self.filled()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.filled(),)

    def __repr__(self) -> str:
        return repr(self.filled())

    __hash__ = None  # type: ignore[assignment]


def _delegating(f: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        lists = args[:1] if f is operator.setitem else args
        return f(*[x.filled() if type(x) is LazyList else x for x in lists], *args[len(lists) :])

    return method


for _name in "setitem delitem contains eq ne lt le gt ge add iadd mul imul".split():
    setattr(LazyList, f"__{_name}__", _delegating(getattr(operator, _name)))
LazyList.__rmul__ = _delegating(operator.mul)  # type: ignore[attr-defined]
