"""What it means for each sort of site to be tied, to come apart, and to decide.

A site is the statement at position `i` of its program. `base` and `moved` give the new position of
each statement, in the run at the point itself and in the one a step away.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyjdiff._ir.program import IR
from pyjdiff._ir.ties.building import BOOL, Builder
from pyjdiff._ir.ties.sites import COMPARISONS, EXTREMES, REDUCTIONS, SINGULAR, Site
from pyjdiff._ir.ties.tallies import (
    MAX_TOLERANCE,
    MAX_TOLERANCE_OF_ARRAYS,
    NARROWED,
    WIDENING,
    Counts,
)

#: In a `scan` or a `while_loop`, a bracket has closed if its margin is this share of its sides.
_NARROW = 1e-4
#: A loop whose error has just shrunk to this share converges faster than linearly.
_CONTRACTION = 0.03


def _both(b: Builder, x: int, y: int) -> int:
    return b.apply("bitwise_and", x, y)


def _gap(b: Builder, *sides: int) -> int:
    """Between the sides of a comparison, or between the operand of `sign` and zero."""
    return b.apply("absolute", b.apply("subtract", *sides) if sides[1:] else sides[0])


def _attains(b: Builder, site: Site, x: int, extreme: int) -> int:
    axes = site.statement.param("axes")
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(b.type(x).shape))
    return b.apply("equal", x, b.reshape(extreme, kept))


def _count(b: Builder, site: Site, mask: int, like: int) -> int:
    return b.reduce("reduce_sum", b.cast(mask, b.type(like).dtype), site.statement.param("axes"))


def _neighbours(b: Builder, x: int, order: int) -> int:
    """Which elements of `x` equal the next in `order`, along the last axis."""
    type_ = b.type(x)
    *leading, size = type_.shape
    starts = b.apply("multiply", b.iota((*leading, 1)), float(size))
    flat = b.pack([b.apply("add", starts, order)])
    ordered = b.emit("gather", [b.reshape(x, (math.prod(type_.shape),)), flat], (), type_)
    shorter, steps = type_._replace(shape=(*leading, size - 1)), (1,) * len(type_.shape)
    firsts = ((0,) * len(leading) + (first,) for first in (0, 1))
    pair = [b.emit("slice", [ordered], (s, steps, shorter.shape), shorter) for s in firsts]
    return b.apply("equal", b.apply("subtract", *pair), 0.0)


def tied(b: Builder, site: Site, i: int, run: list[int]) -> int:
    """A mask of the ties. Equal infinities are none, since no step parts them."""
    op, args = site.statement.op, [run[a] for a in site.statement.args]
    if op in SINGULAR:
        operand, where = SINGULAR[op]
        x = b.apply("absolute", args[operand]) if where > 0 else args[operand]
        mask = b.apply("equal", x, float(where))
        if op == "power" and b.type(x).dtype.kind == "f":
            whole = b.apply("equal", args[1], b.apply("floor", b.apply("absolute", args[1])))
            mask = _both(b, mask, b.apply("invert", whole))
        return mask
    if op in ("absolute", "hypot", "sign"):
        return b.apply("equal", run[i], 0.0)
    if op == "arctan2":
        return _both(b, *[b.apply("equal", x, 0.0) for x in args])
    if op == "cast":
        return b.apply("equal", args[0], 0.0)
    if op == "argsort":
        return _neighbours(b, args[0], run[i])
    if op in REDUCTIONS:
        return b.apply("less", 1.0, _count(b, site, _attains(b, site, args[0], run[i]), args[0]))
    return b.apply("equal", b.apply("subtract", *args), 0.0)


def parted(b: Builder, site: Site, i: int, base: list[int], moved: list[int]) -> int:
    op, first = site.statement.op, site.statement.args[0]
    if op in REDUCTIONS:
        attains = _attains(b, site, base[first], base[i])
        high, low = (_extreme_among(b, site, o, attains, moved[first]) for o in (True, False))
        return b.apply("less", low, high)
    after = _neighbours(b, moved[first], base[i]) if op == "argsort" else tied(b, site, i, moved)
    mask = _both(b, tied(b, site, i, base), b.apply("invert", after))
    if site.is_decision and op in COMPARISONS:
        for x in site.statement.args:  # 0 / 0 is a number beside the point
            mends = _both(b, b.apply("invert", b.is_finite(base[x])), b.is_finite(moved[x]))
            mask = b.apply("bitwise_or", mask, mends)
    return mask


def _extreme_among(b: Builder, site: Site, largest: bool, mask: int, x: int) -> int:
    op, neutral = ("reduce_max", -math.inf) if largest else ("reduce_min", math.inf)
    return b.reduce(op, b.apply("where", mask, x, neutral), site.statement.param("axes"))


def _size(b: Builder, x: int) -> int:
    return x if b.statements[x].op == "absolute" else b.apply("absolute", x)


class _Tolerance(NamedTuple):
    #: Zero; or 1 for a limit just below that, as in `cosine > 1 - 1e-9`.
    centre: int
    width: int
    #: The deviation up to which there is a tie. It is negative if the limit is no tolerance.
    reach: int

    def deviation(self, b: Builder, x: int) -> int:
        return _size(b, b.apply("subtract", _size(b, x), self.centre))


def _tolerance(b: Builder, site: Site, run: list[int]) -> _Tolerance:
    assert site.tolerance is not None
    limit = run[site.statement.args[site.tolerance]]
    is_array = math.prod(b.type(run[site.statement.args[1 - site.tolerance]]).shape) > 1
    if (key := (limit, is_array, site.max_tolerance)) not in b.notes:
        size = _size(b, limit)
        is_near_one = _both(b, b.apply("less", 0.5, size), b.apply("less", size, 1.0))
        centre = b.cast(is_near_one, b.type(size).dtype)
        reach = width = _gap(b, size, centre)
        if is_array:
            reach = b.apply("where", b.apply("less", width, MAX_TOLERANCE_OF_ARRAYS), width, 0.0)
        is_small = _both(b, b.apply("less", 0.0, width), b.apply("less", width, site.max_tolerance))
        b.notes[key] = _Tolerance(centre, width, b.apply("where", is_small, reach, -1.0))
    return b.notes[key]


def _within_tolerance(b: Builder, site: Site, program: IR, run: list[int]) -> tuple[int, int, int]:
    """Where a quantity is within a small tolerance; its deviation; and the tolerance."""
    assert site.tolerance is not None
    tolerance, side = _tolerance(b, site, run), 1 - site.tolerance
    size = tolerance.deviation(b, run[site.statement.args[side]])
    within = b.apply("less_equal", size, tolerance.reach)
    earlier = [run[program.statements[i].args[side]] for i in site.earlier]
    if len(earlier) == 2 and all(b.type(x) == b.type(size) for x in earlier):
        sizes = [tolerance.deviation(b, x) for x in earlier]
        within = _both(b, within, _is_sudden(b, tolerance.width, *sizes))
    return within, size, tolerance.width


def _is_sudden(b: Builder, limit: int, first: int, second: int) -> int:
    """Whether a loop whose last two tests saw these sizes was not about to converge.

    If it was, its derivative has converged with it. If not, it started converged or hit by luck.
    """
    ratio = b.apply("divide", second, first)
    expected = b.apply("multiply", second, b.apply("multiply", ratio, ratio))
    is_far = b.apply("less", b.apply("multiply", limit, WIDENING), expected)
    is_slow = _both(b, is_far, b.apply("less", _CONTRACTION, ratio))
    return b.apply("bitwise_or", is_slow, b.apply("less_equal", second, limit))


def _margin(b: Builder, program: IR, position: int, run: list[int]) -> int:
    return b.total(_gap(b, *[run[a] for a in program.statements[position].args]))


def _first_margin(b: Builder, site: Site, program: IR, run: list[int]) -> int:
    margins = (_margin(b, program, position, run) for position in site.rounds[:2])
    return b.apply("add", *[b.apply("where", b.is_finite(x), x, 0.0) for x in margins])


def _narrow(b: Builder, site: Site, run: list[int]) -> int:
    size = b.apply("add", b.apply("absolute", run[site.statement.args[-1]]), 1.0)
    count = math.prod(site.statement.type[1]) / math.prod(b.type(size).shape)  # type: ignore[misc]
    return b.apply("multiply", b.total(size), _NARROW * count)


def near_alarms(
    b: Builder, site: Site, i: int, program: IR, run: list[int]
) -> Iterator[tuple[int, int]]:
    """Masks that add to the alarm, other than the site's exact ties, each with its weight."""
    if site.lower_bound is not None:
        yield b.apply("equal", run[site.lower_bound], run[site.statement.args[1]]), 2
    if site.tolerance is not None:
        yield _within_tolerance(b, site, program, run)[0], 2
    if site.is_search:
        yield b.literal(True, BOOL), 2
    elif site.in_short_loop:
        yield b.apply("less", _margin(b, program, i, run), _narrow(b, site, run)), 1
    elif i in site.rounds[-2:]:
        limit = b.apply("multiply", _first_margin(b, site, program, run), NARROWED)
        yield b.apply("less_equal", _margin(b, program, i, run), limit), 1


def widened(
    b: Builder, site: Site, i: int, program: IR, base: list[int], moved: list[int]
) -> Iterator[int]:
    """Masks of the narrow margins that the step has opened, first that of a tolerance."""
    if site.tolerance is not None:
        within, before, limit = _within_tolerance(b, site, program, base)
        after = _tolerance(b, site, base).deviation(
            b, moved[site.statement.args[1 - site.tolerance]]
        )
        if site.max_tolerance > MAX_TOLERANCE:  # the step may be too short to go far beyond it
            limit = b.apply("maximum", before, b.apply("divide", limit, 10 * WIDENING))
        yield _both(b, within, b.apply("less", b.apply("multiply", limit, WIDENING), after))
    if site.is_search:
        before, after = base[i], moved[i]
        if site.statement.op in REDUCTIONS:
            x = site.statement.args[0]
            before, after = (_attains(b, site, run[x], run[i]) for run in (base, moved))
        yield b.apply("not_equal", before, after)
    elif site.in_short_loop:
        before, after = (_margin(b, program, i, run) for run in (base, moved))
        opened = b.apply("less", b.apply("multiply", before, WIDENING), after)
        is_visible = b.apply(
            "less",
            b.apply("multiply", _narrow(b, site, base), _noise(b, site, base) / _NARROW),
            after,
        )
        yield _both(
            b, _both(b, opened, is_visible), b.apply("less", before, _narrow(b, site, base))
        )
    elif i in site.rounds[:1:-3]:  # a closed bracket stays so, and a third of the rounds show it
        first, previous = (
            _first_margin(b, site, program, base),
            site.rounds[site.rounds.index(i) - 1],
        )
        before = b.apply("add", *[_margin(b, program, k, base) for k in (previous, i)])
        noise = b.apply("multiply", first, _noise(b, site, base))
        least = b.apply("add", b.apply("multiply", before, WIDENING / 3), noise)
        is_narrow = b.apply("less_equal", before, b.apply("multiply", first, 2 * NARROWED))
        yield _both(b, is_narrow, b.apply("less", least, _margin(b, program, i, moved)))


def tallied(b: Builder, site: Site, base: int, moved: int) -> tuple[int, int, int]:
    """Whether a captured loop has this site's ties, whether the step parts any, and opens any."""
    assert site.tally is not None
    counts, position, never = site.tally.counts, site.tally.position, b.literal(False, BOOL)

    def count(nest: int, offset: int = 0) -> int:
        tallies = b.unpack(nest)[-1]
        return b.emit(
            "slice", [tallies], ((position + offset,), (0,), ()), b.type(tallies)._replace(shape=())
        )

    has_any = b.apply("less", b.literal(0, b.type(count(base)).dtype), count(base))
    if counts is Counts.SEARCHES or site.is_search:
        is_narrow = has_any if counts is Counts.SEARCHES else b.literal(True, BOOL)
        return is_narrow, never, is_narrow
    has_fewer = b.apply("less", count(moved, counts is Counts.TOLERANCES), count(base))
    return (has_any, has_fewer, never) if counts is Counts.TIES else (has_any, never, has_fewer)


def _noise(b: Builder, site: Site, run: list[int]) -> float:
    return 100 * float(np.finfo(b.type(run[site.statement.args[0]]).dtype).eps)


def decided(
    b: Builder, site: Site, i: int, base: list[int], moved: list[int], at_ties: int, elsewhere: int
) -> int:
    """The site's result after the step. Where a switch is off, it decides as before the step."""
    op, args, _, _, _ = site.statement
    x, x0, own = moved[args[0]], base[args[0]], moved[i]
    if op == "argsort":
        return b.apply("where", b.apply("bitwise_or", at_ties, elsewhere), own, base[i])
    is_tied = tied(b, site, i, base)
    is_real = b.type(x).dtype.kind == "f"
    if op in COMPARISONS or op == "cast" or (op == "sign" and is_real):
        convention = piece = base[i]
    elif op in REDUCTIONS:
        attains = _attains(b, site, x0, base[i])
        total = b.reduce(
            "reduce_sum", b.apply("where", attains, x, 0.0), site.statement.param("axes")
        )
        convention = piece = b.apply("divide", total, _count(b, site, attains, x))
        if site.sense == 0:  # the program looks for its result among the elements
            return own
    elif op in EXTREMES:
        y = moved[args[1]]
        convention = b.apply("multiply", b.apply("add", x, y), 0.5)
        piece = b.apply("where", b.apply("equal", x0, base[i]), x, y)
    elif op == "absolute" and is_real:
        convention, piece = base[i], b.apply("multiply", x, b.apply("sign", x0))
    else:
        convention, piece = base[i], own
    choices = (b.apply("where", *p) for p in ((at_ties, own, convention), (elsewhere, own, piece)))
    return b.apply("where", is_tied, *choices)
