"""Reverse-mode transforms. They trace a function and hand it to Julia's `pullback`."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._control.unreached import bind_unless_endless
from pyjdiff._devices.following import follows_devices
from pyjdiff._devices.halves import round_gradients, rounds_halves
from pyjdiff._errors import check_callable, explain, name_of
from pyjdiff._executable import bind_blank, bind_subprogram
from pyjdiff._intercept.callees import intercept
from pyjdiff._ir import IR, TupleType, leaf_types
from pyjdiff._labels import check_unlabelled
from pyjdiff._nans import DEBUGGING
from pyjdiff._numpy.creation import operand
from pyjdiff._structure import (
    Structure,
    extra_attributes,
    flatten,
    matches,
    paths,
    sketch,
    unflatten,
)
from pyjdiff._tracing.memory import POISON
from pyjdiff._tracing.session import (
    check_plain,
    current_or_new_tape,
    is_numeric,
    leaf_value,
    output_value,
    pack,
    plain_results,
    replace_tracers,
    unpack,
)
from pyjdiff._tracing.tape import CURRENT, Node, Value, bind, cast
from pyjdiff._tracing.tracer import Kind, Tracer, kind_of, lift, node_of, peek, wrap

Function = Callable[..., Any]
Argnums = int | Sequence[int]


@dataclass
class _Pullback:
    """A traced function, with the values at which to differentiate it."""

    program: IR
    #: The differentiated arguments, one value each, and then everything else that it reads.
    inputs: list[Value]
    arguments: Structure
    kinds: list[Kind]

    def live_inputs(self) -> list[Value]:
        return [x.value if type(x) is Node and not x.tape.live else x for x in self.inputs]

    def __call__(self, cotangent: Value, binder: Function = bind_unless_endless) -> tuple[Any, ...]:
        assert self.arguments is not None
        count = len(self.arguments[2])
        result = TupleType(tuple(s.type for s in self.program.statements[:count]))
        operands = [cotangent, *self.live_inputs()]
        packed = binder("pullback", operands, result, self.program, count)
        return unflatten(self.arguments, map(wrap, unpack(self.arguments, packed), self.kinds))


def _trace(
    f: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    positions: Sequence[int],
    differentiated: Callable[[Any], Any],
) -> tuple[Any, Structure, _Pullback]:
    """Run `f`, and return its result and the pullback of the tree `differentiated(result)`."""
    leaves, structure = flatten(tuple(args[position] for position in positions))
    leaves = [lift(leaf) for leaf in leaves]
    assert structure is not None
    if not all(is_numeric(leaf) and _dtype(leaf).kind in "fc" for leaf in leaves):
        _reject_leaves(f, args, positions)
    if extras := extra_attributes(structure):
        cause = f"{extras[0]} is not a field, and if it was derived from one its gradient is lost."
        raise TypeError(explain(cause, "Make it a property, or a field of the dataclass."))
    with current_or_new_tape((args, kwargs) if kwargs else args) as (tape, outermost):
        values = map(_own_value, leaves)
        operands = [pack(child, values) for child in structure[2]]
        if not outermost:
            check_unlabelled(leaves, "A differentiated argument")
            operands = [tape.detached(tape.read(value)) for value in operands]
            args, kwargs = tuple(map(_shielded, args)), {k: _shielded(v) for k, v in kwargs.items()}
        with tape.region(operands) as region:
            kinds, traced = [kind_of(leaf) for leaf in leaves], list(args)
            remaining = iter(kinds)
            for position, child, node in zip(positions, structure[2], region.inputs):
                traced[position] = unflatten(child, map(wrap, unpack(child, node), remaining))
            result = intercept(f)(*traced, **kwargs)
            outputs, output_structure = flatten(differentiated(result))
            output = tape.read(pack(output_structure, (output_value(f, x) for x in outputs)))
            program, captures = tape.extract(region, output)
        if outermost:
            result = plain_results(result)
    pullback = _Pullback(program, [*operands, *captures], structure, kinds)
    if outermost and DEBUGGING.get():  # NumPy computed the value, so no program has checked it
        bind_subprogram("call", pullback.live_inputs(), program.output_type, program)
    return result, output_structure, pullback


def _dtype(leaf: Any) -> np.dtype[Any]:
    return leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype


def _own_value(leaf: Any) -> Value:
    """The gradient is taken later, so it must not see changes to the caller's array."""
    value = leaf_value(leaf)
    return value.tape.detached(value) if type(value) is Node else np.array(value, order="K")


def _shielded(argument: Any) -> Any:
    """An argument whose traced arrays can be written to without the caller seeing it."""
    return replace_tracers(argument, lambda tracer: wrap(node_of(tracer), tracer._kind))


def _reject_leaves(f: Function, args: tuple[Any, ...], positions: Sequence[int]) -> None:
    for position in positions:
        leaves, structure = flatten(args[position])
        for leaf, path in zip(map(lift, leaves), paths(structure)):
            check_plain(leaf)
            is_number = isinstance(leaf, (Tracer, np.ndarray, np.generic, int, float, complex))
            dtype = _dtype(leaf) if is_number else None
            if is_numeric(leaf) and dtype is not None and dtype.newbyteorder("=") in POISON:
                continue
            what = type(leaf).__name__ if dtype is None or type(leaf) is int else dtype
            cause = (
                f"Argument {position}{path} of {name_of(f)} is of type {what}; "
                "gradients are taken with respect to float32, float64, complex64 and complex128."
            )
            way_out = "Convert it with np.asarray(x, dtype=float), or leave it out of argnums."
            raise TypeError(explain(cause, way_out))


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
    plain = peek(result)
    if isinstance(plain, (np.ndarray, np.generic, int, float, complex)):
        if np.shape(plain) == () and _dtype(plain).kind == "f":
            return result
        if np.shape(plain) == () and _dtype(plain).kind == "c":
            cause = f"A gradient needs a real result, but {name_of(f)} returned a complex number."
            raise TypeError(explain(cause, "Return its .real or its abs, or use pjd.jacobian."))
        # `return 0` on one branch is a constant; a NumPy integer is a mistake.
        if type(plain) is int:
            return result * 1.0
        found = f"an array of shape {np.shape(plain)}" if np.shape(plain) else f"a {_dtype(plain)}"
    else:
        found = "None" if plain is None else f"a {type(plain).__name__}"
    cause = f"A gradient needs a single float, but {name_of(f)} returned {found}."
    way_out = "Reduce it with np.sum, return (loss, extras) with has_aux=True, or use pjd.vjp."
    raise TypeError(explain(cause, way_out))


def _with_gradient(
    caller: Function, f: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    tape, positions = CURRENT.tape, positions_of(f, argnums, len(args))
    is_last = tape is not None and tape.compiled_function is caller and not tape.regions
    loss_of = functools.partial(_scalar_loss, f, has_aux)
    result, _, pullback = _trace(f, args, kwargs, positions, loss_of)
    (loss_type,) = leaf_types(pullback.program.output_type)
    gradients = pullback(loss_type.dtype.type(1), bind_blank if is_last else bind_unless_endless)
    return result, gradients if isinstance(argnums, Sequence) else gradients[0]


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that returns `(f(*args), gradient)`, with the gradient as in `grad`.

    With `has_aux`, it returns `((value, aux), gradient)`.
    """
    check_callable(f, "value_and_grad")

    @functools.wraps(f, updated=())
    @rounds_halves(round_gradients(argnums, 1))
    @follows_devices
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        return _with_gradient(value_and_gradient, f, argnums, has_aux, args, kwargs)

    return value_and_gradient


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that returns the gradient of the scalar `f(*args)` for `args[argnums]`.

    The gradient is a tree shaped and typed like that argument; a tuple of `argnums` gives a tuple
    of gradients. With `has_aux`, `f` returns `(value, aux)` and this returns `(gradient, aux)`.
    The gradient for a complex `z` is `d/d(z.real) + 1j * d/d(z.imag)`.

    `f` is traced on every call, so it may depend on any Python state. For speed, use `jit`.
    """
    check_callable(f, "grad")

    @functools.wraps(f, updated=())
    @rounds_halves(round_gradients(argnums, 0 if has_aux else None))
    @follows_devices
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = _with_gradient(gradient, f, argnums, has_aux, args, kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


@follows_devices
def vjp(f: Function, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*args)` and its pullback.

    The pullback takes a cotangent, a tree shaped like the result, and returns one gradient for
    each argument. It may be called any number of times.
    """
    check_callable(f, "vjp")
    return linearise(f, args, {}, range(len(args)))[:2]


def linearise(
    f: Function, args: tuple[Any, ...], kwargs: dict[str, Any], positions: Sequence[int]
) -> tuple[Any, Callable[[Any], tuple[Any, ...]], IR]:
    """`vjp` for the arguments at `positions`, and the program of `f`."""
    result, structure, linear = _trace(f, args, kwargs, positions, lambda result: result)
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
        return linear(pack(structure, iter(values)))

    return result, pullback, linear.program


def stop_gradient(x: Any) -> Any:
    """The tree `x`, as a constant through which no gradient flows."""

    def stop(tracer: Tracer) -> Any:
        return wrap(bind("stop_gradient", (node_of(tracer),)), tracer._kind)

    return replace_tracers(x, stop)
