"""Tracing a function once, as the body of a statement that may run it many times or never."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import Structure, flatten, matches, paths, sketch, unflatten
from pyjdiff._capture.state.bodies import BodyScope
from pyjdiff._capture.state.journal import refuse_state
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import IR, NOTHING, ArrayType, Statement, TupleType
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.labels import keeping_labels
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.session import output_value
from pyjdiff._trace.tape import Node, Tape, Value, bind
from pyjdiff._trace.tracer import ARRAY, Kind, Tracer, kind_of, lift, node_of, wrap
from pyjdiff._transforms.control.branches.splitting import with_branches
from pyjdiff._transforms.control.subprograms import Body, adapts
from pyjdiff._transforms.running.binding import involves

Function = Callable[..., Any]

_LOOPS = having("loops", calls="python")


def trace_body(
    tape: Tape,
    f: Function,
    samples: Sequence[Value],
    kinds: Sequence[Kind],
    transform: str,
    regions: Sequence[int] = (),
    made_up: bool = False,
    repeats: bool = True,
) -> Body:
    """`f(values)`, for values that are like `samples` but that nothing may be decided from.

    `regions` has, for the leading values, the regions that they may come to depend on. With
    `made_up`, the body will never run on the `samples` themselves. Unless it `repeats`, it runs
    at most once.
    """
    trace = functools.partial(_trace_once, tape, f, samples, kinds, regions, made_up)
    return without_state(tape, f, transform, trace, repeats, may_not_run=made_up)


def without_state(
    tape: Tape,
    f: Function,
    transform: str,
    trace: Callable[[], Body],
    repeats: bool = True,
    may_not_run: bool = False,
    is_sealed: bool = True,
) -> Body:
    """`trace()` of `f`. If that `repeats`, it may change what it reads only to fill a cache."""
    with BodyScope(tape, f, transform, repeats, is_sealed) as scope:
        body = trace()
    if repeats and scope.has_state:
        if tape.mode.speculative or may_not_run:
            refuse_state(transform)
        with BodyScope(tape, f, transform, repeats, is_sealed) as again:
            second = trace()
        if again.has_state or not _compute_alike(tape, body, second):
            refuse_state(transform)
    return body


def _compute_alike(tape: Tape, *bodies: Body) -> bool:
    """Whether their outputs and guards are the same expressions."""
    numbers: dict[Any, int] = {}

    def number(*key: Any) -> int:
        return numbers.setdefault(key, len(numbers))

    def outer(node: Node) -> int:
        op, _, params, _, _ = tape.statements[node.id]
        return number(op, params, ()) if op == "literal" else number(node.id)

    def expressions(body: Body) -> tuple[int, set[int]]:
        inputs = iter([*(number("own", i) for i in range(body.own)), *map(outer, body.captures)])
        found: list[int] = []
        for op, args, params, _, _ in body.program.statements:
            operands = tuple(found[arg] for arg in args)
            found.append(next(inputs) if op == "input" else number(op, params, operands))
        guards = {n for n, s in zip(found, body.program.statements) if s.op == "guard"}
        return found[body.program.output], guards

    return expressions(bodies[0]) == expressions(bodies[1])


def _trace_once(
    tape: Tape,
    f: Function,
    samples: Sequence[Value],
    kinds: Sequence[Kind],
    regions: Sequence[int],
    made_up: bool,
) -> Body:
    with Region(tape, samples, mapped=True, made_up=made_up) as region:
        for node, bits in zip(region.inputs, regions):
            node.regions |= bits * (node.dtype.kind in "fc")
        try:
            result = with_branches(tape, f, lambda: f(list(map(wrap, region.inputs, kinds))))
            leaves, structure = flatten(result)
            kinds = [kind_of(lift(leaf)) for leaf in leaves]
            nodes = [tape.detached(tape.read(output_value(f, leaf))) for leaf in leaves]
            program, captures = region.extract(tape.read(bind("tuple", nodes)))
        finally:
            shared = _withdraw_private_statements(tape, region)
        program = _compact(without_guards(program, {i - len(tape.statements) for i in shared}))
    return Body(program, len(samples), captures, structure, kinds, [node.value for node in nodes])


def _withdraw_private_statements(tape: Tape, region: Region) -> list[int]:
    """Take what depends on varying values off the tape, and return the other statements.

    Those stay, so that their guards are checked once and where they were computed. Loops
    do not: their guards would make them run, perhaps for ever, when the body does not.
    """
    private = {node.id for node in (*region.inputs, *region.captures.values()) if node.is_mapped}
    shared = []
    for i in range(region.start, len(tape.statements)):
        op, args, params, _, _ = tape.statements[i]
        if i in private or not private.isdisjoint(args) or involves(_LOOPS, op, params):
            private.add(i)
            tape.statements[i] = NOTHING
        else:
            shared.append(i)
    return shared


def without_guards(program: IR, positions: set[int] | None = None) -> IR:
    """`program` without its guards, or without those at `positions`, counted from its end."""
    statements = tuple(
        NOTHING if statement.op == "guard" and (positions is None or i in positions) else statement
        for i, statement in enumerate(program.statements, -len(program.statements))
    )
    return replace(program, statements=statements)


def _compact(program: IR) -> IR:
    """Without the blanks that inner bodies left, which each enclosing one would hold again."""
    read = {program.output, *(arg for statement in program.statements for arg in statement.args)}
    kept = [
        i for i, statement in enumerate(program.statements) if i in read or statement != NOTHING
    ]
    if len(kept) == len(program.statements):
        return program
    place = {old: new for new, old in enumerate(kept)}
    statements = (program.statements[i] for i in kept)
    renumbered = tuple(s._replace(args=tuple(place[arg] for arg in s.args)) for s in statements)
    return IR(renumbered, place[program.output], program.output_type)


def conformed(body: Body, types: Sequence[ArrayType], names: Sequence[str], rule: str) -> Body:
    """`body` with leading outputs of the given `types`. `rule` says why they must be."""
    statements, output = list(body.program.statements), body.program.statements[body.program.output]
    args, samples = list(output.args), list(body.samples)
    for i, (found, wanted, name) in enumerate(zip(body.types, types, names)):
        if found == wanted:
            continue
        if found.shape != wanted.shape or not adapts(body.kinds[i], found.dtype, wanted.dtype):
            cause = f"{rule}, but {name} is a {wanted} in one and a {found} in the other."
            raise TypeError(explain(cause, "Give them the same shape and dtype."))
        statements.append(Statement("cast", (args[i],), (wanted.dtype,), wanted, output.source))
        args[i], samples[i] = len(statements) - 1, samples[i].astype(wanted.dtype)
    type_ = TupleType(tuple(statements[i].type for i in args))
    statements.append(output._replace(args=tuple(args), type=type_))
    return replace(body, program=IR(tuple(statements), len(statements) - 1, type_), samples=samples)


def check_same_tree(first: Structure, second: Structure, rule: str, name: str) -> list[str]:
    """The paths of the leaves of two trees that must be alike."""
    if not matches(first, second):
        cause = f"{rule}, but one is {sketch(first)} and the other {sketch(second)}."
        raise TypeError(explain(cause, "Give them the same structure."))
    return paths(first, name)


def unshared(tree: Any) -> Any:
    """`tree`, sharing memory with nothing, as if a statement had computed it."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(_copied, map(lift, leaves)))


def _copied(leaf: Any) -> Any:
    if type(leaf) is Tracer:
        return keeping_labels(leaf, wrap(node_of(leaf))) if leaf._kind is ARRAY else leaf
    return leaf.copy(order="K") if type(leaf) is np.ndarray or is_device_array(leaf) else leaf
