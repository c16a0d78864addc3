"""The hook for each kind of instruction: that of `operands`, and what else sees the values."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import BitGenerator

from pyjdiff._base.libraries import library_type
from pyjdiff._capture import logged, operands, unhooked
from pyjdiff._capture.callees import callee
from pyjdiff._capture.draws import forbid_replay
from pyjdiff._capture.implicit_calls import shown_with_hooks
from pyjdiff._capture.labelled import TABLES, accessed, has_tables, takes_over, with_labels
from pyjdiff._capture.members import forget_classes
from pyjdiff._capture.objects import Owner, has_replacements, manager_for, proxy_for
from pyjdiff._capture.reach import ATOMS, INERT
from pyjdiff._capture.rewriting import Name, install_hooks
from pyjdiff._capture.sharing import share
from pyjdiff._capture.showing import Shown
from pyjdiff._capture.state.hooks import with_journal
from pyjdiff._capture.state.purity import is_python_class
from pyjdiff._capture.unhooked import before_converting, before_using
from pyjdiff._capture.watching import notice
from pyjdiff._numpy.containers import holds_tracer, lift_all
from pyjdiff._trace.devices import has_devices
from pyjdiff._trace.labels import LABELS, labelled_type
from pyjdiff._trace.mirrors import mirrored
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.tape import CURRENT, HIDING
from pyjdiff._trace.tracer import ARRAY, Tracer, lift

Pair = tuple[Any, Any]

#: Operands whose own methods do all that is needed.
_SELF_SUFFICIENT = frozenset((Tracer, float, int))
_INDEXED_AS_IT_IS = frozenset((Tracer, tuple, list, dict))
#: The same as long as no array has been written into.
_PLAIN_NUMBERS = _SELF_SUFFICIENT | {np.ndarray, np.float64, np.float32}


def operand(value: Any) -> Any:
    before_using(value)
    return lift(notice(value))


def consumed(value: Any) -> Any:
    if LABELS and id(value) in LABELS:
        return with_labels(value)
    return proxy_for(operand(value))


def formatted(value: Any) -> Any:
    tape = CURRENT.tape
    if (proxy := shown_with_hooks(value)) is not value:
        return proxy
    if tape is None or not tape.promotions or type(value) in INERT:
        return operand(value)
    return Shown(lift(notice(value)))


def delegate(value: Any) -> Any:
    before_using(notice(value))
    return value


def iterable(values: Any) -> Any:
    if LABELS and id(values) in LABELS:
        return iter(with_labels(values))
    if (table := accessed(values)) is not None:
        return iter(table)
    return operands.iterable(unhooked.checked_items(notice(values)))


def attribute(owner: Any) -> Any:
    if type(owner) is ModuleType and not has_devices():
        return owner
    if type(owner) is Tracer:
        return (
            labelled_type(owner).owner(owner)
            if LABELS and id(owner) in LABELS
            else operands.attribute(owner)
        )
    if issubclass(type(owner), BitGenerator) and CURRENT.tape is not None:
        forbid_replay(CURRENT.tape)  # its state may be read or set
    if type(owner) is super or (issubclass(type(owner), type) and is_python_class(owner)):
        return Owner(owner)
    return unhooked.as_holder(owner, operands.attribute(owner))


def _given(container: Any, value: Any, key: Any = None) -> Any:
    return library_type(type(container)).given(container, value, key)


def store_attribute(triple: tuple[Any, Any, str]) -> tuple[str, Any, Any]:
    value, owner, name = triple
    if (table := accessed(owner, value)) is not None:
        return name, table, value
    owner = mirrored(owner)
    if type(owner) is not Tracer and type(owner) is not np.ndarray:
        value = _given(owner, share(value), name)
    logged.note_attribute(owner, name, value)
    if issubclass(type(owner), type):
        forget_classes()
    if type(owner) is np.ndarray and name in ("real", "imag"):  # a write into the array
        _, owner, value = operands.store((value, owner, ...))
    if type(owner) is np.ndarray and name == "flat" and holds_tracer(lift_all(value)):
        _, owner, value = operands.store((value, owner, ...))
    elif type(owner) is np.ndarray and name == "flat" and CURRENT.tape is not None:
        before_write(CURRENT.tape, owner)
    return name, attribute(owner), value


def deleting_attribute(owner: Any) -> Any:
    return Owner(delegate(owner))


def store(triple: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    value, container, key = triple
    if (table := accessed(container, key, value)) is not None:
        return key, table, value
    kind = type(container)
    if kind is np.ndarray and container.dtype != object:
        before_converting(value)
    elif kind is not Tracer and kind is not np.flatiter:
        before_using(container, value)
        key = _given(container, share(key))
        triple = _given(container, share(value), key), container, key
    if LABELS and id(container) in LABELS:
        return key, with_labels(container), value
    logged.note_item(container, key, value)
    return operands.store(triple)


def subscript(pair: Pair) -> Pair:
    container, key = pair
    if LABELS and id(container) in LABELS:
        return key, with_labels(container)
    if type(container) in _INDEXED_AS_IT_IS:
        return key, container
    if (table := accessed(container, key)) is not None:
        return key, table
    key, inner = operands.subscript(pair)
    if type(container) is np.ndarray or type(container) is np.flatiter:
        return key, inner
    if container is not np.r_ and container is not np.c_:
        key = _given(container, share(key))
    elif (tape := CURRENT.tape) is not None and tape.hides_writes:
        unhooked.before_numpy_call(tape, container, (key,))
    return key, unhooked.as_holder(container, inner)


def _labelled_left(pair: Pair) -> Any:
    """The left operand, if labels take over. If None, the operands' own methods will run."""
    if found := takes_over(pair):
        return found.operand(pair[0])
    for value, other in pair, pair[::-1]:
        before_using(value, other)
        if type(other) in _PLAIN_NUMBERS:
            before_converting(value)
    return None


def arithmetic(pair: Pair) -> Pair:
    left, right = pair
    if type(left) in _SELF_SUFFICIENT and type(right) in _SELF_SUFFICIENT and not LABELS:
        return right, left
    if type(left) in _PLAIN_NUMBERS and type(right) in _PLAIN_NUMBERS and not (LABELS or HIDING):
        return right, left
    is_replaced = has_replacements(left) or has_replacements(right)
    if not is_replaced and (labelled := _labelled_left(pair)) is not None:
        return right, labelled
    return operands.arithmetic(pair)


def update(pair: Pair) -> Pair:
    if type(pair[0]) not in _PLAIN_NUMBERS:
        share(pair[1])
    if (labelled := _labelled_left(pair)) is not None:
        return pair[1], labelled
    return operands.update(pair)


def comparison(pair: Pair) -> Pair:
    pair = notice(pair[0], items=True), notice(pair[1], items=True)
    unhooked.before_comparing(*pair)
    if (labelled := _labelled_left(pair)) is not None:
        return pair[1], labelled
    return operands.arithmetic(pair, is_comparison=True)


def membership(pair: Pair) -> Pair:
    if LABELS and id(pair[1]) in LABELS:
        return with_labels(pair[1]), pair[0]
    item, container = pair
    before_using(container, item)
    before_using(notice(item, items=True))
    if type(container) is not set and type(container) is not dict:  # which do not search
        unhooked.before_comparing(item, notice(container, items=True))
    container, item = operands.binary(pair)
    return proxy_for(container), item


def returned(value: Any) -> Any:
    """What a function returns or yields."""
    kind, tape = type(value), CURRENT.tape
    if tape is None or (kind in ATOMS and kind is not Tracer):
        return value
    if kind is Tracer:
        may_matter = (value._kind is not ARRAY and has_tables()) or id(value) in LABELS
    else:
        may_matter = bool(tape.private or tape.promotions) or has_tables()
    if tape.promotions and kind is np.ndarray and sys._getframe(1).f_code.co_name == "__array__":
        unhooked.check_conversion(tape, value)
    if may_matter and (package := unhooked.library_calling(sys._getframe(1))) is not None:
        value = unhooked.handed_back(value)
        return TABLES[package](value, sys._getframe(1)) if package in TABLES else value
    return value


def _super(parts: tuple[Any, Any, Any, Name]) -> Any:
    """The name's text tells whether the source has the arguments, should `super` be another."""
    f, cls, instance, name = parts
    return super(cls, instance) if f is super else callee(f)(*(cls, instance) * name.text)


_HOOKS = {
    "operand": operand,
    "entered": lambda value: manager_for(operand(value)),
    "deleting_attribute": deleting_attribute,
    "deleting_item": lambda container: proxy_for(delegate(container)),
    "formatted": formatted,
    "consumed": consumed,
    "delegate": delegate,
    "iterable": iterable,
    "attribute": attribute,
    "arithmetic": arithmetic,
    "update": update,
    "comparison": comparison,
    "membership": membership,
    "subscript": subscript,
    "store": store,
    "store_attribute": store_attribute,
    "stored": share,
    "super": _super,
    "returned": returned,
}
_JOURNALLED = with_journal(_HOOKS)


def negated(value: Any) -> Any:
    """`not value`"""
    branches = type(value) is Tracer and CURRENT.tape is not None and CURRENT.tape.mode.branches
    if branches and (result := branches.boolean(value, negated=True)) is not None:
        return result
    return not _JOURNALLED["consumed"](value)


def interpolated(parts: tuple[tuple[Any, str, str, Any], ...]) -> tuple[Any, ...]:
    """Those of a template string, which hands its values to whoever reads it."""
    kind = importlib.import_module("string.templatelib").Interpolation
    return tuple(
        kind(_JOURNALLED["matched"](share(value)), expression, conversion, spec)
        for value, expression, spec, conversion in parts
    )


install_hooks(
    **_JOURNALLED, callee=callee, negated=negated, interpolated=interpolated, iterator=iter
)
