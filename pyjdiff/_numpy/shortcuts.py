"""The commonest operations on floats, recorded with few steps, since loops make millions of them.

Each gives what the general way would, or None where that has more to consider.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._numpy.dispatch import Array, honour_errstate
from pyjdiff._numpy.reductions import kept_shape
from pyjdiff._numpy.ufuncs import bind_power
from pyjdiff._primitives import UFUNCS
from pyjdiff._tracing.tape import CURRENT, reshape
from pyjdiff._tracing.tracer import ARRAY, NUMPY_SCALAR, PYTHON_NUMBER, Tracer, lift, node_of

Function = Callable[..., Any]

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)
_NUMBERS = (float, int)
#: Where Python's own arithmetic never raises, and so needs no guard.
_SAFE_IN_PYTHON = frozenset(("add", "subtract", "multiply", "negative"))
_FLOAT_OPS = _SAFE_IN_PYTHON | set("divide power sqrt exp log log1p logaddexp sin cos tanh".split())

#: By ufunc, the primitive that `on_floats` may record.
FLOAT_OPS = {UFUNCS[op]: op for op in _FLOAT_OPS}


def on_floats(op: str, compute: Function, *args: Any) -> Array:
    """An elementwise `op` of real floats of one dtype, and of Python's numbers."""
    tape, dtype, is_python = CURRENT.tape, None, True
    if tape is None or tape.shapes_only:
        return None
    operands, plain, is_traced = [], [], False
    for arg in map(lift, args) if tape.promotions else args:
        kind = type(arg)
        if kind is Tracer:
            if arg._node.tape is not tape:
                return None
            operand = arg._node if arg._base is None else node_of(arg)
            value, own, is_traced = operand.value, operand.value.dtype, True
            if arg._kind is PYTHON_NUMBER:
                value = value.item()
            else:
                value, is_python = value if arg._kind is ARRAY else value[()], False
        elif kind is float or kind is int:
            operands.append(arg)
            plain.append(arg)
            continue
        elif kind is np.ndarray or kind is np.float64:
            operand = value = arg
            own, is_python = arg.dtype, False
        else:
            return None
        if own is not dtype and (dtype is not None or (own is not _DOUBLE and own is not _SINGLE)):
            return None
        dtype = own
        operands.append(operand)
        plain.append(value)
    if dtype is None or not is_traced or (is_python and op not in _SAFE_IN_PYTHON):
        return None
    try:
        result = compute(*plain)
    except Exception:
        return None
    kind = type(result)
    value = np.float64(result) if kind is float else result
    if op == "power":
        base, exponent = (dtype.type(x) if type(x) in _NUMBERS else x for x in operands)
        node = bind_power(base, exponent, value)
    else:
        for i, x in enumerate(operands):
            operands[i] = tape.read(tape.number(dtype, x) if type(x) in _NUMBERS else x)
        node = tape.record(op, operands, (), value)
    is_array = kind is np.ndarray
    traced = Tracer(node, ARRAY if is_array else PYTHON_NUMBER if kind is float else NUMPY_SCALAR)
    return honour_errstate(traced) if tape.replayed else traced


def element(x: Tracer, index: int) -> Array:
    """`x[index]` for a vector. Reading it again takes no new statement."""
    tape = CURRENT.tape
    if x._node.tape is not tape or tape.shapes_only:
        return None
    node = x._node if x._base is None else node_of(x)
    found = tape.elements.get((node.id, index))
    if found is None or found.id in tape.expired:
        vector = node.value
        if vector.ndim != 1 or vector.dtype.kind != "f" or not -len(vector) <= index < len(vector):
            return None
        found = tape.record(
            "slice", [tape.read(node)], ((index % len(vector),), (0,), ()), vector[index]
        )
        tape.elements[node.id, index] = found
    return Tracer(found, NUMPY_SCALAR)


def _reduced(op: str, ufunc: np.ufunc, /, *args: Any, axis: Any = None, **options: Any) -> Array:
    tape, keepdims = CURRENT.tape, options.pop("keepdims", False)
    x = args[0] if len(args) == 1 and not options and type(keepdims) is bool else None
    if type(x) is not Tracer or x._node.tape is not tape or tape.shapes_only:
        return None
    rank = x._node.value.ndim
    if not (rank and x._node.value.dtype.kind == "f"):
        return None
    if not (axis is None or (type(axis) is int and -rank <= axis < rank)):
        return None
    node = node_of(x)
    try:
        value = ufunc.reduce(node.value, axis)
    except Exception:
        return None
    axes = tuple(range(rank)) if axis is None else (axis % rank,)
    total = tape.record(op, [tape.read(node)], (axes,), value)
    if keepdims:
        total = reshape(total, kept_shape(node.shape, axes))
    traced = Tracer(total, ARRAY if total.value.ndim else NUMPY_SCALAR)
    return honour_errstate(traced) if tape.replayed else traced


def _vector(*args: Any, **options: Any) -> Array:
    """`np.array` of a list of numbers in double precision."""
    tape, items = CURRENT.tape, args[0] if len(args) == 1 and not options else None
    if tape is None or tape.shapes_only or (type(items) is not list and type(items) is not tuple):
        return None
    nodes = []
    for item in items:
        if type(item) is not Tracer or item._kind is ARRAY or item._node.tape is not tape:
            return None
        if (node := node_of(item)).value.dtype is not _DOUBLE:
            return None
        nodes.append(node)
    if not nodes:
        return None
    value = np.array([node.value for node in nodes])
    rows = [tape.record("reshape", [tape.read(n)], ((1,),), n.value.reshape(1)) for n in nodes]
    parts = tape.record("tuple", rows, (), tuple([row.value for row in rows]))
    return Tracer(tape.record("concatenate", [parts], (0,), value))


def _of_ufunc(op: str, ufunc: np.ufunc, /, *args: Any, **options: Any) -> Array:
    return on_floats(op, ufunc, *args) if len(args) == ufunc.nin and not options else None


#: By the id of a function of NumPy's, what may take its place.
SHORTCUTS: dict[int, Function] = {
    id(np.array): _vector,
    id(np.sum): functools.partial(_reduced, "reduce_sum", np.add),
    id(np.max): functools.partial(_reduced, "reduce_max", np.maximum),
    id(np.min): functools.partial(_reduced, "reduce_min", np.minimum),
    **{id(ufunc): functools.partial(_of_ufunc, op, ufunc) for ufunc, op in FLOAT_OPS.items()},
}
