"""`scipy.special`"""

import math
from typing import Any

import numpy as np
from scipy import special

from pyjdiff._numpy.arguments import promoted
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.dispatch import Array, implements
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._tracing.tape import bind, cast
from pyjdiff._tracing.tracer import wrap


def _primitive(op: str, *operands: Any) -> Array:
    values = [operand(as_float(x)) for x in operands]
    dtype = np.result_type(*[value.dtype for value in values])
    return wrap(bind(op, [cast(value, dtype) for value in values]))


implements(special.erf)(lambda x: _primitive("erf", x))
implements(special.erfc)(lambda x: _primitive("erfc", x))
implements(special.gammaln)(lambda x: _primitive("gammaln", x))
implements(special.digamma)(lambda x: _primitive("polygamma", np.float32(0), x))
implements(special.ndtr)(lambda x: special.erfc(as_float(x) * -math.sqrt(0.5)) / 2)
implements(special.logit)(lambda p: np.log(as_float(p)) - np.log1p(-as_float(p)))
implements(special.log_expit)(lambda x: -np.logaddexp(0, -as_float(x)))
implements(special.expit)(lambda x: 1 / (1 + np.exp(-as_float(x))))
implements(special.expm1)(lambda x: np.expm1(as_float(x)))
implements(special.log1p)(lambda x: np.log1p(as_float(x)))


def _stirling_remainder(x: Array) -> Array:
    """`gammaln(x)` less Stirling's formula, to rounding for x >= 20."""
    u = 1 / (x * x)
    return (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u / 1188)))) / x


@implements(special.betaln)
def _betaln(a: Any, b: Any) -> Array:
    a, b = as_float(a).astype(np.float64), as_float(b).astype(np.float64)
    small, large, total = np.where(a < b, a, b), np.where(a < b, b, a), a + b
    # For large arguments the two gammaln terms cancel, so their difference is taken by hand.
    series = small * (1 - np.log(total)) - (large - 0.5) * np.log1p(small / large)
    series = series + _stirling_remainder(large) - _stirling_remainder(total)
    direct = special.gammaln(large) - special.gammaln(total)
    return special.gammaln(small) + np.where((large >= 20) & (total >= 20), series, direct)


def _times_log(x: Any, y: Any, log: np.ufunc) -> Array:
    """0 where `x` is, unless `y` is NaN. A `where` would lose the derivative for `x` there."""
    x, y = map(as_float, promoted(x, y))
    return np.where(np.isnan(y), y, _primitive("chain_multiply", x, log(y)))


implements(special.xlogy)(lambda x, y: _times_log(x, y, np.log))
implements(special.xlog1py)(lambda x, y: _times_log(x, y, np.log1p))


def _shifted(a: Array, axis: Any, counts: Any = True) -> tuple[Array, Array]:
    """`a` less its largest element that `counts`, and that element, which no result depends on."""
    peak = np.max(np.where(counts, a, -np.inf), axis, keepdims=True)
    peak = wrap(bind("stop_gradient", (operand(np.where(np.isfinite(peak), peak, 0)),)))
    return a - peak, peak


@implements(special.logsumexp)
def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Array:
    a, weights = (as_float(a), None) if b is None else map(as_float, promoted(a, b))
    a = np.atleast_1d(a)
    if a.size == 0:
        return None
    shifted, peak = _shifted(a, axis, True if weights is None else weights != 0)
    terms = np.exp(shifted)
    if weights is not None:
        terms = _primitive("chain_multiply", weights, terms)
    total = np.log(np.sum(terms, axis, keepdims=True)) + peak
    return total if keepdims else np.squeeze(total, axis)


@implements(special.softmax)
def _softmax(x: Any, axis: Any = None) -> Array:
    weights = np.exp(_shifted(as_float(x), axis)[0])
    return weights / np.sum(weights, axis, keepdims=True)


@implements(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Array:
    shifted = _shifted(as_float(x), axis)[0]
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
