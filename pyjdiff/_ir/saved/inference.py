"""Evaluating Julia's type rules without Julia.

`primitives.json` holds each as a syntax tree. A string is a variable, and a list is a call or one
of the forms in `_evaluate`. Julia's vectors are tuples here, and are indexed from 1.

So the type rule of a primitive that an optimised program may hold can use only:

- assignments, `for`, `if`, `&&`, `||`, comparisons, indexing, vectors, comprehensions, anonymous
  functions of one argument and `@expect`, with no mutation, and `return` only at the end;
- constants that are integers, vectors of them, or dtypes;
- the functions in `BUILTINS`, and functions of the package that have one method and keep to this.

The export stops at any other syntax, and a test names any other function.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from pyjdiff._ir.declarations import DECLARATIONS, EXPORT, RESULT_DTYPES
from pyjdiff._ir.program import IR, ZERO, ArrayType, TupleType, Type, input_types


class Malformed(Exception):
    pass


def expect(holds: Any, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


def _malformed(fault: str) -> NoReturn:
    raise Malformed(fault[:200])


def _index(items: Sequence[Any], at: Any) -> Any:
    if not isinstance(at, int):
        return tuple(_index(items, i) for i in at)
    expect(1 <= at <= len(items), "the operands do not fit")
    return items[at - 1]


def ends_in_tuple(program: IR) -> bool:
    return program.output != ZERO and program.statements[program.output].op == "tuple"


#: The functions that a rule may call, other than those that are exported with it.
BUILTINS: dict[str, Callable[..., Any]] = {
    **{"+": lambda *xs: sum(xs), "*": lambda *xs: math.prod(xs), "widemul": operator.mul},
    **{"-": lambda a, b: a - b, "÷": operator.floordiv, "^": pow, "!": operator.not_},
    **{"==": operator.eq, "===": operator.eq, "!=": operator.ne, "isa": isinstance},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"abs": abs, "min": min, "max": max, "sum": sum, "prod": math.prod, "Int": int},
    **{"length": len, "isempty": operator.not_, "zip": zip, "getindex": _index},
    **{"ArrayType": ArrayType, "TupleType": TupleType, "DataType": np.dtype},
    **dict.fromkeys(("map", "foreach"), lambda f, items: tuple(map(f, items))),
    "getproperty": getattr,
    "filter": filter,
    "all": lambda f, items: all(map(f, items)),
    "count": lambda f, items: sum(map(f, items)),
    "allequal": lambda items: len(set(items)) <= 1,
    "allunique": lambda items: len(set(items)) == len(items),
    "isperm": lambda items: sorted(items) == list(range(1, len(items) + 1)),
    "in": lambda x, items: x in items,
    "first": lambda items: items[0],
    "last": lambda items: items[-1],
    "enumerate": lambda items: enumerate(items, 1),
    "eachindex": lambda items: range(1, len(items) + 1),
    ":": lambda first, last: range(first, last + 1),
    ".+": lambda items, n: tuple(x + n for x in items),
    "vect": lambda *items: items,
    "vcat": lambda *parts: tuple(x for p in parts for x in (p if type(p) is tuple else [p])),
    "string": lambda *parts: "".join(map(str, parts)),
    "with_entry": lambda items, axis, x: (*items[:axis], x, *items[axis + 1 :]),
    "broadcast_shapes": np.broadcast_shapes,
    "input_types": lambda program: tuple(input_types(program)),
    "ends_in_tuple": ends_in_tuple,
    "malformed": _malformed,
}


def _assign(pattern: Any, value: Any, scope: dict[str, Any]) -> Any:
    if type(pattern) is str:
        scope[pattern] = value
    else:
        for part, element in zip(pattern, value, strict=True):
            _assign(part, element, scope)
    return value


def _call(patterns: list[Any], body: Any, outer: dict[str, Any], *args: Any) -> Any:
    _assign(patterns, args, scope := dict(outer))
    return _evaluate(body, scope)


def _evaluate(tree: Any, scope: dict[str, Any]) -> Any:
    match tree:
        case str():
            return scope[tree] if tree in scope else _GLOBALS[tree]
        case ["quote", value]:
            return value
        case ["block", *parts]:
            return [_evaluate(part, scope) for part in parts][-1]
        case ["if", test, on_true, on_false]:
            return _evaluate(on_true if _evaluate(test, scope) else on_false, scope)
        case ["=", pattern, value]:
            return _assign(pattern, _evaluate(value, scope), scope)
        case ["for", pattern, items, body]:
            for item in _evaluate(items, scope):
                _assign(pattern, item, scope)
                _evaluate(body, scope)
        case ["lambda", patterns, body]:
            return functools.partial(_call, patterns, body, scope)
        case [function, *args]:
            return _evaluate(function, scope)(*[_evaluate(arg, scope) for arg in args])
    return tree


_GLOBALS = BUILTINS | {name: _evaluate(tree, {}) for name, tree in EXPORT["functions"].items()}


def _elementwise(op: str, operands: Any) -> ArrayType:
    dtype = operands[-1].dtype
    expect(dtype in RESULT_DTYPES[op], f"{op} is not defined on {dtype}")
    for x, kind in zip(operands, DECLARATIONS[op]["operands"]):
        expect(x.dtype == (bool if kind == "Condition" else dtype), f"{op} mixes dtypes")
    return ArrayType(RESULT_DTYPES[op][dtype], np.broadcast_shapes(*[x.shape for x in operands]))


@functools.lru_cache(maxsize=1024)
def result_type(op: str, operands: tuple[Type, ...], params: tuple[Any, ...]) -> Type:
    """For a primitive that a file may hold, with parameters of the declared types."""
    kinds = DECLARATIONS[op].get("operands")
    if kinds is not None:
        fits = [isinstance(x, TupleType) for x in operands] == [k == "TupleType" for k in kinds]
        expect(fits, "the operands are of the wrong kind or number")
    try:
        if op in RESULT_DTYPES:
            return _elementwise(op, operands)
        rule = _evaluate(DECLARATIONS[op]["rule"], {})
        return rule(operands, *params) if kinds is None else rule(*operands, *params)
    except (AttributeError, ValueError):  # a tuple in place of an array, or unequal shapes
        raise Malformed("the operands do not fit") from None
