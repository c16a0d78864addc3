"""Gradients summed over shards of data that stay on the workers of a Dask cluster."""

import typing as _typing
from collections import abc as _abc
from typing import Any as _Any

if _typing.TYPE_CHECKING:
    from pyjdiff._ext.dask.driver import ShardedGradient as _ShardedGradient

__all__ = ["value_and_grad"]


def value_and_grad(
    f: _abc.Callable[..., _Any], shards: _abc.Iterable[_Any], client: _Any = None
) -> "_ShardedGradient":
    """Return a function that sums a value and its gradient over shards of data, on Dask.

    The function takes `(params, *args)`. It returns the sum of `f(params, shard, *args)` over the
    shards, and the gradient of that for `params`. For a mean, divide by the number of rows.

    >>> from dask.distributed import Client
    >>> def squared_error(w, shard):
    ...     x, y = shard
    ...     return np.sum((x @ w - y) ** 2)
    >>> x, y = np.arange(10.0).reshape(5, 2), np.ones(5)
    >>> shards = [(x[:2], y[:2]), (x[2:], y[2:])]
    >>> with Client(processes=False, dashboard_address=None) as client:
    ...     with pjd.distributed.value_and_grad(squared_error, shards, client) as gradient:
    ...         gradient(np.zeros(2))
    (np.float64(5.0), array([-40., -50.]))

    Without a `client`, that of the futures among the shards is used. Failing that, a local cluster
    with a process for each core is started, and a script then needs `if __name__ == "__main__":`.
    `close()`, or the end of a `with` block, frees the shards and stops that cluster. See
    `docs/guides/cluster.md`.

    Shards
    ------

    Each shard goes to one worker and stays there. A call sends `params` and `args` to each worker,
    and gets back a gradient for each shard, so one or a few shards for each worker are best. The
    results are added in the order of the shards, wherever those are.

    - A tree of arrays is sent once, as it is at the start. If its worker dies it is sent again, or
      the call raises if it has been changed here. A pandas shard is hashed on every call, so prefer
      arrays.
    - A `Delayed`, or a tree with Dask's objects in it, is computed on a worker and never loaded
      here. If the worker dies, Dask computes it again.
    - A `Future` is used where it is. If its worker dies it is computed again, or the call raises if
      it was scattered.

    A call also raises if workers die five times in a row without giving a result.

    The function
    ------------

    A worker compiles `f` as `jit` does, once for each shape of shard. `f` is pickled on every call
    with the variables that it reads from your own modules, and is compiled again if they have
    changed. So pass what changes often in `args`. Each worker has its own installed packages, and
    its own module-level objects that cannot be pickled, such as Julia functions.

    A random generator among `args` is refused, as is a draw from one that `f` closes over. Pass the
    random numbers, or a seed.
    """
    from pyjdiff._ext.dask.driver import ShardedGradient  # `import pyjdiff` stays quick

    return ShardedGradient(f, shards, client)
