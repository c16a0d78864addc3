"""The hook for each kind of instruction: that of `operands`, and what else sees the values."""

from typing import Any

import numpy as np
from numpy.random import BitGenerator

from pyjdiff._devices.mirrors import mirrored
from pyjdiff._intercept import labelled, logged, operands, special_methods
from pyjdiff._intercept.draws import forbid_replay
from pyjdiff._intercept.watching import notice, notice_owner
from pyjdiff._labels import LABELS
from pyjdiff._numpy.dispatch import holds_tracer, lift_all
from pyjdiff._tracing.tape import CURRENT
from pyjdiff._tracing.tracer import Tracer, lift

Pair = tuple[Any, Any]

#: Operands whose own methods do all that is needed.
_SELF_SUFFICIENT = frozenset((Tracer, float, int))


def operand(value: Any) -> Any:
    return lift(notice(value))


def consumed(value: Any) -> Any:
    if LABELS and id(value) in LABELS:
        return labelled.Operand(value)
    return special_methods.as_operand(operand(value))


def iterable(values: Any) -> Any:
    if LABELS and id(values) in LABELS:
        return iter(labelled.Operand(values))
    return operands.iterable(notice(values))


def attribute(owner: Any) -> Any:
    if type(owner) is Tracer:
        return (
            labelled.Owner(owner) if LABELS and id(owner) in LABELS else operands.attribute(owner)
        )
    if issubclass(type(owner), BitGenerator) and CURRENT.tape is not None:
        forbid_replay(CURRENT.tape)  # its state may be read or set
    notice_owner(owner, "__getattribute__")
    return special_methods.as_owner(owner, operands.attribute(owner))


def store_attribute(triple: tuple[Any, Any, str]) -> tuple[str, Any, Any]:
    value, owner, name = triple
    owner = mirrored(owner)
    logged.note_attribute(owner, name, value)
    notice_owner(owner, "__setattr__")
    if type(owner) is np.ndarray and name in ("real", "imag"):  # a write into the array
        _, owner, value = operands.store((value, owner, ...))
    if type(owner) is np.ndarray and name == "flat" and holds_tracer(lift_all(value)):
        _, owner, value = operands.store((value, owner, ...))
    return name, attribute(owner), value


def store(triple: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    value, container, key = triple
    if LABELS and id(container) in LABELS:
        return key, labelled.Operand(container), value
    logged.note_item(container, key, value)
    return operands.store(triple)


def subscript(pair: Pair) -> Pair:
    if LABELS and id(pair[0]) in LABELS:
        return pair[1], labelled.Operand(pair[0])
    return (pair[1], pair[0]) if type(pair[0]) is Tracer else operands.subscript(pair)


def arithmetic(pair: Pair) -> Pair:
    left, right = pair
    if type(left) in _SELF_SUFFICIENT and type(right) in _SELF_SUFFICIENT and not LABELS:
        return right, left
    if labelled.takes_over(pair):
        return pair[1], labelled.Operand(pair[0])
    return operands.arithmetic(pair)


def update(pair: Pair) -> Pair:
    if labelled.takes_over(pair):
        return pair[1], labelled.Operand(pair[0])
    return operands.update(pair)


def comparison(pair: Pair) -> Pair:
    if labelled.takes_over(pair):
        return pair[1], labelled.Operand(pair[0])
    right, left = operands.binary((notice(pair[0]), notice(pair[1])))
    return right, special_methods.as_left_of_comparison(left, right)


def membership(pair: Pair) -> Pair:
    if LABELS and id(pair[1]) in LABELS:
        return labelled.Operand(pair[1]), pair[0]
    container, item = operands.binary((notice(pair[0]), notice(pair[1])))
    return special_methods.as_operand(container), item


HOOKS = {
    "operand": operand,
    "consumed": consumed,
    "iterable": iterable,
    "attribute": attribute,
    "arithmetic": arithmetic,
    "update": update,
    "comparison": comparison,
    "membership": membership,
    "subscript": subscript,
    "store": store,
    "store_attribute": store_attribute,
    "store_global": logged.store_global,
}
