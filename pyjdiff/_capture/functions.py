"""Hooked copies of the user's functions."""

import weakref
from types import CellType, CodeType, FunctionType
from typing import Any

from pyjdiff._base.source import is_library_file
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


def _hooked_code(code: CodeType) -> CodeType:
    if id(code) not in _rewritten:
        copy, names = rewrite(code, _hooked_code)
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


def runs_unhooked(code: CodeType) -> bool:
    return not is_library_file(code.co_filename) and _rewritten.get(id(code), code) is not None


def wraps_users(f: Any) -> bool:
    """Whether `f` is a function of the user's under a library's decorator, such as np.errstate."""
    wrapped = vars(f).get("__wrapped__") if type(f) is FunctionType else None
    return wrapped is not None and (is_users(wrapped) or wraps_users(wrapped))


def hooked(f: Any) -> Any:
    """The hooked copy of a function of the user's. Anything else is returned as it is."""
    if is_users(f):
        return hooked_function(f)
    if wraps_users(f) and f.__closure__:
        return _copy(f, f.__code__, tuple(_hooked_cell(c, f.__wrapped__) for c in f.__closure__))
    return f


def hooked_function(f: Any) -> Any:
    """`hooked` for what is known to be a function of the user's."""
    code = _rewritten.get(id(f.__code__)) or _hooked_code(f.__code__)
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
