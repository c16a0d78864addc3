"""Linear maps that SciPy computes while a program runs, and the solutions of linear systems.

The derivative of such a map is its transpose, and that of its transpose is the map again.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.matrix_roots import as_root
from pyjdiff._ir.host import HostFunction
from pyjdiff._numpy.containers import holds_differentiated, peek_all
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._trace.tape import CURRENT
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import call_host, record


class LinearMap(HostFunction):
    """Of `count` arrays, to as many that are like them. Its coefficients have no derivative.

    `apply(transposed, *options, *arrays, *coefficients)` computes it for the function `f` of SciPy.
    A transpose conjugates nothing.
    """

    has_transpose = True

    def __init__(self, f: Function, apply: Function, *options: Hashable, count: int = 1) -> None:
        super().__init__(name_of(f), (f, apply, options, count))
        self.refusal = (
            f"{self.name} has no derivative here in its matrix or coefficients, only in the array "
            "that it is applied to. Pass them through pjd.stop_gradient."
        )
        self._f, self._apply, self._options, self._count = f, apply, options, count

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        given = operands[: self._count]
        if not any(x.any() for x in given):  # as in `of_change`
            return given
        results = self._apply(bool(params[-1]), *self._options, *operands)
        results = [results] if self._count == 1 else results
        return [np.asarray(y, x.dtype, "C").reshape(x.shape) for x, y in zip(given, results)]

    def of_all(self, *operands: Array) -> list[Array]:
        results = returning(peek_all(operands[: self._count]))
        return record("host", operands, results.output_type, self, results, self._count, False)

    def __call__(self, *operands: Array) -> Array:
        return self.of_all(*operands)[0]

    def of_change(self, x: Array, *coefficients: Array) -> Array:
        """The map of how far `x` is from its present value, which is zero."""
        return self.with_constants(x - stopped(x), *coefficients)

    def with_constants(self, x: Array, *coefficients: Array) -> Array:
        """The map of `x`, with no gradient for the `coefficients`."""
        tape = CURRENT.tape
        assert tape is not None
        if tape.open_regions.bit_count() + tape.mode.in_solver <= 1:
            return self(x, *stop_gradient(coefficients))
        # A batch of host statements is a loop, whose gradient does not see a `stop_gradient`
        # before it, and would ask for that of the coefficients. Integers have none.
        types = tuple((np.dtype(a.dtype), a.shape) for a in coefficients)
        samples = [np.empty(a.size * a.dtype.itemsize, np.uint8) for a in coefficients]
        encoded = call_host(_Bytes(self.name, self.name), list(coefficients), *samples)
        return LinearMap(self._f, _decoded, self._apply, self._options, types)(x, *encoded)


class _Bytes(HostFunction):
    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        return [np.ravel(x).view(np.uint8) for x in operands]


def _decoded(transposed: bool, apply: Function, options: Any, types: Any, x: Any, *raw: Any) -> Any:
    coefficients = (a.view(dtype).reshape(shape) for a, (dtype, shape) in zip(raw, types))
    return apply(transposed, *options, x, *coefficients)


def solution(inverse: LinearMap, product: Function, b: Array, matrix: Sequence[Array]) -> Array:
    """`inverse(b, *matrix)`, with derivatives in `matrix` too, which `product(x)` multiplies by."""
    if not holds_differentiated(matrix):
        return inverse.with_constants(b, *matrix)
    return as_solution(inverse(*stop_gradient((b, *matrix))), inverse, product, b, matrix)


def as_solution(
    found: Array, inverse: LinearMap, product: Function, b: Array, matrix: Sequence[Array]
) -> Array:
    """`found`, with the derivatives of the `x` for which `product(x)` is `b`."""

    def step(x: Array) -> Array:
        return inverse.of_change(product(x) - b, *matrix)

    return as_root(stopped(found), [b, *matrix], lambda _: step)
