"""Timing calls side by side, and printing the figures."""

import statistics
import time

ROUNDS = 5


def call_times(call, seconds):
    """The duration of each call in an unbroken run of at least `seconds`."""
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def steady_times(calls, seconds):
    """The median time of each of `calls`. They take turns, so that drift affects all alike."""
    times = [[] for _ in calls]
    for call in calls:
        call_times(call, seconds)
    for _ in range(ROUNDS):
        for call, found in zip(calls, times):
            time.sleep(seconds / 10)  # the previous library's threads stop spinning
            found += call_times(call, seconds / ROUNDS)
    return [statistics.median(found) for found in times]


def print_heading(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1))


def print_row(*cells):
    shown = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)
