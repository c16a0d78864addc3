"""`checkpoint`: recomputing values in the backward pass, in place of keeping them."""

import functools
import weakref
from dataclasses import replace
from typing import Any

from pyjdiff._base.errors import check_callable
from pyjdiff._base.trees import flatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import IR, ZERO, Statement, needed_in
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.tape import CURRENT, Node, Tape, bind, bind_known
from pyjdiff._trace.tracer import Tracer, lift
from pyjdiff._transforms.control.bodies import Function
from pyjdiff._transforms.control.subprograms import Body, over_shared_operands
from pyjdiff._transforms.running.binding import involves

_HOLD_BODIES = having("keeps_checks") - {"call"}
#: The checkpoints that hold others, by position: where each began, and the tuple of its results.
_outer: weakref.WeakKeyDictionary[Tape, dict[int, tuple[int, int]]] = weakref.WeakKeyDictionary()


def checkpoint(f: Function) -> Function:
    """Return `f` with a gradient that needs less memory, since it computes `f` a second time.

    The gradient keeps only what `f` reads, and none of the values inside it. `f` may be any code.
    It runs once for each call, and only the compiled program repeats it.

    >>> @pjd.checkpoint
    ... def ten_steps(state):
    ...     for _ in range(10):
    ...         state = np.sin(state)
    ...     return state
    >>> pjd.grad(lambda t: ten_steps(ten_steps(t)))(0.0)
    1.0

    In a loop of `n` steps, a checkpoint around every `sqrt(n)` of them cuts the memory to about
    `2 * sqrt(n)` states. A loop that pyjdiff has compiled takes checkpoints by itself.
    """
    check_callable(f, "checkpoint")

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        tape = CURRENT.tape
        if tape is None:
            return f(*args, **kwargs)
        # Its statements stay on the tape as well. They serve its guards, and values that leave it
        # by other ways than its result; the rest of them is dead code.
        with Region(tape, differentiated=False) as region:
            result = intercept(f)(*args, **kwargs)
            bases = _bases_changed_since(region.start, result)
            if not bases:
                return result
            nodes = [tape.read(base._node) for base in bases]
            program, captures = region.extract(results := bind("tuple", nodes))
        body = Body(_needed_part(tape, program), 0, captures, None, [], [])
        programs, operands = over_shared_operands(body)
        packed = bind_known("checkpoint", operands, tuple(n.value for n in nodes), *programs)
        if any(statement.op == "checkpoint" for statement in programs[0].statements):
            _outer.setdefault(tape, {})[packed.id] = region.start, results.id
        # The same tracers are returned, so whatever they share memory with, they still do.
        for i, (base, node) in enumerate(zip(bases, nodes)):
            base._node = Node(tape, bind("getindex", (packed,), i).id, node.value, node.regions)
        return result

    return reads_only((), recomputed)


def _needed_part(tape: Tape, program: IR) -> IR:
    """What the output of `program`, which is the end of `tape`, is computed from.

    An inner checkpoint is there both as a statement and as the steps that it stands for. To keep
    both would double the program at each level.
    """
    statements, outer = list(program.statements), _outer.get(tape, {})
    shift, needed = len(statements) - len(tape.statements), {program.output}
    for i in reversed(range(len(statements))):
        if i in needed and statements[i].op == "checkpoint" and i - shift in outer:
            start, results = (id_ + shift for id_ in outer[i - shift])
            # A value has left it by another way, so its steps are needed in any case.
            if any(k in needed and statements[k].args for k in range(start, i)):
                statements[i] = statements[i]._replace(op="identity", args=(results,), params=())
        if i in needed:
            needed.update(statements[i].args)
    return _only(needed, replace(program, statements=tuple(statements)))


def _only(needed: set[int], program: IR) -> IR:
    """`program` with its inputs and the `needed` statements, whose bodies lose dead steps too."""
    place: dict[int, int] = {ZERO: ZERO}
    kept: list[Statement] = []
    for i, (op, args, params, type_, source) in enumerate(program.statements):
        if i in needed or op == "input":
            if op in _HOLD_BODIES and involves(("checkpoint",), op, params):
                params = tuple(_only(needed_in(p), p) if type(p) is IR else p for p in params)
            place[i] = len(kept)
            kept.append(Statement(op, tuple(place[arg] for arg in args), params, type_, source))
    return IR(tuple(kept), place[program.output], program.output_type)


def _bases_changed_since(start: int, tree: Any) -> list[Tracer]:
    tracers = [leaf for leaf in map(lift, flatten(tree)[0]) if type(leaf) is Tracer]
    bases = {id(base): base for base in (t if t._base is None else t._base for t in tracers)}
    return [base for base in bases.values() if base._node.id >= start]
