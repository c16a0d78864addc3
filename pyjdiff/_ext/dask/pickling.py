"""A function as bytes, with the state that it reads as it is now."""

import contextlib
import io
import os
import pkgutil
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

from pyjdiff._base.source import is_in_package, is_library_file
from pyjdiff._capture.randomness import SOURCES
from pyjdiff._ext.dask.placement import needs
from pyjdiff._transforms.replacing import replacements

#: cloudpickle has one table of the modules that it copies.
_lock = threading.Lock()


def _is_own_source(filename: str) -> bool:
    is_source = filename.endswith(".py") and os.path.isabs(filename)
    return is_source and not (is_library_file(filename) or is_in_package(filename))


def _own_modules() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name != "__main__"
        if _is_own_source(str(vars(module).get("__file__")))
    ]


def _installed_name(value: Any) -> str | None:
    """Where a worker finds its own `value`, since a rule for a copy would apply to nothing."""
    package = str(getattr(value, "__module__", None)).partition(".")[0]
    filename = str(getattr(sys.modules.get(package), "__file__", None) or "")
    if not (is_library_file(filename) or is_in_package(filename)):
        return None
    if type(value) is FunctionType:
        for part in "", ".fget", ".fset", ".func", ".__func__", ".__wrapped__":
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                name = f"{value.__module__}:{value.__qualname__}{part}"
                if pkgutil.resolve_name(name) is value:
                    return name
    modules = [(n, m) for n, m in list(sys.modules.items()) if n.partition(".")[0] == package]
    members = ((f"{n}:{key}", x) for n, m in modules if m for key, x in list(vars(m).items()))
    return next((name for name, x in members if x is value), None)


def pickled(f: Any) -> bytes:
    """The pickle of `f` with what is replaced, and then that of the random generators in it."""
    cloudpickle, modules, generators = needs("cloudpickle"), _own_modules(), []
    homes = {id(x): f"{m.__name__}:{name}" for m in modules for name, x in list(vars(m).items())}
    given = replacements()
    owners = (getattr(original, "__self__", None) for original, _ in given)
    named = {id(x): _installed_name(x) for x in (*owners, *(pair[0] for pair in given))}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
        def reducer_override(self, value: Any) -> Any:
            if name := named.get(id(value)):
                return pkgutil.resolve_name, (name,)
            if isinstance(value, SOURCES):
                generators.append(value)
            elif id(value) in homes and not isinstance(value, (FunctionType, ModuleType, type)):
                try:
                    cloudpickle.dumps(value, buffer_callback=lambda _: None)
                except Exception:  # a lock or a Julia function, which each process makes for itself
                    return pkgutil.resolve_name, (homes[id(value)],)
            return super().reducer_override(value)

    with _lock, contextlib.ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in modules:  # a worker would import it, and so read its own copy of a variable
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler = Pickler(stream := io.BytesIO())
        pickler.dump((f, given))
        pickler.dump(generators)
    return stream.getvalue()
