"""Noticing that a slope or an integrand jumps at a place that moves with what is differentiated.

The true derivative then has a term from the moving jump, which no sensitivity holds. A jump is
looked for wherever a comparison or a rounding differs between two points that the solver tries,
and between all of them if the function may hide one, as in a loop or a black box.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._control.unreached import involves
from pyjdiff._executable import load
from pyjdiff._host.callbacks import Evaluator
from pyjdiff._host.functions import Unsolved
from pyjdiff._ir import IR, ZERO, Statement, TupleType, Type

_SWITCHES = frozenset(
    "less less_equal equal not_equal sign floor ceil trunc rint floor_divide argsort".split()
)
#: Halving a segment this often leaves points that differ by rounding.
_HALVINGS = 52
#: The search gets this many evaluations, and this many more for each of the solver's.
_ALLOWANCE, _PER_STEP = 100_000, 20
#: A jump below this share of the slope is ignored. A hidden one may be an inner solver's noise.
_NEGLIGIBLE, _NEGLIGIBLE_IF_HIDDEN = 1e-6, 1e-3
#: The id of a switch that no statement shows.
_HIDDEN = -2
_HIDING = _SWITCHES | {"opaque", "arctan2", "remainder"}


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
            found += [(_HIDDEN, True) for _, id_, _ in inner if id_ == _HIDDEN]
            inner = [switch for switch in inner if switch[1] != _HIDDEN]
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
        elif moves[i] and involves(_HIDING, op, params):
            found.append((_HIDDEN, True))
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


class _Watched(NamedTuple):
    #: The slope, returning its switches too. The first `moving` of them move.
    program: IR
    moving: int
    hides_some: bool


@functools.lru_cache(maxsize=128)
def _with_switches(slope: IR, moving: tuple[bool, ...]) -> _Watched | None:
    """None if no switch moves."""
    optimised = load(slope).optimised()
    statements, found = _switches(optimised, moving)
    shown = [(i, moves) for i, moves in found if i != _HIDDEN]
    moved, still = ([i for i, moves in shown if moves == flag] for flag in (True, False))
    ids, hides_some = [*statements[optimised.output].args, *moved, *still], shown != found
    if not (moved or hides_some) or ZERO in ids:
        return None
    program = _returning(statements, ids, [statements[i].type for i in ids]) if moved else slope
    return _Watched(program, len(moved), hides_some)


class _Point(NamedTuple):
    t: float
    y: Any
    slope: Any
    moving: bytes
    still: bytes


def _nudged(x: Any, phase: int) -> Any:
    """Each element by another share, so that a difference of two of them changes too."""
    shares = np.finfo(x.dtype).eps ** 0.5 * (2 + np.sin(phase + 1.7 * np.arange(x.size)))
    return np.asarray(x + shares.reshape(x.shape) * np.where(x == 0, 1, x), x.dtype)


class _Watch:
    def __init__(
        self,
        slope: _Watched,
        shared: Sequence[Any],
        watched: int,
        moving: Sequence[int],
        span: float,
    ) -> None:
        self._slope, self._shared, self._moving = slope, shared, moving
        self._evaluate = Evaluator(slope.program, shared, 2)
        self._watched, self._span, outputs = slice(watched), span, self._evaluate.outputs
        self._switches = outputs[1 : slope.moving + 1], outputs[slope.moving + 1 :]
        self._last: _Point | None = None
        self._cleared: set[frozenset[bytes]] = set()
        self._allowance = _ALLOWANCE

    def __call__(self, t: float, y: Any) -> Any:
        self._allowance += _PER_STEP
        last, self._last = self._last, (point := self._at(t, np.array(y)))
        if last is not None and last.moving != point.moving:
            pair = frozenset((last.moving + last.still, point.moving + point.still))
            if pair not in self._cleared:
                self._search(last, point, 0, _HALVINGS)
                self._cleared.add(pair)
        if last is not None and self._slope.hides_some:
            self._search_blindly(last, point)
        return point.slope.copy()

    def _at(self, t: float, y: Any) -> _Point:
        self._allowance -= 1
        if self._allowance < 0:
            cause = "The function that is integrated switches too often to be checked for jumps."
            raise Unsolved(cause, "Make it smooth, or integrate over shorter intervals.")
        slope = self._evaluate(t, y)
        return _Point(t, y, slope, *(b"".join([x.tobytes() for x in xs]) for xs in self._switches))

    def _between(self, a: _Point, b: _Point) -> _Point:
        """It is beside the middle if that is where a jump is, and the slope is zero over zero."""
        for share in (0.5, 0.25, 0.75):
            point = self._at(a.t + share * (b.t - a.t), a.y + share * (b.y - a.y))
            if not np.isnan(point.slope[self._watched]).any():
                break
        return point

    def _change(self, a: _Point, b: _Point) -> Any:
        return (b.slope - a.slope)[self._watched]

    def _size(self, a: _Point, b: _Point) -> Any:
        return np.fmax(abs(a.slope[self._watched]), abs(b.slope[self._watched]))

    def _negligible(self, a: _Point, share_of_slope: Any) -> Any:
        return share_of_slope + 1e-9 * abs(a.y[self._watched]) / self._span

    def _search(self, a: _Point, b: _Point, scale: Any, halvings: int) -> None:
        scale = np.fmax(scale, self._size(a, b))
        negligible = self._negligible(a, _NEGLIGIBLE * scale)
        if a.moving == b.moving or not np.any(abs(self._change(a, b)) > negligible):
            return
        if halvings and not np.isnan((middle := self._between(a, b)).slope[self._watched]).any():
            self._search(a, middle, scale, halvings - 1)
            self._search(middle, b, scale, halvings - 1)
        elif a.still == b.still or self._moves(a, b, negligible):
            _refuse_jump(a.t)

    def _search_blindly(self, a: _Point, b: _Point) -> None:
        """Follow a half that keeps nearly all of the change. Solvers close in on a jump, too."""
        negligible = self._negligible(a, _NEGLIGIBLE_IF_HIDDEN * self._size(a, b))
        for _ in range(_HALVINGS):
            change = abs(self._change(a, b))
            if not (is_large := change > negligible).any():
                return
            middle = self._between(a, b)
            left, right = (
                np.max(abs(self._change(*half))[is_large] / change[is_large])
                for half in ((a, middle), (middle, b))
            )
            if np.isnan(left):
                break
            if max(left, right) < 0.75:
                return
            a, b = (a, middle) if left > right else (middle, b)
        if self._moves(a, b, negligible):
            _refuse_jump(a.t)

    def _moves(self, a: _Point, b: _Point, negligible: Any) -> bool:
        """A jump at a fixed time does no harm. It stays between `a` and `b` when all else moves."""
        shared = [_nudged(x, i + 1) if i in self._moving else x for i, x in enumerate(self._shared)]
        evaluate, change = Evaluator(self._slope.program, shared, 2), self._change(a, b)
        first, second = (evaluate(x.t, _nudged(x.y, 0))[self._watched] for x in (a, b))
        return bool(np.any(abs(second - first - change) > negligible + 0.01 * abs(change)))


def _refuse_jump(t: float) -> NoReturn:
    raise Unsolved(
        f"The function that is integrated, or a derivative of it, jumps at {t:.6g}, and that place "
        "depends on the state or on a differentiated value. Such an event has no differentiation "
        "rule.",
        "Make the switch smooth or, if its place is known, integrate up to it and from it.",
    )


def watching_for_jumps(
    slope: IR, shared: Sequence[Any], watched: int, moving: Sequence[int], span: float
) -> Callable[[float, Any], Any]:
    """`slope` as a function of the time and the state, which raises if it is seen to jump."""
    flags = (False, True, *(i in moving for i in range(len(shared))))
    if not watched or (found := _with_switches(slope, flags)) is None:
        return Evaluator(slope, shared, 2)
    return _Watch(found, shared, watched, moving, abs(span) or 1.0)
