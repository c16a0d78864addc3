"""The check that state is as a trace found it, written as one straight-line Python function.

It goes by the way that each value was reached, so another list of the same shape passes too.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import CellType
from typing import Any, NamedTuple

from pyjdiff._capture.places import DICTS, MISSING, SLOTS, fetch, is_atom, same
from pyjdiff._capture.state.changes import Changes

#: From the leaves of a call's arguments to the values that a run needs, or None if it must not run.
Check = Callable[[list[Any]], tuple[Any, ...] | None]


class Variable(NamedTuple):
    """A value of the check."""

    name: str
    #: The way to it, by which later traces know it.
    path: Hashable
    #: What it held when the function was traced.
    value: Any


class Guards:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"MISSING": MISSING, "fetch": fetch, "same": same}
        #: By the name of each place's variable, that of its holder and its key.
        self._places: dict[str, tuple[str, Any]] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name

    def root(self, value: Any) -> Variable:
        return Variable(self.constant(value), id(value), value)

    def define(self, expression: str, path: Hashable, value: Any) -> Variable:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return Variable(name, path, value)

    def place(self, holder: Variable, key: Any, value: Any) -> Variable:
        """The variable for a place, which holds `value` now."""
        kind, constant = type(holder.value), self.constant(key)
        if kind in DICTS and type(key) not in SLOTS:
            expression = f"{holder.name}.get({constant}, MISSING)"
        elif value is not MISSING and kind is CellType:
            expression = f"{holder.name}.cell_contents"
        elif value is not MISSING and type(key) in SLOTS:
            expression = f"{self.constant(key.__get__)}({holder.name})"
        elif issubclass(kind, type):
            expression = f"{self.constant(vars(holder.value))}.get({constant}, MISSING)"
        else:
            expression = f"fetch({holder.name}, {constant})"
        variable = self.define(expression, (holder.path, key), value)
        self._places[variable.name] = holder.name, key
        return variable

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return fail({len(self._lines)})")

    def require_same(self, variable: Variable) -> None:
        name, expected = variable.name, self.constant(variable.value)
        is_value = is_atom(variable.value) and variable.value is not MISSING
        self.require(f"{name} is {expected}" + f" or same({name}, {expected})" * is_value)

    def require_type(self, variable: Variable) -> None:
        self.require(f"type({variable.name}) is {self.constant(type(variable.value))}")

    def call(self, f: Callable[..., Any], *names: str) -> str:
        return f"{self.constant(f)}({', '.join(names)})"

    def compile(self, results: Sequence[str]) -> Check:
        lines = [*self._lines, f"return ({''.join(name + ', ' for name in results)})"]
        body = "".join(f"\n        {line}" for line in lines)
        handler = "except Exception as error: return fail(error.__traceback__.tb_lineno - 3)"
        source = f"def check(leaves):\n    try:{body}\n    {handler}"
        self._names["fail"] = (failed := deque[int](maxlen=1)).append
        exec(compile(source, __file__, "exec"), self._names)
        check = self._names.pop("check")
        check.changes = Changes(lines, self._names, self._places, failed)
        return check


def what_changed(check: Check, leaves: Sequence[str]) -> str:
    """The state that `check` last failed for, by its name. `leaves` are the arguments' names."""
    return replace(vars(check)["changes"], leaves=leaves).latest()
