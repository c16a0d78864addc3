"""Which functions get hooks, and their hooked copies."""

import functools
import weakref
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from pyjdiff._base.libraries import CONVERGING, HOOKED_ON_DEMAND
from pyjdiff._base.source import is_library_file, is_our_file
from pyjdiff._capture.given import GIVEN, given_for
from pyjdiff._capture.rewriting import rewrite
from pyjdiff._trace.current import CURRENT

#: By the id of a code object (those from different files can compare equal): its hooked copy, or
#: None if it is one.
_rewritten: dict[int, CodeType | None] = {}
#: By the id of a hooked copy, the names that it and the functions defined in it may read.
_names_read: dict[int, frozenset[str]] = {}
#: By the id of a hooked copy, code like that which it was made from.
_originals: dict[int, CodeType] = {}


def _remember(table: dict[int, Any], code: CodeType, entry: Any) -> None:
    table[id(code)] = entry
    weakref.finalize(code, table.pop, id(code), None).atexit = False


def hooked_code(code: CodeType) -> CodeType:
    if id(code) not in _rewritten:
        copy, names = rewrite(code, hooked_code)
        inner = (_names_read[id(c)] for c in copy.co_consts if type(c) is CodeType)
        _remember(_names_read, copy, names.union(*inner))
        _remember(_originals, copy, code.replace())  # `code` itself would never be freed
        _remember(_rewritten, copy, None)
        _remember(_rewritten, code, copy)
    return _rewritten[id(code)] or code


def note_hooked(variant: CodeType, code: CodeType) -> None:
    """`variant` is made from the hooked `code`, and has its hooks."""
    _remember(_rewritten, variant, None)
    _remember(_originals, variant, without_hooks(code))


def without_hooks(code: CodeType) -> CodeType:
    return _originals.get(id(code), code)


def is_users(f: Any) -> bool:
    return type(f) is FunctionType and not is_library_file(f.__code__.co_filename)


def is_hooked_on_demand(f: Any) -> bool:
    if type(f) is not FunctionType or not is_library_file(f.__code__.co_filename):
        return False
    if is_listed(f.__globals__.get("__name__"), f.__code__.co_qualname):
        return True
    # The decorator of another library only passes the call on.
    wrapped = vars(f).get("__wrapped__")
    return (
        wrapped is not None
        and not is_our_file(f.__code__.co_filename)
        and is_hooked_on_demand(wrapped)
    )


@functools.cache
def is_listed(module: Any, name: str) -> bool:
    """Whether a library's function of that qualified name gets hooks on demand."""
    # A formula is evaluated in the variables of the frame that has passed it.
    if name.endswith("from_formula") or (dotted := f"{module}.{name}").startswith((*CONVERGING,)):
        return False
    return dotted.startswith((*HOOKED_ON_DEMAND,))


def has_hooks(code: CodeType) -> bool:
    return _rewritten.get(id(code), code) is None


def runs_unhooked(code: CodeType) -> bool:
    """Whether it is the user's code, in its original form."""
    return not is_library_file(code.co_filename) and not has_hooks(code)


def wraps_users(f: Any) -> bool:
    """Whether `f` is a function of the user's under a library's decorator, such as np.errstate."""
    wrapped = vars(f).get("__wrapped__") if type(f) is FunctionType else None
    return wrapped is not None and always_gets_hooks(wrapped)


def always_gets_hooks(f: Any) -> bool:
    return is_users(f) or wraps_users(f) or id(f) in GIVEN


def hooked(f: Any) -> Any:
    """The hooked copy of a function of the user's. Anything else is returned as it is."""
    if GIVEN and CURRENT.tape is not None and (call := given_for(f)) is not None:
        return call
    if is_users(f):
        return hooked_function(f)
    if type(f) is MethodType and always_gets_hooks(f.__func__):
        return MethodType(hooked(f.__func__), f.__self__)
    if type(f) is functools.partial and (inner := hooked(f.func)) is not f.func:
        return functools.partial(inner, *f.args, **f.keywords)
    if wraps_users(f) and f.__closure__:
        return _copy(f, f.__code__, tuple(_hooked_cell(c, f.__wrapped__) for c in f.__closure__))
    return f


def hooked_function(f: Any) -> Any:
    """The hooked copy of any Python function."""
    code = _rewritten.get(id(f.__code__)) or hooked_code(f.__code__)
    if (tape := CURRENT.tape) is not None and tape.journal is not None:
        tape.journal.enter(f, copy := _copy(f, code, f.__closure__), _names_read[id(code)])
        return copy
    return f if code is f.__code__ else _copy(f, code, f.__closure__)


def _copy(f: Any, code: CodeType, closure: Any) -> Any:
    copy = FunctionType(code, f.__globals__, f.__name__, f.__defaults__, closure)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy


def _hooked_cell(cell: CellType, wrapped: Any) -> CellType:
    try:
        return CellType(hooked(wrapped)) if cell.cell_contents is wrapped else cell
    except ValueError:  # it is empty
        return cell
