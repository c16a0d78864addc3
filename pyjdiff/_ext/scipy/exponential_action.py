"""`expm_multiply`, in steps so short that a Taylor polynomial is the exponential to rounding.

Their number comes from the norm of the matrix alone. So the same holds for every derivative,
which it would not if the terms ended, as SciPy's do, once they add nothing to the value.
"""

from typing import Any

import numpy as np
from scipy.sparse import linalg

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.operators import as_operator, takes_operators
from pyjdiff._ext.scipy.traced_sparse import as_traced, is_matrix, times_dense
from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._numpy.shapes import static
from pyjdiff._transforms.control.loops import scan, while_loop

#: The greatest norm of a step, and the degree at which its terms are below rounding.
_STEP, _DEGREE = 4.0, 32


def _centre_and_radius(a: Any) -> tuple[Array, Array]:
    """The mean of the diagonal, and a bound for the 1-norm of the matrix without that."""
    size = a.shape[0]
    if is_matrix(a):
        a, ones = as_traced(a), np.ones(size)
        entries, on = stopped(as_double(a.entries)), a.rows == a.columns
        diagonal = times_dense(entries[on], a.rows[on], a.rows[on], size, ones)
        sums = times_dense(abs(entries), a.columns, a.rows, size, ones)
    else:
        a = stopped(as_double(a))
        diagonal, sums = np.diagonal(a), np.sum(abs(a), 0)
    centre = np.mean(diagonal)
    return centre, np.max(sums - abs(diagonal) + abs(diagonal - centre))


@takes_operators(linalg.expm_multiply)
def _expm_multiply(
    f: Function,
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: Any = None,
    endpoint: Any = None,
    traceA: Any = None,
) -> Array:
    if is_matrix(B) or isinstance(A, linalg.LinearOperator):
        raise NoRule("a sparse B, or a LinearOperator,")
    A, b = A if is_matrix(A) else as_array(A), as_array(B)
    if b.ndim not in (1, 2) or not b.size:
        raise NoRule("a B of this shape")
    times, (centre, radius) = as_operator(A, len(b), False, f).times, _centre_and_radius(A)
    require(np.isfinite(radius), "NaN or infinity")
    b = promoted(as_double(b), centre)[0]

    def evolved(x: Array, time: Array) -> Array:
        count = np.maximum(np.ceil(abs(stopped(time)) * radius / _STEP), 1)
        length = time / count

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            def horner(y: Array, degree: Array) -> tuple[Array, None]:
                return state[1] + length / degree * (times(y) - centre * y), None

            y, _ = scan(horner, state[1], np.arange(_DEGREE, 0.0, -1))
            return state[0] + 1, np.exp(length * centre) * y

        return while_loop(lambda state: state[0] < count, step, (np.float64(0), x))[1]

    if all(x is None for x in (start, stop, num, endpoint)):
        result = evolved(b, np.float64(1))
        return result.astype(np.result_type(A.dtype, as_array(B).dtype, np.float32))
    count = 50 if num is None else static(num)
    if start is None or stop is None or count < 2:
        raise NoRule("these times")
    start, intervals = as_double(start), count - (endpoint is None or bool(static(endpoint)))
    interval = (as_double(stop) - start) / intervals
    require(np.isfinite(interval), "NaN or infinity")
    first = evolved(b, start)
    _, later = scan(lambda x, _: (evolved(x, interval),) * 2, first, length=count - 1)
    return np.concatenate([first[None], later])
