"""pandas: a Series or a DataFrame holds traced columns beside its true numbers."""

import functools
import importlib
from typing import Any

from pyjdiff._base.errors import own_name
from pyjdiff._base.libraries import IMPURE, LibraryType, library_type, register_type
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.labelled import ACCESSES
from pyjdiff._ext.labelled.registration import Labelled, register
from pyjdiff._trace.labels import Floats, Rebuild
from pyjdiff._trace.tape import Tape


@functools.cache
def _ours(name: str) -> Any:
    """These modules import pandas, so they wait until the user's code has."""
    importlib.import_module(f"{__name__}.operands")
    return importlib.import_module(f"{__name__}.{name}")


def _late(module: str, name: str) -> Any:
    return lambda *args: getattr(_ours(module), name)(*args)


class _Table(Labelled):
    with_values = staticmethod(_late("operands", "with_values"))
    operand = staticmethod(_late("operands", "operand"))
    owner = staticmethod(_late("tables", "table_of"))
    untraced = staticmethod(_late("tables", "untraced"))
    call = staticmethod(_late("functions", "call_numpy"))

    def relabelled(self, like: Any, values: Any) -> Any:
        return self.with_values(like, values)

    def floats_of(self, value: Any) -> Floats | None:
        return _ours("operands").floats_of(value)

    def taken_apart(self, value: Any) -> tuple[Any, Rebuild]:
        return _ours("operands").taken_apart(value)


class _Index(LibraryType):
    is_hashed_by_contents = True

    def methods(self, cls: type) -> dict[str, Any]:
        return _ours("operands").INDEX_OPERATORS


@replaces(modules=["pandas"])
def _function(_: Tape, f: Any) -> Any:
    if hasattr(type(f), "_eval_expression"):  # of pd.col, which has every attribute
        return f
    if own_name(f) in ("query", "eval"):  # which read their caller's variables
        return None
    return functools.partial(_ours("functions").call, f)


@replaces(instances_of=[type])
def _subclass(tape: Tape, cls: Any) -> Any:
    """One that inherits its constructor."""
    return _function(tape, cls) if isinstance(library_type(cls), _Table) else None


register("pandas", "NDFrame", _Table(), _late("functions", "handed_back"))
register_type("pandas.Index", _Index())
ACCESSES["pandas"] = _late("operands", "accessed")
IMPURE.update(("get_option", "pandas.query"))
