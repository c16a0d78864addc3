"""What the `forward` of a layer is given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._capture.state.calls import reads_only
from pyjdiff.nn._inputs import Arrays


class Context:
    """The parameters, buffers and sub-layers of one call of a `Layer`, which its `forward` gets.

    - `params` is a dict of the arrays that `parameters` declared. Those of a sub-layer are there
      too once it has been called, as in `params["embed.weight"]`, which is how to tie weights.
    - `buffers` is a dict of the arrays that `buffers` declared, and of those that were given for
      the sub-layers. What `forward` leaves there is what `train` returns, in the old shape and
      dtype and without a gradient. In evaluation it is dropped. The caller's buffers are never
      changed. Updating one from inside `pjd.scan`, `pjd.vmap` or a compiled `pjd.cond` is refused.
    - `training` is true in `train`.
    - `rng` is the generator that `train` was given, or `None`.

    The library makes a context for each call.

    >>> class Centre(nn.Layer):
    ...     def buffers(self, x):
    ...         return {"mean": np.zeros(x.shape[1:], x.dtype)}
    ...     def forward(self, context: nn.Context, x):
    ...         if context.training:
    ...             context.buffers["mean"] += 0.1 * (x.mean(axis=0) - context.buffers["mean"])
    ...         return x - context.buffers["mean"]
    >>> x = np.array([[1.0, 10.0], [3.0, 30.0]])
    >>> y, buffers = Centre().train({}, x, Centre().init_buffers(x))
    >>> buffers
    {'mean': array([0.2, 2. ])}
    """

    def __init__(
        self,
        params: Arrays,
        buffers: Arrays,
        training: bool,
        rng: np.random.Generator | None,
        call: Callable[..., Any],
        skip: Callable[[str], None],
    ) -> None:
        self.params, self.buffers, self.training, self.rng = params, buffers, training, rng
        self._call, self._skip = call, skip

    def call(self, name: str, layer: Any, x: Any, /, **options: Any) -> Any:
        """The output of the sub-layer `layer`, whose arrays have keys that start with `name.`.

        It trains if this layer does, and gets the `options` as keywords of its `forward`. It may
        be made on the spot, as in `context.call("out", nn.Dense(x.shape[-1]), x)`. A name may have
        dots, as `f"blocks.{i}"` does. Calls of one layer under one name share their parameters.
        """
        return self._call(self, name, layer, x, options)

    def skip(self, name: str, /) -> None:
        """Say that the sub-layer `name` is left out on purpose, as by one side of a branch.

        Without this, its arrays are refused, since they may be those of another model.
        """
        self._skip(name)


# The journal of state must not swap a context for a copy, whose updates would be lost.
reads_only((), Context.call)
reads_only(1, Context.skip)
