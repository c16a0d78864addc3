"""Tables as arguments: their floats go in as one array, and the function gets a table again."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain, name_of
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.labelled import has_tables
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._trace.labels import Floats, digest, floats_of
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import freeze, is_live

Function = Callable[..., Any]


def _named_after(f: Function, call: Function, *more: Any) -> Function:
    return functools.update_wrapper(functools.partial(call, f, *more), f, updated=())


class Differentiated:
    """The call `f(*args)`, with an array for each table among the arguments at `positions`."""

    def __init__(self, f: Function, args: tuple[Any, ...], positions: Sequence[int]) -> None:
        self._tables: dict[int, Floats] = {}
        if all(type(args[i]) is np.ndarray for i in positions):
            return
        leaves, structure = flatten([args[i] for i in positions])
        self._tables = {i: found for i, x in enumerate(leaves) if (found := floats_of(x))}
        if not self._tables:
            return
        if not all(found.is_all for found in self._tables.values()):
            cause = f"{name_of(f)} is differentiated in a table that holds more than floats."
            raise TypeError(explain(cause, "Pass its other columns as another argument."))
        arrays = [self._tables[i].numbers if i in self._tables else x for i, x in enumerate(leaves)]
        self.args = _replaced(args, positions, unflatten(structure, iter(arrays)))

        def call(f: Function, /, *args: Any, **kwargs: Any) -> Any:
            tables = self._with_labels([args[i] for i in positions])
            return intercept(f)(*_replaced(args, positions, tables), **kwargs)

        self.f = _named_after(f, reads_only((), call))

    def __bool__(self) -> bool:
        return bool(self._tables)

    def _with_labels(self, tree: Any) -> Any:
        leaves, structure = flatten(tree)
        for i, found in self._tables.items():
            leaves[i] = found.rebuild(leaves[i])
        return unflatten(structure, iter(leaves))

    def labelled(self, result: Any, position: int | None) -> Any:
        """`result`, with labels on the gradients, which are all of it or at that `position`."""
        if position is None:
            return self._with_labels(result)
        return _replaced(result, [position], [self._with_labels(result[position])])


def _replaced(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> Any:
    changed = dict(zip(positions, new))
    return tuple(changed.get(i, item) for i, item in enumerate(items))


class _Rest:
    """All of a table but its floats. As a leaf of a signature it is compared by its contents."""

    def __init__(self, table: Any, floats: Floats) -> None:
        self.table, self.floats, self._key = table, floats, floats.rest()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Rest and self._key == other._key


@dataclass
class _Opened:
    numbers: Any
    rest: _Rest


@dataclass
class TableArguments:
    """For `jit`, to which a table is a constant until one comes with the same labels again."""

    are_inputs: bool = False
    _contents: dict[tuple[int, Hashable], bytes | None] = field(default_factory=dict)

    def have_new_numbers(self, leaves: Sequence[Any]) -> bool:
        """Whether this call is the first to show that their floats should be inputs."""
        if self.are_inputs or not has_tables():
            return False
        found = {(i, x.rest()): leaf for i, leaf in enumerate(leaves) if (x := floats_of(leaf))}
        contents = {key: digest(table) for key, table in found.items()}
        before, self._contents = self._contents, contents
        return any(before.get(key, x) != x for key, x in contents.items())


def opened(args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int]) -> Any:
    """The arguments for a function that is `closing`."""

    def open_all(tree: Any) -> Any:
        leaves, structure = flatten(tree)
        found = list(map(floats_of, leaves))
        parts = (
            _Opened(x.numbers, _Rest(leaf, x)) if x else leaf for leaf, x in zip(leaves, found)
        )
        return unflatten(structure, parts) if any(found) else tree

    return tuple(x if i in static else open_all(x) for i, x in enumerate(args)), open_all(kwargs)


class _Refusals:
    #: Whether the function was refused with traced tables. It may not be with constant ones.
    has_any = False


def closing(f: Function) -> Function:
    """`f`, for arguments that are `opened`."""
    return _named_after(f, _call_with_tables, _Refusals())


@functools.partial(reads_only, ())
def _call_with_tables(f: Function, refusals: _Refusals, /, *args: Any, **kwargs: Any) -> Any:
    originals: list[tuple[Any, bytes | None]] = []

    def table_for(part: _Opened) -> Any:
        if not is_live(part.numbers):  # it runs uncompiled
            return part.rest.table
        if refusals.has_any:
            freeze(part.numbers, name_of(f))
            part.numbers._node.tape.journal.adopt(part.rest.table)
            return part.rest.table
        originals.append((part.rest.table, digest(part.rest.table)))
        return part.rest.floats.stand_in(part.numbers)

    def closed(tree: Any) -> Any:
        leaves, structure = flatten(tree)
        if _Rest not in map(type, leaves):
            return tree
        parts = iter(leaves)

        def build(node: Any) -> Any:
            if node is not None and node[0] is _Opened:
                return table_for(unflatten(node, parts))
            if node is None:
                return next(parts)
            children = [build(child) for child in node[2]]
            return unflatten((node[0], node[1], (None,) * len(children)), iter(children))

        return build(structure)

    try:
        result = intercept(f)(*map(closed, args), **closed(kwargs))
    except Exception:
        if originals and (tape := CURRENT.tape) is not None and tape.refusal is not None:
            refusals.has_any = True
            tape.journal.scopes[-1].do_without_stand_ins()
        raise
    if any(digest(table) != before for table, before in originals):
        refuse(f"{name_of(f)} changes an argument by another name.", "Call it without jit.")
    return result
