"""Python's reading, assigning and deleting of attributes, with hooks in the code that these run."""

import functools
from collections.abc import Callable
from types import MethodWrapperType, WrapperDescriptorType
from typing import Any

from pyjdiff._base.classes import member_of
from pyjdiff._capture import logged
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.callees import callee, construct
from pyjdiff._capture.given import GIVEN, given_for
from pyjdiff._capture.members import (
    accessor,
    class_member,
    compiled_getter,
    is_descriptor_with_code,
    is_method_with_code,
    may_get_hooks,
    replacements,
)
from pyjdiff._capture.places import PLAIN_CLASSES, attributes_of
from pyjdiff._capture.sharing import share
from pyjdiff._capture.subclass_members import through_super
from pyjdiff._trace.subclasses import SubclassTracer
from pyjdiff._trace.tape import Tape

Function = Callable[..., Any]


def replacement(target: Any, name: str) -> Any:
    """What is registered in place of a method of a library's object, or None."""
    method = replacements(type(target)).get(name)
    if method and GIVEN and (call := given_for(getattr(target, name, None))):
        return call
    return method and functools.partial(method, target)


def call_special(target: Any, name: str, *args: Any) -> Any:
    """Call a special method; one that the class lacks gives NotImplemented."""
    if replaced := replacement(target, name):
        return replaced(*args)
    if (member := class_member(target, name)) is None:
        return NotImplemented
    method = _bound(member, target, type(target))
    return (callee(method) if is_method_with_code(member) else method)(*args)


def _bound(member: Any, instance: Any, cls: type) -> Any:
    """What a member of a class gives as an attribute of the `instance`, or with None of `cls`."""
    if (get := class_member(member, "__get__")) is None:
        return member
    if not is_descriptor_with_code(member):
        return get(member, instance, cls)
    if instance is not None and (getter := compiled_getter(member)) is not None:
        # Another of its class, with a hooked function, keeps its result in the same place.
        twin = type(member)(functools.wraps(getter)(lambda owner: callee(getter)(owner)))
        return get(twin, instance, cls)
    return callee(get)(member, instance, cls)


def _is_data(member: Any) -> bool:
    return any(class_member(member, name) is not None for name in ("__set__", "__delete__"))


def get_attribute(target: Any, name: str) -> Any:
    try:
        lookup = class_member(target, "__getattribute__")
        if is_method_with_code(lookup):
            return call_special(target, "__getattribute__", name)
        return replacement(target, name) or _get_plainly(lookup, target, name)
    except AttributeError:
        if class_member(target, "__getattr__") is None:
            raise
    return call_special(target, "__getattr__", name)


def _get_plainly(lookup: Function, target: Any, name: str) -> Any:
    """`lookup` is the `__getattribute__` of `object`, `type`, `super` or their kin."""
    kind = type(target)
    if kind is super and type(target.__self__) is SubclassTracer:
        return through_super(target, name)
    if kind is super:
        cls, instance = target.__self_class__, target.__self__
        bases = () if cls is None else cls.__mro__[cls.__mro__.index(target.__thisclass__) + 1 :]
        if is_descriptor_with_code(member := member_of(bases, name)):
            return _bound(member, None if instance is cls else instance, cls)
        return lookup(target, name)
    member = class_member(target, name)
    if issubclass(kind, type) and not (member is not None and _is_data(member)):
        if is_descriptor_with_code(own := member_of(target.__mro__, name)):
            return _bound(own, None, target)
        member = member if own is None else None
    has_code = is_descriptor_with_code(member) and class_member(member, "__get__") is not None
    if has_code and (_is_data(member) or name not in (attributes_of(target) or ())):
        return _bound(member, target, kind)
    return lookup(target, name)


def set_attribute(target: Any, name: str, *value: Any) -> None:
    """Without a `value`, delete it."""
    special = "__setattr__" if value else "__delattr__"
    if is_method_with_code(store := class_member(target, special)):
        call_special(target, special, name, *value)
    else:
        _set_plainly(store, target, name, *value)


def _set_plainly(store: Function, target: Any, name: str, *value: Any) -> None:
    member = class_member(target, name)
    special = "__set__" if value else "__delete__"
    if is_descriptor_with_code(member) and may_get_hooks(accessor(member, special)):
        callee(class_member(member, special))(member, target, *value)
        return
    for stored in value:
        logged.note_attribute(target, name, share(stored))
    store(target, name, *value)


def _get_property(get: Function, member: Any, instance: Any, cls: Any = None) -> Any:
    getter = vars(property)["fget"].__get__(member)
    if instance is None or getter is None:
        return get(member, instance, cls)
    return callee(getter)(instance)


def _set_property(name: str, store: Function, member: Any, instance: Any, *value: Any) -> None:
    if (setter := vars(property)[name].__get__(member)) is None:
        store(member, instance, *value)
    else:
        callee(setter)(instance, *value)


#: By the class and the name of a compiled special method: the same, which is given the original.
_SLOTS: dict[tuple[type, str], Function] = {
    (property, "__get__"): _get_property,
    (property, "__set__"): functools.partial(_set_property, "fset"),
    (property, "__delete__"): functools.partial(_set_property, "fdel"),
    (type, "__call__"): lambda _, /, *args, **kwargs: construct(*args, **kwargs),
    **{(cls, "__getattribute__"): _get_plainly for cls in PLAIN_CLASSES},
    **{
        (cls, name): _set_plainly
        for cls in PLAIN_CLASSES
        for name in ("__setattr__", "__delattr__")
    },
}


@replaces(instances_of=[MethodWrapperType, WrapperDescriptorType])
def _slot(_: Tape, f: Any) -> Any:
    """Such as `object.__setattr__` or `super().__setattr__`, which may lead to a property."""
    if (call := _SLOTS.get((f.__objclass__, f.__name__))) is None:
        return None
    instance = (f.__self__,) if type(f) is MethodWrapperType else ()
    return functools.partial(call, vars(f.__objclass__)[f.__name__], *instance)


@replaces(functools.cached_property.__get__)
def _cached_property(_: Tape, get: Function) -> Any:
    def get_hooked(member: Any, instance: Any, cls: Any = None) -> Any:
        table = None if instance is None else attributes_of(instance)
        if table is None or member.attrname is None:
            return get(member, instance, cls)
        if member.attrname not in table:
            value = callee(member.func)(instance)
            logged.note_item(table, member.attrname, share(value))
            table[member.attrname] = value
        return table[member.attrname]

    return get_hooked
