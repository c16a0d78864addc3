"""Reverse-mode transforms."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import check_callable, explain, name_of
from pyjdiff._base.trees import flatten, matches, paths, sketch, unflatten
from pyjdiff._capture.labelled import has_tables
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._ir.program import IR, leaf_types
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.devices import has_devices
from pyjdiff._trace.labels import map_tables
from pyjdiff._trace.session import pack, replace_tracers
from pyjdiff._trace.subclasses import SubclassTracer, tracer_of
from pyjdiff._trace.tape import CURRENT, bind, cast
from pyjdiff._trace.ties import TieReport
from pyjdiff._trace.tracer import NUMPY_SCALAR, Tracer, lift, node_of, peek, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.float16 import round_gradients, rounded_under_jit, rounds_float16
from pyjdiff._transforms.pullbacks import Differentiation, Pullback, dtype_of
from pyjdiff._transforms.running.binding import bind_blank, bind_unless_endless
from pyjdiff._transforms.running.executable import load
from pyjdiff._transforms.tables import Differentiated
from pyjdiff._transforms.ties import Call, Outcome, resolve_branches

Function = Callable[..., Any]
Argnums = int | Sequence[int]

#: The cotangent of a loss, by its dtype.
_ONES = {np.dtype(code): np.broadcast_to(np.ones((), code), ()) for code in "df"}


def positions_of(f: Function, argnums: Argnums, count: int) -> list[int]:
    if type(argnums) is int and 0 <= argnums < count:
        return [argnums]
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = [operator.index(number) for number in numbers]
    if not all(-count <= position < count for position in positions):
        cause = f"argnums is {argnums}, but {name_of(f)} got {count} positional argument(s)."
        raise TypeError(explain(cause, "Pass the differentiated arguments by position."))
    positions = [position % count for position in positions]
    if len(set(positions)) != len(positions):
        raise ValueError(explain(f"argnums is {argnums}, which repeats.", "Name each one once."))
    return positions


def _scalar_loss(f: Function, has_aux: bool, result: Any) -> Any:
    if has_aux:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            cause = f"has_aux is set, but {name_of(f)} did not return a pair."
            raise TypeError(explain(cause, "Return (loss, aux)."))
        result = result[0]
    if type(result) is SubclassTracer:  # such as a quantity, whose number is differentiated
        result = tracer_of(result)
    if (
        type(result) is Tracer
        and result._kind is NUMPY_SCALAR
        and result._node.value.dtype in _ONES
    ):
        return result
    plain = peek(result)
    if isinstance(plain, (np.ndarray, np.generic, int, float, complex)):
        if np.shape(plain) == () and dtype_of(plain).kind == "f":
            return result
        if np.shape(plain) == () and dtype_of(plain).kind == "c":
            cause = f"A gradient needs a real result, but {name_of(f)} returned a complex number."
            raise TypeError(explain(cause, "Return its .real or its abs, or use pjd.jacobian."))
        # `return 0` on one branch is a constant; a NumPy integer is a mistake.
        if type(plain) is int:
            return result * 1.0
        found = (
            f"an array of shape {np.shape(plain)}" if np.shape(plain) else f"a {dtype_of(plain)}"
        )
    else:
        found = "None" if plain is None else f"a {type(plain).__name__}"
    cause = f"A gradient needs a single float, but {name_of(f)} returned {found}."
    way_out = "Reduce it with np.sum, return (loss, extras) with has_aux=True, or use pjd.vjp."
    raise TypeError(explain(cause, way_out))


def _gradient_function(f: Function, argnums: Argnums, has_aux: bool, has_value: bool) -> Function:
    loss_of, is_single = (
        functools.partial(_scalar_loss, f, has_aux),
        not isinstance(argnums, Sequence),
    )

    def evaluate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        tape = CURRENT.tape
        is_last = tape is not None and tape.compiled_function is gradient and not tape.regions
        call = Differentiation(f, args, kwargs, positions_of(f, argnums, len(args)))
        result, _, pullback = call.trace(loss_of)
        loss_type: Any = pullback.program.output_type
        gradients = pullback(_ONES[loss_type.dtype], bind_blank if is_last else bind_unless_endless)
        return (result[0] if has_aux else result), gradients, result

    def differentiate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with TieReport() as ties:
            loss, gradients, result = outcome = evaluate(args, kwargs)
        if ties.branches:
            positions = positions_of(f, argnums, len(args))
            call = Call(f, args, kwargs, positions, evaluate, linearise, loss_of, is_gradient=True)
            loss, gradients, result = resolve_branches(ties, call, outcome)
            result = type(result)((loss, result[1])) if has_aux else loss
        gradients = gradients[0] if is_single else gradients
        if has_value:
            return result, gradients
        return (gradients, result[1]) if has_aux else gradients

    rounding = round_gradients(argnums, 1 if has_value else 0 if has_aux else None)
    on_devices: Function = rounds_float16(rounding)(
        follows_devices(lambda *a, **k: differentiate(a, k))
    )

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if has_tables() and (call := Differentiated(f, args, positions_of(f, argnums, len(args)))):
            found = _gradient_function(call.f, argnums, has_aux, has_value)(*call.args, **kwargs)
            return call.labelled(found, 1 if has_value else 0 if has_aux else None)
        return on_devices(*args, **kwargs) if has_devices() else differentiate(args, kwargs)

    return rounded_under_jit(reads_only(argnums, gradient), rounding)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives both `f(*args)` and its gradient.

    The options are those of `grad`. With `has_aux`, the result is `((value, aux), gradient)`.

    >>> pjd.value_and_grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    (np.float64(5.0), array([2., 4.]))

    This is the form that `scipy.optimize.minimize(..., jac=True)` takes.
    """
    check_callable(f, "value_and_grad")
    return _gradient_function(f, argnums, has_aux, has_value=True)


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of the scalar `f(*args)`.

    The gradient is taken for `args[argnums]`, and is a tree with the shapes and dtypes of that
    argument. A tuple of `argnums` gives a tuple of gradients. With `has_aux`, `f` returns
    `(value, aux)` and the result is `(gradient, aux)`.

    >>> def loss(params, x):
    ...     return np.sum((params["w"] * x + params["b"]) ** 2)
    >>> pjd.grad(loss)({"w": np.array([1.0, 2.0]), "b": 0.5}, np.array([1.0, -1.0]))
    {'w': array([3., 3.]), 'b': 0.0}
    >>> pjd.grad(pjd.grad(lambda t: t**3))(2.0)
    12.0

    Every leaf of a differentiated argument must be float32, float64 or complex; an integer raises
    `TypeError`. The other arguments may be anything. The value must be real, and the gradient for a
    complex `z` is `d/d(z.real) + 1j * d/d(z.imag)`.

    `f` runs on every call, so it may depend on any Python state. For speed, use `jit(grad(f))`. For
    kinks, NaN and writes into arrays, see `docs/reference/conventions.md`.
    """
    check_callable(f, "grad")
    return _gradient_function(f, argnums, has_aux, has_value=False)


@follows_devices
def vjp(f: Function, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `f(*args)` and its pullback, which multiplies a vector by the Jacobian.

    The pullback takes a *cotangent*, which is a tree shaped like the result. It returns one
    gradient for each argument, and may be called any number of times.

    >>> result, pullback = pjd.vjp(lambda a, b: a * b, np.array([1.0, -1.0]), 3.0)
    >>> pullback(np.array([1.0, 0.0]))
    (array([3., 0.]), 1.0)

    With complex numbers, the pullback of `c` is the gradient of `np.vdot(c, f(z)).real`.
    """
    check_callable(f, "vjp")
    positions, is_outermost = range(len(args)), CURRENT.tape is None

    def evaluate(args: tuple[Any, ...], _: Any, *cotangent: Any) -> Outcome:
        result, pullback, _ = linearise(f, args, {}, positions)
        return result, tuple(map(pullback, cotangent)), pullback

    with TieReport() as traced:
        result, _, pullback = first = evaluate(args, {})
    # The caller may change these before the pullback needs to run `f` again.
    call = Call(f, _copied(args), {}, positions, evaluate, linearise)
    value = _copied(result)
    if traced.branches:  # `f` takes a derivative itself
        result = resolve_branches(traced, call, first)[0]

    def pullback_at_ties(cotangent: Any) -> tuple[Any, ...]:
        with TieReport() as ties:
            gradients = pullback(cotangent)
        if not ties.branches:
            return gradients
        tape = CURRENT.tape
        if is_outermost and tape is not None and tape.open_regions & tape.mapped_regions:
            return _as_matrix(pullback_at_ties, value, cotangent)
        ties.generators, ties.is_nested = traced.generators, traced.is_nested
        again = call._replace(
            evaluate=lambda args, kwargs: evaluate(args, kwargs, cotangent), is_gradient=True
        )
        return resolve_branches(ties, again, (value, (gradients,), None))[1][0]

    return result, pullback_at_ties


def _copied(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, (x.copy("K") if type(x) is np.ndarray else x for x in leaves))


def linearise(
    f: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    positions: Sequence[int],
    differentiated: Function = lambda result: result,
) -> tuple[Any, Callable[[Any], tuple[Any, ...]], IR]:
    """`vjp` for the arguments at `positions`, and the program of `f`. Ties are the caller's job."""
    result, structure, linear = Differentiation(f, args, kwargs, positions).trace(differentiated)
    types = list(leaf_types(linear.program.output_type))

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        leaves, given = flatten(cotangent)
        if not matches(structure, given):
            cause = f"The cotangent is {sketch(given)}, but the result was {sketch(structure)}."
            raise TypeError(explain(cause, "Give one array for each array of the result."))
        values = []
        for leaf, type_, path in zip(leaves, types, paths(structure)):
            value = operand(lift(leaf))
            kinds, numbers = (
                ("fiubc", "numbers") if type_.dtype.kind == "c" else ("fiub", "real numbers")
            )
            if value.shape != type_.shape or value.dtype.kind not in kinds:
                cause = f"cotangent{path} is a {value.dtype} array of shape {value.shape}."
                raise ValueError(explain(cause, f"Give {numbers} of shape {type_.shape}."))
            values.append(cast(value, type_.dtype))
        if linear.is_plain and CURRENT.tape is not None and CURRENT.tape.replayed:
            _report_branches(linear)
        return linear(pack(structure, iter(values)))

    return result, pullback, linear.program


def _report_branches(linear: Pullback) -> None:
    """A trace made outside `jit` has no guards, so only a run of its own finds tied branches."""
    zeros = [np.zeros(t.shape, t.dtype) for t in leaf_types(linear.program.output_type)]
    with outside_any_trace():
        load(linear.program, linear.count).run(zeros + linear.inputs)


def _as_matrix(pullback: Function, value: Any, cotangent: Any) -> Any:
    """`pullback(cotangent)` in a batch or a loop, where it cannot call its function again."""
    (leaves, structure), gradients = flatten(value), None
    units = [np.zeros_like(leaf) for leaf in leaves]
    for unit, given in zip(units, flatten(cotangent)[0]):
        parts = ((1, np.real), (1j, np.imag))[: 1 + np.iscomplexobj(unit)]
        for index, (one, part) in itertools.product(np.ndindex(unit.shape), parts):
            unit[index] = one
            with outside_any_trace():
                row, layout = flatten(pullback(unflatten(structure, iter(units))))
            unit[index], weight = 0, part(lift(given)[index] if index else given)
            terms = [
                np.where(weight == 0, np.nan_to_num(x, posinf=0, neginf=0), x) * weight for x in row
            ]
            gradients = terms if gradients is None else list(map(operator.add, gradients, terms))
    assert gradients is not None
    return unflatten(layout, (x.astype(np.result_type(r)) for x, r in zip(gradients, row)))


def stop_gradient(x: Any) -> Any:
    """Return the tree `x` as a constant, through which no gradient flows.

    The result may be passed to any function, whether or not that can be differentiated.

    >>> pjd.grad(lambda t: t * pjd.stop_gradient(t))(3.0)
    3.0
    """

    def stop(tracer: Tracer) -> Any:
        return wrap(bind("stop_gradient", (node_of(tracer),)), tracer._kind)

    return replace_tracers(map_tables(stop, x), stop)
