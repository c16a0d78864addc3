"""`solve_ivp`, `odeint` and `quad`, which are all `ode` statements.

- `adapters`, `problems` and `events` record the statement, whose rules are in
  `julia/solvers/ode.jl`. An event is one more, over an empty span, with the event's function in the
  place of time.
- `integrators`, `values` and `quadrature` run it: the value by the user's own method, and a
  derivative by a second solve that starts from the steps of the first. That solve has its own error
  control, since a solution may rest while its derivatives move.
- `mending` replaces the states of a differentiated solve that loose tolerances leave far off.
- `native` has the compiled steppers, and `smooth` the compiled solves of derivatives. `tolerances`
  has those repeated if `atol` hides a derivative, or if one is what is left of much larger values.
- `velocities` and `orders` find how fast a stiff solution moves at an event or a differentiated
  time, and how often that time is differentiated.
- `screening` and `inspection` bound the argument of each function over a step. Only where one
  ranges too far is the step searched for edges (`_transforms/solvers/roughness.py`).
- `derivatives`, `stepping` and `adjoints` solve the derivatives for which SciPy takes the steps. A
  step is taken again in parts if it is much longer than an edge or than a step of the value's
  solve.
"""
