"""How deeply an operation reads its operands, and what it gets in their place."""

import functools
import itertools
from typing import Any

import numpy as np

from pyjdiff._capture.members import has_users_method
from pyjdiff._capture.places import (
    MISSING,
    SLOTS,
    fetch,
    holds_options,
    is_atom,
    is_container,
    is_named,
    keys_of,
    put,
    rebuilt,
)
from pyjdiff._capture.state.attributes import attributes, class_attribute
from pyjdiff._capture.state.exposure import ITERATES
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.state.purity import is_pure_class, is_users_class
from pyjdiff._trace.subclasses import SubclassTracer
from pyjdiff._trace.tracer import Tracer

#: Operands with nothing to read. A plain array that hooked code holds is compared already.
INERT = frozenset((Tracer, SubclassTracer, np.ndarray, float, int, bool, np.float64, type(None)))

_ARRAY_METHODS = ("__array__", "__len__", "__float__", "__index__")


def runs_hooked(journal: Journal, value: Any, *names: str) -> bool:
    """Whether the first of these special methods that `value` has is the user's."""
    if not is_users_class(type(value)):
        return False
    members = (class_attribute(journal, type(value), name) for name in names)
    return has_users_method(next((member for member in members if member is not MISSING), None))


def for_special(journal: Journal, value: Any, *names: str) -> None:
    """An operation is about to call the first that `value` has, with hooks if it is the user's."""
    if type(value) not in INERT and not runs_hooked(journal, value, *names):
        journal.expose(value)


def for_truth(journal: Journal, value: Any) -> None:
    kind = type(value)
    if kind is Tracer:
        journal.scopes[-1].before_deciding(value)
    elif is_container(value):
        journal.measure(value)
    elif (
        kind not in INERT
        and not is_atom(value)
        and (hasattr(kind, "__bool__") or hasattr(kind, "__len__"))
    ):
        for_special(journal, value, "__bool__", "__len__")


def items(journal: Journal, values: Any, has_hooks: bool = False) -> Any:
    """For taking the items of `values`, without looking into them."""
    kind = type(values)
    if kind in INERT or is_atom(values):
        return journal.use_text(values)
    if is_container(values):
        return journal.view(values)
    journal.before_iterating(values)
    if is_users_class(kind):
        if hasattr(kind, "__next__") or not (
            has_hooks and runs_hooked(journal, values, "__iter__")
        ):
            journal.expose(values)
    elif journal.is_outside(values):
        if hasattr(kind, "__next__") or not (is_pure_class(kind) or hasattr(kind, "__array__")):
            journal.give_up(ITERATES)
        journal.expose(values)
    return values


def pairs(journal: Journal, values: Any) -> Any:
    """For making or updating a dict."""
    values = items(journal, values)
    if not hasattr(values, "keys"):
        return map(functools.partial(_pair, journal), values)
    if is_users_class(type(values)):
        journal.expose(class_attribute(journal, type(values), "keys"))
    return values


def _pair(journal: Journal, pair: Any) -> Any:
    if is_stream(pair := items(journal, pair)):
        pair = tuple(pair)
    if is_container(pair):
        journal.use_key((*itertools.islice(pair, 1),))
    return pair


def is_stream(value: Any) -> bool:
    """Whether it is an iterator or a view of Python's own, whose items show only as they come."""
    kind = type(value)
    is_lazy = hasattr(kind, "__next__") or kind.__name__.startswith(("dict_", "odict_"))
    return is_lazy and kind.__module__ in ("builtins", "itertools")


def exposed(journal: Journal, is_opaque: bool, value: Any, makes_text: bool = False) -> Any:
    """For code that may do anything with `value`."""
    if is_stream(value) and hasattr(value, "__next__") and not journal.is_outside(value):
        journal.before_iterating(value)
        return map(functools.partial(exposed, journal, is_opaque, makes_text=makes_text), value)
    journal.expose(value, is_opaque, makes_text)
    return value


def contents(journal: Journal, value: Any, is_ours: bool = False) -> Any:
    """For code that knows tracers, and reads but never changes the containers in `value`.

    If the code `is_ours`, it calls the user's functions with hooks and takes dataclasses apart.
    """
    kind = type(value)
    if kind in INERT or is_atom(value):
        return journal.use_text(value)
    if is_container(value):
        view, keys = journal.view(value), keys_of(value)
        found = [contents(journal, view[key], is_ours) for key in keys]
        is_same = all(item is value[key] for item, key in zip(found, keys))
        if not is_same and journal.is_outside(value):
            return journal.copy(rebuilt(value, found))
        return value if is_same else rebuilt(value, found)
    if not is_ours:
        return exposed(journal, False, value)
    if hasattr(kind, "__dataclass_fields__") or holds_options(kind):
        return _with_contents(journal, value)
    if is_users_class(kind) and not any(hasattr(kind, name) for name in _ARRAY_METHODS):
        return value
    if not (is_named(value) or kind is functools.partial):
        journal.expose(value)
    return value


def _with_contents(journal: Journal, instance: Any) -> Any:
    kind, table = type(instance), attributes(journal, instance)
    names = getattr(kind, "__dataclass_fields__", ())
    slots = [slot for name in names if type(slot := getattr(kind, name, None)) in SLOTS]
    in_slots = [contents(journal, journal.read(instance, slot), True) for slot in slots]
    in_table = contents(journal, table, True)
    if in_table is table and all(x is fetch(instance, s) for x, s in zip(in_slots, slots)):
        return instance
    copy = object.__new__(kind)
    for slot, value in zip(slots, in_slots):
        put(copy, slot, value)
    if table is not None:
        vars(copy).update(in_table)
    return journal.copy(copy)
