"""Products of vectors and matrices, whose sizes may change from step to step."""

import numpy as np

from pyjdiff._loops import arrays
from pyjdiff._loops.context import Context
from pyjdiff._loops.indexing import selected
from pyjdiff._loops.templates import call_template
from pyjdiff._loops.values import Raises, Value, is_array, is_static, shape_of


def matmul(c: Context, a: Value, b: Value) -> Value:
    e, ranks = c.e, (len(shape_of(a)), len(shape_of(b)))
    if 0 in ranks or not (is_array(a) and is_array(b)):
        raise Raises()
    dtype = np.result_type(a.dtype, b.dtype)
    if max(ranks) > 2 or dtype.kind == "b" or (min(ranks) == 2 and is_static(a.shape + b.shape)):
        return call_template(e, np.matmul, [a, b], {}, c.before_write)
    a, b = (x if x.dtype == dtype else arrays.converted(e, x, dtype) for x in (a, b))
    arrays.same_size(e, a.shape[-1], b.shape[0])
    if ranks == (1, 1):
        return arrays.reduced(e, "add", arrays.mapped(e, e.times, [a, b], dtype), [0])
    whole = slice(None)
    left, right = (
        selected(e, arrays.materialised(e, x), key) if rank == 1 else arrays.materialised(e, x)
        for x, rank, key in zip((a, b), ranks, ((None, whole), (whole, None)))
    )
    return selected(
        e, arrays.product(e, left, right), tuple(0 if rank == 1 else whole for rank in ranks)
    )
