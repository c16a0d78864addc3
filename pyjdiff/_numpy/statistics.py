"""Weighted means, covariances, quantiles and counts."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.dispatch import Array, NoRule, implements
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.reductions import as_rows
from pyjdiff._numpy.shapes import concatenate, permuted, reshaped, static
from pyjdiff._tracing.tape import bind, cast
from pyjdiff._tracing.tracer import wrap


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    a = as_array(a)
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False
) -> Any:
    a, axis = as_float(a), static(axis)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        return (mean, None) if returned else mean
    weights = as_float(weights)
    if weights.shape != a.shape:  # they lie along `axis`
        axes = normalize_axis_tuple(axis, a.ndim)
        weights = permuted(weights, np.argsort(axes).tolist())
        weights = reshaped(weights, [n if i in axes else 1 for i, n in enumerate(a.shape)])
    total = np.sum(weights, axis, np.result_type(a.dtype, weights.dtype), keepdims=keepdims)
    require(total != 0, "weights that sum to zero")
    mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)) if returned else mean


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Array:
    m = as_array(m)
    rows = np.atleast_2d(m if rowvar else m.T).astype(np.float64)
    if y is not None:
        y = np.atleast_2d(as_array(y))
        rows = concatenate([rows, y if rowvar or len(y) == 1 else y.T])
    if not rows.size:
        return None
    ddof = int(not bias) if ddof is None else static(ddof)
    reliability = np.ones(rows.shape[1]) if aweights is None else as_float(aweights)
    require(~(reliability < 0), "negative weights")
    weights = reliability if fweights is None else reliability * as_array(static(fweights))
    centred = rows - _average(rows, 1, weights, keepdims=True)
    freedom = np.sum(weights) - ddof * np.sum(weights * reliability) / np.sum(weights)
    return np.squeeze((centred * weights) @ centred.T / np.maximum(freedom, 0))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Array:
    covariance = _cov(x, y, rowvar)
    if covariance is None:
        return None
    deviations = np.sqrt(np.diagonal(np.atleast_2d(covariance)))
    ratio = reshaped(covariance / deviations[:, None] / deviations, covariance.shape)
    # The clip only undoes rounding, so it must not flatten the curvature at 1 and -1.
    return ratio + wrap(bind("stop_gradient", (operand(np.clip(ratio, -1, 1) - ratio),)))


_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _at_position(ordered: Array, position: Array, last: Array, method: str) -> Array:
    """The values at fractional positions, from 0 to `last`, along the first axis."""

    def at(rounding: Any) -> Array:
        return np.take_along_axis(ordered, rounding(position).astype(np.int64), 0)

    if method in _ROUNDINGS:
        return at(_ROUNDINGS[method])
    if method == "midpoint":
        return (as_float(at(np.floor)) + at(np.ceil)) / 2
    if method != "linear":
        raise NoRule(f"method={method!r}")
    # The last position ends an interval, so that it has that interval's slope.
    start = np.minimum(np.floor(position), np.maximum(last - 1, 0))
    below = as_float(at(lambda _: start))
    above = as_float(at(lambda _: np.minimum(start + 1, last)))
    share, gap = position - start, above - below
    return np.where(share < 0.5, below + gap * share, above - gap * (1 - share))


def _quantile(
    whole: int,
    skips_nan: bool,
    /,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: Any = False,
) -> Array:
    rows, shape = as_rows(as_array(a), axis, keepdims)
    if not rows.size:
        return None
    q = as_array(as_float(q) / whole)
    require((q >= 0) & (q <= 1), "a quantile out of range")
    ordered = np.sort(rows, axis=0)  # NaN comes last
    last = np.maximum(np.sum(~np.isnan(rows), 0) - 1, 0) if skips_nan else len(rows) - 1
    result = _at_position(
        ordered, reshaped(q, (q.size, *[1] * (rows.ndim - 1))) * last, last, method
    )
    if not skips_nan:
        result = np.where(np.isnan(ordered[-1]), ordered[-1], result)
    return reshaped(result, (*q.shape, *shape))


implements(np.quantile)(functools.partial(_quantile, 1, False))
implements(np.percentile)(functools.partial(_quantile, 100, False))
implements(np.nanquantile)(functools.partial(_quantile, 1, True))
implements(np.nanpercentile)(functools.partial(_quantile, 100, True))


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    return _quantile(1, True, a, 0.5, axis, method="midpoint", keepdims=keepdims)


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    bins = as_array(x).astype(np.int64)
    require(bins >= 0, "negative bins")
    length = int(np.maximum(np.max(bins, initial=-1) + 1, minlength))
    terms = np.ones_like(bins) if weights is None else cast(operand(weights), np.dtype(np.float64))
    empty = np.zeros(length, terms.dtype)
    return wrap(bind("scatter_add", (empty, bind("tuple", [operand(bins)]), terms)))
