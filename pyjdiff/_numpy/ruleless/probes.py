"""Calling a function beside the traced point, to see whether it is what a step has to be.

A step is pure, and its integers stay as they are under a small enough change of its floats.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pyjdiff._numpy.ruleless.calls import Attribute, Call, Outcome, pickled
from pyjdiff._numpy.ruleless.forms import Slot, Unfit

RANDOM = "gives something else each time"
_CHANGES_OBJECT = "changes its object"
_HOLDS_FLOATS = "returns integers that change with the last digit of a float"

#: The relative change of the floats. It is wide enough to show a test that a search has narrowed.
_STEP = 1e-3
_MOST_PASSED = 1024

#: The kinds of call that have passed, each with the function whose id is in its key.
_passed: dict[Hashable, Any] = {}


def _global_generator() -> Any:
    return np.random.get_state()


@contextlib.contextmanager
def without_draws() -> Iterator[None]:
    """Any draws from NumPy's global generator are taken back, and make the call unfit."""
    before = _global_generator()
    try:
        yield
    finally:
        after = _global_generator()
        if after[2:] != before[2:] or after[1][0] != before[1][0]:
            np.random.set_state(before)
            raise Unfit(RANDOM)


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


def check_repeats(call: Call, arrays: Sequence[Any], outcome: Outcome) -> None:
    again = _attempt(call, arrays)
    if again is None or not again.agrees_with(outcome, floats=True):
        raise Unfit(RANDOM)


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
        check_repeats(twin, arrays, outcome)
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


def sides_that_differ(
    call: Call, arrays: Sequence[Any], moving: Sequence[int], outcome: Outcome, step: float = _STEP
) -> int:
    """On how many of two opposite sides of the point the integers and booleans are others."""
    # Where it will do, the objects stay as they are, and need not be made again.
    own = [position for position in moving if position in call.by_columns]
    twin = call if own else call.detached(shares=False)
    with np.errstate(all="ignore"):
        sides = [_attempt(twin, _moved(arrays, own or moving, s)) for s in (step, -step)]
    return sum(side is None or not side.agrees_with(outcome) for side in sides)
