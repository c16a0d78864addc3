"""`explain`: what becomes of a function's loops, and why `jit` traced it again."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

from pyjdiff import _transforms
from pyjdiff._base.errors import DifferentiationError, check_callable, name_of
from pyjdiff._base.source import NOWHERE, Source, describe, is_library_file
from pyjdiff._capture.state.exposure import ITERATES
from pyjdiff._capture.state.undoing import leaving_state_alone
from pyjdiff._loops.decoding import decoded
from pyjdiff._loops.heads import lines_of
from pyjdiff._trace.capturing import CAPTURING, Note, Outcome
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._transforms.jit import Compiled
from pyjdiff._transforms.restoring import restoring_arrays_and_generators

_MOST_STEPS_SHOWN = 5


@dataclass
class LoopReport:
    """Of all the times that one loop ran by itself, and not as part of a compiled one."""

    source: Source
    #: The step from which it was compiled, for each time that it was.
    compiled_from: list[int] = field(default_factory=list)
    inner_loops: set[Source] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    #: By the reason and its line, the steps at which compiling it failed, or its code stopped.
    declined: dict[tuple[str, Source], list[int]] = field(default_factory=dict)
    stopped: dict[tuple[str, Source], list[int]] = field(default_factory=dict)

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled_from)

    def add(self, note: Note) -> None:
        if note.reason:
            steps = self.stopped if note.outcome is Outcome.STOPPED else self.declined
            steps.setdefault((note.reason, note.source), []).append(note.step)
        elif note.contents is not None:
            self.compiled_from.append(note.step)
            lines, (own, *called) = note.contents
            self._add_contents(own, {line for line in lines if note.covers(line)})
            self.functions.discard(_short_name(own))
            for code in (*filter(_is_code, own.co_consts), *called):
                self._add_contents(code, lines)

    def _add_contents(self, code: CodeType, lines: set[Source] | frozenset[Source]) -> None:
        """What has given any of the `lines`, of `code` and of the functions that it defines."""
        file = code.co_filename
        if is_library_file(file):
            return
        # The line of a `def` is also one of the function around it.
        used = {line for *_, line in code.co_lines() if (file, line) in lines}
        if used - {code.co_firstlineno} and not code.co_name.startswith("<"):
            self.functions.add(_short_name(code))
        for own in map(lines_of, decoded(code).flow.loops if used else ()):
            is_around = file == self.source[0] and self.source[1] in own
            if not (is_around or used.isdisjoint(own)):
                self.inner_loops.add((file, own[0]))
        for inner in filter(_is_code, code.co_consts):
            self._add_contents(inner, lines)

    def _details(self) -> Iterator[str]:
        if self.inner_loops:
            lines = [
                f"line {line}" if file == self.source[0] else f"{file}:{line}"
                for file, line in sorted(self.inner_loops)
            ]
            yield f"Loops inside it: {', '.join(lines)}."
        if self.functions:
            yield f"Functions inside it: {', '.join(sorted(self.functions))}."
        if self.is_compiled and (first := self.compiled_from[0]):
            yield f"Python took its first {first} step(s)."
        for verb, failures in (("took", self.stopped), ("went on from", self.declined)):
            for (reason, source), steps in failures.items():
                text = (
                    f"Python {verb} step {_listed(steps)}, where it" if self.is_compiled else "It"
                )
                is_elsewhere = source not in (NOWHERE, self.source)
                yield f"{text} {reason}." + f"\n{describe(source)}" * is_elsewhere
        if not (self.is_compiled or self.declined or self.stopped):
            yield "It is short, or computes little from traced values, so each step is traced."

    def __repr__(self) -> str:
        title = "Compiled" if self.is_compiled else "Not compiled"
        details = (textwrap.indent(text, "  ") for text in self._details())
        return "\n".join([f"{title}: the loop {describe(self.source).lstrip()}", *details])


def _is_code(constant: Any) -> bool:
    return type(constant) is CodeType


def _short_name(code: CodeType) -> str:
    return code.co_qualname.rpartition("<locals>.")[2]


def _listed(steps: Sequence[int]) -> str:
    distinct = sorted(set(steps))
    more = len(distinct) - _MOST_STEPS_SHOWN
    return ", ".join(map(str, distinct[:_MOST_STEPS_SHOWN])) + f" and {more} more" * (more > 0)


@dataclass
class Explanation:
    """Print it. Steps are counted from 0."""

    name: str
    #: In the order in which they first ran.
    loops: list[LoopReport] = field(default_factory=list)
    #: Of a jitted function: how many calls have traced it, and why the latest did.
    traces: int | None = None
    retraced_because: str | None = None
    remarks: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = [*map(repr, self.loops), *self.remarks] or [f"{self.name} runs no Python loop."]
        if self.traces is not None:
            count = "once" if self.traces == 1 else f"{self.traces} times"
            why = f", last because {self.retraced_because}" if self.retraced_because else ""
            parts.append(f"jit has traced {self.name} {count}{why}" + "." * ("\n" not in why))
        return "\n".join(parts)


def _is_transform(f: Any) -> bool:
    """Whether calling it starts a trace, as calling a `checkpoint` does not."""
    return type(f) is FunctionType and f.__globals__.get("__package__") == _transforms.__name__


def _rehearse(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], notes: list[Note]
) -> Iterator[str]:
    """Trace `f` as a call would, and undo that. It yields remarks."""
    if not _is_transform(f) or "_compiled" in vars(f):
        compiled = vars(f)["_compiled"] if _is_transform(f) else Compiled(f, ())
        has_ended, obstacle = compiled.rehearse(args, kwargs, notes.clear)
        if obstacle is not None:
            yield f"jit can keep no program for it, since it {obstacle}."
        if has_ended:
            return
        notes.clear()
        if not _is_transform(f := compiled.f):
            yield "So it runs as plain Python. Its grad may still have compiled loops."
            return
        if "_compiled" in vars(f):
            yield from _rehearse(f, args, kwargs, notes)
            return
    has_ended = False
    try:
        with leaving_state_alone(f, args, kwargs):
            f(*args, **kwargs)
            has_ended = True
    except DifferentiationError as error:
        if has_ended:
            yield "It has changed state by code that runs unseen, which explain could not undo."
        elif ITERATES in str(error):
            yield f"explain stopped where it {ITERATES}, which could not be undone."
        else:
            raise


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Report which loops in `f(*args, **kwargs)` are compiled, and why any is not.

    `f` may be a transform of a function, a jitted function, or a plain one, which is traced as
    `jit` would trace it. For a jitted function, the report also says why it was last traced again:
    it names the argument, variable or branch that changed, or what kept the trace from being used
    again.

    >>> def level(rain):
    ...     total = 0.0
    ...     for amount in rain:
    ...         total = 0.9 * total + amount
    ...     return total
    >>> report = pjd.explain(pjd.grad(level), np.ones(1000))
    >>> report
    Compiled: the loop at ...
    >>> report.loops[0].is_compiled
    True

    The report has `loops`, each with its `source` and `is_compiled`, and also `traces` and
    `retraced_because`. It counts steps from 0. A `DifferentiationError` is shown after the loops
    that ran before it, and any other error is raised. See `docs/guides/speed.md`.

    `f` is traced once more, so it prints and writes files as usual. Its assignments, writes into
    arrays and random draws are undone, for which every array that it can reach is copied. Other
    changes that compiled code makes are not undone. A jitted function keeps its programs.
    """
    check_callable(f, "explain")
    if CURRENT.tape is not None:
        refuse("explain is called inside a transform.", "Call it on that transform, from outside.")
    if type(f) is MethodType and _is_transform(f.__func__):
        args, f = (f.__self__, *args), f.__func__
    explanation, inner = Explanation(name_of(f)), f
    if _is_transform(f) and (compiled := vars(f).get("_compiled")) is not None:
        explanation.traces, inner = compiled.traces, compiled.f
        explanation.retraced_because = compiled.retraced_because
    before, notes = CAPTURING.notes, list[Note]()
    CAPTURING.notes = notes
    try:
        with restoring_arrays_and_generators(inner, args, kwargs):
            for remark in _rehearse(f, args, kwargs, notes):
                explanation.remarks.append(remark)
    except DifferentiationError as error:
        explanation.remarks.append(f"It is refused: {error}")
    finally:
        CAPTURING.notes = before
    reports: dict[Source, LoopReport] = {}
    for note in notes:
        if not is_library_file(note.loop[0]):
            reports.setdefault(note.loop, LoopReport(note.loop)).add(note)
    explanation.loops = list(reports.values())
    return explanation
