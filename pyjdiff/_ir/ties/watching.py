"""Guards that stop a program at a tie that could make one of its gradients wrong."""

from pathlib import PurePath

from pyjdiff._base.errors import GuardFailed
from pyjdiff._ir.program import IR, NOTHING, ZERO, Statement, Type, leaf_types
from pyjdiff._ir.ties.building import BOOL, Builder
from pyjdiff._ir.ties.limits import MEANS, WIDE_STEP, Precision, precision_of
from pyjdiff._ir.ties.pairing import ALARM, PARTED, WIDENED, Plan, paired_program
from pyjdiff._ir.ties.sites import NESTING, Place, Site, find_sites
from pyjdiff._ir.ties.uses import live_statements

#: The file of an alarm's guard, by which its failure is told from that of a branch.
_ALARM = "a tie, which pjd.jit would resolve, at or after "


def is_alarm(failure: GuardFailed) -> bool:
    return _ALARM in str(failure)


def precision_at(pullback: Statement, sites: dict[Place, Site]) -> Precision:
    return precision_of(
        [s.dtype for s in sites.values()] + [t.dtype for t in leaf_types(pullback.type)]
    )


class Watch:
    """The pullbacks of a program that need watching, other than those inside pullbacks."""

    def __init__(self, program: IR, eager: bool, in_batch: bool = False) -> None:
        self.program, self.eager, self.in_batch = program, eager, in_batch
        #: By the position of a statement: its sites, or the watches of its programs.
        self.pullbacks: dict[int, dict[Place, Site] | list[Watch]] = {}
        nesting = [i for i, statement in enumerate(program.statements) if statement.op in NESTING]
        self.live = live_statements(program) if nesting else set()
        for i in self.live.intersection(nesting):
            if (statement := program.statements[i]).op == "pullback":
                if sites := find_sites(statement, eager):
                    self.pullbacks[i] = sites
            else:
                watches = [
                    Watch(
                        inner,
                        eager,
                        statement.op == "batch" or (in_batch and statement.op == "call"),
                    )
                    for inner in statement.programs
                ]
                if any(watch.pullbacks for watch in watches):
                    self.pullbacks[i] = watches

    def guarded(self, is_tolerant: bool) -> IR:
        """The program with its guards. If `is_tolerant`, they let ties pass that no step parts."""
        builder, positions, alarms = Builder(), list[int](), list[int]()
        for i, statement in enumerate(self.program.statements):
            found = self.pullbacks.get(i)
            if isinstance(found, list):
                programs = (watch.guarded(is_tolerant) for watch in found)
                params = [next(programs) if type(p) is IR else p for p in statement.params]
                statement = statement._replace(params=tuple(params))
            elif found:
                operands = [positions[a] for a in statement.args]
                alarms.append(self._alarm(builder, statement, operands, found, is_tolerant))
            positions.append(builder.copy(statement, positions))
        for stops in alarms:  # last, since a guard would keep the loops around it from fusing
            self._guard(builder, stops)
        output = self.program.output
        return IR(
            tuple(builder.statements),
            output if output == ZERO else positions[output],
            self.program.output_type,
        )

    def _alarm(
        self,
        builder: Builder,
        pullback: Statement,
        operands: list[int],
        sites: dict[Place, Site],
        is_tolerant: bool,
    ) -> int:
        builder.source = next(s for s in sites.values() if s.can_alarm).statement.source
        types = list(map(builder.type, operands))
        census = paired_program(pullback, types, Plan(sites, self.eager, (ALARM,)), False)
        (alarm,) = builder.unpack(builder.emit("call", operands, (census,), census.output_type))
        stops = builder.apply("less_equal", 2.0, alarm)
        if is_tolerant:
            leaves = [leaf for x in operands for leaf in builder.leaves(x)]
            branches = [self._parting(pullback, types, sites, steps) for steps in (True, False)]
            packed = builder.emit("cond", [stops, *leaves], (*branches,), branches[0].output_type)
            (stops,) = builder.unpack(packed)
        return stops

    def _guard(self, builder: Builder, stops: int) -> None:
        filename, line = builder.statements[stops].source
        builder.source = f"{_ALARM}{PurePath(filename).name}", line
        if self.in_batch:  # which drops a guard on values that its members share, unless in a loop
            body = Builder()
            body.source = builder.source
            _stop_if(body, *body.inputs([builder.type(stops)]))
            step = body.finish(body.pack([]))
            builder.emit("scan", [stops], (step, 0, 0, 1, False), NOTHING.type)
        else:
            _stop_if(builder, stops)

    def _parting(
        self, pullback: Statement, types: list[Type], sites: dict[Place, Site], steps: bool
    ) -> IR:
        """From the arrays of the operands to whether a step parts a tie; or without, to False."""
        builder = Builder()
        operands = [builder.input_leaves(type_) for type_ in types]
        count = builder.literal(0.0)
        if steps:
            plan = Plan(sites, self.eager, (PARTED, WIDENED))
            paired = paired_program(pullback, types, plan, False)
            sizes = [precision_at(pullback, sites).step]
            sizes += [WIDE_STEP] * any(
                s.may_narrow or s.tolerance is not None for s in sites.values()
            )
            for which, step in enumerate(sizes):
                args = [*operands, builder.literal(step), builder.literal(MEANS[0])]
                sums = builder.unpack(builder.emit("call", args, (paired,), paired.output_type))
                count = builder.apply("add", count, sums[which])
        return builder.finish(builder.pack([builder.apply("less", 0.0, count)]))


def _stop_if(builder: Builder, stops: int) -> None:
    builder.emit("guard", [stops, builder.literal(False, BOOL)], (), NOTHING.type)
