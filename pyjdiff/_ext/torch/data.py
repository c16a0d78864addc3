"""A tensor as an argument of `jit`. Its numbers are an input, for whatever converts it to NumPy.

PyTorch's own operations cannot be recorded, so with any of those the function runs uncompiled.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.foreign_data import Data, Float16Data, plain_data
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import freeze

_CASTS = {"float": "float32", "double": "float64", "long": "int64"}
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_OTHERS = "lt le gt ge eq ne neg pos abs invert bool int float complex index contains setitem"


def _torch() -> Any:
    return sys.modules["torch"]


class _Type(NamedTuple):
    """All that a tensor has besides its shape and its numbers."""

    dtype: Any
    requires_grad: bool = False

    def __call__(self, wide: Any) -> "TensorData":
        return TensorData(wide, self)

    def __str__(self) -> str:
        return f"{self.dtype}{' (requires_grad)' * self.requires_grad}"


def as_data(tensor: Any) -> tuple[Any, Any] | None:
    torch = _torch()
    if type(tensor) is torch.Tensor:  # a subclass may have anything else
        with contextlib.suppress(RuntimeError, TypeError):  # such as one on a GPU
            bare = tensor.detach()
            array = (bare.float() if bare.dtype in (torch.half, torch.bfloat16) else bare).numpy()
            if array.dtype in DTYPES:
                return array, _Type(tensor.dtype, tensor.requires_grad)
    return None


class TensorData(Data):
    __slots__ = ("_type",)

    has_own_arithmetic = True
    #: As a tensor has, so that an array leaves its operators to it.
    __array_priority__ = 1000
    __hash__ = object.__hash__

    def __init__(self, wide: Any, type_: _Type) -> None:
        super().__init__(wide)
        self._type = type_

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _torch().Tensor

    def plain(self) -> Any:
        if (tape := CURRENT.tape) is not None:
            if tape.journal is not None:
                # NumPy swallows whatever `__index__` raises, and goes on to `__array__`.
                if abandoned := getattr(tape.journal.scopes[0], "abandoned", None):
                    raise abandoned
                tape.journal.give_up("computes with a PyTorch tensor before converting it to NumPy")
            refuse(
                "This is PyTorch's operation on a tensor, which a program cannot hold.",
                "Convert the tensor with np.asarray first.",
            )
        return self._made_of(freeze(self.wide, "PyTorch"))

    def _made_of(self, numbers: Any) -> Any:
        tensor = _torch().from_numpy(np.array(numbers))
        return tensor.to(self._type.dtype).requires_grad_(self._type.requires_grad)

    def as_numpy(self) -> Any:
        if self._type.requires_grad or self._type.dtype is _torch().bfloat16:
            return self.plain().numpy()  # which raises
        return Float16Data(self.wide) if self._type.dtype is _torch().half else self.wide

    def as_index(self) -> Any:
        # NumPy takes a tensor of one element for an integer, whatever its shape.
        return self.wide if self.wide.dtype.kind in "biu" and self.wide.size != 1 else self

    def numpy(self, *, force: bool = False) -> Any:
        return (self.detach() if force else self).as_numpy()

    def detach(self) -> "TensorData":
        return TensorData(self.wide, _Type(self._type.dtype))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.wide.shape[dim]

    def cpu(self) -> "TensorData":
        return self

    def _cast(self, name: str) -> Any:
        dtype = getattr(_torch(), name)
        if self._type.requires_grad or self.wide.dtype.kind == "c":
            return self.plain().to(dtype)
        # A cast makes a copy unless the dtype stays.
        return TensorData(self.wide.astype(name, copy=dtype != self._type.dtype), _Type(dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "wide":
            raise AttributeError(name)
        if name in _CASTS:
            return lambda: self._cast(_CASTS[name])
        if name in _Type._fields:
            return getattr(self._type, name)
        if name in ("shape", "ndim"):
            return _torch().Size(self.wide.shape) if name == "shape" else self.wide.ndim
        if not hasattr(_torch().Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self.plain(), name)

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not all(map(_is_basic, parts)):
            return self.plain()[plain_data(key)]
        # With an ellipsis the result is a view even where it is one number, as PyTorch's is.
        return TensorData(self.wide[parts if ... in parts else (*parts, ...)], self._type)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    @classmethod
    def __torch_function__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_tensors(f, *args, **kwargs or {})


def _is_basic(index: Any) -> bool:
    """Whether PyTorch and NumPy read it alike."""
    if type(index) is slice:
        ends = all(end is None or type(end) is int for end in (index.start, index.stop))
        return ends and (index.step is None or (type(index.step) is int and index.step > 0))
    return index is None or index is ... or type(index) is int


def _on_tensors(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = plain_data((args, kwargs))
    return f(*args, **kwargs)


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args: _on_tensors(getattr(_torch().Tensor, name), self, *args)


for _name in [side + name for name in _ARITHMETIC for side in ("", "r")] + _OTHERS.split():
    setattr(TensorData, f"__{_name}__", _special(f"__{_name}__"))
