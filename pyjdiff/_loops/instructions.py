"""What each instruction does to the state."""

import builtins
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

from pyjdiff._base.source import NOWHERE, Source, reached_from
from pyjdiff._capture.flow import Block
from pyjdiff._loops import lists, objects, operators
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import cursor_of
from pyjdiff._loops.decoding import Decoded, Step
from pyjdiff._loops.operators import unpacked
from pyjdiff._loops.values import (
    NULL,
    UNBOUND,
    Function,
    Lazy,
    Method,
    Raises,
    Ref,
    Slice,
    Super,
    Union,
    Unsupported,
    Value,
)

_OPERATORS = {
    **{
        "ADD": "add",
        "SUBTRACT": "sub",
        "MULTIPLY": "mul",
        "TRUE_DIVIDE": "truediv",
        "FLOOR_DIVIDE": "floordiv",
    },
    **{
        "REMAINDER": "mod",
        "POWER": "pow",
        "MATRIX_MULTIPLY": "matmul",
        "LSHIFT": "lshift",
        "RSHIFT": "rshift",
    },
    **{"AND": "and", "OR": "or", "XOR": "xor"},
}
_REASONS = {
    **dict.fromkeys(("BEFORE_WITH", "LOAD_SPECIAL"), "has a `with` statement"),
    **dict.fromkeys(
        ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE"), "makes text"
    ),
    **dict.fromkeys(("BUILD_SET", "SET_ADD"), "makes a set"),
    "BUILD_TEMPLATE": "makes a template string",
    "GET_YIELD_FROM_ITER": "has `yield from`",
    "IMPORT_NAME": "imports a module",
}


@dataclass
class Frame:
    code: Decoded
    globals: dict[str, Any]
    cells: dict[str, Ref]
    #: The calls that lead to it.
    site: tuple[Any, ...]
    on_yield: Callable[[Value], None] | None = None
    #: The height of the part of the stack that the compiler does not see.
    hidden: int = 0
    keywords: tuple[str, ...] = ()
    #: The line that has called it.
    caller: Source = NOWHERE

    def located(self, line: Source | None) -> Source | None:
        """A line of its own, with the way to it from the user's code if it is a package's."""
        module = self.globals.get("__name__", "")
        return line and reached_from(self.caller, line, module, self.code.code.co_qualname)

    def height(self, block: Block) -> int:
        return block.depth - self.hidden


Handler = Callable[[Context, Frame, Any], None]
_HANDLERS: dict[str, Handler] = {}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def perform(c: Context, frame: Frame, step: Step) -> None:
    if step.name not in _HANDLERS:
        raise Unsupported(_REASONS.get(step.name, f"has the instruction {step.name}"))
    _HANDLERS[step.name](c, frame, step.arg)


def _pop(c: Context, count: int) -> list[Value]:
    stack = c.state.stack
    taken, stack[len(stack) - count :] = stack[len(stack) - count :], []
    return taken


def _push(c: Context, value: Value) -> None:
    c.state.stack.append(value)


def _union_in(values: Any) -> Union | None:
    for value in values:
        if type(value) is Union or (type(value) is tuple and (value := _union_in(value))):
            return value
    return None


def _with(value: Value, union: Union, option: Value) -> Value:
    return (
        option
        if value is union
        else tuple([_with(x, union, option) for x in value])
        if type(value) is tuple
        else value
    )


def for_each_option(c: Context, f: Callable[..., Value], *values: Value) -> Value:
    """`f` of values among which there is no union, nor in their tuples."""
    if (union := _union_in(values)) is None:
        return f(*values)
    kept = [c.kept(x) for x in values]
    return c.split(
        union, lambda option: for_each_option(c, f, *[_with(x, union, option) for x in kept])
    )


def _of_container(c: Context, f: Callable[..., Value], container: Value, *values: Value) -> Value:
    """The same, for a `container` whose items are only passed on."""
    if type(container) is Union:
        kept = [c.kept(x) for x in values]
        return c.split(container, lambda option: _of_container(c, f, option, *kept))
    return for_each_option(c, lambda *given: f(container, *given), *values)


# Variables


@_handles("LOAD_CONST")
def _load_constant(c: Context, _: Frame, value: Any) -> None:
    is_long = type(value) is tuple and len(value) > lists.SHORT
    _push(c, c.world.value_of(value, None) if is_long else value)


@_handles("LOAD_FAST")
def _load(c: Context, frame: Frame, name: str) -> None:
    if name in frame.cells and name not in c.state.variables:  # from 3.13 on, for a closure
        return _push(c, frame.cells[name])
    _push(c, c.bound(c.state.variables.get(name, UNBOUND)))


@_handles("LOAD_FAST_AND_CLEAR")
def _set_aside(c: Context, _: Frame, name: str) -> None:
    _push(c, c.state.variables.pop(name, UNBOUND))


@_handles("STORE_FAST")
def _store(c: Context, _: Frame, name: str) -> None:
    c.state.variables[name] = c.kept(c.state.stack.pop())


@_handles("DELETE_FAST")
def _delete(c: Context, _: Frame, name: str) -> None:
    c.bound(c.state.variables.pop(name, UNBOUND))


@_handles("LOAD_GLOBAL")
def _load_global(c: Context, frame: Frame, name: str) -> None:
    found = c.fetch(c.world.globals(frame.globals), name)
    _push(c, c.bound(getattr(builtins, name, UNBOUND) if found is UNBOUND else found))


@_handles("STORE_GLOBAL")
def _store_global(c: Context, frame: Frame, name: str) -> None:
    c.put(c.world.globals(frame.globals), name, c.state.stack.pop())


@_handles("MAKE_CELL")
def _make_cell(c: Context, frame: Frame, name: str) -> None:
    if name in frame.cells:
        raise Unsupported("has a comprehension whose variable a function in it uses")
    frame.cells[name] = cell = c.new(CellType)
    c.put(cell, None, c.state.variables.pop(name, UNBOUND))


@_handles("LOAD_CELL")
def _load_cell(c: Context, frame: Frame, name: str) -> None:
    if name not in frame.cells:
        raise Unsupported("has a comprehension whose variable a function in it uses")
    _push(c, frame.cells[name])


@_handles("LOAD_DEREF")
def _load_from_cell(c: Context, frame: Frame, name: str) -> None:
    _push(c, c.bound(c.fetch(frame.cells[name], None)))


@_handles("STORE_DEREF")
def _store_in_cell(c: Context, frame: Frame, name: str) -> None:
    c.put(frame.cells[name], None, c.state.stack.pop())


# The stack


@_handles("POP_TOP")
def _drop(c: Context, _: Frame, __: Any) -> None:
    value = c.state.stack.pop()
    if not (type(value) is Lazy and value.is_view):  # as the result of a call with `out=` is
        c.kept(value)  # computing it may raise


@_handles("PUSH_NULL")
def _null(c: Context, _: Frame, __: Any) -> None:
    _push(c, NULL)


@_handles("COPY")
def _copy(c: Context, _: Frame, depth: int) -> None:
    c.state.stack[-depth] = value = c.kept(c.state.stack[-depth])
    _push(c, value)


@_handles("SWAP")
def _swap(c: Context, _: Frame, depth: int) -> None:
    stack = c.state.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


# Operators


@_handles("BINARY_OP")
def _binary(c: Context, _: Frame, name: str) -> None:
    f = operators.in_place if name.startswith("INPLACE") else operators.binary
    operator = _OPERATORS[name.removeprefix("INPLACE_")]
    _push(c, for_each_option(c, lambda a, b: f(c, operator, a, b), *_pop(c, 2)))


@_handles("COMPARE_OP")
def _compare(c: Context, _: Frame, name: str) -> None:
    _push(c, for_each_option(c, lambda a, b: operators.binary(c, name, a, b), *_pop(c, 2)))


@_handles("IS_OP")
def _is(c: Context, _: Frame, is_inverted: int) -> None:
    result = operators.is_same(c, *_pop(c, 2))
    _push(c, operators.negated(c, result) if is_inverted else result)


@_handles("CONTAINS_OP")
def _contains(c: Context, _: Frame, is_inverted: int) -> None:
    result = for_each_option(
        c, lambda item, container: operators.contains(c, container, item), *_pop(c, 2)
    )
    _push(c, operators.negated(c, result) if is_inverted else result)


@_handles("TO_BOOL")
def _truth(c: Context, _: Frame, __: Any) -> None:
    _push(c, _of_container(c, lambda x: operators.truth(c, x), c.state.stack.pop()))


@_handles("UNARY_NOT")
def _not(c: Context, frame: Frame, _: Any) -> None:
    _truth(c, frame, None)
    _push(c, operators.negated(c, c.state.stack.pop()))


def _unary(name: str) -> Handler:
    return lambda c, _, __: _push(
        c, for_each_option(c, lambda x: operators.unary(c, name, x), c.state.stack.pop())
    )


_HANDLERS.update(
    UNARY_NEGATIVE=_unary("neg"), UNARY_POSITIVE=_unary("pos"), UNARY_INVERT=_unary("invert")
)


@_handles("BINARY_SUBSCR")
def _get_item(c: Context, _: Frame, __: Any) -> None:
    _push(
        c,
        _of_container(c, lambda container, key: operators.get_item(c, container, key), *_pop(c, 2)),
    )


@_handles("STORE_SUBSCR")
def _set_item(c: Context, _: Frame, __: Any) -> None:
    value, container, key = _pop(c, 3)
    _of_container(c, lambda *given: operators.set_item(c, *given), container, key, value)


@_handles("LOAD_ATTR")
def _get_attribute(c: Context, _: Frame, name: str) -> None:
    owner = c.state.stack.pop()
    is_method = type(owner) is Union and all(
        objects.has_method(c, x, name) for x in owner.options.values() if x is not None
    )
    # A method that is bound on one side of a branch would be lost after it.
    _push(
        c,
        Method(c.e.block, owner, name)
        if is_method
        else _of_container(c, lambda x: objects.get_attribute(c, x, name), owner),
    )


@_handles("LOAD_SUPER_ATTR")
def _get_inherited(c: Context, _: Frame, name: str) -> None:
    function, cls, instance = _pop(c, 3)
    if function is not super:
        raise Raises()
    _push(c, objects.get_attribute(c, Super(c.e.block, cls, instance), name))


@_handles("STORE_ATTR")
def _set_attribute(c: Context, _: Frame, name: str) -> None:
    value, owner = _pop(c, 2)
    kept = c.kept(value)
    _of_container(c, lambda x: objects.set_attribute(c, x, name, kept), owner)


# Containers


@_handles("BUILD_TUPLE")
def _tuple(c: Context, _: Frame, count: int) -> None:
    _push(c, tuple(map(c.kept, _pop(c, count))))


@_handles("BUILD_LIST")
def _list(c: Context, _: Frame, count: int) -> None:
    _push(c, lists.new_list(c, _pop(c, count)))


@_handles("BUILD_SLICE")
def _slice(c: Context, _: Frame, count: int) -> None:
    parts = (*_pop(c, count), None)[:3]
    _push(c, slice(*parts) if objects.is_constant(parts) else Slice(c.e.block, *parts))


@_handles("BUILD_MAP")
def _dict(c: Context, _: Frame, count: int) -> None:
    items = _pop(c, 2 * count)
    _push(c, objects.new_dict(c, zip(items[::2], items[1::2])))


@_handles("BUILD_CONST_KEY_MAP")
def _dict_of_names(c: Context, _: Frame, count: int) -> None:
    *values, keys = _pop(c, count + 1)
    _push(c, objects.new_dict(c, zip(keys, values)))


@_handles("LIST_APPEND")
def _append(c: Context, _: Frame, depth: int) -> None:
    value = c.state.stack.pop()
    target = c.state.stack[-depth]
    for_each_option(c, lambda x: lists.append(c, target, x), value)


@_handles("LIST_EXTEND")
def _extend(c: Context, _: Frame, depth: int) -> None:
    for item in unpacked(c, c.state.stack.pop()):
        lists.append(c, c.state.stack[-depth], item)


@_handles("LIST_TO_TUPLE")
def _to_tuple(c: Context, _: Frame, __: Any) -> None:
    _push(c, tuple(unpacked(c, c.state.stack.pop())))


@_handles("MAP_ADD")
def _add_entry(c: Context, _: Frame, depth: int) -> None:
    key, value = _pop(c, 2)
    objects.set_entry(c, c.state.stack[-depth], key, value)


@_handles("DICT_MERGE")
def _add_keywords(c: Context, frame: Frame, depth: int) -> None:
    stack = c.state.stack
    if objects.is_dict(stack[-1]) and objects.entries(c, stack[-1]).keys() & objects.entries(
        c, stack[-1 - depth]
    ):
        raise Raises()
    _add_entries(c, frame, depth)


@_handles("DICT_UPDATE")
def _add_entries(c: Context, _: Frame, depth: int) -> None:
    if not objects.is_dict(table := c.state.stack.pop()):
        raise Unsupported("unpacks a mapping that is no dict")
    for key, value in objects.entries(c, table).items():
        objects.set_entry(c, c.state.stack[-depth], key, value)


@_handles("UNPACK_SEQUENCE")
def _unpack(c: Context, _: Frame, count: int) -> None:
    items = _of_container(c, lambda x: tuple(unpacked(c, x, count)), c.state.stack.pop())
    c.state.stack += reversed(items)


@_handles("UNPACK_EX")
def _unpack_with_rest(c: Context, _: Frame, counts: int) -> None:
    after, before = divmod(counts, 256)

    def split(value: Value) -> Value:
        items = unpacked(c, value)
        if (end := len(items) - after) < before:
            raise Raises()
        return *items[:before], lists.new_list(c, items[before:end]), *items[end:]

    c.state.stack += reversed(_of_container(c, split, c.state.stack.pop()))


@_handles("GET_ITER")
def _iterate(c: Context, _: Frame, __: Any) -> None:
    _push(c, cursor_of(c, c.state.stack.pop()))


# Functions


@_handles("MAKE_FUNCTION")
def _function(c: Context, frame: Frame, flags: Any) -> None:
    function = Function(c.e.block, c.state.stack.pop(), frame.globals)
    for flag in (8, 4, 2, 1):
        if isinstance(flags, int) and flags & flag:
            _complete(c, function, flag, c.state.stack.pop())
    _push(c, function)


@_handles("SET_FUNCTION_ATTRIBUTE")
def _complete_function(c: Context, _: Frame, flag: int) -> None:
    value, function = _pop(c, 2)
    _complete(c, function, flag, value)
    _push(c, function)


def _complete(c: Context, function: Function, flag: int, value: Value) -> None:
    if flag == 8:
        function.cells = value
    elif flag == 2:
        function.keyword_defaults = objects.entries(c, value)
    elif flag == 1:
        function.defaults = value


@_handles("KW_NAMES")
def _keywords(_: Context, frame: Frame, names: tuple[str, ...]) -> None:
    frame.keywords = names


def _call_with(c: Context, frame: Frame, args: list[Value], kwargs: dict[str, Value]) -> None:
    f, *first = (x for x in _pop(c, 2) if x is not NULL)
    if f is super and not args and "__class__" in frame.cells:
        own = frame.code.code.co_varnames[0]
        instance = (
            c.fetch(frame.cells[own], None)
            if own in frame.cells
            else c.state.variables.get(own, UNBOUND)
        )
        args = [c.fetch(frame.cells["__class__"], None), c.bound(instance)]
    _push(c, c.call(f, [*first, *args], kwargs))


@_handles("CALL")
def _call(c: Context, frame: Frame, count: int) -> None:
    args, names, frame.keywords = _pop(c, count), frame.keywords, ()
    _call_with(c, frame, args[: count - len(names)], dict(zip(names, args[count - len(names) :])))


@_handles("CALL_KW")
def _call_with_keywords(c: Context, frame: Frame, count: int) -> None:
    frame.keywords = c.state.stack.pop()
    _call(c, frame, count)


@_handles("CALL_FUNCTION_EX")
def _call_unpacking(c: Context, frame: Frame, flags: Any) -> None:
    table = c.state.stack.pop() if sys.version_info >= (3, 14) or flags & 1 else NULL
    _call_with(
        c,
        frame,
        unpacked(c, c.state.stack.pop()),
        {} if table is NULL else objects.entries(c, table),
    )


@_handles("YIELD_VALUE")
def _yield(c: Context, frame: Frame, _: Any) -> None:
    if frame.on_yield is None:
        raise Unsupported("is in a generator whose items are taken one at a time")
    frame.on_yield(c.state.stack.pop())
    _push(c, None)
