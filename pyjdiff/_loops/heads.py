"""When a loop is captured, and what happens if it cannot be, or if its compiled code stops.

A loop may be captured at any step. So one whose first steps are special, or that proves long,
is captured from there on; and Python can take a step that the compiled code cannot.
"""

import math
import os
import sys
from types import CodeType
from typing import Any

from pyjdiff._base import limits
from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.source import NOWHERE, Source
from pyjdiff._capture.flow import Loop
from pyjdiff._capture.loop_heads import HEAD, Head
from pyjdiff._ir.nans import DEBUGGING
from pyjdiff._ir.nests.code import FULL, flattened
from pyjdiff._loops.capture import Capture, Failure, Hopeless, Start
from pyjdiff._loops.costs import costs_of
from pyjdiff._loops.iterators import length_of
from pyjdiff._loops.running import Stopped
from pyjdiff._loops.world import Habits, Knowledge
from pyjdiff._numpy.errstate import raised_errors
from pyjdiff._numpy.solver_numbers import is_in_solver
from pyjdiff._trace.capturing import CAPTURING, Contents, Loops, Note, Outcome, meet_loop, tell
from pyjdiff._trace.devices import PLACEMENT
from pyjdiff._trace.refusals import refuse_length
from pyjdiff._trace.tape import CURRENT, Node, Tape

#: A loop is long if its remaining steps would record this many statements, and are not too few.
LONG, FEWEST_STEPS = 1000, 8
#: A loop of unknown length is taken to be long after this many steps.
MANY_STEPS = 64
#: A loop in which nothing is traced only runs slowly, and must be this much longer.
_UNTRACED = 30
#: On large arrays the executor's threads or a GPU beat a compiled loop, if the trace stays short.
_MANY_HANDED_OVER, _MANY_ELEMENTS, _LONG_TRACE = 1 << 14, 1 << 17, 30_000
#: So do fused statements on this many elements each, for a trace that is shorter still.
_WIDE, _SHORT_TRACE = 4096, 4000
#: After so many failures in a row a loop is left alone when the trace next comes to it.
_MOST_FAILURES = 10
#: After so many, each object of a list gets code of its own, which can do more.
_TRIES_TOGETHER = 3
#: For what has no known size: its first number of rows, what that grows by, and its limit.
_FIRST_GUESS, _GROWTH, _LAST_GUESS = 1 << 12, 16, 1 << 28
#: The statements that captured loops have stood for, so that a loop around them counts as long.
_saved = [0.0]


def _obstacle() -> str | None:
    if is_in_solver():
        return "is in the function of a solver"
    if DEBUGGING.get():
        return "runs under debug_nans"
    if raised_errors():
        return "runs where NumPy is to raise for a floating-point error"
    return None


def lines_of(loop: Loop) -> list[int]:
    """In order. The header of a `while` may be on the line after its first."""
    return sorted({x.lineno for x in loop.instructions if x.lineno}) or [0]


class CapturingHead(Head):
    """Threads may share one. What it counts decides when to try and when to refuse, no result."""

    def __init__(self, code: CodeType, number: int, loop: Loop) -> None:
        super().__init__(code, number, loop)
        lines = lines_of(loop)
        self._source: Source = code.co_filename, lines[0]
        self._last_line = lines[-1]
        self._is_for = loop.is_for
        #: The statements of one step: a guess, until it has been traced or compiled.
        self._rate = (
            len(loop.instructions)
            / 5
            * (16 if any(block.loop is not loop for block in loop.blocks) else 1)
        )
        self._was_long, self._guess, self._floats = False, _FIRST_GUESS, Habits()
        #: Of the latest trace.
        self._tape: Tape | None = None
        self._failures, self._integers = 0, Habits()
        #: Of the latest time that the loop ran.
        self._length: int | None = None
        self._steps, self._next_try, self._first_statement = 0, math.inf, 0.0
        self._next_measure, self._recorded_before = math.inf, 0

    def _note(
        self, outcome: Outcome, reason: str = "", source: Source = NOWHERE, later: int = 0
    ) -> None:
        if reason or CAPTURING.notes is not None:
            step = self._steps - 1 + later
            tell(Note(self._source, outcome, step, reason, source, self._last_line))

    def _note_compiled(self, capture: Capture) -> None:
        if CAPTURING.notes is not None:
            lines = frozenset(x.source for x in flattened(capture.code.body))
            called = (f.code for f in capture.c.world.functions.values())
            note = Note(self._source, Outcome.COMPILED, self._steps - 1, last_line=self._last_line)
            tell(note._replace(contents=Contents(lines, (self.code, *called))))

    def _begin(self, tape: Tape | None, iterator: Any) -> None:
        if tape is not self._tape:
            self._tape, self._failures, self._integers = tape, 0, Habits()
        self._next_try = self._next_measure = math.inf
        if tape is None:
            return
        self._steps, self._next_measure, self._recorded_before = 0, 2, len(tape.statements)
        self._length = length_of(iterator) if self._is_for else None
        if self._failures < _MOST_FAILURES and CAPTURING.loops is not Loops.NONE:
            self._next_try, self._first_statement = 0, len(tape.statements) + _saved[0]
            self._note(Outcome.ENTERED, later=1)

    def _measure(self) -> None:
        """Refuse a trace that would pass its limit, long before it does."""
        tape, steps = CURRENT.tape, self._steps - 1
        self._next_measure = self._steps + 1 + steps // 16
        if tape is None or tape is not self._tape:
            return
        recorded = len(tape.statements) - self._recorded_before
        if recorded < limits.MAX_OPEN_OPERATIONS and min(steps, recorded) < limits.MAX_OPEN_STEPS:
            return
        if self._length is None:
            refuse_length(
                f"A loop of unknown length has recorded {recorded:,} operations in {steps:,} steps."
            )
        if len(tape.statements) + self._remaining() * recorded / steps > limits.MAX_TRACE_LENGTH:
            refuse_length(
                f"The trace would pass its limit of {limits.MAX_TRACE_LENGTH:,} operations."
            )

    def __bool__(self) -> bool:
        self._steps = steps = self._steps + 1
        if steps >= self._next_measure:
            self._measure()
        if steps <= self._next_try or (tape := CURRENT.tape) is None:
            return False
        self._next_try = 2 * steps - 1 if self._length is not None else steps + min(steps, 16) - 1
        if steps > 1:
            recorded = len(tape.statements) + _saved[0] - self._first_statement
            self._rate = recorded / (steps - 1) if recorded else self._rate
        return self._is_long() or (self._remaining() > 0 and self._may_decide(tape))

    def _remaining(self) -> float:
        return math.inf if self._length is None else self._length - self._steps + 1

    def _is_long(self, factor: int = 1) -> bool:
        if self._length is not None:
            return (
                self._remaining() >= FEWEST_STEPS
                and self._remaining() * self._rate >= LONG * factor
            )
        is_long = self._steps > MANY_STEPS * factor or (
            self._steps > FEWEST_STEPS and self._steps * self._rate >= LONG * factor
        )
        return is_long or (self._was_long and factor == 1)

    def _may_decide(self, tape: Tape) -> bool:
        """Whether to look at a short loop too."""
        return CAPTURING.loops > Loops.LONG or self._is_mapped_while(tape)

    def _is_mapped_while(self, tape: Tape) -> bool:
        """Python cannot end a loop on a mapped value."""
        return not self._is_for and bool(tape.open_regions & tape.mapped_regions)

    def _objection(self, tape: Tape, capture: Capture) -> str | None:
        """Why Python had better take the steps all the same."""
        costs, operands = costs_of(capture.code), capture.e.operands
        deciding = [
            x for i, x in enumerate(operands) if type(x) is Node and costs.decides_from >> i & 1
        ]
        self._rate = max(costs.statements, 1) + capture.c.call_cost
        if CAPTURING.loops is Loops.ALL or any(x.is_mapped and not self._is_for for x in deciding):
            return None
        if deciding and CAPTURING.loops is Loops.DECIDING:
            return None
        if not self._is_long(1 if Node in map(type, operands) or capture.c.pools else _UNTRACED):
            return "is short"
        is_large = costs.handed_over >= _MANY_HANDED_OVER or (
            PLACEMENT.device is not None and costs.elements >= _MANY_ELEMENTS
        )
        length = self._remaining() * self._rate
        is_wide = costs.has_fixed_sizes and costs.elements >= _WIDE * self._rate
        is_faster = (is_large and length < _LONG_TRACE) or (is_wide and length < _SHORT_TRACE)
        return (
            "works on large arrays, for which single statements are faster"
            if is_faster and not deciding
            else None
        )

    def _knowledge(self, integers: Habits | None) -> Knowledge:
        return Knowledge(self._floats, integers, has_populations=self._failures < _TRIES_TOGETHER)

    def _compiled(self, tape: Tape, start: Start, limit: int | None) -> Capture:
        refusal = tape.refusal
        try:
            try:
                return Capture(tape, start, self._knowledge(self._integers), limit, self._guess)
            except Failure as failure:
                if not self._integers.varying or type(failure) is Hopeless:
                    raise
                return Capture(tape, start, self._knowledge(None), limit, self._guess)
        except DifferentiationError:  # the steps themselves may never read that
            tape.refusal = refusal
            raise Failure("may read something that is refused", self._source) from None
        except Failure:
            raise
        except Exception as error:
            if os.environ.get("PYJDIFF_VERIFY") == "1":
                raise
            raise Failure(
                f"is more than the compiler can follow ({error!r})", self._source
            ) from None

    def _attempt(
        self, tape: Tape, start: Start, limit: int | None = None
    ) -> tuple[Any, ...] | None:
        with self._compiled(tape, start, limit) as capture:
            if limit is None and (objection := self._objection(tape, capture)) is not None:
                if objection == "is short":
                    self._next_try = max(self._next_try, 4 * self._steps)
                    return None
                raise Failure(objection, self._source)
            if self._steps == 1 and capture.lists_older_array and not self._is_mapped_while(tape):
                self._next_try = 1
                return None
            try:
                outcome = capture.run()
            except Stopped as stop:
                step, check, source = stop.step, stop.check, stop.source
                reason = (
                    "raises an error"
                    if check < FULL
                    else "needs too much memory"
                    if check == FULL
                    else capture.e.gaps[check - FULL - 1][0]
                )
            else:
                self._note_compiled(capture)
                _saved[0] += self._rate * (limit or min(self._remaining(), LONG))
                return outcome
        if check == FULL and self._guess < _LAST_GUESS:
            self._guess *= _GROWTH
            return self._attempt(tape, start, limit)
        if limit is not None or step < FEWEST_STEPS:
            raise Failure(reason, source)
        outcome = self._attempt(tape, start, step)
        self._note(Outcome.STOPPED, reason, source, step)
        self._steps += step
        self._next_try, self._failures = self._steps, self._failures + 1 if step < MANY_STEPS else 0
        return outcome

    def __getitem__(self, given: Any) -> Any:
        tape = CURRENT.tape
        if len(given) == 1:
            return self._begin(tape, given[0])
        assert tape is not None
        meet_loop(tape)
        start, outcome = Start(self, sys._getframe(1), *given), None
        try:
            if (obstacle := _obstacle()) is not None:
                self._failures = max(self._failures, _MOST_FAILURES)
                raise Failure(obstacle, self._source)
            outcome = self._attempt(tape, start)
        except Failure as failure:
            self._note(Outcome.DECLINED, failure.reason, failure.source)
            self._next_try, self._failures = (
                self._steps + 2 ** max(self._failures - 1, 0) - 1,
                self._failures + 1,
            )
            if type(failure) is Hopeless:
                self._next_try, self._failures = math.inf, _MOST_FAILURES
        if outcome is not None and outcome[-1] is not None:
            self._was_long, self._failures = self._was_long or self._is_long(), 0
        result = outcome, *reversed(start.entries)
        # The compiler's garbage may outlive this call, and the next counts who holds what.
        start.entries.clear()
        start.variables.clear()
        return result


HEAD.append(CapturingHead)
