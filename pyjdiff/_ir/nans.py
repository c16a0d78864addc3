"""`debug_nans`: finding the statement that a NaN in a result came from.

The program is run again in NumPy, and each new NaN gets the number of its statement as a payload,
which arithmetic passes on. So a NaN that `where` discards is not blamed for another one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from pyjdiff._base.memory import real_parts
from pyjdiff._base.source import describe
from pyjdiff._ir.interpreter import Evaluate, Interpreter
from pyjdiff._ir.nests.evaluation import evaluate_nest
from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.program import IR, Statement, leaf_types, leaf_values, nest

DEBUGGING = ContextVar("debug_nans", default=False)

#: A payload is the leading bits of the fraction after the quiet bit, which float32 keeps too.
_PAYLOAD_BITS = 22


@contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """Within this `with` block, a transform whose result holds NaN raises `FloatingPointError`.

    The message names the first operation that gave one of those NaNs, and its line. A NaN that
    `where` discards is not blamed.

    >>> with pjd.debug_nans(), np.errstate(invalid="ignore"):
    ...     pjd.grad(lambda v: np.sum(np.sqrt(v)))(np.array([1.0, -1.0]))
    Traceback (most recent call last):
    FloatingPointError: sqrt(-1.0) is the first statement to yield NaN, at [1] of its result...

    No loop is compiled inside the block. Once a NaN has appeared, the search runs the program again
    in NumPy, which is slow. `enabled=False` turns the check off.
    """
    token = DEBUGGING.set(enabled)
    try:
        yield
    finally:
        DEBUGGING.reset(token)


def holds_nan(arrays: Sequence[Any]) -> bool:
    return any(array.dtype.kind in "fc" and np.isnan(array).any() for array in arrays)


def _payloads(real: Any) -> Any:
    """The payload of each NaN, and 0 for every other element."""
    bits = real.astype(np.float64).view(np.uint64) >> np.uint64(51 - _PAYLOAD_BITS)
    return np.where(np.isnan(real), bits % 2**_PAYLOAD_BITS, 0)


def _marks(value: Any) -> set[int]:
    reals = [real for leaf in leaf_values(value) for real in real_parts(np.asarray(leaf))]
    return {int(mark) for real in reals for mark in np.unique(_payloads(real))} - {0}


def _nan_with(mark: int) -> Any:
    return np.uint64(0xFFF << 51 | mark << 51 - _PAYLOAD_BITS).view(np.float64)


class _Search:
    def __init__(self, compute: Evaluate) -> None:
        self._compute = compute
        #: For each payload from 1, what to say about it.
        self.origins: list[str] = []

    def marked(self, value: Any, origin: Any, fresh: bool = False) -> Any:
        """`value` with its plain NaNs marked. `origin` is a mark, or gives the text of one."""
        if type(value) is tuple:
            return tuple(self.marked(part, origin, fresh) for part in value)
        if not holds_nan([value]):
            return value
        value = np.array(value)
        for real in real_parts(value):
            if (new := np.isnan(real) & (fresh | (_payloads(real) == 0))).any():
                if callable(origin):
                    self.origins.append(origin(new))
                    origin = len(self.origins)
                real[new] = _nan_with(origin)
        return value

    def evaluate(self, statement: Statement, operands: list[Any]) -> Any:
        if statement.op == "guard":  # it has passed already
            return ()
        try:
            if statement.op in NESTS:
                run = Interpreter(self.evaluate).run
                result = evaluate_nest(statement, operands, run, self.evaluate)
            else:
                result = self._compute(statement, operands)
        except np.linalg.LinAlgError:
            types = leaf_types(statement.type)
            result = nest(statement.type, (np.full(t.shape, np.nan, t.dtype) for t in types))
        if not holds_nan(list(leaf_values(result))):
            return result
        # Not every routine passes payloads on: one that has lost them inherits the earliest.
        if (inherited := _marks(tuple(operands))) and inherited.isdisjoint(_marks(result)):
            return self.marked(result, min(inherited))
        return self.marked(result, lambda new: _blame(statement, operands, new))


def _blame(statement: Statement, operands: list[Any], new: Any) -> str:
    index = tuple(int(i) for i in np.argwhere(new)[0])
    call = statement.op
    if (
        isinstance(getattr(np, call.removeprefix("chain_"), None), np.ufunc)
        and "matmul" not in call
    ):
        call += f"({', '.join(str(np.broadcast_to(x, new.shape)[index]) for x in operands)})"
    place = f", at {list(index)} of its result" if index else ""
    return (
        f"{call} is the first statement to yield NaN{place}. It computes this line, or its "
        f"gradient:\n{describe(statement.source)}"
    )


def find_nan(program: IR, arrays: Sequence[Any], compute: Evaluate) -> FloatingPointError:
    """The error for an optimised `program` whose result, for these input `arrays`, holds NaN."""
    search = _Search(compute)
    given = "The NaN in the result was in an argument, or in an array that the function reads."
    leaves = (search.marked(array, lambda _: given, fresh=True) for array in arrays)
    inputs = [nest(s.type, leaves) for s in program.statements if s.op == "input"]
    with np.errstate(all="ignore"):
        marks = _marks(Interpreter(search.evaluate).run(program, inputs))
    if not marks:
        return FloatingPointError("The result holds NaN, but not when NumPy computes it again.")
    return FloatingPointError(search.origins[min(marks) - 1])
