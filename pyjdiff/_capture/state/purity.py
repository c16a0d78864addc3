"""Whose code a callable is, and what a library's callable may depend on besides its arguments."""

import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pyjdiff._base.classes import member_of
from pyjdiff._base.errors import name_of, own_name
from pyjdiff._base.libraries import IMPURE, PURE
from pyjdiff._base.source import is_in_package, is_library_file
from pyjdiff._capture.draws import DRAWS
from pyjdiff._capture.functions import always_gets_hooks, is_users
from pyjdiff._capture.places import STREAMS, attributes_of

_IMPURE_PREFIXES = ("read_", "open_", "load_", "fetch_")
#: Pure, in packages that are not.
_PURE_NAMES = frozenset("Path basename dirname fspath getpid join joinpath".split())
#: Methods by which the tensor of any library gives up its numbers.
_CONVERSIONS = frozenset("to_numpy numpy detach cpu item tolist double float".split())

#: They only show or record something, so it is enough that they run while a function is traced.
_EFFECT_PACKAGES = frozenset(("logging", "py_warnings", "pytest", "warnings"))
_EFFECTS = frozenset(
    """
    print write writelines writerow writerows write_text write_bytes flush close sleep acquire
    release
    """.split()
)
#: Python 3.14 calls these where the hooks see it. A lock or the like changes no result.
_EFFECTS |= {"__enter__", "__exit__"}

_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9


def _package(module: Any) -> str:
    return str(module).partition(".")[0].lstrip("_")


def package_of(f: Any) -> str:
    """Of a function, a method, a class or an instance."""
    f = f.__func__ if type(f) is MethodType else f
    if type(f) is FunctionType:  # a wrapper has the `__module__` of what it wraps
        return _package(f.__globals__.get("__name__"))
    if issubclass(type(f), type):
        return _package(f.__module__)
    if type(f).__module__ == "builtins":  # a compiled function or method
        owner = getattr(f, "__objclass__", None) or getattr(f, "__self__", None)
        if type(owner) is ModuleType:
            return _package(owner.__name__)
        if type(f) is BuiltinFunctionType and (owner is None or f.__module__ is not None):
            return _package(f.__module__)
        if owner is not None:
            return _package(_definer(owner, f.__name__).__module__)
    is_function = is_compiled(f) or (wrapped_by(f) is not None and not is_decorated(f))
    return _package(getattr(f, "__module__", None) if is_function else type(f).__module__)


def is_compiled(f: Any) -> bool:
    """Whether it is a function that Cython or the like has made, and no object with contents."""
    is_function = callable(f) and hasattr(type(f), "__get__")
    return is_function and not is_python_class(type(f)) and wrapped_by(f) is None


def _definer(owner: Any, name: str) -> type:
    cls = owner if issubclass(type(owner), type) else type(owner)
    compiled = (base for base in (*cls.__mro__, type) if not is_python_class(base))  # past super()
    return next((base for base in compiled if name in vars(base)), cls)


def is_users_module(module: Any) -> bool:
    filename = vars(module).get("__file__")
    if filename:
        return not is_library_file(filename)
    name = _package(module.__name__)
    return not (name in PURE or {name, "_" + name} & sys.stdlib_module_names)


def is_python_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE) == _HEAP_TYPE and "cython" not in cls.__name__


def _is_users_class(cls: type) -> bool:
    """One that `make_dataclass` or `type` made may name a module of the standard library."""
    if not is_python_class(cls):
        return False
    module = sys.modules.get(cls.__module__)
    if module is None or is_users_module(module):
        return True
    return cls.__module__ in ("builtins", "types", "abc") and cls not in vars(module).values()


is_users_class: Callable[[Any], bool] = functools.lru_cache(maxsize=4096)(_is_users_class)


def key_methods(cls: type) -> tuple[Any, ...]:
    """The functions of the user's by which a dict hashes and compares the instances of `cls`."""
    if not is_users_class(cls):
        return ()
    methods = (member_of(cls.__mro__, name) for name in ("__hash__", "__eq__"))
    return tuple(filter(is_users, methods))


def is_installed(definition: Any) -> bool:
    """Whether a module, a class or a function is from an installed package."""
    if type(definition) is FunctionType:
        return is_in_package(definition.__code__.co_filename)
    is_module = issubclass(type(definition), ModuleType)
    module = definition if is_module else sys.modules.get(str(definition.__module__))
    return is_in_package(getattr(module, "__file__", None) or "")


def wrapped_by(f: Any) -> Any:
    """The function under a decorator, or None."""
    return (attributes_of(f) or {}).get("__wrapped__")


def is_decorated(f: Any) -> bool:
    """Whether any wrapper, such as a cache or a compiler's, has code with hooks under it."""
    wrapped = wrapped_by(f)
    return wrapped is not None and (always_gets_hooks(wrapped) or is_decorated(wrapped))


def is_effect(f: Any) -> bool:
    owner = getattr(f, "__self__", None)
    if issubclass(type(owner), logging.Logger) or package_of(f) in _EFFECT_PACKAGES:
        return True
    is_bar = owner is not None and package_of(f) == "tqdm"
    return is_bar or own_name(f) in _EFFECTS


def is_pure(f: Any) -> bool:
    """Whether a library's callable gives the same again, for arguments with the same contents."""
    if any(f is cls or type(getattr(f, "__self__", None)) is cls for cls in STREAMS):
        return True  # a stream in memory is a container, and one from outside is followed as such
    name = own_name(f)
    if name in IMPURE or f"{package_of(f)}.{name}" in IMPURE or name.startswith(_IMPURE_PREFIXES):
        return False
    if type(f) is np.ufunc and set(f.types) == {"O" * f.nin + "->" + "O" * f.nout}:
        return False  # it hides a Python function
    if is_conversion(f):
        return True
    is_standard = name in _PURE_NAMES and package_of(f) in (
        "pathlib",
        "posixpath",
        "ntpath",
        "posix",
        "nt",
    )
    return package_of(f) in PURE or is_standard or is_effect(f)


def is_pure_class(cls: type) -> bool:
    """Whether the methods of a library's class depend on nothing but the instance's contents."""
    return package_of(cls) in PURE


def is_getter(f: Any) -> bool:
    """Whether it only fetches some state, so that it can be called again to check that."""
    owner, name = getattr(f, "__self__", None), own_name(f)
    if name == "get" and (owner is os.environ or type(owner) is ContextVar):
        return True
    return type(f) is weakref.ref or any(
        f is known
        for known in (os.getenv, os.path.exists, os.path.isdir, os.path.isfile, np.geterr)
    )


def is_conversion(f: Any) -> bool:
    owner = getattr(f, "__self__", None)
    return own_name(f) in _CONVERSIONS and hasattr(type(owner), "__array__")


def impurity_of(f: Any) -> str:
    if package_of(f) in ("random", "secrets", "uuid") or own_name(f) == "urandom":
        return DRAWS
    return f"calls {name_of(f)}, which may give something else each time"
