"""The workloads as a JAX user would write them. Those that loop come in several forms."""

import functools

import jax
import jax.numpy as jnp
from workloads import DIFFUSION_STEPS, laplacian, runge_kutta_step

jax.config.update("jax_enable_x64", True)


def ode(rates, counts, unroll):
    def advance(state, count):
        state = runge_kutta_step(jnp, state, rates)
        return state, jnp.sum((state - count) ** 2)

    return jnp.sum(jax.lax.scan(advance, jnp.ones(2), counts, unroll=unroll)[1])


def heat(conductivity, measured, padded):
    def advance(plate, _):
        change = conductivity * laplacian(plate)
        return plate + jnp.pad(change, 1) if padded else plate.at[1:-1, 1:-1].add(change), None

    start = jnp.zeros(measured.shape).at[0, :].set(1.0)
    return jnp.sum((jax.lax.scan(advance, start, length=DIFFUSION_STEPS)[0] - measured) ** 2)


def forms(workload, scale):
    """The objectives to try for `workload`; the fastest counts."""
    if workload.__name__ == "ode":
        return [functools.partial(ode, unroll=unroll) for unroll in (1, 4)]
    if workload.__name__ == "heat":
        return [functools.partial(heat, padded=padded) for padded in (False, True)]
    return [workload(jnp, scale)[0]]
