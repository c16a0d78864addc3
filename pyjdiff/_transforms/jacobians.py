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
    """Return `f(*primals)` and its derivative in the direction of `tangents` (forward mode).

    `tangents` has a tree for each of `primals`, with the same shapes. The derivative is a tree like
    the result.

    >>> pjd.jvp(lambda a, b: a * b, (np.array([1.0, -1.0]), 3.0), (np.array([1.0, 0.0]), 1.0))
    (array([ 3., -3.]), array([ 4., -1.]))

    With complex numbers it is the derivative of `f(z + t * dz)` for real `t`, whether or not `f` is
    holomorphic.
    """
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
    """Return a function that gives the Jacobian of `f` for `args[argnums]`.

    For arrays it has the shape `result.shape + argument.shape`, and the argument's dtype. For
    trees, each leaf of the result becomes a tree like the argument. It is computed in forward mode
    if the argument has fewer elements than the result, and otherwise in reverse mode.

    >>> pjd.jacobian(lambda v: np.array([v[0] * v[1], v[0], v[1] ** 2]))(np.array([1.0, -1.0]))
    array([[-1.,  1.],
           [ 1.,  0.],
           [ 0., -2.]])

    For a complex result, it is the derivative of the real part plus `1j` times that of the
    imaginary part. For a complex argument, each row is a gradient as in `grad`. If both are
    complex, it raises `TypeError`: pass the two parts as real arguments, or use `jvp`.

    Sparse Jacobians
    ----------------

    With `sparse=True` the result is one `scipy.sparse.csr_array`, with a row for each element of
    the result and a column for each element of the argument. Arrays are flattened in C order. The
    leaves of a tree, and several `argnums`, follow one another in the order of `pjd.tree.leaves`.

    >>> matrix = pjd.jacobian(lambda v: np.diff(v) ** 2, sparse=True)(np.arange(100.0))
    >>> matrix.shape, matrix.nnz
    ((99, 100), 198)

    It can be the `jac` of `solve_ivp` or `least_squares`, and is always on the CPU. Inside another
    transform you can multiply it, solve with it and differentiate it. A jitted function may return
    it, but then cannot be saved; the function of a `vmap` may not.

    pyjdiff finds the pattern of nonzero entries from the program. Columns that share no row are
    then computed together, or rows that share no column, so a five-point stencil takes seven
    products however large its grid is. The pattern holds for all values, so a stored entry may be
    zero:

    - `np.where`, `maximum`, `pjd.cond` and an `if` in a compiled loop count with both their sides,
      unless arrays of integers or booleans from outside decide between them.
    - Any other `if`, and a mask as in `x[x > 0]`, count only what was selected. An index from
      outside, a constant sparse matrix and the zeros of an outside array count only what they read.
      If any of these changes, the pattern is found again, and `jit` traces again.
    - A single float, a mapped array and one that an outer transform differentiates are never
      assumed to be zero. Under `jit`, a matrix that had no zeros when it was traced stays full.
    - A traced index counts with each of its choices if there are at most 16, and otherwise with the
      whole axis.
    - A loop of known length counts what its steps reach, and any other loop what any number of
      steps would reach. A compiled loop that runs more than 30 million instructions counts as
      dense.
    - A `custom_vjp` counts what its backward function reads.
    - `solve`, a factorisation and an FFT are dense within each member of a stack. A black box, a
      solver and a recurrent layer are dense between their own operands and results.

    `sparse=True` refuses complex arguments and results, a `custom_vjp` whose backward function is
    not linear, and a pattern that takes more than 100 million entries to find.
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
    """Return a function that gives the second derivatives of `f` for `args[argnums]`.

    This is the `jacobian` of the `jacobian`, with the same options. The argument must be real. With
    `sparse=True` it makes no use of symmetry.

    >>> pjd.hessian(lambda v: v[0] ** 3 * v[1])(np.array([1.0, -1.0]))
    array([[-6.,  3.],
           [ 3.,  0.]])
    """
    check_callable(f, "hessian")
    return jacobian(jacobian(f, argnums), argnums, sparse=sparse)
