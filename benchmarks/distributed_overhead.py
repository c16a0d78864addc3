"""What a call of `pjd.distributed.value_and_grad` costs beyond the gradient itself.

The peer is the same logistic regression, shard after shard, in this process on one thread. With
as many workers as shards the ideal is its time divided by their number; the rest is overhead.
"""

import argparse
import os
import statistics
import timeit

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as on Dask's workers

import numpy as np

import pyjdiff as pjd

#: Rows in each shard, and parameters.
SIZES = ((10, 10), (2, 1_000_000), (500_000, 50))


def loss(w, shard):
    x, y = shard
    return np.sum(np.logaddexp(0, -y * (x @ w)))


def median_times(calls, rounds):
    """In milliseconds. The calls take turns, so that drift affects all alike."""
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(2 * rounds)]
    return [1e3 * statistics.median(column) for column in zip(*times[rounds:])]


def measure(client, workers, rows, columns, rounds):
    rng, local = np.random.default_rng(0), pjd.jit(pjd.value_and_grad(loss))
    w = rng.normal(size=columns) / columns
    shards = [
        (rng.normal(size=(rows, columns)), rng.choice([-1.0, 1], rows)) for _ in range(workers)
    ]

    def in_one_process():
        return pjd.tree.map(lambda *parts: sum(parts), *[local(w, shard) for shard in shards])

    with pjd.distributed.value_and_grad(loss, shards, client) as remote:
        np.testing.assert_allclose(remote(w)[1], in_one_process()[1], rtol=1e-9, atol=1e-9)
        return median_times([in_one_process, lambda: remote(w)], rounds)


def main():
    from distributed import Client

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    local = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    print("| Rows a shard | Parameters | One process, ms | Cluster, ms | Overhead, ms |")
    print("|---|---|---|---|---|")
    with Client(
        host="127.0.0.1", n_workers=options.workers, threads_per_worker=1, **local
    ) as client:
        for rows, columns in SIZES:
            alone, shared = measure(client, options.workers, rows, columns, options.rounds)
            overhead = shared - alone / options.workers
            print(f"| {rows:,} | {columns:,} | {alone:.2f} | {shared:.1f} | {overhead:.1f} |")


if __name__ == "__main__":
    main()
