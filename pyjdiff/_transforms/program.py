"""`trace`, and the program that it returns."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, GuardFailed, check_callable, explain, name_of
from pyjdiff._base.trees import flatten, sketch, unflatten
from pyjdiff._ir.picture.drawing import Picture
from pyjdiff._ir.picture.graph import argument_names, graph_of, recording_layers
from pyjdiff._trace.devices import device_of, placed, to_host
from pyjdiff._trace.labels import digest
from pyjdiff._trace.session import leaf_value, leaves_of, pack
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import Tracer, lift, node_of, peek, wrap
from pyjdiff._transforms.device_snapshot import executable_of, place
from pyjdiff._transforms.running.binding import bind_unless_endless
from pyjdiff._transforms.running.executable import load
from pyjdiff._transforms.saving import described_leaves, save
from pyjdiff._transforms.snapshot import Call, Snapshot, input_structures, take_snapshot


class Program:
    """A traced function. Print it, or call it with arguments like those it was traced on."""

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...]) -> None:
        call = _plain_call(args)
        self._name, self._signature = name_of(f), _signature(call)
        self._leaves = described_leaves(call)
        self._arguments = argument_names(f, len(args))
        self._device = None if CURRENT.tape is not None else device_of(args, {})
        self._trace(f, call)
        #: What to trace again when the Julia code that it calls is defined anew.
        self._origin = (f, _copied_call(args)) if self._snapshot.checks else None

    def _trace(self, f: Callable[..., Any], call: Call) -> None:
        with recording_layers() as self._layers, placed(self._device):
            snapshot = take_snapshot(f, call, keywords=False)
        snapshot.first_outputs = None
        reason = "draws random numbers" if snapshot.draws else snapshot.unrepeatable
        if reason is not None:
            cause = f"{self._name} {reason}, so it is not one fixed program."
            raise DifferentiationError(explain(cause, "Use pjd.jit, which traces it when it must."))
        self._snapshot, self._executable = snapshot, load(snapshot.program)
        self._on_devices: dict[int, tuple[Snapshot, Any]] = {}

    def _refresh(self) -> None:
        if self._origin is not None:
            if self._snapshot.is_stale:
                self._trace(*self._origin)
            if CURRENT.tape is not None:
                CURRENT.tape.rely_on(self._snapshot.checks)

    def __repr__(self) -> str:
        self._refresh()
        return self._executable.text()

    def __call__(self, *args: Any) -> Any:
        self._refresh()
        call = _plain_call(args)
        if _signature(call) != self._signature:
            cause = f"The program takes {self._signature[0]}, not {_signature(call)[0]}."
            raise TypeError(explain(cause, "Trace the function again, or use pjd.jit."))
        device = None if CURRENT.tape is not None else device_of(args, {})
        leaves = [lift(leaf) for leaf, traced in zip(flatten(args)[0], call.traced) if traced]
        try:
            if any(type(leaf) is Tracer for leaf in leaves):
                return self._call_traced(call, leaves)
            if device is None:
                return self._snapshot.run(self._executable, call)
            if device not in self._on_devices:
                snapshot = place(self._snapshot, device)
                self._on_devices[device] = snapshot, executable_of(snapshot)
            snapshot, executable = self._on_devices[device]
            return snapshot.run(executable, call)
        except GuardFailed as failure:
            cause = f"These arguments take another path through {self._name}: {failure}"
            raise DifferentiationError(f"{cause}\nUse pjd.jit, which traces each path.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program, with the arrays that it captured, for `pjd.load`."""
        self._refresh()
        save(path, self._name, self._leaves, self._snapshot, self._executable)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Picture:
        """Draw the program, with layers as boxes and shapes on the arrows. Needs Matplotlib.

        A notebook shows the result. It is also written to `path`, as PNG, SVG or PDF by the suffix.
        """
        # Optimisation dissolves layers, so a program that has any is drawn as it was recorded.
        program = self._snapshot.program if self._layers else self._executable.optimised()
        picture = Picture(graph_of(program, self._arguments, self._layers))
        if path is not None:
            picture._write(path)
        return picture

    def _call_traced(self, call: Call, leaves: list[Any]) -> Any:
        snapshot = self._snapshot
        if snapshot.froze_floats and any(
            type(leaf) is Tracer and node_of(leaf).is_differentiated for leaf in leaves
        ):
            refuse(
                f"The program of {self._name} holds the result of a function with no rule, or of "
                "a custom_vjp without its rule.",
                f"Differentiate {self._name} itself.",
            )
        values = map(leaf_value, leaves)
        inputs = [*[pack(s, values) for s in input_structures(call)], *snapshot.constants]
        program = snapshot.program
        output = bind_unless_endless("call", inputs, program.output_type, program)
        return snapshot.result(call, leaves_of(program.output_type, output), wrap)


def _plain_call(args: tuple[Any, ...]) -> Call:
    leaves, structure = flatten(args)
    return Call(unflatten(structure, (peek(lift(leaf)) for leaf in leaves)), {})


def _copied_call(args: tuple[Any, ...]) -> Call:
    leaves, structure = flatten(args)
    plain = (to_host(peek(lift(leaf))) for leaf in leaves)
    copies = (leaf.copy("K") if type(leaf) is np.ndarray else leaf for leaf in plain)
    return Call(unflatten(structure, copies), {})


def _signature(call: Call) -> tuple[str, Any, list[Any]]:
    """A description of the arguments, their structure, and the leaves that are not arrays."""
    arrays = iter(call.arrays)
    fixed = [digest(leaf) or leaf for leaf, traced in zip(call.leaves, call.traced) if not traced]
    leaves = [
        f"{(array := next(arrays)).dtype}{list(array.shape)}" if traced else repr(leaf)
        for leaf, traced in zip(call.leaves, call.traced)
    ]
    return sketch((tuple, None, call.structure), leaves), call.structure, fixed


def trace(f: Callable[..., Any], *args: Any) -> Program:
    """Return the optimised program that `f` runs on arguments like `args`.

    Print the program to read it (see `docs/internals/ir.md`), or call it on arguments of the same
    shapes and dtypes.

    >>> program = pjd.trace(pjd.grad(lambda x: np.sum(np.sin(x))), np.ones(2))
    >>> print(program)
    program(%1: float64[2]):
      %2: float64[2] = cos(%1)  # ...
      return %2
    >>> program(np.zeros(2))
    array([1., 1.])

    Unlike a jitted function, it is one fixed program. It holds copies of the globals and outside
    arrays as they are now, and writes no state. Arguments that take another path through `f` raise
    `DifferentiationError`. So does an `f` that draws random numbers: pass those as an argument.

    `program.save(path)` writes it to a file for `load`. It refuses a program that calls back into
    Python or Julia, as SciPy's solvers and black boxes do.

    `program.plot(path=None)` draws it with Matplotlib, and writes PNG, SVG or PDF according to the
    suffix. A notebook shows the result. Each layer of `pjd.nn` is a box, as is each line of other
    code, and the arrows carry shapes. The steps of a long Python loop are laid over one another. A
    program without layers is drawn as it prints.
    """
    check_callable(f, "trace")
    return Program(f, args)
