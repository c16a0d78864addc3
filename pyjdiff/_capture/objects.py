"""Special methods, which Python calls with no call in sight.

A hook leaves a proxy on the stack for the one instruction that follows, and the proxy runs the
method with hooks. For a library's class it runs a replacement, if one is registered.
"""

import functools
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pyjdiff._capture.lookup import call_special, get_attribute, set_attribute
from pyjdiff._capture.members import (
    ARITHMETIC,
    COMPARISONS,
    OPERATORS,
    class_member,
    hookable,
    is_method_with_code,
    replacements,
)
from pyjdiff._capture.reach import INERT
from pyjdiff._numpy.subclass_operators import MIRRORED, turns
from pyjdiff._trace.tape import CURRENT

_SEQUENCES = (list, tuple, str, bytes, bytearray, deque)


def has_replacements(target: Any) -> bool:
    """Whether it is a sparse matrix, whose operators are ours."""
    return "__matmul__" in replacements(type(target))


def has_code_for(target: Any, name: str) -> bool:
    return is_method_with_code(class_member(target, name))


def _exposed(value: Any) -> Any:
    """For compiled code, which calls the methods of `value` without hooks."""
    if type(value) not in INERT and (tape := CURRENT.tape) is not None and tape.journal is not None:
        tape.journal.expose(value)
    return value


class Owner:
    """Takes the place of `target` for one attribute. `get(name)` gives that."""

    __slots__ = ("parts",)

    def __init__(self, target: Any, get: Callable[[str], Any] | None = None) -> None:
        object.__setattr__(self, "parts", (target, get or functools.partial(get_attribute, target)))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "parts")[1](name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(target_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        set_attribute(target_of(self), name)


def target_of(proxy: Owner) -> Any:
    return object.__getattribute__(proxy, "parts")[0]


class Proxy(Owner):
    """The same for any one operation."""

    __slots__ = ()


def _truth(target: Any) -> bool:
    if class_member(target, "__bool__") is None and "__len__" in hookable(type(target)):
        return operator.index(_exposed(call_special(target, "__len__"))) != 0
    return bool(target)


def _item(target: Any, key: Any) -> Any:
    is_missing = "__missing__" in hookable(type(target)) and issubclass(type(target), dict)
    if is_missing and not dict.__contains__(target, key):
        return call_special(target, "__missing__", key)
    return target[key]


def _indexed(target: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = call_special(target, "__getitem__", index)
        except (IndexError, StopIteration):
            return
        yield item


def _items(target: Any) -> Iterator[Any]:
    is_sequence = "__getitem__" in hookable(type(target)) and not hasattr(type(target), "__iter__")
    return _indexed(target) if is_sequence else iter(target)


def _contains(target: Any, item: Any) -> bool:
    if hasattr(type(target), "__contains__"):
        return item in target
    return item in iterator_of(target)


def iterator_of(target: Any) -> Any:
    """`iter(target)`, for code that only takes items from the result."""
    return iter(proxy_for(target))


def _with_hooked_steps(items: Any) -> Any:
    if "__next__" not in hookable(type(items)):
        return items
    return map(call_special, itertools.repeat(items), itertools.repeat("__next__"))


#: For each special method of a proxy, what to do where the class has no code of that name.
_NATIVE: dict[str, Any] = {
    "__bool__": _truth,
    "__getitem__": _item,
    "__iter__": _items,
    "__contains__": _contains,
    **{f"__{f.__name__}__": f for f in (len, next, round)},
    **{
        f"__{name}__": getattr(operator, name)
        for name in "neg pos invert abs setitem delitem".split()
    },
}
#: What Python needs done to the result of some.
_FINISHED: dict[str, Any] = {
    "__bool__": bool,
    "__iter__": _with_hooked_steps,
    "__contains__": _exposed,
    "__len__": _exposed,
}


def _special_method(name: str) -> Callable[..., Any]:
    finish = _FINISHED.get(name)

    def method(self: Proxy, *args: Any) -> Any:
        target = target_of(self)
        if name in hookable(type(target)):
            result = call_special(target, name, *args)
        else:
            result = _NATIVE[name](target, *args)
        return result if finish is None else finish(result)

    return method


def _text(target: Any, name: str, *args: Any) -> Any:
    """Those of `object` go from `__format__` to `__str__`, and from that to `__repr__`."""
    if name == "__format__" and args == ("",) and class_member(target, name) is object.__format__:
        return _text(target, "__str__")
    if name == "__str__" and class_member(target, name) is object.__str__:
        return _text(target, "__repr__")
    return call_special(target, name, *args)


def _text_method(name: str) -> Callable[..., Any]:
    return lambda self, *args: _text(target_of(self), name, *args)


def _answer(owner: Any, special: str, other: Any) -> Any:
    if special == "__ne__" and class_member(owner, special) is object.__ne__:
        equal = call_special(owner, "__eq__", other)
        return equal if equal is NotImplemented else not _exposed(equal)
    if issubclass(type(owner), _SEQUENCES) and _comes_last(owner, special):
        return NotImplemented
    if issubclass(type(owner), (np.ndarray, np.generic)) and _is_element(other, owner):
        _exposed(other)
    return call_special(owner, special, other)


def _comes_last(sequence: Any, special: str) -> bool:
    """Python's own concatenation and repetition do, unless a subclass has made them operators."""
    if not special.endswith(("add__", "mul__")) or has_code_for(sequence, special):
        return False
    if special.startswith("__i"):
        return special == "__imul__" or type(sequence) in _SEQUENCES
    return not any(has_code_for(sequence, f"__{form}{special[-5:]}") for form in ("", "r"))


def _is_element(value: Any, array: Any) -> bool:
    """Whether NumPy's operator would apply Python's to `value` and each element of `array`."""
    if hasattr(type(value), "__array_ufunc__"):
        return False
    priority = class_member(value, "__array_priority__")
    return not (isinstance(priority, int | float) and priority > array.__array_priority__)


def operate(name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    """The operator `name`, such as "add"."""
    for turn in turns(name, left, right, in_place, type(left), type(right)):
        if (result := _answer(*turn)) is not NotImplemented:
            # Since Python 3.13 a comparison may take the truth of its result itself.
            is_tested = name in MIRRORED and has_code_for(result, "__bool__")
            return _exposed(result) if is_tested and sys.version_info >= (3, 13) else result
    if name in ("eq", "ne"):
        return (left is right) == (name == "eq")
    native = divmod if name == "divmod" else getattr(operator, f"__{'i' * in_place}{name}__")
    return native(left, right)


def _binary_method(name: str, in_place: bool = False) -> Callable[..., Any]:
    return lambda self, right: operate(name, target_of(self), right, in_place)


TEXT = ("__repr__", "__str__", "__format__")
for _name in TEXT:
    setattr(Proxy, _name, _text_method(_name))
for _name in _NATIVE:
    setattr(Proxy, _name, _special_method(_name))
for _name in (*MIRRORED, *ARITHMETIC):
    setattr(Proxy, f"__{_name}__", _binary_method(_name))
for _name in ARITHMETIC:
    setattr(Proxy, f"__i{_name}__", _binary_method(_name, in_place=True))


def proxy_for(value: Any) -> Any:
    """For an operation on `value` that leaves only its result behind."""
    return value if hookable(type(value)) <= COMPARISONS else Proxy(value)


def left_proxy(left: Any, right: Any, is_comparison: bool = False) -> Any:
    """For an operator between `left` and `right`."""
    names = COMPARISONS if is_comparison else OPERATORS
    is_plain = names.isdisjoint(hookable(type(left))) and names.isdisjoint(hookable(type(right)))
    return left if is_plain else Proxy(left)


class _Ordered:
    def __init__(self, item: Any) -> None:
        self.item = item

    def _compare(self, name: str, other: Any) -> Any:
        return operate(name, self.item, other.item if type(other) is _Ordered else other)

    __lt__ = functools.partialmethod(_compare, "lt")
    __gt__ = functools.partialmethod(_compare, "gt")


def as_sort_key(item: Any) -> Any:
    return item if COMPARISONS.isdisjoint(hookable(type(item))) else _Ordered(item)


class _Manager:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __enter__(self) -> Any:
        return call_special(self._target, "__enter__")

    def __exit__(self, *error: Any) -> Any:
        return call_special(self._target, "__exit__", *error)


def manager_for(value: Any) -> Any:
    """For a `with` statement."""
    members = class_member(value, "__enter__"), class_member(value, "__exit__")
    is_needed = None not in members and any(map(is_method_with_code, members))
    return _Manager(value) if is_needed else value
