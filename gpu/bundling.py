"""Giving independent groups one launch, in which each has a range of blocks.

A launch costs more than a small kernel does, and a gradient has many small ones: it packs weights,
sums biases and copies out its results.
"""

from collections.abc import Iterable

from .fusion import MAX_WEIGHT, Group, Order
from .steps import Call, Routine

Bundle = list[Group]
Stage = Bundle | Call | Routine

MAX_GROUPS = 8


def _has_room(bundle: Bundle, group: Group) -> bool:
    """Each unit of weight may take 8 of the 4096 bytes of a kernel's parameters."""
    return len(bundle) < MAX_GROUPS and sum(g.weight for g in (*bundle, group)) <= 2 * MAX_WEIGHT


class _Bundler:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._order = Order()
        #: The latest bundle, and its position.
        self._latest: tuple[Bundle, int] = [], -1
        #: Groups that are put off until something needs them, and what they touch.
        self._waiting: Bundle = []
        self._claims = Order()

    def flush(self) -> None:
        if self._waiting:
            self._latest = self._waiting, len(self.stages)
            for group in self._waiting:
                self._order.note(group.accesses(), len(self.stages))
            self.stages.append(self._waiting)
            self._waiting, self._claims = [], Order()

    def add(self, stage: Group | Call | Routine) -> None:
        accesses = list(stage.accesses())
        # A loop must see the flags of all checks before it.
        reads_flags = isinstance(stage, Call) and stage.takes_status
        if reads_flags or self._claims.last_dependency(accesses) >= 0:
            self.flush()
        if not isinstance(stage, Group):
            self._order.note(accesses, len(self.stages))
            self.stages.append(stage)
            return
        latest, position = self._latest
        if self._order.last_dependency(accesses) < position and _has_room(latest, stage):
            latest.append(stage)
            self._order.note(accesses, position)
            return
        if not _has_room(self._waiting, stage):
            self.flush()
        self._waiting.append(stage)
        self._claims.note(accesses, 0)


def bundle(stages: Iterable[Group | Call | Routine]) -> list[Stage]:
    bundler = _Bundler()
    for stage in stages:
        bundler.add(stage)
    bundler.flush()
    return bundler.stages
