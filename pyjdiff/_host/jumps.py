"""Noticing that a slope or an integrand jumps at a place that moves with what is differentiated.

The true derivative then has a term from the moving jump, which no sensitivity holds. A jump is
looked for wherever a comparison or a rounding differs between two points that the solver tries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._executable import load
from pyjdiff._host.callbacks import Evaluator
from pyjdiff._host.functions import Unsolved
from pyjdiff._ir import IR, ZERO, Statement, TupleType, Type

_SWITCHES = frozenset(
    "less less_equal equal not_equal sign floor ceil trunc rint floor_divide argsort".split()
)
#: Halving a segment this often leaves points that differ by rounding.
_HALVINGS = 52
#: The search gets this many evaluations, and two more for each of the solver's.
_ALLOWANCE = 5000


def _switches(
    program: IR, moving: Sequence[bool]
) -> tuple[list[Statement], list[tuple[int, bool]]]:
    """The statements and some more; the switches among them, and whether each one is `moving`."""
    statements, inputs = list(program.statements), iter(moving)
    moves: list[bool] = []
    found = []

    def add(statement: Statement) -> int:
        statements.append(statement)
        return len(statements) - 1

    for i, statement in enumerate(program.statements):
        op, args, params, type_, _ = statement
        flags = [arg != ZERO and moves[arg] for arg in args]
        moves.append(next(inputs) if op == "input" else any(flags) and op != "stop_gradient")
        if op in _SWITCHES or (op == "cast" and params[0].kind not in "fc"):
            found.append((i, moves[i]))
        elif op == "remainder":
            found.append((add(statement._replace(op="floor_divide")), moves[i]))
        elif op == "cond":
            branches = [_switches(branch, flags[1:]) for branch in params]
            inner = [(side, *pair) for side in (0, 1) for pair in branches[side][1]]
            types = tuple(branches[side][0][id_].type for side, id_, _ in inner)
            params = tuple(
                _returning(
                    branches[side][0], [j if s == side else ZERO for s, j, _ in inner], types
                )
                for side in (0, 1)
            )
            packed = add(statement._replace(params=params, type=TupleType(types)))
            for k, type_ in enumerate(types):
                part = Statement("getindex", (packed,), (k,), type_, statement.source)
                found.append((add(part), inner[k][2]))
    return statements, found


def _returning(statements: list[Statement], ids: Sequence[int], types: Sequence[Type]) -> IR:
    statements, args, source = list(statements), [], statements[-1].source
    for id_, type_ in zip(ids, types):
        if id_ == ZERO:  # which the program of a control statement cannot return
            dtype, shape = type_[:2]  # type: ignore[misc]
            scalar = type_._replace(shape=())  # type: ignore[call-arg]
            statements.append(
                Statement("literal", (), (dtype, dtype.type(0).item()), scalar, source)
            )
            statements.append(
                Statement("broadcast_to", (len(statements) - 1,), (shape,), type_, source)
            )
        args.append(len(statements) - 1 if id_ == ZERO else id_)
    statements.append(Statement("tuple", tuple(args), (), TupleType(tuple(types)), source))
    return IR(tuple(statements), len(statements) - 1, statements[-1].type)


@functools.lru_cache(maxsize=128)
def _with_switches(slope: IR, moving: tuple[bool, ...]) -> tuple[IR, int] | None:
    """`slope` returning its switches too, those that move first, and how many do; if any does."""
    slope = load(slope).optimised()
    statements, found = _switches(slope, moving)
    moved, still = ([i for i, moves in found if moves == flag] for flag in (True, False))
    ids = [*statements[slope.output].args, *moved, *still]
    if not moved or ZERO in ids:
        return None
    return _returning(statements, ids, [statements[i].type for i in ids]), len(moved)


class _Point(NamedTuple):
    t: float
    y: Any
    slope: Any
    moving: bytes
    still: bytes


class _Watch:
    def __init__(self, evaluate: Evaluator, moving: int, watched: int, span: float) -> None:
        self._evaluate, self._watched, self._span = evaluate, slice(watched), span
        self._switches = evaluate.outputs[1 : moving + 1], evaluate.outputs[moving + 1 :]
        self._last: _Point | None = None
        self._cleared: set[frozenset[bytes]] = set()
        self._allowance = _ALLOWANCE

    def __call__(self, t: float, y: Any) -> Any:
        last, self._last = self._last, (point := self._at(t, np.array(y)))
        self._allowance += 3
        if last is not None and last.moving != point.moving:
            pair = frozenset((last.moving + last.still, point.moving + point.still))
            if pair not in self._cleared and self._allowance > 0:
                self._search(last, point, 0, _HALVINGS)
                self._cleared.add(pair)
        return point.slope.copy()

    def _at(self, t: float, y: Any) -> _Point:
        self._allowance -= 1
        slope = self._evaluate(t, y)
        return _Point(t, y, slope, *(b"".join([x.tobytes() for x in xs]) for xs in self._switches))

    def _search(self, a: _Point, b: _Point, scale: Any, halvings: int) -> None:
        first, second = a.slope[self._watched], b.slope[self._watched]
        scale = np.fmax(scale, np.fmax(abs(first), abs(second)))
        negligible = 1e-6 * scale + 1e-9 * abs(a.y[self._watched]) / self._span
        if a.moving == b.moving or not np.any(abs(first - second) > negligible):
            return
        if halvings:
            middle = self._at((a.t + b.t) / 2, (a.y + b.y) / 2)
            self._search(a, middle, scale, halvings - 1)
            self._search(middle, b, scale, halvings - 1)
        elif a.still == b.still:  # else the jump is one at a fixed time, which does no harm
            raise Unsolved(
                f"The function that is integrated, or a derivative of it, jumps at {a.t:.6g}, and "
                "that place depends on the state or on a differentiated value. Such an event has "
                "no differentiation rule.",
                "Make the switch smooth or, if its place is known, integrate up to it and from it.",
            )


def watching_for_jumps(
    slope: IR, shared: Sequence[Any], watched: int, moving: Sequence[int], span: float
) -> Callable[[float, Any], Any]:
    """`slope` as a function of the time and the state, which raises if it is seen to jump."""
    flags = (False, True, *(i in moving for i in range(len(shared))))
    if not watched or (found := _with_switches(slope, flags)) is None:
        return Evaluator(slope, shared, 2)
    return _Watch(Evaluator(found[0], shared, 2), found[1], watched, abs(span) or 1.0)
