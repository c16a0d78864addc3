"""NumPy in terms of primitives. Importing each module registers its functions."""

from pyjdiff._numpy import (
    creation,
    elementwise,
    linalg,
    methods,
    products,
    reductions,
    selection,
    shapes,
)

__all__ = [
    "creation",
    "elementwise",
    "linalg",
    "methods",
    "products",
    "reductions",
    "selection",
    "shapes",
]
