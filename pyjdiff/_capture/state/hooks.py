"""The journal's part of each hook. It comes first, and only when the tape has a journal."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._capture.functions import always_gets_hooks
from pyjdiff._capture.logged import note_item
from pyjdiff._capture.members import COMPARISONS, OPERATORS
from pyjdiff._capture.places import DICTS, MISSING, fetch, is_atom, is_container, is_key
from pyjdiff._capture.reach import BUFFERS
from pyjdiff._capture.rewriting import Name
from pyjdiff._capture.state import operands
from pyjdiff._capture.state.attributes import (
    class_attribute,
    read_attribute,
    store_attribute,
)
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.state.operands import INERT
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._numpy.stand_in_samples import as_index, as_operand
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer

Hook = Callable[[Any], Any]
Note = Callable[[Journal, Any], Any]


class _Handed:
    """Takes an owner's or a container's place for one lookup, whose result it holds."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattribute__(self, _: str) -> Any:
        return object.__getattribute__(self, "value")

    __getitem__ = __getattribute__


def _handed(journal: Journal, holder: Any, key: Any, name: Name) -> Any:
    if name.is_updated:
        return journal.accumulate(holder, key, name.text)
    return journal.read(holder, key)


def _global(journal: Journal, pair: tuple[Any, Name]) -> Any:
    value, name = pair
    journal.adopt(table := sys._getframe(2).f_globals)
    handed = _handed(journal, table, name.text, name)
    return value if handed is MISSING else handed


def _store_global(journal: Journal, pair: tuple[Any, Name]) -> Any:
    value, name = pair
    journal.adopt(table := sys._getframe(2).f_globals)
    journal.store(table, name.text, value, name.is_updated)
    return pair


def _cell(journal: Journal, triple: tuple[Any, Any, Name]) -> Any:
    return _handed(journal, triple[1], None, triple[2])


def _store_cell(journal: Journal, triple: tuple[Any, Any, Name]) -> Any:
    value, cell, name = triple
    journal.store(cell, None, value, name.is_updated)
    return value


def _new_cell(journal: Journal, cell: Any) -> Any:
    for scope in journal.scopes:
        scope.own_cells[id(cell)] = cell
    return cell


def _imported(journal: Journal, triple: tuple[Any, Any, Name]) -> Any:
    module, value, name = triple
    handed = read_attribute(journal, module, name.text)
    return module, value if handed is MISSING else handed, name


def _attribute(journal: Journal, pair: tuple[Any, Name]) -> Any:
    owner, name = pair
    handed = read_attribute(journal, owner, name.text, name.is_updated)
    return pair if handed is MISSING else (_Handed(handed), name)


def _store_attribute(journal: Journal, triple: tuple[Any, Any, Name]) -> Any:
    value, owner, name = triple
    store_attribute(journal, owner, name.text, value, name.is_updated)
    return triple


def _delete_attribute(journal: Journal, pair: tuple[Any, Name]) -> Any:
    store_attribute(journal, pair[0], pair[1].text, MISSING)
    return pair


def _key_of(container: Any, key: Any) -> Any:
    """The key of the one place that `container[key]` names, or MISSING."""
    if type(container) in DICTS:
        return key if is_key(key) else MISSING
    is_index = is_container(container) and issubclass(type(key), (int, np.integer))
    return int(key) if is_index and -len(container) <= key < len(container) else MISSING


def _positive(journal: Journal, container: Any, key: Any) -> Any:
    if type(container) in DICTS or key >= 0:
        return key
    journal.measure(container)
    return key + len(container)


def _index(journal: Journal, container: Any, key: Any) -> Any:
    may_be_mapped = type(key) in (Tracer, tuple) and type(container) in (Tracer, np.ndarray)
    return as_index(key) if may_be_mapped and journal.is_off_path else key


def _is_item_of_dict(journal: Journal, container: Any, key: Any) -> bool:
    """Whether a subclass of dict has the key, and leaves reading it to dict."""
    if not issubclass(kind := type(container), dict) or kind in DICTS or not is_key(key):
        return False
    is_plain = class_attribute(journal, kind, "__getitem__") is vars(dict)["__getitem__"]
    return is_plain and dict.__contains__(container, key)


def _use_index(journal: Journal, container: Any, key: Any) -> None:
    (journal.use_key if issubclass(type(container), dict) else journal.use_text)(key)


def _subscript(journal: Journal, pair: tuple[Any, Any], is_updated: bool = False) -> Any:
    container, key = pair
    _use_index(journal, container, key)
    if not is_updated and _is_item_of_dict(journal, container, key):
        return _Handed(journal.read(container, key)), key
    if not is_container(container):
        key = _index(journal, container, key)
        if operands.runs_hooked(journal, container, "__getitem__"):
            return pair
        if type(container) not in INERT:
            if not is_key(key) or is_updated or issubclass(type(container), BUFFERS):
                journal.expose(container)
            elif (handed := journal.look_up(container, operator.getitem, key)) is not MISSING:
                return _Handed(handed), key
        return container, operands.contents(journal, key)
    if (found := _key_of(container, key)) is MISSING:
        journal.expose(key)
        return journal.view(container), key
    found = _positive(journal, container, found)
    handed = _handed(journal, container, found, Name(found, is_updated))
    if handed is MISSING and (factory := getattr(container, "default_factory", None)):
        journal.expose(factory)
        journal.store(container, found, MISSING)
    return pair if handed is fetch(container, found) else (_Handed(handed), key)


def _store(journal: Journal, triple: tuple[Any, Any, Any], is_updated: bool = False) -> Any:
    value, container, key = triple
    _use_index(journal, container, key)
    if not is_container(container):
        if operands.runs_hooked(journal, container, "__setitem__"):
            return triple
        if type(container) not in INERT:
            journal.expose((container, value), is_opaque=not is_users_class(type(container)))
            return triple
        key = _index(journal, container, key)
        return operands.contents(journal, value), container, operands.contents(journal, key)
    if isinstance(container, tuple):
        return triple
    if (found := _key_of(container, key)) is MISSING:
        journal.alter(container)
        journal.expose(key)
        return (operands.items(journal, value) if type(key) is slice else value), container, key
    found = _positive(journal, container, found)
    journal.store(container, found, value, is_updated)
    return triple


def _delete(journal: Journal, pair: tuple[Any, Any]) -> Any:
    container, key = pair
    if type(container) is list or type(container) in DICTS:
        journal.measure(container)  # a missing key is an error
        journal.alter(container)
        journal.expose(key)
    elif not operands.runs_hooked(journal, container, "__delitem__"):
        journal.expose(pair)
    return pair


_SPECIAL = OPERATORS | {"__neg__", "__pos__", "__invert__"}


def _members(journal: Journal, cls: type, names: frozenset[str]) -> list[Any]:
    """Those that `cls` does not have from `object`."""
    own = {name for base in cls.__mro__[:-1] for name in names.intersection(vars(base))}
    return [class_attribute(journal, cls, name) for name in sorted(own)]


def _operand(journal: Journal, value: Any, other: Any) -> Any:
    """Of an operator, which has hooks if it is the user's."""
    kind = type(value)
    if kind in INERT or is_atom(value):
        return value
    if is_container(value):
        if is_container(other) or type(other) is int:  # it is joined or repeated
            value = journal.view(value)
        elif type(other) is str:
            return _formatted(journal, value)
        elif not is_users_class(type(other)):
            return operands.contents(journal, value)
    if not is_users_class(kind):
        if not is_container(value):
            journal.expose((value, other))
        return value
    members = _members(journal, kind, _SPECIAL)
    is_array = isinstance(other, np.ndarray | np.generic) and (
        hasattr(kind, "__array__") or not members
    )
    is_count = type(other) in (list, tuple) and hasattr(kind, "__index__")
    is_hooked = not (is_array or is_count or type(other) is str) and all(
        map(always_gets_hooks, members)
    )
    if not (is_container(value) or is_hooked):
        journal.expose(value)
    return value


def _arithmetic(journal: Journal, pair: tuple[Any, Any]) -> Any:
    left, right = pair
    if type(left) in INERT and type(right) in INERT:
        return (as_operand(left), as_operand(right)) if journal.is_off_path else pair
    return _operand(journal, left, right), _operand(journal, right, left)


def _update(journal: Journal, pair: tuple[Any, Any]) -> Any:
    left, right = pair
    if type(left) is list or type(left) in DICTS:
        journal.alter(left)
        return left, (operands.items if type(left) is list else operands.pairs)(journal, right)
    if type(left) is Tracer and left._node.tape.mode.branches is not None:
        left._node.tape.mode.branches.check_unshared(left)
    return _arithmetic(journal, pair)


def _is_equal_only_to_itself(value: Any) -> bool:
    names = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
    return value is None or all(getattr(type(value), x) is getattr(object, x) for x in names)


def _comparison(journal: Journal, pair: tuple[Any, Any]) -> Any:
    if type(pair[0]) in INERT and type(pair[1]) in INERT:
        return pair
    if all(map(_is_equal_only_to_itself, pair)):
        return _identity(journal, pair)
    if all(_is_compared_with_hooks(journal, value) for value in pair):
        return pair
    return operands.contents(journal, pair[0]), operands.contents(journal, pair[1])


def _is_compared_with_hooks(journal: Journal, value: Any) -> bool:
    if is_atom(value):
        return not (isinstance(value, np.generic) or journal.may_show_float(value))
    members = _members(journal, type(value), COMPARISONS) if is_users_class(type(value)) else ()
    return bool(members) and all(map(always_gets_hooks, members))


def _membership(journal: Journal, pair: tuple[Any, Any]) -> Any:
    item, container = pair
    if type(container) in DICTS and is_key(journal.use_key(item)):
        journal.read(container, item)
    elif not operands.runs_hooked(journal, container, "__contains__"):
        journal.expose(pair)
    return pair


def _identity(journal: Journal, pair: tuple[Any, Any]) -> Any:
    if CURRENT.tape is not None and CURRENT.tape.mode.branches is not None:
        pair = CURRENT.tape.mode.branches.identified(*pair)
    if not any(is_atom(x) or type(x) is Tracer for x in pair):
        for value in pair:
            journal.identify(value)
    return pair


def _iterated(journal: Journal, values: Any) -> Any:
    return operands.items(journal, values, has_hooks=True)


def _consumed(journal: Journal, value: Any) -> Any:
    operands.for_truth(journal, value)
    return value


def _signed(journal: Journal, value: Any) -> Any:
    _operand(journal, value, None)
    return value


def _tested(journal: Journal, value: Any) -> Any:
    """The truth of a value that stays on the stack, and so has no hooks."""
    if operands.runs_hooked(journal, value, "__bool__", "__len__"):
        journal.expose(value)
    return _consumed(journal, value)


def _entered(journal: Journal, value: Any) -> Any:
    """A library's context manager, such as a lock, changes no result."""
    is_hooked = all(operands.runs_hooked(journal, value, x) for x in ("__enter__", "__exit__"))
    return _exposed(journal, value) if is_users_class(type(value)) and not is_hooked else value


def _exposed(journal: Journal, value: Any) -> Any:
    journal.expose(value)
    return value


def _keyed(journal: Journal, key: Any) -> Any:
    """Of a dict or a set in the making. Its text decides nothing until it is looked up."""
    if type(key) is not str:
        journal.use_key(key)
    return key


def _raised(journal: Journal, error: Any) -> Any:
    """Python makes an instance of a class."""
    return _exposed(journal, error) if issubclass(type(error), type) else error


def _formatted(journal: Journal, value: Any) -> Any:
    journal.expose(value, makes_text=True)
    return value


def _noting(note: Note, then: Hook) -> Hook:
    def hook(values: Any) -> Any:
        if (tape := CURRENT.tape) is not None and tape.journal is not None:
            values = note(tape.journal, values)
        return then(values)

    return hook


def _or_first(note: Note) -> Hook:
    def hook(values: Any) -> Any:
        if (tape := CURRENT.tape) is not None and tape.journal is not None:
            return note(tape.journal, values)
        return values[0]

    return hook


def with_journal(hooks: dict[str, Hook]) -> dict[str, Hook]:
    """The hook for each kind of instruction in `rewriting`, given those that need no journal."""

    def same(value: Any) -> Any:
        return value

    def attribute(pair: tuple[Any, Name]) -> Any:
        return pair[0] if type(pair[0]) is _Handed else hooks["attribute"](pair[0])

    def subscript(pair: tuple[Any, Any]) -> Any:
        return pair[::-1] if type(pair[0]) is _Handed else hooks["subscript"](pair)

    def store_attribute(triple: tuple[Any, Any, Name]) -> Any:
        return hooks["store_attribute"]((*triple[:2], triple[2].text))

    def store_global(pair: tuple[Any, Name]) -> Any:
        note_item(sys._getframe(2).f_globals, pair[1].text, hooks["stored"](pair[0]))
        return pair[0]

    def delete(pair: tuple[Any, Any]) -> Any:
        return pair[1], hooks["deleting_item"](pair[0])

    notes: dict[str, tuple[Note, Hook]] = {
        "arithmetic": (_arithmetic, hooks["arithmetic"]),
        "attribute": (_attribute, attribute),
        "comparison": (_comparison, hooks["comparison"]),
        "consumed": (_consumed, hooks["consumed"]),
        "delete": (_delete, delete),
        "delete_attribute": (_delete_attribute, lambda pair: hooks["deleting_attribute"](pair[0])),
        "entered": (_entered, hooks["entered"]),
        "formatted": (_formatted, hooks["formatted"]),
        "identity": (_identity, lambda pair: pair[::-1]),
        "imported": (_imported, lambda triple: triple[::-1]),
        "iterable": (_iterated, hooks["iterable"]),
        "keyed": (_keyed, same),
        "matched": (_exposed, hooks["delegate"]),
        "membership": (_membership, hooks["membership"]),
        "merged": (operands.items, hooks["delegate"]),
        "new_cell": (_new_cell, same),
        "raised": (_raised, same),
        "signed": (_signed, hooks["consumed"]),
        "store": (_store, hooks["store"]),
        "store_attribute": (_store_attribute, store_attribute),
        "store_global": (_store_global, store_global),
        "store_updated": (lambda journal, x: _store(journal, x, True), hooks["store"]),
        "subscript": (_subscript, subscript),
        "subscript_updated": (lambda journal, x: _subscript(journal, x, True), subscript),
        "tested": (_tested, hooks["operand"]),
        "unpacked": (_iterated, hooks["consumed"]),
        "update": (_update, hooks["update"]),
        "yielded_from": (operands.items, hooks["operand"]),
    }
    variables: dict[str, Note] = {"global": _global, "cell": _cell, "store_cell": _store_cell}
    return (
        hooks
        | {name: _noting(*pair) for name, pair in notes.items()}
        | {name: _or_first(note) for name, note in variables.items()}
    )
