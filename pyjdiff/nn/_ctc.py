"""Connectionist temporal classification: the loss, and reading labels off the logits.

The loss runs in log space and in float64, whatever the dtype. Its second and higher derivatives
come from the same recursion written as a `scan`.
"""

import heapq
import operator
from collections import defaultdict
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._numpy.arguments import holds
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, freeze_ignoring_gradient, peek, wrap
from pyjdiff._transforms.devices import follows_devices
from pyjdiff.nn._activations import log_softmax
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._inputs import Array, as_operand
from pyjdiff.nn._operands import reject_option


class _Logits:
    """Logits of shape (T, N, C) or (T, C), and the checks of what `caller` is given with them."""

    def __init__(self, caller: str, logits: Any, blank: int) -> None:
        self.caller, self.array = caller, as_operand(logits)
        shape, dtype = self.array.shape, self.array.dtype
        if len(shape) not in (2, 3):
            cause = f"takes logits of shape (T, N, C) or (T, C), and was given shape {shape}."
            self.fail(cause, "Put time first and the classes last.")
        if dtype not in (np.float32, np.float64):
            self.fail(f"was given logits of {dtype}.", "Convert to float32 or float64.", TypeError)
        self.frames, self.batch, self.classes = shape[0], shape[1:-1], shape[-1]
        if not -self.classes <= operator.index(blank) < self.classes:
            cause = f"was given blank={blank} for logits of shape {shape}."
            self.fail(cause, f"The blank is one of their {self.classes} classes.")
        self.blank = operator.index(blank) % self.classes

    def fail(self, cause: str, way_out: str, kind: type[Exception] = ValueError) -> NoReturn:
        raise kind(explain(f"{self.caller} {cause}", way_out))

    def integers(self, name: str, values: Any, has_rows: bool = False) -> Array:
        """An array with one integer, or one row of them, for each sequence."""
        array = as_operand(values)
        if array.shape[: len(self.batch)] != self.batch or array.ndim != len(self.batch) + has_rows:
            self.fail(
                f"was given {name} of shape {array.shape} for logits of shape {self.array.shape}.",
                f"Give {name} one {'padded row' if has_rows else 'number'} for each sequence. "
                "Logits are (T, N, C): time first, and then the batch.",
            )
        if array.dtype.kind not in "iu" and array.size:
            self.fail(f"was given {name} of {array.dtype}.", "Pass integers.", TypeError)
        return array.astype(np.int64)

    def require(self, valid: Array, name: str, values: Array, rule: str) -> None:
        """Fail on the first of `values` that breaks a rule. A compiled program checks it too."""
        if not holds(valid):
            index = np.argwhere(~np.asarray(peek(valid)))[0].tolist()
            found = f"{name}{index or ''} = {np.asarray(peek(values))[*index]}"
            self.fail(f"was given {found} for logits of shape {self.array.shape}.", rule)

    def lengths(self, name: str, values: Any, most: int, what: str) -> Array:
        lengths = self.integers(name, values)
        rule = f"Each must be from 0 to {most}, {what}."
        self.require((lengths >= 0) & (lengths <= most), name, lengths, rule)
        return lengths

    def input_lengths(self, values: Any) -> Array:
        return self.lengths("input_lengths", values, self.frames, "the number of frames")

    def sequences(self, input_lengths: Any) -> list[Array]:
        """The frames of each sequence, as plain arrays."""
        lengths = np.full(self.batch, self.frames) if input_lengths is None else input_lengths
        lengths = np.ravel(freeze_ignoring_gradient(self.input_lengths(lengths)))
        logits = freeze_ignoring_gradient(self.array)
        logits = logits.reshape(self.frames, len(lengths), self.classes)
        return [logits[:length, i] for i, length in enumerate(lengths)]


def _log_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):  # frames past a sequence's end may hold anything
        return log_softmax(logits)


@compiles_on_devices
def ctc_loss(
    logits: Any, labels: Any, input_lengths: Any, label_lengths: Any, blank: int = 0
) -> Array:
    """Minus the log-probability of each sequence's label, over all its alignments with the frames.

    - `logits` are raw scores of shape (T, N, C), or a list of T arrays (N, C). It applies the
      softmax.
    - `labels` are (N, L) integers. `input_lengths`, `label_lengths` and the result are (N,).
    - `blank` is the class for "no symbol". A negative one counts from the last class.

    The axis N may be left out everywhere. Frames and labels past their lengths may hold anything.

    A label needs a frame for each symbol, and one more between equal neighbours. A sequence with
    fewer has an infinite loss and a zero gradient, and the call gives one `RuntimeWarning`. The
    others are not affected.

    Under `jit`, new labels and lengths need no new trace, and are checked on every call. Under
    `vmap`, a bad value in any member but the first raises `DifferentiationError`.

    >>> logits = np.log([[[0.6, 0.4]], [[0.6, 0.4]]])
    >>> np.exp(-nn.ctc_loss(logits, [[1]], [2], [1]))  # the paths 01, 10 and 11
    array([0.64])
    """
    given = _Logits("ctc_loss", logits, blank)
    labels = given.integers("labels", labels, has_rows=True)
    frames, width = given.input_lengths(input_lengths), labels.shape[-1]
    symbols = given.lengths(
        "label_lengths", label_lengths, width, f"as the labels have shape {labels.shape}"
    )
    is_class = (labels >= 0) & (labels < given.classes) & (labels != given.blank)
    given.require(
        is_class | (np.arange(width) >= symbols[..., None]),
        "labels",
        labels,
        f"Labels, here of shape {labels.shape}, must be in the range 0 to {given.classes - 1} and "
        f"not the blank, {given.blank}, as far as label_lengths counts them.",
    )
    scores = np.moveaxis(_log_probabilities(given.array), 0, -2)
    losses = bind("ctc", list(map(operand, (scores, labels, frames, symbols))), given.blank)
    return wrap(losses, ARRAY if given.batch else NUMPY_SCALAR)


@follows_devices
def ctc_greedy_decode(logits: Any, input_lengths: Any = None, blank: int = 0) -> list[Any]:
    """For each sequence, the label that its likeliest path spells, as a list of classes.

    The arguments are those of `ctc_loss`. Logits of shape (T, C) give that list alone. It runs in
    Python, so call it outside `jit`.

    >>> nn.ctc_greedy_decode(np.eye(3)[[1, 1, 0, 1, 2]])
    [1, 1, 2]
    """
    given = _Logits("ctc_greedy_decode", logits, blank)
    paths = [np.argmax(frames, axis=-1) for frames in given.sequences(input_lengths)]
    found = [p[(p != given.blank) & (np.diff(p, prepend=-1) != 0)].tolist() for p in paths]
    return found if given.batch else found[0]


@follows_devices
def ctc_beam_decode(
    logits: Any, input_lengths: Any = None, blank: int = 0, beam_width: int = 16
) -> list[Any]:
    """Like `ctc_greedy_decode`, but it looks for the likeliest label, summed over its paths.

    After each frame it keeps the `beam_width` likeliest beginnings. Call it outside `jit`.

    >>> logits = np.log([[[0.6, 0.4]], [[0.6, 0.4]]])
    >>> nn.ctc_greedy_decode(logits), nn.ctc_beam_decode(logits)
    ([[]], [[1]])
    """
    given = _Logits("ctc_beam_decode", logits, blank)
    if operator.index(beam_width) < 1:
        reject_option(given.caller, "beam_width", beam_width, "Pass a positive integer.")
    sequences = [_log_probabilities(x.astype(float)) for x in given.sequences(input_lengths)]
    found = [_beam_search(frames, given.blank, beam_width) for frames in sequences]
    return found if given.batch else found[0]


def _beam_search(frames: Array, blank: int, width: int) -> list[int]:
    # For each beginning, the log-probabilities of its paths that end in a blank, and in a symbol.
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -np.inf]}
    for frame in frames:
        # A new beginning can make the beam only by one of the likeliest symbols.
        likely = [c for c in np.argsort(-frame)[: width + 2].tolist() if c != blank]
        children = defaultdict(list)
        for label in filter(None, beam):
            children[label[:-1]].append(label[-1])
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [-np.inf, -np.inf])
        for label, (after_blank, after_symbol) in beam.items():
            either = np.logaddexp(after_blank, after_symbol)
            grown[label][0] = either + frame[blank]
            ways = [(label, after_symbol + frame[label[-1]])] if label else []
            for symbol in {*likely, *children[label]}:
                before = after_blank if label[-1:] == (symbol,) else either
                ways.append(((*label, symbol), before + frame[symbol]))
            for longer, log_probability in ways:
                grown[longer][1] = np.logaddexp(grown[longer][1], log_probability)
        totals = {label: np.logaddexp(ends[0], ends[1]) for label, ends in grown.items()}
        beam = {label: grown[label] for label in heapq.nlargest(width, totals, totals.__getitem__)}
    return list(next(iter(beam)))
