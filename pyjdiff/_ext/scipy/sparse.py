"""`scipy.sparse`: making matrices from traced values, their products, and `spsolve`."""

import functools
import inspect
import operator
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy import eigenmodes, exponential_action, lists_of_lists  # noqa: F401
from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.linear_maps import LinearMap
from pyjdiff._ext.scipy.stand_ins import StandIn
from pyjdiff._ext.scipy.traced_sparse import (
    BINARY,
    TracedSparse,
    as_dense,
    as_traced,
    call_sparse,
    interned,
    is_matrix,
    is_traced_matrix,
    rearranged,
    times_dense,
)
from pyjdiff._ir.host import HostFunction, Unsolved
from pyjdiff._ir.program import ArrayType, TupleType
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer, lift_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.solvers.callbacks import record

#: Up to this order, a dense solve in the compiled program is faster than a call to SuperLU.
_DENSE = 128


def _is_traced(value: Any) -> bool:
    if type(value) in (list, tuple, dict):  # not by `isinstance`, since a `dok` matrix is a dict
        return any(map(_is_traced, value.values() if type(value) is dict else value))
    return is_traced_matrix(value) or holds_tracer(value)


def _handles(*functions: Function) -> Callable[[Function], Function]:
    """The handler takes SciPy's function, its result, and the arguments in order and by name."""

    def register(traced: Function) -> Function:
        def handler(f: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not _is_traced((args, kwargs)):
                return f(*args, **kwargs)
            call = inspect.signature(f).bind(*args, **kwargs)
            return call_sparse(f, name_of(f), functools.partial(traced, f), call.args, call.kwargs)

        for f in functions:
            implements(f, direct=True, always=True, complex=True)(functools.partial(handler, f))
        return traced

    return register


def _named(names: str) -> list[Function]:
    return [getattr(sparse, name) for name in names.split() if hasattr(sparse, name)]


@_handles(*_named("block_array block_diag bmat diags diags_array hstack spdiags tril triu vstack"))
def _laid_out(f: Function, like: Any, parts: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = constant((args, kwargs), f"of {name_of(f)}")
    call = inspect.signature(f).bind(parts, *args, **kwargs)
    if "dtype" in call.signature.parameters:  # the numbers of the entries must stay exact
        call.arguments["dtype"] = np.float64
    return rearranged(lambda numbers: f(numbers, *call.args[1:], **call.kwargs), parts, like)


@_handles(*[f for kind in "coo csc csr dia".split() for f in _named(f"{kind}_array {kind}_matrix")])
def _construct(cls: Function, like: Any, source: Any, *_: Any, **__: Any) -> Any:
    if type(source) is not tuple:
        return rearranged(cls, source if is_matrix(source) else as_array(source), like)
    entries, places = as_array(source[0]), constant(source[1:], "that places the entries")
    if not entries.ndim:
        raise NoRule("a traced shape")
    if len(places) == 1 and like.format != "dia":
        rows, columns = (np.asarray(index, np.int64) for index in places[0])
        return TracedSparse(entries.astype(like.dtype), rows, columns, like)
    return rearranged(lambda numbers: cls((numbers, *places), like.shape), entries, like)


@_handles(sparse.kron)
def _kron(_: Function, like: Any, A: Any, B: Any, format: Any = None) -> Any:
    a, b = _as_matrix(A), _as_matrix(B)
    rows = a.rows[:, None] * b.shape[0] + b.rows
    columns = a.columns[:, None] * b.shape[1] + b.columns
    return TracedSparse(np.outer(a.entries, b.entries).ravel(), rows.ravel(), columns.ravel(), like)


def _as_matrix(x: Any) -> TracedSparse:
    """A dense array has an entry for every element."""
    if is_matrix(x):
        return as_traced(x)
    x = np.atleast_2d(as_array(x))
    rows, columns = np.indices(x.shape).reshape(2, -1)
    return TracedSparse(x.ravel(), rows, columns, sparse.coo_array(x.shape))


_handles(sparse.issparse, sparse.isspmatrix)(lambda f, like, x: like)


class _Factoriser(HostFunction):
    """The latest factors are kept, since the gradient needs them for the transposed system."""

    _latest: ClassVar[deque[tuple[Any, ...]]] = deque(maxlen=3)

    def __init__(self, solver: str, is_differentiated: bool) -> None:
        super().__init__("a solver of scipy.sparse.linalg", (solver, is_differentiated))
        self._solver, self._is_differentiated = solver, is_differentiated

    def _factors(self, entries: Any, rows: Any, columns: Any, size: int) -> tuple[Any, str]:
        for latest in tuple(self._latest):
            if latest[0].shape[0] != size or latest[1].dtype != entries.dtype:
                continue
            for places, form in (((rows, columns), "N"), ((columns, rows), "T")):
                if all(map(np.array_equal, latest[1:], (entries, *places))):
                    return latest[0], form
        factors = linalg.splu(sparse.csc_array((entries, (rows, columns)), (size, size)))
        self._latest.appendleft((factors, entries, rows, columns))
        return factors, "N"

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        entries, rows, columns, b = operands
        try:
            factors, form = self._factors(entries, rows, columns, len(b))
        except RuntimeError:
            if self._is_differentiated:
                cause = f"The matrix given to {self._solver} is singular, or not finite."
                way_out = "Check its boundary conditions, or add to its diagonal."
                raise Unsolved(cause, way_out) from None
            if self._solver == "splu":
                raise
            warnings.warn("Matrix is exactly singular", linalg.MatrixRankWarning, stacklevel=1)
            return [np.full_like(b, np.nan)]
        return [factors.solve(b, form)]


def solve_sparse(a: TracedSparse, b: Array, solver: str = "spsolve") -> Array:
    """For a matrix `b`, whose dtype the result has."""
    operands = [a.entries.astype(b.dtype), interned(a.rows), interned(a.columns), b]
    callee = _Factoriser(solver, holds_differentiated(operands))
    return record("sparse_solve", operands, TupleType((ArrayType(b.dtype, b.shape),)), callee)[0]


def solve_entries(entries: Array, rows: Any, columns: Any, b: Array) -> Array:
    """`solve_sparse`, for the square matrix that has these entries."""
    dtype = np.result_type(entries.dtype, b.dtype)
    a = TracedSparse(entries, rows, columns, sparse.coo_array((len(b), len(b)), dtype=dtype))
    if len(b) <= _DENSE:
        return dispatch(np.linalg.solve, (a.toarray(), b), {})
    return solve_sparse(a, b.astype(dtype))


@_handles(linalg.spsolve)
def _spsolve(_: Function, like: Any, A: Any, b: Any, *options: Any, **named: Any) -> Array:
    if sparse.issparse(like):
        raise NoRule("a sparse right-hand side")
    b = as_dense(b).astype(like.dtype)
    return solve_sparse(_as_matrix(A), b.reshape(len(b), -1)).reshape(like.shape)


class _Factors(StandIn):
    """What `splu` gives. Each solve finds the latest factors kept."""

    __slots__ = ("_matrix", "shape")

    def __init__(self, matrix: TracedSparse) -> None:
        self._matrix, self.shape = matrix.copy(), matrix.shape

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return linalg.SuperLU

    def plain(self, use: str) -> Any:
        return linalg.splu(self._matrix.plain(use).tocsc())

    def _solve(self, b: Array, is_transposed: bool) -> Array:
        return solve_sparse(self._matrix.T if is_transposed else self._matrix, b, "splu")

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        dtype = np.promote_types(self._matrix.dtype, np.float32)
        return _solve_as_superlu(self._solve, self.shape[0], dtype, rhs, trans)


def _solve_as_superlu(solve: Function, size: int, dtype: Any, rhs: Any, trans: str) -> Array:
    b = as_array(lift_all(rhs))
    if trans not in ("N", "T", "H"):
        raise ValueError("trans must be N, T, or H")
    if b.ndim not in (1, 2) or len(b) != size:
        raise ValueError("b is of incompatible size")
    columns = b.astype(dtype, casting="safe").reshape(size, -1)
    x = solve(columns.conj(), True).conj() if trans == "H" else solve(columns, trans == "T")
    return x.reshape(b.shape)


@functools.lru_cache(maxsize=2)
def _incomplete(options: Any, size: int, dtype: Any, entries: bytes, *places: bytes) -> Any:
    rows, columns = (np.frombuffer(x, np.int64) for x in places)
    matrix = sparse.csc_array((np.frombuffer(entries, dtype), (rows, columns)), (size, size))
    named = {name: dict(x) if type(x) is tuple else x for name, x in options}
    return linalg.spilu(matrix, **named)


def _solve_incomplete(transposed: bool, is_transposed: bool, options: Any, b: Any, *a: Any) -> Any:
    factors = _incomplete(options, len(b), a[0].dtype, *[x.tobytes() for x in a])
    return _solve_factorised(transposed, is_transposed, factors, b)


def _solve_factorised(transposed: bool, is_transposed: bool, factors: Any, b: Any) -> Any:
    return factors.solve(b, "NT"[transposed != is_transposed])


class _IncompleteFactors(_Factors):
    """What `spilu` gives. It has no derivative in its matrix, and a preconditioner needs none."""

    __slots__ = ("_options",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(linalg.spilu).bind(*args, **kwargs).arguments
        super().__init__(_as_matrix(options.pop("A")))
        self._options = constant(dict(options), "of spilu")

    def plain(self, use: str) -> Any:
        return linalg.spilu(self._matrix.plain(use).tocsc(), **self._options)

    def _solve(self, b: Array, is_transposed: bool) -> Array:
        a, named = self._matrix, self._options.items()
        options = tuple((name, tuple(x.items()) if type(x) is dict else x) for name, x in named)
        inverse = LinearMap(linalg.spilu, _solve_incomplete, is_transposed, options)
        return inverse(b, a.entries.astype(b.dtype), interned(a.rows), interned(a.columns))


_handles(linalg.splu)(lambda f, like, A, *_, **__: _Factors(_as_matrix(A)))
_handles(linalg.spilu)(lambda f, like, *args, **kwargs: _IncompleteFactors(*args, **kwargs))
_handles(linalg.factorized)(lambda f, like, A: _Factors(_as_matrix(A)).solve)


def solve_with_factors(solve: Any, /, rhs: Any, trans: str = "N") -> Array:
    """`solve(rhs, trans)`, for that method of constant factors."""
    if not holds_tracer(rhs := lift_all(rhs)):
        return solve(rhs, trans)
    factors = solve.__self__

    def traced(b: Array, is_transposed: bool) -> Array:
        return LinearMap(linalg.splu, _solve_factorised, is_transposed, factors)(b)

    size = factors.shape[0]
    return _solve_as_superlu(traced, size, solve(np.zeros(size, np.float32)).dtype, rhs, trans)


def _product(matrix: Any, x: Array) -> Array:
    if matrix.ndim > 2 or x.ndim > 2:
        raise NoRule("a sparse array and more than two axes")
    stored = matrix.reshape(1, -1).tocoo() if matrix.ndim == 1 else matrix.tocoo()
    entries = interned(stored.data, np.result_type(matrix.dtype, x.dtype))
    entries = wrap(operand(x).tape.read(entries))
    result = times_dense(entries, stored.row, stored.col, stored.shape[0], x)
    return result[0] if matrix.ndim == 1 else result


@implements(operator.matmul, complex=True)
def _matmul(left: Any, right: Any) -> Array:
    """Of a constant matrix, in any format and with one axis or two, and a traced array."""
    if sparse.issparse(left):
        return _product(left, as_array(right))
    return _product(right.T, as_array(left).T).T


def _replacement(cls: type, name: str) -> Function:
    is_product = name in ("dot", "__matmul__", "__rmatmul__")
    is_product |= name in ("__mul__", "__rmul__") and issubclass(cls, sparse.spmatrix)

    def method(matrix: Any, other: Any) -> Any:
        other = lift_all(other)
        if not _is_traced((matrix, other)):
            return getattr(matrix, name)(other)
        other = as_array(other) if type(other) in (list, tuple) else other
        if is_product and not (is_traced_matrix(matrix) or is_matrix(other)) and np.ndim(other):
            pair = (other, matrix) if "__r" in name else (matrix, other)
            return dispatch(operator.matmul, pair, {})
        return getattr(as_traced(matrix) if matrix.ndim == 2 else matrix, name)(other)

    return method


def methods_of(cls: type) -> dict[str, Function]:
    """What the user's code calls in place of the methods of a class of `scipy.sparse`."""
    if not (issubclass(cls, (sparse.spmatrix, sparse.sparray)) and hasattr(cls, "tocoo")):
        return {}
    return {name: _replacement(cls, name) for name in BINARY}
