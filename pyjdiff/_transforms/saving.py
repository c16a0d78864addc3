"""`Program.save` and `load`."""

import enum
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable
from pathlib import PurePath
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, GuardFailed, explain
from pyjdiff._base.source import Source
from pyjdiff._base.trees import fixed_attributes, paths, unflatten
from pyjdiff._ir.nests.walking import all_statements, with_sources
from pyjdiff._ir.program import ArrayType, leaf_types
from pyjdiff._ir.saved import container
from pyjdiff._ir.saved.checking import STORABLE, Newer, read_program
from pyjdiff._ir.saved.inference import Malformed, expect
from pyjdiff._ir.saved.interpreting import interpret
from pyjdiff._ir.serialisation import encode
from pyjdiff._trace.devices import device_of
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import PYTHON_NUMBER, Kind, as_kind
from pyjdiff._transforms.running.devices import executor_for, require_primitives, upload_constants
from pyjdiff._transforms.running.executable import Executable
from pyjdiff._transforms.saved_results import decode_tree, encode_tree
from pyjdiff._transforms.snapshot import Call, Snapshot

#: The path of a leaf among the arguments, and its value unless it is an input of the program.
Leaves = list[tuple[str, Any]]
_ARRAY = object()

#: The values that their text identifies in another process.
_NAMEABLE = (str, bytes, int, enum.Enum, np.dtype, type)
_MAX_SIGNATURES = 64


def described_leaves(call: Call) -> Leaves:
    leaves = [_ARRAY if traced else leaf for leaf, traced in zip(call.leaves, call.traced)]
    structure = tuple, None, call.structure
    return [*zip(paths(structure, "args"), leaves), *fixed_attributes(structure, "args")]


def _without_folders(source: Source) -> Source:
    return PurePath(source[0]).name, source[1]


def save(
    path: container.FilePath, name: str, leaves: Leaves, snapshot: Snapshot, executable: Executable
) -> None:
    program = executable.standalone()
    require_primitives(program, STORABLE, "be saved", executable)
    for place, leaf in leaves:
        if leaf is not _ARRAY and not isinstance(leaf, _NAMEABLE):
            cause = f"{place} is a {type(leaf).__name__}, which a saved program cannot recognise."
            raise TypeError(explain(cause, "Close over it, and trace a function of the rest."))
    document = {
        "name": name,
        "arguments": [[place, None if leaf is _ARRAY else repr(leaf)] for place, leaf in leaves],
        "result": encode_tree(snapshot.structure, iter(snapshot.results)),
        "program": encode(with_sources(program, _without_folders)),
    }
    arrays = (np.asarray(x, x.dtype.newbyteorder("<")) for x in snapshot.constants)
    version = max((container.ADDED_IN.get(s.op, 1) for s in all_statements(program)), default=1)
    container.write(path, document, b"".join(array.tobytes() for array in arrays), version)


def _constants(types: list[ArrayType], packed: memoryview) -> list[Any]:
    sizes = [math.prod(t.shape) * t.dtype.itemsize for t in types]
    data = memoryview(container.inflate(packed, sum(sizes)))
    expect(sum(sizes) == len(data), "the arrays do not fit the program")
    arrays = []
    for (dtype, shape, _), start, size in zip(types, itertools.accumulate([0, *sizes]), sizes):
        stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("<")
        arrays.append(
            np.frombuffer(data[start : start + size], stored).astype(dtype).reshape(shape)
        )
    return arrays


class SavedProgram:
    """A program from a file. Call it with NumPy or device arrays like those it was traced on."""

    def __init__(self, document: Any, data: memoryview) -> None:
        self._name, self._result = document["name"], document["result"]
        self._program = read_program(document["program"])
        inputs = [s.type for s in self._program.statements if s.op == "input"]
        types = (t for type_ in inputs for t in leaf_types(type_))
        #: The path of each leaf of the arguments, with its type or with the text of its value.
        self._takes = [(at, next(types) if x is None else x) for at, x in document["arguments"]]
        texts = [self._name, *[text for pair in document["arguments"] for text in pair]]
        expect(all(text is None or type(text) is str for text in texts), "a name is amiss")
        self._constants = _constants(list(types), data)
        results: list[Any] = []
        decode_tree(self._result, None, results)
        kinds, outputs = [r for r in results if type(r) is Kind], self._program.output_type
        pairs = zip(kinds, leaf_types(outputs), strict=True)
        expect(all(kind is Kind.ARRAY or not t.shape for kind, t in pairs), "a scalar has a shape")
        self._runners: dict[Hashable, Callable[[list[Any]], Any]] = {}
        self._on_devices: dict[int, tuple[Any, list[Any]]] = {}

    def __repr__(self) -> str:
        takes = ", ".join(f"{place}: {what}" for place, what in self._takes)
        return f"<saved program {self._name}({takes})>"

    def __call__(self, *args: Any) -> Any:
        if CURRENT.tape is not None:
            refuse(
                f"The saved program of {self._name} has lost its gradient rules, such as "
                "stop_gradient and custom_vjp, so it cannot be traced.",
                "Call it outside, or save the transformed function.",
            )
        call = Call(args, {})
        run = self._runners.get(call.signature)
        if run is None:
            self._check(call)
            if len(self._runners) >= _MAX_SIGNATURES:
                self._runners.clear()
            run = self._runners[call.signature] = self._runner(call, device_of(args, {}))
        try:
            return run(call.arrays)
        except GuardFailed as failure:
            cause = f"These arguments take another path through {self._name}: {failure}"
            way_out = "Save a program for each path, or branch with pjd.cond or np.where."
            raise DifferentiationError(f"{cause}\n{way_out}") from None

    def _check(self, call: Call) -> None:
        types = (ArrayType(array.dtype, array.shape) for array in call.arrays)
        given = [(at, next(types) if x is _ARRAY else repr(x)) for at, x in described_leaves(call)]
        for pair in itertools.zip_longest(self._takes, given):
            if pair[0] != pair[1]:
                takes, got = ("no more" if x is None else f"{x[1]} as {x[0]}" for x in pair)
                cause = f"The saved program of {self._name} takes {takes}, and was given {got}."
                raise TypeError(explain(cause, "Trace and save the function for these arguments."))

    def _runner(self, call: Call, device: int | None) -> Callable[[list[Any]], Any]:
        results: list[Any] = []
        structure = decode_tree(self._result, (tuple, None, call.structure), results)
        if device is None:
            execute, constants = functools.partial(interpret, self._program), self._constants
        else:
            if device not in self._on_devices:
                executor = executor_for(self._program, device)
                self._on_devices[device] = executor.run, upload_constants(self._constants, device)
            execute, constants = self._on_devices[device]

        def converted(output: Any, kind: Kind) -> Any:
            return as_kind(output, kind) if device is None or kind is PYTHON_NUMBER else output

        def run(arrays: list[Any]) -> Any:
            outputs = iter(execute(arrays + constants))
            leaves = [converted(next(outputs), r) if type(r) is Kind else r for r in results]
            return unflatten(structure, iter(leaves))

        return run


def load(path: str | os.PathLike[str]) -> SavedProgram:
    """Read a program that was saved from `trace`, and return a function that runs it.

    It never starts Julia, and runs no code from the file. A file that is truncated, altered or of a
    newer version raises `ValueError`. See `docs/internals/formats.md#saved-programs`.

    >>> pjd.trace(pjd.grad(lambda p: np.sum(p["w"] ** 2)), {"w": np.zeros(2)}).save("slope.pjd")
    >>> slope = pjd.load("slope.pjd")
    >>> slope({"w": np.array([1.0, 2.0])})
    {'w': array([2., 4.])}

    On cupy arrays it runs on their GPU, whichever kind it was traced on. On NumPy arrays it runs
    one operation at a time, which is slower than `jit`. A compiled loop runs as generated Python:
    on single numbers that is about as fast as your own function, but arrays of two or more axes go
    a row at a time. Special functions need SciPy, except for `erf`, `erfc`, `gammaln` and
    `polygamma` on a GPU.

    - Other shapes, dtypes, keys or non-numeric arguments raise `TypeError`. A dict may have its
      keys in another order, and another class with the same fields will do.
    - Arguments that take another path, or a matrix that cannot be factorised, raise
      `DifferentiationError` with the line. A compiled loop may take any of its branches, but raises
      at a step that was not compiled or at which Python would raise.
    - It also raises at a tie that `jit` would resolve by looking beside the point. See
      `docs/reference/conventions.md#ties`.
    - A named tuple or dataclass in the result has the class of a like one among the arguments, or
      else is an `OrderedDict` of its fields.
    - It cannot be called inside a transform, since optimisation has removed `stop_gradient` and
      custom rules.
    """
    document, data = container.read(path)
    try:
        return SavedProgram(document, data)
    except Newer as error:
        container.reject(path, f"is from a newer pyjdiff: {error}", "Upgrade pyjdiff.")
    except Malformed as error:
        fault = str(error)
    except (
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
        StopIteration,
    ) as error:
        fault = f"{error!r:.200}"
    container.reject(path, f"does not hold a valid program: {fault}")
