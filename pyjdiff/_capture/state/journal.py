"""The journal of a tape: each read and write of Python state, told to every open scope.

The outermost scope of `jit` may answer a read with a tracer, so a reader takes what it is handed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.trees import items_within
from pyjdiff._capture.members import forget_classes
from pyjdiff._capture.places import (
    DICTS,
    MISSING,
    WHOLE,
    Place,
    fetch,
    is_atom,
    keys_of,
    put,
    rebuilt,
)
from pyjdiff._capture.state.exposure import Exposure
from pyjdiff._capture.state.guards import Variable
from pyjdiff._capture.state.purity import key_methods
from pyjdiff._capture.state.scopes import MOST_ITEMS, StateScope
from pyjdiff._numpy.stand_in_samples import is_off_path
from pyjdiff._trace.tape import Tape, refuse
from pyjdiff._trace.tracer import Tracer

#: As a key: which places a holder has.
KEYS = object()

_NUMERAL = re.compile(r"\d|\b(nan|inf)\b", re.IGNORECASE)
NO_STATE = "Pass what changes in as an argument, and return its new value: in a loop, as the carry."
_FUNCTION_SLOTS = vars(FunctionType)


class _Unjournalled(StateScope):
    """For the code around a body when there is no `jit`. It runs on every call, as it is."""

    def variable_of(self, value: Any) -> Variable | None:
        return None

    def adopt(self, value: Any) -> Any:
        return None

    def take_result(self, get: Callable[[], Any], value: Any) -> Any:
        return value


class Journal:
    def __init__(self, tape: Tape, outermost: StateScope | None = None) -> None:
        self._tape = tape
        if outermost is not None:  # a method that got no hooks would read state unseen
            forget_classes()
        #: The scope around the whole tape.
        self._outermost = outermost or _Unjournalled()
        self._outermost.exposure = Exposure(self._outermost, self._check_fresh)
        #: The places whose writes were not made as often as the function asked: for each, its
        #: holder, and the cause and the way out of the refusal to read it.
        self.stale: dict[Place, tuple[Any, str, str]] = {}
        #: The names that the code so far may read, on any path.
        self.loaded: set[Hashable] = set()
        #: By the id of an outside container, a copy with the tracers that stand for its items.
        self._views: dict[int, Any] = {}
        #: By id, such copies of anything.
        self._copies: dict[int, Any] = {}
        #: By id, the strings that are constants of the code or were read before a float was shown.
        self._fixed_text: dict[int, str] = {}
        self._entered: set[int] = set()
        self.list_scopes()

    def list_scopes(self) -> None:
        """After the tape's stack has changed: its scopes that follow state, innermost first."""
        inner = [scope for scope in reversed(self._tape.scopes) if isinstance(scope, StateScope)]
        self.scopes = [*inner, self._outermost]

    @property
    def is_idle(self) -> bool:
        return type(self.scopes[0]) is _Unjournalled and not self.stale

    def _check_fresh(self, holder: Any, key: Any) -> None:
        if not self.stale:
            return
        if key is WHOLE:
            found = next((entry for entry in self.stale.values() if entry[0] is holder), None)
        else:
            found = self.stale.get((id(holder), key)) or self.stale.get((id(holder), WHOLE))
        if found is not None:
            if self._tape.mode.branches is not None:
                self._tape.mode.branches.before_stale_read(found)
            self.scopes[-1].meet_stale(holder, key)
            refuse(*found[1:])

    def before_iterating(self, iterator: Any) -> None:
        self._check_fresh(iterator, None)

    @property
    def is_off_path(self) -> bool:
        """Whether the values at hand would not reach the code that is running."""
        return is_off_path(self._tape)

    def is_outside(self, value: Any) -> bool:
        return any(scope.is_outside(value) for scope in self.scopes)

    def adopt(self, value: Any) -> None:
        for scope in self.scopes:
            scope.adopt(value)

    def give_up(self, reason: str) -> None:
        for scope in self.scopes:
            scope.give_up(reason)

    def identify(self, value: Any) -> None:
        """The function depends on which object `value` is, and not only on what it holds."""
        if type(value) is Tracer:
            self.expose(value, is_opaque=True)
        elif (variable := self.scopes[-1].variables.get(id(value))) is not None:
            self.scopes[-1].guards.require_same(variable)

    def identify_all(self) -> None:
        for variable in list(self.scopes[-1].variables.values()):
            if variable.name not in getattr(self.scopes[-1], "inputs", ()):
                self.scopes[-1].guards.require_same(variable)

    def enter(self, f: Any, copy: Any, loaded: frozenset[str]) -> None:
        """The hooked `copy` of the user's `f`, which reads those names, is about to run."""
        if id(copy.__code__) not in self._entered:
            self._entered.add(id(copy.__code__))
            self.loaded |= loaded
            self._fix_text(copy.__code__.co_consts)
        if self.is_outside(f):
            self.read(f, _FUNCTION_SLOTS["__code__"])
            for name in ("__defaults__", "__kwdefaults__"):
                if given := self.read(f, _FUNCTION_SLOTS[name]):
                    setattr(copy, name, self.view(given))

    def before_change(self, array: Any) -> None:
        self.scopes[-1].before_change(array)

    def read(self, holder: Any, key: Any) -> Any:
        self._check_fresh(holder, key)
        handed = value = fetch(holder, key)
        for scope in self.scopes:
            handed = scope.read(holder, key, value)
        if type(value) is np.ndarray and value.dtype == object and self.is_outside(value):
            self.expose(value)  # its items have no hooks
        if type(value) is str and not self._tape.showed_floats:
            self._fixed_text[id(value)] = value
        return handed

    def call_again(self, get: Callable[[], Any]) -> Any:
        """What the function gets for `get()`, which has no effect a second time."""
        handed = value = get()
        for scope in self.scopes:
            handed = scope.take_result(get, value)
        return handed

    def look_up(self, owner: Any, get: Callable[[Any, Any], Any], key: Any) -> Any:
        """For `get(owner, key)`, which is a library's code: its result, or MISSING.

        `jit` does that again before each run, which spares it comparing all of a large table.
        """
        self._check_fresh(owner, WHOLE)
        handed = self.scopes[-1].look_up(owner, get, key)
        for scope in self.scopes[: None if handed is MISSING else -1]:
            scope.exposure.expose(owner, is_opaque=False)
        return handed

    def accumulate(self, holder: Any, key: Any, name: Hashable) -> Any:
        """`read` for `+=` and its kin. A body's counter is a log, unless more reads it."""
        value = fetch(holder, key)
        is_log = any(scope.may_repeat for scope in self.scopes)
        is_log = is_log and (is_atom(value) or type(value) is Tracer)
        is_log = is_log and value is not MISSING and name not in self.loaded
        if not is_log or any(scope.has_read(holder, key) for scope in self.scopes):
            return self.read(holder, key)
        for scope in self.scopes:
            scope.store(holder, key, keeps_old=True)
        return value

    def store(self, holder: Any, key: Any, value: Any, updates: bool = False) -> None:
        """`value` is about to go into a place. If it `updates`, it was made of the old one."""
        self.check_not_copy(holder)
        for scope in self.scopes:
            scope.store(holder, key, keeps_old=updates)
        if not updates:
            self.stale.pop((id(holder), key), None)
        if (view := self._views.get(id(holder))) is not None:
            put(view, key, value)

    def put(self, holder: Any, key: Any, value: Any) -> None:
        """Change a place, and tell no scope."""
        put(holder, key, value)
        if (view := self._views.get(id(holder))) is not None:
            put(view, key, value)

    def alter(self, container: Any) -> None:
        self.check_not_copy(container)
        for scope in self.scopes:
            scope.alter(container)

    def taken_from(self, container: Any, item: Any) -> Any:
        """`item`, which is outside if the container that it was removed from is."""
        for scope in self.scopes[:-1]:
            if scope.is_outside(container):
                scope.adopt_all(item)
        return item

    def is_copy(self, holder: Any) -> bool:
        return id(holder) in self._copies

    def check_not_copy(self, holder: Any) -> None:
        if id(holder) in self._copies:
            self.scopes[-1].do_without_stand_ins()

    def copy(self, copy: Any) -> Any:
        """Note a copy that the function gets in place of its own object, and must not change."""
        self._copies[id(copy)] = copy
        return copy

    def measure(self, container: Any) -> None:
        self._check_fresh(container, KEYS)
        is_new = any(
            id(container) in scope.variables and id(container) not in scope.measured
            for scope in self.scopes
        )
        for scope in self.scopes:
            scope.measure(container)
        if is_new and type(container) in DICTS:  # a copy of it may compare its keys
            for kind in {*map(type, items_within(list(container)))}:
                self.expose(key_methods(kind))

    def view(self, container: Any) -> Any:
        """For reading all the items of a container: itself, or a copy that holds their tracers."""
        self._check_fresh(container, WHOLE)
        outer = [scope for scope in self.scopes if id(container) in scope.variables]
        if not outer:
            return container
        if len(container) > MOST_ITEMS and all([s.compare_numbers(container) for s in outer]):
            return container
        self.measure(container)
        keys = keys_of(container)
        items = [self.read(container, key) for key in keys]
        if id(container) not in self._views:
            if all(item is fetch(container, key) for item, key in zip(items, keys)):
                return container
            self._views[id(container)] = self.copy(rebuilt(container, items))
        return self._views[id(container)]

    def expose(self, value: Any, is_opaque: bool = False, makes_text: bool = False) -> None:
        """Code without hooks gets `value`. If it only `makes_text`, it decides nothing from any."""
        atoms = [value]
        if not is_atom(value):
            for scope in self.scopes:
                atoms = scope.exposure.expose(value, is_opaque)
        for atom in () if makes_text else atoms:
            self.use_text(atom)

    def expose_to(self, caller: Any, value: Any) -> None:
        """`expose`, to a library's class or function that may call the methods of `value`."""
        for scope in self.scopes:
            scope.exposure.expose(value, False, caller)

    def use_key(self, key: Any) -> Any:
        """`key`, which a dict or a set is about to hash and compare, without hooks."""
        if type(key) is tuple:
            for item in key:
                self.use_key(item)
        elif key_methods(type(key)):
            self.expose(key)
        else:
            self.use_text(key)
        return key

    def may_show_float(self, value: Any) -> bool:
        """Whether `value` is text that may have been made of a traced float."""
        if not (isinstance(value, (str, bytes)) and self._tape.showed_floats):
            return False
        # Python has one object for each character, so a constant's identity says nothing.
        is_fixed = len(value) > 1 and id(value) in self._fixed_text
        return not is_fixed and _NUMERAL.search(repr(value)) is not None

    def use_text(self, value: Any) -> Any:
        """`value`, which the function decides something from. No guard covers a float's text."""
        if type(value) is tuple:
            for item in value:
                self.use_text(item)
        elif self.may_show_float(value):
            self.give_up("uses text that may show a traced float")
        return value

    def _fix_text(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is str:
                self._fixed_text[id(value)] = value
            elif type(value) in (tuple, frozenset, CodeType):
                self._fix_text(getattr(value, "co_consts", value))


class InnerScope(StateScope):
    """A scope on the tape's stack, for code that reaches Python's state from the `roots`."""

    may_repeat = True

    def __init__(self, tape: Tape, roots: Any, **options: Any) -> None:
        super().__init__()
        self.journal = journal = tape.journal = tape.journal or Journal(tape)
        self.exposure = Exposure(self, journal._check_fresh)
        self.adopt_all(roots)
        if options.get("tentative"):
            self._stale = dict(journal.stale)
            #: The scopes around it, with the stores and the altered containers of each so far.
            self._around = [(s, set(s.stores), set(s.altered)) for s in journal.scopes]
        self.open(tape, **options)
        journal.list_scopes()

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        self.journal.list_scopes()
        if self.journal.is_idle:
            self.tape.journal = None

    def roll_back(self) -> None:
        if not self.is_unchanged():
            refuse_state("a solver")
        super().roll_back()
        self.undo()
        self.journal.stale = self._stale
        for outer, stores, altered in self._around:
            outer.stores = {place: s for place, s in outer.stores.items() if place in stores}
            outer.altered = {key: c for key, c in outer.altered.items() if key in altered}


def refuse_state(caller: str) -> NoReturn:
    refuse(f"The function that {caller} calls keeps a state from one call to the next.", NO_STATE)
