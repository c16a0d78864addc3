"""Taking trees apart and putting them together again."""

from __future__ import annotations

import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

#: None for a leaf; otherwise the container's type, what else it takes to rebuild it, and children.
Structure = tuple[type, Any, tuple["Structure", ...]] | None

_DICTS = (dict, OrderedDict, defaultdict)


def _ordered(keys: Iterable[Any], kind: type) -> list[Any]:
    """Equal dicts have their leaves in the same order, however they were filled."""
    try:
        return list(keys) if kind is OrderedDict else sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def _open(tree: Any) -> tuple[Any, Iterable[Any]] | None:
    kind = type(tree)
    if kind is tuple or kind is list:
        return None, tree
    if kind in _DICTS:
        factory = getattr(tree, "default_factory", None)
        return (tuple(tree), factory), [tree[key] for key in _ordered(tree, kind)]
    if tree is None:
        return None, ()
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        return None, tree
    if hasattr(kind, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return names, [getattr(tree, name) for name in names]
    return None


def _build(kind: Any, detail: Any, children: list[Any]) -> Any:
    if kind is tuple:
        return tuple(children)
    if kind is list:
        return children
    if kind in _DICTS:
        keys, factory = detail
        values = dict(zip(_ordered(keys, kind), children))
        rebuilt = defaultdict(factory) if kind is defaultdict else kind()
        rebuilt.update((key, values[key]) for key in keys)
        return rebuilt
    if kind is type(None):
        return None
    if detail is None:
        return tuple.__new__(kind, children)
    # Not through __init__, which may check values that a gradient need not satisfy.
    instance = object.__new__(kind)
    for name, child in zip(detail, children):
        object.__setattr__(instance, name, child)
    return instance


def flatten_into(tree: Any, leaves: list[Any]) -> Structure:
    opened = _open(tree)
    if opened is None:
        leaves.append(tree)
        return None
    return type(tree), opened[0], tuple([flatten_into(child, leaves) for child in opened[1]])


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, flatten_into(tree, leaves)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, detail, children = structure
    return _build(kind, detail, [unflatten(child, leaves) for child in children])


def _labels(kind: Any, detail: Any, count: int) -> list[str]:
    if kind in _DICTS:
        return [f"[{key!r}]" for key in _ordered(detail[0], kind)]
    names = detail or getattr(kind, "_fields", None)
    return [f".{name}" for name in names] if names else [f"[{i}]" for i in range(count)]


def paths(structure: Structure, prefix: str = "") -> list[str]:
    """How to reach each leaf, such as `['layers'][0].weight`."""
    if structure is None:
        return [prefix]
    kind, detail, children = structure
    labels = _labels(kind, detail, len(children))
    return [path for label, child in zip(labels, children) for path in paths(child, prefix + label)]


def matches(a: Structure, b: Structure) -> bool:
    """Whether two trees have the same containers, whatever the order of their dicts' keys."""
    if a is None or b is None:
        return a is b
    return (
        a[0] is b[0]
        and _labels(a[0], a[1], len(a[2])) == _labels(b[0], b[1], len(b[2]))
        and all(map(matches, a[2], b[2]))
    )


class _Verbatim(str):
    __repr__ = str.__str__


def sketch(structure: Structure, leaves: Iterable[str] | None = None) -> str:
    """The tree as text, with `*` for each leaf unless `leaves` describes them."""
    return repr(unflatten(structure, map(_Verbatim, leaves or itertools.repeat("*"))))
