"""Sparse Jacobians: their pattern from the program, its colouring, and their entries.

`docs/sparse.md` says how the modules fit together.
"""
