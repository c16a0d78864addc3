"""`ewm`, as a linear recurrence."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyjdiff._ext.pandas.arguments import Call
from pyjdiff._ext.pandas.membership import groups_of, present_in, probe_of, probed
from pyjdiff._ext.pandas.ranges import Ranges
from pyjdiff._ext.pandas.tables import (
    column,
    copied,
    each_series,
    filled,
    guard_where,
    numbers_in,
)
from pyjdiff._numpy.handlers import NoRule
from pyjdiff._trace.tracer import Tracer

#: For each way to state the decay, the share of a new number.
SHARES: dict[str, Any] = {
    "alpha": lambda alpha: alpha,
    "com": lambda com: 1 / (1 + com),
    "span": lambda span: 2 / (1 + span),
    "halflife": lambda halflife: -np.expm1(-np.log(2) / halflife),
}


def _recur(decay: Any, inflow: Any) -> Any:
    """`y[i] = decay[i] * y[i - 1] + inflow[i]`, in steps that double."""
    step = 1
    while step < len(decay) and (type(decay) is Tracer or decay[step:].any()):
        inflow = np.concatenate([inflow[:step], inflow[step:] + decay[step:] * inflow[:-step]])
        decay = np.concatenate([decay[:step], decay[step:] * decay[:-step]])
        step *= 2
    return inflow


def weighted(steps: list[Call], call: Call, x: Any) -> Any:
    """A method of `ewm`. Its mean moves toward each new number by a share that pandas shows."""
    *outer, last = steps
    count = len(x)
    groups = (
        groups_of(call.table, outer)
        if outer
        else Ranges(np.arange(count), np.zeros(1, int), [count])
    )
    sequence = np.concatenate([groups.order[a:b] for a, b in zip(groups.start, groups.end)])
    present = present_in(x, is_window=True)[sequence]
    if not present.any():
        return None
    rows, lengths = sequence[present], np.subtract(groups.end, groups.start)
    labels = np.repeat(np.arange(len(lengths)), lengths)[present]
    age = np.arange(rows.size) - labels.searchsorted(labels)
    zigzag = np.full(count, np.nan)
    zigzag[rows] = age * (-1.0) ** age
    probe = probe_of(call.table, [*outer, last.with_options(min_periods=0)], zigzag)
    means = probed(probe.mean())[present]
    before = np.roll(means, 1)
    share = np.where(age > 0, (means - before) / (zigzag[rows] - before), 1)
    x = x[rows].astype(np.float64)
    found = _recur(1 - share, share * x)
    if call.name != "mean":
        found = _recur(1 - share, share * (1 - share) * (x - np.roll(found, 1)) ** 2)
        scale = probed(probe.var(bias=call.get("bias", False))) / probed(probe.var(bias=True))
        found = found * np.nan_to_num(scale[present], posinf=0)
    if call.name == "std":
        found = np.where(age > 0, np.sqrt(np.where(age > 0, found, 1)), 0)
    return found[np.maximum(np.cumsum(present) - 1, 0)]


class TracedDecay:
    """What `ewm` gives when the rate of its decay is traced."""

    def __init__(self, call: Call, parameter: str) -> None:
        self._call = call.with_frozen_options(parameter).on(copied(call.table))
        self._parameter, self._real = parameter, self._call.run()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call.without_rule(f".{name}, with a traced decay,"), name)

    def mean(self) -> Any:
        def f(*args: Any, **kwargs: Any) -> Any:
            return self._call.f(*args, **kwargs).mean()

        return replace(self._call, f=f).by(self._mean)

    def _mean(self, call: Call) -> Any:
        result, table, found = call.run(), call.table, {}
        if call.get("times") is not None or result.shape != table.shape:
            call.decline()
        share = SHARES[self._parameter](call.get(self._parameter))
        guard_where((share > 0) & (share <= 1))  # or else pandas raises
        for j, series in enumerate(each_series(result)):
            x = column(table, j)
            if (present := present_in(x, is_window=True)).any():
                means = _running_mean(call, share, x[present], np.flatnonzero(present))
                latest = np.maximum(np.cumsum(present) - 1, 0)
                found[j] = np.where(np.isnan(numbers_in(series)), np.nan, means[latest])
        return filled(result, found, call.what, table)


def _running_mean(call: Call, share: Any, x: Any, rows: Any) -> Any:
    gaps = np.ones(len(rows)) if call.get("ignore_na") else np.diff(rows, prepend=rows[0] - 1.0)
    decay, is_first = (1 - share) ** gaps, rows == rows[0]
    if call.get("adjust", True):
        return _recur(decay, x) / _recur(decay, np.ones(len(x)))
    if np.any(gaps > 1):
        raise NoRule("a traced decay, gaps and adjust=False")
    return _recur(decay, np.where(is_first, x, share * x))
