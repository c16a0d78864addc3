"""A licence-plate reader: convolutions, then a bidirectional LSTM along the plate, then CTC."""

import numpy as np

import pyjdiff as pjd
from pyjdiff import nn

#: The channels and the pooling of each block. They take images of 64 by 256 to 2 by 32.
BLOCKS = ((64, (2, 2)), (128, (2, 2)), (256, (2, 2)), (512, (2, 1)), (512, (2, 1)))


def columns(features):
    """Features of shape (N, C, 1, W) as a list of W steps of shape (N, C)."""
    return [step[:, :, 0, 0] for step in np.split(features, features.shape[3], axis=3)]


def plate_reader(blocks=BLOCKS, hidden=100, classes=70):
    """From images (N, 1, H, W) to logits (steps, N, classes). The `blocks` must pool H to 2."""
    layers = []
    for channels, pooling in blocks:
        convolution = nn.Conv2d(channels, 3, padding=1)
        layers += [convolution, nn.BatchNorm(), nn.relu, nn.MaxPool2d(pooling)]
    layers += [nn.Conv2d(channels, (2, 1)), nn.BatchNorm(), nn.relu, columns]
    layers += [nn.LSTM(hidden, num_layers=2, bidirectional=True), nn.Dense(classes)]
    return nn.Sequential(layers)


def loss(net, params, buffers, images, labels, lengths):
    """The mean CTC loss when training, and the new running statistics. Class 0 is the blank."""
    logits, buffers = net.train(params, images, buffers)
    steps = np.full(len(images), len(logits))
    return np.mean(nn.ctc_loss(logits, labels, steps, lengths)), buffers


def training_step(net, optimiser):
    """`step(params, buffers, state, images, labels, lengths) -> params, buffers, state, loss`"""

    def step(params, buffers, state, *batch):
        gradient = pjd.value_and_grad(loss, argnums=1, has_aux=True)
        (value, buffers), grads = gradient(net, params, buffers, *batch)
        params, state = optimiser.update(params, grads, state)
        return params, buffers, state, value

    return pjd.jit(step)
