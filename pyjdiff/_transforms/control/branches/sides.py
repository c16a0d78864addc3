"""One side of a branch: traced, taken back, and then made a program."""

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.source import Source, is_library_file, user_source
from pyjdiff._capture.functions import has_hooks
from pyjdiff._capture.state.sides import SideScope, outlasts
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import IR, NOTHING, Statement
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.tape import Node, Tape, Value, bind
from pyjdiff._trace.tracer import Tracer, steps_of
from pyjdiff._trace.views import Gather, read_through
from pyjdiff._transforms.running.binding import involves

#: By each block that a side may have stopped at, its values there. None stands for the return.
Outcomes = dict[Any, dict[str, Any]]

_LOOPS = having("loops", calls="python")


class Side:
    """`run()`, which reaches older objects from the `roots`. If it raises, it has no outcomes."""

    def __init__(
        self,
        tape: Tape,
        run: Callable[[SideScope], Outcomes],
        roots: Any,
        is_taken: bool,
        cannot_follow: Callable[[str], Any],
    ) -> None:
        self.tape, self.start, refusal = tape, len(tape.statements), tape.refusal
        self.outcomes: Outcomes = {}
        self.error: Exception | None = None
        self._captures: dict[int, Node] = {}
        #: By their ids on the tape, its statements, and those of them that nothing else may read.
        self._statements: dict[int, Statement] = {}
        self._private: set[int] = set()
        unrepeatable = tape.unrepeatable
        quiet: Any = {kind: "ignore" for kind, action in np.geterr().items() if action == "warn"}
        mode = {"speculative": tape.mode.speculative or not is_taken}
        with (
            self._recording(),
            np.errstate(**quiet),
            SideScope(tape, roots, cannot_follow, **mode) as self.scope,
        ):
            try:
                try:
                    self.outcomes = run(self.scope)
                except Exception as error:
                    is_ours = isinstance(error, (DifferentiationError, RecursionError))
                    if is_ours or tape.refusal is not refusal:
                        raise
                    self.error, tape.unrepeatable = error, unrepeatable
                if not self.scope.is_unchanged():
                    cannot_follow("a side changes an object by code that runs unseen")
            finally:
                self.scope.take_back()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """What is recorded in here belongs to the side, and is withdrawn from the tape."""
        tape = self.tape
        for id_ in self._private:
            tape.statements[id_] = self._statements[id_]
        tape.expired -= self._private
        region = Region(tape, differentiated=False)
        try:
            with region:
                yield
        finally:
            self._captures |= {k: x for k, x in region.captures.items() if k not in self._private}
            self._withdraw(region.start)

    def _withdraw(self, start: int) -> None:
        """Guards of values that are not mapped stay, as in any body, and are checked once."""
        tape = self.tape
        varying = {id_ for id_, node in self._captures.items() if node.is_mapped}
        for id_ in (*sorted(self._private), *range(start, len(tape.statements))):
            op, args, params, _, _ = statement = tape.statements[id_]
            if op == "input":
                self._captures[id_] = tape.inputs[id_]
            elif not varying.isdisjoint(args) or involves(_LOOPS, op, params):
                varying.add(id_)
                self._statements[id_], tape.statements[id_] = statement, NOTHING
            elif op != "guard":
                self._statements[id_] = statement
            if op not in ("input", "literal", "guard") and id_ not in tape.expired:
                self._private.add(id_)
        tape.expired |= self._private

    def statement(self, id_: int) -> Statement:
        """One of its own, or of the tape."""
        return self._statements[id_] if id_ in self._statements else self.tape.statements[id_]

    def has_made(self, tracer: Tracer) -> bool:
        """Whether `tracer` depends on statements of the side, apart from those of its writes."""
        indices = (x for step in tracer._steps if isinstance(step, Gather) for x in step.indices)
        nodes = [(tracer if tracer._base is None else tracer._base)._node, *indices]
        return not all(outlasts(self.tape, x, self.start) for x in nodes if type(x) is Node)

    def contents_of(self, tracer: Tracer) -> Value:
        """What `tracer` held at the side's end."""
        base = tracer if tracer._base is None else tracer._base
        node = self.scope.tracers.get(id(base), (base, base._node))[1]
        return node if tracer is base else read_through(node, steps_of(tracer))

    def program(self, outputs: Callable[[], Sequence[Value]]) -> tuple[IR, list[Node], list[Node]]:
        """The side with those `outputs`, the nodes that it takes, and the nodes of the outputs."""
        tape = self.tape
        if self.error is not None:  # a guard sees to it that it never runs
            self._statements = {k: x for k, x in self._statements.items() if x.op == "literal"}
            self._private = set()
        with self._recording():
            nodes = [tape.detached(tape.read(x)) for x in outputs()]
            output = tape.read(bind("tuple", nodes))
        own = {k: x for k, x in sorted(self._statements.items()) if x is not NOTHING}
        read = {arg for statement in own.values() for arg in statement.args}
        captures = [x for id_, x in self._captures.items() if id_ in read and id_ not in own]
        place = {id_: i for i, id_ in enumerate((*(x.id for x in captures), *own))}
        statements = [
            *(tape.statements[x.id]._replace(op="input", args=(), params=()) for x in captures),
            *(x._replace(args=tuple(place[arg] for arg in x.args)) for x in own.values()),
        ]
        return IR(tuple(statements), place[output.id], own[output.id].type), captures, nodes

    def close(self) -> None:
        """Let go of the function's objects at once: arrays that are alive may be aliases."""
        vars(self.scope).clear()
        vars(self).clear()


def source_of(error: BaseException) -> Source:
    """The innermost line of the user's that `error` has passed."""
    source, traceback = user_source(), error.__traceback__
    while traceback is not None:
        if not is_library_file(filename := traceback.tb_frame.f_code.co_filename):
            source = filename, traceback.tb_lineno or 0
        traceback = traceback.tb_next
    return source


def may_be_caught(outermost: FrameType) -> bool:
    """Whether code of the user's or with hooks, called from that frame, is now in a `try`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code, offset = frame.f_code, frame.f_lasti
        if code.co_exceptiontable and (has_hooks(code) or not is_library_file(code.co_filename)):
            entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
            # The handlers of comprehensions and generators only pass the error on.
            while targets := [x.target for x in entries if x.start <= offset < x.end]:
                if dis.opname[code.co_code[offset := targets[0]]] == "PUSH_EXC_INFO":
                    return True
        frame = frame.f_back
    return False
