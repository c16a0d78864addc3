"""Sparse Jacobians: their pattern from the program, its colouring, and their entries.

The pattern is read from the optimised pullback, as the cotangents that each element of the gradient
depends on. So it follows the same rules that give the entries.

- `graph` has a node wherever dependences meet, and `rules` says what each primitive adds to it. One
  without a rule is dense.
- `programs` and `nests` follow control flow, compute indices, and note which inputs that relied on.
- `patterns` finds and caches the pattern of a program.
- `colouring` groups columns or rows, whichever needs fewer products. A few dense ones are left to
  the other mode, so an arrowhead matrix takes three products.
- `jacobians` and `layouts` add the guards, run one batch for each mode, and make the matrix.
"""
