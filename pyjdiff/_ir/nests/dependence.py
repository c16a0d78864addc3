"""What each value and array of some code depends on, whatever the order of its instructions."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pyjdiff._ir.nests.code import NONE, WRITES, Code, Instruction
from pyjdiff._ir.program import input_types

#: A value by its number, or an array by the complement of its own, `~array`.
Node = int


class Edge(NamedTuple):
    source: Node
    target: Node
    #: Whether a gradient passes along it. If not, the source only decides or selects.
    is_smooth: bool


def edges_of(
    code: Code, block: Sequence[Instruction], controls: tuple[Node, ...] = ()
) -> Iterator[Edge]:
    """`controls` decide whether the block runs, and how often."""
    arrays = code.arrays
    for op, result, args, array, param, blocks, _ in block:
        if op == "call":
            count = len(input_types(param.program))
            sources, targets = (
                [~a for a in part] for part in (param.arrays[:count], param.arrays[count:])
            )
        elif op in WRITES:
            sources, targets = list(args), [~array]
        else:
            sources, targets = (
                [*args, ~array] if array != NONE else list(args),
                [result] * (result != NONE),
            )
        for target in targets:
            is_float = (
                op != "stop_gradient"
                and (code.dtypes[target] if target >= 0 else arrays[~target].dtype).kind in "fc"
            )
            for x in sources:
                yield Edge(
                    x,
                    target,
                    is_float and (code.dtypes[x] if x >= 0 else arrays[~x].dtype).kind in "fc",
                )
            if target < 0:
                for control in controls:
                    yield Edge(control, target, False)
        for inner in blocks:
            yield from edges_of(code, inner, (*controls, *sources))


def spread(edges: Sequence[Edge], marks: Mapping[Node, int]) -> dict[Node, int]:
    """For each node, the union of the `marks`, which are sets of bits, of all that lead to it."""
    found, has_grown = defaultdict(int, marks), True
    while has_grown:
        has_grown = False
        for source, target, _ in edges:
            if found[source] & ~found[target]:
                found[target] |= found[source]
                has_grown = True
    return found


def smooth(edges: Sequence[Edge]) -> list[Edge]:
    return [edge for edge in edges if edge.is_smooth]


class Dependence(NamedTuple):
    """For each node, a bit for each input that it depends on: in any way, and with a gradient."""

    at_all: dict[Node, int]
    smoothly: dict[Node, int]


@functools.lru_cache(maxsize=256)
def dependence_of(code: Code) -> Dependence:
    edges, marks = list(edges_of(code, code.body)), {~i: 1 << i for i in range(len(code.inputs))}
    return Dependence(spread(edges, marks), spread(smooth(edges), marks))
