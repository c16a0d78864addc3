"""Neural-network layers as pure functions of a dict of parameters with PyTorch's names."""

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
