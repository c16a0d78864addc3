"""Steppers that run as compiled loops.

Each is one nest, which reads its sizes and its tableau from memory and runs the slope by a `call`.
So a process compiles it once, whatever the equations. `marching` has the loop over the steps,
`runge_kutta` and `radau` take one step, and `solver` runs the nest.
"""
