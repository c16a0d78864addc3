"""Programs on a device. Julia differentiates and optimises them, and `gpu/` runs the result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, GuardFailed, UndefinedGradient
from pyjdiff._base.source import describe
from pyjdiff._ir.declarations import having
from pyjdiff._ir.nans import DEBUGGING
from pyjdiff._ir.nests.walking import all_statements
from pyjdiff._ir.program import IR, leaf_values, nest, statements_in
from pyjdiff._ir.saved.interpreting import interpret
from pyjdiff._runtime import calls
from pyjdiff._trace.devices import backend, moved, placed, to_host
from pyjdiff._transforms.running.executable import Executable

#: Their results are fixed only up to signs or an order, which LAPACK and cuSOLVER choose apart.
_AMBIGUOUS = having("ambiguous")


def require_primitives(
    program: IR, supported: Container[str], purpose: str, origin: Executable | None = None
) -> None:
    """`program` is the optimised one of `origin`, which alone has the names of opaque calls."""
    for op, _, _, _, source in all_statements(program):
        if op not in supported:
            what = f"calls {origin.callee(source)}" if origin and op == "opaque" else f"holds {op}"
            raise DifferentiationError(
                f"The program {what}, which cannot {purpose}.\n{describe(source)}\n"
                "Write this step with other functions, or compute it outside and pass it in."
            )


def _on_host(program: IR) -> Callable[[list[Any]], list[Any]]:
    """What runs a part of a device's program on NumPy arrays. It never starts Julia."""
    compiled = functools.cache(lambda: Executable(program, minds_ties=False))

    def run(arrays: list[Any]) -> list[Any]:
        has_julia = type(calls._connection) is calls._Connection
        return compiled().run(arrays) if has_julia else interpret(program, arrays)

    return run


def executor_for(program: IR, device: int, origin: Executable | None = None) -> Any:
    """For an optimised program."""
    module = backend().executor()
    require_primitives(program, module.SUPPORTED, "run on a GPU", origin)
    return module.Executor(program, device, _on_host)


def upload_constants(constants: list[Any], device: int) -> list[Any]:
    """They are complete on return, since later runs may be in any stream."""
    with placed(device):
        arrays = [moved(np.asarray(constant, order="C"), device) for constant in constants]
        if arrays:
            backend().synchronize()
    return arrays


class DeviceExecutable:
    #: After any of these the host computes again, and raises NumPy's or Julia's own error.
    stops = (GuardFailed, IndexError, UndefinedGradient)

    def __init__(self, host: Executable, device: int) -> None:
        self._host, self._device = host, device
        self._load()

    def _load(self) -> None:
        rules, program = calls.generations().rules, self._host.standalone()
        self.executor, self._rules = executor_for(program, self._device, self._host), rules
        self.is_ambiguous = any(s.op in _AMBIGUOUS for s in statements_in(program))

    def run(self, arrays: list[Any]) -> list[Any]:
        if DEBUGGING.get():
            return [moved(y, self._device) for y in self._host.run(list(map(to_host, arrays)))]
        if self._rules != calls.generations().rules:
            self._load()
        return self.executor.run(arrays)


@functools.lru_cache(maxsize=128)
def on_device(host: Executable, device: int) -> DeviceExecutable:
    return DeviceExecutable(host, device)


def run_traced(host: Executable, device: int, values: Any) -> Any:
    """For a transform without `jit`, which has the values of its trace on the host.

    A gradient must be of the very vectors that the trace computed, so some programs stay there.
    """
    executable = on_device(host, device)
    if not executable.is_ambiguous:
        try:
            outputs = executable.run([np.asarray(leaf) for leaf in leaf_values(tuple(values))])
            return nest(host.output_type, map(to_host, outputs))
        except executable.stops:
            pass
    return host(*values)
