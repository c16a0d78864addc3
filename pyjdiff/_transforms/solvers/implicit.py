"""`implicit`: the derivatives of a solution, from the equation that it satisfies."""

import functools
from typing import Any

import numpy as np

from pyjdiff._base.errors import check_callable, explain, name_of
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._numpy.containers import holds_differentiated, lift_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.session import is_float, is_numeric
from pyjdiff._trace.tape import CURRENT, Tape, bind, bind_known, value_of
from pyjdiff._trace.tracer import kind_of, lift, wrap
from pyjdiff._transforms.control.black_boxes import NotArrays, call_black_box
from pyjdiff._transforms.control.bodies import unshared
from pyjdiff._transforms.control.side_results import inside_rule, noting_side_results
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import (
    Callback,
    call_host,
    real_array,
    trace_callback,
)
from pyjdiff._transforms.solvers.polishing import Polish

#: A root that one Newton step would move by more than this share of its size is none.
ROOT_TOLERANCE = 1e-3


def as_root(
    x: Array, residual: Callback, tolerance: float = ROOT_TOLERANCE, is_elementwise: bool = False
) -> Array:
    """The vector `x`, with the derivatives of a root of `residual`."""
    if x.size and holds_differentiated(residual.shared):
        polish = Polish(residual.program, tolerance, is_elementwise)
        (x,) = call_host(polish, [x, *residual.shared], np.empty(x.size))
    operands = [operand(lift(array)) for array in (stop_gradient(x), *residual.shared)]
    value = (np.array(value_of(operands[0])),)
    packed = bind_known("implicit", operands, value, residual.program, tolerance, is_elementwise)
    return wrap(bind("getindex", (packed,), 0))


def _joined(leaves: list[Any]) -> Array:
    return np.concatenate([np.ravel(real_array(leaf)) for leaf in leaves])


def _solve(tape: Tape, residual: Function, solver: Function, args: tuple[Any, ...]) -> Any:
    try:
        with noting_side_results(tape, solver, args):
            found = call_black_box(tape, solver, stop_gradient(args), tape.replayed, may_write=True)
    except NotArrays:
        found = intercept(solver)(*stop_gradient(unshared(args)))
    leaves, structure = flatten(found)
    leaves = list(map(lift, leaves))
    if not leaves or not all(is_numeric(leaf) and is_float(leaf) for leaf in leaves):
        cause = f"implicit needs floats from {name_of(solver)}, but got a {type(found).__name__}."
        raise TypeError(explain(cause, "Return only the solution: an array, a number or a tree."))
    arrays = list(map(as_array, leaves))
    stops = np.cumsum([array.size for array in arrays])

    def like_found(x: Array, keeps_dtype: bool) -> Any:
        parts = [x[stop - a.size : stop].reshape(a.shape) for a, stop in zip(arrays, stops)]
        parts = [p.astype(a.dtype if keeps_dtype else float) for p, a in zip(parts, arrays)]
        return unflatten(structure, map(wrap, map(operand, parts), map(kind_of, leaves)))

    def equations(x: Array) -> Array:
        return _joined(flatten(lift_all(intercept(residual)(like_found(x, False), *args)))[0])

    x = _joined(arrays)
    callback = trace_callback(equations, [x], "implicit")
    if callback.size != x.size:
        cause = f"{name_of(residual)} gives {callback.size} equations for {x.size} unknowns."
        raise ValueError(explain(cause, "Return one residual for each element of the solution."))
    return like_found(as_root(x, callback), True)


def _with_keywords(f: Function, names: list[str]) -> Function:
    """`f`, taking the values of those keywords as its last arguments."""

    def call(*args: Any) -> Any:
        return intercept(f)(*args[: -len(names)], **dict(zip(names, args[-len(names) :])))

    call.__qualname__ = name_of(f)
    return call if names else f


def implicit(residual: Function, solver: Function) -> Function:
    """Return `solver` with exact derivatives, which come from the equation that it solves.

    `solver(*args)` returns an array, a number or a tree `x` for which `residual(x, *args)` is zero.
    Keyword arguments go to both functions. `residual` is traced, and the gradient goes to `args`
    and to whatever else it reads.

    >>> def bisection(a):
    ...     low, high = 0.0, 10.0
    ...     for _ in range(50):
    ...         middle = (low + high) / 2
    ...         low, high = (middle, high) if middle**2 < a else (low, middle)
    ...     return low
    >>> square_root = pjd.implicit(lambda x, a: x**2 - a, bisection)
    >>> round(pjd.grad(square_root)(4.0), 9)
    0.25

    `solver` may be any code, and its steps are not differentiated. It is called on plain copies of
    `args`, with the limits of a black box (see `custom_vjp`), but derivatives of any order work. A
    result that is not a simple root is refused: see `docs/reference/solvers.md#roots-and-optima`.
    """
    check_callable(residual, "implicit")
    check_callable(solver, "implicit")

    @functools.wraps(solver, ("__name__", "__qualname__", "__doc__"), ())
    def solve(*args: Any, **kwargs: Any) -> Any:
        if (tape := CURRENT.tape) is None:
            return solver(*unshared(args), **unshared(kwargs))
        equations, method = (_with_keywords(f, list(kwargs)) for f in (residual, solver))
        try:
            with inside_rule(tape):
                return _solve(tape, equations, method, (*args, *kwargs.values()))
        except NoRule as reason:
            refuse_function(f"implicit with {reason}")

    del solve.__wrapped__  # or the hooks would take it for the user's function
    return solve
