"""A program run at two points together: the one with the ties, and one a step away from it.

The second run can then tell which elements were tied, and take either run's decision for them and
for the others. With the first run's decisions it stays on one smooth piece of the function.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import (
    IR,
    ZERO,
    ArrayType,
    Statement,
    TupleType,
    Type,
    holds_floats,
    input_types,
)
from pyjdiff._ir.ties import conditions
from pyjdiff._ir.ties.building import BOOL, DOUBLE, NUMBER, Builder
from pyjdiff._ir.ties.sites import COMPARISONS, NESTING, SOLVERS, Place, Site
from pyjdiff._ir.ties.uses import Uses, live_statements

#: The sums that a paired program can return. `ALARM` is of the first point alone. `PARTED` counts
#: the ties that the step has broken, and `WIDENED` the narrow margins that it has opened. `LEVEL`
#: is a weighted sum of the values of the innermost differentiated functions, after the step, and
#: `SLOPES` the same of the functions that hold a derivative themselves.
ALARM, PARTED, WIDENED, LEVEL, SLOPES = "alarm", "parted", "widened", "level", "slopes"
#: Of the margins that are `WIDENED`, those that were within a tolerance.
EXCEEDED = "exceeded"

#: The rows of the switches, which have a column for each key: whether its sites are counted, and
#: whether they decide by the second point where they were tied, and where they were not.
COUNTED, AT_TIES, ELSEWHERE = range(3)

_EQUALITIES = having(compares="equality")


class Pair(NamedTuple):
    base: int
    moved: int


class Plan(NamedTuple):
    sites: dict[Place, Site]
    eager: bool
    sums: tuple[str, ...]
    #: The number of keys; or 0 for no switches, with all sites counted and deciding as at first.
    keys: int = 0

    @property
    def is_paired(self) -> bool:
        return self.sums != (ALARM,)

    @property
    def knobs(self) -> list[Type]:
        """The last inputs: the step, the mean of its direction, and the switches."""
        switches = [ArrayType(BOOL, (3, self.keys))] if self.keys else []
        return [NUMBER, NUMBER, *switches] if self.is_paired else []


class Pairing(Builder):
    """One program of the pair. Its `knobs` are set once it has its other inputs."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.knobs: list[int] = []
        self._sums: dict[str, int] = {}
        self._stops: int | None = None
        self._switches: dict[tuple[int, int], int] = {}

    def add(self, name: str, term: int) -> None:
        self._sums[name] = self.apply("add", self._sums[name], term) if name in self._sums else term

    def alarm(self, mask: int, weight: int) -> None:
        if weight == 2 and not self.type(mask).shape:  # long scalar loops are made of these
            self._stops = self.apply("bitwise_or", self._stops or mask, mask)
        else:
            term = self.total(mask)
            self.add(ALARM, term if weight == 1 else self.apply("add", term, term))

    def sums(self) -> list[int]:
        if self._stops is not None:
            self.add(ALARM, self.apply("where", self._stops, 2.0, 0.0))
            self._stops = None
        return [self._sums.get(name, self.literal(0.0)) for name in self.plan.sums]

    def switch(self, row: int, site: Site) -> int:
        if not self.plan.keys:
            return self.literal(row == COUNTED, BOOL)
        if (key := (row, site.key)) not in self._switches:
            params = key, (0, 0), ()
            self._switches[key] = self.emit("slice", self.knobs[2:], params, ArrayType(BOOL, ()))
        return self._switches[key]

    def _scattered(self, shape: tuple[int, ...], seed: int) -> int:
        """Numbers between -0.5 and 0.5, with no pattern that a program could share."""
        angles = self.apply("multiply", self.cast(self.iota(shape), DOUBLE), 1.618034)
        wave = self.apply("sin", self.apply("add", angles, seed))
        return self.apply("multiply", self.apply("sin", self.apply("multiply", wave, 977.0)), 0.5)

    def stepped(self, x: int, seed: float, mask: int | None) -> int:
        """`x` after the step, which is relative to each element that is not zero.

        A `mask`, of the type of `x`, is 1 for the parts that move and 0 for the others.
        """
        if isinstance(type_ := self.type(x), TupleType):
            masks = [None] * len(type_.elements) if mask is None else self.unpack(mask)
            parts = enumerate(self.unpack(x))
            return self.pack([self.stepped(part, 1.3 * seed + i, masks[i]) for i, part in parts])
        if type_.dtype.kind not in "fc":
            return x
        step, mean = self.knobs[:2]
        size = self.apply("absolute", self.emit("stop_gradient", [x], (), type_))
        is_usable = self.apply("bitwise_and", self.apply("less", 0.0, size), self.is_finite(size))
        parts_ = []
        for offset, part in ((0.37, "real"), (0.71, "imag"))[: 1 + (type_.dtype.kind == "c")]:
            noise = self._scattered(type_.shape, self.apply("add", mean, seed + offset))
            direction = self.apply("add", self.apply("add", noise, mean), self._margin(noise))
            change = self.cast(self.apply("multiply", direction, step), self.type(size).dtype)
            if mask is not None:
                share = self.apply(part, mask) if type_.dtype.kind == "c" else mask
                change = self.apply("multiply", change, share)
            parts_.append(self.apply("multiply", change, self.apply("where", is_usable, size, 1.0)))
        return self.apply("add", x, self.apply("complex", *parts_) if parts_[1:] else parts_[0])

    def _margin(self, noise: int) -> int:
        """Keeps every element of a direction away from zero."""
        return self.apply("where", self.apply("less", noise, 0.0), -0.2, 0.2)

    def add_level(self, name: str, result: Pair, cotangent: int | None) -> None:
        """It is NaN if the step has left the domain of an element that had a value."""
        weights = None if cotangent is None else self.leaves(cotangent)
        for i, (base, y) in enumerate(zip(*map(self.leaves, result))):
            if (kind := self.type(y).dtype.kind) not in "fc":
                continue
            has_left = self.apply(
                "bitwise_and", self.is_finite(base), self.apply("not_equal", y, y)
            )
            counts = self.apply("bitwise_or", self.is_finite(y), has_left)
            if weights is not None:
                counts = self.apply("bitwise_and", counts, self.apply("not_equal", weights[i], 0.0))
            if kind == "c":
                y = self.apply("add", self.apply("real", y), self.apply("imag", y))
            y = self.cast(self.apply("where", counts, y, 0.0), DOUBLE)
            noise = self._scattered(self.type(y).shape, self.literal(i + 0.5))
            self.add(name, self.total(self.apply("multiply", y, self.apply("add", noise, 1.0))))

    def inline(self, program: IR, inputs: Sequence[Pair], path: Place) -> Pair:
        """Both runs of `program`, without its guards."""
        base: list[int] = []
        moved: list[int] = []
        given, uses, units = iter(inputs), Uses(program, self.plan.eager), dict[Any, int]()
        kept_guards = (
            set() if self.plan.is_paired or len(path) > 1 else _guards_of_equalities(program)
        )
        for i, statement in enumerate(program.statements):
            self.source, place = statement.source, (*path, i)
            if statement.op == "input":
                pair = next(given)
            elif i not in uses.live or (statement.op == "guard" and i not in kept_guards):
                pair = Pair(ZERO, ZERO)
            elif statement.op in NESTING and (self.plan.is_paired or self._has_sites(place)):
                pair = self.nested(
                    statement, [Pair(base[a], moved[a]) for a in statement.args], place
                )
            elif not self.plan.is_paired:
                pair = Pair(*[self.copy(statement, base)] * 2)
            elif statement.op == "known":
                pair = Pair(self.copy(statement, base), moved[statement.args[0]])
            elif all(a == ZERO or base[a] == moved[a] for a in statement.args):
                pair = Pair(*[self.copy(statement, base)] * 2)
            else:
                pair = Pair(self.copy(statement, base), self.copy(statement, moved))
            if statement.op in SOLVERS and self._has_sites(place):
                self._visit_solver(
                    statement, [Pair(base[a], moved[a]) for a in statement.args], place
                )
            base.append(pair.base)
            moved.append(pair.moved)
            if statement.op == "nest":
                self._count_tallies(place, len(statement.param("code").tallies), pair)
            elif (site := self.plan.sites.get(place)) is not None:
                self._count(site, i, program, base, moved, units)
                if site.is_decision and statement.op in COMPARISONS:
                    moved[i] = base[i]
                elif self.plan.is_paired:
                    switches = self.switch(AT_TIES, site), self.switch(ELSEWHERE, site)
                    moved[i] = conditions.decided(self, site, i, base, moved, *switches)
        for term in units.values():
            self.add(ALARM, term)
        if program.output == ZERO:
            return Pair(*[self.zeros(program.output_type)] * 2)
        return Pair(base[program.output], moved[program.output])

    def _visit_solver(self, statement: Statement, operands: list[Pair], place: Place) -> None:
        """Count the ties of the solver's function, at a time and a state of no significance."""
        (own, states), program = SOLVERS[statement.op], statement.programs[0]
        shapes: Any = (type_[1] for type_ in input_types(program)[:states])  # type: ignore[misc]
        samples = (self.apply("add", self._scattered(s, self.literal(0.3)), 0.9) for s in shapes)
        self.inline(program, [*(Pair(x, x) for x in samples), *operands[own:]], (*place, 0))

    def _has_sites(self, place: Place) -> bool:
        return any(p[: len(place)] == place and s.can_alarm for p, s in self.plan.sites.items())

    def _count(
        self, site: Site, i: int, program: IR, base: list[int], moved: list[int], units: Any
    ) -> None:
        if not site.is_watched:
            return
        if ALARM in self.plan.sums:
            for mask, weight in conditions.near_alarms(self, site, i, program, base):
                self.alarm(mask, weight)
            if site.weight == 2:
                self.alarm(conditions.tied(self, site, i, base), 2)
            elif site.weight:
                term = self.total(mask := conditions.tied(self, site, i, base))
                if self.type(mask).shape and not site.counts_elements:
                    term = self.apply("minimum", term, 1.0)
                if site.unit is site and site not in units:
                    self.add(ALARM, term)
                else:
                    units[site.unit] = self.apply("maximum", term, units.get(site.unit, term))
        if PARTED in self.plan.sums:
            masks = [(PARTED, conditions.parted(self, site, i, base, moved))]
            masks += [(WIDENED, x) for x in conditions.widened(self, site, i, program, base, moved)]
            if EXCEEDED in self.plan.sums and site.tolerance is not None:
                masks.append((EXCEEDED, masks[1][1]))
            self._add_masks(site, masks)

    def _add_masks(self, site: Site, masks: Sequence[tuple[str, int]]) -> None:
        for name, mask in masks:
            if self.plan.keys:
                mask = self.apply("bitwise_and", mask, self.switch(COUNTED, site))
            self.add(name, self.total(mask))

    def _count_tallies(self, place: Place, count: int, nest: Pair) -> None:
        """A captured loop cannot be held to the first run's decisions, and always takes its own."""
        for site in filter(None, (self.plan.sites.get((*place, k)) for k in range(count))):
            tied, parted, widened = conditions.tallied(self, site, *nest)
            if ALARM in self.plan.sums:
                self.alarm(tied, 2)
            masks = [
                (PARTED, parted),
                (WIDENED, widened),
                *[(EXCEEDED, widened)] * (site.tolerance is not None),
            ]
            self._add_masks(site, [(name, mask) for name, mask in masks if name in self.plan.sums])

    def _body(self, program: IR, groups: Sequence[int], carries_sums: bool = False) -> Any:
        """A builder whose inputs are those of `program`, each group at both points in turn."""
        body, types, pairs = Pairing(self.plan), input_types(program), list[Pair]()
        body.source = self.source
        for number, size in enumerate((*groups, len(types) - sum(groups))):
            moved = body.inputs(types[:size])
            pairs += map(Pair, body.inputs(types[:size]) if self.plan.is_paired else moved, moved)
            types = types[size:]
            if carries_sums and number == 0:
                body._sums = dict(zip(self.plan.sums, body.inputs([NUMBER] * len(self.plan.sums))))
        body.knobs = body.inputs(self.plan.knobs)
        return body, pairs

    def _both(self, pairs: Sequence[Pair]) -> list[int]:
        return [p.moved for p in pairs] + [p.base for p in pairs if self.plan.is_paired]

    def _results(self, result: Pair) -> list[Pair]:
        moved = self.unpack(result.moved)
        return list(map(Pair, self.unpack(result.base) if self.plan.is_paired else moved, moved))

    def _take_sums(self, sums: Sequence[int]) -> None:
        for name, term in zip(self.plan.sums, sums, strict=True):
            self.add(name, self.total(term))

    def nested(self, statement: Statement, operands: list[Pair], place: Place) -> Pair:
        op, _, _, type_, _ = statement
        if op in ("call", "checkpoint"):
            return self.inline(statement.param("program"), operands, (*place, 0))
        plain = statement._replace(args=tuple(range(len(operands))))
        base = self.copy(plain, [pair.base for pair in operands])
        if op == "pullback":
            return Pair(base, self.pullback(statement, operands, place) or base)
        own = {"cond": self._cond, "batch": self._batch, "scan": self._scan}.get(op, self._while)
        moved = own(statement, operands, place)
        if not self.plan.is_paired:
            return Pair(base, base)
        return Pair(base, self.pack(moved) if isinstance(type_, TupleType) else moved[0])

    def pullback(
        self, statement: Statement, operands: list[Pair], place: Place, masks: Sequence[int] = ()
    ) -> int | None:
        """Add the sums of its program, and return the gradients after the step."""
        (program, count), (cotangent, *inputs) = statement.params, operands
        if self.plan.is_paired:
            seeds = (0.1 * len(place) + 2.9 * k for k in range(count))
            steps = zip(inputs, seeds, [*masks, *[None] * count])
            inputs[:count] = [Pair(x, self.stepped(y, seed, mask)) for (x, y), seed, mask in steps]
        result = self.inline(program, inputs, (*place, 0))
        if LEVEL in self.plan.sums:
            name = SLOPES if _differentiates(program) else LEVEL
            self.add_level(name, result, None if place else cotangent.base)
        if not self.plan.is_paired:
            return None
        body, pairs = self._body(program, [count])
        paired = body.finish(body.inline(program, pairs, (*place, 0)).moved)
        args = [cotangent.moved, *self._both(inputs[:count]), *self._both(inputs[count:])]
        return self.emit("pullback", [*args, *self.knobs], (paired, count), statement.type)

    def _cond(self, statement: Statement, operands: list[Pair], place: Place) -> list[int]:
        programs = []
        for number, program in enumerate(statement.params):
            body, pairs = self._body(program, [])
            results = body.unpack(body.inline(program, pairs, (*place, number)).moved)
            programs.append(body.finish(body.pack([*body.sums(), *results])))
        args = [operands[0].moved, *self._both(operands[1:]), *self.knobs]
        outputs = self.unpack(self.emit("cond", args, tuple(programs), programs[0].output_type))
        self._take_sums(outputs[: len(self.plan.sums)])
        return outputs[len(self.plan.sums) :]

    def _batch(self, statement: Statement, operands: list[Pair], place: Place) -> list[int]:
        program, count, size = statement.params
        body, pairs = self._body(program, [count])
        results = body.unpack(body.inline(program, pairs, (*place, 0)).moved)
        paired = body.finish(body.pack([*body.sums(), *results]))
        mapped = self._both(operands[:count])
        args = [*mapped, *self._both(operands[count:]), *self.knobs]
        type_ = TupleType(_stacked(body.type(paired.output).elements, size))
        outputs = self.unpack(self.emit("batch", args, (paired, len(mapped), size), type_))
        self._take_sums(outputs[: len(self.plan.sums)])
        return outputs[len(self.plan.sums) :]

    def _step(self, program: IR, groups: list[int], path: Place) -> tuple[IR, int]:
        """The body of a loop that also carries the sums, and the number of its carries."""
        body, pairs = self._body(program, groups, carries_sums=True)
        results = body._results(body.inline(program, pairs, path))
        carried = [*body._both(results[: groups[0]]), *body.sums()]
        rows = [pair.moved for pair in results[groups[0] :]]
        return body.finish(body.pack(carried + rows)), len(carried)

    def _scan(self, statement: Statement, operands: list[Pair], place: Place) -> list[int]:
        program, carries, sequences, steps, backwards = statement.params
        if not self.plan.is_paired:
            return self._stacking_scan(statement, operands, place)
        paired, carried = self._step(program, [carries, sequences], (*place, 0))
        rows = self._both(operands[carries : carries + sequences])
        args = [*self._both(operands[:carries]), *self.sums(), *rows]
        args += [*self._both(operands[carries + sequences :]), *self.knobs]
        types: Any = paired.output_type
        type_ = TupleType(types.elements[:carried] + _stacked(types.elements[carried:], steps))
        params = paired, carried, len(rows), steps, backwards
        outputs = self.unpack(self.emit("scan", args, params, type_))
        self._sums = dict(zip(self.plan.sums, outputs[carried - len(self.plan.sums) :]))
        return outputs[:carries] + outputs[carried:]

    def _stacking_scan(self, statement: Statement, operands: list[Pair], place: Place) -> list[int]:
        """With the same carries as the value's own scan, it runs as one with that."""
        program, carries, sequences, steps, backwards = statement.params
        body, pairs = self._body(program, [])
        results = body.unpack(body.inline(program, pairs, (*place, 0)).moved)
        counting = body.finish(body.pack([*results[:carries], *body.sums()]))
        types = body.type(counting.output).elements
        type_ = TupleType(types[:carries] + _stacked(types[carries:], steps))
        params = counting, carries, sequences, steps, backwards
        outputs = self.unpack(self.emit("scan", self._both(operands), params, type_))
        self._take_sums(outputs[carries:])
        return []

    def _while(self, statement: Statement, operands: list[Pair], place: Place) -> list[int]:
        test, program = statement.params
        carries = len(program.output_type.elements)
        # Every loop that converges ends on a narrow margin, so only its first test is counted.
        self.inline(test, operands, (*place, 0))
        verdict, pairs = self._body(test, [carries], carries_sums=True)
        paired_test = verdict.finish(verdict.inline(test, pairs, (*place, 0)).moved)
        paired, carried = self._step(program, [carries], (*place, 1))
        args = [*self._both(operands[:carries]), *self.sums()]
        args += [*self._both(operands[carries:]), *self.knobs]
        packed = self.emit("while_loop", args, (paired_test, paired), paired.output_type)
        outputs = self.unpack(packed)
        self._sums = dict(zip(self.plan.sums, outputs[carried - len(self.plan.sums) :]))
        return outputs[:carries]


def _guards_of_equalities(program: IR) -> set[int]:
    """Where NumPy found a tie and Julia rounds otherwise, these stop what the alarm would miss."""
    found, statements = set[int](), program.statements
    for i, (op, args, _, type_, _) in enumerate(statements):
        equates = (
            op in _EQUALITIES and args[0] != args[1] and holds_floats(statements[args[0]].type)
        )
        if equates or not (found.isdisjoint(args) or holds_floats(type_)):
            found.add(i)
    return found


def _stacked(types: Sequence[Any], size: int) -> tuple[Type, ...]:
    return tuple(type_._replace(shape=(size, *type_.shape)) for type_ in types)


def _differentiates(program: IR) -> bool:
    live = map(program.statements.__getitem__, live_statements(program) - {ZERO})
    inner = (s for s in live if s.op in NESTING)
    return any(s.op == "pullback" or any(map(_differentiates, s.programs)) for s in inner)


def paired_program(pullback: Statement, types: Sequence[Type], plan: Plan, gradients: bool) -> IR:
    """From the operands of `pullback` and the knobs to the sums.

    With `gradients` it returns those too, and its last input masks the step.
    """
    builder = Pairing(plan)
    operands = [Pair(x, x) for x in builder.inputs(types)]
    builder.knobs = builder.inputs(plan.knobs)
    masks = builder.unpack(*builder.inputs([pullback.type])) if gradients else []
    moved = builder.pullback(pullback, operands, (), masks)
    results = builder.leaves(moved) if gradients and moved is not None else []
    return builder.finish(builder.pack([*builder.sums(), *results]))
