"""Gathering loops of one shape into kernels, where the order of reads and writes allows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pyjdiff._ir import Shape

from .steps import Access, Call, Loop, Reduction, Routine, Step
from .views import Buffer

#: Operands and results in one kernel. It bounds registers, parameters and the time to compile.
MAX_WEIGHT = 200


class Group:
    """Loops that one thread runs in turn at each index."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.loops: list[Loop] = []
        self.reduction: Reduction | None = None
        self._weight = 0
        self._accesses: dict[Buffer, set[Access]] = defaultdict(set)

    def accepts(self, loop: Loop, accesses: list[Access]) -> bool:
        return (
            loop.shape == self.shape
            and self._weight + len(loop.operands) < MAX_WEIGHT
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
        self._weight += len(loop.operands) + 1
        for access in accesses:
            self._accesses[access.buffer].add(access)

    def accesses(self) -> Iterator[Access]:
        return (access for accesses in self._accesses.values() for access in accesses)


Stage = Group | Call | Routine


def fuse(steps: Iterable[Step]) -> list[Stage]:
    """A loop joins the last stage that it depends on, or else a later one of its shape."""
    stages: list[Stage] = []
    written: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}
    latest: dict[Shape, int] = {}
    for step in steps:
        accesses, place = list(step.accesses()), len(stages)
        if isinstance(step, Loop):
            before = [(touched if a.is_write else written).get(a.buffer, 0) for a in accesses]
            earliest = max(before, default=0)
            for candidate in (earliest, max(earliest, latest.get(step.shape, 0))):
                group = stages[candidate] if stages else None
                if isinstance(group, Group) and group.accepts(step, accesses):
                    place = candidate
                    break
            else:
                stages.append(group := Group(step.shape))
                latest[step.shape] = place
            group.add(step, accesses)
        else:
            stages.append(step)
        for buffer, is_write, _ in accesses:
            touched[buffer] = max(touched.get(buffer, 0), place)
            if is_write:
                written[buffer] = place
    return stages
