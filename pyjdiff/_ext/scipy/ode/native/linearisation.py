"""The Jacobian of a slope for its state: its pattern, and a program with a row for each colour."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ext.scipy.ode.native.factors import Elimination, eliminate
from pyjdiff._ext.scipy.ode.native.programs import Assembler, room, stays_native, vector
from pyjdiff._ext.scipy.ode.systems import Recent
from pyjdiff._ir.program import IR, ArrayType, TupleType, Type, input_types, type_of
from pyjdiff._loops.values import BOOL, FLOAT, INT
from pyjdiff._transforms.running.executable import Executable
from pyjdiff._transforms.solvers.callbacks import Evaluator

#: Up to this many states, the pattern is taken to be full.
_SMALL = 8
#: Factors that take more multiplications than this, and are nearly full, are left to LAPACK.
_CHEAP = 200_000


def _transposed(program: IR) -> IR:
    """From the other inputs' point, and a cotangent that comes first, to the first's gradient.

    Its inputs are the cotangent and then all those of `program`.
    """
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
        most = max(_CHEAP, len(self.colours) ** 3 / 100)
        return eliminate(self._pattern, most) if self._pattern.nnz <= most ** (2 / 3) * 3 else None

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


_known: Recent[tuple[Linearisation | None]] = Recent()


def linearised(slope: IR, shared: Sequence[Any]) -> Linearisation | None:
    """Or `None`, if the slope has no derivative that compiled code can take."""
    key = slope, *(x.tobytes() for x in shared if x.dtype.kind != "f")
    if (found := _known.get(key)) is None:
        _known.keep(key, found := (_linearise(slope, shared) if stays_native(slope) else None,))
    return found[0]


def _linearise(slope: IR, shared: Sequence[Any]) -> Linearisation | None:
    state: Any = input_types(slope)[1]
    size = math.prod(state.shape)
    if size > 300:
        return None
    linear = Linearisation(slope, np.ones((size, size), bool), np.arange(size))
    try:
        program = Executable(linear.program_after(shared), minds_ties=False).optimised()
    except DifferentiationError:
        return None
    return linear if stays_native(program) else None
