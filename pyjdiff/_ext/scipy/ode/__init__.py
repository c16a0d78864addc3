"""`solve_ivp`, `odeint` and `quad`, which are all `ode` statements.

`adapters`, `problems` and `events` record the statement. `integrators` and `quadrature` run it: the
value by the user's own method, and a derivative by a second solve that starts from the steps of the
first. `native` has the steppers that are compiled.
"""
