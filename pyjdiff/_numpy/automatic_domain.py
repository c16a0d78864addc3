"""`np.emath`: functions whose results are complex if any argument is outside the real domain."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.dispatch import Array, implements
from pyjdiff._numpy.elementwise import as_float, is_complex
from pyjdiff._tracing.tape import guard


def _widened(x: Any, is_outside: Callable[[Array], Array] = lambda x: x < 0) -> Array:
    x = as_float(x)
    if is_complex(x) or not guard(operand(np.any(is_outside(x)))):
        return x
    return x.astype(np.promote_types(x.dtype, np.complex64))


def _define(name: str, *is_outside: Callable[[Array], Array]) -> None:
    ufunc = getattr(np, name)
    implements(getattr(np.emath, name), complex=True)(lambda x: ufunc(_widened(x, *is_outside)))


for _name in ("sqrt", "log", "log2", "log10"):
    _define(_name)
for _name in ("arccos", "arcsin", "arctanh"):
    _define(_name, lambda x: abs(x) > 1)
implements(np.emath.logn, complex=True)(lambda n, x: np.log(_widened(x)) / np.log(_widened(n)))
implements(np.emath.power, complex=True)(lambda x, p: np.power(_widened(x), as_float(p)))
