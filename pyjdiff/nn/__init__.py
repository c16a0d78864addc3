"""Neural-network layers as pure functions of a dict of parameters with PyTorch's names."""

from pyjdiff.nn._sequential import Sequential

__all__ = [
    "Sequential",
]
