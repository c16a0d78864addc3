"""Running a program whose alarm has gone off, with the right gradients at its ties."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._ir.interpreter import CONTROL, Interpreter, evaluate_primitive
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import (
    IR,
    NOTHING,
    Statement,
    Type,
    input_types,
    leaf_values,
    nest,
    one_statement,
)
from pyjdiff._ir.ties import limits
from pyjdiff._ir.ties.building import Builder
from pyjdiff._ir.ties.limits import MEANS, WIDE_STEP, Array
from pyjdiff._ir.ties.pairing import (
    ALARM,
    AT_TIES,
    COUNTED,
    ELSEWHERE,
    EXCEEDED,
    LEVEL,
    PARTED,
    SLOPES,
    WIDENED,
    Plan,
    paired_program,
)
from pyjdiff._ir.ties.sites import Kind, Place, Site
from pyjdiff._ir.ties.watching import Watch, precision_at
from pyjdiff._trace.ties import MISSED_STEPS, NO_LIMIT, Branch, report

#: From a program to a function of its inputs.
Load = Callable[[IR], Callable[..., Any]]


class _Compiled(Interpreter):
    """Steps through a loop or a branch, and runs each of its programs as a whole."""

    def __init__(self, load: Load) -> None:
        self._load = functools.cache(load)

    def run(self, program: IR, inputs: Sequence[Any]) -> Any:
        return self._load(program)(*inputs)


class Resolver:
    """`load` gives programs that mind their ties, and `load_plain` programs that do not."""

    def __init__(self, watch: Watch, load: Load, load_plain: Load) -> None:
        self._load, self._load_plain, self._parts = load, load_plain, _Compiled(load)
        self._inputs = input_types(program := watch.program)
        statements = list(program.statements)
        for i, statement in enumerate(statements):
            if i not in watch.live and statement.op != "input":
                statements[i] = NOTHING
            elif statement.op not in (*PRIMITIVES, "input"):
                types = [program.statements[a].type for a in statement.args]
                function = self._function_of(statement, types, watch, watch.pullbacks.get(i))
                statements[i] = statement._replace(op="function", params=(function,))
        self._program = IR(tuple(statements), program.output, program.output_type)

    def _function_of(
        self, statement: Statement, types: list[Type], watch: Watch, found: Any
    ) -> Callable[[list[Any]], Any]:
        op, _, params, type_, _ = statement
        if isinstance(found, dict):
            return _Pullback(statement, types, found, watch.eager, self._load_plain)
        if found is None:
            return lambda operands: self._load(one_statement(op, types, type_, params))(*operands)
        if op == "batch":
            return functools.partial(self._each_member, statement)
        if op in ("call", "checkpoint"):
            return functools.partial(self._parts.run, statement.param("program"))
        return lambda operands: CONTROL[op](self._parts, operands, type_, *params)

    def _each_member(self, statement: Statement, operands: list[Any]) -> Any:
        program, count, size = statement.params
        rows = [
            leaf_values(
                self._parts.run(program, [*(x[k] for x in operands[:count]), *operands[count:]])
            )
            for k in range(size)
        ]
        return nest(statement.type, map(np.stack, zip(*rows)))

    def run(self, arrays: list[Any]) -> list[Any]:
        leaves = iter(arrays)
        inputs = [nest(type_, leaves) for type_ in self._inputs]
        with np.errstate(all="ignore"):
            output = Interpreter(_evaluate).run(self._program, inputs)
        return [np.array(leaf, order="C") for leaf in leaf_values(output)]


def _evaluate(statement: Statement, operands: list[Any]) -> Any:
    if statement.op == "function":
        return statement.params[0](operands)
    try:
        return evaluate_primitive(statement, operands)
    except np.linalg.LinAlgError as error:  # Python raises it again, on the user's line
        raise GuardFailed(str(error)) from None


class _Pullback:
    """One `pullback` statement, and the programs that look around its point."""

    def __init__(
        self,
        statement: Statement,
        types: list[Type],
        sites: dict[Place, Site],
        eager: bool,
        load: Load,
    ) -> None:
        self._statement, self._types, self._load = statement, types, load
        self.type = statement.type
        self._plan = Plan(sites, eager, (), 1 + max(site.key for site in sites.values()))
        self.precision = precision_at(statement, sites)
        #: The first of the sites with each key.
        self.sites = {site.key: site for site in reversed(sites.values())}

    def _paired(self, sums: tuple[str, ...], gradients: bool = False) -> IR:
        return paired_program(
            self._statement, self._types, self._plan._replace(sums=sums), gradients
        )

    @functools.cached_property
    def conventional(self) -> Callable[..., Any]:
        _, _, params, type_, _ = self._statement
        return self._load(one_statement("pullback", self._types, type_, params))

    @functools.cached_property
    def census(self) -> Callable[..., Any]:
        return self._load(self._paired((ALARM, PARTED, WIDENED, EXCEEDED)))

    @functools.cached_property
    def gradients(self) -> Callable[..., Any]:
        return self._load(self._paired((LEVEL, SLOPES), gradients=True))

    @functools.cached_property
    def slope(self) -> Callable[..., Any]:
        """The level, and its derivative for the step."""
        level, builder = self._paired((LEVEL,)), Builder()
        *operands, step, mean, switches = builder.inputs(input_types(level))
        inner = Builder()
        (own_step,), others = inner.inputs([builder.type(step)]), inner.inputs(self._types)
        args = [*others, own_step, *inner.inputs(self._plan.knobs[1:])]
        of_step = inner.finish(inner.emit("call", args, (level,), level.output_type))
        args = [step, *operands, mean, switches]
        value = builder.emit("call", args, (of_step,), level.output_type)
        args = [builder.pack([builder.literal(1.0)]), *args]
        slope = builder.emit("pullback", args, (of_step, 1), level.output_type)
        return self._load(
            builder.finish(builder.pack([*builder.unpack(value), *builder.unpack(slope)]))
        )

    def __call__(self, operands: list[Any]) -> Any:
        gradients = self.conventional(*operands)
        arrays = list(leaf_values(gradients))
        resolved = _Point(self, operands, arrays).resolve()
        if resolved is None:
            return gradients
        return nest(self._statement.type, iter(limits.like(arrays, resolved[1:])))


class _Point:
    """The operands of a pullback. Its methods give None where the conventions hold."""

    def __init__(self, pullback: _Pullback, operands: list[Any], gradients: list[Any]) -> None:
        self.pullback, self.operands, self.gradients = pullback, operands, gradients
        #: The sum of the inner derivatives comes first, since it too must have a limit.
        self.convention = limits.as_vector([np.nan, *gradients])
        self.sites, self.precision = pullback.sites, pullback.precision
        self.watched = sorted(key for key, site in self.sites.items() if site.is_watched)
        #: What Python has decided is part of the program, so those sites must decide as they did.
        self.movable = [key for key in self.watched if not self.sites[key].is_decision]

    def _switches(
        self, at_ties: Sequence[int], wide: Sequence[int] = (), counted: Sequence[int] = ()
    ) -> Array:
        switches = np.zeros((3, len(self.sites)), bool)
        if at_ties:
            jumps = [
                k for k, site in self.sites.items() if site.follows_jump and not site.is_decision
            ]
            switches[ELSEWHERE, jumps] = True
        for row, keys in ((COUNTED, counted), (AT_TIES, at_ties), (ELSEWHERE, wide)):
            switches[row, list(keys)] = True
        return switches

    def _run(
        self, program: Callable[..., Any], step: float, mean: float, switches: Array, *more: Any
    ) -> Any:
        try:
            return program(*self.operands, np.float64(step), np.float64(mean), switches, *more)
        except Exception:  # the same program ran at the point itself, so the step left the domain
            if step == 0:
                raise
            return None

    def _moving(self, is_wide: bool) -> list[int]:
        """The keys whose ties a step parts, or whose narrow margins it opens."""
        size, at_ties = (WIDE_STEP, []) if is_wide else (self.precision.step, self.movable)

        def among(keys: list[int]) -> list[int]:
            switches = self._switches(at_ties, counted=keys)
            runs = (self._run(self.pullback.census, s, MEANS[0], switches) for s in (size, -size))
            # Beside the point, a captured loop may have come to code that it lacks.
            may_stop = not is_wide and any(self.sites[key].has_gaps for key in keys)
            if not any(may_stop if sums is None else sums[1 + is_wide] > 0 for sums in runs):
                return []
            half = len(keys) // 2
            return among(keys[:half]) + among(keys[half:]) if half else keys

        return among(self.watched)

    def _exceeds_tolerance(self, key: int) -> bool:
        census, switches = self.pullback.census, self._switches([], counted=[key])
        runs = (self._run(census, step, MEANS[0], switches) for step in (WIDE_STEP, -WIDE_STEP))
        return any(sums is not None and sums[3] > 0 for sums in runs)

    def _branch(self, key: int, is_wide: bool) -> Branch:
        site = self.sites[key]
        is_search, is_equality = is_wide and site.may_narrow, site.kind is Kind.POINT
        is_equality &= site.is_decision
        has_tolerance = is_wide and self._exceeds_tolerance(key)
        return Branch(site.statement.source, is_wide, is_search, is_equality, has_tolerance)

    def resolve(self) -> Array | None:
        if self._run(self.pullback.census, 0.0, 0.0, self._switches([]))[0] < 2:
            return None
        parted, widened = self._moving(False), self._moving(True)
        # What looks like a search in a captured loop may be a tie that hides the code left out.
        hiding = (key for key in widened if self.sites[key].has_gaps and self.sites[key].is_search)
        parted += [key for key in hiding if key not in parted]
        branches = [self._branch(key, True) for key in widened]
        branches += [self._branch(key, False) for key in parted]
        decided = [b for b, key in zip(branches, widened + parted) if self.sites[key].is_decision]
        if decided:
            report(decided + branches)
            return None
        try:
            if widened:
                switches = self._switches(self.movable, widened)
                if limits.is_staircase(
                    functools.partial(self._slope, switches), self.precision.epsilon
                ):
                    raise max(branches, key=lambda branch: branch.is_search).refusal(MISSED_STEPS)
                if (limit := self._limit(switches, True)) is not None:
                    return limit
            return self._across(parted) if parted else None
        except limits.NoLimit:
            raise branches[0].refusal(NO_LIMIT) from None

    def _slope(self, switches: Array, step: float) -> tuple[float, float] | None:
        found = self._run(self.pullback.slope, step, MEANS[0], switches)
        return None if found is None else (float(found[0]), float(found[1]))

    def _sampler(self, switches: Array, moves: Array = True) -> limits.Sampler:
        """Only the elements that `moves` marks take the step."""
        moves = np.broadcast_to(moves, self.convention.shape)
        masks = nest(self.pullback.type, iter(limits.like(self.gradients, moves[1:] * 1.0)))

        def sample(step: float, mean: float) -> tuple[float, Array] | None:
            found = self._run(self.pullback.gradients, step, mean, switches, masks)
            return None if found is None else (float(found[0]), limits.as_vector(found[1:]))

        return sample

    def _limit(self, switches: Array, is_wide: bool = False) -> Array | None:
        sample = self._sampler(switches)
        return limits.find_limit(sample, self._level(), self.convention, self.precision, is_wide)

    def _level(self) -> float | None:
        found = self._sampler(self._switches([]))(0.0, 0.0)
        return found and found[0]

    def _across(self, parted: list[int]) -> Array | None:
        """The limit across as many of the ties as leave the function smooth.

        The others are true kinks, and keep their conventions.
        """
        still = [key for key in self.movable if key not in parted]
        if (best := self._limit(self._switches(self.movable))) is not None:
            return best
        best = limits.across_smooth_ties(
            parted, lambda keys: self._limit(self._switches([*still, *keys]))
        )
        # An infinite slope is no convention that a step could keep.
        is_kept = best is None or np.isinf(self.convention)
        known = np.where(is_kept, self.convention, 0 if best is None else best)
        if any(site.order > 1 for site in self.sites.values()):
            return known
        sampler = functools.partial(self._sampler, self._switches(self.movable))
        return limits.along_smooth_elements(sampler, self._level(), known, self.precision)
