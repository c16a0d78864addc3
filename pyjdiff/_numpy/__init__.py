"""NumPy in terms of primitives. Importing each module registers its functions."""

from pyjdiff._numpy import (  # noqa: F401
    creation,
    elementwise,
    iteration,
    layouts,
    linalg,
    methods,
    nan_reductions,
    piecewise,
    polynomials,
    products,
    reductions,
    running,
    sampled,
    searching,
    selection,
    shapes,
    statistics,
    vector_products,
    writing,
)
