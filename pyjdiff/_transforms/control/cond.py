"""`cond`: a branch that is part of the program."""

import functools
from typing import Any

import numpy as np

from pyjdiff._base.errors import check_callable, explain, name_of
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.labels import check_unlabelled
from pyjdiff._trace.session import is_numeric, results_of
from pyjdiff._trace.tape import Node, Value, cast, specialise, value_of
from pyjdiff._trace.tracer import PYTHON_NUMBER, lift, peek
from pyjdiff._transforms.control.attempts import speculate
from pyjdiff._transforms.control.bodies import (
    Function,
    check_same_tree,
    conformed,
    trace_body,
    unshared,
)
from pyjdiff._transforms.control.subprograms import Body, adapts, over_shared_operands
from pyjdiff._transforms.devices import call_plainly, follows_devices
from pyjdiff._transforms.running.binding import bind_traced

_RULE = "The branches of cond must return alike"


def truth_of(value: Any, name: str) -> Value:
    """A number, traced or not, as one boolean."""
    value = lift(value)
    if not is_numeric(value) or np.ndim(peek(value)) != 0:
        shape = np.shape(peek(value)) if is_numeric(value) else None
        found = f"an array of shape {shape}" if shape else f"a {type(value).__name__}"
        way_out = "Reduce an array with np.any or np.all, or choose elementwise with np.where."
        raise TypeError(explain(f"{name} must be one boolean, but it is {found}.", way_out))
    return cast(operand(value), np.dtype(bool))


@follows_devices
def cond(p: Any, on_true: Function, on_false: Function, *args: Any) -> Any:
    """Return `on_true(*args) if p else on_false(*args)`, with both sides in one program.

    Python's own `if` works on traced values, but `jit` traces each path through it separately. Use
    `cond` where that makes too many paths.

    >>> pjd.vmap(lambda v: pjd.cond(v > 0, np.sqrt, np.square, v))(np.array([9.0, -3.0]))
    array([3., 9.])

    Both functions must return the same structure, shapes and dtypes, and have the limits that are
    described under `scan`. They get copies of `args`, and the result is a copy too, so close over a
    large array rather than pass it.

    If `p` is a constant, or a Python `bool` outside `vmap` and loops, only the chosen function
    runs. Otherwise both are traced on the values at hand, and both have their side effects. If the
    one that is not chosen raises, or takes a Python decision from a traced value, `jit` treats `p`
    as it does the condition of an `if`. Inside `vmap` or a loop, such an error becomes a
    `DifferentiationError`.

    Under `vmap`, members that disagree run both sides. If a side could raise on values that are not
    meant for it, as indexing and `solve` can, or holds a `while_loop` or a `custom_vjp`, the
    members run one at a time instead.
    """
    check_callable(on_true, "cond")
    check_callable(on_false, "cond")
    chosen = truth_of(p, "The first argument of cond")
    taken, other = (on_true, on_false) if value_of(chosen) else (on_false, on_true)

    def call(branch: Function) -> Any:
        # Each has arguments of its own, so that the other never sees what it writes into them.
        return call_plainly(branch, *unshared(args))

    if type(chosen) is not Node or not chosen.tape.replayed:
        return unshared(call(taken))
    tape = chosen.tape

    def trace(branch: Function) -> Body:
        @functools.wraps(branch, updated=())
        def run(_: Any) -> Any:
            check_unlabelled(flatten(result := call(branch))[0], "The result of cond")
            return result

        return trace_body(tape, run, (), (), "cond", repeats=False)

    what = f"The branch {name_of(other)} of cond"
    unused = speculate(tape, lambda: trace(other), what, optional=not chosen.is_mapped)
    if unused is None:
        specialise(chosen)
        return unshared(call(taken))
    used = trace(taken)
    names = check_same_tree(used.structure, unused.structure, _RULE, "the result")
    types = [
        b if adapts(kind, a.dtype, b.dtype) else a
        for kind, a, b in zip(used.kinds, used.types, unused.types)
    ]
    used, unused = (conformed(body, types, names, _RULE) for body in (used, unused))
    bodies = (used, unused) if value_of(chosen) else (unused, used)
    programs, shared = over_shared_operands(*bodies)
    packed = bind_traced("cond", [chosen, *shared], tuple(used.samples), *programs)
    kinds = [b if a is PYTHON_NUMBER else a for a, b in zip(bodies[0].kinds, bodies[1].kinds)]
    return unflatten(used.structure, results_of(packed, kinds))
