"""Polynomials with the highest power first, as `np.polyval` and `np.poly1d` take them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.polynomial.polyutils import mapparms

from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer, lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch, rehearsed
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.handlers import (
    DIRECT,
    HANDLERS,
    Array,
    Function,
    NoRule,
    implements,
    implements_rounding,
)
from pyjdiff._numpy.inherited import inherit
from pyjdiff._numpy.shapes import concatenate, static
from pyjdiff._trace.tape import refuse

#: For `x` and a degree `k`, the `a` and `b` of `P[k + 1] = a * P[k] - b * P[k - 1]`.
Recurrence = Callable[[Array, int], tuple[Array, float]]


def _array_not_poly1d(p: Any) -> Array:
    if isinstance(p, np.poly1d):  # the result would be one too, and cannot hold traced values
        raise NoRule("a poly1d")
    return as_array(p)


@implements_rounding(np.polyval, complex=True)
def _polyval(p: Any, x: Any) -> Array:
    x = _array_not_poly1d(x)
    total = np.zeros_like(x)
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total


inherit(np.polyadd, np.polysub, np.polyint, complex=True)


@implements_rounding(np.trim_zeros, complex=True)
def _trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    a = as_array(filt)
    key = [slice(None)] * a.ndim
    for i in range(a.ndim) if axis is None else normalize_axis_tuple(static(axis), a.ndim):
        is_used = np.any(a != 0, tuple(j for j in range(a.ndim) if j != i))
        start = _leading_zeros(is_used) if "f" in trim.lower() else 0
        stop = a.shape[i] - (_leading_zeros(is_used[::-1]) if "b" in trim.lower() else 0)
        key[i] = slice(start, stop)
    if a.ndim == 1:
        _branch_on_zeros(concatenate([a[: key[0].start], a[key[0].stop :]]))
    return filt[key[0]] if a.ndim == 1 else a[tuple(key)]


def _leading_zeros(a: Array) -> int:
    return int(np.sum(np.cumsum(a != 0) == 0))


def _branch_on_zeros(dropped: Array) -> None:
    """A polynomial still depends on a zero that was dropped from it. So that is a tie: if the zero
    moves with the arguments, the derivative is found beside the point, where it is kept."""
    if dropped.size and holds_differentiated(dropped):
        bool(np.any(dropped != 0))


def _without_leading_zeros(p: Array) -> Array:
    start = min(_leading_zeros(p), len(p) - 1)
    _branch_on_zeros(p[:start])
    return p[start:]


@implements_rounding(np.polymul, complex=True)
def _polymul(a1: Any, a2: Any) -> Array:
    factors = np.atleast_1d(_array_not_poly1d(a1), _array_not_poly1d(a2))
    if not all(map(len, factors)):
        raise NoRule("no coefficients")
    return np.convolve(*map(_without_leading_zeros, factors))


@implements_rounding(np.polydiv, complex=True)
def _polydiv(u: Any, v: Any) -> tuple[Array, Array]:
    rest, divisor = [np.atleast_1d(as_float(_array_not_poly1d(p))) for p in (u, v)]
    rest = promoted(rest, divisor)[0]
    require(np.all(np.isfinite(rest)) & np.all(np.isfinite(divisor)), "NaN or infinity")
    require(divisor[0] != 0, "a leading coefficient of zero")
    count, quotient, cancelled = len(rest) - len(divisor) + 1, [], []
    for _ in range(count):
        quotient.append(1 / divisor[0] * rest[0])
        head = rest[: len(divisor)] - quotient[-1] * divisor
        cancelled.append(head[:1])
        rest = concatenate([head[1:], rest[len(divisor) :]])
    # NumPy keeps a term that should have cancelled if rounding leaves enough of it.
    remainder = concatenate([*cancelled, rest])
    start = min(_leading_zeros(~np.isclose(remainder, 0)), len(remainder) - 1)
    if start > len(cancelled) and holds_differentiated(remainder):
        refuse(
            "NumPy drops a leading coefficient of zero here, and its gradient would go with it.",
            "Keep the coefficients in an array, and use np.convolve and np.polyval.",
        )
    return np.stack(quotient) if quotient else None, remainder[start:]


def fit(basis: Array, x: Array, y: Any, rcond: Any, weights: Any) -> tuple[Any, ...]:
    """The coefficients, what else `lstsq` gives, its matrix, and the scales of the columns."""
    y = as_float(y)
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    if weights is not None:
        weights = as_float(weights)
        basis, y = basis * weights[:, None], (y.T * weights).T
    scale = np.linalg.norm(basis, axis=0)
    solution, *details = np.linalg.lstsq(basis / scale, y, static(rcond))
    return (solution.T / scale).T, [*details, None], basis / scale, scale


@implements_rounding(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: Any = False, w: Any = None, cov: Any = False
) -> Any:
    x = as_float(x)
    coefficients, details, basis, scale = fit(_vander(x, int(deg) + 1), x, y, rcond, w)
    if full or not cov:
        return (coefficients, *details) if full else coefficients
    covariance = np.linalg.inv(basis.T @ basis) / np.outer(scale, scale)
    covariance = covariance if coefficients.ndim == 1 else covariance[..., None]
    variance = 1 if cov == "unscaled" else details[0] / (len(x) - len(scale))
    return coefficients, covariance * variance


@implements_rounding(np.polyder, complex=True)
def _polyder(p: Any, m: int = 1) -> Array:
    p = _array_not_poly1d(p)
    for _ in range(int(m)):
        p = p[:-1] * np.arange(len(p))[:0:-1]
    return p


def basis_values(recurrence: Recurrence, x: Array, count: int, first: Array) -> Array:
    """The first `count` polynomials at `x`, along a new last axis."""
    columns = [first]
    for degree in range(count - 1):
        a, b = recurrence(x, degree)
        columns.append(a * columns[-1] - b * columns[-2] if b and degree else a * columns[-1])
    return np.stack(columns, -1)[..., :count]


def power_recurrence(x: Array, degree: int) -> tuple[Array, float]:
    return x, 0


@implements_rounding(np.vander, complex=True)
def _vander(x: Any, N: Any = None, increasing: Any = False) -> Array:
    x = as_array(x)
    x = x.astype(np.promote_types(x.dtype, np.int64))
    powers = basis_values(power_recurrence, x, len(x) if N is None else static(N), np.ones_like(x))
    return powers if increasing else powers[:, ::-1]


@implements(np.poly1d, direct=True, complex=True)
def _poly1d(c_or_r: Any, r: Any = False, variable: Any = None) -> Any:
    return np.poly1d(as_array(c_or_r), r, variable)  # it calls only functions that have handlers


def _also_of_objects(f: Function) -> None:
    """Given a `poly1d`, `f` works on its coefficients, and gives such objects."""
    of_arrays = HANDLERS[f] if f in DIRECT else functools.partial(_rehearsed, f, HANDLERS[f])

    def handler(*args: Any, **kwargs: Any) -> Any:
        bare = lift_all(tuple(p.coeffs if type(p) is np.poly1d else p for p in args))
        if not holds_tracer((bare, kwargs)):
            return f(*args, **kwargs)
        result = of_arrays(*bare, **kwargs)
        if not any(type(p) is np.poly1d for p in args):
            return result
        return tuple(map(_poly1d, result)) if type(result) is tuple else _poly1d(result)

    implements(f, direct=True, always=True, complex=True)(handler)


def _rehearsed(f: Function, handler: Function, /, *args: Any, **kwargs: Any) -> Any:
    return rehearsed(f, handler, args, kwargs, rounds=True)


for _f in (np.polyadd, np.polysub, np.polymul, np.polydiv, np.polyder, np.polyint):
    _also_of_objects(_f)

#: The function that evaluates each class of polynomial objects. `series` adds its own.
EVALUATORS: dict[type, Any] = {np.poly1d: np.polyval}
#: The function that applies each of `series`' classes to another such object.
COMPOSERS: dict[type, Any] = {}


def call_polynomial(p: Any, x: Any) -> Any:
    """`p(x)`, for an object of one of those classes."""
    if type(p) is np.poly1d:
        return dispatch(np.polyval, (p.coeffs, x), {})
    x, coefficients = lift_all((x, p.coef))
    if isinstance(x, tuple(EVALUATORS)):
        return COMPOSERS[type(p)](p, x) if type(x) in COMPOSERS else p(x)
    domain, window = lift_all((p.domain, p.window))
    if not holds_tracer((x, coefficients, domain, window)):
        return p(x)
    offset, scale = mapparms(domain, window)
    return dispatch(EVALUATORS[type(p)], (offset + scale * as_array(x), coefficients), {})
