"""Writing a program into a loop. A primitive that has no simple loop is left to the executor."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pyjdiff._ir.declarations import having
from pyjdiff._ir.nests.code import Call
from pyjdiff._ir.program import (
    IR,
    ZERO,
    ArrayType,
    Statement,
    TupleType,
    leaf_types,
    nest,
    one_statement,
)
from pyjdiff._loops import arrays
from pyjdiff._loops.arrays import Index, element, materialised
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.indexing import checked_index
from pyjdiff._loops.values import (
    Lazy,
    Memory,
    Scalar,
    Unsupported,
    Value,
    View,
    dtype_of,
    is_array,
    shape_of,
)

#: They run even if nothing reads their results.
CHECKS = having("guard", "indexes")
_ELEMENTWISE, _UPDATES = having("elementwise"), having("update")
_IMPOSSIBLE = having("calls", "guard")
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}
_PRODUCTS = {"matmul": "multiply", "chain_matmul": "chain_multiply"}
#: From this many multiplications on, the executor's own product of matrices is worth two copies.
_LARGE_PRODUCT = 1 << 15


def constant(e: Emitter, array: Any) -> Value:
    if not array.ndim:
        return array[()]
    view = arrays.dense_view(e, e.operand(array), array.shape)
    view.is_writeable = False
    return view


def inline(
    e: Emitter,
    program: IR,
    needed: Collection[int],
    given: Sequence[Value],
    constants: Sequence[Any],
    changed: Sequence[int] = (),
    lower: Callable[[Emitter, Statement, list[Any]], Value] | None = None,
) -> Any:
    """Its outputs. The last are assigned to the arguments at the positions `changed`."""
    values: dict[int, Value] = {}
    inputs = enumerate([*given, *constants])
    uses = (
        collections.Counter(arg for i in needed for arg in program.statements[i].args)
        if any(map(is_array, given))
        else {}
    )
    for i, statement in enumerate(program.statements):
        op, args = statement[:2]
        number, value = next(inputs) if op == "input" else (0, None)
        if i not in needed:
            continue
        if op == "input":
            value = constant(e, np.asarray(value)) if number >= len(given) else value
        elif op == "tuple" and ZERO in args:
            types = zip(args, leaf_types(statement.type), strict=True)
            value = tuple(_zeros(type_) if arg == ZERO else values[arg] for arg, type_ in types)
        elif op in _UPDATES:
            first, *rest = (values[arg] for arg in args)
            is_own = args[0] in changed and uses[args[0]] == 1 and first.is_writeable
            rest = [
                materialised(e, arrays.converted(e, x)) if is_own and is_array(x) else x
                for x in rest
            ]
            value = first if is_own else materialised(e, arrays.converted(e, first))
            _update(e, statement, value, *rest)
        else:
            value = (lower or lowered)(e, statement, [values[arg] for arg in args])
        is_needed_whole = uses.get(i, 1) != 1 or (changed and op != "tuple")
        values[i] = materialised(e, value) if type(value) is Lazy and is_needed_whole else value
    outputs = values[program.output]
    for position, value in zip(changed, outputs[len(outputs) - len(changed) :]):
        arrays.assign(e, given[position], value)
    return outputs


def _zeros(type_: ArrayType) -> Value:
    zero = type_.dtype.type(0)
    return Lazy(type_.shape, type_.dtype, lambda _: zero) if type_.shape else zero


def _region(
    e: Emitter, x: View, start: Sequence[int], step: Sequence[int], shape: Sequence[int]
) -> View:
    strides = tuple(e.times(stride, n) for stride, n in zip(x.strides, step) if n)
    return View(x.memory, arrays.position(e, x, start), tuple(shape), strides, x.is_writeable)


def _indexed(e: Emitter, x: View, indices: Sequence[Value], index: Index) -> list[Scalar]:
    """Where in `x` the element at `index` of a `gather` is."""
    rank = len(shape_of(indices[0]))
    return [
        *(checked_index(e, element(e, i, index[:rank]), n) for i, n in zip(indices, x.shape)),
        *index[rank:],
    ]


def _update(e: Emitter, statement: Statement, x: View, *operands: Any) -> None:
    op = "store" if statement.op in ("set_slice", "scatter") else "accumulate"
    x.memory.written_in = max(x.memory.written_in, e.block.loops)
    if statement.params:
        return arrays.fill(
            e,
            _region(e, x, statement.param("start"), statement.param("step"), shape_of(operands[0])),
            operands[0],
            op,
        )
    indices, value = operands

    def write(index: Index) -> None:
        e.store(
            x.memory,
            element(e, value, index),
            arrays.position(e, x, _indexed(e, x, indices, index)),
            op,
        )

    arrays.for_each(e, shape_of(value), write, op="for")


def _guard(e: Emitter, x: Value, wanted: Value) -> None:
    def check(index: Index) -> None:
        a, b = element(e, x, index), element(e, wanted, index)
        is_flag = dtype_of(a).kind == "b" and isinstance(b, np.bool_)
        e.check((a if b else e.apply("invert", a)) if is_flag else e.apply("equal", a, b))

    arrays.for_each(e, shape_of(x), check)


def lowered(e: Emitter, statement: Statement, operands: list[Any]) -> Value:
    op, _, params, type_, _ = statement
    if op == "literal":
        return params[0].type(params[1])
    if op in ("tuple", "identity", "getindex"):
        return (
            tuple(operands) if op == "tuple" else operands[0][params[0]] if params else operands[0]
        )
    if op == "guard":
        return _guard(e, *operands)
    if op == "split_axis":
        (axis, sizes), whole = params, materialised(e, operands[0])
        starts = np.outer(np.cumsum([0, *sizes]), np.arange(len(whole.shape)) == axis).tolist()
        steps = [1] * len(whole.shape)
        return tuple(
            _region(e, whole, at, steps, t.shape) for at, t in zip(starts, leaf_types(type_))
        )
    if not isinstance(type_, ArrayType):
        return _call(e, statement, operands)
    x: Any = operands[0] if operands else None
    shape, dtype = type_.shape, type_.dtype
    if op in _ELEMENTWISE or op == "stop_gradient":
        f: Callable[..., Scalar] = (
            (lambda y: e.cast(y, dtype)) if op == "cast" else lambda *ys: e.apply(op, *ys)
        )
        result = (
            arrays.mapped(e, f, operands, dtype)
            if shape
            else f(*[element(e, y, ()) for y in operands])
        )
        return result if shape or type(result) not in (int, bool) else dtype.type(result)
    if op in ("broadcast_to", "reshape") and not is_array(x):
        return Lazy(shape, dtype, lambda _: x)
    if op == "iota":
        return Lazy(shape, dtype, lambda index: index[0])
    if op in _REDUCTIONS:
        return arrays.reduced(e, _REDUCTIONS[op], x, params[0]) if is_array(x) else x
    if op == "concatenate":
        return arrays.joined(e, operands[0], params[0], dtype)
    if op in _PRODUCTS and (1 in shape[-2:] or math.prod(shape) * x.shape[-1] < _LARGE_PRODUCT):
        return arrays.product(e, materialised(e, x), materialised(e, operands[1]), _PRODUCTS[op])
    if op not in ("broadcast_to", "reshape", "permute", "slice", "gather"):
        return _call(e, statement, operands)
    x = materialised(e, x)
    if op == "gather":
        indices = [materialised(e, i) if type(i) is Lazy else i for i in operands[1]]
        reads = tuple(read for y in (x, *indices) for read in arrays.reads_of(y))
        return Lazy(
            shape, dtype, lambda index: element(e, x, _indexed(e, x, indices, index)), reads
        )
    if op == "slice":
        return _region(e, x, *params)
    return (
        arrays.permuted(x, params[0])
        if op == "permute"
        else arrays.reshaped(e, x, shape)
        if op == "reshape"
        else arrays.broadcast(x, shape)
    )


def _call(e: Emitter, statement: Statement, operands: list[Value]) -> Value:
    op, _, params, type_, _ = statement
    if op in _IMPOSSIBLE or statement.programs or tuple in map(type, operands):
        raise Unsupported(f"needs the primitive {op}")
    program = one_statement(
        op, [ArrayType(dtype_of(x), shape_of(x)) for x in operands], type_, params
    )
    statements = [s._replace(source=e.source) for s in program.statements]
    results, types = [program.output], tuple(leaf_types(type_))
    if isinstance(type_, TupleType):
        results = [len(statements) + i for i in range(len(types))]
        statements += [
            Statement("getindex", (program.output,), (i,), t, e.source) for i, t in enumerate(types)
        ]
    statements.append(Statement("tuple", tuple(results), (), TupleType(types), e.source))
    wanted: list[Any] = [*(s.type for s in statements[: len(operands)]), *types]
    views = [
        arrays.dense_view(e, Memory(t.dtype, math.prod(t.shape), shape=t.shape), t.shape)
        for t in wanted
    ]
    for view, x in zip(views, operands):
        arrays.fill(e, view, x)
    e.add(
        "call",
        None,
        param=Call(
            IR(tuple(statements), len(statements) - 1, TupleType(types)),
            tuple(v.memory for v in views),
        ),
    )
    # The next round calls with the same arrays, so the results are copied out.
    return nest(
        type_,
        (arrays.converted(e, v) if v.shape else element(e, v, ()) for v in views[len(operands) :]),
    )
