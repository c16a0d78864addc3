"""The scope of `jit`, in which outside arrays and changing numbers become inputs."""

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.memory import owner_of
from pyjdiff._capture import reach
from pyjdiff._capture.draws import Recorder
from pyjdiff._capture.places import (
    DICTS,
    MISSING,
    WHOLE,
    attributes_of,
    fetch,
    is_container,
    is_key,
    is_named,
    keys_of,
)
from pyjdiff._capture.randomness import NUMPY_GENERATORS
from pyjdiff._capture.state.guards import Variable
from pyjdiff._capture.state.habits import Habits
from pyjdiff._capture.state.scopes import StateScope
from pyjdiff._ir.program import DTYPES
from pyjdiff._trace.devices import PLACEMENT, is_device_array, to_host
from pyjdiff._trace.refusals import note_obstacle
from pyjdiff._trace.session import is_numeric
from pyjdiff._trace.tape import Node, Tape, refuse
from pyjdiff._trace.tracer import ARRAY, Tracer, is_live, kind_of, node_of

#: After so many items of a library's object, it is quicker to compare the whole.
_MOST_LOOKUPS = 32
#: Once in so many branches, the latest is asked whether it comes of captured data alone.
_MANY_DECISIONS = 101


class Abandoned(BaseException):
    """Ends a trace, whose changes are then undone.

    Without a `reason` the function is traced again. With one, it runs uncompiled.
    """

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason


@dataclass
class Input:
    variable: Variable
    tracer: Tracer
    node: Node

    @property
    def is_written(self) -> bool:
        return self.tracer._node is not self.node and self.tracer._writeable


def _layout(array: Any) -> tuple[Any, ...]:
    place = array.device.id if is_device_array(array) else array.flags.writeable
    return type(array), array.dtype, array.shape, array.strides, place


class CompiledScope(StateScope):
    #: The ids of the caller's own lists and dicts.
    argument_containers: set[int]

    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self.recorder, self.habits, self._decisions = Recorder(), habits, 0
        #: By the name of each variable.
        self.inputs: dict[str, Input] = {}
        #: By the id of the owner of their memory, the arrays that are inputs and those exposed.
        self._input_memory: dict[int, list[Variable]] = {}
        self.exposed_memory: dict[int, Any] = {}
        #: The memory of exposed memoryviews, tensors and their kin, whose owner may not show.
        self._exposed_buffers: list[Any] = []
        #: For each statement so far, a bit for each input that it comes from; bit 0 for arguments.
        self._origins = list[int]()
        #: Why the trace must not be kept, if it was too late to abandon it.
        self.obstacle: str | None = None
        self.abandoned: Abandoned | None = None
        self.has_read_skipped_write = False

    def begin(self, tape: Tape, f: Any, call: Any) -> None:
        """The arguments of the `call` are on the tape, and `f` is about to run."""
        self.tape, self._origins = tape, [1] * len(tape.statements)
        self.argument_containers = set(_containers_in(call.arguments))
        self.adopt_all(f)
        self.adopt_all(_keys_in(call.structure))
        for i, (leaf, is_traced) in enumerate(zip(call.leaves, call.traced)):
            if not is_traced and type(leaf) is not np.random.Generator:
                self.habits.plain.add(path := ("leaves", i))
                if is_named(leaf):  # which the signature compares
                    self.adopt(leaf)
                else:
                    self.take(self.guards.define(f"leaves[{i}]", path, leaf))
        cause = f"{name_of(f)} reads state that its earlier calls should have written, and did not."
        way_out = "Set that state anew. From now on this function will keep it up to date."
        for missed in self.habits.missed.values():
            if not missed.is_made_good:
                tape.journal.stale[id(missed.holder), missed.key] = missed.holder, cause, way_out

    def meet_stale(self, holder: Any, key: Any) -> None:
        paths = [path for path, missed in self.habits.missed.items() if missed.holder is holder]
        for path in paths:
            self.habits.read.add(path)
            self.has_read_skipped_write = True
            del self.habits.missed[path]

    def note_read(self, path: Hashable) -> None:
        self.habits.read.add(path)

    def can_try_without_tracers(self) -> bool:
        """After an error. If not, the arrays get what was written into them before it."""
        if (
            self.inputs
            and not (self.has_read_skipped_write or self.obstacle)
            and self.is_unchanged()
        ):
            return True
        for entry in self.inputs.values():
            if entry.is_written and type(entry.variable.value) is np.ndarray:
                entry.variable.value[...] = entry.tracer._node.value
        return False

    def undo(self) -> None:
        """And let go of everything, so that objects end when the function drops them."""
        super().undo()
        self.recorder.rewind()
        self.tape.undo_outside()
        vars(self).update(vars(StateScope()), abandoned=None)

    def _abandon(self, reason: str | None) -> None:
        """Raise, unless code without hooks has changed state: then there is no going back."""
        if self.abandoned is None and self.obstacle is None and self.is_unchanged():
            self.abandoned = Abandoned(reason)
            raise self.abandoned

    def give_up(self, reason: str) -> None:
        if self.tape.mode.trial is not None:
            self.tape.mode.trial.before_impurity()
        self._run_uncompiled(reason)

    def _run_uncompiled(self, reason: str) -> None:
        note_obstacle(self.tape, reason)
        if not self.habits.missed:
            self._abandon(reason)
        elif self.inputs:  # uncompiled, nothing would notice a read of what calls have left out
            self.habits.takes_tracers = False
            self._abandon(None)
        self.obstacle = self.obstacle or reason

    def do_without_stand_ins(self) -> None:
        self.habits.takes_tracers = False
        self._start_again()

    def _start_again(self) -> None:
        self._abandon(None)
        if self.abandoned is None:
            refuse(
                "Code that runs unseen has changed state that the function reads, and now needs "
                "an array that the function has already used.",
                "Call the function without jit, or pass that array as an argument.",
            )

    def meet(self, value: Any) -> None:
        if issubclass(type(value), NUMPY_GENERATORS):
            self.recorder.outlasts(value)

    def look_up(self, owner: Any, get: Callable[[Any, Any], Any], key: Any) -> Any:
        variable, place = self.variables.get(id(owner)), (id(owner), (get, key))
        is_changed = id(owner) in self.written or id(attributes_of(owner)) in self.written
        if variable is None or id(owner) in self.exposed or is_changed or self.tape.hides_writes:
            return MISSING
        if place not in self.inherited:
            self.note_read((variable.path, WHOLE))
            self.read_counts[id(owner)] = count = self.read_counts.get(id(owner), 0) + 1
            try:
                value = get(owner, key) if count <= _MOST_LOOKUPS else MISSING
            except Exception:
                value = MISSING
            if value is MISSING or not (is_key(value) or hasattr(type(value), "__array__")):
                return MISSING
            expression = self.guards.call(get, variable.name, self.guards.constant(key))
            found = self.guards.define(expression, (variable.path, key), value)
            self.inherited[place] = value, self.take(found)
        return self.inherited[place][1]

    def before_kernel(self) -> None:
        # Its writes cannot be undone, so no tracer may be out until it is known to make none.
        if self.habits.kernels_only_read is None:
            self.habits.kernels_only_read = False
            if self.inputs:
                self._start_again()

    def before_deciding(self, tracer: Tracer) -> None:
        self._decisions += 1
        if self._decisions % _MANY_DECISIONS == 0 and is_live(tracer):
            self.hold_fixed([node_of(tracer).id])

    def hold_fixed(self, statements: Iterable[int]) -> None:
        """Start again with plain arrays for those from which alone these are computed, if any."""
        sources = (variable for i in statements for variable in self._sources(i))
        paths = {v.path for v in sources if type(v.value) is np.ndarray} - self.habits.varying
        if paths:
            self.habits.fixed |= paths
            self._abandon(None)

    def is_steady(self, position: int) -> bool:
        """Whether a statement comes only from outside arrays that have not been seen to change."""
        return bool(found := self._sources(position)) and all(
            type(v.value) is np.ndarray
            and not self.habits.varies(v.path, zlib.crc32(v.value.tobytes()))
            for v in found
        )

    def stand_in(self, variable: Variable) -> Any:
        if (known := self.inputs.get(variable.name)) is not None:
            return known.tracer
        value, path = variable.value, variable.path
        is_array = type(value) in (np.ndarray, np.memmap) or is_device_array(value)
        if not is_array and (type(value) is bool or not is_numeric(value)):
            return MISSING
        is_wanted = self._can_be_input(value) if is_array else self.habits.varies(path, value)
        if path in self.habits.fixed and type(value) is np.ndarray and is_wanted:
            is_wanted = self.habits.varies(path, zlib.crc32(value.tobytes()))
        is_possible = self.habits.takes_tracers and self.habits.kernels_only_read is not False
        is_possible &= not (self.tape.mode.shapes_only or self.obstacle)
        if is_wanted and is_possible and path not in self.habits.plain:
            return self._input(variable, is_array)
        if is_array and id(value) not in self.compared:
            self.meet_exposed(value)
            self.compare(variable)
            if value.dtype != object:  # whose items are yet to be followed
                self.exposed[id(value)] = value
        return MISSING

    def _can_be_input(self, array: Any) -> bool:
        device = array.device.id if is_device_array(array) else None
        is_free = id(array) not in self.exposed and memory_of(array) not in self.exposed_memory
        is_free &= not self._is_in_buffer(array)
        outdated = self.tape.outdated_arrays.values() if device is None else ()
        is_free &= not any(np.may_share_memory(array, other) for other in outdated)
        return is_free and device == PLACEMENT.device and array.dtype in DTYPES

    def _input(self, variable: Variable, is_array: bool) -> Tracer:
        value, guards = variable.value, self.guards
        if is_array:
            self.guards.require_type(variable)
            guards.require(
                f"{guards.call(_layout, variable.name)} == {guards.constant(_layout(value))}"
            )
            self._input_memory.setdefault(memory_of(value), []).append(variable)
        else:
            guards.require_type(variable)
            if type(value) is int:
                guards.require(guards.call(is_numeric, variable.name))
        # A tracer never writes into its first value, so that need not be a copy.
        node = self.tape.input(np.asarray(to_host(value)).view())
        tracer = Tracer(node, ARRAY if is_array else kind_of(value))
        tracer._body = None
        tracer._writeable = not is_array or is_device_array(value) or value.flags.writeable
        self.inputs[variable.name] = Input(variable, tracer, tracer._node)
        return tracer

    def meet_exposed(self, value: Any) -> None:
        if type(value) is Tracer:
            is_own = is_live(value) and not node_of(value).regions
            variables = self._sources(node_of(value).id) if is_own else []
        elif issubclass(type(value), np.ndarray) or is_device_array(value):
            self.exposed_memory[memory_of(value)] = value
            variables = self._input_memory.get(memory_of(value), [])
        elif (buffer := reach.memory_of(value)) is not None:
            self._exposed_buffers.append(buffer)
            inputs = (entry.variable for entry in self.inputs.values())
            variables = [variable for variable in inputs if self._is_in_buffer(variable.value)]
        else:
            return
        if variables:
            self.habits.plain.update(variable.path for variable in variables)
            if type(value) is Tracer:
                self._abandon(None)  # if it is too late, it is like any argument
            else:
                self._start_again()

    def _is_in_buffer(self, array: Any) -> bool:
        is_array = issubclass(type(array), np.ndarray)
        return is_array and any(np.may_share_memory(array, x) for x in self._exposed_buffers)

    def _sources(self, position: int) -> list[Variable]:
        """The variables that a statement comes from, if from nothing else that is traced."""
        if not self.inputs:
            return []
        bits = {entry.node.id: 2 << i for i, entry in enumerate(self.inputs.values())}
        origins = self._origins
        for statement in self.tape.statements[len(origins) :]:
            origin = bits.get(len(origins), 0)
            for arg in statement.args:
                origin |= origins[arg]
            origins.append(origin)
        origin = origins[position]
        found = [entry.variable for entry in self.inputs.values() if origin & bits[entry.node.id]]
        return [] if origin & 1 else found

    def before_change(self, array: Any) -> None:
        is_exposed = memory_of(array) in self.exposed_memory or self._is_in_buffer(array)
        if is_exposed or self.tape.written_mirrors:
            # Not as a black box, whose write the rest of the trace would miss.
            self._run_uncompiled(
                "writes into an outside array that it must also hand over as it is"
            )


def _containers_in(tree: Any) -> Iterator[int]:
    holder = attributes_of(tree) if is_dataclass(type(tree)) else tree
    if is_container(holder):
        yield id(holder)
        for key in keys_of(holder):
            yield from _containers_in(fetch(holder, key))


def _keys_in(structures: Iterable[Any]) -> list[Any]:
    """The keys of the dicts among the arguments."""
    nodes = [node for node in structures if node is not None]
    return [[detail[0] if kind in DICTS else (), _keys_in(parts)] for kind, detail, parts in nodes]


def memory_of(array: Any) -> int:
    if is_device_array(array):
        return id(array if array.base is None else array.base)
    return id(owner_of(array))
