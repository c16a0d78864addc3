"""What the user's code may do while large arrays are borrowed, and not copied.

Only what is known to write nowhere but into its own operands is let through. Anything else ends the
borrowing for the whole trace, since it may still be running when a later array is used: a library
that calls back, a `with` block, or a loader that fills one buffer again and again.
"""

import builtins
import functools
import gc
import types
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._intercept.functions import is_users, runs_unhooked
from pyjdiff._source import is_library_file, is_our_file
from pyjdiff._tracing.borrowing import stop_borrowing
from pyjdiff._tracing.tape import CURRENT, Tape
from pyjdiff._tracing.tracer import Tracer

Function = Callable[..., Any]

_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"}
_VALUES = frozenset((Tracer, np.ndarray, float, int, bool, complex, *_NUMPY_NUMBERS))
_DTYPES = {type(np.dtype(number)) for number in _NUMPY_NUMBERS}
_ATOMS = _VALUES | _DTYPES | {str, range, slice, types.NoneType, types.EllipsisType, np.errstate}
_VIEWS = tuple(map(type, ({}.keys(), {}.values(), {}.items())))
_CONTAINERS = frozenset((list, tuple, dict, OrderedDict, *_VIEWS))
_SAMPLES: tuple[Any, ...] = ([], (), range(0), {}, {}.values(), {}.items())
_ITERATORS = frozenset(type(f(items)) for f in (iter, reversed) for items in _SAMPLES) - {reversed}
_COMBINED_ITERATORS = (zip, enumerate)
#: An attribute of one of these types is fetched, or set, by no code but Python's own.
_INERT_DESCRIPTORS = (
    types.FunctionType,
    staticmethod,
    classmethod,
    types.MemberDescriptorType,
    type(namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type(np.sum))
#: These write into no array. The second lot also run the special methods of a container's items.
_BUILTINS, _BUILTINS_OF_ITEMS = (
    frozenset(id(vars(builtins)[name]) for name in names.split())
    for names in (
        "abs bool divmod enumerate float int iter len list pow range reversed round slice tuple "
        "zip",
        "all any dict format max min print sorted str sum",
    )
)
#: By the id of a function of NumPy's, how many of its leading arguments it only reads.
_READERS = {id(np.shape): 1, id(np.size): 1, id(np.dot): 2}
_DEEPEST = 4


def _is_container(kind: type) -> bool:
    return kind in _CONTAINERS or (kind.__base__ is tuple and "_fields" in vars(kind))


def _is_plain_type(value: Any) -> bool:
    return type(value) is type and value in _ATOMS


def _is_passive(value: Any) -> bool:
    """Whether its special methods run nothing that the hooks do not see."""
    kind = type(value)
    if kind in _ATOMS or kind in _ITERATORS or _is_container(kind):
        return True
    if kind in _COMBINED_ITERATORS:
        parts = gc.get_referents(value)
        inner = (x for part in parts for x in (part if type(part) is tuple else (part,)))
        return all(_is_passive(x) for x in inner if hasattr(type(x), "__next__"))
    if kind is types.GeneratorType:
        code = value.gi_code
        is_seen = is_our_file(code.co_filename) or not is_library_file(code.co_filename)
        return is_seen and not runs_unhooked(code) and not value.gi_suspended
    return _is_plain_type(value)


def before_using(*values: Any) -> None:
    """The special methods of `values` are about to run."""
    tape = CURRENT.tape
    if tape is not None and tape.borrowed is not None and not all(map(_is_passive, values)):
        stop_borrowing(tape)


@functools.lru_cache(maxsize=1024)
def _has_passive_attributes(cls: type) -> bool:
    if cls in _ATOMS or cls in _CONTAINERS or cls in (types.SimpleNamespace, np.ufunc):
        return True
    return cls is types.ModuleType or all(
        _is_inert_member(name, member)
        for base in cls.__mro__
        if base not in (object, tuple)
        for name, member in vars(base).items()
    )


def _is_inert_member(name: str, member: Any) -> bool:
    if name in ("__getattr__", "__getattribute__"):
        return False
    if type(member) is property:  # which is called with hooks, if it is the user's
        return is_users(member.fget)
    is_descriptor = hasattr(type(member), "__get__") and name not in ("__dict__", "__weakref__")
    return not is_descriptor or type(member) in _INERT_DESCRIPTORS


def before_getting_attribute(owner: Any) -> None:
    tape, cls = CURRENT.tape, type(owner)
    if tape is not None and tape.borrowed is not None and not _has_passive_attributes(cls):  # type: ignore[arg-type]
        stop_borrowing(tape)


def before_setting_attribute(owner: Any, name: str) -> None:
    cls: Any = type(owner)
    if cls.__setattr__ is not object.__setattr__ or hasattr(cls, name):
        stop_borrowing(CURRENT.tape)


def checked_call(tape: Tape, f: Any, package: str, call: Function) -> Function:
    """`call`, which stands for the callable `f` of a library, in a trace that may borrow."""
    owner: Any = getattr(f, "__self__", None)
    kind = type(owner)
    if f is super or f is isinstance:
        return call
    if id(f) in _BUILTINS_OF_ITEMS:
        return functools.partial(_call_on_items, call)
    if id(f) in _BUILTINS or package == "math" or kind in _CONTAINERS or kind is str:
        return functools.partial(_call_builtin, call)
    if kind in _VALUES or (kind is np.ufunc and owner.ntypes > 1):
        return functools.partial(_call_on_arrays, tape, owner, 0, call)
    if type(f) is np.ufunc and f.ntypes > 1:  # those of one type may be made of Python's functions
        return functools.partial(_call_on_arrays, tape, None, f.nin, call)
    is_function = type(f) in _FUNCTIONS and (owner is None or kind is types.ModuleType)
    if package in ("numpy", "scipy") and (is_function or _is_plain_type(f)):
        return functools.partial(_call_on_arrays, tape, None, _READERS.get(id(f), 0), call)
    stop_borrowing(tape)
    return call


def _call_builtin(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    before_using(*args, *kwargs.values())
    return call(*args, **kwargs)


def _call_on_items(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    for value in args:
        if _is_container(type(value)):
            before_using(*value)
    return _call_builtin(call, *args, **kwargs)


def _call_on_arrays(
    tape: Tape, owner: Any, read: int, call: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """It may write into any array that it is given, but for its first `read` arguments."""
    for position, value in enumerate((*args, *kwargs.values())):
        _before_passing(tape, value, may_write=position >= min(read, len(args)))
    if type(owner) is np.ndarray:
        _before_passing(tape, owner, may_write=True)
    return call(*args, **kwargs)


def _before_passing(tape: Tape, value: Any, may_write: bool, depth: int = 0) -> None:
    kind = type(value)
    if tape.borrowed is None:
        return
    if kind is np.ndarray:
        if may_write and tape.borrowed:
            tape.borrowed.copy_overlapping(value)
    elif (kind is list or kind is tuple) and depth < _DEEPEST:
        for item in value:
            _before_passing(tape, item, may_write, depth + 1)
    elif kind not in _ATOMS and not _is_plain_type(value):
        stop_borrowing(tape)
