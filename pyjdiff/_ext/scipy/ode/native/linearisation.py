"""The Jacobian of a slope for its state: its pattern, and a program with a row for each colour."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ext.scipy.ode.native.factors import Elimination, eliminate
from pyjdiff._ext.scipy.ode.native.programs import Assembler, room, stays_native, vector
from pyjdiff._ext.scipy.sparsity.colouring import colour_columns
from pyjdiff._ext.scipy.sparsity.graph import TooDense
from pyjdiff._ext.scipy.sparsity.patterns import Pattern, pattern_of
from pyjdiff._ir.program import IR, ArrayType, TupleType, Type, input_types, type_of
from pyjdiff._loops.values import BOOL, FLOAT, INT
from pyjdiff._transforms.running.executable import Executable
from pyjdiff._transforms.solvers.callbacks import Evaluator

#: Up to this many states, the pattern is taken to be full.
_SMALL = 8
#: Factors that take more multiplications than this are left to SciPy, if they have long rows.
_CHEAP = 200_000


def _transposed(program: IR) -> IR:
    """From a cotangent and the inputs of `program`, to the gradient of the first of those."""
    a = Assembler()
    result: Any = program.output_type
    cotangent, *inputs = map(a.input, [result.elements[0], *input_types(program)])
    type_ = TupleType((a.type(inputs[0]),))
    return a.finish(a.first(a.add("pullback", [a.tuple([cotangent]), *inputs], type_, program, 1)))


@functools.lru_cache(maxsize=128)
def _compressed(slope: IR, shared: tuple[Type, ...], count: int) -> IR:
    """From the time, the state, the `shared` operands and the colours, to the sums of columns."""
    time, state, *own = input_types(slope)
    a = Assembler()
    y, t, *rest = map(a.input, [state, time, *own])
    forward = _transposed(_transposed(a.finish(a.call(slope, [t, y, *rest]))))
    a, size = Assembler(), a.type(y).shape[0]
    t, y, *rest, colours = map(a.input, [time, state, *shared, vector(size, INT)])
    column = a.reshape(a.add("iota", (), vector(count, INT), count), [count, 1])
    chosen = a.add("equal", [column, a.reshape(colours, [1, size])], ArrayType(BOOL, (count, size)))
    seeds = a.add("cast", [chosen], rows := ArrayType(FLOAT, (count, size)), FLOAT)
    operands = [seeds, a.zeros([size]), y, t, *rest[: len(own)]]
    return a.finish(a.first(a.add("batch", operands, TupleType((rows,)), forward, 1, count)))


class Linearisation:
    """No two columns of the `pattern` that share a row have the same one of the `colours`."""

    def __init__(self, slope: IR, pattern: Any, colours: Any) -> None:
        self._slope, self._pattern = slope, sparse.coo_array(pattern)
        self.colours, self._count = colours.astype(np.int64), int(colours.max(initial=0)) + 1
        self._sources = self.colours[self._pattern.col] * len(colours) + self._pattern.row
        self.is_sparse = 4 * self._count < len(colours)
        self._layouts: dict[bool, Any] = {}

    def program_after(self, shared: Sequence[Any]) -> IR:
        """It takes these operands, which start with those of the slope, and then the colours."""
        return _compressed(self._slope, tuple(map(type_of, shared)), self._count)

    def evaluator(self, shared: Sequence[Any]) -> Callable[[float, Any], Any]:
        sums, pattern = (
            Evaluator(self.program_after(shared), [*shared, self.colours], 2),
            self._pattern,
        )

        def matrix(t: float, y: Any) -> Any:
            entries = np.nan_to_num(sums(t, y).ravel()[self._sources], posinf=0, neginf=0)
            return sparse.csc_matrix((entries, pattern.coords), pattern.shape)

        return matrix

    @functools.cached_property
    def elimination(self) -> Elimination | None:
        """If compiled loops are the faster way to factorise it."""
        size = len(self.colours)
        most = min(max(_CHEAP, size**3 / 100), _CHEAP + 2000 * size)
        # The work is at least that of rows of equal length without fill.
        return eliminate(self._pattern, most) if self._pattern.nnz**2 <= 4 * size * most else None

    @functools.cached_property
    def settings(self) -> dict[str, int]:
        assert self.elimination is not None
        filled = self.elimination.filled.nnz
        return {"block": len(self.colours), "entries": self._pattern.nnz, "filled": filled}

    def layout(self, is_transposed: bool) -> Any:
        if is_transposed not in self._layouts:
            assert self.elimination is not None
            rows, columns = self._pattern.coords[:: -1 if is_transposed else 1]
            found = self.elimination.layout(rows, columns, self._sources)
            self._layouts[is_transposed] = np.pad(found, (0, room(len(found)) - len(found)))
        return self._layouts[is_transposed]


def linearised(slope: IR, shared: Sequence[Any]) -> Linearisation | None:
    """Or `None`, if the slope has no derivative that compiled code can take."""
    if not _has_native_derivative(slope):
        return None
    state: Any = input_types(slope)[1]
    try:
        is_small = state.shape[0] <= _SMALL
        return _linearise(
            slope, None if is_small else pattern_of(slope, [1], [None, None, *shared])
        )
    except TooDense:
        return None


@functools.lru_cache(maxsize=128)
def _has_native_derivative(slope: IR) -> bool:
    if not stays_native(slope):
        return False
    try:
        program = _compressed(slope, tuple(input_types(slope)[2:]), 1)
        return stays_native(Executable(program, minds_ties=False).optimised())
    except DifferentiationError:
        return False


@functools.lru_cache(maxsize=32)
def _linearise(slope: IR, pattern: Pattern | None) -> Linearisation:
    if pattern is not None:
        return Linearisation(slope, pattern.matrix, colour_columns(pattern.matrix))
    state: Any = input_types(slope)[1]
    return Linearisation(slope, np.ones(state.shape * 2, bool), np.arange(state.shape[0]))
