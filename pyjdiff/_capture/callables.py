"""The registry of callables: what the user's code calls in place of a library's function.

A rule takes the tape and the callee, and gives what to call, or None to leave it to the next rule.
Rules are asked from the most particular on: those for that very callable, for its class, for the
class of the object whose method it is, for its module, and for `ANYTHING`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, TypeVar

from pyjdiff._base.libraries import package_of
from pyjdiff._trace.tape import Tape

Function = Callable[..., Any]
Rule = Callable[[Tape, Any], Any]
R = TypeVar("R", bound=Function)

#: As the name of a module: the parent of all.
ANYTHING = ""

#: By id, since a callee need not be hashable. `_KEPT` sees to it that no other takes that id.
_OF_FUNCTIONS: dict[int, list[Rule]] = {}
_KEPT: list[Any] = []
_OF_GROUPS: dict[tuple[str, type | str], list[Rule]] = {}


def replaces(
    *functions: Any,
    instances_of: Iterable[type | str] = (),
    methods_of: Iterable[type | str] = (),
    modules: Iterable[str] = (),
    is_first: bool = False,
) -> Callable[[R], R]:
    """Register a rule. The name of a package stands for its classes, and subclasses count too."""
    groups: Any = {"instance": instances_of, "method": methods_of, "module": modules}

    def register(rule: R) -> R:
        _KEPT.extend(functions)
        lists = [_OF_FUNCTIONS.setdefault(id(f), []) for f in functions]
        lists += [_OF_GROUPS.setdefault((how, x), []) for how in groups for x in groups[how]]
        for rules in lists:
            rules.insert(0 if is_first else len(rules), rule)
        _rules_of_groups.cache_clear()
        return rule

    return register


def calls_through(*functions: Any, **groups: Any) -> Callable[[R], R]:
    """Register a function that is called with the callee, and then the callee's arguments."""

    def register(call: R) -> R:
        replaces(*functions, **groups)(lambda _, f: functools.partial(call, f))
        return call

    return register


def substitute(stand_ins: Mapping[Any, Function]) -> None:
    """Register what is called in place of each of some functions, with the same arguments."""
    replaces(*stand_ins)(lambda _, f: stand_ins[f])


def module_of(f: Any) -> str:
    # A wrapper's __module__ is that of the function it wraps, so its globals come first.
    module = f.__globals__.get("__name__") if type(f) is FunctionType else None
    return str(module or getattr(f, "__module__", ""))


@functools.lru_cache(maxsize=4096)
def _rules_of_groups(cls: Any, owner: Any, module: str | None) -> list[Rule]:
    keys: list[tuple[str, type | str]] = []
    for how, bases in ("instance", cls.__mro__), ("method", owner.__mro__):
        keys += [(how, x) for x in (*bases, *map(package_of, bases))]
    if module is not None:
        parts = module.split(".")
        keys += [("module", ".".join(parts[:n])) for n in range(len(parts), -1, -1)]
    return [rule for key in dict.fromkeys(keys) for rule in _OF_GROUPS.get(key, ())]


def has_own_rule(tape: Tape, f: Any) -> bool:
    """Whether a rule has an answer that is not for all of a module."""
    classes: Any = type(f), type(getattr(f, "__self__", None))
    rules = [*_OF_FUNCTIONS.get(id(f), ()), *_rules_of_groups(*classes, None)]
    return any(rule(tape, f) is not None for rule in rules)


def replacement_for(tape: Tape, f: Any, after: Rule | None = None) -> Any:
    """What the first rule that has an answer gives; or the first `after` a certain one."""
    classes: Any = type(f), type(getattr(f, "__self__", None))
    rules = [*_OF_FUNCTIONS.get(id(f), ()), *_rules_of_groups(*classes, module_of(f))]
    for rule in rules[rules.index(after) + 1 :] if after else rules:
        if (call := rule(tape, f)) is not None:
            return call
    return f
