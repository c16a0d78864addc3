"""Forward mode and whole Jacobians. Python traces the function, and Julia transforms it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, check_callable, explain
from pyjdiff._base.source import describe
from pyjdiff._base.trees import flatten, matches, paths, sketch, unflatten
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._ir.program import IR, ZERO, Type, leaf_types
from pyjdiff._ir.serialisation import decode, encode_type
from pyjdiff._numpy.containers import holds_complex
from pyjdiff._numpy.creation import operand
from pyjdiff._runtime import calls
from pyjdiff._trace.labels import as_bare_array, is_labelled
from pyjdiff._trace.session import is_float
from pyjdiff._trace.tape import Value, bind, cast, value_of
from pyjdiff._trace.ties import TieReport
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, kind_of, lift, peek, wrap
from pyjdiff._transforms.control.linearity import has_black_box_rule, nonlinear_rule
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.gradients import Argnums, linearise, positions_of
from pyjdiff._transforms.pullbacks import Differentiation, Pullback
from pyjdiff._transforms.running.binding import bind_unless_endless
from pyjdiff._transforms.ties import Call, Outcome, resolve_branches

Function = Callable[..., Any]

#: What makes `jacobian(f, argnums, sparse=True)`. The library of sparse arrays registers it.
SPARSE_JACOBIANS: list[Callable[[Function, Argnums], Function]] = []


@functools.lru_cache(maxsize=128)
def _template(transform: str, inputs: tuple[Type, ...], output: Type, **options: Any) -> IR:
    """What `transform` makes of any program with these types. It holds an empty one instead."""
    types = {"inputs": list(map(encode_type, inputs)), "output": encode_type(output)}
    return decode(calls.ask(transform, **types, **options))


def _around(template: IR, program: IR) -> IR:
    """`template`, with `program` in the place of the empty one."""
    if template.output == ZERO:
        return program
    statements = list(template.statements)
    for i, statement in enumerate(statements):
        if statement.params and type(inner := statement.params[0]) is IR:
            params = _around(inner, program), *statement.params[1:]
            statements[i] = statement._replace(params=params)
    return IR(tuple(statements), template.output, template.output_type)


def _transformed(transform: str, traced: Pullback, **options: Any) -> IR:
    program = traced.program
    types = tuple(s.type for s in program.statements if s.op == "input")
    template = _template(transform, types, program.output_type, count=traced.count, **options)
    return _around(template, program)


def forward_program(traced: Pullback) -> IR:
    """From a tangent for each differentiated array, and then the inputs, to those of the result."""
    return _transformed("forward", traced)


def _apply(transform: str, traced: Pullback, tangents: list[Value], **options: Any) -> list[Value]:
    """The outputs of the transformed program. Its statements are recorded, so ties are noticed."""
    program, given = _transformed(transform, traced, **options), iter([*tangents, *traced.inputs])
    statements = program.statements
    values: list[Value] = []
    for op, args, params, type_, _ in statements:
        operands = [values[i] for i in args]
        if op == "input":
            values.append(next(given))
        elif params and type(params[0]) is IR:
            values.append(bind_unless_endless(op, operands, type_, *params))
        else:
            values.append(bind(op, operands, *params))
    return [values[i] for i in statements[program.output].args]


@follows_devices
def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction of `tangents`, as a tree like it."""
    check_callable(f, "jvp")
    if not all(isinstance(x, (tuple, list)) for x in (primals, tangents)):
        cause = "jvp takes a tuple of arguments and a tuple of tangents."
        raise TypeError(explain(cause, "Call it as jvp(f, (x,), (dx,))."))
    (points, structure), (directions, given) = flatten(tuple(primals)), flatten(tuple(tangents))
    if not matches(structure, given):
        cause = f"The tangents are {sketch(given)}, but the arguments are {sketch(structure)}."
        raise TypeError(explain(cause, "Give one tangent for each array."))
    for point, direction, name in zip(points, directions, paths(structure, "tangents")):
        if np.shape(point) != np.shape(direction):
            cause = f"{name} has the shape {np.shape(direction)}."
            raise ValueError(explain(cause, f"Give its argument's, {np.shape(point)}."))
        if holds_complex(direction) and not holds_complex(point):
            raise ValueError(explain(f"{name} is complex.", "Give real numbers, as its argument."))
    evaluate = functools.partial(_push_forward, f, directions)
    return _outcome(Call(f, tuple(primals), {}, range(len(primals)), evaluate, linearise))[:2]


def _outcome(call: Call) -> Outcome:
    with TieReport() as ties:
        outcome = call.evaluate(call.args, call.kwargs)
    return resolve_branches(ties, call, outcome) if ties.branches else outcome


def arrays_in(result: Any) -> list[Any]:
    return [as_bare_array(leaf) if is_labelled(leaf) else leaf for leaf in flatten(result)[0]]


def _push_forward(f: Function, directions: list[Any], args: tuple[Any, ...], _: Any) -> Outcome:
    result, structure, traced = Differentiation(f, args, {}, range(len(args))).trace(lambda y: y)
    if (statement := nonlinear_rule(traced.program)) is not None:
        raise DifferentiationError(
            "Forward mode is derived from the backward function of a custom_vjp, and this one is "
            f"not linear in its cotangent, as far as its operations show.\n"
            f"{describe(statement.source)}\nUse vjp, grad or jacobian."
        )
    types = (t for s in traced.program.statements[: traced.count] for t in leaf_types(s.type))
    tangents = [cast(operand(lift(dx)), t.dtype) for dx, t in zip(directions, types)]
    changes = iter(_apply("forward", traced, tangents))
    leaves = (
        wrap(next(changes) if is_float(y) else np.zeros_like(peek(y)), kind_of(y))
        for y in arrays_in(result)
    )
    return result, unflatten(structure, leaves), None


def jacobian(f: Function, argnums: Argnums = 0, *, sparse: bool = False) -> Function:
    """A function that returns the Jacobian of `f` for `args[argnums]`.

    For arrays it has the shape `result.shape + argument.shape`, and the argument's dtype. For
    trees, each leaf of the result becomes a tree like the argument. It is one batched program, in
    forward mode if the argument has fewer elements than the result and in reverse mode otherwise.

    It is complex if the result is, or if the argument is: then each row is a gradient as in `grad`.
    They cannot both be complex.

    With `sparse`, it is one `csr_array` with a row for each element of the result and a column for
    each of the argument. Its pattern is found from the program, and few products give its entries.
    """
    check_callable(f, "jacobian")
    if sparse:
        return SPARSE_JACOBIANS[0](f, argnums)

    @functools.wraps(f, updated=())
    @follows_devices
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        positions = positions_of(f, argnums, len(args))
        return _outcome(Call(f, args, kwargs, positions, evaluate, linearise))[1]

    def evaluate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        positions = positions_of(f, argnums, len(args))
        result, structure, traced = Differentiation(f, args, kwargs, positions).trace(lambda y: y)
        outputs = arrays_in(result)
        if not all(map(is_float, outputs)):
            cause = "A Jacobian needs a result of floats, but it holds integers or booleans."
            raise TypeError(explain(cause, "Return only the floats."))
        chosen = tuple(args[position] for position in positions)
        inputs, tree = flatten(chosen if isinstance(argnums, Sequence) else chosen[0])
        if holds_complex(inputs) and holds_complex(outputs):
            cause = "One complex Jacobian cannot describe a complex function of complex numbers."
            way_out = "Pass the real and imaginary parts as real arguments, or use pjd.jvp."
            raise TypeError(explain(cause, way_out))
        is_linear = not (nonlinear_rule(traced.program) or has_black_box_rule(traced.program))
        blocks = map(_as_block, _apply("jacobian", traced, [], may_go_forward=is_linear))
        return result, unflatten(structure, (unflatten(tree, blocks) for _ in outputs)), None

    return reads_only(argnums, jacobian_of_f)


def _as_block(value: Value) -> Any:
    block = wrap(value, ARRAY if value.ndim else NUMPY_SCALAR)
    return block if value_of(value).flags.c_contiguous else block.copy("C")


def hessian(f: Function, argnums: Argnums = 0, *, sparse: bool = False) -> Function:
    """A function that returns the Jacobian of the Jacobian of `f` for `args[argnums]`."""
    check_callable(f, "hessian")
    return jacobian(jacobian(f, argnums), argnums, sparse=sparse)
