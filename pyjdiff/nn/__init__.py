"""Neural-network layers as pure functions of a dict of parameters with PyTorch's names."""

from pyjdiff.nn._convolution import Conv1d, Conv2d
from pyjdiff.nn._ctc import ctc_beam_decode, ctc_greedy_decode, ctc_loss
from pyjdiff.nn._pooling import AvgPool2d, MaxPool2d
from pyjdiff.nn._sequential import Sequential

__all__ = [
    "AvgPool2d",
    "Conv1d",
    "Conv2d",
    "MaxPool2d",
    "Sequential",
    "ctc_beam_decode",
    "ctc_greedy_decode",
    "ctc_loss",
]
