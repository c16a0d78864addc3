"""Time recurrent layers, forward and backward, against PyTorch and jitted JAX.

The objective is the sum of squared outputs in float32, and the gradients are of all weights and of
the input. `docs/reference/performance.md` has the results.
"""

import argparse
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import steady_times
from workloads import RECURRENT as SIZES

import pyjdiff as pjd


def pyjdiff_call(layer, params, x):
    def objective(params, x):
        return np.sum(layer(params, x)[0] ** 2)

    compiled = pjd.jit(pjd.value_and_grad(objective, (0, 1)))
    return lambda: compiled(params, x)


def torch_call(layer, params, x):
    module = getattr(torch.nn, type(layer).__name__)(
        x.shape[-1], layer.hidden_size, layer.num_layers, bidirectional=layer.bidirectional
    )
    module.load_state_dict({name: torch.tensor(value) for name, value in params.items()})
    weights, x = dict(module.named_parameters()), torch.tensor(x, requires_grad=True)

    def call():
        value = module(x)[0].square().sum()
        dx, *slopes = torch.autograd.grad(value, [x, *weights.values()])
        return value.detach(), (dict(zip(weights, slopes)), dx)

    return call


def jax_gru_step(h, x, p):
    (x_reset, x_update, x_new), (p_reset, p_update, p_new) = jnp.split(x, 3, 1), jnp.split(p, 3, 1)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + p_reset) * p_new)
    return (new + jax.nn.sigmoid(x_update + p_update) * (h[0] - new),)


def jax_lstm_step(state, x, p):
    enter, forget, new, output = jnp.split(x + p, 4, 1)
    c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(output) * jnp.tanh(c), c


def jax_call(layer, params, x):
    """The input projection as one product, and then `lax.scan`."""
    step, parts = (jax_lstm_step, 2) if isinstance(layer, pjd.nn.LSTM) else (jax_gru_step, 1)

    def one_direction(params, suffix, x):
        def body(state, row):
            p = state[0] @ params["weight_hh" + suffix].T + params["bias_hh" + suffix]
            state = step(state, row, p)
            return state, state[0]

        rows = x @ params["weight_ih" + suffix].T + params["bias_ih" + suffix]
        start = (jnp.zeros((x.shape[1], layer.hidden_size), x.dtype),) * parts
        return jax.lax.scan(body, start, rows, reverse=suffix.endswith("reverse"))[1]

    def objective(params, x):
        for depth in range(layer.num_layers):
            suffixes = [f"_l{depth}", f"_l{depth}_reverse"][: 1 + layer.bidirectional]
            x = jnp.concatenate([one_direction(params, suffix, x) for suffix in suffixes], 2)
        return jnp.sum(x**2)

    compiled, args = jax.jit(jax.value_and_grad(objective, (0, 1))), jax.device_put((params, x))
    return lambda: jax.block_until_ready(compiled(*args))


def check_agreement(ours, theirs):
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        other = other.numpy() if isinstance(other, torch.Tensor) else np.asarray(other)
        np.testing.assert_allclose(mine, other, rtol=0, atol=1e-4 * np.max(np.abs(other)))


def calls_for(name):
    kind, steps, batch, width, hidden, layers, bidirectional = SIZES[name]
    layer, rng = getattr(pjd.nn, kind)(hidden, layers, bidirectional), np.random.default_rng(0)
    x = rng.normal(size=(steps, batch, width)).astype(np.float32)
    params = layer.init(rng, x)
    return [make(layer, params, x) for make in (pyjdiff_call, torch_call, jax_call)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"sizes to run (default: {', '.join(SIZES)})")
    parser.add_argument("--seconds", type=float, default=2, help="warm-up, and then timing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SIZES):
        parser.error(f"no size {', '.join(unknown)}; there are {', '.join(SIZES)}")

    print("| size | pyjdiff ms | PyTorch ms | JAX ms | faster peer / pyjdiff |")
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for name in options.names or SIZES:
        ours, *peers = calls_for(name)
        times = steady_times([ours, *peers], options.seconds)
        for peer in peers:
            check_agreement(ours(), peer())
        ratios.append(min(times[1:]) / times[0])
        columns = " | ".join(f"{1e3 * time:.3g}" for time in times)
        print(f"| {name} | {columns} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
