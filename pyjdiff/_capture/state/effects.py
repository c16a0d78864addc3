"""What a compiled call checks before its program runs, and writes back afterwards.

Assignments are made again on every call. What `append` and its kin add to a container that no path
reads is a log, and is added only while the function is traced.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

import numpy as np

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.memory import owner_of, real_parts, same_bits
from pyjdiff._capture import reach
from pyjdiff._capture.places import (
    WHOLE,
    attributes_of,
    fetch,
    is_atom,
    is_container,
    keys_of,
    put,
    rebuilt,
)
from pyjdiff._capture.state.compiled import CompiledScope, memory_of
from pyjdiff._capture.state.guards import Check
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._capture.state.scopes import CHANGES_WHAT_IT_READS
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import leaf_types
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.labels import has_labels, is_traced_table, taken_apart
from pyjdiff._trace.session import is_numeric
from pyjdiff._trace.tape import refuse
from pyjdiff._trace.tracer import ARRAY, Tracer, lift

WRITES_BY_ANOTHER_NAME = "writes into an array that it also has by another name"

_COSTLY = having("costly")
_SMALLEST_FOLDED = 1000

#: Makes one object, from those made so far, the values of the check and the program's outputs.
Step = Callable[[list[Any], Sequence[Any], Sequence[Any]], Any]


@dataclass
class State:
    check: Check
    #: The values of the check when the function was traced.
    first: tuple[Any, ...] | None
    #: For each of the leading values of the check, the id of its input of the program.
    inputs: list[int]
    steps: list[Step]
    #: The value of the check that is the holder, the key, and the step that makes what it gets.
    stores: list[tuple[int, Any, int]]
    #: The value of the check that is an array, and the output that it gets.
    writes: list[tuple[int, int]]
    #: The writes that are left out: the value of the check that is the holder, and the path.
    skipped: list[tuple[int, Hashable]]

    @property
    def has_effects(self) -> bool:
        return bool(self.stores or self.writes)

    def arrays(self, found: Sequence[Any]) -> list[Any]:
        """The inputs. One that is written into is copied, to tell which elements were."""
        arrays = [x if is_device_array(x) else np.asarray(x) for x in found[: len(self.inputs)]]
        for position, _ in self.writes:
            arrays[position] = arrays[position].copy("K")
        return arrays

    def write_back(self, found: Sequence[Any], arrays: list[Any], outputs: Sequence[Any]) -> None:
        made: list[Any] = []
        for step in self.steps:
            made.append(step(made, found, outputs))
        for position, output in self.writes:
            _write_changes(found[position], arrays[position], outputs[output])
        for holder, key, step_number in self.stores:
            put(found[holder], key, made[step_number])


def _write_changes(target: Any, old: Any, new: Any) -> None:
    """Other elements are left alone, since another thread may be writing them."""
    if is_device_array(target):
        target[...] = new
        return
    for part, before, after in zip(*map(real_parts, (target, old, new))):
        np.copyto(part, after, where=~same_bits(before, after))


def _are_apart(written: Sequence[Any], others: Sequence[Any]) -> bool:
    def overlap(a: Any, b: Any) -> bool:
        if is_device_array(a) and is_device_array(b):
            return memory_of(a) == memory_of(b)
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)

    # An argument may be a tensor, whose memory an array can share.
    arrays = [x if is_device_array(x) else reach.memory_of(x) for x in (*written, *others)]
    return not any(overlap(arrays[i], b) for i in range(len(written)) for b in arrays[i + 1 :])


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


class _CannotRemake(Exception):
    pass


class Planner:
    """Works out the `State` of a trace that is about to end. `outputs` are what it needs of it."""

    def __init__(self, journal: Journal, scope: CompiledScope, arguments: Sequence[Any]) -> None:
        """`arguments` pairs each leaf of the call with what the function got for it."""
        self._journal, self._scope, self._leaves = journal, scope, [pair[0] for pair in arguments]
        self.outputs: list[Any] = []
        #: By name, the variables that a run needs, inputs first.
        self._found = {name: entry.variable.value for name, entry in scope.inputs.items()}
        #: By the id of an array's tracer, the name and the value of that array.
        self._arrays = {
            id(entry.tracer): (name, entry.variable.value)
            for name, entry in scope.inputs.items()
            if entry.tracer._kind is ARRAY
        }
        for i, (leaf, given) in enumerate(arguments):
            if given is not leaf and not is_atom(leaf):
                self._arrays[id(given)] = f"leaves[{i}]", leaf
        self._steps: list[Step] = []
        self._made: dict[int, int] = {}
        self._memories: set[int] = set()
        self._temporaries: list[Any] = []

    def _position(self, name: str, value: Any) -> int:
        self._found.setdefault(name, value)
        return list(self._found).index(name)

    def _remake(self, value: Any) -> int:
        """The number of the step that makes `value` again."""
        if id(value) not in self._made:
            self._made[id(value)] = -1
            self._steps.append(self._step(value))
            self._made[id(value)] = len(self._steps) - 1
        if self._made[id(value)] < 0:  # it holds itself
            raise _CannotRemake
        return self._made[id(value)]

    def _step(self, value: Any) -> Step:
        variable = self._scope.variables.get(id(value))
        if id(value) in self._arrays or variable is not None:
            named = self._arrays.get(id(value)) or (variable.name, value)  # type: ignore[union-attr]
            position = self._position(*named)
            return lambda made, found, outputs: found[position]
        if self._journal.may_show_float(value):
            raise _CannotRemake
        if is_atom(value):
            return lambda made, found, outputs: value
        if is_traced_table(value):
            (numbers,), rebuilds = taken_apart([value])
            place = self._output(numbers)
            return lambda made, found, outputs: rebuilds[0](outputs[place])
        if id(value) in self._scope.exposed or has_labels(value):
            raise _CannotRemake
        if is_numeric(value):
            output = self._output(value)
            return lambda made, found, outputs: outputs[output]
        if is_container(value := lift(value) if type(value) is LazyList else value):
            parts = [self._remake(value[key]) for key in keys_of(value)]
            like = rebuilt(value, [None] * len(parts))
            return lambda made, found, outputs: rebuilt(like, [made[i] for i in parts])
        kind, table = type(value), attributes_of(value)
        bases = [base for base in kind.__mro__[:-1] if getattr(base, "__slots__", None) != ()]
        items = None
        if dict in bases and kind is not dict:
            bases.remove(dict)
            items = self._remake(self._kept(dict(dict.items(value))))
        if kind is object or not all(map(is_users_class, (kind, *bases))):
            raise _CannotRemake
        members = (member for base in bases for member in vars(base).values())
        slots = [member for member in members if type(member) is MemberDescriptorType]
        filled = {slot: self._remake(fetch(value, slot)) for slot in slots}
        attributes = None if table is None else self._remake(table)
        return lambda made, found, outputs: _instance(kind, attributes, filled, items, made)

    def _kept(self, value: Any) -> Any:
        """`_made` knows it by its id, which no other object may take."""
        self._temporaries.append(value)
        return value

    def _output(self, value: Any) -> int:
        """An output shares memory with nothing, so neither may the array that it stands for."""
        if type(value) is np.ndarray or (type(value) is Tracer and value._kind is ARRAY):
            base = value._base if type(value) is Tracer else owner_of(value)
            key = id(value if base is None else base)
            if key in self._memories or key in self._arrays or key in self._scope.exposed_memory:
                raise _CannotRemake
            self._memories.add(key)
        self.outputs.append(lift(value))
        return len(self.outputs) - 1

    def _holder(self, holder: Any) -> int:
        return self._position(self._scope.variables[id(holder)].name, holder)

    def _skip(self, holder: Any, key: Any, reason: str) -> list[tuple[int, Hashable]]:
        """Leave a write out of compiled calls, provided that no path has read it."""
        if (variable := self._scope.variables.get(id(holder))) is None:
            return []  # it is exposed, so the trace has an obstacle
        if self._scope.habits.is_read(path := (variable.path, key)):
            self._scope.give_up(reason)
        return [(self._holder(holder), path)]

    def _plan_stores(self) -> tuple[list[tuple[int, Any, int]], list[tuple[int, Hashable]]]:
        scope, stores, skipped = self._scope, [], []
        for place, store in scope.stores.items():
            holder, key, value = store.holder, store.key, fetch(store.holder, store.key)
            is_inherited = place in scope.inherited
            if place in self._journal.stale or (store.keeps_old and not is_inherited):
                if is_inherited:  # a body's write is no part of the program
                    scope.give_up("changes state in the function of a scan, a cond or a solver")
            elif id(holder) in scope.variables:
                try:
                    stores.append((self._holder(holder), key, self._remake(value)))
                except _CannotRemake:
                    reason = f"stores a {value.__class__.__name__} that it also reads"
                    skipped += self._skip(holder, key, reason)
        for container, _ in scope.altered.values():
            skipped += self._skip(container, WHOLE, CHANGES_WHAT_IT_READS)
        return stores, skipped

    def _fold_constants(self) -> None:
        """Factorising a captured matrix on every call would cost far more than comparing it."""
        statements = self._scope.tape.statements
        self._scope.hold_fixed(
            i
            for i, (op, args, _, _, _) in enumerate(statements if self._scope.inputs else ())
            if op in _COSTLY
            and math.prod(next(leaf_types(statements[args[0]].type)).shape) >= _SMALLEST_FOLDED
        )

    def _require_apart(self, arrays: dict[str, Any]) -> None:
        """These, by their names in the check, must share memory with no other array."""
        scope, guards = self._scope, self._scope.guards
        others = {name: entry.variable.value for name, entry in scope.inputs.items()}
        others |= {f"leaves[{i}]": leaf for i, leaf in enumerate(self._leaves)}
        others |= {guards.constant(array): array for array in scope.exposed_memory.values()}
        others = {name: array for name, array in others.items() if name not in arrays}
        if not _are_apart(list(arrays.values()), list(others.values())):
            scope.give_up(WRITES_BY_ANOTHER_NAME)
            refuse(f"The function {WRITES_BY_ANOTHER_NAME}.", "Call it without jit.")
        guards.require(guards.call(_are_apart, f"[{', '.join(arrays)}]", f"[{', '.join(others)}]"))

    def _plan_writes(self) -> list[tuple[int, int]]:
        written = {name: entry for name, entry in self._scope.inputs.items() if entry.is_written}
        if not written:
            return []
        self._require_apart({name: entry.variable.value for name, entry in written.items()})
        self.outputs += [entry.tracer for entry in written.values()]
        first = len(self.outputs) - len(written)
        return [(self._position(name, None), first + i) for i, name in enumerate(written)]

    def plan(self) -> State:
        scope, guards = self._scope, self._scope.guards
        if scope.abandoned is not None:  # and the function has caught that
            raise scope.abandoned
        if not scope.is_unchanged():
            scope.obstacle = scope.obstacle or CHANGES_WHAT_IT_READS
            if not all(_are_apart([x], self._leaves) for x in scope.exposed_memory.values()):
                refuse(f"The function {WRITES_BY_ANOTHER_NAME}.", "Call it without jit.")
        if not scope.written.isdisjoint(scope.argument_containers):  # it was handed copies
            scope.give_up("changes an argument by another name")
        self._fold_constants()
        stores, skipped = self._plan_stores()
        if scope.habits.kernels_only_read is False and scope.obstacle is None:
            scope.habits.kernels_only_read = True
        writes = self._plan_writes()
        if scope.tape.wrote_copies:  # an inner transform's copy would not show that in an alias
            inputs = {name: entry.variable.value for name, entry in scope.inputs.items()}
            self._require_apart({f"leaves[{i}]": x for i, x in enumerate(self._leaves)} | inputs)
        if scope.stores or scope.altered:  # a write would show in an alias
            mutable = [v.name for v in scope.variables.values() if type(v.value) is not tuple]
            guards.require(guards.call(_are_distinct, *mutable))
        return State(
            guards.compile(list(self._found)),
            tuple(self._found.values()),
            [entry.node.id for entry in scope.inputs.values()],
            self._steps,
            stores,
            writes,
            skipped,
        )


def _instance(
    cls: Any, attributes: int | None, slots: dict[Any, int], items: int | None, made: list[Any]
) -> Any:
    """The numbers are those of the steps that have `made` its contents."""
    instance: Any = (object if items is None else dict).__new__(cls)
    if items is not None:
        dict.update(instance, made[items])
    if attributes is not None:
        object.__getattribute__(instance, "__dict__").update(made[attributes])
    for slot, step in slots.items():
        put(instance, slot, made[step])
    return instance
