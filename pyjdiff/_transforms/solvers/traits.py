"""What the statements of a slope say about how rough it can be."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pyjdiff._ir.declarations import having
from pyjdiff._ir.host import HOST_PRIMITIVES, accuracy_of
from pyjdiff._ir.program import IR, ZERO, Statement, input_types, leaf_types, statements_in
from pyjdiff._transforms.solvers.roughness import ROUNDING

#: Sums, products and rearrangements. `divide` and `power` may be too.
_POLYNOMIAL = having(linear="jointly") | having(linear="separately") | {"input", "call", "cond"}
_SMOOTH, _SWITCHES = having("smooth"), having("switches", "extreme", compares="order")
_INEXACT = having("calls", loops="conditional")


class Traits(NamedTuple):
    #: The share of its values to which inner solvers or single precision compute it.
    accuracy: float
    #: Whether it iterates or calls out, so that it may have small jumps that are errors.
    is_inexact: bool
    #: Whether its derivative may not be that of its values.
    has_own_rule: bool
    #: Whether it is a polynomial in the state and the moving operands. Then no edge can move.
    is_polynomial: bool
    #: Whether it compares or rounds any of those.
    switches: bool
    #: Whether it may have a kink that moves, such as that of `sqrt(x**2)`.
    may_kink: bool
    #: Whether it compares and rounds nothing at all, not even the time.
    is_seamless: bool
    #: Whether it is no polynomial in the time.
    is_forced: bool


def _dependent(program: IR, inputs: Sequence[bool]) -> Iterator[tuple[Statement, list[Statement]]]:
    """The statements, at any depth, that depend on those `inputs`, each with its other operands."""
    depends: list[bool] = []
    remaining = iter(inputs)
    for statement in program.statements:
        flags = [i != ZERO and depends[i] for i in statement.args]
        depends.append(next(remaining) if statement.op == "input" else any(flags))
        if not depends[-1]:
            continue
        last = [program.statements[i] for i in statement.args[-1:] if not flags[-1]]
        yield statement, last
        for part in statement.programs:
            count = len(input_types(part))
            is_plain = statement.op in ("call", "cond")
            yield from _dependent(part, flags[len(flags) - count :] if is_plain else [True] * count)


def _is_polynomial(statement: Statement, fixed: list[Statement]) -> bool:
    if statement.op == "power":
        return any(s.op == "literal" and s.param("value") in (2, 3) for s in fixed)
    if statement.op == "cast":
        return bool(statement.param("dtype").kind == "f")
    return statement.op in _POLYNOMIAL or (statement.op == "divide" and bool(fixed))


def _switches(statement: Statement) -> bool:
    op = statement.op
    return op in _SWITCHES or (op == "cast" and statement.param("dtype").kind in "iu")


def _stops_gradient(program: IR) -> bool:
    """A solver stops that of its guess and of its counts, which is no change of rule."""
    statements = program.statements
    guesses = {i for s in statements if s.op in ("host", "implicit") for i in s.args}
    counts = {i for i, s in enumerate(statements) if s.op == "ode"}
    return any(
        s.op == "stop_gradient"
        and i not in guesses
        and counts.isdisjoint(statements[s.args[0]].args)
        for i, s in enumerate(statements)
    )


@functools.lru_cache(maxsize=128)
def traits_of(slope: IR, moving: tuple[int, ...]) -> Traits:
    """`moving` are the shared operands that are differentiated."""
    statements = list(statements_in(slope))
    ops = {s.op for s in statements}
    parts = [slope, *(x for s in statements for x in s.programs)]
    count = len(input_types(slope)) - 2
    moved = list(_dependent(slope, [False, True, *(i in moving for i in range(count))]))
    varying = _dependent(slope, [True, True, *[False] * count])
    is_single = any(t.dtype == np.float32 for s, _ in varying for t in leaf_types(s.type))
    # The tail of a jump is about a thirtieth of it.
    errors = [accuracy_of(s.param("callee")) / 30 for s in statements if s.op in HOST_PRIMITIVES]
    switches = any(_switches(s) for s, _ in moved)
    others = {s.op for s, fixed in moved if not _is_polynomial(s, fixed)}
    return Traits(
        max([1e-6 if is_single else ROUNDING, *errors]),
        not ops.isdisjoint(_INEXACT),
        "custom_vjp" in ops or any(map(_stops_gradient, parts)),
        not others,
        switches,
        not others <= _SMOOTH,
        not any(map(_switches, statements)),
        not all(
            itertools.starmap(_is_polynomial, _dependent(slope, [True, *[False] * (count + 1)]))
        ),
    )
