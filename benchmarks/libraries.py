"""pyjdiff, JAX and PyTorch behind one set of names, each in its own fastest idiom."""

import functools
from types import SimpleNamespace as Library

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
import torch

import pyjdiff as pjd

jax.config.update("jax_enable_x64", True)


def _transforms(module):
    return {name: getattr(module, name) for name in ("grad", "value_and_grad", "jvp", "vmap")}


def _python_loop(step, state, rows):
    for row in rows:
        state = step(state, row)
    return state


def _call_pyjdiff(f, args):
    return functools.partial(pjd.jit(f), *args)


PYJDIFF = Library(
    xp=np,
    **_transforms(pjd),
    jacobian=pjd.jacobian,
    fold=_python_loop,
    logsumexp=None,
    softmax=lambda x: scipy.special.softmax(x, axis=-1),
    solve_lower=lambda a, b: scipy.linalg.solve_triangular(a, b, lower=True),
    call=_call_pyjdiff,
)


def _call_jax(f, args):
    compiled, on_device = jax.jit(f), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*on_device))


JAX = Library(
    xp=jnp,
    **_transforms(jax),
    jacobian=jax.jacfwd,
    fold=lambda step, state, rows: jax.lax.scan(lambda s, r: (step(s, r), None), state, rows)[0],
    logsumexp=jax.nn.logsumexp,
    softmax=jax.nn.softmax,
    solve_lower=functools.partial(jax.scipy.linalg.solve_triangular, lower=True),
    call=_call_jax,
)


def _torch_value_and_grad(f):
    """By the autograd engine, which has less overhead than `torch.func`."""

    def evaluate(x, *data):
        leaves, structure = jax.tree.flatten(x)
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        value = f(structure.unflatten(leaves), *data)
        return value.detach(), structure.unflatten(torch.autograd.grad(value, leaves))

    return evaluate


TORCH = Library(
    xp=torch,
    grad=torch.func.grad,
    value_and_grad=_torch_value_and_grad,
    jvp=torch.func.jvp,
    vmap=torch.func.vmap,
    jacobian=torch.func.jacfwd,
    fold=_python_loop,
    logsumexp=torch.logsumexp,
    softmax=lambda x: torch.softmax(x, -1),
    solve_lower=functools.partial(torch.linalg.solve_triangular, upper=False),
    call=lambda f, args: functools.partial(f, *jax.tree.map(torch.tensor, args)),
)
