"""Copies of code objects in which variables, operands and callees pass through hooks.

Bytecode is rewritten, and not source, because functions from `exec` or a REPL have none. Every
original instruction stays, with its line; a hook only swaps what is on the stack before it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any

from pyjdiff._capture.branch_sites import with_branch_sites
from pyjdiff._capture.bytecodes import WITHOUT_HOOKS, assemble, name_of, read, refuse_code
from pyjdiff._capture.flow import ITERATOR, library
from pyjdiff._capture.loop_heads import LOAD_CELL, Op, subscript, with_loop_heads
from pyjdiff._capture.places import MISSING

if TYPE_CHECKING:
    from bytecode import Instr

_VERSION = sys.version_info[:2]


#: By name: see `install_hooks`.
_hooks: dict[str, object] = {}

#: Instructions that use one value: the hook for it, and how deep in the stack it is.
_OPERANDS = {
    name: (hook, depth)
    for hook, depth, names in (
        ("iterable", 1, "GET_ITER"),
        ("stored", 1, "STORE_NAME"),
        ("yielded_from", 1, "GET_YIELD_FROM_ITER"),
        ("interpolated", 1, "BUILD_TEMPLATE"),
        ("unpacked", 1, "UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND"),
        ("merged", 1, "DICT_MERGE DICT_UPDATE SET_UPDATE"),
        ("formatted", 1, "CONVERT_VALUE FORMAT_SIMPLE"),
        ("formatted", 2, "FORMAT_WITH_SPEC"),
        ("tested", 1, "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
        ("entered", 1, "BEFORE_WITH LOAD_SPECIAL"),
        ("matched", 1, "MATCH_MAPPING MATCH_SEQUENCE"),
        ("matched", 3, "MATCH_CLASS"),
        ("keyed", 1, "SET_ADD"),
        ("keyed", 2, "MAP_ADD"),
        ("signed", 1, "UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT INTRINSIC_UNARY_POSITIVE"),
    )
    for name in names.split()
}

#: Instructions that use the top two values, and their hooks.
_PAIRS = {
    "COMPARE_OP": "comparison",
    "CONTAINS_OP": "membership",
    "IS_OP": "identity",
    "DELETE_SUBSCR": "delete",
}

#: Instructions that look up an attribute of the top of the stack, and their hooks.
_LOOKUPS = {
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "DELETE_ATTR": "delete_attribute",
}

#: Instructions that take the truth of the top of the stack, and leave only that.
_CONSUMERS = {"TO_BOOL"}
if _VERSION < (3, 13):  # later versions put TO_BOOL before these
    _CONSUMERS.update(
        """
        POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE
        POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
        """.split()
    )

_CALL = "PRECALL" if _VERSION == (3, 11) else "CALL"
#: Any other instruction is refused, since it may need a hook.
KNOWN = WITHOUT_HOOKS.union(
    _OPERANDS,
    _PAIRS,
    _LOOKUPS,
    _CONSUMERS,
    """
    BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_MAP BUILD_SET CALL_FUNCTION_EX CALL_KW DELETE_DEREF
    DELETE_GLOBAL FORMAT_VALUE IMPORT_FROM LOAD_DEREF LOAD_GLOBAL LOAD_SUPER_ATTR MAKE_CELL PRECALL
    RAISE_VARARGS RETURN_VALUE STORE_ATTR STORE_DEREF STORE_GLOBAL STORE_SLICE STORE_SUBSCR
    UNARY_NOT YIELD_VALUE
    """.split(),
)
_COMPREHENDED = ("GET_ITER", "GET_AITER")
#: From 3.13 on, the slot for `self` lies between the callee and its arguments.
_SELF_SLOT = int(_VERSION >= (3, 13))
#: Makes a callee of the top of the stack.
_NULL: list[Op] = [("PUSH_NULL",)] if _SELF_SLOT else [("PUSH_NULL",), ("SWAP", 2)]


def install_hooks(**hooks: Callable[[Any], Any]) -> None:
    """Hooks on one value return its replacement. Hooks on several take them as a tuple, and return
    it reversed, ready to be unpacked."""
    for name, hook in hooks.items():
        # `object[x]` calls the hook. Unlike a call, that is one instruction in every Python.
        _hooks[name] = type("Hook", (), {"__getitem__": staticmethod(hook)})()


@dataclass(frozen=True, slots=True, eq=False)
class Name:
    """The name of a variable or an attribute, for a hook."""

    text: Any
    #: Whether it is the target of `+=` or its kin.
    is_updated: bool


def rewrite(
    code: CodeType, nested: Callable[[CodeType], CodeType]
) -> tuple[CodeType, frozenset[str]]:
    """`code` with hooks, and with `nested` applied to the functions defined in it.

    With it come the names and keys that it reads, other than to update them.
    """
    bytecode = read(code)
    instructions = [item for item in bytecode if isinstance(item, library.Instr)]
    for instruction in instructions:
        if (opname := name_of(instruction)) not in KNOWN:
            refuse_code(code, f"has the unknown instruction {opname}", instruction.lineno)
    updated = _updated_targets(instructions)
    rewritten: list[Any] = []
    keyword_names: list[Instr] = []
    new_cells: list[Op] = []
    previous, has_started = None, False
    items, unhooked = with_loop_heads(code, list(bytecode))
    for item in with_branch_sites(code, items, unhooked):
        if not isinstance(item, library.Instr) or id(item) in unhooked:
            rewritten.append(item)
        elif item.name == "KW_NAMES":  # must stay right before its call
            keyword_names = [item]
        else:
            if isinstance(item.arg, CodeType):
                item.arg = nested(item.arg)
            name = Name(_name_in(item), id(item) in updated)
            before = list(_prelude(item, name, previous))
            if item.name == "LOAD_GLOBAL" and "NameError" in code.co_names:  # it may be undefined
                before += [("LOAD_CONST", None), *_with_name("global", 1, name), ("POP_TOP",)]
            instead, after, previous = _without_shortcuts(item), list(_sequel(item, name)), item
            if item.name == "MAKE_CELL":
                new_cells += [(LOAD_CELL, item.arg), *_on_slot("new_cell", 1), ("POP_TOP",)]
            if has_started := has_started or item.name == "RESUME":
                after, new_cells = after + new_cells, []
            rewritten += _placed(before, item) + keyword_names
            rewritten += (_placed(instead, item) or [item]) + _placed(after, item)
            keyword_names = []
    bytecode[:] = map(_with_safe_columns, rewritten)
    return assemble(bytecode, code), _names_read(instructions, updated)


def _with_safe_columns(item: Any) -> Any:
    """`bytecode` writes columns from 128 to 255 as bytes that Python takes for further entries of
    the line table. Lines are then wrong, and Python 3.11 overruns a buffer when it traces them."""
    at = getattr(item, "location", None)
    if at is not None and at.lineno == at.end_lineno and (at.end_col_offset or 0) > 127:
        item.location = type(at)(at.lineno, at.lineno, min(at.col_offset, 127), 127)
    return item


def _placed(ops: list[Op], at: Instr) -> list[Instr]:
    return [library.Instr(*op, location=at.location) for op in ops]


def _name_in(instruction: Instr) -> Any:
    arg = instruction.arg
    return arg[-1] if type(arg) is tuple and arg else getattr(arg, "name", arg)


def _is_subscript(instruction: Instr) -> bool:
    return instruction.name == "BINARY_SUBSCR" or _operator_of(instruction) == "SUBSCR"


def _operator_of(instruction: Instr) -> str:
    arg: Any = instruction.arg
    return library.BinaryOp(arg).name if instruction.name == "BINARY_OP" else ""


def _updated_targets(instructions: list[Instr]) -> set[int]:
    """The ids of the instructions that load and store the target of an augmented assignment."""

    def start(instruction: Instr) -> Any:
        return instruction.location and (instruction.lineno, instruction.location.col_offset)

    found: set[int] = set()
    for i, operation in enumerate(instructions):
        if "INPLACE" not in _operator_of(operation):
            continue
        store = next(later for later in instructions[i + 1 :] if later.name != "SWAP")
        for j in range(i - 1, 0, -1):
            load, is_copied = instructions[j], instructions[j - 1].name == "COPY"
            if store.name in ("STORE_GLOBAL", "STORE_DEREF"):
                is_target = load.name == "LOAD" + store.name[5:] and start(load) == start(operation)
            elif store.name in ("STORE_ATTR", "STORE_SUBSCR"):
                is_target = is_copied and load.location == store.location and load.name != "COPY"
            else:
                break
            if is_target:
                found |= {id(load), id(store)} if None not in start(load) else set()
                break
    return found


def _names_read(instructions: list[Instr], updated: set[int]) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    found = (
        _name_in(first)
        for first, second in itertools.pairwise(instructions)
        if (first.name in loads and id(first) not in updated)
        or (first.name == "LOAD_CONST" and _is_subscript(second))
    )
    return frozenset(name for name in found if type(name) is str)


def _is_implicit_call(call: Instr, previous: Instr) -> bool:
    """Before 3.13, a comprehension or a decorator has its argument where other calls have their
    callee. A decorator is known by standing above what it decorates."""
    if _SELF_SLOT or (call.name, call.arg) != (_CALL, 0):
        return False
    last_line = call.location.end_lineno if call.location else None
    return previous.name in _COMPREHENDED or (last_line or 0) < (previous.lineno or 0)


def _prelude(instruction: Instr, target: Name, previous: Instr | None) -> Iterator[Op]:
    name = name_of(instruction)
    arg: Any = instruction.arg
    if previous is not None and _is_implicit_call(instruction, previous):
        if previous.name not in _COMPREHENDED:
            yield from _on_slot("callee", 2)
    elif _is_subscript(instruction):
        yield from _on_group("subscript_updated" if target.is_updated else "subscript", 2)
    elif name == "BINARY_OP":
        yield from _on_group(
            "update" if "INPLACE" in _operator_of(instruction) else "arithmetic", 2
        )
    elif name in _PAIRS:
        yield from _on_group(_PAIRS[name], 2)
    elif name in _LOOKUPS:
        yield from _with_name(_LOOKUPS[name], 1, target)
    elif name == "LOAD_SUPER_ATTR":  # as a call of `super`, and then a lookup
        yield from _with_name("super", 3, Name(arg[1], False))
        yield from _with_name("attribute", 1, target)
    elif name == "STORE_ATTR":
        yield from (("LOAD_CONST", target), *_on_group("store_attribute", 3), ("POP_TOP",))
    elif name in ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF"):
        yield from [("LOAD_CONST", MISSING)] * name.startswith("DELETE")
        if name.endswith("GLOBAL"):
            yield from _with_name("store_global", 1, target)
        else:
            yield from ((LOAD_CELL, arg), *_with_name("store_cell", 2, target))
        yield from [("POP_TOP",)] * name.startswith("DELETE")
        if name == "STORE_DEREF" and type(arg) is library.instr.FreeVar:
            yield from _on_slot("stored", 1)
    elif name in ("RETURN_VALUE", "YIELD_VALUE"):
        if previous is None or previous.name != "SEND":  # `yield from` must stay in one piece
            yield from _on_slot("returned", 1)
    elif name in ("STORE_SUBSCR", "STORE_SLICE"):
        if name == "STORE_SLICE":
            yield "BUILD_SLICE", 2
        yield from _on_group("store_updated" if target.is_updated else "store", 3)
    elif name == "BINARY_SLICE":
        yield "BUILD_SLICE", 2
        yield from _on_group("subscript", 2)
    elif name == "GET_ITER" and ITERATOR > 1 and arg:  # that of `yield from`
        yield from _on_slot("yielded_from", 1)
    elif name in _OPERANDS:
        yield from _on_slot(*_OPERANDS[name])
    elif name in ("BUILD_SET", "BUILD_MAP"):
        step = 2 if name == "BUILD_MAP" else 1
        for depth in range(step, step * arg + 1, step):
            yield from _on_slot("keyed", depth)
    elif name == "RAISE_VARARGS":
        for depth in range(1, arg + 1):
            yield from _on_slot("raised", depth)
    elif name == "FORMAT_VALUE":
        yield from _on_slot("formatted", 2 if arg & 4 else 1)
    elif name in _CONSUMERS:
        yield from _on_slot("consumed", 1)
    elif name in (_CALL, "CALL_KW"):
        yield from _on_slot("callee", arg + 1 + _SELF_SLOT + (name == "CALL_KW"))
    elif name == "CALL_FUNCTION_EX":
        keywords = 1 if _VERSION >= (3, 14) else arg & 1
        yield from _on_slot("unpacked", keywords + 1)
        yield from _on_slot("callee", keywords + 2 + _SELF_SLOT)


def _sequel(instruction: Instr, target: Name) -> Iterator[Op]:
    """The hooks on a variable's value, once it is loaded."""
    arg: Any = instruction.arg
    if instruction.name == "LOAD_GLOBAL":
        yield from _with_name("global", 1, target)
        yield from _NULL if arg[0] else ()
    elif instruction.name == "LOAD_DEREF":
        yield from ((LOAD_CELL, arg), *_with_name("cell", 2, target))
    elif instruction.name == "IMPORT_FROM":
        yield from (("LOAD_CONST", target), *_on_group("imported", 3), ("POP_TOP",))


def _with_name(hook: str, count: int, name: Name) -> Iterator[Op]:
    """The hook takes that many values and the name, and leaves one value."""
    yield from (("LOAD_CONST", name), ("BUILD_TUPLE", count + 1), *_on_slot(hook, 1))


def _on_slot(hook: str, depth: int) -> Iterator[Op]:
    swap = [("SWAP", depth)] if depth > 1 else []
    yield from swap
    yield from (("LOAD_CONST", _hooks[hook]), ("SWAP", 2), subscript())
    yield from swap


def _on_group(hook: str, count: int) -> Iterator[Op]:
    yield "BUILD_TUPLE", count
    yield from _on_slot(hook, 1)
    yield "UNPACK_SEQUENCE", count


def _without_shortcuts(instruction: Instr) -> list[Op]:
    """A plainer equivalent, if one is needed. Methods are loaded bound, so hooks see `self`."""
    name = instruction.name
    arg: Any = instruction.arg
    if name == "LOAD_GLOBAL" and arg[0]:
        return [(name, (False, arg[1]))]
    if name == "GET_ITER" and ITERATOR > 1 and not arg:  # no variable could hold an index
        return [*_on_slot("iterator", 1), ("PUSH_NULL",)]
    if name == "UNARY_NOT":
        return list(_on_slot("negated", 1))
    if name == "STORE_SLICE":
        return [("STORE_SUBSCR",)]
    if name == "BINARY_SLICE":
        return [subscript()]
    if name == "LOAD_METHOD":
        return [("LOAD_ATTR", arg), *_NULL]
    if name == "LOAD_SUPER_ATTR" or (name == "LOAD_ATTR" and isinstance(arg, tuple) and arg[0]):
        return [("LOAD_ATTR", (False, arg[-1])), *(_NULL if arg[0] else ())]
    return []
