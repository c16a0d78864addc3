"""`vmap`: trace one member of a batch, and have Julia turn that into a program for all of them."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pyjdiff._base.errors import DifferentiationError, GuardFailed, check_callable, explain, name_of
from pyjdiff._base.libraries import library_type
from pyjdiff._base.trees import Structure, flatten, paths, same_container, sketch, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._ir.program import TupleType, leaf_types
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.foreign_data import Float16Data, is_data
from pyjdiff._numpy.overrides import is_foreign
from pyjdiff._trace.aliases import Copies
from pyjdiff._trace.scopes import Region, Scope
from pyjdiff._trace.session import current_or_new_tape, output_value, plain_results, results_of
from pyjdiff._trace.tape import Batch, Node, Tape, bind
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, lift, wrap
from pyjdiff._trace.views import sample_row
from pyjdiff._transforms.control.bodies import without_state
from pyjdiff._transforms.control.branches.splitting import with_branches
from pyjdiff._transforms.control.subprograms import Body
from pyjdiff._transforms.devices import follows_devices
from pyjdiff._transforms.running.binding import bind_unless_endless

Function = Callable[..., Any]


def _axis_of_each_leaf(axes: Any, structure: Structure, name: str) -> list[int | None]:
    """`axes` is the top of the tree `structure`, with an axis or None for each whole subtree."""

    def spread(given: Structure, found: Iterator[Any], tree: Structure) -> list[int | None]:
        if given is None or given[0] is type(None):
            return [None if given else operator.index(next(found))] * len(paths(tree))
        if tree is None or not same_container(given, tree):
            cause = f"{name} is {axes}, which does not fit {sketch(structure)}."
            raise ValueError(explain(cause, "Give an axis or None for each part."))
        return [axis for pair in zip(given[2], tree[2]) for axis in spread(pair[0], found, pair[1])]

    leaves, given = flatten(axes)
    return spread(given, iter(leaves), structure)


def _check_bare(leaf: Any, name: str) -> None:
    """A member is an array, and would have lost the unit."""
    if is_foreign(leaf) and not library_type(type(leaf)).is_bare:
        cause = f"{name} is a {type(leaf).__name__}, whose arithmetic its members would not have."
        raise TypeError(explain(cause, "Map over its numbers, and wrap them inside the function."))


def _batch_size(batches: list[Any], names: list[str]) -> int:
    sizes = {len(batch): name for batch, name in zip(batches, names)}
    if len(sizes) != 1:
        found = ", ".join(f"{name} has {size}" for size, name in sizes.items()) or "there are none"
        cause = f"vmap needs mapped axes of one size, but {found}."
        raise ValueError(explain(cause, "Check in_axes."))
    return next(iter(sizes))


def _map_over(
    tape: Tape, f: Function, batches: list[Node], size: int
) -> tuple[list[Any], list[bool], Structure]:
    """The leaves of `f(members)` for the whole batch, which of them vary, and their structure."""
    positions = np.broadcast_to(np.int64(0), size) if tape.mode.shapes_only else np.arange(size)
    batches = [*batches, tape.record("iota", [], (size,), positions)]
    firsts, was_replayed = [sample_row(batch, 0) for batch in batches], tape.replayed
    varies: list[bool] = []

    def trace() -> Body:
        with Region(tape, firsts, mapped=True, made_up=size == 0) as region:
            kinds = [ARRAY if x.ndim else NUMPY_SCALAR for x in region.inputs[:-1]]
            batch = Batch(region.bit, size, region.inputs[-1], was_replayed)
            with Scope().open(tape, batches=(*tape.mode.batches, batch)):
                result = with_branches(tape, f, lambda: f(list(map(wrap, region.inputs, kinds))))
            leaves, structure = flatten(result)
            nodes = [tape.read(output_value(f, leaf)) for leaf in leaves]
            varies[:] = [bool(node.regions & region.bit) for node in nodes]
            program, captures = region.extract(tape.read(bind("tuple", nodes)))
        return Body(program, len(firsts), captures, structure, [], [])

    body = without_state(tape, f, "vmap", trace, may_not_run=size == 0, is_sealed=False)
    program, captures, structure = body.program, body.captures, body.structure
    types = [t._replace(shape=(size, *t.shape)) for t in leaf_types(program.output_type)]
    try:
        inputs, result = [*batches, *captures], TupleType(tuple(types))
        packed = bind_unless_endless("batch", inputs, result, program, len(batches), size)
    except GuardFailed as failure:
        message = f"{name_of(f)} would raise an error for a member of the batch: {failure}"
        raise DifferentiationError(message) from None
    return list(results_of(packed)), varies, structure


def _place(batch: Any, axis: int | None, varies: bool, name: str) -> Any:
    if axis is not None:
        return np.moveaxis(batch, 0, normalize_axis_index(axis, batch.ndim, f"out_axes for {name}"))
    if varies or len(batch) == 0:
        cause = f"out_axes is None for {name}, which depends on the mapped arguments."
        raise ValueError(explain(cause, "Give it an axis."))
    return batch[0]


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Return a function that applies `f` to each member of a batch, as one program.

    `in_axes` is the batch axis of every argument, or a tuple with an entry for each. An entry is an
    axis, None for an argument that all members share, or a tree of those. Keyword arguments are
    mapped along axis 0. `out_axes` says in the same way where the batch axis goes in the result.

    >>> def error(w, x):
    ...     return (w * x - 1) ** 2
    >>> pjd.vmap(pjd.grad(error), in_axes=(None, 0))(2.0, np.array([1.0, 2.0]))
    array([ 2., 12.])

    A value that differs between the members is called *mapped*. `f` is traced on the first member
    alone. It may branch on a mapped value: both sides are traced, and each member takes its own.
    See `docs/reference/loops.md#branches-under-vmap`.

    >>> pjd.vmap(lambda v: np.sqrt(v) if v > 0 else v * v)(np.array([9.0, -3.0]))
    array([3., 9.])

    Anything else that could differ between the members is refused:

    - a size or a boolean index that comes from a mapped value;
    - random draws, other than the dropout of `pjd.nn`;
    - changing Python state that `f` also reads, as described under `scan`;
    - using a mapped value that `f` stored and did not return.

    A write into a mapped argument changes only a copy. Every member finds an outside array as it
    was before the call, and mapped values that were written into it are undone afterwards. So a
    work array is safe, but a total has to be returned and then summed.
    """
    check_callable(f, "vmap")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(f, updated=())
    @follows_devices
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        assert structure is not None
        names = [*paths(structure[2][0], "args"), *paths(structure[2][1], "kwargs")]
        axes = _axis_of_each_leaf(in_axes, structure[2][0], "in_axes")
        axes += [0] * (len(leaves) - len(axes))
        chosen = {i: axis for i, axis in enumerate(axes) if axis is not None}

        @functools.wraps(f, updated=())
        def of_members(members: list[Any]) -> Any:
            replaced = dict(zip(chosen, members))
            given = unflatten(structure, (replaced.get(i, x) for i, x in enumerate(leaves)))
            with Copies(tape, zip(members, arrays, (batch.value for batch in batches))):
                return intercept(f)(*given[0], **given[1])

        with current_or_new_tape((args, kwargs)) as (tape, outermost):
            arrays = []
            for i, axis in chosen.items():
                if is_data(leaves[i]) and type(leaves[i]) is not Float16Data:
                    leaves[i] = leaves[i].as_numpy()  # a tensor under `jit`
                _check_bare(leaves[i], names[i])
                array = as_array(lift(leaves[i]))
                axis = normalize_axis_index(axis, array.ndim, f"in_axes for {names[i]}")
                arrays.append(np.moveaxis(array, axis, 0))
            size = _batch_size(arrays, [names[i] for i in chosen])
            batches = [tape.detached(tape.read(operand(array))) for array in arrays]
            outputs, varies, result = _map_over(tape, of_members, batches, size)
            placed = _axis_of_each_leaf(out_axes, result, "out_axes")
            tree = unflatten(result, map(_place, outputs, placed, varies, paths(result, "result")))
            return plain_results(tree) if outermost else tree

    return mapped
