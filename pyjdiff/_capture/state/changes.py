"""Naming the state that a check has found changed, from the check's own source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

from pyjdiff._capture.places import SLOTS, is_atom

_VARIABLE = re.compile(r"\bv\d+\b")
#: A constant that is not called.
_ROOT = re.compile(r"\bc\d+\b(?!\()")
#: Only the tests for aliases pass a function several variables.
_COMPARES_MANY = re.compile(r"if not \(c\d+\((\[|\w+, )")


@dataclass
class Changes:
    #: The lines of the check, its constants, and the holder and the key of each place's variable.
    lines: Sequence[str]
    constants: dict[str, Any]
    places: dict[str, tuple[str, Any]]
    #: The number of the line that failed last.
    failed: Sequence[int]
    #: The names of the leaves of the arguments.
    leaves: Sequence[str] = ()

    def latest(self) -> str:
        line = self.lines[self.failed[-1]]
        if _COMPARES_MANY.match(line):
            return "the sharing of memory among the objects that it uses"
        name = self._subject(line)
        return (
            f"`{name.removesuffix('.__dict__')}`" if name else "the result of a library's function"
        )

    def _subject(self, text: str) -> str:
        if found := _VARIABLE.search(text):
            return self._name(found[0])
        if found := re.search(r"leaves\[(\d+)\]", text):
            return self.leaves[int(found[1])]
        return self._name(found[0]) if "()" not in text and (found := _ROOT.search(text)) else ""

    def _name(self, variable: str) -> str:
        if variable in self.constants:
            return self._root(self.constants[variable])
        if variable not in self.places:
            return self._subject(self.lines[int(variable[1:])].partition(" = ")[2])
        holder, key = self.places[variable]
        name, root = self._name(holder), self.constants.get(holder)
        if type(root) is CellType:
            return name
        if type(key) in SLOTS:
            return f"{name}.{key.__name__}"
        if type(root) is dict and "__name__" in root and type(key) is str:  # a module's globals
            return key
        if name.endswith(".__dict__") or isinstance(root, (type, ModuleType)):
            return f"{name.removesuffix('.__dict__')}.{key}"
        return f"{name}[{repr(key) if is_atom(key) else '...'}]"

    def _root(self, value: Any) -> str:
        if issubclass(type(value), (type, FunctionType, ModuleType)):
            return value.__name__
        if type(value) is CellType:
            for f in self.constants.values():
                cells = f.__closure__ or () if type(f) is FunctionType else ()
                for position, cell in enumerate(cells):
                    if cell is value:
                        return f.__code__.co_freevars[position]
            return "<a variable of an enclosing function>"
        return f"<{type(value).__name__}>"
