"""What runs on a worker. Functions and arguments come pickled, or Dask would look into them."""

import contextlib
import functools
import importlib
import io
import pickle
import random
from collections.abc import Callable
from typing import Any

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._transforms.gradients import value_and_grad
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.replacing import replace


@functools.lru_cache(maxsize=16)
def _compiled(token: str, function: bytes) -> tuple[Callable[..., Any], list[Any], list[Any]]:
    """Each `token` has its own copy of the function, the stand-ins, and the generators in them."""
    # Dask samples from the global generator to size each heartbeat. A trace that lasts longer than
    # one would take that for a draw by the function, and so would never be kept.
    vars(importlib.import_module("dask.sizeof"))["random"] = random.Random()
    unpickler = pickle.Unpickler(io.BytesIO(function))
    f, replacements = unpickler.load()
    return jit(value_and_grad(f)), replacements, unpickler.load()


def gradients(token: str, function: bytes, arguments: bytes, *shards: Any) -> list[Any]:
    params, *args = pickle.loads(arguments)
    compiled, replacements, generators = _compiled(token, function)
    states = pickle.dumps(generators)
    with contextlib.ExitStack() as stack:
        for f, stand_in in replacements:
            stack.enter_context(replace(f, stand_in))
        results = [compiled(params, shard, *args) for shard in shards]
    if pickle.dumps(generators) != states:
        raise DifferentiationError(
            f"{name_of(compiled)} draws from a generator of which each worker has a copy, so they "
            "would all draw the same numbers.\nPass the numbers, or a new seed on each call."
        )
    return results
