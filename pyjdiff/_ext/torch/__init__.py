"""PyTorch: its tensors as data, and `to_torch`."""

import contextlib
from collections.abc import Callable
from typing import Any

from pyjdiff._base.libraries import CALLED_AS_IS, LibraryType, register_package, register_type
from pyjdiff._ext.torch.data import as_data


class _Tensor(LibraryType):
    is_bare = True

    def memory(self, value: Any) -> Any:
        with contextlib.suppress(RuntimeError, TypeError):  # such as one on a GPU
            return value.detach().numpy()

    def as_data(self, value: Any) -> tuple[Any, Callable[[Any], Any]] | None:
        return as_data(value)


register_package("torch", CALLED_AS_IS)
register_type("torch.Tensor", _Tensor())
