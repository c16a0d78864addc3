"""Instances of subclasses of ndarray, as the arguments and the results of a compiled function.

Each is opened into its bare array and its attributes, and is made again from them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pyjdiff._base.libraries import library_type
from pyjdiff._base.trees import Recipe, Structure, flatten, grafted
from pyjdiff._capture.places import is_atom, same
from pyjdiff._capture.walking import parts_of, walk
from pyjdiff._ir.program import DTYPES
from pyjdiff._trace.subclasses import (
    array_of,
    attributes_of,
    class_of,
    is_instance,
    is_subclass,
    new_instance,
    note_read,
)
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, is_live, lift


@dataclass(frozen=True)
class _Instance(Recipe):
    names: tuple[str, ...]

    def build(self, kind: type, children: list[Any]) -> Any:
        array, *attributes = children
        if type(array) is not np.ndarray and type(array) is not Tracer:  # in a sketch of the tree
            return array
        return new_instance(kind, array, dict(zip(self.names[1:], attributes)))


class _Constant(Recipe):
    """An attribute that stays the very object, such as a unit or `np.ma.nomask`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def build(self, kind: type, children: list[Any]) -> Any:
        return self.value

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Constant and same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


def _opened(
    leaves: list[Any], structure: Structure, is_constant: Callable[[Any], bool], within: Any = ()
) -> tuple[list[Any], Structure]:
    """`within` has the ids of the instances of whose attributes these are the leaves."""
    found: list[Any] = []
    subtrees: list[Structure] = []
    for leaf in leaves:
        if is_instance(leaf) and id(leaf) not in within and array_of(leaf).dtype in DTYPES:
            note_read(leaf)
            attributes = attributes_of(instance := lift(leaf))
            inner = _opened(*flatten(tuple(attributes.values())), is_constant, (*within, id(leaf)))
            assert inner[1] is not None
            found += [array_of(instance), *inner[0]]
            subtrees.append((class_of(leaf), _Instance(("", *attributes)), (None, *inner[1][2])))
        elif within and is_constant(leaf):
            subtrees.append((object, _Constant(leaf), ()))
        else:
            found.append(leaf)
            subtrees.append(None)
    return found, grafted(structure, iter(subtrees))


def open_argument(leaves: list[Any], start: int, structure: Structure) -> Structure:
    """For the argument whose leaves are those from `start` on, which are replaced."""
    if any(map(is_subclass, set(map(type, leaves[start:])))):
        leaves[start:], structure = _opened(leaves[start:], structure, is_atom)
    return structure


def _is_fixed(value: Any) -> bool:
    """Whether a later call may return this very attribute again."""
    if type(value) is Tracer or (type(value) is np.ndarray and value.dtype in DTYPES):
        return False
    for part in walk(pending := [value]):
        if is_live(part):
            return False
        if not issubclass(type(part), (type, ModuleType, Tracer)):
            pending += (part.__closure__,) if type(part) is FunctionType else parts_of(part)
    if CURRENT.tape is not None and CURRENT.tape.journal is not None:
        CURRENT.tape.journal.identify(value)
    return True


def open_result(result: Any) -> tuple[list[Any], Structure]:
    leaves, structure = flatten(result)
    if any(parts := [library_type(type(leaf)).opened(leaf) for leaf in leaves]):
        leaves = [x for leaf, part in zip(leaves, parts) for x in (part[2] if part else [leaf])]
        subtrees = (part and (part[0], part[1], (None,) * len(part[2])) for part in parts)
        structure = grafted(structure, subtrees)
    if not any(map(is_instance, leaves)):
        return leaves, structure
    return _opened(leaves, structure, _is_fixed)


def watch_attributes(arguments: Any) -> Callable[[], bool]:
    """What tells whether the instances among `arguments` have been given other attributes."""
    before = [(x, attributes_of(x)) for x in flatten(arguments)[0] if is_instance(x)]

    def has_changed(old: dict[str, Any], new: dict[str, Any]) -> bool:
        # A private attribute that had no value is a cache, as a masked array's fill value is.
        names = [n for n in old | new if old.get(n) is not None or not n.startswith("_")]
        return not all(same(old.get(name), new.get(name)) for name in names)

    return lambda: any(has_changed(old, attributes_of(x)) for x, old in before)
