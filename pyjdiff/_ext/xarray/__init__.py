"""xarray: a traced DataArray is a tracer with labels."""

import functools
from typing import Any

from pyjdiff._base.errors import own_name
from pyjdiff._base.libraries import LibraryType, register_type
from pyjdiff._capture.callables import replaces
from pyjdiff._ext.labelled import arrays
from pyjdiff._ext.labelled.registration import Labelled, register
from pyjdiff._ext.xarray import arithmetic, calls
from pyjdiff._trace.tape import Tape


class _AnyObject(LibraryType):
    is_hashed_by_contents = True
    given = staticmethod(calls.given_to)


class _DataArray(_AnyObject, Labelled):
    with_values = staticmethod(lambda like, values: like.copy(deep=False, data=values))
    operand, owner = arithmetic.Operand, arithmetic.Owner
    untraced = staticmethod(arrays.untraced)
    call = staticmethod(calls.call_library)


@replaces(modules=["xarray"])
def _function(_: Tape, f: Any) -> Any:
    if own_name(f) in ("query", "eval"):  # which read their caller's variables
        return None
    return functools.partial(calls.call_xarray, f)


register("xarray", "DataArray", _DataArray(), calls.as_elements)
register_type("xarray", _AnyObject())
