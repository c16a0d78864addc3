"""Tracing a function once, to run it again on other arguments of the same signature."""

import enum
import functools
import random
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from pyjdiff._base.errors import explain, name_of
from pyjdiff._base.libraries import library_type
from pyjdiff._base.trees import Structure, flatten, flatten_into, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.draws import DRAWS, Draws, Recorder, set_state, state_of
from pyjdiff._capture.given import Rules
from pyjdiff._capture.state.compiled import CompiledScope
from pyjdiff._capture.state.effects import Planner, State
from pyjdiff._capture.state.fingerprints import shared
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.text import shows_a_number
from pyjdiff._ir.program import DTYPES, IR
from pyjdiff._numpy.errstate import raised_errors
from pyjdiff._numpy.foreign_data import Float16Data, is_data, is_float16_data
from pyjdiff._trace.devices import is_device_array, to_host
from pyjdiff._trace.labels import Rebuild, digest, taken_apart
from pyjdiff._trace.session import check_plain, is_numeric, leaf_value, pack, tracing, unpack
from pyjdiff._trace.tape import Check, Tape, refuse
from pyjdiff._trace.tracer import Kind, Tracer, as_kind, kind_of, lift, wrap
from pyjdiff._transforms.float16 import is_float16, widened
from pyjdiff._transforms.instances import open_argument, open_result, watch_attributes
from pyjdiff._transforms.running.executable import Executable

#: The values that a check of state has found.
Found = Sequence[Any]

#: An argument of fewer bytes is copied sooner than it is compared with the others.
_SMALLEST_SHARED = 1 << 18
#: Keeps the place of an input among the constants.
_NOTHING = np.empty(0)


class Call:
    """The arguments of one call, as arrays for a program and a signature for all the rest."""

    __slots__ = ("arguments", "arrays", "leaves", "signature", "structure", "traced")

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int] = ()
    ) -> None:
        self.arguments = args, kwargs
        self.leaves: list[Any] = []
        self.arrays: list[Any] = []
        #: For each leaf, whether it is an input of the program.
        self.traced: list[bool] = []
        structures: list[Structure] = []
        keys: list[Any] = []
        for position, argument in enumerate((*args, kwargs) if kwargs else args):
            if type(argument) is np.ndarray:
                self.leaves.append(argument)
                structures.append(None)
                keys.append(self._key(argument, position in static))
                continue
            structure = flatten_into(argument, self.leaves)
            if position not in static:
                structure = open_argument(self.leaves, len(keys), structure)
            structures.append(structure)
            for leaf in self.leaves[len(keys) :]:
                keys.append(self._key(leaf, position in static))
        self.structure: tuple[Structure, ...] = tuple(structures)
        self.signature: Hashable = (len(args), self.structure, tuple(keys), raised_errors())

    def _key(self, leaf: Any, is_static: bool) -> tuple[Any, ...]:
        if type(leaf) is np.ndarray and leaf.dtype in DTYPES and not is_static:
            array = leaf
        elif type(leaf) is Generator:  # any other would do, since its draws are made again
            self.traced.append(False)
            return (Generator,)
        elif is_device_array(leaf) and (leaf.dtype in DTYPES or is_float16(leaf)) and not is_static:
            self.traced.append(True)
            self.arrays.append(leaf if leaf.dtype in DTYPES else widened(leaf))
            return leaf.device.id, leaf.dtype, leaf.shape, leaf.strides
        elif is_float16_data(leaf) and not is_static:
            self.traced.append(True)
            self.arrays.append(leaf.astype(np.float32))
            return type(leaf), leaf.dtype, leaf.shape, leaf.strides
        elif is_static or type(leaf) is bool or not is_numeric(leaf):
            if not is_static and (data := library_type(type(leaf)).as_data(leaf)):
                self.traced.append(True)
                self.arrays.append(data[0])
                return type(leaf), data[1], data[0].shape, data[0].strides
            self.traced.append(False)
            return _static_key(leaf)
        else:
            array = np.asarray(leaf_value(leaf := lift(leaf)))
        self.traced.append(True)
        self.arrays.append(array)
        # Memory order decides whether a reshape is a view, and so what a write through it does.
        return type(leaf), array.dtype, array.shape, array.strides


def _static_key(leaf: Any) -> tuple[Any, ...]:
    if library_type(type(leaf)).is_bare:  # its `==` gives no boolean; its contents are state
        return type(leaf), (id(leaf), leaf)
    try:
        hash(leaf)
    except TypeError:
        if contents := digest(leaf):
            return type(leaf), contents
        check_plain(leaf)
        is_array = isinstance(leaf, np.ndarray) or is_device_array(leaf)
        what = f"{leaf.dtype} array" if is_array else type(leaf).__name__
        cause = f"A {what} can be neither traced nor, as a static argument, hashed."
        way_out = "Pass real, non-static arrays or hashable values, or close over it."
        raise TypeError(explain(cause, way_out)) from None
    return (
        type(leaf),
        leaf,
        repr(leaf) if isinstance(leaf, (float, np.floating)) else None,
    )  # 0.0 == -0.0


class _Argument(NamedTuple):
    """A generator that is returned, by its position among the leaves of the arguments."""

    position: int


class FirstOutputs(NamedTuple):
    """Arrays that may share memory, and that may be blank until `fill` is called."""

    arrays: list[Any]
    fill: Callable[[], None] | None

    def copies(self) -> list[Any]:
        if self.fill is not None:
            self.fill()
        return list(map(np.array, self.arrays))


@dataclass
class Snapshot:
    program: IR
    #: The arrays that the function captured, which follow the arguments as inputs.
    constants: list[Any]
    #: How to replace those of the constants that are random numbers.
    draws: Draws | None
    structure: Structure
    #: For each leaf of the result, its kind if the program computes it, or else the leaf.
    results: list[Any]
    #: By position, what gives its labels back to each leaf that has any.
    labels: dict[int, Rebuild]
    unrepeatable: str | None
    froze_floats: bool
    #: What must hold before a run, besides Python's state: that of any Julia code that it called.
    checks: list[Check]
    #: The result of the traced call itself, until someone takes it.
    first_outputs: FirstOutputs | None
    #: The version of the user's stand-ins that it was traced with.
    rules: object
    #: Under `jit`, the Python state that it reads and writes.
    state: State | None = None
    #: The positions in `constants` of the inputs that the state gives.
    state_slots: Sequence[int] = ()

    @property
    def is_stale(self) -> bool:
        if self.rules != Rules.version:
            return True
        return bool(self.checks) and not all(check() for check in self.checks)

    def result(
        self, call: Call, outputs: list[Any], convert: Callable[[Any, Kind], Any] = as_kind
    ) -> Any:
        computed = iter(outputs)
        leaves = [
            convert(next(computed), r)
            if type(r) is Kind
            else (call.leaves[r.position] if type(r) is _Argument else r)
            for r in self.results
        ]
        for position, rebuild in self.labels.items():
            leaves[position] = rebuild(leaves[position])
        return unflatten(self.structure, iter(leaves))

    def with_state(self, found: Found) -> tuple[list[Any], list[Any]]:
        """The constants with the inputs that the state gives, and those alone."""
        assert self.state is not None
        constants, arrays = self.constants.copy(), self.state.arrays(found)
        for slot, array in zip(self.state_slots, arrays):
            constants[slot] = array
        return constants, arrays

    def finish(self, call: Call, found: Found, arrays: list[Any], outputs: list[Any]) -> Any:
        """The result. If the function writes state, the program gives that too, as a pair."""
        result = self.result(call, outputs)
        if self.state is not None and self.state.has_effects:
            result, stored = result
            self.state.write_back(found, arrays, stored)
        return result

    def run(self, executable: Executable, call: Call, found: Found = (), draws: bool = True) -> Any:
        """`found` is what the check of its state gave. With `draws`, those are made afresh.

        If the program stops, the generators are left as they were.
        """
        constants, arrays = self.with_state(found) if self.state_slots else (self.constants, [])
        if self.draws is None or not draws:
            return self.finish(call, found, arrays, executable.run(call.arrays + constants))
        generators = self.draws.generators(call.leaves)
        states = list(map(state_of, generators))
        try:
            outputs = executable.run(call.arrays + self.draws.redo(generators, constants))
        except Exception:
            for generator, state in zip(generators, states):
                set_state(generator, state)
            raise
        return self.finish(call, found, arrays, outputs)


def take_snapshot(
    f: Callable[..., Any], call: Call, keywords: bool, scope: CompiledScope | None = None
) -> Snapshot:
    """With a `scope` it is for `jit`, and without one the state that `f` reads is fixed."""
    # `jit` stands for this very call. For `trace` the arguments are samples, so it takes copies.
    traced_value = functools.partial(_shared_if_large, []) if scope else _copied
    rules = Rules.version
    recorder, random_state = scope.recorder if scope else Recorder(), random.getstate()
    with tracing(replayed=True, arguments=()) as tape, recorder.recording(tape):
        leaves: list[Any] = [
            recorder.stand_in(leaf, position) if type(leaf) is Generator else leaf
            for position, leaf in enumerate(_trace_arguments(tape, call, traced_value))
        ]
        tracers = (leaf.wide if is_data(leaf) else leaf for leaf in leaves)
        arguments = [(leaf, leaf._node) for leaf in tracers if type(leaf) is Tracer]
        remaining = iter(leaves)
        given = [unflatten(structure, remaining) for structure in call.structure]
        args, kwargs = (given[:-1], given[-1]) if keywords else (given, {})
        inputs = len(tape.inputs)
        if scope is not None:
            tape.compiled_function, tape.journal = f, Journal(tape, scope)
            scope.begin(tape, f, call)
        before, has_new_attributes = flatten(given), watch_attributes(given)
        outputs, structure = open_result(intercept(f)(*args, **kwargs))
        is_changed = _changed(before, flatten(given)) or has_new_attributes()
        if is_changed or any(t._node is not node for t, node in arguments):
            refuse(
                f"{name_of(f)} writes into an argument, which a compiled function cannot do.",
                "Work on a copy, and return it.",
            )
        state = None
        if scope is not None:
            planner = Planner(tape.journal, scope, list(zip(call.leaves, leaves)))
            if (state := planner.plan()).has_effects:
                outputs += planner.outputs
                structure = tuple, None, (structure, flatten(planner.outputs)[1])
        outputs, labels = taken_apart([lift(leaf) for leaf in outputs])
        results = [
            kind_of(leaf) if is_numeric(leaf) else _fixed(f, leaf, recorder) for leaf in outputs
        ]
        values = [tape.read(leaf_value(leaf)) for leaf in outputs if is_numeric(leaf)]
        output = tape.read(pack(_pruned(structure, map(is_numeric, outputs)), iter(values)))
        constants = list(tape.inputs.values())[inputs:]
        slots = {node.id: slot for slot, node in enumerate(constants)}
        draws = recorder.finish(tape, list(slots))
        if random_state != random.getstate():
            tape.unrepeatable = DRAWS
        if tape.showed_floats and shows_a_number(results):
            tape.unrepeatable = "returns text that may show a traced float"
        given_by_state = set(state.inputs if state else ())
        return Snapshot(
            program=tape.program(output),
            constants=[_NOTHING if n.id in given_by_state else shared(n.value) for n in constants],
            draws=draws,
            structure=structure,
            results=results,
            labels=labels,
            unrepeatable=(scope and scope.obstacle) or tape.unrepeatable,
            froze_floats=tape.froze_floats,
            checks=tape.checks,
            first_outputs=FirstOutputs([value.value for value in values], tape.fill_results),
            rules=rules,
            state=state,
            state_slots=[slots[node] for node in state.inputs] if state else (),
        )


def _changed(before: tuple[list[Any], Structure], now: tuple[list[Any], Structure]) -> bool:
    """Whether a container among the arguments was modified."""
    return before[1] != now[1] or any(a is not b for a, b in zip(before[0], now[0]))


def input_structures(call: Call) -> list[Structure]:
    """How the traced leaves of each argument nest. Each is one input of the program."""
    traced = iter(call.traced)
    return [_pruned(structure, traced) for structure in call.structure]


def _trace_arguments(tape: Tape, call: Call, traced_value: Callable[[Any], Any]) -> list[Any]:
    arrays = (traced_value(to_host(array)) for array in call.arrays)
    structures = input_structures(call)
    inputs = [tape.input(pack(structure, arrays)) for structure in structures]
    values: Any = (v for pair in zip(structures, inputs) for v in unpack(*pair))

    def stand_in(leaf: Any) -> Any:
        if data := library_type(type(leaf)).as_data(leaf):
            return data[1](wrap(next(values)))
        tracer = wrap(next(values), Kind.ARRAY if is_device_array(leaf) else kind_of(lift(leaf)))
        return Float16Data(tracer) if is_float16_data(leaf) else tracer

    return [stand_in(leaf) if traced else leaf for leaf, traced in zip(call.leaves, call.traced)]


def _copied(array: Any) -> Any:
    return array.copy("K")


def _shared_if_large(taken: list[Any], array: Any) -> Any:
    """A tracer never writes into its first value, so a large array need not be held twice."""
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    if not is_dense or array.nbytes < _SMALLEST_SHARED:
        return _copied(array)
    # To a program its inputs are separate arrays, even if the caller passes one of them twice.
    if any(np.may_share_memory(array, other) for other in taken):
        return _copied(array)
    taken.append(array)
    return array.view()


def _pruned(structure: Structure, kept: Any) -> Structure:
    """`structure` with an empty tuple for each leaf that the iterator `kept` says is not."""
    if structure is None:
        return None if next(kept) else (tuple, None, ())
    return tuple, None, tuple([_pruned(child, kept) for child in structure[2]])


def _fixed(f: Callable[..., Any], leaf: Any, recorder: Recorder) -> Any:
    if id(leaf) in recorder.positions:
        return _Argument(recorder.positions[id(leaf)])
    if not isinstance(leaf, (str, bytes, int, enum.Enum, np.dtype, type)):
        what = f"{leaf.dtype} array" if isinstance(leaf, np.ndarray) else type(leaf).__name__
        cause = f"{name_of(f)} returned a {what}, which a compiled function cannot make again."
        way_out = "Return real arrays and numbers in tuples, lists, dicts or dataclasses."
        raise TypeError(explain(cause, way_out))
    return leaf
