"""Finding the statements at which a tie could make a derivative wrong.

Most ties cannot. The branch that one `<` takes holds on a whole side of the point, so it has the
function's derivatives if there are any. The convention for `abs` or `maximum` is the mean of the
two sides, so it is right to first order. It takes two such ties that depend on the same variables,
or a second derivative, to go wrong. An `==` holds on no side, nor does `x * x <= 0`, and a root or
a logarithm has an infinite slope at zero, so those can go wrong alone.
"""

import enum
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._ir.declarations import PARAMS, having, values_of
from pyjdiff._ir.nests.dependence import dependence_of
from pyjdiff._ir.program import (
    IR,
    ZERO,
    ArrayType,
    Statement,
    Type,
    holds_floats,
    input_types,
    statements_in,
)
from pyjdiff._ir.ties.exits import ends_a_loop
from pyjdiff._ir.ties.tallies import MAX_TOLERANCE, MAX_TOLERANCE_OF_LOOPS, Counts, Tally, has_gaps
from pyjdiff._ir.ties.uses import Uses

#: The position of a statement, after those of the statements and parameters that hold its program.
Place = tuple[int, ...]

ORDERINGS, COMPARISONS = having(compares="order"), having("compares")
EXTREMES, SINGULAR, REDUCTIONS = values_of("extreme"), values_of("singular"), having("reduces")
_CANDIDATES, _OF_COMPLEX = having("compares", "extreme", "singular", "ties"), having("complex_ties")
#: For each solver, how many of its operands, and of its function's inputs, are not parameters.
SOLVERS = values_of("solves")
#: For each statement that runs programs on its operands, how many operands it keeps to itself.
NESTING = values_of("runs")
_ELEMENTWISE, _LOOPS, _TURNING, _SIZES = map(having, ("elementwise", "loops", "turns", "norm"))
#: Each element of the result is one of the operand, and none is repeated.
_VIEWS = having("view", "alias") - {"broadcast_to"}
_KEEPING_SIGNS = _VIEWS | {"multiply", "negative"}
_GATHERING = having("view", "alias", "copies")
#: No element of the operands reaches two of the result.
_KEEPING_APART = having("reduces", "copies") - having("indexes")

#: A comparison that one line makes this often may be narrowing a bracket.
_MIN_ROUNDS = 6
#: A bracket is down to rounding after about this many rounds.
_MAX_ROUNDS = 200
#: An `argmin` of this many numbers may be a search on a grid.
_MIN_GRID = 32


class Kind(enum.Enum):
    #: Two-sided, with the mean of the sides as its convention.
    KINK = enum.auto()
    #: A tie goes to one side.
    ORDER = enum.auto()
    #: What runs at a tie runs nowhere near it.
    POINT = enum.auto()
    #: Python tests for NaN or infinity, which a tie before it may have made.
    FINITE = enum.auto()


@dataclass(eq=False)
class Site:
    statement: Statement
    #: Of its operands.
    dtype: Any
    kind: Kind
    #: How many derivatives are taken of it.
    order: int
    roots: int
    is_decision: bool
    in_loop: bool
    follows_kink: bool
    #: Whether its operands may jump at an earlier tie.
    follows_jump: bool
    #: Whether its elements can be moved independently.
    is_free: bool
    #: Whether its sides may meet without crossing, so that the tie's branch holds on no side.
    may_touch: bool
    #: 1 if it chooses the larger of its operands, and -1 if the smaller.
    sense: int = 0
    #: The extremes that it takes the extreme of, and whether anything else reads its own.
    feeders: list["Site"] = field(default_factory=list)
    leaks: bool = False
    #: What a tie here adds to the alarm, which goes off at 2. Sites of one `unit` add it only once.
    weight: int = 0
    unit: "Site | None" = None
    counts_elements: bool = False
    #: Whether it shares variables with a site that can set the alarm off.
    is_watched: bool = False
    #: For the upper bound of a `clip`, the position of the lower one.
    lower_bound: int | None = None
    #: Which operand may be a tolerance.
    tolerance: int | None = None
    max_tolerance: float = MAX_TOLERANCE
    #: If it may end a loop, the positions of the two such tests before it.
    earlier: tuple[int, ...] = ()
    #: The positions of all the comparisons of its line, if they may be narrowing a bracket.
    rounds: tuple[int, ...] = ()
    in_short_loop: bool = False
    #: Among how many outcomes it chooses: an `argmin`, an `argsort` or a comparison with a grid.
    choices: int = 0
    is_search: bool = False
    #: If it stands for the ties of one line in a captured loop, their count; and whether a run of
    #: that loop may stop where Python would not.
    tally: Tally | None = None
    has_gaps: bool = False
    #: Sites with one key are resolved alike.
    key: int = 0

    @property
    def may_narrow(self) -> bool:
        return bool(self.rounds) or self.in_short_loop or self.is_search

    @property
    def can_alarm(self) -> bool:
        has_limits = self.tolerance is not None or self.lower_bound is not None
        return bool(self.weight) or has_limits or self.may_narrow


#: What is known of a sign. The root of a sum of squares has the kink of a norm.
_ANY, _NOT_NEGATIVE, _SQUARES, _POSITIVE = range(4)


class _Fact(NamedTuple):
    """What is known of an array without its values."""

    #: A bit for each enclosing pullback whose variables it depends on.
    levels: int = 0
    #: A bit for each variable that it depends on.
    roots: int = 0
    follows_kink: bool = False
    follows_jump: bool = False
    sign: int = _ANY
    is_free: bool = False
    is_variable: bool = False
    #: The sites whose chosen elements it holds.
    extremes: tuple[Site, ...] = ()
    #: Whether it may touch a value without crossing it, as a square does zero.
    may_touch: bool = False


#: A `_Fact`, or for a tuple a list.
Facts = Any
_CONSTANT = _Fact()


def _leaves(facts: Facts) -> list[_Fact]:
    return [x for part in facts for x in _leaves(part)] if type(facts) is list else [facts]


def _joined(facts: list[_Fact]) -> _Fact:
    levels = roots = 0
    kink = jump = False
    for fact in facts:
        levels, roots = levels | fact.levels, roots | fact.roots
        kink, jump = kink or fact.follows_kink, jump or fact.follows_jump
    return _Fact(levels, roots, kink, jump) if levels or jump else _CONSTANT


def _spread(fact: _Fact, type_: Type) -> Facts:
    if not isinstance(type_, ArrayType):
        return [_spread(fact, element) for element in type_.elements]
    return fact if type_.dtype.kind in "fc" else _Fact(follows_jump=fact.follows_jump)


def _sign(statement: Statement, facts: list[_Fact]) -> int:
    op, args, _, type_, _ = statement
    if not isinstance(type_, ArrayType) or type_.dtype.kind != "f":
        return _ANY
    if op == "exp" or (op == "literal" and statement.param("value") > 0):
        return _POSITIVE
    if op == "multiply" and args[0] == args[1]:
        return max(facts[0].sign, _SQUARES)
    if op == "absolute":
        return max(facts[0].sign, _NOT_NEGATIVE)
    signs = [fact.sign for fact in facts]
    if op in _VIEWS or op in ("reduce_sum", "broadcast_to"):
        return signs[0]
    if op == "add":
        return _POSITIVE if min(signs) and _POSITIVE in signs else min(signs)
    if op == "multiply" or (op == "divide" and signs[1] == _POSITIVE):
        return min(signs)
    return _POSITIVE if op == "sqrt" and _POSITIVE in signs else _ANY


def _flow(statement: Statement, facts: list[_Fact], statements: tuple[Statement, ...]) -> _Fact:
    """The facts of an array that a primitive computes."""
    op, sign, fact = statement.op, _sign(statement, facts), _joined(facts)
    if not fact.levels or op == "stop_gradient" or not holds_floats(statement.type):
        return _Fact(follows_jump=fact.follows_jump, sign=sign)
    if op in _VIEWS:
        return facts[0]._replace(sign=sign)
    moving = [x for x in facts if x.levels]
    weights = [x for x in moving if x.is_variable]
    if op in ("matmul", "convolve") and len(moving) == 2 and len(weights) == 1:
        # A layer's own weights move its ties without moving those of the layers before it.
        # Where its input is zero they move nothing, so only a bias frees its elements.
        return _Fact(fact.levels, weights[0].roots, False, fact.follows_jump, sign)
    if op in _ELEMENTWISE:
        alike = (statements[a].type[1] == statement.type[1] for a in statement.args)  # type: ignore[misc]
        is_free = any(x.is_free and same for x, same in zip(facts, alike))
        is_free = is_free or (op == "add" and bool(weights))
    elif op == "convolve":
        is_free = bool(weights)
    else:
        is_free = len(moving) == 1 and moving[0].is_free and op in _KEEPING_APART
    extremes = tuple({s for x in moving for s in x.extremes}) if op in _GATHERING else ()
    touches = [x.may_touch for x in moving]
    may_touch = all(touches) if op in ("add", "subtract") else any(touches)
    may_touch |= op in _TURNING or (op in ("multiply", "matmul") and len(moving) == 2)
    return _Fact(*fact[:4], sign, is_free, False, extremes, may_touch)


class _Scope(NamedTuple):
    path: Place
    #: How many pullbacks enclose it.
    depth: int
    #: The most steps that a loop around it may take, or 0 outside loops.
    steps: int
    #: Whether Python could branch on its values.
    is_plain: bool
    #: Whether it is the test of a `while_loop`.
    is_test: bool = False


class _Search:
    def __init__(self, eager: bool) -> None:
        self.eager = eager
        self.sites: dict[Place, Site] = {}
        self._bits = (1 << n for n in itertools.count())

    def variable(self, facts: Facts, depth: int) -> Facts:
        if type(facts) is list:
            return [self.variable(part, depth) for part in facts]
        fields = facts.levels | 1 << depth, facts.roots | next(self._bits)
        return _Fact(*fields, facts.follows_kink, facts.follows_jump, _ANY, True, True)

    def pullback(self, statement: Statement, operands: list[Facts], scope: _Scope) -> None:
        program, count = statement.params
        inputs = [self.variable(x, scope.depth) for x in operands[:count]] + operands[count:]
        before = len(self.sites)
        result = self.walk(program, inputs, scope._replace(depth=scope.depth + 1))
        if not any(fact.levels >> scope.depth for fact in _leaves(result)):
            for site in list(self.sites.values())[before:]:  # nothing but comparisons lead here
                site.is_search |= site.may_narrow or site.choices >= _MIN_GRID

    def nested(self, statement: Statement, operands: list[Facts], scope: _Scope) -> Facts:
        op, _, _, type_, _ = statement
        whole, inputs = _joined(_leaves(operands)), operands[NESTING[op] :]
        before = len(self.sites)
        if op == "pullback":
            self.pullback(statement, inputs, scope._replace(path=(*scope.path, 0)))
        else:
            if op in _LOOPS:
                carries = statement.param("carries") if op == "scan" else len(type_.elements)  # type: ignore[union-attr]
                steps = statement.param("steps") if op == "scan" else 1
                types = input_types(statement.param("body"))
                carried = whole._replace(follows_kink=True, follows_jump=True)
                inputs[:carries] = [_spread(carried, t) for t in types[:carries]]
                scope = scope._replace(steps=max(scope.steps, steps), is_plain=False)
            if op == "cond":
                jumps = operands[0].follows_jump
                inputs = [x._replace(follows_jump=x.follows_jump or jumps) for x in inputs]
            for number, program in enumerate(statement.programs):
                is_test = op == "while_loop" and number == 0
                inner = scope._replace(path=(*scope.path, number), is_test=is_test)
                result = self.walk(program, inputs, inner)
            if "program" in PARAMS[op]:  # it runs that one, once
                return result
        if len(self.sites) > before:
            whole = whole._replace(follows_kink=True, follows_jump=True)
        return _spread(whole, type_)

    def nest(self, i: int, uses: Uses, operands: list[_Fact], scope: _Scope) -> Facts:
        statement, whole = uses.statements[i], _joined(operands)
        code = statement.param("code")
        # Every loop has a guard on its first output, which decides nothing.
        read = (r for r in uses.readers[i] if uses.statements[r].params != (0,))
        is_decision = has_gaps(code) or (scope.is_plain and not uses.decisions.isdisjoint(read))
        for number, tally in enumerate(code.tallies if whole.levels else ()):
            shown = statement._replace(
                op="equal" if tally.is_equality else "less", source=tally.source
            )
            dtype = min(
                (t.dtype for t in code.inputs if t.dtype.kind in "fc"),
                key=lambda d: np.finfo(d).bits,
            )
            kind = Kind.POINT if tally.is_equality else Kind.ORDER
            site = Site(
                shown,
                dtype,
                kind,
                whole.levels.bit_count(),
                whole.roots,
                is_decision,
                True,
                True,
                False,
                False,
                True,
            )
            site.tally, site.has_gaps, site.choices = tally, has_gaps(code), _MIN_GRID
            site.is_search = tally.counts is Counts.SEARCHES
            site.tolerance = 0 if tally.counts is Counts.TOLERANCES else None
            self.sites[*scope.path, i, number] = site
        marks = dependence_of(code).smoothly
        sources = (
            [x for k, x in enumerate(operands) if marks[~(len(operands) + n)] >> k & 1]
            for n in range(len(code.outputs))
        )
        facts = (_joined(found)._replace(follows_kink=True, follows_jump=True) for found in sources)
        return list(map(_spread, facts, code.outputs))

    def walk(self, program: IR, inputs: list[Facts], scope: _Scope) -> Facts:
        statements, uses, given = (
            program.statements,
            Uses(program, self.eager and scope.is_plain),
            iter(inputs),
        )
        reading = _Reading(uses, scope)
        facts: list[Facts] = []
        for i, statement in enumerate(statements):
            op, args, _, type_, _ = statement
            operands = [_CONSTANT if a == ZERO else facts[a] for a in args]
            if op == "input":
                fact = next(given)
            elif i not in uses.live or i in uses.ruled:
                fact = _spread(_CONSTANT, type_)
            elif op == "tuple":
                parts = zip(args, operands, type_.elements)  # type: ignore[union-attr]
                fact = [_spread(x, t) if a == ZERO else x for a, x, t in parts]
            elif op == "getindex":
                fact = operands[0][statement.param("index")]
            elif op == "identity":
                fact = operands[0]
            elif op == "nest":
                fact = self.nest(i, uses, operands, scope)
            elif op in NESTING:
                fact = self.nested(statement, operands, scope._replace(path=(*scope.path, i)))
            elif not isinstance(type_, ArrayType):
                if op in SOLVERS:  # only the ties that hold all through the solve matter
                    own, states = SOLVERS[op]
                    inner = scope._replace(path=(*scope.path, i, 0), is_plain=False)
                    self.walk(statement.programs[0], [_CONSTANT] * states + operands[own:], inner)
                fact = _spread(_joined(_leaves(operands)), type_)
            else:
                leaves = _leaves(operands)
                fact = reading.read(i, leaves, _flow(statement, leaves, statements))
            facts.append(fact)
        result = facts[program.output] if program.output != ZERO else None
        for fact in _leaves(result or []):
            for site in fact.extremes:
                site.leaks = True
        self.sites.update(((*scope.path, i), site) for i, site in reading.finish().items())
        return _spread(_CONSTANT, program.output_type) if result is None else result


class _Reading:
    """The sites of one program, without those of the programs in it."""

    def __init__(self, uses: Uses, scope: _Scope) -> None:
        self.uses, self.scope, self.statements = uses, scope, uses.statements
        self.sites: dict[int, Site] = {}
        #: For a `where` that chooses between the operands of a comparison, that comparison.
        self.choices: dict[int, Site] = {}
        self.cells: dict[Any, int] = defaultdict(lambda: 1)
        self.firsts: dict[Any, Site] = {}
        #: The positions of each comparison that may end a loop.
        self.exits: dict[Any, list[int]] = defaultdict(list)
        self.ends_a_loop = functools.cache(ends_a_loop)
        self.lines: dict[Any, list[int]] = defaultdict(list)

    def read(self, i: int, operands: list[_Fact], fact: _Fact) -> _Fact:
        """Note the statement at `i` if it is a site, and complete the `fact` of its result."""
        op, whole = self.statements[i].op, _joined(operands)
        if not whole.levels:
            return fact
        site = self._site(i, operands, whole) if op in _CANDIDATES else None
        chooser = self.choices.get(i, site)
        if op not in _GATHERING and (holds_floats(self.statements[i].type)):
            for feeder in (s for x in operands for s in x.extremes):
                if chooser is not None and chooser.sense == feeder.sense:
                    chooser.feeders.append(feeder)
                else:
                    feeder.leaks = True
        if site is not None:
            self.sites[i] = site
        if chooser is None:
            return fact
        jumps = fact.follows_jump or (chooser.kind is not Kind.KINK and not chooser.sense)
        extremes = (chooser,) if chooser.sense and fact.levels else ()
        if chooser.sense > 0 and any(x.sign == _POSITIVE for x in operands):
            fact = fact._replace(sign=_POSITIVE)
        return fact._replace(follows_kink=True, follows_jump=jumps, extremes=extremes)

    def _kind(self, i: int, operands: list[_Fact]) -> Kind | None:
        op, args, _, type_, _ = self.statements[i]
        given: Any = self.statements[args[0]].type
        if 0 in given.shape or (given.dtype.kind == "c" and op not in _OF_COMPLEX):
            return None
        if op in COMPARISONS:
            if args[0] == args[1] or any(map(self._is_infinite, args)):
                is_decision = i in self.uses.decisions and any(x.follows_jump for x in operands)
                return Kind.FINITE if is_decision else None
            if self._peak_in(args):
                return None
            return Kind.ORDER if op in ORDERINGS else Kind.POINT
        if op == "argsort":
            return Kind.ORDER if given.shape[-1] > 1 else None
        if op == "cast":
            return Kind.POINT if type_.dtype.kind == "b" else None  # type: ignore[union-attr]
        if op in REDUCTIONS and self._is_located(i):
            return Kind.ORDER
        if op == "sign" and any(self._tests_of(i)):
            return Kind.POINT
        if i not in self.uses.reached or (op == "reduce_max" and self.uses.cancels(i)):
            return None
        if op in SINGULAR:
            operand = operands[SINGULAR[op][0]]
            is_safe = operand.sign == _POSITIVE and SINGULAR[op][1] <= 0
            if not operand.levels or is_safe or (op == "power" and self._is_whole(args[1])):
                return None
            return Kind.KINK if op == "sqrt" and operand.sign == _SQUARES else Kind.POINT
        return Kind.POINT if op in ("sign", "arctan2") else Kind.KINK

    def _literal(self, position: int) -> Any:
        statement = self.statements[position]
        return statement.param("value") if statement.op == "literal" else None

    def _is_infinite(self, position: int) -> bool:
        return self._literal(position) in (math.inf, -math.inf)

    def _is_whole(self, position: int) -> bool:
        return (value := self._literal(position)) is not None and value >= 0 and value % 1 == 0

    def _base(self, position: int) -> int:
        while self.statements[position].op == "reshape":
            position = self.statements[position].args[0]
        return position

    def _peak_in(self, args: tuple[int, ...]) -> bool:
        """Whether these are an array and its own extreme, whose ties are those of the extreme."""
        pairs = ((self.statements[self._base(a)], b) for a, b in (args, args[::-1]))
        return any(s.op in EXTREMES and s.args == (b,) for s, b in pairs)

    def _locators(self, i: int) -> Iterator[int]:
        for reader in self.uses.readers[i]:
            op, args, _, _, _ = self.statements[reader]
            if op == "reshape":
                yield from self._locators(reader)
            elif op in COMPARISONS and self._peak_in(args):
                yield reader

    def _is_located(self, i: int) -> bool:
        """Whether the program asks where this extreme is, as `argmax` does."""
        return any(reader in self.uses.live for reader in self._locators(i))

    def _site(self, i: int, operands: list[_Fact], whole: _Fact) -> Site | None:
        if (kind := self._kind(i, operands)) is None:
            return None
        op, args, _, type_, source = statement = self.statements[i]
        is_located = kind is Kind.ORDER and op in EXTREMES
        outlets = self._locators(i) if is_located else self._tests_of(i) if op == "sign" else [i]
        site = Site(
            statement,
            self.statements[args[0]].type[0],
            kind,
            whole.levels.bit_count(),
            whole.roots,
            self.scope.is_plain and not self.uses.decisions.isdisjoint(outlets),
            self.scope.steps > 0,
            whole.follows_kink,
            whole.follows_jump,
            any(x.is_free for x in operands),
            op in ORDERINGS and all(x.may_touch for x in operands if x.levels),
            0 if is_located else EXTREMES.get(op, 0),
        )
        if is_located:
            size, count = (math.prod(t[1]) for t in (self.statements[args[0]].type, type_))  # type: ignore[misc]
            site.choices = size // count
            if count == 1:  # each round may search the best cell of the one before
                site.choices = self.cells[source] = min(self.cells[source] * size, _MIN_GRID)
            if count == 1 and size >= _MIN_GRID and args[0] not in self.uses.reached:
                # With many at once, or with stop_gradient, it is rather a choice from a codebook.
                is_alone = len(self.scope.path) == 1
                site.is_search = is_alone and all(s.op != "stop_gradient" for s in self.statements)
            site.is_free = True
        elif op == "sign" and site.dtype.kind == "f":
            self._note_round(i, site, (source, op))
        elif op == "argsort":
            site.choices = type_[1][-1]  # type: ignore[misc]
        elif op == "minimum" and self.statements[args[0]].op == "maximum":
            lower = self.statements[args[0]].args[1]
            if self.uses.readers[args[0]] == [i] and args[0] in self.sites:
                # The two bounds of a clip tie at one element only if they are equal.
                site.lower_bound, site.follows_kink = lower, self.sites[args[0]].follows_kink
        elif op in ORDERINGS and kind is Kind.ORDER:
            if (first := self.firsts.setdefault((op, args), site)) is not site:
                site.feeders.append(first)  # the same comparison again, which takes the same side
            self._read_ordering(i, site, operands)
            in_table = self._minds_nans(args, source)
            moving = [self.statements[a].type for a, x in zip(args, operands) if x.levels]
            if all(math.prod(t[1]) == 1 for t in moving):  # type: ignore[misc]
                site.choices = _MIN_GRID if in_table else math.prod(type_[1])  # type: ignore[misc]
            if site.earlier and site.tolerance is not None and self._is_size(args, site.tolerance):
                # Every loop that converges narrows this margin, which says nothing of its gradient.
                site.choices = self.cells[source] = min(2 * self.cells[source], _MIN_GRID)
            elif not site.sense and not in_table:
                self._note_round(i, site, (source, op, *[x.levels > 0 for x in operands]))
        return site

    def _is_size(self, args: tuple[int, ...], limit: int) -> bool:
        return self.statements[args[1 - limit]].op in _SIZES

    def _note_round(self, i: int, site: Site, line: Any) -> None:
        self.lines[line].append(i)
        site.in_short_loop = 0 < self.scope.steps <= _MAX_ROUNDS

    def _tests_of(self, sign: int, reach: int = 3) -> Iterator[int]:
        """The comparisons of this sign, or of its product with another."""
        for reader in self.uses.readers[sign]:
            if (op := self.statements[reader].op) in COMPARISONS:
                yield reader
            elif op in _KEEPING_SIGNS and reach:
                yield from self._tests_of(reader, reach - 1)

    def _read_ordering(self, i: int, site: Site, operands: list[_Fact]) -> None:
        args, readers = self.statements[i].args, self.uses.readers
        for reader in min(readers[args[0]], readers[args[1]], key=len):
            op, chosen, _, _, _ = self.statements[reader]
            if reader > i and op == "where" and chosen[1:] in (args, args[::-1]):
                self.choices[reader], site.sense = site, -1 if chosen[1:] == args else 1
                return
        sizes = [self.statements[a].op in _SIZES for a in args]
        source = self.statements[i].source
        if self.scope.is_test or (site.is_decision and self.ends_a_loop(source)):
            earlier = self.exits[source, *sizes, *[x.levels > 0 for x in operands]]
            site.earlier = tuple(earlier[-2:])
            earlier.append(i)
            if any(sizes) and not site.earlier:
                site.max_tolerance = MAX_TOLERANCE_OF_LOOPS
        for side in (0, 1):
            if not operands[side].levels or (sizes[1 - side] and not sizes[side]):
                limit = self._literal(args[side])
                if limit is None or 0 < min(abs(limit), 1 - abs(limit)) <= site.max_tolerance:
                    site.tolerance = side

    def _minds_nans(self, args: tuple[int, ...], source: Any) -> bool:
        """The comparisons of a binary search in a table do, and those of a bisection do not."""
        readers = (self.statements[r] for a in args for r in self.uses.readers[a][-8:])
        return any(s.op == "not_equal" and len({*s.args}) == 1 and s[4] == source for s in readers)

    def finish(self) -> dict[int, Site]:
        for positions in self.lines.values():
            if len(positions) >= _MIN_ROUNDS:
                rounds = (*positions[:2], *positions[2:][-_MAX_ROUNDS:])
                for i in rounds:
                    self.sites[i].rounds = rounds
        return self.sites


def _fails_alone(site: Site) -> bool:
    if site.kind is Kind.ORDER:
        return site.may_touch and (site.order > 1 or not site.sense)
    return site.kind is Kind.POINT or (site.kind is Kind.KINK and site.order > 1)


def _weigh(sites: list[Site]) -> None:
    """Give a weight to each site whose ties need watching."""
    groups: dict[int, list[Site]] = {}
    for site in reversed(sites):
        # The extreme of extremes is one convex function, whose convention is a subgradient.
        site.unit = site.unit or site
        for feeder in site.feeders:
            is_repeated = feeder.statement[:2] == site.statement[:2]
            if (is_repeated or not feeder.leaks) and feeder.unit is None:
                feeder.unit = site.unit
        roots, members = site.roots, [site]
        for other in [other for other in groups if other & roots]:
            roots |= other
            members, more = sorted((members, groups.pop(other)), key=len, reverse=True)
            members += more
        groups[roots] = members
    for members in groups.values():
        sided = [site for site in members if site.kind in (Kind.KINK, Kind.ORDER)]
        units: dict[Site | None, int] = defaultdict(int)
        for site in sided:
            units[site.unit] += 1
        are_many = len(units) > 1 or any(site.in_loop for site in sided)
        may_cancel = are_many and any(
            site.kind is Kind.ORDER or site.follows_kink or site.statement.op in REDUCTIONS
            for site in sided
        )
        for site in members:
            site.counts_elements = (
                site.kind is Kind.ORDER and not site.is_free and units[site.unit] == 1
            )
            if _fails_alone(site):
                site.weight = 2
            elif site.kind is not Kind.FINITE and (may_cancel or site.counts_elements):
                site.weight = 1
        if any(site.can_alarm for site in members):
            for site in members:
                site.is_watched = True


def _assign_keys(sites: list[Site]) -> None:
    """A key for each watched site, or if they are many, for each line's sites of one sort."""
    are_few, keys = sum(site.is_watched for site in sites) <= 16, dict[Any, int]()
    for site in sites:
        op, _, _, _, source = site.statement
        sort = source, op, site.is_decision, site.follows_jump, site.may_narrow
        name = (site if are_few else sort) if site.is_watched else site.follows_jump
        site.key = keys.setdefault(name, len(keys))


def find_sites(pullback: Statement, eager: bool) -> dict[Place, Site]:
    """The sites in the program of a `pullback` statement; or none, if none needs watching."""
    program = pullback.param("program")
    if not any(
        statement.op in _CANDIDATES or statement.op == "nest"
        for statement in statements_in(program)
    ):
        return {}
    inputs = [_spread(_CONSTANT, type_) for type_ in input_types(program)]
    search = _Search(eager)
    search.pullback(pullback, inputs, _Scope((0,), 0, 0, True))
    sites = list(search.sites.values())
    _weigh(sites)
    _assign_keys(sites)
    return search.sites if any(site.can_alarm for site in sites) else {}
