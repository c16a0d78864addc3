"""The scopes of functions that are traced once, and whose programs run many times or never."""

from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.memory import owner_of
from pyjdiff._capture.functions import is_users
from pyjdiff._capture.places import WHOLE, fetch
from pyjdiff._capture.reach import memory_of
from pyjdiff._capture.state.guards import Variable
from pyjdiff._capture.state.journal import KEYS, NO_STATE, InnerScope, refuse_state
from pyjdiff._capture.state.scopes import StateScope
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.mirrors import mirrored
from pyjdiff._trace.promotion import check_promotions
from pyjdiff._trace.refusals import refuse_outside_write
from pyjdiff._trace.tape import Tape, refuse
from pyjdiff._trace.tracer import Tracer, is_live


class SealedScope(InnerScope):
    """Its code cannot write traced values into outside arrays, and its values cannot be used after.

    The journal tells which arrays are outside. Any other is the code's own.
    """

    may_repeat = False
    _refuses_plain_writes = False

    def __init__(self, tape: Tape, roots: Any, is_sealed: bool = True, **options: Any) -> None:
        #: By id, the owners of the outside memory that the code has reached, and device arrays.
        self._memory: dict[int, Any] = {}
        self._on_devices: list[Any] = []
        self._is_sealed, self._body = is_sealed, object()
        self._outer_trial = tape.mode.trial
        #: Whether the code has done what the journal cannot follow.
        self._has_lost_track = False
        #: Whether a trial has written plain numbers into an outside array.
        self._wrote_outside = False
        #: The tracers from outside that a trial has written into.
        self._written_tracers: list[Tracer] = []
        super().__init__(tape, roots, **options, **({"body": self._body} if is_sealed else {}))

    def meet(self, value: Any) -> None:
        if (memory := memory_of(value)) is not None:
            self._memory[id(owner_of(memory))] = owner_of(memory)
        elif is_device_array(value):
            self._on_devices.append(value)
        elif is_users(value):  # its hooks may have read its defaults before this scope was open
            for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                self.adopt_all(default)

    meet_exposed = meet

    def give_up(self, reason: str) -> None:
        self._has_lost_track = True

    def _keep_contents(self, variable: Variable, place: tuple[Any, Any] | None) -> None:
        """Nothing is compared later, so nothing is copied."""

    def is_unchanged(self) -> bool:
        return not self.exposed

    def holds(self, owner: Any) -> bool:
        """Whether the memory of a plain array is outside."""
        while self._on_devices:
            self.meet(mirrored(self._on_devices.pop()))
        others = self._memory.values() if owner.base is not None else ()
        return id(owner) in self._memory or any(np.may_share_memory(owner, x) for x in others)

    def before_write(self, target: Any) -> None:
        mode = self.tape.mode
        if type(target) is Tracer and mode.body is self._body is not target._body:
            if mode.trial is self._outer_trial and not mode.shapes_only:
                refuse_outside_write()
            self._written_tracers.append(target)
        if type(target) is Tracer:
            is_real = target._promotion is not None and not self.tape.mode.shapes_only
            owner = target._promotion.owner if is_real else None
        else:
            owner = owner_of(target) if self._refuses_plain_writes else None
        if not self._is_sealed or owner is None or not self.holds(owner):
            return
        if self.tape.mode.trial is self._outer_trial:
            refuse_outside_write()
        # A refusal in a trial would only make a black box, which writes unseen. So `_seal` refuses.
        self._wrote_outside |= type(target) is not Tracer

    def __exit__(self, kind: Any = None, *_: Any) -> None:
        try:
            if self._is_sealed:
                self._seal(has_failed=kind is not None)
        finally:
            super().__exit__()

    def _seal(self, has_failed: bool) -> None:
        tape, promotions = self.tape, self.promotions()
        made = enumerate(tape.statements[self.start :], self.start)
        tape.expired.update(i for i, statement in made if statement.op not in ("input", "literal"))
        if not has_failed:
            if promotions:
                check_promotions(tape)
            written = (promotion.owner for promotion in promotions if promotion.is_written)
            self._wrote_outside |= any(x._node.id >= self.start for x in self._written_tracers)
            if self._wrote_outside or any(map(self.holds, written)):
                refuse_outside_write()
        # An array that it may have stored outside stays traced, so that any use of it is refused.
        may_have_stored = bool(promotions) and (
            self._has_lost_track or bool(self.written) or not self.is_unchanged()
        )
        for promotion in promotions:
            if not (may_have_stored and promotion.is_written):
                promotion.release()


class BodyScope(SealedScope):
    """From its end on, the places that the function has written are refused to any reader.

    If it `repeats`, those that it has also read are spared: that is a cache or a state, and a
    second trace tells which.
    """

    may_repeat = True
    #: Plain numbers would be written once, whatever the program does.
    _refuses_plain_writes = True
    _keep_contents = StateScope._keep_contents
    is_unchanged = StateScope.is_unchanged

    def __init__(self, tape: Tape, f: Any, transform: str, repeats: bool, is_sealed: bool) -> None:
        self._f, self._transform, self.repeats = f, transform, repeats
        #: Whether the function has changed anything that it had read.
        self.has_state = False
        super().__init__(tape, f, is_sealed, replayed=True)
        tape.unrepeatable = None
        #: The scopes around it, with the places that each has surely overwritten.
        self._certain = [
            (scope, {place for place, store in scope.stores.items() if not store.keeps_old})
            for scope in self.journal.scopes[1:]
        ]

    def give_up(self, reason: str) -> None:
        if self.tape.mode.trial is not None:
            self.tape.mode.trial.before_impurity()
        self._refuse(reason)

    def _refuse(self, reason: str) -> None:
        refuse(
            f"{self._transform} cannot make one program of {name_of(self._f)}: it {reason}.",
            "Do that outside, and pass the outcome in as an array.",
        )

    def conflict(self) -> None:
        self.has_state = True

    def __exit__(self, kind: Any = None, *_: Any) -> None:
        reason, self.tape.unrepeatable = self.tape.unrepeatable, self._outer_unrepeatable
        try:
            if kind is None:
                if reason is not None:
                    self._refuse(reason)
                self._look_for_state()
        finally:
            self._mark_writes(spares_read=self.repeats and kind is None)
            super().__exit__(kind)

    def _look_for_state(self) -> None:
        read = (store for place, store in self.stores.items() if place in self.inherited)
        kept = [fetch(store.holder, store.key) for store in read if store.has_changed]
        if self.repeats and any(map(is_live, kept)):
            refuse_state(self._transform)
        resized = [store.holder for store in self.stores.values() if store.changes_keys]
        self.has_state |= bool(kept) or any(id(holder) in self.measured for holder in resized)
        for scope, certain in self._certain:  # it may not run, and then hides no old value
            for place in self.stores.keys() & scope.stores.keys() - certain:
                differs = self.stores[place].has_changed and not self.repeats
                scope.stores[place].keeps_old = True
                scope.stores[place].may_differ |= differs
                scope.read_places.discard(place)
        if not self.is_unchanged():
            if not self.repeats:
                refuse_state(self._transform)
            self.has_state = True

    def _mark_writes(self, spares_read: bool) -> None:
        cause = (
            f"The function that {self._transform} calls keeps a state, which is used after it. "
            "That function is only traced, and not run each time, so what it left is wrong."
        )
        for place, store in self.stores.items():
            is_counted = place[0] in self.measured and store.changes_keys
            is_spared = spares_read and (place in self.inherited or is_counted)
            if store.has_changed and not is_spared:
                self.journal.stale[place] = store.holder, cause, NO_STATE
                if store.changes_keys:
                    self.journal.stale[place[0], KEYS] = store.holder, cause, NO_STATE
        for key, (container, _) in self.altered.items():
            is_read = key in self.measured or key in self.read_counts or key in self.exposed
            if not (spares_read and is_read):
                self.journal.stale[key, WHOLE] = container, cause, NO_STATE
