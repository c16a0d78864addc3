"""What each kind of callee reads. The user's own functions need nothing: they have hooks."""

import dataclasses
import functools
import inspect
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import (
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of, own_name
from pyjdiff._base.libraries import IMPURE, OF_ARRAYS, TAKING_TRACERS
from pyjdiff._capture.caches import cache_of
from pyjdiff._capture.draws import DRAWS
from pyjdiff._capture.functions import always_gets_hooks, is_users
from pyjdiff._capture.on_demand import is_in_hooked_library
from pyjdiff._capture.places import (
    MISSING,
    PLAIN_CLASSES,
    STREAMS,
    fetch,
    is_container,
    is_key,
    is_named,
)
from pyjdiff._capture.state import operands
from pyjdiff._capture.state.attributes import (
    attributes,
    class_attribute,
    read_attribute,
    store_attribute,
)
from pyjdiff._capture.state.journal import Journal
from pyjdiff._capture.state.purity import (
    impurity_of,
    is_conversion,
    is_decorated,
    is_effect,
    is_getter,
    is_pure,
    is_python_class,
    is_users_class,
    package_of,
)
from pyjdiff._numpy.handlers import HANDLERS
from pyjdiff._numpy.python_numbers import MATH
from pyjdiff._numpy.stand_in_samples import call_on_any
from pyjdiff._trace.tracer import Tracer

Function = Callable[..., Any]


def _ids(*functions: Any) -> frozenset[int]:
    return frozenset(map(id, functions))


#: They hold their arguments or ask for their types, and look into none.
_BLIND = _ids(
    callable, super, slice, functools.partial, functools.wraps,
    SimpleNamespace, np.vectorize, itertools.repeat, sys._getframe, object.__new__,
    operator.call, functools.cached_property.__get__,
)  # fmt: skip
#: They are pure, and loops call them at every step. Given arrays and numbers, they read no state.
_ON_NUMBERS = _ids(*[f for f in vars(np).values() if type(f) is np.ufunc], *MATH)
#: They take items, and look into none. The first lot ask the user's `__iter__` with hooks.
_HOOKED_ITERATING = _ids(zip, enumerate, map, filter, functools.reduce)
_ITERATING = _ids(
    list, tuple, reversed, deque, itertools.chain, itertools.product, itertools.islice,
    itertools.pairwise, itertools.zip_longest, itertools.combinations, itertools.permutations,
)  # fmt: skip
#: They compute with the items, unless they are given a key.
_REDUCING = _ids(sum, min, max, any, all, sorted, math.fsum, math.prod)
#: Their functions only pass tracers on.
_PASSING = frozenset(
    "builtins collections contextlib copy dataclasses functools itertools operator typing".split()
)
_SOLVERS: list[Function] = []

_BY_IDENTITY = vars(object)["__hash__"]
_MAKING_TEXT = frozenset("format join ljust rjust center".split())

#: Methods of a container that change it and tell nothing of it, and those that do both.
_ADDING = frozenset("append appendleft extend extendleft insert add discard clear update".split())
_TAKING = frozenset("pop popleft popitem remove reverse rotate sort move_to_end".split())


def journalled(journal: Journal, f: Any, intercept: Function) -> Any:
    """What to call for `f`. `intercept` gives that without a journal."""
    kind = type(f)
    if id(f) in _ON_NUMBERS:
        return functools.partial(_call_on_numbers, journal, f, intercept(f))
    function = f.__func__ if kind is MethodType else f
    if is_users(function) or id(f) in _BLIND:
        return intercept(f)
    package = package_of(f)
    if package == "pyjdiff":
        return _ours(journal, f, intercept)
    if (
        type(function) is FunctionType
        and is_decorated(function)
        and package in ("numpy", "contextlib", "functools")
    ):
        return intercept(f)
    if _is_hooked_slot(f):
        return functools.partial(_call_slot, journal, f, intercept(f))
    if id(f) in _SPECIAL:
        return functools.partial(_SPECIAL[id(f)], journal, intercept(f))
    if is_users_class(kind) and operands.runs_hooked(journal, f, "__call__"):
        return intercept(f)
    if is_users_class(kind):  # such as a layer, whose call it has inherited
        call = class_attribute(journal, kind, "__call__")
        if type(call) is FunctionType and package_of(call) == "pyjdiff":
            return _ours(journal, MethodType(call, f), intercept)
    if issubclass(kind, type) and _only_holds(journal, f):
        return intercept(f)
    owner = getattr(f, "__self__", None)
    if package in ("builtins", "collections") and _is_plain_collection(owner):
        return functools.partial(_call_on_container, journal, intercept, owner, f.__name__)
    if f is open or (package == "pathlib" and getattr(f, "__name__", "") == "open"):
        return functools.partial(_open, journal, f, int(f is open))
    if f is print or type(owner) in STREAMS:
        return functools.partial(_call_on_stream, journal, f, intercept(f))
    if is_getter(f):
        return functools.partial(_call_getter, journal, f)
    if is_effect(f):
        return intercept(f)
    if not (is_pure(f) or (issubclass(kind, type) and is_users_class(f)) or _is_plumbing(f)):
        journal.give_up(impurity_of(f))
        return intercept(f)
    return functools.partial(_call_library, journal, f, package, intercept(f))


def _is_plumbing(f: Any) -> bool:
    """Whether a library that is trusted to be pure uses the standard library for its own ends."""
    is_standard = package_of(f) in sys.stdlib_module_names and impurity_of(f) != DRAWS
    return is_standard and own_name(f) not in IMPURE and is_in_hooked_library()


def given_to_partial(journal: Journal | None, f: Any) -> tuple[Any, Any]:
    """The arguments and the keywords that a `functools.partial` holds."""
    if journal is None:
        return f.args, f.keywords
    args, keywords = (journal.read(f, vars(type(f))[name]) for name in ("args", "keywords"))
    return journal.view(args), journal.view(keywords)


def returning_contents(journal: Journal, f: Any, call: Function) -> Function:
    """`call`, which stands for `f`, for our own code to call and to look into the result of."""

    def with_contents(*args: Any, **kwargs: Any) -> Any:
        return operands.contents(journal, call(*args, **kwargs), is_ours=True)

    with_contents.__qualname__ = name_of(f)
    return with_contents


def _is_plain_collection(value: Any) -> bool:
    return is_container(value) or type(value) in (set, deque)


def _only_holds(journal: Journal, cls: type) -> bool:
    """Whether making an instance runs nothing but hooked code and Python's own."""
    new, init = (class_attribute(journal, cls, name) for name in ("__new__", "__init__"))
    if class_attribute(journal, type(cls), "__call__") is not vars(type)["__call__"]:
        return False
    if always_gets_hooks(getattr(new, "__func__", None)):
        return True
    if always_gets_hooks(init):  # the `__new__` of what cannot change reads the arguments too
        return not issubclass(cls, (tuple, frozenset, str, bytes, int, float, complex, type))
    is_record = issubclass(cls, tuple) and any(
        "_fields" in vars(base) and vars(base).get("__new__") is new for base in cls.__mro__
    )
    is_empty = new is vars(object)["__new__"] and init is vars(object)["__init__"]
    return is_record or is_empty or issubclass(cls, BaseException)


def reads_only(argnums: int | Sequence[int], f: Function) -> Function:
    """Mark a transformed function that looks only into these arguments, and hands on the rest."""
    vars(f)["_reads_arguments"] = set(argnums if isinstance(argnums, Sequence) else [argnums])
    return f


def _ours(journal: Journal, f: Any, intercept: Function) -> Any:
    if type(f) is MethodType:
        if f.__func__ is vars(Tracer)["__array__"]:  # which has a rule as a method
            return intercept(f)
        return functools.partial(_ours(journal, f.__func__, intercept), f.__self__)
    if type(f) is FunctionType and f.__code__.co_qualname in ("load", "eval", "include"):
        journal.give_up(impurity_of(f))
    call = intercept(operands.contents(journal, f, is_ours=True))
    read = vars(f).get("_reads_arguments") if type(f) is FunctionType else None

    def with_contents(*args: Any, **kwargs: Any) -> Any:
        if read is None:
            args, kwargs = operands.contents(journal, (args, kwargs), is_ours=True)
        else:
            args = tuple(
                operands.contents(journal, x, is_ours=True) if {i, i - len(args)} & read else x
                for i, x in enumerate(args)
            )
        return call(*args, **kwargs)

    return with_contents


def _call_on_numbers(journal: Journal, f: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and operands.INERT.issuperset(map(type, args)):
        return call_on_any(call, True, *args) if f in MATH and journal.is_off_path else call(*args)
    return _call_library(journal, f, package_of(f), call, *args, **kwargs)


def _call_library(
    journal: Journal, f: Any, package: str, call: Function, /, *args: Any, **kwargs: Any
) -> Any:
    owner, name = getattr(f, "__self__", None), own_name(f)
    if name == "__init__" and not (args or kwargs):
        return call()
    if package in OF_ARRAYS and any(type(x) is str and x in ("now", "today") for x in args):
        journal.give_up(impurity_of(f))
    if _is_cached(f, held := (owner, *args, *kwargs.values())):
        for value in held:
            journal.identify(journal.use_text(value))
        return journal.call_again(functools.partial(f, *args, **kwargs))
    is_opaque = package not in TAKING_TRACERS and package not in _PASSING
    is_wrapper = is_decorated(f.__func__ if type(f) is MethodType else f)
    if f is str or f is repr or f is format or (type(owner) is str and name in _MAKING_TEXT):
        shown = (operands.exposed(journal, False, x, makes_text=True) for x in args)
        journal.expose(kwargs, makes_text=True)
        return call(*shown, **kwargs)
    if (
        is_conversion(f)
        and not (args or kwargs)
        and type(owner) not in operands.INERT
        and (handed := journal.look_up(owner, _call_method, name)) is not MISSING
    ):
        return handed
    if is_wrapper and any(type(x) in (Tracer, np.ndarray) for x in (*args, *kwargs.values())):
        journal.scopes[-1].before_kernel()
    # An outside method may have kept its array from the hooks.
    if type(owner) is not ModuleType and (
        type(owner) not in operands.INERT or journal.is_outside(f)
    ):
        journal.expose(owner, is_opaque)
    if package == "numpy" and args:  # as `np.sum` and `np.exp` do
        _expose_method(journal, args[0], name)
    elif package == "bisect" and args and name.startswith("insort"):
        _expose_method(journal, args[0], "insert")
    elif package in sys.stdlib_module_names:
        _expose_called_methods(journal, f, (*args, *kwargs.values()))
    is_class = issubclass(type(f), type) and is_users_class(f)
    # A routine of f2py has no name to go by, but one with a handler is known to have no state.
    is_known = is_named(f) or (type(f).__name__ == "fortran" and f in HANDLERS)
    if is_wrapper or is_class or not (is_known or type(f) is np.vectorize):
        journal.expose(f, is_opaque)
    prepare: Function
    if id(f) in _REDUCING and kwargs.get("key") is None:
        prepare = functools.partial(_reduced, journal)
    elif (
        id(f) in _REDUCING or id(f) in _HOOKED_ITERATING or id(f) in _ITERATING or package == "tqdm"
    ):
        prepare = functools.partial(_iterated, journal, id(f) not in _ITERATING)
    elif f is dataclasses.replace and args and not hasattr(args[0], "__post_init__"):
        return call(_with_own_fields(journal, args[0]), *args[1:], **kwargs)
    elif getattr(call, "func", None) in _SOLVERS:
        prepare = functools.partial(operands.contents, journal, is_ours=True)
    elif package in TAKING_TRACERS and name != "shuffle":
        prepare = functools.partial(operands.contents, journal)
    else:
        prepare = functools.partial(operands.exposed, journal, is_opaque or is_wrapper)
    if package in TAKING_TRACERS and journal.is_off_path:
        call = functools.partial(call_on_any, call, False)
    return call(*map(prepare, args), **{key: prepare(x) for key, x in kwargs.items()})


def _expose_method(journal: Journal, owner: Any, name: str) -> None:
    """Compiled code may call it by that name, if `owner` has it."""
    if is_users_class(kind := type(owner)) and not issubclass(kind, np.ndarray):
        journal.expose(class_attribute(journal, kind, name))


def _expose_called_methods(journal: Journal, f: Any, given: Iterable[Any]) -> None:
    """Python code of the standard library calls some by name, as `contextlib.closing` does."""
    caller = f.__func__ if type(f) is MethodType else f
    is_python = type(caller) is FunctionType or (isinstance(f, type) and is_python_class(f))
    if is_python and package_of(f) != "dataclasses":  # which has its own ways of reading records
        for value in given:
            if is_users_class(type(value)):
                journal.expose_to(caller, value)


def hooks_its_functions(call: Function) -> Function:
    """Mark a replacement for a library's solver, which runs the user's functions with hooks."""
    _SOLVERS.append(call)
    return call


def _is_cached(f: Any, values: Iterable[Any]) -> bool:
    """Whether a cache of `functools` keeps this call's result, by keys that cannot change."""
    if cache_of(f) is None:
        return False
    is_plain = all(
        is_key(x) or inspect.getattr_static(x, "__hash__") is _BY_IDENTITY for x in values
    )
    return is_plain and f.cache_parameters()["maxsize"] != 0


def _with_own_fields(journal: Journal, record: Any) -> Any:
    """For code that copies the fields of a dataclass, and looks into none."""
    if (table := attributes(journal, record)) is None:
        return operands.exposed(journal, False, record)
    vars(copy := object.__new__(type(record))).update(journal.view(table))
    return copy


def _iterated(journal: Journal, has_hooks: bool, values: Any) -> Any:
    is_function = callable(values) and not hasattr(type(values), "__iter__")
    return values if is_function else operands.items(journal, values, has_hooks)


def _reduced(journal: Journal, values: Any) -> Any:
    if operands.is_stream(values) and not journal.is_outside(values):
        journal.before_iterating(values)
        return map(functools.partial(operands.contents, journal), values)
    return operands.contents(journal, values)


def _call_on_container(
    journal: Journal, intercept: Function, owner: Any, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    is_dict = isinstance(owner, dict)
    if is_dict and name in ("get", "setdefault") and args and is_key(journal.use_key(args[0])):
        if (handed := journal.read(owner, args[0])) is not MISSING:
            return handed
        if name == "setdefault":
            journal.store(owner, args[0], (*args, None)[1])
    elif name in _ADDING:
        journal.alter(owner)
        if type(owner) is set:
            args = tuple(operands.exposed(journal, False, x) for x in args)
        elif name in ("extend", "extendleft", "update"):
            args = tuple((operands.pairs if is_dict else operands.items)(journal, x) for x in args)
    elif is_container(owner) and name in ("keys", "values", "items", "copy", "_asdict", "_replace"):
        owner = journal.view(owner)
    else:
        if name in _TAKING or name == "setdefault":
            journal.measure(owner)
            journal.alter(owner)
        if not name.startswith("pop"):
            journal.expose((owner, args, kwargs))
        else:
            return journal.taken_from(owner, intercept(getattr(owner, name))(*args, **kwargs))
    return intercept(getattr(owner, name))(*args, **kwargs)


def _call_on_stream(journal: Journal, f: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A stream in memory is a container, which may be a log."""
    stream = kwargs.get("file") if f is print else f.__self__
    if type(stream) in STREAMS and journal.is_outside(stream):
        if not is_effect(f):
            journal.expose(stream)
            journal.give_up(impurity_of(f))
        journal.alter(stream)
    elif f is not print and not is_effect(f):
        journal.expose(stream)  # a body may have written it
    elif f is print and (type(stream) in STREAMS or _is_own_object(journal, stream)):
        journal.expose(args, makes_text=True)  # the function may read that text back
        _expose_method(journal, stream, "write")
    return call(*args, **kwargs)


def _is_own_object(journal: Journal, value: Any) -> bool:
    return is_users_class(type(value)) and not journal.is_outside(value)


def _call_getter(journal: Journal, f: Function, /, *args: Any) -> Any:
    journal.expose(args)
    journal.identify(f)
    return journal.call_again(functools.partial(f, *args))


def _call_method(owner: Any, name: str) -> Any:
    return getattr(owner, name)()


def _open(journal: Journal, f: Function, position: int, /, *args: Any, **kwargs: Any) -> Any:
    """A file that is only written is a log. Its mode is the argument at `position`."""
    if not set(kwargs.get("mode", "".join(args[position : position + 1]) or "r")) <= set("wabt"):
        journal.give_up(impurity_of(f))
    return f(*args, **kwargs)


def _getattr(journal: Journal, call: Function, owner: Any, name: str, *default: Any) -> Any:
    handed = read_attribute(journal, owner, journal.use_text(name))
    return call(owner, name, *default) if handed is MISSING else handed


def _hasattr(journal: Journal, call: Function, owner: Any, name: str) -> Any:
    return read_attribute(journal, owner, journal.use_text(name)) is not MISSING or call(
        owner, name
    )


def _setattr(journal: Journal, call: Function, owner: Any, name: str, *value: Any) -> Any:
    store_attribute(journal, owner, name, *(value or (MISSING,)))
    return call(owner, name, *value)


def _call_slot(journal: Journal, f: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Such as `object.__setattr__`. Any code that it runs gets hooks."""
    given = (f.__self__, *args) if type(f) is MethodWrapperType else args
    if f.__name__ == "__getattribute__":
        handed = read_attribute(journal, given[0], journal.use_text(given[1]), is_plain=True)
        if handed is not MISSING:
            return handed
    elif f.__name__ in ("__setattr__", "__delattr__"):
        owner, name, value = (*given, MISSING)[:3]
        store_attribute(journal, owner, name, value, is_plain=True)
    return call(*args, **kwargs)


def _is_hooked_slot(f: Any) -> bool:
    if type(f) is not MethodWrapperType and type(f) is not WrapperDescriptorType:
        return False
    if f.__name__ in ("__getattribute__", "__setattr__", "__delattr__"):
        return f.__objclass__ in PLAIN_CLASSES
    is_accessor = f.__objclass__ is property and f.__name__ in ("__get__", "__set__", "__delete__")
    return is_accessor or (f.__objclass__, f.__name__) == (type, "__call__")


def _vars(journal: Journal, _: Function, *owner: Any) -> Any:
    if not owner:
        journal.give_up(impurity_of(vars))
        return sys._getframe(1).f_locals
    if attributes(journal, *owner) is None:
        journal.expose(owner)
    return vars(*owner)


def _globals(journal: Journal, _: Function) -> Any:
    journal.adopt(table := sys._getframe(1).f_globals)
    return table


def _len(journal: Journal, call: Function, value: Any) -> Any:
    if is_container(value):
        journal.measure(value)
    else:
        operands.for_special(journal, value, "__len__")
    return call(value)


def _bool(journal: Journal, call: Function, value: Any = False) -> Any:
    operands.for_truth(journal, value)
    return call(value)


def _iter(journal: Journal, call: Function, values: Any, *sentinel: Any) -> Any:
    if sentinel:
        journal.expose(values)
    return call(values if sentinel else operands.items(journal, values, True), *sentinel)


def _next(journal: Journal, call: Function, values: Any, *default: Any) -> Any:
    if not operands.runs_hooked(journal, values, "__next__"):
        operands.items(journal, values)
    return call(values, *default)


def _dict(journal: Journal, call: Function, /, *pairs: Any, **named: Any) -> Any:
    return call(*[operands.pairs(journal, x) for x in pairs], **named)


def _is_of_kind(journal: Journal, call: Function, value: Any, kinds: Any) -> Any:
    """`isinstance` and `issubclass`, which a metaclass or a `__class__` property may answer."""
    if is_users_class(type(value)) and type(fetch(type(value), "__class__")) is property:
        journal.expose((value, fetch(type(value), "__class__")))
    for kind in kinds if type(kinds) is tuple else [kinds]:
        if type(kind) is not type and is_users_class(type(kind)):
            for name in "__instancecheck__", "__subclasscheck__":
                if is_users(check := class_attribute(journal, type(kind), name)):
                    journal.expose((check, kind))
    return call(value, kinds)


def _type(journal: Journal, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Making a class runs code of its bases and of its members."""
    if len(args) != 1:
        journal.expose((args, kwargs))
    return call(*args, **kwargs)


def _id(journal: Journal, call: Function, value: Any) -> Any:
    journal.identify(value)
    return call(value)


_SPECIAL: dict[int, Any] = {
    id(builtin): reader
    for builtin, reader in {
        getattr: _getattr, hasattr: _hasattr, setattr: _setattr, delattr: _setattr, vars: _vars,
        globals: _globals, type: _type, len: _len, bool: _bool, iter: _iter,
        next: _next, dict: _dict, id: _id, isinstance: _is_of_kind, issubclass: _is_of_kind,
    }.items()
}  # fmt: skip
