"""Calling a function beside the traced point, to see whether it is what a step has to be.

A step is pure, and its integers stay as they are under a small enough change of its floats.
"""

import contextlib
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pyjdiff._numpy.ruleless.calls import Attribute, Call, Outcome, pickled
from pyjdiff._numpy.ruleless.forms import Slot, Unfit

_RANDOM = "gives something else each time"
_CHANGES_OBJECT = "changes its object"
_HOLDS_FLOATS = "returns integers that change with the last digit of a float"

#: The relative change of the floats. It is wide enough to show a test that a search has narrowed.
_STEP = 1e-3
#: A test that changes within this on both sides is one of equality.
_NARROW_STEP = 1e-7
_MOST_PASSED = 1024

#: The kinds of call that have passed, each with the function whose id is in its key.
_passed: dict[Hashable, Any] = {}


@contextlib.contextmanager
def without_draws() -> Iterator[None]:
    """Any draws from NumPy's global generator are taken back, and make the call unfit."""
    before = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(before):
            np.random.set_state(before)
            raise Unfit(_RANDOM)


def _moved(arrays: Sequence[Any], moving: Sequence[int], step: float, seed: int = 0) -> list[Any]:
    """Each element moves by its own share, and the zeros move too."""
    moved = list(arrays)
    for position in moving:
        x = np.asarray(arrays[position])
        numbers = np.arange(1, x.size + 1).reshape(x.shape) + 7 * position + 3 * seed
        shares = (0.5 + numbers * 0.618034 % 0.5) * np.where(numbers * 0.754878 % 1 < 0.5, -1, 1)
        size = np.max(abs(x), where=np.isfinite(x), initial=0) or 1
        change = step * shares * np.where((x == 0) | ~np.isfinite(x), size, abs(x))
        moved[position] = np.asarray(x + change * (1 + 1j if x.dtype.kind == "c" else 1), x.dtype)
    return moved


def _next_floats(arrays: Sequence[Any], moving: Sequence[int]) -> list[Any]:
    moved = list(arrays)
    for position in moving:
        x = moved[position] = np.array(arrays[position])
        for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
            part[...] = np.nextafter(part, np.inf)
    return moved


def _attempt(call: Call, arrays: Sequence[Any]) -> Outcome | None:
    """None if these values are outside the function's domain."""
    try:
        return call.run(arrays)
    except Unfit:
        raise
    except Exception:
        return None


def _state(call: Call) -> list[bytes]:
    return [pickled(x, counts=False) for x in call.held()]


def _check_repeats(call: Call, arrays: Sequence[Any], outcome: Outcome) -> None:
    again = _attempt(call, arrays)
    if again is None or not again.agrees_with(outcome, floats=True):
        raise Unfit(_RANDOM)


def _check_objects(call: Call, arrays: Sequence[Any], moving: Sequence[int]) -> bool:
    """The first call may fill a cache. Another, on other floats, must then change nothing."""
    if type(call.f) is Attribute or not (call.objects or call.inner):
        return True
    before = _state(call)
    own = [position for position in moving if position in call.by_columns]
    has_run = _attempt(call, _moved(arrays, own, _STEP)) is not None
    if _state(call) != before:
        raise Unfit(_CHANGES_OBJECT)
    return has_run


def _check_steady(call: Call, arrays: Sequence[Any], moving: Sequence[int]) -> bool:
    """The traced point may be a tie, so the last digit is changed at others. Twice is no chance."""
    for seed in range(2):
        point = _moved(arrays, moving, _STEP, seed)
        first, second = _attempt(call, point), _attempt(call, _next_floats(point, moving))
        if first is None or second is None:
            return False
        if first.agrees_with(second):
            return True
    raise Unfit(_HOLDS_FLOATS)


def _kind(call: Call) -> Hashable:
    f = call.f if type(call.f) is Attribute else id(getattr(call.f, "__code__", call.f))
    classes = tuple(map(type, call.objects))
    return f, call.name, tuple(call.options), classes, tuple(map(_kind, call.inner))


def check_step(call: Call, arrays: Sequence[Any], moving: Sequence[int], outcome: Outcome) -> None:
    """Raises `Unfit`. The operands at the positions `moving` are floats that may be differentiated.

    Each kind of call is checked once, unless it could write what happens to be there already.
    """
    kind = _kind(call), tuple(moving), tuple(x.dtype for x in outcome.arrays)
    if kind in _passed and not call.needs_writeable:
        return
    twin = call.detached(shares=False)
    with np.errstate(all="ignore"):
        _check_repeats(twin, arrays, outcome)
        is_checked = _check_objects(twin, arrays, moving)
        if moving and (
            call.needs_writeable or type(outcome.form[0]) is not Slot or outcome.discrete
        ):
            is_checked &= _check_steady(twin, arrays, moving)
    if is_checked:
        if len(_passed) >= _MOST_PASSED:
            _passed.clear()
        _passed[kind] = call.f
    elif call.needs_writeable:
        raise Unfit


class Test:
    """A call whose discrete results are single numbers or masks, on which code may branch."""

    def __init__(self, call: Call, moving: Sequence[int]) -> None:
        # Where it will do, the objects stay as they are, and need not be made again.
        own = [position for position in moving if position in call.by_columns]
        self._call, self._moving = call if own else call.detached(shares=False), own or moving

    def _changes(self, arrays: Sequence[Any], outcome: Outcome, step: float) -> Iterator[bool]:
        """For each of two opposite sides of the point, whether the answer there is another."""
        step = max(step, *(8 * float(np.finfo(arrays[i].dtype).eps) for i in self._moving))
        for signed in (step, -step):
            with np.errstate(all="ignore"):
                side = _attempt(self._call, _moved(arrays, self._moving, signed))
            yield side is None or not side.agrees_with(outcome)

    def is_tied(self, arrays: Sequence[Any], outcome: Outcome) -> bool:
        """Whether its answer holds on no side of the point, as that of `==` does."""
        return all(self._changes(arrays, outcome, _NARROW_STEP))

    def is_near_edge(self, arrays: Sequence[Any], outcome: Outcome) -> bool:
        return sum(self._changes(arrays, outcome, _STEP)) == 1

    def is_on_edge(self, arrays: Sequence[Any], outcome: Outcome) -> bool:
        return any(self._changes(arrays, outcome, 0))
