"""Time a whole training step of examples/transformer.py against PyTorch's, in float32.

A step is the loss, its gradient and AdamW (fused, in PyTorch). PyTorch runs the same weights with
`TransformerEncoderLayer`, and with `scaled_dot_product_attention` called directly. The loss, every
gradient and the losses of the first steps are checked to agree before anything is timed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformer_torch
from timing import print_heading, print_row, steady_times

import pyjdiff as pjd

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import transformer

LR = 1e-3
#: The vocabulary, width, heads and depth; then the batch, and the numbers in a row to sort.
SIZES = {
    "example": ((10, 48, 4, 2), 64, 8),
    "small": ((96, 128, 4, 4), 16, 32),
    "long": ((256, 256, 4, 2), 4, 128),
}
BLOCKS = torch.nn.TransformerEncoderLayer, transformer_torch.FusedBlock


def checked_steps(options, count, length):
    """A step of pyjdiff and one for each of `BLOCKS`, which are seen to compute the same."""
    rng, model = np.random.default_rng(0), transformer.Transformer(*options)
    batch = transformer.sorting_batch(rng, count, length, model.vocabulary)
    params, adam = model.init(rng, batch[0]), transformer.optimiser(LR)
    state, compiled = adam.init(params), transformer.training_step(model, adam)

    def step():
        nonlocal params, state
        params, state, loss = compiled(params, state, *batch)
        return float(loss)

    value, grads = pjd.jit(pjd.value_and_grad(transformer.loss))(params, model, *batch)
    steps, tensors = [step], list(map(torch.from_numpy, batch))
    for block in BLOCKS:
        module = transformer_torch.TorchTransformer(model, params, block)
        (loss := module.loss(*tensors)).backward()
        np.testing.assert_allclose(value, loss.item(), rtol=1e-5)
        for name, tensor in module.named_parameters():
            expected = tensor.grad.numpy()
            np.testing.assert_allclose(grads[name], expected, atol=1e-4 * abs(expected).max())
        theirs = transformer_torch.training_step(module, LR)
        steps.append(lambda theirs=theirs: theirs(*tensors))
    ours, *others = ([step() for _ in range(3)] for step in steps)
    np.testing.assert_allclose(others, [ours] * len(others), rtol=1e-4)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="warm-up, and then timing")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    columns = "pyjdiff ms", "TransformerEncoderLayer ms", "fused attention ms", "faster / pyjdiff"
    print_heading("A training step", "size", *columns)
    for size in options.sizes:
        ours, *theirs = steady_times(checked_steps(*SIZES[size]), options.seconds)
        print_row(size, 1e3 * ours, *(1e3 * time for time in theirs), min(theirs) / ours)


if __name__ == "__main__":
    main()
