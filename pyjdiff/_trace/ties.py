"""What the outermost transform learns, while it runs, of ties that Python has branched on."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import DifferentiationError, TiedBranch, explain
from pyjdiff._base.source import Source, describe
from pyjdiff._trace.current import CURRENT

Generators = Mapping[int, tuple[Any, Any]]

_WAY_OUT_OF_TIE = (
    "Write the step in a form that needs no special case at this point, such as a series near it, "
    "or give it its derivative with pjd.custom_vjp."
)
_WAY_OUT_OF_SEARCH = (
    "Wrap the search in pjd.implicit, with the equation that its answer satisfies; or pass its "
    "arguments through pjd.stop_gradient, if no gradient should flow through it."
)


class Branch(NamedTuple):
    """A comparison that comes out otherwise right beside the point."""

    source: Source
    #: Whether its sides are only close, and whether that is because it ends a search.
    is_wide: bool
    is_search: bool
    is_equality: bool
    #: Whether other code may run beyond a tolerance, so that the derivative is to be found there.
    has_tolerance: bool

    def message(self, trouble: str) -> str:
        if self.is_search:
            cause, way_out = "The answer is reached through this comparison", _WAY_OUT_OF_SEARCH
        else:
            cause, way_out = "The code has a tie at this point", _WAY_OUT_OF_TIE
        return explain(f"{cause}:\n{describe(self.source)}\n{trouble}", way_out)

    def refusal(self, trouble: str) -> DifferentiationError:
        return DifferentiationError(self.message(trouble))

    def stop(self) -> TiedBranch:
        return TiedBranch(self.message("Python branches on it, and the program has only one side."))


MISSED_STEPS = (
    "The result moves by steps that no gradient passes through, so the gradient is wrong."
)
NO_LIMIT = "The derivative beside the point differs from that at it, and its limit cannot be found."


class TieReport:
    """Of one call of a transform. Nearly every call leaves the defaults, which cost nothing."""

    branches: tuple[Branch, ...] = ()
    #: By id, each generator that the function drew from, with its state before the first draw.
    generators: Generators = MappingProxyType({})
    #: Whether the function calls a transform itself, and those of its calls that met branches.
    is_nested = False
    inner: tuple[Any, ...] = ()
    #: For a run beside the point: whether its own ties are left alone, and what holds its kinks.
    wants_conventions = False
    holder: Any = None
    #: Whether its trace has guards, but will run only at the traced point all the same.
    runs_once = False

    def __enter__(self) -> "TieReport":
        self.outer = outer = _OPEN.ties
        _OPEN.ties = self
        if outer is not None:
            self.wants_conventions |= outer.wants_conventions
            if CURRENT.tape is not None:
                outer.is_nested, self.holder, self.runs_once = True, outer.holder, outer.runs_once
        return self

    def __exit__(self, *_: object) -> None:
        _OPEN.ties = outer = self.outer
        if outer is not None and self.generators:
            outer.generators = {**self.generators, **outer.generators}


class _Open(threading.local):
    ties: TieReport | None = None


_OPEN = _Open()


def wants_conventions() -> bool:
    """Whether ties do not matter now. In a `vmap` or a loop, a value is only a sample."""
    tape, ties = CURRENT.tape, _OPEN.ties
    if tape is not None and tape.open_regions & tape.mapped_regions:
        return True
    return ties is not None and ties.wants_conventions


@contextmanager
def apart_from_ties() -> Iterator[None]:
    """For a trace of ours that has nothing to do with the user's point."""
    ties, _OPEN.ties = _OPEN.ties, None
    try:
        yield
    finally:
        _OPEN.ties = ties


def current_ties() -> TieReport | None:
    return _OPEN.ties


def report(branches: Sequence[Branch]) -> None:
    """Leave `branches` to a transform that can run the function again."""
    if _OPEN.ties is None:
        raise branches[0].stop()
    _OPEN.ties.branches += tuple(branches)


def note_generator(generator: Any) -> None:
    """`generator` is about to be drawn from."""
    if (ties := _OPEN.ties) is not None and id(generator) not in ties.generators:
        is_modern = isinstance(generator, np.random.Generator)
        state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
        ties.generators = {**ties.generators, id(generator): (generator, state)}
