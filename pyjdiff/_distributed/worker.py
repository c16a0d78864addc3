"""What runs on a worker. Functions and arguments come pickled, or Dask would look into them."""

import functools
import importlib
import pickle
import random
from collections.abc import Callable
from typing import Any

from pyjdiff._gradients import value_and_grad
from pyjdiff._jit import jit


@functools.lru_cache(maxsize=16)
def _compiled(token: str, function: bytes) -> Callable[..., Any]:
    """Each `token` takes its own snapshot of the state that the function reads."""
    # Dask samples from the global generator to size each heartbeat. A trace that lasts longer than
    # one would take that for a draw by the function, and so would never be kept.
    vars(importlib.import_module("dask.sizeof"))["random"] = random.Random()
    return jit(value_and_grad(pickle.loads(function)))


def gradients(token: str, function: bytes, arguments: bytes, *shards: Any) -> list[Any]:
    params, *args = pickle.loads(arguments)
    return [_compiled(token, function)(params, shard, *args) for shard in shards]
