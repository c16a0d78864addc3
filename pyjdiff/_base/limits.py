"""Bounds on what is traced (`docs/reference/runtime.md`). Julia's are in `julia/ir/limits.jl`."""

from typing import NoReturn

from pyjdiff._base.errors import explain

MAX_TREE_DEPTH = 200
#: The transforms put the user's trees into a few tuples of their own.
DEEPEST = MAX_TREE_DEPTH + 4
#: A compiled loop is a few operations, however long it runs.
MAX_TRACE_LENGTH = 5_000_000
#: Python takes minutes to reach that. So a loop that has recorded this many operations, or recorded
#: in this many steps, goes on only if it is known to end within the limit.
MAX_OPEN_OPERATIONS, MAX_OPEN_STEPS = 500_000, 100_000


def refuse_depth() -> NoReturn:
    cause = f"A tree is nested more than {MAX_TREE_DEPTH} levels deep, or contains itself."
    raise ValueError(explain(cause, "Flatten it into a list or a dict."))
