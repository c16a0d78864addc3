"""A multi-horizon quantile forecaster: a bidirectional GRU encoder and a dense decoder.

A batch is a dict of arrays, for N series, T past steps and H horizons:

    past     (N, T)      the target so far
    static   (N, S)      features that do not change over time
    dynamic  (N, T, D)   features of each past step
    future   (N, H, F)   features that are known ahead

Any of S, D and F may be 0.
"""

import numpy as np

import pyjdiff as pjd
from pyjdiff import nn


class Forecaster:
    def __init__(self, horizons, quantiles=(0.1, 0.5, 0.9), hidden=50, decoder_width=128):
        self.horizons, self.quantiles = horizons, quantiles
        self.encoder = nn.GRU(hidden, bidirectional=True, layout="NTC")
        self.decoder = nn.Sequential(
            [nn.Dense(decoder_width), nn.relu, nn.Dense(horizons * len(quantiles))]
        )

    def init(self, rng, batch):
        encoder = self.encoder.init(rng, encoder_input(batch))
        context = pjd.eval_shape(self.context, encoder, batch)
        return {"encoder": encoder, "decoder": self.decoder.init(rng, context)}

    def context(self, encoder, batch):
        """The last state of each direction, and the features of the future."""
        _, final = self.encoder(encoder, encoder_input(batch))
        count, horizons, width = batch["future"].shape
        future = batch["future"].reshape(count, horizons * width)
        return np.concatenate([final[0], final[1], future], axis=1)

    def __call__(self, params, batch):
        """Forecasts of shape (N, H, quantiles)."""
        flat = self.decoder(params["decoder"], self.context(params["encoder"], batch))
        return flat.reshape(len(flat), self.horizons, len(self.quantiles))

    def loss(self, params, batch, targets):
        return nn.pinball_loss(self(params, batch), targets, self.quantiles)


def encoder_input(batch):
    past, static = batch["past"], batch["static"]
    repeated = np.repeat(static[:, None, :], past.shape[1], axis=1)
    return np.concatenate([past[:, :, None], repeated, batch["dynamic"]], axis=2)


def training_step(model, optimiser):
    """A compiled `step(params, state, batch, targets) -> params, state, loss`."""

    @pjd.jit
    def step(params, state, batch, targets):
        loss, grads = pjd.value_and_grad(model.loss)(params, batch, targets)
        params, state = optimiser.update(params, pjd.optim.clip_by_global_norm(grads, 1.0), state)
        return params, state, loss

    return step
