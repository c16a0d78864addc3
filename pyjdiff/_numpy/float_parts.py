"""Signs, exponents and neighbours of floats. Powers of two come from a table, so they are exact."""

from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.handlers import Array, implements
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.searching import insertion_points

implements(np.fix)(lambda x: np.trunc(as_array(x)))
implements(np.isposinf)(lambda x: as_array(x) == np.inf)
implements(np.finfo, direct=True, complex=True)(lambda dtype: np.finfo(peek_all(dtype)))
implements(np.isneginf)(lambda x: as_array(x) == -np.inf)


@implements(np.signbit)
def _signbit(x: Any) -> Array:
    x = as_float(x)
    require(~np.isnan(x), "NaN")  # no primitive reads its sign
    return (x < 0) | (1 / x < 0)


def _lowest_exponent(x: Array) -> int:
    return np.finfo(x.dtype).minexp - np.finfo(x.dtype).nmant


def _powers_of_two(x: Array) -> Any:
    """All that the dtype of `x` can hold."""
    return np.ldexp(x.dtype.type(1), np.arange(_lowest_exponent(x), np.finfo(x.dtype).maxexp))


def _binade(x: Array, side: str = "right") -> Array:
    """The position among those powers of the last that `abs(x)` reaches or, for "left", passes."""
    return insertion_points(_powers_of_two(x)[1:], as_array(abs(x)), side)


def _gap(x: Array, side: str) -> Array:
    """The distance from `abs(x)` to the next float on that `side`."""
    return getitem(_powers_of_two(x), np.maximum(_binade(x, side) - np.finfo(x.dtype).nmant, 0))


@implements(np.frexp)
def _frexp(x: Any) -> tuple[Array, Array]:
    x = as_float(x)
    binade, is_regular = _binade(x), np.isfinite(x) & (x != 0)
    mantissa = x / getitem(_powers_of_two(x), binade) / 2
    exponent = binade + _lowest_exponent(x) + 1
    return np.where(is_regular, mantissa, x), np.where(is_regular, exponent, 0).astype(np.intc)


@implements(np.ldexp)
def _ldexp(x1: Any, x2: Any) -> Array:
    x = as_float(x1)
    powers = _powers_of_two(x)
    exponent = np.clip(as_array(x2).astype(np.int64), -len(powers) - 1, len(powers) + 1)
    for part in range(3):  # the whole power may overflow where the product does not
        x = x * getitem(powers, (exponent + part) // 3 - _lowest_exponent(x))
    return x


@implements(np.spacing)
def _spacing(x: Any) -> Array:
    x = as_float(x)
    gap = np.where(abs(x) == np.finfo(x.dtype).max, np.inf, _gap(x, "right"))
    return np.where(np.isfinite(x), np.where(x < 0, -gap, gap), np.nan)


@implements(np.nextafter)
def _nextafter(x1: Any, x2: Any) -> Array:
    x, target = map(as_float, promoted(x1, x2))
    direction = np.where(x == target, 0, np.sign(target - x))
    gap = np.where(direction * x < 0, _gap(x, "left"), _gap(x, "right"))
    from_infinity = np.isinf(x) & (x != target)
    return np.where(from_infinity, -direction * np.finfo(x.dtype).max, x + direction * gap)
