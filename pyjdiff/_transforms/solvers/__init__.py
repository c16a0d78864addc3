"""Statements that Python computes in the middle of a compiled program: solvers and black boxes.

The derivative of a root or an optimum is taken one Newton step beyond the solver's result. That
step also shows when there is none:

- The result is no root if the step would move an element by more than 1e-3 of its size (1e-2 for an
  optimum), and either by more than that number or enough to change the Jacobian by that share.
- It is at a jump or a kink if the steps go back and forth, or if the second is no shorter than half
  the first and above 1e-5.
- The Jacobian is singular if its condition, free of units, is above 4e12, or if the step changes it
  by 5%.
- An optimum is a saddle point if the Hessian along the active constraints has a negative
  eigenvalue. It is no constrained optimum if no KKT point lies within 1e-2 of it.
- An active set is degenerate if a multiplier or a distance to a limit is below 1e-11 of the terms
  that make it up, or within the error of the last step.
"""
