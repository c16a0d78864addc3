"""A table of a model's layers, from shapes alone."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.trees import flatten
from pyjdiff._transforms.eval_shape import eval_shape
from pyjdiff.nn._calls import LayerCall, Observer, setting
from pyjdiff.nn._layer import Layer
from pyjdiff.nn._running import survey


class _Table(str):
    """Text that a prompt or a notebook shows without quotes."""

    __repr__ = str.__str__


class _Rows(Observer):
    def entry(self, call: LayerCall) -> Any:
        sizes = {id(array): math.prod(np.shape(array)) for array in call.parameters}
        cells = call.title, _shapes(call.x), _shapes(call.y), f"{sum(sizes.values()):,}"
        return cells, sizes, call.parameters  # which stay alive, and so keep their ids distinct


def summary(model: Callable[..., Any], *args: Any, **options: Any) -> str:
    """A table of each layer's input and output shapes and its number of parameters.

    Use `summary(layer, x)`, or `summary(f, *args)` for any function that calls layers. Keywords
    are passed on. It works from shapes alone. Repeated calls share a row, and shared parameters
    count once in the total. A layer with sub-layers has a row only for parameters of its own.

    >>> print(nn.summary(nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(2)]), np.ones((8, 3))))
    layer         input    output   parameters
    0: Dense(32)  (8, 3)   (8, 32)         128
    1: relu       (8, 32)  (8, 32)           0
    2: Dense(2)   (8, 32)  (8, 2)           66
    total                                  194

    For a picture, `pjd.trace(net, params, x).plot(path)` draws each layer as a box, as it does
    each line of other code, with shapes on the arrows.
    """
    with setting("observer", observer := _Rows()):
        if isinstance(model, Layer) and len(args) == 1:
            survey(model, args[0], options)
        else:
            eval_shape(model, *args, **options)
    rows = Counter((cells, tuple(sizes)) for cells, sizes, _ in observer.entries)
    sizes = {key: size for _, own, _ in observer.entries for key, size in own.items()}
    body = [
        (title if count == 1 else f"{title}, {count} calls", *rest)
        for ((title, *rest), _), count in rows.items()
    ]
    total = ("total", "", "", f"{sum(sizes.values()):,}")
    return _Table(_aligned([("layer", "input", "output", "parameters"), *body, total]))


def _shapes(tree: Any) -> str:
    shapes = Counter(tuple(leaf.shape) for leaf in flatten(tree)[0] if hasattr(leaf, "shape"))
    return ", ".join(f"{shape}" if n == 1 else f"{n} x {shape}" for shape, n in shapes.items())


def _aligned(rows: list[tuple[str, ...]]) -> str:
    *widths, last = (max(map(len, column)) for column in zip(*rows))
    return "\n".join(
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(last)]) for row in rows
    )
