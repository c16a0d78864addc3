"""Neural-network layers, as pure functions of a dict of parameters with PyTorch's names.

A layer holds only its options, so it can stand anywhere in NumPy code and under any transform.
Every layer has these methods, and `Layer` shows how to write your own.

- `init(rng, x)` gives the parameters, drawn as PyTorch draws them. The widths and the dtype come
  from `x`: float32 for float32 or float16, and else float64. An `Embedding` has its own dtype.
- `init_buffers(x)` gives what is kept but not learned, such as running statistics.
- `layer(params, x, buffers=None)` gives the output, evaluating.
- `train(params, x, buffers=None, rng=None)` gives the output with dropout and the statistics of
  the batch, and the updated buffers.

>>> x, rng = np.ones((8, 3), np.float32), np.random.default_rng(0)
>>> net = nn.Sequential([nn.Dense(16), nn.BatchNorm(), nn.relu, nn.Dropout(0.1), nn.Dense(2)])
>>> params, buffers = net.init(rng, x), net.init_buffers(x)
>>> y, buffers = net.train(params, x, buffers, rng)
>>> net(params, x, buffers).shape
(8, 2)

An error names the layer, its place in the net and both shapes. Those of shape are also raised under
`pjd.eval_shape`. Labels and indices out of range are found on every call, under `jit` too.

Data
----

Layers and losses take NumPy arrays, tables and PyTorch's CPU tensors, and compute on float16 in
float32. As arguments of a compiled function, new tensors and new arrays of float16 need no new
trace. But convert them with `np.asarray(x, np.float32)` before arithmetic of your own: a function
that computes in float16 is traced for each batch, and one that computes in PyTorch runs uncompiled.

Losses
------

`reduction` is `"mean"`, `"sum"` or `"none"`. Targets are cast to the dtype of the predictions.
They do not broadcast, except from a single number, so `(N, 1)` against `(N,)` is an error.

The extra `nn` installs what `save`, `load` and the exact `gelu` need.
"""

from pyjdiff.nn import _spans as _spans  # registers layers with the pictures of programs
from pyjdiff.nn._activations import (
    LeakyReLU,
    gelu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from pyjdiff.nn._basic import Dense, Dropout, Embedding, Flatten
from pyjdiff.nn._context import Context
from pyjdiff.nn._convolution import Conv1d, Conv2d
from pyjdiff.nn._ctc import ctc_beam_decode, ctc_greedy_decode, ctc_loss
from pyjdiff.nn._files import load, save
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    pinball_loss,
)
from pyjdiff.nn._normalisation import BatchNorm, LayerNorm
from pyjdiff.nn._parameter import Parameter
from pyjdiff.nn._pooling import AvgPool2d, MaxPool2d
from pyjdiff.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from pyjdiff.nn._sequential import Sequential
from pyjdiff.nn._summary import summary

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "BatchNorm",
    "Context",
    "Conv1d",
    "Conv2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool2d",
    "Parameter",
    "RNNCell",
    "Sequential",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "ctc_beam_decode",
    "ctc_greedy_decode",
    "ctc_loss",
    "gelu",
    "huber_loss",
    "l1_loss",
    "load",
    "log_softmax",
    "mse_loss",
    "pinball_loss",
    "relu",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "summary",
]
