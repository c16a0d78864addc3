"""Tracing a function for its gradient, and handing it to Julia's `pullback`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from pyjdiff._base.errors import explain, name_of
from pyjdiff._base.memory import POISON
from pyjdiff._base.trees import Structure, extra_attributes, flatten, flatten_into, paths, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.places import attributes_of, fetch, is_container, keys_of, rebuilt
from pyjdiff._ir.nans import DEBUGGING
from pyjdiff._ir.program import IR, TupleType, leaf_values
from pyjdiff._trace.aliases import Copies
from pyjdiff._trace.devices import PLACEMENT
from pyjdiff._trace.labels import check_unlabelled
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.session import (
    check_plain,
    is_numeric,
    leaf_value,
    leaves_of,
    output_value,
    pack,
    plain_results,
    replace_tracers,
    tracing,
    unpack,
)
from pyjdiff._trace.tape import CURRENT, Node, Tape, Value, value_of
from pyjdiff._trace.tracer import ARRAY, Kind, Tracer, as_kind, kind_of, lift, node_of, wrap
from pyjdiff._transforms.running.binding import bind_subprogram, bind_unless_endless
from pyjdiff._transforms.running.executable import load

Function = Callable[..., Any]

_value_of_node = operator.attrgetter("value")


@dataclass(slots=True)
class Pullback:
    """A traced function, with the values at which to differentiate it."""

    program: IR
    #: The program's inputs. The first `count` are differentiated, and hold the `arguments`.
    inputs: list[Value]
    count: int
    arguments: Structure
    kinds: list[Kind]
    #: Whether its trace was the outermost, and so left plain arrays for inputs.
    is_plain: bool

    def __call__(self, cotangent: Value, binder: Function = bind_unless_endless) -> tuple[Any, ...]:
        if self.is_plain and CURRENT.tape is None and PLACEMENT.device is None:
            given = (
                [cotangent]
                if type(cotangent) is ndarray
                else [*map(np.asarray, leaf_values(cotangent))]
            )
            arrays = load(self.program, self.count).run(given + self.inputs)
            return unflatten(self.arguments, map(as_kind, arrays, self.kinds))
        result = TupleType(tuple(s.type for s in self.program.statements[: self.count]))
        inputs = [x.value if type(x) is Node and not x.tape.live else x for x in self.inputs]
        packed = binder("pullback", [cotangent, *inputs], result, self.program, self.count)
        return unflatten(self.arguments, map(wrap, leaves_of(result, packed), self.kinds))


class Differentiation:
    """A call of `f` whose arguments at `positions` are differentiated."""

    __slots__ = ("args", "f", "kinds", "kwargs", "leaves", "positions", "structure", "values")

    def __init__(
        self, f: Function, args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int]
    ) -> None:
        self.f, self.args, self.kwargs, self.positions = f, args, kwargs, positions
        leaves: list[Any] = []
        self.leaves = leaves
        self.structure: Any = flatten_into(tuple(map(args.__getitem__, positions)), leaves)
        assert self.structure is not None
        self.kinds: list[Kind] = []
        #: The gradient is taken later, so these must not see changes to the caller's arrays.
        self.values: list[Value] = []
        for leaf in leaves:
            if type(leaf) is ndarray and leaf.dtype in POISON and CURRENT.tape is None:
                self.kinds.append(ARRAY)
                self.values.append(leaf.copy("K"))
            elif is_numeric(leaf := lift(leaf)) and dtype_of(leaf).kind in "fc":
                self.kinds.append(kind_of(leaf))
                self.values.append(_own_value(leaf))
            else:
                self._reject_leaves()
        if any(self.structure[2]) and (extras := extra_attributes(self.structure)):
            cause = (
                f"{extras[0]} is not a field, and if it was derived from one its gradient is lost."
            )
            raise TypeError(explain(cause, "Make it a property, or a field of the dataclass."))
        if CURRENT.tape is not None:
            check_unlabelled(leaves, "A differentiated argument")

    def trace(
        self, differentiated: Function, *, needs_result: bool = True
    ) -> tuple[Any, Structure, Pullback]:
        """The result of `f`, and the structure and the pullback of `differentiated(result)`."""
        if CURRENT.tape is not None:
            return self._trace_inside(CURRENT.tape, differentiated)
        with tracing(False, (self.args, self.kwargs) if self.kwargs else self.args) as tape:
            with Region(tape, self.values) as region:
                leaves = list(map(Tracer, region.inputs, self.kinds))
                with Copies(tape, zip(leaves, self.leaves, self.values)):
                    result, structure, output = self._run(tape, iter(leaves), differentiated)
            program, result = tape.program(output), plain_results(result) if needs_result else None
            inputs = list(map(np.asarray, map(_value_of_node, tape.inputs.values())))
        if DEBUGGING.get():  # NumPy computed the value, so no program has checked it
            bind_subprogram("call", inputs, program.output_type, program)
        pullback = Pullback(program, inputs, len(self.values), self.structure, self.kinds, True)
        return result, structure, pullback

    def _trace_inside(
        self, tape: Tape, differentiated: Function
    ) -> tuple[Any, Structure, Pullback]:
        """Each argument is one input, so that a printed program shows its tree."""
        children, values = self.structure[2], iter(self.values)
        packed = [pack(child, values) for child in children]
        operands = [tape.detached(tape.read(value)) for value in packed]
        entries: list[Any] = []
        with ExitStack() as stack:
            self.args = tuple(
                x if i in self.positions else _shielded(x, entries, stack)
                for i, x in enumerate(self.args)
            )
            self.kwargs = _shielded(self.kwargs, entries, stack)
            region = stack.enter_context(Region(tape, operands))
            nodes = (leaf for pair in zip(children, region.inputs) for leaf in unpack(*pair))
            leaves = list(map(wrap, nodes, self.kinds))
            entries += zip(leaves, map(lift, self.leaves), map(value_of, self.values))
            with Copies(tape, entries):
                result, structure, output = self._run(tape, iter(leaves), differentiated)
            program, captures = region.extract(output)
        inputs = [*operands, *captures]
        pullback = Pullback(program, inputs, len(operands), self.structure, self.kinds, False)
        return result, structure, pullback

    def _run(
        self, tape: Tape, leaves: Iterator[Any], differentiated: Function
    ) -> tuple[Any, Structure, Node]:
        args = list(self.args)
        for position, child in zip(self.positions, self.structure[2]):
            args[position] = unflatten(child, leaves) if child else next(leaves)
        result = intercept(self.f)(*args, **self.kwargs)
        if type(chosen := differentiated(result)) is Tracer and chosen._node.tape is tape:
            return result, None, tape.read(node_of(chosen))
        outputs, structure = flatten(chosen)
        output = pack(structure, (output_value(self.f, leaf) for leaf in outputs))
        return result, structure, tape.read(output)

    def _reject_leaves(self) -> None:
        for position in self.positions:
            leaves, structure = flatten(self.args[position])
            for leaf, path in zip(map(lift, leaves), paths(structure)):
                check_plain(leaf)
                is_number = isinstance(leaf, (Tracer, ndarray, np.generic, int, float, complex))
                dtype = dtype_of(leaf) if is_number else None
                if is_numeric(leaf) and dtype is not None and dtype.newbyteorder("=") in POISON:
                    continue
                what = type(leaf).__name__ if dtype is None or type(leaf) is int else dtype
                cause = (
                    f"Argument {position}{path} of {name_of(self.f)} is of type {what}; gradients "
                    "are taken with respect to float32, float64, complex64 and complex128."
                )
                if is_number or hasattr(type(leaf), "__array__"):
                    cure = "Convert it with np.asarray(x, dtype=float)"
                else:
                    cure = "Keep the parameters in a dataclass or a dict that holds only floats"
                raise TypeError(explain(cause, f"{cure}, or leave it out of argnums."))


def dtype_of(leaf: Any) -> np.dtype[Any]:
    return leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype


def _own_value(leaf: Any) -> Value:
    value = leaf_value(leaf)
    return value.tape.detached(value) if type(value) is Node else np.array(value, order="K")


def _shielded(argument: Any, entries: list[Any], stack: ExitStack) -> Any:
    """An argument whose traced arrays can be written to without the caller seeing it.

    Its lists, dicts and dataclasses stay the caller's own, and hold the copies until `stack` ends.
    """

    def copied(tracer: Tracer) -> Any:
        node = node_of(tracer)
        copy = wrap(node := node.tape.detached(node), tracer._kind)
        entries.append((copy, tracer, node.value))
        return copy

    def put_back(holder: Any, key: Any, copy: Any, original: Any) -> None:
        if fetch(holder, key) is copy:
            holder[key] = original

    holder: Any = attributes_of(argument) if is_dataclass(type(argument)) else argument
    if not is_container(holder):
        return replace_tracers(argument, copied)
    keys = keys_of(holder)
    items = [_shielded(holder[key], entries, stack) for key in keys]
    changed = [(key, item) for key, item in zip(keys, items) if item is not holder[key]]
    if isinstance(holder, tuple):
        return rebuilt(holder, items) if changed else holder
    for key, item in changed:
        stack.callback(put_back, holder, key, item, holder[key])
        holder[key] = item
    return argument
