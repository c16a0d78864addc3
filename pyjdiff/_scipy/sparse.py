"""Products of a constant `scipy.sparse` matrix and a traced array."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import Array, NoRule, dispatch, holds_tracer, implements, lift_all
from pyjdiff._tracing.tape import Tape, bind, broadcast_to, cast, refuse
from pyjdiff._tracing.tracer import wrap

#: For each trace, the arrays of the matrices that it has used, by their contents.
_known: weakref.WeakKeyDictionary[Tape, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _shared(tape: Tape, array: Any, dtype: Any) -> Any:
    """One object for equal arrays, so that a matrix used in a loop is one constant of the tape."""
    dtype, contents = np.dtype(dtype), np.asarray(array, dtype).tobytes()
    return _known.setdefault(tape, {}).setdefault((dtype, contents), np.frombuffer(contents, dtype))


def _product(matrix: Any, x: Array) -> Array:
    if matrix.ndim > 2 or x.ndim > 2:
        raise NoRule("a sparse array and more than two axes")
    entries, dense = (
        matrix.reshape(1, -1).tocoo() if matrix.ndim == 1 else matrix.tocoo(),
        operand(x),
    )
    tape, dtype = dense.tape, np.result_type(matrix.dtype, x.dtype)
    rows, columns = (_shared(tape, index, np.int64) for index in (entries.row, entries.col))
    values = tape.read(_shared(tape, entries.data, dtype))
    values = bind("reshape", (values,), (len(rows), *[1] * (x.ndim - 1)))
    terms = bind("multiply", (values, bind("gather", (cast(dense, dtype), (columns,)))))
    zeros = broadcast_to(tape.read(dtype.type(0)), (entries.shape[0], *x.shape[1:]))
    result = wrap(bind("scatter_add", (zeros, (rows,), terms)))
    return result[0] if matrix.ndim == 1 else result


@implements(operator.matmul, complex=True)
def _matmul(left: Any, right: Any) -> Array:
    if sparse.issparse(left):
        return _product(left, as_array(right))
    return _product(right.T, as_array(left).T).T


def _replacement(original: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(matrix: Any, other: Any) -> Any:
        if holds_tracer(lift_all(vars(matrix).get("data"))):
            refuse(
                "A sparse matrix holds traced values, which is not supported.",
                "Use a dense matrix, or scale the dense operand instead.",
            )
        dense = lift_all(other)
        if not holds_tracer(dense) or not (dense := as_array(dense)).ndim:
            return original(matrix, other)
        return dispatch(operator.matmul, (dense, matrix) if is_reflected else (matrix, dense), {})

    return method


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """What the user's code calls in place of the methods of a class of `scipy.sparse`."""
    if not (issubclass(cls, (sparse.spmatrix, sparse.sparray)) and hasattr(cls, "tocoo")):
        return {}
    names = ["dot", "__matmul__", "__rmatmul__"]
    names += ["__mul__", "__rmul__"] if issubclass(cls, sparse.spmatrix) else []
    return {name: _replacement(getattr(cls, name), name.startswith("__r")) for name in names}
