"""Whether a backward function is linear in its cotangent, as forward mode assumes."""

from pyjdiff._ir.declarations import values_of
from pyjdiff._ir.program import IR, Statement, holds_floats, statements_in

#: The kinds of rule that a `custom_vjp` statement has; see `julia/control/custom_vjp.jl`.
ABSENT_RULE, LINEAR_RULE, NONLINEAR_RULE = range(3)

_LINEAR = values_of("linear")


def is_affine(program: IR, count: int) -> bool:
    """Whether the operations of `program` show it to be affine in its first `count` inputs."""
    varies = set(range(count))
    curved: set[int] = set()
    for i, statement in enumerate(program.statements):
        if moving := [k for k, arg in enumerate(statement.args) if arg in varies]:
            varies.add(i)
            if not (curved.isdisjoint(statement.args) and _is_linear(statement, moving)):
                curved.add(i)
    return program.output not in curved


def _is_linear(statement: Statement, moving: list[int]) -> bool:
    """In the operands at the positions `moving`."""
    if statement.op == "host":
        return moving[-1] < statement.param("linear")
    linear = _LINEAR.get(statement.op)
    if linear == "jointly" or statement.op == "custom_vjp":
        return holds_floats(statement.type)
    return len(moving) == 1 and linear in ("separately", moving[0])


def has_black_box_rule(program: IR) -> bool:
    """Whether forward mode would call a backward function once for each element of its result."""
    linear = (s for s in statements_in(program) if s.op == "host" and s.param("linear") > 0)
    return not all(getattr(s.param("callee"), "has_transpose", False) for s in linear)


def nonlinear_rule(program: IR) -> Statement | None:
    """A `custom_vjp` statement, at any depth, that has no forward mode."""
    rules = (s for s in statements_in(program) if s.op == "custom_vjp")
    return next((s for s in rules if s.param("rule") == NONLINEAR_RULE), None)
