"""The members of classes that run Python code with no call in sight, and so need a proxy."""

import functools
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any

from pyjdiff._base.classes import member_of
from pyjdiff._base.libraries import library_type
from pyjdiff._capture import given
from pyjdiff._capture.functions import always_gets_hooks, is_hooked_on_demand, is_listed
from pyjdiff._capture.places import attributes_of

ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
OPERATORS = frozenset(f"__{form}{name}__" for name in ARITHMETIC for form in ("", "r", "i"))
COMPARISONS = frozenset(f"__{name}__" for name in "lt le eq ne gt ge".split())
#: The special methods for which a hook leaves a proxy of their owner on the stack.
_OF_INSTRUCTIONS = frozenset(
    f"__{name}__"
    for name in """
        bool len next round iter neg pos invert abs contains getitem setitem delitem missing
        getattr getattribute setattr delattr
    """.split()
)
SPECIAL = OPERATORS | COMPARISONS | _OF_INSTRUCTIONS
_ACCESSORS = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}


def class_member(target: Any, name: str) -> Any:
    """What the class of `target` has for `name`, or None. Not its metaclass, as in Python."""
    return member_of(type(target).__mro__, name)


def may_get_hooks(f: Any) -> bool:
    """Whether a call of `f` leads straight to code that may get hooks."""
    if always_gets_hooks(f) or is_hooked_on_demand(f):
        return True
    wrapped = (attributes_of(f) or {}).get("__wrapped__") if callable(f) else None
    return wrapped is not None and wrapped is not f and may_get_hooks(wrapped)


def may_have_hooks(cls: type) -> bool:
    """Whether it is a library's class whose methods get hooks on demand."""
    return is_listed(cls.__module__, f"{cls.__qualname__}.")


def accessor(member: Any, special: str) -> Any:
    """What runs for the `__get__`, `__set__` or `__delete__` of a descriptor, or None."""
    method = class_member(member, special)
    if method is vars(property)[special]:
        return vars(property)[_ACCESSORS[special]].__get__(member)
    return member.func if method is functools.cached_property.__get__ else method


def compiled_getter(member: Any) -> Any:
    """The function of a compiled descriptor that is like a property, or None."""
    is_compiled = type(class_member(member, "__get__")) is WrapperDescriptorType
    is_like = is_compiled and not issubclass(type(member), property)
    return member.fget if is_like and class_member(member, "fget") is not None else None


def is_descriptor_with_code(member: Any) -> bool:
    if not _is_descriptor_class(type(member)):
        return False
    functions = [accessor(member, special) for special in _ACCESSORS]
    return any(map(may_get_hooks, [*functions, compiled_getter(member)]))


def _has_descriptor_methods(cls: Any) -> bool:
    is_method = cls.__module__ == "builtins" and cls is not property
    return not is_method and any(member_of(cls.__mro__, name) for name in _ACCESSORS)


_is_descriptor_class: Callable[[Any], bool] = functools.lru_cache(4096)(_has_descriptor_methods)


def _function_in(member: Any) -> Any:
    if type(member) in (functools.partialmethod, functools.singledispatchmethod):
        return member.func
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def has_users_method(member: Any) -> bool:
    return always_gets_hooks(_function_in(member)) and hasattr(type(member), "__get__")


def is_method_with_code(member: Any) -> bool:
    if type(member) is WrapperDescriptorType:  # the usual case
        return id(member) in given.GIVEN
    member = _function_in(member)
    return member is not None and (may_get_hooks(member) or is_descriptor_with_code(member))


def _replacements_in(cls: Any) -> dict[str, Any]:
    return library_type(cls).methods(cls)


#: What is called in place of the methods of a library's class.
replacements: Callable[[Any], dict[str, Any]] = functools.lru_cache(1024)(_replacements_in)


@functools.lru_cache(maxsize=1024)
def _hookable_in(cls: Any) -> frozenset[str]:
    members = {name: m for base in reversed(cls.__mro__) for name, m in vars(base).items()}
    names = [
        name
        for name, member in members.items()
        if (is_method_with_code if name in SPECIAL else is_descriptor_with_code)(member)
    ]
    return frozenset((*names, *replacements(cls)))


#: The names of the members of a class that a proxy is needed for.
hookable: Callable[[Any], frozenset[str]] = _hookable_in
#: For when a class may have been changed.
forget_classes = _hookable_in.cache_clear
given.ON_CHANGE.append(forget_classes)
