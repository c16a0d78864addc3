"""Random draws. They are made beforehand, in the loop's own order, and it takes them in turn."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._capture.draws import numpys_method
from pyjdiff._ir.nests.code import Instruction
from pyjdiff._loops import arrays, operators
from pyjdiff._loops.context import Context
from pyjdiff._loops.indexing import integer, is_integer
from pyjdiff._loops.objects import is_constant
from pyjdiff._loops.values import (
    FLOAT,
    INT,
    Lazy,
    Memory,
    Ref,
    Room,
    Unsupported,
    Value,
    is_array,
    is_number,
    is_static,
    shape_of,
)

#: For each family with a location and a scale, their names, and the standard draw that they move.
_FAMILIES = {
    "normal": (("loc", "scale"), "standard_normal"),
    "lognormal": (("mean", "sigma"), "standard_normal"),
    "uniform": (("low", "high"), "random"),
    "exponential": ((None, "scale"), "standard_exponential"),
    **{name: (("loc", "scale"), name) for name in ("laplace", "logistic", "gumbel")},
}
#: The others for which many draws at once are the same as one after another, with their parameters.
_FIXED = {
    "random": "", "random_sample": "", "standard_normal": "", "standard_exponential": "",
    "standard_cauchy": "", "standard_t": "df", "chisquare": "df", "gamma": "shape scale",
    "beta": "a b", "standard_gamma": "shape", "weibull": "a", "poisson": "lam", "binomial": "n p",
    "geometric": "p", "integers": "low high", "randint": "low high",
}  # fmt: skip
_SHAPED = {"rand": "random", "randn": "standard_normal"}
_LONGEST_PATTERN = 4096
#: Draws are kept as floats, which hold every integer up to twice this.
_EXACT = 2**52


class Kind(NamedTuple):
    name: str
    parameters: tuple[tuple[str, Any], ...] = ()


class Schedule(NamedTuple):
    """Draws so many numbers, by going round a pattern of runs, each of one kind."""

    pattern: tuple[tuple[Kind, int], ...]

    def draw(self, generator: Any, count: int) -> Any:
        methods = [
            (numpys_method(generator, kind.name), dict(kind.parameters), size)
            for kind, size in self.pattern
        ]
        numbers, start = np.empty(count), 0
        for method, parameters, size in (
            itertools.cycle(methods) if len(methods) > 1 else [(*methods[0][:2], count)]
        ):
            if start >= count:
                break
            if size == 1:
                numbers[start] = method(generator, **parameters)
            else:
                numbers[start : start + size] = method(
                    generator, **parameters, size=min(size, count - start)
                )
            start += size
        return numbers


@dataclass
class Pool:
    """The numbers of one generator."""

    generator: Any
    numbers: Memory
    #: The number of each one's kind, for one round of the pattern.
    kinds: Memory
    #: A cell with how many have been taken.
    taken: Ref
    known: list[Kind] = field(default_factory=list)

    def pattern_in(
        self, block: Sequence[Instruction], literals: dict[int, Any]
    ) -> Iterator[tuple[Kind, int]]:
        """The draws of one step, if it makes all that it can."""
        for op, _, args, _, param, blocks, _ in block:
            if op == "draw" and param[0] is self:
                yield param[1:]
            runs = [run for inner in blocks for run in self.pattern_in(inner, literals)]
            yield from runs * (
                min(literals.get(args[0], 1), _LONGEST_PATTERN) if op == "for" and runs else 1
            )


def _pool_of(c: Context, generator: Any) -> Pool:
    e, stream = c.e, id(getattr(generator, "bit_generator", None) or generator._bit_generator)
    if stream not in c.pools:
        numbers, kinds = (e.operand(np.zeros(1, dtype)) for dtype in (FLOAT, INT))
        numbers.room, kinds.room, numbers.shape, kinds.shape = (
            Room(e.prologue),
            Room(e.prologue),
            None,
            None,
        )
        c.pools[stream] = Pool(generator, numbers, kinds, c.world.value_of(CellType(0), stream))
    if type(c.pools[stream].generator) is not type(generator):
        raise Unsupported("draws from one stream through generators of two kinds")
    return c.pools[stream]


@functools.lru_cache(maxsize=256)
def _rehearsed(cls: type, kind: Kind) -> Any:
    """One draw from another generator, for its type or its error."""
    return getattr(cls(np.random.PCG64(0)), kind.name)(**dict(kind.parameters))


def _take(c: Context, generator: Any, kind: Kind, shape: tuple[int, ...] | None) -> Value:
    e, pool, count = c.e, _pool_of(c, generator), math.prod(shape or ())
    first = operators.folded(_rehearsed, type(generator), kind)
    dtype = FLOAT if isinstance(first, float) else INT
    if dtype == INT and any(x and abs(x) > _EXACT for _, x in kind.parameters):
        raise Unsupported("draws very large integers")
    if kind not in pool.known:
        pool.known.append(kind)
    c.effects += 1
    start = e.typed(c.fetch(pool.taken, None), INT)
    c.put(pool.taken, None, end := e.plus(start, count))
    rounds = [block.rounds for block in e.block.path if block.rounds is not None]
    e.check_room(pool.numbers.room, end, 0 if 0 in rounds else count * math.prod(rounds))  # type: ignore[arg-type]
    e.add("draw", None, param=(pool, kind, count))
    period = e.add("capacity", e.define(INT), param=(pool.kinds.room, 0))
    is_mixed = e.add("is_mixed", e.define(np.dtype(bool)), param=pool)

    def check_kind(i: Value) -> None:
        found = e.load(pool.kinds, e.apply("remainder", e.plus(start, i), period))
        e.check(
            e.apply("equal", found, pool.known.index(kind)),
            e.gap("draws numbers of several kinds in an order that changes"),
        )

    e.when(is_mixed, lambda: e.repeat("for", count, check_kind))
    drawn = arrays.converted(e, arrays.dense_view(e, pool.numbers, shape or (), start), dtype)
    return (
        drawn
        if shape is not None
        else arrays.element(e, drawn, ()).of_types(frozenset((type(first),)))
    )


def _shape(c: Context, size: Value) -> tuple[int, ...] | None:
    if size is None:
        return None
    shape = tuple(
        integer(c.e, n) for n in ([size] if is_integer(size) else operators.unpacked(c, size))
    )
    if not is_static(shape) or min(shape, default=0) < 0:
        raise Unsupported("draws a number of values that changes")
    return shape


def draw(
    c: Context, generator: Any, name: str, args: list[Value], kwargs: dict[str, Value]
) -> Value:
    tape = c.world.tape
    if (
        type(generator) not in (np.random.Generator, np.random.RandomState)
        or tape.open_regions & tape.mapped_regions
        or tape.mode.speculative
    ):
        raise Unsupported("draws random numbers where each run needs others")
    if name in _SHAPED and not kwargs:
        return _take(c, generator, Kind(_SHAPED[name]), _shape(c, tuple(args) or None))
    names = [
        x for x in (_FAMILIES[name][0] if name in _FAMILIES else _FIXED.get(name, "").split()) if x
    ] + ["size"]
    given = dict(zip(names, args)) | kwargs
    if (
        name not in (*_FAMILIES, *_FIXED)
        or len(given) < len(args) + len(kwargs)
        or not given.keys() <= set(names)
    ):
        raise Unsupported(f"draws by {name}")
    shape = _shape(c, given.pop("size", None))
    if name in _FIXED:
        if not is_constant(tuple(given.values())) or any(type(x) is tuple for x in given.values()):
            raise Unsupported(f"draws by {name} with parameters that change")
        return _take(
            c,
            generator,
            Kind("random" if name == "random_sample" else name, tuple(given.items())),
            shape,
        )
    (first, second), standard = _FAMILIES[name]
    location, scale = given.get(first or "", 0.0), given.get(second, 1.0)
    if not all(is_number(x) or (is_array(x) and is_static(x.shape)) for x in (location, scale)):
        raise Unsupported(f"draws by {name} with such parameters")
    if is_array(location) or is_array(scale):
        needed = arrays.broadcast_shapes(c.e, shape_of(location), shape_of(scale), shape or ())
        if shape not in (None, needed):
            raise Unsupported(f"draws by {name} with such parameters")
        shape = needed or shape
    location, scale = (
        c.kept(arrays.converted(c.e, x, FLOAT))
        if shape_of(x)
        else c.e.cast(arrays.element(c.e, x, ()), FLOAT)
        for x in (location, scale)
    )
    if name == "uniform":
        scale = c.kept(operators.numeric(c, np.subtract, [scale, location]))
    arrays.for_each(
        c.e, shape_of(scale), lambda index: _check_scale(c, arrays.element(c.e, scale, index))
    )
    result = operators.numeric(c, np.multiply, [scale, _take(c, generator, Kind(standard), shape)])
    result = result if first is None else operators.numeric(c, np.add, [location, result])
    result = operators.numeric(c, np.exp, [result]) if name == "lognormal" else result
    return result if type(result) is Lazy else result.of_types(frozenset((float,)))


def _check_scale(c: Context, scale: Value) -> None:
    scale = c.e.apply("stop_gradient", scale)
    c.e.check(c.e.apply("bitwise_and", c.e.apply("less_equal", 0.0, scale), c.e.is_finite(scale)))


def schedule_of(
    pool: Pool, block: Sequence[Instruction], literals: dict[int, Any]
) -> tuple[Schedule, Any]:
    """With the number of the kind of each draw in one round of it."""
    runs = [
        (kind, sum(size for _, size in group))
        for kind, group in itertools.groupby(
            pool.pattern_in(block, literals), key=lambda run: run[0]
        )
    ]
    runs = [run for run in runs if run[1]] or [(pool.known[0], 1)]
    numbers = [pool.known.index(kind) for kind, _ in runs]
    return Schedule(tuple(runs)), np.repeat(
        np.array(numbers, INT), [size for _, size in runs] if runs[1:] else 1
    )
