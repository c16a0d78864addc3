"""Taking trees apart and putting them together again."""

from __future__ import annotations

import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from numpy import ndarray

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.limits import DEEPEST, refuse_depth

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
    if kind is ndarray:
        return None
    if kind is tuple or kind is list:
        return None, tree
    if kind in _DICTS:
        factory = getattr(tree, "default_factory", None)
        return (tuple(tree), factory, tuple(map(type, tree))), [
            tree[key] for key in _ordered(tree, kind)
        ]
    if tree is None:
        return None, ()
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return None, tree
    if hasattr(kind, "__dataclass_fields__"):
        return _open_dataclass(tree)
    return None


class _Attributes(NamedTuple):
    """Of a dataclass. Those that are not fields are fixed if they can be, and else children too."""

    fields: tuple[str, ...]
    extras: tuple[str, ...]
    fixed: tuple[tuple[str, type, Any], ...]


class Recipe:
    """As the detail of a structure: what makes an object that `flatten` takes for a leaf."""

    #: The attribute that each child is.
    names: tuple[str, ...] = ()

    def build(self, kind: type, children: list[Any]) -> Any:
        raise NotImplementedError


def _open_dataclass(tree: Any) -> tuple[_Attributes, list[Any]]:
    fields = tuple(field.name for field in dataclasses.fields(tree))
    others = {
        name: value
        for name, value in getattr(tree, "__dict__", {}).items()
        if name not in fields and type(getattr(type(tree), name, None)) is not cached_property
    }
    extras = tuple(name for name, value in others.items() if type(value) not in (int, bool, str))
    fixed = tuple((name, type(v), v) for name, v in others.items() if name not in extras)
    return _Attributes(fields, extras, fixed), [getattr(tree, name) for name in fields + extras]


def extra_attributes(structure: Structure) -> list[str]:
    """The attributes of dataclasses in a tree that hold leaves but are not fields."""
    if structure is None:
        return []
    kind, detail, children = structure
    found = []
    for child in filter(None, children):
        found += extra_attributes(child)
    if type(detail) is _Attributes:
        extras = zip(detail.extras, children[len(detail.fields) :])
        found += [f"{kind.__name__}.{name}" for name, child in extras if paths(child)]
    return found


def _build(kind: Any, detail: Any, children: list[Any]) -> Any:
    if kind is list:
        return children
    if isinstance(detail, Recipe):
        return detail.build(kind, children)
    if kind in _DICTS:
        keys, factory, _ = detail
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
    for name, child in zip(detail.fields + detail.extras, children):
        object.__setattr__(instance, name, child)
    for name, _, value in detail.fixed:
        object.__setattr__(instance, name, value)
    return instance


def flatten_into(tree: Any, leaves: list[Any], depth: int = 0) -> Structure:
    tree = tree.filled() if type(tree) is LazyList else tree
    opened = (None, tree) if type(tree) is tuple else _open(tree)
    if opened is None:
        leaves.append(tree)
        return None
    if (depth := depth + 1) > DEEPEST:
        refuse_depth()
    children: list[Structure] = []
    for child in opened[1]:
        if type(child) is ndarray:
            leaves.append(child)
            children.append(None)
        else:
            children.append(flatten_into(child, leaves, depth))
    return type(tree), opened[0], tuple(children)


def grafted(structure: Structure, subtrees: Iterator[Structure]) -> Structure:
    """`structure` with one of `subtrees` in place of each leaf."""
    if structure is None:
        return next(subtrees)
    return structure[0], structure[1], tuple([grafted(child, subtrees) for child in structure[2]])


def items_within(value: Any) -> Iterator[Any]:
    """What is neither a list, a tuple nor a dict, at any depth. Other trees are not entered."""
    if isinstance(value, (list, tuple, dict)):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from items_within(item)
    else:
        yield value


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, flatten_into(tree, leaves)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, detail, children = structure
    parts = []
    for child in children:
        parts.append(next(leaves) if child is None else unflatten(child, leaves))
    return tuple(parts) if kind is tuple else _build(kind, detail, parts)


def _labels(kind: Any, detail: Any, count: int) -> list[str]:
    if isinstance(detail, Recipe):
        return [f".{name}" if name else "" for name in detail.names]
    if kind in _DICTS:
        return [f"[{key!r}]" for key in _ordered(detail[0], kind)]
    names = detail.fields + detail.extras if detail else getattr(kind, "_fields", None)
    return [f".{name}" for name in names] if names else [f"[{i}]" for i in range(count)]


def paths(structure: Structure, prefix: str = "") -> list[str]:
    """How to reach each leaf, such as `['layers'][0].weight`."""
    if structure is None:
        return [prefix]
    kind, detail, children = structure
    labels = _labels(kind, detail, len(children))
    return [path for label, child in zip(labels, children) for path in paths(child, prefix + label)]


def fixed_attributes(structure: Structure, prefix: str) -> list[tuple[str, Any]]:
    """The path and the value of each attribute of a dataclass that is part of the structure."""
    if structure is None:
        return []
    kind, detail, children = structure
    own = detail.fixed if type(detail) is _Attributes else ()
    found = [(f"{prefix}.{name}", value) for name, _, value in own]
    for label, child in zip(_labels(kind, detail, len(children)), children):
        found += fixed_attributes(child, prefix + label)
    return found


def same_container(a: Structure, b: Structure) -> bool:
    """Whether the roots of two trees are alike, whatever the order of a dict's keys."""
    if a is None or b is None:
        return a is b
    return a[0] is b[0] and _labels(a[0], a[1], len(a[2])) == _labels(b[0], b[1], len(b[2]))


def matches(a: Structure, b: Structure) -> bool:
    return same_container(a, b) and (a is None or b is None or all(map(matches, a[2], b[2])))


def map_leaves(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    first, structure = flatten(tree)
    columns = [first]
    for other in rest:
        column, other_structure = flatten(other)
        if not matches(structure, other_structure):
            sketches = sketch(structure), sketch(other_structure)
            raise ValueError("the trees differ in structure: {} and {}".format(*sketches))
        columns.append(column)
    return unflatten(structure, iter(list(map(f, *columns))))


class _Verbatim(str):
    __repr__ = str.__str__


def sketch(structure: Structure, leaves: Iterable[str] | None = None) -> str:
    """The tree as text, with `*` for each leaf unless `leaves` describes them."""
    return repr(unflatten(structure, map(_Verbatim, leaves or itertools.repeat("*"))))
