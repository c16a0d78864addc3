"""`jacobian(f, sparse=True)`: the entries, from one batch of products in each mode."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._base.errors import DifferentiationError, explain
from pyjdiff._base.source import describe
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._ext.scipy.sparsity.colouring import UNUSED
from pyjdiff._ext.scipy.sparsity.layouts import Layout
from pyjdiff._ext.scipy.sparsity.patterns import Pattern, pattern_of, selections_of
from pyjdiff._ir.program import IR, ArrayType, TupleType, input_types, leaf_types, one_statement
from pyjdiff._trace.session import is_float, leaves_of, output_value, plain_results, tracing
from pyjdiff._trace.tape import CURRENT, Node, Value, bind, cast, guard, reshape, value_of
from pyjdiff._trace.ties import TieReport
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.control.linearity import nonlinear_rule
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.gradients import Argnums, linearise, positions_of
from pyjdiff._transforms.jacobians import arrays_in, forward_program
from pyjdiff._transforms.pullbacks import Differentiation, Pullback
from pyjdiff._transforms.running.binding import bind_unless_endless
from pyjdiff._transforms.ties import Call, Outcome, resolve_branches

Function = Callable[..., Any]


def _joined(parts: Sequence[Value], axis: int, dtype: Any = None) -> Value:
    if not parts:
        return np.empty(0)
    dtype = dtype or np.result_type(*(x.dtype for x in parts))
    parts = [cast(x, dtype) for x in parts]
    return parts[0] if len(parts) == 1 else bind("concatenate", [bind("tuple", parts)], axis)


def _as_vector(f: Function, result: Any) -> Any:
    if not all(map(is_float, outputs := arrays_in(result))):
        cause = "A Jacobian needs a result of floats, but it holds integers or booleans."
        raise TypeError(explain(cause, "Return only the floats."))
    values = (output_value(f, leaf) for leaf in outputs)
    return wrap(_joined([reshape(x, (math.prod(x.shape),)) for x in values], 0))


def _variables(traced: Pullback) -> list[ArrayType]:
    return list(leaf_types(TupleType(tuple(input_types(traced.program)[: traced.count]))))


def _check(traced: Pullback) -> None:
    types = [*_variables(traced), *leaf_types(traced.program.output_type)]
    if any(t.dtype.kind == "c" for t in types):
        cause = "A sparse Jacobian needs real arguments and results."
        raise TypeError(explain(cause, "Pass and return the real and imaginary parts."))
    if (statement := nonlinear_rule(traced.program)) is not None:
        raise DifferentiationError(
            "A sparse Jacobian finds many rows from one cotangent, and the backward function of "
            "this custom_vjp is not linear in that, as far as its operations show.\n"
            f"{describe(statement.source)}\nLeave out sparse=True."
        )
    if CURRENT.tape is not None and CURRENT.tape.mode.shapes_only:
        cause = "eval_shape cannot say how many entries a sparse Jacobian has."
        raise DifferentiationError(explain(cause, "Leave out sparse=True."))


def _reliable(value: Value) -> Any:
    """Its array, unless it stands for many, or its zeros have derivatives of their own."""
    is_open = type(value) is Node and (value.is_mapped or value.is_differentiated)
    return None if is_open or type(array := value_of(value)) is tuple else array


def _guarded_pattern(traced: Pullback) -> Pattern:
    inputs, variables = traced.inputs, range(traced.count)
    # The count of a mask is guarded anyway, and seldom stays the same when its elements change.
    if (selections := selections_of(traced.program, variables)) is not None:
        program, operands = selections.program, [inputs[i] for i in selections.inputs]
        packed = bind_unless_endless("call", operands, program.output_type, program)
        inputs = inputs + leaves_of(program.output_type, packed)
    pattern = pattern_of(traced.program, variables, list(map(_reliable, inputs)))
    if (tape := CURRENT.tape) is not None and tape.replayed:
        for i in pattern.zeros:
            guard(bind("equal", [inputs[i], inputs[i].dtype.type(0)]))
        for i in pattern.values:
            guard(inputs[i])
        tape.froze_floats |= any(map(is_float, (inputs[i] for i in pattern.zeros | pattern.values)))
    return pattern


def _constant(array: Any) -> Value:
    return array if CURRENT.tape is None else CURRENT.tape.read(array)


def _products(
    linear: IR, types: Sequence[ArrayType], colours: Any, traced: Pullback, dtype: Any
) -> Value:
    """The results of `linear`, whose first inputs have the `types`, for each colour in turn."""
    count = int(colours.max()) + 1
    sizes = [math.prod(t.shape) for t in types]
    numbers, seeds = _constant(np.arange(count, dtype=np.int64)[:, None]), []
    for type_, size, end in zip(types, sizes, itertools.accumulate(sizes)):
        is_one = bind("equal", [numbers, _constant(colours[end - size : end])])
        seeds.append(reshape(cast(is_one, type_.dtype), (count, *type_.shape)))
    result = _batched(linear.output_type, count)
    packed = bind_unless_endless("batch", seeds + traced.inputs, result, linear, len(seeds), count)
    parts = [reshape(x, (count, math.prod(x.shape[1:]))) for x in leaves_of(result, packed)]
    whole = _joined(parts, 1, dtype)
    return reshape(whole, (math.prod(whole.shape),))


def _batched(type_: Any, count: int) -> Any:
    if isinstance(type_, ArrayType):
        return type_._replace(shape=(count, *type_.shape))
    return TupleType(tuple(_batched(t, count) for t in type_.elements))


def _entries(traced: Pullback, pattern: Pattern) -> Value:
    program, (columns, rows, places) = traced.program, pattern.colouring
    variables, types, parts = _variables(traced), input_types(program), []
    dtype = np.result_type(np.float32, *(t.dtype for t in variables))
    if columns.max(initial=UNUSED) != UNUSED:
        parts.append(_products(forward_program(traced), variables, columns, traced, dtype))
    if rows.max(initial=UNUSED) != UNUSED:
        linear = _reverse_program(program, traced.count, tuple(types))
        parts.append(_products(linear, [*leaf_types(program.output_type)], rows, traced, dtype))
    if not parts:
        return _constant(np.empty(0, dtype))
    return bind("gather", [_joined(parts, 0), (places,)])


def _reverse_program(program: IR, count: int, types: tuple[Any, ...]) -> IR:
    """From a cotangent and the inputs to the tuple of the gradients' arrays."""
    gradients, given = TupleType(types[:count]), [program.output_type, *types]
    statements = list(one_statement("pullback", given, gradients, (program, count)).statements)

    def add(op: str, args: Sequence[int], params: tuple[int, ...], type_: Any) -> int:
        statements.append(
            statements[-1]._replace(op=op, args=tuple(args), params=params, type=type_)
        )
        return len(statements) - 1

    def arrays(at: int) -> list[int]:
        if isinstance(type_ := statements[at].type, ArrayType):
            return [at]
        parts = [add("getindex", [at], (i,), t) for i, t in enumerate(type_.elements)]
        return [leaf for part in parts for leaf in arrays(part)]

    flat = TupleType(tuple(leaf_types(gradients)))
    output = add("tuple", arrays(len(given)), (), flat)
    return IR(tuple(statements), output, flat)


def _across_ties(ties: TieReport, call: Call, first: Outcome) -> tuple[Value, Pattern]:
    """Python may branch another way beside the point, so the pattern is that of all the sides."""
    union: Pattern = first[2]
    seen = [union.matrix]

    def laid_out(outcome: Outcome) -> Outcome:
        result, entries, own = outcome
        if own is union or own.matrix.shape != union.matrix.shape:
            return outcome
        seen.append(own.matrix)
        ours, theirs = (x.rows * x.matrix.shape[1] + x.matrix.indices for x in (union, own))
        places = np.where(np.isin(ours, theirs), np.searchsorted(theirs, ours), len(theirs))
        return result, np.append(entries, entries.dtype.type(0))[places], union

    again = call._replace(evaluate=lambda *arguments: laid_out(call.evaluate(*arguments)))
    while True:
        entries = resolve_branches(ties, again, laid_out(first))[1]
        if (whole := functools.reduce(operator.add, seen, union.matrix)).nnz == union.matrix.nnz:
            return entries, union
        whole.sort_indices()
        union = Pattern(whole, {}, {}, False)


def sparse_jacobian(f: Function, argnums: Argnums) -> Function:
    def evaluate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        call = Differentiation(f, args, kwargs, positions_of(f, argnums, len(args)))
        result, _, traced = call.trace(functools.partial(_as_vector, f))
        _check(traced)
        pattern = _guarded_pattern(traced)
        return result, wrap(_entries(traced, pattern)), pattern

    @functools.wraps(f, updated=())
    @follows_devices
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        with TieReport() as ties:
            if CURRENT.tape is None:
                # As under jit, a mask or an index that comes of the variables is in the program.
                ties.runs_once = True
                with tracing(True, (args, kwargs)):
                    *values, pattern = evaluate(args, kwargs)
                    first = (*plain_results(values), pattern)
            else:
                first = evaluate(args, kwargs)
        _, entries, pattern = first
        if ties.branches:
            call = Call(f, args, kwargs, positions_of(f, argnums, len(args)), evaluate, linearise)
            entries, pattern = _across_ties(ties, call, first)
        return Layout(pattern.matrix).build(sparse.csr_array, [entries])

    return reads_only(argnums, jacobian_of_f)
