"""A lowered program as a list of actions, with all that can be worked out before a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from .bundling import Stage, bundle
from .codegen import STATUS, Launch, generate
from .fusion import fuse
from .kernels import Kernels
from .steps import Call, Routine, Step
from .views import Buffer, View

#: The array of each buffer, while it is needed.
Slots = list[Any]
Action = Callable[[Slots], None]


def contiguous(array: Any) -> Any:
    return array if array.flags.c_contiguous else cupy.ascontiguousarray(array)


class Plan:
    """A buffer comes from CuPy's pool just before its first use, and goes back after its last.

    The pool keeps streams apart, so a plan holds no memory and any threads can run it at once.
    """

    def __init__(
        self, steps: Sequence[Step], inputs: list[View], outputs: list[View], kernels: Kernels
    ) -> None:
        self._kernels = kernels
        self._slots = {b: i for i, b in enumerate([STATUS, *[view.buffer for view in inputs]])}
        stages, given = fuse(steps), len(self._slots)
        uses = Counter(b for stage in stages for b in {a.buffer for a in stage.accesses()})
        returned = {view.buffer for view in outputs}
        self._stored = {*self._slots, *returned, *[b for b, count in uses.items() if count > 1]}
        self._steps: list[tuple[list[Any], Action, list[int]]] = []
        last_use: dict[Buffer, int] = {}
        for stage in bundle(stages):
            known = len(self._slots)
            action, buffers = self._prepare(stage)
            made = [view.buffer for view in stage.results] if isinstance(stage, Call) else []
            new = [b for b in buffers if self._slots[b] >= known and b not in made]
            last_use.update(dict.fromkeys(buffers, len(self._steps)))
            self._steps.append(([(self._slots[b], b.shape, b.dtype) for b in new], action, []))
        for buffer, position in last_use.items():
            if buffer not in returned and self._slots[buffer] >= given:
                self._steps[position][2].append(self._slots[buffer])
        self._outputs = [self._reader(view) for view in outputs]
        self._spare = [None] * (len(self._slots) - given)

    def __call__(self, status: Any, *inputs: Any) -> list[Any]:
        """The inputs are dense."""
        slots, allocate = [status, *inputs, *self._spare], cupy.ndarray
        for allocations, action, releases in self._steps:
            for slot, shape, dtype in allocations:
                slots[slot] = allocate(shape, dtype)
            action(slots)
            for slot in releases:
                slots[slot] = None
        return [read(slots) for read in self._outputs]

    def _slot(self, buffer: Buffer) -> int:
        return self._slots.setdefault(buffer, len(self._slots))

    def _prepare(self, stage: Stage) -> tuple[Action, list[Buffer]]:
        if isinstance(stage, list):
            launch = generate(stage, self._stored)
            return self._launcher(launch), list(dict.fromkeys(b for b, _ in launch.places))
        buffers = list(dict.fromkeys(access.buffer for access in stage.accesses()))
        for buffer in buffers:
            self._slot(buffer)
        return self._caller(stage) if isinstance(stage, Call) else self._runner(stage), buffers

    def _places(self, places: Sequence[tuple[Buffer, int]]) -> list[tuple[int, int]]:
        return [(self._slot(buffer), offset * buffer.dtype.itemsize) for buffer, offset in places]

    def _launcher(self, launch: Launch) -> Action:
        functions, number = self._kernels.functions, self._kernels.number_of(launch.text)
        grid, block, places = launch.grid, launch.block, self._places(launch.places)
        numbers = launch.numbers

        def action(slots: Slots) -> None:
            pointers = [slots[i].data.ptr + offset if offset else slots[i] for i, offset in places]
            function, sizes = functions[number]
            function(grid, block, (*pointers, *numbers, *sizes))

        return action

    def _runner(self, routine: Routine) -> Action:
        function, views = routine.function, [*routine.operands, routine.target]
        places = self._places([(view.buffer, view.offset) for view in views])
        return lambda slots: function(*[slots[i].data.ptr + offset for i, offset in places])

    def _caller(self, call: Call) -> Action:
        function, readers = call.function, [self._reader(view) for view in call.operands]
        if call.takes_status:
            readers.insert(0, lambda slots: slots[0])
        wanted = [(self._slots[view.buffer], (view.shape, view.dtype)) for view in call.results]

        def action(slots: Slots) -> None:
            results = function(*[read(slots) for read in readers])
            for (slot, type_), array in zip(wanted, results, strict=True):
                if (array.shape, array.dtype) != type_:  # kernels would reach outside it
                    raise RuntimeError(f"CuPy gave {array.dtype}{array.shape}, and not {type_}")
                slots[slot] = contiguous(array)

        return action

    def _reader(self, view: View) -> Callable[[Slots], Any]:
        """What gives `view` as a cupy array."""
        shape, dtype = view.shape, view.dtype
        if not view.size:
            return lambda slots: cupy.ndarray(shape, dtype)
        slot, offset = self._slots[view.buffer], view.offset * dtype.itemsize
        if not view.is_dense:
            strides = tuple(stride * dtype.itemsize for stride in view.strides)
            return lambda slots: cupy.ndarray(shape, dtype, slots[slot].data + offset, strides)
        if shape == view.buffer.shape:
            return lambda slots: slots[slot]
        return lambda slots: cupy.ndarray(shape, dtype, slots[slot].data + offset)
