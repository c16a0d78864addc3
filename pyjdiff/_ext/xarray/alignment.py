"""How xarray matches the dimensions of its operands."""

from typing import Any

import numpy as np

from pyjdiff._trace.labels import is_labelled
from pyjdiff._trace.tape import refuse


def is_data_array(value: Any) -> bool:
    return is_labelled(value) and hasattr(type(value), "dims")


def aligned(values: Any, operand: Any, result: Any) -> Any:
    """The `values` of a labelled `operand`, laid out to broadcast as they did for `result`."""
    if not (is_data_array(operand) and is_data_array(result)):
        return values
    for axis, name in enumerate(operand.dims):
        labels, wanted = operand.get_index(name), result.get_index(name)
        if name in operand.indexes and not labels.equals(wanted):
            values = np.take(values, _positions(labels, wanted), axis)
    order = [operand.dims.index(name) for name in result.dims if name in operand.dims]
    shape = [result.sizes[name] if name in operand.dims else 1 for name in result.dims]
    return np.reshape(np.transpose(values, order), shape)


def _positions(labels: Any, wanted: Any) -> Any:
    if not labels.is_unique or np.any((positions := labels.get_indexer(wanted)) < 0):
        refuse(
            "These operands have different labels, which pyjdiff does not align.",
            "Align the data first, or convert it with .to_numpy() to go by position.",
        )
    return positions


def reduced_axes(operand: Any, result: Any) -> tuple[int, ...]:
    """The axes of `operand` that a reduction took away to give `result`."""
    return tuple(i for i, name in enumerate(operand.dims) if name not in result.dims)
