"""Gathering loops of one shape into kernels, where the order of reads and writes allows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pyjdiff._ir.program import Shape

from .steps import Access, Call, Loop, Reduction, Routine, Step
from .views import Buffer

#: Operands and results in one kernel. It bounds registers, parameters and the time to compile.
MAX_WEIGHT = 200
#: How many stages a loop may move ahead. Further, its result would only hold memory for longer.
MAX_DISTANCE = 12


class Group:
    """Loops that one thread runs in turn at each index."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.loops: list[Loop] = []
        self.reduction: Reduction | None = None
        self.weight = 0
        self._accesses: dict[Buffer, set[Access]] = defaultdict(set)

    def accepts(self, loop: Loop, accesses: list[Access]) -> bool:
        return (
            loop.shape == self.shape
            and self.weight + loop.weight <= MAX_WEIGHT
            and (not loop.reduction or self.reduction in (None, loop.reduction))
            and not any(
                (new.is_write or old.is_write) and (new.pattern is None or new[2] != old[2])
                for new in accesses
                for old in self._accesses.get(new.buffer, ())
            )
        )

    def add(self, loop: Loop, accesses: list[Access]) -> None:
        self.loops.append(loop)
        self.reduction = self.reduction or loop.reduction
        self.weight += loop.weight
        for access in accesses:
            self._accesses[access.buffer].add(access)

    def accesses(self) -> Iterator[Access]:
        return (access for accesses in self._accesses.values() for access in accesses)


class Order:
    """The last position at which each buffer is written, and at which it is touched at all."""

    def __init__(self) -> None:
        self._written: dict[Buffer, int] = {}
        self._touched: dict[Buffer, int] = {}

    def last_dependency(self, accesses: list[Access]) -> int:
        """-1 if there is none."""
        lasts = (
            (self._touched if a.is_write else self._written).get(a.buffer, -1) for a in accesses
        )
        return max(lasts, default=-1)

    def note(self, accesses: Iterable[Access], position: int) -> None:
        for buffer, is_write, _ in accesses:
            self._touched[buffer] = max(self._touched.get(buffer, 0), position)
            if is_write:
                self._written[buffer] = position


def fuse(steps: Iterable[Step]) -> list[Group | Call | Routine]:
    """A loop joins the latest group of its shape, or else the last one that it depends on."""
    stages: list[Group | Call | Routine] = []
    order, latest = Order(), dict[Shape, int]()
    for step in steps:
        accesses, place = list(step.accesses()), len(stages)
        if isinstance(step, Loop):
            earliest = max(order.last_dependency(accesses), 0)
            for candidate in (max(earliest, latest.get(step.shape, 0)), earliest):
                group = stages[candidate] if 0 < place - candidate <= MAX_DISTANCE else None
                if isinstance(group, Group) and group.accepts(step, accesses):
                    place = candidate
                    break
            else:
                stages.append(group := Group(step.shape))
                latest[step.shape] = place
            group.add(step, accesses)
        else:
            stages.append(step)
        order.note(accesses, place)
    return stages
