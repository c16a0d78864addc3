"""Layers and plain functions, one after another."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pyjdiff._base.errors import explain
from pyjdiff.nn._context import Context
from pyjdiff.nn._layer import Layer, as_layer

Step = Callable[..., Any]


class Sequential(Layer):
    """Layers, or functions of one argument, each applied to the output of the one before.

    Parameters and buffers are flat dicts with PyTorch's keys, such as `"0.weight"`. Given a dict
    of layers, its keys stand in place of the numbers. A layer that stands twice in the list has
    two sets of parameters. A recurrent layer passes on its outputs, and not its final state.

    Besides a `Layer`, any object with `init(rng, x)` and `__call__(params, x)` is a layer here.
    Its `init_buffers` and `train` are used if it has them, and its call then gets the buffers too.
    The `x` for its `init` has the shape and dtype of its input, but not the values.

    >>> net = nn.Sequential({"hidden": nn.Dense(8), "squash": np.tanh, "out": nn.Dense(1)})
    >>> x = np.ones((5, 3))
    >>> params = net.init(np.random.default_rng(0), x)
    >>> list(params), net(params, x).shape
    (['hidden.weight', 'hidden.bias', 'out.weight', 'out.bias'], (5, 1))
    """

    _holds_layers = True

    def __init__(self, layers: Iterable[Step] | Mapping[str, Step]) -> None:
        if not isinstance(layers, Iterable):
            cause = f"Sequential takes a list of layers, not {layers!r}."
            raise TypeError(explain(cause, "Put the layers in a list."))
        self._layers = {}
        for key, step in layers.items() if isinstance(layers, Mapping) else enumerate(layers):
            if not (name := str(key)) or "." in name:
                cause = f"A layer cannot be named {name!r}."
                raise ValueError(explain(cause, "Use a name without dots."))
            self._layers[name] = as_layer(f"Layer {name} of this Sequential", step)

    def __repr__(self) -> str:
        return f"{type(self).__name__}([{', '.join(map(repr, self._layers.values()))}])"

    def forward(self, context: Context, x: Any) -> Any:
        for name, layer in self._layers.items():
            x = context.call(name, layer, x)
        return x
