"""From statements to steps. The `lower_*` modules say how, for each primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import numpy as np

from pyjdiff._base.source import Source
from pyjdiff._ir.declarations import having
from pyjdiff._ir.program import IR, ZERO, ArrayType, Shape, TupleType, Type, leaf_types, nest

from .codegen import C_TYPES
from .kernels import Kernels
from .plan import Plan
from .status import Checks
from .steps import Call, Flag, Loop, Operand, Pointer, Reduction, Step
from .views import DType, Formula, View, constant, dense_strides, new_array, widened

#: A view, or a tuple of values.
Value = Any
#: Takes the lowering, the statement's type, its operands and its parameters.
Rule = Callable[..., Value]
#: Gives the function that runs a program on the host, from and to lists of NumPy arrays.
OnHost = Callable[[IR], Callable[[list[Any]], list[Any]]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
#: Primitives that check their operands even when they have no element to compute.
_CHECKING = having("guard", "indexes", "keeps_checks", "loops")

#: A long reduction is cut into parts, until there are about this many results.
_BUSY_RESULTS, _MAX_PARTS, _MIN_PART = 2**15, 1024, 1024


def lowers(*ops: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def views_in(value: Value) -> list[View]:
    return [value] if isinstance(value, View) else [v for part in value for v in views_in(part)]


def _zeros(type_: Type) -> Value:
    return nest(type_, (constant(0, t.dtype, t.shape) for t in leaf_types(type_)))


def _shape_of(operands: Sequence[Operand]) -> Shape:
    views = [x.view if isinstance(x, Pointer) else x for x in operands]
    shapes = {view.shape for view in views if isinstance(view, View)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


class Lowering:
    """Collects the steps of one program. Its sub-programs share its kernels and checks."""

    def __init__(self, kernels: Kernels, checks: Checks, on_host: OnHost) -> None:
        self.kernels, self.checks, self.on_host = kernels, checks, on_host
        self.steps: list[Step] = []
        self._position = 0
        self.source: Source = ("", 0)

    # Whole programs

    def plan(self, program: IR, fresh: bool = False, rows: int = 0) -> Plan:
        """With `fresh`, each output has memory of its own.

        The last `rows` outputs are not returned, but written into arrays that follow the inputs.
        """
        low = Lowering(self.kernels, self.checks, self.on_host)
        types = [t for s in program.statements if s.op == "input" for t in leaf_types(s.type)]
        inputs = [new_array(t.dtype, t.shape, is_private=False) for t in types]
        outputs = views_in(low._walk(program, inputs))
        for row in outputs[len(outputs) - rows :]:
            inputs.append(new_array(row.dtype, row.shape, is_private=False))
            low.assign(inputs[-1], row)
        results = list(
            map(low._handed_over if fresh else low.dense, outputs[: len(outputs) - rows])
        )
        return Plan(low.steps, inputs, results, self.kernels)

    def _walk(self, program: IR, inputs: list[View]) -> Value:
        last_use = {arg: i for i, s in enumerate(program.statements) for arg in s.args}
        last_use[program.output] = len(program.statements)
        values: list[Value] = []
        remaining = iter(inputs)
        for position, (op, args, params, type_, source) in enumerate(program.statements):
            self._position, self.source = position, source
            if op == "input":
                value = nest(type_, remaining)
            elif op == "tuple":
                assert isinstance(type_, TupleType)
                parts = zip(args, type_.elements)
                value = tuple([_zeros(t) if i == ZERO else values[i] for i, t in parts])
            elif op in _CHECKING or any(0 not in t.shape for t in leaf_types(type_)):
                value = RULES[op](self, type_, *[values[i] for i in args], *params)
            else:
                value = _zeros(type_)
            values.append(value)
            for view in views_in(value):
                view.buffer.needed_until = max(view.buffer.needed_until, last_use.get(position, 0))
        return _zeros(program.output_type) if program.output == ZERO else values[program.output]

    def _handed_over(self, view: View) -> View:
        if not (view.buffer.is_private and view.is_whole):
            view = self.copy(view)
        view.buffer.is_private = False
        return view

    # Loops

    def loop(
        self,
        shape: Shape,
        code: str,
        operands: Sequence[Operand],
        target: View | None = None,
        fold: str | None = None,
        reduction: Reduction | None = None,
        is_piece: bool = False,
    ) -> None:
        """A `Loop` whose views are still to be broadcast."""
        if 0 in shape:
            return
        axes = [axis for axis, size in enumerate(shape) if size != 1]

        def fit(x: Any) -> Any:
            if isinstance(x, Pointer):
                return Pointer(fit(x.view), x.is_written)
            return x.broadcast_to(shape).permuted(axes) if isinstance(x, View) else x

        if reduction is not None:
            reduced = tuple([i for i, axis in enumerate(axes) if axis in reduction.axes])
            reduction = reduction._replace(axes=reduced)
        squeezed, fitted = tuple([shape[axis] for axis in axes]), list(map(fit, operands))
        self.steps.append(Loop(squeezed, code, fitted, fit(target), fold, reduction, is_piece))

    def compute(self, code: str, dtype: DType, *operands: Operand) -> View:
        result = new_array(dtype, _shape_of(operands))
        self.loop(result.shape, code, operands, result)
        return result

    def apply(self, op: str, *operands: View, dtype: DType | None = None) -> View:
        """An elementwise primitive. Its dtype is by default that of its last operand."""
        code = f"op_{op}({', '.join(f'{{{i}}}' for i in range(len(operands)))})"
        return self.compute(code, operands[-1].dtype if dtype is None else dtype, *operands)

    def cast(self, x: View, dtype: DType) -> View:
        return (
            x if x.dtype == dtype else self.compute(f"op_cast<{C_TYPES[dtype]}>({{0}})", dtype, x)
        )

    def assign(self, target: View, value: View, is_piece: bool = False) -> None:
        self.loop(target.shape, "{0}", [value], target, is_piece=is_piece)

    def reduce(self, fold: str, axes: Sequence[int], x: View) -> View:
        return self.reduce_code(fold, axes, "{0}", x.dtype, x)

    def reduce_code(
        self, fold: str, axes: Sequence[int], code: str, dtype: DType, *operands: Operand
    ) -> View:
        """A reduction of an expression. Floats are summed in double precision, in a fixed order."""
        shape = _shape_of(operands)
        axes = tuple(sorted(axis % len(shape) for axis in axes))
        kept = tuple([size for axis, size in enumerate(shape) if axis not in axes])
        if 0 in shape:
            return constant(0, dtype, kept)
        length = math.prod(shape[axis] for axis in axes)
        if length == 1:
            return self.reshape(self.compute(code, dtype, *operands), kept)
        parts = max(1, min(length // _MIN_PART, _BUSY_RESULTS // math.prod(kept), _MAX_PARTS))
        result = new_array(dtype, kept) if parts == 1 else new_array(widened(dtype), (parts, *kept))
        spread = tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
        first_part = View(result.buffer, spread, dense_strides(spread))
        self.loop(shape, code, operands, first_part, fold, Reduction(axes, parts))
        return result if parts == 1 else self.reduce_code(fold, [0], "{0}", dtype, result)

    def flag(self, kind: type[Exception]) -> Flag:
        return self.checks.flag(kind, self.source)

    def check(self, kind: type[Exception], failure: str, *operands: View) -> None:
        """Report `kind` if the expression `failure` holds anywhere."""
        code = f"if ({failure}) *{{{len(operands)}}} = true"
        self.loop(_shape_of(operands), code, [*operands, self.flag(kind)])

    # Memory

    def copy(self, x: View) -> View:
        return self.compute("{0}", x.dtype, x)

    def dense(self, x: View) -> View:
        return x if x.is_dense else self.copy(x)

    def stored(self, x: View) -> View:
        """`x` in memory, so that it has an address."""
        if not isinstance(x.buffer, Formula):
            return x
        sizes = [min(size, 1) if stride == 0 else size for size, stride in zip(x.shape, x.strides)]
        return self.copy(x._replace(shape=tuple(sizes))).broadcast_to(x.shape)

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or self.reshape(self.copy(x), shape)

    def overwritable(self, x: View, *others: View) -> View:
        """`x` if no one will miss it, or else a copy. The update is going to read `others`."""
        buffer = x.buffer
        is_free = buffer.is_private and x.is_whole and buffer.needed_until <= self._position
        return x if is_free and all(view.buffer is not buffer for view in others) else self.copy(x)

    def call(
        self,
        function: Callable[..., Any],
        operands: Sequence[View],
        *types: ArrayType,
        strided: Container[int] = (),
    ) -> list[View]:
        """`function` takes cupy arrays, dense unless `strided`, and returns a list of new ones."""
        given = [self.stored(x) if i in strided else self.dense(x) for i, x in enumerate(operands)]
        results = [new_array(t.dtype, t.shape) for t in types]
        self.steps.append(Call(function, given, results))
        return results
