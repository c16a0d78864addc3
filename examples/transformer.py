"""A small causal transformer, built of layers of its own, that learns to sort numbers.

Its parameters have the names of those of PyTorch's `TransformerEncoderLayer`.
"""

import argparse

import numpy as np

import pyjdiff as pjd
from pyjdiff import nn

#: The label of a position whose prediction does not count.
IGNORED = -100


def small_normal(rng, shape):
    return rng.normal(0, 0.02, shape)


class CausalAttention(nn.Layer):
    """Each position of (batch, steps, width) takes a weighted mean of those up to itself."""

    def __init__(self, heads):
        self.heads = heads

    def parameters(self, x):
        width = x.shape[-1]
        return {
            "in_proj_weight": nn.Parameter((3 * width, width), small_normal),
            "in_proj_bias": nn.Parameter((3 * width,), 0),
        }

    def forward(self, context, x):
        batch, steps, width = x.shape
        weight, bias = context.params["in_proj_weight"], context.params["in_proj_bias"]
        projected = x.reshape(-1, width) @ weight.T + bias
        q, k, v = projected.reshape(batch, steps, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        future = np.triu(np.full((steps, steps), -np.inf, x.dtype), 1)
        mixed = nn.softmax(q @ k.mT * (width // self.heads) ** -0.5 + future) @ v
        return context.call("out_proj", nn.Dense(width), mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Layer):
    def __init__(self, heads):
        self.heads = heads

    def forward(self, context, x):
        width = x.shape[-1]
        h = context.call("norm1", nn.LayerNorm(), x)
        x = x + context.call("self_attn", CausalAttention(self.heads), h)
        h = context.call("norm2", nn.LayerNorm(), x)
        h = nn.gelu(context.call("linear1", nn.Dense(4 * width), h))
        return x + context.call("linear2", nn.Dense(width), h)


class Transformer(nn.Layer):
    """From tokens (batch, steps) to the logits of each next token, (batch, steps, vocabulary)."""

    def __init__(self, vocabulary, width, heads, depth):
        self.vocabulary, self.width, self.heads, self.depth = vocabulary, width, heads, depth

    def parameters(self, tokens):
        return {"positions": nn.Parameter((tokens.shape[1], self.width), small_normal)}

    def forward(self, context, tokens):
        x = context.call("embed", nn.Embedding(self.vocabulary, self.width), tokens)
        x = x + context.params["positions"]
        for i in range(self.depth):
            x = context.call(f"blocks.{i}", Block(self.heads), x)
        x = context.call("norm", nn.LayerNorm(), x)
        return context.call("head", nn.Dense(self.vocabulary), x)


def loss(params, model, tokens, labels):
    return nn.cross_entropy(model(params, tokens), labels, ignore_index=IGNORED)


def optimiser(lr):
    """Only the matrices decay."""
    undecayed = "*bias", "*norm*", "positions"
    return pjd.optim.AdamW(lr, weight_decay=0.1, groups={undecayed: {"weight_decay": 0}})


def training_step(model, adam):
    """A compiled `step(params, state, tokens, labels) -> params, state, loss`."""

    @pjd.jit
    def step(params, state, tokens, labels):
        value, grads = pjd.value_and_grad(loss)(params, model, tokens, labels)
        return *adam.update(params, grads, state), value

    return step


def sorting_batch(rng, count, length, vocabulary):
    """Each row is `length` numbers and then the same in order. Only those are to be predicted."""
    numbers = rng.integers(vocabulary, size=(count, length))
    rows = np.concatenate([numbers, np.sort(numbers)], axis=1)
    return rows[:, :-1], np.where(np.arange(1, 2 * length) < length, IGNORED, rows[:, 1:])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--length", type=int, default=8, help="how many digits to sort")
    options = parser.parse_args(arguments)
    rng, model = np.random.default_rng(0), Transformer(10, width=48, heads=4, depth=2)
    tokens, labels = sorting_batch(rng, 1000, options.length, model.vocabulary)
    print(nn.summary(model, tokens))
    params, adam = model.init(rng, tokens), optimiser(lambda k: 0.01 * (1 - k / options.steps))
    state, step = adam.init(params), training_step(model, adam)
    for k in range(options.steps):
        batch = sorting_batch(rng, 64, options.length, model.vocabulary)
        params, state, value = step(params, state, *batch)
        if k % 100 == 0:
            print(f"step {k}: loss {value:.4f}")
    # A row that is right at every position is also what greedy decoding would write.
    is_right = (pjd.jit(model)(params, tokens).argmax(-1) == labels) | (labels == IGNORED)
    share = np.mean(is_right.all(axis=1))
    print(f"{share:.1%} of {len(tokens)} other rows are sorted without a mistake")
    return share


if __name__ == "__main__":
    main()
