"""Whether a call of a library's Python code needs hooks.

Such a library is large, and most calls of it are on constants. So each runs as it is,
unless it can reach a value with a gradient. A wrong guess costs no more than a refusal.
"""

import sys
from collections.abc import Iterable
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from numpy import ndarray

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.libraries import HOOKED_FOR_ANY_TRACER, package_of
from pyjdiff._base.memory import owner_of
from pyjdiff._base.source import is_library_file, is_our_file
from pyjdiff._capture.callables import module_of
from pyjdiff._capture.functions import has_hooks
from pyjdiff._capture.reach import ATOMS, KEEPERS, hidden_by
from pyjdiff._capture.walking import parts_of
from pyjdiff._trace.subclasses import SubclassTracer
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import Tracer

_PLAIN = ATOMS - {Tracer, SubclassTracer}
#: The search takes the nearest objects first, and ends after so many; or sooner for the standard
#: library, whose methods run often, on registries that lead to a whole package.
_MOST_OBJECTS, _MOST_FOR_STANDARD = 4000, 60


def is_in_hooked_library() -> bool:
    """Whether the code that a hook is working for is a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_our_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return False
    return has_hooks(frame.f_code) and is_library_file(frame.f_code.co_filename)


def _takes_any_tracer(f: Any) -> bool:
    owner = f.__self__ if type(f) is MethodType else f
    if type(f) is FunctionType:  # a static method has only its name to show its class
        owner = f.__globals__.get(f.__qualname__.partition(".")[0])
    cls: Any = owner if issubclass(type(owner), type) else type(owner)
    return not HOOKED_FOR_ANY_TRACER.isdisjoint(cls.__mro__)


def reaches_gradient(tape: Tape, f: Any, args: Iterable[Any] = ()) -> bool:
    """Whether a callee or its `args` lead to a differentiated or mapped value.

    Once a library has hooks any traced value counts, since one that went plain would be guarded.
    """
    any_counts = tape.replayed and (_takes_any_tracer(f) or is_in_hooked_library())
    if not (tape.open_regions or any_counts):
        return False
    queue, seen = [*args, f], set()
    is_standard = module_of(f).partition(".")[0] in sys.stdlib_module_names
    most = _MOST_FOR_STANDARD if is_standard else _MOST_OBJECTS
    for value in queue:
        if (kind := type(value)) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if kind is Tracer:
            node = (value if value._base is None else value._base)._node
            if node.tape is tape and (any_counts or node.regions & tape.open_regions):
                return True
        elif kind is LazyList or (tape.hides_writes and hidden_by(tape, value)):
            return True
        elif kind is ndarray and id(owner_of(value)) in tape.promotions:
            return True  # a write of no elements hides nothing, and yet a tracer stands for it
        elif len(seen) < most and not _PLAIN.issuperset(map(type, parts := _parts(value))):
            queue += parts
    return False


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, (type, ModuleType)) or package_of(kind) in KEEPERS:
        return []
    return [] if kind is dict and "__builtins__" in value else parts_of(value)
