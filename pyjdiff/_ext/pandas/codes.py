"""Learning where pandas puts each traced number, by giving it a code in that number's place.

A code is a float near 1e126 whose bits hold a serial number and a checksum. pandas moves it as it
would any float, whatever the other columns hold, and what comes out is read as a gather.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from pyjdiff._ext.pandas.tables import (
    FLOATS,
    attach,
    columns_of,
    each_series,
    guard_where,
    holding,
    is_table,
    map_traced,
    numbers_in,
    objects,
    own,
    series_at,
    tracers_of,
    twin,
)
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.tracer import Tracer, as_kind, kind_of, peek

_EXPONENT, _FRACTION_BITS, _CHECK_BITS = 0x5A3, 52, 20
#: What arithmetic on codes commonly gives lies between these.
_SUSPECT = 1e105, 1e135


class Mismatch(Exception):
    """pandas has done more with the codes than to move them."""


def _code_bits(serials: Any) -> Any:
    checksums = (serials * 0x2545F491 >> 11) & (1 << _CHECK_BITS) - 1
    return _EXPONENT << _FRACTION_BITS | serials << _CHECK_BITS | checksums


def _floats(values: Any) -> Any:
    """The cells of an array that may be codes, with zeros for the others."""
    if values.dtype == object:
        cells = values.ravel().tolist()
        if any(map(_hides_codes, cells)):
            raise Mismatch
        values = np.reshape([x if isinstance(x, FLOATS) else 0.0 for x in cells], values.shape)
    is_wide = values.dtype in (np.float64, np.complex128)
    return np.array(values.real) if is_wide else np.zeros(values.shape)


def _serials(values: Any) -> Any:
    """For each cell of an array, the serial number of its code, or -1."""
    floats = _floats(values)
    bits = floats.view(np.int64)
    serials = (bits & (1 << _FRACTION_BITS) - 1) >> _CHECK_BITS
    is_code = bits == _code_bits(serials)
    if np.any(~is_code & (abs(floats) > _SUSPECT[0]) & (abs(floats) < _SUSPECT[1])):
        raise Mismatch
    return np.where(is_code, serials, -1)


def _hides_codes(cell: Any) -> bool:
    """Whether it is a container with codes in it. No column of ours can stand for those."""
    if isinstance(cell, (list, tuple, set, dict)):
        items = list(cell.values() if isinstance(cell, dict) else cell)
        cell = objects(items, (len(items),))
    return (is_table(cell) or type(cell) is np.ndarray) and _has_codes(np.asarray(cell))


def _has_codes(values: Any) -> bool:
    return bool(np.any(_serials(values) >= 0))


def _cells(series: Any) -> Any:
    if series.dtype == object:
        return series.to_numpy()
    if isinstance(series.dtype, pd.CategoricalDtype) and _has_codes(
        series.cat.categories.to_numpy()
    ):
        raise Mismatch
    return numbers_in(series) if series.dtype.kind in "biufc" else np.zeros(len(series))


def among_objects(series: Any, numbers: Any) -> Any:
    """The cells of a column of objects, with `numbers` in place of its floats."""
    cells = [new if isinstance(x, FLOATS) else x for new, x in zip(numbers.tolist(), series)]
    return objects(cells, numbers.shape)


def with_columns(table: Any, columns: dict[int, Any]) -> Any:
    """A copy of a plain table, with other arrays at some positions."""
    if table.ndim == 1:
        values = columns[0]
        made = table._constructor(values, table.index, values.dtype, table.name)
        return made.__finalize__(table)
    made = table.copy(deep=False)
    for j, values in columns.items():
        made.isetitem(
            j, pd.Series(values, table.index, object) if values.dtype == object else values
        )
    return made


class Codes:
    """The codes of one call. Elements for which `shows` holds keep their values, under a guard."""

    def __init__(
        self, what: str, shows: Callable[[Any], Any] | None = None, widened: str = ""
    ) -> None:
        self._what, self._shows = what, shows
        #: The kinds of plain columns that become float64, so that codes can be put into them.
        self._widened = widened
        #: The tracers that have codes, and the first serial number of each and of the next.
        self._sources: list[Any] = []
        self._starts = [0]
        self._joined: dict[tuple[int, ...], Any] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def encode(self, value: Any) -> Any:
        return map_traced(self._encode, value)

    def _encode(self, x: Any) -> Any:
        if type(x) is Tracer:
            codes = self._codes_of(own(x))
            return as_kind(codes, x._kind)
        plain, changed = twin(x), {}
        for j, tracer in columns_of(x).items():
            changed[j] = codes = self._codes_of(tracer)
            if (series := series_at(plain, j)).dtype == object:
                changed[j] = among_objects(series, codes)
        dtypes = ([plain.dtype] if plain.ndim == 1 else plain.dtypes) if self._widened else ()
        for j, dtype in enumerate(dtypes):
            is_narrow = isinstance(dtype, np.dtype) and dtype != np.float64
            if is_narrow and dtype.kind in self._widened and j not in changed:
                changed[j] = series_at(plain, j).to_numpy(float)
        return with_columns(plain, changed) if changed else plain

    def _codes_of(self, tracer: Any) -> Any:
        start = self._starts[-1]
        self._sources.append(tracer)
        self._starts.append(start + tracer.size)
        serials = np.arange(start, start + tracer.size, dtype=np.int64)
        codes = _code_bits(serials).view(np.float64).reshape(tracer.shape)
        codes = codes.astype(complex) if tracer.dtype.kind == "c" else codes
        if self._shows is None:
            return codes
        return np.where(guard_where(self._shows(tracer)), peek(tracer), codes)

    def _gathered(self, serials: Any, traced: bool = True) -> Any:
        """The numbers for a vector of serial numbers, none of them negative."""
        if serials.max() >= self._starts[-1]:
            raise Mismatch
        owners = np.searchsorted(self._starts, serials, "right") - 1
        used, ranks = np.unique(owners, return_inverse=True)
        sources, key = [self._sources[i] for i in used], tuple(used.tolist())
        sizes = np.array([source.size for source in sources])
        at = serials - np.take(self._starts, owners) + (np.cumsum(sizes) - sizes)[ranks]
        if not traced:
            return np.concatenate([np.ravel(peek(source)) for source in sources])[at]
        if key not in self._joined:
            self._joined[key] = _joined(sources)
        joined = self._joined[key]
        if np.any(np.diff(at) != 1):
            return joined[at]
        return joined if len(at) == joined.size else joined[int(at[0]) : int(at[-1]) + 1]

    def _array(self, serials: Any, true: Any) -> Any:
        """A tracer for the array `true`, which has traced numbers where `serials` has codes."""
        is_code = serials >= 0
        found = self._gathered(np.where(is_code, serials, serials.max()).ravel())
        found = found if serials.ndim == 1 else np.reshape(found, serials.shape)
        if found.dtype.kind in "fc" and true.dtype.kind not in "fc":
            raise Mismatch  # pandas has made integers of floats that happen to be whole
        ours = np.asarray(peek(found)).astype(true.dtype)
        if not np.array_equal(ours[is_code], true[is_code], equal_nan=True):
            raise Mismatch
        return found if is_code.all() else np.where(is_code, found, true)

    def decode(self, coded: Any, true: Any) -> Any:
        """The result `true`, traced where the result of the same call on codes has any."""
        if coded is true and _is_traced(true):  # pandas has only passed it on
            return true
        if is_table(true):
            return self._table(coded, true)
        if isinstance(true, Iterator):
            return self._each(coded, true)
        if isinstance(true, dict):
            if not isinstance(coded, dict) or len(coded) != len(true):
                raise Mismatch
            true.update(zip(list(true), self.decode(list(coded.values()), list(true.values()))))
            return true
        if isinstance(true, (list, tuple)):
            if not isinstance(coded, (list, tuple)) or len(coded) != len(true):
                raise Mismatch
            return getattr(type(true), "_make", type(true))(map(self.decode, coded, true))
        if type(true) is np.ndarray and true.dtype == object:
            cells = self.decode(np.ravel(coded).tolist(), true.ravel().tolist())
            return objects(cells, true.shape)
        if isinstance(true, pd.Index):
            if not true.equals(coded):
                raise Mismatch
        elif isinstance(coded, (*FLOATS, np.ndarray)) and _has_codes(np.asarray(coded)):
            if np.shape(coded) != np.shape(true) or np.asarray(true).dtype.kind not in "biufc":
                raise Mismatch
            found = self._array(_serials(np.asarray(coded)), np.asarray(true))
            return holding(found, true)
        return true

    def _each(self, coded: Iterator[Any], true: Iterator[Any]) -> Iterator[Any]:
        try:
            for pair in zip(coded, true, strict=True):
                yield self.decode(*pair)
        except Mismatch:
            refuse_function(f"{self._what}, in this form,")

    def _table(self, coded: Any, true: Any) -> Any:
        is_alike = is_table(coded) and coded.shape == true.shape
        if not (is_alike and all(a.equals(b) for a, b in zip(coded.axes, true.axes))):
            raise Mismatch
        columns = {}
        for j, (ours, theirs) in enumerate(zip(each_series(coded), each_series(true))):
            serials = _serials(cells := _cells(ours))
            is_code = serials >= 0
            if ours.dtype.kind in "biufc" and theirs.dtype.kind in "biufc":
                plain = numbers_in(theirs)[~is_code]
                if not np.array_equal(cells[~is_code].astype(plain.dtype), plain, equal_nan=True):
                    raise Mismatch
            elif theirs.dtype != object and not ours.equals(theirs):
                raise Mismatch
            if is_code.any():
                columns[j] = self._column(serials, theirs)
        return attach(true, columns)

    def _column(self, serials: Any, series: Any) -> Any:
        if series.dtype == object:
            if not all(isinstance(x, FLOATS) for x in series.to_numpy()[serials >= 0]):
                raise Mismatch
        elif not isinstance(series.dtype, np.dtype) and series.dtype.kind != "f":
            raise Mismatch
        found = self._array(serials, true := numbers_in(series))
        return found if found.dtype == true.dtype else holding(found, true)

    def read(self, coded: Any) -> Any:
        """`decode` for a call that ran on codes alone."""
        return self.decode(coded, self._revealed(coded)) if self else coded

    def _revealed(self, coded: Any) -> Any:
        """With the true number in place of each code."""
        if _is_traced(coded):
            return coded
        if is_table(coded):
            levels = [level for axis in coded.axes for level in getattr(axis, "levels", [axis])]
            if any(_has_codes(x.to_numpy()) for x in levels if isinstance(x.dtype, np.dtype)):
                raise Mismatch
            cells = enumerate(map(_cells, each_series(coded)))
            changed = {j: self._revealed(values) for j, values in cells if _has_codes(values)}
            table = with_columns(coded, changed) if changed else coded
            if "name" in vars(coded):  # that of its group
                vars(table)["name"] = vars(coded)["name"]
            return table
        if type(coded) in (list, tuple):
            return type(coded)(map(self._revealed, coded))
        if not isinstance(coded, (*FLOATS, np.ndarray)):
            return coded
        values = np.asarray(coded)
        if not np.any(is_code := (serials := _serials(values)) >= 0):
            return coded
        numbers = self._gathered(serials[is_code], traced=False)
        is_narrow = values.dtype != object and np.all(is_code | np.isnan(values))
        true = np.array(values) if not is_narrow else np.full(values.shape, np.nan, numbers.dtype)
        true[is_code] = numbers
        return as_kind(true, kind_of(coded))


def _is_traced(value: Any) -> bool:
    """Whether it is, or holds, what has never had codes."""
    return not isinstance(value, (list, tuple)) and bool(tracers_of(value))


def _joined(sources: list[Any]) -> Any:
    if len(sources) == 1:
        return sources[0] if sources[0].ndim == 1 else np.ravel(sources[0])
    if not any(source.ndim for source in sources):
        return np.stack(sources)
    return np.concatenate([np.ravel(source) for source in sources])
