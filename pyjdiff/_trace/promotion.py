"""Plain arrays that traced values are written into.

From the first such write, a tracer stands for the array's memory, and `lift` swaps it in for any
view of that memory. The plain elements that it overwrites hold poison until the trace ends, and
`pyjdiff._capture.unhooked` keeps code without hooks from them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.memory import POISON, address_of, is_poison, owner_of, real_parts, same_bits
from pyjdiff._trace.backups import Backup
from pyjdiff._trace.mirrors import note_write
from pyjdiff._trace.tape import HIDING, Tape, Value, refuse
from pyjdiff._trace.tracer import Tracer, view_of
from pyjdiff._trace.views import (
    Part,
    Step,
    read_through,
    steps_from_strides,
    untraced,
    write_through,
)

#: Told of each array that others may hold, and that is about to hide its values.
ON_HIDING: list[Callable[[Tape, Any], None]] = []


class Promotion:
    def __init__(self, tape: Tape, owner: Any) -> None:
        self.tape, self.owner = tape, owner
        self.memory = _row_major(owner)
        self.base = Tracer(tape.input(self.memory.copy()))
        self.base._promotion = self
        self.first = self.base._node
        self._views: dict[int, tuple[Any, Any, Any]] = {}
        #: By the id of each instance of a subclass over this memory, what stands for it.
        self.instances: dict[int, Any] = {}
        #: Whether a traced write has reached the plain array.
        self.is_hidden = False
        #: Once it is exposed: why, what the plain array was last given, and where that was written.
        self.refusal: DifferentiationError | None = None
        self._shown: Any = None
        self._touched: Any = False

    @property
    def is_written(self) -> bool:
        """It is not, if it was promoted for a view at a traced index."""
        return self.base._node is not self.first

    def note_write(self, steps: Sequence[Step], value: Value) -> None:
        """`base` has been written into."""
        if not self.is_hidden:
            if not (self.tape.private and id(self.owner) in self.tape.private):
                announce(self.tape, self.owner)
            self.is_hidden = True
        if self.refusal is None:
            poison = np.broadcast_to(POISON[value.dtype], value.shape)
            self.memory[...] = write_through(self.memory, untraced(steps), poison)
        else:
            values = self.base._node.value
            changed = ~same_bits(values, self._shown)
            np.copyto(self.memory, values, where=changed)
            self._shown, self._touched = values.copy(), self._touched | changed

    def _unmark(self, values: Any) -> list[Any]:
        """Put `values` where the poison is. Returns where that was, for each of `real_parts`."""
        marks = [is_poison(part) for part in real_parts(self.memory)]
        for plain, part, marked in zip(real_parts(self.memory), real_parts(values), marks):
            np.copyto(plain, part, where=marked)
        return marks

    def expose(self, refusal: DifferentiationError) -> None:
        """Code without hooks may read the array, and cannot be stopped: an error in a thread or a
        finalizer would leave others waiting. So it gets the true values, and the trace is refused
        at its end."""
        if self.refusal is None and self.base._promotion is self:
            # A first write is announced before it reaches the plain array.
            self._shown = (self.base._node if self.is_hidden else self.first).value.copy()
            self._touched = np.any(self._unmark(self._shown), 0)
            self.refusal = refusal
            self.tape.refusal = self.tape.refusal or refusal

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """With the true values in the plain array."""
        marks = self._unmark(self.base._node.value)
        try:
            yield
        finally:
            for plain, marked in zip(real_parts(self.memory), marks):
                np.copyto(plain, POISON[plain.dtype], where=marked)

    def tracer_for(self, array: Any) -> Any:
        layout = _layout(array)
        known = self._views.get(id(array))
        if known is None or known[1] != layout:
            known = self._views[id(array)] = array, layout, self._locate(array)
        return known[2]

    def assign(self, tracer: Tracer, change: Callable[[Any], None]) -> None:
        for array, layout, known in list(self._views.values()):
            if known is tracer and layout == _layout(array):
                change(array)
                self._views[id(array)] = array, _layout(array), tracer

    def values_of(self, array: Any) -> Any:
        """What the plain `array` truly holds. Nothing is recorded."""
        return read_through(self.base._node.value, self._steps_to(array)) if array.size else array

    def _locate(self, array: Any) -> Any:
        if array.size == 0:
            return Tracer(self.tape.read(array))
        return view_of(self.base, self._steps_to(array), array.flags.writeable)

    def _steps_to(self, array: Any) -> list[Step]:
        memory, size = self.memory, self.memory.itemsize
        offset = address_of(array) - address_of(memory)
        part: list[Step] = []
        if _is_part(array, memory):  # a view such as `z.imag`
            is_imaginary = offset % size == array.itemsize
            part, offset = (
                [Part("imag" if is_imaginary else "real")],
                offset - is_imaginary * size // 2,
            )
        elif array.dtype != memory.dtype:
            _refuse_layout()
        if any(n % size for n in (offset, *array.strides)):
            _refuse_layout()
        if offset == 0 and (array.shape, array.strides) == (memory.shape, memory.strides):
            steps = []
        else:
            strides = tuple(stride // size for stride in array.strides)
            steps = steps_from_strides(memory.shape, offset // size, array.shape, strides)
        return steps + part

    def release(self) -> None:
        """Give the elements that the function wrote their plain values, and touch no others."""
        # Under vmap the writes were those of one member, which must not pass for the batch's.
        is_undone = self.base._node.is_mapped
        values = (self.first if is_undone else self.base._node).value
        touched = self._touched | np.any(self._unmark(values), 0)
        if is_undone:
            np.copyto(self.memory, values, where=touched)
        if (backup := self.tape.backups.get(id(self.owner))) is not None:
            backup.note(self.memory, touched)
        self.base._promotion = None
        del self.tape.promotions[id(self.owner)]

    def missed_a_write(self) -> bool:
        for plain, traced in zip(real_parts(self.memory), real_parts(self.base._node.value)):
            both_nan = np.isnan(plain) & np.isnan(traced)
            if not (is_poison(plain) | same_bits(plain, traced) | both_nan).all():
                return True
        return False


def announce(tape: Tape, array: Any) -> None:
    for listener in ON_HIDING:
        listener(tape, array)


def assign_to_plain(tape: Tape, tracer: Tracer, change: Callable[[Any], None]) -> None:
    """Give the plain array that `tracer` stands for, if any, the same shape or flags."""
    for promotion in tape.promotions.values():
        if promotion.base is tracer._base:
            promotion.assign(tracer, change)


def _layout(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.flags.writeable


def _is_part(array: Any, owner: Any) -> bool:
    return owner.dtype.kind == "c" and array.dtype == owner.real.dtype


def _row_major(owner: Any) -> Any:
    order = sorted(range(owner.ndim), key=lambda axis: -owner.strides[axis])
    return np.asarray(owner).transpose(range(owner.ndim) if owner.flags.c_contiguous else order)


def _refuse_layout() -> None:
    refuse(
        "A traced value is written into memory that is also seen with another dtype or layout.",
        "Write into a copy of that array.",
    )


def can_promote(array: Any) -> bool:
    owner = owner_of(array)
    return (
        type(array) is np.ndarray
        and array.dtype in POISON
        and (owner.dtype == array.dtype or _is_part(array, owner))
        and owner.flags.writeable
        and _row_major(owner).flags.c_contiguous
    )


def promote(tape: Tape, array: Any) -> Tracer:
    """The tracer that stands for the plain float `array` from now on."""
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    if not can_promote(array):
        _refuse_layout()
    owner = owner_of(array)
    if id(owner) not in tape.promotions:
        _back_up(tape, owner)
        _note_mirror(tape, array)
        HIDING[tape] = None
        tape.promotions[id(owner)] = Promotion(tape, owner)
    return tape.promotions[id(owner)].tracer_for(array)


def check_promotions(tape: Tape) -> None:
    if any(promotion.missed_a_write() for promotion in tape.promotions.values()):
        tape.refusal = None  # this says more than that it might have been read
        refuse(
            "An array that holds traced values was written by code that pyjdiff cannot see into "
            "(a library, another thread, or a function that one calls back).",
            "Assign to it by indexing, in the function itself or in one that it calls.",
        )
    for promotion in tape.promotions.values():
        if promotion.refusal is not None:
            tape.refusal = tape.refusal or promotion.refusal
            raise promotion.refusal


def before_write(tape: Tape, target: Any, key: Any = ...) -> None:
    """Note that the user's code is about to write into `target`, an array or a tuple of them."""
    for array in target if type(target) is tuple else (target,):
        if type(array) is np.ndarray:
            owner = owner_of(array)
            backup = _back_up(tape, owner)
            if id(owner) not in tape.promotions:  # or else the write goes to its tracer
                if backup is not None:
                    backup.note(array, key)
                for scope in tape.scopes:
                    scope.before_write(array)
            _note_mirror(tape, array)


def _note_mirror(tape: Tape, array: Any) -> None:
    if (original := note_write(tape, array)) is not None:
        announce(tape, original)


def _back_up(tape: Tape, owner: Any) -> Backup | None:
    """If the caller has passed views of `owner`, keep what they hold now."""
    if tape.journal is not None:
        tape.journal.before_change(owner)
    while tape.arguments:
        if type(leaf := tape.arguments.pop()) is np.ndarray and leaf.flags.writeable:
            tape.unwritten.setdefault(id(owner_of(leaf)), []).append(leaf)
    if arguments := tape.unwritten.pop(id(owner), None):
        tape.backups[id(owner)] = Backup(owner, arguments)
    return tape.backups.get(id(owner))


def finish_writes(tape: Tape) -> None:
    """Give each plain array its final values, and each of the caller's its first ones."""
    for promotion in list(tape.promotions.values()):
        promotion.release()
    for backup in tape.backups.values():
        backup.restore()
