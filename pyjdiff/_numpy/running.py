"""Running extremes, and sums in logarithms: `accumulate` and `reduce` of those ufuncs."""

from typing import Any

import numpy as np

from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.dispatch import Array, implements
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.reductions import accumulated
from pyjdiff._numpy.selection import with_axis
from pyjdiff._tracing.tape import bind
from pyjdiff._tracing.tracer import wrap

implements(np.maximum.accumulate)(lambda a, axis=0: accumulated(np.maximum, *with_axis(a, axis)))
implements(np.minimum.accumulate)(lambda a, axis=0: accumulated(np.minimum, *with_axis(a, axis)))
implements(np.logaddexp.accumulate)(
    lambda a, axis=0: accumulated(np.logaddexp, *with_axis(as_float(a), axis))
)


@implements(np.logaddexp.reduce)
def _log_sum_exp(a: Any, axis: Any = 0, *, keepdims: Any = False) -> Array:
    a = as_float(a)
    if not a.size:
        return None
    largest = np.max(a, axis, keepdims=True)
    shift = wrap(bind("stop_gradient", (operand(np.where(np.isfinite(largest), largest, 0)),)))
    total = np.sum(np.exp(a - shift), axis, keepdims=keepdims)
    return np.log(total) + shift.reshape(total.shape)
