"""Losses. Targets take the dtype of the predictions, and never broadcast against them."""

from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._ir.program import Shape
from pyjdiff._numpy.elementwise import times
from pyjdiff._numpy.indexing import getitem
from pyjdiff.nn._activations import log_softmax
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._inputs import Array, as_operand
from pyjdiff.nn._operands import as_real, first_invalid, is_zero, number_within, reject_option


@compiles_on_devices
def mse_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> Array:
    """The squared error, for `targets` shaped like the `predictions`.

    >>> print(nn.mse_loss([1.0, 2.0], [1.0, 5.0]))
    4.5
    """
    predictions, targets = _pair("mse_loss", predictions, targets)
    error = predictions - targets
    return _reduce(error * error, reduction)


@compiles_on_devices
def l1_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> Array:
    """The absolute error, for `targets` shaped like the `predictions`.

    >>> print(nn.l1_loss([1.0, 2.0], [1.0, 5.0], reduction="sum"))
    3.0
    """
    predictions, targets = _pair("l1_loss", predictions, targets)
    return _reduce(abs(predictions - targets), reduction)


@compiles_on_devices
def huber_loss(
    predictions: Any, targets: Any, *, delta: float = 1.0, reduction: str = "mean"
) -> Array:
    """Half the squared error up to `delta`, and linear beyond, so that outliers count for less.

    >>> nn.huber_loss([0.5, 10.0], 0.0, reduction="none")
    array([0.125, 9.5  ])
    """
    delta = number_within("huber_loss", "delta", delta, 0, np.inf)
    predictions, targets = _pair("huber_loss", predictions, targets)
    error = predictions - targets
    clipped = np.where(error > delta, delta, np.where(error < -delta, -delta, error))
    return _reduce(clipped * (error - 0.5 * clipped), reduction)


@compiles_on_devices
def pinball_loss(
    predictions: Any, targets: Any, quantiles: Any, *, reduction: str = "mean"
) -> Array:
    """The loss whose minimum is at the `quantiles` of the targets, each from 0 to 1.

    For a sequence of quantiles, `predictions` has a last axis for them, which `targets` lacks. For
    one number there is no such axis.

    >>> nn.pinball_loss([[0.0, 0.0]], [1.0], [0.1, 0.9], reduction="none")
    array([[0.1, 0.9]])
    """
    predictions = as_real("pinball_loss", predictions)
    quantiles = as_real("pinball_loss", quantiles)
    if quantiles.ndim > 1 or (quantiles.ndim and predictions.shape[-1:] != quantiles.shape):
        cause = (
            f"pinball_loss was given predictions of shape {predictions.shape} and quantiles of "
            f"shape {quantiles.shape}."
        )
        raise ValueError(explain(cause, "Give the predictions a last axis, one for each quantile."))
    if (outside := first_invalid(quantiles, (quantiles >= 0) & (quantiles <= 1))) is not None:
        cause = f"pinball_loss was given the quantile {outside}."
        raise ValueError(explain(cause, "Pass fractions from 0 to 1."))
    shape = predictions.shape[: predictions.ndim - quantiles.ndim]
    targets = _targets("pinball_loss", predictions, targets, shape)
    error = (targets[..., None] if quantiles.ndim else targets) - predictions
    quantiles = quantiles.astype(error.dtype)
    return _reduce(np.maximum(quantiles * error, (quantiles - 1) * error), reduction)


@compiles_on_devices
def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, reduction: str = "mean"
) -> Array:
    """The cross-entropy of `sigmoid(logits)` against probabilities, finite for any finite logit.

    >>> nn.binary_cross_entropy_with_logits([0.0, 500.0], [1, 0], reduction="none").round(3)
    array([  0.693, 500.   ])
    """
    logits, targets = _pair("binary_cross_entropy_with_logits", logits, targets)
    positive = logits > 0
    remainder = np.log1p(np.exp(np.where(positive, -logits, logits)))
    return _reduce(np.where(positive, 1 - targets, -targets) * logits + remainder, reduction)


@compiles_on_devices
def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    weight: Any = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """The cross-entropy of `softmax(logits, axis)`: the loss for choosing among classes.

    - `labels` are integers, shaped like `logits` without `axis`, or probabilities, shaped like
      `logits`. The classes are on the last axis by default, where PyTorch has them on axis 1.
    - `weight` has a factor for each class. As in PyTorch, the mean over integer labels divides by
      the sum of their weights, and the mean over probabilities by their count.
    - Labels equal to `ignore_index` have a loss of 0 and do not count towards the mean. A mean over
      nothing that counts is 0.
    - `label_smoothing` is the share of each label that is spread evenly over all classes.

    >>> logits = np.log([[0.5, 0.5], [0.9, 0.1]])
    >>> print(nn.cross_entropy(logits, [0, 1]).round(3))
    1.498
    >>> nn.cross_entropy(logits, [0, 1], weight=[1, 3], reduction="none").round(3)
    array([0.693, 6.908])
    """
    smoothing = number_within("cross_entropy", "label_smoothing", label_smoothing, 0, 1)
    logits, labels = as_real("cross_entropy", logits), as_operand(labels)
    surprise = -log_softmax(np.moveaxis(logits, axis, -1))
    classes, counted, shares = surprise.shape[-1], None, None
    if weight is not None:
        weight = _class_weights(weight, classes).astype(logits.dtype, copy=False)
        surprise = times(weight, surprise)
    if labels.dtype.kind in "iub" and labels.shape == surprise.shape[:-1]:
        labels = labels.astype(np.int64)
        counted = None if ignore_index is None else labels != ignore_index
        _check_labels(labels, classes, counted)
        shares = counted
        if weight is not None:
            shares = getitem(weight, labels if counted is None else np.where(counted, labels, 0))
            shares = shares if counted is None else np.where(counted, shares, 0)
        losses = np.sum(np.where(labels[..., None] == np.arange(classes), surprise, 0), -1)
    elif labels.dtype.kind == "f" and labels.shape == logits.shape and ignore_index is None:
        losses = np.sum(times(np.moveaxis(labels, axis, -1).astype(logits.dtype), surprise), -1)
    else:
        cause = (
            f"cross_entropy was given logits of shape {logits.shape} and {labels.dtype} labels of "
            f"shape {labels.shape}."
        )
        way_out = f"Pass integers of shape {surprise.shape[:-1]}"
        if ignore_index is None:
            way_out += f", or floats of shape {logits.shape} as probabilities"
        raise ValueError(explain(cause, f"{way_out}. The classes are along axis={axis}."))
    if not is_zero(smoothing):
        losses = (1 - smoothing) * losses + smoothing * np.mean(surprise, -1)
    if counted is not None:
        losses = np.where(counted, losses, 0)
    if shares is None or reduction != "mean":
        return _reduce(losses, reduction)
    total = np.sum(shares).astype(losses.dtype)
    return np.sum(losses) / np.where(total > 0, total, np.inf)


def _class_weights(weight: Any, classes: int) -> Array:
    weight = as_real("cross_entropy", weight)
    if weight.shape != (classes,):
        cause = f"cross_entropy was given a weight of shape {weight.shape}, for {classes} classes."
        way_out = 'Pass one for each class. To weigh samples, use reduction="none".'
        raise ValueError(explain(cause, way_out))
    if (wrong := first_invalid(weight, (weight >= 0) & (weight < np.inf))) is not None:
        cause = f"cross_entropy was given the class weight {wrong}."
        raise ValueError(explain(cause, "Pass finite weights that are not negative."))
    return weight


def _check_labels(labels: Array, classes: int, counted: Array | None) -> None:
    valid = (labels >= 0) & (labels < classes)
    outside = first_invalid(labels, valid if counted is None else valid | ~counted)
    if outside is not None:
        cause = f"cross_entropy was given the label {outside}, and logits for {classes} classes."
        way_out = f"Number the classes from 0 to {classes - 1}, and give padding as ignore_index."
        raise ValueError(explain(cause, way_out))


def _pair(name: str, predictions: Any, targets: Any) -> tuple[Array, Array]:
    predictions = as_real(name, predictions)
    return predictions, _targets(name, predictions, targets, predictions.shape)


def _targets(name: str, predictions: Array, targets: Any, shape: Shape) -> Array:
    targets = as_real(name, targets)
    if targets.shape not in (shape, ()):
        given = f"predictions of shape {predictions.shape} and targets of shape {targets.shape}"
        way_out = f"Pass targets of shape {shape}, with np.broadcast_to if they are to repeat."
        raise ValueError(explain(f"{name} was given {given}.", way_out))
    return targets.astype(predictions.dtype, copy=False)


def _reduce(losses: Array, reduction: str) -> Array:
    if reduction not in ("mean", "sum", "none"):
        reject_option("A loss", "reduction", reduction, 'Pass "mean", "sum" or "none".')
    if reduction == "none":
        return losses
    return np.mean(losses) if reduction == "mean" else np.sum(losses)
