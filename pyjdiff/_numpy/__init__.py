"""NumPy in terms of primitives. Importing each module registers its functions."""

from pyjdiff._numpy import creation, elementwise, methods, products, reductions, selection, shapes

__all__ = ["creation", "elementwise", "methods", "products", "reductions", "selection", "shapes"]
