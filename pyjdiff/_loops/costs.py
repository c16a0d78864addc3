"""What a compiled loop would have cost the trace, and what it decides from."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pyjdiff._ir.nests.code import LOOPS, NONE, Code, Instruction, flattened
from pyjdiff._ir.nests.dependence import dependence_of

#: What is assumed of a loop whose length is not known.
_USUAL_ROUNDS = 32
_ROUNDINGS = ("trunc", "floor", "ceil", "rint")


class Costs(NamedTuple):
    """Of one step."""

    #: About how many statements it would record.
    statements: float
    #: How many elements it computes, and how many it hands to the executor.
    elements: float
    handed_over: float
    #: A bit for each input from which Python would decide which way to go.
    decides_from: int
    has_fixed_sizes: bool


@functools.lru_cache(maxsize=256)
def costs_of(code: Code) -> Costs:
    literals = {x.result: x.param for x in code.body if x.op == "literal"}

    def count(block: Sequence[Instruction]) -> tuple[float, float, float]:
        totals = [0.0, 0.0, 0.0]
        for op, result, args, array, param, blocks, _ in block:
            rounds = literals.get(args[0], _USUAL_ROUNDS) if op in LOOPS else 0.5
            rounds = min(rounds, _USUAL_ROUNDS) if op == "for" and array != NONE else rounds
            for inner in map(count, blocks):
                scales = (1 if op == "each" else rounds, rounds, rounds)
                totals = [total + scale * part for total, scale, part in zip(totals, scales, inner)]
            if op == "call":
                totals[2] += sum(math.prod(code.arrays[a].shape) for a in param.arrays)
            elif result != NONE and args and code.dtypes[result].kind in "fc":
                totals[:2] = totals[0] + 1, totals[1] + 1
        return totals[0], totals[1], totals[2]

    (steps,) = (x for x in code.body if x.op == "steps")
    marks, deciding = dependence_of(code).at_all, 0
    loops = [x for x in flattened(steps.blocks[0]) if x.op in LOOPS]
    # A choice for each element is NumPy's to make.
    elementwise = {x.result for x in flattened([x for x in loops if x.op == "each"])}
    for op, result, args, array, _, _, _ in flattened([steps]):
        if op in ("if", *_ROUNDINGS, *LOOPS) or (op == "where" and result not in elementwise):
            deciding |= marks[args[0]] | (0 if array == NONE else marks[~array])
    return Costs(*count(steps.blocks[0]), deciding, all(x.args[0] in literals for x in loops))
