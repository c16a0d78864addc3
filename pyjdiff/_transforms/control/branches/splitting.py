"""The branches on mapped values in one call of a body, and where each is joined.

A branch is joined in its own frame if it can be. If not, or if Python asks for a truth where there
is no frame to resume, its join moves to the body's return: each side is a new call of the body, in
which that branch is decided. The other branches of such a call are joined as before.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._base.memory import owner_of
from pyjdiff._base.source import Source, user_source
from pyjdiff._base.trees import flatten, matches, sketch, unflatten
from pyjdiff._capture.branch_sites import Departure
from pyjdiff._capture.places import WHOLE
from pyjdiff._capture.state.journal import NO_STATE, refuse_state
from pyjdiff._capture.state.sides import Rewinding
from pyjdiff._ir.program import NOTHING
from pyjdiff._numpy.python_numbers import as_python_number
from pyjdiff._trace.labels import has_labels
from pyjdiff._trace.subclasses import is_instance
from pyjdiff._trace.tape import Node, Tape, bind_known, cast, refuse, reshape
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, PYTHON_NUMBER, Tracer, is_live, node_of
from pyjdiff._transforms.control.branches.aliases import Aliases
from pyjdiff._transforms.control.branches.facts import Facts
from pyjdiff._transforms.control.branches.frames import Frame
from pyjdiff._transforms.control.branches.joining import Join, Mismatch
from pyjdiff._transforms.control.branches.sides import Outcomes, Side, may_be_caught, source_of
from pyjdiff._transforms.control.branches.widening import BY_LOOP, Widened

_MOST_PATHS = 64
_DEEPEST = 70
_WAY_OUT = (
    "Have both sides leave arrays or numbers of one shape and dtype, or choose with np.where or "
    "pjd.cond."
)


_WRITES_OUTSIDE = "The function writes into an outside array, so it cannot be called again."


class _Late(BaseException):
    """Ends a call of the body, since its branch of that `number` is to be joined at the return."""

    def __init__(self, body: _Body, number: int, cause: str, source: Source) -> None:
        self.body, self.number, self.cause, self.source = body, number, cause, source

    def refuse(self, trouble: str) -> NoReturn:
        cause = f"A branch on a mapped value cannot be joined: {self.cause}. {trouble}"
        _refuse_at(self.source, cause, _WAY_OUT)


def _refuse_at(source: Source, cause: str, way_out: str) -> NoReturn:
    """`refuse`, from a frame that seems to be at that line. The function has left its own."""
    code = (lambda f: f()).__code__.replace(co_filename=source[0], co_firstlineno=source[1])
    FunctionType(code, {})(functools.partial(refuse, cause, way_out))
    raise AssertionError


class _Event(NamedTuple):
    """A branch that is inside no other."""

    condition: Node
    source: Source
    #: The length of the tape.
    position: int


class Branches(Rewinding):
    """The scope of one call of a body. `decisions` has the outcomes of some of its events."""

    def __init__(self, body: _Body, decisions: dict[int, tuple[bool, Source]]) -> None:
        tape = body.tape
        self._body, self._decisions, self._enclosing = body, decisions, tape.mode.branches
        self._seal, self._facts, self._aliases = tape.mode.body, Facts(tape), Aliases()
        self.events: list[_Event] = []
        self._widened = Widened()
        self.overwritten = {}
        #: How many sides are open, and the site that was last asked.
        self._depth, self.site = 0, None
        #: With the number of its event: by id, each node that is mapped only by a join, and each
        #: entry of `journal.stale`; and the ranges of the tape that sides have recorded.
        self._joined: dict[int, int] = {}
        self._stale: dict[int, tuple[Any, int]] = {}
        self._ranges: list[tuple[range, int]] = []
        #: It is raised again, should the function catch it.
        self.late: _Late | None = None
        self.wrote_outside = False
        self.open(tape, branches=self)

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        if self._stale:  # the body's own scope goes on from here
            journal = self.tape.journal
            journal.stale = {k: x for k, x in journal.stale.items() if id(x) not in self._stale}

    # What the hooks and the tracers ask

    def _is_mapped(self, value: Any) -> bool:
        """A sealed scope inside the body, such as that of a custom rule, has its own way out."""
        if not is_live(value) or self.tape.mode.body is not self._seal or value.size != 1:
            return False
        return node_of(value).is_mapped and not has_labels(value)

    def truth(self, value: Any) -> Node:
        return cast(reshape(node_of(value), ()), np.dtype(bool))

    def _decision(self, value: Any, peeks: bool = False) -> bool | None:
        """The outcome of a branch, if this call has one. Unless it `peeks`, it is an event."""
        if (known := self._facts.implied(node := node_of(value))) is not None or self._depth:
            return known
        outcome, source = self._decisions.get(len(self.events), (None, None))
        if outcome is None or not peeks:
            self.events.append(_Event(self.truth(value), user_source(), len(self.tape.statements)))
        if outcome is not None and not peeks:
            if source != self.events[-1].source:
                refuse_state("vmap, a loop or a solver")
            self._facts.learn(node, outcome)
        return outcome

    def splits_at(self, site: Any, value: Tracer) -> bool:
        if not self._is_mapped(value):
            return False
        self.site = site
        return self._decision(value, peeks=True) is None

    def go_on(self, departure: Departure) -> Any:
        return Frame(departure).finish()

    def decide(self, value: Tracer) -> bool | None:
        """`bool(value)`, for code that cannot be resumed."""
        if not self._is_mapped(value):
            return None
        if (outcome := self._decision(value)) is None:
            self.give_up("it is taken by a library, a generator or Python itself")
        return outcome

    def boolean(self, value: Any, negated: bool = False) -> Any:
        """`bool(value)` or `not value`, which may stay traced. None if `value` is not mapped."""
        if not self._is_mapped(value):
            return None
        if (outcome := self._decision(value)) is not None:
            return outcome != negated
        truth: Any = Tracer(self.truth(value), NUMPY_SCALAR)
        result = as_python_number(np.logical_not(truth) if negated else truth | False)
        self._joined[result._node.id] = len(self.events) - 1
        return result

    def identified(self, a: Any, b: Any) -> tuple[Any, Any]:
        """The operands of `is`."""
        if (number := self._aliases.behind_identity(a, b)) is not None:
            self.give_up("`is` asks which object a side has chosen", number=number)
        if all(isinstance(x, (bool, np.bool_)) for x in (a, b)):
            for x in filter(is_live, (a, b)):
                if (number := self._joined.get(x._node.id)) is not None:
                    self.give_up("`is` asks which boolean a side has chosen", number=number)
            a, b = (bool(x) if is_live(x) and x._kind is PYTHON_NUMBER else x for x in (a, b))
        return self._enclosing.identified(a, b) if self._enclosing else (a, b)

    def check_unshared(self, target: Any) -> None:
        """Before a write, or `+=` on a number that one side may have left as an array."""
        if (number := self._aliases.behind_write(target)) is not None:
            self.give_up("a side chooses an array that is written into later", number=number)

    def before_write(self, target: Any) -> None:
        super().before_write(target)
        self.check_unshared(target)
        self._check_not_widened(target, "an array that is written into has its dtype from a side")
        if type(target) is not Tracer and not self.wrote_outside:
            self.wrote_outside = self._body.scope.holds(owner_of(target))

    def _check_not_widened(self, value: Any, cause: str) -> None:
        if is_live(value):
            number = self._widened.event_of(node_of(value).id, self.tape.statements.__getitem__)
            if number == BY_LOOP:
                refuse(
                    "A compiled loop has left a number that may be an int for some members or "
                    "steps and a float for others, and this code depends on which it is.",
                    "Write 0.0 for 0 in the loop, so that the number is always a float.",
                )
            if number is not None:
                self.give_up(cause, number=number)

    def note_widened(self, number: Tracer) -> None:
        """A compiled loop has left it, and its kind is mapped."""
        self._widened.note(node_of(number).id, BY_LOOP)

    def before_classing(self, value: Any) -> None:
        """Before `type` or `isinstance` tells an `int` from a `float`."""
        if type(value) is Tracer and value._kind is not ARRAY:
            self._check_not_widened(value, "Python asks for the class of what a side leaves")
        if self._enclosing:
            self._enclosing.before_classing(value)

    def before_refusing(self, node: Node) -> None:
        """The function is about to be refused a node, which a later join may leave plain."""
        for positions, number in self._ranges:
            if node.id in positions and node.id in self.tape.expired:
                self.give_up("an object holds a value of one side", number=number)
        tape, numbers, pending, seen = self.tape, [], [node.id], {node.id}
        mapped = {x.id for r in tape.regions if r.bit & tape.mapped_regions for x in r.inputs}
        while self._joined and pending and pending[-1] not in mapped:
            if (id_ := pending.pop()) in self._joined:
                numbers.append(self._joined[id_])
            else:
                pending += (new := set(tape.statements[id_].args) - seen)
                seen |= new
        if numbers and not pending:
            self.give_up("Python needs the very number that a side leaves", number=min(numbers))
        if self._enclosing:
            self._enclosing.before_refusing(node)

    def before_stale_read(self, entry: Any) -> None:
        if id(entry) in self._stale:
            self.give_up("what a side leaves is read later", number=self._stale[id(entry)][1])
        if self._enclosing:
            self._enclosing.before_stale_read(entry)

    # What frames ask

    def give_up(self, cause: str, source: Source | None = None, number: int = -1) -> NoReturn:
        """Join the event of that `number`, or else the latest, at the body's return."""
        source = source or (user_source() if number < 0 else self.events[number].source)
        self.late = self.late or _Late(self._body, number % len(self.events), cause, source)
        raise self.late

    def refuse_endless(self, source: Source) -> NoReturn:
        _refuse_at(
            source,
            "This loop or recursion goes on for as long as a mapped value says, so tracing it "
            "would never end.",
            "Loop with pjd.while_loop, or give the loop a fixed number of steps.",
        )

    def spoil(self, iterator: Any) -> None:
        entry = iterator, "A loop that some members leave early has taken from it.", NO_STATE
        self._note_stale(self.tape.journal.stale.setdefault((id(iterator), WHOLE), entry))

    def _note_stale(self, entry: Any) -> None:
        self._stale.setdefault(id(entry), (entry, len(self.events) - 1))

    def forbid(self, condition: Node, outcome: bool, source: Source) -> None:
        """The side for that `outcome` raises."""
        if may_be_caught(self._body.frame):
            self.give_up("a side raises an error that may be caught", source)
        _forbid(condition, outcome, source)

    def split(
        self,
        condition: Node,
        runs: Sequence[tuple[Any, Any]],
        source: Source,
        unused: Callable[[Outcomes], set[int]],
    ) -> Outcomes:
        """Trace and join two sides. Each of the `runs` is a function, and its roots."""
        tape, number, start = self.tape, len(self.events) - 1, len(self.tape.statements)
        if self._depth >= _DEEPEST:
            self.refuse_endless(source)
        sides: list[Side] = []
        self._depth += 1
        try:
            for outcome, (run, roots) in zip((True, False), runs):
                sides.append(Side(tape, run, roots, outcome == condition.value, self.give_up))
                if self.late is not None:
                    raise self.late
            _guard_against_errors(condition, sides, self.forbid)
            join = Join(condition, sides, False, [unused(side.outcomes) for side in sides])
            widened = join.widened(self._widened, number)
            fixed = join.record(source)
            for result, event in widened:
                self._widened.note(result._node.id, event)
            join.note_aliases(self._aliases, number)
        except Mismatch as mismatch:
            self.give_up(str(mismatch), source)
        except RecursionError:
            self.refuse_endless(source)
        finally:
            self._depth -= 1
            for side in sides:
                side.close()
        self._joined.update((node.id, number) for node in fixed)
        self._ranges += [(range(start, len(tape.statements)), number)] * (not self._depth)
        for entry in join.stale:
            self._note_stale(entry)
        return join.outcomes


def _forbid(condition: Node, outcome: bool, source: Source) -> None:
    tape = condition.tape
    guard = bind_known("guard", (condition, np.bool_(not outcome)), ())
    tape.statements[guard.id] = tape.statements[guard.id]._replace(source=source)
    if condition.value == outcome and not tape.mode.speculative:
        tape.made_up_regions |= condition.regions  # the values at hand go no further


def _guard_against_errors(condition: Node, sides: Sequence[Side], forbid: Any) -> None:
    if (error := sides[not condition.value].error) and all(side.error for side in sides):
        raise error
    for outcome, side in zip((True, False), sides):
        if side.error is not None:
            forbid(condition, outcome, source_of(side.error))


class _Body:
    """The calls of one body: one, unless a branch is joined at its return."""

    _latest: _Late

    def __init__(self, tape: Tape, f: Any, call: Callable[[], Any]) -> None:
        self.tape, self._f, self._call, self._paths = tape, f, call, 1
        self.scope, self.frame = tape.journal.scopes[0], sys._getframe(1)

    def run(self, decisions: dict[int, tuple[bool, Source]]) -> Any:
        tape, stale = self.tape, dict(self.tape.journal.stale)
        with Branches(self, decisions) as branches:
            try:
                result = self._call()
                if branches.late is None:
                    if decisions and branches.wrote_outside:
                        self._latest.refuse(_WRITES_OUTSIDE)
                    return result
            except (Exception, _Late):
                if branches.late is None:
                    raise
        late, tape.journal.stale = branches.late.with_traceback(None), stale
        branches.rewind()
        self.scope.undo()
        while late.number > max(decisions, default=-1):
            condition, source, position = branches.events[late.number]
            self._paths += 1
            if self._paths > _MOST_PATHS:
                late.refuse(f"Tracing on to the return takes more than {_MOST_PATHS} paths.")
            if branches.wrote_outside:
                late.refuse(_WRITES_OUTSIDE)
            if condition.id in tape.expired or tape.statements[condition.id] is NOTHING:
                late.refuse("It is inside another transform, so it cannot be joined later.")
            for id_ in range(position, len(tape.statements)):
                if tape.statements[id_].op not in ("input", "literal"):
                    tape.statements[id_] = NOTHING
                    tape.expired.add(id_)
            try:
                return self._join_at_return(late, condition, source, decisions)
            except _Late as earlier:
                if earlier.body is not self:
                    raise
                late = earlier
        raise late

    def _join_at_return(self, late: _Late, condition: Node, source: Source, decisions: Any) -> Any:
        structures, sides, self._latest = [], [], late

        def run(outcome: bool, _: Any) -> Outcomes:
            leaves, structure = flatten(self.run(decisions | {late.number: (outcome, source)}))
            if any(is_instance(leaf) and leaf is np.ma.masked for leaf in leaves):
                raise ValueError("the result is np.ma.masked, which is no number")  # so a guard
            structures.append(structure)
            return {None: {"": tuple(leaves)}}

        for outcome in (True, False):
            is_taken = outcome == condition.value
            sides.append(Side(self.tape, functools.partial(run, outcome), self._f, is_taken, str))
        _guard_against_errors(condition, sides, _forbid)
        if not matches(structures[0], structures[-1]):
            late.refuse("The function then returns {} or {}.".format(*map(sketch, structures)))
        try:
            join = Join(condition, sides, True, [set(), set()])
        except Mismatch as mismatch:
            late.refuse(f"In what the function returns, {mismatch}.")
        join.record(source)
        for side in sides:
            side.close()
        journal, own = self.tape.journal, set(map(id, join.stale))
        journal.stale = {k: x for k, x in journal.stale.items() if id(x) not in own}
        return unflatten(structures[0], iter(join.outcomes[None][""]))


def with_branches(tape: Tape, f: Any, call: Callable[[], Any]) -> Any:
    """`call()`, which runs the body `f` on new tracers. The scope of that body must be open."""
    return _Body(tape, f, call).run({})
