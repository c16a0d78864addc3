"""Ties inside a captured loop. Its code is made to count them, in one more output.

A run beside the point counts its own. If it has fewer, the step has parted some.
"""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import Source
from pyjdiff._ir.declarations import having, values_of
from pyjdiff._ir.nests.code import FULL, LOOPS, NONE, WRITES, Call, Code, Instruction, flattened
from pyjdiff._ir.nests.dependence import Edge, dependence_of, edges_of, smooth, spread
from pyjdiff._ir.program import IR, ArrayType, TupleType, holds_floats, statements_in

BOOL, INT, DOUBLE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
#: A comparison with a constant up to this size is taken for a test of "zero, but for rounding".
MAX_TOLERANCE = 1.0001e-4
#: The same for the first test of a loop, which cannot be a dead band or a threshold of the model.
MAX_TOLERANCE_OF_LOOPS = 1.0001e-2
#: Among many numbers some lie within a wider tolerance by chance, so those must be exactly zero.
MAX_TOLERANCE_OF_ARRAYS = 1.0001e-6
#: A bracket has closed if its margin is this share of what it was at first.
NARROWED = 1e-3
#: A margin has opened if the step multiplies it by this.
WIDENING = 10.0

_ORDERINGS, _COMPARISONS, _SIZES = having(compares="order"), having("compares"), having("norm")
_EXTREMES, _NESTING, _LOOPS = having("extreme"), values_of("runs"), having("loops")
_COPIES = ("load", "where", "cast")
#: Where a smooth function is singular its value is infinite, and only a comparison can hide that.
_SINGULAR = {op: x for op, x in values_of("singular").items() if op not in having("smooth")}


class Counts(enum.Enum):
    TIES = enum.auto()
    #: Tests that were within their tolerance; and in the next element, those that were near it.
    TOLERANCES = enum.auto()
    #: Loops that narrowed a bracket by this comparison.
    SEARCHES = enum.auto()


class Tally(NamedTuple):
    counts: Counts
    source: Source
    #: Its element of the last output.
    position: int
    is_equality: bool


def has_gaps(code: Code) -> bool:
    """Whether a run beside the point may stop where Python would not."""
    return any(x.op == "check" and x.param >= FULL for x in flattened(code.body))


def _set_anew(block: Sequence[Instruction]) -> set[int]:
    """The variables that the block always writes before it reads them, as nodes."""
    found, seen = set[int](), set[int]()
    for x in block:
        if x.op == "store" and len(x.args) == 1 and x.array not in seen:
            found.add(~x.array)
        seen.update(y.array for y in flattened([x]) if y.op in ("load", "accumulate"))
    return found


class _Counter:
    """`active` has a bit for each input that is differentiated."""

    def __init__(self, code: Code, active: int) -> None:
        self.code, self.dtypes, self.locals = code, list(code.dtypes), list(code.locals)
        self.defined = {x.result: x for x in flattened(code.body)}
        marks, edges = dependence_of(code).smoothly, smooth(list(edges_of(code, code.body)))
        self.active = {node for node, bits in marks.items() if bits & active}
        outputs = {~(len(code.inputs) + i): 1 for i in range(len(code.outputs))}
        self.useful = spread([Edge(b, a, True) for a, b, _ in reversed(edges)], outputs)
        #: The variables of each tally.
        self.tallies: dict[tuple[Counts, Source, bool], list[int]] = {}
        self.block: list[Instruction] = []
        self.source: Source = ("", 0)
        #: For each comparison that may narrow a bracket, the variable of its margin in this round.
        self.margins: dict[int, int] = {}

    def add(self, op: str, dtype: Any, *args: int, array: int = NONE, param: Any = None) -> int:
        self.dtypes += [dtype] * (dtype is not None)
        result = NONE if dtype is None else len(self.dtypes) - 1
        self.block.append(Instruction(op, result, args, array, param, (), self.source))
        return result

    def apply(self, op: str, *operands: int | float) -> int:
        """A float among the operands is a constant."""
        dtype = next((self.dtypes[x] for x in operands[op == "where" :] if type(x) is int), DOUBLE)
        args = [x if isinstance(x, int) else self.add("literal", dtype, param=x) for x in operands]
        return self.add(op, BOOL if op in _COMPARISONS else dtype, *args)

    def variable(self, dtype: Any) -> int:
        self.locals.append(ArrayType(dtype, ()))
        return len(self.code.inputs) + len(self.code.outputs) + len(self.locals)

    def count(self, counts: Counts, is_equality: bool, *flags: int) -> None:
        if (key := (counts, self.source, is_equality)) not in self.tallies:
            self.tallies[key] = [self.variable(INT) for _ in flags]
        for variable, flag in zip(self.tallies[key], flags):
            self.add("accumulate", None, self.add("cast", INT, flag), array=variable)

    def literal(self, value: int) -> Any:
        return self.defined[value].param if self.defined[value].op == "literal" else None

    def is_comparison(self, x: Instruction) -> bool:
        if x.op not in _COMPARISONS or x.args[0] == x.args[1] or self.active.isdisjoint(x.args):
            return False
        return all(self.literal(arg) not in (math.inf, -math.inf) for arg in x.args)

    def gap_of(self, x: Instruction) -> int | None:
        """What is zero where the instruction has a tie that may matter."""
        op, result, args = x[:3]
        if self.active.isdisjoint(args):
            return None
        if self.is_comparison(x) or (op in _EXTREMES and self.useful[result]):
            return self.apply("subtract", *args)
        if op == "sign" or (op == "cast" and self.dtypes[result] == BOOL):
            return args[0]
        if op in ("absolute", "hypot") and self.useful[result]:
            return result
        if op == "arctan2" and self.useful[result]:
            return self.apply("hypot", *args)
        if op not in _SINGULAR or not self.useful[result] or args[0] not in self.active:
            return None
        if op == "power" and (exponent := self.literal(args[1])) is not None and exponent % 1 == 0:
            return None
        at = float(_SINGULAR[op][1])
        return (
            self.apply("subtract", self.apply("absolute", args[0]), at)
            if at and self.dtypes[args[0]].kind == "f"
            else args[0]
        )

    def tolerance_in(self, x: Instruction) -> int | None:
        """Which operand of an ordering may be one."""
        is_size = [self.defined[arg].op in _SIZES for arg in x.args]
        for side, arg in enumerate(x.args):
            limit, (op, _, index, *_) = self.literal(arg), self.defined[arg]
            is_data = op == "load" and bool(index) and self.literal(index[0]) is None
            is_limit = (arg not in self.active and not is_data) or (
                is_size[1 - side] and not is_size[side]
            )
            if is_limit and (
                limit is None or 0 < min(abs(limit), abs(1 - abs(limit))) <= MAX_TOLERANCE_OF_LOOPS
            ):
                return side
        return None

    def count_tolerance(
        self, x: Instruction, side: int, loop: Instruction, rest: Sequence[Instruction]
    ) -> None:
        """A test that ends a loop matters only if it is within its tolerance at once."""
        most, first_round = MAX_TOLERANCE_OF_ARRAYS if loop.op == "each" else MAX_TOLERANCE, None
        decided = [y for y in rest if y.op == "if" and y.args == (x.result,)]
        if loop.array != NONE and any(
            y.op == "store" and y.array == loop.array for y in flattened(decided)
        ):
            if not any(
                y.result != NONE and y.result in self.active and y.op != "load"
                for y in flattened(rest)
            ):
                return  # the round has done its work already
            first_round = self.apply("equal", loop.result, self.add("literal", INT, param=0))
        starts_loop = any(
            y.op == "for" and y.array != NONE for z in decided for block in z.blocks for y in block
        )
        if (first_round is not None or starts_loop) and self.defined[x.args[1 - side]].op in _SIZES:
            most = MAX_TOLERANCE_OF_LOOPS
        if (limit := self.literal(x.args[side])) is not None and min(
            abs(limit), abs(1 - abs(limit))
        ) > most:
            return
        size = self.apply("absolute", x.args[side])
        is_near_one = self.apply(
            "bitwise_and", self.apply("less", 0.5, size), self.apply("less", size, 1.0)
        )
        centre = self.add("cast", self.dtypes[size], is_near_one)
        width = self.apply("absolute", self.apply("subtract", size, centre))
        is_small = self.apply(
            "bitwise_and", self.apply("less", 0.0, width), self.apply("less", width, most)
        )
        width = self.apply("where", is_small, width, -1.0)
        deviation = self.apply(
            "absolute", self.apply("subtract", self.apply("absolute", x.args[1 - side]), centre)
        )
        within = self.apply("less_equal", deviation, width)
        # The step may be too short to go far beyond a wide tolerance.
        near = self.apply(
            "less_equal",
            deviation,
            self.apply("multiply", width, WIDENING if most <= MAX_TOLERANCE else 0.1),
        )
        if first_round is not None:
            within, near = (self.apply("bitwise_and", flag, first_round) for flag in (within, near))
        self.count(Counts.TOLERANCES, False, within, near)

    def searches_in(self, loop: Instruction) -> Iterator[Instruction]:
        """The comparisons by which alone a variable of the loop follows a differentiated one."""
        body = list(flattened(loop.blocks[0]))
        inner = {y.result for x in body if x.op == "for" for y in flattened(x.blocks[0])}
        tests = [
            x
            for x in body
            if x.result not in inner
            and (
                (x.op in _ORDERINGS and self.is_comparison(x))
                or (x.op == "sign" and x.args[0] in self.active)
            )
        ]
        if not tests:
            return
        edges = list(edges_of(self.code, loop.blocks[0]))
        written = {~x.array for x in body if x.op in WRITES}
        given = {edge.source for edge in edges} & self.active - written - {
            x.result for x in body if x.result != NONE
        }
        bits = {
            node: 1 << i for i, node in enumerate((*given, *written, *(x.result for x in tests)))
        }
        at_all, smoothly, outside = (
            spread(edges, bits),
            spread(smooth(edges), bits),
            sum(bits[node] for node in given),
        )
        # A bracket is moved from where it was. What a switch sets anew, such as a rate, is none.
        sums = {
            x.result: smoothly[x.result] for x in body if x.result != NONE and x.op not in _COPIES
        }
        computed = spread(smooth(edges), sums)
        moved = {v for v in written if computed[v] & bits[v]} - _set_anew(loop.blocks[0])
        for x in tests:
            read = smoothly[x.args[0]] | smoothly[x.args[-1]]
            if any(
                read & bits[v] and at_all[v] & bits[x.result] and read & outside & ~smoothly[v]
                for v in moved
            ):
                yield x

    def loop(
        self,
        x: Instruction,
        body: list[Instruction],
        watched: list[Instruction],
        margins: list[int],
    ) -> None:
        """Add a loop with this `body`, and count it if its margins narrow a thousandfold."""
        pairs = [(self.variable(DOUBLE), self.variable(DOUBLE)) for _ in margins]
        for variable in (*margins, *(v for pair in pairs for v in pair)):
            self.add("store", None, self.add("literal", DOUBLE, param=0.0), array=variable)
        outer, self.block = self.block, body
        for margin, (widest, recent) in zip(margins, pairs):
            now, before = (self.add("load", DOUBLE, array=v) for v in (margin, recent))
            self.add(
                "store",
                None,
                self.apply("maximum", now, self.add("load", DOUBLE, array=widest)),
                array=widest,
            )
            blend = self.apply("add", now, self.apply("multiply", before, 0.25))
            self.add(
                "store",
                None,
                self.apply("where", self.apply("less", 0.0, now), blend, before),
                array=recent,
            )
            self.add("store", None, self.add("literal", DOUBLE, param=0.0), array=margin)
        self.block = outer
        self.block.append(x._replace(blocks=(tuple(body),)))
        for test, (widest, recent) in zip(watched, pairs):
            self.source = test.source
            limit = self.apply("multiply", self.add("load", DOUBLE, array=widest), 4 * NARROWED)
            self.count(
                Counts.SEARCHES,
                False,
                self.apply("less", self.add("load", DOUBLE, array=recent), limit),
            )

    def rewritten(
        self, block: Sequence[Instruction], loop: Instruction | None
    ) -> list[Instruction]:
        outer, self.block = self.block, []
        first_local = len(self.code.inputs) + len(self.code.outputs)
        for i, x in enumerate(block):
            # The new output moves the locals up.
            new = x._replace(array=x.array + (x.array >= first_local))
            if x.op == "call":
                new = new._replace(
                    param=Call(
                        x.param.program, tuple(a + (a >= first_local) for a in x.param.arrays)
                    )
                )
            if x.op in LOOPS:
                watched = list(self.searches_in(x)) if x.op != "each" else []
                margins = [
                    self.margins.setdefault(test.result, self.variable(DOUBLE)) for test in watched
                ]
                self.loop(new, self.rewritten(x.blocks[0], x), watched, margins)
                continue
            self.block.append(
                new._replace(blocks=tuple(tuple(self.rewritten(inner, loop)) for inner in x.blocks))
            )
            self.source = x.source
            if x.result == NONE or (gap := self.gap_of(x)) is None:
                continue
            zero = self.add("cast", self.dtypes[gap], self.add("literal", DOUBLE, param=0.0))
            self.count(
                Counts.TIES, x.op in _COMPARISONS - _ORDERINGS, self.apply("equal", gap, zero)
            )
            if x.result in self.margins:
                self.add(
                    "accumulate",
                    None,
                    self.add("cast", DOUBLE, self.apply("absolute", gap)),
                    array=self.margins[x.result],
                )
            if (
                loop
                and x.op in _ORDERINGS
                and self.dtypes[gap].kind == "f"
                and (side := self.tolerance_in(x)) is not None
            ):
                self.count_tolerance(x, side, loop, block[i + 1 :])
        found, self.block = self.block, outer
        return found


@functools.lru_cache(maxsize=256)
def _counting(code: Code, active: int) -> Code:
    counter, tallies, count = _Counter(code, active), list[Tally](), 0
    counter.block = counter.rewritten(code.body, None)
    for (counts, source, is_equality), variables in counter.tallies.items():
        tallies.append(Tally(counts, source, count, is_equality))
        for variable in variables:
            index, count = counter.add("literal", INT, param=count), count + 1
            counter.add(
                "store",
                None,
                counter.add("load", INT, array=variable),
                index,
                array=len(code.inputs) + len(code.outputs),
            )
    outputs = (*code.outputs, ArrayType(INT, (count,)))
    return (
        Code(
            code.inputs,
            outputs,
            tuple(counter.locals),
            tuple(counter.dtypes),
            tuple(counter.block),
            tuple(tallies),
        )
        if tallies
        else code
    )


def _find_active(program: IR, inputs: Sequence[bool], found: dict[Code, int]) -> None:
    """For the code of each nest, a bit for each input that a pullback around it differentiates."""
    given, active = iter(inputs), list[bool]()
    for statement in program.statements:
        op, args = statement[:2]
        flags = [arg >= 0 and active[arg] for arg in args]
        if op == "nest":
            found[statement.params[0]] = found.get(statement.params[0], 0) | sum(
                flag << i for i, flag in enumerate(flags)
            )
        elif op in _NESTING:
            inner = [any(flags)] * len(flags) if op in _LOOPS else flags[_NESTING[op] :]
            count = statement.param("count") if op == "pullback" else 0
            for part in statement.programs:
                _find_active(part, [True] * count + inner[count:], found)
        active.append(
            (next(given) if op == "input" else any(flags) and op != "stop_gradient")
            and holds_floats(statement.type)
        )


def _replaced(program: IR, codes: dict[Code, Code]) -> IR:
    statements = list(program.statements)
    for i, statement in enumerate(statements):
        if statement.op == "nest":
            code = codes.get(statement.params[0], statement.params[0])
            statements[i] = statement._replace(params=(code,), type=TupleType(code.outputs))
        elif statement.params and statement.op in _NESTING:
            statements[i] = statement._replace(
                params=tuple(_replaced(p, codes) if type(p) is IR else p for p in statement.params)
            )
    return IR(tuple(statements), program.output, program.output_type)


def with_tallies(program: IR) -> IR:
    """A loop outside a pullback counts too if it has the same code, so the two run as one."""
    if not any(statement.op == "nest" for statement in statements_in(program)):
        return program
    found: dict[Code, int] = {}
    _find_active(program, [False] * len(program.statements), found)
    codes = {
        code: _counting(code, active)
        for code, active in found.items()
        if active and not code.tallies
    }
    return _replaced(program, codes) if codes else program
