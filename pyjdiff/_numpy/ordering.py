"""The order that sorts an array, by one key or several, and partial sorting.

NumPy defines neither the order of equal elements in its default sort, nor that within the parts of
a partition. `jit` must return what the function would, so there its program asks NumPy.
"""

from typing import Any

import numpy as np

from pyjdiff._ir.host import HostFunction
from pyjdiff._ir.program import IR, ZERO, type_of
from pyjdiff._numpy.arguments import holds
from pyjdiff._numpy.containers import holds_tracer
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import rehearsed
from pyjdiff._numpy.handlers import Array, implements
from pyjdiff._numpy.host_calls import may_call_python
from pyjdiff._numpy.selection import stable_order, take_along_axis, with_axis
from pyjdiff._numpy.shapes import static
from pyjdiff._trace.devices import may_be_on_device
from pyjdiff._trace.tape import bind, bind_known
from pyjdiff._trace.tracer import Tracer, node_of, peek, wrap


class _OrderByNumPy(HostFunction):
    """A statement that calls NumPy for the order of an array, with constant options."""

    def __init__(self, f: Any, *options: Any) -> None:
        super().__init__(f"numpy.{f.__name__}", (f.__name__, options))
        self._f, self._options = f, options

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        return [self._f(operands[0], *self._options)]

    def of(self, a: Tracer) -> Array:
        keys = node_of(a)
        results = tuple(self.run("host", [], [keys.value]))
        keys = bind("stop_gradient", (keys,)) if keys.dtype.kind in "fc" else keys
        packed = bind_known(
            "host", (keys,), results, self, IR((), ZERO, type_of(results)), 0, False
        )
        return wrap(bind("getindex", (packed,), 0))


def _can_ask_numpy(a: Array) -> bool:
    """Not for each step of a loop or each member of a batch."""
    if type(a) is not Tracer or not a.size or not may_call_python():
        return False
    tape = node_of(a).tape
    is_once = tape.mode.body is None and not tape.mapped_regions & tape.open_regions
    return tape.replayed and is_once


@implements(np.argsort, direct=True, always=True, complex=True)
def _argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Array:
    axis, options = static(axis), {"kind": kind, "order": order, "stable": static(stable)}
    stably = {"order": order, "stable": True}  # as a sort on a device always is
    if not holds_tracer(a):
        return np.argsort(a, axis, **(stably if may_be_on_device() else options))
    np.argsort([], **options)  # it raises for options that make no sense
    keys = as_array(a)
    if not (may_be_on_device() or (type(keys) is Tracer and node_of(keys).tape.replayed)):
        return np.argsort(peek(keys), axis, **options)
    ranked = rehearsed(np.argsort, lambda a, axis, **_: stable_order(a, axis), (keys, axis), stably)
    if stable or str(kind).lower()[0] in "sm" or not _can_ask_numpy(keys):
        return ranked
    keys, axis = with_axis(keys, axis)
    ordered = np.moveaxis(take_along_axis(keys, ranked, axis), axis, 0)
    if holds(ordered[:-1] < ordered[1:]):
        return ranked
    return _OrderByNumPy(np.argsort, axis, kind).of(keys)


@implements(np.lexsort, complex=True)
def lexsort(keys: Any, axis: Any = -1) -> Array:
    first, *others = [as_array(key) for key in keys]
    if not first.ndim:
        return None
    order = np.argsort(first, axis, stable=True)
    for key in others:
        ranks = np.argsort(take_along_axis(key, order, axis), axis, stable=True)
        order = take_along_axis(order, ranks, axis)
    return order


def _arranged_like(ordered: Array, partitioned: Any, axis: int) -> Array:
    """The sorted lanes `ordered`, with each rank where it is in NumPy's `partitioned`.

    That is its order for the present values, and it partitions any others too.
    """
    ranks = np.argsort(np.argsort(partitioned, axis, stable=True), axis, stable=True)
    return take_along_axis(ordered, ranks, axis)


def _ranks(kth: Any) -> tuple[int, ...]:
    return tuple(np.ravel(static(kth)).tolist())


def _sources_of_partition(a: Any, kth: Any, axis: int) -> Any:
    """Where each element of the partition comes from. `argpartition` has another order."""
    return _arranged_like(np.argsort(a, axis, stable=True), np.partition(a, kth, axis), axis)


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    a, axis = with_axis(a, axis)
    if _can_ask_numpy(a):
        places = _OrderByNumPy(_sources_of_partition, _ranks(kth), axis).of(a)
        return take_along_axis(a, places, axis)
    return _arranged_like(np.sort(a, axis), np.partition(peek(a), static(kth), axis), axis)


@implements(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    a, axis = with_axis(a, axis)
    if _can_ask_numpy(a):
        return _OrderByNumPy(np.argpartition, _ranks(kth), axis).of(a)
    partitioned = np.take_along_axis(peek(a), np.argpartition(peek(a), static(kth), axis), axis)
    return _arranged_like(np.argsort(a, axis, stable=True), partitioned, axis)
