"""`scan` and `while_loop`: loops whose body is traced once."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, GuardFailed, check_callable, explain, name_of
from pyjdiff._base.trees import Structure, flatten, paths, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._ir.program import ArrayType, TupleType
from pyjdiff._trace.labels import as_bare_array, check_unlabelled, is_labelled
from pyjdiff._trace.session import (
    check_plain,
    current_or_new_tape,
    is_numeric,
    leaf_value,
    plain_results,
    results_of,
)
from pyjdiff._trace.tape import Node, Tape, Value, cast, guard
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, Kind, kind_of, lift, wrap
from pyjdiff._trace.views import sample_row
from pyjdiff._transforms.control.attempts import speculate
from pyjdiff._transforms.control.bodies import Function, check_same_tree, conformed, trace_body
from pyjdiff._transforms.control.cond import truth_of
from pyjdiff._transforms.control.subprograms import Body, adapts, over_shared_operands
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.running.binding import bind_unless_endless

_RULE = "A loop must return its carry as it took it"


@dataclass
class _Arrays:
    """The leaves of a tree that a loop takes."""

    nodes: list[Node]
    kinds: list[Kind]
    structure: Structure


def _arrays_of(tape: Tape, tree: Any, name: str) -> _Arrays:
    leaves, structure = flatten(tree)
    leaves = [as_bare_array(leaf) if is_labelled(leaf) else lift(leaf) for leaf in leaves]
    for leaf, path in zip(leaves, paths(structure, name)):
        if not is_numeric(leaf):
            check_plain(leaf)
            cause = f"{path} is a {getattr(leaf, 'dtype', type(leaf).__name__)}, not numbers."
            raise TypeError(explain(cause, "Close over what is not an array or a number."))
    nodes = [tape.detached(tape.read(leaf_value(leaf))) for leaf in leaves]
    return _Arrays(nodes, list(map(kind_of, leaves)), structure)


def _carry_of(tape: Tape, init: Any) -> _Arrays:
    check_unlabelled(flatten(init)[0], "The carry of a loop")
    return _arrays_of(tape, init, "init")


def _trace_step(
    tape: Tape, carry: _Arrays, rows: list[Value], step: Function, transform: str, runs: bool = True
) -> tuple[Body, _Arrays]:
    """The body `step(carry, rows) -> (carry, ...)`, and the carry in the dtypes that it keeps."""
    count = len(carry.nodes)

    @functools.wraps(step, updated=())
    def of_leaves(values: list[Any]) -> Any:
        return step(unflatten(carry.structure, iter(values[:count])), values[count:])

    kinds = [*carry.kinds, *[ARRAY if row.ndim else NUMPY_SCALAR for row in rows]]
    # A carry that starts as a constant may be differentiated by the second step.
    regions = [tape.differentiated_regions] * count
    body = trace_body(tape, of_leaves, [*carry.nodes, *rows], kinds, transform, regions, not runs)
    assert body.structure is not None
    names = check_same_tree(carry.structure, body.structure[2][0], _RULE, "the carry")
    # What starts as a Python number is NumPy's, perhaps of another dtype, from the second step on.
    nodes, kinds = list(carry.nodes), list(carry.kinds)
    for i, after in enumerate(body.types[:count]):
        if adapts(kinds[i], nodes[i].dtype, after.dtype) and after.shape == ():
            nodes[i], kinds[i] = cast(nodes[i], after.dtype), body.kinds[i]
    if (nodes, kinds) != (carry.nodes, carry.kinds):
        carry = _Arrays(nodes, kinds, carry.structure)
        return _trace_step(tape, carry, rows, step, transform, runs)
    types = [ArrayType(node.dtype, node.shape) for node in carry.nodes]
    return conformed(body, types, names, _RULE), carry


def _run(op: str, f: Function, operands: list[Value], result: list[ArrayType], *params: Any) -> Any:
    try:
        return bind_unless_endless(op, operands, TupleType(tuple(result)), *params)
    except GuardFailed as failure:
        message = f"{name_of(f)} would raise an error at a later step of the {op}: {failure}"
        raise DifferentiationError(message) from None


def _step_count(sequences: _Arrays, length: int | None) -> int:
    counts = {} if length is None else {operator.index(length): "length"}
    for node, name in zip(sequences.nodes, paths(sequences.structure, "xs")):
        if node.ndim == 0:
            cause = f"{name} is a single number, so there is nothing to scan along."
            raise ValueError(explain(cause, "Give one array with a row for each step, not a list."))
        counts.setdefault(node.shape[0], name)
    if len(counts) != 1 or min(counts) < 0:
        found = ", ".join(f"{name} gives {n}" for n, name in counts.items()) or "nothing gives it"
        cause = f"scan needs one number of steps, but {found}."
        raise ValueError(explain(cause, "Give arrays of one length in xs, or give length."))
    return min(counts)


@follows_devices
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, as one compiled loop.

    It starts from the carry `init`, and returns the last carry and all the `y`s, stacked. Python's
    own loops are compiled too, so you need `scan` only where one cannot be, as when it calls a
    layer or a solver. See `docs/reference/loops.md`.

    >>> def smooth(rate, series):
    ...     def step(level, value):
    ...         return level + rate * (value - level), level
    ...     return pjd.scan(step, 0.0, series)
    >>> smooth(0.5, np.array([4.0, 4.0, 8.0]))
    (np.float64(5.5), array([0., 2., 3.]))
    >>> pjd.grad(lambda rate: smooth(rate, np.array([4.0, 4.0, 8.0]))[0])(0.5)
    7.0

    `xs` may be a tree. Without it, the loop runs `length` times. With `reverse` it starts from the
    last row. `unroll` is accepted for code that was written for JAX, and has no effect.

    The carry must keep its structure, shapes and dtypes, except that a Python number in `init`
    takes the dtype that `f` returns for it. The gradient stores the carry of each step, and
    computes the rest again. A step may write into its carry. If it touches only parts of a large
    array, as `a[i] = np.sin(a[i - 1])` does, it costs only those parts. A write inside a `cond`
    copies the array, so choose the value there and write it afterwards.

    What the function may do
    ------------------------

    The functions given to `scan`, `while_loop` and `cond` are traced once or twice, and are not
    called for each step. They may read any outer value, branch with `if`, fill a cache, and write
    into their own arrays, which include their copies of their arguments. These are refused:

    - A size that depends on the carry or the row, or a `while` on them that cannot be compiled. Use
      `np.where` or `while_loop`.
    - Writing into an outer array, using a stored traced value afterwards, or printing an integer or
      a boolean that changes from step to step. Return the value.
    - Random draws. Draw outside, and pass the numbers in `xs`.
    - Changing a variable, an attribute or a container that the function also reads; taking items
      from an outside iterator; reading a clock or a file; and calling a library that is not known
      to be pure (see `jit`). Put such state in the carry or in `xs`.

    Other side effects, such as `print` or a counter, happen only while tracing, and an enclosing
    traced function may not read what they left. Where NumPy would raise at a later step, the loop
    raises `IndexError`, or `DifferentiationError` with the line.
    """
    check_callable(f, "scan")
    with current_or_new_tape((init, xs)) as (tape, outermost):
        carry, sequences = _carry_of(tape, init), _arrays_of(tape, xs, "xs")
        steps, reverse = _step_count(sequences, length), bool(reverse)

        @functools.wraps(f, updated=())
        def step(state: Any, rows: list[Any]) -> Any:
            result = intercept(f)(state, unflatten(sequences.structure, iter(rows)))
            if type(result) not in (tuple, list) or len(result) != 2:
                cause = f"scan needs a pair from {name_of(f)}."
                raise TypeError(explain(cause, "Return (carry, y), or (carry, None)."))
            return tuple(result)

        rows = [sample_row(node, steps - 1 if reverse else 0) for node in sequences.nodes]
        with np.errstate(all=None if steps else "ignore"):
            body, carry = _trace_step(tape, carry, rows, step, "scan", runs=steps > 0)
        (program,), shared = over_shared_operands(body)
        count, operands = len(carry.nodes), [*carry.nodes, *sequences.nodes, *shared]
        stacked = [t._replace(shape=(steps, *t.shape)) for t in body.types[count:]]
        params = program, count, len(rows), steps, reverse
        packed = _run("scan", f, operands, body.types[:count] + stacked, *params)
        kinds = carry.kinds + [ARRAY] * len(stacked)
        result = unflatten(body.structure, results_of(packed, kinds))
        return plain_results(result) if outermost else result


@follows_devices
def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `value = body(value)` while `test(value)` holds, as one compiled loop.

    It starts from `init`, and returns the last value. The number of steps may differ from call to
    call, and between the members of a `vmap`. Both functions have the limits that are described
    under `scan`.

    >>> def root(a):
    ...     return pjd.while_loop(lambda r: abs(r * r - a) > 1e-12, lambda r: (r + a / r) / 2, a)
    >>> pjd.vmap(pjd.grad(root))(np.array([4.0, 100.0])).round(9)
    array([0.25, 0.05])

    It has derivatives of any order in both modes. They are those of the steps that ran, so the
    number of steps counts as a constant.
    """
    check_callable(test, "while_loop")
    check_callable(body, "while_loop")
    with current_or_new_tape(init) as (tape, outermost):
        result = _while_loop(tape, test, body, _carry_of(tape, init))
        return plain_results(result) if outermost else result


def _while_loop(tape: Tape, test: Function, body: Function, first: _Arrays) -> Any:
    carry = first

    @functools.wraps(test, updated=())
    def verdict(values: list[Any]) -> Any:
        result = intercept(test)(unflatten(first.structure, iter(values)))
        return wrap(truth_of(result, f"The result of {name_of(test)}"), NUMPY_SCALAR)

    def trace_test(carry: _Arrays) -> Body:
        regions = [tape.differentiated_regions] * len(carry.nodes)
        return trace_body(tape, verdict, carry.nodes, carry.kinds, "while_loop", regions)

    def trace_step() -> Body:
        nonlocal carry
        step = functools.wraps(body, updated=())(lambda value, _: (intercept(body)(value),))
        traced, carry = _trace_step(tape, first, [], step, "while_loop")
        return traced

    condition = trace_test(first)
    varies = any(node.is_mapped for node in (*first.nodes, *condition.captures))
    if condition.samples[0]:
        step: Body | None = trace_step()
    else:
        step = speculate(tape, trace_step, f"The body {name_of(body)} of while_loop", not varies)
    if step is None:
        guard(truth_of(verdict(list(map(wrap, first.nodes, first.kinds))), "The test"))
        return unflatten(first.structure, map(wrap, first.nodes, first.kinds))
    programs, shared = over_shared_operands(
        condition if carry is first else trace_test(carry), step
    )
    packed = _run("while_loop", body, [*carry.nodes, *shared], step.types, *programs)
    return unflatten(first.structure, results_of(packed, carry.kinds))
