"""The limit of a derivative at a point, from the derivatives around it.

A function that is continuous at a point, and whose derivative has one limit there from every side,
is differentiable, and that limit is its derivative.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any
#: For a step and the mean of its direction: a sum of the function's values there and all its
#: derivatives as one vector, or None outside the function's domain.
Sampler = Callable[[float, float], tuple[float, Array] | None]
#: For a step: that sum, and the slope along the step that differentiation gives it.
SlopeSampler = Callable[[float], tuple[float, float] | None]

#: One direction moves all elements up, which keeps zeros inside most domains; one mixes signs.
MEANS = (1.0, 0.0)
#: The step that shows whether a narrow margin opens.
WIDE_STEP = 1e-2
_MAX_KEYS_FOR_ALL_SUBSETS = 5


class Precision(NamedTuple):
    epsilon: float
    #: The step that shows whether a tie parts, even if it does so only to second order.
    step: float
    #: The steps from which to extrapolate, each with its number of multiples. The first gives all
    #: digits of an ordinary formula; the others serve one that cancels, such as sin(x) / x.
    rungs: tuple[tuple[float, int], ...]
    #: The rungs that clear any tolerance, and then those for a formula that bends faster.
    wide_rungs: tuple[tuple[float, int], ...]
    #: The largest relative error of a limit that counts as found.
    tolerance: float
    #: A step that changes nothing but zeros.
    vanishing: float


_WIDE = (1.1e-3, 5), (1.2e-2, 6)
_DOUBLE = Precision(
    2.0**-52,
    1e-5,
    ((3e-9, 3), (1.3e-5, 4), *_WIDE, (1e-12, 3), (1e-15, 3)),
    (*_WIDE, *((1.3 * 0.1**k, 6) for k in range(4, 13))),
    1e-6,
    1e-40,
)
_COARSE = (3e-3, 3), (3e-2, 4), (0.11, 5)
_SINGLE = Precision(
    2.0**-23,
    2e-3,
    ((1e-4, 3), *_COARSE, (1e-7, 3)),
    (*_COARSE, *((3 * 0.1**k, 4) for k in range(4, 8))),
    2e-3,
    1e-12,
)


def precision_of(dtypes: Sequence[np.dtype[Any]]) -> Precision:
    return _SINGLE if any(dtype.char in "fF" for dtype in dtypes) else _DOUBLE


def as_vector(arrays: Sequence[Any]) -> Array:
    """The real and imaginary parts of all the arrays, in double precision."""
    parts = (np.ravel(x).astype(complex if np.iscomplexobj(x) else float) for x in arrays)
    return np.concatenate([np.zeros(0), *(part.view(float) for part in parts)])


def like(arrays: Sequence[Any], vector: Array) -> list[Array]:
    """The inverse of `as_vector`."""
    results = []
    for x in map(np.asarray, arrays):
        part, vector = np.split(vector, [x.size * (1 + (x.dtype.kind == "c"))])
        part = part.view(complex) if x.dtype.kind == "c" else part
        results.append(part.astype(x.dtype).reshape(x.shape))
    return results


class Limit(NamedTuple):
    value: Array
    error: Array


class _Side(NamedTuple):
    limit: Array
    error: Array
    #: The largest magnitude among the derivatives.
    size: float
    is_continuous: bool
    nearest: Array
    #: Whether the function has no value there.
    is_outside: bool


def _extrapolated(values: Array) -> tuple[Array, Array]:
    """From values at 1, 2, 3, ... to 0, by differences. The last one estimates the error."""
    total = values[0]
    while len(values) > 1:
        values = values[:-1] - values[1:]
        total = total + values[0]
    return total, np.abs(values[0])


def _side(
    sample: Sampler, step: float, count: int, mean: float, level: float | None, epsilon: float
) -> _Side | None:
    found = []
    for k in range(1, count + 1):
        if (pair := sample(k * step, mean)) is None:
            return None
        found.append(pair)
    levels, derivatives = map(np.array, zip(*found))
    is_continuous = True
    if level is not None:
        end, error = _extrapolated(levels)
        slack = 10 * error + 100 * epsilon * abs(level) + 0.01 * np.max(np.abs(levels - level))
        is_continuous = bool(
            abs(end - level) <= slack
            and error <= 0.01 * np.max(np.abs(levels - level)) + 100 * epsilon * abs(level)
        )
    size = np.max(np.abs(derivatives), where=np.isfinite(derivatives), initial=0)
    is_outside = bool(np.isnan(levels).any())
    return _Side(*_extrapolated(derivatives), size, is_continuous, derivatives[0], is_outside)


def _inside_domain(sides: Sequence[_Side | None]) -> list[_Side]:
    found = [((s.is_outside, np.isnan(s.limit).sum()), s) for s in sides if s is not None]
    return [side for count, side in found if count == min(count for count, _ in found)]


class _Rung:
    """What the sides of one rung say together."""

    def __init__(self, sides: list[_Side], convention: Array, precision: Precision) -> None:
        limits = np.array([side.limit for side in sides])
        size, errors = max(side.size for side in sides), np.max([s.error for s in sides], axis=0)
        # A limit of zero may be what is left of terms that are as large as the convention.
        terms = np.maximum(size, np.where(np.isfinite(convention), np.abs(convention), 0))
        self.limit = Limit(limits.mean(axis=0), errors + 30 * precision.epsilon * terms)
        self.converges = not np.any(errors > precision.tolerance * size)
        self.agrees = not np.any(np.abs(limits - self.limit.value) > 10 * self.limit.error)
        self.is_continuous = all(side.is_continuous for side in sides)
        self.is_accurate = not np.any(errors > precision.epsilon**0.75 * size)
        self.nearest = np.array([side.nearest for side in sides])

    def roughly_departs(self, convention: Array) -> bool:
        """Whether it has three digits of a limit, and they are not the convention's."""
        value, error = self.limit
        is_clear = (error < 1e-3 * np.abs(value)) & (np.abs(value - convention) > 100 * error)
        return bool(self.agrees and self.is_continuous and is_clear.any())


def _rung(
    sample: Sampler,
    step: float,
    count: int,
    level: float | None,
    convention: Array,
    precision: Precision,
) -> _Rung | None:
    sides: list[_Side | None] = []
    rung = None
    for mean in MEANS:
        sides += [_side(sample, s, count, mean, level, precision.epsilon) for s in (step, -step)]
        rung = _Rung(inside, convention, precision) if (inside := _inside_domain(sides)) else None
        if rung is not None and not (rung.converges and rung.agrees and rung.is_continuous):
            break
    return rung


class NoLimit(Exception):
    """The derivative seems to have a limit other than the convention, but it cannot be found."""


def find_limit(
    sample: Sampler, level: float | None, convention: Array, precision: Precision, is_wide: bool
) -> Array | None:
    """The derivative's limit, or None at a kink, a jump or a pole.

    `level` is the sum of the function's values at the point, if they can be relied on.
    """
    best, is_accurate, is_doubtful = None, False, False
    rungs = precision.wide_rungs if is_wide else precision.rungs
    for number, (step, count) in enumerate(rungs):
        if best is not None and step < rungs[0][0]:
            break
        if (rung := _rung(sample, step, count, level, convention, precision)) is None:
            continue
        if rung.converges and not rung.agrees and (number == 0 or best is not None):
            break
        if rung.converges and rung.agrees and rung.is_continuous:
            # Rounding can flatten a formula at a small step, so a larger one must confirm it.
            value, error = new = rung.limit
            if best is not None:
                holds = ~(np.abs(best.value - value) > 10 * (best.error + error))
                kept = holds & (best.error <= error)
                new = Limit(np.where(kept, best.value, value), np.where(kept, best.error, error))
                if holds.all() and (is_accurate or rung.is_accurate):
                    best = new
                    break
            best, is_accurate = new, rung.is_accurate
        elif not rung.converges:
            is_doubtful |= _departs(rung.nearest, convention) and _tends(sample, step, level)
            is_doubtful |= is_wide and rung.roughly_departs(convention)
    if is_doubtful and is_wide and best is not None and _is_within(best, convention):
        best = None  # those steps never left the tolerance
    if best is None:
        if is_doubtful:
            raise NoLimit
        return None
    # Either of these is exact, if it is right at all.
    exact = None if is_wide else sample(precision.vanishing, MEANS[0])
    result = best.value
    for candidate in [convention] if exact is None else [exact[1], convention]:
        result = np.where(np.abs(candidate - best.value) <= 3 * best.error, candidate, result)
    return np.where(np.isfinite(result), result, convention)


def _is_within(limit: Limit, convention: Array) -> bool:
    return not np.any(np.abs(limit.value - convention) > 10 * limit.error)


def along_smooth_elements(
    sampler: Callable[[Array], Sampler], level: float | None, known: Array, precision: Precision
) -> Array:
    """At a kink: the gradient `known`, mended where the function is smooth in those elements alone.

    `sampler` takes a mask of the elements that move.
    """
    moves = np.ones(len(known), bool)
    for _ in range(3):  # some seem smooth only while others move
        if not (moves := moves & _agreeing(sampler(moves), known, precision)).any():
            break
        sample = functools.partial(_sample_of_some, sampler(moves), moves)
        try:
            limit = find_limit(sample, level, known[moves], precision, False)
        except NoLimit:  # the function as a whole has a kink, so the convention is no error
            break
        if limit is not None:
            known = known.copy()
            known[moves] = limit
            break
    return known


def _sample_of_some(sample: Sampler, mask: Array, step: float, mean: float) -> Any:
    found = sample(step, mean)
    return found and (found[0], found[1][mask])


def _agreeing(sample: Sampler, convention: Array, precision: Precision) -> Array:
    """Which derivatives have one limit from opposite sides, other than `convention`."""
    step, count = precision.rungs[0]
    sides = [_side(sample, s, count, MEANS[0], None, precision.epsilon) for s in (step, -step)]
    if len(inside := _inside_domain(sides)) < 2:
        return np.zeros(len(convention), bool)
    mean, error = _Rung(inside, convention, precision).limit
    agree = np.abs(inside[0].limit - mean) <= 10 * error
    return agree & (np.abs(mean - convention) > 100 * error)


def _departs(nearest: Array, convention: Array) -> bool:
    """Whether the derivatives on all sides are far nearer to each other than to the convention."""
    mean = nearest.mean(axis=0)
    distance = np.max(np.abs(mean - convention), where=np.isfinite(mean - convention), initial=0)
    spread = np.max(np.abs(nearest - mean), where=np.isfinite(mean), initial=0)
    return bool(distance > 30 * spread and distance > 1e-2 * np.nanmax(np.abs(mean), initial=0))


def _tends(sample: Sampler, step: float, level: float | None) -> bool:
    """Whether the function looks continuous, and its derivative bounded, within `step`."""
    far, near = sample(4 * step, MEANS[0]), sample(step, MEANS[0])
    if far is None or near is None:
        return False
    change, size = (np.fmax.reduce(np.abs(x)) for x in (far[1] - near[1], near[1]))
    is_steady = change < 0.02 * size
    return bool(is_steady and (level is None or abs(near[0] - level) < abs(far[0] - level) / 2))


def across_smooth_ties(
    keys: Sequence[Any], limit_across: Callable[[set[Any]], Array | None]
) -> Array | None:
    """The limit across as many of the ties with these `keys`, short of all, as have one.

    The others are true kinks, which `limit_across` keeps at their conventions.
    """
    best, smooth = None, set[Any]()
    for subset in _subsets(keys):
        more = smooth.union(subset)
        if len(smooth) < len(more) < len(keys) and (limit := limit_across(more)) is not None:
            best, smooth = limit, more
    return best


def _subsets(keys: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Proper subsets, the largest first. Of many keys, only neighbours are tried together."""
    if len(keys) <= _MAX_KEYS_FOR_ALL_SUBSETS:
        for size in range(len(keys) - 1, 0, -1):
            yield from itertools.combinations(keys, size)
    else:
        for size in (4, 3, 2, 1):
            yield from (keys[first : first + size] for first in range(len(keys) - size + 1))


def mean_of_sides(
    sample: Sampler, level: float | None, convention: Array, precision: Precision
) -> Array:
    """At a kink: the mean of two opposite sides, except where `convention` is one of them."""
    for step, count in precision.rungs[:-1]:
        both = [_side(sample, s, count, MEANS[0], level, precision.epsilon) for s in (step, -step)]
        if len(sides := _inside_domain(both)) < 2:
            break
        if (rung := _Rung(sides, convention, precision)).converges and rung.is_continuous:
            mean, error = rung.limit
            gaps = np.abs([sides[0].limit, sides[1].limit, mean] - convention)
            return np.where(np.all(gaps > 10 * error, axis=0), mean, convention)
    return convention


def is_staircase(sample: SlopeSampler, epsilon: float) -> bool:
    """Whether the function rises by steps that its derivative misses, on every stretch nearby.

    A longer stretch shows coarse steps, and a shorter one stays inside a narrow bracket.
    """
    sample = functools.cache(sample)
    for width in (WIDE_STEP, 8 * WIDE_STEP, WIDE_STEP / 100):
        missed: list[float] = []
        for step, first in itertools.product((width, -width), (1, 3)):
            stretch = [sample(step * k / 2) for k in range(first, first + 3)]
            if all(point is not None and math.isfinite(sum(point)) for point in stretch):
                missed.append(_missed_slope(np.array(stretch), step, epsilon))
                if not all(1 / 8 * abs(x) < np.sign(x) * y for x in missed for y in missed):
                    break
        else:
            if len(missed) > 1:
                return True
    return False


def slopes_explain_rise(sample: SlopeSampler, precision: Precision) -> bool:
    """Whether the slopes at the point and on both sides of it add up to the change in level."""
    sample = functools.cache(sample)
    for step in (100 * precision.step, precision.step):
        stretch = [sample(k * step) for k in (-1, 0, 1)]
        if None not in stretch:
            levels, slopes = np.array(stretch).T
            excess = (levels[2] - levels[0]) / (2 * step) - slopes @ [1 / 6, 4 / 6, 1 / 6]
            if abs(excess) <= precision.tolerance * np.max(np.abs(slopes)) < np.inf:
                return True
    return False


def _missed_slope(stretch: Array, step: float, epsilon: float) -> float:
    """How much faster the level rises over three points than their slopes account for."""
    levels, slopes = stretch.T
    simpson, trapezoid = slopes @ [1 / 6, 4 / 6, 1 / 6], slopes @ [0.5, 0, 0.5]
    rounding = 100 * epsilon * np.max(np.abs(levels)) / abs(step)
    slack = 3 * abs(simpson - trapezoid) + 1e-5 * abs(simpson) + rounding
    excess = (levels[2] - levels[0]) / step - simpson
    return float(excess) if abs(excess) > slack else 0.0
