"""Keeping code without hooks from plain arrays that hide their values.

The user's code without hooks is watched (`watching.py`). A library's object or call that leads to
such an array is refused here, before it runs.
"""

import ctypes
import functools
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of, own_name
from pyjdiff._base.libraries import ON_DEVICES, SYNCHRONISERS, package_of
from pyjdiff._base.source import is_our_file
from pyjdiff._capture.functions import has_hooks
from pyjdiff._capture.labelled import lift_items
from pyjdiff._capture.members import may_have_hooks, replacements
from pyjdiff._capture.objects import Owner, has_replacements, proxy_for, target_of
from pyjdiff._capture.reach import (
    BUFFERS,
    INERT,
    KEEPERS,
    Reach,
    hidden_by,
    hidden_in,
    is_users_own_class,
)
from pyjdiff._capture.sharing import share, share_all
from pyjdiff._capture.state.purity import is_python_class
from pyjdiff._capture.watching import package_running
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.handlers import takes_stand_ins
from pyjdiff._trace.labels import is_labelled
from pyjdiff._trace.refusals import refuse, refuse_stale_read
from pyjdiff._trace.subclasses import is_subclass
from pyjdiff._trace.tape import CURRENT, Tape

Function = Callable[..., Any]

_SEQUENCE_ITERATOR = type(iter(np.zeros(1)))
_C_FUNCTION = ctypes._CFuncPtr  # type: ignore[attr-defined]
_CTYPES = type(np.zeros(1).ctypes)
#: Library code that passes arrays around without looking at their elements.
_CARRIERS = frozenset(("copy.copy", "dataclasses.replace", "dataclasses.fields"))
_INTROSPECTING = frozenset(("abc", "inspect", "typing"))
#: The compiled functions of these modules do the same.
_MOVERS = frozenset(
    "builtins itertools collections _collections _heapq _bisect operator _operator functools types "
    "weakref _weakref _contextvars sys".split()
)
_CLOCKS = frozenset("time time_ns perf_counter perf_counter_ns monotonic process_time".split())
_COMPARING = frozenset(("sort", "index", "count", "remove"))
#: Methods that may give a view, and attributes that say nothing of the elements.
_CONVERSIONS = frozenset("to_numpy tocsr tocsc tocoo transpose".split())
_DESCRIPTIONS = frozenset("shape ndim size dtype dtypes index columns name dims sizes nnz".split())


@functools.lru_cache(maxsize=4096)
def _computes_on_arrays(cls: Any) -> bool:
    """Whether it is a library's class whose own code may read the arrays of an instance."""
    if cls in INERT or cls is _SEQUENCE_ITERATOR or issubclass(cls, (np.ndarray, *BUFFERS)):
        return cls not in INERT and not is_subclass(cls)  # which is lifted, as an ndarray is
    if issubclass(cls, (type, np.ufunc, np.dtype, dict)) or is_users_own_class(cls):
        return False
    if (
        may_have_hooks(cls)
        and not replacements(cls)
        and all(map(is_python_class, cls.__mro__[:-1]))
    ):
        return False  # its methods get hooks, or else are watched like the user's
    if issubclass(cls, (ctypes._Pointer, ctypes.c_void_p)):
        return True
    package = package_of(cls)
    return (
        package not in (*KEEPERS, "pyjdiff", *ON_DEVICES) and package not in sys.stdlib_module_names
    )


def _holds_hidden(tape: Tape, value: Any) -> bool:
    kind: Any = type(value)
    if not _computes_on_arrays(kind):
        return False
    if id(value) in tape.replaced:
        _refuse_replaced(value)
    if kind is _CTYPES:  # which gives its address away
        share_all(tape)
    # Only attributes and iteration wrap a private array without sharing it.
    if tape.watch is None and package_of(kind) not in ("builtins", "numpy"):
        return False
    if not tape.hides_writes or (tape.watch and id(value) in tape.watch.clean):
        return False
    if _may_read(tape, Reach([value], ())):
        return True
    if tape.watch and is_labelled(value):  # it cannot be given one unnoticed
        tape.watch.clean[id(value)] = value
    return False


def _refuse_replaced(table: Any) -> None:
    refuse(
        f"This {type(table).__name__} was updated in place with traced values, which it cannot "
        "hold, and is then used by another name.",
        "Write `a = a + b` for `a += b`, and use the result.",
    )


def _may_read(tape: Tape, values: Iterable[Any]) -> bool:
    """Whether library code that gets `values` may come to a hidden array."""
    return any(hidden_by(tape, x) or (tape.watch and _is_opaque(x)) for x in values)


def _is_opaque(value: Any) -> bool:
    """Whether it may hold an array by its address, where nothing shows it."""
    kind: Any = type(value)
    # Of a jitclass, or of Numba's list or dict, the type says whether it has any.
    return _is_compiled(kind) and "array(" in str(getattr(value, "_numba_type_", "array(")).lower()


@functools.lru_cache(maxsize=4096)
def _is_compiled(cls: Any) -> bool:
    is_foreign = issubclass(cls, _C_FUNCTION) or package_of(cls) == "_cffi_backend"
    return is_foreign or hasattr(cls, "_numba_type_")


def _before_synchronising(tape: Tape, given: list[Any]) -> None:
    share_all(tape)  # a thread may run a closure over a variable that was assigned later
    if tape.watch is not None:
        tape.watch.look_at_threads()
        tape.watch.expose(hidden_in(tape, Reach(given, (), into_code=True)), "another thread")


def before_using(value: Any, other: Any = None) -> None:
    """A special method of `value` is about to run, perhaps with an `other` operand."""
    kind: Any = type(value)
    if kind in INERT or (tape := CURRENT.tape) is None or not (tape.private or tape.hides_writes):
        return
    if kind is not list and kind is not tuple and kind is not dict:
        share(other)
        if package_of(kind) in SYNCHRONISERS:
            _before_synchronising(tape, [])
        if _holds_hidden(tape, value) or (
            _computes_on_arrays(kind) and other is not None and _contains_hidden(tape, other)
        ):
            refuse_stale_read(f"a method of {kind.__name__}")


def _contains_hidden(tape: Tape, value: Any) -> bool:
    return tape.hides_writes and bool(hidden_in(tape, Reach([value], ())))


def before_comparing(*values: Any) -> None:
    """Python's containers compare their items themselves, which an array of one element allows."""
    if (tape := CURRENT.tape) is not None and tape.promotions:
        containers = [value for value in values if type(value) in (list, tuple, deque, dict)]
        if hidden_in(tape, (x for x in Reach(containers, ()) if _is_single(x))):
            refuse_stale_read("the comparison of a container's items")


def _is_single(value: Any) -> bool:
    return type(value) is np.ndarray and value.size == 1


class _Holder(Owner):
    """Takes the place of a library's object for one attribute or item, which must only lead on to
    the hidden array that it holds, and not be computed from it."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return _leading_on(target_of(self), proxy_for(target_of(self))[key])


def _held_attribute(target: Any, inner: Any, name: str) -> Any:
    found = getattr(inner, name)
    if name in _CONVERSIONS:
        return lambda *args, **kwargs: _leading_on(target, found(*args, **kwargs))
    is_stored = name in _DESCRIPTIONS or name in getattr(target, "__dict__", ())
    is_checked_later = callable(found) and not _is_opaque(target)
    return found if is_stored or is_checked_later else _leading_on(target, found)


def _leading_on(holder: Any, found: Any) -> Any:
    if CURRENT.tape is not None and not _contains_hidden(CURRENT.tape, found):
        refuse_stale_read(f"a method of {type(holder).__name__}")
    return found


def as_holder(target: Any, inner: Any) -> Any:
    """`inner`, which stands for `target` for one attribute or item."""
    tape = CURRENT.tape
    if tape is None or not (tape.private or tape.hides_writes) or not _holds_hidden(tape, target):
        return inner
    return _Holder(target, functools.partial(_held_attribute, target, inner))


def checked_items(values: Any) -> Any:
    """The body of a loop may write into an array that its iterator is still reading."""
    kind: Any = type(values)
    before_using(values)
    if (tape := CURRENT.tape) is None or not _computes_on_arrays(kind):
        return values
    return _checking(tape, values, iter(values)) if hasattr(kind, "__iter__") else values


def _checking(tape: Tape, values: Any, items: Iterator[Any]) -> Iterator[Any]:
    count = len(tape.promotions)
    for item in items:
        yield item
        if count != (count := len(tape.promotions)):
            before_using(values)


def before_library_call(tape: Tape, f: Any, module: str, args: tuple[Any, ...]) -> None:
    """For any callable of a library without handlers. `args` are lifted, keywords too."""
    owner, package = getattr(f, "__self__", None), module.partition(".")[0]
    owner = None if type(owner) is ModuleType else owner
    is_builtin = package in ("builtins", "None") and f is not memoryview
    if not is_builtin or f is setattr or (owner is not None or not _is_function_or_class(f)):
        share(args)
    if not tape.hides_writes:
        return
    if tape.watch is not None:
        tape.watch.start()  # in case the previous call has displaced it
        tape.watch.cleared.clear()
    if package in SYNCHRONISERS or package_of(type(owner)) in SYNCHRONISERS:
        if own_name(f) not in _CLOCKS:
            _before_synchronising(tape, [owner, *args])
    elif _reads_arrays(f, module, args):
        # The standard library's containers and context managers only move what they hold.
        moves = package == "contextlib" or hasattr(type(owner), "__len__")
        roots = args if moves and package in sys.stdlib_module_names else (f, *args)
        if _may_read(tape, Reach(roots)):
            refuse_stale_read(name_of(f))
    else:
        for value in (owner, *args):
            before_using(value)
        if own_name(f) in _COMPARING:
            before_comparing(owner, args)


def _is_function_or_class(f: Any) -> bool:
    return type(f) is BuiltinFunctionType or type(f) is type


def _reads_arrays(f: Any, module: str, args: tuple[Any, ...]) -> bool:
    package = module.partition(".")[0]
    if type(getattr(f, "__func__", f)) is FunctionType:
        return not is_carrier(f, module)
    if issubclass(type(f), type) and is_users_own_class(f):
        return False
    if package not in sys.stdlib_module_names and package != "None":
        return package not in KEEPERS
    owner = getattr(f, "__self__", None)
    if package == "None":  # a method
        package = package_of(type(owner))
    if package not in _MOVERS or f is itertools.accumulate or type(owner) in (bytes, bytearray):
        return owner is None or not _is_users(owner)
    # What only moves arrays about may still call a library's function on them.
    return any(callable(x) and _computes_when_called(x) for x in args)


def _is_users(value: Any) -> bool:
    kind: Any = type(value)
    return is_users_own_class(kind)


def is_carrier(f: Any, module: str) -> bool:
    return f"{module}.{f.__name__}" in _CARRIERS or module in _INTROSPECTING


def _computes_when_called(f: Any) -> bool:
    if type(f) is FunctionType:
        return not has_hooks(f.__code__) and f.__globals__.get("__name__", "").startswith("numpy")
    return not isinstance(f, type) and not _is_users(f) and not hasattr(f, "__func__")


def _is_simple(value: Any) -> bool:
    return value.dtype != object if type(value) is np.ndarray else type(value) in INERT


def before_converting(value: Any) -> None:
    """NumPy is about to compute with `value`, for an operator or an assignment."""
    kind: Any = type(value)
    if (tape := CURRENT.tape) is None or not tape.hides_writes or _is_simple(value):
        return
    if not is_users_own_class(kind) and _contains_hidden(tape, lift_all(value)):
        refuse_stale_read(f"NumPy, through a {kind.__name__}")


def before_numpy_call(tape: Tape, f: Any, args: tuple[Any, ...]) -> None:
    """Handlers get tracers for the arrays in lists, tuples and dicts, but in no others."""
    if takes_stand_ins(f):  # and lifts the entries of a sparse matrix
        args = tuple(x for x in args if not has_replacements(x))
    if not all(map(_is_simple, args)) and _contains_hidden(tape, lift_all(args)):
        refuse_stale_read(name_of(f))
    before_using(f)
    before_using(getattr(f, "__self__", None))


def after_numpy_call(args: tuple[Any, ...], result: Any) -> None:
    parts = result if type(result) in (tuple, list) else (result,)
    if not INERT.issuperset(map(type, parts)):  # an object, which may hold its arguments
        share(args)


def library_calling(frame: FrameType) -> str | None:
    """The package to which the user's function in `frame` returns, unless that has hooks."""
    caller = frame.f_back
    # A generator may only be passing the value on.
    while caller and caller.f_code.co_flags & inspect.CO_GENERATOR and has_hooks(caller.f_code):
        caller = caller.f_back
    if caller is None or has_hooks(caller.f_code):
        return None
    if not is_our_file(caller.f_code.co_filename):
        return package_running(caller)
    # A compiled library has no frame, so the caller is the function of ours that called it.
    names = caller.f_code.co_name, caller.f_back and caller.f_back.f_code.co_name
    is_library = names[0] in ("dispatch", "call_ufunc") or names[1] == "call_other"
    return "compiled" if is_library else None


def check_conversion(tape: Tape, array: Any) -> None:
    """Of what an `__array__` returns, which has to be plain."""
    if hidden_by(tape, share(array)):
        refuse_stale_read("NumPy, through __array__")


def handed_back(value: Any) -> Any:
    """What the user's function returns to code without hooks."""
    share(value)
    return lift_items(value) if type(value) in (np.ndarray, list, tuple, dict) else value


def hidden_arrays(value: Any) -> list[Any]:
    """The hidden arrays in the containers and attributes of `value`."""
    tape = CURRENT.tape
    if tape is None or not tape.hides_writes:
        return []
    return [x for x in Reach([value]) if hidden_by(tape, x)]
