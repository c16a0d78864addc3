"""Reductions that skip NaN. Their quantiles are with the others, in `statistics`."""

from typing import Any

import numpy as np

from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import HANDLERS, Array, implements
from pyjdiff._numpy.elementwise import as_mask


def _filled(a: Any, value: float) -> Array:
    a = as_array(a)
    return np.where(np.isnan(a), value, a) if a.dtype.kind == "f" else a


def _define_total(f: Any, total: Any, neutral: int) -> None:
    def handler(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Array:
        return HANDLERS[total](_filled(a, neutral), axis, dtype, **options)

    implements(f)(handler)


_define_total(np.nansum, np.sum, 0)
_define_total(np.nanprod, np.prod, 1)
_define_total(np.nancumsum, np.cumsum, 0)
_define_total(np.nancumprod, np.cumprod, 1)


def _define_extreme(f: Any, arg_f: Any, extreme: Any, arg_extreme: Any, neutral: float) -> None:
    def value(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
        a = as_array(a)
        result = extreme(_filled(a, neutral), axis, keepdims=keepdims)
        if a.dtype.kind != "f":
            return result
        return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, result)

    def position(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
        require(np.any(~np.isnan(as_array(a)), axis), "nothing but NaN")
        return arg_extreme(_filled(a, neutral), axis, keepdims=keepdims)

    implements(f)(value)
    implements(arg_f)(position)


_define_extreme(np.nanmax, np.nanargmax, np.max, np.argmax, -np.inf)
_define_extreme(np.nanmin, np.nanargmin, np.min, np.argmin, np.inf)


def _present(a: Array, where: Any) -> Array:
    return ~np.isnan(a) if where is True else ~np.isnan(a) & as_mask(where)


@implements(np.nanmean)
def _nanmean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True
) -> Array:
    a = as_array(a)
    return HANDLERS[np.mean](a, axis, dtype, keepdims=keepdims, where=_present(a, where))


def _define_spread(f: Any, spread: Any) -> None:
    def handler(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: Any = False,
        where: Any = True,
    ) -> Array:
        a = as_array(a)
        present = _present(a, where)
        result = HANDLERS[spread](a, axis, dtype, ddof=ddof, keepdims=keepdims, where=present)
        if a.dtype.kind != "f":
            return result
        return np.where(np.sum(present, axis, keepdims=keepdims) > ddof, result, np.nan)

    implements(f)(handler)


_define_spread(np.nanvar, np.var)
_define_spread(np.nanstd, np.std)
