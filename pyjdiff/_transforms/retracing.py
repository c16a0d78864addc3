"""Why `jit` found no program for a call, in words that complete "because ..."."""

import re
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._base.libraries import library_type
from pyjdiff._base.source import describe, source_in
from pyjdiff._base.trees import Structure, fixed_attributes, paths
from pyjdiff._capture.places import is_atom, is_named
from pyjdiff._capture.state.guards import Check, what_changed
from pyjdiff._ir.picture.graph import argument_names

STALE = "what pjd.replace gives, the Julia code that it calls, or that code's state had changed"
READS_LOG = "another of its paths reads a log that this one had left out"
_MOST_CHANGES = 3


def stopped_by(error: Exception) -> str:
    """The compiled program has raised `error`."""
    first, _, lines = str(error).partition("\n")
    if not isinstance(error, GuardFailed):
        cause = f"its program raised {type(error).__name__}: {first}"
    elif step := re.match(r"a compiled loop stops at step (\d+)", first):
        cause = f"a compiled loop came to a step that Python must take, {step[1]} steps in"
    elif first.startswith("a value differs"):
        cause = "a value that Python had branched on, or taken as a constant, was different"
    else:
        cause = first
    return f"{cause}\n{describe(source)}" if (source := source_in(lines)) else cause


def _names(f: Callable[..., Any], count: int) -> list[str]:
    return [*argument_names(f, count), "kwargs"]


def _leaf_names(f: Callable[..., Any], signature: Any) -> list[str]:
    count, trees, *_ = signature
    return [path for name, tree in zip(_names(f, count), trees) for path in paths(tree, name)]


def new_state(f: Callable[..., Any], signature: Any, check: Check) -> str:
    return f"{what_changed(check, _leaf_names(f, signature))} had changed"


def new_signature(f: Callable[..., Any], old: Any, new: Any) -> str:
    """Each is the `signature` of a `Call`."""
    (old_count, old_trees, old_keys, _), (count, trees, keys, _) = old, new
    if old_count != count:
        return f"it had {count} positional argument(s), and {old_count} before"
    if len(old_trees) != len(trees):
        return "it had keyword arguments in one call, and none in the other"
    changes = [
        change
        for name, before, tree in zip(_names(f, count), old_trees, trees)
        if not _are_equal(before, tree)
        for change in _changes_of_structure(name, before, tree)
    ]
    changes = changes or [
        _change_of_leaf(path, before, key)
        for path, before, key in zip(_leaf_names(f, new), old_keys, keys)
        if not _are_equal(before, key)
    ]
    more = f"; and {len(changes) - _MOST_CHANGES} more" * (len(changes) > _MOST_CHANGES)
    return "; ".join(changes[:_MOST_CHANGES]) + more or "np.errstate had changed"


def _are_equal(a: Any, b: Any) -> bool:
    """As keys of a dict, so that no more of the user's `__eq__` runs than in a lookup."""
    return a in {b}


def _changes_of_structure(name: str, old: Structure, new: Structure) -> list[str]:
    before = dict(fixed_attributes(old, name))
    changes = [
        f"`{path}` changed from {_shown(before[path])} to {_shown(value)}"
        for path, value in fixed_attributes(new, name)
        if before.get(path, value) != value
    ]
    old_paths, new_paths = paths(old, name), paths(new, name)
    for verb, these, others in (("new", new_paths, old_paths), ("gone", old_paths, new_paths)):
        known = set(others)
        changes += [f"`{path}` was {verb}" for path in these if path not in known]
    return changes or [f"the containers in `{name}` changed in type or in order"]


def _change_of_leaf(path: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    before, after = _leaf(old), _leaf(new)
    if before != after:
        return f"`{path}` changed from {before} to {after}"
    if len(new) == 4:
        return f"the strides of `{path}` changed from {old[3]} to {new[3]}"
    return f"`{path}` was another {new[0].__name__}"


def _leaf(key: tuple[Any, ...]) -> str:
    """From what `Call` has for a generator, a table, a static value or a traced one."""
    if len(key) < 4:
        return _shown(key[1]) if len(key) == 3 else _one(key[0])
    kind, dtype, shape, _ = key
    if type(kind) is int:
        return f"{dtype}{list(shape)} on GPU {kind}"
    is_array = issubclass(kind, np.ndarray) or library_type(kind).is_bare
    return f"{dtype}{list(shape)}" if is_array else _one(kind)


def _shown(value: Any) -> str:
    if is_atom(value):
        return reprlib.repr(value)
    name = getattr(value, "__name__", None) if is_named(value) else None
    return name or _one(type(value))


def _one(kind: type) -> str:
    return f"{'an' if kind.__name__[0] in 'aeioAEIO' else 'a'} {kind.__name__}"
