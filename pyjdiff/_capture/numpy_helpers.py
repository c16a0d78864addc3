"""Stand-ins for the compiled helpers of NumPy's Python code, which is traced for subclasses."""

import math
import sys
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from pyjdiff._capture.callables import replacement_for, replaces
from pyjdiff._capture.subclass_calls import if_traced
from pyjdiff._numpy.containers import lift_all, peek_all
from pyjdiff._numpy.conversions import as_numbers, bare
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.hooking import traced
from pyjdiff._numpy.objects import own_code
from pyjdiff._numpy.wrapping import viewed, wrapped, wrapper_among
from pyjdiff._trace.subclasses import class_of, is_instance
from pyjdiff._trace.tape import Tape

_CONVERTER = vars(_multiarray_umath)["_array_converter"]
_STRIDE_TRICKS = vars(sys.modules["numpy.lib._stride_tricks_impl"])


class _Converter:
    """Stands for NumPy's `_array_converter`, by which its Python code converts and wraps."""

    def __init__(self, *values: Any) -> None:
        self._values = values
        self._real = _CONVERTER(*peek_all(values))
        self.scalar_input, self.result_type = self._real.scalar_input, self._real.result_type

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, position: int) -> Any:
        return self.as_arrays(pyscalars="convert")[position]

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> Any:
        convert = np.asanyarray if subok else np.asarray
        real = self._real.as_arrays(subok=subok, pyscalars=pyscalars)
        pairs = zip(self._values, real)
        return tuple(dispatch(convert, (x,), {}) if hasattr(r, "shape") else x for x, r in pairs)

    def wrap(self, array: Any, /, to_scalar: bool | None = None) -> Any:
        is_scalar = not array.ndim and (all(self.scalar_input) if to_scalar is None else to_scalar)
        if (owner := wrapper_among(self._values)) is None:
            return bare(array)[()] if is_scalar else bare(array)
        is_done = class_of(array) is class_of(owner) and not is_scalar
        return array if is_done else wrapped(owner, array, None, is_scalar)


@replaces(_CONVERTER)
def _converter(tape: Tape, f: Any) -> Any:
    return if_traced(tape, f, _converter, _Converter)


class _Broadcast:
    """Stands for `np.broadcast`, which is mostly asked for its shape."""

    shape: tuple[int, ...]

    def __init__(self, *values: Any) -> None:
        self._values = lift_all(values)
        shapes = [x.shape if type(x) is _Broadcast else np.shape(peek_all(x)) for x in self._values]
        self.shape = np.broadcast_shapes(*shapes)
        self.size, self.ndim, self.nd = math.prod(self.shape), len(self.shape), len(self.shape)

    def _arrays(self) -> list[Any]:
        parts = (x._arrays() if type(x) is _Broadcast else [as_numbers(x)] for x in self._values)
        return [array for part in parts for array in part]

    @property
    def numiter(self) -> int:
        return len(self._arrays())

    @property
    def iters(self) -> tuple[Any, ...]:
        return tuple(np.broadcast_to(as_array(x), self.shape).flat for x in self._arrays())

    def __iter__(self) -> Any:
        return zip(*self.iters)


@replaces(np.broadcast)
def _broadcast(tape: Tape, f: Any) -> Any:
    otherwise = if_traced(tape, f, _broadcast, _Broadcast)
    return lambda *values: (_Broadcast if _Broadcast in map(type, values) else otherwise)(*values)


@replaces(_STRIDE_TRICKS["_broadcast_to"])
def _broadcast_to(tape: Tape, f: Any) -> Any:
    def call(array: Any, shape: Any, subok: Any, readonly: Any) -> Any:
        result = np.broadcast_to(as_array(as_numbers(array := lift_all(array))), shape)
        return viewed(result, class_of(array), array) if subok and is_instance(array) else result

    return if_traced(tape, f, _broadcast_to, call)


@replaces(np.einsum_path)
def _einsum_path(tape: Tape, f: Any) -> Any:
    """For `einsum` itself it returns the operands too, which its handler would leave plain."""

    def call(*operands: Any, **options: Any) -> Any:
        if options.get("einsum_call"):
            return traced(own_code(f))(*operands, **options)
        return replacement_for(tape, f, after=_einsum_path)(*operands, **options)

    return call
