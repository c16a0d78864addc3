"""Transforms that put a program inside a statement: loops, branches and custom gradients.

A body is a region that is traced on the first step's values. Julia keeps these statements whole:
the gradient of a `scan` is a `scan`, and each body gets a plan inside the enclosing one.

Some code is traced as an attempt, which is rolled back if it fails (`attempts.py`). A function of a
`custom_vjp` then becomes a black box, a branch that is not taken becomes a guard, and a solver is
run by SciPy alone.
"""
