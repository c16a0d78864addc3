"""Putting a step on the tape, as a `host` statement that calls its function again.

Julia refuses a gradient that reaches one of its floats, with the message that is made here.
"""

import contextlib
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed, name_of
from pyjdiff._base.source import Source, describe, user_source
from pyjdiff._base.trees import flatten
from pyjdiff._ir.host import HostFunction
from pyjdiff._ir.program import IR, ZERO, type_of
from pyjdiff._numpy.host_calls import may_be_saved
from pyjdiff._numpy.ruleless import probes
from pyjdiff._numpy.ruleless.calls import Arguments, Attribute, Call, Made, Outcome, library_of
from pyjdiff._numpy.ruleless.forms import Fixed, Held, Returned, Unfit, filled, is_same
from pyjdiff._trace.devices import may_be_on_device
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.refusals import refusal, refuse
from pyjdiff._trace.session import is_float, is_numeric
from pyjdiff._trace.tape import Node, Tape, Value, bind, bind_known, guard, specialise, value_of
from pyjdiff._trace.tracer import Tracer, wrap

_WAY_OUT = (
    "Write this step with NumPy functions that pyjdiff supports or, if no gradient should "
    "flow through it, pass its arguments through pjd.stop_gradient."
)

#: A test that is this close to changing so many times in a row is narrowing a bracket.
_MIN_ROUNDS = 6

#: For each trace and line, how often in a row a test was close to changing.
_narrow: weakref.WeakKeyDictionary[Tape, Counter[Source]] = weakref.WeakKeyDictionary()
#: For each trace, the libraries that may have kept differentiated values, and by which function.
_entrusted: weakref.WeakKeyDictionary[Tape, dict[str, str]] = weakref.WeakKeyDictionary()


def missing_rule(name: str, reason: str | None = None) -> tuple[str, str]:
    """The cause and the way out."""
    return f"{name} has no differentiation rule{f', and it {reason}' if reason else ''}.", _WAY_OUT


def check_library_state(tape: Tape, f: Any, result: Any) -> Any:
    """`result`, which compiled code has given for plain values. It may have kept traced ones."""
    if _entrusted and (earlier := _entrusted.get(tape, {}).get(library_of(f))) is not None:
        for leaf in flatten(result)[0]:
            is_discrete = isinstance(leaf, str) or (is_numeric(leaf) and not is_float(leaf))
            if not (is_discrete or type(leaf) is Tracer):
                refuse(*missing_rule(earlier, f"may have kept values that {name_of(f)} reads"))
    return result


class _Step(HostFunction):
    """Its last result is always true. A guard of that keeps a check whose results nothing reads.

    With a `test` it stops at a tie of that, which the program has no way to look beside.
    """

    def __init__(self, call: Call, outcome: Outcome, test: probes.Test | None = None) -> None:
        self.refusal = str(refusal(*missing_rule(call.name)))
        self._call, self._form, self._test = call, outcome.form, test
        self._source, self._errors = user_source(), np.geterr()
        #: The latest operands and their results.
        self.latest: tuple[list[Any], list[Any]] | None = None
        key = call.key, self._form, self.refusal, test is None, *self._errors.values()
        super().__init__(call.name, key)

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        if (latest := self.latest) is None or not all(map(is_same, latest[0], operands)):
            self.latest = latest = operands, self._compute(operands)
        return [*latest[1], np.array(True)]

    def _compute(self, operands: list[Any]) -> list[Any]:
        cause = "returned other sizes, lists or sets than when it was traced"
        with contextlib.suppress(Unfit), np.errstate(**self._errors):
            if (outcome := self._call.run(operands)).form == self._form:
                if self._test is None or not self._test.is_tied(operands, outcome):
                    return outcome.arrays
                cause = "has no rule, and its answer holds only at this very point"
        raise GuardFailed(f"{self.name} {cause}\n{describe(self._source)}")


def _checksum(outcome: Outcome) -> Any:
    return np.array(float(zlib.crc32(b"".join(x.tobytes() for x in outcome.discrete))))


class _Answer(HostFunction):
    """One float for all the integers and booleans of a step."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.name, call.key)
        self._call = call

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                return [_checksum(self._call.run(operands))]
        except Exception:
            return [np.array(-1.0)]


def _host(function: HostFunction, operands: Sequence[Value], results: Sequence[Any]) -> list[Value]:
    values = tuple(results)
    packed = bind_known("host", operands, values, function, IR((), ZERO, type_of(values)), 0, False)
    return [bind("getindex", (packed,), i) for i in range(len(values))]


def _is_traced_float(node: Value) -> bool:
    return type(node) is Node and node.dtype.kind in "fc"


class Recording:
    """Raises `Unfit`, having changed nothing unless an operand is differentiated."""

    def __init__(self, tape: Tape, arguments: Arguments) -> None:
        self._tape, self._call, self._sources = tape, arguments.call, arguments.sources
        self._operands = operands = arguments.operands
        # Copies, since they are kept, and an input may be a view of the caller's own array.
        self._arrays = [np.array(value_of(x)) for x in operands]
        self._nodes = [x for x in operands if type(x) is Node]
        self._is_mapped = any(node.is_mapped for node in self._nodes)
        self._is_differentiated = any(node.is_differentiated for node in self._nodes)
        # A carry of a loop may come to have a gradient in a later step.
        self._moving = [
            i
            for i, x in enumerate(operands)
            if _is_traced_float(x) and (x.is_differentiated or x.is_mapped)
        ]
        self._is_replayed = tape.replayed and (self._is_mapped or not may_be_on_device())

    def is_wanted(self) -> bool:
        """If not, guards hold the operands as they are, and the program needs no Python."""
        tape, nodes = self._tape, self._nodes
        if tape.mode.shapes_only or self._is_differentiated:
            return not tape.mode.shapes_only
        # Single integers are sizes and options, of which there are few.
        if tape.mode.trial or not any(node.ndim or _is_traced_float(node) for node in nodes):
            return False
        if self._is_mapped or not self._is_replayed or may_be_saved(tape):
            return self._is_mapped
        return not all(tape.journal.scopes[-1].is_steady(node.id) for node in nodes)

    def run(self, run_noting_errors: Callable[..., Any], may_make_objects: bool) -> Outcome:
        call = self._call
        if not self._is_differentiated and type(call.f) is not Attribute:  # it may yet run as it is
            call = call.detached(shares=False)
        with probes.without_draws():
            outcome: Outcome = run_noting_errors(call.run, (self._arrays,), {})
            self._call.needs_writeable = call.needs_writeable
            if outcome.objects and not (may_make_objects or self._moving):
                raise Unfit
            if call is not self._call and call.has_changed_objects():
                raise Unfit
            self._check_effects(outcome)
            probes.check_step(self._call, self._arrays, self._moving, outcome)
        return outcome

    def _check_effects(self, outcome: Outcome) -> None:
        call = self._call
        if outcome.form == (Fixed((type(None), None), None), ()) and type(call.f) is not Attribute:
            # Only a check of bare numbers has no other purpose. Text may be the name of a file.
            has_text = any(isinstance(option, str) for option in call.options)
            if has_text or call.objects or call.inner or not call.is_known_pure:
                raise Unfit("may keep what it is given")
        if outcome.kept and not outcome.objects and not call.is_known_pure:
            raise Unfit("keeps what it is given")
        if outcome.written and (outcome.objects or self._overlap(outcome.written)):
            raise Unfit("writes into an array that it is given")
        if self._moving and not call.is_known_pure:
            _entrusted.setdefault(self._tape, {})[library_of(call.f)] = call.name

    def _overlap(self, written: list[int]) -> bool:
        """Whether the memory of a written operand may be that of another."""

        def overlap(a: Any, b: Any) -> bool:
            if type(a) is Tracer and type(b) is Tracer:
                return (a if a._base is None else a._base) is (b if b._base is None else b._base)
            return type(a) is type(b) and np.may_share_memory(a, b)

        others = list(enumerate(self._sources))
        return any(overlap(self._sources[i], x) for i in written for j, x in others if j != i)

    def _values(self, outcome: Outcome) -> list[Value]:
        """The arrays of `outcome` as values of the IR."""
        call = self._call.detached(shares=True) if self._is_replayed else self._call
        test, results = self._watched(call, outcome), [*outcome.arrays, np.array(True)]
        if not self._is_replayed:
            for node in self._nodes if self._tape.replayed else ():
                specialise(bind("stop_gradient", (node,)) if _is_traced_float(node) else node)
            if len(outcome.discrete) == len(outcome.arrays):
                return outcome.arrays
        step = _Step(call, outcome, test if self._is_replayed else None)
        step.latest = None if self._is_mapped else (self._arrays, outcome.arrays)
        *values, has_run = _host(step, self._operands, results)
        if self._is_replayed:
            guard(has_run)
            return values
        # Only a look beside a tie makes the call again.
        return [
            bind_known("known", (x, known), known) if _is_traced_float(x) else known
            for x, known in zip(values, outcome.arrays)
        ]

    def _watched(self, call: Call, outcome: Outcome) -> probes.Test | None:
        """A test is a comparison, so it may be at a tie or part of a search.

        Gives the test, if a tie at other values would go unnoticed.
        """
        answers = outcome.discrete
        is_test = answers and all(not x.ndim or x.dtype == bool for x in answers)
        if not (is_test and self._is_differentiated) or type(call.f) is Attribute:
            return None
        test, point = probes.Test(call, self._moving), (self._arrays, outcome)
        if self._is_mapped:
            return test
        if test.is_tied(*point):
            (answer,) = _host(_Answer(call), self._operands, [expected := _checksum(outcome)])
            guard(bind("equal", (answer, expected)))
            return None
        rounds, line = _narrow.setdefault(self._tape, Counter()), user_source()
        rounds[line] = test.is_near_edge(*point) and rounds[line] + (not test.is_on_edge(*point))
        if rounds[line] >= _MIN_ROUNDS:
            raise Unfit("decides a search, whose result would have no gradient")
        return test

    def result(self, outcome: Outcome, stand_in: Callable[[Made], Any]) -> Any:
        values, (form, written) = self._values(outcome), outcome.form
        for position, value in zip(written, values[len(values) - len(written) :]):
            before_write(self._tape, target := self._sources[position])
            np.copyto(target, wrap(value))
        if outcome.objects:
            self._call.latest = self._arrays, outcome.objects
        shared = [(self._sources[i], self._operands[i]) for i in outcome.kept]

        def leaf(place: Any) -> Any:
            position = place.position
            if type(place) is Returned:
                return self._sources[position]
            if type(place) is Held:
                value = outcome.objects[position]
                return stand_in(Made(self._call, position, self._operands, value, shared))
            result = wrap(values[position], place.kind)
            if type(self._call.f) is Attribute and isinstance(result, np.ndarray):
                result.flags.writeable = False  # the object would not see the write
            return result

        return filled(form, leaf)
