"""A sparse matrix whose entries are traced. Which entries it stores is constant."""

import functools
import operator
import weakref
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.stand_ins import StandIn, map_objects, plain_objects
from pyjdiff._numpy.arguments import promoted
from pyjdiff._numpy.containers import holds_tracer, lift_all, peek_all
from pyjdiff._numpy.creation import as_array, converted, operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.hooking import with_hooks
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.plain import call_without_rule, run_plain
from pyjdiff._numpy.results import checked
from pyjdiff._trace.tape import CURRENT, Tape, bind, broadcast_to, refuse
from pyjdiff._trace.tracer import Tracer, freeze, lift, peek, wrap

#: For each trace, the arrays of the matrices that it has used, by their contents.
_known: weakref.WeakKeyDictionary[Tape, dict[Any, Any]] = weakref.WeakKeyDictionary()


def interned(array: Any, dtype: Any = np.int64) -> Any:
    """One object for equal arrays, so that a matrix used in a loop is one constant of the tape."""
    dtype, contents = np.dtype(dtype), np.asarray(array, dtype).tobytes()
    known = {} if CURRENT.tape is None else _known.setdefault(CURRENT.tape, {})
    return known.setdefault((dtype, contents), np.frombuffer(contents, dtype))


def _summed(terms: Array, places: Any, count: int) -> Array:
    """`count` rows, each the sum of the rows of `terms` that have its place."""
    zero = terms.dtype.type(0)
    zero = CURRENT.tape.read(zero) if type(terms) is Tracer and CURRENT.tape else zero
    zeros = broadcast_to(zero, (count, *terms.shape[1:]))
    return wrap(bind("scatter_add", (zeros, (interned(places),), operand(terms))))


def times_dense(entries: Array, rows: Any, columns: Any, height: int, x: Array) -> Array:
    entries, x = promoted(entries, x)
    taken = wrap(bind("gather", (operand(x), (interned(columns),))))
    return _summed(entries.reshape(-1, *[1] * (x.ndim - 1)) * taken, rows, height)


def is_matrix(value: Any) -> bool:
    return type(value) is TracedSparse or sparse.issparse(value)


def _listed(matrix: Any) -> list[Any]:
    """The entries of a `lil` or a `dok` matrix, which are Python objects."""
    if matrix.format == "lil":
        return [entry for row in matrix.data for entry in row]
    return list(matrix.values()) if matrix.format == "dok" else []


def _places(matrix: Any) -> Any:
    """The rows and the columns of those."""
    if matrix.format == "dok":
        return np.array(list(matrix.keys())).T
    return np.array([(i, j) for i, row in enumerate(matrix.rows) for j in row]).T


def is_traced_matrix(value: Any) -> bool:
    if type(value) is TracedSparse or not sparse.issparse(value):
        return type(value) is TracedSparse
    return type(lift(vars(value).get("data"))) is Tracer or holds_tracer(_listed(value))


def as_traced(matrix: Any) -> "TracedSparse":
    if type(matrix) is TracedSparse:
        return matrix
    if matrix.ndim != 2:
        raise NoRule("a sparse array without two axes")
    if not is_traced_matrix(matrix):
        stored = matrix.tocoo()
        return TracedSparse(stored.data, stored.row, stored.col, matrix)
    if matrix.format in ("lil", "dok"):
        rows, columns = _places(matrix)
        return TracedSparse(converted(_listed(matrix), matrix.dtype), rows, columns, matrix)
    entries = lift(matrix.data)  # the user has written them into SciPy's own matrix
    numbered = object.__new__(type(matrix))
    numbers = np.arange(1.0, entries.size + 1).reshape(entries.shape)
    vars(numbered).update(vars(matrix), data=numbers)
    return _gathered(entries.ravel(), numbered, matrix)


def _gathered(entries: Array, numbered: Any, like: Any) -> "TracedSparse":
    """The matrix that has entry i where `numbered` has i + 1."""
    stored = numbered.tocoo()
    places = np.flatnonzero(stored.data)
    taken = getitem(entries, stored.data[places].astype(np.int64) - 1)
    return TracedSparse(taken, stored.row[places], stored.col[places], like)


def _sample(value: Any) -> Any:
    """`value` with plain arrays and SciPy's matrices, for SciPy's errors, classes and dtypes."""
    value = map_objects(lambda x: as_traced(x).sample() if is_traced_matrix(x) else x, value)
    return peek_all(value)


def rearranged(f: Function, parts: Any, like: Any) -> Any:
    """`f(parts)`, for an `f` that lays out the numbers and matrices in `parts`, and adds none."""
    entries: list[Array] = []

    def numbered(part: Any) -> Any:
        if part is None:
            return None
        part = as_traced(part) if is_matrix(part) else as_array(part)
        own = part.entries if type(part) is TracedSparse else part
        numbers = sum(x.size for x in entries) + np.arange(1.0, own.size + 1).reshape(own.shape)
        entries.append(own.ravel())
        return part.holding(numbers) if type(part) is TracedSparse else numbers[()]

    result = f(map_objects(numbered, parts))
    pool = np.concatenate(entries).astype(like.dtype)
    if sparse.issparse(result):
        return _gathered(pool, result, like)
    return getitem(np.concatenate([np.zeros(1, pool.dtype), pool]), np.asarray(result, np.int64))


def _source(args: Any) -> Any:
    """The matrix, or the array of entries, from which a call makes its result."""
    return args[0][0] if type(args[0]) is tuple else args[0]


def _is_shared(matrix: Any, source: Any) -> bool:
    """As after `T`, `tocsr()` of a CSR matrix, or a constructor that is given the entries."""
    ours, theirs = (vars(x).get("data") if sparse.issparse(x) else x for x in (matrix, source))
    return type(theirs) is np.ndarray and np.may_share_memory(ours, theirs)


def _owners(source: Any) -> list[Any]:
    """The one array or matrix from which the memory of `source` has first come."""
    if type(source) is TracedSparse:
        return getattr(source, "_owners", [source])
    return [lift(source.data) if sparse.issparse(source) else source]


def call_sparse(f: Function, name: str, traced: Function, args: Any, kwargs: Any) -> Any:
    """`traced(like, *args)`, where `like` is the result of `f`. What has no rule is left to `f`."""
    samples = _sample(args)
    like = run_plain(f, *samples, **_sample(kwargs))
    try:
        if like is NotImplemented:
            return like
        if sparse.issparse(like) and like.ndim != 2:
            raise NoRule("a sparse vector as its result")
        if type(like) is np.matrix:
            dense = traced(np.asarray(like), *args, **kwargs).reshape(like.shape)
            return with_hooks(np.asmatrix)(checked(f, dense, np.asarray(like)))
        result = traced(like, *args, **kwargs)
        if type(result) is TracedSparse and args and _is_shared(like, _source(samples)):
            owners = _owners(_source(args))
            result.share(owners, lambda kept: traced(like, *kept[0], **kept[1]), (args, kwargs))
        return checked(f, result, like) if type(result) is Tracer else result
    except NoRule as reason:
        use = f"{name} with {reason}"
        return call_without_rule(f, use, *plain_objects((args, kwargs), use))


def _method(name: str, traced: Function) -> Function:
    """`traced(like, matrix, *args)` as the method `name`."""

    def scipys(matrix: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(matrix, name)(*args, **kwargs)

    title = f"The method {name} of a sparse matrix"
    return lambda *args, **kwargs: call_sparse(scipys, title, traced, *lift_all((args, kwargs)))


class TracedSparse(StandIn):
    """Its entries are in the order of their rows and columns, with those at one place added up."""

    __slots__ = ("_class", "_entries", "columns", "rows", "shape")
    __array_ufunc__ = None
    ndim = 2

    def __init__(self, entries: Array, rows: Any, columns: Any, like: Any) -> None:
        self.shape, self._class = like.shape, type(like)
        places = np.asarray(rows, np.int64) * self.shape[1] + columns
        if np.all(np.diff(places) > 0):
            self._entries = entries.copy()
        else:
            places, order = np.unique(places, return_inverse=True)
            self._entries = _summed(entries, order, len(places))
        self.rows, self.columns = np.divmod(places, max(self.shape[1], 1))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`. A `dok` matrix is a dict too, which this must not be taken for."""
        if self.format != "dok":
            return self._class
        return sparse.spmatrix if issubclass(self._class, sparse.spmatrix) else sparse.sparray

    @property
    def entries(self) -> Array:
        return self.current()._entries

    def holding(self, entries: Any) -> Any:
        return self._class(sparse.coo_array((entries, (self.rows, self.columns)), self.shape))

    def sample(self) -> Any:
        return self.holding(np.array(peek(self.entries)))

    def plain(self, use: str) -> Any:
        matrix = self.holding(np.array(freeze(self.entries, use)))
        matrix.data.flags.writeable = False  # a write would not reach the entries
        return matrix

    @property
    def dtype(self) -> Any:
        return self._entries.dtype

    @property
    def format(self) -> str:
        return self._class.__name__[:3]

    @property
    def T(self) -> Any:
        return self.transpose()

    def __repr__(self) -> str:
        return repr(self.sample())

    def _in_place(self, op: Function, in_place: Function, other: Any) -> Any:
        if not np.isscalar(peek(other)):
            return op(self, other)
        if hasattr(self, "_owners"):
            in_place(lift(self._owners[0]), other)
        else:
            self._entries = op(self, other).entries.astype(self.dtype)
        return self

    __imul__ = functools.partialmethod(_in_place, operator.mul, operator.imul)
    __itruediv__ = functools.partialmethod(_in_place, operator.truediv, operator.itruediv)

    def _do_nothing(self) -> None:
        """It has no duplicates and is sorted, and an entry that is zero still has a gradient."""

    def _refuse_write(self, *_: Any, **__: Any) -> None:
        way_out = "Convert it with tolil, or add another sparse matrix to it."
        refuse("A sparse matrix of traced values cannot be changed in place.", way_out)

    has_canonical_format = has_sorted_indices = property(lambda _: True, lambda _, __: None)
    sum_duplicates = sort_indices = eliminate_zeros = prune = _do_nothing
    __setitem__ = setdiag = resize = _refuse_write


def _with_entries(like: Any, a: TracedSparse, entries: Array) -> TracedSparse:
    if not sparse.issparse(like) or like.shape != a.shape:
        raise NoRule("broadcasting")
    return TracedSparse(entries.astype(like.dtype), a.rows, a.columns, like)


def _converted(like: Any, a: TracedSparse, *_: Any, **__: Any) -> TracedSparse:
    return _with_entries(like, a, a.entries)


def _to_lists(like: Any, a: TracedSparse, *_: Any, **__: Any) -> Any:
    """A real `lil` matrix, which can be assigned to."""
    matrix = type(like)(a.shape, dtype=a.dtype)
    for row, column, entry in zip(a.rows.tolist(), a.columns.tolist(), a.entries):
        matrix.rows[row].append(column)
        matrix.data[row].append(entry)
    return matrix


def as_dense(x: Any) -> Array:
    if not is_matrix(x):
        return as_array(x)
    a, (height, width) = as_traced(x), x.shape
    return _summed(a.entries, a.rows * width + a.columns, height * width).reshape(a.shape)


def _toarray(like: Any, a: TracedSparse, order: Any = None, out: Any = None) -> Array:
    if out is not None:
        raise NoRule("out=")
    return as_dense(a)


def _transposed(like: Any, a: TracedSparse, *_: Any, **__: Any) -> TracedSparse:
    return TracedSparse(a.entries, a.columns, a.rows, like)


def _sum(like: Any, a: TracedSparse, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    if out is not None or dtype is not None or type(axis) is tuple:
        raise NoRule("these options")
    if axis is None:
        return np.sum(a.entries)
    return _summed(a.entries, a.rows if axis % 2 else a.columns, like.size)


def _added(like: Any, a: TracedSparse, b: Any, signs: tuple[int, int]) -> Any:
    if not sparse.issparse(like):
        return signs[0] * as_dense(a) + signs[1] * as_dense(b)
    if not is_matrix(b):  # which SciPy allows for zero alone
        constant(b, "that is added to a sparse matrix")
        return _with_entries(like, a, signs[0] * a.entries)
    b = as_traced(b)
    entries = np.concatenate([signs[0] * a.entries, signs[1] * b.entries]).astype(like.dtype)
    return TracedSparse(entries, np.r_[a.rows, b.rows], np.r_[a.columns, b.columns], like)


def _elementwise(like: Any, a: TracedSparse, b: Any, op: Function = operator.mul) -> Any:
    if like.shape != a.shape or (is_matrix(b) and (b.shape != a.shape or op is not operator.mul)):
        raise NoRule("broadcasting, or division by a sparse matrix")
    if not is_matrix(b):
        b = as_array(b)
        factors = np.broadcast_to(b, a.shape)[a.rows, a.columns] if b.ndim else b
        return _with_entries(like, a, op(a.entries, factors))
    b = as_traced(b)
    places = (m.rows * a.shape[1] + m.columns for m in (a, b))
    _, ours, theirs = np.intersect1d(*places, assume_unique=True, return_indices=True)  # type: ignore[call-overload]
    return TracedSparse(a.entries[ours] * b.entries[theirs], a.rows[ours], a.columns[ours], like)


def _matmul(like: Any, a: TracedSparse, b: Any) -> Any:
    if not is_matrix(b):
        if not (b := as_array(b)).ndim:
            return _elementwise(like, a, b)
        if b.ndim > 2:
            raise NoRule("more than two axes")
        return times_dense(a.entries, a.rows, a.columns, a.shape[0], b)
    b = as_traced(b)
    first, last = (np.searchsorted(b.rows, a.columns + i) for i in (0, 1))
    ours = np.repeat(np.arange(len(a.rows)), last - first)
    theirs = np.arange(len(ours)) + np.repeat(last - np.cumsum(last - first), last - first)
    return TracedSparse(a.entries[ours] * b.entries[theirs], a.rows[ours], b.columns[theirs], like)


def _reflected_matmul(like: Any, a: TracedSparse, b: Any) -> Any:
    if is_matrix(b):
        return _matmul(like, as_traced(b), a)
    return _matmul(like, a.T, b.T).T if (b := as_array(b)).ndim else _elementwise(like, a, b)


def _star(product: Function, like: Any, a: TracedSparse, b: Any) -> Any:
    """`*` multiplies matrices for an `spmatrix`, and elements for an `sparray`."""
    return (product if issubclass(a._class, sparse.spmatrix) else _elementwise)(like, a, b)


def _selected(name: str, like: Any, a: TracedSparse, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = constant((args, kwargs), f"of {name}")
    return rearranged(operator.methodcaller(name, *args, **kwargs), a, like)


#: The methods that take another operand, which may be what is traced.
BINARY: dict[str, Function] = {
    "__add__": lambda like, a, b: _added(like, a, b, (1, 1)),
    "__radd__": lambda like, a, b: _added(like, a, b, (1, 1)),
    "__sub__": lambda like, a, b: _added(like, a, b, (1, -1)),
    "__rsub__": lambda like, a, b: _added(like, a, b, (-1, 1)),
    "__mul__": functools.partial(_star, _matmul),
    "__rmul__": functools.partial(_star, _reflected_matmul),
    "__truediv__": lambda like, a, b: _elementwise(like, a, b, operator.truediv),
    "__matmul__": _matmul,
    "__rmatmul__": _reflected_matmul,
    "dot": _matmul,
    "multiply": _elementwise,
}
_CONVERSIONS = "asformat astype copy tobsr tocoo tocsc tocsr todia".split()
_UNARY: dict[str, Function] = {
    **dict.fromkeys(_CONVERSIONS, _converted),
    **{name: functools.partial(_selected, name) for name in ("__getitem__", "diagonal", "reshape")},
    "__neg__": lambda like, a: _with_entries(like, a, -a.entries),
    "conj": lambda like, a, *_, **__: _with_entries(like, a, np.conj(a.entries)),
    "sum": _sum,
    "toarray": _toarray,
    "todense": _toarray,
    "tolil": _to_lists,
    "transpose": _transposed,
}
for _name, _traced in (BINARY | _UNARY).items():
    setattr(TracedSparse, _name, _method(_name, _traced))
