"""The list that a compiled loop has built. Most go straight into an array, and never need their items."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex


class LazyList:
    """It stands for `items`, which it fills when anything else than an item or its length is asked."""

    __slots__ = ("_item", "_items", "_length", "_made", "_stacked")
    #: Whether there has ever been one.
    exist = False

    def __init__(
        self,
        items: list[Any],
        length: int,
        item: Callable[[int], Any],
        stacked: Callable[[], Any] | None,
    ) -> None:
        """`item` makes those after the `items` so far. `stacked` gives all as one array."""
        LazyList.exist = True
        self._items, self._length, self._stacked = items, length, stacked
        self._item: Callable[[int], Any] | None = item
        self._made: dict[int, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def become(
        self, kept: int, length: int, item: Callable[[int], Any], stacked: Callable[[], Any] | None
    ) -> None:
        """Another loop has changed all but its first items."""
        del self._items[kept:]
        self._length, self._item, self._stacked = length, item, stacked
        self._made = {position: x for position, x in self._made.items() if position < kept}

    def filled(self) -> list[Any]:
        if self._item is not None:
            self._items += map(self.__getitem__, range(len(self._items), self._length))
            self._item = self._stacked = None
        return self._items

    def stacked(self) -> Any:
        """What NumPy would make of it; or the list, if that is not known."""
        return self.filled() if self._stacked is None else self._stacked()

    @property
    def first_items(self) -> list[Any]:
        return self._items

    @property
    def is_lazy(self) -> bool:
        return self._item is not None

    def __len__(self) -> int:
        return self._length if self.is_lazy else len(self._items)

    def __getitem__(self, key: Any) -> Any:
        if self._item is None or not isinstance(key, SupportsIndex):
            return self.filled()[key]
        if (position := range(self._length)[key]) < len(self._items):
            return self._items[position]
        if position not in self._made:
            self._made[position] = item = self._item(position)
            if type(item) is list:  # it may be changed, and is no view of the array
                self._stacked = None
        return self._made[position]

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
    def method(self: LazyList, *args: Any) -> Any:
        return f(
            self.filled(),
            *[x.filled() if type(x) is LazyList and f is not operator.setitem else x for x in args],
        )

    return method


for _name in "setitem delitem contains eq ne lt le gt ge add iadd mul imul".split():
    setattr(LazyList, f"__{_name}__", _delegating(getattr(operator, _name)))
LazyList.__rmul__ = _delegating(operator.mul)  # type: ignore[attr-defined]
