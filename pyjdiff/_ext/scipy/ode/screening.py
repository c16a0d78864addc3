"""Showing that a slope is smooth over a whole step, from its statements and at little cost.

Each number is enclosed by a centre and a radius, as the time and the state range over the step. An
edge, a kink or a jump needs some function's argument to pass through more than that function's own
scale. A step in which none does needs no survey.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ext.scipy.ode.native.programs import optimised
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import IR, ZERO, Statement, leaf_types
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Function
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.vmap import vmap

_SUMS = having(linear="jointly") - {"fft", "complex", "real", "imag", "conjugate", "split_axis"}
_PRODUCTS = {"multiply", "chain_multiply", "matmul", "chain_matmul"}
_CHOICES = {"maximum", "minimum", *having("compares")}
#: The radius that each function takes in its stride; and the point that each must keep away from.
_SCALES = dict.fromkeys(("exp", "expm1", "sin", "cos", "sinh", "cosh"), 1.5)
_SCALES |= dict.fromkeys(("tanh", "erf", "erfc", "arctan", "arcsinh"), 0.5)
_POLES = dict.fromkeys(("log", "log2", "log10", "sqrt", "cbrt", "absolute", "sign"), 0.0)
_POLES["log1p"] = -1.0


class _NoEnclosure(Exception):
    pass


class _Enclosures:
    """Those of one run. The radius of what does not vary is `None`."""

    def __init__(self, program: IR) -> None:
        self._statements = program.statements
        self._centres: list[Any] = []
        self._radii: list[Any] = []
        #: How many arguments range too far.
        self.doubts: Any = np.zeros((), np.int64)

    def run(self, inputs: Sequence[tuple[Any, Any]]) -> None:
        given = iter(inputs)
        for statement in self._statements:
            op, args, params = statement[:3]
            if op == "input":
                centre, radius = next(given)
                centre = operand(centre)
            elif op == "guard":
                centre = radius = None
            elif statement.programs or op in having("loops", "calls"):
                raise _NoEnclosure
            else:
                operands = self._operands(statement, self._centres.__getitem__)
                centre, radius = bind(op, operands, *params), None
                if any(i != ZERO and self._radii[i] is not None for i in args):
                    radius = self._radius(statement, centre)
            self._centres.append(centre)
            self._radii.append(radius)

    def _operands(self, statement: Statement, value_of: Callable[[int], Any]) -> list[Any]:
        """A tuple may hold a symbolic zero."""
        types: Any = getattr(statement.type, "elements", ())
        return [
            np.zeros(types[k].shape, types[k].dtype) if i == ZERO else value_of(i)
            for k, i in enumerate(statement.args)
        ]

    def _require(self, holds: Any) -> None:
        self.doubts = self.doubts + np.sum(~holds)

    def _or_zeros(self, i: int) -> Any:
        """The radius as an operand. Indices and conditions stand for themselves."""
        statement, radius = self._statements[i], self._radii[i]
        if statement.op == "tuple":
            return bind("tuple", self._operands(statement, self._or_zeros))
        type_: Any = statement.type
        if type_.dtype.kind != "f":
            return self._centres[i]
        return np.zeros(type_.shape, type_.dtype) if radius is None else operand(radius)

    def _radius(self, statement: Statement, centre: Any) -> Any:
        op, args, params, type_, _ = statement
        kinds = {t.dtype.kind for t in leaf_types(type_)}
        if op == "tuple":
            return True
        if op == "getindex" or (kinds != {"f"} and op not in _CHOICES):
            raise _NoEnclosure
        if op in _SUMS:
            op = {"subtract": "add"}.get(op, op)
            radii = list(map(self._or_zeros, args))
            return wrap(radii[0] if op == "negative" else bind(op, radii, *params))
        x, *others = (wrap(self._centres[i]) for i in args)
        r, *rest = (wrap(self._or_zeros(i)) for i in args)
        if op in _PRODUCTS:
            times = np.matmul if op.endswith("matmul") else np.multiply
            return times(abs(x), rest[0]) + times(r, abs(others[0]) + rest[0])
        if op in ("divide", "chain_divide"):
            self._require(2 * rest[0] <= abs(others[0]))
            return (r + abs(wrap(centre)) * rest[0]) / (abs(others[0]) - rest[0])
        if op in _CHOICES:
            self._require((r + rest[0] < abs(x - others[0])) | (r + rest[0] == 0))
            if op not in ("maximum", "minimum"):
                return None
            return np.where(wrap(centre) == x, r, rest[0])
        if op == "power":
            # A low whole power is a polynomial, and any other is the exponential of a logarithm.
            is_low = (others[0] == np.rint(others[0])) & (others[0] >= 0) & (others[0] <= 4)
            is_mild = r * np.maximum(abs(others[0]), 2) <= abs(x)
            self._require((is_low | is_mild) & (rest[0] == 0))
            values = [size ** others[0] for size in (abs(x) + r, np.maximum(abs(x) - r, 0))]
            return np.maximum(*(abs(value - abs(wrap(centre))) for value in values))
        if op in _SCALES:
            self._require(r <= _SCALES[op])
        elif op in _POLES:
            self._require(2 * r <= abs(x - _POLES[op]))
        else:
            raise _NoEnclosure
        if op in ("sin", "cos"):
            return r
        ends = (wrap(bind(op, [operand(end)])) for end in (x - r, x + r))
        return np.maximum(*(abs(value - wrap(centre)) for value in ends))


@functools.lru_cache(maxsize=128)
def _screen(slope: IR) -> list[Function]:
    """A list of the function, which is emptied if the slope turns out to have no enclosure."""
    program = optimised(slope)

    def is_doubtful(centre: Any, radius: Any, shared: list[Any]) -> Any:
        own = [(centre[0], radius[0]), (centre[1:], radius[1:])]
        (enclosures := _Enclosures(program)).run([*own, *((x, None) for x in shared)])
        return enclosures.doubts > 0

    def of_steps(starts: Any, stops: Any, bends: Any, *shared: Any) -> Any:
        radii = abs(stops - starts) / 2 + abs(bends)
        return vmap(lambda *ball: is_doubtful(ball[0], ball[1], list(shared)))(
            (starts + stops) / 2, radii
        )

    return [jit(of_steps)]


def doubtful_steps(slope: IR, shared: Sequence[Any], points: Any, bends: Any) -> Any:
    """Whether the slope may be rough in each step between the `points`, which have the time first.

    `bends` say by how much the tangent at each step's start misses its end.
    """
    count, screen = len(bends), _screen(slope)
    rows = np.zeros((3, 1 << max(count - 1, 15).bit_length(), points.shape[1]))
    rows[0, :count], rows[1, :count], rows[2, :count, 1:] = points[:-1], points[1:], bends
    rows[:2, count:] = points[0]
    try:
        with np.errstate(all="ignore"):
            return screen[0](*rows, *shared)[:count] if screen else np.ones(count, bool)
    except (_NoEnclosure, IndexError, DifferentiationError):
        screen.clear()
        return np.ones(count, bool)
