"""A matrix that SciPy computes, with the derivatives of a root of the equation that defines it.

The chord method starts at SciPy's result, and solves with the Jacobian at that point. Its steps
change no value, and each makes the derivatives of one more order exact. So only the linear solve
needs a rule, which is the adjoint solve. A derivative of a higher order than was traced is refused.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed, name_of
from pyjdiff._base.source import user_source
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ir.host import HostFunction
from pyjdiff._ir.program import IR, ZERO, Statement, TupleType, Type, type_of
from pyjdiff._numpy.containers import holds_differentiated, peek_all
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.tape import CURRENT, bind, bind_known
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.control.linearity import ABSENT_RULE, LINEAR_RULE
from pyjdiff._transforms.control.templates import returning


class _Value(HostFunction):
    """`f` of arrays that are given by name, for as long as its result has the traced dtype."""

    def __init__(self, f: Function, names: Sequence[str], options: Any, dtype: Any) -> None:
        super().__init__(name_of(f), (f, tuple(names), tuple(options.items()), dtype))
        self._f, self._names, self._dtype = functools.partial(f, **options), names, dtype

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        try:
            result = np.asarray(self._f(**dict(zip(self._names, operands))))
        except ValueError as error:  # a new trace raises it where the user can catch it
            raise GuardFailed(f"{self.name} raised {error!r}") from None
        if result.dtype != self._dtype:
            raise GuardFailed(f"{self.name} gave {result.dtype}, and {self._dtype} when traced")
        return [result]


def computed_by(f: Function, arrays: dict[str, Array], **options: Any) -> Array:
    """`f(**arrays, **options)` for arrays of floats, which a program calls too. No gradient."""
    value = np.asarray(run_plain(f, **peek_all(arrays), **options))
    if not value.size:
        raise NoRule("an empty matrix")
    params = _Value(f, list(arrays), options, value.dtype), returning([value]), 0, False
    result = _first("host", list(map(stopped, arrays.values())), value, params)
    return stopped(result) if value.dtype.kind in "fc" else result


def _first(op: str, operands: Sequence[Array], value: Any, params: Sequence[Any]) -> Array:
    packed = bind_known(op, list(map(operand, operands)), (value,), *params)
    return wrap(bind("getindex", (packed,), 0))


class _Backward:
    """Writes the backward program of a `custom_vjp`, whose first input is the cotangent."""

    def __init__(self, *inputs: Type) -> None:
        self._statements = [Statement("input", (), (), type_, user_source()) for type_ in inputs]

    def add(self, op: str, args: Sequence[int], *params: Any, packed: bool = False) -> int:
        """A statement whose result is like the cotangent, or if `packed` a tuple of that."""
        first = self._statements[0]
        type_ = TupleType((first.type,)) if packed else first.type
        self._statements.append(first._replace(op=op, args=tuple(args), params=params, type=type_))
        return len(self._statements) - 1

    def first(self, op: str, args: Sequence[int], *params: Any) -> int:
        return self.add("getindex", [self.add(op, args, *params, packed=True)], 0)

    def rule(self, gradient: int) -> tuple[IR, int, int]:
        """The parameters of the statement. Without a `gradient`, it refuses to have one."""
        output = self.add("tuple", [gradient], packed=True)
        program = IR(tuple(self._statements), output, self._statements[output].type)
        return program, 1, ABSENT_RULE if gradient == ZERO else LINEAR_RULE


class LinearSolver(HostFunction):
    """A linear map of matrices that depends on others, which get no gradient."""

    def solve(self, right_side: Any, coefficients: list[Any], is_adjoint: bool) -> Any:
        raise NotImplementedError

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        result = np.empty_like(operands[0])
        for index in np.ndindex(result.shape[:-2]):
            right_side, *coefficients = (x[index] for x in operands)
            result[index] = self.solve(right_side, coefficients, params[-1])
        return [result]

    def _rule(self, samples: list[Any], depth: int, is_adjoint: bool) -> tuple[IR, int, int]:
        backward, (cotangent, *fixed) = _Backward(*map(type_of, samples)), range(len(samples))
        if not depth:
            return backward.rule(ZERO)
        params = self, returning(samples[:1]), 0, is_adjoint
        solved = backward.first("host", [cotangent, *fixed], *params)
        inner = self._rule(samples, depth - 1, not is_adjoint)
        return backward.rule(backward.first("custom_vjp", [solved, *fixed, cotangent], *inner))

    def of_change(self, right_side: Array, *coefficients: Array) -> Array:
        """The map of how far `right_side` is from its present value, which is zero."""
        batch, dtype = right_side.shape[:-2], right_side.dtype
        fixed = [np.broadcast_to(stopped(x), batch + x.shape[-2:]) for x in coefficients]
        zeros, fixed = np.zeros(right_side.shape, dtype), [x.astype(dtype) for x in fixed]
        # Forward mode takes two reverse passes.
        rule = self._rule(peek_all([zeros, *fixed]), 2 * _order(), is_adjoint=True)
        return _first("custom_vjp", [zeros, *fixed, right_side], zeros, rule)


def _order() -> int:
    """That of the derivatives being taken. A solver takes one more than it opens regions for."""
    tape = CURRENT.tape
    assert tape is not None
    return tape.differentiated_regions.bit_count() + tape.mode.in_solver


def _zero_rule(order: int) -> tuple[IR, int, int]:
    """For a zero that has `order` derivatives in a number, and refuses more."""
    backward = _Backward(*[type_of(np.float64(0))] * 2)
    if not order:
        return backward.rule(ZERO)
    zero = backward.add("literal", [], np.dtype(float), 0.0)
    slope = backward.first("custom_vjp", [zero, 1, 1], *_zero_rule(order - 1))
    return backward.rule(backward.add("chain_multiply", [0, slope]))


def as_root(
    found: Array, arrays: Sequence[Array], chord: Callable[[Array], Callable[[Array], Array]]
) -> Array:
    """`found`, with its derivatives in the `arrays` that it was computed from.

    `chord(start)` gives the function from an estimate to the step that is subtracted from it.
    """
    x, order = as_double(found), _order() if holds_differentiated(arrays) else 0
    with np.errstate(all="ignore"):
        if order:
            step = chord(x)
            for _ in range(order):
                x = x - step(x)
        zero, total = np.float64(0), sum(np.sum(as_double(a).real) for a in arrays)
        limit = _first("custom_vjp", [zero, total, total], zero, _zero_rule(order))
    return (x + limit).astype(found.dtype)
