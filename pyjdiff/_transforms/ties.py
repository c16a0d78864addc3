"""A tie that Python has branched on. Only running the function again can show its other sides."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._base.source import Source
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._capture.draws import set_state, state_of
from pyjdiff._capture.state.undoing import leaving_state_alone
from pyjdiff._ir.ties import limits
from pyjdiff._ir.ties.limits import MEANS, Array
from pyjdiff._trace.holding import Holder, Key
from pyjdiff._trace.session import is_float, plain_results, tracing
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.ties import MISSED_STEPS, NO_LIMIT, Branch, Generators, TieReport, report
from pyjdiff._trace.tracer import as_kind, kind_of, lift

Function = Callable[..., Any]
#: What a transform computes: the function's value, the derivative, and anything else.
Outcome = tuple[Any, Any, Any]


class Call(NamedTuple):
    f: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: Sequence[int]
    #: The transform itself, from `args` and `kwargs`.
    evaluate: Callable[[tuple[Any, ...], dict[str, Any]], Outcome]
    linearise: Function
    #: From the result of `f` to its value.
    value_of: Function = lambda result: result
    #: Whether the derivative is a gradient, with an element for each of the variables'.
    is_gradient: bool = False


def run_again(run: Callable[[], Any], generators: Generators, call: Call) -> Any:
    """`run()`, which calls the user's function, with the draws of its first call.

    Every call after the first goes through here, and leaves all state as it found it.
    """
    now = [(generator, state_of(generator)) for generator, _ in generators.values()]
    for generator, state in reversed([*generators.values()]):
        set_state(generator, state)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            leaving_state_alone(call.f, call.args, call.kwargs),
        ):
            return run()
    finally:
        for generator, state in now:
            set_state(generator, state)


def _floats(tree: Any) -> list[Any]:
    """A Python integer counts, since a special case may `return 0` in place of a float."""
    leaves = (float(x) if type(x) is int else lift(x) for x in flatten(tree)[0])
    return list(filter(is_float, leaves))


def _with_floats(tree: Any, vector: Array) -> Any:
    (leaves, structure), arrays = flatten(tree), iter(limits.like(_floats(tree), vector))

    def renewed(x: Any) -> Any:
        if type(x) is int:
            return x if (new := float(next(arrays))) == x else new
        return as_kind(next(arrays), kind_of(x)) if is_float(x) else x

    return unflatten(structure, map(renewed, map(lift, leaves)))


#: The most elements whose slopes are checked one by one, for three calls each.
_MOST_CHECKED = 32


class _Neighbourhood:
    def __init__(self, ties: TieReport, call: Call, first: Outcome) -> None:
        self.call, self.first, self.generators = call, first, ties.generators
        self.holder: Holder | None = None
        self.variables = tuple(call.args[position] for position in call.positions)
        self.point = limits.as_vector(_floats(self.variables))
        self.precision = limits.precision_of(
            [*map(np.result_type, _floats((self.variables, first[0])))]
        )
        rng = np.random.default_rng(0)
        size = np.where(np.isfinite(self.point) & (self.point != 0), np.abs(self.point), 1.0)
        noises = rng.uniform(0.2, 0.7, (2, len(size))) * rng.choice([-1, 1], (2, len(size)))
        self.directions = {mean: (mean + noise) * size for mean, noise in zip(MEANS, noises)}
        self.value = limits.as_vector(_floats(first[0]))
        self.weights = rng.uniform(0.5, 1.5, len(self.value))
        #: The value of a nested transform is a derivative too, and no more reliable than the other.
        self.is_nested, self.inner = ties.is_nested, ties.inner

    def _arguments(self, step: float, mean: float, moves: Array = True) -> tuple[Any, ...]:
        moved = _with_floats(self.variables, self.point + step * moves * self.directions[mean])
        replaced = dict(zip(self.call.positions, moved))
        return tuple(replaced.get(i, arg) for i, arg in enumerate(self.call.args))

    def evaluate(
        self, args: tuple[Any, ...], wants_conventions: bool
    ) -> tuple[Outcome, Sequence[Branch]]:
        with TieReport() as ties:
            ties.wants_conventions |= wants_conventions
            ties.holder = self.holder
            outcome = run_again(
                lambda: self.call.evaluate(args, self.call.kwargs), self.generators, self.call
            )
        return outcome, ties.branches

    def with_guards(self) -> tuple[Outcome, Sequence[Branch]]:
        """As under `jit`, where a mask is part of the program and is no decision of Python's."""

        def run() -> Any:
            with tracing(True, (self.call.args, self.call.kwargs)):
                return plain_results(self.call.evaluate(self.call.args, self.call.kwargs)[:2])

        with TieReport() as ties:
            ties.runs_once = True
            value, derivative = run_again(run, self.generators, self.call)
        return (
            value if self.is_nested else self.first[0],
            derivative,
            self.first[2],
        ), ties.branches

    def repeats(self) -> bool:
        def value_again() -> Array:
            return limits.as_vector(_floats(self.evaluate(self.call.args, True)[0][0]))

        def are_alike(a: Array, b: Array) -> bool:
            tolerance = 100 * self.precision.epsilon
            return a.shape == b.shape and np.allclose(a, b, tolerance, 0, equal_nan=True)

        try:
            again = value_again()
            return are_alike(again, self.value) or (
                self.is_nested and are_alike(again, value_again())
            )
        except Exception:
            return False

    def level_of(self, value: Any) -> float:
        vector = limits.as_vector(_floats(value))
        return float(np.sum(vector * self.weights, where=np.isfinite(vector)))

    def derivatives_of(self, outcome: Outcome) -> Any:
        return outcome[:2] if self.is_nested else outcome[1]

    def sample(self, step: float, mean: float, moves: Array = True) -> tuple[float, Array] | None:
        if self.holder is not None:
            self.holder.step = step
        try:
            outcome = self.evaluate(self._arguments(step, mean, moves), True)[0]
        except DifferentiationError:
            raise
        except Exception:  # the step has left the function's domain
            return None
        values = outcome[0], self.first[0]
        shapes, first_shapes = ([*map(np.shape, flatten(value)[0])] for value in values)
        if shapes != first_shapes:
            return None
        if len({len(_floats(value)) for value in values}) > 1:  # an array of integers at the tie
            raise limits.NoLimit
        has_left = np.isnan(limits.as_vector(_floats(outcome[0])))[np.isfinite(self.value)].any()
        level = np.nan if has_left else self.level_of(outcome[0])
        return level, limits.as_vector(_floats(self.derivatives_of(outcome)))

    def slope(self, step: float, moves: Array = True) -> tuple[float, float] | None:
        f, _, kwargs, positions, _, linearise, value_of, _ = self.call

        def run() -> tuple[float, float]:
            result, pullback, _ = linearise(
                f, self._arguments(step, MEANS[0], moves), kwargs, positions, value_of
            )
            gradients = pullback(_with_floats(value := value_of(result), self.weights))
            direction = moves * self.directions[MEANS[0]]
            return self.level_of(value), limits.as_vector(_floats(gradients)) @ direction

        try:
            with TieReport() as ties:
                ties.wants_conventions = True
                return run_again(run, self.generators, self.call)
        except DifferentiationError:
            raise
        except Exception:
            return None

    def slopes_explain_rise(self) -> bool:
        """Element by element, since a large slope would hide a small one that is dropped."""
        if self.value.size > 1 or (count := self.point.size) > _MOST_CHECKED:
            return False
        samplers = (functools.partial(self.slope, moves=row) for row in np.eye(count))
        return all(limits.slopes_explain_rise(sample, self.precision) for sample in samplers)

    def is_staircase(self) -> bool:
        """Inner calls can be made on their own now, since their tracers have become plain."""
        inner = (_Neighbourhood(*arguments).is_staircase() for arguments in self.inner)
        return any(inner) or limits.is_staircase(self.slope, self.precision.epsilon)

    def branches_beside(self) -> Sequence[Branch]:
        try:
            return self.evaluate(self._arguments(self.precision.step, MEANS[0]), False)[1]
        except DifferentiationError:
            raise
        except Exception:
            return []

    def _noted_ties(self) -> Holder:
        self.holder = Holder()
        self.evaluate(self.call.args, True)
        return self.holder

    def without_special_cases(self, equalities: set[Source]) -> Array | None:
        """The conventions of the code that runs beside the point, if that has the point's value."""
        holder = self._noted_ties()
        for (source, ufunc), count in holder.tied.items():
            if source in equalities and ufunc in (np.equal, np.not_equal):
                holder.unequal[source, ufunc] = count
        found = self.sample(0.0, MEANS[0]) if holder.unequal else None
        self.holder = None
        if found is None or not np.isfinite(found[1]).all():
            return None
        level, tolerance = self.level_of(self.first[0]), 100 * self.precision.epsilon
        return found[1] if self.is_nested or np.isclose(found[0], level, tolerance, 0) else None

    def beside_kinks(self, find_limit: Callable[[], Array | None], is_wide: bool) -> Array | None:
        """The limit if some of the ties, which are true kinks, keep their conventions."""
        holder = self._noted_ties()

        def limit_across(keys: set[Key]) -> Array | None:
            holder.held = frozenset(holder.tied) - keys
            return find_limit()

        limit = limits.across_smooth_ties(list(holder.tied), limit_across)
        if limit is None and is_wide and holder.tied:
            limit = limit_across(set())
        self.holder = None
        return limit

    def across(self, branches: Sequence[Branch]) -> Outcome:
        wide = sorted((b for b in branches if b.is_wide), key=lambda branch: not branch.is_search)
        exact = [branch for branch in branches if not branch.is_wide]
        beside = [] if wide else self.branches_beside()
        # A search may have ended at once, on an exact hit.
        if (narrow := wide or [b for b in beside if b.is_search]) and self.is_staircase():
            raise narrow[0].refusal(MISSED_STEPS)
        if stuck := [branch for branch in beside if not branch.is_wide]:
            if self.is_nested:
                raise stuck[0].refusal(
                    "An inner derivative is taken right at it, whatever the arguments."
                )
            # By rounding, a solver's residual is exactly zero at many points, which is harmless.
            if not self.slopes_explain_rise():
                raise stuck[0].refusal(
                    "It is tied beside the point too, and the derivative of the side that runs "
                    "is not seen to account for the change in value."
                )
        if not exact and not any(branch.has_tolerance for branch in wide):
            return self.first
        derivatives = self.derivatives_of(self.first)
        convention = limits.as_vector(_floats(derivatives))
        known = (
            self.sample,
            None if self.is_nested else self.level_of(self.first[0]),
            convention,
            self.precision,
        )
        try:
            limit = limits.find_limit(*known, True) if wide else None
            if limit is None and exact:
                limit = limits.find_limit(*known, False)
            if is_kink := limit is None:
                limit = self.beside_kinks(lambda: limits.find_limit(*known, bool(wide)), bool(wide))
        except limits.NoLimit:
            raise branches[0].refusal(NO_LIMIT) from None
        if limit is None and (equalities := {b.source for b in exact if b.is_equality}):
            limit = limits.mean_of_sides(*known)
            is_off = (limit != convention) & ~np.isnan(limit)  # what ran is neither side
            if is_off.any() and (general := self.without_special_cases(equalities)) is not None:
                limit = np.where(is_off, general, convention)
        if is_kink and exact and self.call.is_gradient and not self.is_nested:
            limit = limits.along_smooth_elements(
                lambda moves: functools.partial(self.sample, moves=moves),
                known[1],
                convention if limit is None else limit,
                self.precision,
            )
        if limit is None:
            return self.first
        found = _with_floats(derivatives, limit)
        return (*found, self.first[2]) if self.is_nested else (self.first[0], found, self.first[2])


def resolve_branches(ties: TieReport, call: Call, first: Outcome) -> Outcome:
    """The right outcome of a call, whose `first` one came of branches on ties."""
    if CURRENT.tape is not None:
        # If no transform is open, `jit` calls the function without a trace.
        report(ties.branches)
        assert ties.outer is not None
        ties.outer.inner += ((ties, call, first),)
        return first
    around = _Neighbourhood(ties, call, first)
    with np.errstate(all="ignore"):
        if not around.repeats():
            raise ties.branches[0].refusal(
                f"Finding the derivative there means calling {name_of(call.f)} again, but it does "
                "not give the same value twice: keep its state and its random numbers in arguments."
            )
        if all(branch.is_search for branch in ties.branches):  # guards would only slow it
            return around.across(ties.branches)
        try:
            outcome, branches = around.with_guards()
        except DifferentiationError:  # either it cannot be traced so, or it is refused again below
            outcome, branches = first, ties.branches
        return around.across(branches) if branches else outcome
