"""Fluids and heat"""

import fluids

from objectives import at


@at([0.05, 2.0], [0.08, 3.5])
def pressure_drop_in_a_pipe(x):
    diameter, speed = x
    reynolds = fluids.Reynolds(V=speed, D=diameter, rho=998.0, mu=1e-3)
    friction = fluids.friction_factor(reynolds, eD=4.5e-5 / diameter)
    loss = fluids.K_from_f(friction, L=30.0, D=diameter) + fluids.entrance_sharp()
    loss += fluids.bend_rounded(Di=diameter, angle=90.0, fd=friction, rc=0.2)
    return fluids.dP_from_K(loss, rho=998.0, V=speed)


@at([0.05, 183000.0], [0.04, 170000.0])
def flow_through_an_orifice(x):
    return fluids.differential_pressure_meter_solver(
        D=0.0737, D2=x[0], P1=2e5, P2=x[1], rho=999.1, mu=0.0011, k=1.33, taps="D"
    )
