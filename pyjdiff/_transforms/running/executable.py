"""Programs loaded into Julia, and looked up by their structure."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._base.source import Source
from pyjdiff._ir.host import HOST_PRIMITIVES, HostFunction
from pyjdiff._ir.interpreter import evaluate_primitive
from pyjdiff._ir.nans import DEBUGGING, debug_nans, find_nan, holds_nan
from pyjdiff._ir.program import (
    IR,
    Statement,
    TupleType,
    Type,
    leaf_values,
    nest,
    one_statement,
    statements_in,
    type_of,
)
from pyjdiff._ir.serialisation import decode
from pyjdiff._ir.ties.tallies import with_tallies
from pyjdiff._ir.ties.watching import Watch, is_alarm
from pyjdiff._runtime import calls
from pyjdiff._runtime.loaded import Loaded
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.ties import wants_conventions
from pyjdiff._transforms.running.ties import Resolver


class Executable:
    """An `eager` program was traced without guards. Unless it `minds_ties`, conventions hold."""

    def __init__(self, program: IR, eager: bool = False, minds_ties: bool = True) -> None:
        watch = Watch(with_tallies(program), eager) if minds_ties else None
        self._program, self._watch = program, watch if watch and watch.pullbacks else None
        self._running, self.output_type = program, program.output_type
        # A run beside a tie has no use for an alarm, and its program seldom comes again.
        self._lacks_alarm = self._watch is not None and wants_conventions()
        if self._watch and not self._lacks_alarm:
            self._running = self._watch.guarded(False)
        self._loaded = Loaded(self._running)

    def _current(self) -> Loaded:
        if self._lacks_alarm and self._watch and not wants_conventions():
            self._running = self._watch.guarded(False)
            self._loaded, self._lacks_alarm = Loaded(self._running), False
        if self._loaded.rules != calls.generations().rules:
            self._loaded = Loaded(self._running)
        return self._loaded

    @functools.cached_property
    def _conventional(self) -> "Executable":
        return Executable(self._program, minds_ties=False)

    @functools.cached_property
    def _tolerant(self) -> "Executable":
        """This program, which stops only at ties that a step would part."""
        assert self._watch is not None
        return Executable(self._watch.guarded(True), minds_ties=False)

    @functools.cached_property
    def _resolver(self) -> Resolver:
        assert self._watch is not None
        load_part = functools.partial(_load_part, self._watch.eager)
        return Resolver(self._watch, load_part, functools.partial(Executable, minds_ties=False))

    def _run_at_ties(self, arrays: list[Any]) -> list[Any]:
        if wants_conventions():
            return self._conventional.run(arrays)
        if self._running is not self._tolerant._program:
            try:
                outputs = self._tolerant.run(arrays)
            except Exception:  # the step may have left the domain; any other error comes again
                pass
            else:  # ties that stay together, such as self-distances, will be there on every call
                self._running, self._loaded = self._tolerant._program, self._tolerant._loaded
                return outputs
        return self._resolver.run(arrays)

    @property
    def stops(self) -> tuple[type[Exception], ...]:
        """The errors of a run that the traced function might have avoided or caught."""
        any_error = self._loaded.calls_out and not DEBUGGING.get()
        return (Exception,) if any_error else (GuardFailed, IndexError)

    def run(self, arrays: list[Any]) -> list[Any]:
        """The output's arrays, given the inputs'. These are ndarrays of exactly the input types."""
        loaded = self._current()
        outputs: Any = loaded.new_outputs()
        try:
            loaded.run([*arrays, *itertools.compress(outputs, loaded.computed)])
        except GuardFailed as error:
            if self._watch is None or not is_alarm(error):
                raise
            outputs = None
        if outputs is None:
            with debug_nans(False):
                outputs = self._run_at_ties(arrays)
        if DEBUGGING.get() and is_final() and holds_nan(outputs):
            raise find_nan(self.optimised(), arrays, _evaluate)
        return outputs

    def on_arrays(self, arrays: list[Any]) -> tuple[Callable[[], None], list[Any]]:
        """A function that runs on what `arrays` hold at the time, and the outputs that it fills."""
        loaded = self._current()
        outputs = loaded.new_outputs()
        used = [*arrays, *itertools.compress(outputs, loaded.computed)]

        def run_watched() -> None:
            for output, value in zip(outputs, self.run(arrays)):
                output[...] = value

        return run_watched if self._watch else functools.partial(loaded.run, used), outputs

    def __call__(self, *inputs: Any) -> Any:
        arrays = [np.asarray(leaf) for leaf in leaf_values(inputs)]
        return nest(self.output_type, iter(self.run(arrays)))

    def text(self) -> str:
        if self._watch:
            return self._conventional.text()
        return calls.ask("print", handle=self._current().handle)

    def callee(self, source: Source) -> str:
        """What the optimised program's first opaque statement calls. That has this `source`."""
        for statement in statements_in(self._program):
            is_there = statement.source == source and statement.op in HOST_PRIMITIVES
            if is_there and isinstance(callee := statement.param("callee"), HostFunction):
                return callee.name
        return re.findall(r"= opaque\((?:[^#\n]*, )?(.*?)\)(?:  #.*)?$", self.text(), re.M)[0]

    def optimised(self) -> IR:
        """The program as Julia runs it: gradients expanded, simplified, without dead code."""
        if self._watch:
            return self._conventional.optimised()
        return decode(calls.ask("fetch", handle=self._current().handle))

    def standalone(self) -> IR:
        """`optimised`, for another executor. A guard stops it at a tie that must be resolved."""
        return (self._tolerant if self._watch else self).optimised()

    def statistics(self) -> dict[str, int]:
        """Counts of the steps, loops and memory in the plan of the latest run."""
        return calls.ask("statistics", handle=self._current().handle)


def is_final() -> bool:
    """Whether a result goes to the user now. Inside a transform, a NaN may yet be discarded."""
    return CURRENT.tape is None or not (CURRENT.tape.regions or CURRENT.tape.replayed)


@functools.lru_cache(maxsize=128)
def load(program: IR, differentiated: int | None = None, eager: bool = False) -> Executable:
    """`program`; or its pullback for that many of its inputs, which takes a cotangent first."""
    if differentiated is None:
        return Executable(program, eager)
    types = [s.type for s in program.statements if s.op == "input"]
    result, params = TupleType(tuple(types[:differentiated])), (program, differentiated)
    pullback = one_statement("pullback", [program.output_type, *types], result, params)
    return Executable(pullback, eager=True)


def _load_part(eager: bool, program: IR) -> Executable:
    return load(program, None, eager)


def load_statement(
    op: str, values: Sequence[Any], result: Type, params: tuple[Any, ...]
) -> Executable:
    eager = CURRENT.tape is None or not CURRENT.tape.replayed
    return load(one_statement(op, list(map(type_of, values)), result, params), None, eager)


def _evaluate(statement: Statement, operands: list[Any]) -> Any:
    """In NumPy, unless it calls the user's Julia function."""
    if statement.op != "opaque":
        return evaluate_primitive(statement, operands)
    with debug_nans(False):
        return load_statement(statement.op, operands, statement.type, statement.params)(*operands)
